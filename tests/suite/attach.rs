//! Starting, attaching and letting go.

use crate::engines::ENGINES;
use crate::require;
use crate::safety::status_field;
use crate::support::{self, Running, STEPDIFF, Scratch, run, unique_name, wait_until};
use nix::sys::signal::Signal;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Stdio;

fn start_server(scratch: &Scratch) -> Running {
    scratch.build("gcc -O2 -pthread", "engines/server.c", "server");
    Running::start(scratch.command("./server", &[]).stdin(Stdio::piped())).until_ready()
}

fn stop_server(mut server: Running) {
    drop(server.child.stdin.take());
    assert_eq!(server.finish().success().stdout, "served\n");
}

/// Every executable or shared mapping, with its bytes, and the open descriptors.
fn snapshot(pid: i32) -> (Vec<(String, Vec<u8>)>, usize) {
    let memory = std::fs::File::open(format!("/proc/{pid}/mem")).unwrap();
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let contents = |line: &str| {
        let mut bounds = line
            .split([' ', '-'])
            .map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).unwrap();
        (line.to_owned(), bytes)
    };
    let code = maps
        .lines()
        .filter(|line| line.contains(" r-xp ") || line.contains(" rw-s "))
        .map(contents)
        .collect();
    (
        code,
        std::fs::read_dir(format!("/proc/{pid}/fd"))
            .unwrap()
            .count(),
    )
}

fn attach(scratch: &Scratch, engine: &str, pid: i32) -> Running {
    scratch.stepdiff_ready(&[
        "record",
        "-o",
        "trace",
        "--engine",
        engine,
        "--pid",
        &pid.to_string(),
    ])
}

#[test]
fn a_process_is_left_as_it_was_found_however_the_front_ends() {
    let scratch = Scratch::new();
    let server = start_server(&scratch);
    let before = snapshot(server.pid());
    for engine in ENGINES {
        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
            let tracer = attach(&scratch, engine, server.pid());
            let first_event = format!("{STEPDIFF} show trace | grep -q 'sum += term'");
            wait_until("events are written", || {
                run(&mut scratch.command("sh", &["-c", &first_event])).status == 0
            });
            tracer.signal(signal);
            tracer
                .finish()
                .exits(if signal == Signal::SIGKILL { 137 } else { 0 });
            assert!(snapshot(server.pid()) == before, "{engine}, {signal}");
            assert_eq!(status_field(server.pid(), "TracerPid:").unwrap(), "0");
            let summary = scratch.summary("trace");
            assert_eq!(
                (&summary["complete"], &summary["threads"]),
                (&true.into(), &5.into()),
                "{engine}, {signal}"
            );
        }
    }
    stop_server(server);
}

#[test]
fn job_control_works_under_the_tracer_and_a_stopped_process_stays_stopped() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -pthread", "engines/threads.c", "threads");
    for engine in ENGINES {
        let mut shell = scratch.command("sh", &["-c", "echo ready >&2; read line; ./threads"]);
        let mut shell = Running::start(shell.stdin(Stdio::piped())).until_ready();
        let is_stopped = |pid| status_field(pid, "State:").unwrap().starts_with(['T', 't']);
        shell.signal(Signal::SIGSTOP);
        wait_until("it stops", || is_stopped(shell.pid()));
        let pid = shell.pid().to_string();
        let arguments = [
            "record",
            "-o",
            "trace",
            "--engine",
            engine,
            "--function",
            "main",
            "--pid",
            &pid,
        ];
        let tracer = scratch.stepdiff_ready(&arguments);
        tracer.signal(Signal::SIGINT);
        tracer.finish();
        wait_until("it is stopped again", || {
            status_field(shell.pid(), "State:")
                .unwrap()
                .starts_with('T')
        });

        let tracer = scratch.stepdiff_ready(&arguments);
        drop(shell.child.stdin.take());
        assert!(shell.stdout_so_far().is_empty());
        shell.signal(Signal::SIGCONT);
        assert_eq!(shell.finish().success().stdout, "40000\n");
        tracer.finish().success();
        assert!(
            scratch
                .events("trace")
                .iter()
                .any(|event| event["function"] == "main")
        );
    }
}

#[test]
fn a_command_inherits_its_signals_descriptors_and_environment() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "engines/inherited.c", "inherited");
    for setting in [
        "env -i A=1",
        "exec <&- 2>&- 7</dev/null; env -i --ignore-signal=PIPE,CHLD,INT --block-signal=TERM,TRAP",
    ] {
        let untraced = scratch.shell(&format!("{setting} ./inherited")).stdout;
        for engine in ENGINES {
            let traced = scratch.shell(&format!(
                "{setting} {STEPDIFF} record -o trace --engine {engine} -- ./inherited"
            ));
            assert_eq!(traced.stdout, untraced, "{engine}");
        }
    }
}

#[test]
fn ending_the_front_leaves_a_command_running() {
    let scratch = Scratch::new();
    scratch.build("gcc -O2 -pthread", "engines/server.c", "server");
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut command = scratch.command(STEPDIFF, &["record", "-o", "trace", "--", "./server"]);
        let mut tracer = Running::start(command.stdin(Stdio::piped())).until_ready();
        let input = tracer.child.stdin.take();
        tracer.signal(signal);
        wait_until("the trace is finished", || {
            scratch
                .stepdiff(&["show", "--summary", "--json", "trace"])
                .stdout
                .replace(' ', "")
                .contains("\"complete\":true")
        });
        drop(input);
        assert_eq!(tracer.finish().stdout, "served\n");
    }
}

#[test]
fn a_name_under_a_command_or_an_ancestor_needs_no_privileges() {
    require!(support::is_root(), "only root can drop its privileges");
    let scratch = Scratch::new();
    let name = unique_name("wanted");
    scratch.build("gcc -O0", "../../bench/hot.c", &name);
    scratch.build("gcc -O0", "../../bench/hot.c", "other");
    let line = format!("./other; ./{name}; ./other; exit 3");
    run(scratch.unprivileged().args([
        "record", "-o", "under", "--name", &name, "--", "sh", "-c", &line,
    ]))
    .exits(3);

    let mut shell = scratch.command(
        "setpriv",
        &[
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "sh",
            "-c",
        ],
    );
    let mut shell = Running::start(
        shell
            .arg(format!("echo ready >&2; read go; {line}"))
            .stdin(Stdio::piped()),
    )
    .until_ready();
    let mut tracer = scratch.unprivileged();
    tracer.args([
        "record",
        "-o",
        "below",
        "--name",
        &name,
        "--pid",
        &shell.pid().to_string(),
    ]);
    let tracer = Running::start(&mut tracer).until_ready();
    drop(shell.child.stdin.take());
    tracer.finish().success();
    shell.finish().exits(3);

    for trace in ["under", "below"] {
        assert_eq!(scratch.summary(trace)["processes"], 1);
        let events = scratch.events(trace);
        let mut modules = events
            .iter()
            .filter(|event| event["kind"] == "statement")
            .map(|event| &event["module"]);
        assert!(
            modules.clone().count() > 100
                && modules.all(|module| module.as_str().unwrap().ends_with(&name))
        );
    }
}

#[test]
fn a_setuid_program_keeps_its_privileges() {
    require!(support::is_root(), "only root can make a setuid program");
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "../../bench/hot.c", "hot");
    scratch.shell("cp /usr/bin/id id");
    std::fs::set_permissions(scratch.path("id"), std::fs::Permissions::from_mode(0o4755)).unwrap();
    let line = ["--", "sh", "-c", "./hot >/dev/null; ./id -u; ./id -ru"];
    let ran = run(scratch
        .unprivileged()
        .args(["record", "-o", "trace"])
        .args(line))
    .success();
    assert_eq!(ran.says("would lose its privileges").stdout, "0\n65534\n");
    let as_user = scratch
        .stepdiff(&[&["record", "-o", "as-root", "--user", "nobody"][..], &line].concat())
        .success();
    assert_eq!(as_user.stdout, "0\n65534\n");
}

#[test]
fn a_program_keeps_its_capabilities_and_an_unreadable_one_is_named() {
    require!(
        support::is_root() && support::installed("setcap"),
        "it needs root and setcap"
    );
    let scratch = Scratch::new();
    scratch.shell("cp /usr/bin/grep capable; setcap cap_net_raw=ep capable; install -m 711 /usr/bin/true hidden");
    let line = [
        "record",
        "-o",
        "trace",
        "--allow-empty",
        "--",
        "sh",
        "-c",
        "./hidden; ./capable CapEff /proc/self/status",
    ];
    let ran = run(scratch.unprivileged().args(line))
        .success()
        .says("hidden is not traced");
    assert_eq!(
        ran.says("would lose its privileges").stdout,
        "CapEff:\t0000000000002000\n"
    );
}

#[test]
fn leak_sanitizer_can_do_its_own_tracing() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0 -fsanitize=address", "../../bench/hot.c", "hot");
    let untraced = run(&mut scratch.command("./hot", &[])).success().stdout;
    for engine in ENGINES {
        let ran = scratch
            .stepdiff(&["record", "-o", "trace", "--engine", engine, "--", "./hot"])
            .success();
        assert_eq!(ran.says("LeakSanitizer").stdout, untraced);
        assert!(
            scratch
                .events("trace")
                .iter()
                .any(|event| event["function"] == "next_token")
        );
    }
}

#[test]
fn paths_may_have_blanks_newlines_and_bytes_that_are_not_utf8() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "engines/host.c", "host");
    scratch.build(
        "gcc -O0 -shared -fPIC -DNUMBER=1",
        "engines/plugin.c",
        "plugin",
    );
    let mut tracers = vec![STEPDIFF.to_owned()];
    if support::is_root() {
        drop(scratch.unprivileged());
        tracers.push("setpriv --reuid=65534 --regid=65534 --clear-groups ./stepdiff".to_owned());
    }
    for tracer in tracers {
        scratch.shell(&format!(
            r#"odd=$'a b\n\xff)'; mkdir -p "$odd"; cp host "$odd/$odd"; cp plugin "$odd/$odd.so"; rm -f "$odd.trace"
               {tracer} record -o "$odd.trace" --name "$odd" -- "./$odd/$odd" "./$odd/$odd.so"; cp "$odd.trace" trace"#
        ));
        let events = scratch.events("trace");
        for function in ["main", "answer"] {
            assert!(
                events.iter().any(|event| event["function"] == function),
                "{tracer}: {function}"
            );
        }
    }
}

#[test]
fn refusals_name_the_cause() {
    require!(support::is_root(), "only root can drop its privileges");
    let scratch = Scratch::new();
    scratch.write("plain", "no program");
    scratch
        .stepdiff(&["record", "-o", "t", "--", "./missing"])
        .exits(127)
        .says("./missing");
    scratch
        .stepdiff(&["record", "-o", "t", "--", "./plain"])
        .exits(126)
        .says("Permission denied");
    let server = start_server(&scratch);
    let pid = server.pid().to_string();
    run(scratch
        .unprivileged()
        .args(["record", "-o", "u", "--pid", &pid]))
    .exits(125)
    .says("another user");
    let first = attach(&scratch, "ptrace", server.pid());
    scratch
        .stepdiff(&["record", "-o", "t", "--engine", "ptrace", "--pid", &pid])
        .exits(125)
        .says("already traced");
    stop_server(server);
    first.finish().success();
    scratch
        .stepdiff(&["record", "-o", "t", "--pid", &pid])
        .exits(125)
        .says("no process");
}
