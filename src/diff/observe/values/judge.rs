//! Decides what a difference between two values is: old, noise, an echo of an earlier finding, or a new one.

use super::describe::{detail, shown};
use super::leaves::{Leaf, Leaves, common_prefix, number, text};
use super::pairing::Paired;
use super::space::{Spaces, Words};
use super::{Frame, Here, Known, Open, Status, Tracker};
use crate::base::escaped;
use crate::diff::align::{BAD, GOOD, Spot};
use crate::diff::ledger::{EntryId, Filed, Ledger, Reason, Sighting};
use crate::diff::noise::calibration::Kinds;
use crate::diff::noise::hindsight::{Cell, Sharing};
use crate::diff::noise::{self, Scene};
use crate::diff::report::model::{Certainty, FindingKind, Noise};
use crate::diff::source;
use crate::vars::capture::Header;
use crate::vars::{Captured, Data, Role};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;

/// How many of the callers' variables are searched for the garbage that a pointer leads to.
const MAX_SEARCHED: usize = 64;
/// Links through globals are dear to find, so only this many findings get them.
const MAX_TRACED_BACK: usize = 100;
const MAX_REMEMBERED: usize = 1 << 16;

/// What is known of the way in which values came about.
#[derive(Default)]
pub struct Clues<'t> {
    /// The runs have just met again, after this parting.
    pub parting: Option<Status>,
    /// By slot key, the last statement to change it while the runs were apart.
    pub writers: FxHashMap<u64, Writer<'t>>,
    /// The row and the depth at which random bytes were last read, and whether the program itself plainly asked.
    pub random: Option<(u64, usize, bool)>,
    /// Names that were assigned under a difference. Globals are not captured, so this is the only link through them.
    pub assigned: FxHashMap<&'t str, EntryId>,
    /// The first finding to have had a pair of values, and the name that they had there.
    by_values: FxHashMap<[String; 2], (EntryId, String)>,
    noise_by_numbers: FxHashMap<[i128; 2], Noise>,
}

#[derive(Clone, Copy)]
pub struct Writer<'t> {
    pub side: usize,
    pub spot: &'t Spot<'t>,
}

pub(super) struct Judge<'a, 't> {
    pub here: &'a Here<'a, 't>,
    pub spaces: &'a Spaces<'t>,
    pub frames: &'a [Frame],
    pub open: &'a [Open<'t>],
    /// All those of the statement.
    pub variables: &'a [Paired<'t>],
    pub paired: Paired<'t>,
    pub words: &'a Words,
    /// The variable is seen for the first time in its frame.
    pub is_new: bool,
    pub is_unset: bool,
}

/// The statement that made a value what it is.
struct Blame<'t> {
    /// Where the finding stands.
    spot: &'t Spot<'t>,
    bad_line: Option<u32>,
    /// The statement that computed the value, which for a parameter is the caller's, and the depth of its frame.
    maker: Option<&'t Spot<'t>>,
    depth: usize,
    /// Only one run ran it.
    is_one_sided: bool,
}

/// The variables of one frame that differ, and the statement that it is running.
struct Scope<'a, 't> {
    open: &'a [Open<'t>],
    since: u64,
    began: u64,
    statement: Option<&'t Spot<'t>>,
}

impl<'t> Judge<'_, 't> {
    /// `before` is what was known of the variable, if it differed already.
    pub fn parts(
        &self,
        before: Option<Option<Vec<Known>>>,
        clues: &mut Clues<'t>,
        ledger: &mut Ledger,
    ) -> Vec<Known> {
        let values = self.paired.values(self.here);
        let leaves = Leaves::of(&self.paired.variables[GOOD].name, values.each_ref());
        if before.is_none() {
            ledger.count(Noise::Unknown, leaves.unknown);
        }
        let blame = self.blame(clues);
        let was_undecoded = matches!(before, Some(None));
        let before = before.flatten().unwrap_or_default();
        let before: FxHashMap<&str, &Known> =
            before.iter().map(|known| (&*known.path, known)).collect();
        let mut judge = |leaf: &Leaf| match before.get(&*leaf.path) {
            Some(known)
                if leaf
                    .values
                    .iter()
                    .zip(&known.data)
                    .all(|(value, data)| value.data == *data) =>
            {
                known.status
            }
            Some(known) if stays_found(known, leaf, ledger) => known.status,
            // Nothing says which parts of it have been set since.
            None if was_undecoded && leaf.path != leaf.name => Status::Noise(Noise::Unset),
            known => self.judge(leaf, known.copied(), &blame, clues, ledger),
        };
        let part = |leaf: &Leaf| Known {
            status: judge(leaf),
            path: leaf.path.clone(),
            name: leaf.name.to_owned(),
            data: leaf.values.map(|value| value.data.clone()),
        };
        let parts: Vec<Known> = leaves.found.iter().map(part).collect();
        if ledger.has_threads {
            before
                .values()
                .filter(|known| parts.iter().all(|part| part.path != known.path))
                .for_each(|known| known.heal(ledger));
        }
        parts
    }

    fn judge(
        &self,
        leaf: &Leaf,
        known: Option<&Known>,
        blame: &Blame<'t>,
        clues: &mut Clues<'t>,
        ledger: &mut Ledger,
    ) -> Status {
        let reveals = ledger.circumstances.behind_value(leaf);
        let scope = Scope::at(self.frames, self.open, blame.depth, blame.maker);
        let mut reasons = scope.reasons(clues, ledger);
        let is_explained = reveals.is_some()
            || reasons
                .iter()
                .any(|reason| reason.certainty == Certainty::Observed);
        let noise = match ledger.options.no_mask {
            _ if self.is_unset => Some(Noise::Unset),
            true => None,
            false if blame.spot.is_in_getenv() => Some(Noise::Environment),
            false if self.is_freed(leaf) => Some(Noise::FreshHeap),
            false => self
                .by_rule(leaf)
                .or_else(|| self.left_over(leaf, known, blame))
                .or_else(|| {
                    (!is_explained && !noise::shows_failure(leaf))
                        .then(|| self.derived(leaf, &scope, blame, clues))?
                }),
        };
        if let Some(noise) = noise {
            return self.put_aside(noise, leaf, blame, clues, ledger);
        }
        let values = shown(leaf, self.here.walkers);
        let cell = self.cell(leaf).filter(|_| ledger.has_threads);
        cell.iter().for_each(|cell| {
            ledger.races.see(
                cell,
                self.here.walkers[GOOD].task().tid,
                FxBuildHasher.hash_one(&values),
            )
        });
        let is_inherited = self.is_new
            && (leaf.behind.is_some() || self.paired.variables[GOOD].role != Role::Local);
        if let Some((from, name)) = clues.by_values.get(&values) {
            if is_inherited && name == leaf.name && !ledger.is_calibrating() {
                ledger.touch(*from);
                return Status::Found(Some(*from));
            }
            let is_telling = name == leaf.name || values.iter().any(|value| value.len() > 3);
            let certainty = if is_telling {
                Certainty::Observed
            } else {
                Certainty::Inferred
            };
            reasons.push(Reason {
                from: *from,
                certainty,
                why: "it has the same two values",
            });
        }
        if let Some(Status::Found(Some(from))) = clues.parting.filter(|_| blame.is_one_sided) {
            reasons.insert(
                0,
                Reason {
                    from,
                    certainty: Certainty::Observed,
                    why: "only one run ran the statement",
                },
            );
        }
        let filed = ledger.file(
            self.sighting(leaf, blame, reveals, &self.stack(blame)),
            self.here.nanos(),
        );
        match filed {
            Filed::Unstable => return self.put_aside(Noise::Unstable, leaf, blame, clues, ledger),
            Filed::New(id) => {
                let detail = detail(
                    leaf,
                    self.here.runs.types[GOOD],
                    blame.spot.probe.text.as_deref(),
                );
                clues
                    .by_values
                    .entry(values.clone())
                    .or_insert((id, leaf.name.to_owned()));
                ledger.describe(id, values, detail, reasons);
                let is_named = blame
                    .spot
                    .probe
                    .text
                    .as_deref()
                    .is_some_and(|line| source::names(line).any(|(name, _)| name == leaf.name));
                let changed_unasked =
                    cell.is_some() && leaf.path != leaf.name && !is_named && !self.is_new;
                ledger.entries[id].sharing = Sharing {
                    cell,
                    changed_unasked,
                    healed: 0,
                };
                ledger.entries[id].doubt = self.doubt(leaf, &scope).filter(|_| reveals.is_none());
            }
            Filed::Again(_) | Filed::Dropped => {}
        }
        Status::Found(filed.id())
    }

    fn doubt(&self, leaf: &Leaf, scope: &Scope) -> Option<Noise> {
        let (variable, walker) = (self.paired.variables[GOOD], &self.here.walkers[GOOD]);
        let is_visible_at = |spot: &Spot| {
            spot.probe
                .variables
                .iter()
                .any(|it| it.name == variable.name && !it.is_optimised_out())
        };
        let has_appeared = self.is_new
            || !walker
                .callers(self.here.events[GOOD].kept)
                .next()
                .is_some_and(is_visible_at);
        // Often it is a place for a result, to which nothing has been written yet.
        let may_be_unset = has_appeared && leaf.behind.is_some() && leaf.path != leaf.name;
        let walks_environment = scope.walks_environment().then_some(Noise::Environment);
        walks_environment
            .or(may_be_unset.then_some(Noise::Unset))
            .or_else(|| noise::resemblance(leaf))
    }

    /// The memory that holds the value, if other threads can reach it.
    fn cell(&self, leaf: &Leaf) -> Option<Cell> {
        let (hit, variable) = (self.here.walkers[GOOD].hit(), self.paired.variables[GOOD]);
        let own = hit
            .words(self.paired.slots[GOOD])
            .first()
            .filter(|_| variable.is_in_memory())
            .map(|&word| Header(word).addr());
        let addr = leaf
            .behind
            .map(|behind| behind[GOOD])
            .or(own.filter(|_| variable.role == Role::Static || leaf.path != leaf.name))?;
        let within = leaf
            .path
            .trim_start_matches('*')
            .strip_prefix(&*variable.name)
            .unwrap_or(leaf.name);
        Some((
            self.here.walkers[GOOD].task().pid,
            addr,
            within.replace("->", "."),
        ))
    }

    fn stack(&self, blame: &Blame<'t>) -> Vec<&'t Spot<'t>> {
        let event = self.here.events[GOOD];
        std::iter::once(blame.spot)
            .chain(self.here.walkers[GOOD].callers(event.kept.min(event.depth - 1)))
            .collect()
    }

    fn sighting<'s>(
        &self,
        leaf: &Leaf,
        blame: &Blame,
        reveals: Option<usize>,
        stack: &'s [&'s Spot],
    ) -> Sighting<'s> {
        Sighting {
            kind: FindingKind::Value,
            stack,
            bad_line: blame.bad_line,
            variable: Some(escaped(&leaf.path)),
            name: leaf.family(),
            kinds: Kinds::of(leaf.values.map(|value| &value.data)),
            reveals,
        }
    }

    fn put_aside(
        &self,
        noise: Noise,
        leaf: &Leaf,
        blame: &Blame,
        clues: &mut Clues,
        ledger: &mut Ledger,
    ) -> Status {
        let is_passed_on = matches!(
            noise,
            Noise::Pid | Noise::Clock | Noise::Random | Noise::Unstable | Noise::FileIdentity
        );
        if let Some(numbers) = leaf
            .numbers()
            .filter(|numbers| is_passed_on && numbers.iter().all(|it| it.unsigned_abs() > 255))
            && clues.noise_by_numbers.len() < MAX_REMEMBERED
        {
            clues.noise_by_numbers.insert(numbers, noise);
        }
        ledger.put_aside(noise, Some(blame.spot), Some(&escaped(&leaf.path)), || {
            shown(leaf, self.here.walkers)
        });
        Status::Noise(noise)
    }

    fn blame(&self, clues: &Clues<'t>) -> Blame<'t> {
        let Here {
            walkers, events, ..
        } = self.here;
        let last = |side: usize| {
            walkers[side]
                .stack
                .get(events[side].depth - 1)
                .copied()
                .flatten()
        };
        let (event, role) = (events[GOOD], self.paired.variables[GOOD].role);
        let line = |spot: &Spot| Some(spot.probe.line);
        let own = last(GOOD)
            .zip(last(BAD))
            .filter(|_| event.kept == event.depth && role != Role::Return);
        let is_argument = self.is_new && role == Role::Parameter;
        let Some((good, bad)) = own.filter(|(good, _)| {
            !is_argument && good.probe.function == event.spot.probe.function || !self.is_new
        }) else {
            let is_inlined = !event.spot.probe.inlined_into.is_empty() && own.is_some();
            let depth = if is_inlined || role == Role::Return {
                event.depth
            } else {
                event.kept.min(event.depth - 1)
            };
            let maker = walkers[GOOD].callers(depth.min(event.kept)).next();
            return Blame {
                spot: event.spot,
                bad_line: line(events[BAD].spot),
                maker,
                depth,
                is_one_sided: false,
            };
        };
        let blame = |spot, bad_line, is_one_sided| Blame {
            spot,
            bad_line,
            maker: Some(spot),
            depth: event.depth,
            is_one_sided,
        };
        if clues.parting.is_none() {
            return blame(good, line(bad), false);
        }
        let writer = [BAD, GOOD].into_iter().find_map(|side| {
            clues
                .writers
                .get(events[side].spot.site.slots.get(self.paired.slots[side])?)
        });
        match writer {
            Some(writer) => blame(
                writer.spot,
                line(writer.spot).filter(|_| writer.side == BAD),
                true,
            ),
            None => blame(good, line(bad).filter(|_| good.key == bad.key), true),
        }
    }

    fn is_freed(&self, leaf: &Leaf) -> bool {
        let Words {
            freed,
            others,
            reshaped,
            ..
        } = self.words;
        let is_text_there = leaf.texts().is_some()
            && leaf
                .behind
                .is_some_and(|behind| freed.contains(&behind[GOOD]));
        is_text_there || !freed.is_empty() && others.is_empty() && !reshaped
    }

    fn by_rule(&self, leaf: &Leaf) -> Option<Noise> {
        let hits = self.here.walkers.each_ref().map(|walker| walker.hit());
        let addresses = leaf.both(|data| {
            if let Data::Pointer { addr, .. } = data {
                Some(*addr)
            } else {
                None
            }
        });
        let symbols = addresses
            .and_then(|[good, bad]| Some([hits[GOOD].symbol(good)?, hits[BAD].symbol(bad)?]));
        noise::classify(
            leaf,
            &Scene {
                runs: self.here.runs,
                spaces: self.spaces,
                addresses: &self.words.addresses,
                symbols,
            },
        )
    }

    /// Memory that nobody has set, though the variable that leads to it is set.
    fn left_over(&self, leaf: &Leaf, known: Option<&Known>, blame: &Blame) -> Option<Noise> {
        if let Some(texts) = leaf.texts() {
            let at = common_prefix(texts);
            let was_there = |known: &Known| {
                (0..2).all(|side| {
                    text(&known.data[side]).is_some_and(|old| old.get(at) == texts[side].get(at))
                })
            };
            let is_old = known.is_some_and(|known| {
                matches!(
                    known.status,
                    Status::Noise(Noise::Unset | Noise::FreshHeap | Noise::StaleBuffer)
                ) && was_there(known)
            });
            let is_junk = |side: usize| {
                let tail = &texts[side][at..];
                tail.is_empty() || noise::is_garbled(tail) && !self.here.runs.was_given(side, tail)
            };
            let is_meant = !texts.iter().any(|text| noise::is_garbled(text))
                || leaf.behind.is_some_and(|it| self.spaces.are_static(it));
            if is_old && texts[GOOD] != texts[BAD]
                || self.is_new && !is_meant && is_junk(GOOD) && is_junk(BAD)
            {
                return Some(Noise::StaleBuffer);
            }
        }
        leaf.behind?;
        if blame
            .maker
            .and_then(|spot| spot.probe.text.as_deref())
            .is_some_and(noise::allocates)
        {
            return Some(Noise::FreshHeap);
        }
        let mut parts = self
            .open
            .iter()
            .rev()
            .take(MAX_SEARCHED)
            .filter_map(|open| open.parts.as_ref())
            .flatten();
        let is_same = |part: &&Known| {
            (0..2).all(|side| same_contents(&part.data[side], &leaf.values[side].data))
        };
        match parts.find(is_same)?.status {
            Status::Noise(noise @ (Noise::Unset | Noise::FreshHeap | Noise::StaleBuffer))
                if self.is_new =>
            {
                Some(noise)
            }
            _ => None,
        }
    }

    /// Noise that has been copied, or computed from.
    fn derived(&self, leaf: &Leaf, scope: &Scope, blame: &Blame, clues: &Clues) -> Option<Noise> {
        if let Some(noise) = leaf
            .numbers()
            .and_then(|numbers| clues.noise_by_numbers.get(&numbers))
        {
            return Some(*noise);
        }
        if let Some(Status::Noise(noise)) = clues.parting.filter(|_| blame.is_one_sided) {
            return Some(noise);
        }

        if let Some((_, depth, is_plain)) = clues.random.filter(|&(row, ..)| row >= scope.since)
            && (depth == blame.depth && is_plain || noise::looks_random(leaf))
        {
            return Some(Noise::Random);
        }
        let has_clock = || {
            self.open
                .iter()
                .rev()
                .take(MAX_SEARCHED)
                .flat_map(|open| open.parts.iter().flatten())
                .any(|part| {
                    part.status == Status::Noise(Noise::Clock)
                        && distance(part.data.each_ref())
                            == distance(leaf.values.map(|value| &value.data))
                })
        };
        if scope
            .statement
            .is_some_and(|spot| spot.probe.text.is_none())
            && leaf.numbers().is_some()
            && has_clock()
        {
            return Some(Noise::Clock);
        }
        let line = scope.statement?.probe.text.as_deref()?;
        let holds_address = |paired: &Paired| {
            let name = &paired.variables[GOOD].name;
            let numbers = || {
                Some(
                    paired
                        .values(self.here)
                        .map(|value| number(&value.data).unwrap_or(0) as u64),
                )
            };
            source::reads(line, name, name)
                && numbers().is_some_and(|it| it[GOOD] != it[BAD] && self.spaces.are_addresses(it))
        };
        noise::source_on(line)
            .or_else(|| scope.noise_read(line))
            .or_else(|| {
                self.variables
                    .iter()
                    .any(holds_address)
                    .then_some(Noise::Pointer)
            })
    }
}

/// A value that goes on differing is no news, unless it now shows a difference in context.
fn stays_found(known: &Known, leaf: &Leaf, ledger: &mut Ledger) -> bool {
    let Status::Found(id) = known.status else {
        return false;
    };
    id.inspect(|&id| ledger.touch(id));
    !ledger.is_calibrating() && ledger.circumstances.behind_value(leaf).is_none()
}

fn distance([good, bad]: [&Data; 2]) -> Option<i128> {
    number(bad)?.checked_sub(number(good)?)
}

fn same_contents(a: &Data, b: &Data) -> bool {
    a == b || text(a).is_some() && text(a) == text(b)
}

impl Here<'_, '_> {
    fn nanos(&self) -> u64 {
        self.walkers[GOOD]
            .nanos()
            .saturating_add(self.walkers[BAD].nanos())
    }
}

impl<'t> Tracker<'t> {
    /// Why the statement of the frame at this depth may have gone two ways, and whether it walks the environment.
    pub fn reasons(
        &self,
        depth: usize,
        statement: Option<&'t Spot<'t>>,
        clues: &Clues,
        ledger: &Ledger,
    ) -> (Vec<Reason>, bool) {
        let scope = Scope::at(&self.frames, &self.open, depth, statement);
        let mut reasons = scope.reasons(clues, ledger);
        if ledger.entries.len() < MAX_TRACED_BACK {
            reasons.extend(self.through_globals(&scope, depth));
        }
        (reasons, scope.walks_environment())
    }

    /// Globals are not captured. But an earlier line of the frame may have set one that the statement names, from a
    /// variable that differs.
    fn through_globals(&self, scope: &Scope, depth: usize) -> Option<Reason> {
        let (frame, probe) = (
            self.frames.get(depth.checked_sub(1)?)?,
            scope.statement?.probe,
        );
        let is_global = |name: &&str| {
            probe
                .variables
                .iter()
                .all(|variable| variable.name != *name)
        };
        let globals: Vec<&str> = source::names(probe.text.as_deref()?)
            .map(|(name, _)| name)
            .filter(is_global)
            .collect();
        let earlier = self
            .pairings
            .all
            .iter()
            .filter(|it| it.last_frame == frame.serial)
            .filter_map(|it| it.text);
        let setters =
            earlier.filter(|line| source::assigned(line).any(|name| globals.contains(&name)));
        let from = setters
            .flat_map(|line| scope.read_by(line))
            .filter_map(Known::entry)
            .max()?;
        Some(Reason {
            from,
            certainty: Certainty::Inferred,
            why: "the statement names what was set from it",
        })
    }

    /// Whether the statement reads a variable that further runs showed to be unstable, and none that is a finding.
    pub fn reads_unstable(&self, depth: usize, statement: &'t Spot<'t>) -> bool {
        let scope = Scope::at(&self.frames, &self.open, depth, Some(statement));
        statement.probe.text.as_deref().is_some_and(|line| {
            let statuses: Vec<Status> = scope.read_by(line).map(|part| part.status).collect();
            statuses.contains(&Status::Noise(Noise::Unstable))
                && !statuses.iter().any(|it| matches!(it, Status::Found(_)))
        })
    }
}

impl<'a, 't> Scope<'a, 't> {
    fn at(
        frames: &[Frame],
        open: &'a [Open<'t>],
        depth: usize,
        statement: Option<&'t Spot<'t>>,
    ) -> Scope<'a, 't> {
        let Some(frame) = depth.checked_sub(1).and_then(|index| frames.get(index)) else {
            return Scope {
                open: &[],
                since: u64::MAX,
                began: u64::MAX,
                statement,
            };
        };
        let end = frames.get(depth).map_or(open.len(), |next| next.open);
        Scope {
            open: &open[frame.open..end],
            since: frame.since,
            began: frame.began,
            statement,
        }
    }

    fn parts(&self) -> impl Iterator<Item = (&'t str, &'a Known)> {
        self.open
            .iter()
            .flat_map(|open| open.parts.iter().flatten().map(|part| (open.name, part)))
    }

    fn read_by(&self, line: &str) -> impl Iterator<Item = &'a Known> {
        self.parts()
            .filter(|(variable, part)| source::reads(line, variable, &part.name))
            .map(|(_, part)| part)
    }

    fn walks_environment(&self) -> bool {
        self.parts().any(|(variable, part)| {
            part.status == Status::Noise(Noise::Environment)
                && !["argv", "envp"].contains(&variable)
                && text(&part.data[GOOD]).is_none_or(|text| text.contains(&b'='))
        })
    }

    fn noise_read(&self, line: &str) -> Option<Noise> {
        self.read_by(line).find_map(|part| match part.status {
            Status::Noise(
                noise @ (Noise::Pid
                | Noise::Clock
                | Noise::Random
                | Noise::Unstable
                | Noise::FileIdentity),
            ) => Some(noise),
            Status::Noise(Noise::Pointer) if number(&part.data[GOOD]).is_some() => {
                Some(Noise::Pointer)
            }
            _ => None,
        })
    }

    fn reasons(&self, clues: &Clues, ledger: &Ledger) -> Vec<Reason> {
        let reason = |from, certainty, why| Reason {
            from,
            certainty,
            why,
        };

        let mut reasons = Vec::new();
        let (row, latest) = ledger.latest;
        if row > self.since {
            reasons.push(match ledger.entries[latest].finding.kind {
                FindingKind::Input => {
                    reason(latest, Certainty::Observed, "the statement asked for it")
                }
                _ => reason(
                    latest,
                    Certainty::Inferred,
                    "it differed while the statement ran",
                ),
            });
        }
        if let Some(line) = self.statement.and_then(|spot| spot.probe.text.as_deref()) {
            let read = self.read_by(line).filter_map(Known::entry).take(4);
            reasons.extend(
                read.map(|from| reason(from, Certainty::Observed, "the statement reads it")),
            );
            let assigned = source::names(line)
                .filter_map(|(name, _)| clues.assigned.get(name))
                .take(4);
            reasons.extend(assigned.map(|&from| {
                reason(
                    from,
                    Certainty::Inferred,
                    "the statement names what was set there",
                )
            }));
        } else if let Some(from) = self.parts().filter_map(|(_, part)| part.entry()).max() {
            reasons.push(reason(
                from,
                Certainty::Inferred,
                "it differs in the same frame",
            ));
        } else if row > self.began && reasons.is_empty() {
            reasons.push(reason(
                latest,
                Certainty::Inferred,
                "it came earlier in the same call",
            ));
        }
        reasons
    }
}
