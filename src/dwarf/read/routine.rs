//! The machine functions of a unit, each with the tree of what is inlined into it.
//!
//! One skim over the unit's entries notes where these are. Names, and the ranges of inlined instances, are read later
//! and only for the functions that a pattern picks.

use super::info::CodeUnit;
use super::naming::{self, Declaration};
use crate::base::LinkAddr;
use crate::dwarf::elf::symbols::{Kind, RawSymbol};
use crate::dwarf::{Die, Module, Unit};
use crate::matcher::Glob;
use gimli::{Abbreviation, AttributeValue, DwAt};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// Rust's iterators reach a few dozen. What is inlined deeper counts as part of its caller.
const MAX_INLINE_DEPTH: usize = 512;

/// A function as the processor sees it: one entry, and one frame.
pub struct Routine {
    pub entry: LinkAddr,
    /// In rising order.
    pub parts: Vec<Range<LinkAddr>>,
    /// The function itself, and then what is inlined into it, parents first.
    pub instances: Vec<Instance>,
    /// Each with the index of its instance.
    pub labels: Vec<(Die, usize)>,
    /// Some variable of its own moves about, as only those of optimised code do.
    pub has_location_lists: bool,
    /// Some parameter's home is in the frame, where only the prologue puts it.
    pub has_stored_parameters: bool,
}

pub struct Instance {
    pub die: Option<Die>,
    pub origin: Arc<Origin>,
    pub parent: Option<usize>,
}

/// A function in the source.
pub struct Origin {
    source: Source,
    declaration: OnceLock<Declaration>,
}

enum Source {
    Entry(Die, Option<gimli::DwLang>),
    Symbol(&'static str),
}

impl Origin {
    fn new(source: Source) -> Arc<Origin> {
        Arc::new(Origin {
            source,
            declaration: OnceLock::new(),
        })
    }

    pub fn declaration(&self) -> &Declaration {
        self.declaration.get_or_init(|| match self.source {
            Source::Entry(die, language) => Declaration::of_die(die, language),
            Source::Symbol(name) => Declaration::of_symbol(name),
        })
    }

    pub fn matches(&self, patterns: &[Glob]) -> bool {
        match self.source {
            _ if patterns.iter().any(Glob::matches_all) => true,
            Source::Entry(die, language) => {
                naming::may_match(die, language, patterns)
                    && patterns
                        .iter()
                        .any(|pattern| self.declaration().matches(pattern))
            }
            Source::Symbol(name) => patterns
                .iter()
                .any(|pattern| naming::symbol_matches(name, pattern)),
        }
    }
}

impl Routine {
    fn new(
        entry: LinkAddr,
        mut parts: Vec<Range<LinkAddr>>,
        die: Option<Die>,
        origin: Arc<Origin>,
    ) -> Routine {
        parts.sort_by_key(|part| part.start);
        parts.dedup_by(|later, earlier| later.start < earlier.end);
        let instances = vec![Instance {
            die,
            origin,
            parent: None,
        }];
        Routine {
            entry,
            parts,
            instances,
            labels: Vec::new(),
            has_location_lists: false,
            has_stored_parameters: false,
        }
    }

    /// For a function that has no entry in the DWARF.
    pub fn of_symbol(module: &Module, symbol: &RawSymbol) -> Routine {
        let parts =
            module.parts_from(symbol.addr..LinkAddr(symbol.addr.0.saturating_add(symbol.size)));
        Routine::new(
            symbol.addr,
            parts,
            None,
            Origin::new(Source::Symbol(symbol.name)),
        )
    }
}

#[derive(Default)]
pub struct Routines {
    pub all: Vec<Routine>,
    /// Each part, by rising start, with its routine's index.
    parts: Vec<(Range<LinkAddr>, usize)>,
    /// Functions that are defined here and have no code of their own: unused, or folded into an identical one.
    pub codeless: Vec<Die>,
    pub is_optimised: bool,
    pub is_from_gcc: bool,
}

impl Routines {
    pub fn read(code: CodeUnit) -> Routines {
        let unit = code.entries();
        let mut skim = Skim {
            module: code.module,
            unit,
            found: Routines::default(),
            origins: FxHashMap::default(),
        };
        if let Err(error) = skim.run() {
            let name = unit.root().name().unwrap_or_default();
            code.module.warn(format_args!(
                "cannot read all of the debug info of {name:?}: {error}"
            ));
        }
        let mut routines = skim.found;
        routines.is_from_gcc = unit
            .root()
            .string(gimli::DW_AT_producer)
            .is_some_and(|name| name.starts_with("GNU "));
        routines.index();
        routines.add_symbols(code);
        routines
    }

    pub fn at(&self, addr: LinkAddr) -> Option<&Routine> {
        let (part, index) =
            self.parts[..self.parts.partition_point(|(part, _)| part.start <= addr)].last()?;
        part.contains(&addr).then(|| &self.all[*index])
    }

    fn index(&mut self) {
        let parts = self.all.iter().enumerate().flat_map(|(index, routine)| {
            routine.parts.iter().map(move |part| (part.clone(), index))
        });
        self.parts = parts.collect();
        self.parts.sort_by_key(|(part, _)| part.start);
        self.parts.dedup_by_key(|(part, _)| part.start);
    }

    /// Assembly, `-gline-tables-only` and a missing `.dwo` all leave rows in functions that have no entry.
    fn add_symbols(&mut self, code: CodeUnit) {
        let symbols = code.module.raw_symbols();
        let mut added = Vec::new();
        for range in code.ranges() {
            let rest = &symbols[symbols.partition_point(|symbol| symbol.addr < range.start)..];
            let inside = &rest[..rest.partition_point(|symbol| symbol.addr < range.end)];
            let best = inside
                .chunk_by(|a, b| a.addr == b.addr)
                .map(|aliases| &aliases[0]);
            let missing = best.filter(|symbol| {
                symbol.kind != Kind::Data && !symbol.is_cold() && self.at(symbol.addr).is_none()
            });
            added.extend(missing.map(|symbol| Routine::of_symbol(code.module, symbol)));
        }
        if !added.is_empty() {
            self.all.extend(added);
            self.index();
        }
    }
}

struct Skim<'m> {
    module: &'m Module,
    unit: &'static Unit,
    found: Routines,
    origins: FxHashMap<Die, Arc<Origin>>,
}

/// The instance that an entry lies in.
#[derive(Clone, Copy)]
struct Within {
    routine: usize,
    instance: usize,
    depth: usize,
}

impl Skim<'_> {
    fn run(&mut self) -> gimli::Result<()> {
        let mut entries = self.unit.raw.entries_raw(None)?;
        let mut open: Vec<Option<Within>> = Vec::new();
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
        within: Option<Within>,
    ) -> Option<Within> {
        let has = |name: DwAt| {
            abbreviation
                .attributes()
                .iter()
                .any(|spec| spec.name() == name)
        };
        match abbreviation.tag() {
            gimli::DW_TAG_subprogram
                if has(gimli::DW_AT_declaration)
                    || has(gimli::DW_AT_inline) && !has(gimli::DW_AT_low_pc) =>
            {
                return None;
            }
            gimli::DW_TAG_subprogram => return self.subprogram(die),
            gimli::DW_TAG_inlined_subroutine => return Some(self.inlined(die, within?)),
            gimli::DW_TAG_label if has(gimli::DW_AT_low_pc) => self.found.all[within?.routine]
                .labels
                .push((die, within?.instance)),
            gimli::DW_TAG_formal_parameter | gimli::DW_TAG_variable => {
                self.variable(die, abbreviation, within?)
            }
            _ => {}
        }
        within
    }

    fn subprogram(&mut self, die: Die) -> Option<Within> {
        let parts = self.module.code_ranges(die);
        let Some(first) = parts.first() else {
            self.found.codeless.push(die);
            return None;
        };
        // Compilers list the part with the entry first, wherever the linker puts a `.cold` one.
        let entry = address(die, gimli::DW_AT_entry_pc)
            .filter(|entry| parts.iter().any(|part| part.contains(entry)));
        let origin = Origin::new(Source::Entry(die, self.unit.language()));
        self.found.all.push(Routine::new(
            entry.unwrap_or(first.start),
            parts,
            Some(die),
            origin,
        ));
        Some(Within {
            routine: self.found.all.len() - 1,
            instance: 0,
            depth: 0,
        })
    }

    fn inlined(&mut self, die: Die, within: Within) -> Within {
        if within.depth == MAX_INLINE_DEPTH {
            return within;
        }
        let source = die.follow(gimli::DW_AT_abstract_origin).unwrap_or(die);
        let origin = self
            .origins
            .entry(source)
            .or_insert_with(|| Origin::new(Source::Entry(source, self.unit.language())));
        let instances = &mut self.found.all[within.routine].instances;
        instances.push(Instance {
            die: Some(die),
            origin: origin.clone(),
            parent: Some(within.instance),
        });
        Within {
            instance: instances.len() - 1,
            depth: within.depth + 1,
            ..within
        }
    }

    fn variable(&mut self, die: Die, abbreviation: &Abbreviation, within: Within) {
        let Some(location) = abbreviation
            .attributes()
            .iter()
            .find(|spec| spec.name() == gimli::DW_AT_location)
        else {
            return;
        };
        let routine = &mut self.found.all[within.routine];
        if matches!(
            location.form(),
            gimli::DW_FORM_sec_offset
                | gimli::DW_FORM_loclistx
                | gimli::DW_FORM_data4
                | gimli::DW_FORM_data8
        ) {
            self.found.is_optimised = true;
            routine.has_location_lists = true;
        } else if within.instance == 0
            && abbreviation.tag() == gimli::DW_TAG_formal_parameter
            && !routine.has_stored_parameters
        {
            let first = die
                .attr(gimli::DW_AT_location)
                .and_then(|location| location.exprloc_value()?.0.first().copied());
            let in_frame = [gimli::DW_OP_fbreg, gimli::DW_OP_breg6, gimli::DW_OP_breg7];
            routine.has_stored_parameters =
                first.is_some_and(|operation| in_frame.contains(&gimli::DwOp(operation)));
        }
    }
}

pub fn address(die: Die, attribute: DwAt) -> Option<LinkAddr> {
    let value: AttributeValue<_> = die.value(attribute)?;
    die.unit.gimli().attr_address(value).ok()?.map(LinkAddr)
}

impl Module {
    /// An entry's ranges in the order given, less those of discarded code.
    pub fn code_ranges(&self, die: Die) -> Vec<Range<LinkAddr>> {
        let live = |range: gimli::Range| {
            let text = self.text_at(LinkAddr(range.begin))?;
            (range.begin < range.end)
                .then(|| LinkAddr(range.begin)..text.end.min(LinkAddr(range.end)))
        };
        die.ranges().filter_map(live).collect()
    }
}
