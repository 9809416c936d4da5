//! Turns a source type into a stored type, which says what is shown of it within a given reach.

use super::layout::{
    CollectionLayout, LibraryLayout, MAX_MEMBERS, NamedMember, SequenceLength, stem,
};
use super::reach::Reach;
use super::scalar::{enum_kind, scalar_kind};
use super::table::TypeTable;
use super::{cpp, go, rust};
use crate::dwarf::{
    ArrayExtent, DataMember, Language, Module, NameIndex, Operator, PlaceFrame, ScalarEncoding,
    Term, TypeDie, TypeShape, array_extent,
};
use crate::vars::value::types::{Collection, Member, Type, TypeId, TypeKind, UNKNOWN_LEN, Variant};

/// Wrappers, arrays and bases cost no level, and in damaged debug info they can contain themselves.
const MAX_NESTING: u32 = 28;
/// A longer array of characters is read as a string, which keeps a digest of all of it.
const MAX_CLOSED_CHARS: u64 = 256;

pub struct Lowering<'a> {
    table: &'a mut TypeTable,
    names: &'a mut NameIndex,
    /// Where the definitions of declared types are looked for.
    module: &'a Module,
    language: Language,
    /// The bounds of a variable-length array are found through it.
    frame: &'a PlaceFrame<'a>,
    /// Whether the type in hand has such bounds, and so holds for this place only.
    used_frame: bool,
    nesting: u32,
}

impl<'a> Lowering<'a> {
    pub fn new(
        table: &'a mut TypeTable,
        names: &'a mut NameIndex,
        module: &'a Module,
        frame: &'a PlaceFrame<'a>,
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
        let (size, kind) = self.size_and_kind(ty, reach);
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

    /// The type of a pointer that a script made, with `&` or `@cast`.
    pub fn lower_pointer(&mut self, to: TypeDie, reach: Reach) -> TypeId {
        let kind = self.c_pointer(to, reach);
        self.table
            .synthetic(&format!("{}*", to.spelling(self.language)), 8, kind)
    }

    fn get(&self, id: TypeId) -> &Type {
        self.table.types.get(id)
    }

    fn size_and_kind(&mut self, declared: TypeDie, reach: Reach) -> (u64, TypeKind) {
        let size = declared.size().unwrap_or(0);
        let Some(ty) = declared.peeled() else {
            return (size, TypeKind::Opaque);
        };
        let kind = match ty.shape() {
            _ if self.nesting >= MAX_NESTING => TypeKind::Opaque,
            TypeShape::Scalar(encoding) => scalar_kind(encoding, declared, self.language),
            TypeShape::Enum => enum_kind(ty),
            TypeShape::Pointer { to: None, .. } => TypeKind::Address,
            TypeShape::Pointer {
                to: Some(to),
                is_reference,
            } => self.pointer(ty, to, is_reference, reach),
            TypeShape::Array { of, len } => return self.array(of, len, reach),
            TypeShape::Dynamic { of } => self
                .dynamic_array(ty, of, reach)
                .unwrap_or(TypeKind::Opaque),
            TypeShape::Record { .. } => return self.record(ty, reach),
            TypeShape::Function | TypeShape::Unknown => TypeKind::Opaque,
        };
        (size, kind)
    }

    fn pointer(&mut self, ty: TypeDie, to: TypeDie, is_reference: bool, reach: Reach) -> TypeKind {
        if to.shape() == TypeShape::Function {
            return TypeKind::Function;
        }
        let name = ty.name();
        let target_reach = match self.language {
            Language::Rust if name.starts_with("alloc::boxed::Box<") => reach.contents(),
            Language::Rust if name.starts_with('&') => reach.referent(),
            Language::Go if go::is_map_table(to) => Some(reach),
            Language::Fortran => reach.referent(),
            _ if is_reference => reach.referent(),
            _ => return self.c_pointer(to, reach),
        };
        self.followed_pointer(to, target_reach, 0, 0)
    }

    /// A pointer as C has them, which may be null, dangling, or the start of an array.
    fn c_pointer(&mut self, to: TypeDie, reach: Reach) -> TypeKind {
        let is_char =
            |ty: TypeDie| matches!(ty.shape(), TypeShape::Scalar(ScalarEncoding::Char { .. }));
        match to.shape() {
            _ if is_char(to) => TypeKind::CString,
            TypeShape::Function => TypeKind::Function,
            _ if !reach.is_variable => TypeKind::Address,
            TypeShape::Record { .. } => self.followed_pointer(to, Some(reach.part()), 0, 0),
            TypeShape::Pointer { to: Some(text), .. } if is_char(text) => {
                self.pointer_to_run(to, reach.is_vector, reach)
            }
            TypeShape::Scalar(_)
            | TypeShape::Enum
            | TypeShape::Pointer { .. }
            | TypeShape::Array { .. }
                if reach.is_deep =>
            {
                self.pointer_to_run(to, false, reach)
            }
            _ => TypeKind::Address,
        }
    }

    /// A pointer to an unknown number of items.
    fn pointer_to_run(&mut self, item: TypeDie, terminated: bool, reach: Reach) -> TypeKind {
        let of = self.lower(item, reach.part());
        let name = format!("{}[]", self.get(of).name);
        let to = self
            .table
            .synthetic(&name, self.get(of).size, TypeKind::Run { of, terminated });
        TypeKind::Pointer { to, at: 0, skip: 0 }
    }

    /// Follows the pointer at offset `at`, if anything of its target is within reach.
    fn followed_pointer(
        &mut self,
        to: TypeDie,
        reach: Option<Reach>,
        at: u64,
        skip: u64,
    ) -> TypeKind {
        match reach.map(|reach| self.lower(to, reach)) {
            Some(to) if self.get(to).kind != TypeKind::Opaque => TypeKind::Pointer { to, at, skip },
            _ => self.address_at(at),
        }
    }

    fn address_at(&mut self, at: u64) -> TypeKind {
        if at == 0 {
            return TypeKind::Address;
        }
        TypeKind::Wrapper {
            of: self.table.synthetic("void*", 8, TypeKind::Address),
            at,
        }
    }

    fn array(&mut self, item: TypeDie, len: Option<u64>, reach: Reach) -> (u64, TypeKind) {
        let of = self.lower(item, reach.part());
        let size = self.get(of).size.saturating_mul(len.unwrap_or(0));
        if self.get(of).kind != TypeKind::Char {
            // In GNU C, a length of 0 is the old way to declare a flexible array.
            let is_flexible = len == Some(0) && self.language == Language::C;
            return (
                size,
                TypeKind::Array {
                    of,
                    len: if is_flexible { None } else { len },
                },
            );
        }
        // Under `-funsigned-char` a plain `char` is unsigned too, but is still meant as text.
        let binary = item.shape() == TypeShape::Scalar(ScalarEncoding::Char { signed: false })
            && item.peeled().is_some_and(|ty| ty.name() != "char");
        let open = size == 0 || (size > MAX_CLOSED_CHARS && !binary);
        (size, TypeKind::Chars { open, binary })
    }

    /// `item` is `None` for a Fortran string.
    fn dynamic_array(
        &mut self,
        ty: TypeDie,
        item: Option<TypeDie>,
        reach: Reach,
    ) -> Option<TypeKind> {
        let of = match item {
            Some(item) => Some(self.lower(item, reach.contents()?)),
            None => None,
        };
        let item_size = of.map_or(1, |of| self.get(of).size);
        let extent = match array_extent(ty, item_size, &PlaceFrame::global(self.frame.module)) {
            Some(extent) => extent,
            None => {
                self.used_frame = true;
                array_extent(ty, item_size, self.frame)?
            }
        };
        let has_chars = of.is_some_and(|of| self.get(of).kind == TypeKind::Char);
        if has_chars && extent.dimensions.len() == 1 {
            return Some(TypeKind::Chars {
                open: true,
                binary: false,
            });
        }
        Some(TypeKind::Sequence { of, extent })
    }

    fn record(&mut self, mut ty: TypeDie, reach: Reach) -> (u64, TypeKind) {
        if let Some((size, layout)) = cpp::narrow_string(ty) {
            return (size, self.library_type(ty, layout, reach));
        }
        // In C a type that is only declared is opaque on purpose. C++ compilers leave out what another
        // unit has.
        if self.language == Language::Cpp && reach.levels > 0 {
            ty = self.names.complete(self.module, ty).unwrap_or(ty);
        }
        let layout = match self.language {
            Language::Cpp => cpp::layout(ty, &mut |ty| self.names.complete(self.module, ty)),
            Language::Rust => rust::layout(ty),
            Language::Go => go::layout(ty),
            Language::C | Language::Fortran => None,
        };
        let kind = match (layout, reach.members()) {
            (Some(layout), _) => self.library_type(ty, layout, reach),
            (None, Some(reach)) if !ty.is_declaration() => self.plain_record(ty, reach),
            (None, _) => TypeKind::Opaque,
        };
        (ty.size().unwrap_or(0), kind)
    }

    fn library_type(&mut self, ty: TypeDie, layout: LibraryLayout, reach: Reach) -> TypeKind {
        match layout {
            LibraryLayout::Text { data, len } => TypeKind::Sequence {
                of: None,
                extent: ArrayExtent::contiguous(data, len, 1),
            },
            LibraryLayout::CString { at } => TypeKind::Wrapper {
                of: self.table.synthetic("*const c_char", 8, TypeKind::CString),
                at,
            },
            LibraryLayout::Sequence { item, data, len } => self
                .sequence(item, data, len, reach)
                .unwrap_or(TypeKind::Opaque),
            LibraryLayout::Bits { data, len } => TypeKind::Bits {
                of: self.table.synthetic("bool", 1, TypeKind::Bool),
                data,
                len,
            },
            LibraryLayout::Collection(layout) => {
                self.collection(layout, reach).unwrap_or(TypeKind::Opaque)
            }
            LibraryLayout::Wrapper(inner) => TypeKind::Wrapper {
                of: self.lower(inner.ty, reach),
                at: inner.at,
            },
            LibraryLayout::Owner { of, at, skip } => {
                self.followed_pointer(of, reach.contents(), at, skip)
            }
            LibraryLayout::Address { at } => self.address_at(at),
            LibraryLayout::OpenStruct => self.plain_record(ty, reach.part()),
            LibraryLayout::Tuple(members) => TypeKind::Struct {
                members: self.named_members(members, reach),
                is_union: false,
                cut: false,
            },
            LibraryLayout::Variants { tag, variants } => {
                let variants = variants.into_iter().map(|variant| Variant {
                    tag: variant.tag,
                    name: variant.name,
                    members: self.named_members(variant.members, reach),
                });
                TypeKind::Variants {
                    tag,
                    variants: variants.collect(),
                }
            }
        }
    }

    /// `None` if its items are out of reach, or if their size is not known.
    fn sequence(
        &mut self,
        item: TypeDie,
        data: Term,
        len: SequenceLength,
        reach: Reach,
    ) -> Option<TypeKind> {
        let of = self.lower(item, reach.contents()?);
        let size = self.get(of).size;
        if size == 0 && item.size() != Some(0) {
            return None;
        }
        let len = match len {
            SequenceLength::Items(count) => count,
            SequenceLength::Bytes(bytes) => bytes.word(Operator::Div, Term::Const(size)),
        };
        Some(TypeKind::Sequence {
            of: Some(of),
            extent: ArrayExtent::contiguous(data, len, size),
        })
    }

    fn collection(&mut self, layout: CollectionLayout, reach: Reach) -> Option<TypeKind> {
        let reach = reach.contents()?;
        Some(TypeKind::Collection(Collection {
            len: layout.len.unwrap_or(Term::Const(UNKNOWN_LEN)),
            key: self.lower(layout.key, reach),
            value: layout.value.map(|value| self.lower(value, reach)),
            ordered: layout.ordered,
            walk: Some(layout.walk),
        }))
    }

    fn named_members(&mut self, members: Vec<NamedMember>, reach: Reach) -> Vec<Member> {
        let lowered = members
            .into_iter()
            .map(|NamedMember { name, member }| Member {
                name: name.into(),
                ty: self.lower(member.ty, reach.part()),
                at: member.at,
                bits: None,
            });
        lowered.collect()
    }

    /// `reach` is that of the members.
    fn plain_record(&mut self, ty: TypeDie, reach: Reach) -> TypeKind {
        let is_union = ty.shape() == TypeShape::Record { is_union: true };
        let reach = if is_union {
            reach.within_union()
        } else {
            reach
        };
        let mut shown = ShownMembers::default();
        self.add_members(ty, 0, reach, &mut shown);
        TypeKind::Struct {
            members: shown.members,
            is_union,
            cut: shown.some_are_left_out,
        }
    }

    /// Adds its own members, and then those of its bases. The record lies `start` bytes into the object.
    fn add_members(&mut self, record: TypeDie, start: u64, reach: Reach, shown: &mut ShownMembers) {
        let mut fields = record.fields();
        fields.retain(|field| {
            !field.name.starts_with("_vptr") && !field.ty.name().starts_with("PhantomData<")
        });
        fields.sort_by_key(|field| field.is_base);
        if record.is_declaration() || record.has_virtual_base() {
            shown.some_are_left_out = true;
        }
        self.nesting += 1;
        for field in fields {
            if shown.members.len() == MAX_MEMBERS || self.nesting >= MAX_NESTING {
                shown.some_are_left_out = true;
                break;
            }
            let at = start.wrapping_add(field.offset);
            if field.name.is_empty() {
                self.add_unnamed_member(&field, at, reach, shown);
                continue;
            }
            let is_hidden = shown
                .members
                .iter()
                .any(|member| *member.name == *field.name);
            let name = if is_hidden {
                format!("{}::{}", record.name(), field.name)
            } else {
                field.name.to_string()
            };
            shown.members.push(Member {
                name: name.into(),
                ty: self.lower(field.ty, reach.part()),
                at,
                bits: field.bits,
            });
        }
        self.nesting -= 1;
    }

    /// A base, an anonymous struct or union, or padding between bit-fields.
    fn add_unnamed_member(
        &mut self,
        field: &DataMember,
        at: u64,
        reach: Reach,
        shown: &mut ShownMembers,
    ) {
        let Some(inner) = field.ty.peeled() else {
            return;
        };
        let TypeShape::Record { is_union } = inner.shape() else {
            return;
        };
        if is_union {
            let kind = self.plain_record(inner, reach);
            let ty = self
                .table
                .synthetic("union {...}", inner.size().unwrap_or(0), kind);
            shown.members.push(Member {
                name: "".into(),
                ty,
                at,
                bits: None,
            });
            return;
        }
        // A class that extends a container is shown with that container's contents.
        if field.is_base && cpp::is_standard(inner) {
            let ty = self.lower(field.ty, reach.part());
            if !matches!(
                self.get(ty).kind,
                TypeKind::Opaque | TypeKind::Struct { .. }
            ) {
                shown.members.push(Member {
                    name: stem(&inner.name()).into(),
                    ty,
                    at,
                    bits: None,
                });
                return;
            }
        }
        let defined = self.names.complete(self.module, inner).unwrap_or(inner);
        self.add_members(defined, at, reach, shown);
    }
}

#[derive(Default)]
struct ShownMembers {
    members: Vec<Member>,
    some_are_left_out: bool,
}
