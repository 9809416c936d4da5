//! Runs whose context is one side's, with some of its differences taken from the other.

use crate::attach::context::Changes;
use crate::base::Bytes;
use crate::trace::context::{
    Context, Difference, Ids, Kind, differences, paired_arguments, signal_name,
};
use crate::why::run::runner::Launch;
use crate::why::run::streams::Streams;
use crate::why::{Error, Pair, Side};

pub struct Sides {
    pub launches: Pair<Launch>,
    /// What the target is given on each side.
    pub contexts: Pair<Context>,
    /// The contexts come from traces, and the launches give the target nothing of them.
    pub recorded: bool,
}

impl Sides {
    /// The differences that a re-run can swap.
    pub fn swappable(&self) -> Vec<Difference> {
        let mut all = differences(&self.contexts.good, &self.contexts.bad);
        all.retain(|difference| difference.kind != Kind::Other);
        all
    }

    /// The context of `base`, with the other side's half of each of `swapped`.
    pub fn hybrid(&self, base: Side, swapped: &[Difference]) -> Context {
        let (mut context, other) = (self.contexts[base].clone(), &self.contexts[base.other()]);
        for difference in swapped {
            swap(&mut context, other, difference);
        }
        context.arguments = self.arguments(base, swapped);
        if self.recorded && !swapped.is_empty() {
            context.ids = self.lesser_ids().cloned();
        }
        context
    }

    /// A variable or a directory that one user chose must not reach a process that has another's rights. So a mixture
    /// of two recorded contexts never runs as root unless both did.
    fn lesser_ids(&self) -> Option<&Ids> {
        let Pair { good, bad } = Pair::of(|side| self.contexts[side].ids.as_ref());
        if bad.is_some_and(|ids| ids.uid == 0 || ids.euid == 0) {
            good
        } else {
            bad
        }
    }

    fn arguments(&self, base: Side, swapped: &[Difference]) -> Vec<Bytes> {
        let lists = Pair::of(|side| &self.contexts[side].arguments);
        let choose = |crate::base::Pair { good, bad }: crate::base::Pair<Option<usize>>| {
            let words = Pair {
                good: good.map(|at| &lists.good[at]),
                bad: bad.map(|at| &lists.bad[at]),
            };
            let is_this = |difference: &Difference| {
                difference.kind == Kind::Arg
                    && Some(&difference.name)
                        == bad.or(good).map(|index| index.to_string()).as_ref()
                    && (&difference.good, &difference.bad)
                        == (
                            &words.good.map(Bytes::to_string),
                            &words.bad.map(Bytes::to_string),
                        )
            };
            words[if swapped.iter().any(is_this) {
                base.other()
            } else {
                base
            }]
            .cloned()
        };
        paired_arguments(lists.good, lists.bad)
            .into_iter()
            .filter_map(choose)
            .collect()
    }

    /// Starts `base` in such a way that its target has the context `wanted`.
    pub fn launch(
        &self,
        base: Side,
        wanted: &Context,
        streams: &mut Streams,
    ) -> Result<Launch, Error> {
        let launch = &self.launches[base];
        let changes = if self.recorded {
            let arguments = launch.command.iter().cloned().map(Bytes::from).collect();
            // It starts as a child of ours.
            let ours = crate::attach::context::capture(std::process::id() as i32);
            let given = Context {
                arguments,
                descriptors: ours.descriptors,
                limits: ours.limits,
                ..Context::default()
            };
            Changes {
                clear_environment: true,
                ignored_signals: Some(wanted.ignored_signals),
                blocked_signals: Some(wanted.blocked_signals),
                ..changes_between(&given, wanted, streams)?
            }
        } else {
            changes_between(&self.contexts[base], wanted, streams)?
        };
        Ok(Launch {
            changes,
            ..launch.clone()
        })
    }
}

fn swap(context: &mut Context, other: &Context, difference: &Difference) {
    let name = &difference.name;
    match difference.kind {
        Kind::Env => {
            let is_named =
                |entry: &Bytes| Bytes::from(entry.split_variable().0).to_string() == *name;
            context.environment.retain(|entry| !is_named(entry));
            context.environment.extend(
                other
                    .environment
                    .iter()
                    .find(|entry| is_named(entry))
                    .cloned(),
            );
        }
        Kind::Cwd => context.directory.clone_from(&other.directory),
        Kind::Umask => context.umask = other.umask,
        Kind::Rlimit => context
            .limits
            .extend(other.limits.get(name).map(|limit| (name.clone(), *limit))),
        Kind::Fd => {
            context
                .descriptors
                .retain(|descriptor| descriptor.number.to_string() != *name);
            context.descriptors.extend(
                name.parse()
                    .ok()
                    .and_then(|number| other.descriptor(number))
                    .cloned(),
            );
        }
        Kind::Signal => {
            let bit = (1..=64)
                .find(|&signal| signal_name(signal) == *name)
                .map_or(0, |signal| 1 << (signal - 1));
            context.ignored_signals ^= (context.ignored_signals ^ other.ignored_signals) & bit;
            context.blocked_signals ^= (context.blocked_signals ^ other.blocked_signals) & bit;
        }
        Kind::Id => match (&mut context.ids, &other.ids, name.as_str()) {
            (Some(ids), Some(other), "uid") => (ids.uid, ids.euid) = (other.uid, other.euid),
            (Some(ids), Some(other), "gid") => (ids.gid, ids.egid) = (other.gid, other.egid),
            (Some(ids), Some(other), _) => ids.groups.clone_from(&other.groups),
            _ => {}
        },
        Kind::Arg | Kind::File | Kind::Library | Kind::Other => {}
    }
}

fn changes_between(
    given: &Context,
    wanted: &Context,
    streams: &mut Streams,
) -> Result<Changes, Error> {
    fn changed<T: PartialEq + Clone>(given: &T, wanted: &T) -> Option<T> {
        (given != wanted).then(|| wanted.clone())
    }
    let (old, new) = (given.variables(), wanted.variables());
    let removed = old
        .keys()
        .filter(|&name| !new.contains_key(name))
        .map(|&name| (name.into(), None));
    let entries = wanted.environment.iter().map(Bytes::split_variable);
    let set = entries
        .filter(|(name, value)| new.get(name) == Some(value) && old.get(name) != Some(value));
    let mut descriptors = Vec::new();
    for descriptor in wanted
        .descriptors
        .iter()
        .filter(|&wanted| !given.descriptors.contains(wanted))
    {
        let file = streams
            .stand_in(descriptor, wanted.ids.as_ref())
            .map_err(Error::io("stand in for a descriptor"))?;
        descriptors.push((descriptor.number, Some(file)));
    }
    let closed = given
        .descriptors
        .iter()
        .filter(|given| wanted.descriptor(given.number).is_none());
    descriptors.extend(closed.map(|given| (given.number, None)));
    Ok(Changes {
        arguments: changed(&given.arguments, &wanted.arguments).map(|new| {
            crate::attach::context::ReplacedArguments {
                old: given.arguments.clone(),
                new,
            }
        }),
        variables: removed
            .chain(set.map(|(name, value)| (name.into(), Some(value.into()))))
            .collect(),
        clear_environment: false,
        directory: changed(&given.directory, &wanted.directory).flatten(),
        umask: changed(&given.umask, &wanted.umask).flatten(),
        limits: wanted
            .limits
            .clone()
            .into_iter()
            .filter(|(name, limit)| given.limits.get(name) != Some(limit))
            .collect(),
        ids: changed(&given.ids, &wanted.ids).flatten(),
        descriptors,
        ignored_signals: changed(&given.ignored_signals, &wanted.ignored_signals),
        blocked_signals: changed(&given.blocked_signals, &wanted.blocked_signals),
        hash_seed: None,
    })
}

/// Adds to `context` a meaningless variable of the same size for each that only `other` has.
///
/// Any variable lengthens each search of the environment and moves the stack. With the placebo, what is left between
/// the two runs is the variable's meaning.
pub fn add_placebos(context: &mut Context, other: &Context) {
    let lacking = other
        .environment
        .iter()
        .filter(|entry| !context.variables().contains_key(entry.split_variable().0));
    let placebo = |(index, entry): (usize, &Bytes)| {
        let (name, value) = entry.split_variable();
        let stem = format!("{}_PLACEBO", char::from(b'Q' + (index % 10) as u8));
        let name = stem.bytes().chain(std::iter::repeat(b'_')).take(name.len());
        Bytes(
            name.chain([b'='])
                .chain(value.iter().map(|_| b'0'))
                .collect(),
        )
    };
    let placebos: Vec<Bytes> = lacking.enumerate().map(placebo).collect();
    context.environment.extend(placebos);
}
