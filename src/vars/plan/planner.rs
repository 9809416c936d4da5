//! Chooses the variables at a place and adds their reads to its plan.

use super::builder::emit_register;
use super::fetch::{self, Limits};
use super::{MAX_CAPTURE_BYTES, Plan, Slot};
use crate::arch::Reg;
use crate::dwarf::{
    self, Class, Declared, Frame, Language, Loader, Location, MarkArgument, Module, Names,
};
use crate::dwarf::{Place, PlaceKind, Scopes, Shape, TypeDie};
use crate::vars::lower::{Lowering, Reach, Table};
use crate::vars::value::snapshot::ENTRY_REGISTERS;
use crate::vars::value::types::{Floating, Kind, TypeId, Types};
use crate::vars::value::variable::{Recipe, Role, Source, Variable};
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};
use std::hash::{BuildHasher, Hash};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Depth {
    /// `$$vars`: numbers in hex, and nothing followed.
    Raw,
    /// `$$vars$`
    Flat,
    /// `$$vars$$`
    Deep,
}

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
pub struct Allowance {
    pub limits: Limits,
    /// If the most that it could emit is more than this, its limits are lowered.
    pub bytes: usize,
}

impl Depth {
    pub fn allowance(self) -> Allowance {
        match self {
            Depth::Raw | Depth::Flat => Allowance {
                limits: Limits {
                    text: 256,
                    items: 16,
                },
                bytes: 16 << 10,
            },
            Depth::Deep => Allowance {
                limits: Limits {
                    text: 512,
                    items: 64,
                },
                bytes: 48 << 10,
            },
        }
    }
}

/// Turns DWARF into plans, and collects the types that it meets.
#[derive(Default)]
pub struct Planner {
    pub table: Table,
    pub scopes: Scopes,
    pub names: Names,
    pub loader: Option<Loader>,
}

/// What the planning at one place has in hand.
pub struct Context<'a> {
    /// Where types are looked for.
    pub module: &'a Module,
    pub frame: Frame<'a>,
    pub language: Language,
}

impl<'a> Context<'a> {
    pub fn new(module: &'a Module, place: &Place) -> Context<'a> {
        let language = place
            .function
            .as_ref()
            .and_then(|function| function.die)
            .map_or(Language::C, Language::of);
        Context {
            module,
            frame: Frame::new(module, place),
            language,
        }
    }
}

impl Planner {
    pub fn types(&self) -> &Types {
        &self.table.types
    }

    /// Lets `$errno` find the C library from a place outside it.
    pub fn use_loader(&mut self, loader: Loader) {
        self.loader = Some(loader);
    }

    /// The variables at a place, in SystemTap's order. Their reads are added to `plan`, which all places at one
    /// address share.
    pub fn variables(
        &mut self,
        module: &Module,
        place: &Place,
        group: Group,
        depth: Depth,
        plan: &mut Plan,
    ) -> Vec<Variable> {
        let context = Context::new(module, place);
        if group == Group::Return {
            return self
                .result(&context, place, depth, plan)
                .into_iter()
                .collect();
        }
        if matches!(place.kind, PlaceKind::Mark(_)) && group != Group::Locals {
            let argument = |(index, argument): (usize, MarkArgument)| {
                let (ty, location) = self.shown_number(argument.class, argument.location, depth);
                let recipe = self.fetch(
                    ty,
                    &location,
                    depth.allowance(),
                    key((place.addr, index)),
                    plan,
                );
                Variable {
                    name: format!("$arg{}", index + 1),
                    ty,
                    role: Role::Parameter,
                    line: 0,
                    recipe,
                }
            };
            return mark_arguments(module, place)
                .into_iter()
                .enumerate()
                .map(argument)
                .collect();
        }
        let mut declared = self.scopes.variables(place, &context.frame);
        declared.retain(|variable| {
            group == Group::Vars || variable.is_parameter == (group == Group::Parms)
        });
        declared
            .iter()
            .map(|variable| self.variable(&context, place, variable, depth, plan))
            .collect()
    }

    fn variable(
        &mut self,
        context: &Context,
        place: &Place,
        variable: &Declared,
        depth: Depth,
        plan: &mut Plan,
    ) -> Variable {
        let location = variable.location(&context.frame);
        let role = match variable.is_parameter {
            true => Role::Parameter,
            false if location.is_static() => Role::Static,
            false => Role::Local,
        };
        let (ty, mut location) = self.shown(context, variable.ty, location, &variable.name, depth);
        let mut allowance = depth.allowance();
        // Before its declaration has run a local holds garbage, which is shown but not followed. Rust's scopes open
        // only after that, and the head of a loop both declares its variable and is passed again.
        let in_own_file = place.function.as_ref().is_some_and(|function| {
            function.file.as_ref().map(|file| &file.path)
                == place.file.as_ref().map(|file| &file.path)
        });
        if role == Role::Local
            && variable.is_always_there()
            && context.language != Language::Rust
            && in_own_file
        {
            let is_container = self.types().get(ty).is_container();
            if is_container && variable.line >= place.line {
                location = Location::Absent;
            } else if variable.line > place.line {
                allowance.limits.text = 0;
            }
        }
        let recipe = self.fetch(ty, &location, allowance, key((variable.die, depth)), plan);
        Variable {
            name: variable.name.clone(),
            ty,
            role,
            line: variable.line,
            recipe,
        }
    }

    fn result(
        &mut self,
        context: &Context,
        place: &Place,
        depth: Depth,
        plan: &mut Plan,
    ) -> Option<Variable> {
        let (declared, location) = dwarf::result(place)?;
        if depth == Depth::Raw && matches!(declared.shape(), Shape::Record { .. }) {
            return None;
        }
        let (ty, location) = self.shown(context, declared, location, "", depth);
        let recipe = self.fetch(
            ty,
            &location,
            depth.allowance(),
            key((declared, depth)),
            plan,
        );
        Some(Variable {
            name: "return".into(),
            ty,
            role: Role::Return,
            line: 0,
            recipe,
        })
    }

    pub fn lowering<'a>(&'a mut self, context: &'a Context) -> Lowering<'a> {
        Lowering::new(
            &mut self.table,
            &mut self.names,
            context.module,
            &context.frame,
            context.language,
        )
    }

    /// The stored type for an object at this depth, and the location that goes with that type.
    pub fn shown(
        &mut self,
        context: &Context,
        ty: TypeDie,
        location: Location,
        name: &str,
        depth: Depth,
    ) -> (TypeId, Location) {
        if depth == Depth::Raw {
            return self.raw(ty, location);
        }
        let id = self.lowering(context).lower(ty, Reach::of(depth, name));
        match (location, &self.types().get(id).kind) {
            (Location::Pointee(target), &Kind::Pointer { to, at: 0, skip: 0 }) => (to, *target),
            // Its bounds are not known here.
            (_, Kind::Opaque) if matches!(ty.shape(), Shape::Dynamic { .. }) => {
                (id, Location::Absent)
            }
            (location, _) => (id, location),
        }
    }

    fn raw(&mut self, ty: TypeDie, location: Location) -> (TypeId, Location) {
        let opaque = self.table.synthetic("", 0, Kind::Opaque);
        match ty.shape() {
            Shape::Record { .. } => (opaque, location),
            Shape::Array { .. } | Shape::Dynamic { .. } => {
                let array = self.table.synthetic(
                    "",
                    0,
                    Kind::Array {
                        of: opaque,
                        len: None,
                    },
                );
                (
                    array,
                    if location == Location::Absent {
                        location
                    } else {
                        Location::value(dwarf::Term::Const(0), 1)
                    },
                )
            }
            _ => self.shown_number(
                Class::WORD,
                location
                    .number(ty, None)
                    .map_or(Location::Absent, |term| Location::value(term, 8)),
                Depth::Raw,
            ),
        }
    }

    /// The same for a number that has no type in the source.
    pub fn shown_number(
        &mut self,
        class: Class,
        location: Location,
        depth: Depth,
    ) -> (TypeId, Location) {
        if depth == Depth::Raw {
            let word =
                widened(class, &location).map_or(Location::Absent, |term| Location::value(term, 8));
            return (self.table.synthetic("long", 8, Kind::Address), word);
        }
        let (name, kind) = match class {
            Class::Signed(_) => ("long", Kind::Signed),
            Class::Unsigned(_) => ("unsigned long", Kind::Unsigned),
            Class::Float(4) => ("float", Kind::Float(Floating::SINGLE)),
            Class::Float(8) => ("double", Kind::Float(Floating::DOUBLE)),
            Class::Float(_) => ("long double", Kind::Float(Floating::X87)),
        };
        (
            self.table.synthetic(name, class.bytes().into(), kind),
            location,
        )
    }

    /// Adds the reads for one object to the plan, as many as there is room for.
    pub fn fetch(
        &self,
        ty: TypeId,
        location: &Location,
        allowance: Allowance,
        key: u64,
        plan: &mut Plan,
    ) -> Recipe {
        let Allowance { limits, bytes } = allowance;
        let lower = Limits {
            items: (limits.items / 2).max(2),
            ..limits
        };
        let mut room = None;
        for limits in [
            limits,
            lower,
            lower.halved(),
            lower.halved().halved(),
            Limits::NO_FOLLOWING,
        ] {
            let (ops, recipe) = fetch::plan(self.types(), ty, location, limits);
            let slot = Slot { key, ops };
            if slot.ops.is_empty() {
                return recipe;
            }
            if let Some(shared) = plan.slots.iter().position(|known| known.ops == slot.ops) {
                return Recipe {
                    slot: Some(shared),
                    ..recipe
                };
            }
            if slot.max_bytes()
                <= *room.get_or_insert_with(|| {
                    bytes.min(MAX_CAPTURE_BYTES.saturating_sub(plan.max_bytes()))
                })
            {
                return Recipe {
                    slot: Some(plan.add(slot)),
                    ..recipe
                };
            }
        }
        Source::CutShort.into()
    }

    /// For the plan at a function's entry: if later places may ask for entry values, adds the slot that has them
    /// and returns its index.
    pub fn entry_slot(
        &mut self,
        module: &Module,
        entry: crate::base::LinkAddr,
        plan: &mut Plan,
    ) -> Option<usize> {
        let wanted = dwarf::entry_values(module, entry);
        let last = ENTRY_REGISTERS
            .iter()
            .rposition(|&reg| wanted.contains(&Reg(reg)))?;
        let ops = ENTRY_REGISTERS[..=last]
            .iter()
            .map(|&reg| emit_register(Reg(reg)))
            .collect();
        let slot = Slot {
            key: key(entry),
            ops,
        };
        (plan.max_bytes() + slot.max_bytes() <= MAX_CAPTURE_BYTES).then(|| plan.add(slot))
    }

    /// For `-L`: the names and type names of the variables that have a location at the place.
    pub fn listing(&mut self, module: &Module, place: &Place) -> Vec<(String, String)> {
        if matches!(place.kind, PlaceKind::Mark(_)) {
            let numbers = 1..=mark_arguments(module, place).len();
            return numbers
                .map(|number| (format!("arg{number}"), "long".to_owned()))
                .collect();
        }
        let Context {
            frame, language, ..
        } = Context::new(module, place);
        let result =
            dwarf::result(place).map(|(ty, _)| ("return".to_owned(), ty.spelling(language)));
        let mut variables = self.scopes.variables(place, &frame);
        variables.retain(|variable| variable.has_location(&frame));
        result
            .into_iter()
            .chain(
                variables
                    .iter()
                    .map(|variable| (variable.name.clone(), variable.ty.spelling(language))),
            )
            .collect()
    }
}

pub fn key(identity: impl Hash) -> u64 {
    FxBuildHasher.hash_one(identity)
}

/// As a script sees it: an integer in 64 bits, or the bits of a `double`.
pub fn widened(class: Class, location: &Location) -> Option<dwarf::Term> {
    let bits = location.read(0, Some(class.bytes()).filter(|&bytes| bytes <= 8)? * 8)?;
    Some(match class {
        Class::Float(4) => bits.convert(class, Class::Float(8)),
        Class::Signed(..8) => bits.convert(class, Class::SIGNED_WORD),
        _ => bits,
    })
}

pub fn mark_arguments(module: &Module, place: &Place) -> Vec<MarkArgument> {
    let PlaceKind::Mark(mark) = &place.kind else {
        return Vec::new();
    };
    dwarf::mark_arguments(&mark.arguments, &|name| {
        // Two files can each have a static of one name, and the note does not say which it means.
        let mut same = module
            .symbols()
            .iter()
            .filter(|symbol| symbol.name == name)
            .map(|symbol| symbol.addr);
        match same.next() {
            Some(addr) => same.all(|other| other == addr).then_some(addr),
            None => module.symbol_named(name).map(|symbol| symbol.addr),
        }
    })
}
