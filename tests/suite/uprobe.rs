//! The uprobe engine, and `doctor`.

mod safety;

use crate::safety::{ask, back_of};
use crate::support::{
    self, NO_UPROBES, Ran, Running, STEPDIFF, Scratch, has_uprobes, installed, marked_line, run,
    unique_name, wait_until,
};
use crate::{require, test_each};
use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};
use std::process::Stdio;

fn point(source: &str, marker: &str) -> String {
    format!(
        "process.statement(\"*@{}:{}\")",
        source.rsplit('/').next().unwrap(),
        marked_line(source, marker)
    )
}

fn statements(scratch: &Scratch, trace: &str) -> Vec<Value> {
    scratch
        .events(trace)
        .into_iter()
        .filter(|event| event["kind"] == "statement")
        .collect()
}

fn column(events: &[Value], name: &str) -> Vec<String> {
    events
        .iter()
        .map(|event| event["vars"][name].as_str().unwrap().to_owned())
        .collect()
}

fn start_echo(scratch: &Scratch, under: &[&str]) -> Running {
    scratch.build("gcc -O0 -pthread", "uprobe/echo.c", "echo");
    let words = [under, &["./echo"]].concat();
    Running::start(scratch.command(words[0], &words[1..]).stdin(Stdio::piped())).until_ready()
}

fn attach(scratch: &Scratch, pid: i32, marker: &str) -> Running {
    let (pid, point) = (pid.to_string(), point("uprobe/echo.c", marker));
    scratch.stepdiff_ready(&["record", "-o", "trace", "--probe", &point, "--pid", &pid])
}

fn hang_up(mut process: Running) -> String {
    drop(process.child.stdin.take());
    process.finish().success().stdout
}

fn only_child(pid: i32) -> i32 {
    back_of(pid).as_raw()
}

/// The events of a run, without what differs from one run to the next. Addresses stay the same.
fn comparable(scratch: &Scratch, engine: &str) -> (Ran, Vec<Value>) {
    let probes = [
        "process.statement(\"*@*:*\")",
        "process.function(\"*\").call",
        "process.function(\"*\").return",
    ];
    let mut record = scratch.command(
        "setarch",
        &["-R", STEPDIFF, "record", "-o", "trace", "--engine", engine],
    );
    let ran = run(record
        .args(probes.iter().flat_map(|probe| ["--probe", probe]))
        .args(["--", "./program"]));
    let mut events = scratch.events("trace");
    events.retain(|event| event["kind"] != "input");
    for event in &mut events {
        event
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !["n", "pid", "tid", "time_ns"].contains(&key.as_str()));
        // Vector registers are beyond uprobes.
        if let Some(vars) = event["vars"].as_object_mut() {
            vars.remove("real");
        }
    }
    assert_eq!(scratch.summary("trace")["skipped"], json!({}), "{engine}");
    (ran, events)
}

const HOT: &str = "../../bench/hot.c";

test_each!(uprobes_give_the_events_and_values_that_ptrace_does {
    unoptimised("gcc -O0", HOT, true),
    with_endbr("gcc -O2 -fcf-protection", HOT, true),
    fixed_address("clang -O2 -no-pie", HOT, true),
    lld("clang -O1 -fuse-ld=lld", HOT, true),
    linked_statically("gcc -O3 -static", HOT, true),
    wild_pointers("gcc -O1", "engines/wild.c", true),
    // These have variables that are shown before they are set, or that hold random numbers.
    control_flow("gcc -O2", "engines/control.c", false),
    exceptions("g++ -O0", "engines/throws.cc", false),
    crash("gcc -O0", "engines/crash.c", false),
});

fn uprobes_give_the_events_and_values_that_ptrace_does(
    compiler: &str,
    source: &str,
    with_values: bool,
) {
    require!(has_uprobes(), NO_UPROBES);
    require!(installed("clang"), "clang is not installed");
    let scratch = Scratch::new();
    scratch.build(compiler, source, "program");
    let (reference_ran, reference) = comparable(&scratch, "ptrace");
    let (found_ran, found) = comparable(&scratch, "uprobe");
    assert_eq!(found_ran.status, reference_ran.status);
    assert_eq!(found_ran.stdout, reference_ran.stdout);
    assert!(reference.len() > 3);
    let place = |event: &Value| ["kind", "function", "line"].map(|key| event[key].to_string());
    for (found, reference) in found.iter().zip(&reference) {
        assert_eq!(place(found), place(reference));
        if with_values && reference["function"] != "main" {
            assert_eq!(found, reference);
        }
    }
    assert_eq!(found.len(), reference.len());
}

#[test]
fn the_programs_own_trap_is_reported_as_skipped_and_reaches_its_handler() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "engines/signals.c", "signals");
    let ran = scratch
        .stepdiff(&[
            "record",
            "-o",
            "trace",
            "--engine",
            "uprobe",
            "--",
            "./signals",
        ])
        .success();
    assert_eq!(ran.says("uprobes refuse traps").stdout, "undisturbed\n");
}

#[test]
fn a_debugger_keeps_its_breakpoint() {
    require!(has_uprobes() && installed("gdb"), NO_UPROBES);
    let scratch = Scratch::new();
    let breakpoint = format!(
        "dprintf echo.c:{},\"gdb saw %d\\n\", visits",
        marked_line("uprobe/echo.c", "visit")
    );
    let mut gdb = start_echo(
        &scratch,
        &[
            "gdb",
            "-nx",
            "-batch",
            "-ex",
            &breakpoint,
            "-ex",
            "run",
            "--args",
        ],
    );
    let pid = only_child(gdb.pid()).to_string();
    let tracer = scratch.stepdiff_ready(&[
        "record",
        "-o",
        "trace",
        "--function",
        "visit",
        "--pid",
        &pid,
    ]);
    std::io::Write::write_all(gdb.child.stdin.as_mut().unwrap(), b"vv").unwrap();
    let said = hang_up(gdb);
    assert!(
        said.contains("gdb saw 2") && said.contains("exited normally"),
        "{said}"
    );
    tracer.finish().success();
    let line = marked_line("uprobe/echo.c", "visit") - 1;
    assert_eq!(
        statements(&scratch, "trace")
            .iter()
            .filter(|event| event["line"] == line)
            .count(),
        2
    );
}

#[test]
fn a_vector_register_is_not_guessed() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build("gcc -O1", "engines/wild.c", "wild");
    scratch
        .stepdiff(&[
            "record",
            "-o",
            "trace",
            "--engine",
            "uprobe",
            "--probe",
            &point("engines/wild.c", "look"),
            "--",
            "./wild",
        ])
        .success();
    assert!(
        column(&statements(&scratch, "trace"), "real")
            .iter()
            .all(|value| value.parse::<f64>().is_err())
    );
}

test_each!(an_awkward_instruction_is_served_or_reported_and_never_harms {
    lock("lock"),
    rep("rep"),
    pushf("pushf"),
    syscall("syscall"),
    nop5("nop5"),
});

fn an_awkward_instruction_is_served_or_reported_and_never_harms(marker: &str) {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "uprobe/awkward.c", "awkward");
    let untraced = run(&mut scratch.command("./awkward", &[])).success().stdout;

    for vars in ["none", "flat"] {
        let probe = point("uprobe/awkward.c", marker);
        let ran = scratch.stepdiff(&[
            "record",
            "-o",
            "trace",
            "--engine",
            "uprobe",
            "--vars",
            vars,
            "--probe",
            &probe,
            "--",
            "./awkward",
        ]);
        assert_eq!(ran.stdout, untraced, "{marker}: {}", ran.stderr);
        let is_skipped = scratch.summary("trace")["skipped"] != json!({});
        assert_eq!(
            statements(&scratch, "trace").len(),
            if is_skipped { 0 } else { 20 },
            "{marker}, {vars}"
        );
        assert!(
            !is_skipped || ran.stderr.contains("uprobe"),
            "{}",
            ran.stderr
        );
        assert!(
            !is_skipped || marker == "pushf",
            "{marker}, {vars}: {}",
            ran.stderr
        );
    }
}

#[test]
fn awkward_instructions_do_no_harm_when_every_line_is_probed() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "uprobe/awkward.c", "awkward");
    let untraced = run(&mut scratch.command("./awkward", &[])).success().stdout;
    assert_eq!(
        scratch
            .stepdiff(&[
                "record",
                "-o",
                "trace",
                "--engine",
                "uprobe",
                "--",
                "./awkward"
            ])
            .stdout,
        untraced
    );
}

#[test]
fn threads_children_and_libraries_are_followed_also_in_pid_namespaces() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build("gcc -O1 -pthread", "engines/family.c", "family");
    let record = [
        STEPDIFF,
        "record",
        "-o",
        "trace",
        "--engine",
        "uprobe",
        "--function",
        "visit",
        "--",
    ];
    let unshare = ["unshare", "--pid", "--fork", "--mount-proc"];
    for words in [
        record.to_vec(),
        [&record[..], &unshare].concat(),
        [&unshare[..], &record, &unshare].concat(),
    ] {
        run(scratch.command(words[0], &words[1..]).arg("./family")).exits(7);
        let mut visits = statements(&scratch, "trace");
        visits.retain(|event| event["line"] == marked_line("engines/family.c", "visit"));
        assert_eq!(
            column(&visits, "number"),
            ["1", "2", "3", "4", "4", "4", "4", "5", "6"],
            "{words:?}"
        );
        assert_eq!(scratch.summary("trace")["gaps"], 0);
    }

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
    scratch
        .stepdiff(&[
            "record", "-o", "trace", "--engine", "uprobe", "--", "./host", "./one.so", "./two.so",
            "./one.so",
        ])
        .success();
    let at = |marker| {
        let is_there = |event: &Value| {
            event["function"] != "main" && event["line"] == marked_line("engines/plugin.c", marker)
        };
        statements(&scratch, "trace")
            .into_iter()
            .filter(is_there)
            .collect::<Vec<_>>()
    };
    assert_eq!(at("constructor").len(), 3);
    assert_eq!(column(&at("answer"), "number"), ["1", "2", "1"]);
}

#[test]
fn auto_takes_uprobes_for_a_running_process_and_says_so() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let mut echo = start_echo(&scratch, &[]);
    let tracer = attach(&scratch, echo.pid(), "visit");
    ask(&mut echo, "vvtf");
    hang_up(echo);
    tracer.finish().success().says("using uprobes");
    let visits = statements(&scratch, "trace");
    assert_eq!(column(&visits, "visits"), ["1", "2", "1", "3"]);
    assert_eq!(
        column(&visits, "untouched")[0],
        "\"from a page that nothing has read\""
    );
    let summary = scratch.summary("trace");
    assert_eq!(
        [
            &summary["engines"],
            &summary["processes"],
            &summary["threads"]
        ],
        [&json!(["uprobe"]), &json!(2), &json!(3)]
    );
}

#[test]
fn the_kernel_counts_a_semaphore_down_even_if_we_are_killed() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let mut echo = start_echo(&scratch, &[]);
    let script = "probe process.mark(\"byte\") { println($arg1) }";
    let tracer = scratch.stepdiff_ready(&[
        "--engine",
        "uprobe",
        "-x",
        &echo.pid().to_string(),
        "-e",
        script,
    ]);
    ask(&mut echo, "a");
    wait_until("the mark fires", || tracer.stdout_so_far() == "97\n");
    kill(back_of(tracer.pid()), Signal::SIGKILL).unwrap();
    tracer.finish();
    ask(&mut echo, "b");
    assert_eq!(hang_up(echo), "a 1\nb 0\n");
}

#[test]
fn two_tracers_share_a_semaphore() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let mut echo = start_echo(&scratch, &[]);
    let (pid, script) = (
        echo.pid().to_string(),
        "probe process.mark(\"byte\") { println($arg1) }",
    );
    let tracers =
        [(); 2].map(|()| scratch.stepdiff_ready(&["--engine", "uprobe", "-x", &pid, "-e", script]));
    for (tracer, (byte, seen)) in tracers.into_iter().zip([("a", "97\n"), ("b", "97\n98\n")]) {
        ask(&mut echo, byte);
        tracer.signal(Signal::SIGINT);
        assert_eq!(tracer.finish().success().stdout, seen);
    }
    ask(&mut echo, "c");
    assert!(hang_up(echo).ends_with("c 0\n"));
}

#[test]
fn a_process_under_another_tracer_is_traced_with_its_gaps_marked() {
    require!(has_uprobes() && installed("strace"), NO_UPROBES);
    let scratch = Scratch::new();
    let mut strace = start_echo(&scratch, &["strace", "-o", "/dev/null"]);
    let tracer = attach(&scratch, only_child(strace.pid()), "visit");
    ask(&mut strace, "vtf");
    hang_up(strace);
    tracer.finish().success().says("cannot be held");
    assert_eq!(
        column(&statements(&scratch, "trace"), "visits")[..2],
        ["1", "1"]
    );
    assert_eq!(scratch.summary("trace")["gaps"], 1);
}

#[test]
fn a_stalled_reader_loses_nothing_of_a_command_and_counts_what_it_loses_of_a_service() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let mut echo = start_echo(&scratch, &[]);
    let tracer = attach(&scratch, echo.pid(), "haul");
    kill(back_of(tracer.pid()), Signal::SIGSTOP).unwrap();
    ask(&mut echo, "m");
    kill(back_of(tracer.pid()), Signal::SIGCONT).unwrap();
    hang_up(echo);
    tracer.finish().success();
    let summary = scratch.summary("trace");
    let [events, lost] = ["events", "lost"].map(|key| summary[key].as_u64().unwrap());
    // The recorder also watches the function's entry and return, and those count among the lost hits.
    assert!(
        events < 30_000 && (30_000..=90_000).contains(&(events + lost)),
        "{summary}"
    );

    let words = [
        "record",
        "-o",
        "trace",
        "--engine",
        "uprobe",
        "--probe",
        &point("uprobe/echo.c", "haul"),
        "--",
        "./echo",
    ];
    let mut tracer =
        Running::start(scratch.command(STEPDIFF, &words).stdin(Stdio::piped())).until_ready();
    let back = back_of(tracer.pid());
    kill(back, Signal::SIGSTOP).unwrap();
    std::io::Write::write_all(tracer.child.stdin.as_mut().unwrap(), b"m").unwrap();
    let tasks = format!("/proc/{}/task", only_child(back.as_raw()));
    let is_held = |task: &std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("stat")).is_ok_and(|stat| stat.contains(") t "))
    };
    wait_until("both threads are held", || {
        std::fs::read_dir(&tasks)
            .unwrap()
            .flatten()
            .filter(is_held)
            .count()
            == 2
    });
    kill(back, Signal::SIGCONT).unwrap();
    hang_up(tracer);
    let summary = scratch.summary("trace");
    assert_eq!([&summary["events"], &summary["lost"]], [30_000, 0]);
}

#[test]
fn a_library_alone_is_probed_in_every_process_that_has_the_name() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let library = scratch.build(
        "gcc -O0 -shared -fPIC -DNUMBER=4",
        "engines/plugin.c",
        "private.so",
    );
    let names = [unique_name("a"), unique_name("b")];
    for name in &names {
        scratch.build("gcc", "engines/host.c", name);
    }
    let point = format!(
        "process(\"{}\").statement(\"answer@*:{}\")",
        library.display(),
        marked_line("engines/plugin.c", "answer")
    );
    for (guard, seen) in [
        (String::new(), &names[..]),
        (format!("if (execname() == \"{}\")", names[1]), &names[1..]),
    ] {
        let script = format!("probe {point} {{ {guard} println(execname(), \" \", $number) }}");
        let tracer = scratch.stepdiff_ready(&["-e", &script]);
        for name in &names {
            scratch.shell(&format!("./{name} ./private.so"));
        }
        tracer.signal(Signal::SIGINT);
        let ran = tracer.finish().success();
        assert_eq!(
            ran.stdout,
            seen.iter()
                .map(|name| format!("{name} 4\n"))
                .collect::<String>()
        );
        assert_eq!(
            ran.stderr.contains("in every process called"),
            !guard.is_empty()
        );
    }
}

#[test]
fn without_privileges_uprobes_are_refused_and_doctor_gives_the_remedy() {
    require!(
        support::is_root(),
        "only root can try both with and without privileges"
    );
    let scratch = Scratch::new();
    run(scratch.unprivileged().args([
        "record",
        "-o",
        "trace",
        "--engine",
        "uprobe",
        "--allow-empty",
        "--",
        "true",
    ]))
    .exits(125)
    .says("CAP_BPF");
    let report = run(scratch.unprivileged().arg("doctor")).success().stdout;
    let line = |subject| {
        report
            .lines()
            .find(|line| line.starts_with(subject))
            .unwrap()
    };
    assert!(
        line("engine ptrace").contains("  available")
            && line("engine rewrite").contains("  available"),
        "{report}"
    );
    assert!(
        line("engine uprobe").contains("not available: uprobes need root, or CAP_BPF"),
        "{report}"
    );
    assert!(
        line("wait by name, with fanotify").contains("CAP_SYS_ADMIN"),
        "{report}"
    );
}
