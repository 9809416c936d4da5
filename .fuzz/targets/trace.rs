#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| stepdiff::trace(data));

// The seed is a real trace, whose unpacked form only the reader can make.
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], len: usize, room: usize, seed: u32| {
    if seed.is_multiple_of(2) && data[..len] == *stepdiff::SAMPLE_TRACE {
        return std::io::Read::read(
            &mut &stepdiff::unpacked(stepdiff::SAMPLE_TRACE)[..],
            &mut data[..room],
        )
        .unwrap();
    }
    libfuzzer_sys::fuzzer_mutate(data, len, room)
});
