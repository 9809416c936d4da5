//! Names a cause that no re-run can swap: a file, a library, or an attribute of the process.
//!
//! It is a guess, and is reported as one. `suspect` lists the guesses from the likeliest down.

use crate::base::{Bytes, Pair, Side, escaped, library_name};
use crate::trace::context::{
    Context, ContextDifference, ContextKind, Input, InputCall, compare_contexts,
};
use crate::why::run::survey::{LoadedFile, TraceSurvey};
use indexmap::IndexMap;
use std::collections::BTreeSet;

/// For each request of a run, its answers in their order, without repeats.
type AnswersByRequest<'s> = IndexMap<(&'s InputCall, &'s Bytes), Vec<&'s Input>>;

/// What is compared of two answers.
#[derive(Clone, Copy)]
enum Aspect {
    Outcome,
    Size,
    ModificationTime,
}

impl Aspect {
    fn of(self, input: &Input) -> String {
        match self {
            Aspect::Outcome => input.outcome(),
            Aspect::Size => format!("{} bytes", input.size.unwrap_or(0)),
            Aspect::ModificationTime => format!("modified at {}", input.modified.unwrap_or(0)),
        }
    }
}

/// The likeliest cause that cannot be swapped. Each side has at least one survey.
pub fn suspect(
    surveys: &Pair<Vec<&TraceSurvey>>,
    contexts: &Pair<Context>,
) -> Option<ContextDifference> {
    if contexts.good.program != contexts.bad.program {
        return Some(ContextDifference::Program(Pair::of(|it| {
            contexts[it].program.clone()
        })));
    }
    if let Some(module) = rebuilt_module(Pair::of(|side| surveys[side][0])) {
        return Some(module);
    }
    // A filter makes files seem to differ, so it comes before them.
    if let Some(filter) = differing_filter(contexts) {
        return Some(filter);
    }
    // A file that is mapped is never seen to be read, and shows only by its size.
    let mut aspects = vec![Aspect::Outcome, Aspect::Size];
    // Only repeated runs can show that a file's time is not simply that of the run.
    if surveys.good.len() > 1 {
        aspects.push(Aspect::ModificationTime);
    }
    for aspect in aspects {
        if let Some(input) = differing_input(surveys, aspect) {
            return Some(input);
        }
    }
    let differences = compare_contexts(&contexts.good, &contexts.bad);
    differences
        .into_iter()
        .find(|it| it.kind() == ContextKind::Other)
}

/// The difference, if only one side has a seccomp filter.
pub fn differing_filter(contexts: &Pair<Context>) -> Option<ContextDifference> {
    let differences = compare_contexts(&contexts.good, &contexts.bad);
    differences
        .into_iter()
        .find(|it| matches!(it, ContextDifference::Attribute { name, .. } if name == "seccomp"))
}

/// A module of one name that is another build on each side.
fn rebuilt_module(surveys: Pair<&TraceSurvey>) -> Option<ContextDifference> {
    for bad in &surveys.bad.modules {
        let has_same_name =
            |good: &&LoadedFile| library_name(&good.path) == library_name(&bad.path);
        let namesakes: Vec<_> = surveys.good.modules.iter().filter(has_same_name).collect();
        if namesakes.is_empty() || namesakes.iter().any(|good| good.build_id == bad.build_id) {
            continue;
        }
        let builds = Pair::new(namesakes[0], bad).map(|module| {
            let build_id = module.build_id.as_deref().unwrap_or("none");
            escaped(&format!("{}, build-id {build_id}", module.path))
        });
        let path = Bytes::from(bad.path.as_str());
        if surveys
            .bad
            .programs
            .iter()
            .any(|it| it.context.program == path)
        {
            let answers = builds.map(Some);
            return Some(ContextDifference::File { path, answers });
        }
        return Some(ContextDifference::Library { path, builds });
    }
    None
}

/// The first request about a file or stdin that has one answer in all good runs, and another in all
/// bad ones.
fn differing_input(surveys: &Pair<Vec<&TraceSurvey>>, aspect: Aspect) -> Option<ContextDifference> {
    let runs: Pair<Vec<AnswersByRequest>> = Pair::of(|side| {
        surveys[side]
            .iter()
            .map(|survey| answers(survey, aspect))
            .collect()
    });
    for request in runs.bad[0].keys() {
        let steady = Pair::of(|side| {
            let first = runs[side][0].get(request)?;
            for run in &runs[side][1..] {
                let others = run.get(request)?.iter().map(|it| aspect.of(it));
                if !others.eq(first.iter().map(|it| aspect.of(it))) {
                    return None;
                }
            }
            Some(first)
        });
        let Some(steady) = steady.transpose() else {
            continue;
        };
        for (&good, &bad) in steady.good.iter().zip(steady.bad) {
            if aspect.of(good) != aspect.of(bad) {
                let first_surveys = Pair::of(|side| surveys[side][0]);
                return Some(difference_behind(Pair { good, bad }, first_surveys, aspect));
            }
        }
    }
    None
}

fn answers(survey: &TraceSurvey, aspect: Aspect) -> AnswersByRequest<'_> {
    let mut answers = AnswersByRequest::new();
    for input in survey.inputs() {
        let reads_stdin = input.call == InputCall::Read && input.fd == Some(libc::STDIN_FILENO);
        if !(input.is_about_file() || reads_stdin) || input.is_volatile() {
            continue;
        }
        let earlier = answers.entry((&input.call, &input.name)).or_default();
        if earlier
            .last()
            .is_none_or(|last| aspect.of(last) != aspect.of(input))
        {
            earlier.push(input);
        }
    }
    answers
}

/// Names the thing about which one request got two answers.
fn difference_behind(
    inputs: Pair<&Input>,
    surveys: Pair<&TraceSurvey>,
    aspect: Aspect,
) -> ContextDifference {
    if let Some(entry) = differing_entry(inputs, surveys) {
        return entry;
    }
    let described = inputs.map(|input| format!("{}: {}", input.call, aspect.of(input)));
    if let Some(number) = inputs.bad.fd
        && !inputs.bad.is_about_file()
    {
        let answers = described.map(Some);
        return ContextDifference::Stream { number, answers };
    }
    let path = inputs.bad.name.clone();
    let text = String::from_utf8_lossy(&path);
    let is_library = surveys.any(|survey| {
        let mut loaded = survey.modules.iter().map(|module| &module.path);
        loaded.any(|it| it.contains(".so") && library_name(it) == library_name(&text))
    });
    if is_library {
        ContextDifference::Library {
            path,
            builds: described,
        }
    } else {
        ContextDifference::File {
            path,
            answers: described.map(Some),
        }
    }
}

/// For two listings of a folder, an entry that only one has. One that the program went on to use is
/// preferred.
fn differing_entry(inputs: Pair<&Input>, surveys: Pair<&TraceSurvey>) -> Option<ContextDifference> {
    if inputs.bad.call != InputCall::Readdir {
        return None;
    }
    let listings = inputs.map(|input| input.value.as_ref()).transpose()?;
    let entries: Pair<BTreeSet<Bytes>> =
        listings.map(|names| names.split(|&byte| byte == b'/').map(Bytes::from).collect());
    let mut one_sided: BTreeSet<&Bytes> = entries.good.symmetric_difference(&entries.bad).collect();
    one_sided.retain(|entry| !entry.is_empty());

    let last_component =
        |path: &Bytes| Bytes::from(path.as_path().file_name().unwrap_or_default().to_owned());
    let mut asked = surveys.into_iter().flat_map(TraceSurvey::inputs);
    let used = asked.find(|it| it.is_about_file() && one_sided.contains(&last_component(&it.name)));
    let path = match used {
        Some(input) => input.name.clone(),
        None => inputs
            .bad
            .name
            .as_path()
            .join(one_sided.first()?.as_path())
            .into(),
    };
    let mut answers = Pair::default();
    for side in Side::BOTH {
        if entries[side].contains(&last_component(&path)) {
            answers[side] = Some("present".to_owned());
        }
    }
    Some(ContextDifference::File { path, answers })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::context::ContextItem;
    use crate::why::run::survey::SurveyedInput;

    /// Each input is given as its call, its path and its answer.
    fn survey(inputs: &[(InputCall, &str, &str)]) -> TraceSurvey {
        let mut survey = TraceSurvey::default();
        for (call, path, answer) in inputs {
            let input = Input {
                call: call.clone(),
                name: (*path).into(),
                value: Some((*answer).into()),
                ..Input::default()
            };
            survey.inputs.push(SurveyedInput { program: 0, input });
        }
        survey
    }

    fn item(good: &[TraceSurvey], bad: &[TraceSurvey]) -> Option<ContextItem> {
        let surveys = Pair::new(good, bad).map(|all| all.iter().collect());
        suspect(&surveys, &Pair::default()).map(|difference| difference.item())
    }

    #[test]
    fn a_file_that_changes_in_every_run_is_passed_over() {
        let run = |log, setting| {
            survey(&[
                (InputCall::Read, "log", log),
                (InputCall::Read, "setting", setting),
            ])
        };
        let good = [run("1", "on"), run("4", "on")];
        let bad = [run("2", "off"), run("3", "off")];
        assert_eq!(item(&good, &bad), Some(ContextItem::File("setting".into())));
        assert_eq!(item(&good, &[run("2", "on"), run("3", "on")]), None);
    }

    #[test]
    fn of_the_new_entries_of_a_folder_the_one_that_was_opened_is_named() {
        let good = survey(&[(InputCall::Readdir, "/etc/d", "a")]);
        let bad = survey(&[
            (InputCall::Readdir, "/etc/d", "a/b~/c"),
            (InputCall::Open, "d/c", "ok"),
        ]);
        assert_eq!(item(&[good], &[bad]), Some(ContextItem::File("d/c".into())));
    }

    #[test]
    fn another_build_of_a_library_comes_before_any_file() {
        let run = |version: &str| {
            let mut survey = survey(&[(InputCall::Read, "setting", version)]);
            survey.modules.insert(LoadedFile {
                path: "/lib/libz.so.1".into(),
                build_id: Some(version.into()),
            });
            survey
        };
        let library = ContextItem::Library("/lib/libz.so.1".into());
        assert_eq!(item(&[run("aa")], &[run("bb")]), Some(library));
    }
}
