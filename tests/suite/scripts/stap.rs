//! What is there for those who come from `stap`: its name, its flags, and its ways to name values.

use crate::support::{STEPDIFF, Scratch, run};

#[test]
fn the_first_pass_checks_only_the_syntax() {
    let scratch = Scratch::new();
    let parse = |script| scratch.stepdiff(&["-p1", "-e", script]);
    parse("probe no.such.point { unknown(1 + \"a\") }").success();
    parse("probe begin { return }")
        .exits(1)
        .says("in no function");
    parse("function f(a, a) {}").exits(1).says("declared twice");
    parse("%( arch > \"a\" %? probe begin {} %)")
        .exits(1)
        .says("no order");
}

#[test]
fn flags_add_scripts_and_choose_a_release() {
    let scratch = Scratch::new();
    let script =
        "probe begin { println(%( systemtap_v < \"3.0\" %? \"old\" %: \"new\" %), argv[1]) }";
    let ran = scratch.stepdiff(&[
        "--compatible=2.9",
        "-G",
        "argc=1",
        "-G",
        "argv_1=er",
        "-e",
        script,
        "-E",
        "probe begin(1) { exit() }",
    ]);
    assert_eq!(ran.success().stdout, "older\n");
    scratch
        .stepdiff(&["-W", "-e", "probe oneshot { println(x + 1) }"])
        .exits(1)
        .says("-W");
}

#[test]
fn under_the_name_stap_it_refuses_what_systemtap_does() {
    let scratch = Scratch::new();
    let link = scratch.path("stap");
    std::os::unix::fs::symlink(STEPDIFF, &link).unwrap();
    let script = "global a function add() { a[2] = 1 } probe oneshot { a[1] = 1; foreach (k in a) add(); println(a[2]) }";
    assert_eq!(scratch.stepdiff(&["-e", script]).success().stdout, "1\n");
    run(&mut scratch.command(&link, &["-e", script]))
        .exits(1)
        .says("within a `foreach`");
    let ran = run(&mut scratch.command(&link, &["-e", "probe oneshot { println(7) }"]));
    assert_eq!(ran.success().stdout, "7\n");
}

#[test]
fn enumerators_and_parts_of_registers_have_values() {
    let scratch = Scratch::new();
    scratch.build("g++ -O0", "scripts/constants.cc", "constants");
    let script = r#"probe process.mark("bytes") {
        printf("%x %x %x\n", $arg1, $arg2, $arg3)
        printdln(" ", $OUTER, $INNER, $light->GREEN, @var("OUTER"))
    }"#;
    let ran = scratch.stepdiff(&["-e", script, "-c", "./constants"]);
    assert_eq!(ran.success().stdout, "12 34 1234\n-3 7 2 -3\n");
}

#[test]
fn under_the_name_stap_scripts_do_what_they_do_in_systemtap() {
    let scratch = Scratch::new();
    let link = scratch.path("stap");
    std::os::unix::fs::symlink(STEPDIFF, &link).unwrap();
    let stap = |words: &[&str]| run(&mut scratch.command(&link, words));

    let unused = "probe oneshot { unread = $missing; println(1) }";
    assert_eq!(
        stap(&["-e", unused]).success().says("never read").stdout,
        "1\n"
    );
    stap(&["-u", "-e", unused]).exits(1);
    scratch.stepdiff(&["-e", unused]).exits(1);

    let values = r#"probe oneshot {
        printdln(" ", strtol(" 1", 10), strlen("a\0b"), string_quoted("\xc3\xa9"))
        warn("again"); warn("again")
    }"#;
    let ran = stap(&["-G", "unknown=1", "-e", values]).success();
    assert_eq!(ran.stdout, "0 1 \"\\u00E9\"\n");
    assert_eq!(ran.stderr.matches("WARNING: again").count(), 1);
}

#[test]
fn an_old_release_has_no_sum_of_nothing() {
    let script = "global s probe oneshot { if (pid() == 0) s <<< 1; println(@sum(s)) }";
    let scratch = Scratch::new();
    assert_eq!(scratch.stepdiff(&["-e", script]).success().stdout, "0\n");
    scratch
        .stepdiff(&["--compatible=1.4", "-e", script])
        .exits(1)
        .says("empty");
}
