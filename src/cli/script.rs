//! `stepdiff -e SCRIPT` and `stepdiff FILE.stp`

use super::common::{Common, fail};
use super::selection::Time;
use crate::attach;
use crate::base::remark;
use crate::dwarf::Loader;
use crate::probe::{Engine, Observer, Root, Target};
use crate::script::{
    self, CompileRequest, Script, ScriptOutput, Session, SessionSettings, SourceMap,
};
use crate::trace::note::Ending;
use std::ffi::OsString;
use std::io;
use std::os::{fd::AsFd, unix::ffi::OsStringExt};
use std::{fs::File, path::PathBuf, time::Duration};

/// How often a script that only waits looks for a signal.
const POLL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
#[group(id = "script-flags")]
#[command(next_help_heading = "Scripts")]
pub struct Args {
    /// The script's file, or - for stdin, and then its arguments; with -e, only the arguments
    #[arg(value_name = "FILE.stp ARG", allow_negative_numbers = true)]
    words: Vec<OsString>,
    /// Run this script
    #[arg(short = 'e', value_name = "SCRIPT")]
    text: Option<OsString>,
    /// Start this command, trace it and its descendants, and end when it does
    #[arg(short = 'c', value_name = "CMD", conflicts_with = "pid")]
    command: Option<OsString>,
    /// Trace this running process
    #[arg(short = 'x', value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Write the script's output to this file
    #[arg(short = 'o', value_name = "FILE")]
    output: Option<PathBuf>,
    /// End after this many seconds
    #[arg(short = 'T', value_name = "SECS", value_parser = seconds)]
    duration: Option<Duration>,
    /// Set a global of the script
    #[arg(short = 'G', value_name = "NAME=VALUE")]
    globals: Vec<OsString>,
    /// Take functions, aliases and macros from the .stp and .stpm files here
    #[arg(short = 'I', value_name = "DIR")]
    pub folders: Vec<PathBuf>,
    /// Change a limit, such as MAXACTION, MAXMAPENTRIES or MAXSTRINGLEN
    #[arg(short = 'D', value_name = "NAME=VALUE")]
    limits: Vec<String>,
    /// Let handlers run for as long as they like
    #[arg(long)]
    suppress_time_limits: bool,
    /// Go on after an error in a handler; report the first, and count the rest
    #[arg(long)]
    suppress_handler_errors: bool,
    /// Say which engine runs, and which handlers stop the target
    #[arg(short = 'v', action = clap::ArgAction::Count)]
    verbose: u8,
    /// Print no warnings
    #[arg(short = 'w')]
    no_warnings: bool,
    /// Only check the script, as stap's passes 1 to 4 do
    #[arg(short = 'p', value_name = "PASS", value_parser = clap::value_parser!(u8).range(1..=5))]
    last_pass: Option<u8>,
    /// How to get the events
    #[arg(long, default_value = "auto")]
    engine: Engine,
    /// When to read the clock; a script that uses clocks or globals always gets `exact`
    #[arg(long, value_name = "WHEN", default_value = "coarse")]
    time: Time,
    /// Look for the programs that the script names in this folder too
    #[arg(long, value_name = "DIR")]
    watch: Vec<PathBuf>,
    /// Look for them in whole file systems
    #[arg(long)]
    everywhere: bool,
    /// Run the command of -c as this user; needs root
    #[arg(long, value_name = "USER", requires = "command")]
    user: Option<String>,
    #[command(flatten)]
    _ignored: Ignored,
}

/// Flags that tell `stap` how to build its kernel module. We need none of that, and command lines have them.
#[derive(clap::Args)]
#[group(skip)]
struct Ignored {
    #[arg(short = 'd', hide = true)]
    symbols_of: Vec<PathBuf>,
    #[arg(short = 's', hide = true)]
    buffer_size: Option<u32>,
    #[arg(long, hide = true)]
    ldd: bool,
    #[arg(long, hide = true)]
    all_modules: bool,

    #[arg(short = 'g', hide = true)]
    guru: bool,
    #[arg(short = 'u', hide = true)]
    unoptimised: bool,
    #[arg(short = 'm', hide = true)]
    module_name: Option<OsString>,
    #[arg(short = 'P', hide = true)]
    prologue_searching: bool,
    #[arg(long, hide = true)]
    dyninst: bool,
    #[arg(long, hide = true)]
    runtime: Option<String>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| duration.as_secs() <= u32::MAX.into())
        .ok_or("write a number of seconds, such as 5 or 0.5")
}

impl Args {
    pub fn is_given(&self) -> bool {
        self.text.is_some() || !self.words.is_empty()
    }

    /// Whether there is a script, even if the first word is taken for a command.
    pub fn has_script(&self) -> bool {
        let is_command = |word| {
            <super::Cli as clap::CommandFactory>::command()
                .find_subcommand(word)
                .is_some()
                || word == "help"
        };
        self.text.is_some() || self.words.first().is_some_and(|word| !is_command(word))
    }

    /// The process of `-c` or `-x`.
    pub fn root(&self) -> Option<Root> {
        let command = self
            .command
            .as_ref()
            .map(|line| Root::Command(script::command::words(line)));
        command.or(self.pid.map(|pid| Root::Pids(vec![pid])))
    }

    fn request(&self) -> Result<CompileRequest, String> {
        let mut words = self.words.iter().cloned();
        let (name, text) = match self.text.clone() {
            Some(text) => ("<input>".into(), text.into_vec()),
            None => load(words.next().unwrap_or_default().into())?,
        };
        let (watch, everywhere) = (self.watch.clone(), self.everywhere);
        Ok(CompileRequest {
            name,
            text,
            arguments: words.map(OsString::into_vec).collect(),
            folders: self.folders.clone(),
            globals: self
                .globals
                .iter()
                .cloned()
                .map(OsString::into_vec)
                .collect(),
            limits: self
                .limits
                .iter()
                .cloned()
                .chain(
                    self.suppress_time_limits
                        .then(|| format!("MAXACTION={}", 1u64 << 60)),
                )
                .collect(),
            target: Target {
                root: self.root(),
                watch,
                everywhere,
                ..Target::default()
            },
            engine: self.engine,
        })
    }

    fn output(&self) -> Result<ScriptOutput, String> {
        let file = match &self.output {
            Some(path) => crate::base::create_output(path)
                .map_err(|error| format!("cannot write {}: {error}", path.display())),
            None => io::stdout()
                .as_fd()
                .try_clone_to_owned()
                .map(File::from)
                .map_err(|error| format!("no stdout: {error}")),
        };
        file.map(ScriptOutput::new)
    }
}

/// The name and the text of the script.
fn load(path: PathBuf) -> Result<(String, Vec<u8>), String> {
    let is_stdin = path.as_os_str() == "-";
    let name = if is_stdin {
        "<stdin>".into()
    } else {
        path.to_string_lossy().into_owned()
    };
    let text = if is_stdin {
        script::read_source(io::stdin())
    } else {
        File::open(&path).and_then(script::read_source)
    };
    let text = text.map_err(|error| {
        let commands = <super::Cli as clap::CommandFactory>::command();
        let advice = match crate::matcher::nearest_names(
            &name,
            commands.get_subcommands().map(|it| it.get_name()),
        )
        .first()
        {
            Some(command) if !name.contains(['/', '.']) => {
                format!("did you mean `stepdiff {command}`?")
            }
            _ => "name a .stp file, give its text with -e, or see `stepdiff --help`".into(),
        };
        format!("cannot read the script {name}: {error}; {advice}")
    })?;
    Ok((name, text))
}

pub fn run(args: Args, common: &Common) -> u8 {
    match args.request() {
        Ok(request) => {
            attach::in_back_process(|| compile_and_run(&args, request, &common.loader()))
        }
        Err(error) => fail(error, 1),
    }
}

fn compile_and_run(args: &Args, request: CompileRequest, loader: &Loader) -> u8 {
    let (sources, mut warnings) = (SourceMap::default(), Vec::new());
    let report = |diagnostic: &_| sources.report(diagnostic);
    let compiled = Script::compile(request, loader, &sources, &mut warnings);
    warnings
        .iter()
        .filter(|_| !args.no_warnings)
        .for_each(report);
    let Ok(script) = compiled.inspect_err(report) else {
        return 1;
    };
    if args.verbose > 0 {
        script.explain(&sources).into_iter().for_each(remark);
    }
    if args.last_pass.is_some_and(|pass| pass < 5) {
        return 0;
    }
    let output = match args.output() {
        Ok(output) => output,
        Err(error) => return fail(error, 1),
    };
    let settings = SessionSettings {
        duration: args.duration,
        exact_time: args.time == Time::Exact,
        show_warnings: !args.no_warnings,
        suppress_errors: args.suppress_handler_errors,
        stop_requested: attach::stop_requested,
    };
    let mut session = Session::new(&script, loader, &sources, output, settings);
    let traced = match script.target.clone() {
        Some(target) => trace(args, target, loader, &mut session),
        None => {
            keep_time(&mut session);
            Ok(())
        }
    };
    match session.finish(traced.map_err(|error| fail(error, 1)).is_err()) {
        Ok(succeeded) => u8::from(!succeeded),
        Err(error) => fail(format_args!("cannot write the script's output: {error}"), 1),
    }
}

fn trace(
    args: &Args,
    target: Target,
    loader: &Loader,
    session: &mut Session,
) -> Result<(), attach::Error> {
    let (engine, user, verbose) = (args.engine, args.user.clone(), args.verbose > 0);
    loader.go_offline();
    let outcome = attach::trace(
        &attach::Options {
            target,
            engine,
            user,
            verbose,
            ..Default::default()
        },
        loader,
        session,
    )?;
    outcome
        .service
        .warnings
        .iter()
        .for_each(|warning| session.warn(warning));
    for (reason, count) in &outcome.service.skipped {
        session.warn(format!("{count} sites were not probed: {reason}"));
    }
    match outcome.command {
        Some(Ending::Exited(status @ 1..)) => {
            session.warn(format!("the command exited with status {status}"))
        }
        Some(killed @ Ending::Killed(_)) => session.warn(format!("the command was {killed}")),
        _ => {}
    }
    if verbose {
        remark(format_args!(
            "engines: {}",
            outcome.service.engines.join(", ")
        ));
        outcome
            .service
            .fallbacks
            .iter()
            .for_each(|(reason, count)| remark(format_args!("{count} sites used traps: {reason}")));
    }
    Ok(())
}

/// Stands in for the tracer where a script has nothing to trace.
fn keep_time(session: &mut Session) {
    session.started(None, 0);
    if !session.is_done() {
        remark("ready; the script runs until it calls exit(), or until Ctrl-C");
    }
    while !attach::stop_requested() {
        let due = session.tick(session.now());
        if session.is_done() {
            break;
        }
        std::thread::sleep(due.map_or(POLL, |due| {
            Duration::from_nanos(due.saturating_sub(session.now())).min(POLL)
        }));
    }
}
