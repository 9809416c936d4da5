//! How two contexts differ.

use super::{Context, Ids};
use crate::base::Bytes;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Env,
    Arg,
    Cwd,
    Umask,
    Rlimit,
    Fd,
    Signal,
    File,
    Library,
    Id,
    Other,
}

impl Kind {
    /// As in the JSON.
    pub fn name(self) -> &'static str {
        match self {
            Kind::Env => "env",
            Kind::Arg => "arg",
            Kind::Cwd => "cwd",
            Kind::Umask => "umask",
            Kind::Rlimit => "rlimit",
            Kind::Fd => "fd",
            Kind::Signal => "signal",
            Kind::File => "file",
            Kind::Library => "library",
            Kind::Id => "id",
            Kind::Other => "other",
        }
    }

    /// Completes "the cause is …".
    pub fn phrase(self, name: &str) -> String {
        match self {
            Kind::Env => format!("the environment variable {name}"),
            Kind::Arg => format!("argument {name}"),
            Kind::Cwd => "the working directory".to_owned(),
            Kind::Rlimit => format!("the limit {name}"),
            Kind::Fd => format!("descriptor {name}"),
            Kind::Signal => format!("the state of {name}"),
            Kind::File => format!("the file {name}"),
            Kind::Library => format!("the library {name}"),
            Kind::Umask | Kind::Id | Kind::Other => format!("the {name}"),
        }
    }
}

/// All text is escaped for a terminal. A side is `None` where it lacks the thing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Difference {
    pub kind: Kind,
    pub name: String,
    pub good: Option<String>,
    pub bad: Option<String>,
}

type Facts = BTreeMap<(Kind, String), String>;

/// In the order of `Kind`. The kinds `file` and `library` are not among them: those show in inputs and loads.
pub fn differences(good: &Context, bad: &Context) -> Vec<Difference> {
    let (good_facts, bad_facts) = (facts(good), facts(bad));
    let keys: BTreeSet<_> = good_facts.keys().chain(bad_facts.keys()).collect();
    let mut found = argument_differences(&good.arguments, &bad.arguments);
    for key in keys {
        let (good, bad) = (good_facts.get(key), bad_facts.get(key));
        let may_be_absent = matches!(key.0, Kind::Env | Kind::Fd);
        if good != bad && (may_be_absent || (good.is_some() && bad.is_some())) {
            found.push(Difference {
                kind: key.0,
                name: key.1.clone(),
                good: good.cloned(),
                bad: bad.cloned(),
            });
        }
    }
    found.sort_by_key(|difference| difference.kind);
    found
}

fn facts(context: &Context) -> Facts {
    let mut facts = Facts::new();
    let mut add = |kind, name: &str, value: String| facts.insert((kind, name.to_owned()), value);
    for (name, value) in context.variables() {
        add(
            Kind::Env,
            &Bytes::from(name).to_string(),
            Bytes::from(value).to_string(),
        );
    }
    if let Some(directory) = &context.directory {
        add(Kind::Cwd, "cwd", directory.to_string());
    }
    if let Some(umask) = context.umask {
        add(Kind::Umask, "umask", format!("{umask:04o}"));
    }
    for (name, limit) in &context.limits {
        add(
            Kind::Rlimit,
            &Bytes::from(name.as_str()).to_string(),
            limit.to_string(),
        );
    }
    for descriptor in &context.descriptors {
        add(
            Kind::Fd,
            &descriptor.number.to_string(),
            descriptor.to_string(),
        );
    }
    for signal in 1..=64 {
        add(
            Kind::Signal,
            &signal_name(signal),
            signal_state(context, signal).to_owned(),
        );
    }
    if let Some(Ids {
        uid,
        euid,
        gid,
        egid,
        groups,
    }) = &context.ids
    {
        add(Kind::Id, "uid", real_and_effective(*uid, *euid));
        add(Kind::Id, "gid", real_and_effective(*gid, *egid));
        add(Kind::Id, "groups", format!("{groups:?}"));
    }
    add(Kind::Other, "program", context.program.to_string());
    for (name, value) in &context.other {
        add(
            Kind::Other,
            &Bytes::from(name.as_str()).to_string(),
            Bytes::from(value.as_str()).to_string(),
        );
    }
    facts
}

fn real_and_effective(real: u32, effective: u32) -> String {
    if real == effective {
        real.to_string()
    } else {
        format!("{real} (effective {effective})")
    }
}

fn signal_state(context: &Context, signal: i32) -> &'static str {
    let bit = 1 << (signal - 1);
    match (
        context.ignored_signals & bit != 0,
        context.blocked_signals & bit != 0,
    ) {
        (false, false) => "default",
        (true, false) => "ignored",
        (false, true) => "blocked",
        (true, true) => "ignored and blocked",
    }
}

/// `SIGCHLD`, or `SIG34` for a signal without a name.
pub fn signal_name(number: i32) -> String {
    nix::sys::signal::Signal::try_from(number)
        .map_or_else(|_| format!("SIG{number}"), |signal| signal.to_string())
}

/// Lines up two argument lists, so that one inserted option is one difference. Each pair holds indexes.
pub fn paired_arguments(good: &[Bytes], bad: &[Bytes]) -> Vec<(Option<usize>, Option<usize>)> {
    let mut pairs = Vec::new();
    for op in similar::capture_diff_slices(similar::Algorithm::Myers, good, bad) {
        let (mut good, mut bad) = (op.old_range(), op.new_range());
        pairs.extend(
            std::iter::repeat_with(|| (good.next(), bad.next()))
                .take_while(|pair| *pair != (None, None)),
        );
    }
    pairs
}

/// An argument is named by its index in the bad run, or in the good run if only that has it.
fn argument_differences(good: &[Bytes], bad: &[Bytes]) -> Vec<Difference> {
    let differences = paired_arguments(good, bad)
        .into_iter()
        .map(|(in_good, in_bad)| Difference {
            kind: Kind::Arg,
            name: in_bad.or(in_good).unwrap_or_default().to_string(),
            good: in_good.map(|index| good[index].to_string()),
            bad: in_bad.map(|index| bad[index].to_string()),
        });
    differences
        .filter(|difference| difference.good != difference.bad)
        .collect()
}

/// Whether a variable of this name, in the environment or in the program, probably holds a secret.
pub fn looks_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let anywhere = [
        "secret",
        "password",
        "passwd",
        "passphrase",
        "credential",
        "apikey",
        "api_key",
        "private_key",
    ];
    // In a program, `token` and `key` alone are mostly a parser's and a table's.
    let last_word = ["_token", "_key", "_pass", "_pwd", "_auth", "_cookie"];
    anywhere.iter().any(|word| name.contains(word))
        || last_word.iter().any(|word| name.ends_with(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn context(arguments: &[&str], environment: &[&str]) -> Context {
        let list = |words: &[&str]| words.iter().map(|&word| word.into()).collect();
        Context {
            arguments: list(arguments),
            environment: list(environment),
            ..Context::default()
        }
    }

    fn names(good: &Context, bad: &Context) -> Vec<String> {
        differences(good, bad)
            .iter()
            .map(|found| format!("{} {}", found.kind.name(), found.name))
            .collect()
    }

    #[test]
    fn an_inserted_argument_is_one_difference() {
        assert_eq!(
            names(
                &context(&["ls", "a", "b"], &[]),
                &context(&["ls", "-l", "a", "b"], &[])
            ),
            ["arg 1"]
        );
    }

    #[test]
    fn the_order_of_the_environment_is_no_difference_and_an_empty_value_is() {
        assert_eq!(
            names(
                &context(&[], &["A=1", "B=2", "A=3"]),
                &context(&[], &["B=2", "A=1", "C="])
            ),
            ["env C"]
        );
    }

    #[test]
    fn a_context_from_a_later_version_still_opens() {
        let json = r#"{"new":1,"descriptors":[{"number":3,"kind":"new"}]}"#;
        assert_eq!(
            serde_json::from_str::<Context>(json).unwrap().descriptors[0].number,
            3
        );
    }
}
