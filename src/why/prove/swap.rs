//! How each kind of difference in the context is swapped: one arm for each.

use crate::base::{Bytes, Pair, Side};
use crate::trace::context::{Context, ContextDifference, paired_arguments};

/// Whether a re-run can be given either value of this difference at its exec. The others act through
/// the answers to its calls, and are swapped as those.
pub fn is_swappable(difference: &ContextDifference) -> bool {
    use ContextDifference::{Attribute, Capabilities, File, Library, Mount, Program};
    !matches!(
        difference,
        Program(_)
            | Attribute { .. }
            | Capabilities(_)
            | Mount { .. }
            | File { .. }
            | Library { .. }
    )
}

/// The context of `base`, with the other side's value of each of `swapped`.
pub fn with_swapped(
    contexts: &Pair<Context>,
    base: Side,
    swapped: &[ContextDifference],
) -> Context {
    let mut context = contexts[base].clone();
    let mut swapped_arguments = Vec::new();
    let side = base.other();
    for difference in swapped {
        match difference {
            ContextDifference::Variable { name, values } => {
                set_variable(&mut context, name, values[side].as_ref());
            }
            // Each one that is added or removed moves the others, so they are swapped together.
            ContextDifference::Argument { indexes, .. } => swapped_arguments.push(*indexes),
            ContextDifference::Directory(paths) => context.directory = Some(paths[side].clone()),
            ContextDifference::Umask(masks) => context.umask = Some(masks[side]),
            ContextDifference::Personality(values) => context.personality = Some(values[side]),
            ContextDifference::Limit { name, limits } => {
                context.limits.insert(name.clone(), limits[side]);
            }
            ContextDifference::Descriptor { number, files } => {
                context.set_descriptor(*number, files[side].clone());
            }
            ContextDifference::Signal { number, states } => {
                context.set_signal_state(*number, states[side]);
            }
            ContextDifference::User(users) => {
                if let Some(ids) = &mut context.ids {
                    ids.uid = users[side].real;
                    ids.euid = users[side].effective;
                }
            }
            ContextDifference::Group(groups) => {
                if let Some(ids) = &mut context.ids {
                    ids.gid = groups[side].real;
                    ids.egid = groups[side].effective;
                }
            }
            ContextDifference::Groups(lists) => {
                if let Some(ids) = &mut context.ids {
                    ids.groups.clone_from(&lists[side]);
                }
            }
            ContextDifference::Program(_)
            | ContextDifference::Attribute { .. }
            | ContextDifference::File { .. }
            | ContextDifference::Capabilities(_)
            | ContextDifference::Mount { .. }
            | ContextDifference::Library { .. } => {}
        }
    }
    context.arguments = mixed_arguments(contexts, base, &swapped_arguments);
    context
}

fn set_variable(context: &mut Context, name: &[u8], value: Option<&Bytes>) {
    context
        .environment
        .retain(|entry| entry.split_variable().0 != name);
    if let Some(value) = value {
        context.environment.push(Bytes([name, value].join(&b'=')));
    }
}

fn mixed_arguments(
    contexts: &Pair<Context>,
    base: Side,
    swapped: &[Pair<Option<usize>>],
) -> Vec<Bytes> {
    let mut arguments = Vec::new();
    for indexes in paired_arguments(&contexts.good.arguments, &contexts.bad.arguments) {
        let side = if swapped.contains(&indexes) {
            base.other()
        } else {
            base
        };
        if let Some(index) = indexes[side] {
            arguments.push(contexts[side].arguments[index].clone());
        }
    }
    arguments
}
