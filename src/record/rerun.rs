//! The recorder as `why` uses it: one request, and one reply.
//!
//! Each is a line of JSON in one file, which the recorder is given as its standard input. It moves
//! that to a spare descriptor, which the command does not inherit. The command's stdout and stderr
//! thus carry nothing of ours, and the recorder's exit status is the command's.

use super::options::{DEFAULT_LIMIT, KeptFiles, RecordOptions, StepWork};
use super::recording::record;
use super::selection::Selection;
use crate::attach::{self, context::Changes};
use crate::base::exit::OUR_FAILURE;
use crate::base::{Bytes, remark};
use crate::dwarf::{Loader, Search};
use crate::language::is_shell_command;
use crate::probe::{Engine, Root, Target};
use crate::trace::SizeLimit;
use crate::vars::ScriptLanguage;
use nix::sys::personality::{self, Persona};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;

#[derive(Serialize, Deserialize)]
pub struct RerunRequest {
    pub command: Vec<Bytes>,
    /// Only processes of this name are changed, and traced with their descendants. With none, the command itself is.
    pub name: Option<Bytes>,
    pub changes: Changes,
    /// Turn address-space randomisation off.
    pub fixed_addresses: bool,
    pub selection: Selection,
    /// It is no error if the selection matches nothing.
    pub allow_empty: bool,
    pub settings: RecorderSettings,
    /// Ask no debuginfod server, since one has failed in an earlier run.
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
    Recorded { hits: u64, has_lost_server: bool },
    Failed { message: String },
}

impl RerunRequest {
    /// `exchange` is an empty file.
    pub fn write_to(&self, exchange: &mut File) -> io::Result<()> {
        write_line(exchange, self)
    }

    fn into_options(self) -> (RecordOptions, Loader) {
        let path = |bytes: &Bytes| PathBuf::from(bytes.as_os_str());
        let word = |bytes: &Bytes| bytes.as_os_str().to_owned();
        let settings = &self.settings;
        let loader = Loader::new(Search {
            debug_dirs: settings.debug_dirs.iter().map(path).collect(),
            source_dirs: settings.source_dirs.iter().map(path).collect(),
            prefix_maps: settings
                .source_maps
                .iter()
                .map(|(old, new)| (path(old), path(new)))
                .collect(),
        });
        if self.is_offline {
            loader.go_offline();
        }
        let attach = attach::Options {
            target: Target {
                root: Some(Root::Command(self.command.iter().map(word).collect())),
                names: self.name.iter().map(word).collect(),
                with_descendants: true,
                passes_over_command: self.name.is_some()
                    && is_shell_command(ScriptLanguage::Shell, &self.command),
                ..Target::default()
            },
            engine: match settings.engine {
                RerunEngine::Auto => Engine::Auto,
                RerunEngine::Rewrite => Engine::Rewrite,
                RerunEngine::Ptrace => Engine::Ptrace,
            },
            changes: Some(self.changes),
            ..Default::default()
        };
        let options = RecordOptions {
            attach,
            selection: self.selection,
            output: path(&self.output),
            limit: self.max_bytes.map_or(DEFAULT_LIMIT, SizeLimit::First),
            max_hits: self.max_hits,
            inputs: true,
            files: self.contents.as_ref().map(path).map(KeptFiles::InFolder),
            allow_empty: self.allow_empty,
            steps: self.steps,
        };
        (options, loader)
    }
}

impl RerunReply {
    /// The reply that follows the request in `exchange`. `None` if the recorder did not get as far.
    pub fn read_from(exchange: &mut File) -> io::Result<Option<RerunReply>> {
        let mut lines = String::new();
        exchange.rewind()?;
        exchange.read_to_string(&mut lines)?;
        match lines.split_inclusive('\n').nth(1) {
            Some(line) if line.ends_with('\n') => Ok(Some(serde_json::from_str(line)?)),
            _ => Ok(None),
        }
    }
}

fn write_line(exchange: &mut File, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    exchange.write_all(&line)
}

/// The recorder's main function, which returns its exit status.
pub fn serve_rerun() -> u8 {
    let (mut exchange, request) = match take_request() {
        Ok(taken) => taken,
        Err(error) => {
            remark(format_args!("cannot read the request of `why`: {error}"));
            return OUR_FAILURE;
        }
    };
    if request.fixed_addresses {
        // The command inherits this. A sandbox may forbid it, which only leaves more noise.
        let _ =
            personality::get().and_then(|old| personality::set(old | Persona::ADDR_NO_RANDOMIZE));
    }
    let (options, loader) = request.into_options();
    attach::in_back_process(|| {
        let recorded = record(&options, &loader);
        let reply = match &recorded {
            Ok(recorded) => match &recorded.failure {
                None => RerunReply::Recorded {
                    hits: recorded.hits,
                    has_lost_server: loader.has_lost_server(),
                },
                Some(error) => RerunReply::Failed {
                    message: error.to_string(),
                },
            },
            Err(error) => RerunReply::Failed {
                message: error.to_string(),
            },
        };
        // Without a reply `why` takes the run for a failure, which is all that we could tell it.
        let _ = write_line(&mut exchange, &reply);
        match recorded {
            Ok(recorded) => recorded.await_exit_status(),
            Err(error) => error.exit_status(),
        }
    })
}

/// Leaves `/dev/null` as standard input, for the command.
fn take_request() -> io::Result<(File, RerunRequest)> {
    let mut exchange = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    let mut line = Vec::new();
    exchange.read_to_end(&mut line)?;
    Ok((exchange, serde_json::from_slice(&line)?))
}
