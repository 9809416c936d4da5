//! The target is spared when stepdiff is signalled, runs out of something, or cannot stop a thread.

use crate::support::{Running, STEPDIFF, Scratch, run};
use crate::{require, test_each};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

const LARGE_LIBRARY: &str = "/usr/lib/x86_64-linux-gnu/libpython3.11d.so.1.0";

fn build() -> Scratch {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -pthread", "failures/awkward.c", "awkward");
    scratch
}

fn recording(scratch: &Scratch, engine: &str, arguments: &[&str]) -> Command {
    let flags = [
        "record",
        "-o",
        "trace",
        "--engine",
        engine,
        "--",
        "./awkward",
    ];
    let mut command = scratch.command(STEPDIFF, &[&flags, arguments].concat());
    command.stdin(Stdio::piped());
    command
}

/// The process that traces, which is the only child of the one that was started.
fn back_process(front: &Running) -> i32 {
    let children = format!("/proc/{0}/task/{0}/children", front.pid());
    std::fs::read_to_string(children)
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

test_each!(any_signal_that_can_be_caught_lets_the_target_go { ptrace("ptrace"), rewrite("rewrite") });

fn any_signal_that_can_be_caught_lets_the_target_go(engine: &str) {
    let scratch = build();
    for signal in [
        Signal::SIGQUIT,
        Signal::SIGXCPU,
        Signal::SIGUSR1,
        Signal::SIGABRT,
    ] {
        let mut command = scratch.command("./awkward", &["works"]);
        let program = Running::start(command.stdin(Stdio::piped())).until_ready();
        let pid = program.pid().to_string();
        let tracer =
            scratch.stepdiff_ready(&["record", "-o", "trace", "--engine", engine, "--pid", &pid]);
        kill(Pid::from_raw(back_process(&tracer)), signal).unwrap();
        tracer.finish().success();
        assert_eq!(program.finish().success().stdout, "finished\n", "{signal}");
        assert_eq!(scratch.summary("trace")["complete"], true, "{signal}");
    }
}

test_each!(running_out_of_memory_spares_the_target { ptrace("ptrace"), rewrite("rewrite") });

fn running_out_of_memory_spares_the_target(engine: &str) {
    require!(
        std::path::Path::new(LARGE_LIBRARY).exists(),
        "it needs libpython3.11-dbg"
    );
    let scratch = build();
    let mut command = recording(&scratch, engine, &["works", LARGE_LIBRARY]);
    let tracer = Running::start(&mut command).until_ready();
    // Less than it has already, so that it gets no more memory at all.
    let back = back_process(&tracer).to_string();
    run(&mut scratch.command("prlimit", &["--pid", &back, "--data=1000000"])).success();
    assert_eq!(tracer.finish().says("memory").stdout, "finished\n");
}

test_each!(children_are_let_go_when_descriptors_run_out { ptrace("ptrace"), rewrite("rewrite") });

fn children_are_let_go_when_descriptors_run_out(engine: &str) {
    let scratch = build();
    let line = format!(
        "ulimit -n 64; {STEPDIFF} record -o trace --engine {engine} -- ./awkward many-children"
    );
    let ran = scratch.shell(&line).says("limit on open files");
    assert_eq!(ran.stdout, "finished\n");
    let events = scratch.events("trace");
    assert!(
        events
            .iter()
            .any(|event| event["function"] == "never_called_before")
    );
}

#[test]
fn ctrl_c_ends_a_program_with_many_threads() {
    let scratch = build();
    // Threads die while others are being let go, in an order that differs each time.
    for _ in 0..4 {
        let mut command = recording(&scratch, "rewrite", &["many-threads"]);
        let tracer = Running::start(command.process_group(0)).until_ready();
        killpg(Pid::from_raw(tracer.pid()), Signal::SIGINT).unwrap();
        tracer.finish().exits(130);
        assert_eq!(scratch.summary("trace")["complete"], true);
    }
}

#[test]
fn a_thread_that_cannot_stop_does_not_keep_us_from_leaving() {
    let scratch = build();
    let mut tracer = Running::start(&mut recording(&scratch, "rewrite", &["vfork"])).until_ready();
    let keeps_child_waiting = tracer.child.stdin.take();
    tracer.signal(Signal::SIGTERM);
    tracer.exit_status();
    assert_eq!(scratch.summary("trace")["complete"], true);
    drop(keeps_child_waiting);
    assert_eq!(tracer.finish().stdout, "finished\n");
}
