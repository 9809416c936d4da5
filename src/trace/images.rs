//! Which modules a process had mapped, to name the addresses in its values.

use super::note::Note;
use crate::code::{LoadBias, RuntimeAddr};
use rustc_hash::FxHashMap;
use std::{borrow::Cow, ops::Range, sync::Arc};

/// One process from one exec, or from its start, to the next.
#[derive(Clone, Copy, Debug, Default)]
pub struct ImageId(usize);

#[derive(Clone)]
struct Loaded {
    addresses: Range<u64>,
    /// Two modules can have the same addresses in turn.
    unloaded_nanos: u64,
    bias: LoadBias,
    table: usize,
}

struct Symbol {
    addr: u64,
    size: u64,
    name: Box<str>,
}

#[derive(Default)]
pub struct Images {
    /// A forked child shares its parent's list until one of them loads more.
    images: Vec<Arc<Vec<Loaded>>>,
    /// By pid, while the trace is being opened.
    current: FxHashMap<i32, ImageId>,
    tables: Vec<Vec<Symbol>>,
    table_index: FxHashMap<String, usize>,
}

impl Images {
    pub fn begin(&mut self, pid: i32, forked_from: Option<i32>) -> ImageId {
        let inherited = forked_from.map(|parent| self.images[self.of(parent).0].clone());
        let image = ImageId(self.images.len());
        self.images.push(inherited.unwrap_or_default());
        self.current.insert(pid, image);
        image
    }

    /// For a process that has begun.
    pub fn of(&self, pid: i32) -> ImageId {
        self.current[&pid]
    }

    /// Returns the new image, if the note starts one.
    pub fn note(&mut self, pid: i32, nanos: u64, note: &Note) -> Option<ImageId> {
        let image = self.of(pid).0;
        match *note {
            Note::Exec { .. } => return Some(self.begin(pid, None)),
            Note::Load { ref path, ref build_id, bias, start, end } => {
                let table = self.table(path, build_id.as_deref());
                let loaded = Loaded { addresses: start..end, unloaded_nanos: u64::MAX, bias, table };
                Arc::make_mut(&mut self.images[image]).push(loaded);
            }
            Note::Unload { start } => {
                let modules = Arc::make_mut(&mut self.images[image]);
                if let Some(loaded) = modules.iter_mut().rfind(|loaded| loaded.addresses.start == start) {
                    loaded.unloaded_nanos = nanos;
                }
            }
            _ => {}
        }
        None
    }

    pub fn add_symbols(&mut self, path: &str, build_id: Option<&str>, symbols: Vec<(u64, u64, Cow<str>)>) {
        let table = self.table(path, build_id);
        self.tables[table].extend(symbols.into_iter().map(|(addr, size, name)| Symbol {
            addr,
            size,
            name: name.into(),
        }));
    }

    fn table(&mut self, path: &str, build_id: Option<&str>) -> usize {
        *self.table_index.entry(build_id.unwrap_or(path).into()).or_insert_with(|| {
            self.tables.push(Vec::new());
            self.tables.len() - 1
        })
    }

    pub fn symbol(&self, image: ImageId, nanos: u64, addr: u64) -> Option<(&str, u64)> {
        let mut around = self.images.get(image.0)?.iter().filter(|loaded| loaded.addresses.contains(&addr));
        // Another thread's coarse clock may lag behind the load, so the module is the first not yet unloaded.
        let loaded = around.find(|loaded| nanos <= loaded.unloaded_nanos)?;
        let addr = RuntimeAddr(addr).linked(loaded.bias).0;
        let table = &self.tables[loaded.table];
        let symbol = table[..table.partition_point(|symbol| symbol.addr <= addr)].last()?;
        let offset = addr.checked_sub(symbol.addr)?;
        (offset < symbol.size.max(1)).then_some((&symbol.name, offset))
    }
}
