//! `why`'s end of a recorder process, which `record/rerun.rs` describes.

use super::keeper::{Job, Keeper, WhyHelper};
use crate::base::{Bytes, open_fifo, write_json_line};
use crate::record::{RerunRequest, Selection};
use nix::sys::stat::Mode;
use nix::unistd::{Pid, mkfifo};
use std::fs::File;
use std::io;
use std::path::Path;

/// A recorder that waits for a request, or serves one. It exits once this is dropped and it has no run.
pub struct RecorderProcess {
    /// Its front process, and the process group of its runs.
    pub leader: Pid,
    requests: File,
    /// What it has asked debuginfod for before its first run.
    downloads: Option<Downloads>,
}

/// All that decides which files a recorder asks debuginfod for.
#[derive(PartialEq)]
struct Downloads {
    program: Option<Bytes>,
    selection: Selection,
}

impl Downloads {
    fn of(request: &RerunRequest) -> Option<Downloads> {
        let program = request.name.as_ref().or(request.command.first());
        (!request.is_offline).then(|| Downloads {
            program: program.cloned(),
            selection: request.selection.clone(),
        })
    }
}

impl RecorderProcess {
    /// `first` is the request that it will be sent first.
    pub fn start(keeper: &mut Keeper, first: &RerunRequest) -> io::Result<RecorderProcess> {
        let path = keeper.folder().join("requests");
        mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)?;
        // With a reader of our own, a write cannot fail if the recorder has just died.
        let started =
            open_fifo(&path, File::options().read(true).write(true)).and_then(|requests| {
                let leader = keeper.start_job(Job {
                    command: WhyHelper::Recorder.command()?,
                    variables: Vec::new(),
                    stdin: path.clone().into(),
                    stdout: "/dev/null".into(),
                    stderr: "/dev/null".into(),
                    is_recorder: true,
                })?;
                Ok(RecorderProcess {
                    leader,
                    requests,
                    downloads: Downloads::of(first),
                })
            });
        // The next recorder must have a FIFO of its own.
        std::fs::remove_file(&path)?;
        started
    }

    /// Whether it has downloaded what a new recorder would for this request.
    pub fn has_downloads_for(&self, request: &RerunRequest) -> bool {
        request.is_offline || self.downloads == Downloads::of(request)
    }

    /// Has it serve the request in the file at `exchange`.
    pub fn send(&mut self, exchange: &Path) -> io::Result<()> {
        write_json_line(&mut self.requests, &Bytes::from(exchange.to_owned()))
    }
}
