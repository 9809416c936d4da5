//! Runs whose context is one side's, with some of its differences taken from the other.

use super::changes::changes_between;
use super::mixing::MixingRules;
use super::swap::{is_swappable, with_swapped};
use crate::attach::context::{Changes, capture};
use crate::base::{Bytes, Pair, Side};
use crate::trace::context::{Context, ContextDifference, ContextKind, FileKind, compare_contexts};
use crate::why::error::Error;
use crate::why::run::rerun::Launch;
use crate::why::run::streams::Streams;

/// Where the two contexts come from.
#[derive(Clone, Copy, PartialEq)]
pub enum ContextSource {
    /// Each launch is one of the user's commands, which gives the target its side's context.
    Commands,
    /// Each launch only names the program, and its whole context is set at its exec.
    Traces,
}

/// The two sides, as far as experiments need them.
pub struct Sides {
    pub launches: Pair<Launch>,
    /// What the target is given on each side.
    pub contexts: Pair<Context>,
    pub source: ContextSource,
    pub rules: MixingRules,
}

impl Sides {
    /// The differences that a re-run can swap, and may.
    pub fn swappable(&self) -> Vec<ContextDifference> {
        let mut all = compare_contexts(&self.contexts.good, &self.contexts.bad);
        all.retain(is_swappable);
        if self.rules.keeps_arguments {
            all.retain(|difference| difference.kind() != ContextKind::Arg);
        }
        all
    }

    /// Whether `base` may be run with any of the other side's values.
    pub fn may_change(&self, base: Side) -> bool {
        self.rules.refusals[base].is_none()
    }

    /// Whether the arguments differ, and must not be swapped.
    pub fn has_kept_arguments(&self) -> bool {
        self.rules.keeps_arguments && self.contexts.good.arguments != self.contexts.bad.arguments
    }

    /// A sentence for each kind of experiment that the rules leave out.
    pub fn experiments_left_out(&self) -> Vec<String> {
        let mut sentences = Vec::new();
        if !self.swappable().is_empty() {
            sentences.extend(self.rules.refusals.iter().flatten().cloned());
            sentences.dedup();
        }
        if self.has_kept_arguments() {
            sentences.push(
                "the target's arguments were not swapped, since it confines what it starts or \
                 changes its user; name the program inside with --name"
                    .to_owned(),
            );
        }
        sentences
    }

    /// The context of `base`, with the other side's value of each of `swapped`. `None` if the rules
    /// forbid it.
    pub fn hybrid(&self, base: Side, swapped: &[ContextDifference]) -> Option<Context> {
        if swapped.is_empty() {
            return Some(self.contexts[base].clone());
        }
        if !self.may_change(base) {
            return None;
        }
        let mut context = with_swapped(&self.contexts, base, swapped);
        if self.rules.ids.is_some() {
            context.ids.clone_from(&self.rules.ids);
        }
        Some(context)
    }

    /// How to start `base` so that its target has the context `wanted`.
    pub fn launch(
        &self,
        base: Side,
        wanted: &Context,
        streams: &mut Streams,
    ) -> Result<Launch, Error> {
        let launch = &self.launches[base];
        let changes = match self.source {
            ContextSource::Commands => changes_between(&self.contexts[base], wanted, streams)?,
            ContextSource::Traces => changes_from_scratch(launch, wanted, streams)?,
        };
        Ok(Launch {
            changes,
            ..launch.clone()
        })
    }
}

/// Changes that leave a program which we start ourselves nothing of our own context.
fn changes_from_scratch(
    launch: &Launch,
    wanted: &Context,
    streams: &mut Streams,
) -> Result<Changes, Error> {
    let ours = capture(std::process::id() as i32);
    let mut given = Context {
        arguments: launch.command.clone(),
        descriptors: ours.descriptors,
        limits: ours.limits,
        ..Context::default()
    };
    // It inherits our other descriptors, but its standard streams are the runner's.
    for descriptor in &mut given.descriptors {
        if descriptor.number <= libc::STDERR_FILENO {
            descriptor.kind = FileKind::Other;
        }
    }
    Ok(Changes {
        clear_environment: true,
        ignored_signals: Some(wanted.ignored_signals),
        blocked_signals: Some(wanted.blocked_signals),
        ..changes_between(&given, wanted, streams)?
    })
}

/// Adds to `context` a meaningless variable of the same size for each that only `other` has.
///
/// Any variable lengthens each search of the environment and moves the stack. With the placebo,
/// what is left between the two runs is the variable's meaning.
pub fn add_placebos(context: &mut Context, other: &Context) {
    let own = context.variables();
    let mut placebos = Vec::new();
    for (name, value) in other.environment.iter().map(Bytes::split_variable) {
        if own.contains_key(name) {
            continue;
        }
        // The first letter goes round from Q to Z, so that names cut to one length still differ.
        let letter = char::from(b'Q' + (placebos.len() % 10) as u8);
        let mut entry = format!("{letter}_PLACEBO").into_bytes();
        entry.resize(name.len(), b'_');
        entry.push(b'=');
        entry.resize(entry.len() + value.len(), b'0');
        placebos.push(Bytes(entry));
    }
    context.environment.extend(placebos);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::context::{ContextItem, Descriptor, Ids, Limit};

    fn words(text: &str) -> Vec<Bytes> {
        text.split_whitespace().map(Bytes::from).collect()
    }

    fn sides() -> Sides {
        let context = |side, arguments, environment, number: u32| Context {
            arguments: words(arguments),
            environment: words(environment),
            directory: Some(format!("/{side}").into()),
            umask: Some(number),
            limits: [(
                "RLIMIT_NOFILE".to_owned(),
                Limit {
                    soft: Some(number.into()),
                    hard: None,
                },
            )]
            .into(),
            ids: Some(Ids {
                uid: 1,
                euid: 1,
                gid: number,
                egid: number,
                groups: vec![number],
            }),
            descriptors: vec![Descriptor {
                number: number as i32,
                ..Descriptor::default()
            }],
            ignored_signals: number.into(),
            ..Context::default()
        };
        Sides {
            launches: Pair::default(),
            contexts: Pair::new(
                context("good", "ls a b", "A=1 B=1", 3),
                context("bad", "ls -l a c", "B=2 C=2", 4),
            ),
            source: ContextSource::Commands,
            rules: MixingRules::default(),
        }
    }

    #[test]
    fn swapping_every_difference_gives_the_other_side() {
        let sides = sides();
        for base in Side::BOTH {
            let hybrid = sides.hybrid(base, &sides.swappable()).unwrap();
            assert_eq!(compare_contexts(&hybrid, &sides.contexts[base.other()]), []);
        }
    }

    #[test]
    fn swapping_one_difference_changes_nothing_else() {
        let sides = sides();
        for difference in sides.swappable() {
            let hybrid = sides
                .hybrid(Side::Good, std::slice::from_ref(&difference))
                .unwrap();
            let changed = compare_contexts(&sides.contexts.good, &hybrid);
            let shown: Vec<_> = changed.iter().map(ContextDifference::shown).collect();
            assert_eq!(shown, [difference.shown()]);
        }
    }

    #[test]
    fn an_inserted_argument_keeps_its_position() {
        let sides = sides();
        let mut swapped = sides.swappable();
        swapped.retain(|difference| difference.item() == ContextItem::Argument(1));
        assert_eq!(
            sides.hybrid(Side::Good, &swapped).unwrap().arguments,
            words("ls -l a b")
        );
        assert_eq!(
            sides.hybrid(Side::Bad, &swapped).unwrap().arguments,
            words("ls a c")
        );
    }

    #[test]
    fn a_side_that_may_not_be_changed_has_no_hybrid() {
        let mut sides = sides();
        sides.rules.refusals.good = Some("confined".to_owned());
        assert_eq!(sides.hybrid(Side::Good, &sides.swappable()), None);
        assert_eq!(
            sides.hybrid(Side::Good, &[]),
            Some(sides.contexts.good.clone())
        );
    }

    #[test]
    fn a_placebo_has_the_size_of_the_missing_variable() {
        let with = |text| Context {
            environment: words(text),
            ..Context::default()
        };
        let mut context = with("A=1");
        add_placebos(&mut context, &with("A=2 POSIXLY_CORRECT=yes TZ=UTC"));
        assert_eq!(context, with("A=1 Q_PLACEBO______=000 R_=000"));
    }
}
