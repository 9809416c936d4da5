//! Turns the end of a search into the report's cause, or into a list of suspects.

use super::differences::describe::{Description, describe, headline};
use super::differences::{Difference, FileAspect, FileRole};
use super::prove::give::lacks_contents;
use super::prove::search::{Exploration, Proved};
use super::prove::suspect::{Suspect, SuspectGroup, grouped};
use super::run::survey::TraceSurvey;
use crate::base::{Pair, Side};
use crate::diff::{Cause, Secrets};
use crate::trace::context::{ContextDifference, ContextItem};

/// A report lists no more. The rest are in its list of what differs.
const MAX_SUSPECTS: usize = 8;

pub struct Verdicts<'a> {
    /// Of a bad run, whose first program is the target.
    pub bad_survey: &'a TraceSurvey,
    pub target: String,
    /// `None` if they are to be shown.
    pub secrets: Option<&'a Secrets>,
}

/// How likely a difference that no experiment has settled is to be the cause. Earlier variants are
/// likelier.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Likelihood {
    CallThatOnlyTheBadRunFails,
    Program,
    FileOrInput,
    Library,
    ContextThatWasAskedAbout,
    OtherContext,
    Answer,
}

impl Verdicts<'_> {
    pub fn confirmed(&self, proved: &Proved) -> Cause {
        let all = [&proved.cause[..], &proved.further].concat();
        let mut cause = self.cause_of(&grouped(&all));
        cause.confirmed = true;
        for group in grouped(&proved.beneath) {
            let noun = match group.difference {
                Difference::File(file) if file.role == FileRole::Library => "a library",
                Difference::File(_) => "a file",
                _ => "a system call",
            };
            let detail = self.describe(&group).detail;
            *cause.detail.get_or_insert_default() += &format!("\nit acts through {noun}: {detail}");
        }
        cause
    }

    fn describe(&self, group: &SuspectGroup) -> Description {
        let part = group.part.as_ref().map(|(edits, it)| (*edits, &it[..]));
        describe(group.difference, part, self.secrets)
    }

    /// `groups` is not empty.
    fn cause_of(&self, groups: &[SuspectGroup]) -> Cause {
        let mut items: Vec<ContextItem> = groups.iter().map(|it| it.difference.item()).collect();
        let has_several = items.iter().any(|item| *item != items[0]);
        let (mut details, mut advice, mut process) = (Vec::new(), Vec::new(), None);
        for (group, item) in groups.iter().zip(&items) {
            let described = self.describe(group);
            details.push(match has_several {
                true => format!("{}: {}", item.name(), described.detail),
                false => described.detail,
            });
            advice.extend(described.advice);
            process = process
                .or(described.process)
                .or_else(|| self.reader_of(item));
        }
        let first = items.remove(0);
        let mut with = Vec::new();
        for item in items {
            if item != first && !with.contains(&item) {
                with.push(item);
            }
        }
        Cause {
            with,
            headline: headline(groups[0].difference).filter(|_| !has_several),
            detail: Some(details.join("\n")),
            process: process.or_else(|| Some(self.target.clone())),
            advice: Some(advice.join("; ")).filter(|text| !text.is_empty()),
            ..Cause::suspected(first)
        }
    }

    /// The last program that asked about something that it inherited from the target.
    fn reader_of(&self, item: &ContextItem) -> Option<String> {
        let mut latest_first = self.bad_survey.inputs.iter().rev();
        let is_variable = matches!(item, ContextItem::Variable(_));
        let asked = latest_first.find(|it| is_variable && it.input.reveals(item))?;
        Some(self.bad_survey.name_of(asked.program))
    }

    /// The differences that may still be the cause, the likeliest first. `explored` is what
    /// experiments have shown, if there were any.
    pub fn suspects(&self, all: &[Suspect], explored: Option<&Pair<Exploration>>) -> Vec<Cause> {
        let is_cleared = |suspect: &Suspect| {
            Side::BOTH.into_iter().any(|base| {
                explored.is_some_and(|both| both[base].harmless.contains(suspect))
                    && !lacks_contents(&suspect.difference, base.other())
            })
        };
        let mut left = Vec::new();
        for suspect in all.iter().filter(|it| !is_cleared(it)) {
            if let Some(likelihood) = self.likelihood(&suspect.difference, explored.is_some()) {
                left.push((likelihood, suspect));
            }
        }
        left.sort_by_key(|&(likelihood, _)| likelihood);
        left.truncate(MAX_SUSPECTS);
        let alone = |(_, suspect)| self.cause_of(&grouped(std::slice::from_ref(suspect)));
        left.into_iter().map(alone).collect()
    }

    /// `None` for what differs between nearly any two runs, or is not known to differ.
    fn likelihood(&self, difference: &Difference, has_experiments: bool) -> Option<Likelihood> {
        Some(match difference {
            _ if !difference.is_known() => return None,
            Difference::Failure(failure) if failure.side == Side::Bad => {
                Likelihood::CallThatOnlyTheBadRunFails
            }
            Difference::Failure(_) | Difference::Answer { .. } => Likelihood::Answer,
            Difference::Clock { .. } => return None,
            Difference::File(file) => match (file.aspect, file.role) {
                (FileAspect::Time | FileAspect::Order, _) => return None,
                (_, FileRole::Program) => Likelihood::Program,
                (_, FileRole::Library) => Likelihood::Library,
                (_, FileRole::Data) => Likelihood::FileOrInput,
            },
            Difference::Stdin(_) => Likelihood::FileOrInput,
            Difference::Context(difference) => {
                let item = difference.item();
                let acts_through_calls = matches!(
                    difference,
                    ContextDifference::Attribute { .. }
                        | ContextDifference::Mount { .. }
                        | ContextDifference::Capabilities(_)
                );
                if acts_through_calls && has_experiments {
                    return None;
                } else if self.bad_survey.inputs().any(|input| input.reveals(&item)) {
                    Likelihood::ContextThatWasAskedAbout
                } else {
                    Likelihood::OtherContext
                }
            }
        })
    }
}
