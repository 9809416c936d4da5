//! What a released binary offered must stay. `trace_format` has the traces that one wrote.

use crate::support::{STEPDIFF, Scratch, fixture, run};
use std::collections::BTreeSet;

#[test]
fn released_flags_exit_statuses_and_json_keys_are_kept() {
    let scratch = Scratch::new();
    let mut command = scratch.command("/usr/bin/python3", &[]);
    let described = run(command.arg(fixture("released/describe.py")).arg(STEPDIFF)).success();
    let offered: BTreeSet<&str> = described.stdout.lines().collect();
    let promised = std::fs::read_to_string(fixture("released/promised.txt")).unwrap();
    assert!(promised.lines().count() > 200);
    let mut broken = Vec::from_iter(promised.lines());
    broken.retain(|fact| !offered.contains(fact));
    assert!(broken.is_empty(), "{broken:#?}");
}
