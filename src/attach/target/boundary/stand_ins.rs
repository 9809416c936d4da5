//! Leads the calls that name a swapped path to a file of ours that stands in for it.
//!
//! Each stand-in has a folder of its own, and the name of the file that it replaces. It is made when
//! it is first needed, and anew for each run, since the run may write to it. A stand-in for a missing
//! file is a name that nothing has. What is beneath a swapped folder is looked for beneath its
//! stand-in.
//!
//! Once the tree replaces the file whole, what was there no longer matters. The swap then ends, so
//! that the command's later steps find the new file where they expect it. Under a guard that holds only
//! if the command replaces that file anyway, and has not gone by its stand-in. Otherwise the new contents
//! may come from the other run's, and they go to the stand-in.

use super::paths::{FileView, NamedPath, PathEffect};
use super::snapshot::OwnPaths;
use super::thread::{CallInProgress, CallingThread};
use crate::attach::target::context::{GuardRules, StandIn, Swaps};
use crate::base::{Bytes, procfs};
use nix::fcntl::OFlag;
use rustc_hash::{FxHashMap, FxHashSet};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

enum StandInState {
    Unused,
    /// Where we see it.
    Made(PathBuf),
    /// The real file is as wanted already, or the tree has replaced it.
    Ended,
}

pub struct StandIns<'s> {
    folder: &'s Path,
    by_path: FxHashMap<&'s Path, (&'s StandIn, StandInState)>,
    made: usize,
    guard: Option<&'s GuardRules>,
    /// The swapped paths that the tree has read, or has found missing.
    consulted: FxHashSet<Bytes>,
}

impl<'s> StandIns<'s> {
    pub fn new(folder: &'s Path, swaps: &'s Swaps) -> StandIns<'s> {
        let mut by_path = FxHashMap::default();
        for swap in &swaps.files {
            if let Some(stand_in) = &swap.stand_in {
                by_path.insert(swap.path.as_path(), (stand_in, StandInState::Unused));
            }
        }
        StandIns {
            folder,
            by_path,
            made: 0,
            guard: swaps.guard.as_ref(),
            consulted: FxHashSet::default(),
        }
    }

    /// At the entry of a call.
    pub fn redirect(
        &mut self,
        thread: &CallingThread,
        call: &mut CallInProgress,
        own: &OwnPaths,
    ) -> io::Result<()> {
        for named in call.paths.clone() {
            if self.ends_swap(thread.view(), &named) {
                continue;
            }
            if let [source, target] = &call.paths[..]
                && named.argument == target.argument
                && target.effect == PathEffect::Replace
                && own.contains(source.path.as_path())
                && !call.has_replaced(source.argument)
                && self.move_into_stand_in(thread.view(), source, target)?
            {
                call.skip(0);
                return Ok(());
            }
            // A program that is there is swapped after its exec, so that a script keeps its name.
            let is_swapped_later = named.effect == PathEffect::Execute
                && thread.view().metadata(named.path.as_path()).is_ok()
                && self.is_file(named.path.as_path());
            if !is_swapped_later && let Some(path) = self.path_for(thread.view(), &named.path)? {
                call.replace_argument(thread, named.argument, &[&path[..], &[0]].concat())?;
            }
        }
        Ok(())
    }

    fn ends_swap(&mut self, view: FileView, named: &NamedPath) -> bool {
        let path = named.path.as_path();
        let Some((stand_in, state)) = self.by_path.get_mut(path) else {
            return false;
        };
        let is_file = matches!(stand_in, StandIn::File { .. });
        let is_read = matches!(
            named.effect,
            PathEffect::Read | PathEffect::Update { reads: true }
        );
        let is_missing = matches!(stand_in, StandIn::Missing | StandIn::DanglingLink);
        if is_read || named.effect == PathEffect::Inspect && is_missing {
            self.consulted.insert(named.path.clone());
        }
        let is_protected = self.guard.is_some_and(|rules| {
            let may_replace =
                rules.changed.contains(&named.path) && !self.consulted.contains(&named.path);
            !may_replace && view.metadata(path).is_ok()
        });
        let ends = match named.effect {
            _ if is_protected => false,
            PathEffect::Replace => !matches!(stand_in, StandIn::Folder),
            PathEffect::Remove => is_file && view.metadata(path).is_ok(),
            _ => false,
        };
        if ends {
            *state = StandInState::Ended;
        }
        ends
    }

    /// Does the work of a rename onto a swapped file, since its stand-in may be on another file system.
    /// Returns whether it has.
    fn move_into_stand_in(
        &mut self,
        view: FileView,
        source: &NamedPath,
        target: &NamedPath,
    ) -> io::Result<bool> {
        let from = view.outside_path(source.path.as_path());
        if !from.symlink_metadata().is_ok_and(|it| it.is_file()) {
            return Ok(false);
        }
        let Some(stand_in) = self.made_for(view, target.path.as_path())? else {
            return Ok(false);
        };
        // The tree can write to that folder, so what is there may be a link by now.
        let _ = fs::remove_file(&stand_in);
        let mut file = File::create_new(&stand_in)?;
        let mut contents = view.open(source.path.as_path(), OFlag::O_RDONLY | OFlag::O_NOFOLLOW)?;
        io::copy(&mut contents, &mut file)?;
        let status = contents.metadata()?;
        file.set_permissions(Permissions::from_mode(status.mode() & 0o777))?;
        if nix::unistd::geteuid().is_root() {
            std::os::unix::fs::fchown(&file, Some(status.uid()), Some(status.gid()))?;
        }
        fs::remove_file(from)?;
        Ok(true)
    }

    /// Whether the path itself has a regular file for a stand-in.
    pub fn is_file(&self, path: &Path) -> bool {
        matches!(self.by_path.get(path), Some((StandIn::File { .. }, _)))
    }

    /// The swapped entries of a folder, by name.
    pub fn within(&self, folder: &Path) -> Vec<(Bytes, &'s StandIn)> {
        let mut found = Vec::new();
        for (path, (stand_in, state)) in &self.by_path {
            if path.parent() == Some(folder) && !matches!(state, StandInState::Ended) {
                let name = path.file_name().unwrap_or_default().to_owned();
                found.push((Bytes::from(name), *stand_in));
            }
        }
        found.sort_by(|a, b| a.0.cmp(&b.0));
        found
    }

    /// The path by which the thread reaches what stands in for `path`, if anything does.
    pub fn path_for(&mut self, view: FileView, path: &Bytes) -> io::Result<Option<Bytes>> {
        for swapped in path.as_path().ancestors() {
            let Some(mut stand_in) = self.made_for(view, swapped)? else {
                continue;
            };
            stand_in.extend(
                path.as_path()
                    .strip_prefix(swapped)
                    .unwrap_or(Path::new("")),
            );
            return Ok(Some(reachable(view, self.folder, &stand_in)?.into()));
        }
        Ok(None)
    }

    /// The path for which one of our files stands in.
    pub fn original_of(&self, path: &Path) -> Option<Bytes> {
        if !path.starts_with(self.folder) {
            return None;
        }
        for (&original, (_, state)) in &self.by_path {
            if let StandInState::Made(stand_in) = state
                && let Ok(rest) = path.strip_prefix(stand_in)
            {
                let mut original = original.to_owned();
                original.extend(rest);
                return Some(original.into());
            }
        }
        None
    }

    fn made_for(&mut self, view: FileView, path: &Path) -> io::Result<Option<PathBuf>> {
        let Some((stand_in, state)) = self.by_path.get_mut(path) else {
            return Ok(None);
        };
        if matches!(state, StandInState::Unused) {
            let real = view.metadata(path);
            let is_as_wanted = match stand_in {
                StandIn::Missing => real.is_err() && !view.outside_path(path).is_symlink(),
                StandIn::DanglingLink => false,
                StandIn::Folder => real.is_ok_and(|real| real.is_dir()),
                StandIn::File { source, .. } => source.is_none() && real.is_ok(),
            };
            *state = StandInState::Ended;
            if !is_as_wanted {
                self.made += 1;
                let home = self.folder.join(self.made.to_string());
                let own = home.join(path.file_name().unwrap_or_default());
                make(stand_in, &home, &own, view)?;
                *state = StandInState::Made(own);
            }
        }
        Ok(match state {
            StandInState::Made(own) => Some(own.clone()),
            _ => None,
        })
    }
}

/// Makes a stand-in at `own`, in the new folder `home`, which only the thread's user may enter.
fn make(stand_in: &StandIn, home: &Path, own: &Path, view: FileView) -> io::Result<()> {
    tracing::debug!(?own, "making a stand-in");
    fs::DirBuilder::new().mode(0o700).create(home)?;
    let mut made = vec![home];
    match stand_in {
        StandIn::Missing => {}
        // It leads into our folder, so that a write through it changes nothing of the user's.
        StandIn::DanglingLink => std::os::unix::fs::symlink("../missing", own)?,
        StandIn::Folder => {
            fs::create_dir(own)?;
            made.push(own);
        }
        StandIn::File {
            source,
            mode,
            modified,
        } => {
            let mut file = File::create_new(own)?;
            if let Some(source) = source {
                io::copy(&mut File::open(source.as_path())?, &mut file)?;
            }
            // A file from another's trace must never become a set-user-id program here.
            file.set_permissions(Permissions::from_mode(mode & 0o777))?;
            if let Some(nanos) = modified.and_then(|nanos| u64::try_from(nanos).ok()) {
                file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos))?;
            }
            made.push(own);
        }
    }
    if nix::unistd::geteuid().is_root()
        && let Some(status) = procfs::status(view.tid)
    {
        // The folder comes last, so that its new owner cannot put a link in the file's place.
        for path in made.into_iter().rev() {
            std::os::unix::fs::lchown(path, Some(status.euid), Some(status.egid))?;
        }
    }
    Ok(())
}

/// A path by which the thread reaches `path`, which is under our `folder`. One with a private `/tmp`
/// can mostly still go through our entry in `/proc`.
fn reachable(view: FileView, folder: &Path, path: &Path) -> io::Result<PathBuf> {
    let ours = fs::metadata(folder)?;
    let is_ours = |seen: fs::Metadata| (seen.dev(), seen.ino()) == (ours.dev(), ours.ino());
    if view.metadata(folder).is_ok_and(is_ours) {
        return Ok(path.to_owned());
    }
    let us = FileView {
        tid: std::process::id() as i32,
    };
    if fs::metadata(view.outside_path(&us.outside_path(folder))).is_ok_and(is_ours) {
        return Ok(us.outside_path(path));
    }
    Err(io::Error::other(
        "it cannot see our temporary folder; set TMPDIR to a folder that it shares with us",
    ))
}
