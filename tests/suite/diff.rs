//! `stepdiff diff` on the traces of real processes.

use crate::support::*;
use crate::{require, test_each};
use serde_json::Value;
use std::path::Path;

/// A fixture, built as `./program`.
struct Program {
    scratch: Scratch,
    selection: &'static str,
}

impl Program {
    fn new(compiler: &str, source: &str, selection: &'static str) -> Program {
        let scratch = Scratch::new();
        scratch.build(compiler, &format!("diff/{source}"), "program");
        Program { scratch, selection }
    }

    /// `variables` are the whole environment.
    fn record(&self, trace: &str, variables: &str) -> &Program {
        self.record_command(trace, variables, "./program")
    }

    fn record_command(&self, trace: &str, variables: &str, command: &str) -> &Program {
        let selection = self.selection;
        self.scratch.shell(&format!(
            "env -i {variables} {STEPDIFF} record -o {trace} {selection} -- {command} || [ $? -ne 125 ]"
        ));
        self
    }

    fn diff(&self, args: &str) -> Ran {
        self.scratch
            .stepdiff(&format!("diff {args}").split(' ').collect::<Vec<_>>())
    }

    #[track_caller]
    fn diverges(&self, args: &str) -> Value {
        self.diff(&format!("--json {args}")).exits(1).json()
    }

    #[track_caller]
    fn agrees(&self, args: &str) -> Value {
        self.diff(args).exits(0);
        let report = self.diff(&format!("--json {args}")).exits(0).json();
        assert_eq!(
            (&report["diverged"], findings(&report).len()),
            (&Value::Bool(false), 0)
        );
        report
    }
}

fn findings(report: &Value) -> &[Value] {
    report["findings"].as_array().unwrap()
}

#[track_caller]
fn about<'a>(report: &'a Value, variable: &str) -> &'a Value {
    let found = findings(report)
        .iter()
        .find(|finding| finding["variable"] == variable);
    found.unwrap_or_else(|| panic!("no finding is about {variable}: {report:#}"))
}

fn values(finding: &Value) -> [&str; 2] {
    ["good", "bad"].map(|side| finding[side].as_str().unwrap())
}

#[test]
fn ls_parts_in_getopt_and_two_good_runs_agree() {
    require!(
        Path::new("/usr/share/doc/libc6-dbg").exists(),
        "libc6-dbg is not installed"
    );
    let selection =
        r#"--probe 'process("/usr/lib/x86_64-linux-gnu/libc.so.6").statement("*@getopt*.c:*")'"#;
    let ls = Program {
        scratch: Scratch::new(),
        selection,
    };
    ls.scratch.write("d/.hidden", "");
    for (trace, variables) in [("good", ""), ("bad", "POSIXLY_CORRECT=1"), ("again", "")] {
        ls.record_command(trace, variables, "/bin/ls d -A");
    }
    let report = ls.diverges("good bad");
    assert_eq!(findings(&report)[0]["function"], "_getopt_initialize");
    assert_eq!(
        values(about(&report, "d->__ordering")),
        ["PERMUTE", "REQUIRE_ORDER"]
    );
    ls.agrees("good again");
}

test_each!(noise_is_set_aside_and_counted {
    gcc("gcc -O0"),
    gcc_optimised("gcc -O2"),
    clang("clang -O0"),
    clang_optimised("clang -O2"),
    fixed_address("gcc -O0 -no-pie"),
});
fn noise_is_set_aside_and_counted(compiler: &str) {
    let noisy = Program::new(compiler, "noisy.c", "");
    let report = noisy
        .record("good", "")
        .record("again", "")
        .agrees("good again");
    for rule in ["pointer", "pid", "clock", "random"] {
        assert!(
            report["set_aside"][rule].as_u64() > Some(0),
            "{compiler}: no {rule} in {report:#}"
        );
    }
    assert!(
        noisy
            .diff("--show-noise good again")
            .stdout
            .contains("(process and thread ids)")
    );
    noisy.diff("--no-mask good again").exits(1);
}

#[test]
fn no_real_difference_passes_for_noise() {
    let noisy = Program::new("gcc -O0", "noisy.c", "--function real");
    noisy.record("good", "");
    let expected = [
        ("small", "4", ""),
        ("large", "4300000", ""),
        ("wide", "140000000000001", ""),
        ("flags", "6", "bit 0x4 only in the bad run"),
        ("mode", "420", "0755 against 0644 in octal"),
        ("ratio", "1", ""),
        ("word", "\"always\"", ""),
        ("copy", "\"always\"", ""),
        ("pointer", "0x0", ""),
        ("ignored", "<function>:0x1", ""),
        ("handler", "<function>:loud", ""),
        ("child", "-1", ""),
        ("descriptor", "0", ""),
        ("date", "1261443600", ""),
    ];
    for (variable, value, detail) in expected {
        let report = noisy
            .record("bad", &format!("{variable}=1"))
            .diverges("good bad");
        let finding = about(&report, variable);
        assert_eq!(
            (values(finding)[1], finding["detail"].as_str().unwrap_or("")),
            (value, detail)
        );
        assert_eq!(findings(&report).len(), 1, "{report:#}");
    }
}

#[test]
fn the_origin_outranks_an_earlier_difference_that_leads_nowhere() {
    let story = Program::new("gcc -O0", "story.c", "");
    let unread: String = (0..58)
        .map(|number| format!("UNREAD_{number}=1 "))
        .collect();
    story
        .record("good", "THEME=dark")
        .record("bad", &format!("{unread} THEME=light STRICT=1"));
    let report = story.diverges("good bad");
    let origin = &findings(&report)[0];
    assert_eq!(
        (&origin["kind"], &origin["variable"]),
        (&"input".into(), &"getenv(\"STRICT\")".into())
    );
    assert_eq!(origin["line"], marked_line("diff/story.c", "asks"));
    assert_eq!(origin["stack"], serde_json::json!(["open_context", "main"]));
    assert_eq!(
        about(&report, "con->flags")["line"],
        marked_line("diff/story.c", "sets")
    );
    assert_eq!(
        report["cause"],
        serde_json::json!({"kind": "env", "name": "STRICT", "confirmed": false, "with": []})
    );
    assert_eq!(
        report["context"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["kind"] == "env")
            .count(),
        60
    );

    let shown = story.diff("good bad").exits(1).stdout;
    let first_screen = shown.lines().take(24).collect::<Vec<_>>().join("\n");
    for text in [
        "60 variables differ; the program read 2 of them",
        "con->flags |= 4;",
        "con->flags = 2 / 6",
    ] {
        assert!(
            first_screen.contains(text),
            "no {text:?} in:\n{first_screen}"
        );
    }
    assert!(
        !shown.contains('\x1b')
            && story
                .diff("--color always good bad")
                .stdout
                .contains('\x1b')
    );
}

#[test]
fn a_cause_is_followed_through_a_global() {
    let global = Program::new("gcc -O0", "global.c", "");
    global
        .record_command("good", "", "./program ab 1")
        .record_command("bad", "", "./program abcd 2");
    let report = global.diverges("good bad");
    assert_eq!(
        (&findings(&report)[0]["variable"], &report["cause"]["name"]),
        (&"mode".into(), &"2".into())
    );
    let counts = [
        "passes this line 2 times in its loop",
        "passes this line 4 times in its loop",
    ];
    assert!(
        findings(&report)
            .iter()
            .any(|finding| values(finding) == counts),
        "{report:#}"
    );
}

fn misleading(variables: &str) -> Value {
    let program = Program::new("gcc -O0", "misleading.c", "");
    program.record("good", "").record("bad", variables);
    program.diverges("good bad")
}

#[test]
fn a_name_or_an_allocation_nearby_hides_no_difference() {
    let report = misleading("PRODUCT=3 SIZE=5 LEVEL=9");
    assert_eq!(values(about(&report, "usb_pid")), ["4660", "13980"]);
    assert_eq!(values(about(&report, "__size")), ["7", "35"]);
    assert_eq!(values(about(&report, "config->level")), ["1", "9"]);
}

#[test]
fn what_an_unset_pointer_leads_to_is_no_difference() {
    let program = Program::new("gcc -O0", "misleading.c", "");
    program
        .record("one", "")
        .record("two", "")
        .agrees("one two");
}

#[test]
fn a_call_that_fails_for_another_path_is_a_finding_and_a_lone_file_is_listed() {
    let report = misleading("INPUT=/nowhere EXTRA=1");
    let failed = about(&report, "open(\"/nowhere\")");
    assert_eq!(values(failed), ["ok for \"/dev/null\"", "ENOENT"]);
    assert_eq!(failed["line"], marked_line("diff/misleading.c", "opens"));
    let lone = &report["one_sided"][0];
    assert_eq!(
        [&lone["run"], &lone["call"]],
        ["bad", "open(\"/etc/passwd\")"]
    );
}

#[test]
fn a_seek_that_fails_on_a_pipe_is_a_finding() {
    let program = Program::new("gcc -O0", "misleading.c", "");
    program.scratch.shell(&format!(
        "{STEPDIFF} record -o good -- ./program <program; echo | {STEPDIFF} record -o bad -- ./program"
    ));
    assert_eq!(
        about(&program.diverges("good bad"), "seek(fd 0)")["bad"],
        "ESPIPE"
    );
}

#[test]
fn a_crash_has_its_line_its_stack_and_its_values() {
    let crash = &misleading("CRASH=1")["crash"];
    assert_eq!([&crash["signal"], &crash["function"]], ["SIGSEGV", "last"]);
    assert_eq!(crash["line"], marked_line("diff/misleading.c", "faults"));
    assert_eq!(crash["stack"], serde_json::json!(["last", "main"]));
    assert_eq!(crash["vars"]["numbers"], "0x0");
}

#[test]
fn a_fault_that_was_survived_is_not_the_crash_and_a_secret_in_a_path_is_hidden() {
    let program = Program::new("gcc -O0", "recovers.c", "");
    let cache = program.scratch.write("cache-tok123456789", "");
    program.record("good", "API_TOKEN=tok123456789");
    std::fs::remove_file(cache).unwrap();
    program.record("bad", "API_TOKEN=tok123456789");
    let report = program.diverges("good bad");
    assert_eq!(report["crash"]["address"], "0x10");
    assert_eq!(
        report["crash"]["line"],
        marked_line("diff/recovers.c", "dies")
    );
    let text = report.to_string();
    assert!(
        text.contains("cache-<hidden>") && !text.contains("tok123456789"),
        "{text}"
    );
}

#[test]
fn a_trace_without_a_process_is_trouble_and_no_export_replaces_a_trace() {
    let program = Program::new("gcc -O0", "recovers.c", "");
    program.record("good", "API_TOKEN=x");
    let shell = std::process::Stdio::piped();
    let mut parent =
        crate::support::Running::start(program.scratch.command("cat", &[]).stdin(shell));
    let pid = parent.pid().to_string();
    let arguments = [
        "record",
        "-o",
        "empty",
        "--allow-empty",
        "--pid",
        &pid,
        "--name",
        "never-started",
    ];
    let recorder = program.scratch.stepdiff_ready(&arguments);
    drop(parent.child.stdin.take());
    recorder.finish();
    for args in ["good empty", "-3 empty good", "--also-good empty good good"] {
        assert!(
            program
                .diff(args)
                .exits(2)
                .stderr
                .contains("empty has no process"),
            "{args}"
        );
    }

    let refused = program
        .scratch
        .stepdiff(&["show", "good", "--perfetto", "good"]);
    assert!(refused.stderr.contains("would write over a trace"));
    program.diff("good good").exits(0);
}

#[test]
fn source_that_was_edited_after_the_build_is_left_out() {
    let scratch = Scratch::new();
    let text = std::fs::read_to_string(fixture("diff/misleading.c")).unwrap();
    scratch.write("p.c", &text);
    scratch
        .shell("gcc -g -o p p.c && touch -d '1 hour ago' p")
        .success();
    let record = || {
        scratch
            .stepdiff(&["record", "-o", "trace", "--", "./p"])
            .success()
            .stderr
    };
    assert!(
        !record().contains("edited"),
        "a newer file with the same text is kept"
    );
    scratch.write("p.c", format!("/* One more line. */\n{text}"));
    assert!(record().contains("edited after the build"));
}

#[test]
fn secrets_are_hidden_unless_asked_for() {
    let story = Program::new("gcc -O0", "story.c", "");
    story
        .record("good", "API_TOKEN=hunter2")
        .record("bad", "API_TOKEN=swordfish");
    for flags in ["--show-noise", "--json", "--words"] {
        let shown = story.diff(&format!("{flags} good bad")).exits(1).stdout;
        assert!(
            !shown.contains("hunter2") && !shown.contains("swordfish"),
            "{shown}"
        );
    }
    assert_eq!(
        values(about(&story.diverges("--show-secrets good bad"), "copy")),
        ["\"hunter2\"", "\"swordfish\""]
    );

    let long = "hunter2".repeat(60);
    story
        .record("good", &format!("API_TOKEN=a{long}"))
        .record("bad", &format!("API_TOKEN=b{long}"));
    assert!(!story.diverges("good bad").to_string().contains("hunter2"));
}

#[test]
fn when_the_traced_code_agrees_it_says_where_to_look() {
    let story = Program::new("gcc -O0", "story.c", "--function banner_width");
    let shown = story
        .record("good", "")
        .record("bad", "STRICT=1")
        .diff("good bad")
        .stdout;
    for text in [
        "nothing differs in the traced code",
        "getenv(\"STRICT\")",
        "exit status 2",
        "without --file, --function",
    ] {
        assert!(shown.contains(text), "no {text:?} in:\n{shown}");
    }
    assert!(
        findings(&story.diverges("good bad"))
            .iter()
            .all(|finding| finding["function"].is_null())
    );
}

#[test]
fn runs_that_end_differently_diverge_without_a_finding() {
    let story = Program::new("gcc -O0", "story.c", "--function banner_width --inputs off");
    let report = story
        .record("good", "")
        .record("bad", "STRICT=1")
        .diverges("good bad");
    assert_eq!(
        (findings(&report).len(), &report["bad"]["ending"]),
        (0, &"exit status 2".into())
    );
    story
        .scratch
        .stepdiff(&["why", "--dry-run", "good", "bad"])
        .exits(1);
}

#[test]
fn the_runs_meet_again_after_loops_and_recursion() {
    let loops = Program::new("gcc -O0", "loops.c", "");
    loops
        .record("good", "LIMIT=1024 DEPTH=3000 LAST=0")
        .record("bad", "LIMIT=20000 DEPTH=3001 LAST=1");
    let report = loops.diverges("good bad");
    let flow_at = |marker| {
        let line = marked_line("diff/loops.c", marker);
        findings(&report)
            .iter()
            .find(|finding| finding["kind"] == "flow" && finding["line"] == line)
            .unwrap()
    };
    assert_eq!(
        values(flow_at("counts")),
        ["runs the loop 1024 times", "runs the loop 20000 times"]
    );
    assert_eq!(flow_at("bottom")["count"], 1);
    assert_eq!(
        about(&report, "last")["line"],
        marked_line("diff/loops.c", "last")
    );
    assert!(findings(&report).len() < 16, "{report:#}");
}

#[test]
fn an_inserted_record_is_one_difference_in_flow() {
    let loops = Program::new("gcc -O0", "loops.c", "");
    loops
        .record("good", "RECORDS=3141572653507732374626433")
        .record("bad", "RECORDS=31415672653507732374626433");
    let report = loops.diverges("good bad");
    let flows: Vec<_> = findings(&report)
        .iter()
        .filter(|finding| finding["kind"] == "flow")
        .collect();
    assert_eq!(
        (flows.len(), &flows[0]["count"]),
        (1, &1.into()),
        "{report:#}"
    );
}

#[test]
fn a_trace_that_was_cut_short_is_unknown_and_not_different() {
    let loops = Program::new("gcc -O0", "loops.c", "");
    loops.record("whole", "LIMIT=300000");
    let whole = std::fs::read(loops.scratch.path("whole")).unwrap();
    for kept in [whole.len() / 2, whole.len() * 9 / 10] {
        loops.scratch.write("cut", &whole[..kept]);
        for order in [["whole", "cut"], ["cut", "whole"]] {
            let ran = loops
                .scratch
                .stepdiff(&["diff", "--json", order[0], order[1]])
                .exits(2);
            assert!(
                ran.stderr.contains("cut cannot be read to its end"),
                "{}",
                ran.stderr
            );
            let report = ran.json();
            assert_eq!(report["diverged"], false);
            assert!(
                report["caveats"][0]
                    .as_str()
                    .unwrap()
                    .contains("trace is incomplete")
            );
        }
    }
}

#[test]
fn tasks_pair_by_ancestry_whatever_their_order() {
    let tasks = Program::new("gcc -O0 -pthread", "tasks.c", "--function 'task_*'");
    tasks
        .record("good", "")
        .record_command("backwards", "", "./program backwards")
        .agrees("good backwards");
    for (variable, function, task) in [
        ("THREAD", "task_thread", "thread 3"),
        ("CHILD", "task_child", "process 3"),
    ] {
        let report = tasks
            .record_command("bad", &format!("{variable}=1"), "./program backwards")
            .diverges("good bad");
        let share = about(&report, "share");
        assert_eq!(
            (&share["function"], &share["task"]),
            (&function.into(), &format!("program > {task}").into())
        );
        assert_eq!(findings(&report)[0]["task"], share["task"]);
    }
}

#[test]
fn further_runs_teach_what_no_rule_knows() {
    let coin = Program::new("gcc -O0", "coin.c", "");
    for (trace, variables, side) in [
        ("good", "", "a"),
        ("again", "", "b"),
        ("third", "", "d"),
        ("bad", "LEVEL=1", "f"),
    ] {
        coin.record_command(trace, variables, &format!("./program 3< <(echo {side})"));
    }
    coin.diverges("good third");
    assert!(
        coin.agrees("--also-good again good third")["set_aside"]["unstable"].as_u64() > Some(0)
    );
    let report = coin.diverges("--also-good again good bad");
    let variables: Vec<_> = findings(&report)
        .iter()
        .map(|finding| finding["variable"].as_str().unwrap())
        .collect();
    assert_eq!(variables, ["getenv(\"LEVEL\")", "level"]);
    assert_eq!(
        findings(&coin.diverges("--also-bad again bad good")).len(),
        2
    );
}

#[test]
fn two_builds_pair_by_their_lines_though_these_have_moved() {
    let old = Program::new("gcc -O0", "story.c", "");
    let source = std::fs::read_to_string(fixture("diff/story.c")).unwrap();
    let moved = format!(
        "\n\n\n{}",
        source.replace(
            "    con->flags = 2;",
            "    /* The default. */\n\n    con->flags = 2;"
        )
    );
    old.scratch.write("moved.c", &moved);
    old.scratch.write(
        "edited.c",
        moved.replace("con->flags = 2;", "con->flags = 7;"),
    );
    old.scratch.shell(
        "gcc -g -o moved moved.c; gcc -g -o edited edited.c; cp moved.c gone.c; gcc -g -o gone gone.c; rm gone.c",
    );
    old.record("old", "");
    for build in ["moved", "gone", "edited"] {
        old.record_command(&format!("{build}.trace"), "", &format!("./{build}"));
    }
    old.agrees("old moved.trace");
    assert!(
        old.agrees("old gone.trace")["caveats"][0]
            .as_str()
            .unwrap()
            .contains("approximate")
    );
    let report = old.diverges("old edited.trace");
    let origin = &findings(&report)[0];
    let line = marked_line("diff/story.c", "asks") - 1;
    assert_eq!(
        (&origin["line"], &origin["bad_line"], values(origin)),
        (&line.into(), &(line + 5).into(), ["2", "7"])
    );
}

#[test]
fn long_text_is_compared_whole_and_shown_short_and_escaped() {
    let long = Program::new("gcc -O0", "long.c", "");
    let report = long
        .record("good", "LAST=a")
        .record("bad", "LAST=b")
        .diverges("good bad");
    let [good, bad] = values(about(&report, "text"));
    assert!(good != bad && good.len() < 300, "{good} {bad}");
    assert_eq!(
        values(about(&report, "title")),
        [r#""\033]0;a\a""#, r#""\033]0;b\a""#]
    );
}

#[test]
fn cxx_containers_are_compared_by_structure() {
    let cxx = Program::new("g++ -O0 -std=c++17", "containers.cc", "--function traced");
    let report = cxx
        .record("good", "")
        .record("bad", "ITEM=1")
        .diverges("good bad");
    for variable in ["numbers[2]", "ages[\"bob\"]", "*owned", "maybe"] {
        assert_eq!(values(about(&report, variable)), ["3", "4"]);
    }
    assert!(values(about(&report, "name"))[1].ends_with("place 4\""));
    assert!(
        findings(&cxx.record("order", "ORDER=1").diverges("good order"))
            .iter()
            .all(|it| it["kind"] == "input")
    );
}

#[test]
fn rust_containers_are_compared_by_structure() {
    let rust = Program::new("rustc", "containers.rs", "--function '*traced'");
    let report = rust
        .record("good", "")
        .record("again", "")
        .record("bad", "ITEM=1")
        .diverges("good bad");
    for variable in ["numbers[2]", "table[2]"] {
        assert_eq!(values(about(&report, variable)), ["3", "4"]);
    }
    assert_eq!(values(about(&report, "maybe")), ["Some(3)", "None"]);
    rust.agrees("good again");
}

#[test]
fn trouble_has_status_2_and_names_the_file() {
    let story = Program::new("gcc -O0", "story.c", "");
    story.record("good", "").scratch.write("notes", "text\n");
    story
        .diff("good missing")
        .exits(2)
        .says("cannot read missing");
    story
        .diff("good notes")
        .exits(2)
        .says("notes is not a stepdiff trace");
    story
        .diff("--also-good notes good good")
        .exits(2)
        .says("notes is not a stepdiff trace");
    story
        .scratch
        .shell(&format!("cat good | {STEPDIFF} diff - <(cat good)"));
}

#[test]
fn the_pieces_in_which_a_pipe_gives_its_data_are_no_difference() {
    let program = Program::new("gcc -O0", "pieces.c", "");
    let writers = [
        ("whole", "printf abcdef"),
        ("halves", "printf abc; sleep 0.2; printf def"),
        ("less", "printf abc"),
    ];
    for (trace, writer) in writers {
        program.scratch.shell(&format!(
            "rm -f reading; (until [ -e reading ]; do sleep 0.01; done; {writer}) | \
             env -i {STEPDIFF} record -o {trace} --vars none -- ./program"
        ));
    }
    program.agrees("whole halves");
    program.diverges("whole less");
}

#[test]
fn two_ways_that_lead_to_one_line_are_told_apart() {
    let program = Program::new("gcc -O0", "one_line.c", "");
    program.record("good", "").record("bad", "FIRST=1");
    let text = program.diff("good bad").exits(1).stdout;
    for action in [
        "goes on to line 8",
        "goes on to another statement of line 8",
    ] {
        assert!(text.contains(action), "{text}");
    }
}
