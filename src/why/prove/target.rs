//! Chooses, among the programs that two runs started, the one whose context to compare.

use crate::base::{Pair, Side};
use crate::trace::context::{ContextDifference, ContextItem, compare_contexts};
use crate::why::run::survey::{StartedProgram, TraceSurvey};
use std::cmp::Reverse;

/// How likely a pair of programs is to be the target. The fields count in their order, and the
/// greater value is the likelier.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TargetRank {
    /// It does more than start another program.
    is_no_wrapper: bool,
    ends_otherwise: bool,
    is_given_otherwise: bool,
    /// Where the two ended alike: it asked for a variable that differs.
    reads_a_difference: bool,
    /// Of those that ended otherwise, the first to start ranks highest, since its descendants
    /// inherit a change. Of the others the last does, since those before it mostly set the scene.
    by_start: i64,
}

/// Pairs of programs, the likeliest target first. Only those that satisfy `is_eligible` count.
pub fn candidates(
    surveys: Pair<&TraceSurvey>,
    is_eligible: impl Fn(&StartedProgram) -> bool,
) -> Vec<Pair<&StartedProgram>> {
    let eligible = Pair::of(|side| {
        let mut indexes = Vec::from_iter(0..surveys[side].programs.len());
        indexes.retain(|&index| is_eligible(&surveys[side].programs[index]));
        indexes
    });
    let programs = |indexes: Pair<usize>| Pair::of(|side| &surveys[side].programs[indexes[side]]);

    // Programs of one name pair up in the order of their starts.
    let mut unpaired_good = eligible.good.clone();
    let mut pairs = Vec::new();
    for &bad in &eligible.bad {
        let name = surveys.bad.programs[bad].name();
        let has_name = |&good: &usize| surveys.good.programs[good].name() == name;
        if let Some(position) = unpaired_good.iter().position(has_name) {
            pairs.push(Pair::new(unpaired_good.remove(position), bad));
        }
    }
    // What a program starts is its own doing, if it was told the same in both runs.
    let is_told_the_same = |bad: usize| {
        let mut with_it = pairs.iter().filter(|pair| pair.bad == bad);
        with_it.any(|&pair| {
            let both = programs(pair);
            !both.any(|it| it.only_passes_on())
                && both.good.context.arguments == both.bad.context.arguments
        })
    };
    let is_inside = |bad: usize| {
        let parent = |&index: &usize| surveys.bad.programs[index].parent;
        std::iter::successors(parent(&bad), parent).any(is_told_the_same)
    };
    let inside: Vec<usize> = (eligible.bad.iter().copied().filter(|&it| is_inside(it))).collect();
    pairs.retain(|pair| !inside.contains(&pair.bad));
    pairs.sort_by_cached_key(|&pair| Reverse(rank(programs(pair), pair.bad, surveys.bad)));

    // If no such pair ended otherwise, the last programs may be two builds under different names.
    let best_ends_otherwise = pairs
        .first()
        .is_some_and(|&best| ends_otherwise(programs(best)));
    if !best_ends_otherwise
        && let Some(last) = Pair::of(|side| eligible[side].last().copied()).transpose()
        && !inside.contains(&last.bad)
        && Side::BOTH
            .iter()
            .all(|&side| pairs.iter().all(|pair| pair[side] != last[side]))
    {
        pairs.insert(0, last);
    }
    pairs.into_iter().map(programs).collect()
}

fn ends_otherwise(programs: Pair<&StartedProgram>) -> bool {
    programs.good.ending != programs.bad.ending
}

/// `bad_index` is the index of the bad program in `bad_survey`.
fn rank(programs: Pair<&StartedProgram>, bad_index: usize, bad_survey: &TraceSurvey) -> TargetRank {
    let differences = compare_contexts(&programs.good.context, &programs.bad.context);
    let mut differing: Vec<ContextItem> = differences.iter().map(ContextDifference::item).collect();
    differing.retain(|item| !matches!(item, ContextItem::Attribute(_) | ContextItem::Mount(_)));
    let reads_a_difference = bad_survey.inputs.iter().any(|surveyed| {
        surveyed.program == bad_index
            && surveyed.input.is_getenv()
            && differing.iter().any(|item| surveyed.input.reveals(item))
    });
    let ends_otherwise = ends_otherwise(programs);
    let start = bad_index as i64;
    TargetRank {
        is_no_wrapper: !programs.all(|it| it.only_passes_on() || it.is_shell_line()),
        ends_otherwise,
        is_given_otherwise: !differing.is_empty(),
        reads_a_difference: reads_a_difference && !ends_otherwise,
        by_start: if ends_otherwise { -start } else { start },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::context::Context;
    use crate::trace::note::Ending;

    /// Each program is given as its name and its exit status.
    fn survey(programs: &[(&str, i32)]) -> TraceSurvey {
        let start = |&(name, status): &(&str, i32)| StartedProgram {
            context: Context {
                program: name.into(),
                ..Context::default()
            },
            ending: Some(Ending::Exited(status)),
            is_wrapper: name == "env",
            ..StartedProgram::default()
        };
        TraceSurvey {
            programs: programs.iter().map(start).collect(),
            ..TraceSurvey::default()
        }
    }

    fn best(good: &[(&str, i32)], bad: &[(&str, i32)]) -> Pair<String> {
        let surveys = Pair::new(survey(good), survey(bad));
        candidates(surveys.each_ref(), |_| true)[0].map(|it| it.name().display().to_string())
    }

    #[test]
    fn the_first_program_that_ends_otherwise_is_chosen_but_no_wrapper() {
        let run = |status| {
            [
                ("mkdir", 0),
                ("env", status),
                ("make", status),
                ("cc", status),
            ]
        };
        assert_eq!(best(&run(0), &run(1)).bad, "make");
    }

    #[test]
    fn where_all_end_alike_the_last_is_chosen() {
        let run = [("mkdir", 0), ("cp", 0), ("report", 0)];
        assert_eq!(best(&run, &run).bad, "report");
    }

    #[test]
    fn two_builds_pair_up_under_different_names() {
        let pair = best(&[("cp", 0), ("old", 0)], &[("cp", 0), ("new", 1)]);
        assert_eq!(pair, Pair::new("old".to_owned(), "new".to_owned()));
    }
}
