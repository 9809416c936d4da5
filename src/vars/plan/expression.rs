//! What scripts read from the target: `$p->next->name[2]`, `@cast`, `@var` and `user_*`.
//!
//! An expression is resolved against the debug info into a type and a location, which are then planned as a variable
//! would be. A chain of pointers becomes nested loads, so a fault in the middle of it is reported at its own address.

use super::fetch::Limits;
use super::planner::{Allowance, Context, Depth, Planner, key, mark_arguments, widened};
use super::{Arithmetic, MAX_CAPTURE_BYTES, Plan};
use crate::arch::Reg;
use crate::dwarf::{
    self, Class, Die, Extent, Field, Frame, Language, Leaf, Location, Module, Operator, Place,
    PlaceKind,
};
use crate::dwarf::{Shape, Term, TypeDie};
use crate::vars::lower::Reach;
use crate::vars::value::types::{Kind, TypeId};
use crate::vars::value::variable::{Role, Variable};

/// Bases and anonymous members searched for one name.
const MAX_SEARCHED_MEMBERS: usize = 10_000;
/// Steps in one expression. Each load is planned with all those before it.
const MAX_STEPS: u32 = 64;

/// What a script reads from the target.
#[derive(Clone, Debug, PartialEq)]
pub enum Expr {
    /// `$name`, `$return`, `$arg1`
    Variable(String),
    /// `@var("name@file.c")`
    Global {
        name: String,
        file: Option<String>,
    },
    /// `@cast(value, "type")`: a pointer to that type.
    Cast {
        value: Box<Expr>,
        ty: String,
    },
    Member(Box<Expr>, String),
    Index(Box<Expr>, Box<Expr>),
    AddressOf(Box<Expr>),
    Const(i64),
    /// `plan::Operand::Input`
    Input(u8),
    Register(Reg),
    Compute(Arithmetic, Box<Expr>, Box<Expr>),
    /// `user_int32(addr)` and its kin.
    Load {
        addr: Box<Expr>,
        size: u8,
        signed: bool,
    },
}

/// The form in which an `Expr` is wanted.
#[derive(Clone, Debug, PartialEq)]
pub enum Want {
    /// A 64-bit number, as `Data::Signed`: an integer, a pointer's address, or the bits of a `double`.
    Number,
    /// `$x$` and `$x$$`
    Value(Depth),
    /// The C string at that address, as `Data::Text`.
    String { max: u16 },
    /// That many bytes at that address, as `Data::Text`.
    Bytes { len: Expr, max: u32 },
}

#[derive(Debug, thiserror::Error)]
pub enum ExprError {
    #[error(
        "there is no variable ${name} here; {}",
        alternatives("those in scope are", known)
    )]
    NoVariable { name: String, known: Vec<String> },
    #[error(
        "${name} has been optimised out here; probe another line, guard it with @defined, or build with -O0"
    )]
    OptimisedOut { name: String },
    #[error(
        "$return has a value only in a .return probe on a function that has a result and debug info"
    )]
    NoResult,
    #[error("the debug info of {module} has no variable {name}; check its name and its file")]
    NoGlobal { name: String, module: String },
    #[error("{name} is in {module}, and can only be read from a probe in that file")]
    Elsewhere { name: String, module: String },
    #[error(
        "the debug info of {module} defines no type {name}; name a file that does as the third argument of @cast"
    )]
    NoType { name: String, module: String },
    #[error("{ty} has no member {name}; {}", alternatives("it has", known))]
    NoMember {
        ty: String,
        name: String,
        known: Vec<String>,
    },
    #[error(
        "{ty} is not a struct or a pointer to one, so it has no member {name}; use @cast to give it a type"
    )]
    NotStruct { ty: String, name: String },
    #[error("{ty} cannot be indexed; use @cast to give it a type")]
    NotArray { ty: String },
    #[error(
        "{ty} is not a number; pick a member with ->, take its address with &, or print it with a $ after it"
    )]
    NotNumber { ty: String },
    #[error("it is not in memory here, so it has no address")]
    NoAddress,
    #[error("it has more than {MAX_STEPS} steps; keep a part of it in a variable")]
    TooLong,
}

fn alternatives(introduction: &str, known: &[String]) -> String {
    if known.is_empty() {
        "none is known".into()
    } else {
        format!("{introduction} {}", known.join(", "))
    }
}

type Result<T> = std::result::Result<T, ExprError>;

/// What an expression comes to.
enum Item {
    Object {
        ty: TypeDie,
        location: Location,
        bits: Option<(u8, u8)>,
    },
    /// A number that has no type in the source.
    Number { class: Class, location: Location },
    /// A pointer that the script made.
    Pointer { to: TypeDie, location: Location },
}

impl Item {
    fn object(ty: TypeDie, location: Location) -> Item {
        Item::Object {
            ty,
            location,
            bits: None,
        }
    }

    fn word(term: Option<Term>) -> Item {
        Item::Number {
            class: Class::SIGNED_WORD,
            location: word(term),
        }
    }
}

fn word(term: Option<Term>) -> Location {
    term.map_or(Location::Absent, |term| Location::value(term, 8))
}

fn target_of(pointer: &Location) -> Location {
    match pointer {
        Location::Pointee(target) => (**target).clone(),
        _ => pointer
            .read(0, 64)
            .map_or(Location::Absent, Location::Memory),
    }
}

impl Planner {
    /// `types_from` is the module in which `@cast` and `@var` look.
    pub fn expression(
        &mut self,
        module: &Module,
        place: &Place,
        types_from: &Module,
        expr: &Expr,
        want: &Want,
        plan: &mut Plan,
    ) -> Result<Variable> {
        let context = Context {
            module: types_from,
            ..Context::new(module, place)
        };
        Resolver {
            planner: self,
            context,
            site: Some((module, place)),
            steps: 0,
        }
        .plan(expr, want, plan)
    }

    /// The same with no place, as in a `begin` probe. A constant, such as `&@cast(0, "T")[1]`, gets no slot.
    pub fn free_expression(
        &mut self,
        types_from: &Module,
        expr: &Expr,
        want: &Want,
        plan: &mut Plan,
    ) -> Result<Variable> {
        let context = Context {
            module: types_from,
            frame: Frame::global(types_from),
            language: Language::C,
        };
        Resolver {
            planner: self,
            context,
            site: None,
            steps: 0,
        }
        .plan(expr, want, plan)
    }
}

struct Resolver<'a> {
    planner: &'a mut Planner,
    context: Context<'a>,
    site: Option<(&'a Module, &'a Place)>,
    steps: u32,
}

impl Resolver<'_> {
    fn plan(&mut self, expr: &Expr, want: &Want, plan: &mut Plan) -> Result<Variable> {
        let item = self.resolve(expr)?;
        let text = |max: u32| Allowance {
            limits: Limits {
                text: max.max(1),
                items: 2,
            },
            bytes: MAX_CAPTURE_BYTES,
        };
        let ((ty, location), allowance) = match *want {
            Want::Value(depth) => (self.shown(item, expr, depth)?, depth.allowance()),
            Want::Number => {
                let number = word(self.number(item)?);
                (
                    self.planner
                        .shown_number(Class::SIGNED_WORD, number, Depth::Flat),
                    Depth::Flat.allowance(),
                )
            }
            Want::String { max } => {
                let ty = self.planner.table.synthetic(
                    "char[]",
                    max.into(),
                    Kind::Chars {
                        open: true,
                        binary: false,
                    },
                );
                ((ty, target_of(&word(self.number(item)?))), text(max.into()))
            }
            Want::Bytes { ref len, max } => (self.bytes(item, len, max)?, text(max)),
        };
        let recipe = self.planner.fetch(
            ty,
            &location,
            allowance,
            key(format!("{expr:?}{want:?}")),
            plan,
        );
        Ok(Variable {
            name: String::new(),
            ty,
            role: Role::Local,
            line: 0,
            recipe,
        })
    }

    fn shown(&mut self, item: Item, expr: &Expr, depth: Depth) -> Result<(TypeId, Location)> {
        let name = match expr {
            Expr::Variable(name) | Expr::Global { name, .. } | Expr::Member(_, name) => name,
            _ => "",
        };
        Ok(match item {
            Item::Object {
                ty,
                location,
                bits: None,
            } => self.planner.shown(&self.context, ty, location, name, depth),
            Item::Object { ty, location, bits } => self.planner.shown(
                &self.context,
                ty,
                word(location.number(ty, bits)),
                name,
                depth,
            ),
            Item::Pointer { to, location } if depth != Depth::Raw => (
                self.planner
                    .lowering(&self.context)
                    .lower_pointer(to, Reach::of(depth, name)),
                location,
            ),
            Item::Pointer { location, .. } => {
                self.planner.shown_number(Class::WORD, location, depth)
            }
            Item::Number { class, location } => self.planner.shown_number(class, location, depth),
        })
    }

    fn bytes(&mut self, start: Item, len: &Expr, max: u32) -> Result<(TypeId, Location)> {
        let (start, len) = (self.number(start)?, self.resolve_number(len)?);
        let max = Term::Const(max.into());
        let bounded = len.map(|len| len.clone().word(Operator::Lt, max.clone()).select(len, max));
        let parts = [start, bounded].map(|term| dwarf::Part(64, term));
        let kind = Kind::Sequence {
            of: None,
            extent: Extent::contiguous(Term::Field(0, 8), Term::Field(8, 8), 1),
        };
        Ok((
            self.planner.table.synthetic("char[]", 16, kind),
            Location::Parts(parts.into()),
        ))
    }

    fn resolve_number(&mut self, expr: &Expr) -> Result<Option<Term>> {
        let item = self.resolve(expr)?;
        self.number(item)
    }

    /// `None` if it was optimised out. An array stands for its address, as in C.
    fn number(&self, item: Item) -> Result<Option<Term>> {
        match item {
            Item::Number { class, location } => Ok(widened(class, &location)),
            Item::Pointer { location, .. } => Ok(location.read(0, 64)),
            Item::Object { ty, location, bits } => match (ty.shape(), location) {
                (
                    Shape::Array { .. } | Shape::Dynamic { .. } | Shape::Function,
                    Location::Memory(addr),
                ) => Ok(Some(addr)),
                (
                    Shape::Pointer {
                        to: Some(to),
                        is_reference: true,
                    },
                    location,
                ) if !matches!(to.shape(), Shape::Record { .. }) => {
                    Ok(target_of(&location).number(to, None))
                }
                (Shape::Scalar(_) | Shape::Enum | Shape::Pointer { .. }, location)
                    if ty.size() <= Some(8) =>
                {
                    Ok(location.number(ty, bits))
                }
                _ => Err(ExprError::NotNumber {
                    ty: self.spelling(ty),
                }),
            },
        }
    }

    fn resolve(&mut self, expr: &Expr) -> Result<Item> {
        self.steps += 1;
        if self.steps > MAX_STEPS {
            return Err(ExprError::TooLong);
        }
        Ok(match expr {
            Expr::Variable(name) => self.variable(name)?,
            Expr::Global { name, file: None } if self.is_at_home() => self.variable(name)?,
            Expr::Global { name, file } => self.global(name, file.as_deref())?,
            Expr::Cast { value, ty } => {
                let (location, near) = (
                    word(self.resolve_number(value)?),
                    self.function().filter(|_| self.is_at_home()),
                );
                let to = self.planner.names.type_named(self.context.module, near, ty);
                let to = to.ok_or_else(|| ExprError::NoType {
                    name: ty.clone(),
                    module: self.module_name(),
                })?;
                if to.language() != Language::C {
                    self.context.language = to.language();
                }
                Item::Pointer { to, location }
            }
            Expr::Member(object, name) => {
                let object = self.resolve(object)?;
                self.member(object, name)?
            }
            Expr::Index(array, index) => {
                let (array, index) = (self.resolve(array)?, self.resolve_number(index)?);
                self.index(array, index)?
            }
            Expr::AddressOf(object) => match self.resolve(object)? {
                Item::Object {
                    ty,
                    location: Location::Memory(addr),
                    bits: None,
                } => Item::Pointer {
                    to: ty,
                    location: word(Some(addr)),
                },
                cast @ Item::Pointer { .. } => cast,
                _ => return Err(ExprError::NoAddress),
            },
            Expr::Const(number) => Item::word(Some(Term::Const(*number as u64))),
            Expr::Input(index) => Item::word(Some(Term::Leaf(Leaf::Input(*index)))),
            Expr::Register(Reg::PC) => {
                Item::word(self.site.map(|(_, place)| Term::module(place.addr)))
            }
            Expr::Register(reg) => Item::word(Some(Term::reg(*reg))),
            Expr::Compute(op, left, right) => {
                let operands = self.resolve_number(left)?.zip(self.resolve_number(right)?);
                Item::word(operands.map(|(left, right)| compute(*op, left, right)))
            }
            Expr::Load { addr, size, signed } => {
                let class = if *signed {
                    Class::Signed(*size)
                } else {
                    Class::Unsigned(*size)
                };
                Item::Number {
                    class,
                    location: target_of(&word(self.resolve_number(addr)?)),
                }
            }
        })
    }

    fn function(&self) -> Option<Die> {
        self.site?.1.function.as_ref()?.die
    }

    /// Whether names are looked up in the module that the place is in.
    fn is_at_home(&self) -> bool {
        self.site
            .is_some_and(|(module, _)| std::ptr::eq(module, self.context.module))
    }

    fn module_name(&self) -> String {
        self.context.module.path().display().to_string()
    }

    fn spelling(&self, ty: TypeDie) -> String {
        ty.spelling(self.context.language)
    }

    fn variable(&mut self, name: &str) -> Result<Item> {
        let Some((module, place)) = self.site else {
            return Err(ExprError::NoVariable {
                name: name.into(),
                known: Vec::new(),
            });
        };
        if name == "return" {
            return dwarf::result(place)
                .map(|(ty, location)| Item::object(ty, location))
                .ok_or(ExprError::NoResult);
        }
        let number = name
            .strip_prefix("arg")
            .and_then(|number| number.parse::<usize>().ok()?.checked_sub(1));
        if let (PlaceKind::Mark(_), Some(index)) = (&place.kind, number) {
            let argument = mark_arguments(module, place).into_iter().nth(index);
            let argument = argument.ok_or_else(|| self.no_variable(module, place, name))?;
            return Ok(Item::Number {
                class: argument.class,
                location: argument.location,
            });
        }
        let frame = &self.context.frame;
        let local = self
            .planner
            .scopes
            .variables(place, frame)
            .into_iter()
            .find(|variable| variable.name == name);
        if local.is_none()
            && let Some(errno) = self.errno(name)
        {
            return Ok(errno);
        }
        let near = self.function();
        let found = local
            .map(|local| (local.ty, local.location(frame)))
            .or_else(|| self.planner.names.variable(frame, near, name, None));
        match found {
            Some((_, Location::Absent)) => Err(ExprError::OptimisedOut { name: name.into() }),
            Some((ty, location)) => Ok(Item::object(ty, location)),
            None => Err(self.no_variable(module, place, name)),
        }
    }

    fn no_variable(&mut self, module: &Module, place: &Place, name: &str) -> ExprError {
        let known = self
            .planner
            .listing(module, place)
            .into_iter()
            .map(|(name, _)| format!("${name}"))
            .collect();
        ExprError::NoVariable {
            name: name.into(),
            known,
        }
    }

    /// `errno` is a macro in programs, so their debug info does not have it.
    fn errno(&self, name: &str) -> Option<Item> {
        let (module, _) = self.site.filter(|_| name == "errno")?;
        let address = dwarf::errno(module, module).or_else(|| {
            self.planner
                .loader
                .as_ref()?
                .dependencies(module)
                .iter()
                .find_map(|library| dwarf::errno(module, library))
        })?;
        Some(Item::Number {
            class: Class::Signed(4),
            location: Location::Memory(address),
        })
    }

    fn global(&mut self, name: &str, file: Option<&str>) -> Result<Item> {
        if let Some(errno) = self.errno(name) {
            return Ok(errno);
        }
        let (frame, near) = (
            Frame::global(self.context.module),
            self.function().filter(|_| self.is_at_home()),
        );
        let found = self.planner.names.variable(&frame, near, name, file);
        let (ty, location) = found.ok_or_else(|| ExprError::NoGlobal {
            name: name.into(),
            module: self.module_name(),
        })?;
        match location {
            Location::Absent => Err(ExprError::OptimisedOut { name: name.into() }),
            _ if self.is_at_home() || location.is_constant() => Ok(Item::object(ty, location)),
            _ => {
                let moved = self.site.and_then(|(module, _)| {
                    dwarf::seen_from(module, self.context.module, &location)
                });
                let location = moved.ok_or_else(|| ExprError::Elsewhere {
                    name: name.into(),
                    module: self.module_name(),
                })?;
                Ok(Item::object(ty, location))
            }
        }
    }

    /// `->` goes through pointers and references by itself.
    fn member(&mut self, object: Item, name: &str) -> Result<Item> {
        let (mut ty, mut location) = match object {
            Item::Object { ty, location, .. } => (ty, location),
            Item::Pointer { to, location } => (to, target_of(&location)),
            Item::Number { .. } => {
                return Err(ExprError::NotStruct {
                    ty: "long".into(),
                    name: name.into(),
                });
            }
        };
        for _ in 0..4 {
            if let Shape::Pointer { to: Some(to), .. } = ty.shape() {
                (ty, location) = (to, target_of(&location));
            }
        }
        if !matches!(ty.shape(), Shape::Record { .. }) {
            return Err(ExprError::NotStruct {
                ty: self.spelling(ty),
                name: name.into(),
            });
        }
        let fields = self.all_fields(ty);
        match fields.iter().find(|field| field.name == name) {
            Some(field) => Ok(Item::Object {
                ty: field.ty,
                location: location.plus(field.offset),
                bits: field.bits,
            }),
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

    /// With those of its bases and anonymous members, the nearest first.
    fn all_fields(&mut self, ty: TypeDie) -> Vec<Field> {
        let (mut found, mut records) = (Vec::new(), std::collections::VecDeque::from([(0u64, ty)]));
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

    fn index(&mut self, array: Item, index: Option<Term>) -> Result<Item> {
        let (item, start) = match array {
            Item::Pointer { to, location } => (to, target_of(&location)),
            Item::Object { ty, location, .. } => {
                match (ty.shape(), ty.extent(1, Some(&self.context.frame))) {
                    (Shape::Pointer { to: Some(to), .. }, _) => (to, target_of(&location)),
                    (Shape::Array { of, .. }, _) => (of, location),
                    (
                        Shape::Dynamic { of: Some(of) },
                        Some(Extent {
                            data: Term::Object,
                            dimensions,
                            ..
                        }),
                    ) if dimensions.len() == 1 => (of, location),
                    _ => {
                        return Err(ExprError::NotArray {
                            ty: self.spelling(ty),
                        });
                    }
                }
            }
            Item::Number { .. } => return Err(ExprError::NotArray { ty: "long".into() }),
        };
        let size = self
            .complete(item)
            .size()
            .ok_or_else(|| ExprError::NotArray {
                ty: format!("{}*", self.spelling(item)),
            })?;
        let location = match (
            start,
            index.map(|index| index.word(Operator::Mul, Term::Const(size))),
        ) {
            (start, Some(Term::Const(offset))) => start.plus(offset),
            (Location::Memory(addr), Some(offset)) => {
                Location::Memory(addr.word(Operator::Add, offset))
            }
            _ => Location::Absent,
        };
        Ok(Item::object(item, location))
    }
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
            left.binary(Operator::Shr, Class::SIGNED_WORD, count(right))
        }
    }
}
