//! Reads arbitrary bytes as a trace with kept files, as `why` does before it runs anything.

use super::differences::describe::{describe, headline};
use super::differences::edits::Edits;
use super::differences::{self, Difference};
use super::run::survey::TraceSurvey;
use crate::base::Pair;
use crate::trace::Trace;
use std::path::Path;

/// The first half of `data` is the good run and the second the bad, each as blocks that are not packed.
pub fn fuzz(data: &[u8]) {
    let halves = data.split_at(data.len() / 2);
    compare(Pair::new(halves.0, halves.1).map(crate::trace::fuzz::packed));
}

/// Returns how many differences the two trace files have, if both open.
fn compare(files: Pair<Vec<u8>>) -> Option<usize> {
    let traces =
        Pair::of(|side| Trace::read(&files[side][..], Path::new("fuzz")).ok()).transpose()?;
    let surveys = traces.each_ref().map(TraceSurvey::of);
    let contexts = Pair::of(|side| Some(surveys[side].programs.first()?.context.clone()));
    let runs = surveys.each_ref().map(|survey| vec![survey]);
    let contexts = contexts.transpose()?;
    let mut found = differences::find(&runs, &contexts, &[]);
    let named = differences::named::find(&runs, &contexts, &found);
    found.extend(named.into_iter().map(|it| it.difference));
    for difference in &found {
        headline(difference);
        describe(difference, None, None);
        let Difference::File(file) = difference else {
            continue;
        };
        let contents = Pair::of(|side| {
            let id = file.states[side].as_ref()?.contents?;
            traces[side].contents(id).ok()
        });
        if let Some(contents) = contents.transpose() {
            let edits = Edits::of_contents(contents.each_ref().map(Vec::as_slice));
            describe(difference, Some((&edits, &edits.differing())), None);
        }
    }
    Some(found.len())
}

#[test]
fn a_trace_has_no_differences_from_itself_and_a_damaged_one_is_read_too() {
    let sample = include_bytes!("../../tests/fixtures/record/format-1.trace");
    assert_eq!(compare(Pair::of(|_| sample.to_vec())), Some(0));
    let blocks = crate::trace::fuzz::unpacked(sample);
    for offset in (0..blocks.len()).step_by(blocks.len() / 16) {
        let mut damaged = blocks.clone();
        damaged[offset] ^= 1;
        fuzz(&[&blocks[..], &damaged].concat());
    }
}
