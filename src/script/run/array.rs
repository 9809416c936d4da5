//! Associative arrays. A scalar aggregate is one with no keys.

use super::aggregate::Aggregate;
use crate::script::value::ScriptValue;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::rc::Rc;

pub type ArrayKey = Rc<[ScriptValue]>;

pub enum Element {
    Value(ScriptValue),
    Aggregate(Box<Aggregate>),
}

/// The array has no room for another entry, and does not wrap.
pub struct ArrayFull;

struct NumberedElement {
    /// Counts insertions. It keeps their order without making removal slow.
    serial: u64,
    element: Element,
}

pub struct Array {
    entries: FxHashMap<ArrayKey, NumberedElement>,
    /// The keys by serial number, if the array wraps.
    by_age: Option<BTreeMap<u64, ArrayKey>>,
    last_serial: u64,
    capacity: usize,
}

impl Array {
    pub fn new(capacity: usize, wraps: bool) -> Array {
        Array {
            entries: FxHashMap::default(),
            by_age: if wraps { Some(BTreeMap::new()) } else { None },
            last_serial: 0,
            capacity,
        }
    }

    #[inline]
    pub fn get(&self, key: &[ScriptValue]) -> Option<&Element> {
        Some(&self.entries.get(key)?.element)
    }

    #[inline]
    pub fn get_mut(&mut self, key: &[ScriptValue]) -> Option<&mut Element> {
        Some(&mut self.entries.get_mut(key)?.element)
    }

    /// Adds an entry whose key is not in the array yet. If a wrapping array is full, its oldest
    /// entry makes room.
    pub fn insert(&mut self, key: &[ScriptValue], element: Element) -> Result<(), ArrayFull> {
        if self.entries.len() >= self.capacity {
            let by_age = self.by_age.as_mut().ok_or(ArrayFull)?;
            let (_, oldest) = by_age.pop_first().ok_or(ArrayFull)?;
            self.entries.remove(&oldest);
        }
        let key = ArrayKey::from(key);
        self.last_serial += 1;
        let serial = self.last_serial;
        if let Some(by_age) = &mut self.by_age {
            by_age.insert(serial, key.clone());
        }
        self.entries
            .insert(key, NumberedElement { serial, element });
        Ok(())
    }

    pub fn remove(&mut self, key: &[ScriptValue]) {
        if let Some(removed) = self.entries.remove(key)
            && let Some(by_age) = &mut self.by_age
        {
            by_age.remove(&removed.serial);
        }
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        if let Some(by_age) = &mut self.by_age {
            by_age.clear();
        }
    }

    /// The entries whose keys match `pattern`, in the order of their insertion. `None` in the
    /// pattern matches any key, and so does an empty pattern.
    pub fn slice(&self, pattern: &[Option<ScriptValue>]) -> Vec<(&ArrayKey, &Element)> {
        let mut found: Vec<_> = self
            .entries
            .iter()
            .filter(|(key, _)| matches(key, pattern))
            .collect();
        found.sort_unstable_by_key(|(_, numbered)| numbered.serial);
        found
            .into_iter()
            .map(|(key, numbered)| (key, &numbered.element))
            .collect()
    }
}

fn matches(key: &[ScriptValue], pattern: &[Option<ScriptValue>]) -> bool {
    let mut parts = key.iter().zip(pattern);
    parts.all(|(part, wanted)| wanted.as_ref().is_none_or(|wanted| wanted == part))
}
