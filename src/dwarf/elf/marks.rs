//! Static probes, from the notes that `<sys/sdt.h>` leaves.

use crate::arch::{Effect, sweep};
use crate::base::LinkAddr;
use crate::dwarf::{Mark, Module, Place, PlaceKind};
use crate::matcher::Glob;
use gimli::{EndianSlice, LittleEndian, Reader};
use object::read::elf::SectionHeader;
use object::{LittleEndian as LE, Object, ObjectSection};
use std::sync::Arc;

const NT_STAPSDT: u32 = 3;

impl Module {
    pub fn mark_places(&self, provider: Option<&Glob>, name: &Glob) -> Vec<Place> {
        let in_source = |place: Place| {
            let Place { addr, kind, .. } = place.clone();
            self.visit_function_at(addr, |outline| {
                outline.place_within(addr, kind, outline.scope_at(addr))
            })
            .unwrap_or(place)
        };
        self.bare_mark_places(provider, name)
            .into_iter()
            .map(in_source)
            .collect()
    }

    /// With no function or line, and so with no need of debug info.
    pub fn bare_mark_places(&self, provider: Option<&Glob>, name: &Glob) -> Vec<Place> {
        let is_wanted = |mark: &Mark| {
            name.matches(&mark.name)
                && provider.is_none_or(|pattern| pattern.matches(&mark.provider))
        };
        let place = |(addr, mark)| Place {
            view: u32::MAX,
            ..Place::bare(addr, PlaceKind::Mark(Arc::new(mark)), None)
        };
        self.marks()
            .into_iter()
            .filter(|(_, mark)| is_wanted(mark))
            .map(place)
            .collect()
    }

    /// In rising order. Notes outlive code that the linker discards, and repeat for code that it merges.
    pub fn marks(&self) -> Vec<(LinkAddr, Mark)> {
        let section = self.elf().section_by_name(".note.stapsdt");
        let notes = section.and_then(|section| {
            section
                .elf_section_header()
                .notes(LE, self.elf.data())
                .ok()?
        });
        let notes = notes
            .into_iter()
            .flatten()
            .map_while(Result::ok)
            .filter(|note| note.name() == b"stapsdt" && note.n_type(LE).0 == NT_STAPSDT);
        let base = self
            .elf()
            .section_by_name(".stapsdt.base")
            .map(|section| section.address());
        let mut marks: Vec<_> = notes
            .filter_map(|note| read_note(note.desc(), base))
            .filter_map(|(addr, mark)| self.checked(addr, mark))
            .collect();
        marks.sort_by(|(a, first), (b, second)| (a, &first.name).cmp(&(b, &second.name)));
        marks.dedup_by(|(a, first), (b, second)| (a, &first.name) == (b, &second.name));
        marks
    }

    fn checked(&self, addr: LinkAddr, mut mark: Mark) -> Option<(LinkAddr, Mark)> {
        let text = self.text_at(addr)?;
        if sweep(self, &(addr..text.end)).next()?.effect != Effect::Nothing {
            self.warn(format_args!(
                "passed over the mark {:?} at {:#x}, where there is no no-op",
                mark.name, addr.0
            ));
            return None;
        }
        let is_writable = |counter: LinkAddr| {
            let mut segments = self.segments().iter().filter(|segment| segment.writable);
            segments.any(|segment| {
                counter
                    .0
                    .checked_sub(segment.addr.0)
                    .is_some_and(|at| at < segment.memory_size.saturating_sub(1))
            })
        };
        if mark
            .semaphore
            .take_if(|counter| !is_writable(*counter))
            .is_some()
        {
            self.warn(format_args!(
                "the semaphore of the mark {:?} is not in writable data, and is left alone",
                mark.name
            ));
        }
        Some((addr, mark))
    }
}

/// `base` is the address of `.stapsdt.base`.
fn read_note(note: &[u8], base: Option<u64>) -> Option<(LinkAddr, Mark)> {
    let mut input = EndianSlice::new(note, LittleEndian);
    let (addr, linked_base, semaphore) = (
        input.read_u64().ok()?,
        input.read_u64().ok()?,
        input.read_u64().ok()?,
    );
    let mut text = || {
        Some(
            input
                .read_null_terminated_slice()
                .ok()?
                .to_string_lossy()
                .into_owned(),
        )
    };
    // Prelinking moves `.stapsdt.base` and the code but not the notes; section GC can leave either base 0.
    let shift = base
        .filter(|&base| base != 0 && linked_base != 0)
        .map_or(0, |base| base.wrapping_sub(linked_base));
    let shifted = |addr: u64| (addr != 0).then(|| LinkAddr(addr.wrapping_add(shift)));
    let (provider, name) = (text()?, text()?);
    Some((
        shifted(addr)?,
        Mark {
            provider,
            name,
            semaphore: shifted(semaphore),
            arguments: text().unwrap_or_default(),
        },
    ))
}

/// Reads the body of one note, and its arguments.
#[cfg(any(test, fuzzing))]
pub fn fuzz(note: &[u8]) {
    let Some((_, mark)) = read_note(note, Some(0x2000)) else {
        return;
    };
    let symbol = |name: &str| name.starts_with('t').then_some(LinkAddr(u64::MAX - 8));
    assert_eq!(
        crate::dwarf::mark_arguments(&mark.arguments, &symbol).len(),
        mark.arguments.split_whitespace().count()
    );
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

    const NOTE: &[u8] =
        b"address.base....counter.provider\0name\0-1@%sil 8f@%xmm1 -4@$-0x5 4@8+table(%rip) 2@-8(%rbp,%r9,4)\0";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn a_damaged_note_never_panics(edits in vec(any::<(Index, Index)>(), 0..12), len in 0..2 * NOTE.len()) {
            let mut note = NOTE.to_vec();
            edits.into_iter().for_each(|(to, from)| note.insert(to.index(NOTE.len()), *from.get(NOTE)));
            note.truncate(len);
            super::fuzz(&note);
        }
    }
}
