//! Compares two values by structure, down to the smallest parts that differ.

use crate::arch::PAGE_BYTES;
use crate::base::{Pair, Side, escaped};
use crate::vars::{Data, Field, Value, ValueSyntax, index_path, item_path, missing_item};
use indexmap::IndexMap;

/// With more keys that only one run has, two maps are better shown whole.
const MAX_NAMED_KEYS: usize = 4;

/// A part that differs, such as `con->flags`.
pub struct DifferingPart<'v> {
    pub path: String,
    /// The last name in the path.
    pub name: &'v str,
    pub values: Pair<&'v Value>,
    /// The structs that it is a field of.
    pub owners: Option<Pair<&'v Value>>,
    /// The addresses in the last pointers that were followed to reach it.
    pub behind: Option<Pair<u64>>,
}

/// A part that differs, escaped for display.
pub struct ShownPart {
    pub path: String,
    pub values: Pair<String>,
}

/// The parts of the variable `name` that differ in more than an address.
pub fn shown_parts(name: &str, values: Pair<&Value>) -> Vec<ShownPart> {
    let is_address = |data: &&Data| {
        matches!(
            data,
            Data::Pointer {
                addr: PAGE_BYTES..,
                ..
            }
        )
    };
    let mut shown = Vec::new();
    for part in DifferingParts::of(name, values).found {
        if !part.data().all(is_address) {
            shown.push(ShownPart {
                path: escaped(&part.path),
                values: part.values.map(Value::to_string),
            });
        }
    }
    shown
}

#[derive(Default)]
pub struct DifferingParts<'v> {
    pub found: Vec<DifferingPart<'v>>,
    /// Parts that only one run could see.
    pub unknown: u64,
}

/// How a part was reached. The first three fields are those of `DifferingPart`.
#[derive(Clone, Copy)]
struct PartOrigin<'v> {
    name: &'v str,
    owners: Option<Pair<&'v Value>>,
    behind: Option<Pair<u64>>,
    /// The path so far names a pointer to the value, and not the value.
    is_pointed_at: bool,
}

impl PartOrigin<'_> {
    fn of_item(mut self) -> Self {
        self.is_pointed_at = false;
        self
    }
}

impl<'v> DifferingParts<'v> {
    /// Compares the two values of the variable `name`.
    pub fn of(name: &'v str, values: Pair<&'v Value>) -> DifferingParts<'v> {
        let origin = PartOrigin {
            name,
            owners: None,
            behind: None,
            is_pointed_at: false,
        };
        let mut parts = DifferingParts::default();
        parts.compare(name, values, origin);
        parts
    }

    fn compare(&mut self, path: &str, values: Pair<&'v Value>, mut origin: PartOrigin<'v>) {
        use Data::{Absent, List, Map, Pointer, Struct, Text};
        match (&values.good.data, &values.bad.data) {
            (Absent(_), Absent(_)) => {}
            (Absent(_), _) | (_, Absent(_)) => self.unknown += 1,
            _ if is_of_script(values.good) && have_two_types(values) => {
                self.add(path, values, origin)
            }
            (good, bad) if are_equivalent(good, bad) => {}
            (List { .. }, List { .. }) | (Map { .. }, Map { .. })
                if let Some(syntax) = ValueSyntax::of(values.good.ty) =>
            {
                self.compare_script_container(path, values, syntax, origin);
            }
            // Two pointers into the first page are numbers, and are compared as such.
            (
                Pointer {
                    addr: a,
                    target: Some(good),
                },
                Pointer {
                    addr: b,
                    target: Some(bad),
                },
            ) if *a.max(b) >= PAGE_BYTES => {
                let path = if origin.is_pointed_at {
                    &format!("(*{path})")
                } else {
                    path
                };
                origin.behind = Some(Pair::new(*a, *b));
                origin.is_pointed_at = true;
                self.compare(path, Pair::new(good, bad), origin);
            }
            (Text { addr: Some(a), .. }, Text { addr: Some(b), .. }) => {
                origin.behind = Some(Pair::new(*a, *b));
                self.add(path, values, origin);
            }
            (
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
            ) if a == b && (good.len() == bad.len() || !is_of_script(values.good)) => {
                origin.owners = Some(values);
                self.compare_fields(path, Pair::new(good, bad), *is_union, origin);
            }
            (
                List {
                    items: good,
                    len: a,
                },
                List { items: bad, len: b },
            ) if a == b => {
                for (index, (good, bad)) in good.iter().zip(bad).enumerate() {
                    if good != bad {
                        let path = format!("{path}[{index}]");
                        self.compare(&path, Pair::new(good, bad), origin.of_item());
                    }
                }
            }
            (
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
            ) if a == b => {
                if !self.compare_entries(path, Pair::new(good, bad), *a, origin) {
                    self.add(path, values, origin);
                }
            }
            _ => self.add(path, values, origin),
        }
    }

    fn add(&mut self, path: &str, values: Pair<&'v Value>, origin: PartOrigin<'v>) {
        let is_scalar = !matches!(
            values.good.data,
            Data::Text { .. } | Data::List { .. } | Data::Map { .. }
        );
        let path = if origin.is_pointed_at && is_scalar {
            format!("*{path}")
        } else {
            path.to_owned()
        };
        self.found.push(DifferingPart {
            path,
            name: origin.name,
            values,
            owners: origin.owners,
            behind: origin.behind,
        });
    }

    /// Names the items that differ, and those that only one run has. If they are many, or if the
    /// lengths differ, the container differs as a whole.
    fn compare_script_container(
        &mut self,
        path: &str,
        values: Pair<&'v Value>,
        syntax: ValueSyntax,
        origin: PartOrigin<'v>,
    ) {
        let items = values.map(|value| ScriptItems::of(path, value, syntax));
        let found_before = self.found.len();
        let mut unpaired = Vec::new();
        for side in Side::BOTH {
            let others = &items[side.other()];
            for (path, &item) in &items[side].by_path {
                match others.by_path.get(path) {
                    Some(&other) if side == Side::Good => {
                        self.compare(path, Pair::new(item, other), origin.of_item());
                    }
                    Some(_) => {}
                    None if others.is_whole() => {
                        unpaired.push((path, Pair::seen_from(side, item, missing_item())));
                    }
                    None => self.unknown += 1,
                }
            }
        }
        // An item that is added to a list moves all the others, and a set's items have no values.
        let is_keyed = matches!(values.good.data, Data::Map { .. }) && !syntax.is_set();
        let names_keys = is_keyed && (1..=MAX_NAMED_KEYS).contains(&unpaired.len());
        if names_keys {
            for (path, values) in unpaired {
                self.add(path, values, origin.of_item());
            }
        } else if items.good.len != items.bad.len || !unpaired.is_empty() {
            self.found.truncate(found_before);
            self.add(path, values, origin);
        }
    }

    /// Fields pair by name, as a struct may have changed between two builds.
    fn compare_fields(
        &mut self,
        path: &str,
        fields: Pair<&'v [Field]>,
        is_union: bool,
        origin: PartOrigin<'v>,
    ) {
        let found_before = self.found.len();
        for (index, (name, good)) in fields.good.iter().enumerate() {
            // The one in the same place is tried first, since unnamed fields all have one name.
            let mut candidates = fields.bad.get(index).into_iter().chain(fields.bad);
            let Some((_, bad)) = candidates.find(|(other, _)| other == name) else {
                continue;
            };
            if name.is_empty() {
                self.compare(path, Pair::new(good, bad), origin);
            } else if good != bad {
                let separator = if origin.is_pointed_at { "->" } else { "." };
                let path = format!("{path}{separator}{name}");
                let origin = PartOrigin { name, ..origin };
                self.compare(&path, Pair::new(good, bad), origin.of_item());
            }
            // The other members of a union would tell the same again.
            if is_union && self.found.len() > found_before {
                break;
            }
        }
    }

    /// Entries pair by key, whatever their order. Returns false if the keys differ.
    fn compare_entries(
        &mut self,
        path: &str,
        maps: Pair<&'v [(Value, Value)]>,
        len: u64,
        origin: PartOrigin<'v>,
    ) -> bool {
        let Pair { good, bad } = maps.map(|entries| {
            let keyed = entries.iter().map(|(key, value)| (key.to_string(), value));
            keyed.collect::<Vec<_>>()
        });
        let partner = |key: &String| bad.iter().find(|(other, _)| other == key);
        if good.iter().any(|(key, _)| partner(key).is_none()) {
            // Keys that are addresses differ anyway, and which entries fit in a capture depends on
            // their order.
            let is_whole = good.len() as u64 == len;
            if is_whole && !good.iter().any(|(key, _)| key.contains("0x")) {
                return false;
            }
            self.unknown += 1;
        }
        for (key, value) in &good {
            if let Some((_, other)) = partner(key) {
                let path = format!("{path}[{key}]");
                self.compare(&path, Pair::new(value, other), origin.of_item());
            }
        }
        true
    }
}

fn is_of_script(value: &Value) -> bool {
    ValueSyntax::of(value.ty).is_some()
}

/// In a script, text is not bytes, a list is no tuple, and `True` is not 1.
fn have_two_types(values: Pair<&Value>) -> bool {
    let types = values.map(|value| (value.ty, matches!(value.data, Data::Bool(_))));
    types.good != types.bad
}

/// What was captured of a script's list or map.
struct ScriptItems<'v> {
    by_path: IndexMap<String, &'v Value>,
    len: u64,
}

impl<'v> ScriptItems<'v> {
    fn of(path: &str, container: &'v Value, syntax: ValueSyntax) -> ScriptItems<'v> {
        let mut by_path = IndexMap::new();
        let mut len = 0;
        if let Data::List { items, len: all } = &container.data {
            len = *all;
            for (index, item) in items.iter().enumerate() {
                by_path.insert(index_path(path, syntax, index), item);
            }
        } else if let Data::Map {
            entries, len: all, ..
        } = &container.data
        {
            len = *all;
            for (key, item) in entries {
                by_path.insert(item_path(path, syntax, key), item);
            }
        }
        ScriptItems { by_path, len }
    }

    fn is_whole(&self) -> bool {
        self.by_path.len() as u64 == self.len
    }
}

/// Whether two values mean the same, though their addresses or their types may differ.
fn are_equivalent(good: &Data, bad: &Data) -> bool {
    use Data::{Absent, Enum, Float, Function, Text};
    let have_same_meaning = match (good, bad) {
        (Absent(_), Absent(_)) => true,
        (Float(good), Float(bad)) => good.is_nan() && bad.is_nan(),
        (
            Function {
                name: Some(good), ..
            },
            Function {
                name: Some(bad), ..
            },
        ) => good == bad,
        (
            Enum {
                name: Some(good), ..
            },
            Enum {
                name: Some(bad), ..
            },
        ) => good == bad,
        (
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
        ) => good == bad && a == b,
        _ => false,
    };
    have_same_meaning || good == bad || (number(good).is_some() && number(good) == number(bad))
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
    match data {
        Data::Text { bytes, .. } => Some(bytes),
        _ => None,
    }
}

impl<'v> DifferingPart<'v> {
    pub fn data(&self) -> Pair<&'v Data> {
        self.values.map(|value| &value.data)
    }

    /// What `extract` finds in each value, if it finds something in both.
    pub fn both<T>(&self, extract: impl Fn(&'v Data) -> Option<T>) -> Option<Pair<T>> {
        self.data().map(extract).transpose()
    }

    pub fn numbers(&self) -> Option<Pair<i128>> {
        self.both(number)
    }

    pub fn texts(&self) -> Option<Pair<&'v [u8]>> {
        self.both(text)
    }

    /// Whether it is less than the whole variable: a field, an item, or what a pointer leads to.
    pub fn is_nested(&self) -> bool {
        self.path != self.name
    }

    /// Another field of the same structs.
    pub fn sibling(&self, name: &str) -> Option<Pair<&'v Value>> {
        let siblings = self.owners?.map(|owner| {
            let Data::Struct { fields, .. } = &owner.data else {
                return None;
            };
            let (_, value) = fields.iter().find(|(field, _)| **field == *name)?;
            Some(value)
        });
        siblings.transpose()
    }

    /// The path without its indexes, which is the same for all the items of an array.
    pub fn path_without_indexes(&self) -> String {
        let mut path = String::new();
        let mut depth = 0;
        for c in self.path.chars() {
            depth += i32::from(c == '[') - i32::from(c == ']');
            if depth == 0 || (depth == 1 && c == '[') {
                path.push(c);
            }
        }
        path
    }
}

/// The index of the first byte that differs.
pub fn common_prefix(texts: Pair<&[u8]>) -> usize {
    let bytes = texts.good.iter().zip(texts.bad);
    bytes.take_while(|(good, bad)| good == bad).count()
}
