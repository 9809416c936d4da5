//! `stepdiff -l POINT` and `stepdiff -L POINT`

use super::common::{Common, fail, point_parser, printed};
use crate::base::escaped;
use crate::base::remark;
use crate::dwarf::{self, Module, Place};
use crate::matcher::{CodePoint, PointError, ProbePoint, Trigger};
use crate::probe::Target;
use crate::script::{self, Finder, Listed, SourceMap};
use crate::vars::Planner;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::{path::PathBuf, sync::Arc};

#[derive(clap::Args)]
#[group(id = "list-flags", multiple = false)]
#[command(next_help_heading = "Listing")]
pub struct Args {
    /// List the probe points that match
    #[arg(short = 'l', long = "list", value_name = "POINT", value_parser = point_parser())]
    points: Option<String>,
    /// List them with the variables that can be read there
    #[arg(short = 'L', long = "list-vars", value_name = "POINT", value_parser = point_parser())]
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
    #[error("{0}")]
    Program(String),
}

pub fn run(args: Args, flags: &super::script::Args, common: &Common) -> u8 {
    let planner = args.with_variables.as_ref().map(|_| Planner::default());
    let finder = Finder {
        loader: common.loader(),
        target: Target {
            root: flags.root(),
            ..Target::default()
        },
    };
    let mut listing = Listing {
        finder,
        planner,
        lines: Vec::new(),
        first_miss: None,
    };
    let text = args.points.or(args.with_variables).unwrap_or_default();
    match listing.fill(&text) {
        Ok(()) => {}
        Err(Error::Point(error))
            if matches!(error, PointError::NotProcess { .. }) || !text.contains("process") =>
        {
            listing.fill_as_script(&text, &flags.folders)
        }
        Err(error) => return fail(error, 1),
    }
    if listing.lines.is_empty() {
        1
    } else {
        printed(listing.print(), 1)
    }
}

struct Listing {
    finder: Finder,
    /// Only for `-L`.
    planner: Option<Planner>,
    lines: Vec<String>,
    /// The first point that matched nothing, and the module in which it did not.
    first_miss: Option<(Arc<Module>, CodePoint)>,
}

impl Listing {
    fn fill(&mut self, text: &str) -> Result<(), Error> {
        let mut first_error = None;
        for point in ProbePoint::parse(text)? {
            if let Err(error) = self.add_point(&point) {
                first_error.get_or_insert(error);
            }
        }
        // A list of points is met if any of them matches.
        if !self.lines.is_empty() {
            return Ok(());
        }
        if let Some(error) = first_error {
            return Err(error);
        }
        match &self.first_miss {
            Some((module, code)) => Err(module.explain_no_match(code).into()),
            None => Ok(()),
        }
    }

    /// Timers and aliases are known only to the script language.
    fn fill_as_script(&mut self, text: &str, folders: &[PathBuf]) {
        let (sources, mut warnings) = (SourceMap::default(), Vec::new());
        let listed = script::list(text, folders, &mut self.finder, &sources, &mut warnings);
        for diagnostic in warnings.iter().chain(listed.as_ref().err()) {
            sources.report(diagnostic);
        }
        for Listed { name, locals } in listed.unwrap_or_default() {
            let mut words = vec![name];
            if self.planner.is_some() {
                words.extend(locals);
            }
            self.lines.push(words.join(" "));
        }
    }

    fn add_point(&mut self, point: &ProbePoint) -> Result<(), Error> {
        for program in self
            .finder
            .programs(&point.process)
            .map_err(Error::Program)?
        {
            let Trigger::Code(code) = &point.trigger else {
                self.lines.push(format!(
                    "process(\"{}\").{}",
                    program.path().display(),
                    self.event(&point.trigger)
                ));
                continue;
            };
            for module in self.finder.modules(&program, point)? {
                let places = if self.planner.is_some() {
                    module.places(code)?
                } else {
                    module.named_places(code)?
                };
                self.add_places(&module, &places, |place| place.pn(&program, &module, point));
                for warning in module.take_warnings() {
                    remark(format_args!("warning: {warning}"));
                }
                if places.is_empty() && self.first_miss.is_none() {
                    self.first_miss = Some((module, code.clone()));
                }
            }
        }
        Ok(())
    }

    /// A name that stands for several addresses lists the variables that can be read at all of them.
    fn add_places(&mut self, module: &Module, places: &[Place], name: impl Fn(&Place) -> String) {
        let Some(planner) = &mut self.planner else {
            return self.lines.extend(places.iter().map(name));
        };
        let mut readable: BTreeMap<String, Vec<(String, String)>> = BTreeMap::new();
        for place in places {
            let here = planner.listing(module, place);
            readable
                .entry(name(place))
                .and_modify(|all| all.retain(|variable| here.contains(variable)))
                .or_insert(here);
        }
        for (mut line, variables) in readable {
            for (name, ty) in variables {
                line += &format!(" ${name}:{ty}");
            }
            self.lines.push(line);
        }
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

    fn print(&mut self) -> io::Result<()> {
        self.lines.sort_unstable();
        self.lines.dedup();
        let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
        for line in &self.lines {
            writeln!(out, "{}", escaped(line))?;
        }
        out.flush()
    }
}
