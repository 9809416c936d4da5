//! `why`, `demo` and the HTML report.

mod causes;
mod chains;
mod page;
mod safety;
mod tracing;

use crate::support::{Ran, STEPDIFF, Scratch, installed, is_root, run};
use crate::{require, test_each};
use serde_json::{Value, json};

/// Most tests are about the cause, which needs few statements; choosing them has tests of its own.
const OWN_CODE: [&str; 2] = ["--file", "picky.c"];

/// For a test that looks at no finding.
const CAUSE_ONLY: [&str; 1] = ["--cause-only"];

fn picky() -> Scratch {
    let scratch = Scratch::new();
    scratch.build("gcc", "why/picky.c", "picky");
    scratch
}

fn why(scratch: &Scratch, good: &str, bad: &str, flags: &[&str]) -> Ran {
    scratch.stepdiff(&[&["why", "--good", good, "--bad", bad], flags].concat())
}

fn report(scratch: &Scratch, good: &str, bad: &str, flags: &[&str]) -> Value {
    why(
        scratch,
        good,
        bad,
        &[&["--json", "--runs=2"], &OWN_CODE[..], flags].concat(),
    )
    .exits(1)
    .json()
}

fn has_lines_of_libc(scratch: &Scratch) -> bool {
    let point = r#"process("/lib/x86_64-linux-gnu/libc.so.6").function("*@posix/getopt.c")"#;
    scratch.stepdiff(&["-l", point]).stdout.contains("getopt.c")
}

/// The keys of a report's cause that name it.
fn named_cause(report: &Value) -> Value {
    let mut cause = report["cause"].clone();
    if let Some(keys) = cause.as_object_mut() {
        keys.retain(|key, _| ["kind", "name", "confirmed", "with"].contains(&key.as_str()));
    }
    cause
}

fn cause(kind: &str, name: &str, confirmed: bool) -> Value {
    json!({"kind": kind, "name": name, "confirmed": confirmed, "with": []})
}

/// `NAME1=x NAME2=x …`
fn innocents(stem: &str, count: usize) -> String {
    (0..count)
        .map(|index| format!("{stem}{index}=x "))
        .collect()
}

fn record(scratch: &Scratch, trace: &str, line: &str) {
    scratch.stepdiff(&[
        "record", "-o", trace, "--name", "picky", "--", "bash", "-c", line,
    ]);
}

fn is_proved_and_reproduced(good: &str, bad: &str, kind: &str, name: &str) {
    let scratch = picky();
    scratch.write("here/setting", "1");
    let good = format!("export DESK=1; {good}");
    let bad = format!("export JOB=2; umask 7; {bad}");
    let report = report(&scratch, &good, &bad, &CAUSE_ONLY);
    assert_eq!(named_cause(&report), cause(kind, name, true), "{report:#}");
    let repro = report["proof"]["reproduce"].as_str().unwrap();
    assert!(!repro.contains("JOB") && !repro.contains("DESK"), "{repro}");
    run(&mut scratch.command("bash", &["-c", repro])).exits(1);
}

test_each!(is_proved_and_reproduced {
    set_variable("./picky env", "GUILTY='a b' ./picky env", "env", "GUILTY"),
    unset_variable("HOME=/ ./picky home", "env -u HOME ./picky home", "env", "HOME"),
    argument("./picky arg x right", "./picky arg -v x wrong", "arg", "4"),
    directory("cd here; ../picky file", "./picky file", "cwd", "cwd"),
    limit("./picky limit", "ulimit -n 20; ./picky limit", "rlimit", "RLIMIT_NOFILE"),
    closed_stdin("./picky stdin", "./picky stdin <&-", "fd", "0"),
    terminal("./picky terminal >/dev/ptmx", "./picky terminal", "fd", "1"),
    ignored_signal("./picky signal", "trap '' USR1 HUP; ./picky signal", "signal", "SIGUSR1"),
    blocked_signal("./picky signal", "env --block-signal=USR2 ./picky signal", "signal", "SIGUSR2"),
});

#[test]
fn one_variable_among_sixty_is_proved_with_and_without_debug_info() {
    let scratch = picky();
    let (good, bad) = (
        innocents("A", 30) + "./picky env",
        innocents("Z", 29) + "GUILTY=1 ./picky env",
    );
    let report = why(&scratch, &good, &bad, &["--json"]).exits(1).json();
    assert_eq!(named_cause(&report), cause("env", "GUILTY", true));
    assert_eq!(report["findings"][0]["function"], "guilty");
    assert_eq!(report["context"].as_array().unwrap().len(), 60);

    scratch.shell("strip picky");
    let report = why(&scratch, &good, &bad, &["--json"]).exits(1).json();
    assert_eq!(named_cause(&report), cause("env", "GUILTY", true));
    assert_eq!(
        report["findings"][0]["variable"], "getenv(\"GUILTY\")",
        "{report:#}"
    );
    assert!(
        report["look_next"].to_string().contains("with -g"),
        "{report:#}"
    );
}

#[test]
fn two_things_that_are_needed_together_are_both_named() {
    let bad = innocents("M", 9) + "FIRST=1 SECOND=1 ./picky both";
    let cause = &report(&picky(), "./picky both", &bad, &CAUSE_ONLY)["cause"];
    assert_eq!(
        (&cause["name"], &cause["with"]),
        (&json!("FIRST"), &json!([{"kind": "env", "name": "SECOND"}]))
    );
    assert_eq!(cause["confirmed"], true);
}

#[test]
fn the_target_is_found_among_the_programs_of_a_line() {
    let line = |setting| format!("mkdir -p d; timeout 100 env {setting} ./picky print | cat; ls d");
    assert_eq!(
        named_cause(&report(
            &picky(),
            &line("A=1"),
            &line("GUILTY=1"),
            &CAUSE_ONLY
        )),
        cause("env", "GUILTY", true)
    );
}

#[test]
fn runs_are_judged_by_the_plainest_sign() {
    let scratch = picky();
    let check = ["--check", "grep -q yes && test $STEPDIFF_STATUS = 0"];
    let cases: [(&str, &str, &[&str], &str, &str); 4] = [
        (
            "./picky print",
            "X=1 GUILTY=1 ./picky print",
            &[],
            "output",
            "GUILTY",
        ),
        (
            "./picky print",
            "X=1 GUILTY=1 ./picky print",
            &check,
            "check",
            "GUILTY",
        ),
        (
            "rm -f made; umask 22; ./picky create",
            "rm -f made; umask 77; X=1 ./picky create",
            &[],
            "files written",
            "umask",
        ),
        (
            "./picky quiet",
            "X=1 GUILTY=1 ./picky quiet",
            &[],
            "divergence",
            "GUILTY",
        ),
    ];
    for (good, bad, flags, judge, name) in cases {
        let report = report(&scratch, good, bad, &[flags, &CAUSE_ONLY].concat());
        assert_eq!(
            (&report["proof"]["judged_by"], &report["cause"]["name"]),
            (&json!(judge), &json!(name))
        );
        assert_eq!(report["cause"]["confirmed"], true);
    }
}

#[test]
fn a_clock_that_ticks_between_runs_is_no_sign() {
    // It shows one time to the second and the third run, which are both bad ones.
    let line =
        |setting| format!("echo >>runs; echo $(($(wc -l <runs) / 2)); {setting} ./picky print");
    let report = report(
        &picky(),
        &line("A=1"),
        &line("GUILTY=1"),
        &["--name", "picky", "--cause-only"],
    );
    assert_eq!(named_cause(&report), cause("env", "GUILTY", true));
}

#[test]
fn another_user_is_proved() {
    require!(is_root(), "changing ids needs root");
    let scratch = picky();
    scratch.shell("chmod 755 .");
    let bad = "X=1 setpriv --reuid=65534 --regid=65534 --clear-groups ./picky root";
    assert_eq!(
        named_cause(&report(&scratch, "./picky root", bad, &[])),
        cause("id", "uid", true)
    );
}

#[test]
fn like_runs_do_not_diverge() {
    let report = why(
        &picky(),
        "A=1 ./picky print",
        "B=2 ./picky print",
        &["--json"],
    )
    .exits(0)
    .json();
    assert_eq!(
        (&report["cause"], &report["findings"]),
        (&Value::Null, &json!([]))
    );
}

#[test]
fn a_flaky_failure_is_called_flaky_and_blamed_on_nothing() {
    let report = report(&picky(), "./picky flaky", "X=1 ./picky flaky", &[]);
    assert_eq!(
        (&report["proof"]["flaky"], &report["cause"]),
        (&json!(true), &Value::Null)
    );
}

#[test]
fn runs_are_announced_and_bounded() {
    let scratch = picky();
    let bad = "echo >>runs; X=1 GUILTY=1 ./picky env";
    let flags = ["--json", "--name", "picky", "--max-runs", "7"];
    let report = why(&scratch, "echo >>runs; ./picky env", bad, &flags)
        .exits(1)
        .says("at most 7 runs")
        .json();
    assert_eq!(std::fs::read(scratch.path("runs")).unwrap().len(), 7);
    assert_eq!(report["cause"], Value::Null);
    assert!(
        report["proof"]["bounded"] == true
            && report["proof"]["bounds"].to_string().contains("--max-runs")
    );

    why(
        &scratch,
        "GUILTY=1 ./picky hang",
        "true",
        &["--timeout", "0.3"],
    )
    .exits(2)
    .says("raise --timeout");
}

#[test]
fn a_check_that_passes_both_sides_gives_way_to_the_other_signs() {
    let report = report(
        &picky(),
        "./picky env",
        "GUILTY=1 ./picky env",
        &["--check", "true", "--cause-only"],
    );
    assert_eq!(
        (&report["proof"]["judged_by"], &named_cause(&report)),
        (&json!("exit status"), &cause("env", "GUILTY", true))
    );
}

#[test]
fn a_hang_is_a_failure_like_any_other() {
    let report = report(
        &picky(),
        "./picky hang",
        "GUILTY=1 ./picky hang",
        &["--name", "picky"],
    );
    assert_eq!(named_cause(&report), cause("env", "GUILTY", true));
}

#[test]
fn a_run_is_over_when_its_command_is() {
    let flags = ["--json", "--name=picky", "--runs=1", "--max-runs=2"];
    let proof = &why(
        &picky(),
        "./picky daemon",
        "GUILTY=1 ./picky daemon",
        &flags,
    )
    .exits(1)
    .json()["proof"];
    assert_eq!(
        (&proof["good"], &proof["bad"]),
        (&json!("exit status 0"), &json!("exit status 1"))
    );
}

#[test]
fn a_closed_descriptor_is_not_taken_for_the_file_that_had_its_number() {
    let scratch = picky();
    record(&scratch, "good", "./picky status");
    record(&scratch, "bad", "./picky status <&-");
    let origin = &scratch
        .stepdiff(&["diff", "--json", "good", "bad"])
        .exits(1)
        .json()["findings"][0];
    assert_eq!(
        (&origin["variable"], &origin["bad"]),
        (&json!("stat(fd 0)"), &json!("EBADF"))
    );
}

#[test]
fn mistakes_are_named() {
    let scratch = picky();
    why(&scratch, "./picky env", "./pikcy env", &["--name", "picky"])
        .exits(2)
        .says("no process named picky");
    why(
        &scratch,
        "./picky env",
        "GUILTY=1 ./picky env",
        &["--probe", "process.nonsense"],
    )
    .exits(2)
    .says("nonsense");
    scratch
        .stepdiff(&["why", "--good", "true"])
        .exits(2)
        .says("--bad");
    scratch
        .stepdiff(&["why", "picky", "picky"])
        .exits(2)
        .says("not a stepdiff trace");
}

#[test]
fn secrets_stay_out_of_reports_unless_asked_for() {
    let scratch = picky();
    let ask = |flags: &[&str]| {
        let flags = [&OWN_CODE[..], &["--html", "page"], flags].concat();
        let ran = why(
            &scratch,
            "./picky secret",
            "API_TOKEN=hunter22 ./picky secret",
            &flags,
        )
        .exits(1);
        [
            ran.stdout + &ran.stderr,
            std::fs::read_to_string(scratch.path("page")).unwrap(),
        ]
        .map(|text| text.contains("hunter22"))
    };
    assert_eq!(
        [ask(&[]), ask(&["--json"]), ask(&["--show-secrets"])],
        [[false; 2], [false; 2], [true; 2]]
    );

    let good = "./picky env --password=swordfish --api-token hunter22";
    // The second good line cannot fail, so what reproduces the failure is the user's own bad line.
    let bad = format!("GUILTY=1 {good}");
    for good in [good.to_owned(), format!("{good} || true")] {
        let shown = report(&scratch, &good, &bad, &["--name", "picky"]).to_string();
        assert!(shown.contains("--password=<hidden>"), "{shown}");
        assert!(
            !shown.contains("swordfish") && !shown.contains("hunter22"),
            "{shown}"
        );
    }
}

#[test]
fn two_traces_are_run_again_wherever_their_output_went() {
    let scratch = picky();
    scratch.write("log", "");
    record(&scratch, "good", "./picky print >>log");
    record(
        &scratch,
        "bad",
        &format!(
            "cd /; env -i {} GUILTY=$'\\xff' ~-/picky print >/dev/null <&-",
            innocents("V", 20)
        ),
    );
    let log = std::fs::read(scratch.path("log")).unwrap();
    let report = scratch
        .stepdiff(&["why", "--json", "good", "bad"])
        .exits(1)
        .says("picky print")
        .json();
    assert_eq!(named_cause(&report), cause("env", "GUILTY", true));
    assert_eq!(report["findings"][0]["function"], "guilty");
    assert_eq!(std::fs::read(scratch.path("log")).unwrap(), log);

    let report = scratch
        .stepdiff(&["why", "--json", "--max-runs=1", "good", "bad"])
        .exits(1)
        .json();
    assert_eq!(
        (
            &report["proof"]["bounded"],
            &report["findings"][0]["function"]
        ),
        (&json!(true), &json!("guilty"))
    );
}

#[test]
fn traces_that_differ_in_a_descriptor_or_only_inside_are_proved_too() {
    let scratch = picky();
    let cases = [
        (
            "./picky terminal >/dev/ptmx",
            "X=1 ./picky terminal | cat",
            cause("fd", "1", true),
        ),
        (
            "./picky quiet",
            "X=1 GUILTY=1 ./picky quiet >/dev/null",
            cause("env", "GUILTY", true),
        ),
        (
            "echo 1 >setting; ./picky file",
            "rm setting; X=1 ./picky file",
            cause("file", scratch.path("setting").to_str().unwrap(), false),
        ),
    ];
    for (good, bad, cause) in cases {
        record(&scratch, "good", good);
        record(&scratch, "bad", bad);
        assert_eq!(
            named_cause(
                &scratch
                    .stepdiff(&["why", "--json", "good", "bad"])
                    .exits(1)
                    .json()
            ),
            cause,
            "{bad}"
        );
    }
}

#[test]
fn the_demo_ends_with_the_proved_cause() {
    let shown = Scratch::new().stepdiff(&["demo"]).success().stdout;
    let (_, verdict) = shown.split_once("$ stepdiff why").unwrap();
    assert!(
        verdict.contains("opt.c:") && verdict.contains("the good run goes bad"),
        "{shown}"
    );
    assert!(
        verdict
            .trim_end()
            .lines()
            .last()
            .unwrap()
            .contains("POSIXLY_CORRECT"),
        "{shown}"
    );
}

mod oracles {
    use super::*;

    #[test]
    fn the_cause_in_the_real_smbstatus_is_proved() {
        require!(
            is_root() && installed("smbstatus"),
            "it needs root and Samba"
        );
        // It writes under these folders.
        let private = "for d in /run /var/log /var/lib/samba /var/cache; do mount -t tmpfs none $d; done; mkdir /run/samba";
        let bad = innocents("V", 20) + "POSIXLY_CORRECT=1 smbstatus --version";
        let line =
            format!("{private}; exec \"$0\" why --json --good 'smbstatus --version' --bad '{bad}'");
        let ran =
            run(&mut Scratch::new()
                .command("unshare", &["--mount", "bash", "-ec", &line, STEPDIFF]));
        assert_eq!(
            named_cause(&ran.exits(1).json()),
            cause("env", "POSIXLY_CORRECT", true)
        );
    }
}
