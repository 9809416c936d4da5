//! Scripts that wait, attach or are listed. `files` runs those that are only files.

mod coverage;
mod dtrace;
mod examples;
mod files;
mod kernel;
mod stap;

use crate::support::{
    NO_UPROBES, Running, STEPDIFF, Scratch, fixture, has_fanotify, has_uprobes, installed,
    unique_name, wait_until,
};
use crate::{require, test_each_engine};
use nix::sys::signal::Signal;
use regex::Regex;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

const SHOP: &str = "scripts/shop.c";

fn shop(compiler: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.build(&format!("{compiler} -pthread"), SHOP, "shop");
    scratch
}

/// Whether the text is the pattern, in which `...` stands for any text within a line.
fn fits(text: &str, pattern: &str) -> bool {
    let parts: Vec<_> = pattern.split("...").map(regex::escape).collect();
    Regex::new(&format!("^{}$", parts.join(".*")))
        .unwrap()
        .is_match(text)
}

#[track_caller]
fn assert_fits(text: &str, pattern: &str) {
    assert!(fits(text, pattern), "expected\n{pattern}\nfound\n{text}");
}

/// Starts a script that waits for a name. It watches only the scratch folder.
fn waiting(scratch: &Scratch, script: &str) -> Running {
    Running::start(
        scratch
            .command(STEPDIFF, &["-e", script])
            .env("PATH", scratch.dir()),
    )
    .until_ready()
}

#[test]
fn every_statement_of_a_program_that_starts_later_is_printed() {
    let (scratch, name) = (Scratch::new(), unique_name("sh"));
    require!(has_fanotify(), "only root can catch a start for certain");
    let program = scratch.build("gcc -O0 -pthread", SHOP, &name);
    let script = waiting(
        &scratch,
        &format!(r#"probe process("{name}").statement("*@*:*") {{println (pid(), " ", pp())}}"#),
    );
    let pids = [(); 2].map(|()| {
        let child = Running::start(&mut scratch.command(&program, &[]));
        let pid = child.pid();
        child.finish().success();
        pid
    });
    script.signal(Signal::SIGINT);
    let printed = script.finish().success().stdout;
    let [first, second] = pids.map(|pid| {
        printed
            .lines()
            .filter_map(|line| line.strip_prefix(&format!("{pid} ")))
            .collect::<Vec<_>>()
    });
    assert_fits(
        first[0],
        &format!(
            r#"process("{}").statement("main@.../shop.c:...")"#,
            program.display()
        ),
    );
    assert!(
        first.len() > 50 && first == second && first.len() * 2 == printed.lines().count(),
        "{printed}"
    );
}

#[test]
fn a_library_point_applies_to_the_programs_that_other_points_name() {
    let (scratch, name) = (Scratch::new(), unique_name("sh"));
    require!(has_fanotify(), "only root can catch a start for certain");
    scratch.write(
        "lib.c",
        "int twice(int n) { int sum = n + n; return sum; }\n",
    );
    scratch.write(
        "main.c",
        "int twice(int);\nint main(void) { int half = 21; return twice(half) != 42; }\n",
    );
    scratch.shell(&format!(
        "gcc -g -shared -fPIC -o libtwice.so lib.c; gcc -g -o {name} main.c ./libtwice.so; cp {name} other"
    ));
    let points = format!(
        r#"process("{name}").statement("*@*:*"), process("./libtwice.so").function("tw*").*"#
    );
    let body = format!(r#"{{if (execname()=="{name}") println (pid(), " ", pp()," ",$$vars$)}}"#);
    let script = waiting(&scratch, &format!("probe {points}\n  {body}"));
    scratch.shell(&format!("./other; ./{name}"));
    script.signal(Signal::SIGTERM);
    let expected = "\
... process(\"/...\").statement(\"main@.../main.c:2\") half=...
... process(\"/.../libtwice.so\").function(\"twice@.../lib.c:1\").call n=21 sum=...
... process(\"/.../libtwice.so\").function(\"twice@.../lib.c:1\").exported n=21 sum=...
... process(\"/.../libtwice.so\").function(\"twice@.../lib.c:1\").return n=21 sum=...
";
    assert_fits(&script.finish().success().stdout, expected);
}

#[test]
fn a_library_alone_is_probed_in_every_process_that_the_script_cares_for() {
    require!(has_uprobes(), NO_UPROBES);
    let scratch = Scratch::new();
    scratch.write("lib.c", "int twice(int n) { return n + n; }\n");
    scratch.write(
        "main.c",
        "int twice(int);\nint main(int argc, char **argv) { return !twice(argc); }\n",
    );
    scratch.shell("gcc -g -shared -fPIC -o libtwice.so lib.c; gcc -o wanted main.c ./libtwice.so; cp wanted other");
    let body =
        r#"{ if (execname() != "wanted") next; println(execname(), " ", $n, " ", $return) }"#;
    let script = waiting(
        &scratch,
        &format!(r#"probe process("./libtwice.so").function("twice").return {body}"#),
    );
    scratch.shell("./wanted; ./other; ./wanted a b");
    script.signal(Signal::SIGINT);
    assert_eq!(script.finish().success().stdout, "wanted 1 2\nwanted 3 6\n");
}

test_each_engine!(a_guarded_mark_of_a_daemon_is_on_only_while_attached);
fn a_guarded_mark_of_a_daemon_is_on_only_while_attached(engine: &str) {
    require!(
        installed("dtrace"),
        "dtrace, from systemtap-sdt-dev, is not installed"
    );
    let scratch = Scratch::new();
    let (provider, source) = (fixture("scripts/provider.d"), fixture("scripts/courier.c"));
    scratch.shell(&format!(
        "dtrace -h -s {provider:?} -o provider.h; dtrace -G -s {provider:?} -o provider.o
         gcc -g -O2 -I. -o courier {source:?} provider.o"
    ));
    let script = r#"probe process.mark("packet__sent") {
        println($$provider, " ", @cast($arg1, "struct packet")->serial); if ($1 > 1) tracemem($arg1, $arg2) }"#;
    let mut daemon = Running::start(scratch.command("./courier", &[]).stdin(Stdio::piped()));
    let (mut input, mut sent) = (daemon.child.stdin.take().unwrap(), 0);
    let mut send = || {
        input.write_all(b"x").unwrap();
        sent += 1;
        wait_until("the daemon answers", || {
            daemon.stdout_so_far().lines().count() == sent
        });
    };
    send();
    let tracer = scratch.stepdiff_ready(&[
        "--engine",
        engine,
        "-x",
        &daemon.pid().to_string(),
        "-e",
        script,
        "2",
    ]);
    send();
    tracer.signal(Signal::SIGINT);
    let printed = tracer.finish().success().stdout;
    send();
    drop(input);
    assert_eq!(
        daemon.finish().success().stdout,
        "off\non\noff\n",
        "{engine}"
    );
    let row = "         0: 02 00 00 00 68 65 6c 6c 6f 00 00 00 00 00 00 00  ....hello.......";
    assert_eq!(
        printed.lines().step_by(2).collect::<Vec<_>>(),
        ["courier 2", row],
        "{engine}"
    );
}

test_each_engine!(the_calls_of_a_python_function_are_counted_exactly);
fn the_calls_of_a_python_function_are_counted_exactly(engine: &str) {
    require!(
        Path::new("/usr/bin/python3.11").exists(),
        "Debian's python3.11 is not installed"
    );
    let scratch = Scratch::new();
    scratch.write(
        "fib.py",
        "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\nfib(12)\n",
    );
    // In 3.11 the interpreter looks at its other marks only while `line` is probed.
    let script = r#"global calls
        probe python.call = process.mark("function__entry") { file = user_string($arg1); name = user_string($arg2) }
        probe process.mark("line") {}
        probe python.call { if (name == "fib") calls[file =~ "fib.py$", $arg3]++ }"#;
    let ran = scratch.stepdiff(&[
        "--engine",
        engine,
        "-e",
        script,
        "-c",
        "/usr/bin/python3.11 -IS fib.py",
    ]);
    assert_eq!(ran.success().stdout, "calls[1,1]=465\n", "{engine}");
}

#[test]
fn a_result_that_the_optimiser_dropped_is_not_defined() {
    let scratch = Scratch::new();
    scratch.write(
        "p.c",
        "volatile int sink;\n\
         static __attribute__((noinline)) int ignored(int n) { sink = -n; return n * 5; }\n\
         __attribute__((noinline)) int used(int n) { sink = n; return n * 7; }\n\
         int main(int argc, char **argv) { ignored(argc); return used(argc) != 7; }\n",
    );
    scratch.shell("gcc -g -O2 -o p p.c");
    let script = r#"probe process.function("ignored").return, process.function("used").return {
        println(ppfunc(), " ", @choose_defined($return, -1)) }"#;
    let ran = scratch.stepdiff(&["-c", "./p", "-e", script]).success();
    assert_eq!(ran.stdout, "ignored -1\nused 7\n");
}

#[test]
fn the_profile_timer_samples_a_running_thread() {
    let scratch = shop("gcc -O2");
    let daemon = Running::start(&mut scratch.command("./shop", &["spin"]));
    let script = r#"probe timer.profile { if (probefunc() == "spin") { println(usymname(ustack(1))); exit() } }"#;
    assert_eq!(
        scratch
            .stepdiff(&["-e", script, "-x", &daemon.pid().to_string()])
            .success()
            .stdout,
        "main\n"
    );
}

#[test]
fn verbose_says_which_handlers_stop_the_target() {
    let script = "probe process.function(\"total\") { x = $list->id }\nprobe process.function(\"fill\") { ubacktrace() }";
    let ran = shop("gcc -O0")
        .stepdiff(&["-v", "-e", script, "-c", "./shop"])
        .success();
    ran.says("function(\"total\"): 1 place; the handler is planned")
        .says("the handler stops the target: a backtrace needs the thread's stack (<input>:2:34)");
}

#[test]
fn a_script_without_a_target_ends_cleanly_on_a_signal() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let script = Scratch::new().stepdiff_ready(&[
            "-e",
            r#"probe timer.s(999) {} probe end { println("bye") }"#,
        ]);
        script.signal(signal);
        assert_eq!(script.finish().success().stdout, "bye\n");
    }
}

#[test]
fn a_script_comes_from_stdin_with_crlf_and_goes_to_a_file_or_a_closed_pipe() {
    let scratch = Scratch::new();
    scratch.write(
        "a.stp",
        b"\xef\xbb\xbfprobe oneshot {\r\n println(@1, $2, \"\xff\" == \"\\377\") # \xfe\r\n}\r\n",
    );
    assert_eq!(
        scratch
            .shell(&format!("{STEPDIFF:?} -o out - x -5 < a.stp; cat out"))
            .stdout,
        "x-51\n"
    );
    let endless =
        format!("set -o pipefail; {STEPDIFF:?} -e 'probe timer.ms(1) {{ println(1) }}' | head -1");
    assert_eq!(scratch.shell(&endless).stdout, "1\n");
    scratch
        .stepdiff(&["-e", "probe oneshot { println(1) }", "-o", "/dev/full"])
        .exits(1)
        .says("No space left");
    scratch
        .stepdiff(&["recrod"])
        .exits(1)
        .says("did you mean `stepdiff record`?");
}

#[test]
fn timers_and_the_aliases_of_a_library_can_be_listed() {
    let scratch = shop("gcc -O0");
    scratch.write(
        "lib/shop.stp",
        r#"probe shop.total = process("./shop").function("total") { name = "x"; id = $list->id }
probe shop.gone = process("./shop").function("gone") {}"#,
    );
    assert_eq!(
        scratch
            .stepdiff(&["-I", "lib", "-L", "shop.*"])
            .success()
            .stdout,
        "shop.total name:string id:long\n"
    );
    assert_eq!(
        scratch
            .stepdiff(&["-l", "timer.s(1), oneshot"])
            .success()
            .stdout,
        "oneshot\ntimer.s(1)\n"
    );
    scratch
        .stepdiff(&["-l", r#"kernel.function("f")"#])
        .exits(1)
        .says("inside the kernel");
}
