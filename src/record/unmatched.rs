//! Explains why a selection, or one flag of it, has selected nothing.

use super::error::Error;
use super::rule::{NamedFile, SelectionRule};
use super::selector::{FilterPattern, Selector};
use crate::dwarf::Module;
use crate::matcher::{Glob, ProbePoint, Trigger};

/// Why nothing at all was selected, if modules have been seen and that is so.
pub fn nothing_selected(selector: &Selector) -> Option<Error> {
    if selector.modules().next().is_none() || has_any_match(selector) {
        return None;
    }
    // What the user has named says more than the usual rule, which comes first.
    let error = selector
        .rules
        .iter()
        .rev()
        .find_map(|rule| explain(selector, rule))?;
    let leaves_out_runtimes = selector.rules.iter().all(SelectionRule::is_usual);
    if leaves_out_runtimes && matches!(error, Error::NoMatch(_)) {
        return Some(Error::NotInUsual(error.into()));
    }
    Some(error)
}

/// The error of a `--probe` that matches nothing in the modules to which it applies.
pub fn failed_point(selector: &Selector) -> Option<Error> {
    failed_points(selector).find_map(|rule| explain(selector, rule))
}

/// Whether such a `--probe` names its file, so that no other module can make up for it.
pub fn failed_point_names_its_file(selector: &Selector) -> bool {
    failed_points(selector).any(|rule| rule.file().is_some_and(|name| !name.files.is_empty()))
}

/// Whether a `--lib` or `--probe` has yet to meet its module, and could.
pub fn awaits_module(selector: &Selector) -> bool {
    unmatched_rules(selector)
        .any(|rule| rule.modules.is_empty() && rule.file().is_none_or(NamedFile::may_exist))
}

/// What is wrong with each flag that has selected nothing, where others have selected something.
pub fn unused_flags(selector: &Selector) -> Vec<Error> {
    let mut errors = Vec::new();
    if !has_any_match(selector) {
        return errors;
    }
    for rule in unmatched_rules(selector) {
        if !rule.is_usual() {
            errors.extend(explain(selector, rule));
        }
    }
    errors.dedup_by_key(|error| error.to_string());
    for function in doubtful(&selector.functions) {
        errors.extend(explain_unused_filter(selector, Some(function), None));
    }
    for file in doubtful(&selector.files) {
        errors.extend(explain_unused_filter(selector, None, Some(file)));
    }
    errors
}

fn has_any_match(selector: &Selector) -> bool {
    selector.rules.iter().any(|rule| rule.has_matched)
}

/// A flag that stands for several points has matched if one of them has.
fn unmatched_rules(selector: &Selector) -> impl Iterator<Item = &SelectionRule> {
    selector.rules.iter().filter(|rule| {
        !selector
            .rules
            .iter()
            .any(|other| other.has_matched && other.text == rule.text)
    })
}

fn failed_points(selector: &Selector) -> impl Iterator<Item = &SelectionRule> {
    unmatched_rules(selector).filter(|rule| rule.point.is_some() && !rule.modules.is_empty())
}

/// The patterns that may match nothing. A lone one has matched, since something has.
fn doubtful(patterns: &[FilterPattern]) -> Vec<&Glob> {
    if patterns.len() == 1 {
        return Vec::new();
    }
    patterns
        .iter()
        .filter(|it| !it.is_used)
        .map(|it| &it.glob)
        .collect()
}

/// `None` if the pattern does match, in places that another flag has left out.
fn explain_unused_filter(
    selector: &Selector,
    function: Option<&Glob>,
    file: Option<&Glob>,
) -> Option<Error> {
    let functions = Vec::from_iter(function.cloned());
    let files = Vec::from_iter(file.cloned());
    let statement_rules = selector.rules.iter().filter(|rule| rule.point.is_none());
    let modules: Vec<_> = statement_rules.flat_map(|rule| &rule.modules).collect();
    for module in &modules {
        if module
            .statements(&files, &functions)
            .is_ok_and(|found| !found.is_empty())
        {
            return None;
        }
    }
    let with_lines = modules
        .iter()
        .find(|module| module.require_lines().is_ok())?;
    explain_filter(with_lines, function, file)
}

/// Why a rule has matched nothing.
fn explain(selector: &Selector, rule: &SelectionRule) -> Option<Error> {
    // Of several programs the last is the likeliest to be meant, as those before it are wrappers.
    let likeliest = rule
        .modules
        .iter()
        .max_by_key(|module| (module.require_lines().is_ok(), selector.is_program(module)));
    let Some(module) = likeliest else {
        return Some(explain_no_module(selector, rule));
    };
    let has_filters = !selector.files.is_empty() || !selector.functions.is_empty();
    if let Some(point) = &rule.point
        && (!has_filters || module.places(point).is_ok_and(|places| places.is_empty()))
    {
        return Some(Error::NoMatch(module.explain_no_match(point)));
    }
    match module.require_lines() {
        Err(error) if rule.is_usual() && !has_filters => Some(Error::NoDebugInfo(error)),
        Err(error) => Some(Error::NoMatch(error)),
        Ok(()) => {
            let function = selector.functions.first().map(|it| &it.glob);
            explain_filter(module, function, selector.files.first().map(|it| &it.glob))
        }
    }
}

fn explain_no_module(selector: &Selector, rule: &SelectionRule) -> Error {
    if rule.is_usual() {
        return Error::ProgramNotMapped;
    }
    let names = selector
        .modules()
        .filter_map(|module| module.path().file_name());
    Error::NotMapped {
        flag: if rule.point.is_some() {
            "--probe"
        } else {
            "--lib"
        },
        pattern: rule.text.clone(),
        seen: names
            .map(|name| name.to_string_lossy().into_owned())
            .collect(),
    }
}

/// Has the module explain the probe point that says the same as `--function` and `--file`.
fn explain_filter(module: &Module, function: Option<&Glob>, file: Option<&Glob>) -> Option<Error> {
    let function = function.map_or("*", Glob::as_str);
    let file = file.map_or("*", Glob::as_str);
    let text = format!("process.statement({:?})", format!("{function}@{file}:*"));
    let mut points = match ProbePoint::parse(&text) {
        Ok(points) => points,
        Err(source) => return Some(Error::Point { text, source }),
    };
    match points.pop()?.trigger {
        Trigger::Code(point) => Some(Error::NoMatch(module.explain_no_match(&point))),
        _ => None,
    }
}
