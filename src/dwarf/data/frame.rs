//! A thread at one place, as far as that is known before any thread gets there.
//!
//! A DWARF expression speaks of the frame base, the CFA, thread-local storage and other variables.
//! `PlaceFrame` knows those as terms, and so turns a variable's description into its location.

use super::description::{CodeView, LocationDescription};
use super::evaluate::{Evaluator, ExpressionContext};
use super::language::{Language, Producer};
use super::location::Location;
use super::term::{Term, TermLeaf};
use super::tls;
use super::types::{TypeDie, constant};
use crate::arch::static_chain::chain_address;
use crate::arch::{Reg, abi};
use crate::base::LinkAddr;
use crate::dwarf::{CfaRule, Die, Module, Place, PlaceKind};
use gimli::{AttributeValue, DwAt};
use std::cell::Cell;

/// Locations can be given in terms of other variables, and damaged ones in terms of themselves. These
/// bound how many such references one frame follows in all, and within one another.
const MAX_REFERENCES: u32 = 256;
const MAX_REFERENCE_DEPTH: u32 = 4;

#[derive(Clone)]
pub struct PlaceFrame<'m> {
    pub module: &'m Module,
    /// No instruction of the function has run.
    pub at_entry: bool,
    /// `None` where the thread is not in this frame's code, so its registers say nothing.
    position: Option<CodeView>,
    cfa: Option<Term>,
    base: Option<Term>,
    references: Cell<u32>,
    reference_depth: Cell<u32>,
}

impl<'m> PlaceFrame<'m> {
    /// For what does not depend on a place.
    pub fn global(module: &'m Module) -> PlaceFrame<'m> {
        PlaceFrame {
            module,
            at_entry: false,
            position: None,
            cfa: None,
            base: None,
            references: Cell::new(0),
            reference_depth: Cell::new(0),
        }
    }

    pub fn new(module: &'m Module, place: &Place) -> PlaceFrame<'m> {
        let function = place
            .function
            .as_deref()
            .map(|function| function.outermost());
        let rule = module.cfa_rule(place.addr);
        let mut frame = PlaceFrame {
            at_entry: function.is_some_and(|function| function.entry == place.addr),
            position: Some(CodeView {
                addr: place.addr,
                view: place.view,
            }),
            cfa: rule.map(cfa_term),
            ..PlaceFrame::global(module)
        };
        if let Some(die) = function.and_then(|function| function.die) {
            let is_outside_body = frame.at_entry || matches!(place.kind, PlaceKind::Return { .. });
            frame.base = frame.find_base(die, rule, is_outside_body);
        }
        frame
    }

    fn find_base(
        &self,
        function: Die,
        rule: Option<CfaRule>,
        is_outside_body: bool,
    ) -> Option<Term> {
        let stated = self.stated_location(&LocationDescription::in_attribute(
            function,
            gimli::DW_AT_frame_base,
        ));
        if let Location::Memory(addr) = stated {
            return Some(addr);
        }
        // LLVM names a register, which is only right between the prologue and the epilogue. While the
        // frame pointer is not set, the CFA says what it is going to be.
        let is_unset = rule.is_some_and(|rule| rule.reg == Reg::STACK_POINTER);
        if stated == Location::register(Reg::FRAME_POINTER) && is_unset {
            return Some(
                self.cfa
                    .clone()?
                    .plus(abi::CFA_ABOVE_FRAME_POINTER.wrapping_neg()),
            );
        }
        if is_outside_body {
            return None;
        }
        stated.read(0, 64)
    }

    /// The frame of the function within which `nested` is declared, as a GNU C nested function or a
    /// Fortran internal procedure sees it through its static link. Without a link, only the static
    /// variables of that function have a location in it.
    pub(super) fn host(&self, nested: Die) -> PlaceFrame<'m> {
        let mut base = self.property(nested, gimli::DW_AT_static_link);
        if Language::of(nested) == Language::Fortran && Producer::of(nested).is_gcc() {
            base = base.and_then(|link| self.base_from_static_chain(nested, &link));
        }
        PlaceFrame {
            base,
            ..PlaceFrame::global(self.module)
        }
    }

    /// gcc's static link loads the host's frame base from the record that the static chain points at,
    /// but gfortran stores 0 there. The host's code shows where that record is in its frame.
    fn base_from_static_chain(&self, nested: Die, link: &Term) -> Option<Term> {
        let Term::Load(field, _) = link else {
            return None;
        };
        let (chain, _) = field.split_offset();
        let code = nested.parent()?.ranges().next()?;
        let record = chain_address(self.module, &(LinkAddr(code.start)..LinkAddr(code.end)))?;
        // gcc's frame base is the CFA.
        let rule = self.module.cfa_rule(record.addr)?;
        if rule.reg != record.reg || rule.after_load.is_some() {
            return None;
        }
        Some(
            chain
                .clone()
                .plus(rule.offset.wrapping_sub(record.offset) as u64),
        )
    }

    /// Where the debug info says that a variable is, whatever the state of the frame.
    pub(super) fn stated_location(&self, description: &LocationDescription) -> Location {
        let (die, expression) = match description {
            LocationDescription::Fixed(location) => return location.clone(),
            LocationDescription::Single(die, expression) => (*die, *expression),
            LocationDescription::List(die, entries) => {
                let holds = |position| entries.iter().find(|entry| entry.span.contains(&position));
                match self.position.and_then(holds) {
                    Some(entry) => (*die, entry.expression),
                    None => return Location::Absent,
                }
            }
        };
        Evaluator::new(die, self).location(expression)
    }

    /// The stated location, unless the prologue has not filled it yet or the epilogue has freed it.
    pub(super) fn location(&self, description: &LocationDescription) -> Location {
        let location = self.stated_location(description);
        if self.at_entry && description.is_single() && needs_prologue(&location) {
            return Location::Absent;
        }
        if stack_offset(&location).is_some_and(|offset| offset < -abi::INTACT_BELOW_STACK_POINTER) {
            return Location::Absent;
        }
        location
    }

    /// An attribute such as an array's bound, which is a constant, an expression or a variable.
    pub(super) fn property(&self, die: Die, name: DwAt) -> Option<Term> {
        if let Some(number) = constant(die, name) {
            return Some(Term::Const(number));
        }
        let term = match die.value(name)? {
            AttributeValue::Exprloc(expression) => Evaluator::new(die, self).number(expression)?,
            reference => self.variable_value(die.resolve(reference)?)?,
        };
        if self.at_entry && reads_frame(&term) {
            return None;
        }
        Some(term)
    }
}

impl ExpressionContext for PlaceFrame<'_> {
    fn pc(&self) -> Option<LinkAddr> {
        Some(self.position?.addr)
    }

    fn cfa(&self) -> Option<Term> {
        self.cfa.clone()
    }

    fn frame_base(&self) -> Option<Term> {
        self.base.clone()
    }

    fn thread_local(&self, offset: u64) -> Option<Term> {
        tls::address(self.module, offset)
    }

    fn variable_location(&self, variable: Die) -> Location {
        let depth = self.reference_depth.get();
        if self.references.get() == MAX_REFERENCES || depth == MAX_REFERENCE_DEPTH {
            return Location::Absent;
        }
        self.references.set(self.references.get() + 1);
        self.reference_depth.set(depth + 1);
        let location = self.location(&LocationDescription::of(variable));
        self.reference_depth.set(depth);
        location
    }

    fn variable_value(&self, variable: Die) -> Option<Term> {
        TypeDie::of(variable)?.number_at(&self.variable_location(variable), None)
    }
}

fn cfa_term(rule: CfaRule) -> Term {
    let sum = Term::reg(rule.reg).plus(rule.offset as u64);
    match rule.after_load {
        Some(addend) => sum.load(8).plus(addend as u64),
        None => sum,
    }
}

/// How far above the stack pointer the location is, if it is given in that way.
pub(super) fn stack_offset(location: &Location) -> Option<i64> {
    let Location::Memory(addr) = location else {
        return None;
    };
    let (base, offset) = addr.split_offset();
    if *base != Term::reg(Reg::STACK_POINTER) {
        return None;
    }
    Some(offset as i64)
}

/// Whether a function's first instruction is too soon to look here: in its own frame, or in a register
/// that carries no argument.
fn needs_prologue(location: &Location) -> bool {
    let is_unset = |term: &Term| match term {
        Term::Leaf(TermLeaf::Reg(reg)) => !abi::ENTRY_REGISTERS.contains(&Reg(*reg)),
        _ => reads_frame(term),
    };
    let is_in_callers_frame = stack_offset(location).is_some_and(|offset| offset > 0);
    match location {
        Location::Memory(addr) => uses_register(addr) && !is_in_callers_frame,
        Location::Parts(parts) => parts
            .iter()
            .filter_map(|part| part.term.as_ref())
            .any(is_unset),
        Location::Absent | Location::Pointee(_) => false,
    }
}

fn uses_register(term: &Term) -> bool {
    term.any(&|term| matches!(term, Term::Leaf(TermLeaf::Reg(_))))
}

fn reads_frame(term: &Term) -> bool {
    term.any(&|term| matches!(term, Term::Load(addr, _) if uses_register(addr)))
}
