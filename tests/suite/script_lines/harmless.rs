//! A traced script sees and does what it does untraced.

use super::{PYTHON, events_at, pythons, record, scratch_with};
use crate::support::{Ran, Running, STEPDIFF, Scratch, run, wait_until};
use nix::sys::signal::Signal;
use serde_json::Value;

/// Runs a command untraced and traced, and returns the second run. Both must print the same.
fn same_when_traced(scratch: &Scratch, command: &[&str]) -> Ran {
    let plain = run(&mut scratch.command(command[0], &command[1..]));
    let traced = record(scratch, "t", command);
    assert_eq!(
        (traced.status, &traced.stdout),
        (plain.status, &plain.stdout),
        "{traced:?}"
    );
    assert!(
        traced.stderr.starts_with(&plain.stderr),
        "{traced:?} {plain:?}"
    );
    traced
}

fn statement_lines(events: &[Value]) -> Vec<u64> {
    let statements = events.iter().filter(|it| it["kind"] == "statement");
    statements.map(|it| it["line"].as_u64().unwrap()).collect()
}

#[test]
fn the_environment_the_descriptors_and_the_options_are_the_same() {
    let scratch = Scratch::new();
    scratch.write(
        "see.sh",
        "env | sort; ls /proc/self/fd; echo $-; set -o; shopt; trap -p; compgen -v\n",
    );
    scratch.write(
        "see.py",
        "import os, sys\nprint(sorted(os.environ.items()), os.listdir('/proc/self/fd'), sys.path)\n",
    );
    scratch.write(
        "see.pl",
        r#"print map("$_=$ENV{$_}\n", sort keys %ENV), "$^P @INC", sort(keys %INC), glob "/proc/self/fd/*""#,
    );
    for command in [["bash", "see.sh"], [PYTHON, "see.py"], ["perl", "see.pl"]] {
        let bare = ["env", "-i", "PATH=/usr/bin:/bin", "HOME=/nowhere"];
        same_when_traced(&scratch, &[&bare[..], &command].concat()).success();
        assert!(!statement_lines(&scratch.events("t")).is_empty());
    }
}

#[test]
fn python_keeps_its_own_hooks_and_a_gap_says_where_we_stepped_aside() {
    let scratch = scratch_with(&["own_hooks.py"]);
    for python in pythons() {
        same_when_traced(&scratch, &[&python, "own_hooks.py"])
            .success()
            .says("the script has");
        let events = scratch.events("t");
        events_at(&events, "statement", "own_hooks.py", "afterwards");
        assert!(events.iter().any(|it| it["kind"] == "gap"), "{python}");
    }
}

#[test]
fn reading_an_instance_gives_it_no_dictionary() {
    let scratch = Scratch::new();
    scratch.write(
        "cycle.py",
        "import gc\nclass Node:\n    pass\nnode = Node()\nnode.gone, node.own = 1, node\n\
         del node.gone\ngc.collect()\ndel node\nprint(gc.collect())\n\
         other = Node()\nvars(other)['late'] = 2\nprint()\n",
    );
    for python in pythons() {
        same_when_traced(&scratch, &[&python, "cycle.py"]).success();
        let events = scratch.events("t");
        let has = |name, value| events.iter().any(|it| it["vars"][name] == value);
        assert!(
            has("node", "Node(own=Node(own=Node(own=Node(...))))"),
            "{python}"
        );
        assert!(has("other", "Node(late=2)"), "{python}");
    }
}

#[test]
fn bash_keeps_its_xtrace_and_its_traps() {
    let scratch = Scratch::new();
    scratch.write(
        "hooks.sh",
        "trap 'echo at $LINENO' DEBUG\ntrap 'leave' EXIT\nleave() {\n  echo bye\n}\nset -x\n\
         for n in 1 2; do\n  continue\n  echo skipped\ndone\neval 'echo a\necho b'\n",
    );
    same_when_traced(&scratch, &["bash", "hooks.sh"]).success();
    // bash gives a command the line on which it ends.
    let lines = [1, 2, 6, 7, 8, 7, 8, 12, 12, 12, 4];
    assert_eq!(statement_lines(&scratch.events("t")), lines);
}

#[test]
fn perl_keeps_its_debugger_hook() {
    let scratch = Scratch::new();
    scratch.write(
        "Devel/Lines.pm",
        "package DB;\nsub DB { print((caller)[2], \"\\n\") }\n1;\n",
    );
    scratch.write("hooks.pl", "my $x = 1;\n$x++;\n");
    let ran = same_when_traced(&scratch, &["perl", "-I.", "-d:Lines", "hooks.pl"]).success();
    assert_eq!(ran.stdout, "1\n2\n");
    assert!(scratch.events("t").iter().any(|it| it["vars"]["$x"] == "1"));
}

#[test]
fn lua_gets_its_hook_for_as_long_as_it_wants() {
    let scratch = Scratch::new();
    scratch.write(
        "hooks.lua",
        "debug.sethook(print, 'l')\nlocal x = 1\ndebug.sethook()\nprint(x)\n",
    );
    same_when_traced(&scratch, &["lua5.4", "hooks.lua"])
        .success()
        .says("debug.sethook");
    assert_eq!(statement_lines(&scratch.events("t")), [1, 4]);
}

/// After the tracer has gone, each script fills its agent's mailbox several times, and calls a new function.
fn a_script_that_is_let_go_runs_on(interpreter: &str, script: &str) {
    let scratch = Scratch::new();
    scratch.write("script", script);
    scratch.shell("mkfifo go");
    let record = [
        "record",
        "--lines",
        "script",
        "-o",
        "t",
        "--",
        interpreter,
        "script",
    ];
    let mut tracer = Running::start(&mut scratch.command(STEPDIFF, &record));
    wait_until("the script has started", || {
        scratch.path("started").exists()
    });
    tracer.signal(Signal::SIGTERM);
    tracer.exit_status();
    scratch.shell("echo >go");
    let result = || std::fs::read_to_string(scratch.path("result")).unwrap_or_default();
    wait_until("the script has ended", || result().trim() == "20000");
    assert!(!statement_lines(&scratch.events("t")).is_empty());
}

crate::test_each!(a_script_that_is_let_go_runs_on {
    python(
        PYTHON,
        "open('started', 'w')\nopen('go').read()\nfor n in range(20001):\n    pass\n\
         def end():\n    print(n, file=open('result', 'w'))\nend()\n"
    ),
    bash(
        "bash",
        ">started\nread <go\nfor ((n = 0; n < 20000; n++)); do :; done\nend() { echo $n >result; }\nend\n"
    ),
});
