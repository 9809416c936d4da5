//! C's types: those that a program declares, and the kernel's, which are taken in as they are needed.

use crate::kernel::{Btf, BtfId, BtfTag, BtfType};
use crate::script::dtrace::{DatumKind, LayoutKind, LayoutMember, ValueLayout};
use rustc_hash::FxHashMap;
use std::rc::Rc;

pub const POINTER_BYTES: u8 = size_of::<u64>() as u8;

/// How deep types may lie within each other. All that walks a type recurses.
pub const MAX_TYPE_DEPTH: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CTypeId(usize);

#[derive(Clone)]
pub enum CType {
    Void,
    Integer {
        size: u8,
        signed: bool,
    },
    Enum {
        size: u8,
        signed: bool,
        values: Rc<[(Rc<str>, i64)]>,
    },
    Float {
        size: u8,
    },
    Pointer(CTypeId),
    /// A `len` of 0 is an array whose length is not known.
    Array {
        element: CTypeId,
        len: u64,
    },
    /// A structure or a union. `None` while it is only declared.
    Record(Option<RecordBody>),
    Typedef(CTypeId),
    Function,
    String,
    Stack,
    Symbol,
}

#[derive(Clone)]
pub struct RecordBody {
    pub size: u64,
    pub alignment: u64,
    pub members: MemberList,
}

#[derive(Clone)]
pub enum MemberList {
    Known(Rc<[CMember]>),
    /// Taking in one of the kernel's structures with all its members would take in most of the others.
    InKernel(BtfId),
}

/// The members of an unnamed structure or union are listed as those of the outer one.
#[derive(Clone)]
pub struct CMember {
    pub name: Rc<str>,
    pub ty: CTypeId,
    pub bit_offset: u64,
    /// The width of a bit-field, or 0.
    pub bits: u32,
}

struct Entry {
    ty: CType,
    /// Empty for a pointer and an array, whose names are made when they are needed.
    name: Rc<str>,
    /// How many types lie within it, along the longest path.
    depth: usize,
}

pub struct CTypes {
    entries: Vec<Entry>,
    names: FxHashMap<(BtfTag, Rc<str>), CTypeId>,
    pointers: FxHashMap<CTypeId, CTypeId>,
    of_kernel: FxHashMap<BtfId, CTypeId>,
    string_size: u64,
}

/// C's own types, which are the first entries. The constants below are positions in this list.
const BUILT_IN: [(&str, CType); 18] = [
    ("void", CType::Void),
    ("string", CType::String),
    ("stack", CType::Stack),
    ("symbol", CType::Symbol),
    (
        "char",
        CType::Integer {
            size: 1,
            signed: true,
        },
    ),
    (
        "int",
        CType::Integer {
            size: 4,
            signed: true,
        },
    ),
    (
        "unsigned int",
        CType::Integer {
            size: 4,
            signed: false,
        },
    ),
    (
        "long",
        CType::Integer {
            size: 8,
            signed: true,
        },
    ),
    (
        "unsigned long",
        CType::Integer {
            size: 8,
            signed: false,
        },
    ),
    (
        "signed char",
        CType::Integer {
            size: 1,
            signed: true,
        },
    ),
    (
        "unsigned char",
        CType::Integer {
            size: 1,
            signed: false,
        },
    ),
    (
        "short",
        CType::Integer {
            size: 2,
            signed: true,
        },
    ),
    (
        "unsigned short",
        CType::Integer {
            size: 2,
            signed: false,
        },
    ),
    (
        "long long",
        CType::Integer {
            size: 8,
            signed: true,
        },
    ),
    (
        "unsigned long long",
        CType::Integer {
            size: 8,
            signed: false,
        },
    ),
    ("float", CType::Float { size: 4 }),
    ("double", CType::Float { size: 8 }),
    ("long double", CType::Float { size: 16 }),
];

impl CTypeId {
    pub const VOID: CTypeId = CTypeId(0);
    pub const STRING: CTypeId = CTypeId(1);
    pub const CHAR: CTypeId = CTypeId(4);
    pub const INT: CTypeId = CTypeId(5);
    pub const UNSIGNED_INT: CTypeId = CTypeId(6);
    pub const LONG: CTypeId = CTypeId(7);
    pub const UNSIGNED_LONG: CTypeId = CTypeId(8);
}

impl CTypes {
    pub fn new(string_size: usize) -> CTypes {
        let mut types = CTypes {
            entries: Vec::new(),
            names: FxHashMap::default(),
            pointers: FxHashMap::default(),
            of_kernel: FxHashMap::default(),
            string_size: string_size as u64,
        };
        for (name, ty) in BUILT_IN {
            let id = types.add(name, ty);
            types.set_name(BtfTag::Plain, name, id);
        }
        types
    }

    pub fn add(&mut self, name: &str, ty: CType) -> CTypeId {
        self.entries.push(Entry {
            ty: CType::Void,
            name: name.into(),
            depth: 0,
        });
        let id = CTypeId(self.entries.len() - 1);
        self.define(id, ty);
        id
    }

    /// Says what a type is that was only declared.
    pub fn define(&mut self, id: CTypeId, ty: CType) {
        let inner_depth = match &ty {
            CType::Pointer(inner) | CType::Typedef(inner) | CType::Array { element: inner, .. } => {
                self.depth(*inner)
            }
            CType::Record(Some(RecordBody {
                members: MemberList::Known(members),
                ..
            })) => members
                .iter()
                .map(|member| self.depth(member.ty))
                .max()
                .unwrap_or(0),
            _ => 0,
        };
        self.entries[id.0].ty = ty;
        self.entries[id.0].depth = inner_depth + 1;
    }

    pub fn depth(&self, id: CTypeId) -> usize {
        self.entries[id.0].depth
    }

    pub fn set_name(&mut self, tag: BtfTag, name: &str, id: CTypeId) {
        self.names.insert((tag, name.into()), id);
    }

    /// The type that the program or the prelude has given this name.
    pub fn declared(&self, tag: BtfTag, name: &str) -> Option<CTypeId> {
        self.names.get(&(tag, name.into())).copied()
    }

    /// The same, or else the kernel's type of this name.
    pub fn named(&mut self, tag: BtfTag, name: &str) -> Option<CTypeId> {
        if let Some(id) = self.declared(tag, name) {
            return Some(id);
        }
        let id = Btf::of_this_kernel().ok()?.named(tag, name)?;
        Some(self.take_in(id))
    }

    /// A type as the signature of a built-in writes it, such as `struct in6_addr *`.
    pub fn of_signature(&mut self, text: &str) -> CTypeId {
        if let Some(target) = text.strip_suffix(" *") {
            let target = self.of_signature(target);
            return self.pointer_to(target);
        }
        let found = match text.strip_prefix("struct ") {
            Some(tag) => self.named(BtfTag::Struct, tag),
            None => self.declared(BtfTag::Plain, text),
        };
        found.unwrap_or(CTypeId::VOID)
    }

    pub fn pointer_to(&mut self, target: CTypeId) -> CTypeId {
        if let Some(&known) = self.pointers.get(&target) {
            return known;
        }
        let pointer = self.add("", CType::Pointer(target));
        self.pointers.insert(target, pointer);
        pointer
    }

    /// One of the kernel's types, whose BTF has been read.
    pub fn take_in(&mut self, id: BtfId) -> CTypeId {
        let Ok(kernel) = Btf::of_this_kernel() else {
            return CTypeId::VOID;
        };
        let id = kernel.unqualified(id);
        if let Some(&known) = self.of_kernel.get(&id) {
            return known;
        }
        // This ends the recursion for a damaged type that names itself.
        self.of_kernel.insert(id, CTypeId::VOID);
        let ty = match kernel.get(id) {
            BtfType::Void | BtfType::Unknown => return CTypeId::VOID,
            // The kernel's `char` has no sign, and is a character all the same.
            BtfType::Integer { name: "char", .. } => CType::Typedef(CTypeId::CHAR),
            BtfType::Integer { size, signed, .. } => CType::Integer {
                size: size as u8,
                signed,
            },
            BtfType::Enum { size, signed, .. } => {
                let values = kernel
                    .enumerators(id)
                    .into_iter()
                    .map(|(name, value)| (name.into(), value));
                CType::Enum {
                    size: size as u8,
                    signed,
                    values: values.collect(),
                }
            }
            BtfType::Pointer(target) => CType::Pointer(self.take_in(target)),
            BtfType::Array { element, len } => CType::Array {
                element: self.take_in(element),
                len: len.into(),
            },
            BtfType::Record { size, .. } => CType::Record(size.map(|size| RecordBody {
                size: size.into(),
                // BTF does not tell, and a size is a multiple of the alignment.
                alignment: 1 << size.trailing_zeros().min(POINTER_BYTES.ilog2()),
                members: MemberList::InKernel(id),
            })),
            BtfType::Typedef { target, .. } => CType::Typedef(self.take_in(target)),
            BtfType::Function => CType::Function,
        };
        let name = match ty {
            CType::Pointer(_) | CType::Array { .. } => String::new(),
            _ => kernel.spell(id).trim_end().to_owned(),
        };
        let taken = self.add(&name, ty);
        self.of_kernel.insert(id, taken);
        taken
    }

    /// The type without its typedefs.
    pub fn underlying(&self, mut id: CTypeId) -> CTypeId {
        while let CType::Typedef(target) = self.entries[id.0].ty {
            id = target;
        }
        id
    }

    /// What a type is once its typedefs are followed.
    pub fn get(&self, id: CTypeId) -> &CType {
        &self.entries[self.underlying(id).0].ty
    }

    /// As C writes it.
    pub fn spell(&self, id: CTypeId) -> String {
        match self.entries[id.0].ty {
            CType::Pointer(target) => (self.spell(target) + " *").replace("* *", "**"),
            CType::Array { element, len } => format!("{} [{len}]", self.spell(element)),
            _ => self.entries[id.0].name.to_string(),
        }
    }

    /// `None` for a type that has no size, such as `void`.
    pub fn size(&self, id: CTypeId) -> Option<u64> {
        match self.get(id) {
            CType::Integer { size, .. } | CType::Enum { size, .. } | CType::Float { size } => {
                Some((*size).into())
            }
            CType::Pointer(_) => Some(POINTER_BYTES.into()),
            CType::Array { element, len } => self.size(*element)?.checked_mul(*len),
            CType::Record(body) => Some(body.as_ref()?.size),
            CType::String => Some(self.string_size),
            _ => None,
        }
    }

    pub fn alignment(&self, id: CTypeId) -> u64 {
        match self.get(id) {
            CType::Array { element, .. } => self.alignment(*element),
            CType::Record(Some(body)) => body.alignment,
            CType::String => 1,
            _ => self.size(id).unwrap_or(1),
        }
    }

    /// `None` unless it is a structure or a union that is defined.
    pub fn members(&mut self, id: CTypeId) -> Option<Rc<[CMember]>> {
        let CType::Record(Some(body)) = self.get(id).clone() else {
            return None;
        };
        let kernel_id = match body.members {
            MemberList::Known(members) => return Some(members),
            MemberList::InKernel(kernel_id) => kernel_id,
        };
        let mut members = Vec::new();
        for member in Btf::of_this_kernel().ok()?.visible_members(kernel_id) {
            let ty = self.take_in(member.ty);
            members.push(CMember {
                name: member.name.into(),
                ty,
                bit_offset: member.bit_offset.into(),
                bits: member.bits,
            });
        }
        let members: Rc<[CMember]> = members.into();
        let known = RecordBody {
            members: MemberList::Known(members.clone()),
            ..body
        };
        let id = self.underlying(id);
        self.entries[id.0].ty = CType::Record(Some(known));
        Some(members)
    }

    /// The size and the sign of an integer or an enum that fits in a number.
    pub fn integer(&self, id: CTypeId) -> Option<(u8, bool)> {
        match *self.get(id) {
            CType::Integer {
                size: size @ 1..=8,
                signed,
            }
            | CType::Enum {
                size: size @ 1..=8,
                signed,
                ..
            } => Some((size, signed)),
            _ => None,
        }
    }

    /// The same, or those of a pointer.
    pub fn scalar(&self, id: CTypeId) -> Option<(u8, bool)> {
        match self.get(id) {
            CType::Pointer(_) => Some((POINTER_BYTES, false)),
            _ => self.integer(id),
        }
    }

    /// What a pointer points to, or an array holds.
    pub fn pointee(&self, id: CTypeId) -> Option<CTypeId> {
        match *self.get(id) {
            CType::Pointer(inner) | CType::Array { element: inner, .. } => Some(inner),
            _ => None,
        }
    }

    pub fn is_string(&self, id: CTypeId) -> bool {
        matches!(self.get(id), CType::String)
    }

    pub fn is_array(&self, id: CTypeId) -> bool {
        matches!(self.get(id), CType::Array { .. })
    }

    pub fn is_record(&self, id: CTypeId) -> bool {
        matches!(self.get(id), CType::Record(_))
    }

    pub fn is_void(&self, id: CTypeId) -> bool {
        matches!(self.get(id), CType::Void)
    }

    /// Whether it is a pointer to `char`, or an array of it.
    pub fn holds_characters(&self, id: CTypeId) -> bool {
        self.pointee(id)
            .is_some_and(|inner| self.underlying(inner) == CTypeId::CHAR)
    }

    /// Whether two types are the same but for their names.
    pub fn are_same(&self, one: CTypeId, other: CTypeId) -> bool {
        match (self.get(one), self.get(other)) {
            _ if self.underlying(one) == self.underlying(other) => true,
            (CType::Pointer(one), CType::Pointer(other)) => self.are_same(*one, *other),
            (
                CType::Array { element, len },
                CType::Array {
                    element: other,
                    len: other_len,
                },
            ) => len == other_len && self.are_same(*element, *other),
            (CType::Function, CType::Function) => true,
            _ => self.integer(one).is_some() && self.integer(one) == self.integer(other),
        }
    }

    /// `None` for a type whose values cannot be printed.
    pub fn datum_kind(&self, id: CTypeId) -> Option<DatumKind> {
        match *self.get(id) {
            CType::String => Some(DatumKind::String),
            CType::Stack => Some(DatumKind::Stack),
            CType::Symbol => Some(DatumKind::Symbol),
            CType::Float { size: size @ 1..=8 } => Some(DatumKind::Float { size }),
            CType::Record(Some(_)) | CType::Array { .. } => Some(DatumKind::Bytes),
            _ => self
                .scalar(id)
                .map(|(size, signed)| DatumKind::Integer { size, signed }),
        }
    }

    /// For `print()`. `made` has the layouts so far, since a type can hold another many times over.
    pub fn layout(
        &mut self,
        id: CTypeId,
        made: &mut FxHashMap<CTypeId, Rc<ValueLayout>>,
    ) -> Rc<ValueLayout> {
        if let Some(known) = made.get(&id) {
            return known.clone();
        }
        let kind = match self.get(id).clone() {
            CType::Integer { .. } if self.underlying(id) == CTypeId::CHAR => LayoutKind::Character,
            CType::Integer { signed, .. } => LayoutKind::Integer { signed },
            CType::Enum { values, .. } => LayoutKind::Enum(values.to_vec()),
            CType::Array { element, .. } => LayoutKind::Array(self.layout(element, made)),
            CType::String => LayoutKind::Array(self.layout(CTypeId::CHAR, made)),
            CType::Record(_) => {
                let mut members = Vec::new();
                for member in self.members(id).unwrap_or_default().iter() {
                    members.push(LayoutMember {
                        name: member.name.clone(),
                        bit_offset: member.bit_offset as usize,
                        bits: member.bits as usize,
                        layout: self.layout(member.ty, made),
                    });
                }
                LayoutKind::Record(members)
            }
            _ => LayoutKind::Address,
        };
        let size = self.size(id).unwrap_or(0) as usize;
        let layout = Rc::new(ValueLayout {
            type_name: self.spell(id),
            size,
            kind,
        });
        made.insert(id, layout.clone());
        layout
    }
}
