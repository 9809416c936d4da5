//! System calls that the rewrite engine logs without a stop. The ptrace engine, which stops at each, is the oracle.

use crate::support::{Running, STEPDIFF, Scratch, run, wait_until};
use crate::{require, test_each};
use nix::sys::signal::Signal;
use serde_json::Value;
use std::collections::BTreeMap;

const NO_DISPATCH: &str = "ptrace can dispatch system calls only from Linux 6.4 on";

fn has_dispatch() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers = release
        .split(['.', '-'])
        .map(|it| it.parse::<u32>().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(6), Some(4))
}

/// The events of each thread, without what is new in each run, and how often a call has stopped a thread.
fn record(scratch: &Scratch, engine: &str, way: &str) -> (Vec<Vec<Value>>, usize) {
    let args = [
        "record",
        "-o",
        "t",
        "--engine",
        engine,
        "--vars",
        "none",
        "--function",
        "one_round",
        "--",
        "./calls",
        way,
    ];
    let mut command = scratch.command(STEPDIFF, &args);
    let ran = run(command.env(
        "STEPDIFF_LOG",
        "stepdiff::attach::supervisor::syscalls=trace",
    ))
    .success();
    assert_eq!(
        ran.stdout,
        run(&mut scratch.command("./calls", &[way]))
            .success()
            .stdout
    );
    let mut by_thread: BTreeMap<u64, Vec<Value>> = BTreeMap::new();
    for mut event in scratch.events("t") {
        if event["kind"] == "statement" || event["kind"] == "input" && event["call"] != "wait" {
            let tid = event["tid"].as_u64().unwrap();
            event
                .as_object_mut()
                .unwrap()
                .retain(|key, _| !["n", "pid", "tid", "time_ns"].contains(&key.as_str()));
            by_thread.entry(tid).or_default().push(event);
        }
    }
    (
        by_thread.into_values().collect(),
        ran.stderr.matches("enters a call").count(),
    )
}

fn logged_calls_give_the_same_trace(compiler: &str, way: &str) {
    require!(has_dispatch(), NO_DISPATCH);
    let scratch = Scratch::new();
    scratch.build(compiler, "engines/calls.c", "calls");
    let (expected, all_calls) = record(&scratch, "ptrace", way);
    let (events, stopped_calls) = record(&scratch, "rewrite", way);
    assert_eq!(events.len(), expected.len());
    for (events, expected) in events.iter().zip(&expected) {
        for (event, expected) in events.iter().zip(expected) {
            assert_eq!(event, expected);
        }
        assert_eq!(events.len(), expected.len());
    }
    // A program that dispatches its own calls keeps that to itself.
    let are_logged = stopped_calls < all_calls / 2;
    assert_eq!(
        are_logged,
        way != "dispatch",
        "{stopped_calls} of {all_calls} calls have stopped"
    );
}

test_each!(logged_calls_give_the_same_trace {
    files("gcc -O1 -pthread", "files"),
});

mod oracles {
    use super::*;

    test_each!(logged_calls_give_the_same_trace {
        threads("gcc -O1 -pthread", "threads"),
        signals("gcc -O1 -pthread", "signals"),
        blocked("gcc -O1 -pthread", "blocked"),
        ignored("gcc -O1 -pthread", "ignored"),
        dispatch("gcc -O1 -pthread", "dispatch"),
        fork("gcc -O1 -pthread", "fork"),
        output("gcc -O1 -pthread", "output"),
        musl("musl-gcc -O1 -static", "threads"),
    });
}

fn a_process_that_logs_its_calls_is_left_unharmed(signal: Signal) {
    require!(has_dispatch(), NO_DISPATCH);
    let scratch = Scratch::new();
    scratch.build("gcc -O1 -pthread", "engines/calls.c", "calls");
    let target = Running::start(&mut scratch.command("./calls", &["until"])).until_ready();
    let pid = target.pid().to_string();
    let proc_file = |name: &str| std::fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap();
    let mappings = proc_file("maps");
    for _ in 0..4 {
        let args = [
            "record", "-o", "t", "--engine", "rewrite", "--inputs", "on", "--pid", &pid,
        ];
        let recorder = Running::start(
            scratch
                .command(STEPDIFF, &args)
                .env("STEPDIFF_LOG", "debug"),
        )
        .until_stderr("a call that was dispatched", |said| {
            said.contains("Signal(31)")
        });
        recorder.signal(signal);
        drop(recorder.finish());
        wait_until("the detach", || {
            proc_file("status").contains("TracerPid:\t0")
        });
        assert_eq!(proc_file("maps"), mappings);
    }
    scratch.write("stop", "");
    target.finish().success();
}

test_each!(a_process_that_logs_its_calls_is_left_unharmed {
    interrupted(Signal::SIGINT),
    killed(Signal::SIGKILL),
});
