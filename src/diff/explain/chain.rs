//! Puts the findings of an exact chain in front of those that the statements gave.
//!
//! Steps know no variables. So where the comparison of statements has found the same difference at the
//! same line, that finding stands for the link, with its name and its typed values.

use crate::base::base_name;
use crate::diff::report::model::{
    Certainty, Finding, FindingKind, FindingLink, FindingRole, Report,
};
use crate::diff::report::secrets::{Secrets, hidden, is_secret_file};
use crate::diff::slice::{ChainLink, DependenceChain, LinkEffect};
use crate::trace::context::names_secret;

/// The statement that read the text ranks after this many of those that made something of it.
const RANK_OF_READER: usize = 2;

/// `secrets` is `None` if they are to be shown.
pub fn put_chain_first(report: &mut Report, chain: DependenceChain, secrets: Option<&Secrets>) {
    let mut links = chain.links;
    let Some(last) = links.last() else {
        return;
    };
    if let Some(crash) = &mut report.crash
        && chain.ends_in_crash
    {
        crash.move_to(&last.finding);
    }
    if let Some(secrets) = secrets {
        hide_secrets(&mut links, &mut report.findings, secrets);
    }
    let mut beside_origin = chain.other_edits;
    beside_origin.extend(chain.library_line);
    let order = LinkOrder::new(&links, beside_origin.len());
    let mut others = OtherFindings::new(std::mem::take(&mut report.findings));
    for &position in &order.by_rank {
        let mut finding = others.finding_for(&links[position], order.rank_of(position));
        order.give_part(&mut finding, position, &links);
        report.findings.push(finding);
    }
    report.findings.splice(1..1, beside_origin);
    report.chain = (order.origin..links.len())
        .filter_map(|position| order.rank_of(position))
        .collect();
    others.append_to(&mut report.findings);
    report.look_next.clear();
    let secrets = std::mem::take(&mut report.secrets);
    report.hide(secrets);
}

/// Where the links of a chain stand among the findings.
struct LinkOrder {
    /// The position in the chain of the first link that is not the mere reading of a text.
    origin: usize,
    /// The position of each link, the likeliest first.
    by_rank: Vec<usize>,
    /// So many findings come straight after the likeliest.
    beside_origin: usize,
}

impl LinkOrder {
    fn new(links: &[ChainLink], beside_origin: usize) -> LinkOrder {
        let starts_with_reader = links[0].effect == LinkEffect::Reads && links.len() > 1;
        let origin = usize::from(starts_with_reader);
        let mut by_rank = Vec::from_iter(origin..links.len());
        if starts_with_reader {
            by_rank.insert(RANK_OF_READER.min(by_rank.len()), 0);
        }
        LinkOrder {
            origin,
            by_rank,
            beside_origin,
        }
    }

    fn rank_of(&self, position: usize) -> Option<usize> {
        match self.by_rank.iter().position(|&it| it == position)? {
            0 => Some(0),
            rank => Some(rank + self.beside_origin),
        }
    }

    /// Gives the finding of a link its roles, and makes it follow from the link before.
    fn give_part(&self, finding: &mut Finding, position: usize, links: &[ChainLink]) {
        let turning_point = links.iter().position(|it| it.effect == LinkEffect::Decides);
        finding.roles.clear();
        for (role, holder) in [
            (FindingRole::Origin, Some(self.origin)),
            (FindingRole::TurningPoint, turning_point),
            (FindingRole::Symptom, Some(links.len() - 1)),
        ] {
            if holder == Some(position) {
                finding.roles.push(role);
            }
        }
        if let Some(previous) = position.checked_sub(1) {
            finding.follows = Some(FindingLink {
                finding: self.rank_of(previous),
                certainty: Certainty::Observed,
                reason: reason(links[previous].effect).to_owned(),
            });
        } else {
            finding.follows.take_if(|link| link.finding.is_some());
        }
    }
}

/// The findings that the statements gave. One that stands for a link is taken out.
struct OtherFindings {
    findings: Vec<Option<Finding>>,
    /// Where each has gone in the report.
    new_indexes: Vec<Option<usize>>,
}

impl OtherFindings {
    fn new(findings: Vec<Finding>) -> OtherFindings {
        OtherFindings {
            new_indexes: vec![None; findings.len()],
            findings: findings.into_iter().map(Some).collect(),
        }
    }

    /// The finding that will stand at `rank` for a link.
    fn finding_for(&mut self, link: &ChainLink, rank: Option<usize>) -> Finding {
        // One call of a library may have made several requests whose answers differ.
        let candidates = self.findings.iter().enumerate();
        let best = candidates
            .filter_map(|(index, other)| Some((index, other.as_ref()?)))
            .filter(|(_, other)| is_twin(link, other))
            .min_by_key(|(_, other)| other.variable != link.finding.variable);
        if let Some((index, _)) = best
            && let Some(mut twin) = self.findings[index].take()
        {
            self.new_indexes[index] = rank;
            twin.is_confirmed = link.finding.is_confirmed;
            return twin;
        }
        let mut finding = link.finding.clone();
        if finding.variable.is_none() {
            finding.variable = name_of_values(&finding, &self.findings);
        }
        let neighbour = self
            .findings
            .iter()
            .flatten()
            .find(|it| is_at_same_line(&finding, it));
        finding.position = neighbour.and_then(|it| it.position);
        finding
    }

    /// They lose their roles to the chain.
    fn append_to(mut self, findings: &mut Vec<Finding>) {
        let first = findings.len();
        for (index, other) in self.findings.into_iter().enumerate() {
            let Some(mut other) = other else { continue };
            self.new_indexes[index] = Some(findings.len());
            other.roles.clear();
            findings.push(other);
        }
        for other in &mut findings[first..] {
            if let Some(link) = &mut other.follows {
                link.finding = link.finding.and_then(|index| self.new_indexes[index]);
            }
        }
    }
}

/// Completes "follows from #1: …".
fn reason(effect_before: LinkEffect) -> &'static str {
    match effect_before {
        LinkEffect::Decides => "it depends on that decision",
        LinkEffect::Edits => "it depends on that line",
        _ => "it takes its value from there",
    }
}

/// What is computed from a secret gives parts of it away, so once one shows, all later values go too.
/// So do those of the other findings at their lines.
fn hide_secrets(links: &mut [ChainLink], others: &mut [Finding], secrets: &Secrets) {
    let mut follows_secret = false;
    for ChainLink { finding, uncut, .. } in links {
        let values = [&finding.good, &finding.bad];
        let lines = uncut.iter().map(|line| &line[..]);
        let secrets = secrets.and_those_in(lines.chain(values.map(String::as_bytes)));
        let variable = finding.variable.as_deref().unwrap_or_default();
        let is_secret = names_secret(variable)
            || variable.split('"').nth(1).is_some_and(is_secret_file)
            || values.iter().any(|value| secrets.are_in(value))
            || uncut.iter().any(|line| secrets.are_in(&line.to_string()));
        follows_secret |= is_secret && !finding.is_edit;
        if !follows_secret {
            continue;
        }
        hide_values(finding);
        for other in others.iter_mut() {
            if is_at_same_line(finding, other) {
                hide_values(other);
            }
        }
    }
}

fn hide_values(finding: &mut Finding) {
    if finding.kind != FindingKind::Flow {
        finding.good = hidden(std::mem::take(&mut finding.good));
        finding.bad = hidden(std::mem::take(&mut finding.bad));
    }
}

fn is_at_same_line(finding: &Finding, other: &Finding) -> bool {
    let (Some(place), Some(other_place)) = (&finding.location, &other.location) else {
        return false;
    };
    other.bad_line.unwrap_or(other_place.line) == finding.bad_line.unwrap_or(place.line)
        && base_name(&place.file) == base_name(&other_place.file)
}

fn is_twin(link: &ChainLink, other: &Finding) -> bool {
    let finding = &link.finding;
    let has_same_values = finding.good == other.good && finding.bad == other.bad;
    is_at_same_line(finding, other)
        && finding.kind == other.kind
        && !matches!(link.effect, LinkEffect::Shows | LinkEffect::Edits)
        && (has_same_values
            || finding.kind == FindingKind::Input && link.effect != LinkEffect::Reads)
}

/// The variable that has the same two values in the same function.
fn name_of_values(finding: &Finding, others: &[Option<Finding>]) -> Option<String> {
    let function = |it: &Finding| it.location.as_ref().map(|place| place.function.clone());
    let twin = others.iter().flatten().find(|other| {
        other.kind == FindingKind::Value
            && (&other.good, &other.bad) == (&finding.good, &finding.bad)
            && function(other) == function(finding)
    });
    twin?.variable.clone()
}
