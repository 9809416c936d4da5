//! A thread's open files. The prelude builds `fds[]` from these.

use super::common::cut;
use crate::base::procfs;
use crate::script::builtins::entry::{Builtin, BuiltinCall, BuiltinNeeds, BuiltinResult, builtin};
use std::os::unix::ffi::OsStrExt;

/// By the time that a later handler ran, a descriptor could be closed, or open on another file.
pub const READS_PROC: BuiltinNeeds = BuiltinNeeds::Stop("the thread's files are read from /proc");

#[rustfmt::skip]
pub const TABLE: &[Builtin] = &[
    builtin("fd_path:string(fd:int)", "`fds[fd].fi_pathname`: the path as `/proc` gives it, or `<none>` if it is not open.",
        |call| link(call, &format!("fd/{}", call.long(0)))).needs(READS_PROC),
    builtin("fd_flags:int(fd:int)", "`fds[fd].fi_oflags`: the flags of `open`, or 0.",
        |call| Ok(procfs::descriptor_flags(call.event.tid, call.long(0) as i32).unwrap_or(0).into())).needs(READS_PROC),
    builtin("fd_offset:int64_t(fd:int)", "`fds[fd].fi_offset`: the position in the file, or 0.", offset).needs(READS_PROC),
];

/// Where one of the thread's links in `/proc` leads.
pub fn link(call: &BuiltinCall, entry: &str) -> BuiltinResult {
    let path = procfs::path(call.event.tid, entry);
    match std::fs::read_link(&path) {
        Ok(target) => cut(call, target.as_os_str().as_bytes()),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => cut(call, "<none>"),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}

fn offset(call: &mut BuiltinCall) -> BuiltinResult {
    let path = procfs::path(call.event.tid, &format!("fdinfo/{}", call.long(0)));
    let info = std::fs::read_to_string(path).unwrap_or_default();
    let position = info
        .lines()
        .find_map(|line| line.strip_prefix("pos:")?.trim().parse::<i64>().ok());
    Ok(position.unwrap_or(0).into())
}
