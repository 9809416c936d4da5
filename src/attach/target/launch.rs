//! Starting a command, held until we are ready for it.

use crate::attach::error::Error;
use crate::attach::sys::process;
use crate::attach::sys::process::Credentials;
use crate::trace::note::Ending;
use nix::fcntl::OFlag;
use nix::unistd::{Pid, Uid, User, geteuid, getgrouplist, pipe2, setpgid};
use std::ffi::{CString, OsString};
use std::io::{self, Read};
use std::os::{fd::OwnedFd, unix::ffi::OsStrExt};

/// A child that has not yet run its command. If this is dropped before `release`, it never does.
pub struct Launched {
    pub pid: i32,
    /// `Detached` until the engine has seen it end.
    pub ending: Ending,
    command: OsString,
    /// A byte written here lets the child go on.
    go: OwnedFd,
    /// The child writes its errno here if the exec fails.
    failure: OwnedFd,
}

impl Launched {
    /// Forks the child that will run `words`, as `user` if one is given.
    pub fn hold(words: &[OsString], user: Option<&str>) -> Result<Launched, Error> {
        let command = words.first().cloned().unwrap_or_default();
        let words: Result<Vec<CString>, _> = words
            .iter()
            .map(|word| CString::new(word.as_bytes()))
            .collect();
        let words = match words {
            Ok(words) if !words.is_empty() => words,
            _ => {
                let source = io::ErrorKind::NotFound.into();
                return Err(Error::Launch { command, source });
            }
        };
        let credentials = match user {
            Some(user) => credentials_of(user)?,
            None => None,
        };
        let pipe = || pipe2(OFlag::O_CLOEXEC).map_err(Error::system("make a pipe"));
        let (wait, go) = pipe()?;
        let (failure, report) = pipe()?;
        let pid = process::fork_command(
            &words,
            credentials.as_ref(),
            [wait, report],
            [&go, &failure],
        );
        Ok(Launched {
            pid: pid.map_err(Error::system("fork the command"))?,
            ending: Ending::Detached,
            command,
            go,
            failure,
        })
    }

    /// Moves the child to another process group of our session.
    pub fn join(&self, group: Pid) -> Result<(), Error> {
        setpgid(Pid::from_raw(self.pid), group).map_err(Error::system("set the process group"))
    }

    /// Whether the command has yet to end.
    pub fn is_running(&self) -> bool {
        self.ending == Ending::Detached
    }

    /// Lets the child run its command.
    pub fn release(&self) {
        // It fails only if the child was killed, which its wait status tells.
        let _ = nix::unistd::write(&self.go, &[1]);
    }

    /// Once the child has ended: why it could not run the command, if that is what happened.
    pub fn check(self) -> Result<(), Error> {
        let mut errno = [0; 4];
        match std::fs::File::from(self.failure).read_exact(&mut errno) {
            Ok(()) => {
                let source = io::Error::from_raw_os_error(i32::from_ne_bytes(errno));
                Err(Error::Launch {
                    command: self.command,
                    source,
                })
            }
            Err(_) => Ok(()),
        }
    }
}

/// The user with this name, or else with this number.
fn find_user(name: &str) -> Option<User> {
    if let Ok(Some(user)) = User::from_name(name) {
        return Some(user);
    }
    User::from_uid(Uid::from_raw(name.parse().ok()?)).ok()?
}

/// The ids and groups of a user, or `None` if we are that user already.
fn credentials_of(name: &str) -> Result<Option<Credentials>, Error> {
    let Some(user) = find_user(name) else {
        return Err(Error::NoSuchUser(name.into()));
    };
    if user.uid == geteuid() {
        return Ok(None);
    }
    if !geteuid().is_root() {
        return Err(Error::UserNeedsRoot(name.into()));
    }
    let login = CString::new(user.name).map_err(Error::system("look up the user's groups"))?;
    let groups =
        getgrouplist(&login, user.gid).map_err(Error::system("look up the user's groups"))?;
    let groups = groups.iter().map(|group| group.as_raw()).collect();
    Ok(Some(Credentials {
        uid: user.uid.as_raw(),
        gid: user.gid.as_raw(),
        groups,
    }))
}
