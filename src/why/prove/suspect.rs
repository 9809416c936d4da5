//! Names a cause that no re-run can swap: a file, a library, or something else about the process.

use crate::base::Bytes;
use crate::base::library_name;
use crate::trace::context::{Context, Difference, Input, Kind, differences};
use crate::why::Pair;
use crate::why::run::survey::Survey;
use indexmap::IndexMap;
use std::collections::BTreeSet;
use std::path::Path;

/// For each question, the inputs that answered it, without repeats.
type Answers<'s> = IndexMap<(&'s str, &'s Bytes), Vec<&'s Input>>;

/// What is compared of an answer.
type Aspect = fn(&Input) -> String;

/// Each side has at least one survey.
pub fn suspect(surveys: &Pair<Vec<&Survey>>, contexts: &Pair<Context>) -> Option<Difference> {
    let mut others = differences(&contexts.good, &contexts.bad);
    others.retain(|difference| difference.kind == Kind::Other);
    let named = |name: &str| {
        others
            .iter()
            .find(|difference| difference.name == name)
            .cloned()
    };
    let first = Pair::of(|side| surveys[side][0]);
    // Only repeated runs can show that a file's time is not simply that of the run.
    let is_repeated = surveys.good.len() > 1;
    named("program")
        .or_else(|| rebuilt_module(&first))
        // A filter makes files seem to differ.
        .or_else(|| named("seccomp"))
        .or_else(|| differing_input(surveys, Input::outcome))
        // A file that is mapped is never seen to be read.
        .or_else(|| {
            differing_input(surveys, |input| {
                format!("{} bytes", input.size.unwrap_or(0))
            })
        })
        .or_else(|| {
            differing_input(surveys, |input| {
                format!("modified at {}", input.modified.unwrap_or(0))
            })
            .filter(|_| is_repeated)
        })
        .or_else(|| others.first().cloned())
}

/// A module of one name that is another build on each side.
fn rebuilt_module(surveys: &Pair<&Survey>) -> Option<Difference> {
    surveys.bad.modules.iter().find_map(|(path, build_id)| {
        let namesakes = surveys
            .good
            .modules
            .iter()
            .filter(|(other, _)| library_name(other) == library_name(path));
        let builds: Vec<_> = namesakes.collect();
        let (good_path, good_id) = builds
            .first()
            .filter(|_| builds.iter().all(|(_, other)| other != build_id))?;
        let describe = |path: &str, id: &Option<String>| {
            format!(
                "{}, build-id {}",
                Bytes::from(path),
                Bytes::from(id.as_deref().unwrap_or("none"))
            )
        };
        let is_program = surveys
            .bad
            .programs
            .iter()
            .any(|program| *program.context.program == *path.as_bytes());
        Some(Difference {
            kind: if is_program {
                Kind::File
            } else {
                Kind::Library
            },
            name: Bytes::from(path.as_str()).to_string(),
            good: Some(describe(good_path, good_id)),
            bad: Some(describe(path, build_id)),
        })
    })
}

/// The first question about a file or stdin that has one answer in all good runs, and another in all bad ones.
fn differing_input(surveys: &Pair<Vec<&Survey>>, aspect: Aspect) -> Option<Difference> {
    let answers = Pair::of(|side| {
        surveys[side]
            .iter()
            .map(|survey| answers(survey, aspect))
            .collect::<Vec<_>>()
    });
    answers.bad[0].keys().find_map(|question| {
        let steady = Pair::try_of(|side| {
            let outcomes = |run: &Answers| {
                Some(Vec::from_iter(
                    run.get(question)?.iter().map(|input| aspect(input)),
                ))
            };
            let is_steady = answers[side]
                .iter()
                .all(|run| outcomes(run) == outcomes(&answers[side][0]));
            answers[side][0]
                .get(question)
                .filter(|_| is_steady)
                .ok_or(())
        });
        let Pair { good, bad } = steady.ok()?;
        let (good, bad) = good
            .iter()
            .zip(bad)
            .find(|(good, bad)| aspect(good) != aspect(bad))?;
        Some(name_input(
            &Pair {
                good: *good,
                bad: *bad,
            },
            &Pair::of(|side| surveys[side][0]),
            aspect,
        ))
    })
}

fn answers(survey: &Survey, aspect: Aspect) -> Answers<'_> {
    let mut answers = Answers::new();
    let is_stdin = |input: &Input| input.call.name() == "read" && input.fd == Some(0);
    for input in survey
        .inputs()
        .filter(|input| (input.is_about_file() || is_stdin(input)) && !input.is_volatile())
    {
        let earlier = answers.entry((input.call.name(), &input.name)).or_default();
        if earlier
            .last()
            .is_none_or(|last| aspect(last) != aspect(input))
        {
            earlier.push(input);
        }
    }
    answers
}

fn name_input(inputs: &Pair<&Input>, surveys: &Pair<&Survey>, aspect: Aspect) -> Difference {
    if let Some(entry) = differing_entry(inputs, surveys) {
        return entry;
    }
    let name = &inputs.bad.name;
    let modules = surveys.good.modules.iter().chain(&surveys.bad.modules);
    let (kind, name) = match inputs.bad.fd {
        Some(fd) if !inputs.bad.is_about_file() => (Kind::Fd, fd.to_string()),
        _ if modules.into_iter().any(|(path, _)| {
            path.contains(".so") && library_name(path) == library_name(&name.to_string())
        }) =>
        {
            (Kind::Library, name.to_string())
        }
        _ => (Kind::File, name.to_string()),
    };
    let outcome = |input: &Input| Some(format!("{}: {}", input.call, aspect(input)));
    Difference {
        kind,
        name,
        good: outcome(inputs.good),
        bad: outcome(inputs.bad),
    }
}

/// For two listings of a folder, an entry that only one has: for choice, one that the program went on to use.
fn differing_entry(inputs: &Pair<&Input>, surveys: &Pair<&Survey>) -> Option<Difference> {
    let listings = Pair::try_of(|side| {
        inputs[side]
            .value
            .as_ref()
            .filter(|_| inputs[side].call.name() == "readdir")
            .ok_or(())
    })
    .ok()?;
    let entries = Pair::of(|side| {
        listings[side]
            .split(|&byte| byte == b'/')
            .collect::<BTreeSet<_>>()
    });
    let odd: Vec<Bytes> = entries
        .good
        .symmetric_difference(&entries.bad)
        .map(|&entry| entry.into())
        .collect();
    let asked = surveys
        .good
        .inputs()
        .chain(surveys.bad.inputs())
        .filter(|input| input.is_about_file());
    let last_part = |path: &Path| path.file_name().map(|name| Bytes::from(name.to_owned()));
    let used =
        asked.filter_map(|input| Some((last_part(input.name.as_path())?, input.name.clone())));
    let (entry, path) = used
        .into_iter()
        .find(|(entry, _)| odd.contains(entry))
        .or_else(|| {
            let entry = odd.iter().find(|entry| !entry.is_empty())?;
            Some((
                entry.clone(),
                inputs.bad.name.as_path().join(entry.as_path()).into(),
            ))
        })?;
    let Pair { good, bad } = Pair::of(|side| {
        entries[side]
            .contains(&entry[..])
            .then(|| "present".to_owned())
    });
    Some(Difference {
        kind: Kind::File,
        name: path.to_string(),
        good,
        bad,
    })
}
