//! Go's strings, slices and, up to Go 1.23, maps.

use super::layout::{CollectionLayout, LibraryLayout, NestedMember, SequenceLength};
use crate::dwarf::{TypeDie, TypeShape};
use crate::vars::value::walk::{BucketTable, Walk};

/// A map is a pointer to such a table.
pub fn is_map_table(ty: TypeDie) -> bool {
    ty.name().starts_with("hash<")
}

pub fn layout(ty: TypeDie) -> Option<LibraryLayout> {
    let whole = NestedMember::whole(ty);
    if is_map_table(ty) {
        return map(whole);
    }
    let names: Vec<_> = ty.fields().into_iter().map(|field| field.name).collect();
    if names == ["str", "len"] {
        return Some(LibraryLayout::Text {
            data: whole.find("str")?.word(),
            len: whole.find("len")?.word(),
        });
    }
    if names == ["array", "len", "cap"] {
        let data = whole.find("array")?;
        let len = SequenceLength::Items(whole.find("len")?.word());
        return Some(LibraryLayout::Sequence {
            item: data.pointee()?,
            data: data.word(),
            len,
        });
    }
    None
}

fn map(table: NestedMember) -> Option<LibraryLayout> {
    let first = table.find("buckets")?;
    let bucket = NestedMember::whole(first.pointee()?);
    let keys = bucket.find("keys")?;
    let values = bucket.find("values")?;
    Some(LibraryLayout::Collection(CollectionLayout {
        key: item_of(keys.ty)?,
        value: Some(item_of(values.ty)?),
        len: Some(table.find("count")?.word()),
        ordered: false,
        walk: Walk::Buckets(BucketTable {
            first: first.word(),
            log_count: table.find("B")?.number()?,
            size: bucket.ty.size()?,
            keys: keys.at,
            values: values.at,
            overflow: bucket.find("overflow")?.at,
        }),
    }))
}

fn item_of(array: TypeDie) -> Option<TypeDie> {
    match array.shape() {
        TypeShape::Array { of, .. } => Some(of),
        _ => None,
    }
}
