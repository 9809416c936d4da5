//! Standard output, through a pager if it is a terminal.

use nix::sys::signal::{SigSet, Signal};
use std::io::{self, IsTerminal, Write};
use std::process::{Child, Command, Stdio};

/// The pager starts at the first write, so that errors and progress before it stay in sight.
pub struct Pager {
    /// A pager is wanted, and has not been tried yet.
    wanted: bool,
    child: Option<Child>,
}

impl Pager {
    pub fn new(allowed: bool) -> Pager {
        Pager {
            wanted: allowed && io::stdout().is_terminal(),
            child: None,
        }
    }

    fn start() -> Option<Child> {
        let mut command = match std::env::var_os("PAGER") {
            Some(line) if line.is_empty() => return None,
            Some(line) => {
                let mut shell = Command::new("sh");
                shell.arg("-c").arg(line);
                shell
            }
            None => Command::new("less"),
        };
        // `-R` lets colours pass, whatever else the user has set. With nothing set, `-FX` makes
        // less print a short text and quit.
        let mut less = std::env::var_os("LESS").unwrap_or("-FX".into());
        less.push(" -R");
        let child = command
            .env("LESS", less)
            .stdin(Stdio::piped())
            .spawn()
            .ok()?;
        // Ctrl-C is for the pager. If we died of it, the shell and the pager would share the
        // terminal.
        let _ = SigSet::from(Signal::SIGINT).thread_block();
        Some(child)
    }
}

impl Write for Pager {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if std::mem::take(&mut self.wanted) {
            self.child = Pager::start();
        }
        match self.child.as_mut().and_then(|child| child.stdin.as_mut()) {
            Some(pipe) => pipe.write(bytes),
            None => io::stdout().write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        // Waiting closes the pipe first. How the pager ends is the user's affair.
        if let Some(child) = &mut self.child {
            let _ = child.wait();
        }
    }
}
