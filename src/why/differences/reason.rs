//! Names what lies behind a call that fails on one side only.
//!
//! A reason is given only where the runs' contexts or files show it. It is not proved: the experiment
//! shows that the failure is the cause, and this says why the kernel may have answered so.

use super::difference::{FailureReason, OneSidedFailure};
use crate::base::{Bytes, Pair};
use crate::trace::context::{Context, MountedFileSystem, capability_names};
use crate::why::run::survey::TraceSurvey;

/// The capabilities that let a call succeed, by how the call's name starts.
const CAPABILITIES_OF_CALLS: [(&str, &str); 16] = [
    ("bind", "CAP_NET_BIND_SERVICE"),
    ("socket", "CAP_NET_RAW"),
    ("setsockopt", "CAP_NET_ADMIN"),
    ("chown", "CAP_CHOWN"),
    ("fchown", "CAP_CHOWN"),
    ("lchown", "CAP_CHOWN"),
    ("chmod", "CAP_FOWNER"),
    ("fchmod", "CAP_FOWNER"),
    ("mknod", "CAP_MKNOD"),
    ("chroot", "CAP_SYS_CHROOT"),
    ("ptrace", "CAP_SYS_PTRACE"),
    ("mlock", "CAP_IPC_LOCK"),
    ("setpriority", "CAP_SYS_NICE"),
    ("sched_set", "CAP_SYS_NICE"),
    ("mount", "CAP_SYS_ADMIN"),
    ("unshare", "CAP_SYS_ADMIN"),
];
/// More names would not fit on a line.
const MOST_CAPABILITIES_NAMED: usize = 3;

/// On the failure's side `contexts` has that of the program whose call failed.
pub fn reason_for(
    failure: &OneSidedFailure,
    contexts: Pair<&Context>,
    surveys: Pair<&TraceSurvey>,
) -> Option<FailureReason> {
    let (own, other) = (contexts[failure.side], contexts[failure.side.other()]);
    if failure.swap.is_fatal {
        return filter(failure, own);
    }
    match failure.swap.errno {
        libc::EROFS | libc::ENOSPC | libc::EDQUOT | libc::EXDEV => mount(failure, own),
        libc::EACCES | libc::EPERM => mount(failure, own)
            .or_else(|| permissions(failure, surveys))
            .or_else(|| user(own, other))
            .or_else(|| capabilities(failure, own, other))
            .or_else(|| filter(failure, own)),
        libc::ENOSYS => filter(failure, own).or(reason(
            "the kernel lacks the call".to_owned(),
            "use a newer kernel".to_owned(),
        )),
        libc::EADDRINUSE => reason(
            "another socket has that address".to_owned(),
            "stop what listens there (`ss -lp` names it), or use another address".to_owned(),
        ),
        libc::ECONNREFUSED => reason(
            "nothing listens there".to_owned(),
            "start the server, or correct the address".to_owned(),
        ),
        libc::ENETUNREACH | libc::EADDRNOTAVAIL => network(own),
        _ => None,
    }
}

fn reason(text: String, advice: String) -> Option<FailureReason> {
    let file = None;
    Some(FailureReason { text, advice, file })
}

fn mount(failure: &OneSidedFailure, own: &Context) -> Option<FailureReason> {
    let mount = MountedFileSystem::holding(&own.mounts, failure.subject.as_path())?;
    let point = &mount.point;
    let runs_code = ["exec", "mmap"]
        .iter()
        .any(|call| failure.swap.syscall.starts_with(call));
    let (state, advice) = match failure.swap.errno {
        libc::EROFS => ("is read-only", format!("make {point} writable for it")),
        libc::ENOSPC => ("is full", format!("make room under {point}")),
        libc::EDQUOT => ("is over its quota", format!("make room under {point}")),
        libc::EXDEV => (
            "is not the one that the file comes from",
            "keep both paths on one file system".to_owned(),
        ),
        _ if runs_code && mount.has_option("noexec") => (
            "lets no code run",
            format!("mount {point} without noexec, or use another folder"),
        ),
        _ => return None,
    };
    reason(
        format!("the file system at {point} ({mount}) {state}"),
        advice,
    )
}

/// The file itself, or a folder above it, has another mode or owner.
fn permissions(failure: &OneSidedFailure, surveys: Pair<&TraceSurvey>) -> Option<FailureReason> {
    for path in failure.subject.as_path().ancestors() {
        let path = Bytes::from(path.to_owned());
        let states = surveys.map(|survey| Some(&survey.files.records.get(&path)?.state));
        let Some(states) = states.transpose() else {
            continue;
        };
        let shown = states.map(|state| {
            let (mode, owner) = (state.mode?, state.owner?);
            Some(format!(
                "mode {mode:04o}, owner {}:{}",
                owner.user, owner.group
            ))
        });
        if let Some(Pair { good, bad }) = shown.transpose()
            && good != bad
        {
            return Some(FailureReason {
                text: format!("{path} has {good} in the good run, and {bad} in the bad"),
                advice: format!("give {path} {good}"),
                file: Some(path),
            });
        }
    }
    None
}

fn user(own: &Context, other: &Context) -> Option<FailureReason> {
    let (own, other) = (own.ids.as_ref()?.euid, other.ids.as_ref()?.euid);
    if own == other {
        return None;
    }
    reason(
        format!("it runs as user {own}, and not as user {other}"),
        format!("give user {own} the right, or run it as user {other}"),
    )
}

fn capabilities(
    failure: &OneSidedFailure,
    own: &Context,
    other: &Context,
) -> Option<FailureReason> {
    let mut missing = capability_names(other.capabilities()? & !own.capabilities()?);
    let of_call = CAPABILITIES_OF_CALLS
        .iter()
        .find(|(call, _)| failure.swap.syscall.starts_with(call));
    let is_denied_file = failure.swap.errno == libc::EACCES && failure.subject.starts_with(b"/");
    let wanted = match of_call {
        _ if is_denied_file => Some("CAP_DAC_OVERRIDE"),
        Some((_, capability)) => Some(*capability),
        None => None,
    };
    match wanted {
        Some(wanted) => missing.retain(|name| name == wanted),
        // Nothing says that a capability has to do with it, and a filter is the likelier reason.
        None if has_filter(own) => return None,
        None => {}
    }
    let names = match missing.len() {
        0 => return None,
        1..=MOST_CAPABILITIES_NAMED => missing.join(", "),
        count => format!("{count} capabilities"),
    };
    reason(
        format!("it lacks {names}, which the other run has"),
        format!("grant it {names}, as with CapabilityBoundingSet= or --cap-add"),
    )
}

fn has_filter(context: &Context) -> bool {
    context.other.get("seccomp").is_some_and(|it| it != "off")
}

fn filter(failure: &OneSidedFailure, own: &Context) -> Option<FailureReason> {
    if !has_filter(own) && !failure.swap.is_fatal {
        return None;
    }
    let call = crate::base::escaped(&failure.swap.syscall);
    reason(
        "it runs under a seccomp filter".to_owned(),
        format!("allow {call} in the filter: SystemCallFilter=, or the container's profile"),
    )
}

fn network(own: &Context) -> Option<FailureReason> {
    let namespace = own.confinement.as_ref()?.namespaces.get("net")?;
    if namespace.private != Some(true) {
        return None;
    }
    reason(
        "it has a network namespace of its own".to_owned(),
        "give it a network: see PrivateNetwork=, or the container's --network".to_owned(),
    )
}
