//! Hits that have no capture. Most of a trace without values passes through here, in a loop small enough to keep
//! its state in registers.

use super::bytes::{ByteWriter, LastHit};

/// An entry of `Encoder::routes` is a site's number with these flags, or `UNDEFINED`, which has
/// both.
pub const HAS_SLOTS: u32 = 1 << 31;
pub const DIVERTED: u32 = 1 << 30;
pub const UNDEFINED: u32 = u32::MAX;

/// A hit takes at most this many bytes.
const LONGEST_HIT: usize = 9;

/// Writes the hits at the start of `words` that have no capture, until `out` has `room` bytes, and returns their
/// number. `tell` is given the number and the frame of each.
#[inline(always)]
pub fn write_plain_hits(
    out: &mut ByteWriter,
    words: &mut &[u64],
    routes: &[u32],
    last: &mut LastHit,
    room: usize,
    tell: impl FnMut(u32, u32),
) -> u64 {
    if words.first().is_none_or(|word| word & 1 == 1) {
        return 0;
    }
    let fitting = words
        .len()
        .min(room.saturating_sub(out.len).div_ceil(LONGEST_HIT));
    let (count, len) = plain_run(
        &words[..fitting],
        routes,
        last,
        &mut out.bytes[out.len..],
        tell,
    );
    out.len += len;
    *words = &words[count..];
    count as u64
}

/// The loop of `write_plain_hits`. Returns how many hits it wrote, and how many bytes.
#[inline(never)]
fn plain_run(
    words: &[u64],
    routes: &[u32],
    last: &mut LastHit,
    bytes: &mut [u8],
    mut tell: impl FnMut(u32, u32),
) -> (usize, usize) {
    let mut out = ByteWriter { bytes, len: 0 };
    let mut latest = *last;
    let mut count = 0;
    for &word in words {
        // An odd tag becomes an index beyond any table.
        let route = routes.get((word as u32).rotate_right(1) as usize);
        let Some(&site) = route.filter(|&&route| route < DIVERTED) else {
            break;
        };
        let frame = (word >> 32) as u32;
        out.hit(&mut latest, site, frame);
        tell(site, frame);
        count += 1;
    }
    *last = latest;
    (count, out.len)
}
