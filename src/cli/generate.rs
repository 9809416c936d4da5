//! `stepdiff generate`: the man pages and shell completions, from the one definition of the flags.

use super::common::fail;
use clap_complete::Shell;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Write the man pages, and completions for bash, zsh and fish
#[derive(clap::Args)]
#[command(before_help = "Example:\n  stepdiff generate ~/.local/share")]
pub struct Args {
    /// The folder under which they go, laid out as /usr/share is
    #[arg(value_name = "DIR")]
    share: PathBuf,
}

pub fn run(args: Args, command: clap::Command) -> u8 {
    match write_all(&args.share, command) {
        Ok(()) => 0,
        Err(error) => fail(
            format_args!(
                "cannot write under {}: {error}; name a folder of yours",
                args.share.display()
            ),
            2,
        ),
    }
}

fn write_all(share: &Path, mut command: clap::Command) -> io::Result<()> {
    let folder = |name: &str| -> io::Result<PathBuf> {
        let path = share.join(name);
        fs::create_dir_all(&path)?;
        Ok(path)
    };
    clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
    for (shell, place, name) in [
        (Shell::Bash, "bash-completion/completions", "stepdiff"),
        (Shell::Zsh, "zsh/vendor-completions", "_stepdiff"),
        (Shell::Fish, "fish/vendor_completions.d", "stepdiff.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, "stepdiff", &mut script);
        fs::write(folder(place)?.join(name), script)?;
    }
    Ok(())
}
