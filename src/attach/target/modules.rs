//! The modules that a process has loaded, opened as that process sees them.
//!
//! An executable mapping of an ELF file is not yet a loaded module. V8 maps a few pages of its own
//! program a second time, and a loader that is at work has mapped only some segments. Taking either
//! for the whole module would put traps into whatever lies beside it. So each mapping only suggests
//! a load address, and the suggestion counts once every segment is found where it then belongs.
//!
//! A module's code need not be mapped from its file any more: servers copy it to anonymous memory
//! at the same address, to get huge pages. Such memory counts if it holds the file's bytes.

use crate::arch::{PAGE_BYTES, Reg};
use crate::attach::limits;
use crate::base::procfs::{self, Map};
use crate::base::{FileOffset, LinkAddr, LoadBias};
use crate::dwarf::{CfaRule, Loader, Module};
use crate::trace::note::{Mapping, Note};
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::{fs::File, io, ops::Range, path::Path, sync::Arc};

/// How far the kernel lets a stack grow by default.
const STACK_REACH: u64 = 8 << 20;
/// How much of a mapping is compared with a file. The first page of a module holds its headers and
/// its build id, and a page of code is as good as unique.
const COMPARED_BYTES: u64 = PAGE_BYTES;
/// How `/proc` names the memory files that we create in a target.
const OUR_MEMORY: &[u8] = b"/memfd:stepdiff";

/// A module at its place in one process.
#[derive(Clone)]
pub struct Mapped {
    pub module: Arc<Module>,
    pub bias: LoadBias,
    /// From its first segment to the end of its last.
    pub range: Range<u64>,
    inode: u64,
}

/// The bytes that a segment takes from the file, at their addresses in a process.
struct PlacedSegment {
    span: Range<u64>,
    offset: FileOffset,
    executable: bool,
}

impl Mapped {
    /// A module whose mappings have not been looked at.
    pub fn at(module: Arc<Module>, bias: LoadBias) -> Mapped {
        let mut range: Option<Range<u64>> = None;
        for segment in module.segments() {
            let start = segment.addr.loaded_at(bias).0;
            let end = start.saturating_add(segment.memory_size);
            let start = start - start % PAGE_BYTES;
            range = Some(match range {
                Some(range) => range.start.min(start)..range.end.max(end),
                None => start..end,
            });
        }
        Mapped {
            module,
            bias,
            range: range.unwrap_or(bias.0..bias.0),
            inode: 0,
        }
    }

    fn segments(&self) -> impl Iterator<Item = PlacedSegment> {
        self.module.segments().iter().map(|segment| {
            let start = segment.addr.loaded_at(self.bias).0;
            PlacedSegment {
                span: start..start.saturating_add(segment.file_size),
                offset: segment.offset,
                executable: segment.executable,
            }
        })
    }

    /// The addresses of each executable segment.
    pub fn code_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let code = self.segments().filter(|segment| segment.executable);
        code.map(|segment| segment.span)
    }

    /// Whether `map` shows some of `segment`, from the module's file and at the segment's place.
    fn shows(&self, map: &Map, segment: &PlacedSegment) -> bool {
        let file_start = map.range.start.wrapping_sub(map.offset);
        map.inode == self.inode
            && !map.shared
            && overlap(&map.range, &segment.span)
            && file_start == segment.span.start.wrapping_sub(segment.offset.0)
    }

    /// Whether any of the module is still there.
    pub fn is_in(&self, maps: &[Map]) -> bool {
        for map in maps_in(maps, &self.range) {
            for segment in self.segments() {
                let is_moved_code = segment.executable
                    && map.executable
                    && map.inode == 0
                    && overlap(&map.range, &segment.span);
                if is_moved_code || self.shows(map, &segment) {
                    return true;
                }
            }
        }
        false
    }

    /// Checks that every segment is in its place.
    fn is_loaded(&self, tid: i32, maps: &[Map]) -> bool {
        let (mut has_data, mut data_is_from_file, mut can_run) = (false, false, false);
        for segment in self.segments() {
            let span = segment.span.clone();
            let mut mapped_up_to = span.start;
            for map in maps_in(maps, &span) {
                if map.range.start > mapped_up_to {
                    return false;
                }
                mapped_up_to = map.range.end;
                can_run |= segment.executable && map.executable;
                if self.shows(map, &segment) {
                    data_is_from_file |= !segment.executable;
                } else if map.inode == self.inode {
                    // Another part of the file: a loader has reserved the place and no more.
                    return false;
                } else if segment.executable && (map.shared || !self.holds_code(tid, map, &span)) {
                    return false;
                }
            }
            if mapped_up_to < span.end {
                return false;
            }
            has_data |= !segment.executable && !span.is_empty();
        }
        can_run && (data_is_from_file || !has_data)
    }

    /// Whether a mapping holds the module's own bytes where it meets `span`.
    fn holds_code(&self, tid: i32, map: &Map, span: &Range<u64>) -> bool {
        let start = map.range.start.max(span.start);
        let end = map.range.end.min(span.end).min(start + COMPARED_BYTES);
        let linked = |addr: u64| LinkAddr(addr.wrapping_sub(self.bias.0));
        let expected = self.module.bytes(linked(start)..linked(end));
        expected.is_some() && read_memory(tid, start..end).ok().as_deref() == expected
    }

    /// The note which says that the module was loaded.
    pub fn note(&self) -> Note {
        Note::Load {
            path: self.module.path().to_string_lossy().into_owned(),
            build_id: crate::probe::build_id(&self.module),
            bias: self.bias,
            start: self.range.start,
            end: self.range.end,
        }
    }
}

pub fn overlap(first: &Range<u64>, second: &Range<u64>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

/// The mappings that have some address in `range`.
pub fn maps_in<'m>(maps: &'m [Map], range: &Range<u64>) -> &'m [Map] {
    if range.is_empty() {
        return &[];
    }
    let first = maps.partition_point(|map| map.range.end <= range.start);
    let end = maps.partition_point(|map| map.range.start < range.end);
    &maps[first..end.max(first)]
}

/// An executable mapping of a module's file that is no part of a whole load.
pub struct PartialMapping {
    pub module: Arc<Module>,
    pub range: Range<u64>,
}

/// How the modules in a process differ from those that are known.
#[derive(Default)]
pub struct ModuleChanges {
    /// The first address of each known module that is no longer there.
    pub gone: Vec<u64>,
    /// The program comes first.
    pub new: Vec<Mapped>,
    pub partial: Vec<PartialMapping>,
    /// About files that cannot be opened.
    pub warnings: Vec<String>,
}

impl ModuleChanges {
    /// Compares `maps`, which are those of the thread `tid`, with the modules that are `known`.
    pub fn find(tid: i32, maps: &[Map], known: &[&Mapped], loader: &Loader) -> ModuleChanges {
        let mut changes = ModuleChanges::default();
        // The end of each range of code that is accounted for, by its start.
        let mut present: BTreeMap<u64, u64> = BTreeMap::new();
        let bounds = |range: Range<u64>| (range.start, range.end);
        for mapped in known {
            if mapped.is_in(maps) {
                present.extend(mapped.code_ranges().map(bounds));
            } else {
                changes.gone.push(mapped.range.start);
            }
        }
        for (index, map) in maps.iter().enumerate() {
            // Writing to a shared mapping would change the file itself.
            let is_code = map.executable && !map.shared && !map.name.as_bytes().starts_with(b"[");
            let is_ours = map.name.as_bytes() == OUR_MEMORY;
            let nearest = present.range(..map.range.end).next_back();
            if !is_code || is_ours || nearest.is_some_and(|(_, &end)| end > map.range.start) {
                continue;
            }
            let is_data_of_known = known
                .iter()
                .any(|mapped| mapped.inode == map.inode && mapped.range.contains(&map.range.start));
            if is_data_of_known {
                continue;
            }
            if let Some(mapped) = changes.module_with_code_at(tid, maps, index, loader) {
                present.extend(mapped.code_ranges().map(bounds));
                changes.new.push(mapped);
            }
        }
        let program = procfs::program(tid);
        changes
            .new
            .sort_by_key(|mapped| mapped.module.path() != program);
        changes
    }

    /// The loaded module whose code is the mapping at `index`. If that memory comes from no ELF
    /// file, the mappings that touch it may tell whose it is.
    fn module_with_code_at(
        &mut self,
        tid: i32,
        maps: &[Map],
        index: usize,
        loader: &Loader,
    ) -> Option<Mapped> {
        let code = &maps[index];
        let mut warning = None;
        match open(tid, maps, code, loader) {
            Ok(Some(module)) => {
                let mapped = place(&module, tid, maps, code, &code.range);
                if mapped.is_none() {
                    let range = code.range.clone();
                    self.partial.push(PartialMapping { module, range });
                }
                return mapped;
            }
            Ok(None) => {}
            Err(reason) => warning = Some(reason),
        }
        for neighbour in &maps[index.saturating_sub(1)..maps.len().min(index + 2)] {
            let touches =
                neighbour.range.end == code.range.start || neighbour.range.start == code.range.end;
            if touches
                && let Ok(Some(module)) = open(tid, maps, neighbour, loader)
                && let Some(mapped) = place(&module, tid, maps, neighbour, &code.range)
            {
                return Some(mapped);
            }
        }
        self.warnings.extend(warning);
        None
    }
}

/// The load of `module` to which `map` belongs, and which has code in `code`, if it is whole.
/// Segments may share a page of the file, so each one that `map` could show is tried.
fn place(
    module: &Arc<Module>,
    tid: i32,
    maps: &[Map],
    map: &Map,
    code: &Range<u64>,
) -> Option<Mapped> {
    for segment in module.segments() {
        let FileOffset(offset) = segment.offset;
        let pages = offset - offset % PAGE_BYTES..offset.saturating_add(segment.file_size);
        if !pages.contains(&map.offset) {
            continue;
        }
        let linked = segment.addr.0.wrapping_add(map.offset).wrapping_sub(offset);
        let mut mapped = Mapped::at(
            module.clone(),
            LoadBias(map.range.start.wrapping_sub(linked)),
        );
        mapped.inode = map.inode;
        if mapped.code_ranges().any(|range| overlap(&range, code)) && mapped.is_loaded(tid, maps) {
            return Some(mapped);
        }
    }
    None
}

/// The module whose file is behind a mapping. `None` for memory that is no ELF file, such as a
/// compiler's cache of machine code.
fn open(tid: i32, maps: &[Map], map: &Map, loader: &Loader) -> Result<Option<Arc<Module>>, String> {
    if map.inode == 0 || map.shared {
        return Ok(None);
    }
    let path = Path::new(&map.name);
    let file = open_file(tid, maps, map).map_err(|error| {
        let reason = limits::advice(&error)
            .unwrap_or("it is unreadable, or was replaced after it was loaded; run as root");
        format!("{} is not traced: {reason}", path.display())
    })?;
    let mut magic = [0; 4];
    if file.read_exact_at(&mut magic, 0).is_err() || magic != object::elf::ELFMAG {
        return Ok(None);
    }
    match loader.open_mapped(file, path, tid) {
        Ok(module) => Ok(Some(module)),
        Err(error) => Err(error.to_string()),
    }
}

fn open_file(tid: i32, maps: &[Map], map: &Map) -> io::Result<File> {
    // This link leads to the very file, but following it needs privileges.
    let Range { start, end } = map.range;
    let exact = procfs::path(tid, &format!("map_files/{start:x}-{end:x}"));
    let path = Path::new(&map.name);
    let refusal = match open_regular(&exact) {
        Ok(file) => return Ok(file),
        Err(error) => error,
    };
    let by_name = [
        procfs::path(tid, "root").join(path.strip_prefix("/").unwrap_or(path)),
        procfs::path(tid, "exe"),
        path.to_owned(),
    ];
    for name in by_name {
        if let Ok(file) = open_regular(&name)
            && is_mapped_file(&file, tid, maps, map)
        {
            return Ok(file);
        }
    }
    Err(refusal)
}

/// Opening a device can have effects, and opening a pipe can block.
fn open_regular(path: &Path) -> io::Result<File> {
    if !path.metadata()?.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    File::open(path)
}

/// A name may lead to another file by now, which the inode tells. But before Linux 6.8, overlayfs
/// gives a copied-up file one inode number in `maps` and another in `stat`. Then the contents
/// decide: the start of this mapping, and the start of the file with its build id.
fn is_mapped_file(file: &File, tid: i32, maps: &[Map], map: &Map) -> bool {
    if file.metadata().is_ok_and(|about| about.ino() == map.inode) {
        return true;
    }
    let starts_alike = |map: &Map| {
        let mut stored = [0; COMPARED_BYTES as usize];
        let Ok(len @ 1..) = file.read_at(&mut stored, map.offset) else {
            return false;
        };
        let start = map.range.start;
        read_memory(tid, start..start + len as u64).is_ok_and(|bytes| bytes == stored[..len])
    };
    let header = maps
        .iter()
        .find(|other| other.inode == map.inode && other.offset == 0);
    header.is_some_and(starts_alike) && starts_alike(map)
}

fn read_memory(tid: i32, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    File::open(procfs::path(tid, "mem"))?.read_exact_at(&mut bytes, range.start)?;
    Ok(bytes)
}

/// How to compute the frame at an address. Where a function has no unwind table, the stack pointer
/// stands in for the frame.
pub fn frame_rule(module: &Module, addr: LinkAddr) -> CfaRule {
    match module.cfa_rule(addr) {
        Some(rule) if rule.reg.is_general() => rule,
        _ => CfaRule::direct(Reg::STACK_POINTER, 0),
    }
}

/// A note of all that the process has mapped, with room for its stack to grow.
pub fn mappings_note(maps: &[Map]) -> Note {
    let mut mappings = Vec::with_capacity(maps.len());
    for map in maps {
        let mut start = map.range.start;
        if map.name == "[stack]" {
            start = start.saturating_sub(STACK_REACH);
        }
        mappings.push(Mapping {
            start,
            end: map.range.end,
            name: map.name.to_string_lossy().into_owned(),
        });
    }
    Note::Mapped(mappings)
}
