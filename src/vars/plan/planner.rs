//! Chooses the variables at a place, and adds their reads to its plan.

use super::builder::emit_register;
use super::fetch::{self, FetchLimits};
use super::ops::{MAX_CAPTURE_BYTES, Plan, Slot};
use crate::arch::abi::ENTRY_REGISTERS;
use crate::base::LinkAddr;
use crate::dwarf::{
    self, CallIndex, DeclaredVariable, GlobalUses, Language, Loader, Location, Module, NameIndex,
    NumberClass, Place, PlaceFrame, PlaceKind, Scopes, Term, TypeDie, TypeShape,
};
use crate::vars::lower::{Depth, Lowering, Reach, TypeTable};
use crate::vars::value::float::FloatFormat;
use crate::vars::value::types::{TypeId, TypeKind, Types};
use crate::vars::value::variable::{Recipe, Role, ValueSource, Variable};
use rustc_hash::FxBuildHasher;
use std::hash::{BuildHasher, Hash};

/// Which of the variables at a place are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    /// Parameters and locals; at a mark, its arguments.
    Vars,
    Parms,
    Locals,
    Return,
}

/// How much is read for one variable.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    pub limits: FetchLimits,
    /// If the most that it could emit is more than this, its limits are lowered.
    pub bytes: usize,
}

impl Allowance {
    /// `docs/values.md` states these bounds.
    pub fn at(depth: Depth) -> Allowance {
        match depth {
            Depth::Raw | Depth::Flat => Allowance {
                limits: FetchLimits {
                    text: 256,
                    items: 16,
                },
                bytes: 16 << 10,
            },
            Depth::Deep => Allowance {
                limits: FetchLimits {
                    text: 512,
                    items: 64,
                },
                bytes: 48 << 10,
            },
        }
    }
}

/// An object as it will be shown: its stored type, and the location that goes with that type.
pub(super) struct ShownObject {
    pub ty: TypeId,
    pub location: Location,
}

/// Turns DWARF into plans, and collects the types that it meets.
#[derive(Default)]
pub struct Planner {
    pub(super) table: TypeTable,
    pub(super) scopes: Scopes,
    pub(super) names: NameIndex,
    pub(super) calls: CallIndex,
    globals: GlobalUses,
    pub(super) loader: Option<Loader>,
}

/// What the planning at one place has in hand.
pub(super) struct PlaceContext<'a> {
    /// Where types are looked for.
    pub module: &'a Module,
    pub frame: PlaceFrame<'a>,
    pub language: Language,
}

impl<'a> PlaceContext<'a> {
    pub fn new(module: &'a Module, place: &Place) -> PlaceContext<'a> {
        let function = place.function.as_ref().and_then(|function| function.die);
        PlaceContext {
            module,
            frame: PlaceFrame::new(module, place),
            language: function.map_or(Language::C, Language::of),
        }
    }
}

impl Planner {
    /// The stored types of all the variables that have been planned so far.
    pub fn types(&self) -> &Types {
        &self.table.types
    }

    /// Lets `$errno` find the C library from a place outside it.
    pub fn use_loader(&mut self, loader: Loader) {
        self.loader = Some(loader);
    }

    /// The variables at a place, in SystemTap's order. Their reads are added to `plan`, which all places
    /// at one address share.
    pub fn variables(
        &mut self,
        module: &Module,
        place: &Place,
        group: Group,
        depth: Depth,
        plan: &mut Plan,
    ) -> Vec<Variable> {
        let context = PlaceContext::new(module, place);
        if group == Group::Return {
            return Vec::from_iter(self.result(&context, place, depth, plan));
        }
        if matches!(place.kind, PlaceKind::Mark(_)) && group != Group::Locals {
            return self.mark_arguments(module, place, depth, plan);
        }
        let mut variables = Vec::new();
        for declared in self.scopes.variables(place, &context.frame) {
            let own_group = if declared.is_parameter {
                Group::Parms
            } else {
                Group::Locals
            };
            if group == Group::Vars || group == own_group {
                variables.push(self.variable(&context, place, &declared, depth, plan));
            }
        }
        variables
    }

    /// The globals that a statement's line uses. They come after its variables, and so are the first to
    /// be left out of a plan that is full.
    pub fn globals(
        &mut self,
        module: &Module,
        place: &Place,
        depth: Depth,
        plan: &mut Plan,
    ) -> Vec<Variable> {
        let used = self.globals.at(module, place, &mut self.names).to_vec();
        if used.is_empty() {
            return Vec::new();
        }
        let context = PlaceContext::new(module, place);
        let mut globals = Vec::new();
        for global in used {
            let key = slot_key((&global.name, global.ty, depth));
            let shown = self.shown(&context, global.ty, global.location, &global.name, depth);
            globals.push(Variable {
                name: global.name,
                ty: shown.ty,
                role: Role::Static,
                line: 0,
                recipe: self.fetch(&shown, Allowance::at(depth), key, plan),
            });
        }
        globals
    }

    /// Whether the place is a return of a function that has a result, but that result cannot be read.
    pub fn result_is_unknown(&mut self, module: &Module, place: &Place) -> bool {
        dwarf::function_result(module, place, &mut self.calls)
            .is_some_and(|result| result.location == Location::Absent)
    }

    fn mark_arguments(
        &mut self,
        module: &Module,
        place: &Place,
        depth: Depth,
        plan: &mut Plan,
    ) -> Vec<Variable> {
        let mut variables = Vec::new();
        for (index, argument) in dwarf::mark_arguments(module, place).into_iter().enumerate() {
            let shown = self.shown_number(argument.class, argument.location, depth);
            variables.push(Variable {
                name: format!("$arg{}", index + 1),
                ty: shown.ty,
                role: Role::Parameter,
                line: 0,
                recipe: self.fetch(
                    &shown,
                    Allowance::at(depth),
                    slot_key((place.addr, index)),
                    plan,
                ),
            });
        }
        variables
    }

    fn variable(
        &mut self,
        context: &PlaceContext,
        place: &Place,
        declared: &DeclaredVariable,
        depth: Depth,
        plan: &mut Plan,
    ) -> Variable {
        let location = declared.location(&context.frame);
        let role = if declared.is_parameter {
            Role::Parameter
        } else if location.is_static() {
            Role::Static
        } else {
            Role::Local
        };
        let mut shown = self.shown(context, declared.ty, location, &declared.name, depth);
        let mut allowance = Allowance::at(depth);
        // Before its declaration has run a local holds garbage, which is shown but not followed. Rust's
        // scopes open only after that.
        let may_be_unset = role == Role::Local
            && declared.has_one_location()
            && context.language != Language::Rust;
        if may_be_unset && is_in_its_functions_file(place) {
            // The head of a loop both declares its variable and is passed again, so only a container
            // is hidden on the line of its declaration.
            if self.types().get(shown.ty).is_container() && declared.line >= place.line {
                shown.location = Location::Absent;
            } else if declared.line > place.line {
                allowance.limits.text = 0;
            }
        }
        Variable {
            name: declared.name.clone(),
            ty: shown.ty,
            role,
            line: declared.line,
            recipe: self.fetch(&shown, allowance, slot_key((declared.die, depth)), plan),
        }
    }

    fn result(
        &mut self,
        context: &PlaceContext,
        place: &Place,
        depth: Depth,
        plan: &mut Plan,
    ) -> Option<Variable> {
        let result = dwarf::function_result(context.module, place, &mut self.calls)?;
        // SystemTap's `$$return` is empty for a struct.
        if depth == Depth::Raw && matches!(result.ty.shape(), TypeShape::Record { .. }) {
            return None;
        }
        let shown = self.shown(context, result.ty, result.location, "", depth);
        Some(Variable {
            name: "return".into(),
            ty: shown.ty,
            role: Role::Return,
            line: 0,
            recipe: self.fetch(
                &shown,
                Allowance::at(depth),
                slot_key((result.ty, depth)),
                plan,
            ),
        })
    }

    pub(super) fn lowering<'a>(&'a mut self, context: &'a PlaceContext) -> Lowering<'a> {
        Lowering::new(
            &mut self.table,
            &mut self.names,
            context.module,
            &context.frame,
            context.language,
        )
    }

    /// How an object of a source type is shown at this depth.
    pub(super) fn shown(
        &mut self,
        context: &PlaceContext,
        declared: TypeDie,
        location: Location,
        name: &str,
        depth: Depth,
    ) -> ShownObject {
        if depth == Depth::Raw {
            return self.shown_raw(declared, location);
        }
        let ty = self
            .lowering(context)
            .lower(declared, Reach::of(depth, name));
        match (location, &self.types().get(ty).kind) {
            (Location::Pointee(target), &TypeKind::Pointer { to, at: 0, skip: 0 }) => ShownObject {
                ty: to,
                location: *target,
            },
            // Its bounds are not known here.
            (_, TypeKind::Opaque) if matches!(declared.shape(), TypeShape::Dynamic { .. }) => {
                ShownObject {
                    ty,
                    location: Location::Absent,
                }
            }
            (location, _) => ShownObject { ty, location },
        }
    }

    /// SystemTap's `$$vars` has `{...}` for a struct, `[...]` for an array, and all else in hex.
    fn shown_raw(&mut self, declared: TypeDie, location: Location) -> ShownObject {
        let opaque = self.table.synthetic("", 0, TypeKind::Opaque);
        match declared.shape() {
            TypeShape::Record { .. } => ShownObject {
                ty: opaque,
                location,
            },
            TypeShape::Array { .. } | TypeShape::Dynamic { .. } => {
                let ty = self.table.synthetic(
                    "",
                    0,
                    TypeKind::Array {
                        of: opaque,
                        len: None,
                    },
                );
                // Nothing of it is read, so any constant will do.
                let location = match location {
                    Location::Absent => Location::Absent,
                    _ => Location::value(Term::Const(0), 1),
                };
                ShownObject { ty, location }
            }
            _ => {
                let number = Location::word(declared.number_at(&location, None));
                self.shown_number(NumberClass::WORD, number, Depth::Raw)
            }
        }
    }

    /// How a number that has no type in the source is shown at this depth.
    pub(super) fn shown_number(
        &mut self,
        class: NumberClass,
        location: Location,
        depth: Depth,
    ) -> ShownObject {
        if depth == Depth::Raw {
            let ty = self.table.synthetic("long", 8, TypeKind::Address);
            return ShownObject {
                ty,
                location: Location::word(script_number(class, &location)),
            };
        }
        let (name, kind) = match class {
            NumberClass::Signed(_) => ("long", TypeKind::Signed),
            NumberClass::Unsigned(_) => ("unsigned long", TypeKind::Unsigned),
            NumberClass::Float(4) => ("float", TypeKind::Float(FloatFormat::SINGLE)),
            NumberClass::Float(8) => ("double", TypeKind::Float(FloatFormat::DOUBLE)),
            NumberClass::Float(_) => ("long double", TypeKind::Float(FloatFormat::EXTENDED)),
        };
        ShownObject {
            ty: self.table.synthetic(name, class.bytes().into(), kind),
            location,
        }
    }

    /// Adds the reads for one object to the plan, as many as there is room for.
    pub(super) fn fetch(
        &self,
        object: &ShownObject,
        allowance: Allowance,
        key: u64,
        plan: &mut Plan,
    ) -> Recipe {
        for limits in allowance.limits.and_lower_ones() {
            let (ops, recipe) =
                fetch::plan_object(self.types(), object.ty, &object.location, limits);
            if ops.is_empty() {
                return recipe;
            }
            if let Some(shared) = plan.slots.iter().position(|known| known.ops == ops) {
                return Recipe {
                    slot: Some(shared),
                    ..recipe
                };
            }
            let slot = Slot { key, ops };
            let room = allowance
                .bytes
                .min(MAX_CAPTURE_BYTES.saturating_sub(plan.max_bytes()));
            if slot.max_bytes() <= room {
                return Recipe {
                    slot: Some(plan.add(slot)),
                    ..recipe
                };
            }
        }
        tracing::debug!(
            ty = self.types().get(object.ty).name,
            "the plan has no room for a variable"
        );
        ValueSource::CutShort.into()
    }

    /// For the plan at a function's entry. If later places may ask for entry values, this adds the slot
    /// that has them and returns its index.
    pub fn entry_slot(
        &mut self,
        module: &Module,
        entry: LinkAddr,
        plan: &mut Plan,
    ) -> Option<usize> {
        let wanted = dwarf::entry_values(module, entry);
        let last = ENTRY_REGISTERS
            .iter()
            .rposition(|reg| wanted.contains(reg))?;
        let ops = ENTRY_REGISTERS[..=last].iter().copied().map(emit_register);
        let slot = Slot {
            key: slot_key(entry),
            ops: ops.collect(),
        };
        if plan.max_bytes() + slot.max_bytes() > MAX_CAPTURE_BYTES {
            return None;
        }
        Some(plan.add(slot))
    }

    /// For `-L`: the name and the type's name of each variable that has a location at the place.
    pub fn listing(&mut self, module: &Module, place: &Place) -> Vec<(String, String)> {
        if matches!(place.kind, PlaceKind::Mark(_)) {
            let numbers = 1..=dwarf::mark_arguments(module, place).len();
            return numbers
                .map(|number| (format!("arg{number}"), "long".to_owned()))
                .collect();
        }
        let PlaceContext {
            frame, language, ..
        } = PlaceContext::new(module, place);
        let mut listed = Vec::new();
        if let Some(ty) = dwarf::result_type(place) {
            listed.push(("return".to_owned(), ty.spelling(language)));
        }
        for variable in self.scopes.variables(place, &frame) {
            if variable.has_location(&frame) {
                listed.push((variable.name.clone(), variable.ty.spelling(language)));
            }
        }
        listed
    }
}

/// If not, the place's line cannot be compared with the line of a declaration.
fn is_in_its_functions_file(place: &Place) -> bool {
    let Some(function) = &place.function else {
        return false;
    };
    function.file.as_ref().map(|file| &file.path) == place.file.as_ref().map(|file| &file.path)
}

/// The `Slot::key` for whatever identifies a variable.
pub(super) fn slot_key(identity: impl Hash) -> u64 {
    FxBuildHasher.hash_one(identity)
}

/// A number as a script sees it: an integer in 64 bits, or the bits of a `double`.
pub(super) fn script_number(class: NumberClass, location: &Location) -> Option<Term> {
    if class.bytes() > 8 {
        return None;
    }
    let bits = location.read(0, class.bytes() * 8)?;
    Some(match class {
        NumberClass::Float(4) => bits.convert(class, NumberClass::Float(8)),
        NumberClass::Signed(..8) => bits.convert(class, NumberClass::SIGNED_WORD),
        _ => bits,
    })
}
