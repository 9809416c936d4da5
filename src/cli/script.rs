//! `stepdiff -e SCRIPT` and `stepdiff FILE.stp`

use super::common::{Common, fail, seconds};
use super::selection::Time;
use crate::attach;
use crate::base::{remark, stderr};
use crate::dwarf::Loader;
use crate::probe::{Engine, Observer, Root, Target};
use crate::script::{
    self, CompileRequest, Dialect, NothingTraced, Script, ScriptOutput, ScriptTarget, Session,
    SessionSettings, SourceMap,
};
use crate::trace::note::Ending;
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::{fs::File, path::Path, path::PathBuf, time::Duration};

/// How often a script that only waits looks for a signal. Nobody notices so short a delay.
const POLL: Duration = Duration::from_millis(20);

/// What `--suppress-time-limits` raises `MAXACTION` to. No handler lives to reach it.
const UNLIMITED_ACTIONS: u64 = 1 << 60;

/// The pass in which `stap` parses a script.
const PARSING_PASS: u8 = 1;

/// The pass in which `stap` runs a script. The earlier ones only check and build it.
const RUNNING_PASS: u8 = 5;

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
    /// Fail if checking the script gives a warning
    #[arg(short = 'W')]
    warnings_are_errors: bool,
    /// Only parse the script (1), or only check it (2 to 4), as stap's passes do
    #[arg(short = 'p', value_name = "PASS", value_parser = clap::value_parser!(u8).range(1..=5))]
    last_pass: Vec<u8>,
    /// Add the probes of this script
    #[arg(short = 'E', value_name = "SCRIPT")]
    additions: Vec<OsString>,
    /// The release of SystemTap that `%( systemtap_v .. %)` sees
    #[arg(long, value_name = "VERSION")]
    compatible: Option<String>,
    /// Under the name `stap`, check and run also the code that has no effect
    #[arg(short = 'u')]
    keeps_unused_code: bool,
    /// Take a $variable for 0 where it cannot be read
    #[arg(long)]
    skip_badvars: bool,
    /// How to get the events
    #[arg(long, default_value = "auto")]
    engine: Engine,
    /// Under --engine auto, drop the hottest sites if the probes take more of a thread's time
    #[arg(long, value_name = "PERCENT", value_parser = super::common::percent)]
    max_overhead: Option<f64>,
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

/// Flags that tell `stap` how to build its kernel module. We build none, but existing command lines
/// have them.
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
    #[arg(short = 'm', hide = true)]
    module_name: Option<OsString>,
    #[arg(short = 'P', hide = true)]
    prologue_searching: bool,
    #[arg(long = "prologue-searching", hide = true, num_args = 0..=1, require_equals = true)]
    #[arg(value_parser = ["always", "never", "auto"])]
    prologue_searching_when: Option<Option<String>>,
    #[arg(long = "vp", hide = true)]
    verbosity_of_passes: Option<String>,
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true)]
    use_server_on_error: Option<Option<String>>,
    #[arg(long, hide = true)]
    disable_cache: bool,
    #[arg(long, hide = true)]
    poison_cache: bool,
    #[arg(long, hide = true)]
    dyninst: bool,
    #[arg(long, hide = true)]
    runtime: Option<String>,
}

impl Args {
    pub fn is_given(&self) -> bool {
        self.text.is_some() || !self.words.is_empty()
    }

    /// Whether there is a script, and not only a first word that names one of the `commands`.
    pub fn has_script(&self, commands: &clap::Command) -> bool {
        if self.text.is_some() {
            return true;
        }
        match self.words.first() {
            Some(word) => word != "help" && commands.find_subcommand(word).is_none(),
            None => false,
        }
    }

    /// The process of `-c` or `-x`.
    pub fn root(&self) -> Option<Root> {
        if let Some(line) = &self.command {
            return Some(Root::Command(script::command::words(line)));
        }
        Some(Root::Pids(vec![self.pid?]))
    }

    /// Reads the script. `commands` are suggested in place of a file that is not there.
    fn request(&self, commands: &clap::Command) -> Result<CompileRequest, String> {
        let mut words = self.words.iter().cloned();
        let (name, text) = match &self.text {
            Some(text) => ("<input>".into(), script::read_source(text.as_bytes())),
            None => read_script(Path::new(&words.next().unwrap_or_default())),
        };
        let text = text.map_err(|error| {
            let advice = advice_for_unreadable(&name, commands);
            format!("cannot read the script {name}: {error}; {advice}")
        })?;
        let mut limits = self.limits.clone();
        if self.suppress_time_limits {
            limits.push(format!("MAXACTION={UNLIMITED_ACTIONS}"));
        }
        Ok(CompileRequest {
            name,
            text,
            arguments: words.map(OsString::into_vec).collect(),
            folders: self.folders.clone(),
            additions: self
                .additions
                .iter()
                .map(|text| text.as_bytes().into())
                .collect(),
            dialect: Dialect {
                is_stap: std::env::args_os()
                    .next()
                    .is_some_and(|name| Path::new(&name).ends_with("stap")),
                compatible: self.compatible.clone(),
                keeps_unused_code: self.keeps_unused_code,
                skips_bad_variables: self.skip_badvars,
                repeats_warnings: self.verbose > 1,
            },
            globals: self
                .globals
                .iter()
                .map(|text| text.as_bytes().into())
                .collect(),
            limits,
            target: ScriptTarget {
                target: Target {
                    root: self.root(),
                    watch: self.watch.clone(),
                    everywhere: self.everywhere,
                    ..Target::default()
                },
                engine: self.engine,
                can_probe_kernel: attach::can_probe_kernel,
            },
        })
    }
}

/// The file of `-o`, or stdout.
pub fn open_output(path: Option<&Path>, appends: bool) -> Result<ScriptOutput, String> {
    if let Some(path) = path {
        let open = if appends {
            crate::base::append_output
        } else {
            crate::base::create_output
        };
        return match open(path) {
            Ok(file) => Ok(ScriptOutput::new(file)),
            Err(error) => Err(format!("cannot write {}: {error}", path.display())),
        };
    }
    match io::stdout().as_fd().try_clone_to_owned() {
        Ok(stdout) => Ok(ScriptOutput::new(File::from(stdout))),
        Err(error) => Err(format!("no stdout: {error}")),
    }
}

/// What messages call the script at `path`, and its text.
fn read_script(path: &Path) -> (String, io::Result<Vec<u8>>) {
    if path.as_os_str() == "-" {
        return ("<stdin>".into(), script::read_source(io::stdin()));
    }
    let text = File::open(path).and_then(script::read_source);
    (path.to_string_lossy().into_owned(), text)
}

/// A misspelt command is taken for the name of a script.
fn advice_for_unreadable(name: &str, commands: &clap::Command) -> String {
    let names = commands.get_subcommands().map(clap::Command::get_name);
    let looks_like_a_path = name.contains(['/', '.']);
    match crate::matcher::nearest_names(name, names).first() {
        Some(command) if !looks_like_a_path => format!("did you mean `stepdiff {command}`?"),
        _ => "name a .stp file, give its text with -e, or see `stepdiff --help`".into(),
    }
}

/// Runs the script. `commands` is the definition of the whole command line.
pub fn run(args: Args, common: &Common, commands: &clap::Command) -> u8 {
    match args.request(commands) {
        Ok(request) => {
            attach::in_back_process(|| compile_and_run(&args, request, &common.loader()))
        }
        Err(error) => fail(error, 1),
    }
}

fn compile_and_run(args: &Args, request: CompileRequest, loader: &Loader) -> u8 {
    let sources = SourceMap::default();
    let mut warnings = Vec::new();
    // As in stap, the last `-p` counts.
    let last_pass = args.last_pass.last().copied().unwrap_or(RUNNING_PASS);
    let compiled = if last_pass == PARSING_PASS {
        Script::check_syntax(&request, &sources, &mut warnings).map(|()| None)
    } else {
        Script::compile(request, loader, &sources, &mut warnings).map(Some)
    };
    if !args.no_warnings {
        for warning in &warnings {
            sources.report(warning);
        }
    }
    let script = match compiled {
        Ok(_) if args.warnings_are_errors && !args.no_warnings && !warnings.is_empty() => {
            return fail("the script has warnings, which -W makes errors", 1);
        }
        Ok(Some(script)) => script,
        Ok(None) => return 0,
        Err(error) => {
            sources.report(&error);
            return 1;
        }
    };
    if args.verbose > 0 {
        for line in script.explain(&sources) {
            remark(line);
        }
    }
    if last_pass < RUNNING_PASS {
        return 0;
    }
    let output = match open_output(args.output.as_deref(), false) {
        Ok(output) => output,
        Err(error) => return fail(error, 1),
    };
    let session = SessionSettings {
        duration: args.duration,
        exact_time: args.time == Time::Exact,
        show_warnings: !args.no_warnings,
        suppress_errors: args.suppress_handler_errors,
        stop_requested: attach::stop_requested,
    };
    let settings = RunSettings {
        session,
        engine: args.engine,
        max_overhead: args.max_overhead,
        user: args.user.clone(),
        verbose: args.verbose > 0,
        kills_command: false,
    };
    execute(&script, loader, &sources, output, settings)
}

/// What the command line says about running a script, in either language.
pub struct RunSettings {
    pub session: SessionSettings,
    pub engine: Engine,
    pub max_overhead: Option<f64>,
    pub user: Option<String>,
    pub verbose: bool,
    /// A command that outlives the script is killed, as dtrace(1) does.
    pub kills_command: bool,
}

/// Runs a script to its end, and gives the exit status.
pub fn execute(
    script: &Script,
    loader: &Loader,
    sources: &SourceMap,
    output: ScriptOutput,
    settings: RunSettings,
) -> u8 {
    let RunSettings {
        session,
        engine,
        max_overhead,
        user,
        verbose,
        kills_command,
    } = settings;
    let mut session = Session::new(script, loader, sources, output, session);
    let traced = match script.target.clone() {
        Some(target) => {
            let options = attach::Options {
                target,
                engine,
                max_overhead,
                user,
                verbose,
                ..Default::default()
            };
            trace(&options, kills_command, loader, &mut session)
        }
        None => {
            run_without_target(&mut session);
            Ok(())
        }
    };
    if let Err(error) = &traced {
        stderr::error(error);
    }
    // A script that traced nothing has made no error of its own, so its `end` probes still run.
    match session.finish(matches!(traced, Err(TracingError::Engine(_)))) {
        Ok(status) if traced.is_ok() => status,
        Ok(_) => 1,
        Err(error) => fail(format_args!("cannot write the script's output: {error}"), 1),
    }
}

#[derive(Debug, thiserror::Error)]
enum TracingError {
    #[error(transparent)]
    Engine(#[from] attach::Error),
    #[error(transparent)]
    NothingTraced(#[from] NothingTraced),
}

/// Runs an engine for the session, and reports what it could not do.
fn trace(
    options: &attach::Options,
    kills_command: bool,
    loader: &Loader,
    session: &mut Session,
) -> Result<(), TracingError> {
    // A download would keep the target waiting.
    loader.go_offline();
    let outcome = attach::trace(options, loader, session)?;
    let service = &outcome.service;
    for warning in &service.warnings {
        session.warn(warning);
    }
    for (reason, count) in &service.skipped {
        session.warn(format!("{count} sites were not probed: {reason}"));
    }
    match outcome.command {
        Some(Ending::Exited(status @ 1..)) => {
            session.warn(format!("the command exited with status {status}"))
        }
        Some(killed @ Ending::Killed(_)) => session.warn(format!("the command was {killed}")),
        Some(Ending::Detached) if kills_command && let Some(pid) = outcome.command_pid => {
            // It is our child and has not been reaped, so the pid is still its own.
            let _ =
                nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), nix::sys::signal::SIGKILL);
        }
        _ => {}
    }
    if options.verbose {
        remark(format_args!("engines: {}", service.engines.join(", ")));
        for (reason, count) in &service.fallbacks {
            remark(format_args!("{count} sites used traps: {reason}"));
        }
    }
    Ok(session.check_coverage(service)?)
}

/// Stands in for an engine where a script has nothing to trace, and only its timers can fire.
fn run_without_target(session: &mut Session) {
    session.started(None, 0);
    if !session.is_done() {
        remark("ready; the script runs until it calls exit(), or until Ctrl-C");
    }
    while !attach::stop_requested() {
        let due = session.tick(session.now());
        if session.is_done() {
            break;
        }
        let until_due = match due {
            Some(due) => Duration::from_nanos(due.saturating_sub(session.now())),
            None => Duration::MAX,
        };
        std::thread::sleep(until_due.min(POLL));
    }
}
