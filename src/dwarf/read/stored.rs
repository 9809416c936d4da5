//! Keeps what is worked out from one module in the cache.

use super::lines::SequenceIndex;
use super::scan::scan;
use super::unit::DwarfFile;
use crate::base::parallel;
use crate::dwarf::cache::{CacheKey, decoded, encoded, release_pages};
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::copy::FileStamp;
use crate::dwarf::find::locator::Locator;
use crate::dwarf::warnings::WarningList;
use serde::{Serialize, de::DeserializeOwned};
use std::sync::Arc;

/// The entries of the cache that belong to one module.
pub struct ModuleCache {
    pub binary: Arc<ElfBinary>,
    pub locator: Arc<Locator>,
    /// Those of all the files on which the entries depend.
    pub stamps: Vec<FileStamp>,
}

impl ModuleCache {
    /// Lets the units of a file have their `EntryIndex` from the cache, or puts those there.
    pub fn provide_entry_indexes(&self, kind: &str, file: &'static DwarfFile) {
        if let Some(parts) = self.part_for_each_unit(kind, file, |position| scan(file, position)) {
            file.stored_indexes.get_or_init(|| parts);
        }
    }

    /// The encoded `SequenceIndex` of each unit.
    pub fn sequence_indexes(&self, file: &'static DwarfFile) -> Option<Vec<&'static [u8]>> {
        self.part_for_each_unit("lines", file, |position| {
            let unit = file.unit(position);
            let index = unit.map(|unit| SequenceIndex::read(self.binary.layout(), unit));
            encoded(&index.unwrap_or_default())
        })
    }

    /// What `compute` gives, or gave in an earlier run. Its warnings are given again too. It is only
    /// kept if `may_keep` holds afterwards.
    pub fn value<T: Serialize + DeserializeOwned>(
        &self,
        kind: &str,
        compute: impl Fn() -> T,
        may_keep: impl FnOnce(&T) -> bool,
    ) -> T {
        let warnings = self.binary.warnings();
        let mut computed: Option<(T, WarningList)> = None;
        let parts = self.parts(kind, || {
            let outcome = computed.insert(warnings.intercept(&compute));
            may_keep(&outcome.0).then(|| vec![encoded(outcome)])
        });
        let Some((value, given)) = computed.or_else(|| decoded(parts?.first()?)) else {
            return compute();
        };
        warnings.add_all(given);
        value
    }

    fn part_for_each_unit(
        &self,
        kind: &str,
        file: &'static DwarfFile,
        encode: impl Fn(usize) -> Vec<u8> + Sync,
    ) -> Option<Vec<&'static [u8]>> {
        self.parts(kind, || {
            let positions = Vec::from_iter(0..file.unit_count());
            Some(parallel::map(&positions, 2, |&position| {
                release_pages();
                encode(position)
            }))
        })
    }

    fn parts(
        &self,
        kind: &str,
        make: impl FnOnce() -> Option<Vec<Vec<u8>>>,
    ) -> Option<Vec<&'static [u8]>> {
        let key = CacheKey::new(kind, self.binary.elf().build_id(), &self.stamps)?;
        self.locator.cache().get_or_make(&key, make)
    }
}
