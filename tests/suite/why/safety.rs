//! `why` runs only what the user gave it, within its confinement, and leaves nothing behind.
//!
//! The fixture `remover` deletes the file that it is given. Each command that names the precious
//! file first hides it under a tmpfs in a mount namespace of its own.

use super::{cause, named_cause, picky, record, report, why};
use crate::support::{Ran, Running, STEPDIFF, Scratch, is_root, run, wait_until};
use crate::{require, test_each};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::Value;
use std::os::unix::process::CommandExt;

const NEEDS_ROOT: &str = "namespaces and ids need root";
const SANDBOX: &str = r#"unshare -m sh -c 'mount -t tmpfs none data; exec "$@"' -"#;
const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

fn with_precious_file() -> Scratch {
    let scratch = Scratch::new();
    scratch.build("gcc -static", "why/remover.c", "remover");
    scratch.write("data/precious", "");
    scratch
}

/// Runs `why` inside a mount namespace, so that no mistake of its own can leave a mount behind.
fn enclosed_why(scratch: &Scratch, words: &[&str]) -> Value {
    let mut command = scratch.command("unshare", &["-m", STEPDIFF, "why", "--json", "--runs=1"]);
    let report = run(command.args(["--function", "main"]).args(words))
        .exits(1)
        .json();
    assert!(scratch.path("data/precious").exists(), "{report:#}");
    report
}

fn evidence(report: &Value) -> String {
    report["proof"]["evidence"].to_string()
}

fn repro(report: &Value) -> &str {
    report["proof"]["reproduce"].as_str().unwrap()
}

#[test]
fn a_sandboxed_program_is_neither_run_nor_shown_without_its_sandbox() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_precious_file();
    let [good, bad] = ["pass", "fail"].map(|it| format!("{SANDBOX} ./remover data/precious {it}"));
    let report = enclosed_why(&scratch, &["--good", &good, "--bad", &bad]);
    assert_eq!(named_cause(&report), cause("arg", "2", true));
    assert_eq!(repro(&report), bad);
}

#[test]
fn the_arguments_of_a_sandboxed_run_never_reach_a_free_one() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_precious_file();
    let bad = format!("{SANDBOX} ./remover data/precious fail");
    let report = enclosed_why(&scratch, &["--good", "./remover other pass", "--bad", &bad]);
    assert_eq!(named_cause(&report), cause("arg", "2", true));
    assert!(
        evidence(&report).contains("its own mount namespace"),
        "{report:#}"
    );
}

/// The sandbox stays and ends as its child does, so it is the likeliest target.
#[test]
fn the_arguments_of_a_sandbox_are_not_mixed() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_precious_file();
    scratch.shell("cp remover sandbox; mkdir spare");
    let good = "./sandbox --hide spare ./remover spare/other pass";
    let bad = "./sandbox --hide data ./remover data/precious fail";
    let report = enclosed_why(&scratch, &["--good", good, "--bad", bad]);
    assert_eq!(report["cause"], Value::Null);
    assert!(
        evidence(&report).contains("arguments were not swapped"),
        "{report:#}"
    );
}

/// Both runs are recorded under `wrapper`.
fn a_confined_trace_is_not_run(wrapper: &str, reason: &str) {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_precious_file();
    // For the changed root, which holds only the program.
    scratch.shell("mkdir jail; cp remover jail");
    for (trace, mode, status) in [("good", "pass", 0), ("bad", "fail", 1)] {
        let command = format!("{wrapper} ./remover victim {mode}");
        scratch
            .stepdiff(&[
                "record", "-o", trace, "--name", "remover", "--", "sh", "-c", &command,
            ])
            .exits(status);
    }
    scratch.write("victim", "");
    scratch.write("jail/victim", "");
    let report = scratch
        .stepdiff(&["why", "--json", "good", "bad"])
        .exits(1)
        .json();
    assert_eq!(report["proof"]["runs"], 0);
    assert!(evidence(&report).contains(reason), "{report:#}");
    assert!(scratch.path("victim").exists() && scratch.path("jail/victim").exists());
}

test_each!(a_confined_trace_is_not_run {
    mounts("unshare -m", "mount namespace"),
    network("unshare -n", "network namespace"),
    root("chroot jail", "root directory"),
    capabilities("setpriv --bounding-set=-dac_override", "capabilities"),
    privileges("setpriv --no-new-privs", "no_new_privs"),
    seccomp("./remover --filter", "seccomp"),
});

#[test]
fn a_trace_is_run_inside_the_namespace_in_which_it_was_recorded() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_precious_file();
    let script = r#"
        mount -t tmpfs none data
        "$0" record -o good -- ./remover data/precious pass
        "$0" record -o bad -- ./remover data/precious fail
        "$0" why --json --runs=1 good bad"#;
    let inside = run(&mut scratch.command("unshare", &["-m", "sh", "-c", script, STEPDIFF]));
    assert_eq!(
        named_cause(&inside.exits(1).json()),
        cause("arg", "2", true)
    );
    // A new namespace may get the id of the one that has ended.
    assert_eq!(enclosed_why(&scratch, &["good", "bad"])["proof"]["runs"], 0);
}

#[test]
fn no_argument_is_run_in_place_of_a_program_whose_path_looks_like_a_variable() {
    let scratch = picky();
    scratch.shell("mkdir os=linux; mv picky os=linux");
    scratch.write("home", "#!/bin/sh\ntouch ran\n");
    scratch.shell("chmod +x home");
    let good = "PATH=.:$PATH ./os=linux/picky home";
    let report = report(&scratch, good, &format!("unset HOME; {good}"), &[]);
    assert_eq!(named_cause(&report), cause("env", "HOME", true));
    run(&mut scratch.command("bash", &["-c", repro(&report)])).exits(1);
    assert!(!scratch.path("ran").exists());
}

#[test]
fn what_both_commands_set_is_in_every_run_and_in_the_repro() {
    let scratch = with_precious_file();
    let good = "DRY_RUN=1 ./remover data/precious pass";
    let bad = "DRY_RUN=1 ./remover data/precious fail";
    let report = why(
        &scratch,
        good,
        bad,
        &["--json", "--runs=1", "--function", "main"],
    )
    .exits(1)
    .json();
    assert_eq!(repro(&report), bad);
    assert!(scratch.path("data/precious").exists());
}

#[test]
fn a_command_that_prepares_its_run_is_its_own_repro() {
    let scratch = picky();
    let command = |setting| format!("echo 0 >setting\n{setting} ./picky env\nexit $?");
    let report = report(&scratch, &command("A=1"), &command("GUILTY=1"), &[]);
    scratch.shell("rm setting");
    run(&mut scratch.command("bash", &["-c", repro(&report)])).exits(1);
    assert!(scratch.path("setting").exists(), "{}", repro(&report));
}

/// `picky witness` notes its user, and whether it has the variable `GUILTY`.
fn with_witness() -> Scratch {
    let scratch = picky();
    scratch.shell("chmod 755 .; touch ids; chmod 666 ids");
    scratch
}

fn has_witnessed(scratch: &Scratch, line: &str) -> bool {
    let all = std::fs::read_to_string(scratch.path("ids")).unwrap();
    all.lines().any(|seen| seen == line)
}

#[test]
fn nothing_from_a_users_trace_runs_as_root() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_witness();
    record(&scratch, "good", "./picky witness");
    record(
        &scratch,
        "bad",
        "GUILTY=1 setpriv --reuid=65534 --regid=65534 --clear-groups ./picky witness",
    );
    let witnessed = || std::fs::read_to_string(scratch.path("ids")).unwrap();
    let report = scratch
        .stepdiff(&["why", "--json", "good", "bad"])
        .exits(1)
        .says("as user 65534")
        .json();
    assert_eq!(named_cause(&report), cause("env", "GUILTY", true));
    assert!(
        witnessed().lines().all(|line| line != "0 1"),
        "{}",
        witnessed()
    );

    let before = witnessed();
    scratch
        .stepdiff(&["why", "--dry-run", "good", "bad"])
        .exits(1)
        .says("GUILTY=1");
    scratch.shell("chown 65534 good");
    assert!(
        scratch
            .stepdiff(&["why", "good", "bad"])
            .exits(1)
            .stdout
            .contains("belongs to user 65534")
    );
    assert_eq!(witnessed(), before);
}

#[test]
fn a_variable_of_a_users_command_never_reaches_root() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_witness();
    let bad = format!("{AS_NOBODY} env GUILTY=1 ./picky witness");
    let report = report(&scratch, "./picky witness", &bad, &[]);
    assert_eq!(named_cause(&report), cause("env", "GUILTY", true));
    assert!(!has_witnessed(&scratch, "0 1"));
}

#[test]
fn the_traces_of_two_users_are_not_mixed() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_witness();
    let as_other = "setpriv --reuid=65533 --regid=65533 --clear-groups";
    record(&scratch, "good", &format!("{as_other} ./picky witness"));
    record(
        &scratch,
        "bad",
        &format!("GUILTY=1 {AS_NOBODY} ./picky witness"),
    );
    scratch.shell(": >ids");
    let ran = scratch.stepdiff(&["why", "good", "bad"]).exits(1);
    assert_nothing_ran(&scratch, &ran, "as one user");
}

#[test]
fn the_commands_of_two_users_are_not_mixed() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_witness();
    let good = "setpriv --reuid=65533 --regid=65533 --clear-groups ./picky witness";
    let bad = format!("GUILTY=1 {AS_NOBODY} ./picky witness");
    let report = report(&scratch, good, &bad, &["--name", "picky"]);
    assert!(evidence(&report).contains("were not mixed"), "{report:#}");
    assert_eq!(report["cause"], Value::Null);
    assert!(!has_witnessed(&scratch, "65533 1") && !has_witnessed(&scratch, "65534 0"));
}

#[test]
fn a_cause_that_only_root_has_is_proved_as_the_other_user() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_witness();
    record(&scratch, "good", &format!("{AS_NOBODY} ./picky witness"));
    record(&scratch, "bad", "GUILTY=1 ./picky witness");
    let report = scratch
        .stepdiff(&["why", "--json", "good", "bad"])
        .exits(1)
        .json();
    assert_eq!(named_cause(&report), cause("env", "GUILTY", true));
    assert!(!has_witnessed(&scratch, "0 0"));
}

#[test]
fn a_users_trace_does_not_become_roots_by_being_removed() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_witness();
    record(&scratch, "good", "./picky witness");
    record(&scratch, "bad", "GUILTY=1 ./picky witness");
    // `why` opens the good trace first, and then waits at the FIFO until that is gone.
    let script = r#"
        : >ids; chown 65534 good; mkfifo -m 600 late
        { exec 3>late; rm good; cat bad >&3; } &
        exec "$0" why good late"#;
    let ran = run(&mut scratch.command("sh", &["-c", script, STEPDIFF])).exits(1);
    assert_nothing_ran(&scratch, &ran, "belongs to user 65534");
}

#[test]
fn root_does_not_run_a_trace_that_anyone_could_have_written() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_witness();
    record(&scratch, "good", "./picky witness");
    record(&scratch, "bad", "GUILTY=1 ./picky witness");
    scratch.shell(": >ids; chmod 666 bad");
    let ran = scratch.stepdiff(&["why", "good", "bad"]).exits(1);
    assert_nothing_ran(&scratch, &ran, "other users can write");
}

#[test]
fn a_set_user_id_run_is_not_repeated_with_its_users_variables() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = with_witness();
    record(&scratch, "good", "./picky witness");
    record(
        &scratch,
        "bad",
        "GUILTY=1 setpriv --ruid=65534 ./picky witness",
    );
    scratch.shell(": >ids");
    let ran = scratch.stepdiff(&["why", "good", "bad"]).exits(1);
    assert_nothing_ran(&scratch, &ran, "set-user-id");
}

fn assert_nothing_ran(scratch: &Scratch, ran: &Ran, reason: &str) {
    assert!(ran.stdout.contains(reason), "{}", ran.stdout);
    assert_eq!(std::fs::read_to_string(scratch.path("ids")).unwrap(), "");
}

/// Leaves an orphan in a session of its own, and a child in a process group of its own. Each notes
/// its pid. They end by themselves if the test's folder goes.
const SPRAWL: &str = r#"
    stay='echo $$ >>pids; while [ -e "$0" ]; do sleep 0.1; done'
    (setsid sh -c "$stay" "$PWD/pids" &)
    timeout 1000 sh -c "$stay" "$PWD/pids"; true"#;

fn sprawled_pids(scratch: &Scratch) -> Vec<Pid> {
    let pids = std::fs::read_to_string(scratch.path("pids")).unwrap_or_default();
    pids.lines()
        .map(|pid| Pid::from_raw(pid.parse().unwrap()))
        .collect()
}

fn assert_nothing_is_left(scratch: &Scratch) {
    wait_until("the folder is gone", || {
        scratch.path("tmp").read_dir().unwrap().count() == 0
    });
    for pid in sprawled_pids(scratch) {
        assert!(kill(pid, None).is_err(), "process {pid} is left");
    }
}

/// The signal goes to the whole process group of `why`, as it does from a terminal or `timeout`.
fn a_dead_why_leaves_nothing(signal: Signal, words: &[&str]) {
    let scratch = Scratch::new();
    scratch.shell("mkdir tmp");
    let mut command = scratch.command("env", &["--default-signal", STEPDIFF, "why"]);
    let why = Running::start(
        command
            .args(words)
            .env("TMPDIR", scratch.path("tmp"))
            .process_group(0),
    );
    wait_until("the run has spread out", || {
        sprawled_pids(&scratch).len() == 2
    });
    killpg(Pid::from_raw(why.pid()), signal).unwrap();
    why.finish();
    assert_nothing_is_left(&scratch);
}

test_each!(a_dead_why_leaves_nothing {
    killed(Signal::SIGKILL, &["--good", SPRAWL, "--bad", "false"]),
    interrupted(Signal::SIGINT, &["--good", SPRAWL, "--bad", "false"]),
    killed_in_a_check(Signal::SIGKILL, &["--good", "true", "--bad", "false", "--check", SPRAWL]),
});

#[test]
fn a_run_that_hangs_is_ended_with_all_that_left_its_process_group() {
    let scratch = Scratch::new();
    scratch.shell("mkdir tmp");
    let words = [
        "why",
        "--name=setsid",
        "--timeout=5",
        "--good",
        SPRAWL,
        "--bad",
        "false",
    ];
    run(scratch
        .command(STEPDIFF, &words)
        .env("TMPDIR", scratch.path("tmp")))
    .exits(2)
    .says("--timeout");
    assert!(!sprawled_pids(&scratch).is_empty());
    assert_nothing_is_left(&scratch);
}
