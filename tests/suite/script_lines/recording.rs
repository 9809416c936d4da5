//! What a trace holds of a script.

use super::{PYTHON, events_at, is_at, pythons, record, scratch_with};
use crate::support::{Scratch, run, unique_name};
use serde_json::Value;
use std::collections::BTreeSet;

/// Records a fixture, which must print what it does untraced, and returns the events.
fn traced(interpreter: &str, name: &str) -> Vec<Value> {
    let scratch = scratch_with(&[name]);
    let plain = run(&mut scratch.command(interpreter, &[name])).success();
    let recorded = record(&scratch, "t", &[interpreter, name]).success();
    assert_eq!(recorded.stdout, plain.stdout, "{interpreter}");
    assert_eq!(recorded.stderr, "", "{interpreter}");
    scratch.events("t")
}

fn assert_values(event: &Value, expected: &[(&str, &str)]) {
    for (name, value) in expected {
        assert_eq!(event["vars"][name], *value, "{name} in {event}");
    }
}

fn assert_input_at(events: &[Value], asked: &str, name: &str, marker: &str) {
    let input = events
        .iter()
        .find(|it| it["kind"] == "input" && it["name"] == asked);
    let input = input.unwrap_or_else(|| panic!("nothing asked for {asked}"));
    assert!(is_at(&input["at"], name, marker), "{input}");
}

/// The names of the files in which lines of scripts ran.
fn files_of(events: &[Value]) -> BTreeSet<&str> {
    let in_scripts = events.iter().filter(|it| it["language"].is_string());
    let names = in_scripts.filter_map(|it| it["file"].as_str()?.rsplit('/').next());
    names.collect()
}

#[test]
fn python_gives_lines_and_values_in_every_version() {
    const NAME: &str = "values.py";
    for python in pythons() {
        let events = traced(&python, NAME);
        let at = |kind, marker| events_at(&events, kind, NAME, marker)[0];
        let statement = at("statement", "values");
        assert_eq!(statement["language"], "python");
        assert_eq!(statement["function"], "main");
        assert_eq!(statement["depth"], 2);
        assert_values(
            statement,
            &[
                (
                    "numbers",
                    "[1, -2, 1180591620717411303424, 3.0, None, True]",
                ),
                ("ages", "{'ann': {3}, 'bob': (4,)}"),
                ("loud", "Loud(level=11)"),
                ("point", "Point(x=1)"),
                (
                    "span",
                    "(range(0, 2, 1), datetime.date(year=2001, month=2, day=3), \
                     datetime.timedelta(days=1, seconds=3600, microseconds=0))",
                ),
            ],
        );
        let shown = |name: &str| statement["vars"][name].as_str().unwrap();
        assert!(shown("texts").starts_with(r"('tab\there', 'caf\u00e9', b'\xff', 'xxx"));
        assert!(shown("texts").contains("'...(500 bytes, hash "));
        assert!(shown("many").ends_with(", 63, ...(100 items)]"));
        assert!(statement["vars"]["doubled"].is_null());

        assert_values(
            at("statement", "closure"),
            &[("number", "21"), ("SCALE", "2")],
        );
        assert_eq!(at("statement", "closure")["depth"], 4);
        assert_values(
            at("return", "double"),
            &[("return", "42"), ("number", "21")],
        );
        assert_values(at("return", "resumed"), &[("return", "11")]);
        let error = "FileNotFoundError(2, 'No such file or directory')";
        assert_values(at("mark", "raise"), &[("error", error)]);
        assert_input_at(&events, "GREETING", NAME, "getenv");
        assert_input_at(&events, "/no/such/file", NAME, "raise");
        assert_eq!(files_of(&events), BTreeSet::from([NAME]));
    }
}

#[test]
fn bash_gives_lines_and_values() {
    const NAME: &str = "values.sh";
    let events = traced("bash", NAME);
    let at = |marker| events_at(&events, "statement", NAME, marker);
    let seen = |marker, name: &str| -> Vec<&str> {
        let values = at(marker).into_iter().map(|it| &it["vars"][name]);
        values.map(|value| value.as_str().unwrap()).collect()
    };
    assert_eq!(at("loop").len(), 3);
    assert_eq!(seen("add", "total"), ["'0'", "'1'", "'3'"]);
    assert_values(
        at("values")[0],
        &[
            ("list", "([0]='one' [1]='two words')"),
            ("ages", "([ann]='3' [bob]='4')"),
            ("text", r"$'tab\there'"),
            ("missing", "<unset>"),
        ],
    );
    assert_eq!(seen("greet", "who"), ["'6'", "'sub'"]);
    assert_eq!(at("greet")[0]["language"], "shell");
    assert_eq!(at("greet")[0]["function"], "greet");
    assert_eq!(at("greet")[0]["depth"], 2);
    assert_eq!(seen("substitution", "$?"), ["3", "3", "0"]);
    assert_eq!(seen("piped", "word"), ["'one'", "'hello'"]);
    assert_eq!(seen("subshell", "total"), ["'9'"]);
    assert_eq!(seen("last", "total"), ["'6'"]);
    assert_ne!(at("subshell")[0]["pid"], at("last")[0]["pid"]);
    assert_input_at(&events, "GREETING", NAME, "last");
}

#[test]
fn perl_gives_lines_and_values() {
    const NAME: &str = "values.pl";
    let events = traced("perl", NAME);
    let at = |kind, marker| events_at(&events, kind, NAME, marker)[0];
    assert_eq!(at("statement", "values")["language"], "perl");
    assert_values(
        at("statement", "values"),
        &[
            ("$scale", "2"),
            ("@list", "(1, 'two', 3.5, undef)"),
            ("%ages", "('ann lee' => [3], bob => 4)"),
            ("$object", "bless({level => 11}, 'Loud')"),
            ("$tied", "<magical>"),
            ("$text", r#""tab\there""#),
        ],
    );
    assert!(at("statement", "values")["vars"]["$doubled"].is_null());
    assert_eq!(at("statement", "double")["function"], "double");
    assert_eq!(at("statement", "double")["depth"], 2);
    assert_values(at("return", "double"), &[("return", "42")]);
    assert_values(at("mark", "raise"), &[("error", r#""caught\n""#)]);
    assert_input_at(&events, "GREETING", NAME, "getenv");
    assert_eq!(files_of(&events), BTreeSet::from([NAME]));
}

#[test]
fn lua_gives_lines_and_values() {
    const NAME: &str = "values.lua";
    let events = traced("lua5.4", NAME);
    let at = |kind, marker| events_at(&events, kind, NAME, marker)[0];
    assert_eq!(at("statement", "values")["language"], "lua");
    assert_values(
        at("statement", "values"),
        &[
            ("scale", "2"),
            ("list", r#"{1, "two", 3.0}"#),
            ("loud", "{[5] = true, level = 11}"),
            ("nothing", "nil"),
        ],
    );
    assert_eq!(at("return", "double")["function"], "double");
    assert_values(
        at("return", "double"),
        &[("return", "42"), ("number", "21")],
    );
    assert_values(at("statement", "resumed"), &[("start", "10")]);
    // The error within `pcall` has left a frame without a return.
    assert_eq!(at("statement", "last")["depth"], 1);
    assert_input_at(&events, "GREETING", NAME, "getenv");
}

#[test]
fn a_long_run_loses_no_line() {
    let scratch = Scratch::new();
    scratch.write(
        "long.py",
        "for number in range(30000):\n    last = number\n",
    );
    record(&scratch, "t", &[PYTHON, "long.py"]).success();
    let events = scratch.events("t");
    let in_body = events
        .iter()
        .filter(|it| it["kind"] == "statement" && it["line"] == 2);
    let numbers = in_body.map(|it| {
        it["vars"]["number"]
            .as_str()
            .unwrap()
            .parse::<u32>()
            .unwrap()
    });
    assert!(numbers.eq(0..30000));
}

#[test]
fn the_lines_before_a_crash_are_kept() {
    let scratch = Scratch::new();
    scratch.write(
        "crash.py",
        "import ctypes\naddress = 8\nctypes.string_at(address)\n",
    );
    record(&scratch, "t", &[PYTHON, "crash.py"]).exits(128 + libc::SIGSEGV);
    let events = scratch.events("t");
    let last = events.iter().rfind(|it| it["kind"] == "statement").unwrap();
    assert_eq!(
        (&last["line"], &last["vars"]["address"]),
        (&3.into(), &"8".into())
    );
}

#[test]
fn an_unset_variable_ends_a_shell_at_its_line_but_a_syntax_error_blames_no_command() {
    let scratch = Scratch::new();
    let shown = |script: &str| {
        scratch.write("job.sh", script);
        assert_ne!(record(&scratch, "t", &["bash", "job.sh"]).status, 0);
        scratch.stepdiff(&["show", "t"]).success().stdout
    };
    assert!(shown("set -u\necho $nowhere\n").contains("fails at job.sh:2: the shell gave up"));
    assert!(!shown("echo fine\nif then\n").contains("fails at"));
}

#[test]
fn a_library_is_folded_unless_a_pattern_asks_for_it() {
    let scratch = Scratch::new();
    scratch.write(
        "lib/site-packages/helper.py",
        "def assist():\n    return 1\n",
    );
    scratch.write(
        "use.py",
        "import shlex, sys\nsys.path.append('lib/site-packages')\nimport helper\n\
         def own():\n    return shlex.quote('a b'), helper.assist()\nown()\n",
    );
    let with = |flags: &[&str]| {
        let start = ["record", "-o", "t", "--lines", "script"];
        let ran = scratch.stepdiff(&[&start, flags, &["--", PYTHON, "-B", "use.py"]].concat());
        (ran.success(), scratch.events("t"))
    };
    assert_eq!(files_of(&with(&[]).1), BTreeSet::from(["use.py"]));
    let (_, events) = with(&["--file", "shlex.py", "--file", "*/site-packages/*"]);
    assert_eq!(files_of(&events), BTreeSet::from(["helper.py", "shlex.py"]));
    let (_, events) = with(&["--function", "own", "--vars", "none"]);
    let lines: Vec<&Value> = events
        .iter()
        .filter(|it| it["language"] == "python")
        .collect();
    assert_eq!(lines.len(), 3);
    assert!(
        lines
            .iter()
            .all(|it| it["function"] == "own" && it["vars"] == serde_json::json!({}))
    );
    with(&["--file", "nothing.py"])
        .0
        .says("no function of a script");
}

#[test]
fn auto_takes_the_script_unless_the_interpreter_has_debug_info() {
    let scratch = scratch_with(&["values.sh", "values.lua"]);
    scratch
        .stepdiff(&["record", "-o", "t", "--", "bash", "values.sh"])
        .success();
    assert_eq!(
        files_of(&scratch.events("t")),
        BTreeSet::from(["values.sh"])
    );

    let native = [
        "record",
        "-o",
        "t",
        "--function",
        "luaL_openlibs",
        "--",
        "lua5.4",
        "values.lua",
    ];
    scratch.stepdiff(&native).success().says("--lines script");
    let events = scratch.events("t");
    assert!(files_of(&events).is_empty());
    assert!(events.iter().any(|it| it["function"] == "luaL_openlibs"));
}

#[test]
fn a_script_that_is_waited_for_by_name_has_its_lines() {
    let scratch = scratch_with(&["values.sh"]);
    let name = unique_name("nightly");
    scratch.shell(&format!("install values.sh {name}"));
    let start = format!("./{name}");
    let command = ["record", "-o", "t", "--name", &name, "--", "env", &start];
    scratch.stepdiff(&command).success();
    assert_eq!(files_of(&scratch.events("t")), BTreeSet::from([&*name]));

    crate::require!(
        crate::support::has_fanotify(),
        "catching an exec needs fanotify"
    );
    // With no PATH, only this folder is watched.
    let mut command = scratch.command(crate::support::STEPDIFF, &["record", "-o", "u"]);
    command.args(["--name", &start]).env("PATH", scratch.dir());
    let waiting = crate::support::Running::start(&mut command).until_ready();
    scratch.shell(&start);
    waiting.finish().success();
    assert_eq!(files_of(&scratch.events("u")), BTreeSet::from([&*name]));
}

#[test]
fn dash_gives_its_commands_and_says_so() {
    let scratch = Scratch::new();
    scratch.write("plain.sh", "/bin/echo hello\ntrue\n");
    record(&scratch, "t", &["dash", "plain.sh"])
        .success()
        .says("run the script with bash");
    let shown = scratch.stepdiff(&["show", "t"]).success();
    assert!(shown.stdout.contains(": /bin/echo hello"), "{shown:?}");
}

#[test]
fn an_unknown_version_is_traced_as_native_code() {
    let scratch = Scratch::new();
    scratch.build(
        "gcc -rdynamic",
        "script_lines/future_python.c",
        "python3.99",
    );
    record(&scratch, "t", &["./python3.99"])
        .success()
        .says("is Python 3.99");
    let events = scratch.events("t");
    assert!(events.iter().any(|it| it["function"] == "Py_BytesMain"));
}
