//! Waiting by name. `PATH` is the test's own folder, so no mark is set anywhere else.

use crate::safety::back_of;
use crate::support::{
    self, Running, STEPDIFF, Scratch, has_fanotify, marked_line, run, unique_name, wait_until,
};
use crate::{require, test_each, test_each_engine};
use nix::sys::signal::{Signal, kill};
use std::io::Write;
use std::process::{Command, Stdio};

const NO_FANOTIFY: &str = "holding an exec needs root";

fn wait_with(mut command: Command, scratch: &Scratch, flags: &[&str]) -> Running {
    Running::start(
        command
            .env("PATH", scratch.dir())
            .args(["record", "-o", "trace"])
            .args(flags),
    )
    .until_ready()
}

fn wait(scratch: &Scratch, flags: &[&str]) -> Running {
    wait_with(scratch.command(STEPDIFF, &[]), scratch, flags)
}

fn passes(scratch: &Scratch, marker: &str) -> Vec<serde_json::Value> {
    let line = marked_line("waiting/brief.c", marker);
    scratch
        .events("trace")
        .into_iter()
        .filter(|event| event["kind"] == "statement" && event["line"] == line)
        .collect()
}

/// Waits, runs the shell line, and returns the arguments of the processes that were caught from their start.
fn caught(scratch: &Scratch, flags: &[&str], line: &str) -> Vec<String> {
    let tracer = wait(scratch, flags);
    scratch.shell(line);
    tracer.finish().success();
    assert_eq!(
        passes(scratch, "early").len(),
        passes(scratch, "main").len()
    );
    passes(scratch, "main")
        .iter()
        .map(|event| event["vars"]["number"].as_str().unwrap().to_owned())
        .collect()
}

/// Starts ten brief processes a round, and returns how many were caught from their start.
fn count_caught(compiler: &str, engine: &str, count: usize, rounds: usize) -> usize {
    let (scratch, name) = (Scratch::new(), unique_name("brief"));
    scratch.build(compiler, "waiting/brief.c", &name);
    scratch.build("gcc -pthread", "waiting/starter.c", "starter");
    let flags = [
        "--name",
        &name,
        "--count",
        &count.to_string(),
        "--engine",
        engine,
    ];
    caught(&scratch, &flags, &format!("./starter ./{name} {rounds}")).len()
}

fn brief_processes_are_all_caught_before_main_unnoticed(compiler: &str) {
    require!(has_fanotify(), NO_FANOTIFY);
    assert_eq!(count_caught(compiler, "auto", 200, 20), 200);
}
test_each!(brief_processes_are_all_caught_before_main_unnoticed { linked_dynamically("gcc -O0"), linked_statically("gcc -O0 -static") });

fn no_more_are_caught_than_were_asked_for(engine: &str) {
    require!(has_fanotify(), NO_FANOTIFY);
    assert_eq!(count_caught("gcc -O0", engine, 20, 2), 20);
    assert_eq!(count_caught("gcc -O0", engine, 3, 1), 3);
}
test_each_engine!(no_more_are_caught_than_were_asked_for);

#[test]
fn names_match_as_people_mean_them() {
    require!(has_fanotify(), NO_FANOTIFY);
    let scratch = Scratch::new();
    scratch.shell("mkdir elsewhere");
    scratch.build("gcc -O0", "waiting/brief.c", "elsewhere/real");
    scratch.shell("cp elsewhere/real a-name-longer-than-15-one; cp elsewhere/real a-name-longer-than-15-two; ln -s elsewhere/real link; ln -s elsewhere/real applet");
    let long = caught(
        &scratch,
        &["--name", "a-name-longer-than-15-two"],
        "./a-name-longer-than-15-one 1; ./a-name-longer-than-15-two 2",
    );
    assert_eq!(long, ["2"]);
    assert_eq!(
        caught(
            &scratch,
            &["--name", "link", "--count", "2"],
            "./applet 1; ./link 2; elsewhere/real 3"
        ),
        ["2", "3"]
    );
    assert_eq!(
        caught(&scratch, &["--name", "elsewhere/real"], "./applet 4"),
        ["4"]
    );
    assert_eq!(
        caught(
            &scratch,
            &["--name", "real", "--watch", "elsewhere"],
            "elsewhere/real 5"
        ),
        ["5"]
    );

    let interpreter = scratch.path("elsewhere/real");
    scratch.write("direct", format!("#!{} 6\n", interpreter.display()));
    scratch.write(
        "wrapper",
        format!("#!/bin/sh\nexec {} 7\n", interpreter.display()),
    );
    scratch.shell("chmod +x direct wrapper");
    assert_eq!(caught(&scratch, &["--name", "direct"], "./direct"), ["6"]);
    assert_eq!(caught(&scratch, &["--name", "link"], "./direct"), ["6"]);
    assert_eq!(caught(&scratch, &["--name", "wrapper"], "./wrapper"), ["7"]);
}

#[test]
fn a_program_may_be_installed_or_rebuilt_while_we_wait() {
    require!(has_fanotify(), NO_FANOTIFY);
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "waiting/brief.c", "built");
    assert_eq!(
        caught(&scratch, &["--name", "fresh"], "cp built fresh; ./fresh 1"),
        ["1"]
    );
    assert_eq!(
        caught(
            &scratch,
            &["--name", "./fresh"],
            "cp built next; mv next fresh; ./fresh 2"
        ),
        ["2"]
    );

    // A folder is marked a moment after it appears.
    let mut tracer = wait(&scratch, &["--name", "out/bin/fresh"]);
    scratch.shell("mkdir -p out/bin; cp built out/bin/fresh");
    wait_until("it is caught", || {
        scratch.shell("out/bin/fresh 3").status == 0 && tracer.child.try_wait().unwrap().is_some()
    });
    tracer.finish().success().says("once created");
    assert_eq!(passes(&scratch, "early").len(), 1);
}

#[test]
fn a_program_in_a_container_is_caught() {
    require!(has_fanotify(), NO_FANOTIFY);
    let scratch = Scratch::new();
    scratch.shell("mkdir -p root/bin");
    scratch.build("gcc -O0 -static", "waiting/brief.c", "root/bin/inside");
    scratch.shell("ln -s /bin/inside root/bin/alias");
    let line = "unshare --mount --pid --fork --root root /bin/alias 1";
    assert_eq!(
        caught(&scratch, &["--name", "inside", "--watch", "root/bin"], line),
        ["1"]
    );
}

#[test]
fn everywhere_reaches_any_folder() {
    require!(has_fanotify(), NO_FANOTIFY);
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -static", "waiting/brief.c", "brief");
    // A root of its own on a tmpfs, so that no real file system is marked.
    let script = format!(
        "mkdir root; mount -t tmpfs none root; mkdir -p root/proc root/deep/down; mount -t proc none root/proc
         cp --parents $(ldd {STEPDIFF} | grep -o '/[^ ]*') root; cp {STEPDIFF} root/stepdiff; cp brief root/deep/down
         chroot root /stepdiff record -o /trace --name brief --everywhere & read go
         root/deep/down/brief 9; wait $!; cp root/trace trace"
    );
    let mut command = scratch.command("unshare", &["--mount", "sh", "-ec", &script]);
    let mut shell = Running::start(command.stdin(Stdio::piped())).until_ready();
    writeln!(shell.child.stdin.take().unwrap()).unwrap();
    shell.finish().success().says("every mounted file system");
    assert_eq!(passes(&scratch, "main")[0]["vars"]["number"], "9");
}

#[test]
fn it_says_where_it_looks_and_what_nearly_matched() {
    require!(has_fanotify(), NO_FANOTIFY);
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "waiting/brief.c", "smbstatus9");
    let tracer = wait(&scratch, &["--name", "smbstats9"]);
    scratch.shell("./smbstatus9; cp smbstatus9 smbstats9; ./smbstats9");
    tracer
        .finish()
        .success()
        .says(&format!(
            "waiting for smbstats9 in {}",
            scratch.dir().display()
        ))
        .says("smbstatus9\", though its name is close");
    run(scratch
        .command(
            STEPDIFF,
            &[
                "record",
                "-o",
                "trace",
                "--name",
                "x",
                "--watch",
                "smbstats9",
            ],
        )
        .env("PATH", scratch.dir()))
    .exits(125)
    .says("not a folder");
}

#[test]
fn a_suspended_tracer_holds_up_no_exec_for_long() {
    require!(has_fanotify(), NO_FANOTIFY);
    let (scratch, name) = (Scratch::new(), unique_name("brief"));
    scratch.build("gcc -O0", "waiting/brief.c", &name);
    scratch.shell(&format!("cp {name} unrelated"));
    let tracer = wait(&scratch, &["--name", &name]);
    let back = back_of(tracer.pid());
    tracer.signal(Signal::SIGSTOP);
    kill(back, Signal::SIGSTOP).unwrap();
    scratch.shell(&format!("./unrelated; ./{name} 1"));
    kill(back, Signal::SIGKILL).unwrap();
    scratch.shell(&format!("./unrelated; ./{name} 2"));
}

#[test]
fn without_privileges_it_does_its_best_and_says_so() {
    let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    require!(
        support::is_root() && !yama.is_ok_and(|scope| scope != "0\n"),
        "it needs root, and Yama off"
    );
    let (scratch, name) = (Scratch::new(), unique_name("brief"));
    scratch.build("gcc -O0", "waiting/brief.c", &name);
    drop(scratch.unprivileged());
    let as_nobody = |program: &str| {
        scratch.command(
            "/usr/bin/setpriv",
            &["--reuid=65534", "--regid=65534", "--clear-groups", program],
        )
    };
    let tracer = wait_with(as_nobody("./stepdiff"), &scratch, &["--name", &name]);
    let mut process = Running::start(
        as_nobody(&format!("./{name}"))
            .arg("-1")
            .stdin(Stdio::piped()),
    );
    let mut input = process.child.stdin.take().unwrap();
    wait_until("it is traced", || {
        input.write_all(b"x").is_ok()
            && scratch
                .stepdiff(&["show", "trace"])
                .stdout
                .contains("seen = byte")
    });
    drop(input);
    process.finish().success();
    tracer.finish().success().says("may miss the start");
}
