//! Where a script prints.
//!
//! While a target may be waiting for us, output goes through an `Outlet`, which cannot block for
//! ever. At other times it is written at once, so that what `begin` prints comes before anything
//! that the target prints.

use crate::base::{Outlet, Patience};
use std::fs::File;
use std::io::{self, Write};

pub struct ScriptOutput {
    file: File,
    /// How long a write may block. It is set while a target may be waiting.
    pub(super) patience: Option<Patience>,
    outlet: Option<Outlet>,
    /// The first error. Nothing is written after it.
    failure: Option<io::Error>,
}

impl ScriptOutput {
    pub fn new(file: File) -> ScriptOutput {
        ScriptOutput {
            file,
            patience: None,
            outlet: None,
            failure: None,
        }
    }

    pub(super) fn write(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() && self.failure.is_none() {
            self.failure = self.try_write(bytes).err();
        }
    }

    fn try_write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.outlet.is_none()
            && let Some(patience) = self.patience
        {
            self.outlet = Some(Outlet::new(self.file.try_clone()?, patience)?);
        }
        let Some(outlet) = &mut self.outlet else {
            return self.file.write_all(bytes);
        };
        // A failure shows in `has_failed`. Waiting for its reason could hold the target, so that is
        // left to `wait_until_written`.
        let _ = outlet.write_all(bytes).and_then(|()| outlet.flush());
        Ok(())
    }

    pub(super) fn wait_until_written(&mut self) {
        if let Some(outlet) = self.outlet.take()
            && let Err(error) = outlet.finish()
        {
            self.failure.get_or_insert(error);
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some() || self.outlet.as_ref().is_some_and(Outlet::has_failed)
    }

    /// Writes what is left, and gives the first error. A reader that has gone is a normal end.
    pub(super) fn finish(mut self) -> io::Result<()> {
        self.wait_until_written();
        match self.failure {
            Some(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
            _ => Ok(()),
        }
    }
}
