//! The ptrace and rewrite engines: exact counts, the same events from both, and a target that cannot tell.

use crate::support::{self, Ran, STEPDIFF, Scratch, installed, marked_line, run};
use crate::{require, test_each, test_each_engine};
use serde_json::Value;

/// The engines that need no privileges.
pub const ENGINES: [&str; 2] = ["ptrace", "rewrite"];

/// Records into a trace that is named after the engine.
pub fn record(scratch: &Scratch, engine: &str, flags: &[&str], command: &[&str]) -> Ran {
    scratch.stepdiff(
        &[
            &["record", "-o", engine, "--engine", engine],
            flags,
            &["--"],
            command,
        ]
        .concat(),
    )
}

fn only_line(source: &str, marker: &str) -> String {
    format!(
        "process.statement(\"*@{source}:{}\")",
        marked_line(&format!("engines/{source}"), marker)
    )
}

/// The statements at a fixture's marked line.
pub fn at(events: &[Value], source: &str, marker: &str) -> Vec<Value> {
    let line = marked_line(&format!("engines/{source}"), marker);
    let is_there =
        |event: &&Value| event["line"] == line && event["file"].as_str().unwrap().ends_with(source);
    events
        .iter()
        .filter(|event| event["kind"] == "statement")
        .filter(is_there)
        .cloned()
        .collect()
}

pub fn values(events: &[Value], name: &str) -> Vec<String> {
    events
        .iter()
        .map(|event| event["vars"][name].as_str().unwrap().to_owned())
        .collect()
}

/// Builds a fixture, runs it untraced and under both engines, and returns the events.
///
/// The output must be the same in every run, and so must every event and value in the traces. For
/// that, addresses are not randomised. The one exception is a variable that is not yet set, and
/// holds something random such as an old canary. A second run under traps finds those.
fn same_everywhere(scratch: &Scratch, compiler: &str, source: &str) -> Vec<Value> {
    scratch.build(compiler, source, "program");
    let untraced = run(&mut scratch.command("./program", &[])).success();
    let [by_traps, by_traps_again, by_copies] = ["ptrace", "ptrace", "rewrite"].map(|engine| {
        let mut command = scratch.command("setarch", &["-R", STEPDIFF, "record", "-o", "trace"]);
        command
            .args(["--engine", engine])
            .args(["--probe", "process.statement(\"*@*:*\")"])
            .args(["--probe", "process.function(\"*\").call"])
            .args(["--probe", "process.function(\"*\").return"])
            .args(["--", "./program"]);
        let traced = run(&mut command).success();
        assert_eq!(traced.stdout, untraced.stdout, "under {engine}");
        assert_eq!(scratch.summary("trace")["fallbacks"], serde_json::json!({}));
        comparable_events(scratch, "trace")
    });
    assert!(by_traps.len() > 20);
    assert_eq!(by_traps.len(), by_traps_again.len());
    for (index, (by_trap, by_copy)) in by_traps.iter().zip(&by_copies).enumerate() {
        let mut expected = by_trap.clone();
        for group in ["vars", "globals", "last_seen"] {
            for (name, value) in by_trap[group].as_object().into_iter().flatten() {
                if *value != by_traps_again[index][group][name] {
                    expected[group][name] = by_copy[group][name].clone();
                }
            }
        }
        assert_eq!(*by_copy, expected, "event {index}");
    }
    assert_eq!(by_traps.len(), by_copies.len());
    by_copies
}

/// A trace's events, without what differs from run to run under any engine: ids, times and inputs.
fn comparable_events(scratch: &Scratch, trace: &str) -> Vec<Value> {
    let mut events = scratch.events(trace);
    events.retain(|event| event["kind"] != "input");
    for event in &mut events {
        for key in ["pid", "tid", "time_ns"] {
            event.as_object_mut().unwrap().remove(key);
        }
    }
    events
}

/// Whether the program that starts a command line is installed.
fn has_compiler(compiler: &str) -> bool {
    installed(compiler.split(' ').next().unwrap())
}

#[test]
fn eight_threads_lose_no_hit() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -pthread", "engines/threads.c", "threads");
    for engine in ENGINES {
        let ran = record(
            &scratch,
            engine,
            &["--probe", &only_line("threads.c", "counted")],
            &["./threads"],
        )
        .success();
        assert_eq!(ran.stdout, "40000\n");
        assert_eq!(
            at(&scratch.events(engine), "threads.c", "counted").len(),
            40_000
        );
        let summary = scratch.summary(engine);
        assert_eq!(
            (&summary["threads"], &summary["lost"]),
            (&9.into(), &0.into())
        );
        assert_eq!(summary["engines"], serde_json::json!([engine]));
    }
}

fn both_engines_capture_the_same_values(compiler: &str) {
    require!(has_compiler(compiler), "the compiler is not installed");
    same_everywhere(&Scratch::new(), compiler, "../../bench/hot.c");
}
test_each!(both_engines_capture_the_same_values {
    gcc("gcc -O2"),
    clang("clang -O2 -no-pie"),
    gcc_static("gcc -O3 -static"),
});

fn jumps_coroutines_backtraces_and_live_flags_survive(compiler: &str) {
    require!(has_compiler(compiler), "the compiler is not installed");
    same_everywhere(&Scratch::new(), compiler, "engines/control.c");
}
test_each!(jumps_coroutines_backtraces_and_live_flags_survive {
    gcc_unoptimised("gcc -O0"),
    gcc("gcc -O2"),
    gcc_at_fixed_addresses("gcc -Os -no-pie -fno-pie"),
    gcc_with_branch_protection("gcc -O2 -fcf-protection"),
    clang("clang -O2"),
});

fn exceptions_unwind_through_traced_frames(compiler: &str) {
    require!(has_compiler(compiler), "the compiler is not installed");
    let events = same_everywhere(&Scratch::new(), compiler, "engines/throws.cc");
    assert_eq!(at(&events, "throws.cc", "caught").len(), 3);
}
test_each!(exceptions_unwind_through_traced_frames {
    gcc_unoptimised("g++ -O0"),
    gcc("g++ -O2"),
    clang_unoptimised("clang++ -O0"),
    clang("clang++ -O2"),
});

#[test]
fn wild_pointers_are_unreadable_and_never_fault_the_program() {
    let events = same_everywhere(&Scratch::new(), "gcc -O1", "engines/wild.c");
    let looks = at(&events, "wild.c", "look");
    let texts = values(&looks, "text");
    assert_eq!(values(&looks, "real")[0], "0.5");
    assert_eq!(texts[4..7], ["\"\"", "\"b\"", "\"cc\""]);
    for unreadable in [1, 2, 3, 24] {
        assert!(!texts[unreadable].starts_with('"'), "{}", texts[unreadable]);
    }
    assert_eq!(texts.last().unwrap(), "\"late\"");
}

#[test]
fn children_of_every_kind_are_followed() {
    let scratch = Scratch::new();
    scratch.build("gcc -O1 -pthread", "engines/family.c", "family");
    for engine in ENGINES {
        record(&scratch, engine, &[], &["./family"]).exits(7);
        let visits = at(&scratch.events(engine), "family.c", "visit");
        assert_eq!(
            values(&visits, "number"),
            ["1", "2", "3", "4", "4", "4", "4", "5", "6"],
            "{engine}"
        );
        assert_eq!(scratch.summary(engine)["processes"], 7);
    }
}

#[test]
fn libraries_are_armed_before_their_constructors_and_forgotten_when_unloaded() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "engines/host.c", "host");
    scratch.build(
        "gcc -O0 -shared -fPIC -DNUMBER=1",
        "engines/plugin.c",
        "one.so",
    );
    scratch.build(
        "gcc -O1 -shared -fPIC -DNUMBER=2",
        "engines/plugin.c",
        "two.so",
    );
    for engine in ENGINES {
        let ran = record(
            &scratch,
            engine,
            &[],
            &["./host", "./one.so", "./two.so", "./one.so"],
        )
        .success();
        assert_eq!(ran.stdout, "1\n2\n1\n");
        let events = scratch.events(engine);
        assert_eq!(at(&events, "plugin.c", "constructor").len(), 3);
        assert_eq!(
            values(&at(&events, "plugin.c", "answer"), "number"),
            ["1", "2", "1"]
        );
    }
}

#[test]
fn the_programs_own_traps_and_faults_reach_its_handlers() {
    let scratch = Scratch::new();
    for compiler in ["gcc -O0", "gcc -O2"] {
        scratch.build(compiler, "engines/signals.c", "signals");
        for engine in ENGINES {
            assert_eq!(
                record(&scratch, engine, &[], &["./signals"])
                    .success()
                    .stdout,
                "undisturbed\n"
            );
            let events = scratch.events(engine);
            assert_eq!(
                ["own-trap", "fault"].map(|marker| at(&events, "signals.c", marker).len()),
                [1, 1],
                "{engine}"
            );
        }
    }
}

#[test]
fn a_handler_is_there_though_other_threads_trap_with_its_signal_blocked() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -pthread", "engines/rivals.c", "rivals");
    for engine in ENGINES {
        let ran = record(&scratch, engine, &["--function", "look"], &["./rivals"]).success();
        assert_eq!((&*ran.stdout, &*ran.stderr), ("400 200\n", ""), "{engine}");
    }
}

fn a_restartable_sequence_runs_untouched_and_its_sites_are_reported(engine: &str) {
    require!(installed("ld.lld"), "lld is not installed");
    let scratch = Scratch::new();
    for compiler in ["gcc -no-pie", "gcc -fuse-ld=lld"] {
        scratch.build(compiler, "engines/sequence.c", "sequence");
        let untraced = run(&mut scratch.command("./sequence", &[])).success();
        require!(untraced.stdout == "counted\n", "there is no rseq");
        let ran = record(&scratch, engine, &[], &["./sequence"])
            .success()
            .says("restartable sequence");
        assert_eq!(ran.stdout, "counted\n", "{compiler}");
        let commits = at(&scratch.events(engine), "sequence.c", "committed");
        assert_eq!(commits.len(), 20, "{compiler}");
    }
}
test_each_engine!(a_restartable_sequence_runs_untouched_and_its_sites_are_reported);

fn a_process_that_is_gone_at_once_leaves_its_values_and_their_names(engine: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -pie -fPIE", "engines/fleeting.c", "fleeting");
    record(&scratch, engine, &[], &["./fleeting"]).exits(42);
    scratch.shell("rm fleeting");
    let fetched = at(&scratch.events(engine), "fleeting.c", "fetched");
    assert_eq!(values(&fetched, "value"), ["42"]);
    assert_eq!(values(&fetched, "caller"), ["<function>:main"]);
}
test_each_engine!(a_process_that_is_gone_at_once_leaves_its_values_and_their_names);

fn a_daemon_is_followed_through_two_forks_and_the_closing_of_its_descriptors(engine: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "engines/detaches.c", "detaches");
    record(&scratch, engine, &[], &["./detaches"]).exits(3);
    assert_eq!(scratch.shell("cat alive").stdout, "yes");
    let alive = at(&scratch.events(engine), "detaches.c", "alive");
    assert_eq!(values(&alive, "first"), ["0"]);
}
test_each_engine!(a_daemon_is_followed_through_two_forks_and_the_closing_of_its_descriptors);

#[test]
fn a_process_is_let_go_before_it_forks_a_child_that_is_closed_to_us() {
    require!(support::is_root(), "only root can drop its privileges");
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "engines/detaches.c", "detaches");
    for engine in ENGINES {
        let words = [
            "record",
            "-o",
            engine,
            "--engine",
            engine,
            "--",
            "./detaches",
            "undumpable",
        ];
        run(scratch.unprivileged().args(words))
            .exits(3)
            .says("undumpable");
        assert_eq!(scratch.summary(engine)["gaps"], 1);
        support::wait_until("it is alive", || {
            std::fs::read(scratch.path("alive")).is_ok_and(|text| text == b"yes")
        });
        scratch.shell("rm alive");
    }
}

fn a_mark_argument_of_unknown_form_spoils_no_other(engine: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc -O2", "engines/odd_mark.c", "odd");
    let flags = ["--inputs", "off", "--probe", "process.mark(\"odd\")"];
    record(&scratch, engine, &flags, &["./odd"]).success();
    let marks = scratch.events(engine);
    assert_eq!(
        ["$arg1", "$arg2", "$arg3"].map(|name| values(&marks, name).concat()),
        ["7", "?", "9"]
    );
}
test_each_engine!(a_mark_argument_of_unknown_form_spoils_no_other);

#[test]
fn signals_at_any_address_neither_lose_nor_repeat_a_hit() {
    let scratch = Scratch::new();
    scratch.build("gcc -O2", "engines/storm.c", "storm");
    for (engine, turns) in [("ptrace", 300), ("rewrite", 30_000)] {
        let command = ["./storm", &turns.to_string()];
        let untraced = run(&mut scratch.command(command[0], &command[1..])).success();
        let ran = record(
            &scratch,
            engine,
            &[
                "--time",
                "exact",
                "--function",
                "mix",
                "--function",
                "on_timer",
            ],
            &command,
        );
        assert_eq!(ran.stdout, untraced.stdout, "{}", ran.stderr);
        let events = scratch.events(engine);
        assert_eq!(
            values(&at(&events, "storm.c", "turn"), "turn"),
            (0..turns).map(|n| n.to_string()).collect::<Vec<_>>()
        );
        ran.says(&format!(
            "handled {}\n",
            at(&events, "storm.c", "handled").len()
        ));
    }
}

#[test]
fn the_last_events_before_a_crash_or_a_kill_are_kept() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "engines/crash.c", "crash");
    for engine in ENGINES {
        for (command, status, marker) in [
            (&["./crash"][..], 139, "crash"),
            (&["./crash", "kill"], 137, "killed"),
        ] {
            let ran = record(&scratch, engine, &[], command).exits(status);
            let statements: Vec<_> = scratch
                .events(engine)
                .into_iter()
                .filter(|e| e["kind"] == "statement")
                .collect();
            assert_eq!(
                values(
                    &at(&statements[statements.len() - 1..], "crash.c", marker),
                    "last"
                ),
                ["42"]
            );
            let address = format!("SIGSEGV at {},", ran.stdout.trim());
            let shown = scratch.stepdiff(&["show", engine]).success().stdout;
            assert!(
                marker == "killed" || shown.contains(&address),
                "no {address} in\n{shown}"
            );
        }
    }
}

#[test]
fn events_come_out_in_the_order_of_their_synchronisation() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -pthread", "engines/relay.c", "relay");
    let probe = only_line("relay.c", "turn");
    for (engine, time) in [
        ("ptrace", "coarse"),
        ("rewrite", "coarse"),
        ("rewrite", "exact"),
    ] {
        record(
            &scratch,
            engine,
            &["--probe", &probe, "--time", time],
            &["./relay"],
        )
        .success();
        let turns = values(&at(&scratch.events(engine), "relay.c", "turn"), "turn");
        assert_eq!(
            turns,
            (0..800).map(|turn| turn.to_string()).collect::<Vec<_>>(),
            "{engine}, {time}"
        );
    }
}

#[test]
fn a_full_buffer_loses_nothing() {
    let scratch = Scratch::new();
    scratch.build("gcc -O2", "../../bench/hot.c", "hot");
    let events = |rounds: &str, vars: &str| {
        record(&scratch, "rewrite", &["--vars", vars], &["./hot", rounds]).success();
        scratch.summary("rewrite")["events"].as_u64().unwrap()
    };
    let (one, two) = (events("1", "none"), events("2", "none"));
    assert_eq!(events("5001", "none"), one + 5000 * (two - one));
    assert_eq!(events("501", "flat"), one + 500 * (two - one));
}

#[test]
fn a_function_that_cannot_be_moved_keeps_its_traps_and_says_so() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "engines/unmovable.c", "unmovable");
    assert_eq!(
        record(&scratch, "rewrite", &[], &["./unmovable"])
            .success()
            .stdout,
        "90909090\n"
    );
    assert_eq!(
        at(&scratch.events("rewrite"), "unmovable.c", "returned").len(),
        1
    );
    let summary = scratch
        .stepdiff(&["show", "--summary", "rewrite"])
        .success()
        .stdout;
    assert!(
        summary.contains("reads or writes its own code"),
        "{summary}"
    );
    assert_eq!(
        scratch.summary("rewrite")["engines"],
        serde_json::json!(["rewrite"])
    );
}

#[test]
fn a_seccomp_filter_never_sees_our_calls() {
    require!(
        support::is_root(),
        "only root can try both with and without privileges"
    );
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -pthread", "engines/guarded.c", "guarded");
    for mut command in [scratch.command(STEPDIFF, &[]), scratch.unprivileged()] {
        let ran = run(command.args([
            "record",
            "-o",
            "trace",
            "--engine",
            "rewrite",
            "--",
            "./guarded",
        ]))
        .success();
        assert_eq!(ran.stdout, "14850\n");
        assert_eq!(at(&scratch.events("trace"), "guarded.c", "turn").len(), 300);
        std::fs::remove_file(scratch.path("trace")).unwrap();
    }
}

#[test]
fn all_of_the_c_library_can_be_rewritten() {
    require!(
        std::path::Path::new("/usr/share/doc/libc6-dbg").exists(),
        "libc6-dbg is not installed"
    );
    let scratch = Scratch::new();
    scratch.build("gcc -O2 -pthread", "engines/family.c", "family");
    scratch.build("gcc -O2", "engines/control.c", "control");
    let flags = ["--lib", "libc.so*", "--vars", "none"];
    record(&scratch, "rewrite", &flags, &["./family"]).exits(7);
    let untraced = run(&mut scratch.command("./control", &[])).stdout;
    assert_eq!(
        record(&scratch, "rewrite", &flags, &["./control"])
            .success()
            .stdout,
        untraced
    );
    assert_eq!(
        scratch.summary("rewrite")["fallbacks"],
        serde_json::json!({})
    );
    assert!(scratch.events("rewrite").iter().any(|event| {
        event["function"]
            .as_str()
            .is_some_and(|f| f.contains("qsort"))
    }));
}
