//! A fanotify group that is asked before each exec of a marked file.

use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sys::fanotify::{
    EventFFlags, Fanotify, FanotifyResponse, InitFlags, MarkFlags, MaskFlags, Response,
};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::path::Path;

/// Dropping it allows every exec that still waits.
pub struct ExecGroup(Fanotify);

/// An exec that waits for `ExecGroup::allow`.
pub struct ExecEvent {
    pub tid: i32,
    pub file: File,
}

impl ExecGroup {
    pub fn new() -> Result<ExecGroup, Errno> {
        let flags = InitFlags::FAN_CLASS_CONTENT
            | InitFlags::FAN_REPORT_TID
            | InitFlags::FAN_UNLIMITED_QUEUE
            | InitFlags::FAN_CLOEXEC
            | InitFlags::FAN_NONBLOCK;
        // With `O_NONBLOCK` here, the kernel would refuse the exec of a file that has a lease.
        Fanotify::init(flags, EventFFlags::O_RDONLY | EventFFlags::O_CLOEXEC).map(ExecGroup)
    }

    pub fn mark_file(&self, file: BorrowedFd<'_>) -> Result<(), Errno> {
        let link = format!("/proc/self/fd/{}", file.as_raw_fd());
        self.mark(Path::new(&link), MarkFlags::empty(), MaskFlags::empty())
    }

    /// Marks the files in a folder, now and later, but not those in its subfolders.
    pub fn mark_folder(&self, folder: &Path) -> Result<(), Errno> {
        self.mark(
            folder,
            MarkFlags::FAN_MARK_ONLYDIR,
            MaskFlags::FAN_EVENT_ON_CHILD,
        )
    }

    /// A mark on only the mount would miss the same files in another mount namespace.
    pub fn mark_file_system(&self, mount_point: &Path) -> Result<(), Errno> {
        self.mark(
            mount_point,
            MarkFlags::FAN_MARK_FILESYSTEM,
            MaskFlags::empty(),
        )
    }

    fn mark(&self, path: &Path, flags: MarkFlags, mask: MaskFlags) -> Result<(), Errno> {
        self.0.mark(
            flags | MarkFlags::FAN_MARK_ADD,
            mask | MaskFlags::FAN_OPEN_EXEC_PERM,
            AT_FDCWD,
            Some(path),
        )
    }

    pub fn remove_marks(&self) {
        for kind in [MarkFlags::empty(), MarkFlags::FAN_MARK_FILESYSTEM] {
            let _ = self.0.mark(
                kind | MarkFlags::FAN_MARK_FLUSH,
                MaskFlags::empty(),
                AT_FDCWD,
                None::<&Path>,
            );
        }
    }

    /// Takes one event, if there is any. It waits for as long as opening the event's file takes,
    /// and an error means that this failed and the exec was refused.
    ///
    /// nix reads many events at once, so that one slow file would delay all the others.
    pub fn read(&self) -> Result<Option<ExecEvent>, Errno> {
        let mut event = MaybeUninit::<libc::fanotify_event_metadata>::zeroed();
        // SAFETY: the kernel writes within `event`, which is plain numbers and starts as zeros.
        let (length, event) = unsafe {
            let length = libc::read(
                self.0.as_raw_fd(),
                event.as_mut_ptr().cast(),
                size_of_val(&event),
            );
            (length, event.assume_init())
        };
        match Errno::result(length) {
            Ok(length) if length as usize == size_of_val(&event) && event.fd >= 0 => {}
            Ok(_) | Err(Errno::EAGAIN) => return Ok(None),
            Err(errno) => return Err(errno),
        }
        // SAFETY: the kernel has just opened this descriptor for us, so nothing else owns it.
        let file = unsafe { File::from_raw_fd(event.fd) };
        Ok(Some(ExecEvent {
            tid: event.pid,
            file,
        }))
    }

    pub fn allow(&self, event: ExecEvent) {
        // It fails only if the thread has been killed meanwhile.
        let _ = self.0.write_response(FanotifyResponse::new(
            event.file.as_fd(),
            Response::FAN_ALLOW,
        ));
    }
}

impl AsFd for ExecGroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
