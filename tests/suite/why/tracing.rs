//! The re-runs of `why` in which statements are traced.

use super::{OWN_CODE, cause, has_lines_of_libc, named_cause, picky, why};
use crate::require;
use crate::support::{STEPDIFF, Scratch, run};

#[test]
fn a_long_run_is_traced_in_part_and_keeps_its_cause() {
    let flags = [
        "--name=picky",
        "--runs=1",
        "--engine=ptrace",
        "--max-hits=100",
    ];
    let flags = [&OWN_CODE[..], &["--json"], &flags].concat();
    let report = why(&picky(), "./picky long", "GUILTY=1 ./picky long", &flags)
        .exits(1)
        .json();
    assert_eq!(named_cause(&report), cause("env", "GUILTY", true));
    assert_eq!(report["findings"][0]["variable"], "getenv(\"GUILTY\")");
    let bounds = report["proof"]["bounds"].to_string();
    assert!(
        report["proof"]["bounded"] == true && bounds.contains("--max-hits"),
        "{report:#}"
    );
}

#[test]
fn ls_is_explained_inside_libc_without_hints() {
    let scratch = Scratch::new();
    require!(has_lines_of_libc(&scratch), "libc6-dbg is not installed");
    scratch.write("d/.hidden", "");
    let report = why(
        &scratch,
        "ls d -A",
        "POSIXLY_CORRECT=1 ls d -A",
        &["--json"],
    )
    .exits(1)
    .json();
    assert_eq!(named_cause(&report), cause("env", "POSIXLY_CORRECT", true));
    assert!(
        report["findings"][0]["function"]
            .as_str()
            .unwrap()
            .starts_with("_getopt_"),
        "{}",
        report["findings"][0]
    );
    assert_eq!(report["proof"]["reproduce"], "POSIXLY_CORRECT=1 ls d -A");
}

#[test]
fn the_uprobe_engine_is_refused_before_anything_runs() {
    let scratch = Scratch::new();
    why(&scratch, "touch ran", "touch ran", &["--engine", "uprobe"])
        .exits(2)
        .says("--engine uprobe");
    assert!(!scratch.path("ran").exists());
}

#[test]
fn a_command_that_fails_as_stepdiff_does_is_not_taken_for_a_failed_recording() {
    let scratch = picky();
    let imitation = "./picky env || { echo 'stepdiff: no such file' >&2; exit 125; }";
    let flags = [&OWN_CODE[..], &["--json", "--runs=1"]].concat();
    let report = why(
        &scratch,
        imitation,
        &format!("GUILTY=1 {imitation}"),
        &flags,
    )
    .exits(1)
    .json();
    assert_eq!(named_cause(&report), cause("env", "GUILTY", true));
}

#[test]
fn the_debug_log_tells_of_each_run_and_stays_out_of_the_runs() {
    let scratch = picky();
    let words = [
        "why",
        "--json",
        "--good",
        "./picky print",
        "--bad",
        "GUILTY=hunter22 ./picky print",
    ];
    let mut command = scratch.command(STEPDIFF, &words);
    let ran = run(command.args(OWN_CODE).env("STEPDIFF_LOG", "debug")).exits(1);
    let proof = &ran.json()["proof"];
    assert_eq!(proof["runs"], ran.stderr.matches("starting a run").count());
    assert_eq!(proof["bad"].as_str().unwrap().find("stderr"), None);
    assert!(!ran.says("trying a hybrid").stderr.contains("hunter22"));
}

#[test]
fn one_recorder_serves_all_runs_and_hands_none_of_its_state_on() {
    let scratch = picky();
    let note = "read persona </proc/self/personality; echo $PPID $(ulimit -Sn) $persona /proc/$$/fd/* >>notes";
    let script = r#"ulimit -Sn 100; "$0" why --runs=2 --name=picky --good "$1" --bad "$2""#;
    let [good, bad] = ["", "GUILTY=1"].map(|it| format!("{note}; {it} ./picky env"));
    run(&mut scratch.command("sh", &["-c", script, STEPDIFF, &good, &bad])).exits(1);
    let notes = std::fs::read_to_string(scratch.path("notes")).unwrap();
    let runs: Vec<Vec<&str>> = notes.lines().map(|it| it.split(' ').collect()).collect();
    let (first, last) = (&runs[0], &runs[runs.len() - 1]);
    for run in &runs {
        assert_eq!(
            (run[0], run[1], run.len()),
            (first[0], "100", first.len()),
            "{notes}"
        );
    }
    // Only the runs whose steps are recorded or forced have fixed addresses.
    assert!(runs.iter().any(|run| run[2] != first[2]), "{notes}");
    assert_eq!(last[2], first[2], "{notes}");
}

fn with_seeds() -> Scratch {
    let scratch = Scratch::new();
    scratch.build("gcc -pthread", "why/seeds.c", "seeds");
    scratch
}

/// What the fixture noted under `label` in each run of a whole `why`. The last two runs are those
/// whose statements were traced.
fn noted_in_each_run(scratch: &Scratch, label: &str) -> Vec<String> {
    let notes = std::fs::read_to_string(scratch.path("notes")).unwrap();
    notes
        .lines()
        .filter_map(|line| line.strip_prefix(label))
        .map(String::from)
        .collect()
}

fn explain_seeds(scratch: &Scratch) {
    why(
        scratch,
        "./seeds",
        "GUILTY=1 ./seeds",
        &["--runs=1", "--file", "seeds.c"],
    )
    .exits(1);
}

#[test]
fn traced_runs_share_a_hash_seed_in_every_thread_and_after_an_exec() {
    let scratch = with_seeds();
    explain_seeds(&scratch);
    for label in ["first ", "thread ", "exec "] {
        let seeds = noted_in_each_run(&scratch, label);
        assert_ne!(seeds[0], seeds[1], "a proof must hold for any seed");
        assert_eq!(seeds[seeds.len() - 2], seeds[seeds.len() - 1], "{label}");
    }
    let later = noted_in_each_run(&scratch, "again ");
    assert_ne!(later[later.len() - 2], later[later.len() - 1]);
}

#[test]
fn traced_runs_do_not_find_the_getrandom_of_the_vdso() {
    let scratch = with_seeds();
    scratch.shell("./seeds");
    require!(
        noted_in_each_run(&scratch, "vdso ")[0] == "1",
        "this kernel's vDSO has no getrandom"
    );
    explain_seeds(&scratch);
    // Each run looks before and after its exec.
    let found = noted_in_each_run(&scratch, "vdso ");
    assert_eq!(found[found.len() - 5..], ["1", "0", "0", "0", "0"]);
}
