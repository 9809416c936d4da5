//! The part of a value that a path such as `->peer.port` or `[3]` names.

use super::tree::{Data, Value};

pub struct NamedPart<'v> {
    pub value: &'v Value,
    /// The address in the last pointer that was followed to reach it.
    pub behind: Option<u64>,
}

impl Value {
    /// `path` is what follows the variable's name. Pointers are followed wherever a member or an item
    /// is asked for, so `.` and `->` mean the same. `None` if the value has no such part.
    pub fn part(&self, mut path: &str) -> Option<NamedPart<'_>> {
        let (mut value, mut behind) = (self, None);
        while !path.is_empty() {
            while let Data::Pointer {
                addr,
                target: Some(target),
            } = &value.data
            {
                (value, behind) = (target, Some(*addr));
            }
            if let Some(rest) = path.strip_prefix('[') {
                let key;
                (key, path) = rest.split_once(']')?;
                value = value.item(key)?;
            } else {
                let rest = path.strip_prefix("->").or(path.strip_prefix('.'))?;
                let name;
                (name, path) = rest.split_at(rest.find(['.', '-', '[']).unwrap_or(rest.len()));
                value = value.member(name)?;
            }
        }
        Some(NamedPart { value, behind })
    }

    fn member(&self, name: &str) -> Option<&Value> {
        let Data::Struct { fields, .. } = &self.data else {
            // Lua writes a table's entries as members.
            return self.item(name);
        };
        let named = fields.iter().find(|(field, _)| **field == *name);
        let mut anonymous = fields.iter().filter(|(field, _)| field.is_empty());
        let within_anonymous = || anonymous.find_map(|(_, inner)| inner.member(name));
        named.map(|(_, value)| value).or_else(within_anonymous)
    }

    fn item(&self, key: &str) -> Option<&Value> {
        let bare = |text: &str| text.trim_matches(['"', '\'']).to_owned();
        match &self.data {
            Data::List { items, .. } => items.get(key.parse::<usize>().ok()?),
            Data::Map { entries, .. } => {
                let found = entries
                    .iter()
                    .find(|(it, _)| bare(&it.to_string()) == bare(key));
                found.map(|(_, value)| value)
            }
            _ => None,
        }
    }
}
