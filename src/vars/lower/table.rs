//! The stored types that one planner has made, each of them once.

use super::reach::Reach;
use crate::dwarf::{Language, TypeDie};
use crate::vars::value::types::{Type, TypeId, TypeKind, Types};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct TypeTable {
    pub types: Types,
    ids: FxHashMap<Type, TypeId>,
    /// What source types have become. One that depends on a place is not here.
    pub(super) lowered: FxHashMap<(TypeDie, Reach, Language), TypeId>,
}

impl TypeTable {
    /// The id of this type, which is added if no equal one is there.
    pub fn intern(&mut self, ty: Type) -> TypeId {
        if let Some(&id) = self.ids.get(&ty) {
            return id;
        }
        let id = self.types.push(ty.clone());
        self.ids.insert(ty, id);
        id
    }

    /// The same for a type that no source names.
    pub fn synthetic(&mut self, name: &str, size: u64, kind: TypeKind) -> TypeId {
        self.intern(Type {
            name: name.to_owned(),
            aliases: Vec::new(),
            size,
            kind,
        })
    }
}
