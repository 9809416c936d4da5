//! From a source type to the stored type that says what is shown of it. All policy on depth is here.
//!
//! SystemTap's rules hold for C: a variable that is a pointer to a struct is followed, a member that is one is not,
//! and the flat depth opens one level of structs. Whatever stands for its contents, such as a reference, a smart
//! pointer or a container, is followed wherever it is, for a few hops.

mod cpp;
mod go;
mod layout;
mod rust;

use super::plan::planner::Depth;
use super::value::types::{Floating, Kind, Member, Type, TypeId, Types};
use crate::dwarf::{Field, Frame, Language, Module, Names, Scalar, Shape, TypeDie};
use rustc_hash::FxHashMap;

const MAX_MEMBERS: usize = 64;
/// Wrappers, arrays and bases cost no level, and in damaged debug info they can contain themselves.
const MAX_NESTING: u32 = 28;
/// A longer array of characters is read as a string, which keeps a digest.
const MAX_CLOSED_CHARS: u64 = 256;

/// How much further down a type is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Reach {
    /// Levels of structs.
    levels: u8,
    /// References, smart pointers and containers.
    hops: u8,
    is_deep: bool,
    /// The variable itself, and not a part of it.
    is_top: bool,
    /// A pointer to strings is known to point at a vector that ends with a null pointer.
    is_vector: bool,
}

impl Reach {
    pub fn of(depth: Depth, name: &str) -> Reach {
        let is_deep = depth == Depth::Deep;
        let name = name.trim_matches('_');
        let is_vector = is_deep
            || ["argv", "envp", "environ"]
                .iter()
                .any(|usual| name.ends_with(usual))
            || name == "av";
        Reach {
            levels: if is_deep { 6 } else { 1 },
            hops: if is_deep { 5 } else { 3 },
            is_deep,
            is_top: true,
            is_vector,
        }
    }

    fn part(self) -> Reach {
        Reach {
            is_top: false,
            is_vector: false,
            ..self
        }
    }

    fn referent(self) -> Option<Reach> {
        Some(Reach {
            hops: self.hops.checked_sub(1)?,
            ..self
        })
    }

    /// What a container holds is shown even if the container is a member, but not so again within that.
    fn contents(self) -> Option<Reach> {
        Some(Reach {
            levels: self.levels.max(u8::from(self.hops >= 3)),
            ..self.referent()?.part()
        })
    }
}

/// The types that a planner has made.
#[derive(Default)]
pub struct Table {
    pub types: Types,
    ids: FxHashMap<Type, TypeId>,
    lowered: FxHashMap<(TypeDie, Reach, Language), TypeId>,
}

impl Table {
    pub fn intern(&mut self, ty: Type) -> TypeId {
        if let Some(&id) = self.ids.get(&ty) {
            return id;
        }
        let id = self.types.push(ty.clone());
        self.ids.insert(ty, id);
        id
    }

    /// A type that no source names.
    pub fn synthetic(&mut self, name: &str, size: u64, kind: Kind) -> TypeId {
        self.intern(Type {
            name: name.to_owned(),
            aliases: Vec::new(),
            size,
            kind,
        })
    }
}

pub struct Lowering<'a> {
    table: &'a mut Table,
    names: &'a mut Names,
    module: &'a Module,
    language: Language,
    /// The bounds of a variable-length array are found through it.
    frame: &'a Frame<'a>,
    /// Whether the type in hand has such bounds, and so holds for this place only.
    used_frame: bool,
    nesting: u32,
}

impl<'a> Lowering<'a> {
    pub fn new(
        table: &'a mut Table,
        names: &'a mut Names,
        module: &'a Module,
        frame: &'a Frame<'a>,
        language: Language,
    ) -> Lowering<'a> {
        Lowering {
            table,
            names,
            module,
            language,
            frame,
            used_frame: false,
            nesting: 0,
        }
    }

    pub fn lower(&mut self, ty: TypeDie, reach: Reach) -> TypeId {
        let key = (ty, reach, self.language);
        if let Some(&id) = self.table.lowered.get(&key) {
            return id;
        }
        let outer_used_frame = std::mem::take(&mut self.used_frame);
        self.nesting += 1;
        let (size, kind) = match ty.peeled() {
            Some(peeled) if self.nesting < MAX_NESTING => self.describe(ty, peeled, reach),
            _ => (ty.size().unwrap_or(0), Kind::Opaque),
        };
        self.nesting -= 1;
        let id = self.table.intern(Type {
            name: ty.spelling(self.language),
            aliases: ty.aliases(),
            size,
            kind,
        });
        if !self.used_frame {
            self.table.lowered.insert(key, id);
        }
        self.used_frame |= outer_used_frame;
        id
    }

    /// A pointer that a script made, with `&` or `@cast`.
    pub fn lower_pointer(&mut self, to: TypeDie, reach: Reach) -> TypeId {
        let kind = self.pointer(Some(to), reach);
        self.table
            .synthetic(&format!("{}*", to.spelling(self.language)), 8, kind)
    }

    fn get(&self, id: TypeId) -> &Type {
        self.table.types.get(id)
    }

    fn describe(&mut self, named: TypeDie, ty: TypeDie, reach: Reach) -> (u64, Kind) {
        let size = ty.size().unwrap_or(0);
        let kind = match ty.shape() {
            Shape::Scalar(scalar) => self.scalar(scalar, named, ty, size),
            Shape::Enum => enumeration(ty, size),
            Shape::Pointer { to, is_reference } => self.any_pointer(ty, to, is_reference, reach),
            Shape::Array { of, len } => return self.array(of, len, reach),
            Shape::Dynamic { of } => self.dynamic(ty, of, reach).unwrap_or(Kind::Opaque),
            Shape::Record { .. } => return self.record(ty, reach),
            Shape::Function | Shape::Unknown => Kind::Opaque,
        };
        (size, kind)
    }

    fn scalar(&self, scalar: Scalar, named: TypeDie, ty: TypeDie, size: u64) -> Kind {
        let is_wide_char =
            || ty.name() == "wchar_t" || named.aliases().iter().any(|alias| alias == "wchar_t");
        match scalar {
            _ if size == 0 => layout::named(ty.name().into_owned(), Vec::new()),
            _ if size > 32 => Kind::Opaque,
            Scalar::Float => floating(ty, size).map_or(Kind::Opaque, Kind::Float),
            Scalar::Complex => floating(ty, size / 2).map_or(Kind::Opaque, Kind::Complex),
            Scalar::Char { .. } if size == 1 => Kind::Char,
            Scalar::Rune if size == 1 => Kind::Char,
            Scalar::Rune => Kind::Rune,
            _ if is_wide_char() => Kind::Rune,
            // SystemTap's 0 and 1, which are also C's.
            Scalar::Bool if self.language == Language::C => Kind::Unsigned,
            Scalar::Bool => Kind::Bool,
            Scalar::Integer { signed: true } | Scalar::Char { signed: true } => Kind::Signed,
            Scalar::Integer { signed: false } | Scalar::Char { signed: false } => Kind::Unsigned,
        }
    }

    fn any_pointer(
        &mut self,
        ty: TypeDie,
        to: Option<TypeDie>,
        is_reference: bool,
        reach: Reach,
    ) -> Kind {
        let name = ty.name();
        let is_rust = self.language == Language::Rust;
        match to.map(|to| (to, to.shape())) {
            Some((_, Shape::Function)) => Kind::Function,
            Some((to, _)) if is_rust && name.starts_with("alloc::boxed::Box<") => {
                self.pointer_to(to, reach.contents(), 0, 0)
            }
            Some((to, _)) if self.language == Language::Go && go::is_map(to) => {
                self.pointer_to(to, Some(reach), 0, 0)
            }
            Some((to, _))
                if is_reference
                    || (is_rust && name.starts_with('&'))
                    || self.language == Language::Fortran =>
            {
                self.pointer_to(to, reach.referent(), 0, 0)
            }
            _ => self.pointer(to, reach),
        }
    }

    /// A pointer as C has them.
    fn pointer(&mut self, to: Option<TypeDie>, reach: Reach) -> Kind {
        let Some(to) = to else { return Kind::Address };
        match to.shape() {
            Shape::Scalar(Scalar::Char { .. }) => Kind::CString,
            Shape::Function => Kind::Function,
            _ if !reach.is_top => Kind::Address,
            Shape::Record { .. } => self.pointer_to(to, Some(reach.part()), 0, 0),
            Shape::Pointer { to: Some(text), .. }
                if matches!(text.shape(), Shape::Scalar(Scalar::Char { .. })) =>
            {
                self.run(to, reach.is_vector, reach)
            }
            Shape::Scalar(_) | Shape::Enum | Shape::Pointer { .. } | Shape::Array { .. }
                if reach.is_deep =>
            {
                self.run(to, false, reach)
            }
            _ => Kind::Address,
        }
    }

    fn run(&mut self, item: TypeDie, terminated: bool, reach: Reach) -> Kind {
        let of = self.lower(item, reach.part());
        let (name, size) = (format!("{}[]", self.get(of).name), self.get(of).size);
        Kind::Pointer {
            to: self
                .table
                .synthetic(&name, size, Kind::Run { of, terminated }),
            at: 0,
            skip: 0,
        }
    }

    /// Follows the pointer at offset `at`, if anything of its target is within reach.
    fn pointer_to(&mut self, to: TypeDie, reach: Option<Reach>, at: u64, skip: u64) -> Kind {
        match reach.map(|reach| self.lower(to, reach)) {
            Some(to) if self.get(to).kind != Kind::Opaque => Kind::Pointer { to, at, skip },
            _ => self.address_at(at),
        }
    }

    fn address_at(&mut self, at: u64) -> Kind {
        if at == 0 {
            Kind::Address
        } else {
            Kind::Wrapper {
                of: self.table.synthetic("void*", 8, Kind::Address),
                at,
            }
        }
    }

    fn array(&mut self, item: TypeDie, len: Option<u64>, reach: Reach) -> (u64, Kind) {
        let of = self.lower(item, reach.part());
        let size = self.get(of).size.saturating_mul(len.unwrap_or(0));
        if self.get(of).kind != Kind::Char {
            return (
                size,
                Kind::Array {
                    of,
                    len: len.filter(|&len| len > 0 || self.language != Language::C),
                },
            );
        }
        let binary = item.shape() == Shape::Scalar(Scalar::Char { signed: false })
            && item.peeled().is_some_and(|ty| ty.name() != "char");
        (
            size,
            Kind::Chars {
                open: size == 0 || (size > MAX_CLOSED_CHARS && !binary),
                binary,
            },
        )
    }

    fn dynamic(&mut self, ty: TypeDie, item: Option<TypeDie>, reach: Reach) -> Option<Kind> {
        let of = match item {
            Some(item) => Some(self.lower(item, reach.contents()?)),
            None => None,
        };
        let item_size = of.map_or(1, |of| self.get(of).size);
        let extent = ty.extent(item_size, None).or_else(|| {
            self.used_frame = true;
            ty.extent(item_size, Some(self.frame))
        })?;
        let is_chars =
            of.is_some_and(|of| self.get(of).kind == Kind::Char) && extent.dimensions.len() == 1;
        Some(if is_chars {
            Kind::Chars {
                open: true,
                binary: false,
            }
        } else {
            Kind::Sequence { of, extent }
        })
    }

    fn record(&mut self, ty: TypeDie, reach: Reach) -> (u64, Kind) {
        if let Some(known) = self.declared_only(ty) {
            return known;
        }
        // In C a type that is only declared is opaque on purpose. C++ compilers leave out what another unit has.
        let ty = if self.language == Language::Cpp && reach.levels > 0 {
            self.names.complete(self.module, ty).unwrap_or(ty)
        } else {
            ty
        };
        let known = match self.language {
            Language::Cpp => self.cpp(ty, reach),
            Language::Rust => self.rust(ty, reach),
            Language::Go => self.go(ty, reach),
            Language::C | Language::Fortran => None,
        };
        let kind = known.unwrap_or_else(|| match reach.levels.checked_sub(1) {
            Some(levels) if !ty.is_declaration() => self.plain_record(
                ty,
                Reach {
                    levels,
                    ..reach.part()
                },
            ),
            _ => Kind::Opaque,
        });
        (ty.size().unwrap_or(0), kind)
    }

    /// `reach` is that of the members.
    fn plain_record(&mut self, ty: TypeDie, reach: Reach) -> Kind {
        let is_union = ty.shape() == Shape::Record { is_union: true };
        // Only one member of a union is live, so following the others would chase garbage.
        let reach = if is_union {
            Reach { hops: 0, ..reach }
        } else {
            reach
        };
        let mut members = Vec::new();
        let is_whole = self.add_members(ty, 0, reach, &mut members);
        Kind::Struct {
            members,
            is_union,
            cut: !is_whole,
        }
    }

    /// Its own members first and then those of its bases. Returns whether that is all of them.
    fn add_members(
        &mut self,
        ty: TypeDie,
        start: u64,
        reach: Reach,
        members: &mut Vec<Member>,
    ) -> bool {
        let mut fields = ty.fields();
        fields.retain(|field| {
            !field.name.starts_with("_vptr") && !field.ty.name().starts_with("PhantomData<")
        });
        fields.sort_by_key(|field| field.is_base);
        self.nesting += 1;
        let mut is_whole =
            self.nesting < MAX_NESTING && !ty.is_declaration() && !ty.has_virtual_base();
        for field in fields {
            if members.len() == MAX_MEMBERS || self.nesting >= MAX_NESTING {
                is_whole = false;
                break;
            }
            is_whole &=
                self.add_member(ty, &field, start.wrapping_add(field.offset), reach, members);
        }
        self.nesting -= 1;
        is_whole
    }

    fn add_member(
        &mut self,
        owner: TypeDie,
        field: &Field,
        at: u64,
        reach: Reach,
        members: &mut Vec<Member>,
    ) -> bool {
        let inner = field.ty.peeled().filter(|_| field.name.is_empty());
        match inner.map(|inner| (inner, inner.shape())) {
            None => {
                let is_hidden = members.iter().any(|member| member.name == field.name);
                let name = if is_hidden {
                    format!("{}::{}", owner.name(), field.name)
                } else {
                    field.name.to_string()
                };
                members.push(Member {
                    name,
                    at,
                    ..self.member(field, reach)
                });
            }
            Some((inner, Shape::Record { is_union: true })) => {
                let kind = self.plain_record(inner, reach);
                let ty = self
                    .table
                    .synthetic("union {...}", inner.size().unwrap_or(0), kind);
                members.push(Member {
                    name: String::new(),
                    ty,
                    at,
                    bits: None,
                });
            }
            Some((inner, Shape::Record { .. })) => {
                // A class that extends a container is shown with that container's contents.
                if field.is_base && self.is_standard(inner) {
                    let name = inner
                        .name()
                        .split('<')
                        .next()
                        .unwrap_or_default()
                        .to_owned();
                    let member = Member {
                        name,
                        at,
                        ..self.member(field, reach)
                    };
                    if !matches!(self.get(member.ty).kind, Kind::Opaque | Kind::Struct { .. }) {
                        members.push(member);
                        return true;
                    }
                }
                let inner = self.names.complete(self.module, inner).unwrap_or(inner);
                return self.add_members(inner, at, reach, members);
            }
            // Padding between bit-fields.
            Some(_) => {}
        }
        true
    }

    fn member(&mut self, field: &Field, reach: Reach) -> Member {
        Member {
            name: field.name.to_string(),
            ty: self.lower(field.ty, reach.part()),
            at: field.offset,
            bits: field.bits,
        }
    }
}

fn floating(ty: TypeDie, size: u64) -> Option<Floating> {
    match size {
        2 if ty.name().contains("bf16") => None,
        2 => Some(Floating::HALF),
        4 => Some(Floating::SINGLE),
        8 => Some(Floating::DOUBLE),
        16 if ty.is_x87() => Some(Floating::X87),
        16 => Some(Floating::QUAD),
        _ => None,
    }
}

/// It is one of flags if its enumerators are single bits, or fewer unions of those, and do not just count up.
fn enumeration(ty: TypeDie, size: u64) -> Kind {
    let (signed, mut names) = ty.enumerators();
    let mask = u64::MAX >> (64 - size.clamp(1, 8) * 8);
    names.iter_mut().for_each(|(_, number)| *number &= mask);
    let numbers = || names.iter().map(|&(_, number)| number);
    let bits = numbers()
        .filter(|number| number.is_power_of_two())
        .fold(0, |all, bit| all | bit);
    let unions = numbers().filter(|number| number.count_ones() > 1).count();
    let counts_up = unions > 0
        && numbers()
            .max()
            .is_some_and(|highest| highest <= names.len() as u64);
    let is_mostly_bits = bits.count_ones() as usize >= unions.max(2);
    let flags = is_mostly_bits && !counts_up && numbers().all(|number| number & !bits == 0);
    Kind::Enum {
        signed,
        flags,
        names,
    }
}
