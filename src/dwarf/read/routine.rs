//! The machine functions of a unit, each with the tree of what is inlined into it.
//!
//! The unit's index says where the functions are. What is inlined into one, and what it is called,
//! are read later and only if they are asked for.

use super::declaration::{self, Declaration, FunctionName};
use super::die::Die;
use super::entry_index::FunctionEntry;
use super::unit::Unit;
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::demangle::symbol_matches;
use crate::dwarf::elf::extents;
use crate::dwarf::elf::symbols::{RawSymbol, SymbolKind};
use crate::matcher::Glob;
use gimli::{DwLang, UnitOffset};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// Rust's iterators reach a few dozen. What is inlined deeper counts as part of its caller.
const MAX_INLINE_DEPTH: usize = 512;

/// A function as the processor sees it: one entry, and one frame.
pub struct Routine {
    pub entry: LinkAddr,
    /// In rising order.
    pub parts: Vec<Range<LinkAddr>>,
    pub origin: Arc<FunctionOrigin>,
    /// Some variable of its own moves about, as only those of optimised code do.
    pub has_location_lists: bool,
    /// Some parameter's home is in the frame, where only the prologue puts it.
    pub has_stored_parameters: bool,
    inlined_origins: Option<SharedOrigins>,
    contents: OnceLock<Box<RoutineContents>>,
}

struct RoutineContents {
    instances: Vec<FunctionInstance>,
    labels: Vec<SourceLabel>,
}

/// The functions that are inlined in one unit, by their abstract instances. So a declaration is
/// read once, however often it is inlined.
type SharedOrigins = Arc<Mutex<FxHashMap<Die, Arc<FunctionOrigin>>>>;

/// A real function, or one place where a function is inlined.
pub struct FunctionInstance {
    pub die: Option<Die>,
    pub origin: Arc<FunctionOrigin>,
    /// The index of the instance that it is inlined into.
    pub parent: Option<usize>,
}

pub struct SourceLabel {
    pub die: Die,
    pub instance: usize,
}

/// The function in the source that instances are of. Each fact is read on first use.
pub struct FunctionOrigin {
    known_by: KnownBy,
    declaration: OnceLock<Declaration>,
    name: OnceLock<Box<FunctionName>>,
    is_nested: OnceLock<bool>,
}

enum KnownBy {
    Entry(Die, Option<DwLang>),
    Symbol(&'static str),
}

impl FunctionOrigin {
    /// `language` is that of the unit with the code.
    pub fn of_die(die: Die, language: Option<DwLang>) -> FunctionOrigin {
        FunctionOrigin::new(KnownBy::Entry(die, language))
    }

    fn new(known_by: KnownBy) -> FunctionOrigin {
        FunctionOrigin {
            known_by,
            declaration: OnceLock::new(),
            name: OnceLock::new(),
            is_nested: OnceLock::new(),
        }
    }

    pub fn declaration(&self) -> &Declaration {
        self.declaration.get_or_init(|| match self.known_by {
            KnownBy::Entry(die, language) => Declaration::of_die(die, language),
            KnownBy::Symbol(_) => Declaration::default(),
        })
    }

    pub fn name(&self) -> &FunctionName {
        self.name.get_or_init(|| match self.known_by {
            KnownBy::Entry(die, language) => Box::new(FunctionName::of_die(die, language)),
            KnownBy::Symbol(name) => Box::new(FunctionName::of_symbol(name)),
        })
    }

    /// Whether it lies within the lines of another function, as a lambda does.
    pub fn is_nested(&self) -> bool {
        *self.is_nested.get_or_init(|| match self.known_by {
            KnownBy::Entry(die, language) => declaration::is_nested(die, language),
            KnownBy::Symbol(_) => false,
        })
    }

    /// Whether any of the patterns means this function.
    pub fn matches(&self, patterns: &[Glob]) -> bool {
        if patterns.iter().any(Glob::matches_all) {
            return true;
        }
        match self.known_by {
            KnownBy::Entry(die, language) => {
                declaration::may_match(die, language, patterns)
                    && patterns.iter().any(|pattern| self.name().matches(pattern))
            }
            KnownBy::Symbol(name) => patterns.iter().any(|pattern| symbol_matches(name, pattern)),
        }
    }
}

impl Routine {
    fn new(entry: LinkAddr, mut parts: Vec<Range<LinkAddr>>, origin: FunctionOrigin) -> Routine {
        parts.sort_by_key(|part| part.start);
        parts.dedup_by(|later, earlier| later.start < earlier.end);
        Routine {
            entry,
            parts,
            origin: Arc::new(origin),
            has_location_lists: false,
            has_stored_parameters: false,
            inlined_origins: None,
            contents: OnceLock::new(),
        }
    }

    /// `None` if the linker kept none of its code.
    fn of_entry(
        binary: &ElfBinary,
        die: Die,
        function: &FunctionEntry,
        origins: &SharedOrigins,
    ) -> Option<Routine> {
        let stated = function.ranges.iter();
        let parts: Vec<_> = stated
            .filter_map(|range| binary.layout().live_part(range))
            .collect();
        // Compilers list the part with the entry first, wherever the linker puts a `.cold` one.
        let entry = match function.entry_pc.map(LinkAddr) {
            Some(stated) if parts.iter().any(|part| part.contains(&stated)) => stated,
            _ => parts.first()?.start,
        };
        Some(Routine {
            has_location_lists: function.has_location_lists,
            has_stored_parameters: function.has_stored_parameters,
            inlined_origins: Some(origins.clone()),
            ..Routine::new(
                entry,
                parts,
                FunctionOrigin::of_die(die, die.unit.language()),
            )
        })
    }

    /// For a function that has no entry in the DWARF.
    pub fn of_symbol(binary: &ElfBinary, symbol: &RawSymbol) -> Routine {
        let parts = extents::parts_from(binary, symbol.range());
        Routine::new(
            symbol.addr,
            parts,
            FunctionOrigin::new(KnownBy::Symbol(symbol.name)),
        )
    }

    /// Its `DW_TAG_subprogram`; `None` if only a symbol tells of it.
    pub fn die(&self) -> Option<Die> {
        match self.origin.known_by {
            KnownBy::Entry(die, _) => Some(die),
            KnownBy::Symbol(_) => None,
        }
    }

    /// The function itself, and then what is inlined into it, parents first.
    pub fn instances(&self) -> &[FunctionInstance] {
        &self.contents().instances
    }

    pub fn labels(&self) -> &[SourceLabel] {
        &self.contents().labels
    }

    fn contents(&self) -> &RoutineContents {
        self.contents.get_or_init(|| {
            let itself = FunctionInstance {
                die: self.die(),
                origin: self.origin.clone(),
                parent: None,
            };
            let mut contents = RoutineContents {
                instances: vec![itself],
                labels: Vec::new(),
            };
            if let (Some(die), Some(origins)) = (self.die(), &self.inlined_origins) {
                read_contents(die, origins, &mut contents);
            }
            Box::new(contents)
        })
    }

    pub fn contains(&self, addr: LinkAddr) -> bool {
        self.parts.iter().any(|part| part.contains(&addr))
    }

    pub fn code_size(&self) -> u64 {
        self.parts
            .iter()
            .map(|part| part.end.0.saturating_sub(part.start.0))
            .sum()
    }
}

/// The functions of one unit.
#[derive(Default)]
pub struct Routines {
    pub all: Vec<Routine>,
    /// Each part, by rising start, with its routine's index.
    parts: Vec<(Range<LinkAddr>, usize)>,
    /// Functions that are defined here and have no code of their own: they are unused, or were
    /// folded into an identical one.
    pub codeless: Vec<Die>,
    pub is_optimised: bool,
    pub is_from_gcc: bool,
}

impl Routines {
    /// `unit` has the entries, and `code` is all that it covers.
    pub fn read(binary: &ElfBinary, unit: &'static Unit, code: &[Range<LinkAddr>]) -> Routines {
        let index = unit.index();
        if let Some(error) = &index.error {
            let name = unit.root().name().unwrap_or_default();
            binary.warnings().add(format_args!(
                "cannot read all of the debug info of {name:?}: {error}"
            ));
        }
        let mut routines = Routines::default();
        let origins = SharedOrigins::default();
        for function in &index.functions() {
            let die = unit.die(UnitOffset(function.offset as usize));
            match Routine::of_entry(binary, die, function, &origins) {
                Some(routine) => {
                    routines.is_optimised |= routine.has_location_lists;
                    routines.all.push(routine);
                }
                None => routines.codeless.push(die),
            }
        }
        let producer = unit
            .root()
            .string(gimli::DW_AT_producer)
            .unwrap_or_default();
        routines.is_from_gcc = producer.starts_with("GNU ");
        routines.index_parts();
        routines.add_symbols(binary, code);
        routines
    }

    /// The function around an address.
    pub fn at(&self, addr: LinkAddr) -> Option<&Routine> {
        let before = &self.parts[..self.parts.partition_point(|(part, _)| part.start <= addr)];
        let (part, index) = before.last()?;
        if part.contains(&addr) {
            Some(&self.all[*index])
        } else {
            None
        }
    }

    fn index_parts(&mut self) {
        self.parts.clear();
        for (index, routine) in self.all.iter().enumerate() {
            self.parts
                .extend(routine.parts.iter().map(|part| (part.clone(), index)));
        }
        self.parts.sort_by_key(|(part, _)| part.start);
        self.parts.dedup_by_key(|(part, _)| part.start);
    }

    /// Assembly, `-gline-tables-only` and a missing `.dwo` all leave rows in functions that have no
    /// entry.
    fn add_symbols(&mut self, binary: &ElfBinary, code: &[Range<LinkAddr>]) {
        let symbols = binary.symbols();
        let described = self.all.len();
        for range in code {
            for aliases in symbols.starting_in(range).chunk_by(|a, b| a.addr == b.addr) {
                let best = &aliases[0];
                if best.kind != SymbolKind::Data && !best.is_cold() && self.at(best.addr).is_none()
                {
                    self.all.push(Routine::of_symbol(binary, best));
                }
            }
        }
        if self.all.len() > described {
            self.index_parts();
        }
    }
}

/// Reads the children of a function's entry. What was read before an error is still right, and the
/// unit's index has told of that error.
fn read_contents(
    function: Die,
    origins: &SharedOrigins,
    contents: &mut RoutineContents,
) -> Option<()> {
    let unit = function.unit;
    let mut origins = origins.lock().unwrap_or_else(PoisonError::into_inner);
    let mut walk = unit.walk_from(function.offset);
    let mut open = Vec::new();
    if walk.step().ok()??.has_children {
        open.push(EnclosingInstance {
            instance: 0,
            inline_depth: 0,
        });
    }
    while let Some(&(mut within)) = open.last() {
        let die = unit.die(walk.offset());
        let Some(shape) = walk.step().ok()? else {
            open.pop();
            continue;
        };
        match shape.tag {
            // A nested function is a routine of its own.
            gimli::DW_TAG_subprogram if shape.has_children => {
                walk.skip_children().ok()?;
                continue;
            }
            gimli::DW_TAG_inlined_subroutine if within.inline_depth < MAX_INLINE_DEPTH => {
                let source = die.follow(gimli::DW_AT_abstract_origin).unwrap_or(die);
                let new_origin = || Arc::new(FunctionOrigin::of_die(source, unit.language()));
                contents.instances.push(FunctionInstance {
                    die: Some(die),
                    origin: origins.entry(source).or_insert_with(new_origin).clone(),
                    parent: Some(within.instance),
                });
                within.instance = contents.instances.len() - 1;
                within.inline_depth += 1;
            }
            gimli::DW_TAG_label if shape.has(gimli::DW_AT_low_pc) => {
                let instance = within.instance;
                contents.labels.push(SourceLabel { die, instance });
            }
            _ => {}
        }
        if shape.has_children {
            open.push(within);
        }
    }
    Some(())
}

/// The instance that an entry lies in.
#[derive(Clone, Copy)]
struct EnclosingInstance {
    instance: usize,
    inline_depth: usize,
}
