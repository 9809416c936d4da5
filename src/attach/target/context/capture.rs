//! A process's context, as `/proc` shows it. What we may not read is left out.

use crate::base::Bytes;
use crate::base::procfs;
use crate::base::procfs::{Stat, Status};
use crate::trace::context::{Context, Descriptor, FileKind, Ids, LIMIT_NAMES, Limit};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// A server that we attach to may hold a million sockets; the lowest descriptors are the inherited ones.
const MAX_DESCRIPTORS: usize = 256;

/// For a process that is stopped at its exec, or was found running.
pub fn capture(pid: i32) -> Context {
    let proc = PathBuf::from(format!("/proc/{pid}"));
    let status = Status::of(pid).unwrap_or_default();
    Context {
        program: link(&proc.join("exe")).unwrap_or_default(),
        invoked_as: procfs::invoked_as(pid).map(Bytes::from),
        arguments: strings(&proc.join("cmdline")),
        environment: strings(&proc.join("environ")),
        directory: link(&proc.join("cwd")),
        umask: status.octal("Umask"),
        limits: limits(&proc),
        ids: ids(&status),
        descriptors: descriptors(pid),
        ignored_signals: status.bits("SigIgn"),
        blocked_signals: status.bits("SigBlk"),
        other: other(pid, &status),
        wall_clock: SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |since| since.as_nanos() as u64),
    }
}

fn link(path: &Path) -> Option<Bytes> {
    fs::read_link(path).ok().map(Bytes::from)
}

fn strings(path: &Path) -> Vec<Bytes> {
    let bytes = fs::read(path).unwrap_or_default();
    bytes
        .split_inclusive(|&byte| byte == 0)
        .map(|string| string.strip_suffix(&[0]).unwrap_or(string).into())
        .collect()
}

fn limits(proc: &Path) -> BTreeMap<String, Limit> {
    const LABEL_WIDTH: usize = 26;
    let parse = |(row, name): (&str, &str)| {
        let mut values = row
            .get(LABEL_WIDTH..)?
            .split_whitespace()
            .map(|value| value.parse().ok());
        Some((
            name.to_owned(),
            Limit {
                soft: values.next()?,
                hard: values.next()?,
            },
        ))
    };
    let table = fs::read_to_string(proc.join("limits")).unwrap_or_default();
    table
        .lines()
        .skip(1)
        .zip(LIMIT_NAMES)
        .filter_map(parse)
        .collect()
}

fn ids(status: &Status) -> Option<Ids> {
    let list = |name| {
        status
            .field(name)?
            .split_whitespace()
            .map(|word| word.parse().ok())
            .collect::<Option<Vec<u32>>>()
    };
    let [uid, euid] = *list("Uid")?.first_chunk()?;
    let [gid, egid] = *list("Gid")?.first_chunk()?;
    Some(Ids {
        uid,
        euid,
        gid,
        egid,
        groups: list("Groups")?,
    })
}

fn descriptors(pid: i32) -> Vec<Descriptor> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten();
    let numbers = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .take(MAX_DESCRIPTORS);
    let with_flags = |number| {
        let flags = Status::read(pid, &format!("fdinfo/{number}"))?.octal("flags")?;
        Some(Descriptor {
            flags: flags as i32,
            ..descriptor(pid, number)?
        })
    };
    numbers.filter_map(with_flags).collect()
}

/// Without its flags.
pub(super) fn descriptor(pid: i32, number: i32) -> Option<Descriptor> {
    let entry = PathBuf::from(format!("/proc/{pid}/fd/{number}"));
    let kind = fs::metadata(&entry).map_or(FileKind::Other, |file| {
        FileKind::of(file.mode(), file.rdev())
    });
    Some(Descriptor {
        number,
        kind,
        path: link(&entry)?,
        flags: 0,
    })
}

fn other(pid: i32, status: &Status) -> BTreeMap<String, String> {
    let stat = Stat::of(pid);
    let stat_field = |number| stat.as_ref()?.field(number);
    let seccomp = |mode| match mode {
        "0" => "off",
        "1" => "strict",
        _ => "filter",
    };
    let root = link(&procfs::path(pid, "root")).map(|root| root.to_string());
    let facts = [
        ("seccomp", status.field("Seccomp").map(seccomp)),
        ("no_new_privs", status.field("NoNewPrivs")),
        ("capabilities", status.field("CapEff")),
        ("cpus", status.field("Cpus_allowed_list")),
        (
            "controlling terminal",
            stat_field(7).map(|device| if device == "0" { "no" } else { "yes" }),
        ),
        ("nice", stat_field(19)),
        ("root directory", root.as_deref()),
    ];
    facts
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_context_is_what_we_know_it_to_be() {
        let context = capture(std::process::id() as i32);
        assert_eq!(
            context.arguments,
            std::env::args_os().map(Bytes::from).collect::<Vec<_>>()
        );
        assert_eq!(
            context.directory,
            Some(std::env::current_dir().unwrap().into())
        );
        assert_eq!(context.ids.unwrap().euid, nix::unistd::geteuid().as_raw());
        let (soft, _) =
            nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE).unwrap();
        assert_eq!(context.limits["RLIMIT_NOFILE"].soft, Some(soft));
        assert_ne!(
            context.ignored_signals & 1 << (libc::SIGPIPE - 1),
            0,
            "Rust's runtime ignores SIGPIPE"
        );
        assert!(context.invoked_as.is_some());
    }
}
