//! The one pass over all the entries of a unit, and the questions that its index answers.

use super::die::Die;
use super::entry_index::{
    EntryCheckpoint, EntryIndex, FunctionEntry, NameHash, NamedEntry, ScannedEntries,
};
use super::unit::{DwarfFile, Unit};
use super::walk::EntryShape;
use crate::arch::Reg;
use gimli::UnitOffset;
use std::cmp::Reverse;

/// The distance between checkpoints. A walk over this many bytes takes about as long as reading one
/// attribute ten times, and the checkpoints take a thirtieth of the size of the unit.
const CHECKPOINT_BYTES: u32 = 512;

/// Names lie scattered over a large section. If this many are fetched together, the waits for
/// memory overlap.
const NAMES_AT_ONCE: usize = 64;

/// Reading a function passes over all that are nested in it, so the time grows with the square of their depth. Lambdas
/// within lambdas come to a handful.
const MAX_NESTED_FUNCTIONS: usize = 256;

/// The forms in which `DW_AT_location` refers to a list.
const LOCATION_LIST_FORMS: [gimli::DwForm; 4] = [
    gimli::DW_FORM_sec_offset,
    gimli::DW_FORM_loclistx,
    gimli::DW_FORM_data4,
    gimli::DW_FORM_data8,
];

impl DwarfFile {
    /// The index of one of its units. The first call scans the unit, unless the cache has it.
    pub fn index(&'static self, position: usize) -> &'static EntryIndex<'static> {
        self.index_cell(position).get_or_init(|| {
            let stored = self.stored_indexes.get().and_then(|all| all.get(position));
            stored
                .and_then(|bytes| EntryIndex::from_bytes(bytes))
                .or_else(|| EntryIndex::from_bytes(scan(self, position).leak()))
                .unwrap_or_default()
        })
    }

    /// The types, variables and enumerators outside functions that one of its units has under an
    /// unqualified name. The unit is parsed only if it may have some.
    pub fn named(
        &'static self,
        position: usize,
        name: &str,
        hash: NameHash,
    ) -> impl Iterator<Item = Die> {
        self.index(position)
            .with_hash(hash)
            .filter_map(move |offset| Some(self.unit(position).ok()?.die(offset)))
            .filter(move |die| die.name().is_some_and(|own| own == name))
    }
}

impl Unit {
    pub fn index(&self) -> &'static EntryIndex<'static> {
        self.dwarf_file.index(self.position)
    }

    /// The partial units that it imports.
    pub fn imports(&'static self) -> impl Iterator<Item = &'static Unit> {
        self.index().imports.iter().filter_map(|&offset| {
            let import = self.die(UnitOffset(offset as usize));
            Some(import.follow(gimli::DW_AT_import)?.unit)
        })
    }
}

impl Die {
    pub fn parent(self) -> Option<Die> {
        let index = self.unit.index();
        let nearest = index.checkpoint_before(self.offset)?;
        // The entries that the walk has opened, and the checkpoint that is open around those.
        let mut opened = Vec::new();
        let mut outer = nearest.parent;
        let mut walk = self.unit.walk_from(UnitOffset(nearest.offset as usize));
        while walk.offset() < self.offset {
            let offset = walk.offset();
            match walk.step().ok()? {
                Some(shape) if shape.has_children => opened.push(offset),
                Some(_) => {}
                None if opened.is_empty() => outer = index.checkpoint(outer?)?.parent,
                None => _ = opened.pop(),
            }
        }
        let offset = match opened.last() {
            Some(&offset) => offset,
            None => UnitOffset(index.checkpoint(outer?)?.offset as usize),
        };
        Some(self.unit.die(offset))
    }
}

/// What the children of an entry are part of.
#[derive(Clone, Copy)]
enum Context {
    /// The unit, a namespace or a type, outside any function. It has its index in `scope_ends`.
    Scope(u32),
    /// The function with this index, or something that is inlined into it.
    Function {
        index: u32,
        is_inlined: bool,
    },
    Other,
}

/// An entry whose children are being passed.
struct OpenEntry {
    offset: u32,
    checkpoint: Option<u32>,
    context: Context,
    /// How many functions are open, with this entry.
    functions: usize,
}

#[derive(Debug, thiserror::Error)]
enum ScanError {
    #[error(transparent)]
    Damaged(#[from] gimli::Error),
    #[error("functions nest more than {MAX_NESTED_FUNCTIONS} deep")]
    TooDeep,
}

struct UnitScan {
    unit: &'static Unit,
    found: ScannedEntries,
    open: Vec<OpenEntry>,
    /// The entries whose names are still to be read, each with the index of its scope.
    unnamed: Vec<(u32, u32)>,
    scope_ends: Vec<u32>,
}

/// The `EntryIndex` of a unit, as bytes. It is empty if the unit cannot be read.
pub fn scan(file: &'static DwarfFile, position: usize) -> Vec<u8> {
    let Ok(unit) = file.unit(position) else {
        return ScannedEntries::default().into_bytes();
    };
    let mut scan = UnitScan {
        unit,
        found: ScannedEntries::default(),
        open: Vec::new(),
        unnamed: Vec::new(),
        scope_ends: Vec::new(),
    };
    scan.found.error = scan.run().err().map(|error| error.to_string());
    scan.found.names = scan.read_names();
    scan.found.into_bytes()
}

impl UnitScan {
    fn run(&mut self) -> Result<(), ScanError> {
        let mut walk = self.unit.walk_from(self.unit.root().offset);
        let mut next_checkpoint = 0;
        while !walk.is_at_end() {
            let offset =
                u32::try_from(walk.offset().0).map_err(|_| gimli::Error::UnsupportedOffset)?;
            let Some(shape) = walk.step()? else {
                if let Some(OpenEntry {
                    context: Context::Scope(scope),
                    ..
                }) = self.open.pop()
                {
                    self.scope_ends[scope as usize] = offset;
                }
                continue;
            };
            let mut checkpoint = None;
            if offset >= next_checkpoint {
                checkpoint = Some(self.add_checkpoint(offset));
                next_checkpoint = offset.saturating_add(CHECKPOINT_BYTES);
            }
            let context = self.visit(offset, shape);
            if shape.has_children {
                let around = self.open.last().map_or(0, |open| open.functions);
                let functions = around + usize::from(shape.tag == gimli::DW_TAG_subprogram);
                if functions > MAX_NESTED_FUNCTIONS {
                    return Err(ScanError::TooDeep);
                }
                self.open.push(OpenEntry {
                    offset,
                    checkpoint,
                    context,
                    functions,
                });
            }
        }
        Ok(())
    }

    /// Makes checkpoints of the entry at `offset` and of its ancestors, and returns its index.
    fn add_checkpoint(&mut self, offset: u32) -> u32 {
        let checkpoints = &mut self.found.checkpoints;
        let marked = self.open.iter().rposition(|open| open.checkpoint.is_some());
        let mut parent = marked.and_then(|index| self.open[index].checkpoint);
        for open in &mut self.open[marked.map_or(0, |index| index + 1)..] {
            checkpoints.push(EntryCheckpoint {
                offset: open.offset,
                parent,
            });
            parent = Some(checkpoints.len() as u32 - 1);
            open.checkpoint = parent;
        }
        checkpoints.push(EntryCheckpoint { offset, parent });
        checkpoints.len() as u32 - 1
    }

    /// Returns the context of the entry's children.
    #[inline]
    fn visit(&mut self, offset: u32, shape: &EntryShape) -> Context {
        if shape.tag == gimli::DW_TAG_subprogram {
            if shape.is_declaration
                || shape.has(gimli::DW_AT_inline) && !shape.has(gimli::DW_AT_low_pc)
            {
                return Context::Other;
            }
            return self.add_function(offset);
        }
        match self.open.last().map(|open| open.context) {
            None => self.add_scope(),
            Some(Context::Other) => Context::Other,
            Some(Context::Scope(scope)) => self.visit_in_scope(offset, shape, scope),
            Some(Context::Function { index, is_inlined }) => {
                if matches!(
                    shape.tag,
                    gimli::DW_TAG_formal_parameter | gimli::DW_TAG_variable
                ) {
                    self.note_variable(offset, shape, index, is_inlined);
                }
                Context::Function {
                    index,
                    is_inlined: is_inlined || shape.tag == gimli::DW_TAG_inlined_subroutine,
                }
            }
        }
    }

    fn visit_in_scope(&mut self, offset: u32, shape: &EntryShape, scope: u32) -> Context {
        match shape.tag {
            gimli::DW_TAG_namespace | gimli::DW_TAG_module => return self.add_scope(),
            gimli::DW_TAG_structure_type
            | gimli::DW_TAG_class_type
            | gimli::DW_TAG_union_type
            | gimli::DW_TAG_enumeration_type => {
                self.unnamed.push((offset, scope));
                return self.add_scope();
            }
            gimli::DW_TAG_typedef
            | gimli::DW_TAG_base_type
            | gimli::DW_TAG_variable
            | gimli::DW_TAG_enumerator => self.unnamed.push((offset, scope)),
            gimli::DW_TAG_imported_unit => self.found.imports.push(offset),
            _ => {}
        }
        Context::Other
    }

    fn add_scope(&mut self) -> Context {
        self.scope_ends.push(u32::MAX);
        Context::Scope(self.scope_ends.len() as u32 - 1)
    }

    fn read_names(&self) -> Vec<NamedEntry> {
        let mut names = Vec::with_capacity(self.unnamed.len());
        for batch in self.unnamed.chunks(NAMES_AT_ONCE) {
            let die = |&(offset, _): &(u32, u32)| self.die(offset);
            let values = Vec::from_iter(batch.iter().map(|it| die(it).value(gimli::DW_AT_name)));
            for value in values.iter().flatten() {
                self.unit.prefetch_string(value);
            }
            for (entry @ &(offset, scope), value) in batch.iter().zip(values) {
                let own = value.and_then(|value| self.unit.string(value));
                if let Some(name) = own.or_else(|| die(entry).name()) {
                    // A scope ends after those within it.
                    let rank = Reverse(self.scope_ends[scope as usize]);
                    names.push((NameHash::of(&name), rank, offset));
                }
            }
        }
        names.sort_unstable();
        let named = |(hash, _, offset)| NamedEntry { hash, offset };
        names.into_iter().map(named).collect()
    }

    fn add_function(&mut self, offset: u32) -> Context {
        let die = self.die(offset);
        self.found.functions.push(FunctionEntry {
            offset,
            ranges: die.ranges().collect(),
            entry_pc: die.address(gimli::DW_AT_entry_pc).map(|addr| addr.0),
            has_location_lists: false,
            has_stored_parameters: false,
        });
        Context::Function {
            index: self.found.functions.len() as u32 - 1,
            is_inlined: false,
        }
    }

    /// How variables are located tells whether the code is optimised, which nothing else states.
    #[inline]
    fn note_variable(&mut self, offset: u32, shape: &EntryShape, function: u32, is_inlined: bool) {
        let die = self.die(offset);
        let function = &mut self.found.functions[function as usize];
        if is_inlined && function.has_location_lists {
            return;
        }
        let Some(form) = shape.form_of(gimli::DW_AT_location) else {
            return;
        };
        if LOCATION_LIST_FORMS.contains(&form) {
            function.has_location_lists = true;
        } else if !is_inlined
            && shape.tag == gimli::DW_TAG_formal_parameter
            && !function.has_stored_parameters
        {
            function.has_stored_parameters = is_in_frame(die);
        }
    }

    fn die(&self, offset: u32) -> Die {
        self.unit.die(UnitOffset(offset as usize))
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
