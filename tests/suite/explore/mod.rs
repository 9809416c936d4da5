//! Looking into one run: `show`'s questions, `view`, two calls of one trace, and flaky runs.

mod daemons;
mod flaky;
mod questions;
mod view;

use crate::support::{Scratch, marked_line};
use serde_json::Value;

const SUMS: &str = "explore/sums.c";

/// Records `sums.c` into `t`.
fn sums(compiler: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.build(compiler, SUMS, "sums");
    scratch
        .stepdiff(&["record", "-o", "t", "--", "./sums"])
        .success();
    scratch
}

fn line(marker: &str) -> u64 {
    marked_line(SUMS, marker)
}

/// The objects that `show --json` prints with these further words.
fn shown(scratch: &Scratch, words: &str) -> Vec<Value> {
    let mut args = vec!["show", "--json"];
    args.extend(words.split(' '));
    let text = scratch.stepdiff(&args).success().stdout;
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn numbered(scratch: &Scratch, words: &str) -> Vec<Value> {
    let mut events = shown(scratch, words);
    events.retain(|event| event["n"].is_u64());
    events
}

/// The number of the event at which a marked line of `sums.c` runs for the `nth` time, from 0.
fn number_of(scratch: &Scratch, marker: &str, nth: usize) -> u64 {
    let mut hits = numbered(scratch, &format!("t --file sums.c:{}", line(marker)));
    hits.retain(|event| event["kind"] == "statement");
    hits[nth]["n"].as_u64().unwrap()
}
