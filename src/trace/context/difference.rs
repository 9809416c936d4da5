//! How two runs differ in what they get from outside.
//!
//! A difference holds both of its values as they are, so that `why` can give either to a re-run.
//! Text is made from it for reports only, and is never read back.

use super::capability::describe_capabilities;
use super::item::{ContextItem, ContextKind};
use super::mount::MountedFileSystem;
use super::process::{Context, Descriptor, Limit, RealAndEffective, SIGNALS, SignalState};
use crate::base::{Bytes, Pair, Side, escaped};
use std::collections::BTreeSet;

/// The key of `Context::other` that has a difference of its own.
const CAPABILITIES: &str = "capabilities";

/// A value is `None` on a side that lacks the thing.
#[derive(Clone, Debug, PartialEq)]
pub enum ContextDifference {
    Variable {
        name: Bytes,
        values: Pair<Option<Bytes>>,
    },
    Argument {
        /// One of the pairs of `paired_arguments`.
        indexes: Pair<Option<usize>>,
        words: Pair<Option<Bytes>>,
    },
    Directory(Pair<Bytes>),
    Umask(Pair<u32>),
    Limit {
        name: String,
        limits: Pair<Limit>,
    },
    Descriptor {
        number: i32,
        files: Pair<Option<Descriptor>>,
    },
    Signal {
        number: i32,
        states: Pair<SignalState>,
    },
    User(Pair<RealAndEffective>),
    Group(Pair<RealAndEffective>),
    Groups(Pair<Vec<u32>>),
    Program(Pair<Bytes>),
    Personality(Pair<u32>),
    /// The file system that holds `point` on each side.
    Mount {
        point: Bytes,
        mounts: Pair<MountedFileSystem>,
    },
    /// The effective sets.
    Capabilities(Pair<u64>),
    Attribute {
        name: String,
        values: Pair<String>,
    },
    /// What the kernel answered about a file, in text that is escaped for a terminal.
    File {
        path: Bytes,
        answers: Pair<Option<String>>,
    },
    /// `builds` describes the file that each side loaded, in text that is escaped for a terminal.
    Library {
        path: Bytes,
        builds: Pair<String>,
    },
}

impl ContextDifference {
    /// The thing that differs.
    pub fn item(&self) -> ContextItem {
        match self {
            Self::Variable { name, .. } => ContextItem::Variable(name.clone()),
            Self::Argument { indexes, .. } => {
                ContextItem::Argument(indexes.bad.or(indexes.good).unwrap_or_default())
            }
            Self::Directory(_) => ContextItem::Directory,
            Self::Umask(_) => ContextItem::Umask,
            Self::Limit { name, .. } => ContextItem::Limit(name.clone()),
            Self::Descriptor { number, .. } => ContextItem::Descriptor(*number),
            Self::Signal { number, .. } => ContextItem::Signal(*number),
            Self::User(_) => ContextItem::User,
            Self::Group(_) => ContextItem::Group,
            Self::Groups(_) => ContextItem::Groups,
            Self::Program(_) => ContextItem::Program,
            Self::Personality(_) => ContextItem::Personality,
            Self::Mount { point, .. } => ContextItem::Mount(point.clone()),
            Self::Capabilities(_) => ContextItem::Attribute(CAPABILITIES.to_owned()),
            Self::Attribute { name, .. } => ContextItem::Attribute(name.clone()),
            Self::File { path, .. } => ContextItem::File(path.clone()),
            Self::Library { path, .. } => ContextItem::Library(path.clone()),
        }
    }

    pub fn kind(&self) -> ContextKind {
        self.item().kind()
    }

    /// Both values as a report shows them, escaped for a terminal.
    pub fn shown(&self) -> Pair<Option<String>> {
        Pair::of(|side| match self {
            Self::Variable { values, .. } => values[side].as_ref().map(Bytes::to_string),
            Self::Argument { words, .. } => words[side].as_ref().map(Bytes::to_string),
            Self::Directory(paths) | Self::Program(paths) => Some(paths[side].to_string()),
            Self::Umask(masks) => Some(format!("{:04o}", masks[side])),
            Self::Limit { limits, .. } => Some(limits[side].to_string()),
            Self::Descriptor { files, .. } => files[side].as_ref().map(Descriptor::to_string),
            Self::Signal { states, .. } => Some(states[side].to_string()),
            Self::User(ids) | Self::Group(ids) => Some(ids[side].to_string()),
            Self::Groups(groups) => Some(format!("{:?}", groups[side])),
            Self::Personality(values) => Some(describe_personality(values[side])),
            Self::Mount { mounts, .. } => Some(mounts[side].to_string()),
            Self::Capabilities(sets) => Some(describe_capabilities(sets[side], sets[side.other()])),
            Self::Attribute { values, .. } => Some(escaped(&values[side])),
            Self::File { answers, .. } => answers[side].clone(),
            Self::Library { builds, .. } => Some(builds[side].clone()),
        })
    }

    /// The number that a program would make of one side's value, if any.
    pub fn number(&self, side: Side) -> Option<i128> {
        match self {
            Self::Variable { values: texts, .. } | Self::Argument { words: texts, .. } => {
                let text = str::from_utf8(texts[side].as_ref()?).ok()?;
                text.split(' ').next()?.parse().ok()
            }
            Self::Umask(masks) => Some(masks[side].into()),
            Self::Limit { limits, .. } => limits[side].soft.map(i128::from),
            Self::User(ids) | Self::Group(ids) => Some(ids[side].real.into()),
            _ => None,
        }
    }
}

fn describe_personality(value: u32) -> String {
    if value == 0 {
        "the default".to_owned()
    } else if value & libc::ADDR_NO_RANDOMIZE as u32 != 0 {
        format!("{value:#x} (address-space randomisation off)")
    } else {
        format!("{value:#x}")
    }
}

/// All the differences between two contexts, by kind and then by name. Files and libraries are not
/// among them: those show in what a process asks for and loads.
pub fn compare_contexts(good: &Context, bad: &Context) -> Vec<ContextDifference> {
    let contexts = Pair::new(good, bad);
    let mut found = Vec::new();
    compare_variables(contexts, &mut found);
    compare_limits(contexts, &mut found);
    compare_descriptors(contexts, &mut found);
    compare_signals(contexts, &mut found);
    compare_ids(contexts, &mut found);
    compare_attributes(contexts, &mut found);
    compare_mounts(contexts, &mut found);
    if let Some(values) = known_to_differ(contexts.map(|context| context.personality)) {
        found.push(ContextDifference::Personality(values));
    }
    if let Some(paths) = known_to_differ(contexts.map(|context| context.directory.clone())) {
        found.push(ContextDifference::Directory(paths));
    }
    if let Some(masks) = known_to_differ(contexts.map(|context| context.umask)) {
        found.push(ContextDifference::Umask(masks));
    }
    if good.program != bad.program {
        let paths = contexts.map(|context| context.program.clone());
        found.push(ContextDifference::Program(paths));
    }
    found.sort_by_cached_key(|difference| difference.item().name());

    // Arguments keep their own order, in which 10 comes after 9.
    compare_arguments(contexts, &mut found);
    found.sort_by_cached_key(ContextDifference::kind);
    found
}

/// For something that every process has: `None` on a side means that it could not be read.
fn known_to_differ<T: PartialEq>(values: Pair<Option<T>>) -> Option<Pair<T>> {
    values.transpose().filter(|both| both.good != both.bad)
}

fn compare_variables(contexts: Pair<&Context>, found: &mut Vec<ContextDifference>) {
    let variables = contexts.map(Context::variables);
    let names: BTreeSet<_> = variables.iter().flat_map(|all| all.keys()).collect();
    for &name in names {
        let values = Pair::of(|side| variables[side].get(name).copied());
        if values.good != values.bad {
            found.push(ContextDifference::Variable {
                name: name.into(),
                values: values.map(|value| value.map(Bytes::from)),
            });
        }
    }
}

fn compare_arguments(contexts: Pair<&Context>, found: &mut Vec<ContextDifference>) {
    for indexes in paired_arguments(&contexts.good.arguments, &contexts.bad.arguments) {
        let words = Pair::of(|side| Some(contexts[side].arguments[indexes[side]?].clone()));
        if words.good != words.bad {
            found.push(ContextDifference::Argument { indexes, words });
        }
    }
}

fn compare_limits(contexts: Pair<&Context>, found: &mut Vec<ContextDifference>) {
    for name in contexts.good.limits.keys() {
        let limits = contexts.map(|context| context.limits.get(name).copied());
        if let Some(limits) = known_to_differ(limits) {
            let name = name.clone();
            found.push(ContextDifference::Limit { name, limits });
        }
    }
}

fn compare_descriptors(contexts: Pair<&Context>, found: &mut Vec<ContextDifference>) {
    let all = contexts.iter().flat_map(|context| &context.descriptors);
    let numbers: BTreeSet<i32> = all.map(|descriptor| descriptor.number).collect();
    for number in numbers {
        let files = contexts.map(|context| context.descriptor(number).cloned());
        let difference = ContextDifference::Descriptor { number, files };
        // What is not shown, such as the number of a pipe, is new in each run.
        let shown = difference.shown();
        if shown.good != shown.bad {
            found.push(difference);
        }
    }
}

fn compare_signals(contexts: Pair<&Context>, found: &mut Vec<ContextDifference>) {
    for number in SIGNALS {
        let states = contexts.map(|context| context.signal_state(number));
        if states.good != states.bad {
            found.push(ContextDifference::Signal { number, states });
        }
    }
}

fn compare_ids(contexts: Pair<&Context>, found: &mut Vec<ContextDifference>) {
    let Some(ids) = contexts.map(|context| context.ids.as_ref()).transpose() else {
        return;
    };
    if ids.good.user() != ids.bad.user() {
        found.push(ContextDifference::User(ids.map(|ids| ids.user())));
    }
    if ids.good.group() != ids.bad.group() {
        found.push(ContextDifference::Group(ids.map(|ids| ids.group())));
    }
    if ids.good.groups != ids.bad.groups {
        found.push(ContextDifference::Groups(ids.map(|ids| ids.groups.clone())));
    }
}

fn compare_attributes(contexts: Pair<&Context>, found: &mut Vec<ContextDifference>) {
    if let Some(sets) = known_to_differ(contexts.map(Context::capabilities)) {
        found.push(ContextDifference::Capabilities(sets));
    }
    for name in contexts
        .good
        .other
        .keys()
        .filter(|name| *name != CAPABILITIES)
    {
        let values = contexts.map(|context| context.other.get(name).cloned());
        if let Some(values) = known_to_differ(values) {
            let name = name.clone();
            found.push(ContextDifference::Attribute { name, values });
        }
    }
}

/// A container has dozens of mounts of its own. Only those are listed at which one side may write or
/// run programs and the other may not, or which both have but with other options.
fn compare_mounts(contexts: Pair<&Context>, found: &mut Vec<ContextDifference>) {
    let all = contexts.iter().flat_map(|context| &context.mounts);
    let points: BTreeSet<&Bytes> = all.map(|mount| &mount.point).collect();
    for point in points {
        let is_of_the_kernel = ["/proc", "/sys", "/dev"]
            .iter()
            .any(|folder| point.as_path().starts_with(folder));
        if is_of_the_kernel && point.as_path() != std::path::Path::new("/dev/shm") {
            continue;
        }
        let holding = contexts.map(|it| MountedFileSystem::holding(&it.mounts, point.as_path()));
        let Some(mounts) = holding.transpose() else {
            continue;
        };
        let differs_in = |option| mounts.good.has_option(option) != mounts.bad.has_option(option);
        let is_on_both = mounts.good.point == mounts.bad.point;
        if differs_in("ro")
            || differs_in("noexec")
            || (is_on_both && mounts.good.options != mounts.bad.options)
        {
            found.push(ContextDifference::Mount {
                point: point.clone(),
                mounts: mounts.map(MountedFileSystem::clone),
            });
        }
    }
}

/// Lines up two argument lists, so that one inserted option is one difference. Each pair holds the
/// indexes of two words that stand in the same place, or of one word that has no counterpart.
pub fn paired_arguments(good: &[Bytes], bad: &[Bytes]) -> Vec<Pair<Option<usize>>> {
    let mut pairs = Vec::new();
    for edit in similar::capture_diff_slices(similar::Algorithm::Myers, good, bad) {
        let mut ranges = Pair::new(edit.old_range(), edit.new_range());
        while ranges.any(|range| !range.is_empty()) {
            pairs.push(Pair::of(|side| ranges[side].next()));
        }
    }
    pairs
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

    fn items(good: &Context, bad: &Context) -> Vec<ContextItem> {
        let found = compare_contexts(good, bad);
        found.iter().map(ContextDifference::item).collect()
    }

    #[test]
    fn an_inserted_argument_is_one_difference() {
        let good = context(&["ls", "a", "b"], &[]);
        let bad = context(&["ls", "-l", "a", "b"], &[]);
        assert_eq!(items(&good, &bad), [ContextItem::Argument(1)]);
    }

    #[test]
    fn the_order_of_the_environment_is_no_difference_and_an_empty_value_is() {
        let good = context(&[], &["A=1", "B=2", "A=3"]);
        let bad = context(&[], &["B=2", "A=1", "C="]);
        assert_eq!(items(&good, &bad), [ContextItem::Variable("C".into())]);
    }

    #[test]
    fn values_that_are_shown_alike_still_differ() {
        let good = context(&[], &["A=\n"]);
        let bad = context(&[], &["A=\\n"]);
        assert_eq!(items(&good, &bad), [ContextItem::Variable("A".into())]);
    }

    #[test]
    fn a_context_from_a_later_version_still_opens() {
        let json = r#"{"new":1,"descriptors":[{"number":3,"kind":"new"}]}"#;
        let context: Context = serde_json::from_str(json).unwrap();
        assert_eq!(context.descriptors[0].number, 3);
    }
}
