//! Under uprobes, programs that do awkward things come to no harm and lose no event in silence.

use crate::safety::{ask, status_field};
use crate::support::{
    NO_UPROBES, Ran, Running, STEPDIFF, Scratch, has_uprobes, installed, marked_line, run,
    wait_until,
};
use crate::{require, test_each};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::process::Stdio;

const RECORD: [&str; 5] = ["record", "-o", "trace", "--engine", "uprobe"];

fn record(scratch: &Scratch, words: &[&str]) -> Ran {
    scratch.stepdiff(&[&RECORD, words].concat())
}

fn gaps(scratch: &Scratch) -> u64 {
    scratch.summary("trace")["gaps"].as_u64().unwrap()
}

fn hits_at(scratch: &Scratch, source: &str, marker: &str) -> usize {
    let line = marked_line(source, marker);
    let mut events = scratch.events("trace");
    events.retain(|event| event["kind"] == "statement" && event["line"] == line);
    events.len()
}

test_each!(changed_code_runs_on_and_leaves_a_gap {
    dropped("drop", "dropped pages"),
    moved("move", "moved to anonymous memory"),
    read_again("reread", "moved to anonymous memory"),
    copied("copy", "runs a copy"),
    copied_to_a_memory_file("memfd", "runs a copy"),
});

fn changed_code_runs_on_and_leaves_a_gap(how: &str, warning: &str) {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "uprobe/moves.c", "moves");
    let ran = record(&scratch, &["--", "./moves", how]);
    assert_eq!(ran.success().says(warning).stdout, "100\n");
    assert_eq!(gaps(&scratch), 1);
}

#[test]
fn a_loss_just_before_an_exec_leaves_a_gap() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "uprobe/moves.c", "moves");
    let ran = record(&scratch, &["--", "./moves", "drop", "exec"]);
    ran.success().says("dropped pages");
    assert_eq!(gaps(&scratch), 1);
}

/// Starts `moves.c`, which then waits before it changes its code.
fn start_waiting(scratch: &Scratch, how: &str) -> Running {
    scratch.build("gcc -O0", "uprobe/moves.c", "moves");
    let mut command = scratch.command("./moves", &[how, "wait"]);
    Running::start(command.stdin(Stdio::piped())).until_ready()
}

fn let_finish(mut process: Running) {
    drop(process.child.stdin.take());
    assert_eq!(process.finish().success().stdout, "changed\n100\n");
}

fn attach(scratch: &Scratch, process: &Running) -> Running {
    let pid = process.pid().to_string();
    scratch.stepdiff_ready(&[&RECORD[..], &["--function", "odd", "--pid", &pid]].concat())
}

#[test]
fn dropped_pages_get_their_traps_back() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let mut process = start_waiting(&scratch, "drop");
    let tracer = attach(&scratch, &process);
    // A page with a trap is a private copy, and a dropped one is the file's again.
    let smaps = format!("/proc/{}/smaps", process.pid());
    let text_has_traps = || {
        let smaps = std::fs::read_to_string(&smaps).unwrap();
        let mut text = smaps.lines().skip_while(|line| !line.contains(" r-xp "));
        let copied = text.find(|line| line.starts_with("Anonymous:")).unwrap();
        !copied.ends_with(" 0 kB")
    };
    assert!(text_has_traps());
    ask(&mut process, "x");
    wait_until("the traps are back", text_has_traps);
    let_finish(process);
    tracer.finish().success().says("dropped pages");
    assert_eq!(hits_at(&scratch, "uprobe/moves.c", "odd"), 10);
}

test_each!(copied_traps_are_removed_before_leaving {
    moved("move"),
    copied("copy"),
});

fn copied_traps_are_removed_before_leaving(how: &str) {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let mut process = start_waiting(&scratch, how);
    let tracer = attach(&scratch, &process);
    ask(&mut process, "x");
    tracer.signal(Signal::SIGINT);
    tracer.finish().success();
    let_finish(process);
}

#[test]
fn attaching_to_moved_code_says_why_nothing_is_traced() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let mut process = start_waiting(&scratch, "move");
    ask(&mut process, "x");
    let tracer = attach(&scratch, &process);
    let_finish(process);
    tracer.finish().says("moved to anonymous memory");
}

#[test]
fn auto_does_not_take_uprobes_for_moved_code() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let mut process = start_waiting(&scratch, "move");
    ask(&mut process, "x");
    let pid = process.pid().to_string();
    let tracer = scratch.stepdiff_ready(&["record", "-o", "trace", "--pid", &pid]);
    let_finish(process);
    tracer.finish().success().says("using the rewrite engine");
    assert_eq!(hits_at(&scratch, "uprobe/moves.c", "odd"), 10);
}

#[test]
fn leaving_does_not_wait_for_ever_for_the_holder() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let process = start_waiting(&scratch, "none");
    let tracer = attach(&scratch, &process);
    let holder = status_field(process.pid(), "TracerPid:").unwrap();
    let holder: i32 = holder.parse().unwrap();
    assert!(holder > 0);
    kill(Pid::from_raw(holder), Signal::SIGSTOP).unwrap();
    tracer.signal(Signal::SIGINT);
    tracer.finish().success();
    let_finish(process);
}

#[test]
fn an_instruction_that_was_patched_gets_no_uprobe() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "uprobe/patched.c", "patched");
    let mut command = scratch.command("./patched", &[]);
    let mut process = Running::start(command.stdin(Stdio::piped())).until_ready();
    let pid = process.pid().to_string();
    let tracer = scratch.stepdiff_ready(&[&RECORD[..], &["--pid", &pid]].concat());
    drop(process.child.stdin.take());
    assert_eq!(process.finish().success().stdout, "7\n");
    tracer.finish().success();
    // It is served at the instruction before, or else counted.
    let is_skipped = scratch.summary("trace")["skipped"] != serde_json::json!({});
    let hits = hits_at(&scratch, "uprobe/patched.c", "patched");
    assert_eq!(hits, usize::from(!is_skipped));
    assert_eq!(hits_at(&scratch, "uprobe/patched.c", "after"), 1);
}

#[test]
fn a_site_on_a_text_relocation_is_served() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let compiler = "gcc -O0 -shared -fno-pic -mcmodel=large -DNUMBER=5";
    scratch.build(compiler, "engines/plugin.c", "plugin.so");
    scratch.build("gcc", "engines/host.c", "host");
    let mut command = scratch.command(STEPDIFF, &RECORD);
    // Preloaded, so that it is relocated before it is armed, whatever the C library.
    let words = ["--function", "start", "--", "env", "LD_PRELOAD=./plugin.so"];
    let ran = run(command.args(words).args(["./host", "./plugin.so"]));
    assert_eq!(ran.success().stdout, "5\n");
    assert_eq!(hits_at(&scratch, "engines/plugin.c", "constructor"), 1);
}

test_each!(leak_sanitizer_works {
    address("gcc -fsanitize=address"),
    leak("gcc -fsanitize=leak"),
    linked_in("gcc -fsanitize=address -static-libasan"),
});

fn leak_sanitizer_works(compiler: &str) {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build(compiler, "uprobe/moves.c", "program");
    let ran = record(&scratch, &["--function", "odd", "--", "./program", "none"]);
    assert_eq!(ran.success().stdout, "100\n");
    assert_eq!(hits_at(&scratch, "uprobe/moves.c", "odd"), 10);
}

#[test]
fn leak_sanitizer_works_in_a_process_that_is_only_followed() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build("gcc -fsanitize=address", "uprobe/moves.c", "checked");
    scratch.build("gcc", "uprobe/moves.c", "wanted");
    let line = "./checked none && ./wanted none";
    let ran = record(&scratch, &["--name", "wanted", "--", "sh", "-c", line]);
    assert_eq!(ran.success().stdout, "100\n100\n");
}

test_each!(a_program_can_trace_its_own_child {
    dynamic("gcc"),
    linked_statically("gcc -static"),
});

fn a_program_can_trace_its_own_child(compiler: &str) {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build(compiler, "uprobe/traces_child.c", "program");
    let ran = record(&scratch, &["--function", "main", "--", "./program"]);
    assert_eq!(ran.success().stdout, "stopped\n");
    assert_eq!(hits_at(&scratch, "uprobe/traces_child.c", "verdict"), 1);
}

test_each!(a_semaphore_is_raised_whatever_the_linker {
    lld("gcc -fuse-ld=lld", "ld.lld"),
    lld_static("gcc -fuse-ld=lld -static", "ld.lld"),
    mold("gcc -fuse-ld=mold", "mold"),
});

fn a_semaphore_is_raised_whatever_the_linker(compiler: &str, linker: &str) {
    require!(has_uprobes(), NO_UPROBES);
    require!(installed(linker), "the linker is not installed");
    let scratch = Scratch::new();
    scratch.build(compiler, "uprobe/guarded_mark.c", "program");
    let ran = record(
        &scratch,
        &["--probe", r#"process.mark("fired")"#, "--", "./program"],
    );
    assert_eq!(ran.success().stdout, "1\n");
    assert_eq!(scratch.summary("trace")["events"], 1);
}

#[test]
fn a_semaphore_is_raised_at_each_load_of_a_library_from_lld() {
    require!(has_uprobes(), NO_UPROBES);
    require!(installed("ld.lld"), "lld is not installed");
    let scratch = Scratch::new();
    let compiler = "gcc -fuse-ld=lld -shared -fPIC -DLIBRARY";
    let library = scratch.build(compiler, "uprobe/guarded_mark.c", "marks.so");
    scratch.build("gcc", "engines/host.c", "host");
    let point = format!(r#"process("{}").mark("fired")"#, library.display());
    let script = format!("probe {point} {{ println($arg1) }}");
    let command = "./host ./marks.so ./marks.so ./marks.so";
    let words = [
        "--engine", "uprobe", "-o", "out", "-c", command, "-e", &script,
    ];
    scratch.stepdiff(&words).success();
    let printed = std::fs::read_to_string(scratch.path("out")).unwrap();
    assert_eq!(printed, "1\n1\n1\n");
}

test_each!(a_file_is_free_once_it_has_been_used {
    program_is_unmounted("cp host m/ && m/host && umount m"),
    program_is_replaced("for i in 1 2 3 4; do cp host m/ && m/host && rm m/host || exit; done"),
    library_is_unmounted("cp plugin.so m/ && ./unmounts"),
});

fn a_file_is_free_once_it_has_been_used(line: &str) {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let host = scratch.build("gcc", "engines/host.c", "host");
    scratch.build("gcc", "uprobe/unmounts.c", "unmounts");
    scratch.build(
        "gcc -shared -fPIC -DNUMBER=1",
        "engines/plugin.c",
        "plugin.so",
    );
    // There is room for one copy of the program, and not for two.
    let size = host.metadata().unwrap().len() * 3 / 2;
    let line = format!("mkdir m && mount -t tmpfs -o size={size} none m && {line}");
    let mut command = scratch.command("unshare", &["--mount", STEPDIFF]);
    run(command.args(RECORD).args(["--", "sh", "-c", &line])).success();
    assert!(scratch.summary("trace")["events"].as_u64() > Some(0));
}

#[test]
fn running_out_of_descriptors_is_named_and_leaves_gaps() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build("gcc", "uprobe/crowd.c", "crowd");
    let mut command = scratch.command("prlimit", &["--nofile=80", STEPDIFF]);
    let ran = run(command.args(RECORD).args(["--", "./crowd"]));
    ran.success().says("limit on open files");
    let hits = hits_at(&scratch, "uprobe/crowd.c", "child") as u64;
    assert!(hits > 0 && hits + gaps(&scratch) >= 60, "{hits} hits");
}
