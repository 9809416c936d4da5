//! From probe points as written to what they match: aliases, `?` and `!`, timers, and the refusal of kernel probes.

use super::{Checker, budget};
use crate::matcher::{Argument, Component, ProbePoint, dotted};
use crate::script::diagnostic::{Diagnostic, Result, Span};
use crate::script::find::Finder;
use crate::script::program::{JIFFY_NANOS, When};
use crate::script::syntax::ast::{Alias, Expr, File, Point, Statement};
use std::rc::Rc;

const MAX_ALIAS_DEPTH: usize = 32;

const NANOS_PER_SECOND: u64 = 1_000_000_000;

const ROOTS: [&str; 7] = [
    "begin", "end", "error", "never", "oneshot", "timer", "process",
];
const KERNEL_ROOTS: &str = "kernel module kprobe kprocess syscall syscall_any nd_syscall tp_syscall dw_syscall vfs vm \
    scheduler signal perf procfs netfilter netdev tcp udp socket ioblock nfs softirq irq_handler";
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

/// A point that is no alias, with what the aliases on the way to it add. Each part has the index of its file.
#[derive(Clone, Default)]
pub struct Leaf<'a> {
    pub whens: Vec<When>,
    pub point: String,
    pub alias: Option<String>,
    pub span: Span,
    pub gates: Vec<(usize, Rc<Expr>)>,
    pub prologues: Vec<(usize, &'a Statement)>,
    pub epilogues: Vec<(usize, &'a Statement)>,
    optional: bool,
}

struct Expansion<'e, 'a> {
    checker: &'e mut Checker<'a>,
    finder: &'e mut Finder,
    leaves: Vec<Leaf<'a>>,
    /// The aliases that are being expanded.
    open: Vec<&'a Alias>,
}

/// Each name of each alias, with the index of its file.
pub type Aliases<'a> = Vec<(usize, &'a Alias, &'a [Component])>;

pub fn aliases_of(files: &[File]) -> Aliases<'_> {
    let aliases = files
        .iter()
        .enumerate()
        .flat_map(|(index, file)| file.aliases.iter().map(move |alias| (index, alias)));
    aliases
        .flat_map(|(file, alias)| {
            alias
                .names
                .iter()
                .map(move |name| (file, alias, &name.components[..]))
        })
        .collect()
}

impl<'a> Checker<'a> {
    pub fn expand(
        &mut self,
        file: usize,
        points: &[Point],
        finder: &mut Finder,
    ) -> Result<Vec<Leaf<'a>>> {
        let mut expansion = Expansion {
            checker: self,
            finder,
            leaves: Vec::new(),
            open: Vec::new(),
        };
        expansion.list(file, points, &[], &Leaf::default())?;
        Ok(expansion.leaves)
    }
}

impl<'a> Expansion<'_, 'a> {
    /// Expands each point with `suffix` added. `outer` has what the aliases around the list add.
    fn list(
        &mut self,
        file: usize,
        points: &[Point],
        suffix: &[Component],
        outer: &Leaf<'a>,
    ) -> Result<()> {
        for point in points {
            let mut leaf = Leaf {
                span: point.span,
                optional: outer.optional || point.optional,
                ..outer.clone()
            };
            leaf.gates
                .extend(point.gate.clone().map(|gate| (file, gate)));
            let before = self.leaves.len();
            self.point(&[&point.components, suffix].concat(), leaf)?;
            if point.sufficient && self.leaves.len() > before {
                break;
            }
        }
        Ok(())
    }

    fn point(&mut self, components: &[Component], leaf: Leaf<'a>) -> Result<()> {
        if self.open.len() > MAX_ALIAS_DEPTH {
            return Err(Diagnostic::semantic(
                leaf.span,
                format!("aliases nest more than {MAX_ALIAS_DEPTH} deep"),
            ));
        }
        let bytes: usize = components.iter().map(Component::bytes).sum();
        let searched = self.checker.aliases.len() / budget::ALIASES_A_NODE;
        self.checker.budget.spend(
            budget::POINT + self.open.len() + bytes / budget::BYTES_A_NODE + searched,
            leaf.span,
        )?;
        let aliases = self.aliases(components);
        if aliases.is_empty() {
            match self.builtin(components, leaf.span, leaf.optional) {
                Ok(whens) => self.leaves.push(Leaf {
                    whens,
                    point: dotted(components),
                    ..leaf
                }),
                Err(_) if leaf.optional => {}
                Err(error) => return Err(error),
            }
            return Ok(());
        }
        let wild = components
            .iter()
            .any(|component| component.name.contains('*'));
        let before = self.leaves.len();
        for (file, alias, name, suffix) in aliases {
            let mut inner = Leaf {
                optional: leaf.optional || wild,
                ..leaf.clone()
            };
            inner
                .alias
                .get_or_insert_with(|| dotted(&[name, suffix].concat()));
            inner
                .prologues
                .splice(0..0, alias.prologue.iter().map(|prologue| (file, prologue)));
            inner
                .epilogues
                .extend(alias.epilogue.iter().map(|epilogue| (file, epilogue)));
            self.checker.use_file(file);
            self.open.push(alias);
            self.list(file, &alias.points, suffix, &inner)?;
            self.open.pop();
        }
        if wild && !leaf.optional && self.leaves.len() == before {
            return Err(Diagnostic::semantic(
                leaf.span,
                "none of the aliases that this names matches anything",
            ));
        }
        Ok(())
    }

    /// The aliases that `components` name, each with its file, its name, and what follows that. Only the longest
    /// names count, so that `a.return` is not also `a` with a suffix.
    fn aliases<'c>(
        &self,
        components: &'c [Component],
    ) -> Vec<(usize, &'a Alias, &'a [Component], &'c [Component])> {
        let mut found = Vec::new();
        for &(file, alias, name) in &self.checker.aliases {
            let suffix = strip_name(components, name)
                .filter(|_| !self.open.iter().any(|&open| std::ptr::eq(open, alias)));
            found.extend(suffix.map(|suffix| (file, alias, name, suffix)));
        }
        let shortest = found.iter().map(|(.., suffix)| suffix.len()).min();
        found.retain(|(.., suffix)| Some(suffix.len()) == shortest);
        found
    }

    fn builtin(
        &mut self,
        components: &[Component],
        span: Span,
        optional: bool,
    ) -> Result<Vec<When>> {
        let root = components[0].name.as_str();
        let order = number(&components[0]).or(components[0].argument.is_none().then_some(0));
        let when = match (root, order, &components[1..]) {
            ("begin", Some(order), []) => When::Begin(order),
            ("end", Some(order), []) => When::End(order),
            ("error", Some(order), []) => When::Error(order),
            ("never", Some(0), []) => When::Never,
            ("timer", Some(0), rest) => timer(rest).ok_or_else(|| {
                Diagnostic::semantic(span, format!("`{}` is no timer", dotted(components)))
                    .help("write `timer.s(N)`, `.ms(N)`, `.us(N)`, `.ns(N)`, `.hz(N)`, `.jiffies(N)` or `.profile`")
            })?,
            ("process", ..) => return self.process(components, span),
            // Finding the nearest name takes long, and nobody would read it.
            _ if optional => return Err(Diagnostic::semantic(span, "unknown probe point")),
            _ => return Err(self.unknown(components, span)),
        };
        Ok(vec![when])
    }

    fn unknown(&self, components: &[Component], span: Span) -> Diagnostic {
        let (root, written) = (&components[0].name, dotted(components));
        if KERNEL_ROOTS.split(' ').any(|known| known == root) {
            return Diagnostic::semantic(
                span,
                format!("`{root}` is a kernel probe, and stepdiff traces only user space"),
            )
            .help(
                "probe `process(\"name\").function(..)`, or `process.syscall` for its system calls",
            );
        }
        let names: Vec<_> = self
            .checker
            .aliases
            .iter()
            .map(|(.., name)| dotted(name))
            .collect();
        Diagnostic::semantic(span, format!("unknown probe point `{written}`"))
            .help(format!(
                "a probe point starts with {}, or is an alias",
                ROOTS.join(", ")
            ))
            .suggest(root, ROOTS)
            .suggest(&written, names.iter().map(String::as_str))
    }

    /// Wildcards give several points, of which one must match.
    fn process(&mut self, components: &[Component], span: Span) -> Result<Vec<When>> {
        let points = ProbePoint::from_components(components);
        let (mut whens, mut failure) = (Vec::new(), None);
        for point in points.map_err(|error| Diagnostic::semantic(span, error.to_string()))? {
            match self.finder.find(point, span) {
                Ok(found) => whens.push(When::Process(Rc::new(found))),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        failure.filter(|_| whens.is_empty()).map_or(Ok(whens), Err)
    }
}

/// What follows `name` in `pattern`, if that starts with it. A final `**` stands for the rest of the name.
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

fn number(component: &Component) -> Option<i64> {
    if let Some(Argument::Number(number)) = component.argument {
        Some(number)
    } else {
        None
    }
}

fn timer(components: &[Component]) -> Option<When> {
    let (unit, spread) = match components {
        [first, ..] if first.name == "profile" => return Some(When::Profile),
        [unit] => (unit, 0),
        [unit, random] if random.name == "randomize" => {
            (unit, u64::try_from(number(random)?).ok()?)
        }
        _ => return None,
    };
    let count = u64::try_from(number(unit)?)
        .ok()
        .filter(|&count| count > 0 && spread <= count)?;
    if unit.name == "hz" && spread == 0 {
        return Some(When::Timer {
            period: NANOS_PER_SECOND / count,
            spread,
        });
    }
    let (_, nanos) = UNITS.into_iter().find(|(name, _)| *name == unit.name)?;
    Some(When::Timer {
        period: count.saturating_mul(nanos),
        spread: spread.saturating_mul(nanos),
    })
}
