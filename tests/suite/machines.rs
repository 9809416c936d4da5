//! Machines that are set up in other ways than ours: old kernels, security policies and containers.
//! Where the real thing needs another kernel, a seccomp filter gives the same answers.

use crate::support::{Ran, Running, STEPDIFF, Scratch, is_root, run};
use crate::{require, test_each};
use std::process::Stdio;

fn build() -> Scratch {
    let scratch = Scratch::new();
    scratch.build("gcc", "machines/filter.c", "filter");
    scratch.build("gcc -O0 -pthread", "failures/awkward.c", "awkward");
    scratch
}

fn record_under(scratch: &Scratch, rule: &str, engine: &str) -> Ran {
    let arguments = [
        rule,
        STEPDIFF,
        "record",
        "-o",
        "trace",
        "--engine",
        engine,
        "--",
        "./awkward",
        "works",
    ];
    run(&mut scratch.command("./filter", &arguments))
}

fn ran_to_its_end(scratch: &Scratch) -> bool {
    let events = scratch.events("trace");
    events
        .iter()
        .any(|event| event["function"] == "never_called_before")
}

test_each!(tracing_works_with {
    a_kernel_before_5_3("no-syscall-info"),
    a_kernel_that_refuses_forced_writes("no-forced-writes"),
    a_policy_without_execmem("no-execmem"),
});

fn tracing_works_with(rule: &str) {
    let scratch = build();
    for engine in ["ptrace", "rewrite"] {
        assert_eq!(
            record_under(&scratch, rule, engine).success().stdout,
            "finished\n"
        );
        assert!(ran_to_its_end(&scratch), "{engine}");
    }
}

#[test]
fn a_policy_that_forbids_all_new_code_is_named() {
    let scratch = build();
    let ran = record_under(&scratch, "no-new-code", "rewrite");
    assert_eq!(ran.exits(125).says("execmem").stdout, "finished\n");
}

#[test]
fn a_process_with_another_filter_than_ours_is_refused_and_unharmed() {
    let scratch = build();
    let mut command = scratch.command("./filter", &["kill-at-mmap", "./awkward", "works"]);
    let program = Running::start(command.stdin(Stdio::piped())).until_ready();
    let pid = program.pid().to_string();
    let arguments = [
        "harmless", STEPDIFF, "record", "-o", "trace", "--engine", "rewrite", "--pid", &pid,
    ];
    run(&mut scratch.command("./filter", &arguments))
        .exits(125)
        .says("seccomp filter");
    assert_eq!(program.finish().success().stdout, "finished\n");
}

#[test]
fn a_process_under_the_filter_that_we_inherit_too_is_traced() {
    let scratch = build();
    let script = format!(
        "mkfifo input said
         ./awkward works <input 2>/dev/null & program=$!
         exec 3>input
         until [ /proc/$program/exe -ef awkward ]; do sleep 0.01; done
         {STEPDIFF} record -o trace --engine rewrite --pid $program 2>said 3>&- &
         exec 4<said; read -r ready <&4
         exec 3>&-; cat <&4; wait"
    );
    let ran = run(&mut scratch.command("./filter", &["harmless", "bash", "-ec", &script]));
    assert!(ran.success().stdout.contains("finished\n"));
    assert!(ran_to_its_end(&scratch));
}

#[test]
fn signals_reach_a_process_that_hidepid_hides_from_us() {
    require!(is_root(), "it mounts a /proc of its own");
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "machines/hidden.c", "hidden");
    // This copies stepdiff to where `nobody` can reach it.
    scratch.unprivileged();
    let script = "mount -t proc -o hidepid=2 proc /proc
                  setpriv --reuid 65534 --regid 65534 --clear-groups ./stepdiff record -o trace -- ./hidden
                  exit $?";
    let ran = run(&mut scratch.command("unshare", &["-pfm", "--kill-child", "bash", "-c", script]));
    assert_eq!(ran.exits(128 + libc::SIGTERM).stdout, "handled\n");
}

#[test]
fn the_proc_of_another_pid_namespace_is_refused() {
    require!(is_root(), "it makes pid namespaces");
    let scratch = build();
    // The outer namespace keeps every other process out of reach, should the refusal fail.
    let outer = ["-pf", "--kill-child", "--mount-proc", "unshare", "-pf"];
    let recording = [
        STEPDIFF,
        "record",
        "-o",
        "trace",
        "--",
        "./awkward",
        "works",
    ];
    let ran = run(&mut scratch.command("unshare", &[&outer[..], &recording].concat()));
    assert_eq!(ran.exits(125).says("another pid namespace").stdout, "");
}

/// As on overlayfs before Linux 6.8, where the two numbers differ for one and the same file.
#[test]
fn a_file_is_recognised_by_its_contents_when_its_inode_differs() {
    require!(
        is_root(),
        "it runs as another user, who cannot follow /proc/PID/map_files"
    );
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -shared -fPIC", "patches/work.c", "libwork.so");
    scratch.build("gcc -O0 -pthread", "patches/changes.c", "changes");
    let mut stepdiff = scratch.unprivileged();
    let as_nobody = [
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "./changes",
        "move-and-wait",
    ];
    let program =
        Running::start(scratch.command("setpriv", &as_nobody).stdin(Stdio::piped())).until_ready();
    scratch.shell("cp libwork.so same; mv same libwork.so");
    let pid = program.pid().to_string();
    stepdiff.args(["record", "-o", "trace", "--function", "work", "--pid", &pid]);
    let tracer = Running::start(&mut stepdiff).until_ready();
    program.finish().success();
    tracer.finish().success();
    assert!(
        scratch
            .events("trace")
            .iter()
            .any(|event| event["function"] == "work")
    );
}

test_each!(a_call_with_a_time_out_ends_as_it_does_untraced {
    sendfile("sendfile", "EAGAIN"),
    splice("splice", "EAGAIN"),
    preadv2("preadv2", "EAGAIN"),
    pwritev2("pwritev2", "EAGAIN"),
    connect("connect", "EINPROGRESS"),
});

fn a_call_with_a_time_out_ends_as_it_does_untraced(call: &str, error: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "machines/timeouts.c", "timeouts");
    let ran = scratch.stepdiff(&["record", "-o", "trace", "--", "./timeouts", call]);
    assert_eq!(ran.success().stdout.trim(), error);
}
