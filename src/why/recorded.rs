//! Repeats recorded runs, and searches for the cause with those that go as they went.
//!
//! A daemon's output often goes nowhere, and a user's to a terminal, which would make any two such
//! runs differ in what we see of them. So both first write into our pipes. If that leads nowhere they
//! get descriptors of the recorded kinds, and are judged by their status or by the recorded
//! divergence.

use super::differences::{self, Difference};
use super::error::Error;
use super::locate::examine::{Examination, is_same_finding};
use super::locate::follow::SymptomFollower;
use super::proof::{BY_DIVERGENCE, Proof};
use super::prove::closest::bring_inputs_together;
use super::prove::complaint::Complaint;
use super::prove::give::{can_give, give, lacks_contents};
use super::prove::hybrid::{BaseRun, ContextSource, Sides};
use super::prove::judge::{RunJudge, Samples, Separation, Sign, alternating_sides};
use super::prove::mixing::{Mixing, MixingRules, TargetTree};
use super::prove::search::{Conclusion, in_order_of_suspicion, search};
use super::prove::suspect::Suspect;
use super::prove::trials::Trials;
use super::repro;
use super::run::rerun::{Coverage, KILLED, Launch, ObservedRun, Rerun, RunOutput, RunStatus};
use super::run::runner::Rerunner;
use super::run::survey::{StartedProgram, TraceSurvey};
use super::trust::TrustedRun;
use crate::base::{Bytes, Pair, Side};
use crate::diff::DependenceChain;
use crate::diff::Finding;
use crate::record::Selection;
use crate::trace::Trace;
use crate::trace::context::{ContentId, Context, Descriptor, FileKind};
use crate::trace::note::Ending;
use rustc_hash::FxHashSet;

/// A recorded run, from its target down.
pub struct RecordedRun<'t> {
    trace: &'t Trace,
    pub observed: ObservedRun,
    /// Its output is all in `observed`. The first release did not record any.
    knows_output: bool,
}

impl<'t> RecordedRun<'t> {
    /// `target` is the index of the target among the trace's programs.
    pub fn new(trace: &'t Trace, target: usize, side: Side) -> RecordedRun<'t> {
        let survey = TraceSurvey::of_tree(trace, target);
        let program = &survey.programs[0];
        let knows_output = trace.service().inputs
            && program.context.monotonic_clock.is_some()
            && !survey.streams[1..].iter().any(|stream| stream.is_cut);
        let mut observed = ObservedRun {
            status: match program.ending {
                Some(Ending::Exited(status)) => RunStatus::Exited(status),
                Some(Ending::Killed(signal)) => RunStatus::Exited(KILLED.saturating_add(signal)),
                Some(Ending::Detached) | None => RunStatus::TimedOut,
            },
            output: RunOutput::default(),
            passed_check: Some(side == Side::Good),
            written: Vec::new(),
            survey,
        };
        if knows_output {
            observed.use_noted_output();
        }
        RecordedRun {
            trace,
            observed,
            knows_output,
        }
    }

    pub fn target(&self) -> &StartedProgram {
        &self.observed.survey.programs[0]
    }

    /// The size of the files that it claims to have kept. Equal contents count once.
    fn kept_bytes(&self) -> u64 {
        let records = self.observed.survey.files.records.values();
        let kept = records.filter(|record| record.is_kept);
        let ids: FxHashSet<ContentId> = kept.filter_map(|it| it.state.contents).collect();
        ids.iter().fold(0, |sum, id| sum.saturating_add(id.size))
    }

    /// What was traced when it was recorded.
    fn coverage(&self) -> Coverage {
        if self.trace.sites().is_empty() {
            return Coverage::Outside;
        }
        Coverage::Statements {
            selection: Selection {
                exact_time: false,
                ..Selection::of_recording(self.trace.recording())
            },
            allow_empty: false,
        }
    }
}

/// How a search ended, and all the differences that it had before it.
pub type Searched = (Conclusion, Vec<Suspect>);

#[derive(Clone, Copy, PartialEq)]
enum OutputTo {
    OurPipes,
    RecordedKinds,
}

pub struct TraceReruns<'a, 'o, 't> {
    pub runner: Rerunner<'o>,
    pub recordings: &'a mut Pair<RecordedRun<'t>>,
    pub runs: Pair<TrustedRun>,
    /// Paths that are no differences.
    pub ignored: &'a [Bytes],
    pub proof: &'a mut Proof,
    /// From the cause that was proved to the symptom.
    pub chain: Option<DependenceChain>,
}

impl TraceReruns<'_, '_, '_> {
    /// `finding` is the first of the recorded traces. Returns `None` if there was no search, or it was
    /// cut short.
    pub fn search(&mut self, finding: Option<&Finding>) -> Result<Option<Searched>, Error> {
        let mut searched = None;
        for output in [OutputTo::OurPipes, OutputTo::RecordedKinds] {
            let (sides, reruns) = self.repeat_both(output)?;
            if !sides.bases.any(|base| base.is_repeatable) {
                continue;
            }
            let said_before = self.proof.evidence.len();
            let conclusion = match self.learn_judge(&sides, &reruns, output) {
                Some(judge) => {
                    let side_of = |run: &Rerun| match output {
                        OutputTo::OurPipes => judge.side_of(&run.observed),
                        OutputTo::RecordedKinds => judge.side_of(&run.observed.as_noted()),
                    };
                    self.experiment(&sides, Coverage::Outside, &side_of, Some(&judge))?
                }
                None if output == OutputTo::OurPipes && !self.proof.flaky => continue,
                None => self.search_by_divergence(&sides, finding)?,
            };
            self.proof.evidence.drain(..said_before);
            self.say_what_was_not_repeated(&sides, &reruns);
            let outputs = self.runs.each_ref().map(|run| {
                let outputs = [1, 2].map(|number| run.context.descriptor(number));
                outputs.map(|file| file.map(Descriptor::to_string))
            });
            let may_find_more =
                matches!(conclusion, Some(Conclusion::NotFound(_))) && outputs.good != outputs.bad;
            searched = conclusion.map(|it| (it, sides.suspects)).or(searched);
            if !may_find_more {
                return Ok(searched);
            }
        }
        if searched.is_none() {
            self.proof
                .say("none: run again here, neither side goes as it was recorded");
        }
        Ok(searched)
    }

    /// Runs each side that can be run, and returns its runs.
    fn repeat_both(&mut self, output: OutputTo) -> Result<(Sides, Pair<Vec<ObservedRun>>), Error> {
        self.runner
            .progress
            .begin_step("repeating the recorded runs");
        let mut sides = self.sides(output);
        let mut reruns = Pair::<Vec<ObservedRun>>::default();
        for side in alternating_sides(self.runner.options.runs) {
            // One run that goes astray is enough to see that the side does.
            let has_strayed = !reruns[side].is_empty() && !sides.bases[side].is_repeatable;
            if self.runs[side].obstacle.is_some() || has_strayed {
                continue;
            }
            let mut run = self.repeat(&sides, side, output)?;
            if reruns[side].is_empty() {
                for recording in self.recordings.iter_mut() {
                    recording
                        .observed
                        .survey
                        .files
                        .borrow_contents(&run.survey.files);
                }
                if side == Side::Good && !self.goes_as_recorded(&run, side) {
                    self.restore_good(&mut sides, &run.survey)?;
                    if !sides.bases.good.restored.is_empty() {
                        run = self.repeat(&sides, side, output)?;
                    }
                }
                sides.bases[side].is_repeatable = self.goes_as_recorded(&run, side);
                sides.bases[side].changed = run.survey.files.changed.clone();
            }
            reruns[side].push(run);
        }
        let surveys = self
            .recordings
            .each_ref()
            .map(|it| vec![&it.observed.survey]);
        let found = differences::find(&surveys, &sides.contexts, self.ignored);
        sides.named = differences::named::find(&surveys, &sides.contexts, &found);
        let named = sides.named.iter().map(|it| &it.difference);
        self.unpack(found.iter().chain(named), Side::BOTH)?;
        sides.suspects = in_order_of_suspicion(found, surveys.bad[0]);
        Ok((sides, reruns))
    }

    fn repeat(
        &mut self,
        sides: &Sides,
        side: Side,
        output: OutputTo,
    ) -> Result<ObservedRun, Error> {
        let launch = Launch {
            keeps_files: true,
            ..sides.launch(&sides.as_it_stands(side), &mut self.runner.streams)?
        };
        let mut observed = self.runner.run_plain(&launch, side)?.observed;
        if output == OutputTo::RecordedKinds {
            observed.use_noted_output();
        }
        Ok(observed)
    }

    fn goes_as_recorded(&self, run: &ObservedRun, side: Side) -> bool {
        let recorded = &self.recordings[side].observed;
        if run.passed_check.is_some() {
            return run.passed_check == recorded.passed_check;
        }
        let was_ended_from_outside = matches!(
            self.recordings[side].target().ending,
            Some(Ending::Killed(libc::SIGTERM | libc::SIGKILL | libc::SIGINT))
        );
        match (recorded.status, run.status) {
            // We do not know how it would have ended.
            (RunStatus::TimedOut, _) => true,
            (_, RunStatus::TimedOut) => was_ended_from_outside,
            (recorded, again) if recorded != again => false,
            _ if side == Side::Good || !self.recordings.all(|it| it.knows_output) => true,
            _ => {
                let recorded = self.recordings.each_ref().map(|it| vec![&it.observed]);
                Complaint::learn(&recorded).is_made_by(run)
            }
        }
    }

    /// Has the good side get back the files and answers of its recording that `rerun` found changed.
    fn restore_good(&self, sides: &mut Sides, rerun: &TraceSurvey) -> Result<(), Error> {
        // Here the recording stands as the second side of a comparison.
        let surveys = Pair::new(vec![rerun], vec![&self.recordings.good.observed.survey]);
        let contexts = Pair::of(|_| sides.contexts.good.clone());
        let mut changed = differences::find(&surveys, &contexts, self.ignored);
        changed.retain(|it| it.is_known() && can_give(it, Side::Bad));
        self.unpack(&changed, [Side::Good; 2])?;
        let recorded = &self.recordings.good.observed.survey;
        sides.bases.good.changed = &recorded.files.changed | &rerun.files.changed;
        for difference in &changed {
            let restored = &mut sides.bases.good.restored;
            give(restored, difference, Side::BOTH, None, &self.runner.store)
                .map_err(Error::io("stand in for a file"))?;
        }
        Ok(())
    }

    /// Copies the files that the differences need into the store. `sources` has the recording in
    /// which to look for each side's.
    fn unpack<'d>(
        &self,
        found: impl IntoIterator<Item = &'d Difference>,
        sources: [Side; 2],
    ) -> Result<(), Error> {
        let store = &self.runner.store;
        for source in sources {
            // Zeros pack so well that a small trace could fill the temporary folder.
            if self.recordings[source].kept_bytes() > ContentId::MAX_TOTAL_BYTES {
                return Err(Error::TooManyKeptBytes(source.name()));
            }
        }
        for difference in found {
            let Difference::File(file) = difference else {
                continue;
            };
            for (side, source) in Side::BOTH.into_iter().zip(sources) {
                let id = file.states[side].as_ref().and_then(|state| state.contents);
                let Some(id) = id.filter(|&id| store.path(id).is_err()) else {
                    continue;
                };
                let trace = self.recordings[source].trace;
                let bytes = trace.contents(id).map_err(|damage| {
                    let (path, side) = (&file.paths[side], source.name());
                    Error::Record(format!(
                        "{path} in the {side} trace cannot be read: {damage}"
                    ))
                })?;
                store
                    .put(&bytes)
                    .map_err(Error::io("write a temporary file"))?;
            }
        }
        Ok(())
    }

    /// A side that could not be repeated is known only by its recording.
    fn learn_judge(
        &mut self,
        sides: &Sides,
        reruns: &Pair<Vec<ObservedRun>>,
        output: OutputTo,
    ) -> Option<RunJudge> {
        let has_check = self.runner.options.check.is_some();
        let recorded = Pair::of(|side| ObservedRun {
            passed_check: has_check.then_some(side == Side::Good),
            ..self.recordings[side].observed.without_survey()
        });
        let samples: Samples = Pair::of(|side| match sides.bases[side].is_repeatable {
            true => reruns[side].iter().collect(),
            false => vec![&recorded[side]],
        });
        let is_repeated = sides.bases.all(|base| base.is_repeatable);
        let knows_output = is_repeated || self.recordings.all(|it| it.knows_output);
        self.proof.reproduced = sides.bases.bad.is_repeatable;
        let show_secrets = self.runner.options.diff.show_secrets;
        let mut judge = match RunJudge::learn(&samples) {
            Separation::Flaky(judge) if is_repeated || matches!(judge.sign, Sign::Status(_)) => {
                self.proof.say_flaky();
                self.proof.describe(&samples, Some(&judge), show_secrets);
                return None;
            }
            Separation::Flaky(_) | Separation::Alike => return None,
            Separation::Differ(judge) => judge,
        };
        let is_usable = match judge.sign {
            Sign::Check | Sign::Status(_) => true,
            // The output differs by where it goes, and a recording has no written files.
            Sign::Output(_) => output == OutputTo::OurPipes && knows_output,
            Sign::Files(_) => output == OutputTo::OurPipes && is_repeated,
        };
        if !knows_output {
            judge.forget_complaint();
        }
        if is_usable && is_repeated {
            self.proof.describe(&samples, Some(&judge), show_secrets);
        }
        self.proof.judged_by = is_usable.then(|| judge.sign.name());
        is_usable.then_some(judge)
    }

    fn say_what_was_not_repeated(&mut self, sides: &Sides, reruns: &Pair<Vec<ObservedRun>>) {
        for side in Side::BOTH {
            let name = side.name();
            if let Some(obstacle) = &self.runs[side].obstacle {
                self.proof
                    .say(format!("the {name} command was not run, since {obstacle}"));
            } else if !sides.bases[side].is_repeatable {
                let status = reruns[side][0].status;
                self.proof.say(format!(
                    "run again here, the {name} command does not go as it was recorded ({status})"
                ));
            }
            let files = &self.recordings[side].observed.survey.files.records;
            let has_kept_files = files.values().any(|record| record.is_kept);
            let is_untried =
                |it: &Suspect| it.difference.is_known() && lacks_contents(&it.difference, side);
            if !has_kept_files && self.proof.is_unproved() && sides.suspects.iter().any(is_untried)
            {
                self.proof.say(format!(
                    "the {name} trace lacks the contents of files that differ; record it with --files"
                ));
            }
        }
    }

    /// For runs that look alike from outside, as the recorded ones did.
    fn search_by_divergence(
        &mut self,
        sides: &Sides,
        finding: Option<&Finding>,
    ) -> Result<Option<Conclusion>, Error> {
        let Some(finding) = finding.filter(|_| !self.proof.flaky) else {
            return Ok(None);
        };
        self.proof.reproduced = false;
        if !sides.bases.all(|base| base.is_repeatable) {
            self.proof
                .say("none: nothing that shows from outside tells the two runs apart");
            return Ok(None);
        }
        tracing::debug!("tracing both, to see whether they part as the recorded runs did");
        let streams = &mut self.runner.streams;
        let launches = Pair::try_of(|side| sides.launch(&sides.as_it_stands(side), streams))?;
        let coverage = self.recordings.bad.coverage();
        let mut examination = Examination {
            runner: &mut self.runner,
            launches: &launches,
            cause: None,
            judge: None,
            proof: self.proof,
        };
        let examined = examination.compare(&coverage)?;
        let mut findings = examined.report.findings.iter();
        if !findings.any(|found| is_same_finding(found, finding)) {
            self.proof
                .say("none: run again in their recorded contexts, the two do not part as they did");
            return Ok(None);
        }
        self.proof.reproduced = true;
        self.proof.judged_by = Some(BY_DIVERGENCE);
        self.experiment(sides, coverage, &|run| examined.side_of(run, finding), None)
    }

    /// `outside_judge` is the judge behind `side_of`, if that needs no statements.
    fn experiment(
        &mut self,
        sides: &Sides,
        coverage: Coverage,
        side_of: &dyn Fn(&Rerun) -> Option<Side>,
        outside_judge: Option<&RunJudge>,
    ) -> Result<Option<Conclusion>, Error> {
        let mut trials = Trials::new(&mut self.runner, sides, coverage, side_of);
        let mut conclusion = self.proof.conclude(search(&mut trials), &trials)?;
        if let Some(Conclusion::Proved(proved)) = &mut conclusion {
            if outside_judge.is_some() && !trials.runner.options.cause_only {
                bring_inputs_together(&mut trials, proved)?;
                let mut follower = SymptomFollower {
                    runner: &mut self.runner,
                    sides,
                    launches: &proved.launches,
                    side_of,
                    proof: self.proof,
                };
                self.chain = follower.follow(&proved.items())?;
            }
            let shell = repro::our_shell();
            let short =
                repro::good_with_cause(&mut self.runner, sides, proved, &shell, outside_judge)?;
            let show_secrets = self.runner.options.diff.show_secrets;
            let (bad, cause) = (&sides.contexts.bad, &proved.cause);
            let whole = || repro::compose(bad, &shell, cause, sides.source, show_secrets);
            self.proof.reproduce =
                short.or_else(|| whole().filter(|_| sides.bases.bad.is_repeatable));
        }
        Ok(conclusion)
    }

    /// With no suspects yet, and neither side known to be repeatable.
    fn sides(&self, output: OutputTo) -> Sides {
        let contexts = self.runs.each_ref().map(|run| match output {
            OutputTo::OurPipes => with_piped_output(&run.context),
            OutputTo::RecordedKinds => run.context.clone(),
        });
        // Each re-run starts in our own confinement, which `trust` has compared with the recorded one.
        // What is left to compare is what the targets add to it.
        let targets = Pair::of(|side| Context {
            confinement: None,
            ..contexts[side].clone()
        });
        let trees = Pair::of(|side| {
            let recorded = &self.recordings[side].target().context;
            let mut others = self.recordings[side].observed.survey.tree(|_| true);
            others.retain(|other| other.is_set_apart_from(recorded));
            TargetTree {
                target: &targets[side],
                others,
                starter: recorded.confinement.as_ref(),
            }
        });
        let mut rules = MixingRules::new(&trees);
        for side in Side::BOTH {
            if let Some(missing) = &self.runs[side.other()].missing_confinement
                && rules.mixing[side] == Mixing::Free
            {
                rules.mixing[side] = Mixing::Guarded(missing.clone());
            }
        }
        Sides {
            launches: Pair::of(|side| Launch {
                command: vec![contexts[side].program.clone()],
                ..Launch::default()
            }),
            rules,
            contexts,
            source: ContextSource::Traces,
            suspects: Vec::new(),
            named: Vec::new(),
            bases: self.recordings.each_ref().map(|recording| {
                let read = &recording.observed.survey.streams[0].bytes;
                BaseRun {
                    stdin: Some(Bytes(read.clone())).filter(|it| !it.is_empty()),
                    ..BaseRun::default()
                }
            }),
        }
    }
}

fn with_piped_output(context: &Context) -> Context {
    let mut context = context.clone();
    for number in [libc::STDOUT_FILENO, libc::STDERR_FILENO] {
        let pipe = Descriptor {
            number,
            kind: FileKind::Pipe,
            flags: libc::O_WRONLY,
            ..Descriptor::default()
        };
        context.set_descriptor(number, Some(pipe));
    }
    context
}
