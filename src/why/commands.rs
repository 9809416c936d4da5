//! The user's two commands, and which of their programs may be the target.

use super::differences;
use super::error::Error;
use super::options::WhyOptions;
use super::prove::hybrid::{BaseRun, ContextSource, Sides};
use super::prove::mixing::{MixingRules, TargetTree};
use super::prove::search::in_order_of_suspicion;
use super::prove::target;
use super::run::rerun::{Launch, Rerun};
use super::run::runner::Rerunner;
use super::run::survey::{StartedProgram, TraceSurvey};
use crate::attach::context::capture;
use crate::base::Pair;
use std::ffi::{OsStr, OsString};

/// How many of a command's programs are tried as the target. Each costs at least eight runs.
const MAX_TARGETS: usize = 3;

/// The two commands as the user gave them.
pub struct UserCommands<'c> {
    pub texts: &'c Pair<OsString>,
    /// With no target named.
    pub launches: Pair<Launch>,
    /// One run of each with all of its programs, unless the user has named the target.
    pub surveys: Option<Pair<TraceSurvey>>,
}

impl<'c> UserCommands<'c> {
    pub fn survey(
        runner: &mut Rerunner,
        texts: &'c Pair<OsString>,
    ) -> Result<UserCommands<'c>, Error> {
        let launches = Pair::of(|side| Launch::shell(&texts[side]));
        let mut surveys = None;
        if runner.options.name.is_none() {
            let runs = Pair::try_of(|side| runner.run_plain(&launches[side], side))?;
            surveys = Some(runs.map(|run| run.observed.survey));
        }
        Ok(UserCommands {
            texts,
            launches,
            surveys,
        })
    }

    /// The launches to try, the likeliest target first. There are none if only our shell ran.
    pub fn targets(&self, options: &WhyOptions) -> Vec<Pair<Launch>> {
        let mut names: Vec<Pair<&OsStr>> = Vec::new();
        if let Some(name) = &options.name {
            names.push(Pair::of(|_| name.as_os_str()));
        }
        if let Some(surveys) = &self.surveys {
            for pair in target::candidates(surveys.each_ref(), |it| !self.is_our_shell(it)) {
                if names.iter().all(|known| known.bad != pair.bad.name()) {
                    names.push(pair.map(StartedProgram::name));
                }
            }
        }
        names.truncate(MAX_TARGETS);
        tracing::debug!(?names, "the candidates for the target");
        let with_name = |names: Pair<&OsStr>| {
            Pair::of(|side| Launch {
                name: Some(names[side].to_owned()),
                ..self.launches[side].clone()
            })
        };
        names.into_iter().map(with_name).collect()
    }

    fn is_our_shell(&self, program: &StartedProgram) -> bool {
        self.launches
            .any(|launch| program.context.arguments == launch.command)
    }

    pub fn is_target(&self, program: &StartedProgram, launches: &Pair<Launch>) -> bool {
        let has_name = |it: &Launch| it.name.as_ref().is_some_and(|name| program.goes_by(name));
        launches.any(has_name) && !self.is_our_shell(program)
    }

    /// What experiments need to know of the target of `launches`, from its first `runs`.
    pub fn sides(&self, launches: Pair<Launch>, runs: &Pair<Vec<Rerun>>) -> Sides {
        let surveys = Pair::of(|side| &runs[side][0].observed.survey);
        let is_target = |program: &StartedProgram| self.is_target(program, &launches);
        // Where only our own shell ran, the commands are all that differs, and nothing is swapped.
        let contexts = match target::candidates(surveys, is_target).first() {
            Some(pair) => pair.map(|program| program.context.clone()),
            None => Pair::default(),
        };
        let of_runs = Pair::of(|side| runs[side].iter().map(|it| &it.observed.survey).collect());
        let differences = differences::find(&of_runs, &contexts, &[]);
        let bases = Pair::of(|side| BaseRun {
            is_repeatable: true,
            changed: surveys[side].files.changed.clone(),
            ..BaseRun::default()
        });
        let ours = capture(std::process::id() as i32);
        let trees = Pair::of(|side| {
            let mut others = surveys[side].tree(is_target);
            // A run with a named target does not show the other programs that it starts.
            if let Some(whole) = &self.surveys {
                others.extend(whole[side].tree(is_target));
            }
            TargetTree {
                target: &contexts[side],
                others,
                starter: ours.confinement.as_ref(),
            }
        });
        Sides {
            rules: MixingRules::new(&trees),
            named: differences::named::find(&of_runs, &contexts, &differences),
            launches,
            contexts,
            source: ContextSource::Commands,
            suspects: in_order_of_suspicion(differences, surveys.bad),
            bases,
        }
    }
}
