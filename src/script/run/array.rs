//! Associative arrays. A scalar aggregate is one with no keys.

use super::aggregate::Aggregate;
use crate::script::value::Value;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::rc::Rc;

pub type Key = Rc<[Value]>;

pub enum Cell {
    Value(Value),
    Aggregate(Box<Aggregate>),
}

pub struct Full;

pub struct Array {
    /// Each entry has the serial number of its insertion, which keeps their order without making removal slow.
    entries: FxHashMap<Key, (u64, Cell)>,
    /// The keys by serial number, if the array wraps.
    by_age: Option<BTreeMap<u64, Key>>,
    inserted: u64,
    capacity: usize,
}

impl Array {
    pub fn new(capacity: usize, wraps: bool) -> Array {
        Array {
            entries: FxHashMap::default(),
            by_age: wraps.then(BTreeMap::new),
            inserted: 0,
            capacity,
        }
    }

    #[inline]
    pub fn get(&self, key: &[Value]) -> Option<&Cell> {
        self.entries.get(key).map(|(_, cell)| cell)
    }

    #[inline]
    pub fn get_mut(&mut self, key: &[Value]) -> Option<&mut Cell> {
        self.entries.get_mut(key).map(|(_, cell)| cell)
    }

    /// `key` is not in the array yet.
    pub fn insert(&mut self, key: &[Value], cell: Cell) -> Result<(), Full> {
        if self.entries.len() >= self.capacity {
            let (_, oldest) = self
                .by_age
                .as_mut()
                .and_then(BTreeMap::pop_first)
                .ok_or(Full)?;
            self.entries.remove(&oldest);
        }
        let key = Key::from(key);
        self.inserted += 1;
        if let Some(by_age) = &mut self.by_age {
            by_age.insert(self.inserted, key.clone());
        }
        self.entries.insert(key, (self.inserted, cell));
        Ok(())
    }

    pub fn remove(&mut self, key: &[Value]) {
        if let (Some((serial, _)), Some(by_age)) = (self.entries.remove(key), &mut self.by_age) {
            by_age.remove(&serial);
        }
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.by_age.iter_mut().for_each(BTreeMap::clear);
    }

    /// The entries whose keys agree with `pattern`, in the order of their insertion.
    pub fn slice(&self, pattern: &[Option<Value>]) -> Vec<(&Key, &Cell)> {
        let agrees = |key: &Key| {
            key.iter()
                .zip(pattern)
                .all(|(part, wanted)| wanted.as_ref().is_none_or(|it| it == part))
        };
        let mut found: Vec<_> = self.entries.iter().filter(|(key, _)| agrees(key)).collect();
        found.sort_unstable_by_key(|(_, (serial, _))| *serial);
        found
            .into_iter()
            .map(|(key, (_, cell))| (key, cell))
            .collect()
    }
}
