//! Whether the program that a trace names may be run here, and as whom.
//!
//! A trace is a file like any other, and may come from anyone. So its program runs under the
//! recorded ids and confinement or not at all, and a file that belongs to one user cannot ask for
//! the ids of another.

use super::error::Error;
use super::run::survey::StartedProgram;
use crate::base::remark;
use crate::trace::Trace;
use crate::trace::context::{Context, Ids, Limit};
use nix::unistd::{Gid, User, getgrouplist};
use std::ffi::CString;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Attributes that tell of confinement in a trace without `Context::confinement`, each with its
/// value in a process that is not confined.
const UNCONFINED: [(&str, &str); 3] = [
    ("root directory", "/"),
    ("seccomp", "off"),
    ("no_new_privs", "0"),
];

/// Where a trace came from, and who can have written it.
pub struct TraceOrigin {
    pub path: PathBuf,
    owner: u32,
    /// Users other than its owner and root may write to it.
    is_shared: bool,
}

/// Opens a trace. Its owner is that of the very file that is read, whatever becomes of the path.
pub fn open_trace(path: &Path) -> Result<(Trace, TraceOrigin), Error> {
    let unreadable = |source| Error::Open {
        path: path.to_owned(),
        source,
    };
    let file = File::open(path).map_err(unreadable)?;
    let metadata = file.metadata().map_err(unreadable)?;
    let is_group_writable = metadata.mode() & libc::S_IWGRP != 0 && metadata.gid() != 0;
    let origin = TraceOrigin {
        path: path.to_owned(),
        owner: metadata.uid(),
        is_shared: is_group_writable || metadata.mode() & libc::S_IWOTH != 0,
    };
    Ok((Trace::from_file(file, path)?, origin))
}

/// What may be done with the run that a trace holds.
pub struct TrustedRun {
    /// The recorded context, as far as we can bring it about.
    pub context: Context,
    /// Why its command cannot be run here, in words that complete "since …". Its values may still be
    /// given to the other run.
    pub obstacle: Option<String>,
    /// What confined it and would not confine a re-run, in words that complete "it ran with …".
    pub missing_confinement: Option<String>,
}

/// `ours` is our own context. The error tells why nothing of the trace may be used in a run, and
/// completes "nothing was run, since …".
pub fn trusted_run(
    program: &StartedProgram,
    origin: &TraceOrigin,
    ours: &Context,
) -> Result<TrustedRun, String> {
    let mut context = program.context.clone();
    let path = origin.path.display();
    let missing_confinement = missing_confinement(&context, origin, ours)?;
    let mut obstacle = None;
    if let Some(missing) = &missing_confinement {
        obstacle = Some(format!(
            "the process in {path} ran with {missing}, and a re-run would not"
        ));
    } else if !context.program.as_path().is_file() || context.arguments.is_empty() {
        obstacle = Some(format!("{} is not on this machine", context.program));
    } else if let Some(directory) = &context.directory
        && !directory.as_path().is_dir()
    {
        obstacle = Some(format!("the directory {directory} is not on this machine"));
    }
    let (Some(recorded_ids), Some(our_ids)) = (&context.ids, &ours.ids) else {
        return Err(format!("{path} does not say which user ran it"));
    };
    // The users of another machine or of a container are not ours. One who is not root has vouched
    // for such a trace by making it their own file.
    let boots = [&context, ours].map(|it| it.confinement.as_ref().map(|it| &it.boot));
    let is_from_elsewhere = missing_confinement.is_some() || boots[0] != boots[1];
    if our_ids.euid != 0 && origin.owner == our_ids.euid && is_from_elsewhere {
        context.ids = Some(our_ids.clone());
    } else {
        context.ids = Some(ids_to_run_with(recorded_ids, our_ids, origin)?);
    }

    // A hard limit cannot be raised without a capability that even root often lacks.
    for (name, limit) in &mut context.limits {
        if let Some(ceiling) = ours.limits.get(name).and_then(|own| own.hard) {
            let lowered = |value: Option<u64>| Some(value.unwrap_or(ceiling).min(ceiling));
            *limit = Limit {
                soft: lowered(limit.soft),
                hard: lowered(limit.hard),
            };
        }
    }
    // A re-run keeps a descriptor of ours that it is recorded to have had. Another user's trace
    // must not get one by describing it.
    if our_ids.euid == 0 && origin.owner != 0 {
        context
            .descriptors
            .retain(|it| it.number <= libc::STDERR_FILENO || !ours.descriptors.contains(it));
    }
    // A process that was found running has opened the others itself, and will again.
    if program.attached {
        context
            .descriptors
            .retain(|it| it.number <= libc::STDERR_FILENO);
    }
    Ok(TrustedRun {
        context,
        obstacle,
        missing_confinement,
    })
}

/// A re-run is confined as we are, so that must be no less than the recorded process was.
fn missing_confinement(
    context: &Context,
    origin: &TraceOrigin,
    ours: &Context,
) -> Result<Option<String>, String> {
    let path = origin.path.display();
    Ok(match (&context.confinement, &ours.confinement) {
        (Some(recorded), Some(own)) => recorded.missing_from(own),
        (Some(_), None) => return Err("our own confinement cannot be read from /proc".to_owned()),
        (None, _) => {
            remark(format_args!(
                "warning: {path} is from an older release, and does not tell whether its process \
                 had namespaces of its own"
            ));
            missing_by_attributes(context, ours)
        }
    })
}

fn missing_by_attributes(context: &Context, ours: &Context) -> Option<String> {
    let is_unlike_ours = |name: &str| context.other.get(name) != ours.other.get(name);
    for (name, unconfined) in UNCONFINED {
        if context.other.get(name).is_some_and(|it| it != unconfined) && is_unlike_ours(name) {
            return Some(format!("another setting of {name}"));
        }
    }
    let is_root = |context: &Context| context.ids.as_ref().is_some_and(Ids::is_root);
    if is_root(context) && is_root(ours) && is_unlike_ours("capabilities") {
        return Some("other capabilities".to_owned());
    }
    None
}

fn ids_to_run_with(recorded: &Ids, ours: &Ids, origin: &TraceOrigin) -> Result<Ids, String> {
    let path = origin.path.display();
    if ours.euid != 0 {
        if recorded.uid == 0 || recorded.uid == ours.uid {
            return Ok(ours.clone());
        }
        return Err(format!(
            "{path} was recorded as user {}; run this as that user, or as root",
            recorded.uid
        ));
    }
    // The loader distrusts the environment of such a program only if the exec itself changes ids.
    // In a re-run it would heed the user's `LD_PRELOAD`, with the program's rights.
    if recorded.uid != 0 && (recorded.uid != recorded.euid || recorded.gid != recorded.egid) {
        return Err(format!(
            "the program in {path} ran set-user-id or set-group-id; \
             give both commands with --good and --bad"
        ));
    }
    if origin.owner == 0 && origin.is_shared {
        return Err(format!(
            "other users can write to {path}; if you trust it, chmod go-w it"
        ));
    }
    if origin.owner != 0 && !are_ids_of(origin.owner, recorded) {
        return Err(format!(
            "{path} belongs to user {} but asks for other ids; if you trust it, copy it",
            origin.owner
        ));
    }
    Ok(recorded.clone())
}

/// Whether `ids` are no more than that user has.
fn are_ids_of(user: u32, ids: &Ids) -> bool {
    let Some(groups) = groups_of(user) else {
        return false;
    };
    let mut asked = [&ids.gid, &ids.egid].into_iter().chain(&ids.groups);
    ids.uid == user && ids.euid == user && asked.all(|&it| groups.contains(&Gid::from_raw(it)))
}

/// `None` if they cannot be looked up.
fn groups_of(user: u32) -> Option<Vec<Gid>> {
    match User::from_uid(user.into()).ok()? {
        Some(entry) => getgrouplist(&CString::new(entry.name).ok()?, entry.gid).ok(),
        // A user without an entry has no group but the one of the same number.
        None => Some(vec![user.into()]),
    }
}
