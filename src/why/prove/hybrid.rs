//! Runs that are one side's, with some of the differences taken from the other.

use super::changes::changes_between;
use super::give::{can_give, carries_data, give};
use super::mixing::{Mixing, MixingRules};
use super::suspect::{Suspect, SuspectGroup, grouped};
use super::swap::{is_swappable, with_swapped};
use crate::attach::context::{Changes, GuardRules, Swaps, capture};
use crate::base::{Bytes, Pair, Side};
use crate::trace::context::{Context, ContextDifference, FileKind};
use crate::why::differences::Difference;
use crate::why::differences::named::NamedDifference;
use crate::why::error::Error;
use crate::why::run::rerun::Launch;
use crate::why::run::store::ContentStore;
use crate::why::run::streams::{Streams, can_be_opened_again};
use std::collections::BTreeSet;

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
    /// All the differences, whole, the likeliest of each layer first.
    pub suspects: Vec<Suspect>,
    /// What those in the context lead to.
    pub named: Vec<NamedDifference>,
    pub bases: Pair<BaseRun>,
}

/// What is known of running one side as it stands.
#[derive(Clone, Default)]
pub struct BaseRun {
    /// It can be run here, and then goes its way.
    pub is_repeatable: bool,
    /// What it needs for that: the files and answers of its recording that have changed since.
    pub restored: Swaps,
    /// What its recording read from a piped stdin.
    pub stdin: Option<Bytes>,
    /// The paths that it changes, and the addresses that it uses.
    pub changed: BTreeSet<Bytes>,
}

pub struct Hybrid {
    base: Side,
    pub context: Context,
    swaps: Swaps,
    /// What it reads in place of a piped stdin.
    stdin: Option<Bytes>,
    /// Descriptors that get stand-ins although they are its own.
    stood_in: Vec<i32>,
}

impl Hybrid {
    pub fn is_guarded(&self) -> bool {
        self.swaps.guard.is_some()
    }
}

impl Sides {
    /// Whether `base` may be run with any of the other side's values.
    pub fn may_change(&self, base: Side) -> bool {
        self.bases[base].is_repeatable && !matches!(self.rules.mixing[base], Mixing::Refused(_))
    }

    /// Whether a run of `base` can be given the other side's value of a difference, and may be.
    pub fn may_give(&self, base: Side, difference: &Difference) -> bool {
        let is_possible = match difference {
            Difference::Context(ContextDifference::Argument { .. }) => !self.keeps_arguments(base),
            Difference::Context(ContextDifference::Directory(paths)) => {
                self.source == ContextSource::Commands || paths[base.other()].as_path().is_dir()
            }
            Difference::Context(difference) => is_swappable(difference),
            _ => can_give(difference, base.other()),
        };
        is_possible && self.may_change(base)
    }

    /// The suspects that `base` may be given.
    pub fn givable(&self, base: Side) -> Vec<Suspect> {
        let mut suspects = self.suspects.clone();
        suspects.retain(|suspect| self.may_give(base, &suspect.difference));
        suspects
    }

    /// The differences to which this one leads by naming paths.
    pub fn named_by(&self, difference: &Difference) -> impl Iterator<Item = &NamedDifference> {
        self.named.iter().filter(move |named| match difference {
            Difference::Context(by) => *by == named.by,
            _ => false,
        })
    }

    fn keeps_arguments(&self, base: Side) -> bool {
        self.rules.keeps_arguments || matches!(self.rules.mixing[base], Mixing::Guarded(_))
    }

    /// A sentence for each kind of experiment that the rules leave out.
    pub fn experiments_left_out(&self) -> Vec<String> {
        let mut sentences = Vec::new();
        let has_other_arguments = self.contexts.good.arguments != self.contexts.bad.arguments;
        for base in Side::BOTH {
            let (own, other) = (base.name(), base.other().name());
            match &self.rules.mixing[base] {
                _ if !self.bases[base].is_repeatable || self.suspects.is_empty() => {}
                Mixing::Refused(sentence) => sentences.push(sentence.clone()),
                Mixing::Guarded(missing) if has_other_arguments => sentences.push(format!(
                    "the {own} run was not given the {other} run's arguments, since only that ran \
                     with {missing}"
                )),
                Mixing::Guarded(_) | Mixing::Free => {}
            }
        }
        sentences.dedup();
        if self.rules.keeps_arguments && has_other_arguments {
            sentences.push(
                "the target's arguments were not swapped, since it confines what it starts or \
                 changes its user; name the program inside with --name"
                    .to_owned(),
            );
        }
        sentences
    }

    /// `base` with nothing changed.
    pub fn as_it_stands(&self, base: Side) -> Hybrid {
        Hybrid {
            base,
            context: self.contexts[base].clone(),
            swaps: self.bases[base].restored.clone(),
            stdin: self.bases[base].stdin.clone(),
            stood_in: Vec::new(),
        }
    }

    /// `base` with the other side's value of each of `swapped`, which it must be allowed.
    pub fn hybrid(
        &self,
        base: Side,
        swapped: &[Suspect],
        store: &ContentStore,
    ) -> Result<Hybrid, Error> {
        let mut hybrid = self.as_it_stands(base);
        let giver = base.other();
        let mut in_context = Vec::new();
        for SuspectGroup { difference, part } in grouped(swapped) {
            let mixed = part.map(|(edits, chosen)| edits.mixed(base, &chosen));
            match difference {
                Difference::Context(difference) => {
                    let mut difference = difference.clone();
                    if let (ContextDifference::Variable { values, .. }, Some(mixed)) =
                        (&mut difference, mixed)
                    {
                        values[giver] = mixed.map(Bytes);
                    }
                    if let ContextDifference::Descriptor { number: 0, .. } = difference {
                        hybrid.stdin = self.piped_input(giver);
                    }
                    in_context.push(difference);
                }
                Difference::Stdin(read) => {
                    hybrid.stdin = Some(mixed.flatten().map_or(read[giver].clone(), Bytes));
                }
                _ => {
                    let mixed = mixed.flatten();
                    give(
                        &mut hybrid.swaps,
                        difference,
                        [base, giver],
                        mixed.as_deref(),
                        store,
                    )
                    .map_err(Error::io("stand in for a file"))?;
                }
            }
        }
        hybrid.context = with_swapped(&self.contexts, base, &in_context);
        self.confine(&mut hybrid, swapped);
        Ok(hybrid)
    }

    /// `base` with its own value of each of `swapped`, brought about as the other side's would be. If
    /// that goes otherwise than `base` does, then swapping them proves nothing.
    pub fn control(
        &self,
        base: Side,
        swapped: &[Suspect],
        store: &ContentStore,
    ) -> Result<Hybrid, Error> {
        let mut control = self.as_it_stands(base);
        for SuspectGroup { difference, .. } in grouped(swapped) {
            match difference {
                Difference::Context(ContextDifference::Descriptor { number, files }) => {
                    // Its output goes elsewhere than it went, which alone may make a command fail.
                    if let Some(files) = files.each_ref().map(Option::as_ref).transpose()
                        && !files[base].is_read_only()
                        && !files.good.is_same_file(files.bad)
                        && !can_be_opened_again(files[base.other()])
                    {
                        control.stood_in.push(*number);
                    }
                }
                Difference::Stdin(read) => control.stdin = Some(read[base].clone()),
                _ => give(&mut control.swaps, difference, [base; 2], None, store)
                    .map_err(Error::io("stand in for a file"))?,
            }
        }
        // The ids are the one thing that a hybrid may change without being asked to.
        let changes_user = |suspect: &Suspect| {
            matches!(
                suspect.difference.in_context(),
                Some(
                    ContextDifference::User(_)
                        | ContextDifference::Group(_)
                        | ContextDifference::Groups(_)
                )
            )
        };
        if !swapped.iter().any(changes_user) {
            self.confine(&mut control, swapped);
        }
        Ok(control)
    }

    fn piped_input(&self, side: Side) -> Option<Bytes> {
        self.suspects.iter().find_map(|it| match &*it.difference {
            Difference::Stdin(read) if !read[side].is_empty() => Some(read[side].clone()),
            _ => None,
        })
    }

    /// Gives a run the ids and the guard that the rules ask for, if it gets data from the other side.
    fn confine(&self, hybrid: &mut Hybrid, swapped: &[Suspect]) {
        let base = hybrid.base;
        let is_data = |suspect: &Suspect| carries_data(&suspect.difference, base.other());
        if !swapped.iter().any(is_data) {
            return;
        }
        if self.rules.ids.is_some() {
            hybrid.context.ids.clone_from(&self.rules.ids);
        }
        if matches!(self.rules.mixing[base], Mixing::Guarded(_)) {
            let changed = self.bases[base].changed.clone();
            hybrid.swaps.guard = Some(GuardRules {
                changed,
                guards_only_files: false,
            });
        }
    }

    /// How to start a hybrid.
    pub fn launch(&self, hybrid: &Hybrid, streams: &mut Streams) -> Result<Launch, Error> {
        let launch = &self.launches[hybrid.base];
        let wanted = &hybrid.context;
        let mut changes = match self.source {
            ContextSource::Commands => {
                changes_between(&self.contexts[hybrid.base], wanted, streams)?
            }
            ContextSource::Traces => changes_from_scratch(launch, wanted, streams)?,
        };
        let failed = Error::io("stand in for a descriptor");
        let ids = wanted.ids.as_ref();
        for descriptor in hybrid
            .stood_in
            .iter()
            .filter_map(|it| wanted.descriptor(*it))
        {
            let file = streams.stand_in(descriptor, ids).map_err(&failed)?;
            changes.descriptors.push((descriptor.number, Some(file)));
        }
        if let Some(bytes) = &hybrid.stdin {
            let file = streams.input(bytes, ids).map_err(&failed)?;
            changes.descriptors.push((libc::STDIN_FILENO, Some(file)));
        }
        changes.swaps = hybrid.swaps.clone();
        // A recorded command may never have run here with these values. An old file's time, say, can make
        // it delete the new file that is here.
        if self.source == ContextSource::Traces && !changes.swaps.is_empty() {
            let mut changed = self.bases[hybrid.base].changed.clone();
            let other = &self.bases[hybrid.base.other()];
            changed.extend(
                other
                    .changed
                    .iter()
                    .filter(|_| other.is_repeatable)
                    .cloned(),
            );
            changes.swaps.guard.get_or_insert(GuardRules {
                changed,
                guards_only_files: true,
            });
        }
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
        personality: ours.personality,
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
    use crate::trace::context::{ContextItem, Descriptor, Ids, Limit, compare_contexts};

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
            suspects: Vec::new(),
            named: Vec::new(),
            bases: Pair::default(),
        }
    }

    fn hybrid(sides: &Sides, base: Side, swapped: &[ContextDifference]) -> Context {
        let folder = tempfile::tempdir().unwrap();
        let store = ContentStore::new(folder.path()).unwrap();
        let whole = |it: &ContextDifference| Suspect::whole(Difference::Context(it.clone()));
        let swapped: Vec<Suspect> = swapped.iter().map(whole).collect();
        sides.hybrid(base, &swapped, &store).unwrap().context
    }

    fn differences(sides: &Sides) -> Vec<ContextDifference> {
        compare_contexts(&sides.contexts.good, &sides.contexts.bad)
    }

    #[test]
    fn swapping_every_difference_gives_the_other_side() {
        let sides = sides();
        for base in Side::BOTH {
            let hybrid = hybrid(&sides, base, &differences(&sides));
            assert_eq!(compare_contexts(&hybrid, &sides.contexts[base.other()]), []);
        }
    }

    #[test]
    fn swapping_one_difference_changes_nothing_else() {
        let sides = sides();
        for difference in differences(&sides) {
            let hybrid = hybrid(&sides, Side::Good, std::slice::from_ref(&difference));
            let changed = compare_contexts(&sides.contexts.good, &hybrid);
            let shown: Vec<_> = changed.iter().map(ContextDifference::shown).collect();
            assert_eq!(shown, [difference.shown()]);
        }
    }

    #[test]
    fn an_inserted_argument_keeps_its_position() {
        let sides = sides();
        let mut swapped = differences(&sides);
        swapped.retain(|difference| difference.item() == ContextItem::Argument(1));
        assert_eq!(
            hybrid(&sides, Side::Good, &swapped).arguments,
            words("ls -l a b")
        );
        assert_eq!(
            hybrid(&sides, Side::Bad, &swapped).arguments,
            words("ls a c")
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
