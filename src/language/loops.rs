//! Finds the loops in a script's source.
//!
//! Comparing two runs pairs iteration with iteration, and so must know which lines a loop holds. No
//! interpreter tells that, so it is read from the indentation. Where that misleads, two runs are only
//! found to rejoin at a worse place: no event and no value depends on it.

use super::interpreter::Interpreter;
use std::ops::RangeInclusive;

/// Bounds the work for generated code. No written code nests loops this deep.
const MAX_NESTING: usize = 32;

/// The lines of each loop, counted from 1. An outer loop comes before those within it.
pub fn loops_of(interpreter: &dyn Interpreter, lines: &[&str]) -> Vec<RangeInclusive<u32>> {
    let mut loops: Vec<RangeInclusive<u32>> = Vec::new();
    // The loops around the current line: the index of each, and the indentation of its head.
    let mut open: Vec<(usize, usize)> = Vec::new();
    for (number, line) in (1..).zip(lines) {
        let code = line.trim_start();
        if code.is_empty() || code.starts_with('#') || code.starts_with("--") {
            continue;
        }
        let indentation = line.len() - code.len();
        if !continues_loop(code) {
            open.retain(|&(_, head)| head < indentation);
        }
        for &(index, _) in &open {
            loops[index] = *loops[index].start()..=number;
        }
        if open.len() < MAX_NESTING && interpreter.starts_loop(code) {
            open.push((loops.len(), indentation));
            loops.push(number..=number);
        }
    }
    loops
}

/// Whether the line belongs to a loop though it is indented no more than the head.
fn continues_loop(code: &str) -> bool {
    matches!(code.trim_end(), "do" | "{" | "):" | "]:" | ") {")
}

#[test]
fn a_loop_ends_where_the_indentation_does() {
    let source = "for a in b:\n    while a:\n        a -= 1\n\n# note\n    c = a\nformat(c)\n";
    let lines: Vec<&str> = source.lines().collect();
    assert_eq!(loops_of(&super::python::Python, &lines), [1..=6, 2..=3]);
}
