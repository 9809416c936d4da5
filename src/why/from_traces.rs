//! `why` on two traces: runs the recorded program again, in the recorded contexts.
//!
//! A trace is a file like any other, and may come from anyone. So what it asks to run is shown first, it runs under
//! the recorded ids or not at all, and a file that belongs to one user cannot ask for the ids of another.
//!
//! A daemon's output often goes nowhere, and a user's to a terminal, which would make any two such runs differ in
//! what we see of them. So both first write into our pipes. Only if they then look alike do they get descriptors of
//! the recorded kinds, and are judged by their status or by the recorded divergence.

use super::from_commands::add_to_context;
use super::locate::examine::{Examination, is_same};
use super::proof::{BY_DIVERGENCE, Proof, cause};
use super::prove::hybrid::Sides;
use super::prove::judge::{Judge, Outlook, sample};
use super::prove::search::{Conclusion, Experiment};
use super::prove::suspect::suspect;
use super::prove::target;
use super::run::runner::{Launch, Run, Runner, Tracing};
use super::run::survey::{Program, Survey};
use super::{Answer, Error, Options, Pair, Side, reproduce};
use crate::attach::context::capture;
use crate::base::Bytes;
use crate::base::remark;
use crate::diff::{self, Finding};
use crate::record::{Selection, Vars};
use crate::trace::Trace;
use crate::trace::context::{Context, Descriptor, FileKind, Ids, Limit};
use crate::trace::note::Ending;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub fn from_traces(paths: &Pair<PathBuf>, options: &Options) -> Result<Answer, Error> {
    let traces = Pair::try_of(|side| Trace::open(&paths[side]))?;
    let surveys = Pair::of(|side| Survey::of(&traces[side]));
    let programs = choose_programs(&surveys, paths, options)?;
    let compare = |cause| {
        diff::compare(
            &traces.good,
            &traces.bad,
            &[],
            &[],
            &diff::Options {
                cause,
                ..options.diff.clone()
            },
        )
    };
    let mut report = compare(None);

    let (mut proof, mut conclusion) = (Proof::default(), None);
    let contexts = Pair::try_of(|side| runnable_context(programs[side], &paths[side]));
    if let Ok(contexts) = &contexts {
        announce(contexts, paths, options);
    }
    match contexts {
        Err(reason) => proof.say(format!("none: nothing was run, since {reason}")),
        Ok(_) if options.dry_run => proof.say("none: nothing was run, since --dry-run was given"),
        Ok(contexts) => {
            let mut replay = Replay {
                runner: Runner::new(options)?,
                programs: &programs,
                asked: &surveys.bad,
                proof: &mut proof,
            };
            let tracing = tracing_of(&traces.bad);
            let searched = replay.search(contexts, report.findings.first(), tracing);
            proof.runs = replay.runner.runs;
            // The comparison of the traces stands, whatever becomes of the re-runs.
            match searched {
                Ok(found) => conclusion = found,
                Err(error @ Error::Interrupted) => return Err(error),
                Err(error) => proof.say_given_up(&error),
            }
        }
    }

    let recorded = Pair::of(|side| programs[side].context.clone());
    let suspect =
        suspect(&Pair::of(|side| vec![&surveys[side]]), &recorded).filter(|_| report.diverged);
    match (conclusion, suspect) {
        (Some(Conclusion::Proved(proved)), _) => {
            report = compare(Some(cause(&proved.differences, true)))
        }
        _ if proof.flaky => report.cause = None,
        (Some(_), None) => report.cause = None,
        (Some(_), Some(difference)) => {
            report = compare(Some(cause(std::slice::from_ref(&difference), false)));
            add_to_context(&mut report, Some(difference));
        }
        (None, _) => {}
    }
    proof.say_if_unfinished(&report);
    report.diverged |= proof.judged_by.is_some();
    Ok(Answer {
        report,
        proof,
        traces,
    })
}

fn choose_programs<'s>(
    surveys: &'s Pair<Survey>,
    paths: &Pair<PathBuf>,
    options: &Options,
) -> Result<Pair<&'s Program>, Error> {
    let is_eligible = |program: &Program| {
        options
            .name
            .as_ref()
            .is_none_or(|name| program.goes_by(name))
    };
    if let Some(side) = Side::turns(1).find(|&side| !surveys[side].programs.iter().any(is_eligible))
    {
        return Err(match &options.name {
            Some(name) if !surveys[side].programs.is_empty() => {
                let hint = format!(
                    "`stepdiff show --summary {}` tells what it ran",
                    paths[side].display()
                );
                Error::NoTarget {
                    side: side.name(),
                    name: name.display().to_string(),
                    hint,
                }
            }
            _ => Error::NoContext {
                path: paths[side].clone(),
            },
        });
    }
    let pairs = target::candidates(&Pair::of(|side| &surveys[side]), is_eligible);
    pairs.into_iter().next().ok_or_else(|| Error::NoContext {
        path: paths.bad.clone(),
    })
}

/// The recorded context as far as we can bring it about, or why it must not be run.
fn runnable_context(program: &Program, trace: &Path) -> Result<Context, String> {
    let (mut context, ours) = (program.context.clone(), capture(std::process::id() as i32));
    let (Some(ids), Some(our_ids)) = (&context.ids, &ours.ids) else {
        return Err(format!(
            "{} does not say which user ran it",
            trace.display()
        ));
    };
    let is_root = our_ids.euid == 0;
    if !context.program.as_path().is_file() || context.arguments.is_empty() {
        return Err(format!("{} is not on this machine", context.program));
    } else if let Some(directory) = context
        .directory
        .as_ref()
        .filter(|directory| !directory.as_path().is_dir())
    {
        return Err(format!("the directory {directory} is not on this machine"));
    } else if is_root {
        let owner = std::fs::metadata(trace).map_or(0, |file| file.uid());
        if owner != 0 {
            context.ids = Some(ids_of_owner(ids, owner).ok_or_else(|| {
                format!(
                    "{} belongs to user {owner} but asks for other ids; if you trust it, copy it",
                    trace.display()
                )
            })?);
        }
    } else if [0, our_ids.uid].contains(&ids.uid) {
        context.ids.clone_from(&ours.ids);
    } else {
        return Err(format!(
            "{} was recorded as user {}; run this as that user, or as root",
            trace.display(),
            ids.uid
        ));
    }
    for (name, limit) in &mut context.limits {
        // A hard limit cannot be raised without a capability that even root often lacks.
        let ceiling = ours.limits.get(name).and_then(|limit| limit.hard);
        let clamp = |value: Option<u64>| value.into_iter().chain(ceiling).min();
        *limit = Limit {
            soft: clamp(limit.soft),
            hard: clamp(limit.hard),
        };
    }
    // A process that was found running has opened the others itself, and will again.
    context
        .descriptors
        .retain(|descriptor| !program.attached || descriptor.number <= 2);
    Ok(context)
}

/// The recorded ids, if they are no more than the file's owner has.
fn ids_of_owner(ids: &Ids, owner: u32) -> Option<Ids> {
    use nix::unistd::{Gid, User, getgrouplist};
    let user = User::from_uid(owner.into()).ok().flatten();
    let groups =
        user.and_then(|user| getgrouplist(&std::ffi::CString::new(user.name).ok()?, user.gid).ok());
    // A user without an entry has no groups but the one of the same number.
    let groups = groups.unwrap_or_else(|| vec![owner.into()]);
    let is_member = [ids.gid, ids.egid]
        .iter()
        .chain(&ids.groups)
        .all(|&group| groups.contains(&Gid::from_raw(group)));
    (ids.uid == owner && ids.euid == owner && is_member).then(|| ids.clone())
}

fn announce(contexts: &Pair<Context>, paths: &Pair<PathBuf>, options: &Options) {
    for side in Side::turns(1) {
        let context = &contexts[side];
        let user = context.ids.as_ref().map_or(0, |ids| ids.euid);
        // The loader's variables choose code to run, as the command does.
        let is_shown =
            |entry: &Bytes| options.dry_run || options.verbose || entry.starts_with(b"LD_");
        let (environment, unshown): (Vec<_>, Vec<_>) =
            context.environment.iter().cloned().partition(is_shown);
        let line = reproduce::whole_line(
            &Context {
                environment,
                ..context.clone()
            },
            unshown.is_empty(),
            options.diff.show_secrets,
        );
        let more = if unshown.is_empty() {
            String::new()
        } else {
            format!(" with {} variables (--dry-run lists them)", unshown.len())
        };
        remark(format_args!(
            "{} asks to run, as user {user}{more}: {line}",
            paths[side].display()
        ));
    }
    if !options.dry_run {
        let (runs, seconds) = (options.max_runs, options.max_time.as_secs_f64());
        remark(format_args!(
            "re-running these, and mixtures of the two (at most {runs} runs, {seconds} s)"
        ));
    }
}

/// As the trace was recorded.
fn tracing_of(trace: &Trace) -> Tracing {
    if trace.sites().is_empty() {
        return Tracing::Outside;
    }
    let recording = trace.recording();
    let vars = [Vars::None, Vars::Deep]
        .into_iter()
        .find(|vars| vars.depth() == recording.vars)
        .unwrap_or_default();
    // The words come from the file, so only those that select places are let through.
    let selection = Selection::default().with_words(&recording.selection);
    Tracing::Statements(selection.words(), vars)
}

struct Replay<'a, 'o> {
    runner: Runner<'o>,
    programs: &'a Pair<&'a Program>,
    asked: &'a Survey,
    proof: &'a mut Proof,
}

impl Replay<'_, '_> {
    /// `None` if the search was cut short.
    fn search(
        &mut self,
        contexts: Pair<Context>,
        finding: Option<&Finding>,
        tracing: Tracing,
    ) -> Result<Option<Conclusion>, Error> {
        let piped = sides(Pair::of(|side| with_piped_output(&contexts[side])));
        let recorded = sides(contexts);
        for (sides, shows_output) in [(&piped, true), (&recorded, false)] {
            let runs = self.run_both(sides)?;
            match Judge::learn(&runs) {
                Outlook::Flaky(judge) if shows_output => {
                    self.proof.say_flaky();
                    self.proof
                        .describe(&runs, Some(&judge), self.runner.options.diff.show_secrets);
                    return Ok(None);
                }
                Outlook::Differs(judge)
                    if (shows_output || matches!(judge, Judge::Status(_) | Judge::Check))
                        && self.is_faithful(&runs) =>
                {
                    self.proof
                        .describe(&runs, Some(&judge), self.runner.options.diff.show_secrets);
                    return self.experiment(
                        sides,
                        Tracing::Outside,
                        &|run| judge.side_of(run),
                        Some(&judge),
                    );
                }
                _ => self.proof.describe(&runs, None, false),
            }
        }
        let Some(finding) = finding else {
            return Ok(None);
        };
        let launches = self.launches(&recorded)?;
        let runs = self.runner.options.runs;
        let (runner, proof) = (&mut self.runner, &mut *self.proof);
        let mut examination = Examination {
            runner,
            launches: &launches,
            cause: None,
            is_typical: &|_, _| true,
            proof,
        };
        let examined = examination.compare(&tracing, runs)?;
        if !examined
            .report
            .findings
            .iter()
            .any(|found| is_same(found, finding))
        {
            self.proof
                .say("none: run again in their recorded contexts, the two do not part as they did");
            return Ok(Some(Conclusion::Elsewhere(Pair::default())));
        }
        self.proof.judged_by = Some(BY_DIVERGENCE);
        self.experiment(
            &recorded,
            tracing,
            &|run| examined.side_of(run, finding),
            None,
        )
    }

    fn experiment(
        &mut self,
        sides: &Sides,
        tracing: Tracing,
        judge: &dyn Fn(&Run) -> Option<Side>,
        from_outside: Option<&Judge>,
    ) -> Result<Option<Conclusion>, Error> {
        let searched = Experiment {
            runner: &mut self.runner,
            sides,
            tracing,
            judge,
        }
        .search(self.asked);
        let conclusion = self.proof.conclude(searched)?;
        if let Some(Conclusion::Proved(proved)) = &conclusion {
            let whole = reproduce::whole_line(
                &sides.contexts.bad,
                true,
                self.runner.options.diff.show_secrets,
            );
            self.proof.reproduce =
                reproduce::line(&mut self.runner, sides, proved, from_outside)?.or(Some(whole));
        }
        Ok(conclusion)
    }

    fn launches(&mut self, sides: &Sides) -> Result<Pair<Launch>, Error> {
        Pair::try_of(|side| sides.launch(side, &sides.contexts[side], &mut self.runner.streams))
    }

    fn run_both(&mut self, sides: &Sides) -> Result<Pair<Vec<Run>>, Error> {
        let launches = self.launches(sides)?;
        sample(self.runner.options.runs, |side| {
            self.runner.run_plain(&launches[side], side)
        })
    }

    /// If the recorded runs ended differently, so must the re-runs, or they show some other difference.
    fn is_faithful(&self, runs: &Pair<Vec<Run>>) -> bool {
        let recorded = Pair::of(|side| {
            self.programs[side]
                .ending
                .filter(|&ending| ending != Ending::Detached)
        });
        let is_known_to_differ =
            recorded.good.is_some() && recorded.bad.is_some() && recorded.good != recorded.bad;
        !is_known_to_differ
            || runs.good[0].status != runs.bad[0].status
            || runs.good[0].check.is_some()
    }
}

fn sides(contexts: Pair<Context>) -> Sides {
    let launch = |side| Launch {
        command: vec![contexts[side].program.as_os_str().into()],
        ..Launch::default()
    };
    Sides {
        launches: Pair::of(launch),
        contexts,
        recorded: true,
    }
}

fn with_piped_output(context: &Context) -> Context {
    let mut context = context.clone();
    context
        .descriptors
        .retain(|descriptor| !matches!(descriptor.number, 1 | 2));
    let pipe = |number| Descriptor {
        number,
        kind: FileKind::Pipe,
        flags: libc::O_WRONLY,
        ..Descriptor::default()
    };
    context.descriptors.extend([1, 2].map(pipe));
    context
}
