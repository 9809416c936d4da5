//! Whether the exec behind a fanotify event is one that is waited for.

use crate::attach::target::wait::exec::{self, Exec, Runnable};
use crate::attach::target::wait::names::Names;
use crate::base::shebang;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

pub enum ExecVerdict {
    Unrelated,
    /// Unrelated, but the user might have meant it, as this text explains.
    NearMiss(String),
    /// The file is the one that the thread passed to exec, and it matches or its interpreter does.
    Program,
    /// The file matches, and is opened as the interpreter of another.
    Interpreter,
}

/// Judges the opening of `file` by a thread that waits in exec.
pub fn judge(names: &Names, tid: i32, file: &File) -> ExecVerdict {
    // A thread outside our pid namespace has the number 0 here.
    if tid <= 0 {
        return ExecVerdict::Unrelated;
    }
    let Some(mut opened) = Runnable::of(file, None) else {
        return ExecVerdict::Unrelated;
    };
    let interpreter_matches =
        interpreter_of(tid, file).is_some_and(|program| names.include(&program));
    // The thread's memory is read only once the file is known to be of interest.
    if interpreter_matches || names.include(&opened) {
        opened.invoked_as = exec::path_passed_to_exec(tid);
        let asked_for = opened
            .invoked_as
            .as_ref()
            .and_then(|path| exec::locate_for(tid, path));
        if asked_for.is_some_and(|asked_for| !look_alike(&asked_for, file)) {
            return ExecVerdict::Interpreter;
        }
        if interpreter_matches || names.include(&opened) {
            return ExecVerdict::Program;
        }
    }
    match names.near_miss(&Exec {
        program: opened,
        script: None,
    }) {
        Some(text) => ExecVerdict::NearMiss(text),
        None => ExecVerdict::Unrelated,
    }
}

fn interpreter_of(tid: i32, script: &File) -> Option<Runnable> {
    let path = shebang(script)?.into_iter().next()?;
    Runnable::of(&exec::locate_for(tid, &path)?, Some(path))
}

/// Whether two files are probably one. Device and inode would not do: under overlayfs an event can
/// carry the file of the layer below.
fn look_alike(one: &File, other: &File) -> bool {
    let (Ok(one), Ok(other)) = (one.metadata(), other.metadata()) else {
        return false;
    };
    one.size() == other.size()
        && one.mtime() == other.mtime()
        && one.mtime_nsec() == other.mtime_nsec()
}
