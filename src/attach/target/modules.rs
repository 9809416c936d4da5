//! The modules that a process has mapped, opened as that process sees them.

use crate::arch::Reg;
use crate::base::procfs;
use crate::base::procfs::Map;
use crate::base::{FileOffset, LinkAddr, LoadBias};
use crate::dwarf::{CfaRule, Loader, Module};
use crate::trace::note::{Mapping, Note};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::{fs::File, ops::Range, path::Path, sync::Arc};

/// How far the kernel lets a stack grow by default.
const STACK_REACH: u64 = 8 << 20;

#[derive(Clone)]
pub struct Mapped {
    pub module: Arc<Module>,
    pub bias: LoadBias,
    /// All its segments.
    pub range: Range<u64>,
    inode: u64,
}

impl Mapped {
    pub fn at(module: Arc<Module>, bias: LoadBias) -> Mapped {
        let spans = module
            .segments()
            .iter()
            .map(|segment| (segment.addr.loaded_at(bias).0, segment.memory_size));
        let start = spans
            .clone()
            .map(|(start, _)| start & !4095)
            .min()
            .unwrap_or(bias.0);
        let end = spans
            .map(|(start, size)| start.saturating_add(size))
            .max()
            .unwrap_or(bias.0);
        Mapped {
            module,
            bias,
            range: start..end,
            inode: 0,
        }
    }

    fn covers(&self, map: &Map) -> bool {
        map.inode == self.inode && self.range.contains(&map.range.start)
    }

    pub fn is_in(&self, maps: &[Map]) -> bool {
        maps.iter().any(|map| self.covers(map))
    }

    pub fn note(&self) -> Note {
        Note::Load {
            path: self.module.path().to_string_lossy().into_owned(),
            build_id: crate::probe::build_id(&self.module).map(|id| id.to_string()),
            bias: self.bias,
            start: self.range.start,
            end: self.range.end,
        }
    }
}

/// The modules in `maps` that are not among `known`, the program first. What cannot be opened adds a warning.
pub fn discover(
    tid: i32,
    maps: &[Map],
    known: &[&Mapped],
    loader: &Loader,
    warnings: &mut Vec<String>,
) -> Vec<Mapped> {
    let mut found: Vec<Mapped> = Vec::new();
    // Writing to a shared mapping would change the file itself.
    for map in maps
        .iter()
        .filter(|map| map.executable && !map.shared && map.inode != 0)
    {
        if !found
            .iter()
            .chain(known.iter().copied())
            .any(|mapped| mapped.covers(map))
        {
            match open(tid, map, loader) {
                Ok(mapped) => found.extend(mapped),
                Err(warning) => warnings.push(warning),
            }
        }
    }
    let program = procfs::program(tid);
    found.sort_by_key(|mapped| mapped.module.path() != program);
    found
}

/// `None` for a mapping that is no module, such as a compiler's cache of machine code.
fn open(tid: i32, map: &Map, loader: &Loader) -> Result<Option<Mapped>, String> {
    let (path, root) = (Path::new(&map.name), procfs::path(tid, "root"));
    // The first needs privileges. The others may lead to another file by now, which the inode tells.
    let exact = procfs::path(
        tid,
        &format!("map_files/{:x}-{:x}", map.range.start, map.range.end),
    );
    let by_name = [
        root.join(path.strip_prefix("/").unwrap_or(path)),
        procfs::path(tid, "exe"),
        path.to_owned(),
    ];
    let is_it = |file: &File| file.metadata().is_ok_and(|about| about.ino() == map.inode);
    let file = File::open(exact).ok().or_else(|| {
        by_name
            .iter()
            .filter_map(|name| File::open(name).ok())
            .find(is_it)
    });
    let file = file.ok_or_else(|| {
        format!(
            "{} is not traced: it is unreadable, or was replaced after it was loaded; run as root",
            path.display()
        )
    })?;
    let mut magic = [0; 4];
    if file.read_exact_at(&mut magic, 0).is_err() || magic != *b"\x7fELF" {
        return Ok(None);
    }
    let module = loader
        .open_mapped(file, path, &root)
        .map_err(|error| error.to_string())?;
    let Some(bias) = module.bias(map.range.start, FileOffset(map.offset)) else {
        return Ok(None);
    };
    Ok(Some(Mapped {
        inode: map.inode,
        ..Mapped::at(module, bias)
    }))
}

/// Where a function has no unwind table, the stack pointer stands in for the frame.
pub fn frame_rule(module: &Module, addr: LinkAddr) -> CfaRule {
    module
        .cfa_rule(addr)
        .filter(|rule| rule.reg.is_general())
        .unwrap_or(CfaRule::direct(Reg::RSP, 0))
}

/// A note of all that the process has mapped, with room for its stack to grow.
pub fn mappings_note(maps: &[Map]) -> Note {
    let mapping = |map: &Map| {
        let reach = if map.name == "[stack]" {
            STACK_REACH
        } else {
            0
        };
        let name = map.name.to_string_lossy().into_owned();
        Mapping {
            start: map.range.start.saturating_sub(reach),
            end: map.range.end,
            name,
        }
    };
    Note::Mapped(maps.iter().map(mapping).collect())
}
