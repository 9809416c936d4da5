//! What the recorder must change so that a target gets the context of a hybrid.

use crate::attach::context::{Changes, ReplacedArguments};
use crate::base::Bytes;
use crate::trace::context::Context;
use crate::why::error::Error;
use crate::why::run::streams::Streams;

/// The changes that turn the context `given` into `wanted`.
pub fn changes_between(
    given: &Context,
    wanted: &Context,
    streams: &mut Streams,
) -> Result<Changes, Error> {
    let mut changes = Changes {
        variables: changed_variables(given, wanted),
        ..Changes::default()
    };
    if given.arguments != wanted.arguments {
        changes.arguments = Some(ReplacedArguments {
            old: given.arguments.clone(),
            new: wanted.arguments.clone(),
        });
    }
    if given.directory != wanted.directory {
        changes.directory.clone_from(&wanted.directory);
    }
    if given.umask != wanted.umask {
        changes.umask = wanted.umask;
    }
    if given.personality != wanted.personality {
        changes.personality = wanted.personality;
    }
    if given.ids != wanted.ids {
        changes.ids.clone_from(&wanted.ids);
    }
    if given.ignored_signals != wanted.ignored_signals {
        changes.ignored_signals = Some(wanted.ignored_signals);
    }
    if given.blocked_signals != wanted.blocked_signals {
        changes.blocked_signals = Some(wanted.blocked_signals);
    }
    for (name, limit) in &wanted.limits {
        if given.limits.get(name) != Some(limit) {
            changes.limits.push((name.clone(), *limit));
        }
    }
    for descriptor in &wanted.descriptors {
        let old = given.descriptor(descriptor.number);
        if old == Some(descriptor) {
            continue;
        }
        if old.is_some_and(|old| old.is_same_file(descriptor)) {
            changes
                .descriptor_flags
                .push((descriptor.number, descriptor.flags));
        } else {
            let file = streams
                .stand_in(descriptor, wanted.ids.as_ref())
                .map_err(Error::io("stand in for a descriptor"))?;
            changes.descriptors.push((descriptor.number, Some(file)));
        }
    }
    for descriptor in &given.descriptors {
        if wanted.descriptor(descriptor.number).is_none() {
            changes.descriptors.push((descriptor.number, None));
        }
    }
    Ok(changes)
}

/// The variables to remove, and then those to set, in the order that `wanted` has them.
fn changed_variables(given: &Context, wanted: &Context) -> Vec<(Bytes, Option<Bytes>)> {
    let old = given.variables();
    let new = wanted.variables();
    let mut changes = Vec::new();
    for &name in old.keys() {
        if !new.contains_key(name) {
            changes.push((name.into(), None));
        }
    }
    for (name, value) in wanted.environment.iter().map(Bytes::split_variable) {
        // Of two entries with one name, only the first counts.
        let counts = new.get(name) == Some(&value);
        if counts && old.get(name) != Some(&value) {
            changes.push((name.into(), Some(value.into())));
        }
    }
    changes
}
