//! The source's call stack at one address, as addr2line reads it.

use super::unit::DwarfFile;
use crate::base::LinkAddr;
use crate::dwarf::elf::demangle::demangle;
use crate::dwarf::elf::file::Reader;
use addr2line::{Context, LookupContinuation, LookupResult};
use std::sync::{Mutex, OnceLock, PoisonError};

/// One level of the source's call stack at an address.
#[derive(Debug, PartialEq, Eq)]
pub struct SourceFrame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: u32,
}

/// addr2line's index of one module, which is built on first use.
#[derive(Default)]
pub struct InlineChains(OnceLock<gimli::Result<Mutex<Context<Reader>>>>);

impl InlineChains {
    /// Innermost first, as far as they can be read. `split` has the entries for `addr`, if its unit
    /// is split.
    pub fn at(
        &self,
        addr: LinkAddr,
        main: &DwarfFile,
        split: Option<&DwarfFile>,
    ) -> Vec<SourceFrame> {
        let build = || Context::from_arc_dwarf(main.dwarf.clone()).map(Mutex::new);
        let Ok(context) = self.0.get_or_init(build) else {
            return Vec::new();
        };
        let context = context.lock().unwrap_or_else(PoisonError::into_inner);
        let frames = match context.find_frames(addr.0) {
            LookupResult::Output(frames) => frames,
            LookupResult::Load { continuation, .. } => continuation
                .resume(split.map(|file| file.dwarf.clone()))
                .skip_all_loads(),
        };
        let Ok(mut frames) = frames else {
            return Vec::new();
        };
        let mut chain = Vec::new();
        while let Ok(Some(frame)) = frames.next() {
            let location = frame.location.as_ref();
            chain.push(SourceFrame {
                function: frame
                    .function
                    .and_then(|name| Some(demangle(&name.raw_name().ok()?))),
                file: location
                    .and_then(|location| location.file)
                    .map(str::to_owned),
                line: location.and_then(|location| location.line).unwrap_or(0),
            });
        }
        chain
    }
}
