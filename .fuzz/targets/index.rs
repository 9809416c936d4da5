#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| stepdiff::index(data));

// The seed is the index of a real trace, which only the reader can take out of it.
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], len: usize, room: usize, _seed: u32| {
    if data[..len] == *b"seed" {
        return std::io::Read::read(&mut &stepdiff::sample_index()[..], &mut data[..room]).unwrap();
    }
    libfuzzer_sys::fuzzer_mutate(data, len, room)
});
