//! Go's strings, slices and, up to Go 1.23, maps.

use super::layout::{Found, text};
use super::{Lowering, Reach};
use crate::dwarf::{Shape, TypeDie};
use crate::vars::value::types::{Buckets, Kind, Walk};

/// A map is a pointer to this.
pub(super) fn is_map(table: TypeDie) -> bool {
    table.name().starts_with("hash<")
}

impl Lowering<'_> {
    pub(super) fn go(&mut self, ty: TypeDie, reach: Reach) -> Option<Kind> {
        let whole = Found::whole(ty);
        if is_map(ty) {
            return self.map(whole, reach);
        }
        match ty
            .fields()
            .iter()
            .map(|field| &*field.name)
            .collect::<Vec<_>>()[..]
        {
            ["str", "len"] => Some(text(whole.find("str")?.word(), whole.find("len")?.word())),
            ["array", "len", "cap"] => {
                let (data, len) = (whole.find("array")?, whole.find("len")?);
                Some(self.sequence(data.pointee()?, data.word(), |_| len.word(), reach))
            }
            _ => None,
        }
    }

    fn map(&mut self, table: Found, reach: Reach) -> Option<Kind> {
        let first = table.find("buckets")?;
        let bucket = Found::whole(first.pointee()?);
        let (keys, values) = (bucket.find("keys")?, bucket.find("values")?);
        let (Shape::Array { of: key, .. }, Shape::Array { of: value, .. }) =
            (keys.ty.shape(), values.ty.shape())
        else {
            return None;
        };
        let buckets = Buckets {
            first: first.word(),
            log_count: table.find("B")?.number()?,
            size: bucket.ty.size()?,
            keys: keys.at,
            values: values.at,
            overflow: bucket.find("overflow")?.at,
        };
        Some(self.collection(
            (key, Some(value)),
            table.find("count")?.word(),
            false,
            Walk::Buckets(buckets),
            reach,
        ))
    }
}
