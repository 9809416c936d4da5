//! Probes in the kernel. Each is kept to processes of the test, by a target or by a unique name.

use super::shop;
use crate::require;
use crate::support::{STEPDIFF, Scratch, has_fanotify, run, unique_name};
use nix::sys::signal::Signal;
use std::path::Path;

pub const NO_TRACEPOINTS: &str = "tracepoints need root, and a kernel with BTF";

pub fn has_tracepoints() -> bool {
    has_fanotify() && Path::new("/sys/kernel/btf/vmlinux").exists()
}

#[test]
fn a_packet_is_dumped_and_its_log_is_read() {
    require!(has_tracepoints(), NO_TRACEPOINTS);
    let scratch = Scratch::new();
    scratch.build("gcc", "scripts/datagram.c", "datagram");
    scratch.write("packets.d", "#define BYTES 64\n\
        sdt:::net_* /probename == \"net_dev_start_xmit\"/ { trace(timestamp); tracemem(((struct sk_buff *)arg0)->data, BYTES); }\n");
    run(&mut scratch.command(
        "unshare",
        &[
            "--net",
            STEPDIFF,
            "dtrace",
            "-Cs",
            "packets.d",
            "-c",
            "./datagram",
            "-o",
            "log",
        ],
    ))
    .success();
    let shown = scratch
        .stepdiff(&[
            "show",
            "--sort",
            "--color=always",
            "--highlight",
            "a datagram=red",
            "log",
        ])
        .success()
        .stdout;
    assert!(
        shown.contains("net_dev_start_xmit")
            && shown.contains("7f 00 00 01")
            && shown.contains("\x1b[31ma datagram"),
        "{shown}"
    );
}

#[test]
fn without_a_target_the_kernel_tests_the_name() {
    require!(has_tracepoints(), NO_TRACEPOINTS);
    let scratch = shop("gcc -O0");
    let name = unique_name("shop");
    std::fs::rename(scratch.path("shop"), scratch.path(&name)).unwrap();
    let program = format!(
        r#"syscall::close:entry /execname == "{name}" && arg0 == 1234/ {{ @ = count(); }} END {{ printa("%@d\n", @); }}"#
    );
    let tracer = scratch.stepdiff_ready(&["dtrace", "-v", "-n", &program, "-o", "log"]);
    scratch.shell(&format!("./{name} && ./{name}"));
    tracer.signal(Signal::SIGINT);
    tracer
        .finish()
        .success()
        .says("1 test the pid or the name there");
    let log = std::fs::read_to_string(scratch.path("log")).unwrap();
    assert_eq!(log.split_whitespace().last(), Some("2"), "{log}");
}

#[test]
fn a_read_that_was_not_foreseen_is_an_error() {
    require!(has_tracepoints(), NO_TRACEPOINTS);
    let script = r#"global task
        probe kernel.trace("sched_process_exec") { task = $p }
        probe kernel.trace("sched_process_exit") { println(task_execname(task)) }"#;
    let ran = Scratch::new()
        .stepdiff(&["-e", script, "-c", "true"])
        .exits(1)
        .says("read fault");
    assert_eq!(ran.stdout, "");
}

#[test]
fn tracepoints_are_recorded_between_the_hits() {
    require!(has_tracepoints(), NO_TRACEPOINTS);
    let scratch = shop("gcc -O0");
    let probes = [
        "--probe",
        r#"process.function("fill").call"#,
        "--probe",
        r#"process.function("show").call"#,
        "--probe",
        r#"kernel.trace("sys_exit")"#,
        "--probe",
        r#"kernel.trace("sched_process_exit")"#,
    ];
    scratch
        .stepdiff(&[&["record", "-o", "trace"], &probes[..], &["--", "./shop"]].concat())
        .success();
    let mut events = scratch.events("trace");
    events.retain(|event| event["kind"] != "input");
    let start = events
        .iter()
        .position(|event| event["kind"] == "call")
        .unwrap();
    let kinds: Vec<_> = events[start..]
        .iter()
        .map(|event| event["kind"].as_str().unwrap())
        .collect();
    // `mmap` and `mprotect` come between the two calls, and `close` and the exit after them.
    assert_eq!(
        kinds,
        [
            "call",
            "tracepoint",
            "tracepoint",
            "call",
            "tracepoint",
            "tracepoint"
        ]
    );
    assert_eq!(events[start + 4]["arguments"]["ret"], "-9");
    let shown = scratch.stepdiff(&["show", "trace"]).success().stdout;
    assert!(
        shown.contains("tracepoint raw_syscalls:sys_exit regs=0x"),
        "{shown}"
    );
}

#[test]
fn the_kernel_counts_what_ptrace_does() {
    require!(has_tracepoints(), NO_TRACEPOINTS);
    let scratch = shop("gcc -O0");
    let script = r#"global calls, sizes
        probe syscall.close, syscall.exit, syscall.wait4.return { calls[name]++; sizes <<< 3 }
        probe end { foreach (name+ in calls) println(name, " ", calls[name]); @prints(sizes) }"#;
    let program = "syscall::close:, syscall::exit:entry { @[probefunc, probename] = count(); }";
    for words in [&["-ve", script][..], &["dtrace", "-qvn", program]] {
        let under = |engine| {
            scratch
                .stepdiff(&[words, &["--engine", engine, "-c", "./shop together"]].concat())
                .success()
        };
        let counted = under("auto").says("only count there").stdout;
        assert!(counted.contains("exit"), "{counted}");
        assert_eq!(counted, under("ptrace").stdout);
    }
}
