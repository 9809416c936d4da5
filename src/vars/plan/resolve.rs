//! Plans a script's expression.
//!
//! An expression is resolved against the debug info into a type and a location, which are then planned
//! as a variable would be. A chain of pointers becomes nested loads, so a fault in the middle of it is
//! reported at its own address.

use super::expression::{Expr, ExprError, MAX_STEPS, Want};
use super::fetch::FetchLimits;
use super::ops::{Arithmetic, MAX_CAPTURE_BYTES, Plan};
use super::planner::{Allowance, PlaceContext, Planner, ShownObject, script_number, slot_key};
use crate::arch::Reg;
use crate::dwarf::{
    self, ArrayExtent, BitField, DataMember, Die, Language, Location, Module, NumberClass,
    Operator, Place, PlaceFrame, PlaceKind, Term, TermLeaf, TypeDie, TypeShape, ValuePart,
};
use crate::vars::lower::{Depth, Reach};
use crate::vars::value::types::TypeKind;
use crate::vars::value::variable::{Role, Variable};
use std::collections::VecDeque;

/// Bases and anonymous members searched for one name. A damaged type can contain itself.
const MAX_SEARCHED_MEMBERS: usize = 10_000;
/// How many pointers and references in a row `->` goes through.
const MAX_IMPLIED_POINTERS: usize = 4;
/// A C `int`.
const ERRNO_CLASS: NumberClass = NumberClass::Signed(4);

type Result<T> = std::result::Result<T, ExprError>;

/// What an expression comes to.
enum Resolved {
    Object {
        ty: TypeDie,
        location: Location,
        bits: Option<BitField>,
    },
    /// A number that has no type in the source.
    Number {
        class: NumberClass,
        location: Location,
    },
    /// A pointer that the script made.
    Pointer { to: TypeDie, location: Location },
}

impl Resolved {
    fn enumerator(value: u64) -> Resolved {
        Resolved::Number {
            class: NumberClass::Signed(8),
            location: Location::value(Term::Const(value), 8),
        }
    }

    fn object(ty: TypeDie, location: Location) -> Resolved {
        Resolved::Object {
            ty,
            location,
            bits: None,
        }
    }

    /// The same for a variable, which is refused by its name if it has no location.
    fn variable(name: &str, ty: TypeDie, location: Location) -> Result<Resolved> {
        if location == Location::Absent {
            return Err(ExprError::OptimisedOut { name: name.into() });
        }
        Ok(Resolved::object(ty, location))
    }

    fn word(term: Option<Term>) -> Resolved {
        Resolved::Number {
            class: NumberClass::SIGNED_WORD,
            location: Location::word(term),
        }
    }
}

impl Planner {
    /// Adds the reads for an expression at a place to its plan. `types_from` is the module in which
    /// `@cast` and `@var` look.
    pub fn expression(
        &mut self,
        module: &Module,
        place: &Place,
        types_from: &Module,
        expr: &Expr,
        want: &Want,
        plan: &mut Plan,
    ) -> Result<Variable> {
        let context = PlaceContext {
            module: types_from,
            ..PlaceContext::new(module, place)
        };
        let mut resolver = ExprResolver {
            planner: self,
            context,
            site: Some((module, place)),
            bounds_frame: None,
            steps: 0,
        };
        resolver.plan(expr, want, plan)
    }

    /// The same with no place, as in a `begin` probe. A constant, such as `&@cast(0, "T")[1]`, gets no
    /// slot.
    pub fn free_expression(
        &mut self,
        types_from: &Module,
        expr: &Expr,
        want: &Want,
        plan: &mut Plan,
    ) -> Result<Variable> {
        let context = PlaceContext {
            module: types_from,
            frame: PlaceFrame::global(types_from),
            language: Language::C,
        };
        let mut resolver = ExprResolver {
            planner: self,
            context,
            site: None,
            bounds_frame: None,
            steps: 0,
        };
        resolver.plan(expr, want, plan)
    }
}

struct ExprResolver<'a> {
    planner: &'a mut Planner,
    context: PlaceContext<'a>,
    /// The place, and the module that it is in.
    site: Option<(&'a Module, &'a Place)>,
    /// The frame of the enclosing function, if the expression is about an array of that function.
    bounds_frame: Option<PlaceFrame<'a>>,
    steps: u32,
}

impl ExprResolver<'_> {
    fn plan(&mut self, expr: &Expr, want: &Want, plan: &mut Plan) -> Result<Variable> {
        let resolved = self.resolve(expr)?;
        if matches!(want, Want::Value(_))
            && let Some(frame) = self.bounds_frame.take()
        {
            self.context.frame = frame;
        }
        let (shown, allowance) = match *want {
            Want::Value(depth) => (self.shown(resolved, expr, depth), Allowance::at(depth)),
            Want::Number => {
                let number = Location::word(self.number(resolved)?);
                let shown =
                    self.planner
                        .shown_number(NumberClass::SIGNED_WORD, number, Depth::Flat);
                (shown, Allowance::at(Depth::Flat))
            }
            Want::String { max } => (self.string(resolved, max)?, text_allowance(max.into())),
            Want::Bytes { ref len, max } => (self.bytes(resolved, len, max)?, text_allowance(max)),
        };
        let key = slot_key(format!("{expr:?}{want:?}"));
        Ok(Variable {
            name: String::new(),
            ty: shown.ty,
            role: Role::Local,
            line: 0,
            recipe: self.planner.fetch(&shown, allowance, key, plan),
        })
    }

    fn shown(&mut self, resolved: Resolved, expr: &Expr, depth: Depth) -> ShownObject {
        let name = match expr {
            Expr::Variable(name) | Expr::Global { name, .. } | Expr::Member(_, name) => name,
            _ => "",
        };
        match resolved {
            Resolved::Object {
                ty,
                mut location,
                bits,
            } => {
                if bits.is_some() {
                    location = Location::word(ty.number_at(&location, bits));
                }
                self.planner.shown(&self.context, ty, location, name, depth)
            }
            Resolved::Pointer { to, location } if depth != Depth::Raw => {
                let ty = self
                    .planner
                    .lowering(&self.context)
                    .lower_pointer(to, Reach::of(depth, name));
                ShownObject { ty, location }
            }
            Resolved::Pointer { location, .. } => {
                self.planner
                    .shown_number(NumberClass::WORD, location, depth)
            }
            Resolved::Number { class, location } => {
                self.planner.shown_number(class, location, depth)
            }
        }
    }

    fn string(&mut self, start: Resolved, max: u16) -> Result<ShownObject> {
        let kind = TypeKind::Chars {
            open: true,
            binary: false,
        };
        Ok(ShownObject {
            ty: self.planner.table.synthetic("char[]", max.into(), kind),
            location: Location::word(self.number(start)?).target(),
        })
    }

    /// Bytes are read as a made-up slice, which is an address and a length.
    fn bytes(&mut self, start: Resolved, len: &Expr, max: u32) -> Result<ShownObject> {
        let start = self.number(start)?;
        let max = Term::Const(max.into());
        let len = self.resolve_number(len)?;
        let bounded = len.map(|len| len.clone().word(Operator::Lt, max.clone()).select(len, max));
        let parts = [start, bounded].map(|term| ValuePart { bits: 64, term });
        let kind = TypeKind::Sequence {
            of: None,
            extent: ArrayExtent::contiguous(Term::Field(0, 8), Term::Field(8, 8), 1),
        };
        Ok(ShownObject {
            ty: self.planner.table.synthetic("char[]", 16, kind),
            location: Location::Parts(parts.into()),
        })
    }

    fn resolve_number(&mut self, expr: &Expr) -> Result<Option<Term>> {
        let resolved = self.resolve(expr)?;
        self.number(resolved)
    }

    /// `None` if it was optimised out. An array stands for its address, as in C.
    fn number(&self, resolved: Resolved) -> Result<Option<Term>> {
        match resolved {
            Resolved::Number { class, location } => Ok(script_number(class, &location)),
            Resolved::Pointer { location, .. } => Ok(location.read(0, 64)),
            Resolved::Object { ty, location, bits } => match (ty.shape(), location) {
                (
                    TypeShape::Array { .. } | TypeShape::Dynamic { .. } | TypeShape::Function,
                    Location::Memory(addr),
                ) => Ok(Some(addr)),
                (
                    TypeShape::Pointer {
                        to: Some(to),
                        is_reference: true,
                    },
                    location,
                ) if !matches!(to.shape(), TypeShape::Record { .. }) => {
                    Ok(to.number_at(&location.target(), None))
                }
                (TypeShape::Scalar(_) | TypeShape::Enum | TypeShape::Pointer { .. }, location)
                    if ty.size() <= Some(8) =>
                {
                    Ok(ty.number_at(&location, bits))
                }
                _ => Err(ExprError::NotNumber {
                    ty: self.spelling(ty),
                }),
            },
        }
    }

    fn resolve(&mut self, expr: &Expr) -> Result<Resolved> {
        self.steps += 1;
        if self.steps > MAX_STEPS {
            return Err(ExprError::TooLong);
        }
        Ok(match expr {
            Expr::Variable(name) => self.variable(name)?,
            Expr::Global { name, file: None } if self.looks_in_own_module() => {
                self.variable(name)?
            }
            Expr::Global { name, file } => self.global(name, file.as_deref())?,
            Expr::Cast { value, ty } => self.cast(value, ty)?,
            Expr::Member(object, name) => {
                let object = self.resolve(object)?;
                self.member(object, name)?
            }
            Expr::Index(array, index) => {
                let array = self.resolve(array)?;
                let index = self.resolve_number(index)?;
                self.index(array, index)?
            }
            Expr::AddressOf(object) => match self.resolve(object)? {
                Resolved::Object {
                    ty,
                    location: Location::Memory(addr),
                    bits: None,
                } => Resolved::Pointer {
                    to: ty,
                    location: Location::value(addr, 8),
                },
                cast @ Resolved::Pointer { .. } => cast,
                _ => return Err(ExprError::NoAddress),
            },
            Expr::Const(number) => Resolved::word(Some(Term::Const(*number as u64))),
            Expr::Input(index) => Resolved::word(Some(Term::Leaf(TermLeaf::Input(*index)))),
            Expr::Register(Reg::PC) => {
                Resolved::word(self.site.map(|(_, place)| Term::module(place.addr)))
            }
            Expr::Register(reg) => Resolved::word(Some(Term::reg(*reg))),
            Expr::Compute(op, left, right) => {
                let operands = self.resolve_number(left)?.zip(self.resolve_number(right)?);
                Resolved::word(operands.map(|(left, right)| compute(*op, left, right)))
            }
            Expr::Load { addr, size, signed } => {
                let class = if *signed {
                    NumberClass::Signed(*size)
                } else {
                    NumberClass::Unsigned(*size)
                };
                Resolved::Number {
                    class,
                    location: Location::word(self.resolve_number(addr)?).target(),
                }
            }
        })
    }

    fn cast(&mut self, value: &Expr, name: &str) -> Result<Resolved> {
        let location = Location::word(self.resolve_number(value)?);
        let near = self.nearest_function();
        let Some(to) = self
            .planner
            .names
            .type_named(self.context.module, near, name)
        else {
            return Err(ExprError::NoType {
                name: name.into(),
                module: self.module_name(),
            });
        };
        if to.language() != Language::C {
            self.context.language = to.language();
        }
        Ok(Resolved::Pointer { to, location })
    }

    /// The function from which the search for a name starts.
    fn nearest_function(&self) -> Option<Die> {
        if !self.looks_in_own_module() {
            return None;
        }
        let (_, place) = self.site?;
        place.function.as_ref()?.die
    }

    /// Whether names are looked up in the module that the place is in.
    fn looks_in_own_module(&self) -> bool {
        self.site
            .is_some_and(|(module, _)| std::ptr::eq(module, self.context.module))
    }

    fn module_name(&self) -> String {
        self.context.module.path().display().to_string()
    }

    fn spelling(&self, ty: TypeDie) -> String {
        ty.spelling(self.context.language)
    }

    /// Looks a name up as the source would: among the locals, in the enclosing functions, and then among
    /// the globals.
    fn variable(&mut self, name: &str) -> Result<Resolved> {
        let Some((module, place)) = self.site else {
            return Err(ExprError::NoVariable {
                name: name.into(),
                known: Vec::new(),
            });
        };
        if name == "return" {
            let result = dwarf::function_result(module, place, &mut self.planner.calls)
                .ok_or(ExprError::NoResult)?;
            return Ok(Resolved::object(result.ty, result.location));
        }
        if let (PlaceKind::Mark(_), Some(index)) = (&place.kind, argument_index(name)) {
            return match dwarf::mark_arguments(module, place).into_iter().nth(index) {
                Some(argument) => Ok(Resolved::Number {
                    class: argument.class,
                    location: argument.location,
                }),
                None => Err(self.no_variable(module, place, name)),
            };
        }
        let frame = &self.context.frame;
        let locals = self.planner.scopes.variables(place, frame);
        if let Some(local) = locals.iter().find(|variable| variable.name == name) {
            return Resolved::variable(name, local.ty, local.location(frame));
        }
        if let Some(host) = dwarf::host_variable(place, frame, name) {
            let location = host.variable.location(&host.frame);
            // The bounds of an array are in the same frame as the array.
            if matches!(host.variable.ty.shape(), TypeShape::Dynamic { .. }) {
                self.bounds_frame = Some(host.frame);
            }
            return Resolved::variable(name, host.variable.ty, location);
        }
        if let Some(errno) = self.errno(name) {
            return Ok(errno);
        }
        let near = self.nearest_function();
        match self.planner.names.variable(frame, near, name, None) {
            Some((ty, location)) => Resolved::variable(name, ty, location),
            None => self
                .enumerator(module, name)
                .ok_or_else(|| self.no_variable(module, place, name)),
        }
    }

    fn enumerator(&mut self, module: &Module, name: &str) -> Option<Resolved> {
        let near = self.nearest_function();
        let value = self.planner.names.enumerator(module, near, name)?;
        Some(Resolved::enumerator(value))
    }

    fn no_variable(&mut self, module: &Module, place: &Place, name: &str) -> ExprError {
        let listed = self.planner.listing(module, place).into_iter();
        ExprError::NoVariable {
            name: name.into(),
            known: listed.map(|(name, _)| format!("${name}")).collect(),
        }
    }

    /// `errno` is a macro in programs, so their debug info does not have it. `None` for any other name.
    fn errno(&self, name: &str) -> Option<Resolved> {
        if name != "errno" {
            return None;
        }
        let (module, _) = self.site?;
        let in_a_library = || {
            let libraries = self.planner.loader.as_ref()?.dependencies(module);
            libraries
                .iter()
                .find_map(|library| dwarf::errno(module, library))
        };
        let address = dwarf::errno(module, module).or_else(in_a_library)?;
        Some(Resolved::Number {
            class: ERRNO_CLASS,
            location: Location::Memory(address),
        })
    }

    fn global(&mut self, name: &str, file: Option<&str>) -> Result<Resolved> {
        if let Some(errno) = self.errno(name) {
            return Ok(errno);
        }
        let owner = self.context.module;
        let near = self.nearest_function();
        let Some((ty, location)) =
            self.planner
                .names
                .variable(&PlaceFrame::global(owner), near, name, file)
        else {
            return self
                .enumerator(owner, name)
                .ok_or_else(|| ExprError::NoGlobal {
                    name: name.into(),
                    module: self.module_name(),
                });
        };
        if location == Location::Absent || location.is_constant() || self.looks_in_own_module() {
            return Resolved::variable(name, ty, location);
        }
        match self
            .site
            .and_then(|(module, _)| dwarf::seen_from(module, owner, &location))
        {
            Some(location) => Ok(Resolved::object(ty, location)),
            None => Err(ExprError::Elsewhere {
                name: name.into(),
                module: self.module_name(),
            }),
        }
    }

    /// `->` goes through pointers and references by itself.
    fn member(&mut self, object: Resolved, name: &str) -> Result<Resolved> {
        let (mut ty, mut location) = match object {
            Resolved::Object { ty, location, .. } => (ty, location),
            Resolved::Pointer { to, location } => (to, location.target()),
            Resolved::Number { .. } => {
                return Err(ExprError::NotStruct {
                    ty: "long".into(),
                    name: name.into(),
                });
            }
        };
        for _ in 0..MAX_IMPLIED_POINTERS {
            if let TypeShape::Pointer { to: Some(to), .. } = ty.shape() {
                ty = to;
                location = location.target();
            }
        }
        if !matches!(ty.shape(), TypeShape::Record { .. }) {
            return Err(ExprError::NotStruct {
                ty: self.spelling(ty),
                name: name.into(),
            });
        }
        let fields = self.all_fields(ty);
        match fields.iter().find(|field| field.name == name) {
            Some(field) => Ok(Resolved::Object {
                ty: field.ty,
                location: location.plus(field.offset),
                bits: field.bits,
            }),
            None if let Some(value) = ty.own_enumerator(name) => Ok(Resolved::enumerator(value)),
            None => {
                let known = fields
                    .into_iter()
                    .map(|field| field.name.into_owned())
                    .collect();
                Err(ExprError::NoMember {
                    ty: self.spelling(ty),
                    name: name.into(),
                    known,
                })
            }
        }
    }

    /// Its members, with those of its bases and anonymous members, the nearest first.
    fn all_fields(&mut self, ty: TypeDie) -> Vec<DataMember> {
        let mut found = Vec::new();
        let mut records = VecDeque::from([(0u64, ty)]);
        for _ in 0..MAX_SEARCHED_MEMBERS {
            let Some((start, record)) = records.pop_front() else {
                break;
            };
            for mut field in self.complete(record).fields() {
                field.offset = field.offset.wrapping_add(start);
                if !field.name.is_empty() {
                    found.push(field);
                } else if records.len() < MAX_SEARCHED_MEMBERS {
                    records.push_back((field.offset, field.ty));
                }
            }
        }
        found
    }

    fn complete(&mut self, ty: TypeDie) -> TypeDie {
        self.planner
            .names
            .complete(self.context.module, ty)
            .unwrap_or(ty)
    }

    fn index(&mut self, array: Resolved, index: Option<Term>) -> Result<Resolved> {
        let (item, start) = match array {
            Resolved::Pointer { to, location } => (to, location.target()),
            Resolved::Object { ty, location, .. } => match ty.shape() {
                TypeShape::Pointer { to: Some(to), .. } => (to, location.target()),
                TypeShape::Array { of, .. } => (of, location),
                TypeShape::Dynamic { of: Some(of) } if self.is_one_row_in_place(ty) => {
                    (of, location)
                }
                _ => {
                    return Err(ExprError::NotArray {
                        ty: self.spelling(ty),
                    });
                }
            },
            Resolved::Number { .. } => return Err(ExprError::NotArray { ty: "long".into() }),
        };
        let size = self
            .complete(item)
            .size()
            .ok_or_else(|| ExprError::NotArray {
                ty: format!("{}*", self.spelling(item)),
            })?;
        let offset = index.map(|index| index.word(Operator::Mul, Term::Const(size)));
        let location = match (start, offset) {
            (start, Some(Term::Const(offset))) => start.plus(offset),
            (Location::Memory(addr), Some(offset)) => {
                Location::Memory(addr.word(Operator::Add, offset))
            }
            _ => Location::Absent,
        };
        Ok(Resolved::object(item, location))
    }

    /// Whether an array that is sized at run time has one dimension, and no descriptor.
    fn is_one_row_in_place(&self, array: TypeDie) -> bool {
        let frame = self.bounds_frame.as_ref().unwrap_or(&self.context.frame);
        dwarf::array_extent(array, 1, frame)
            .is_some_and(|extent| extent.data == Term::Object && extent.dimensions.len() == 1)
    }
}

/// A string may take all the room that the plan has left.
fn text_allowance(max: u32) -> Allowance {
    Allowance {
        limits: FetchLimits {
            text: max.max(1),
            items: FetchLimits::FEWEST_ITEMS,
        },
        bytes: MAX_CAPTURE_BYTES,
    }
}

/// 0 for `arg1`, 1 for `arg2`, and so on.
fn argument_index(name: &str) -> Option<usize> {
    name.strip_prefix("arg")?
        .parse::<usize>()
        .ok()?
        .checked_sub(1)
}

fn compute(op: Arithmetic, left: Term, right: Term) -> Term {
    let count = |right: Term| right.word(Operator::And, Term::Const(63));
    match op {
        Arithmetic::Add => left.word(Operator::Add, right),
        Arithmetic::Sub => left.word(Operator::Sub, right),
        Arithmetic::Mul => left.word(Operator::Mul, right),
        Arithmetic::DivUnsigned => left.word(Operator::Div, right),
        Arithmetic::RemUnsigned => left.word(Operator::Rem, right),
        Arithmetic::And => left.word(Operator::And, right),
        Arithmetic::Or => left.word(Operator::Or, right),
        Arithmetic::Xor => left.word(Operator::Xor, right),
        Arithmetic::ShiftLeft => left.word(Operator::Shl, count(right)),
        Arithmetic::ShiftRight => left.word(Operator::Shr, count(right)),
        Arithmetic::ShiftRightSigned => {
            left.binary(Operator::Shr, NumberClass::SIGNED_WORD, count(right))
        }
    }
}
