//! Writes a context as a command for bash.

use crate::base::Bytes;
use crate::diff::{HIDDEN, Secrets};
use crate::trace::context::{
    Context, ContextItem, Descriptor, FileKind, Ids, looks_secret, signal_name,
};
use crate::why::run::streams::can_be_opened_again;
use std::fmt;
use std::path::PathBuf;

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

/// The signals that the C library keeps for its threads. No command can name them.
pub const RESERVED_SIGNALS: [i32; 2] = [32, 33];
/// bash runs these itself, though there are programs of the same names.
const BUILT_INS: [&str; 9] = [
    "[", "echo", "false", "kill", "printf", "pwd", "test", "time", "true",
];

#[derive(Default)]
pub struct BashCommand {
    /// Commands that change the shell, such as `cd`.
    steps: Vec<String>,
    /// A program that changes the ids.
    id_changer: Option<String>,
    /// Whether the program must be started by `env`, even with no options.
    needs_env: bool,
    env_options: Vec<String>,
    variables: Vec<String>,
    words: Vec<String>,
    redirections: Vec<String>,
}

impl BashCommand {
    /// The command that gives a program the context `wanted`, when it is typed in a shell with the
    /// context `shell`. `stated` are the items that it sets. `None` if it cannot be written exactly.
    pub fn compose(
        wanted: &Context,
        shell: &Context,
        stated: &[ContextItem],
        show_secrets: bool,
    ) -> Option<BashCommand> {
        let program = command_word(wanted)?;
        let mut command = BashCommand::running(&program, wanted, show_secrets);
        command.set_environment(wanted, stated, show_secrets);
        for item in stated {
            match item {
                ContextItem::Variable(_) | ContextItem::Argument(_) => {}
                ContextItem::Directory => command.change_directory(wanted.directory.as_ref()?),
                ContextItem::Umask => command.steps.push(format!("umask {:04o}", wanted.umask?)),
                ContextItem::Limit(name) => command.set_limit(name, wanted, shell)?,
                ContextItem::Descriptor(number) => {
                    command
                        .redirections
                        .push(redirection(*number, wanted.descriptor(*number))?);
                }
                ContextItem::Signal(signal) => command.set_signal(*signal, wanted)?,
                ContextItem::User | ContextItem::Group | ContextItem::Groups => {
                    command.id_changer = Some(id_changer(wanted.ids.as_ref()?)?);
                }
                ContextItem::File(_)
                | ContextItem::Library(_)
                | ContextItem::Syscall(_)
                | ContextItem::Personality
                | ContextItem::Mount(_)
                | ContextItem::Program
                | ContextItem::Attribute(_) => return None,
            }
        }
        command.needs_env |= BUILT_INS.iter().any(|name| name.as_bytes() == &program[..]);
        // `env` takes any word with `=` for a variable, and would run the first argument instead.
        if command.uses_env() && program.contains(&b'=') {
            return None;
        }
        Some(command)
    }

    /// Tells the user what a trace asks to run: its directory, its command, and those of its
    /// variables that are `shown`. It is for reading only.
    pub fn describe(context: &Context, shown: &[&[u8]], show_secrets: bool) -> BashCommand {
        let mut command = BashCommand::running(&context.program, context, show_secrets);
        if let Some(directory) = &context.directory {
            command.change_directory(directory);
        }
        let variables = context.variables();
        if shown.len() == variables.len() {
            command.env_options.push("-i".to_owned());
        }
        let secrets = secrets_of(context, show_secrets);
        for (name, value) in variables {
            if shown.contains(&name) {
                command.set_variable(name, value, secrets.as_ref());
            }
        }
        command
    }

    fn running(program: &[u8], context: &Context, show_secrets: bool) -> BashCommand {
        let secrets = secrets_of(context, show_secrets).unwrap_or_default();
        // Without quotes, the shell could take a first word with `=` for an assignment.
        let first = if program.contains(&b'=') {
            always_quoted(program)
        } else {
            quoted(program)
        };
        let mut words = vec![first];
        for argument in context.arguments.iter().skip(1) {
            words.push(quoted(&secrets.hide(argument)));
        }
        BashCommand {
            words,
            ..BashCommand::default()
        }
    }

    fn change_directory(&mut self, directory: &[u8]) {
        self.steps.push(format!("cd {}", quoted(directory)));
    }

    /// Starts from an empty environment where that is shorter than removing variables.
    fn set_environment(&mut self, wanted: &Context, stated: &[ContextItem], show_secrets: bool) {
        let variables = wanted.variables();
        let mut names: Vec<&[u8]> = Vec::new();
        for item in stated {
            if let ContextItem::Variable(name) = item {
                names.push(name);
            }
        }
        if names.len() > variables.len() + 1 {
            self.env_options.push("-i".to_owned());
            names = variables.keys().copied().collect();
        }
        let secrets = secrets_of(wanted, show_secrets);
        for name in names {
            match variables.get(name) {
                Some(value) => self.set_variable(name, value, secrets.as_ref()),
                None => self.env_options.push(format!("-u {}", quoted(name))),
            }
        }
    }

    fn set_variable(&mut self, name: &[u8], value: &[u8], secrets: Option<&Secrets>) {
        let value = match secrets {
            Some(_) if looks_secret(&String::from_utf8_lossy(name)) => HIDDEN.into(),
            Some(secrets) => secrets.hide(value),
            None => value.into(),
        };
        let is_identifier = name.first().is_some_and(|first| !first.is_ascii_digit())
            && name
                .iter()
                .all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
        // Only `env` can set any other name, and its options must be seen to have ended.
        if !is_identifier && !self.variables.iter().any(|word| word == "--") {
            self.needs_env = true;
            self.variables.insert(0, "--".to_owned());
        }
        self.variables
            .push(format!("{}={}", quoted(name), quoted(&value)));
    }

    fn set_limit(&mut self, name: &str, wanted: &Context, shell: &Context) -> Option<()> {
        let &(_, option, unit) = ULIMITS.iter().find(|(known, ..)| *known == name)?;
        let in_units = |value: Option<u64>| match value {
            None => Some("unlimited".to_owned()),
            Some(value) if value % unit == 0 => Some((value / unit).to_string()),
            Some(_) => None,
        };
        let limit = wanted.limits.get(name)?;
        if limit.soft == limit.hard {
            self.steps
                .push(format!("ulimit -{option} {}", in_units(limit.soft)?));
            return Some(());
        }
        self.steps
            .push(format!("ulimit -S{option} {}", in_units(limit.soft)?));
        if limit.hard != shell.limits.get(name)?.hard {
            self.steps
                .push(format!("ulimit -H{option} {}", in_units(limit.hard)?));
        }
        Some(())
    }

    fn set_signal(&mut self, signal: i32, wanted: &Context) -> Option<()> {
        if RESERVED_SIGNALS.contains(&signal) {
            return None;
        }
        let state = wanted.signal_state(signal);
        let name = signal_name(signal);
        let name = name.trim_start_matches("SIG");
        if state.blocked {
            self.env_options.push(format!("--block-signal={name}"));
        }
        if state.ignored {
            self.env_options.push(format!("--ignore-signal={name}"));
        } else if !state.blocked {
            self.env_options.push(format!("--default-signal={name}"));
        }
        Some(())
    }

    /// With `id_changer`, the variables must be set after it, or it would get them with our rights.
    fn uses_env(&self) -> bool {
        self.needs_env
            || !self.env_options.is_empty()
            || (self.id_changer.is_some() && !self.variables.is_empty())
    }
}

impl fmt::Display for BashCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = Vec::from_iter(self.id_changer.as_deref());
        if self.uses_env() {
            words.push("env");
        }
        for part in [
            &self.env_options,
            &self.variables,
            &self.words,
            &self.redirections,
        ] {
            words.extend(part.iter().map(String::as_str));
        }
        if self.steps.is_empty() {
            f.write_str(&words.join(" "))
        } else {
            write!(f, "({} && {})", self.steps.join(" && "), words.join(" "))
        }
    }
}

fn secrets_of(context: &Context, show_secrets: bool) -> Option<Secrets> {
    if show_secrets {
        None
    } else {
        Some(Secrets::of([context]))
    }
}

/// The word that makes a shell run the context's program, under the name that it had.
///
/// A program may act on the last part of its first argument, so only the folder may differ.
fn command_word(context: &Context) -> Option<Bytes> {
    let first = context.arguments.first()?;
    let choices = [
        Some(first),
        context.invoked_as.as_ref(),
        Some(&context.program),
    ];
    let word = choices.into_iter().flatten().find(|word| {
        !word.starts_with(b"-")
            && word.as_path().file_name() == first.as_path().file_name()
            && resolve(word, context).as_deref() == Some(context.program.as_path())
    })?;
    Some(word.clone())
}

/// The file that a shell with this context would run for a command's first word.
fn resolve(word: &Bytes, context: &Context) -> Option<PathBuf> {
    let directory = context.directory.as_ref()?.as_path();
    if word.contains(&b'/') {
        return directory.join(word.as_path()).canonicalize().ok();
    }
    let path = Bytes::from(*context.variables().get(&b"PATH"[..])?);
    std::env::split_paths(path.as_os_str()).find_map(|folder| {
        directory
            .join(folder)
            .join(word.as_path())
            .canonicalize()
            .ok()
    })
}

fn id_changer(ids: &Ids) -> Option<String> {
    if ids.uid != ids.euid || ids.gid != ids.egid {
        return None;
    }
    let groups: Vec<String> = ids.groups.iter().map(u32::to_string).collect();
    let groups = if groups.is_empty() {
        "--clear-groups".to_owned()
    } else {
        format!("--groups={}", groups.join(","))
    };
    Some(format!(
        "setpriv --reuid={} --regid={} {groups}",
        ids.uid, ids.gid
    ))
}

/// A file that was written is replaced by a temporary one, and a pipe that was read by an empty one.
fn redirection(number: i32, descriptor: Option<&Descriptor>) -> Option<String> {
    let Some(descriptor) = descriptor else {
        return Some(format!("{number}>&-"));
    };
    if descriptor.flags & (libc::O_NONBLOCK | libc::O_PATH) != 0 {
        return None;
    }
    let mut access = descriptor.flags & libc::O_ACCMODE;
    let file = match descriptor.kind {
        _ if can_be_opened_again(descriptor) => quoted(&descriptor.path),
        FileKind::Terminal => "/dev/tty".to_owned(),
        FileKind::Pipe | FileKind::Socket if number == 0 || descriptor.is_read_only() => {
            access = libc::O_RDONLY;
            " <(:)".to_owned()
        }
        FileKind::Pipe | FileKind::Socket => {
            access = libc::O_WRONLY;
            let to_stderr = if number == 2 { " >&2" } else { "" };
            format!(" >(cat{to_stderr})")
        }
        FileKind::File if !descriptor.is_read_only() => "\"$(mktemp)\"".to_owned(),
        _ => return None,
    };
    Some(match (number, access) {
        (0, libc::O_RDONLY) => format!("<{file}"),
        (1, libc::O_WRONLY | libc::O_RDWR) => format!(">{file}"),
        (_, libc::O_RDONLY) => format!("{number}<{file}"),
        (_, libc::O_WRONLY) => format!("{number}>{file}"),
        _ => format!("{number}<>{file}"),
    })
}

/// One word for bash, with nothing in it that could drive a terminal.
pub fn quoted(word: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(byte);
    if !word.is_empty() && word.iter().all(is_plain) {
        Bytes::from(word).to_string()
    } else {
        always_quoted(word)
    }
}

fn always_quoted(word: &[u8]) -> String {
    let shown = Bytes::from(word).to_string();
    if shown.as_bytes() == word {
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
        let words: [&[u8]; 7] = [
            b"",
            b"a b",
            b"it's $HOME `x` \\",
            b"\x1b[2J\n\xff'\\1",
            "café".as_bytes(),
            b"~",
            b"*",
        ];
        for word in words {
            let command = format!("printf %s {}", quoted(word));
            let printed = std::process::Command::new("bash")
                .args(["-c", &command])
                .output();
            assert_eq!(printed.unwrap().stdout, word, "{command}");
        }
    }
}
