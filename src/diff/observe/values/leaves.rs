//! Compares two values by structure, down to the smallest parts that differ.

use crate::diff::align::{BAD, GOOD};
use crate::vars::{Data, Value};

/// A part that differs, such as `con->flags`.
pub struct Leaf<'v> {
    pub path: String,
    /// The last name in the path.
    pub name: &'v str,
    pub values: [&'v Value; 2],
    /// The structs that it is a field of.
    pub owners: Option<[&'v Value; 2]>,
    /// The addresses in the last pointers that were followed to reach it.
    pub behind: Option<[u64; 2]>,
}

#[derive(Default)]
pub struct Leaves<'v> {
    pub found: Vec<Leaf<'v>>,
    /// Parts that only one run could see.
    pub unknown: u64,
}

#[derive(Clone, Copy)]
struct Within<'v> {
    name: &'v str,
    owners: Option<[&'v Value; 2]>,
    behind: Option<[u64; 2]>,
    /// The path so far names a pointer to the value, not the value.
    pointed_at: bool,
}

impl<'v> Leaves<'v> {
    pub fn of(name: &'v str, values: [&'v Value; 2]) -> Leaves<'v> {
        let mut leaves = Leaves::default();
        leaves.compare(
            name,
            values,
            Within {
                name,
                owners: None,
                behind: None,
                pointed_at: false,
            },
        );
        leaves
    }

    fn compare(&mut self, path: &str, values: [&'v Value; 2], within: Within<'v>) {
        use Data::*;
        match [&values[GOOD].data, &values[BAD].data] {
            [good, bad] if good == bad => {}
            [Absent(_), Absent(_)] => {}
            [Absent(_), _] | [_, Absent(_)] => self.unknown += 1,
            [Float(good), Float(bad)] if good.is_nan() && bad.is_nan() => {}
            [
                Pointer {
                    addr: a,
                    target: Some(good),
                },
                Pointer {
                    addr: b,
                    target: Some(bad),
                },
            ] if (a | b) >> 12 != 0 => {
                let path = if within.pointed_at {
                    &format!("(*{path})")
                } else {
                    path
                };
                self.compare(
                    path,
                    [good, bad],
                    Within {
                        behind: Some([*a, *b]),
                        pointed_at: true,
                        ..within
                    },
                );
            }
            [
                Function {
                    name: Some(good), ..
                },
                Function {
                    name: Some(bad), ..
                },
            ] if good == bad => {}
            [
                Enum {
                    name: Some(good), ..
                },
                Enum {
                    name: Some(bad), ..
                },
            ] if good == bad => {}
            [
                Text {
                    bytes: good,
                    rest: a,
                    ..
                },
                Text {
                    bytes: bad,
                    rest: b,
                    ..
                },
            ] if good == bad && a == b => {}
            [Text { addr: Some(a), .. }, Text { addr: Some(b), .. }] => {
                self.add(
                    path,
                    values,
                    Within {
                        behind: Some([*a, *b]),
                        ..within
                    },
                );
            }
            [
                Struct {
                    name: a,
                    is_union,
                    fields: good,
                },
                Struct {
                    name: b,
                    fields: bad,
                    ..
                },
            ] if a == b => {
                self.compare_fields(
                    path,
                    [good, bad],
                    *is_union,
                    Within {
                        owners: Some(values),
                        ..within
                    },
                );
            }
            [
                List {
                    items: good,
                    len: a,
                },
                List { items: bad, len: b },
            ] if a == b => {
                for (index, (good, bad)) in good
                    .iter()
                    .zip(bad)
                    .enumerate()
                    .filter(|(_, (good, bad))| good != bad)
                {
                    self.compare(
                        &format!("{path}[{index}]"),
                        [good, bad],
                        Within {
                            pointed_at: false,
                            ..within
                        },
                    );
                }
            }
            [
                Map {
                    entries: good,
                    len: a,
                    ..
                },
                Map {
                    entries: bad,
                    len: b,
                    ..
                },
            ] if a == b => {
                if !self.compare_entries(path, [good, bad], *a, within) {
                    self.add(path, values, within);
                }
            }
            [good, bad] if number(good).is_some() && number(good) == number(bad) => {}
            _ => self.add(path, values, within),
        }
    }

    fn add(&mut self, path: &str, values: [&'v Value; 2], within: Within<'v>) {
        let is_scalar = !matches!(
            values[GOOD].data,
            Data::Text { .. } | Data::List { .. } | Data::Map { .. }
        );
        let path = if within.pointed_at && is_scalar {
            format!("*{path}")
        } else {
            path.to_owned()
        };
        self.found.push(Leaf {
            path,
            name: within.name,
            values,
            owners: within.owners,
            behind: within.behind,
        });
    }

    /// Fields pair by name, as a struct may have changed between two builds.
    fn compare_fields(
        &mut self,
        path: &str,
        [good, bad]: [&'v [(String, Value)]; 2],
        union: bool,
        within: Within<'v>,
    ) {
        let before = self.found.len();
        for (index, (name, value)) in good.iter().enumerate() {
            let in_place = bad.get(index).filter(|(other, _)| other == name);
            let Some((_, other)) = in_place.or_else(|| bad.iter().find(|(other, _)| other == name))
            else {
                continue;
            };
            if name.is_empty() {
                self.compare(path, [value, other], within);
            } else if value != other {
                let path = format!("{path}{}{name}", if within.pointed_at { "->" } else { "." });
                self.compare(
                    &path,
                    [value, other],
                    Within {
                        name,
                        pointed_at: false,
                        ..within
                    },
                );
            }
            // The other members of a union would tell the same again.
            if union && self.found.len() > before {
                break;
            }
        }
    }

    /// Entries pair by key, whatever their order. Returns false if the keys differ.
    fn compare_entries(
        &mut self,
        path: &str,
        maps: [&'v [(Value, Value)]; 2],
        len: u64,
        within: Within<'v>,
    ) -> bool {
        let [good, bad] = maps.map(|entries| {
            entries
                .iter()
                .map(|(key, value)| (key.to_string(), value))
                .collect::<Vec<_>>()
        });
        let partner = |key: &String| {
            bad.iter()
                .find(|(other, _)| other == key)
                .map(|(_, value)| *value)
        };
        if good.iter().any(|(key, _)| partner(key).is_none()) {
            // Keys that are addresses differ anyway, and which entries fit in a capture depends on their order.
            let is_knowable =
                good.len() as u64 == len && !good.iter().any(|(key, _)| key.contains("0x"));
            if is_knowable {
                return false;
            }
            self.unknown += 1;
        }
        for (key, value) in &good {
            if let Some(other) = partner(key) {
                self.compare(
                    &format!("{path}[{key}]"),
                    [value, other],
                    Within {
                        pointed_at: false,
                        ..within
                    },
                );
            }
        }
        true
    }
}

/// The value of an integer of any kind.
pub fn number(data: &Data) -> Option<i128> {
    match *data {
        Data::Signed(number) | Data::Enum { number, .. } => Some(number),
        Data::Unsigned(number) => Some(number as i128),
        Data::Char(code) => Some(code.into()),
        Data::Bool(truth) => Some(truth.into()),
        _ => None,
    }
}

pub fn text(data: &Data) -> Option<&[u8]> {
    if let Data::Text { bytes, .. } = data {
        Some(bytes)
    } else {
        None
    }
}

impl<'v> Leaf<'v> {
    pub fn both<T>(&self, part: impl Fn(&'v Data) -> Option<T>) -> Option<[T; 2]> {
        Some([
            part(&self.values[GOOD].data)?,
            part(&self.values[BAD].data)?,
        ])
    }

    pub fn numbers(&self) -> Option<[i128; 2]> {
        self.both(number)
    }

    pub fn texts(&self) -> Option<[&'v [u8]; 2]> {
        self.both(text)
    }

    /// Another field of the same structs.
    pub fn sibling(&self, name: &str) -> Option<[&'v Value; 2]> {
        let [good, bad] = self.owners?.map(|owner| match &owner.data {
            Data::Struct { fields, .. } => fields
                .iter()
                .find(|(field, _)| field == name)
                .map(|(_, value)| value),
            _ => None,
        });
        Some([good?, bad?])
    }

    /// The path without its indexes, which is the same for all the items of an array.
    pub fn family(&self) -> String {
        let mut depth = 0;
        let outside = |&c: &char| {
            depth += i32::from(c == '[') - i32::from(c == ']');
            depth == 0 || depth == 1 && c == '['
        };
        self.path.chars().filter(outside).collect()
    }
}

/// The index of the first byte that differs.
pub fn common_prefix([good, bad]: [&[u8]; 2]) -> usize {
    good.iter()
        .zip(bad)
        .take_while(|(good, bad)| good == bad)
        .count()
}
