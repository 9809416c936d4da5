//! The BTF that describes our own programs to the kernel.

const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;
const HEADER_WORDS: usize = 6;

// The kinds of type, as in `linux/btf.h`.
const INT: u32 = 1;
const FUNC: u32 = 12;
const FUNC_PROTO: u32 = 13;

/// The type that `own_types` gives to every function of ours.
pub const FUNCTION_TYPE: u32 = 3;

/// The least that lets a program have callbacks: `int`, `int ()`, and a static function of that
/// type.
pub fn own_types() -> Vec<u8> {
    const STRINGS: &[u8] = b"\0int\0stepdiff\0";
    // Each starts with the offset of its name among the strings, and its kind.
    let int = [1, INT << 24, 4, 32];
    let prototype = [0, FUNC_PROTO << 24, 1];
    let function = [5, FUNC << 24, 2];
    let types = [&int[..], &prototype, &function].concat();
    let length = size_of_val(&types[..]) as u32;
    let header: [u32; HEADER_WORDS] = [
        MAGIC_AND_VERSION,
        4 * HEADER_WORDS as u32,
        0,
        length,
        length,
        STRINGS.len() as u32,
    ];
    header
        .into_iter()
        .chain(types)
        .flat_map(u32::to_le_bytes)
        .chain(STRINGS.iter().copied())
        .collect()
}
