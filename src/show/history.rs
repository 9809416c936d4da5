//! Finds the events at which a variable has a new value.
//!
//! A value is recorded before its statement runs. So a change shows at the next event that has the
//! variable, and was made by the one before that, or by code that was not traced.

use super::filter::{probes_of, suggest};
use crate::trace::raw::TaskId;
use crate::trace::{FiredProbe, FrameStart, Probe, Site, Trace};
use crate::vars::{Data, Role, Variable};
use rustc_hash::FxHashMap;

/// A new value.
pub struct Change<'t> {
    /// The variable or its part, as the user has named it.
    pub name: String,
    pub value: String,
    /// The value that it had, and the last statement at which it had that.
    pub before: Option<(String, &'t Probe)>,
}

struct KnownValue<'t> {
    text: String,
    probe: &'t Probe,
    /// The task, and the `Hit::version` of its slot there. While those stay, nothing need be decoded.
    version: Option<(TaskId, u64)>,
}

/// By the function and the line that declare them.
type KnownValues<'t> = FxHashMap<(&'t str, u32), KnownValue<'t>>;

/// The variable that is asked about, at one probe.
#[derive(Clone, Copy)]
struct Followed<'t> {
    variable: &'t Variable,
    is_global: bool,
}

pub struct History<'t> {
    trace: &'t Trace,
    name: String,
    /// By site and probe.
    followed: Vec<Vec<Option<Followed<'t>>>>,
    /// For each task, those of each frame.
    locals: FxHashMap<TaskId, Vec<(Option<FrameStart>, KnownValues<'t>)>>,
    /// By process.
    statics: FxHashMap<TaskId, KnownValues<'t>>,
}

impl<'t> History<'t> {
    /// `name` is a variable, or a path such as `con->flags` or `items[2]`.
    pub fn new(trace: &'t Trace, name: &str) -> History<'t> {
        let of_probe = |probe: &'t Probe| {
            let is_named = |variable: &&Variable| path_within(name, variable).is_some();
            let local = probe.variables.iter().find(is_named);
            Some(Followed {
                variable: local.or(probe.globals.iter().find(is_named))?,
                // A script's globals have no line of their own.
                is_global: local.is_none_or(|it| it.role == Role::Static && it.line == 0),
            })
        };
        let of_site = |site: &'t Site| site.probes.iter().map(of_probe).collect();
        History {
            trace,
            name: name.to_owned(),
            followed: trace.sites().iter().map(of_site).collect(),
            locals: FxHashMap::default(),
            statics: FxHashMap::default(),
        }
    }

    /// Why no event shows a value.
    pub fn explain_no_change(&self) -> String {
        let name = &self.name;
        if self.trace.recording().vars.is_none() {
            return "the trace has no values; record it without --vars none".to_owned();
        }
        if self.followed.iter().flatten().any(Option::is_some) {
            return format!(
                "no event that passes has a value for `{name}`; it may be optimised out, or lie deeper \
                 than was recorded, in which case record with --vars deep"
            );
        }
        let variables = probes_of(self.trace).flat_map(Probe::variables_and_globals);
        let others = suggest(name, variables.map(|variable| variable.name.as_str()));
        format!("no event has a variable `{name}`{others}")
    }

    pub fn forget(&mut self, task: TaskId) {
        self.locals.remove(&task);
    }

    /// To be given every event, in time order.
    #[inline]
    pub fn follow(&mut self, fired: &FiredProbe) -> Option<Change<'t>> {
        let Followed {
            variable,
            is_global,
        } = self.followed[fired.hit.id.0 as usize][fired.index]?;
        let probe = &self.trace.site(fired.hit.id).probes[fired.index];
        let task = fired.hit.stream().task();
        let known = if variable.role == Role::Static {
            self.statics.entry(task.process).or_default()
        } else {
            let frames = self.locals.entry(task.id).or_default();
            frames.resize_with(fired.hit.step.depth, Default::default);
            let (start, known) = frames.last_mut()?;
            if std::mem::replace(start, fired.hit.frame_start()) != *start {
                known.clear();
            }
            known
        };
        let key = (if is_global { "" } else { &*probe.function }, variable.line);
        let version = variable
            .slot()
            .map(|slot| (task.id, fired.hit.version(slot)));
        match known.get_mut(&key) {
            Some(old) if version.is_some() && old.version == version => {
                old.probe = probe;
                return None;
            }
            // Until its declaration has run, a local in memory holds whatever was there before.
            None if variable.role == Role::Local
                && variable.is_in_memory()
                && variable.line >= probe.line =>
            {
                return None;
            }
            _ => {}
        }
        let whole = variable.value(self.trace.types(), &fired.hit);
        let part = whole.part(path_within(&self.name, variable)?)?.value;
        if matches!(part.data, Data::Absent(_)) {
            return None;
        }
        let value = part.to_string();
        let new = KnownValue {
            text: value.clone(),
            probe,
            version,
        };
        let before = known.insert(key, new).map(|old| (old.text, old.probe));
        if before.as_ref().is_some_and(|(old, _)| *old == value) {
            return None;
        }
        Some(Change {
            name: self.name.clone(),
            value,
            before,
        })
    }
}

/// What follows the variable's own name in `name`, if that names the variable or a part of it. A
/// script's variable may be named without its sigil.
pub fn path_within<'n>(name: &'n str, variable: &Variable) -> Option<&'n str> {
    let bare = variable.name.trim_start_matches(['$', '@', '%']);
    let path = name
        .strip_prefix(&variable.name)
        .or(name.strip_prefix(bare))?;
    (path.is_empty() || path.starts_with(['.', '[']) || path.starts_with("->")).then_some(path)
}
