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

const NO_REAL_TIME: &str = "seizing a locked exec needs root and real-time priority";

fn has_real_time() -> bool {
    run(Command::new("chrt").args(["-f", "99", "true"])).status == 0
}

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

/// Waits, runs the shell line, and returns the arguments of the processes that were caught from
/// their start.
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

/// Runs the brief program on a pipe, and keeps it busy until the trace shows that.
fn trace_until_it_reads(scratch: &Scratch, mut brief: Command) {
    let mut process = Running::start(brief.arg("-1").stdin(Stdio::piped()));
    let mut input = process.child.stdin.take().unwrap();
    wait_until("it is traced", || {
        input.write_all(b"x").unwrap();
        scratch
            .stepdiff(&["show", "trace"])
            .stdout
            .contains("seen = byte")
    });
    drop(input);
    process.finish().success();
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
    trace_until_it_reads(&scratch, as_nobody(&format!("./{name}")));
    tracer.finish().success().says("may miss the start");
}

/// A script in a folder that is not watched, whose interpreter is the program that is waited for.
/// Its exec is then held with its credentials locked, as every exec is before Linux 6.8.
fn script_run_by(scratch: &Scratch, interpreter: &str) -> &'static str {
    scratch.write(
        "unwatched/text",
        format!("#!{} 5\n", scratch.path(interpreter).display()),
    );
    scratch.shell("install unwatched/text unwatched/script");
    "unwatched/script"
}

fn locked_execs_are_all_caught_unnoticed(wrapper: &str) {
    require!(has_fanotify() && has_real_time(), NO_REAL_TIME);
    let (scratch, name) = (Scratch::new(), unique_name("brief"));
    // A static program has the shortest way from the end of its exec to its first statement.
    scratch.build("gcc -O0 -static", "waiting/brief.c", &name);
    scratch.build("gcc -pthread", "waiting/starter.c", "starter");
    let line = format!("{wrapper} ./starter {} 5", script_run_by(&scratch, &name));
    assert_eq!(
        caught(&scratch, &["--name", &name, "--count", "50"], &line),
        ["5"; 50]
    );
}
test_each!(locked_execs_are_all_caught_unnoticed {
    plainly(""),
    on_one_processor("taskset -c $(grep -oP 'Cpus_allowed_list:.*\\b\\K\\d+' /proc/self/status)"),
    without_address_randomisation("setarch -R"),
});

/// stepdiff on a machine that lacks one of the things that the fixture knows.
pub fn stepdiff_without(scratch: &Scratch, lack: &str) -> Command {
    let without = scratch.build("gcc", "waiting/without.c", "without");
    scratch.command(without, &[lack, STEPDIFF])
}

#[test]
fn a_locked_exec_that_cannot_be_held_is_reported() {
    require!(has_fanotify(), NO_FANOTIFY);
    let (scratch, name) = (Scratch::new(), unique_name("brief"));
    scratch.build("gcc -O0", "waiting/brief.c", &name);
    let script = script_run_by(&scratch, &name);
    let tracer = wait_with(
        stepdiff_without(&scratch, "real-time"),
        &scratch,
        &["--name", &name],
    );
    let back = back_of(tracer.pid());
    kill(back, Signal::SIGSTOP).unwrap();
    scratch.shell(script);
    kill(back, Signal::SIGCONT).unwrap();
    tracer.until_stderr("that it missed one", |said| {
        said.contains("ended before it could be traced")
            || said.contains("needs real-time priority")
    });
}

#[test]
fn a_leased_program_runs_and_delays_no_other() {
    require!(has_fanotify(), NO_FANOTIFY);
    let (scratch, name) = (Scratch::new(), unique_name("brief"));
    scratch.build("gcc -O0", "waiting/brief.c", &name);
    scratch.build("gcc -O0", "waiting/brief.c", "leased");
    scratch.build("gcc", "waiting/lease.c", "lease");
    let tracer = wait(&scratch, &["--name", &name]);
    let mut holder = Running::start(
        scratch
            .command("./lease", &["leased"])
            .stdin(Stdio::piped()),
    )
    .until_ready();
    let lease = holder.child.stdin.take();
    let mut waiting = Running::start(&mut scratch.command("sh", &["-c", "./leased"]));
    let holder = holder.until_stderr("asked", |said| said.contains("asked"));

    // The whole recording, and stepdiff's exit, fall within the other exec's wait.
    scratch.shell(&format!("./{name} 7"));
    tracer.finish().success();
    assert_eq!(passes(&scratch, "main")[0]["vars"]["number"], "7");
    assert_eq!(waiting.child.try_wait().unwrap(), None);

    drop(lease);
    holder.finish().success();
    waiting.finish().success();
}

#[test]
fn a_script_is_caught_without_openat2() {
    require!(has_fanotify(), NO_FANOTIFY);
    let (scratch, name) = (Scratch::new(), unique_name("script"));
    scratch.build("gcc -O0", "waiting/brief.c", "interpreter");
    scratch.write(
        "text",
        format!("#!{} 6\n", scratch.path("interpreter").display()),
    );
    scratch.shell(&format!(
        "install text {name}; mkdir -p a/b; ln -s a/b link; ln -s $PWD a/top"
    ));
    let tracer = wait_with(
        stepdiff_without(&scratch, "openat2"),
        &scratch,
        &["--name", &name],
    );
    scratch.shell(&format!("link/../top/./{name}"));
    tracer.finish().success();
    assert_eq!(passes(&scratch, "main")[0]["vars"]["number"], "6");
}

fn a_new_folder_is_watched_when_inotify_has_run_out(lack: &str) {
    require!(has_fanotify(), NO_FANOTIFY);
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "waiting/brief.c", "built");
    let mut tracer = wait_with(
        stepdiff_without(&scratch, lack),
        &scratch,
        &["--name", "out/fresh"],
    );
    scratch.shell("mkdir out; cp built out/fresh");
    wait_until("it is caught", || {
        scratch.shell("out/fresh");
        tracer.child.try_wait().unwrap().is_some()
    });
    assert!(!tracer.finish().success().stderr.contains("may miss"));
    assert_eq!(passes(&scratch, "early").len(), 1);
}
test_each!(a_new_folder_is_watched_when_inotify_has_run_out {
    of_instances("inotify"),
    of_watches("inotify-watches"),
});

#[test]
fn scanning_needs_no_inotify() {
    let (scratch, name) = (Scratch::new(), unique_name("brief"));
    require!(support::is_root(), "Yama may forbid attaching");
    scratch.build("gcc -O0", "waiting/brief.c", &name);
    let without = scratch.build("gcc", "waiting/without.c", "without");
    let command = scratch.command(without, &["inotify", "./without", "fanotify", STEPDIFF]);
    let tracer = wait_with(command, &scratch, &["--name", &name]);
    trace_until_it_reads(&scratch, scratch.command(format!("./{name}"), &[]));
    tracer.finish().success().says("may miss the start");
}

#[test]
fn a_process_gets_its_processors_back_if_we_die_during_its_locked_exec() {
    require!(has_fanotify() && has_real_time(), NO_REAL_TIME);
    let processors = |pid: i32| {
        let status = procfs::process::Process::new(pid)
            .unwrap()
            .status()
            .unwrap();
        status
            .cpus_allowed
            .unwrap()
            .iter()
            .map(|word| word.count_ones())
            .sum::<u32>()
    };
    let all = processors(std::process::id() as i32);
    require!(all > 1, "there is only one processor");

    // The lease on the last interpreter keeps the exec from ending once it has been let go.
    let (scratch, name) = (Scratch::new(), unique_name("middle"));
    let script = script_run_by(&scratch, &name);
    let leased = scratch.path("unwatched/leased");
    scratch.build("gcc", "waiting/lease.c", "unwatched/lease");
    scratch.write("text", format!("#!{}\n", leased.display()));
    scratch.shell(&format!("install text {name}"));
    let tracer = wait(&scratch, &["--name", &name]);
    scratch.build("gcc -O0", "waiting/brief.c", "unwatched/leased");
    let mut holder = scratch.command("unwatched/lease", &["unwatched/leased"]);
    let mut holder = Running::start(holder.stdin(Stdio::piped())).until_ready();
    let lease = holder.child.stdin.take();
    let process = Running::start(&mut scratch.command("sh", &["-c", &format!("exec {script}")]));
    let holder = holder.until_stderr("asked", |said| said.contains("asked"));

    let pinned = processors(process.pid());
    kill(back_of(tracer.pid()), Signal::SIGKILL).unwrap();
    wait_until("it has its processors", || processors(process.pid()) == all);
    drop(lease);
    holder.finish().success();
    process.finish().success();
    assert_eq!(pinned, 1);
}

/// The listener is nobody's child, but it has the test's folder as its working directory.
fn listener_in(scratch: &Scratch) -> i32 {
    let mut processes = procfs::process::all_processes().unwrap().flatten();
    let listener = processes.find(|process| {
        process.cwd().is_ok_and(|cwd| cwd == scratch.dir())
            && process
                .stat()
                .is_ok_and(|stat| stat.comm == "stepdiff-listen")
    });
    listener.unwrap().pid
}

#[test]
fn an_exec_that_the_kernel_refuses_because_of_us_is_reported_and_is_the_last() {
    require!(has_fanotify(), NO_FANOTIFY);
    let (scratch, name) = (Scratch::new(), unique_name("brief"));
    scratch.build("gcc -O0", "waiting/brief.c", "unrelated");
    let tracer = wait(&scratch, &["--name", &name]);
    // With no descriptor to spare, the kernel cannot open an event's file.
    scratch.shell(&format!(
        "prlimit --nofile=3 --pid {}",
        listener_in(&scratch)
    ));
    run(&mut scratch.command("sh", &["-c", "./unrelated"])).exits(126);
    let _tracer = tracer.until_stderr("why", |said| said.contains("refused someone's exec"));
    scratch.shell("./unrelated");
}

#[test]
fn a_locked_exec_that_fails_is_let_go_and_not_counted() {
    require!(has_fanotify() && has_real_time(), NO_REAL_TIME);
    let (scratch, name) = (Scratch::new(), unique_name("brief"));
    let script = script_run_by(&scratch, &name);
    scratch.write("text", "#!/nowhere\n");
    scratch.build("gcc -O0", "waiting/brief.c", "built");
    scratch.shell(&format!("install text {name}"));
    let line = format!(
        "shopt -s execfail; set +e; exec {script}; set -e
         until grep -q 'TracerPid:.0' /proc/$$/status; do sleep 0.01; done
         install built {name}; {script}"
    );
    assert_eq!(caught(&scratch, &["--name", &name], &line), ["5"]);
}
