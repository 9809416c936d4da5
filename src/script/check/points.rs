//! From probe points as written to what they match: aliases, `?` and `!`, timers, and the kernel's
//! probes.

use super::budget;
use super::checker::Checker;
use super::declarations::{AliasName, InFile};
use crate::kernel::{self, syscalls};
use crate::matcher::{Argument, Component, ProbePoint, dotted};
use crate::script::builtins::JIFFY_NANOS;
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::find::Finder;
use crate::script::front::ast::{Alias, Expression, Point, Statement};
use crate::script::program::{FiresAt, SyscallSet};
use std::rc::Rc;

/// Expansion recurses once for each alias that names another.
const MAX_ALIAS_DEPTH: usize = 32;

const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// What a probe point can start with.
const ROOTS: [&str; 9] = [
    "begin", "end", "error", "never", "oneshot", "timer", "process", "syscall", "kernel",
];
/// What SystemTap's probes on the kernel's functions start with. They get a message of their own.
const KERNEL_ROOTS: &str = "kernel module kprobe kprocess vfs vm scheduler signal perf procfs \
    netfilter netdev tcp udp socket ioblock nfs softirq irq_handler";

/// The units of timers, in nanoseconds.
const UNITS: [(&str, u64); 9] = [
    ("s", NANOS_PER_SECOND),
    ("sec", NANOS_PER_SECOND),
    ("ms", 1_000_000),
    ("msec", 1_000_000),
    ("us", 1000),
    ("usec", 1000),
    ("ns", 1),
    ("nsec", 1),
    ("jiffies", JIFFY_NANOS),
];

/// A point that is no alias, with what the aliases on the way to it add.
#[derive(Clone, Default)]
pub struct ExpandedPoint<'a> {
    /// There are several if it has wildcards, as in `.function("f").*`.
    pub events: Vec<FiresAt>,
    pub text: String,
    /// The outermost alias through which it was named.
    pub alias: Option<String>,
    pub span: Span,
    /// Each `if (..)` on the way, outermost first.
    pub conditions: Vec<InFile<Rc<Expression>>>,
    /// In the order in which they run.
    pub prologues: Vec<InFile<&'a Statement>>,
    pub epilogues: Vec<InFile<&'a Statement>>,
    /// It may match nothing.
    optional: bool,
}

/// Expands the points of a probe in `file`.
pub fn expand<'a>(
    checker: &mut Checker<'a>,
    finder: &mut Finder,
    file: usize,
    points: &[Point],
) -> Result<Vec<ExpandedPoint<'a>>> {
    let mut expansion = Expansion {
        checker,
        finder,
        expanded: Vec::new(),
        open_aliases: Vec::new(),
    };
    expansion.expand_list(file, points, &[], &ExpandedPoint::default())?;
    Ok(expansion.expanded)
}

struct Expansion<'e, 'a> {
    checker: &'e mut Checker<'a>,
    finder: &'e mut Finder,
    expanded: Vec<ExpandedPoint<'a>>,
    /// The aliases that are being expanded. Within itself, an alias's name is not an alias.
    open_aliases: Vec<&'a Alias>,
}

/// An alias that a point starts with.
struct AliasMatch<'a, 'c> {
    named: AliasName<'a>,
    /// What follows the alias's name in the point.
    suffix: &'c [Component],
}

impl<'a> Expansion<'_, 'a> {
    /// Expands each point with `suffix` added. `outer` has what the aliases around the list add.
    fn expand_list(
        &mut self,
        file: usize,
        points: &[Point],
        suffix: &[Component],
        outer: &ExpandedPoint<'a>,
    ) -> Result<()> {
        for point in points {
            let mut so_far = outer.clone();
            so_far.span = point.span;
            so_far.optional |= point.optional;
            if let Some(condition) = &point.condition {
                so_far.conditions.push(InFile {
                    file,
                    item: condition.clone(),
                });
            }
            let count_before = self.expanded.len();
            self.expand_point(&[&point.components, suffix].concat(), so_far)?;
            if point.sufficient && self.expanded.len() > count_before {
                break;
            }
        }
        Ok(())
    }

    fn expand_point(&mut self, components: &[Component], so_far: ExpandedPoint<'a>) -> Result<()> {
        let span = so_far.span;
        if self.open_aliases.len() > MAX_ALIAS_DEPTH {
            let message = format!("aliases nest more than {MAX_ALIAS_DEPTH} deep");
            return Err(Diagnostic::semantic(span, message));
        }
        let bytes: usize = components.iter().map(Component::bytes).sum();
        let size = budget::POINT + self.open_aliases.len() + bytes / budget::BYTES_PER_NODE;
        let search = self.checker.declarations.aliases.len() / budget::SEARCHED_PER_NODE;
        self.checker.budget.spend(size + search, span)?;

        let aliases = self.matching_aliases(components);
        if aliases.is_empty() {
            match self.events(components, span, so_far.optional) {
                Ok(events) => {
                    let text = dotted(components);
                    self.expanded.push(ExpandedPoint {
                        events,
                        text,
                        ..so_far
                    });
                }
                Err(_) if so_far.optional => {}
                Err(error) => return Err(error),
            }
            return Ok(());
        }
        // Of the aliases that a wildcard names, it is enough that one matches something.
        let has_wildcard = components
            .iter()
            .any(|component| component.name.contains('*'));
        let count_before = self.expanded.len();
        for matched in aliases {
            let mut inner = so_far.clone();
            inner.optional |= has_wildcard;
            self.expand_alias(matched, inner)?;
        }
        if has_wildcard && !so_far.optional && self.expanded.len() == count_before {
            let message = "none of the aliases that this names matches anything";
            return Err(Diagnostic::semantic(span, message));
        }
        Ok(())
    }

    fn expand_alias(
        &mut self,
        matched: AliasMatch<'a, '_>,
        mut so_far: ExpandedPoint<'a>,
    ) -> Result<()> {
        let AliasName { file, alias, name } = matched.named;
        if so_far.alias.is_none() {
            so_far.alias = Some(dotted(&[name, matched.suffix].concat()));
        }
        // An inner alias's prologue runs before an outer one's, and its epilogue after.
        if let Some(prologue) = &alias.prologue {
            so_far.prologues.insert(
                0,
                InFile {
                    file,
                    item: prologue,
                },
            );
        }
        if let Some(epilogue) = &alias.epilogue {
            so_far.epilogues.push(InFile {
                file,
                item: epilogue,
            });
        }
        self.checker.use_file(file);
        self.open_aliases.push(alias);
        self.expand_list(file, &alias.points, matched.suffix, &so_far)?;
        self.open_aliases.pop();
        Ok(())
    }

    /// The aliases that `components` start with. Only the longest names count, so that `a.return`
    /// is not also `a` with a suffix.
    fn matching_aliases<'c>(&self, components: &'c [Component]) -> Vec<AliasMatch<'a, 'c>> {
        let mut found = Vec::new();
        for &named in &self.checker.declarations.aliases {
            if let Some(suffix) = strip_name(components, named.name)
                && !self
                    .open_aliases
                    .iter()
                    .any(|&open| std::ptr::eq(open, named.alias))
            {
                found.push(AliasMatch { named, suffix });
            }
        }
        let shortest = found.iter().map(|matched| matched.suffix.len()).min();
        found.retain(|matched| Some(matched.suffix.len()) == shortest);
        found
    }

    /// What a point that is no alias fires at.
    fn events(
        &mut self,
        components: &[Component],
        span: Span,
        optional: bool,
    ) -> Result<Vec<FiresAt>> {
        let root = &components[0];
        let sequence_number = match root.argument {
            None => Some(0),
            Some(_) => number(root),
        };
        let event = match (root.name.as_str(), sequence_number, &components[1..]) {
            ("begin", Some(number), []) => FiresAt::Begin(number),
            ("end", Some(number), []) => FiresAt::End(number),
            ("error", Some(number), []) => FiresAt::Error(number),
            ("never", Some(0), []) => FiresAt::Never,
            ("timer", Some(0), rest) => timer(rest).ok_or_else(|| no_timer(components, span))?,
            ("process", ..) => return self.process_events(components, span),
            ("kernel", _, [trace]) if trace.name == "trace" => return tracepoints(trace, span),
            ("__syscall", _, []) => syscall_set(root, false),
            ("__syscall", _, [suffix]) if suffix.name == "return" => syscall_set(root, true),
            // Finding the nearest name takes long, and nobody would read it.
            _ if optional => return Err(Diagnostic::semantic(span, "unknown probe point")),
            _ => return Err(self.unknown_point(components, span)),
        };
        Ok(vec![event])
    }

    fn unknown_point(&self, components: &[Component], span: Span) -> Diagnostic {
        let root = &components[0].name;
        if KERNEL_ROOTS.split(' ').any(|known| known == root) {
            let message = format!(
                "`{}` needs probes inside the kernel's code, which stepdiff does not place",
                dotted(components)
            );
            let help = "the kernel is probed at `syscall.NAME` and at `kernel.trace(\"NAME\")`; `-l 'kernel.trace(\"*\")'` lists those";
            return Diagnostic::semantic(span, message).help(help);
        }
        if root.ends_with("syscall")
            && let Some(call) = components.get(1)
        {
            return Diagnostic::semantic(
                span,
                format!("`{}` names no system call", dotted(components)),
            )
            .help("write `syscall.NAME` or `syscall.NAME.return`; `-l 'syscall.*'` lists the names")
            .suggest(&call.name, syscalls::all().iter().map(|call| &*call.name));
        }
        let written = dotted(components);
        let aliases = &self.checker.declarations.aliases;
        let alias_names: Vec<String> = aliases.iter().map(|alias| dotted(alias.name)).collect();
        let roots = ROOTS.join(", ");
        Diagnostic::semantic(span, format!("unknown probe point `{written}`"))
            .help(format!("a probe point starts with {roots}, or is an alias"))
            .suggest(root, ROOTS)
            .suggest(&written, alias_names.iter().map(String::as_str))
    }

    /// Wildcards give several points, of which one must match.
    fn process_events(&mut self, components: &[Component], span: Span) -> Result<Vec<FiresAt>> {
        let points = ProbePoint::from_components(components);
        let points = points.map_err(|error| Diagnostic::semantic(span, error.to_string()))?;
        let mut events = Vec::new();
        let mut first_failure = None;
        for point in points {
            match self.finder.find(point, span) {
                Ok(matched) => events.push(FiresAt::Process(Rc::new(matched))),
                Err(error) => {
                    first_failure.get_or_insert(error);
                }
            }
        }
        match first_failure {
            Some(error) if events.is_empty() => Err(error),
            _ => Ok(events),
        }
    }
}

/// `kernel.trace("name")` or `kernel.trace("subsystem:name")`, where each may be a pattern.
fn tracepoints(trace: &Component, span: Span) -> Result<Vec<FiresAt>> {
    let Some(Argument::Text(pattern)) = &trace.argument else {
        return Err(Diagnostic::semantic(
            span,
            "`trace` takes a pattern in double quotes, such as (\"sched:*\")",
        ));
    };
    let pattern = pattern.to_string_lossy();
    let found =
        kernel::tracepoints_matching(&pattern).map_err(|why| Diagnostic::semantic(span, why))?;
    Ok(found.into_iter().map(FiresAt::Tracepoint).collect())
}

/// What the aliases of system calls stand for: `__syscall(NUMBER)`, or `__syscall` for all.
fn syscall_set(root: &Component, returns: bool) -> FiresAt {
    let numbers = syscalls::all().iter().map(|call| call.number);
    let numbers = numbers
        .filter(|&known| number(root).is_none_or(|wanted| wanted == i64::from(known)))
        .collect();
    FiresAt::Syscalls(Rc::new(SyscallSet { numbers, returns }))
}

/// What follows `name` in `pattern`, if that starts with it. A final `**` stands for the rest of
/// the name.
fn strip_name<'c>(pattern: &'c [Component], name: &[Component]) -> Option<&'c [Component]> {
    for (index, part) in name.iter().enumerate() {
        match pattern.get(index..)? {
            [last] if last.name == "**" => return Some(&[]),
            [wanted, ..] if wanted.argument == part.argument && wanted.matches(&part.name) => {}
            _ => return None,
        }
    }
    Some(&pattern[name.len()..])
}

/// The argument of a component, if that is a number.
fn number(component: &Component) -> Option<i64> {
    match component.argument {
        Some(Argument::Number(number)) => Some(number),
        _ => None,
    }
}

/// What follows `timer.`: `profile`, `profile.freq.hz(N)`, or a unit with its count and perhaps `.randomize(N)`.
fn timer(components: &[Component]) -> Option<FiresAt> {
    let (unit, spread) = match components {
        [profile, freq, hz]
            if [&profile.name, &freq.name, &hz.name] == ["profile", "freq", "hz"] =>
        {
            let rate = u64::try_from(number(hz)?).ok()?;
            return Some(FiresAt::Profile {
                period: NANOS_PER_SECOND.checked_div(rate)?.max(1),
            });
        }
        [first, ..] if first.name == "profile" => {
            return Some(FiresAt::Profile {
                period: JIFFY_NANOS,
            });
        }
        [unit] => (unit, 0),
        [unit, random] if random.name == "randomize" => {
            (unit, u64::try_from(number(random)?).ok()?)
        }
        _ => return None,
    };
    let count = u64::try_from(number(unit)?).ok()?;
    if count == 0 || spread > count {
        return None;
    }
    if unit.name == "hz" && spread == 0 {
        return Some(FiresAt::Timer {
            period: NANOS_PER_SECOND / count,
            spread,
        });
    }
    let (_, nanos) = UNITS.into_iter().find(|(name, _)| *name == unit.name)?;
    Some(FiresAt::Timer {
        period: count.saturating_mul(nanos),
        spread: spread.saturating_mul(nanos),
    })
}

fn no_timer(components: &[Component], span: Span) -> Diagnostic {
    let help = "write `timer.s(N)`, `.ms(N)`, `.us(N)`, `.ns(N)`, `.hz(N)`, `.jiffies(N)` or \
                `.profile`";
    Diagnostic::semantic(span, format!("`{}` is no timer", dotted(components))).help(help)
}
