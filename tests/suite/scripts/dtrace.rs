//! The `dtrace` command. The language itself is tested by the files in `tests/scripts/d`.

use super::{assert_fits, shop};
use crate::require;
use crate::support::{STEPDIFF, Scratch, fixture, is_root, run};
use std::os::unix::fs::symlink;

#[test]
fn a_program_is_built_from_its_provider_and_traced() {
    let scratch = Scratch::new();
    scratch.write(
        "provider.d",
        "provider counter { probe went__up(int by, char *why); };\n",
    );
    scratch
        .stepdiff(&["dtrace", "-h", "-s", "provider.d"])
        .success();
    scratch.shell(&format!(
        "gcc -O2 -I. -c '{}'",
        fixture("scripts/counter.c").display()
    ));
    scratch
        .stepdiff(&["dtrace", "-G", "-s", "provider.d", "counter.o"])
        .success();
    assert_eq!(
        scratch
            .shell("gcc -o counter counter.o provider.o && ./counter")
            .stdout,
        "enabled 0\n"
    );
    let program = r#"counter$target:::went-up { printf("%d %s\n", arg0, copyinstr(arg1)); }"#;
    let ran = scratch.stepdiff(&["dtrace", "-qn", program, "-c", "./counter"]);
    assert_eq!(ran.success().stdout, "enabled 1\n-2 twice\n\n");
}

#[test]
fn a_file_runs_by_its_first_line() {
    let scratch = Scratch::new();
    symlink(STEPDIFF, scratch.path("dtrace")).unwrap();
    for interpreter in [
        format!("{} -qs", scratch.path("dtrace").display()),
        format!("{STEPDIFF} dtrace -qs"),
    ] {
        scratch.write(
            "add.d",
            format!("#!{interpreter}\nBEGIN {{ trace($1 + 1); exit(3); }}\r\n"),
        );
        let ran =
            run(&mut scratch.command("sh", &["-c", "cp add.d add && chmod +x add && ./add 41"]));
        assert_eq!(ran.exits(3).stdout.trim(), "42");
    }
}

#[test]
fn probes_are_listed_and_have_default_columns() {
    let scratch = shop("gcc -O0");
    let listed = scratch
        .stepdiff(&["dtrace", "-ln", "pid$target::fill:", "-c", "./shop"])
        .success();
    assert_fits(
        &listed.stdout,
        "   ID   PROVIDER ... NAME\n... shop ... fill entry\n... shop ... fill return\n",
    );
    let ran = scratch.stepdiff(&[
        "dtrace",
        "-n",
        "pid$target::check:return { trace((int)arg1); }",
        "-c",
        "./shop",
    ]);
    assert_fits(
        ran.success().says("matched 1 probe").stdout.trim_end(),
        "CPU ... FUNCTION:NAME\n... check:return ... 0\n... check:return ... -1",
    );
}

#[test]
fn processes_and_system_calls_need_no_root() {
    require!(is_root(), "only root can become another user");
    let scratch = shop("gcc -O0");
    let program = r#"proc:::create { @["forks"] = count(); } proc:::lwp-exit { @["threads"] = count(); }
        syscall::close:entry /arg0 == 1234/ { @["closes"] = count(); } END { printa("%s %@d\n", @); }"#;
    let ran = run(scratch
        .unprivileged()
        .args(["dtrace", "-qn", program, "-c", "./shop together"]));
    assert_eq!(ran.success().stdout, "closes 1\nforks 1\nthreads 6\n\n");
    run(scratch
        .unprivileged()
        .args(["dtrace", "-n", "sdt:::sched_process_exec", "-c", "./shop"]))
    .exits(1)
    .says("root");
}
