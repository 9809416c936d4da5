//! The languages whose own lines can be traced: Python, bash, Perl and Lua.
//!
//! # How a script is traced
//!
//! An interpreter's statements are data, so no address stands for a script's line. We therefore put
//! an **agent** into the interpreter: a little C, from `agents/`, which the interpreter calls at each
//! line. It encodes the variables there, and appends a `message` to a mailbox in its own memory. The
//! supervisor empties that whenever the thread stops, which it does at each system call. So lines and
//! inputs come out in the order in which they happened, and a line costs no stop at all.
//!
//! The agent is mapped and linked from outside (`attach/engine/agent/`), before the interpreter's
//! `main`. It opens no file, and needs no variable, option or descriptor. So the script's context is
//! its own, and nothing of ours crosses the boundary at which `why` looks for causes. A forked child
//! inherits an empty mailbox with the rest of the memory, and needs no setting up.
//!
//! An agent knows how to read its interpreter, and has no policy. At a function's first call it rings
//! the **doorbell**, a `getpid` with a special argument, and `record/scripts/` answers whether that
//! function is traced. It also rings when its mailbox is full, and when another thread takes over. If
//! nobody answers, the tracer has gone, and the agent falls silent.
//!
//! # What was rejected
//!
//! A hook written in the script's own language (a `sitecustomize`, a DEBUG trap, `DB::DB`) must be
//! loaded through the environment or an option, takes a hook that the script may want, and costs more
//! even when it does far less. Reading frames from outside, as py-spy does, needs a stop at each line, which
//! costs many times as much. docs/benchmarks.md has the figures.
//!
//! # What is not promised
//!
//! An interpreter that was running before we came gets no agent, and neither does a program that only
//! embeds one.
//!
//! Each language is one file here, which implements `Interpreter`, and one folder of `agents/`. `loops`
//! finds the loops in a script's source.

mod interpreter;
mod loops;
mod lua;
pub mod message;
mod perl;
mod python;
mod shell;

pub use interpreter::{CodeOrigin, Interpreter};
pub use loops::loops_of;

use crate::dwarf::Module;
use crate::vars::ScriptLanguage;
use object::{Object, ObjectSymbol};
use std::path::Path;

static INTERPRETERS: [&dyn Interpreter; 4] =
    [&python::Python, &shell::Bash, &perl::Perl, &lua::Lua];

/// The interpreter that a program of this name may be. `is_program_of` makes sure.
pub fn interpreter_named(program: &Path) -> Option<&'static dyn Interpreter> {
    let name = program.file_name()?.to_str()?;
    let mut all = INTERPRETERS.iter().copied();
    all.find(|interpreter| name.contains(interpreter.program_name()))
}

/// Whether a program has the interpreter in it, or takes it from a library.
pub fn is_program_of(interpreter: &dyn Interpreter, program: &Module) -> bool {
    let wanted = interpreter.entry_symbols();
    let mut symbols = program.elf().dynamic_symbols();
    symbols.any(|symbol| symbol.name().is_ok_and(|name| wanted.contains(&name)))
}

/// Whether a shell is to run a string that it was given with `-c`. `arguments` start with its name.
pub fn is_shell_command(language: ScriptLanguage, arguments: &[impl AsRef<[u8]>]) -> bool {
    if language != ScriptLanguage::Shell {
        return false;
    }
    let mut rest = arguments.iter().skip(1).map(AsRef::as_ref);
    while let Some(argument) = rest.next() {
        match argument {
            b"--rcfile" | b"--init-file" => _ = rest.next(),
            [b'-', b'-', _, ..] => {}
            [b'-' | b'+', letters @ ..] if letters != b"-" => {
                if letters.contains(&b'c') {
                    return true;
                }
                // The name of an option follows these.
                if letters.ends_with(b"o") || letters.ends_with(b"O") {
                    rest.next();
                }
            }
            _ => break,
        }
    }
    false
}

#[test]
fn only_an_option_of_the_shell_itself_makes_a_command() {
    let is_command = |line: &str| {
        let words: Vec<&str> = line.split(' ').collect();
        is_shell_command(ScriptLanguage::Shell, &words)
    };
    assert!(is_command("bash -c true"));
    assert!(is_command("bash --norc -eo pipefail -lc true"));
    assert!(!is_command("bash -e job.sh -c"));
    assert!(!is_command("bash --norc -- -c"));
}
