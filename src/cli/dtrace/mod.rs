//! `stepdiff dtrace`, which takes the flags of dtrace(1).
//!
//! `build` makes the header and the object of `-h` and `-G`, and `listing` prints the table of `-l`.

mod build;
mod listing;

use super::common::{Common, fail, printed};
use super::script::{RunSettings, execute, open_output};
use crate::attach;
use crate::base::{remark, stderr};
use crate::probe::{Engine, Root, Target};
use crate::script::{
    self, DRequest, DSource, DescriptionEnd, Script, ScriptTarget, SessionSettings, SourceMap,
};
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// What dtrace(1) exits with for a mistake on its command line.
const USAGE_STATUS: u8 = 2;

/// DTrace's own tests set this variable, to get output that is the same at every run.
const OMIT_IDS_VARIABLE: &str = "_DTRACE_TESTING";

const EXAMPLES: &str = "\
Examples:
  stepdiff dtrace -n 'syscall:::entry { @[probefunc] = count(); }' -c 'ls /'
  stepdiff dtrace -n 'pid$target:libc:malloc:entry { @ = quantize(arg0); }' -p 1234
  stepdiff dtrace -Cs packets.d
  stepdiff dtrace -h -s provider.d";

/// Run D programs, as dtrace(1) does
#[derive(clap::Args)]
#[command(before_help = EXAMPLES, disable_help_flag = true)]
pub struct Args {
    /// The program's arguments, $1 and so on; with -G, object files
    #[arg(value_name = "ARG", allow_negative_numbers = true)]
    words: Vec<OsString>,
    /// Run the program in this file
    #[arg(short = 's', value_name = "FILE")]
    files: Vec<OsString>,
    /// Run clauses whose descriptions are [[[provider:]module:]function:]name
    #[arg(short = 'n', value_name = "PROGRAM")]
    names: Vec<OsString>,
    /// The same, with [[provider:]module:]function
    #[arg(short = 'f', value_name = "PROGRAM")]
    functions: Vec<OsString>,
    /// The same, with [provider:]module
    #[arg(short = 'm', value_name = "PROGRAM")]
    modules: Vec<OsString>,
    /// The same, with a provider
    #[arg(short = 'P', value_name = "PROGRAM")]
    providers: Vec<OsString>,
    /// Start this command as $target, and end when it does
    #[arg(short = 'c', value_name = "CMD", conflicts_with = "pid")]
    command: Option<OsString>,
    /// Trace this running process as $target
    #[arg(short = 'p', value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// List the probes that match, or all
    #[arg(short = 'l')]
    lists: bool,
    /// With -l, list their arguments too; otherwise say how each is served
    #[arg(short = 'v')]
    verbose: bool,
    /// Print only what the program prints
    #[arg(short = 'q')]
    quiet: bool,
    /// Indent entries and returns
    #[arg(short = 'F')]
    flow_indent: bool,
    /// Let a description match no probe
    #[arg(short = 'Z')]
    allows_no_match: bool,
    /// Only check the program
    #[arg(short = 'e')]
    only_checks: bool,
    /// Append the output to this file; with -h and -G, write that file
    #[arg(short = 'o', value_name = "FILE")]
    output: Option<PathBuf>,
    /// Set an option, as `#pragma D option` does
    #[arg(short = 'x', value_name = "NAME[=VALUE]")]
    options: Vec<String>,
    /// Run the C preprocessor over the program
    #[arg(short = 'C')]
    uses_cpp: bool,
    /// With -C, define a macro
    #[arg(short = 'D', value_name = "NAME[=VALUE]")]
    defines: Vec<String>,
    /// With -C, undefine a macro
    #[arg(short = 'U', value_name = "NAME")]
    undefines: Vec<String>,
    /// With -C, look for headers here
    #[arg(short = 'I', value_name = "DIR")]
    folders: Vec<String>,
    /// Write a C header with the macros of the providers in -s
    #[arg(short = 'h', conflicts_with = "makes_object")]
    makes_header: bool,
    /// Write the object file that goes with that header
    #[arg(short = 'G')]
    makes_object: bool,
    /// How to get the events of a process
    #[arg(long, default_value = "auto")]
    engine: Engine,
    /// Run the command of -c as this user; needs root
    #[arg(long, value_name = "USER", requires = "command")]
    user: Option<String>,
    /// Print the version
    #[arg(short = 'V')]
    version: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    #[arg(short = 'b', hide = true)]
    buffer_size: Option<String>,
    #[arg(short = 'X', hide = true)]
    c_dialect: Option<String>,
    /// This allows destructive actions, each of which is refused with its own message.
    #[arg(short = 'w', hide = true)]
    destructive: bool,
}

/// This command by itself, which keeps the order of its flags.
#[derive(clap::Parser)]
#[command(
    name = "stepdiff dtrace",
    arg_required_else_help = true,
    args_override_self = true
)]
struct DtraceCli {
    #[command(flatten)]
    args: Args,
    #[command(flatten)]
    common: Common,
}

/// The words that follow `dtrace`, if the command line is this command's: through a link of that name,
/// or as `stepdiff dtrace`. The kernel passes all that follows the path of a `#!` line as one word.
pub fn own_words(command_line: &[OsString]) -> Option<Vec<OsString>> {
    let split = |word: &OsStr| -> Vec<OsString> {
        let parts = word
            .as_bytes()
            .split(u8::is_ascii_whitespace)
            .filter(|part| !part.is_empty());
        parts.map(|part| OsStr::from_bytes(part).into()).collect()
    };
    let (program, rest) = command_line.split_first()?;
    let first = rest.first().map(|first| split(first)).unwrap_or_default();
    let after_first = rest.get(1..).unwrap_or_default();
    if first.first().is_some_and(|word| word == "dtrace") {
        return Some([&first[1..], after_first].concat());
    }
    if std::path::Path::new(program).file_name()? != "dtrace" {
        return None;
    }
    let is_shebang = first.last().is_some_and(|flags| {
        flags.as_bytes().starts_with(b"-") && flags.as_bytes().ends_with(b"s")
    });
    Some(if is_shebang {
        [&first, after_first].concat()
    } else {
        rest.to_vec()
    })
}

pub fn run(mut words: Vec<OsString>) -> u8 {
    // Makefiles give these to choose the data model, of which there is only one.
    words.retain(|word| word != "-64" && word != "-32");
    words.insert(0, "stepdiff dtrace".into());
    let parsed = DtraceCli::command().try_get_matches_from(words);
    let (cli, matches) =
        match parsed.and_then(|matches| Ok((DtraceCli::from_arg_matches(&matches)?, matches))) {
            Ok(parsed) => parsed,
            Err(help) if !help.use_stderr() => return printed(help.print(), USAGE_STATUS),
            Err(error) => {
                stderr::write(&error.render().to_string());
                return USAGE_STATUS;
            }
        };
    let DtraceCli { args, common } = cli;
    common.choose_colour();
    if args.version {
        use std::io::Write;
        return printed(
            writeln!(
                std::io::stdout(),
                "dtrace: stepdiff {}",
                env!("CARGO_PKG_VERSION")
            ),
            1,
        );
    }
    let request = match args.request(&matches) {
        Ok(request) if request.sources.is_empty() => {
            return fail(
                "there is no program; give its file with -s, or its text with -n",
                USAGE_STATUS,
            );
        }
        Ok(request) => request,
        Err(error) => return fail(error, 1),
    };
    if args.makes_header || args.makes_object {
        return build::run(&request, args.makes_header, args.output.as_deref());
    }
    attach::in_back_process(|| compile_and_run(&args, &request, &common))
}

impl Args {
    fn request(&self, matches: &ArgMatches) -> Result<DRequest, String> {
        let mut sources = Vec::new();
        for (id, values, descriptions_end) in [
            ("files", &self.files, DescriptionEnd::Name),
            ("names", &self.names, DescriptionEnd::Name),
            ("functions", &self.functions, DescriptionEnd::Function),
            ("modules", &self.modules, DescriptionEnd::Module),
            ("providers", &self.providers, DescriptionEnd::Provider),
        ] {
            for (position, value) in matches.indices_of(id).into_iter().flatten().zip(values) {
                let (name, text) = match id {
                    "files" => (
                        value.to_string_lossy().into_owned(),
                        File::open(value).and_then(script::read_source),
                    ),
                    _ => ("<input>".to_owned(), script::read_source(value.as_bytes())),
                };
                let text =
                    text.map_err(|error| format!("cannot read the program {name}: {error}"))?;
                sources.push((
                    position,
                    DSource {
                        name,
                        text,
                        descriptions_end,
                    },
                ));
            }
        }
        sources.sort_by_key(|(position, _)| *position);
        let mut sources: Vec<DSource> = sources.into_iter().map(|(_, source)| source).collect();
        if sources.is_empty() && self.lists {
            sources.push(DSource {
                name: "<input>".into(),
                text: b":::".into(),
                descriptions_end: DescriptionEnd::Name,
            });
        }

        let mut options = Vec::new();
        for (is_set, name) in [
            (self.quiet, "quiet"),
            (self.flow_indent, "flowindent"),
            (self.allows_no_match, "zdefs"),
            (self.uses_cpp, "cpp"),
        ] {
            if is_set {
                options.push(name.to_owned());
            }
        }
        for (name, values) in [
            ("define", &self.defines[..]),
            ("undef", &self.undefines),
            ("incdir", &self.folders),
            ("bufsize", self.buffer_size.as_slice()),
            ("stdc", self.c_dialect.as_slice()),
        ] {
            options.extend(values.iter().map(|value| format!("{name}={value}")));
        }
        options.extend(self.options.iter().cloned());
        let name = self
            .files
            .first()
            .map_or(OsStr::new("dtrace"), OsString::as_os_str);
        let arguments = std::iter::once(name).chain(self.words.iter().map(OsString::as_os_str));
        Ok(DRequest {
            sources,
            arguments: arguments.map(|word| word.as_bytes().to_vec()).collect(),
            options,
            omits_ids: std::env::var_os(OMIT_IDS_VARIABLE).is_some(),
            only_lists: self.lists,
        })
    }

    fn root(&self) -> Option<Root> {
        match &self.command {
            Some(line) => Some(Root::Command(script::command::words(line))),
            None => Some(Root::Pids(vec![self.pid?])),
        }
    }
}

fn compile_and_run(args: &Args, request: &DRequest, common: &Common) -> u8 {
    let loader = common.loader();
    let sources = SourceMap::default();
    let mut warnings = Vec::new();
    let target = ScriptTarget {
        target: Target {
            root: args.root(),
            ..Target::default()
        },
        engine: args.engine,
        can_probe_kernel: attach::can_probe_kernel,
    };
    let compiled = Script::compile_d(request, target, &loader, &sources, &mut warnings);
    for diagnostic in warnings.iter().chain(compiled.as_ref().err()) {
        sources.report(diagnostic);
    }
    let Ok((script, matched)) = compiled else {
        return 1;
    };
    if args.lists {
        return printed(listing::print(matched.concat(), args.verbose), 1);
    }
    if args.verbose {
        script.explain(&sources).iter().for_each(remark);
    }
    if args.only_checks {
        return 0;
    }
    if !script.is_quiet() {
        for (source, probes) in request.sources.iter().zip(&matched) {
            let plural = if probes.len() == 1 { "" } else { "s" };
            remark(format_args!(
                "{} matched {} probe{plural}",
                source.name,
                probes.len()
            ));
        }
    }
    let output = match open_output(args.output.as_deref(), true) {
        Ok(output) => output,
        Err(error) => return fail(error, 1),
    };
    let settings = RunSettings {
        session: SessionSettings {
            duration: None,
            exact_time: false,
            show_warnings: true,
            suppress_errors: false,
            stop_requested: attach::stop_requested,
        },
        engine: args.engine,
        max_overhead: None,
        user: args.user.clone(),
        verbose: args.verbose,
        kills_command: true,
    };
    execute(&script, &loader, &sources, output, settings)
}
