//! `diff` on text logs, with wdiff as the oracle.

use crate::require;
use crate::support::{Ran, STEPDIFF, Scratch, installed, run};

const GOOD: &str = "one two three\nfour five six\nseven Eight\nsame line x of y\nend a b\n";
const BAD: &str =
    "one  2 three\nfour six\nnew line here\n  and more seven eight\nsame line of the of y\nend\n";

fn diff(good: impl AsRef<[u8]>, bad: impl AsRef<[u8]>, flags: &[&str]) -> Ran {
    let scratch = Scratch::new();
    scratch.write("good", good);
    scratch.write("bad", bad);
    scratch.stepdiff(&[&["diff"], flags, &["good", "bad"]].concat())
}

#[test]
fn output_and_status_are_wdiffs_under_each_flag() {
    require!(installed("wdiff"), "wdiff is not installed");
    let scratch = Scratch::new();
    for (name, text) in [("good", GOOD), ("bad", BAD), ("empty", "")] {
        scratch.write(name, text);
    }
    let flags = [
        "",
        "-1",
        "-2",
        "-3",
        "-12",
        "-13",
        "-23",
        "-123 -s",
        "-s",
        "-i",
        "-n",
        "-3n",
        "-w < -x > -y -( -z )",
    ];
    for files in [
        "good bad",
        "bad good",
        "good good",
        "empty bad",
        "good empty",
    ] {
        for flags in flags {
            let args: Vec<&str> = flags.split_whitespace().chain(files.split(' ')).collect();
            let oracle = run(&mut scratch.command("wdiff", &args));
            let ours = scratch.stepdiff(&[&["diff", "--no-mask"], &args[..]].concat());
            assert_eq!(
                (ours.status, ours.stdout),
                (oracle.status, oracle.stdout),
                "{args:?}"
            );
        }
    }
}

#[test]
fn pids_and_addresses_are_masked() {
    let log = |pid: u32, page: u64| {
        let (heap, stack, low) = (
            0x55d0_0000_02a0 + page,
            0x7ffc_0000_0f10 + page,
            0x1ab_72a0 + page,
        );
        format!(
            "{pid} process(\"/bin/x\").statement(\"f@x.c:3\") p={heap:#x} s={{.next={stack:#x}}} low={low:#x}\n\
             host x[{pid}]: wrote /tmp/x.{pid} for pid={} at {stack:x} or {stack}\n",
            pid + 1
        )
    };
    diff(log(4711, 0), log(31337, 0x35000), &[]).exits(0);
    diff(log(4711, 0), log(31337, 0x35000), &["--no-mask"]).exits(1);
    diff(
        "5120 enter x=1\n5120 leave\n",
        "77013 enter x=1\n77013 leave\n",
        &[],
    )
    .exits(0);
}

#[test]
fn what_only_looks_like_noise_still_shows() {
    let pairs = [
        ("p=0x7ffd12345678", "p=0x0"),
        ("handler=0x0", "handler=0x1"),
        ("pid=4711", "pid=-1"),
        ("pid=4711", "pid=0"),
        ("flags=0x1000002", "flags=0x3000002"),
        ("fd=0", "fd=3"),
        ("200 GET /\n200 GET /a", "404 GET /\n404 GET /a"),
        ("time=1700000000", "time=1700003600"),
        ("{.p=0x7ffd12345678,.n=1}", "{.p=0x7ffc00001230,.n=2}"),
    ];
    for (good, bad) in pairs {
        assert_eq!(diff(good, bad, &[]).status, 1, "{good} against {bad}");
    }
}

#[test]
fn a_size_that_equals_one_runs_pid_is_no_difference() {
    diff("pid=4096 size=4096", "pid=5000 size=4096", &[]).exits(0);
}

#[test]
fn a_mask_of_ones_own_may_span_words() {
    let mask = ["--mask", r"^\w+ +\d+ [\d:]+"];
    diff("May  9 23:59:01 up\n", "May 10 00:00:07 up\n", &mask).exits(0);
    let changed = diff("May  9 23:59:01 up\n", "May 10 00:00:07 down\n", &mask).exits(1);
    assert_eq!(changed.stdout, "May 10 00:00:07 [-up-] {+down+}\n");
    diff("", "", &["--mask", "("])
        .exits(2)
        .says("unclosed group");
}

#[test]
fn however_a_log_was_saved_it_compares_as_a_clean_one() {
    let (clean, other) = ("café open\nx=1\n", "café open\nx=2\n");
    let utf16: Vec<u8> = "\u{feff}café open\r\nx=1\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let saved: [&[u8]; 5] = [
        "café open\r\nx=1\r\n".as_bytes(),
        "\u{feff}café open\nx=1\n".as_bytes(),
        "\x1b[1;31mcafé\x1b[0m op\x1b[Ken\nx=1\n".as_bytes(),
        "café open\nx=1".as_bytes(),
        &utf16,
    ];
    for log in saved {
        diff(log, clean, &[]).exits(0);
        assert_eq!(
            diff(other, log, &[]).exits(1).stdout,
            "café open\n[-x=2-]\n{+x=1+}\n"
        );
    }
}

#[test]
fn raw_bytes_are_compared_and_shown_escaped() {
    assert_eq!(
        diff(b"a \0\x01\x07", b"a \0\x02\x1b", &[]).exits(1).stdout,
        "a [-\\x00\\x01\\x07-] {+\\x00\\x02\\x1b+}\n"
    );
}

#[test]
fn bytes_that_are_not_utf8_are_compared_as_bytes_and_shown_escaped() {
    let good = b"caf\xe9 user=Ren\xe9e x=1\n";
    let bad = b"caf\xe9 user=Ren\xe8e x=1\n";
    diff(good, good, &[]).exits(0);
    let shown = diff(good, bad, &[]).exits(1).stdout;
    assert_eq!(
        shown,
        "caf\\xe9 [-user=Ren\\xe9e-] {+user=Ren\\xe8e+} x=1\n"
    );
    diff(good, bad, &["--mask", r"user=\S+"]).exits(0);
}

#[test]
fn logs_may_be_pipes() {
    let line = format!("'{STEPDIFF}' diff <(echo a b) <(echo a c)");
    assert_eq!(
        run(&mut Scratch::new().command("bash", &["-c", &line]))
            .exits(1)
            .stdout,
        "a [-b-] {+c+}\n"
    );
}

#[test]
fn json_gives_each_change_with_its_line() {
    let report = diff("pid=4711\nx 1\n", "pid=4712\nnew\nx 2\n", &["--json"])
        .exits(1)
        .json();
    let last = &report["findings"][1];
    assert_eq!((&last["line"], &last["bad_line"]), (&2.into(), &3.into()));
    assert_eq!((&last["good"], &last["bad"]), (&"1".into(), &"2".into()));
    assert_eq!(report["set_aside"]["pid"], 1);
}

#[test]
fn two_traces_have_a_word_view_without_their_noise() {
    let scratch = Scratch::new();
    scratch.build("gcc", "why/picky.c", "picky");
    for (trace, setting) in [("good", "A=1"), ("again", "A=1"), ("bad", "GUILTY=1")] {
        scratch
            .stepdiff(&[
                "record", "-o", trace, "--", "env", setting, "./picky", "quiet",
            ])
            .success();
    }
    assert!(
        scratch
            .stepdiff(&["diff", "--words", "good", "again"])
            .exits(0)
            .stdout
            .contains("level=1")
    );
    let shown = scratch
        .stepdiff(&["diff", "-3", "good", "bad"])
        .exits(1)
        .stdout;
    assert!(
        shown.contains("[-level=1-] {+level=2+}") && !shown.contains("argv"),
        "{shown}"
    );
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let scratch = Scratch::new();
    scratch.write("plain", "10:00:02.000 late\n10:00:01.000 early\n");
    let expected = scratch
        .stepdiff(&["show", "--sort", "plain"])
        .success()
        .stdout;
    for saving in [
        "gzip",
        "xz",
        "tr '\\n' '\\r'",
        "sed 's/$/\\r/'",
        "{ head -c 100000 /dev/zero; cat; }",
    ] {
        scratch.shell(&format!("{saving} <plain >saved"));
        scratch.stepdiff(&["diff", "plain", "saved"]).exits(0);
        let sorted = scratch.stepdiff(&["show", "--sort", "saved"]).success();
        assert_eq!(sorted.stdout, expected, "{saving}");
    }
    scratch.write("other", "BZh91AY&SY....");
    scratch
        .stepdiff(&["diff", "plain", "other"])
        .exits(2)
        .says("bzcat");
}

#[test]
fn addresses_are_masked_wherever_the_kernel_has_put_the_mappings() {
    let good = "a=0x2b10aa266120 b=0x14a3c9e01a40 c=0x7f11aa001000 flags=0x2\n";
    let bad = "a=0x2ac8a3a79120 b=0x1530f1c7ba40 c=0x7f5bb0e31000 flags=0x6\n";
    let changed = diff(good, bad, &["-3"]).exits(1).stdout;
    assert_eq!(changed.matches("0x").count(), 2, "{changed}");
}
