//! One program or library: its segments and identity, and the caches behind every other question.

use super::file::Elf;
use super::{cfi, plt, symbols};
use crate::arch::Image;
use crate::base::{FileOffset, LinkAddr, LoadBias};
use crate::dwarf::find::loader::Shared;
use crate::dwarf::find::search::Root;
use crate::dwarf::places::flow;
use crate::dwarf::read::info::DebugInfo;
use crate::dwarf::{Error, Unit};
use crate::matcher::Glob;
use object::read::elf::{Dyn, ElfFile64, FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, elf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{collections::BTreeMap, collections::BTreeSet, fs::File, ops::Range, path::Path};

const PAGE: u64 = 4096;

/// How the names of the dynamic loaders and the C, C++ and Fortran runtimes begin.
const RUNTIMES: &[&str] = &[
    "ld-linux",
    "ld-musl",
    "libc.so",
    "libc-2.",
    "libc.musl",
    "libm.so",
    "libmvec.so",
    "libdl.so",
    "librt.so",
    "libpthread.so",
    "libutil.so",
    "libanl.so",
    "libresolv.so",
    "libnss_files.so",
    "libnss_dns.so",
    "libnss_compat.so",
    "libgcc_s.so",
    "libatomic.so",
    "libgomp.so",
    "libstdc++.so",
    "libc++.so",
    "libc++abi.so",
    "libgfortran.so",
    "libquadmath.so",
    "libasan.so",
    "liblsan.so",
    "libtsan.so",
    "libubsan.so",
];

/// Whether a library of this file name or soname is a dynamic loader or a C, C++ or Fortran runtime.
pub fn is_runtime_name(name: &str) -> bool {
    RUNTIMES.iter().any(|start| name.starts_with(start))
}

/// One ELF file. Opening it is cheap: debug info is found and read on first use.
pub struct Module {
    pub elf: Elf,
    pub root: Root,
    pub shared: Arc<Shared>,
    file: File,
    segments: Vec<Segment>,
    /// Executable sections, rising and apart. Segments are too coarse to expose the addresses of discarded functions.
    text: Vec<Range<LinkAddr>>,
    pub debug_file: OnceLock<Result<Option<Elf>, Error>>,
    pub debug_info: OnceLock<Result<DebugInfo, Error>>,
    pub symbols: symbols::Cache,
    pub frames: cfi::Cache,
    pub flows: flow::Cache,
    pub stubs: plt::Cache,
    warnings: Mutex<Warnings>,
}

#[derive(Default)]
struct Warnings {
    /// Each message, with the functions that it is about, if any.
    fresh: BTreeMap<String, BTreeSet<String>>,
    taken: BTreeSet<String>,
}

pub struct Segment {
    pub addr: LinkAddr,
    pub memory_size: u64,
    pub offset: FileOffset,
    pub file_size: u64,
    pub executable: bool,
    pub writable: bool,
}

impl Module {
    pub fn new(file: File, elf: Elf, root: Root, shared: Arc<Shared>) -> Result<Module, Error> {
        if ![elf::ET_EXEC, elf::ET_DYN].contains(&elf.parsed.elf_header().e_type(LE)) {
            return Err(Error::Foreign {
                path: elf.path,
                what: "an object file or a core dump".to_owned(),
            });
        }
        let segments = segments(&elf);
        let mut text = text(&elf, &segments);
        let claimed = text.len();
        text.dedup_by(|later, earlier| later.start < earlier.end);
        let overlaps = text.len() < claimed;
        let module = Module {
            text,
            elf,
            root,
            shared,
            file,
            segments,
            debug_file: OnceLock::new(),
            debug_info: OnceLock::new(),
            symbols: Default::default(),
            frames: Default::default(),
            flows: Default::default(),
            stubs: Default::default(),
            warnings: Mutex::default(),
        };
        if overlaps {
            module.warn("its sections of code overlap, so only the first of them is probed; rebuild or reinstall it");
        }
        Ok(module)
    }

    pub fn path(&self) -> &Path {
        &self.elf.path
    }

    /// The open file, whatever has become of its path.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Opens the very file that was read, by its path or through the process `pid`, which maps it.
    pub fn reopen(&self, _pid: Option<i32>) -> std::io::Result<File> {
        self.file.try_clone()
    }

    /// The module's own file, for what only ELF tells, such as the layout of thread-local storage.
    pub fn elf(&self) -> &ElfFile64<'static, LE> {
        &self.elf.parsed
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.elf.build_id()
    }

    pub fn is_library(&self) -> bool {
        let is_pie = self
            .dynamic(elf::DT_FLAGS_1)
            .any(|flags| flags & elf::DF_1_PIE.0 != 0);
        let is_shared = self.elf().elf_header().e_type(LE) == elf::ET_DYN;
        is_shared && !is_pie && (self.soname().is_some() || self.interpreter().is_none())
    }

    /// The dynamic loader and the C, C++ and Fortran runtimes, which are traced only on request.
    pub fn is_runtime(&self) -> bool {
        let file_name = self
            .path()
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        self.is_library()
            && (is_runtime_name(&file_name) || self.soname().is_some_and(is_runtime_name))
    }

    pub fn is_go(&self) -> bool {
        [".go.buildinfo", ".note.go.buildid", ".gopclntab"]
            .iter()
            .any(|name| self.elf.has_section(name))
    }

    /// Whether `.library(pattern)` means this file: by its path, by the name that programs ask for, or through a link.
    pub fn answers_to(&self, pattern: &Glob) -> bool {
        let is_link_to_it =
            || std::fs::canonicalize(pattern.as_str()).is_ok_and(|real| real == self.path());
        pattern.matches_path(&self.path().to_string_lossy())
            || self.soname().is_some_and(|name| pattern.matches(name))
            || pattern.is_literal() && is_link_to_it()
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub fn bytes(&self, range: Range<LinkAddr>) -> Option<&[u8]> {
        self.loaded_from(range.start)
            .get(..range.end.0.checked_sub(range.start.0)? as usize)
    }

    pub fn file_offset(&self, addr: LinkAddr) -> Option<FileOffset> {
        let (segment, within) = self.segment_at(addr)?;
        segment.offset.0.checked_add(within).map(FileOffset)
    }

    /// The bias that follows from the executable mapping of `offset` at `start`.
    pub fn bias(&self, start: u64, offset: FileOffset) -> Option<LoadBias> {
        let pages = |segment: &Segment| {
            segment.offset.0 & !(PAGE - 1)..segment.offset.0.saturating_add(segment.file_size)
        };
        // lld lets segments share a page of the file, so the offset alone does not tell which one was mapped.
        let mapped = self
            .segments
            .iter()
            .filter(|segment| pages(segment).contains(&offset.0));
        let segment = mapped.min_by_key(|segment| !segment.executable)?;
        let linked = segment
            .addr
            .0
            .wrapping_add(offset.0)
            .wrapping_sub(segment.offset.0);
        Some(LoadBias(start.wrapping_sub(linked)))
    }

    /// `Ok` if the module has a line table; the error says what was tried and what to install.
    pub fn require_lines(&self) -> Result<(), Error> {
        self.debug().map(drop).map_err(Error::clone)
    }

    /// Every unit that can be read: the module's own, their split units, and those of dwz's alternate file.
    pub fn units(&self) -> Vec<&'static Unit> {
        self.debug()
            .map(|debug| debug.all_units(self))
            .unwrap_or_default()
    }

    /// Units that could not be read, sites that were passed over and the like, since the last call.
    pub fn take_warnings(&self) -> Vec<String> {
        let mut warnings = self.warnings.lock().unwrap_or_else(PoisonError::into_inner);
        let fresh = std::mem::take(&mut warnings.fresh);
        let worded = fresh.into_iter().map(|(message, subjects)| {
            format!("{}: {message}{}", self.path().display(), examples(subjects))
        });
        worded
            .filter(|warning| warnings.taken.insert(warning.clone()))
            .collect()
    }

    pub fn warn(&self, message: impl std::fmt::Display) {
        self.warn_about(message, None);
    }

    /// Warnings with the same message are shown as one, with the first few of their subjects.
    pub fn warn_about(
        &self,
        message: impl std::fmt::Display,
        subjects: impl IntoIterator<Item = String>,
    ) {
        let mut warnings = self.warnings.lock().unwrap_or_else(PoisonError::into_inner);
        warnings
            .fresh
            .entry(message.to_string())
            .or_default()
            .extend(subjects);
    }

    pub fn debug(&self) -> Result<&DebugInfo, &Error> {
        self.debug_info
            .get_or_init(|| DebugInfo::load(self))
            .as_ref()
    }

    pub fn text(&self) -> &[Range<LinkAddr>] {
        &self.text
    }

    /// The executable section around an address.
    pub fn text_at(&self, addr: LinkAddr) -> Option<&Range<LinkAddr>> {
        self.text
            .get(self.text.partition_point(|range| range.end <= addr))
            .filter(|range| range.contains(&addr))
    }

    pub fn loaded_from(&self, addr: LinkAddr) -> &'static [u8] {
        let rest = |(segment, within): (&Segment, u64)| {
            let bytes = self.elf.data().get(segment.offset.0 as usize..)?;
            bytes.get(within as usize..bytes.len().min(segment.file_size as usize))
        };
        self.segment_at(addr).and_then(rest).unwrap_or_default()
    }

    fn segment_at(&self, addr: LinkAddr) -> Option<(&Segment, u64)> {
        let within = |segment: &Segment| {
            addr.0
                .checked_sub(segment.addr.0)
                .filter(|&at| at < segment.file_size)
        };
        self.segments
            .iter()
            .find_map(|segment| Some((segment, within(segment)?)))
    }

    pub fn interpreter(&self) -> Option<&'static [u8]> {
        self.elf()
            .elf_program_headers()
            .iter()
            .find_map(|header| header.interpreter(LE, self.elf.data()).ok()?)
    }

    pub fn soname(&self) -> Option<&'static str> {
        str::from_utf8(self.dynamic_strings(elf::DT_SONAME).next()?).ok()
    }

    pub fn dynamic_strings(&self, tag: elf::DynamicTag) -> impl Iterator<Item = &'static [u8]> {
        let table = self
            .dynamic(elf::DT_STRTAB)
            .next()
            .map(|addr| self.loaded_from(LinkAddr(addr)));
        self.dynamic(tag).filter_map(move |offset| {
            table?
                .get(offset as usize..)?
                .split(|&byte| byte == 0)
                .next()
        })
    }

    fn dynamic(&self, tag: elf::DynamicTag) -> impl Iterator<Item = u64> {
        let table = self
            .elf()
            .elf_program_headers()
            .iter()
            .find_map(|header| header.dynamic(LE, self.elf.data()).ok()?);
        table
            .into_iter()
            .flatten()
            .filter(move |entry| entry.d_tag(LE) == tag)
            .map(|entry| entry.d_val(LE))
    }
}

impl Image for Module {
    fn bytes_from(&self, addr: LinkAddr) -> &[u8] {
        self.loaded_from(addr)
    }
}

fn examples(subjects: BTreeSet<String>) -> String {
    const SHOWN: usize = 3;
    let hidden = subjects.len().saturating_sub(SHOWN);
    let shown = Vec::from_iter(subjects.into_iter().take(SHOWN)).join(", ");
    match hidden {
        _ if shown.is_empty() => shown,
        0 => format!(": {shown}"),
        _ => format!(": {shown} and {hidden} more"),
    }
}

fn segments(elf: &Elf) -> Vec<Segment> {
    let loaded = elf
        .parsed
        .elf_program_headers()
        .iter()
        .filter(|header| header.p_type(LE) == elf::PT_LOAD);
    let segment = |header: &elf::ProgramHeader64<LE>| Segment {
        addr: LinkAddr(header.p_vaddr(LE)),
        memory_size: header.p_memsz(LE),
        offset: FileOffset(header.p_offset(LE)),
        file_size: header.p_filesz(LE),
        executable: header.p_flags(LE).contains(elf::PF_X),
        writable: header.p_flags(LE).contains(elf::PF_W),
    };
    loaded.map(segment).collect()
}

fn text(elf: &Elf, segments: &[Segment]) -> Vec<Range<LinkAddr>> {
    let sections = elf
        .parsed
        .elf_section_table()
        .iter()
        .filter(|header| header.sh_flags(LE).contains(elf::SHF_EXECINSTR));
    let mut spans: Vec<(u64, u64)> = sections
        .map(|header| (header.sh_addr(LE), header.sh_size(LE)))
        .collect();
    if spans.is_empty() {
        spans.extend(
            segments
                .iter()
                .filter(|segment| segment.executable)
                .map(|segment| (segment.addr.0, segment.file_size)),
        );
    }
    spans.sort_unstable();
    // Code is scanned, so it may not claim to be larger than its file.
    // No real address comes near the top of the range, and this keeps sums of addresses and sizes from overflowing.
    let is_sane = |&(start, size): &(u64, u64)| {
        (1..=elf.data().len() as u64).contains(&size) && start >> 56 == 0
    };
    spans
        .into_iter()
        .filter(is_sane)
        .map(|(start, size)| LinkAddr(start)..LinkAddr(start + size))
        .collect()
}
