#![no_main]

use std::sync::LazyLock;

/// A real trace, which `scripts/fuzz` records.
static SEED: LazyLock<Vec<u8>> =
    LazyLock::new(|| std::fs::read(".fuzz/corpus/kept_files/seed").unwrap_or_default());

libfuzzer_sys::fuzz_target!(|data: &[u8]| stepdiff::kept_files(data));

// Only the reader can unpack the seed. It then stands for both runs.
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], len: usize, room: usize, _seed: u32| {
    if len > 0 && data[..len] == **SEED {
        let both = stepdiff::unpacked(&SEED).repeat(2);
        return std::io::Read::read(&mut &both[..], &mut data[..room]).unwrap();
    }
    libfuzzer_sys::fuzzer_mutate(data, len, room)
});
