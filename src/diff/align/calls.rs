//! Finds two calls of a function in one trace, to compare them as if they were two runs.

use crate::base::{Pair, Side, escaped};
use crate::matcher::{Glob, names_function, nearest_names};
use crate::trace::note::Ending;
use crate::trace::raw::TaskId;
use crate::trace::{CallCounter, EventPosition, EventSearch, SiteSet, StreamItem, Trace};
use std::collections::BTreeSet;
use std::ops::Range;
use std::str::FromStr;

/// `FUNCTION:I,J`
#[derive(Clone, Debug)]
pub struct NamedCalls {
    function: Glob,
    /// They count from 1. `None` is the last.
    ordinals: Pair<Option<u64>>,
}

impl FromStr for NamedCalls {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<NamedCalls, &'static str> {
        const FORM: &str = "write it as FUNCTION:I,J, such as handle:1,2; calls count from 1, \
                            and `last` is the last";
        let (function, ordinals) = text.rsplit_once(':').ok_or(FORM)?;
        let (good, bad) = ordinals.split_once(',').ok_or(FORM)?;
        let ordinals = Pair::try_of(|side| match Pair::new(good, bad)[side].trim() {
            "last" => Ok(None),
            number => number
                .parse()
                .ok()
                .filter(|&it| it > 0)
                .map(Some)
                .ok_or(FORM),
        })?;
        let function = Glob::new(function);
        Ok(NamedCalls { function, ordinals })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("no function `{function}` ran in the trace; {advice}")]
    NoFunction { function: String, advice: String },
    #[error("`{function}` means several functions: {}; give one of them", names.join(", "))]
    SeveralFunctions {
        function: String,
        names: Vec<String>,
    },
    #[error(
        "the trace has {count} calls of {function}, so there is no call {wanted}; \
         `stepdiff show --tree --function {function}` lists them"
    )]
    NoCall {
        function: String,
        wanted: u64,
        count: u64,
    },
}

/// One call, with all that it calls.
#[derive(Clone, Debug)]
pub struct CallSpan {
    /// Such as `call 2 of handle`.
    pub label: String,
    pub task: TaskId,
    /// The indexes of its events.
    pub events: Range<u64>,
    /// How many frames lie outside it.
    pub outer_frames: usize,
    /// By site, whether it is hit within the call.
    pub has_site: Vec<bool>,
    /// False if the task fails before any other traced code runs.
    pub returns: bool,
}

/// Where a call begins.
#[derive(Clone, Copy)]
struct CallStart {
    position: EventPosition,
    ordinal: u64,
    level: usize,
}

impl NamedCalls {
    pub fn find(&self, trace: &Trace) -> Result<Pair<CallSpan>, CallError> {
        let function = self.function_in(trace)?;
        let mut counter = CallCounter::new(trace);
        let mut starts = Pair::<Option<CallStart>>::default();
        let mut count = 0;
        let mut merged = trace.merged(trace.tasks());
        while !self
            .ordinals
            .all(|it| it.is_some_and(|wanted| wanted <= count))
            && let Some((_, item)) = merged.next()
        {
            let StreamItem::Hit(hit) = item else {
                continue;
            };
            for fired in hit.fired() {
                for call in counter
                    .follow(&fired)
                    .iter()
                    .filter(|it| it.function == function)
                {
                    count = call.ordinal;
                    for side in Side::BOTH {
                        if self.ordinals[side].is_none_or(|wanted| wanted == count) {
                            starts[side] = Some(CallStart {
                                position: hit.position_of(fired.index),
                                ordinal: count,
                                level: call.level,
                            });
                        }
                    }
                }
            }
        }
        Pair::try_of(|side| {
            let span = starts[side].and_then(|start| span_from(trace, function, start));
            span.ok_or_else(|| CallError::NoCall {
                function: escaped(function),
                wanted: self.ordinals[side].unwrap_or(1),
                count,
            })
        })
    }

    fn function_in<'t>(&self, trace: &'t Trace) -> Result<&'t str, CallError> {
        let probes = trace.sites().iter().flat_map(|site| &site.probes);
        let all: BTreeSet<&str> = probes.flat_map(|probe| probe.functions()).collect();
        if let Some(exact) = all.get(self.function.as_str()) {
            return Ok(exact);
        }
        let function = self.function.to_string();
        let mut meant = all.clone();
        meant.retain(|name| names_function(&self.function, name));
        match Vec::from_iter(meant)[..] {
            [only] => Ok(only),
            [] => {
                let advice = match &nearest_names(&function, all)[..] {
                    [] => "`stepdiff show --tree` lists the calls".to_owned(),
                    near => format!("did you mean {}?", near.join(", ")),
                };
                Err(CallError::NoFunction { function, advice })
            }
            ref several => Err(CallError::SeveralFunctions {
                function,
                names: several.iter().map(|name| (*name).to_owned()).collect(),
            }),
        }
    }
}

/// A call lasts as long as its frame. An inlined one ends with its last event before the frame ends or
/// the next call of it begins, since the optimiser may put lines of the caller among its own.
fn span_from(trace: &Trace, function: &str, start: CallStart) -> Option<CallSpan> {
    let task = trace.task(start.position.task)?;
    let first = start.position.index;
    let mut cursor = trace.cursor(task);
    let begun = cursor.seek(first)?.fired()?;
    let (frame, depth) = (begun.hit.frame_start(), begun.hit.step.depth);
    let first_probe = (begun.hit.id, begun.index);
    let mut counter = CallCounter::new(trace);
    let mut is_inside = true;
    let mut end = first;
    let mut end_of_probes = first;
    let after = cursor.first(&EventSearch::new(first..u64::MAX, SiteSet::ALL), |event| {
        if let Some(fired) = event.fired() {
            let own_frame = fired.hit.stack().get(depth - 1);
            if own_frame.is_none_or(|it| it.data.history.start != frame) {
                return true;
            }
            if start.level > 0 && fired.hit.step.depth == depth {
                is_inside =
                    counter.share_level([first_probe, (fired.hit.id, fired.index)], start.level);
                let begins_again = counter
                    .follow(&fired)
                    .iter()
                    .any(|it| it.level == start.level);
                if is_inside && begins_again && event.position.index > first {
                    return true;
                }
            }
        }
        if is_inside {
            end = event.position.index + 1;
            if event.fired().is_some() {
                end_of_probes = end;
            }
        }
        false
    });
    let returns =
        after.is_some() || !matches!(task.ending(), Some(Ending::Killed(_) | Ending::Exited(1..)));
    // The return itself is not in the trace, and inputs after the last line are mostly the caller's.
    if returns {
        end = end_of_probes;
    }
    let mut has_site = vec![false; trace.sites().len()];
    cursor.first(&EventSearch::new(first..end, SiteSet::ALL), |event| {
        if let Some(fired) = event.fired() {
            has_site[fired.hit.id.0 as usize] = true;
        }
        false
    });
    Some(CallSpan {
        label: format!("call {} of {}", start.ordinal, escaped(function)),
        task: task.id,
        events: first..end,
        outer_frames: depth - 1,
        has_site,
        returns,
    })
}
