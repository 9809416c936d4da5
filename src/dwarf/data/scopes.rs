//! The variables that are in scope at a place. Each function's blocks are read once.

use super::convention::{entry_arguments, is_promoted_float, scope_members};
use super::description::LocationDescription;
use super::evaluate::entry_registers;
use super::frame::{PlaceFrame, stack_offset};
use super::got;
use super::location::Location;
use super::term::{Term, TermLeaf};
use super::types::{TypeDie, TypeShape};
use crate::arch::Reg;
use crate::base::LinkAddr;
use crate::dwarf::{Die, Module, Place};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// Rust opens a block for each `let`, so this is also the most of them in a row.
const MAX_BLOCK_DEPTH: u32 = 400;

pub struct DeclaredVariable {
    pub name: String,
    pub ty: TypeDie,
    /// 0 if unknown.
    pub line: u32,
    pub is_parameter: bool,
    pub die: Die,
    description: LocationDescription,
    /// Go moved it to the heap, and the debug info describes a pointer to it.
    is_boxed: bool,
    /// Where the calling convention puts it, if this copy was made for its function's entry.
    on_entry: Option<Location>,
    /// For a variable that its module exports: where the module's own code finds it.
    exported_address: OnceLock<Option<Term>>,
}

impl DeclaredVariable {
    /// `None` if the entry has no name or no type.
    pub(super) fn new(die: Die) -> Option<DeclaredVariable> {
        let mut name = die.name()?.into_owned();
        let mut ty = TypeDie::of(die)?;
        let is_boxed = name.starts_with('&');
        if is_boxed {
            let TypeShape::Pointer { to, .. } = ty.shape() else {
                return None;
            };
            name.remove(0);
            ty = to?;
        }
        let line = die
            .origins()
            .find_map(|die| die.number(gimli::DW_AT_decl_line));
        Some(DeclaredVariable {
            name,
            ty,
            line: line.unwrap_or(0) as u32,
            is_parameter: die.tag() == gimli::DW_TAG_formal_parameter,
            die,
            description: LocationDescription::of(die),
            is_boxed,
            on_entry: None,
            exported_address: OnceLock::new(),
        })
    }

    pub fn location(&self, frame: &PlaceFrame) -> Location {
        if let Some(passed) = &self.on_entry {
            return passed.clone();
        }
        let location = frame.location(&self.description);
        if self.is_boxed {
            return location.target();
        }
        if let Location::Memory(Term::Leaf(TermLeaf::Module(addr))) = location
            && let Some(exported) = self.exported_address(frame.module, addr)
        {
            return Location::Memory(exported.clone());
        }
        location
    }

    fn exported_address(&self, module: &Module, linked: LinkAddr) -> Option<&Term> {
        let find = || {
            self.die.holder(gimli::DW_AT_external)?;
            got::exported_address(module, linked)
        };
        self.exported_address.get_or_init(find).as_ref()
    }

    /// Whether the debug info gives it a location here, even one that is not in use yet.
    pub fn has_location(&self, frame: &PlaceFrame) -> bool {
        self.has_one_location() || frame.stated_location(&self.description) != Location::Absent
    }

    /// Whether it has one place throughout its scope, and so holds garbage until it is set.
    pub fn has_one_location(&self) -> bool {
        self.description.is_single()
    }

    /// Whether it is a parameter that the prologue may still have to store or convert, when no
    /// instruction of the function has run. One convention stores it in the caller's frame.
    fn may_await_prologue(&self, function: Die, frame: &PlaceFrame) -> bool {
        if !self.is_parameter {
            return false;
        }
        if is_promoted_float(function, self.die) {
            return true;
        }
        if !self.has_one_location() {
            return false;
        }
        let location = frame.location(&self.description);
        location == Location::Absent || stack_offset(&location).is_some()
    }

    /// `__func__`, `__for_range` and the like, but not `this` or what a lambda has captured.
    fn is_compilers_own(&self) -> bool {
        if self.name.starts_with(['~', '.']) {
            return true;
        }
        let has_reserved_name = self.name.starts_with('_') || self.name.contains('.');
        has_reserved_name
            && self
                .die
                .origins()
                .any(|die| die.flag(gimli::DW_AT_artificial))
    }
}

/// A function, an inlined instance or a lexical block.
struct LexicalScope {
    ranges: Vec<Range<u64>>,
    variables: Vec<Arc<DeclaredVariable>>,
    blocks: Vec<LexicalScope>,
}

impl LexicalScope {
    fn read(die: Die, depth: u32, too_deep: &dyn Fn()) -> LexicalScope {
        let mut blocks = Vec::new();
        for block in die
            .children()
            .filter(|child| child.tag() == gimli::DW_TAG_lexical_block)
        {
            if depth < MAX_BLOCK_DEPTH {
                blocks.push(LexicalScope::read(block, depth + 1, too_deep));
            } else {
                too_deep();
            }
        }
        let variables = variable_entries(die)
            .into_iter()
            .filter_map(DeclaredVariable::new)
            .filter(|variable| !variable.is_compilers_own());
        LexicalScope {
            ranges: die.ranges().collect(),
            variables: variables.map(Arc::new).collect(),
            blocks,
        }
    }

    /// Adds the variables that are visible at the address, innermost first.
    fn collect(&self, addr: u64, visible: &mut Vec<Arc<DeclaredVariable>>) {
        let holds = |block: &&LexicalScope| block.ranges.iter().any(|range| range.contains(&addr));
        if let Some(inner) = self.blocks.iter().find(holds) {
            inner.collect(addr, visible);
        }
        let from_inner_blocks = visible.len();
        for variable in &self.variables {
            let Some(index) = visible.iter().position(|known| known.name == variable.name) else {
                visible.push(variable.clone());
                continue;
            };
            let known = &visible[index];
            let is_same_parameter =
                variable.is_parameter && known.is_parameter && known.line == variable.line;
            // Rust declares a name again in one block, and the later one hides the earlier.
            if index >= from_inner_blocks && !is_same_parameter {
                visible[index] = variable.clone();
            }
        }
    }
}

/// The entries of the variables that a scope itself declares, in the order of the source.
fn variable_entries(scope: Die) -> Vec<Die> {
    let mut entries = own_variable_entries(scope);
    let Some(origin) = scope.follow(gimli::DW_AT_abstract_origin) else {
        return entries;
    };
    // An instance lists only what it has a location for, and gcc lists its parameters backwards.
    let declared = own_variable_entries(origin);
    let described: Vec<Die> = entries
        .iter()
        .filter_map(|entry| entry.follow(gimli::DW_AT_abstract_origin))
        .collect();
    entries.extend(declared.iter().filter(|entry| !described.contains(entry)));
    entries.sort_by_cached_key(|entry| {
        let position = entry
            .origins()
            .find_map(|die| declared.iter().position(|&known| known == die));
        position.unwrap_or(usize::MAX)
    });
    entries
}

fn own_variable_entries(scope: Die) -> Vec<Die> {
    let mut entries = Vec::new();
    for member in scope_members(scope) {
        if member.tag() == gimli::DW_TAG_common_block {
            entries.extend(member.children().filter(|&child| is_variable(child)));
        } else if is_variable(member) {
            entries.push(member);
        }
    }
    entries
}

fn is_variable(die: Die) -> bool {
    matches!(
        die.tag(),
        gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter
    ) && !die.origins().any(|die| die.flag(gimli::DW_AT_declaration))
}

/// The scopes of the functions that have been asked about.
#[derive(Default)]
pub struct Scopes {
    functions: FxHashMap<Die, LexicalScope>,
}

impl Scopes {
    /// Innermost scope first, without the variables that an inner one hides. An inlined instance has
    /// only its own.
    pub fn variables(&mut self, place: &Place, frame: &PlaceFrame) -> Vec<Arc<DeclaredVariable>> {
        let Some(function) = place.function.as_ref().and_then(|function| function.die) else {
            return Vec::new();
        };
        let too_deep = || {
            let message =
                format!("variables more than {MAX_BLOCK_DEPTH} blocks deep are left out in");
            frame
                .module
                .warn_about(message, function.name().map(String::from));
        };
        let scope = self
            .functions
            .entry(function)
            .or_insert_with(|| LexicalScope::read(function, 0, &too_deep));
        let mut variables = Vec::new();
        scope.collect(place.addr.0, &mut variables);
        if frame.at_entry && function.tag() == gimli::DW_TAG_subprogram {
            locate_arguments(function, place, frame, &mut variables);
        }
        variables
    }
}

/// At a function's entry, points the parameters that are not stored yet at where they were passed.
fn locate_arguments(
    function: Die,
    place: &Place,
    frame: &PlaceFrame,
    variables: &mut [Arc<DeclaredVariable>],
) {
    if !variables
        .iter()
        .any(|variable| variable.may_await_prologue(function, frame))
    {
        return;
    }
    for (die, location) in entry_arguments(frame.module, place) {
        let awaits = |variable: &&mut Arc<DeclaredVariable>| {
            variable.die == die && variable.may_await_prologue(function, frame)
        };
        if let Some(variable) = variables.iter_mut().find(awaits)
            && let Some(declared) = DeclaredVariable::new(die)
        {
            *variable = Arc::new(DeclaredVariable {
                on_entry: Some(location),
                ..declared
            });
        }
    }
}

/// A variable of a function that encloses the one at the place.
pub struct HostVariable<'m> {
    pub variable: DeclaredVariable,
    /// The frame of that function, in which its location and the bounds of its type are found.
    pub frame: PlaceFrame<'m>,
}

/// Looks a name up in the blocks and functions within which the place's function is declared. That
/// is how a Fortran internal procedure, a GNU C nested function or a C++ lambda sees its host.
pub fn host_variable<'m>(
    place: &Place,
    frame: &PlaceFrame<'m>,
    name: &str,
) -> Option<HostVariable<'m>> {
    let function = place.function.as_ref()?;
    let mut inner = function.die?;
    // An inlined instance has no static link.
    let mut frame = frame.host(inner);
    for _ in 0..MAX_BLOCK_DEPTH {
        let scope = inner.origins().last()?.parent()?;
        let named = own_variable_entries(scope)
            .into_iter()
            .filter_map(DeclaredVariable::new)
            .find(|variable| variable.name == name);
        let is_function = scope.tag() == gimli::DW_TAG_subprogram;
        if let Some(variable) = named
            && (is_function || scope.tag() == gimli::DW_TAG_lexical_block)
        {
            return Some(HostVariable { variable, frame });
        }
        if is_function {
            frame = frame.host(scope);
        }
        inner = scope;
    }
    None
}

/// The registers whose values at the entry of a function its variables ask for, with those of the
/// code that is inlined into it.
pub fn entry_values(module: &Module, entry: LinkAddr) -> Vec<Reg> {
    let mut registers = Vec::new();
    if let Some(function) = module
        .routine_at(entry)
        .and_then(|(_, routine)| routine.die())
    {
        add_entry_values(function, &mut registers);
    }
    registers
}

/// The registers that were found before any damage are still right.
fn add_entry_values(function: Die, registers: &mut Vec<Reg>) -> Option<()> {
    let mut walk = function.unit.walk_from(function.offset);
    let mut depth = usize::from(walk.step().ok()??.has_children);
    while depth > 0 {
        let die = function.unit.die(walk.offset());
        let Some(shape) = walk.step().ok()? else {
            depth -= 1;
            continue;
        };
        match shape.tag {
            gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter => {
                let location = LocationDescription::in_attribute(die, gimli::DW_AT_location);
                for expression in location.expressions() {
                    registers.extend(entry_registers(die, expression));
                }
            }
            // A nested function has an entry of its own.
            gimli::DW_TAG_subprogram if shape.has_children => {
                walk.skip_children().ok()?;
                continue;
            }
            _ => {}
        }
        depth += usize::from(shape.has_children);
    }
    Some(())
}
