//! `stepdiff -l POINT` and `stepdiff -L POINT`

use super::common::{Common, fail};
use crate::dwarf::{self, Loader, Module, Place};
use crate::matcher::{CodePoint, PointError, ProbePoint, ProcessSpec, Trigger};
use crate::probe::Root;
use crate::trace::{escaped, escaped_lines};
use crate::vars::Planner;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

#[derive(clap::Args)]
#[group(id = "list-flags", multiple = false)]
pub struct Args {
    /// List the probe points that match
    #[arg(short = 'l', long = "list", value_name = "POINT")]
    points: Option<String>,
    /// List them with the variables that can be read there
    #[arg(short = 'L', long = "list-vars", value_name = "POINT")]
    with_variables: Option<String>,
}

impl Args {
    pub fn is_given(&self) -> bool {
        self.points.is_some() || self.with_variables.is_some()
    }
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Point(#[from] PointError),
    #[error(transparent)]
    Module(#[from] dwarf::Error),
    #[error("a bare `process` means the target's program; give one with -c or -x, or write process(\"NAME\")")]
    NoTarget,
    #[error("cannot write the list: {0}")]
    Write(#[from] io::Error),
}

pub fn run(args: Args, target: &super::script::Args, common: &Common) -> u8 {
    let planner = args.with_variables.is_some().then(Planner::default);
    let mut listing = Listing { loader: common.loader(), target, planner, lines: Vec::new(), misses: Vec::new() };
    match listing.fill(&args.points.or(args.with_variables).unwrap_or_default()).and_then(|()| listing.print()) {
        Ok(()) => 0,
        Err(Error::Write(error)) if error.kind() == io::ErrorKind::BrokenPipe => 0,
        Err(error) => fail(escaped_lines(&error.to_string()), 1),
    }
}

struct Listing<'a> {
    loader: Loader,
    target: &'a super::script::Args,
    /// Only for `-L`.
    planner: Option<Planner>,
    lines: Vec<String>,
    misses: Vec<(Arc<Module>, CodePoint)>,
}

impl Listing<'_> {
    fn fill(&mut self, text: &str) -> Result<(), Error> {
        let mut refusal = None;
        for point in ProbePoint::parse(text)? {
            refusal = refusal.or(self.add_point(&point).err());
        }
        let explain = || self.misses.first().map(|(module, code)| module.explain_no_match(code).into());
        self.lines.is_empty().then(|| refusal.or_else(explain)).flatten().map_or(Ok(()), Err)
    }

    fn add_point(&mut self, point: &ProbePoint) -> Result<(), Error> {
        for program in self.programs(&point.process)? {
            let Trigger::Code(code) = &point.trigger else {
                self.lines.push(format!("process(\"{}\").{}", program.path().display(), self.event(&point.trigger)));
                continue;
            };
            let libraries = point.library.as_ref().map(|pattern| self.loader.libraries(&program, pattern));
            for module in libraries.transpose()?.unwrap_or_else(|| vec![program.clone()]) {
                let places = if self.planner.is_some() { module.places(code)? } else { module.named_places(code)? };
                self.add_places(&module, &places, |place| place.pn(&program, &module, point));
                for warning in module.take_warnings() {
                    fail(format_args!("warning: {}", escaped_lines(&warning)), 0);
                }
                self.misses.extend(places.is_empty().then(|| (module, code.clone())));
            }
        }
        Ok(())
    }

    fn programs(&self, process: &ProcessSpec) -> Result<Vec<Arc<Module>>, Error> {
        Ok(match (process, self.target.root()) {
            (ProcessSpec::Name(name), _) => self.loader.find(name)?,
            (ProcessSpec::Pid(pid), _) => vec![self.loader.open_process(*pid)?],
            (ProcessSpec::Target, Some(Root::Pids(pids))) => vec![self.loader.open_process(pids[0])?],
            (ProcessSpec::Target, Some(Root::Command(words))) => {
                self.loader.find(&crate::script::command::program(&words))?
            }
            (ProcessSpec::Target, None) => return Err(Error::NoTarget),
        })
    }

    /// A name that stands for several addresses lists the variables that can be read at all of them.
    fn add_places(&mut self, module: &Module, places: &[Place], name: impl Fn(&Place) -> String) {
        let Some(planner) = &mut self.planner else { return self.lines.extend(places.iter().map(name)) };
        let mut readable: BTreeMap<String, Vec<(String, String)>> = BTreeMap::new();
        for place in places {
            let here = planner.listing(module, place);
            readable
                .entry(name(place))
                .and_modify(|all| all.retain(|variable| here.contains(variable)))
                .or_insert(here);
        }
        let line = |(name, variables): (String, Vec<_>)| {
            variables.iter().fold(name, |line, (name, ty)| format!("{line} ${name}:{ty}"))
        };
        self.lines.extend(readable.into_iter().map(line));
    }

    fn event(&self, trigger: &Trigger) -> &'static str {
        match (trigger, self.planner.is_some()) {
            (Trigger::Begin, _) => "begin",
            (Trigger::End, _) => "end",
            (Trigger::ThreadBegin, _) => "thread.begin",
            (Trigger::ThreadEnd, _) => "thread.end",
            (Trigger::Syscall, false) => "syscall",
            (Trigger::Syscall, true) => {
                "syscall $syscall:long $arg1:long $arg2:long $arg3:long $arg4:long $arg5:long $arg6:long"
            }
            (Trigger::SyscallReturn, false) => "syscall.return",
            (Trigger::SyscallReturn, true) => "syscall.return $syscall:long $return:long",
            (Trigger::Code(_), _) => "",
        }
    }

    fn print(&mut self) -> Result<(), Error> {
        self.lines.sort_unstable();
        self.lines.dedup();
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        self.lines.iter().try_for_each(|line| writeln!(out, "{}", escaped(line)))?;
        Ok(out.flush()?)
    }
}
