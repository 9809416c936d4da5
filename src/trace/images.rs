//! Which modules a process had mapped, to name the addresses in its values.
//!
//! An image is a chain of loads, newest first, and a forked child goes on from its parent's. So a
//! server with many libraries and many children costs their sum, and not their product.

use super::note::Note;
use crate::base::{LoadBias, RuntimeAddr};
use rustc_hash::FxHashMap;
use std::{borrow::Cow, ops::Range};

/// One process from one exec, or from its start, to the next.
#[derive(Clone, Copy, Debug, Default)]
pub struct ImageId(usize);

#[derive(Clone)]
struct LoadedModule {
    addresses: Range<u64>,
    /// Two modules can have the same addresses in turn.
    unloaded_nanos: u64,
    bias: LoadBias,
    table: usize,
    /// The next link of the chain.
    earlier: Option<usize>,
    /// Links are shared, so an unload adds a copy that takes the place of this earlier one.
    replaces: Option<usize>,
}

struct StoredSymbol {
    addr: u64,
    size: u64,
    name: Box<str>,
}

#[derive(Default)]
pub struct Images {
    /// The newest link of each.
    images: Vec<Option<usize>>,
    links: Vec<LoadedModule>,
    /// By pid, while the trace is being opened.
    current: FxHashMap<i32, ImageId>,
    tables: Vec<Vec<StoredSymbol>>,
    table_index: FxHashMap<String, usize>,
}

impl Images {
    /// Starts the image of a new process, or of one that has run an exec.
    pub fn begin(&mut self, pid: i32, forked_from: Option<i32>) -> ImageId {
        let inherited = forked_from.and_then(|parent| self.images[self.of(parent).0]);
        let image = ImageId(self.images.len());
        self.images.push(inherited);
        self.current.insert(pid, image);
        image
    }

    /// For a process that has begun.
    pub fn of(&self, pid: i32) -> ImageId {
        self.current[&pid]
    }

    /// Returns the new image, if the note starts one.
    pub fn note(&mut self, pid: i32, nanos: u64, note: &Note) -> Option<ImageId> {
        let image = self.of(pid);
        let earlier = self.images[image.0];
        let link = match *note {
            Note::Exec { .. } => return Some(self.begin(pid, None)),
            Note::Load {
                ref path,
                ref build_id,
                bias,
                start,
                end,
            } => {
                let table = self.table(path, build_id.as_deref());
                LoadedModule {
                    addresses: start..end,
                    unloaded_nanos: u64::MAX,
                    bias,
                    table,
                    earlier,
                    replaces: None,
                }
            }
            Note::Unload { start } => {
                let (index, loaded) = self
                    .chain(image)
                    .find(|(_, loaded)| loaded.addresses.start == start)?;
                LoadedModule {
                    unloaded_nanos: nanos,
                    earlier,
                    replaces: Some(index),
                    ..loaded.clone()
                }
            }
            _ => return None,
        };
        self.images[image.0] = Some(self.links.len());
        self.links.push(link);
        None
    }

    fn chain(&self, image: ImageId) -> impl Iterator<Item = (usize, &LoadedModule)> {
        let newest = self.images.get(image.0).copied().flatten();
        std::iter::successors(newest, |&index| self.links[index].earlier)
            .map(|index| (index, &self.links[index]))
    }

    pub fn add_symbols(
        &mut self,
        path: &str,
        build_id: Option<&str>,
        symbols: Vec<(u64, u64, Cow<str>)>,
    ) {
        let table = self.table(path, build_id);
        self.tables[table].extend(symbols.into_iter().map(|(addr, size, name)| StoredSymbol {
            addr,
            size,
            name: name.into(),
        }));
    }

    fn table(&mut self, path: &str, build_id: Option<&str>) -> usize {
        *self
            .table_index
            .entry(build_id.unwrap_or(path).into())
            .or_insert_with(|| {
                self.tables.push(Vec::new());
                self.tables.len() - 1
            })
    }

    /// The symbol around an address at a given time, and the offset into it.
    pub fn symbol(&self, image: ImageId, nanos: u64, addr: u64) -> Option<(&str, u64)> {
        // Another thread's coarse clock may lag behind a load, so the module is the oldest at this
        // address that has not been unloaded yet.
        let mut oldest = None;
        let mut replaced = None;
        for (index, loaded) in self.chain(image) {
            if !loaded.addresses.contains(&addr) {
                continue;
            }
            if replaced != Some(index) && nanos <= loaded.unloaded_nanos {
                oldest = Some(loaded);
            }
            replaced = loaded.replaces;
        }
        let loaded = oldest?;
        let addr = RuntimeAddr(addr).linked(loaded.bias).0;
        let table = &self.tables[loaded.table];
        let symbol = table[..table.partition_point(|symbol| symbol.addr <= addr)].last()?;
        let offset = addr.checked_sub(symbol.addr)?;
        if offset >= symbol.size.max(1) {
            return None;
        }
        Some((&symbol.name, offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_shares_its_parents_loads_and_keeps_its_own_unloads() {
        let load = |path: &str| Note::Load {
            path: path.into(),
            build_id: None,
            bias: LoadBias(0),
            start: 0,
            end: 9,
        };
        let mut images = Images::default();
        for path in ["old", "new"] {
            images.add_symbols(path, None, vec![(0, 9, path.into())]);
        }
        let parent = images.begin(1, None);
        images.note(1, 10, &load("old"));
        let child = images.begin(2, Some(1));
        images.note(2, 20, &Note::Unload { start: 0 });
        images.note(2, 30, &load("new"));
        let names = [(parent, 40), (child, 15), (child, 25)]
            .map(|(image, nanos)| images.symbol(image, nanos, 4));
        assert_eq!(
            names,
            [Some(("old", 4)), Some(("old", 4)), Some(("new", 4))]
        );
        assert_eq!(images.links.len(), 3);
    }
}
