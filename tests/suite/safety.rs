//! A live daemon comes to no harm. `soak.rs` tries the same at random moments.

use crate::require;
use crate::support::{NO_UPROBES, has_uprobes};
use crate::support::{Running, Scratch, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

/// Writes the bytes to a process that answers each with a line, and waits for those.
pub fn ask(process: &mut Running, bytes: &str) {
    let wanted = process.stdout_so_far().lines().count() + bytes.len();
    process
        .child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(bytes.as_bytes())
        .unwrap();
    wait_until("it answers", || {
        assert_eq!(process.child.try_wait().unwrap(), None, "it has died");
        process.stdout_so_far().lines().count() == wanted
    });
}

pub fn status_field(pid: i32, field: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(
        status
            .lines()
            .find_map(|line| line.strip_prefix(field))?
            .trim()
            .to_owned(),
    )
}

/// A process's one child.
pub fn back_of(front: i32) -> Pid {
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let children: Vec<i32> = pids
        .filter(|&pid| status_field(pid, "PPid:") == Some(front.to_string()))
        .collect();
    assert_eq!(children.len(), 1);
    Pid::from_raw(children[0])
}

fn start_daemon(scratch: &Scratch) -> Running {
    scratch.build("gcc -O2 -pthread", "safety/daemon.c", "daemon");
    Running::start(scratch.command("./daemon", &[]).stdin(Stdio::piped())).until_ready()
}

fn attach(scratch: &Scratch, engine: &str, daemon: &Running) -> Running {
    scratch.stepdiff_ready(&[
        "record",
        "-o",
        "trace",
        "--engine",
        engine,
        "--pid",
        &daemon.pid().to_string(),
    ])
}

fn soak(engine: &str) {
    let scratch = Scratch::new();
    let mut daemon = start_daemon(&scratch);
    for (round, signal) in (0..6).zip(
        [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL]
            .into_iter()
            .cycle(),
    ) {
        let tracer = attach(&scratch, engine, &daemon);
        std::thread::sleep(Duration::from_millis(7 * round));
        tracer.signal(signal);
        tracer
            .finish()
            .exits(if signal == Signal::SIGKILL { 137 } else { 0 });
        assert_eq!(status_field(daemon.pid(), "TracerPid:").unwrap(), "0");
        ask(&mut daemon, "?");
    }
    drop(daemon.child.stdin.take());
    daemon.finish().success();
}

#[test]
fn a_daemon_survives_the_ptrace_engine() {
    soak("ptrace");
}

#[test]
fn a_daemon_survives_the_rewrite_engine() {
    soak("rewrite");
}

#[test]
fn a_daemon_survives_the_uprobe_engine() {
    require!(has_uprobes(), NO_UPROBES);
    soak("uprobe");
}

#[test]
fn under_uprobes_a_daemon_outlives_every_process_of_ours() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    let mut daemon = start_daemon(&scratch);
    for round in 0..4 {
        let tracer = attach(&scratch, "uprobe", &daemon);
        let holder = Pid::from_raw(
            status_field(daemon.pid(), "TracerPid:")
                .unwrap()
                .parse()
                .unwrap(),
        );
        assert!(holder.as_raw() > 0);
        let back = back_of(tracer.pid());
        if round == 0 {
            // Its next child is held for a reader that doesn't come, and then let go.
            kill(back, Signal::SIGSTOP).unwrap();
            ask(&mut daemon, "???");
        }
        std::thread::sleep(Duration::from_millis(11 * round));
        [holder, back]
            .into_iter()
            .for_each(|pid| kill(pid, Signal::SIGKILL).unwrap());
        tracer.finish();
        ask(&mut daemon, "?");
    }
}

#[test]
fn under_uprobes_a_stopped_process_stays_stopped() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "waiting/brief.c", "brief");
    let process = Running::start(scratch.command("./brief", &["-1"]).stdin(Stdio::piped()));
    let is_stopped = || {
        status_field(process.pid(), "State:")
            .unwrap()
            .starts_with('T')
    };
    process.signal(Signal::SIGSTOP);
    wait_until("it stops", is_stopped);
    let tracer = attach(&scratch, "uprobe", &process);
    tracer.signal(Signal::SIGINT);
    tracer.finish().success();
    wait_until("it is stopped again", is_stopped);
}

/// The exec waits for the threads that are seized, and seizing the next waits for the exec.
fn an_exec_while_the_threads_are_being_seized_goes_through(engine: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -pthread", "safety/late_exec.c", "late_exec");
    // With a name, the process is only followed, for the sake of what it starts.
    for more in [&[][..], &["--name", "nothing-has-this-name"]] {
        let mut command = scratch.command("./late_exec", &[]);
        let mut target = Running::start(command.stdin(Stdio::piped())).until_ready();
        let pid = target.pid().to_string();
        let mut arguments = vec!["record", "-o", "trace", "--engine", engine, "--pid", &pid];
        arguments.extend(more);
        let tracer = scratch.stepdiff_ready(&arguments);
        ask(&mut target, "x");
        assert_ne!(status_field(target.pid(), "TracerPid:").unwrap(), "0");
        tracer.signal(Signal::SIGINT);
        tracer.finish();
        ask(&mut target, "x");
        drop(target.child.stdin.take());
        target.finish().success();
    }
}
crate::test_each_engine!(an_exec_while_the_threads_are_being_seized_goes_through);
