//! All that stepdiff says on stderr is safe for a terminal, whoever chose the text in it.

use crate::support::{Ran, STEPDIFF, Scratch, run};
use regex::Regex;
use std::path::Path;

/// It sets a terminal's title, opens a control sequence in C1, reverses the text, and goes back to
/// the start of the line.
const HOSTILE: &str = "\x1b]0;title\x07\u{9b}31m\u{202e}\u{200f}\r.";
const ESCAPED: &str = r"\x1b]0;title\x07\u{9b}31m\u{202e}\u{200f}\r.";

/// It has `full`, with debug info, and `bare`, without, each with the hostile text after its name.
fn programs_with_hostile_names() -> Scratch {
    let scratch = Scratch::new();
    scratch.write(
        "p.c",
        "int main(int argc, char **argv) { return argc > 9; }\n",
    );
    for (flag, stem) in [("-g", "full"), ("-s", "bare")] {
        let name = format!("{stem}{HOSTILE}");
        run(&mut scratch.command("gcc", &[flag, "-o", &name, "p.c"])).success();
    }
    scratch
}

#[track_caller]
fn assert_harmless(ran: &Ran) {
    let our_colours = Regex::new("\x1b\\[[0-9;]*m").unwrap();
    let text = our_colours.replace_all(&ran.stderr, "");
    let is_harmful = |c: char| (c.is_control() && c != '\n') || "\u{202e}\u{200f}".contains(c);
    assert!(!text.contains(is_harmful), "{:?}", ran.stderr);
}

/// The hostile text is shown, and has been escaped exactly once.
#[track_caller]
fn assert_escaped(ran: Ran) {
    assert_harmless(&ran);
    ran.says(ESCAPED);
}

#[test]
fn warnings_errors_and_verbose_lines_escape_a_programs_name() {
    let scratch = programs_with_hostile_names();
    for colour in ["--color=never", "--color=always"] {
        let record = |flags: &[&str], line: &str| {
            let words = [
                &["record", colour, "-o", "t"],
                flags,
                &["--", "sh", "-c", line],
            ]
            .concat();
            scratch.stepdiff(&words)
        };
        assert_escaped(record(&[], "./bare*"));
        assert_escaped(record(&["-v"], "./full*"));
        assert_escaped(record(&["--function", "absent"], "./full*"));
    }
}

#[test]
fn a_newline_in_a_name_cannot_forge_a_message() {
    let ran = Scratch::new().stepdiff(&["show", "absent\nstepdiff: ready"]);
    let ran = ran.exits(2).says("stepdiff: ready");
    assert_eq!(
        ran.stderr
            .lines()
            .filter(|line| line.starts_with("stepdiff:"))
            .count(),
        1
    );
}

#[test]
fn a_mistake_in_the_arguments_is_repeated_escaped() {
    let scratch = Scratch::new();
    let flag = format!("--{HOSTILE}");
    let pattern = format!("({HOSTILE}");
    for colour in ["--color=never", "--color=always"] {
        for words in [
            &["show", "t", &flag][..],
            &["show", "t", HOSTILE],
            &["show", HOSTILE],
            &["show", "--stamp", &pattern, "t"],
            &["record", "--engine", HOSTILE],
            &[HOSTILE],
        ] {
            let mut command = scratch.command(STEPDIFF, &[colour]);
            assert_escaped(run(command.args(words).env("CLICOLOR_FORCE", "1")));
        }
    }
}

#[test]
fn a_scripts_messages_escape_the_targets_strings_and_its_own_source() {
    let scratch = programs_with_hostile_names();
    for call in ["warn", "error"] {
        let script = format!(
            "probe process.function(\"main\") {{ {call}(user_string($argv[0])) }} // \u{9b}\u{202e}"
        );
        let command = format!("'./full{HOSTILE}'");
        let ran = scratch.stepdiff(&["--color=always", "-v", "-c", &command, "-e", &script]);
        assert_harmless(&ran.says("]0;title"));
    }
    let name = format!("script{HOSTILE}");
    scratch.write(&name, "probe begin { ) }");
    assert_harmless(
        &scratch
            .stepdiff(&["--color=always", &name])
            .exits(1)
            .says("]0;title"),
    );
}

#[test]
fn harmless_messages_keep_their_colours() {
    let scratch = Scratch::new();
    for words in [&["show", "absent"][..], &["-e", "probe )"], &["--absent"]] {
        let mut command = scratch.command(STEPDIFF, words);
        run(command.env("CLICOLOR_FORCE", "1").env_remove("NO_COLOR")).says("\x1b[");
    }
}

#[test]
fn the_debug_log_is_off_until_asked_for_and_is_escaped_too() {
    let scratch = programs_with_hostile_names();
    let with_log = |setting: &str| {
        let script = r#"probe process.function("main") { println("hit") }"#;
        let command = format!("'./full{HOSTILE}'");
        let mut stepdiff = scratch.command(STEPDIFF, &["-c", &command, "-e", script]);
        let ran = run(stepdiff.env("STEPDIFF_LOG", setting)).success();
        assert_eq!(ran.stdout, "hit\n");
        ran
    };
    assert_eq!(with_log("").stderr, "");
    assert_escaped(with_log("debug").says(" DEBUG stepdiff::"));
    let one_folder = with_log("stepdiff::script=debug").says("chose the script's sites");
    assert!(
        one_folder
            .stderr
            .lines()
            .all(|line| line.contains(" DEBUG stepdiff::script"))
    );
    with_log("stepdiff=loud").says("STEPDIFF_LOG=stepdiff=loud is ignored");
    assert!(
        scratch
            .stepdiff(&["--help"])
            .stdout
            .contains("STEPDIFF_LOG=debug")
    );
}

#[test]
fn only_one_module_writes_to_stderr() {
    // The second draws a figure of its own making, and must move the cursor to do so.
    const WRITERS: [&str; 2] = ["base/stderr.rs", "record/progress.rs"];
    let writes = Regex::new(r"\b(eprint|eprintln|dbg)!|\bstderr\(\)").unwrap();
    let only_asks = Regex::new(r"stderr\(\)\s*\.(is_terminal|as_fd|as_raw_fd)\(").unwrap();
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let pattern = format!(
        "{}/**/*.rs",
        glob::Pattern::escape(sources.to_str().unwrap())
    );
    for path in glob::glob(&pattern).unwrap() {
        let path = path.unwrap();
        if path.ends_with("tests.rs") || WRITERS.iter().any(|writer| path.ends_with(writer)) {
            continue;
        }
        let text = std::fs::read_to_string(&path).unwrap();
        let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        assert!(
            !writes.is_match(&only_asks.replace_all(product, "")),
            "{path:?} must use base::stderr"
        );
    }
}
