//! Chooses the code to trace with values, from two traces of all code without them.
//!
//! First come the functions on the stacks of the leading findings, then the other functions of their files, then the
//! program's own code, each as long as the hits fit a budget. A hot function such as an interpreter's loop is thus
//! passed over unless the runs part in it.

use super::Pair;
use crate::diff::Report;
use crate::trace::{Item, Trace};
use indexmap::{IndexMap, IndexSet};

/// Hits in a run. With values, each costs a microsecond or so to compare.
const BUDGET: u64 = 200_000;
const MAX_PROBES: usize = 80;
const LEADING_FINDINGS: usize = 6;
const CALLERS: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Function<'t> {
    module: &'t str,
    file: &'t str,
    name: &'t str,
}

/// The lines of a function that ran.
struct Extent {
    first: u32,
    last: u32,
    hits: Pair<u64>,
}

impl Function<'_> {
    fn is_runtime(&self) -> bool {
        let name = self.module.rsplit('/').next().unwrap_or_default();
        ["libc.so", "libc-", "libm.so", "ld-", "libstdc++", "libgcc_s"].iter().any(|start| name.starts_with(start))
    }

    /// The C library's wrappers, string functions and allocator decide nothing. Left out, an input stands at the
    /// statement that called them.
    fn is_plumbing(&self) -> bool {
        let parts = ["sysdeps/unix/", "sysdeps/x86", "malloc/", "string/", "getenv.c"];
        self.is_runtime() && parts.iter().any(|part| self.file.contains(part))
    }
}

/// Flags for `record`; none if no statement ran.
pub fn choose(traces: &Pair<&Trace>, report: &Report) -> Vec<String> {
    let extents = extents(traces);
    let cost = |function: &Function| extents[function].hits.good.max(extents[function].hits.bad);
    let candidates = || extents.keys().copied().filter(|function| !function.is_plumbing());
    let leading = || report.findings.iter().filter(|finding| finding.location.is_some()).take(LEADING_FINDINGS);
    let names = leading().flat_map(|finding| finding.stack.iter().take(CALLERS));
    let stacks: Vec<Function> = names.flat_map(|name| candidates().filter(move |found| found.name == name)).collect();
    let neighbours = stacks.iter().flat_map(|on_stack| {
        candidates().filter(|function| (function.module, function.file) == (on_stack.module, on_stack.file))
    });
    let own = candidates().filter(|function| !function.is_runtime());
    let own_fits = own.clone().map(|function| cost(&function)).sum::<u64>() <= BUDGET;
    let wanted: IndexSet<Function> =
        stacks.iter().copied().chain(neighbours).chain(own.filter(|_| own_fits || stacks.is_empty())).collect();

    let (mut left, mut by_file) = (BUDGET, IndexMap::<_, Vec<Function>>::new());
    for (index, function) in wanted.into_iter().enumerate() {
        // The function in which the runs part is traced at any price.
        let price = if index == 0 { 0 } else { cost(&function) };
        if price <= left {
            left -= price;
            by_file.entry((function.module, function.file)).or_default().push(function);
        }
    }
    let mut probes = Vec::new();
    for ((module, file), chosen) in by_file {
        let point = |lines: String| {
            format!("process({}).statement({})", quoted(module), quoted(&format!("*@{}:{lines}", base_name(file))))
        };
        if chosen.len() == extents.keys().filter(|function| (function.module, function.file) == (module, file)).count()
        {
            probes.push(point("*".to_owned()));
        } else {
            let ranges = chosen.iter().take(MAX_PROBES / 8).map(|function| &extents[function]);
            probes.extend(ranges.map(|extent| point(format!("{}-{}", extent.first, extent.last))));
        }
    }
    probes.into_iter().take(MAX_PROBES).flat_map(|probe| ["--probe".to_owned(), probe]).collect()
}

fn extents<'t>(traces: &Pair<&'t Trace>) -> IndexMap<Function<'t>, Extent> {
    let mut extents = IndexMap::new();
    for side in super::Side::turns(1) {
        for (site, hits) in traces[side].sites().iter().zip(hits_by_site(traces[side])) {
            for probe in &site.probes {
                let function = Function { module: &site.module, file: &probe.file, name: &probe.function };
                let fresh = Extent { first: probe.line, last: probe.line, hits: Pair::default() };
                let extent = extents.entry(function).or_insert(fresh);
                (extent.first, extent.last) = (extent.first.min(probe.line), extent.last.max(probe.line));
                extent.hits[side] += hits;
            }
        }
    }
    extents
}

fn hits_by_site(trace: &Trace) -> Vec<u64> {
    let mut hits = vec![0; trace.sites().len()];
    for task in trace.tasks() {
        let mut stream = trace.stream(task);
        while let Some(item) = stream.next() {
            if let Item::Hit(hit) = item {
                hits[hit.id.0 as usize] += 1;
            }
        }
    }
    hits
}

fn base_name(file: &str) -> &str {
    file.rsplit('/').next().unwrap_or(file)
}

/// As a string of the script language.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
