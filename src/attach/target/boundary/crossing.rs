//! The steps that are taken at an exec, and at the entry and the exit of a system call.

use super::clock::ClockShifts;
use super::descriptors::NO_DESCRIPTOR;
use super::failures::InjectedFailures;
use super::paths::FileView;
use super::repeatable::RepeatableCall;
use super::snapshot::{FileSnapshot, OwnPaths, StateExtent};
use super::stand_ins::StandIns;
use super::streams::StandardStreams;
use super::thread::{CallInProgress, CallingThread};
use super::{answers, guard, listing, status, subject};
use crate::arch::syscalls;
use crate::attach::target::context::{self, FileSwap, Reopen, Swaps};
use crate::base::{Bytes, procfs};
use crate::probe::{Needs, Syscall};
use crate::trace::context::{ContentId, Context, FileKind, Input, InputCall, MountedFileSystem};
use crate::trace::note::Note;
use rustc_hash::FxHashMap;
use std::io;
use std::path::{Path, PathBuf};

/// What there is to tell the observer after a step.
#[derive(Default)]
pub struct Crossed {
    pub contents: Vec<(ContentId, Vec<u8>)>,
    pub notes: Vec<Note>,
    pub warnings: Vec<String>,
}

pub struct Boundary<'s> {
    swaps: &'s Swaps,
    file_swaps: FxHashMap<&'s Bytes, &'s FileSwap>,
    stand_ins: StandIns<'s>,
    failures: InjectedFailures<'s>,
    clocks: ClockShifts,
    /// `None` unless files are kept.
    snapshot: Option<FileSnapshot>,
    own: OwnPaths,
    streams: StandardStreams,
    notes_inputs: bool,
    /// Whether the paths of every call are read. Otherwise only those of inputs are, at their exits.
    watches_paths: bool,
    /// `Confinement::mounts` of the last context that was given its table of mounts.
    noted_mounts: Option<Option<u64>>,
    notes: Vec<Note>,
}

impl<'s> Boundary<'s> {
    pub fn new(needs: Needs, swaps: &'s Swaps) -> Boundary<'s> {
        Boundary {
            swaps,
            file_swaps: swaps.files.iter().map(|swap| (&swap.path, swap)).collect(),
            stand_ins: StandIns::new(swaps.folder.as_path(), swaps),
            failures: InjectedFailures::new(&swaps.failures),
            clocks: ClockShifts::default(),
            snapshot: needs.files.then(|| FileSnapshot::new(needs.packages)),
            own: OwnPaths::default(),
            streams: StandardStreams::default(),
            notes_inputs: needs.inputs,
            watches_paths: needs.files || !swaps.is_empty(),
            noted_mounts: None,
            notes: Vec::new(),
        }
    }

    /// What the steps since the last call have to tell.
    pub fn take_news(&mut self) -> Crossed {
        let mut crossed = Crossed::default();
        if let Some(snapshot) = &mut self.snapshot {
            let news = std::mem::take(&mut snapshot.news);
            let files = news.files.into_iter().map(Box::new);
            crossed.notes.extend(files.map(Note::File));
            crossed.contents = news.contents;
            crossed.warnings = news.warnings;
        }
        crossed.notes.append(&mut self.notes);
        crossed
    }

    /// At the end of an exec: the path of what stands in for the program, if anything does.
    pub fn stand_in_for_program(&mut self, thread: &CallingThread) -> io::Result<Option<Bytes>> {
        match thread.view().link("exe") {
            Some(program) if self.stand_ins.is_file(program.as_path()) => {
                self.stand_ins.path_for(thread.view(), &program)
            }
            _ => Ok(None),
        }
    }

    /// The path by which we can open the file that a thread finds at the absolute `path`.
    pub fn path_from_outside(&mut self, tid: i32, path: &Path) -> Option<PathBuf> {
        let view = FileView { tid };
        let stand_in = self.stand_ins.path_for(view, &path.to_owned().into());
        match stand_in.ok()? {
            Some(stand_in) => Some(view.outside_path(stand_in.as_path())),
            None => Some(view.outside_path(path)),
        }
    }

    /// For a process that has just been caught: its descriptors that must be opened again, since they
    /// read swapped files.
    pub fn stand_ins_for_descriptors(
        &mut self,
        thread: &CallingThread,
    ) -> io::Result<Vec<(i32, Option<Reopen>)>> {
        let mut reopened = Vec::new();
        if self.swaps.files.is_empty() {
            return Ok(reopened);
        }
        for descriptor in context::capture(thread.tid).descriptors {
            if descriptor.is_read_only()
                && let Some(real) = thread.path_of(descriptor.number)
                && self.stand_ins.is_file(real.as_path())
                && let Some(path) = self.stand_ins.path_for(thread.view(), &real)?
            {
                let flags = libc::O_RDONLY;
                reopened.push((descriptor.number, Some(Reopen { path, flags })));
            }
        }
        Ok(reopened)
    }

    /// At the end of an exec: completes the context that is about to be noted.
    pub fn describe_exec(
        &mut self,
        thread: &CallingThread,
        context: &mut Context,
        is_caught: bool,
    ) {
        if let Some(original) = self.stand_ins.original_of(context.program.as_path()) {
            context.program = original;
        }
        for descriptor in &mut context.descriptors {
            if let Some(original) = self.stand_ins.original_of(descriptor.path.as_path()) {
                descriptor.path = original;
            }
        }
        let mounts = context.confinement.as_ref().and_then(|it| it.mounts);
        if self.noted_mounts.replace(mounts) != Some(mounts) || is_caught {
            for mount in procfs::mounts(thread.tid) {
                let noted = MountedFileSystem::new(mount.point.into(), mount.kind, mount.options);
                context.mounts.push(noted);
            }
        }
    }

    /// At the end of an exec, once that has been noted.
    pub fn exec(
        &mut self,
        thread: &CallingThread,
        context: &Context,
        is_caught: bool,
    ) -> io::Result<()> {
        let view = thread.view();
        if is_caught {
            self.streams.start(thread, self.snapshot.is_some());
        }
        if let Some(snapshot) = &mut self.snapshot {
            let mut read = vec![context.program_inside_root()];
            for descriptor in &context.descriptors {
                if descriptor.kind == FileKind::File && descriptor.is_read_only() {
                    read.extend(thread.path_of(descriptor.number));
                }
            }
            for path in read {
                let original = self.stand_ins.original_of(path.as_path()).unwrap_or(path);
                snapshot.note(view, original.as_path(), StateExtent::Contents, &self.own);
            }
        }
        self.clocks.exec(thread.tid, context, &self.swaps.clocks)
    }

    /// At the entry of a call.
    pub fn enter(
        &mut self,
        thread: &mut CallingThread,
        call: &Syscall,
    ) -> io::Result<CallInProgress> {
        let mut call = CallInProgress::new(call);
        if !self.watches_paths {
            return Ok(call);
        }
        call.paths = thread.named_paths(&call);
        let mut listed = None;
        if call.number == libc::SYS_getdents64 {
            listed = thread.path_of(call.arguments[0] as i32);
        }
        if let Some(snapshot) = &mut self.snapshot {
            for named in &call.paths {
                snapshot.before_call(thread.view(), named, &self.own);
            }
            if let Some(folder) = &listed {
                snapshot.note(
                    thread.view(),
                    folder.as_path(),
                    StateExtent::Entries,
                    &self.own,
                );
            }
        }
        self.failures.inject(thread, &mut call)?;
        if !call.is_skipped() {
            self.swap_at_entry(thread, &mut call, listed)?;
        }
        call.begin(thread)?;
        Ok(call)
    }

    /// `listed` is the folder that the call lists.
    fn swap_at_entry(
        &mut self,
        thread: &mut CallingThread,
        call: &mut CallInProgress,
        listed: Option<Bytes>,
    ) -> io::Result<()> {
        if let Some(folder) = listed {
            let swapped = self.stand_ins.within(folder.as_path());
            let order = self
                .file_swaps
                .get(&folder)
                .and_then(|it| it.order.as_deref());
            if !swapped.is_empty() || order.is_some() {
                return listing::answer(thread, call, &swapped, order);
            }
        }
        if let Some(text) = self.swapped_link(thread, call) {
            status::answer_link(thread, call, &text);
            return Ok(());
        }
        self.stand_ins.redirect(thread, call, &self.own)?;
        if call.is_skipped() {
            return Ok(());
        }
        self.clocks.shift_deadline(thread, call)?;
        if let Some(rules) = &self.swaps.guard
            && let Some(subject) = guard::forbidden(rules, &self.own, thread, call)
        {
            call.fail(libc::EPERM);
            self.notes.push(Note::Changed {
                subject,
                was_refused: true,
            });
        }
        Ok(())
    }

    /// The text with which a `readlinkat` must answer. A program that runs from a stand-in must still
    /// find the files that lie beside its own.
    fn swapped_link(&self, thread: &CallingThread, call: &CallInProgress) -> Option<Bytes> {
        if call.number != libc::SYS_readlinkat {
            return None;
        }
        let path = &call.paths.first()?.path;
        if path.as_path() == std::path::Path::new("/proc/self/exe") {
            return self.stand_ins.original_of(thread.program);
        }
        self.file_swaps.get(path)?.link.clone()
    }

    /// At the exit of a call, before anything else looks at its result.
    pub fn exit(&mut self, thread: &mut CallingThread, call: &CallInProgress) -> io::Result<()> {
        call.end(thread)?;
        let result = thread.registers.syscall_result();
        if syscalls::is_error(result) || self.swaps.is_empty() {
            return Ok(());
        }
        if !self.file_swaps.is_empty()
            && status::is_status_call(call.number)
            && let Some(path) = subject::subject(thread, call)
            && !self.own.contains(path.as_path())
            && let Some(swap) = self.file_swaps.get(&path)
        {
            status::overwrite(thread, call, swap)?;
        }
        answers::overwrite(thread, call, result, &self.swaps.answers)?;
        self.clocks.shift_answer(thread, call, result)
    }

    /// Notes a call that has ended for good: `finished` has its result.
    pub fn note(
        &mut self,
        thread: &mut CallingThread,
        mut call: CallInProgress,
        finished: &Syscall,
    ) {
        let result = finished.result.unwrap_or_default();
        let input = context::input(thread.tid, finished, &thread.stopped());
        if let Some(mut input) = input {
            self.complete(thread, &mut call, &mut input, finished);
            self.notes.push(Note::Input(input));
        }
        self.note_changes(thread, &call, !syscalls::is_error(result));
        if syscalls::is_error(result) {
            return;
        }
        if let Some(note) = self.streams.after_call(thread, &call, result as usize) {
            self.notes.push(note);
        }
        if matches!(call.number, libc::SYS_openat | libc::SYS_openat2) {
            let path = call.paths.pop().map(|named| named.path);
            thread.files.opened(result as i32, path);
        } else {
            thread
                .files
                .count_successes(subject::descriptor(&call), call.number, 1);
            thread.files.follow(call.number, &call.arguments, result);
        }
    }

    /// Notes a call whose entry we have not seen. Nothing can have been swapped in it.
    pub fn note_unseen(&mut self, thread: &mut CallingThread, finished: &Syscall) {
        self.note(thread, CallInProgress::new(finished), finished);
    }

    /// For a call that has just succeeded and been noted: how to note it without a stop, if that can be done.
    pub fn repeatable(
        &self,
        thread: &mut CallingThread,
        finished: &Syscall,
    ) -> Option<RepeatableCall> {
        if !self.swaps.is_empty() {
            return None;
        }
        let mut repeatable = RepeatableCall::new(thread, finished)?;
        if self.notes_inputs {
            repeatable.input = context::input(thread.tid, finished, &thread.stopped());
            repeatable.stream = self
                .streams
                .moved_by(thread, &CallInProgress::new(finished));
        }
        Some(repeatable)
    }

    /// The input for a call, in case it turns out that a seccomp filter has killed the thread for it.
    pub fn as_fatal(&self, thread: &CallingThread, finished: &Syscall) -> Input {
        let mut input = Input {
            call: InputCall::from(syscalls::name(finished.number as i64)),
            result: -1,
            errno: Some(libc::ENOSYS),
            is_fatal: true,
            ..Input::default()
        };
        self.complete(
            thread,
            &mut CallInProgress::new(finished),
            &mut input,
            finished,
        );
        input
    }

    /// Adds to an input what `why` needs to pair it with another run's, and to repeat it.
    fn complete(
        &self,
        thread: &CallingThread,
        call: &mut CallInProgress,
        input: &mut Input,
        finished: &Syscall,
    ) {
        if let Some(original) = self.stand_ins.original_of(input.name.as_path()) {
            input.name = original;
        }
        let has_failed = input.errno.is_some();
        if call.paths.is_empty() && (has_failed || input.fd.is_none()) {
            call.paths = thread.named_paths(call);
        }
        if has_failed {
            input.syscall = Some(syscalls::name(finished.number as i64));
            input.path = subject::subject(thread, call);
            if call.paths.is_empty() {
                let fd = subject::descriptor(call);
                let is_counted = fd != NO_DESCRIPTOR || input.path.is_none();
                input.earlier = is_counted.then(|| thread.files.successes(fd, call.number));
            }
            if input.name.is_empty() {
                input.name = input.path.take().unwrap_or_default();
            }
        } else {
            input.path = call.paths.last().map(|named| named.path.clone());
            input.answers = answers::read(thread, call, input.result);
            context::show_answers(input);
        }
        input.path.take_if(|path| *path == input.name);
    }

    /// An address counts even if nothing answers there. A guarded re-run may then try it too, and gets
    /// the same error.
    fn note_changes(&mut self, thread: &CallingThread, call: &CallInProgress, has_succeeded: bool) {
        if !self.watches_paths {
            return;
        }
        let mut subjects = Vec::from_iter(subject::address(thread, call));
        for named in &call.paths {
            if has_succeeded && named.effect.changes_file() && self.own.add(named) {
                subjects.push(named.path.clone());
            }
        }
        if self.snapshot.is_some() {
            for subject in subjects {
                let was_refused = false;
                self.notes.push(Note::Changed {
                    subject,
                    was_refused,
                });
            }
        }
    }
}
