//! Finds two threads that update one variable from the same value, so that one update replaces the other.
//!
//! An *update* is a thread's write to shared memory, with its last read of that before. What a statement
//! reads and writes is taken from its source line, and which memory that is from its recorded values.
//! The trace must have exact times. Those are the times at which statements begin; a statement has ended
//! by its thread's next event in the same frame or an outer one.
//!
//! An update is lost if both reads had ended before either write began. That cannot be seen of a
//! statement such as `count++`, which does both. There the two updates must have overlapped and have
//! begun at the same value, and after both the value must have moved only by the step that the statement
//! usually makes.

use super::parts::number;
use super::source::path_uses;
use crate::trace::note::Note;
use crate::trace::raw::TaskId;
use crate::trace::{EventPosition, FiredProbe, Probe, RecordedTask, Site, StreamItem, Trace};
use crate::vars::{Data, Role, Variable};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;

/// Bounds memory. Updates of further memory are not followed.
const MAX_CELLS: usize = 1 << 16;
/// How many updates of a statement are looked at to learn its step.
const STEP_SAMPLES: u32 = 1000;

/// A statement that uses shared memory.
#[derive(Clone)]
pub struct SharedAccess<'t> {
    pub site: &'t Site,
    pub probe: &'t Probe,
    pub position: EventPosition,
    /// The variable, as the line names it.
    pub name: &'t str,
    /// What the memory held as it began.
    pub value: String,
    number: Option<i128>,
    /// The places of its event, and of the one by which it had ended, in the order of all events.
    began: u64,
    ended: u64,
}

#[derive(Clone)]
pub struct Update<'t> {
    pub read: SharedAccess<'t>,
    /// It may be the same statement.
    pub write: SharedAccess<'t>,
}

/// `replacing` has ended after `lost`, and has stored what it made of the value from before that.
pub struct Overlap<'t> {
    pub lost: Update<'t>,
    pub replacing: Update<'t>,
}

/// A file and a line.
type Line = (String, u32);

/// The lines of the two writes, the lower first. It is the same in every run.
pub type OverlapKey = [Line; 2];

/// What one statement does to one path.
pub struct PathAccess {
    /// An index among the probe's variables and globals.
    variable: usize,
    /// What follows the variable's name, and all of it as the line has it.
    path: String,
    name: String,
    last_name: String,
    reads: bool,
    writes: bool,
}

/// By site and probe, the accesses to what some statement of the trace writes.
pub struct Accesses(Vec<Vec<Vec<PathAccess>>>);

impl Accesses {
    pub fn of(trace: &Trace) -> Accesses {
        let of_site = |site: &Site| site.probes.iter().map(accesses_of).collect::<Vec<_>>();
        let mut by_site: Vec<_> = trace.sites().iter().map(of_site).collect();
        let writes = by_site.iter().flatten().flatten().filter(|it| it.writes);
        let written: FxHashSet<String> = writes.map(|it| it.last_name.clone()).collect();
        for accesses in by_site.iter_mut().flatten() {
            accesses.retain(|access| written.contains(&access.last_name));
        }
        Accesses(by_site)
    }
}

fn accesses_of(probe: &Probe) -> Vec<PathAccess> {
    let mut accesses: Vec<PathAccess> = Vec::new();
    for used in path_uses(probe.text.as_deref().unwrap_or_default()) {
        let dotted = used.names.join(".");
        let own_name = |it: &Variable| {
            it.name
                .trim_start_matches('$')
                .rsplit("::")
                .next()
                .unwrap_or_default()
                .to_owned()
        };
        let mut variables = probe.variables_and_globals().enumerate();
        let named = variables.clone().find_map(|(index, variable)| {
            let path = dotted.strip_prefix(&own_name(variable))?;
            (path.is_empty() || path.starts_with('.')).then(|| (index, variable, path.to_owned()))
        });
        // A method of C++ names its object's members alone.
        let member = || {
            variables
                .find(|(_, it)| it.name == "this")
                .map(|(index, it)| (index, it, format!(".{dotted}")))
        };
        let Some((index, variable, path)) = named.or_else(member) else {
            continue;
        };
        if path.is_empty() && variable.role != Role::Static {
            continue;
        }
        if let Some(known) = accesses
            .iter_mut()
            .find(|it| (it.variable, &it.path) == (index, &path))
        {
            known.reads |= used.reads;
            known.writes |= used.writes;
            continue;
        }
        let arrowed = used.names.join("->");
        let has_arrows = probe
            .text
            .as_ref()
            .is_some_and(|text| text.contains(&arrowed));
        accesses.push(PathAccess {
            variable: index,
            path,
            last_name: used.names.last().copied().unwrap_or_default().to_owned(),
            name: if has_arrows { arrowed } else { dotted },
            reads: used.reads,
            writes: used.writes,
        });
    }
    accesses
}

/// The address of the object, or 0 for a global and in a script, and the last name of the path.
type CellKey<'t> = (u64, &'t str);

/// A read that has not been followed by its thread's write yet.
struct OpenUpdate<'t> {
    read: SharedAccess<'t>,
    write: Option<SharedAccess<'t>>,
    /// The first update of another thread that has ended since.
    overtaken_by: Option<Update<'t>>,
}

#[derive(Default)]
struct Cell<'t> {
    open: FxHashMap<TaskId, OpenUpdate<'t>>,
    /// The last update, until the next access shows what it has left, with the one that it overlapped.
    unseen: Option<(Update<'t>, Option<Update<'t>>)>,
}

/// What one run shows.
#[derive(Default)]
pub struct UpdateSurvey<'t> {
    /// The first at each pair of lines, of those in which both reads came first.
    certain: BTreeMap<OverlapKey, Overlap<'t>>,
    /// The others, by how far the value moved over both updates.
    possible: BTreeMap<(OverlapKey, i128), Overlap<'t>>,
    /// By line, how often an update that no other overlapped moved the value by each step.
    steps: FxHashMap<Line, FxHashMap<i128, u32>>,
}

impl<'t> UpdateSurvey<'t> {
    pub fn of(trace: &'t Trace, accesses: &'t Accesses) -> UpdateSurvey<'t> {
        let mut survey = UpdateSurvey::default();
        for first in trace.tasks().iter().filter(|task| task.process == task.id) {
            let threads: Vec<&RecordedTask> = trace.process_of(first).collect();
            if threads.len() > 1 {
                survey.read_process(trace, accesses, threads);
            }
        }
        survey
    }

    /// The overlaps that have lost an update. The usual steps are those of a `passing` run.
    pub fn into_lost(self, passing: &FxHashMap<Line, i128>) -> BTreeMap<OverlapKey, Overlap<'t>> {
        let mut lost = self.certain;
        for ((key, moved), overlap) in self.possible {
            if passing.get(&line_of(&overlap.replacing.write)) == Some(&moved) {
                lost.entry(key).or_insert(overlap);
            }
        }
        lost
    }

    /// By line, the step of over half of its updates, if there is one.
    pub fn usual_steps(&self) -> FxHashMap<Line, i128> {
        let mut usual = FxHashMap::default();
        for (line, counts) in &self.steps {
            let all: u32 = counts.values().sum();
            let step = counts
                .iter()
                .find(|&(&step, &count)| step != 0 && 2 * count > all);
            usual.extend(step.map(|(&step, _)| (line.clone(), step)));
        }
        usual
    }

    fn read_process(
        &mut self,
        trace: &'t Trace,
        accesses: &'t Accesses,
        threads: Vec<&'t RecordedTask>,
    ) {
        let mut cells = FxHashMap::<CellKey, Cell>::default();
        // By thread, the cells of its statements that have not ended, each with the depth of its frame.
        let mut running = FxHashMap::<TaskId, Vec<(usize, CellKey)>>::default();
        let mut merged = trace.merged(threads);
        let mut now = 0;
        while let Some((stream, item)) = merged.next() {
            now += 1;
            let thread = stream.task().id;
            let depth = match item {
                StreamItem::Hit(hit) => hit.step.depth,
                StreamItem::Note(Note::End { .. }) => 0,
                StreamItem::Note(_) => continue,
            };
            let own = running.entry(thread).or_default();
            let has_event = |item: &StreamItem| !matches!(item, StreamItem::Hit(hit) if hit.probes().next().is_none());
            while has_event(&item)
                && let Some((_, key)) = own.pop_if(|(at, _)| *at >= depth)
            {
                if let Some(cell) = cells.get_mut(&key) {
                    self.end_statement(cell, thread, now);
                }
            }
            let StreamItem::Hit(hit) = item else {
                continue;
            };
            for fired in hit.fired() {
                for path in &accesses.0[hit.id.0 as usize][fired.index] {
                    if let Some((key, access)) = access_at(trace, &fired, path, now)
                        && (cells.len() < MAX_CELLS || cells.contains_key(&key))
                    {
                        self.begin_statement(cells.entry(key).or_default(), access, path);
                        own.push((depth, key));
                    }
                }
            }
        }
    }

    fn begin_statement(
        &mut self,
        cell: &mut Cell<'t>,
        access: SharedAccess<'t>,
        path: &PathAccess,
    ) {
        if let Some((update, overlapped)) = cell.unseen.take()
            && let Some(moved) = access
                .number
                .zip(update.read.number)
                .and_then(|(now, then)| now.checked_sub(then))
        {
            if let Some(lost) = overlapped {
                let overlap = Overlap {
                    lost,
                    replacing: update,
                };
                self.possible
                    .entry((overlap.key(), moved))
                    .or_insert(overlap);
            } else {
                let counts = self.steps.entry(line_of(&update.write)).or_default();
                if counts.values().sum::<u32>() < STEP_SAMPLES {
                    *counts.entry(moved).or_default() += 1;
                }
            }
        }
        let thread = access.position.task;
        if path.reads {
            let open = OpenUpdate {
                read: access.clone(),
                write: None,
                overtaken_by: None,
            };
            cell.open.insert(thread, open);
        }
        if let Some(open) = cell.open.get_mut(&thread).filter(|_| path.writes) {
            open.write = Some(access);
        }
    }

    fn end_statement(&mut self, cell: &mut Cell<'t>, thread: TaskId, now: u64) {
        let Some(open) = cell.open.get_mut(&thread) else {
            return;
        };
        open.read.ended = open.read.ended.min(now);
        let Some(write) = open.write.take() else {
            return;
        };
        let Some(OpenUpdate {
            read, overtaken_by, ..
        }) = cell.open.remove(&thread)
        else {
            return;
        };
        let update = Update { read, write };
        for other in cell.open.values_mut() {
            other.overtaken_by.get_or_insert_with(|| update.clone());
        }
        let overlapped = overtaken_by.filter(|it| it.read.value == update.read.value);
        if let Some(lost) = overlapped.clone()
            && update.read.ended <= lost.write.began
            && lost.read.ended <= update.write.began
        {
            let overlap = Overlap {
                lost,
                replacing: update.clone(),
            };
            self.certain.entry(overlap.key()).or_insert(overlap);
        }
        cell.unseen = Some((update, overlapped));
    }
}

impl Overlap<'_> {
    fn key(&self) -> OverlapKey {
        let mut key = [line_of(&self.lost.write), line_of(&self.replacing.write)];
        key.sort();
        key
    }
}

impl SharedAccess<'_> {
    /// Orders the accesses of one process.
    pub fn began(&self) -> u64 {
        self.began
    }
}

fn line_of(access: &SharedAccess) -> Line {
    (access.probe.file.to_string(), access.probe.line)
}

/// `None` if the path leads to nothing that was recorded, or to memory that is the frame's own.
fn access_at<'t>(
    trace: &'t Trace,
    fired: &FiredProbe,
    path: &'t PathAccess,
    now: u64,
) -> Option<(CellKey<'t>, SharedAccess<'t>)> {
    let site = trace.site(fired.hit.id);
    let probe = &site.probes[fired.index];
    let variable = probe.variables_and_globals().nth(path.variable)?;
    let whole = variable.value(trace.types(), &fired.hit);
    let part = whole.part(&path.path)?;
    let is_shared =
        part.behind.is_some() || variable.role == Role::Static || probe.language.is_some();
    if !is_shared || matches!(part.value.data, Data::Absent(_)) {
        return None;
    }
    let access = SharedAccess {
        site,
        probe,
        position: fired.hit.position_of(fired.index),
        name: &path.name,
        value: part.value.to_string(),
        number: number(&part.value.data),
        began: now,
        ended: u64::MAX,
    };
    Some(((part.behind.unwrap_or(0), &path.last_name), access))
}
