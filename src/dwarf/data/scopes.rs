//! The variables that are in scope at a place. Each function's blocks are read once.

use super::abi;
use super::evaluate::entry_registers;
use super::locations::{Frame, Location, Locations};
use super::term::Term;
use super::types::{Language, Shape, TypeDie};
use crate::arch::Reg;
use crate::base::LinkAddr;
use crate::dwarf::{Die, Module, Place, PlaceKind};
use rustc_hash::FxHashMap;
use std::{ops::Range, sync::Arc};

/// Rust opens a block for each `let`, so this is also the most of them in a row.
const MAX_BLOCK_DEPTH: u32 = 400;

pub struct Declared {
    pub name: String,
    pub ty: TypeDie,
    /// 0 if unknown.
    pub line: u32,
    pub is_parameter: bool,
    pub die: Die,
    locations: Locations,
    /// Go moved it to the heap, and the debug info describes a pointer to it.
    is_boxed: bool,
    /// Where the calling convention puts it.
    on_entry: Option<Location>,
}

impl Declared {
    pub fn new(die: Die) -> Option<Declared> {
        let (mut name, mut ty) = (die.name()?.into_owned(), TypeDie::of(die)?);
        let is_boxed = name.starts_with('&');
        if is_boxed {
            let Shape::Pointer { to, .. } = ty.shape() else {
                return None;
            };
            (name, ty) = (name.split_off(1), to?);
        }
        let line = die
            .origins()
            .find_map(|die| die.number(gimli::DW_AT_decl_line))
            .unwrap_or(0) as u32;
        let is_parameter = die.tag() == gimli::DW_TAG_formal_parameter;
        Some(Declared {
            name,
            ty,
            line,
            is_parameter,
            die,
            locations: Locations::of(die),
            is_boxed,
            on_entry: None,
        })
    }

    pub fn location(&self, frame: &Frame) -> Location {
        match self.locations.at(frame) {
            Location::Absent if frame.at_entry => self.on_entry.clone().unwrap_or(Location::Absent),
            pointer if self.is_boxed => pointer
                .read(0, 64)
                .map_or(Location::Absent, Location::Memory),
            location => location,
        }
    }

    /// Whether the debug info gives it a location here, even one that is not in use yet.
    pub fn has_location(&self, frame: &Frame) -> bool {
        self.is_always_there() || self.locations.stated(frame) != Location::Absent
    }

    /// Whether it has one place throughout its scope, and so holds garbage until it is set.
    pub fn is_always_there(&self) -> bool {
        matches!(self.locations, Locations::Single(..))
    }
}

struct Block {
    ranges: Vec<Range<u64>>,
    variables: Vec<Arc<Declared>>,
    blocks: Vec<Block>,
}

impl Block {
    fn read(die: Die, depth: u32, too_deep: &dyn Fn()) -> Block {
        let (mut dies, mut blocks, mut origins) = (Vec::new(), Vec::new(), Vec::new());
        for child in members(die) {
            origins.extend(child.follow(gimli::DW_AT_abstract_origin));
            match child.tag() {
                gimli::DW_TAG_lexical_block if depth < MAX_BLOCK_DEPTH => {
                    blocks.push(Block::read(child, depth + 1, too_deep))
                }
                gimli::DW_TAG_lexical_block => too_deep(),
                _ if is_variable(child) => dies.push(child),
                _ => {}
            }
        }
        // An instance lists only what it has a location for, and gcc lists its parameters backwards.
        if let Some(origin) = die.follow(gimli::DW_AT_abstract_origin) {
            let declared: Vec<Die> = members(origin)
                .filter(|&child| is_variable(child))
                .collect();
            let is_variadic = |child: &Die| {
                child.tag() == gimli::DW_TAG_formal_parameter && child.name().is_none()
            };
            dies.extend(
                declared
                    .iter()
                    .filter(|child| !origins.contains(child) && !is_variadic(child)),
            );
            dies.sort_by_cached_key(|die| {
                die.origins()
                    .find_map(|die| declared.iter().position(|&known| known == die))
                    .unwrap_or(usize::MAX)
            });
        }
        let mut variables: Vec<Declared> = dies.into_iter().filter_map(Declared::new).collect();
        variables.retain(|variable| !is_compilers_own(variable));
        Block {
            ranges: die.ranges().map(|range| range.begin..range.end).collect(),
            variables: variables.into_iter().map(Arc::new).collect(),
            blocks,
        }
    }

    /// Innermost first.
    fn collect(&self, addr: u64, into: &mut Vec<Arc<Declared>>) {
        let holds = |block: &&Block| block.ranges.iter().any(|range| range.contains(&addr));
        if let Some(inner) = self.blocks.iter().find(holds) {
            inner.collect(addr, into);
        }
        // Rust declares a name again in one block, and the later one hides the earlier.
        let outer = into.len();
        for variable in &self.variables {
            match into.iter().position(|known| known.name == variable.name) {
                Some(index) if index < outer => {}
                Some(index)
                    if variable.is_parameter
                        && into[index].is_parameter
                        && into[index].line == variable.line => {}
                Some(index) => into[index] = variable.clone(),
                None => into.push(variable.clone()),
            }
        }
    }
}

/// The children of a scope, with the parameters of a pack in its place.
fn members(scope: Die) -> impl Iterator<Item = Die> {
    scope.children().flat_map(|child| {
        let is_pack = child.tag() == gimli::DW_TAG_GNU_formal_parameter_pack;
        is_pack
            .then(|| child.children())
            .into_iter()
            .flatten()
            .chain((!is_pack).then_some(child))
    })
}

fn is_variable(die: Die) -> bool {
    matches!(
        die.tag(),
        gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter
    ) && !die.origins().any(|die| die.flag(gimli::DW_AT_declaration))
}

/// `__func__`, `__for_range` and the like, but not `this` or what a lambda has captured.
fn is_compilers_own(variable: &Declared) -> bool {
    let is_odd = variable.name.starts_with(['_', '.']) || variable.name.contains('.');
    variable.name.starts_with(['~', '.'])
        || (is_odd
            && variable
                .die
                .origins()
                .any(|die| die.flag(gimli::DW_AT_artificial)))
}

#[derive(Default)]
pub struct Scopes {
    functions: FxHashMap<Die, Block>,
}

impl Scopes {
    /// Innermost scope first, without the variables that an inner one hides. An inlined instance has only its own.
    pub fn variables(&mut self, place: &Place, frame: &Frame) -> Vec<Arc<Declared>> {
        let Some(die) = place.function.as_ref().and_then(|function| function.die) else {
            return Vec::new();
        };
        let mut variables = Vec::new();
        let too_deep = || {
            let message =
                format!("variables more than {MAX_BLOCK_DEPTH} blocks deep are left out in");
            frame
                .module
                .warn_about(message, die.name().map(String::from));
        };
        self.functions
            .entry(die)
            .or_insert_with(|| Block::read(die, 0, &too_deep))
            .collect(place.addr.0, &mut variables);
        if frame.at_entry && die.tag() == gimli::DW_TAG_subprogram {
            add_entry_locations(die, frame, &mut variables);
        }
        variables
    }
}

fn add_entry_locations(function: Die, frame: &Frame, variables: &mut [Arc<Declared>]) {
    let is_early = |variable: &Declared| {
        variable.is_parameter
            && variable.is_always_there()
            && variable.locations.at(frame) == Location::Absent
    };
    if !variables.iter().any(|variable| is_early(variable)) {
        return;
    }
    let parameters: Vec<Die> = members(function)
        .filter(|die| die.tag() == gimli::DW_TAG_formal_parameter)
        .collect();
    // An optimiser may change how a function is called, if it sees all the callers or makes a clone.
    let is_unoptimised = parameters
        .iter()
        .all(|&die| matches!(Locations::of(die), Locations::Single(..)));
    let is_public = function.attr(gimli::DW_AT_abstract_origin).is_none()
        && function.holder(gimli::DW_AT_external).is_some();
    if !is_unoptimised && !is_public {
        return;
    }
    let is_indirect = |die| {
        matches!(
            Locations::of(die).stated(frame),
            Location::Memory(Term::Load(..))
        )
    };
    for (&die, location) in
        parameters
            .iter()
            .zip(abi::arguments(function, &parameters, is_indirect))
    {
        if let Some(variable) = variables
            .iter_mut()
            .find(|variable| variable.die == die && is_early(variable))
            && let Some(declared) = Declared::new(die)
        {
            *variable = Arc::new(Declared {
                on_entry: Some(location),
                ..declared
            });
        }
    }
}

/// The type of the function's result and where that is, if the place is a return. At a tail call there is none yet.
pub fn result(place: &Place) -> Option<(TypeDie, Location)> {
    let PlaceKind::Return { tail_call } = place.kind else {
        return None;
    };
    let function = place.function.as_ref()?.outermost().die?;
    let (ty, location) = match Language::of(function) {
        Language::Go => {
            let is_result = |die: &Die| {
                die.origins()
                    .any(|die| die.flag(gimli::DW_AT_variable_parameter))
            };
            let ty = TypeDie::of(function.children().find(is_result)?)?;
            (ty, abi::go_result(ty))
        }
        language => {
            let ty = TypeDie::of(function).filter(|ty| ty.peeled().is_some())?;
            (ty, abi::result(ty, language))
        }
    };
    Some((
        ty,
        location.filter(|_| !tail_call).unwrap_or(Location::Absent),
    ))
}

/// The registers whose values at the function's entry its variables ask for, those of inlined code included.
pub fn entry_values(module: &Module, entry: LinkAddr) -> Vec<Reg> {
    let mut scopes = Vec::from_iter(
        module
            .routine_at(entry)
            .and_then(|(_, routine)| routine.die()),
    );
    let mut registers = Vec::new();
    while let Some(scope) = scopes.pop() {
        for child in members(scope) {
            match child.tag() {
                gimli::DW_TAG_lexical_block | gimli::DW_TAG_inlined_subroutine => {
                    scopes.push(child)
                }
                gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter => {
                    let expressions =
                        Locations::in_attribute(child, gimli::DW_AT_location).expressions();
                    registers.extend(
                        expressions
                            .into_iter()
                            .flat_map(|(die, ops)| entry_registers(die, ops)),
                    );
                }
                _ => {}
            }
        }
    }
    registers
}
