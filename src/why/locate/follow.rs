//! Records the steps of two launches, follows the symptom back through them, and tests the result.

use crate::attach::{self, context::GuardRules};
use crate::base::{Bytes, Pair, Side, base_name};
use crate::diff::{DependenceChain, Finding, LibraryStep, find_chain};
use crate::matcher::CodeScope;
use crate::record::{Selection, identity_of};
use crate::trace::context::ContextItem;
use crate::trace::steps::{ForcedStep, StepLog};
use crate::why::error::Error;
use crate::why::proof::Proof;
use crate::why::prove::hybrid::Sides;
use crate::why::run::rerun::{Coverage, Launch, Rerun, RunStatus};
use crate::why::run::runner::Rerunner;
use indexmap::IndexSet;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, SystemTime};

/// For each hit that `--max-hits` allows, this many steps of a run are kept. By default that makes 20
/// million, which take about 600 MB with their index.
const KEPT_STEPS_PER_HIT: u64 = 2;
/// A window reaches past the end of the last run by one part in this many, as the next may be longer.
const WINDOW_MARGIN: u64 = 20;
/// Each test of a link takes one run, and two more if it succeeds.
const MAX_TESTED_LINKS: usize = 3;
/// How soon an interrupt ends a search. Nobody notices a shorter time.
const INTERRUPT_CHECK: Duration = Duration::from_millis(50);

/// For each regular file, when it was last written.
type WriteTimes = BTreeMap<Bytes, SystemTime>;
/// The steps of both runs, and the numbers of the steps that were kept.
type WindowedLogs = (Pair<StepLog>, Range<u64>);

pub struct SymptomFollower<'a, 'o> {
    pub runner: &'a mut Rerunner<'o>,
    pub sides: &'a Sides,
    pub launches: &'a Pair<Launch>,
    /// Tells from outside which way a run went, if either.
    pub side_of: &'a dyn Fn(&Rerun) -> Option<Side>,
    pub proof: &'a mut Proof,
}

impl SymptomFollower<'_, '_> {
    /// `None` if the user has named the code to look at, if the program has no lines of its own, or if
    /// the steps show no path back to the cause.
    pub fn follow(&mut self, cause: &[ContextItem]) -> Result<Option<DependenceChain>, Error> {
        if self.runner.options.selection.names_places() || !self.runner.modules.may_have_own_lines()
        {
            return Ok(None);
        }
        self.runner
            .progress
            .begin_step("following the symptom back");
        match self.find(cause) {
            Err(Error::Interrupted) => Err(Error::Interrupted),
            // Tracing statements is tried next, and says what is wrong if it fails too.
            Err(error) => {
                self.proof.say_bound(format!(
                    "the runs could not be followed instruction by instruction, so the links are \
                     inferred: {error}"
                ));
                Ok(None)
            }
            Ok(chain) => Ok(chain),
        }
    }

    fn find(&mut self, cause: &[ContextItem]) -> Result<Option<DependenceChain>, Error> {
        let size = self
            .runner
            .options
            .max_hits
            .saturating_mul(KEPT_STEPS_PER_HIT);
        let size = size.min(u32::MAX.into());
        let write_times = self.write_times();
        let Some((logs, window)) = self.record_both(size)? else {
            return Ok(None);
        };
        let (is_start_cut, is_end_cut) = (window.start > 0, logs.bad.total > window.end);
        let mut unwritten = self.write_times();
        unwritten.retain(|path, time| write_times.get(path) == Some(time));
        let mut chain = search_until_interrupted(logs, cause)?;
        if !chain.is_whole || chain.links.is_empty() {
            if is_start_cut || is_end_cut {
                let missed = if is_end_cut {
                    "the origin and the symptom are not within the same"
                } else {
                    "the origin is not within the last"
                };
                self.proof.say_bound(format!(
                    "{missed} {} instructions of the bad run, so the links are inferred; --max-hits \
                     raises the bound",
                    indicatif::HumanCount(size)
                ));
            }
            return Ok(None);
        }
        chain.drop_copies_of_input();
        let scope = CodeScope::new(&[], &[], &self.runner.options.selection.excluded);
        let is_in_scope = |finding: &Finding| {
            let place = finding.location.as_ref();
            place.is_none_or(|it| scope.contains(&it.file, &it.function))
        };
        chain.links.retain(|link| is_in_scope(&link.finding));
        let library_line = chain.library_step.take().and_then(|it| self.line_of(it));
        chain.library_line = library_line.filter(is_in_scope);
        self.confirm(&mut chain, &unwritten)?;
        Ok(Some(chain))
    }

    /// Keeps at most `size` steps of each run.
    fn record_both(&mut self, size: u64) -> Result<Option<WindowedLogs>, Error> {
        let ending_at = |end: u64| end.saturating_sub(size)..end.max(size);
        let mut window = ending_at(0);
        let bad = self.record(Side::Bad, &window)?;
        let Some(bad) = bad.filter(|log| log.modules.iter().any(|module| module.has_own_lines))
        else {
            return Ok(None);
        };
        if bad.total > size {
            window = ending_at(bad.total + size / WINDOW_MARGIN);
        }
        let mut good = self.record(Side::Good, &window)?;
        // A run that has failed may go on for long, as to print a backtrace. Its end then has no counterpart, and
        // the symptom is in what it has written earlier.
        if let Some(total) = good.as_ref().map(|log| log.total)
            && window.start > 0
            && total < window.start + size / WINDOW_MARGIN
        {
            window = ending_at(total + size / 2);
            drop(good);
            good = self.record(Side::Good, &window)?;
        }
        let bad = if window.start == 0 {
            Some(bad)
        } else {
            drop(bad);
            self.record(Side::Bad, &window)?
        };
        Ok(Pair::new(good, bad).transpose().map(|logs| (logs, window)))
    }

    /// `None` unless that very library is here, with debug info.
    fn line_of(&self, step: LibraryStep) -> Option<Finding> {
        let module = self.runner.modules.open(Path::new(&step.module))?;
        if identity_of(&module) != step.identity {
            return None;
        }
        let frames = module.inline_chain(step.addr);
        let innermost = frames.first().filter(|frame| frame.line != 0)?;
        let functions = Vec::from_iter(frames.iter().filter_map(|it| it.function.clone()));
        Some(step.into_finding(&functions, innermost.file.as_ref()?, innermost.line))
    }

    /// `None` unless the run ends, and goes its side's way.
    fn record(&mut self, side: Side, window: &Range<u64>) -> Result<Option<StepLog>, Error> {
        let launch = self.launch(side);
        let run = self.runner.run(&launch, &Coverage::Steps(window.clone()))?;
        if run.observed.status == RunStatus::LetGo {
            self.proof.say_bound(format!(
                "the {} run is too long to follow instruction by instruction, so the links are \
                 inferred; --max-hits and --max-time raise the bound",
                side.name()
            ));
            return Ok(None);
        }
        if (self.side_of)(&run) != Some(side) {
            tracing::debug!(
                side = side.name(),
                "with its steps recorded, it went another way"
            );
            return Ok(None);
        }
        Ok(run.steps)
    }

    /// Tests the first links that can be forced, until one makes the bad run come good.
    fn confirm(
        &mut self,
        chain: &mut DependenceChain,
        unwritten: &WriteTimes,
    ) -> Result<(), Error> {
        let links = chain.links.iter_mut();
        let forceable = links.filter_map(|link| Some((link.forcing?, &mut link.finding)));
        for (step, finding) in forceable.take(MAX_TESTED_LINKS) {
            let control = ForcedStep {
                change: None,
                ..step
            };
            if self.force(step, unwritten)? == Some(Side::Good)
                && self.force(control, unwritten)? == Some(Side::Bad)
                && self.force(step, unwritten)? == Some(Side::Good)
            {
                finding.is_confirmed = true;
                break;
            }
        }
        Ok(())
    }

    /// Of the files that either command opens to change.
    fn write_times(&self) -> WriteTimes {
        let mut times = WriteTimes::new();
        for path in self.sides.bases.iter().flat_map(|base| &base.changed) {
            if let Ok(status) = std::fs::metadata(path.as_path())
                && status.is_file()
                && let Ok(time) = status.modified()
            {
                times.insert(path.clone(), time);
            }
        }
        times
    }

    /// Which way the bad run goes with a forced step, if either.
    ///
    /// It is then in a state that neither run was in, and must change only what those do. `unwritten`
    /// are the files that they open for writing and leave as they were, as one does a database.
    fn force(&mut self, step: ForcedStep, unwritten: &WriteTimes) -> Result<Option<Side>, Error> {
        let mut launch = self.launch(Side::Bad);
        let bases = &self.sides.bases;
        let mut rules = match launch.changes.swaps.guard {
            Some(rules) if !rules.guards_only_files => rules,
            _ => GuardRules {
                changed: &bases.good.changed | &bases.bad.changed,
                guards_only_files: false,
            },
        };
        rules.changed.retain(|path| !unwritten.contains_key(path));
        launch.changes.swaps.guard = Some(rules);
        // The chain stands without a test.
        match self.runner.run(&launch, &Coverage::Forced(step)) {
            Ok(run) if run.observed.survey.refused.is_empty() => return Ok((self.side_of)(&run)),
            Ok(run) => tracing::debug!(refused = ?run.observed.survey.refused, "no forced run"),
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            Err(error) => tracing::debug!(%error, "no forced run"),
        }
        Ok(None)
    }

    fn launch(&self, side: Side) -> Launch {
        // Equal addresses make equal pointers.
        Launch {
            fixed_addresses: self.launches.all(|it| it.changes.personality.is_none()),
            ..self.launches[side].clone()
        }
    }
}

/// The search changes nothing outside itself, so it is simply left behind at an interrupt.
fn search_until_interrupted(
    logs: Pair<StepLog>,
    cause: &[ContextItem],
) -> Result<DependenceChain, Error> {
    let cause = cause.to_vec();
    let (sender, receiver) = crossbeam_channel::bounded(1);
    std::thread::Builder::new()
        .spawn(move || _ = sender.send(find_chain(logs, &cause)))
        .map_err(Error::io("start a thread"))?;
    loop {
        match receiver.recv_timeout(INTERRUPT_CHECK) {
            Ok(chain) => return Ok(chain),
            Err(error) if error.is_disconnected() => {
                return Err(Error::io("search the steps")(std::io::Error::other(
                    "an internal error",
                )));
            }
            Err(_) if attach::stop_requested() => return Err(Error::Interrupted),
            Err(_) => {}
        }
    }
}

/// The functions that a chain passes through.
pub fn selection_along(chain: &DependenceChain) -> Selection {
    let mut files = IndexSet::new();
    let mut functions = IndexSet::new();
    for place in chain
        .links
        .iter()
        .filter_map(|it| it.finding.location.as_ref())
    {
        files.insert(base_name(&place.file).to_owned());
        functions.insert(place.function.clone());
    }
    Selection {
        files: files.into_iter().collect(),
        functions: functions.into_iter().collect(),
        ..Selection::default()
    }
}
