//! The machine functions of a unit, each with the tree of what is inlined into it.
//!
//! One scan over the unit's entries notes where these are. Names, and the ranges of inlined
//! instances, are read later and only for the functions that a pattern picks.

use super::declaration::{self, Declaration};
use super::die::Die;
use super::unit::Unit;
use crate::arch::Reg;
use crate::base::LinkAddr;
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::demangle::symbol_matches;
use crate::dwarf::elf::extents;
use crate::dwarf::elf::symbols::{RawSymbol, SymbolKind};
use crate::matcher::Glob;
use gimli::{Abbreviation, DwAt, DwLang};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// Rust's iterators reach a few dozen. What is inlined deeper counts as part of its caller.
const MAX_INLINE_DEPTH: usize = 512;

/// The forms in which `DW_AT_location` refers to a list.
const LOCATION_LIST_FORMS: [gimli::DwForm; 4] = [
    gimli::DW_FORM_sec_offset,
    gimli::DW_FORM_loclistx,
    gimli::DW_FORM_data4,
    gimli::DW_FORM_data8,
];

/// A function as the processor sees it: one entry, and one frame.
pub struct Routine {
    pub entry: LinkAddr,
    /// In rising order.
    pub parts: Vec<Range<LinkAddr>>,
    /// The function itself, and then what is inlined into it, parents first.
    pub instances: Vec<FunctionInstance>,
    pub labels: Vec<SourceLabel>,
    /// Some variable of its own moves about, as only those of optimised code do.
    pub has_location_lists: bool,
    /// Some parameter's home is in the frame, where only the prologue puts it.
    pub has_stored_parameters: bool,
}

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

/// The function in the source that instances are of. Its declaration is read on first use.
pub struct FunctionOrigin {
    known_by: KnownBy,
    declaration: OnceLock<Declaration>,
}

enum KnownBy {
    Entry(Die, Option<DwLang>),
    Symbol(&'static str),
}

impl FunctionOrigin {
    /// `language` is that of the unit with the code.
    pub fn of_die(die: Die, language: Option<DwLang>) -> FunctionOrigin {
        FunctionOrigin {
            known_by: KnownBy::Entry(die, language),
            declaration: OnceLock::new(),
        }
    }

    fn of_symbol(name: &'static str) -> FunctionOrigin {
        FunctionOrigin {
            known_by: KnownBy::Symbol(name),
            declaration: OnceLock::new(),
        }
    }

    pub fn declaration(&self) -> &Declaration {
        self.declaration.get_or_init(|| match self.known_by {
            KnownBy::Entry(die, language) => Declaration::of_die(die, language),
            KnownBy::Symbol(name) => Declaration::of_symbol(name),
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
                    && patterns
                        .iter()
                        .any(|pattern| self.declaration().matches(pattern))
            }
            KnownBy::Symbol(name) => patterns.iter().any(|pattern| symbol_matches(name, pattern)),
        }
    }
}

impl Routine {
    fn new(
        entry: LinkAddr,
        mut parts: Vec<Range<LinkAddr>>,
        die: Option<Die>,
        origin: FunctionOrigin,
    ) -> Routine {
        parts.sort_by_key(|part| part.start);
        parts.dedup_by(|later, earlier| later.start < earlier.end);
        Routine {
            entry,
            parts,
            instances: vec![FunctionInstance {
                die,
                origin: Arc::new(origin),
                parent: None,
            }],
            labels: Vec::new(),
            has_location_lists: false,
            has_stored_parameters: false,
        }
    }

    /// For a function that has no entry in the DWARF.
    pub fn of_symbol(binary: &ElfBinary, symbol: &RawSymbol) -> Routine {
        let parts = extents::parts_from(binary, symbol.range());
        Routine::new(
            symbol.addr,
            parts,
            None,
            FunctionOrigin::of_symbol(symbol.name),
        )
    }

    /// Its `DW_TAG_subprogram`; `None` if only a symbol tells of it.
    pub fn die(&self) -> Option<Die> {
        self.instances[0].die
    }

    pub fn declaration(&self) -> &Declaration {
        self.instances[0].origin.declaration()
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
        let mut scan = UnitScan {
            binary,
            unit,
            found: Routines::default(),
            origins: FxHashMap::default(),
        };
        if let Err(error) = scan.run() {
            let name = unit.root().name().unwrap_or_default();
            binary.warnings().add(format_args!(
                "cannot read all of the debug info of {name:?}: {error}"
            ));
        }
        let mut routines = scan.found;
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

struct UnitScan<'m> {
    binary: &'m ElfBinary,
    unit: &'static Unit,
    found: Routines,
    /// By abstract instance, so that a declaration is read once however often it is inlined.
    origins: FxHashMap<Die, Arc<FunctionOrigin>>,
}

/// The instance that an entry lies in.
#[derive(Clone, Copy)]
struct EnclosingInstance {
    routine: usize,
    instance: usize,
    inline_depth: usize,
}

impl UnitScan<'_> {
    fn run(&mut self) -> gimli::Result<()> {
        let mut entries = self.unit.raw.entries_raw(None)?;
        let mut open: Vec<Option<EnclosingInstance>> = Vec::new();
        while !entries.is_empty() {
            let die = self.unit.die(entries.next_offset());
            let Some(abbreviation) = entries.read_abbreviation()? else {
                open.pop();
                continue;
            };
            entries.skip_attributes(abbreviation.attributes())?;
            let within = self.visit(die, abbreviation, open.last().copied().flatten());
            if abbreviation.has_children() {
                open.push(within);
            }
        }
        Ok(())
    }

    /// Returns the instance that the entry's children lie in.
    fn visit(
        &mut self,
        die: Die,
        abbreviation: &Abbreviation,
        within: Option<EnclosingInstance>,
    ) -> Option<EnclosingInstance> {
        let has = |name: DwAt| {
            abbreviation
                .attributes()
                .iter()
                .any(|spec| spec.name() == name)
        };
        if abbreviation.tag() == gimli::DW_TAG_subprogram {
            let is_abstract = has(gimli::DW_AT_inline) && !has(gimli::DW_AT_low_pc);
            if is_abstract || has(gimli::DW_AT_declaration) {
                return None;
            }
            return self.add_routine(die);
        }
        let within = within?;
        match abbreviation.tag() {
            gimli::DW_TAG_inlined_subroutine => return Some(self.add_inlined(die, within)),
            gimli::DW_TAG_label if has(gimli::DW_AT_low_pc) => {
                let label = SourceLabel {
                    die,
                    instance: within.instance,
                };
                self.found.all[within.routine].labels.push(label);
            }
            gimli::DW_TAG_formal_parameter | gimli::DW_TAG_variable => {
                self.note_variable(die, abbreviation, within);
            }
            _ => {}
        }
        Some(within)
    }

    fn add_routine(&mut self, die: Die) -> Option<EnclosingInstance> {
        let parts = die.live_ranges(self.binary.layout());
        let Some(first) = parts.first() else {
            self.found.codeless.push(die);
            return None;
        };
        // Compilers list the part with the entry first, wherever the linker puts a `.cold` one.
        let entry = match die.address(gimli::DW_AT_entry_pc) {
            Some(stated) if parts.iter().any(|part| part.contains(&stated)) => stated,
            _ => first.start,
        };
        let origin = FunctionOrigin::of_die(die, self.unit.language());
        self.found
            .all
            .push(Routine::new(entry, parts, Some(die), origin));
        Some(EnclosingInstance {
            routine: self.found.all.len() - 1,
            instance: 0,
            inline_depth: 0,
        })
    }

    fn add_inlined(&mut self, die: Die, within: EnclosingInstance) -> EnclosingInstance {
        if within.inline_depth == MAX_INLINE_DEPTH {
            return within;
        }
        let source = die.follow(gimli::DW_AT_abstract_origin).unwrap_or(die);
        let new_origin = || Arc::new(FunctionOrigin::of_die(source, self.unit.language()));
        let origin = self
            .origins
            .entry(source)
            .or_insert_with(new_origin)
            .clone();
        let instances = &mut self.found.all[within.routine].instances;
        instances.push(FunctionInstance {
            die: Some(die),
            origin,
            parent: Some(within.instance),
        });
        EnclosingInstance {
            routine: within.routine,
            instance: instances.len() - 1,
            inline_depth: within.inline_depth + 1,
        }
    }

    /// How variables are located tells whether the code is optimised, which nothing else states.
    fn note_variable(&mut self, die: Die, abbreviation: &Abbreviation, within: EnclosingInstance) {
        let mut specs = abbreviation.attributes().iter();
        let Some(location) = specs.find(|spec| spec.name() == gimli::DW_AT_location) else {
            return;
        };
        let routine = &mut self.found.all[within.routine];
        if LOCATION_LIST_FORMS.contains(&location.form()) {
            self.found.is_optimised = true;
            routine.has_location_lists = true;
        } else if within.instance == 0
            && abbreviation.tag() == gimli::DW_TAG_formal_parameter
            && !routine.has_stored_parameters
        {
            routine.has_stored_parameters = is_in_frame(die);
        }
    }
}

fn is_in_frame(variable: Die) -> bool {
    let location = variable.attr(gimli::DW_AT_location);
    let Some(&first) = location.and_then(|location| location.exprloc_value()?.0.slice().first())
    else {
        return false;
    };
    let is_based_on = |reg: Reg| u16::from(first) == u16::from(gimli::DW_OP_breg0.0) + reg.0;
    first == gimli::DW_OP_fbreg.0
        || is_based_on(Reg::FRAME_POINTER)
        || is_based_on(Reg::STACK_POINTER)
}
