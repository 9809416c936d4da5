//! Where a script prints.
//!
//! While a target may be waiting for us, output goes through an `Outlet`, which cannot block for ever. At other times
//! it is written at once, so that what `begin` prints comes before anything that the target prints.

use crate::base::{Outlet, Patience};
use std::fs::File;
use std::io::{self, Write};

pub struct Output {
    file: File,
    /// It is set while a target may be waiting.
    pub(super) patience: Option<Patience>,
    outlet: Option<Outlet>,
    failure: Option<io::Error>,
}

impl Output {
    pub fn new(file: File) -> Output {
        Output {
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
        let outlet = match (self.outlet.take(), self.patience) {
            (Some(outlet), _) => outlet,
            (None, Some(patience)) => Outlet::new(self.file.try_clone()?, patience)?,
            (None, None) => return self.file.write_all(bytes),
        };
        let outlet = self.outlet.insert(outlet);
        // A refusal shows in `has_failed`. Waiting for its reason could hold the target, so that is left to `settle`.
        let _ = outlet.write_all(bytes).and_then(|()| outlet.flush());
        Ok(())
    }

    /// Waits until all is written.
    pub(super) fn settle(&mut self) {
        if let Some(Err(error)) = self.outlet.take().map(Outlet::finish) {
            self.failure.get_or_insert(error);
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some() || self.outlet.as_ref().is_some_and(Outlet::has_failed)
    }

    /// A reader that has gone is a normal end.
    pub(super) fn finish(mut self) -> io::Result<()> {
        self.settle();
        self.failure
            .filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
            .map_or(Ok(()), Err)
    }
}
