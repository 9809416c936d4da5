//! Puts the findings of an exact chain in front of those that the statements gave.
//!
//! Steps know no variables. So where the comparison of statements has found the same difference at the
//! same line, that finding stands for the link, with its name and its typed values.

use crate::base::base_name;
use crate::diff::report::model::{
    Certainty, Finding, FindingKind, FindingLink, FindingRole, Report,
};
use crate::diff::report::secrets::{Secrets, hidden, is_secret_file, names_secret};
use crate::diff::slice::{ChainLink, DependenceChain, LinkEffect};

/// The statement that read the text ranks after this many of those that made something of it.
const RANK_OF_READER: usize = 2;

/// `secrets` is `None` if they are to be shown.
pub fn put_chain_first(report: &mut Report, chain: DependenceChain, secrets: Option<&Secrets>) {
    let mut links = chain.links;
    if links.is_empty() {
        return;
    }
    if let Some(secrets) = secrets {
        hide_secrets(&mut links, &mut report.findings, secrets);
    }
    let reader = (links[0].effect == LinkEffect::Reads && links.len() > 1).then_some(0);
    if let (Some(crash), Some(last)) = (&mut report.crash, links.last())
        && chain.ends_in_crash
    {
        crash.move_to(&last.finding);
    }
    let mut others: Vec<Option<Finding>> = report.findings.drain(..).map(Some).collect();
    let other_edits = chain.other_edits;
    let mut new_indexes: Vec<Option<usize>> = vec![None; others.len()];

    // By rank, the position of each link in the chain.
    let first = usize::from(reader.is_some());
    let mut order = Vec::from_iter(first..links.len());
    if let Some(reader) = reader {
        order.insert(RANK_OF_READER.min(order.len()), reader);
    }
    // The other edits come straight after the likeliest.
    let rank_of = |position: usize| {
        let rank = order.iter().position(|&it| it == position)?;
        Some(if rank == 0 {
            0
        } else {
            rank + other_edits.len()
        })
    };
    let turning_point = links.iter().position(|it| it.effect == LinkEffect::Decides);
    for &position in &order {
        let link = &links[position];
        let mut finding = link.finding.clone();
        let twin = others
            .iter()
            .position(|it| it.as_ref().is_some_and(|it| is_twin(link, it)));
        if let Some(index) = twin {
            finding = others[index].take().unwrap_or(finding);
            new_indexes[index] = rank_of(position);
            finding.is_confirmed = link.finding.is_confirmed;
        } else {
            if finding.variable.is_none() {
                finding.variable = name_of_values(&finding, &others);
            }
            let neighbour = others
                .iter()
                .flatten()
                .find(|it| is_at_same_line(&finding, it));
            finding.position = neighbour.and_then(|it| it.position);
        }
        let roles = [
            (FindingRole::Origin, Some(first)),
            (FindingRole::TurningPoint, turning_point),
            (FindingRole::Symptom, Some(links.len() - 1)),
        ];
        let own_roles = roles
            .into_iter()
            .filter(|(_, holder)| *holder == Some(position));
        finding.roles = own_roles.map(|(role, _)| role).collect();
        match position.checked_sub(1) {
            Some(previous) => {
                finding.follows = Some(FindingLink {
                    finding: rank_of(previous),
                    certainty: Certainty::Observed,
                    reason: reason(links[previous].effect).to_owned(),
                });
            }
            None => drop(finding.follows.take_if(|link| link.finding.is_some())),
        }
        report.findings.push(finding);
    }
    report.findings.splice(1..1, other_edits.iter().cloned());
    let first_other = report.findings.len();
    report.chain = (first..links.len()).filter_map(rank_of).collect();

    for (index, other) in others.into_iter().enumerate() {
        let Some(mut other) = other else { continue };
        new_indexes[index] = Some(report.findings.len());
        other.roles.clear();
        report.findings.push(other);
    }
    for other in &mut report.findings[first_other..] {
        if let Some(link) = &mut other.follows {
            link.finding = link.finding.and_then(|index| new_indexes[index]);
        }
    }
    report.look_next.clear();
    let secrets = std::mem::take(&mut report.secrets);
    report.hide(secrets);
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
