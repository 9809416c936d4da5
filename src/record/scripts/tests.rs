//! Messages that are well formed, and say anything.

use super::fuzz::{message, trace_of_messages};
use crate::vars::capture::{ChunkKind, Header, SCRIPT_VALUE_ADDRESS};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn any_message() -> impl Strategy<Value = Vec<u64>> {
    let number = || prop_oneof![6 => 0..4u32, 1 => Just(u32::MAX), 1 => any::<u32>()];
    let header =
        (0..40u16).prop_map(|len| Header::new(ChunkKind::Value, SCRIPT_VALUE_ADDRESS, len, true).0);
    let word = prop_oneof![header, 0..1000u64, any::<u64>()];
    let byte = prop_oneof![Just(0), b'a'..=b's', any::<u8>()];
    (
        1..9u32,
        [number(), number(), number(), number()],
        prop::collection::vec(word, 0..12),
        prop::collection::vec(byte, 0..20),
    )
        .prop_map(|(kind, numbers, capture, strings)| message(kind, numbers, &capture, &strings))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_messages_give_a_trace_that_can_be_read(
        interpreter in any::<u8>(),
        messages in prop::collection::vec(any_message(), 1..60),
    ) {
        prop_assert!(crate::trace::fuzz::read(&trace_of_messages(interpreter, &messages)));
    }
}
