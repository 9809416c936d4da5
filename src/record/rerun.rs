//! The recorder as `why` uses it: a process that records one run after another.
//!
//! Reading a program's files and its debug info takes far longer than most runs do, so a recorder
//! keeps them for the next run. It stays only after a run that it has seen to its end. After any
//! other it exits, with the command's status, and `why` starts a new one.
//!
//! Each line on its standard input names a file. That holds a request, as a line of JSON, and the
//! reply is appended to it. The request names the FIFOs for the command's output, which carry
//! nothing of ours. The recorder holds them until it has replied, so their closing wakes `why`.
//!
//! The command shares a process group with the recorder's front process. The back process has one
//! of its own, so that it can finish the trace of a run that is killed by its group.

use super::error::Error;
use super::options::{DEFAULT_LIMIT, KeptFiles, RecordOptions, StepWork};
use super::recording::{Recorded, record_another};
use super::selection::Selection;
use crate::attach::{self, context::Changes};
use crate::base::exit::OUR_FAILURE;
use crate::base::{Bytes, open_fifo, procfs, read_json_line, write_json_line};
use crate::dwarf::{Loader, Search};
use crate::language::is_shell_command;
use crate::probe::{Engine, Root, Target};
use crate::trace::SizeLimit;
use crate::trace::note::Ending;
use crate::vars::ScriptLanguage;
use indexmap::IndexSet;
use nix::sys::personality::{self, Persona};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, getpgrp, getppid, setpgid};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::path::PathBuf;

/// Debug info is never freed, and a command may build new programs in each run. A recorder that has
/// grown to this size makes way for a new one.
const MAX_RESIDENT_KIB: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct RerunRequest {
    pub command: Vec<Bytes>,
    /// FIFOs that already have a reader.
    pub stdout: Bytes,
    pub stderr: Bytes,
    /// Only processes of this name are changed, and traced with their descendants. With none, the command itself is.
    pub name: Option<Bytes>,
    pub changes: Changes,
    /// Turn address-space randomisation off.
    pub fixed_addresses: bool,
    pub selection: Selection,
    /// It is no error if the selection matches nothing.
    pub allow_empty: bool,
    /// Where to look for debug info and source counts only in a recorder's first request.
    pub settings: RecorderSettings,
    /// Ask no debuginfod server. A recorder asks only before its first run.
    pub is_offline: bool,
    /// The folder in which to keep the contents of the files that the run reads.
    pub contents: Option<Bytes>,
    /// The path of the trace.
    pub output: Bytes,
    /// The command is let go once the trace is this large, or has more hits than `max_hits`.
    pub max_bytes: Option<u64>,
    pub max_hits: u64,
    pub steps: Option<StepWork>,
}

/// The flags of `why` that it only passes on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecorderSettings {
    pub engine: RerunEngine,
    pub debug_dirs: Vec<Bytes>,
    pub source_dirs: Vec<Bytes>,
    /// Old and new prefixes of source paths.
    pub source_maps: Vec<(Bytes, Bytes)>,
}

impl RecorderSettings {
    pub fn loader(&self) -> Loader {
        let path = |bytes: &Bytes| bytes.as_path().to_owned();
        let maps = self.source_maps.iter();
        Loader::new(Search {
            debug_dirs: self.debug_dirs.iter().map(path).collect(),
            source_dirs: self.source_dirs.iter().map(path).collect(),
            prefix_maps: maps.map(|(old, new)| (path(old), path(new))).collect(),
        })
    }
}

/// The engines that stop a process at its exec, as a change of its context needs.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub enum RerunEngine {
    #[default]
    Auto,
    Rewrite,
    Ptrace,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RerunReply {
    Recorded {
        hits: u64,
        has_lost_server: bool,
        /// The command's exit status, if the recorder stays for another run.
        status: Option<u8>,
    },
    Failed {
        message: String,
    },
}

impl RerunRequest {
    /// `exchange` is an empty file.
    pub fn write_to(&self, exchange: &mut File) -> io::Result<()> {
        write_json_line(exchange, self)
    }

    fn target(&self) -> Target {
        let word = |bytes: &Bytes| bytes.as_os_str().to_owned();
        Target {
            root: Some(Root::Command(self.command.iter().map(word).collect())),
            names: self.name.iter().map(word).collect(),
            with_descendants: true,
            passes_over_command: self.name.is_some()
                && is_shell_command(ScriptLanguage::Shell, &self.command),
            ..Target::default()
        }
    }

    fn into_options(self, process_group: Pid) -> RecordOptions {
        let path = |bytes: &Bytes| PathBuf::from(bytes.as_os_str());
        let attach = attach::Options {
            target: self.target(),
            engine: match self.settings.engine {
                RerunEngine::Auto => Engine::Auto,
                RerunEngine::Rewrite => Engine::Rewrite,
                RerunEngine::Ptrace => Engine::Ptrace,
            },
            changes: Some(self.changes),
            process_group: Some(process_group),
            ..Default::default()
        };
        RecordOptions {
            attach,
            selection: self.selection,
            output: path(&self.output),
            limit: self.max_bytes.map_or(DEFAULT_LIMIT, SizeLimit::First),
            max_hits: self.max_hits,
            inputs: true,
            files: self.contents.as_ref().map(path).map(KeptFiles::InFolder),
            allow_empty: self.allow_empty,
            steps: self.steps,
        }
    }
}

impl RerunReply {
    /// The reply that follows the request in `exchange`. `None` if the recorder did not get as far.
    pub fn read_from(exchange: &mut File) -> io::Result<Option<RerunReply>> {
        exchange.rewind()?;
        let mut lines = BufReader::new(exchange);
        lines.skip_until(b'\n')?;
        read_json_line(&mut lines)
    }
}

/// The recorder's main function, which returns its exit status.
pub fn serve_reruns() -> u8 {
    // `why` tells of a recorder that ends without a reply, and our own stderr leads nowhere.
    attach::in_back_process(|| serve_until_dismissed().unwrap_or(OUR_FAILURE))
}

/// Returns the exit status of the last command.
fn serve_until_dismissed() -> io::Result<u8> {
    let mut requests = BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned()?));
    let nowhere = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(File::open("/dev/null")?)?;
    let process_group = getpgrp();
    setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    let inherited = InheritedSettings::note()?;

    let mut status = 0;
    let mut module_warnings = IndexSet::new();
    // Freeing its modules would take longer than several runs, and `why` waits for our end.
    let mut loader = ManuallyDrop::new(None);
    while let Some(path) = read_json_line::<Bytes>(&mut requests)? {
        let mut exchange = File::options()
            .read(true)
            .append(true)
            .open(path.as_path())?;
        let request: RerunRequest = serde_json::from_str(&io::read_to_string(&exchange)?)?;
        dup2_stdout(open_fifo(
            request.stdout.as_path(),
            File::options().write(true),
        )?)?;
        dup2_stderr(open_fifo(
            request.stderr.as_path(),
            File::options().write(true),
        )?)?;
        inherited.restore(request.fixed_addresses)?;
        let loader = loader.get_or_insert_with(|| request.settings.loader());
        loader.begin_next_run();
        if request.is_offline {
            loader.go_offline();
        }
        let options = request.into_options(process_group);
        let mut recorded = match record_another(&options, loader, &mut module_warnings) {
            Ok(recorded) => recorded,
            Err(error) => return fail(&mut exchange, &error),
        };
        if let Some(error) = recorded.failure.take() {
            let status = fail(&mut exchange, &error);
            recorded.await_exit_status();
            return status;
        }
        let hits = recorded.hits;
        let reply = |status| RerunReply::Recorded {
            hits,
            has_lost_server: loader.has_lost_server(),
            status,
        };
        if hits > options.max_hits || !has_ended_whole(&recorded) || !is_fit_for_another_run() {
            write_json_line(&mut exchange, &reply(None))?;
            return Ok(recorded.await_exit_status());
        }
        status = recorded.await_exit_status();
        write_json_line(&mut exchange, &reply(Some(status)))?;
        dup2_stdout(&nowhere)?;
        dup2_stderr(&nowhere)?;
    }
    Ok(status)
}

/// Replies with the error, and returns the exit status that goes with it.
fn fail(exchange: &mut File, error: &Error) -> io::Result<u8> {
    let message = error.to_string();
    write_json_line(exchange, &RerunReply::Failed { message })?;
    Ok(error.exit_status())
}

fn has_ended_whole(recorded: &Recorded) -> bool {
    recorded.outcome.command != Some(Ending::Detached) && recorded.cut.is_none()
}

fn is_fit_for_another_run() -> bool {
    // These limits would count all runs together.
    let is_limited = [
        Resource::RLIMIT_CPU,
        Resource::RLIMIT_AS,
        Resource::RLIMIT_DATA,
    ]
    .into_iter()
    .any(|resource| !matches!(getrlimit(resource), Ok((RLIM_INFINITY, _))));
    let status = procfs::status(std::process::id() as i32);
    let is_small = status
        .and_then(|status| status.vmrss)
        .is_some_and(|resident| resident < MAX_RESIDENT_KIB);
    // A command may have signalled its process group. Once the front process is asleep again it has
    // passed that on, so the signal cannot come in the middle of the next run.
    let has_no_signal = procfs::is_asleep(getppid().as_raw()) && !attach::stop_requested();
    !is_limited && is_small && has_no_signal
}

/// What a command inherits from us, and a recording changes.
struct InheritedSettings {
    /// The soft and the hard limit.
    open_files: (u64, u64),
    /// A sandbox may forbid asking for it.
    personality: Option<Persona>,
}

impl InheritedSettings {
    fn note() -> io::Result<InheritedSettings> {
        Ok(InheritedSettings {
            open_files: getrlimit(Resource::RLIMIT_NOFILE)?,
            personality: personality::get().ok(),
        })
    }

    fn restore(&self, fixed_addresses: bool) -> io::Result<()> {
        if getrlimit(Resource::RLIMIT_NOFILE)? != self.open_files {
            let (soft, hard) = self.open_files;
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        }
        if let Some(mut persona) = self.personality {
            if fixed_addresses {
                persona |= Persona::ADDR_NO_RANDOMIZE;
            }
            // A sandbox may forbid it, which only leaves more noise.
            let _ = personality::set(persona);
        }
        Ok(())
    }
}
