//! Static probes, from the notes that `<sys/sdt.h>` leaves.

use super::binary::ElfBinary;
use super::layout::LoadLayout;
use crate::arch::{Effect, sweep};
use crate::base::LinkAddr;
use gimli::{EndianSlice, LittleEndian, Reader};
use object::read::elf::SectionHeader;
use object::{LittleEndian as LE, Object, ObjectSection};

const NT_STAPSDT: u32 = 3;

/// A semaphore is an `unsigned short`.
const SEMAPHORE_BYTES: u64 = 2;

/// A static probe, from an SDT note.
#[derive(Debug)]
pub struct Mark {
    pub addr: LinkAddr,
    pub provider: String,
    pub name: String,
    /// The counter that tells the program whether anybody is listening.
    pub semaphore: Option<LinkAddr>,
    /// As the note has them, in the assembler's syntax.
    pub arguments: String,
}

/// In rising order. Notes outlive code that the linker discards, and repeat for code that it merges.
pub fn marks(binary: &ElfBinary) -> Vec<Mark> {
    let file = binary.elf().parsed();
    let Some(section) = file.section_by_name(".note.stapsdt") else {
        return Vec::new();
    };
    let Ok(Some(notes)) = section.elf_section_header().notes(LE, file.data()) else {
        return Vec::new();
    };
    let base = file
        .section_by_name(".stapsdt.base")
        .map(|section| section.address());
    let mut marks = Vec::new();
    for note in notes.map_while(Result::ok) {
        if note.name() == b"stapsdt"
            && note.n_type(LE).0 == NT_STAPSDT
            && let Some(mark) = read_note(note.desc(), base)
        {
            marks.extend(checked(binary, mark));
        }
    }
    marks.sort_by(|a, b| (a.addr, &a.name).cmp(&(b.addr, &b.name)));
    marks.dedup_by(|a, b| a.addr == b.addr && a.name == b.name);
    marks
}

/// A note says where we are to write, so it is believed only as far as the module bears it out.
fn checked(binary: &ElfBinary, mut mark: Mark) -> Option<Mark> {
    let layout = binary.layout();
    let text = layout.text_at(mark.addr)?;
    if sweep(layout, &(mark.addr..text.end)).next()?.effect != Effect::Nothing {
        binary.warnings().add(format_args!(
            "passed over the mark {:?} at {:#x}, where there is no no-op",
            mark.name, mark.addr.0
        ));
        return None;
    }
    if mark
        .semaphore
        .is_some_and(|counter| !is_writable(layout, counter))
    {
        mark.semaphore = None;
        binary.warnings().add(format_args!(
            "the semaphore of the mark {:?} is not in writable data, and is left alone",
            mark.name
        ));
    }
    Some(mark)
}

fn is_writable(layout: &LoadLayout, semaphore: LinkAddr) -> bool {
    layout.segments().iter().any(|segment| {
        let Some(within) = semaphore.0.checked_sub(segment.addr.0) else {
            return false;
        };
        segment.writable && segment.memory_size.saturating_sub(within) >= SEMAPHORE_BYTES
    })
}

/// Reads the body of a note. `base` is the address of `.stapsdt.base`.
pub fn read_note(note: &[u8], base: Option<u64>) -> Option<Mark> {
    let mut input = EndianSlice::new(note, LittleEndian);
    let addr = input.read_u64().ok()?;
    let linked_base = input.read_u64().ok()?;
    let semaphore = input.read_u64().ok()?;
    // Prelinking moves `.stapsdt.base` and the code, but not the notes. The removal of unused
    // sections can leave either base 0.
    let shift = match base {
        Some(base) if base != 0 && linked_base != 0 => base.wrapping_sub(linked_base),
        _ => 0,
    };
    let shifted = |addr: u64| match addr {
        0 => None,
        _ => Some(LinkAddr(addr.wrapping_add(shift))),
    };
    let mut next_text = || {
        let bytes = input.read_null_terminated_slice().ok()?;
        Some(bytes.to_string_lossy().into_owned())
    };
    Some(Mark {
        addr: shifted(addr)?,
        provider: next_text()?,
        name: next_text()?,
        semaphore: shifted(semaphore),
        arguments: next_text().unwrap_or_default(),
    })
}
