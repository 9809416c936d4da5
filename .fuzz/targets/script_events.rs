#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| stepdiff::script_events(data));
