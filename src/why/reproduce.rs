//! Writes a context as a shell line.

use super::prove::hybrid::Sides;
use super::prove::judge::Judge;
use super::prove::search::Proved;
use super::run::runner::{Launch, Runner, Tracing};
use super::{Error, Side};
use crate::attach::context::{Changes, capture};
use crate::base::Bytes;
use crate::diff::{HIDDEN, Secrets};
use crate::trace::context::{
    Context, Descriptor, Difference, FileKind, Kind, differences, looks_secret,
};

/// The options of `ulimit`, and the units in which it counts.
const ULIMITS: [(&str, char, u64); 16] = [
    ("RLIMIT_CPU", 't', 1),
    ("RLIMIT_FSIZE", 'f', 1024),
    ("RLIMIT_DATA", 'd', 1024),
    ("RLIMIT_STACK", 's', 1024),
    ("RLIMIT_CORE", 'c', 1024),
    ("RLIMIT_RSS", 'm', 1024),
    ("RLIMIT_NPROC", 'u', 1),
    ("RLIMIT_NOFILE", 'n', 1),
    ("RLIMIT_MEMLOCK", 'l', 1024),
    ("RLIMIT_AS", 'v', 1024),
    ("RLIMIT_LOCKS", 'x', 1),
    ("RLIMIT_SIGPENDING", 'i', 1),
    ("RLIMIT_MSGQUEUE", 'q', 1),
    ("RLIMIT_NICE", 'e', 1),
    ("RLIMIT_RTPRIO", 'r', 1),
    ("RLIMIT_RTTIME", 'R', 1),
];

/// A short line that goes wrong when it is typed where we run: the good command, with the cause. Where there is a
/// `judge` the line is tried, and if it is too short, tried again with all else in which our context is not the good
/// side's.
pub fn line(
    runner: &mut Runner,
    sides: &Sides,
    proved: &Proved,
    judge: Option<&Judge>,
) -> Result<Option<String>, Error> {
    if proved.base == Side::Bad && !proved.both_ways {
        return Ok(None);
    }
    let (wanted, ours) = (sides.hybrid(Side::Good, &proved.differences), our_context());
    let mut rest = differences(&ours, &wanted);
    rest.retain(|difference| {
        matches!(
            difference.kind,
            Kind::Cwd | Kind::Env | Kind::Umask | Kind::Rlimit | Kind::Signal
        )
    });
    rest.retain(|difference| !["_", "SHLVL", "PWD", "OLDPWD"].contains(&difference.name.as_str()));
    let directory: Vec<_> = rest
        .iter()
        .filter(|difference| difference.kind == Kind::Cwd)
        .cloned()
        .collect();
    for extra in [directory, rest] {
        let mut stated = [proved.differences.clone(), extra].concat();
        stated.sort_by(|a, b| (a.kind, &a.name).cmp(&(b.kind, &b.name)));
        stated.dedup_by(|a, b| (a.kind, &a.name) == (b.kind, &b.name));
        if judge.map_or(Ok(true), |judge| goes_bad(runner, &wanted, &stated, judge))? {
            return Ok(Some(
                Line::new(&wanted, &stated, runner.options.diff.show_secrets).to_string(),
            ));
        }
    }
    Ok(None)
}

/// The directory, the variables and the command. If `is_complete`, the line lets no other variables in.
pub fn whole_line(context: &Context, is_complete: bool, show_secrets: bool) -> String {
    let mut stated = differences(
        &Context {
            directory: Some(Bytes::default()),
            ..Context::default()
        },
        context,
    );
    stated.retain(|difference| matches!(difference.kind, Kind::Cwd | Kind::Env));
    let mut line = Line::new(context, &stated, show_secrets);
    line.env_options
        .extend(is_complete.then(|| "-i".to_owned()));
    line.command[0] = quoted(&context.program);
    line.to_string()
}

/// As a shell of ours would start with it.
fn our_context() -> Context {
    Context {
        ignored_signals: 0,
        blocked_signals: 0,
        ..capture(std::process::id() as i32)
    }
}

fn goes_bad(
    runner: &mut Runner,
    wanted: &Context,
    stated: &[Difference],
    judge: &Judge,
) -> Result<bool, Error> {
    // The shell itself is given the ids, since the line may come from a trace.
    let line = Line {
        prefix: None,
        ..Line::new(wanted, stated, true)
    };
    let changes = Changes {
        ids: wanted.ids.clone(),
        ..Changes::default()
    };
    match runner.run(
        &Launch {
            changes,
            ..Launch::shell(line.to_string().as_ref())
        },
        &Tracing::Outside,
    ) {
        Ok(run) => Ok(judge.side_of(&run) == Some(Side::Bad)),
        Err(error) if error.is_out_of_budget() || matches!(error, Error::Record(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

#[derive(Default)]
struct Line {
    /// Commands that change the shell.
    steps: Vec<String>,
    /// A program that changes ids.
    prefix: Option<String>,
    env_options: Vec<String>,
    variables: Vec<String>,
    command: Vec<String>,
    redirections: Vec<String>,
}

impl Line {
    /// Runs the command of `context`, and sets those parts of it that are `stated`.
    fn new(context: &Context, stated: &[Difference], show_secrets: bool) -> Line {
        let secrets = Secrets::of((!show_secrets).then_some(context));
        let command = context
            .arguments
            .iter()
            .map(|word| quoted(&secrets.hide(word)))
            .collect();
        let mut line = Line {
            command,
            ..Line::default()
        };
        let sets_path = stated
            .iter()
            .any(|difference| difference.kind == Kind::Env && difference.name == "PATH");
        if line.command.is_empty() || sets_path || !leads_to_program(context) {
            line.command
                .splice(..line.command.len().min(1), [quoted(&context.program)]);
        }
        for Difference { kind, name, .. } in stated {
            match kind {
                Kind::Env => line.set_variable(context, name, (!show_secrets).then_some(&secrets)),
                Kind::Cwd => line.steps.extend(
                    context
                        .directory
                        .iter()
                        .map(|path| format!("cd {}", quoted(path))),
                ),
                Kind::Umask => line
                    .steps
                    .extend(context.umask.map(|umask| format!("umask {umask:04o}"))),
                Kind::Rlimit => line.steps.extend(ulimit(context, name)),
                Kind::Signal => line.set_signal(context, name),
                Kind::Fd => line.redirections.push(redirection(
                    name,
                    name.parse().ok().and_then(|fd| context.descriptor(fd)),
                )),
                Kind::Id => {
                    line.prefix = context.ids.as_ref().map(|ids| {
                        let groups = ids
                            .groups
                            .iter()
                            .map(u32::to_string)
                            .collect::<Vec<_>>()
                            .join(",");
                        let groups = if groups.is_empty() {
                            "--clear-groups".to_owned()
                        } else {
                            format!("--groups={groups}")
                        };
                        format!("setpriv --reuid={} --regid={} {groups}", ids.euid, ids.egid)
                    });
                }
                Kind::Arg | Kind::File | Kind::Library | Kind::Other => {}
            }
        }
        line
    }

    fn set_variable(&mut self, context: &Context, shown_name: &str, secrets: Option<&Secrets>) {
        let found = context
            .variables()
            .into_iter()
            .find(|(name, _)| Bytes::from(*name).to_string() == shown_name);
        let Some((name, value)) = found else {
            return self
                .env_options
                .push(format!("-u {}", quoted(shown_name.as_bytes())));
        };
        let value = match secrets {
            Some(_) if looks_secret(shown_name) => HIDDEN.into(),
            Some(secrets) => secrets.hide(value),
            None => value.into(),
        };
        let is_identifier = name.first().is_some_and(|first| !first.is_ascii_digit())
            && name
                .iter()
                .all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if !is_identifier && !self.env_options.iter().any(|option| option == "--") {
            self.env_options.push("--".to_owned());
        }
        self.variables
            .push(format!("{}={}", quoted(name), quoted(&value)));
    }

    fn set_signal(&mut self, context: &Context, name: &str) {
        let Some(signal) =
            (1..=64).find(|&signal| crate::trace::context::signal_name(signal) == name)
        else {
            return;
        };
        let (name, has) = (name.trim_start_matches("SIG"), |set: u64| {
            set >> (signal - 1) & 1 != 0
        });
        let action = if has(context.ignored_signals) {
            "ignore"
        } else {
            "default"
        };
        if has(context.blocked_signals) {
            self.env_options.push(format!("--block-signal={name}"));
        }
        if has(context.ignored_signals) || !has(context.blocked_signals) {
            self.env_options.push(format!("--{action}-signal={name}"));
        }
    }
}

impl std::fmt::Display for Line {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let needs_env =
            !self.env_options.is_empty() || (self.prefix.is_some() && !self.variables.is_empty());
        let mut words: Vec<&str> = self
            .prefix
            .as_deref()
            .into_iter()
            .chain(needs_env.then_some("env"))
            .collect();
        let (options, end): (Vec<&str>, Vec<&str>) = self
            .env_options
            .iter()
            .map(String::as_str)
            .partition(|&word| word != "--");
        words.extend(options.into_iter().chain(end));
        words.extend(
            [&self.variables, &self.command, &self.redirections]
                .into_iter()
                .flatten()
                .map(String::as_str),
        );
        if self.steps.is_empty() {
            f.write_str(&words.join(" "))
        } else {
            write!(f, "({} && {})", self.steps.join(" && "), words.join(" "))
        }
    }
}

/// Whether a shell of ours, given the first argument as a command, would run the same program.
fn leads_to_program(context: &Context) -> bool {
    let Some(first) = context.arguments.first() else {
        return false;
    };
    let folders = match &context.directory {
        Some(directory) if first.contains(&b'/') => vec![directory.as_path().to_owned()],
        _ => std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect(),
    };
    let found = folders
        .iter()
        .find_map(|folder| folder.join(first.as_path()).canonicalize().ok());
    found.is_some_and(|path| path == context.program.as_path())
}

fn ulimit(context: &Context, name: &str) -> Option<String> {
    let (_, option, unit) = ULIMITS.iter().find(|(known, ..)| *known == name)?;
    let limit = context.limits.get(name)?;
    let value = limit
        .soft
        .map_or_else(|| "unlimited".to_owned(), |soft| (soft / unit).to_string());
    Some(format!(
        "ulimit -{}{option} {value}",
        if limit.soft == limit.hard { "" } else { "S" }
    ))
}

fn redirection(number: &str, descriptor: Option<&Descriptor>) -> String {
    let Some(descriptor) = descriptor else {
        return format!("{number}>&-");
    };
    let only_reads = descriptor.flags & libc::O_ACCMODE == libc::O_RDONLY;
    let file = match descriptor.kind {
        FileKind::Terminal if *descriptor.path != *b"/dev/ptmx" => "/dev/tty".to_owned(),
        FileKind::Pipe | FileKind::Socket if only_reads => " <(:)".to_owned(),
        FileKind::Pipe | FileKind::Socket => {
            format!(" >(cat{})", if number == "2" { " >&2" } else { "" })
        }
        FileKind::File if !only_reads => "\"$(mktemp)\"".to_owned(),
        _ => quoted(&descriptor.path),
    };
    match (number, only_reads) {
        ("0", true) => format!("<{file}"),
        ("1", false) => format!(">{file}"),
        (_, true) => format!("{number}<{file}"),
        (_, false)
            if descriptor.flags & libc::O_ACCMODE == libc::O_RDWR && !file.starts_with(' ') =>
        {
            format!("{number}<>{file}")
        }
        (_, false) => format!("{number}>{file}"),
    }
}

/// One word for bash, with nothing in it that could drive a terminal.
fn quoted(word: &[u8]) -> String {
    let shown = Bytes::from(word).to_string();
    if !word.is_empty()
        && word
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(byte))
    {
        shown
    } else if shown.as_bytes() == word {
        format!("'{}'", shown.replace('\'', r"'\''"))
    } else {
        format!("$'{}'", word.escape_ascii())
    }
}

#[cfg(test)]
mod tests {
    use super::quoted;

    #[test]
    fn bash_reads_a_quoted_word_back() {
        for word in [
            &b""[..],
            b"a b",
            b"it's $HOME `x` \\",
            b"\x1b[2J\n\xff'\\1",
            "café".as_bytes(),
            b"~",
            b"*",
        ] {
            let line = format!("printf %s {}", quoted(word));
            assert_eq!(
                std::process::Command::new("bash")
                    .args(["-c", &line])
                    .output()
                    .unwrap()
                    .stdout,
                word,
                "{line}"
            );
        }
    }
}
