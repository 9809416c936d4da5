//! The scripts under `tests/scripts`, which has a folder for each feature.
//!
//! A file that ends in `.d` in place of `.stp` is given to `stepdiff dtrace -q`.
//!
//! `tst.NAME.stp` must succeed and `err.NAME.stp` must exit with 1. Either prints what `NAME.out`
//! holds, or nothing. There, `...` stands for any text within a line. Comments at the top of a
//! script say how it is run:
//!
//! | Comment | Meaning |
//! |---|---|
//! | `// target: CMD` | under each engine with `-c CMD`; `./shop` is `fixtures/scripts/shop.c` |
//! | `// build: COMPILER FLAGS` | how that is built |
//! | `// args: WORDS` | more of the command line |
//! | `// says: TEXT` | stderr has this |
//! | `// root` | it is passed over where the kernel cannot be probed |
//! | `// stops` | it must stop the target; without this, it must not |

use super::kernel::{NO_TRACEPOINTS, has_tracepoints};
use super::{fits, shop};
use crate::require;
use crate::support::{NO_UPROBES, Ran, STEPDIFF, has_uprobes, run, skip};
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scripts");

struct ScriptCase {
    path: PathBuf,
    text: String,
}

impl ScriptCase {
    fn all_of(feature: &str) -> Vec<ScriptCase> {
        let mut cases = Vec::new();
        for entry in fs::read_dir(Path::new(SCRIPTS).join(feature)).unwrap() {
            let path = entry.unwrap().path();
            if path
                .extension()
                .is_some_and(|extension| extension == "stp" || extension == "d")
            {
                let text = fs::read_to_string(&path).unwrap();
                cases.push(ScriptCase { path, text });
            }
        }
        cases
    }

    /// What follows `key` in each comment that starts with it.
    fn comments(&self, key: &str) -> impl Iterator<Item = &str> {
        self.text
            .lines()
            .filter_map(move |line| line.strip_prefix("// ")?.strip_prefix(key))
    }

    fn target(&self) -> Option<&str> {
        self.comments("target: ").next()
    }

    fn run_in(&self, folder: &Path, flags: &[&str]) -> Ran {
        let mut command = Command::new(STEPDIFF);
        command.current_dir(folder).stdin(Stdio::null());
        if self.path.extension() == Some("d".as_ref()) {
            command.args(["dtrace", "-q"]).args(flags).arg("-s");
        } else {
            command.args(flags);
        }
        command.arg(&self.path);
        run(command.args(self.comments("args: ").flat_map(str::split_whitespace)))
    }

    fn is_right(&self, ran: &Ran, engine: Option<&str>) -> bool {
        if engine == Some("uprobe") && self.comments("stops").next().is_some() {
            return ran.status == 1 && ran.stderr.contains("must stop the target");
        }
        let name = self.path.file_name().unwrap().to_str().unwrap();
        let status = if name.starts_with("err.") { 1 } else { 0 };
        let output = fs::read_to_string(self.path.with_extension("out")).unwrap_or_default();
        ran.status == status
            && fits(&ran.stdout, &output)
            && self
                .comments("says: ")
                .all(|text| ran.stderr.contains(text))
    }
}

/// Runs a feature's scripts that have a target under `engine`, or with `None` those that have none.
fn check_feature(feature: &str, engine: Option<&str>) {
    let mut cases = ScriptCase::all_of(feature);
    cases.retain(|case| case.target().is_some() == engine.is_some());
    assert!(!cases.is_empty(), "{feature} has no such scripts");
    let mut builds = HashMap::new();
    let mut failures = String::new();
    for case in &cases {
        if case.comments("root").next().is_some() && !has_tracepoints() {
            skip(NO_TRACEPOINTS);
            continue;
        }
        let ran = match (engine, case.target()) {
            (Some(engine), Some(target)) => {
                let compiler = case.comments("build: ").next().unwrap_or("gcc -O0");
                let scratch = builds.entry(compiler).or_insert_with(|| shop(compiler));
                case.run_in(scratch.dir(), &["--engine", engine, "-c", target])
            }
            _ => case.run_in(case.path.parent().unwrap(), &[]),
        };
        if !case.is_right(&ran, engine) {
            let path = case.path.display();
            failures += &format!(
                "--- {path}: exit {}\n{}{}\n",
                ran.status, ran.stdout, ran.stderr
            );
        }
    }
    assert!(failures.is_empty(), "\n{failures}");
}

macro_rules! without_target {
    ($($feature:ident)*) => {
        const WITHOUT_TARGET: &[&str] = &[$(stringify!($feature)),*];

        $(#[test]
        fn $feature() {
            check_feature(stringify!($feature), None);
        })*
    };
}

macro_rules! with_target {
    ($($feature:ident)*) => {
        const WITH_TARGET: &[&str] = &[$(stringify!($feature)),*];

        $(mod $feature {
            use super::*;

            #[test]
            fn ptrace() {
                check_feature(stringify!($feature), Some("ptrace"));
            }

            #[test]
            fn rewrite() {
                check_feature(stringify!($feature), Some("rewrite"));
            }

            #[test]
            fn uprobe() {
                require!(has_uprobes(), NO_UPROBES);
                check_feature(stringify!($feature), Some("uprobe"));
            }
        })*
    };
}

without_target! {
    aggregates arrays control d functions limits numbers preprocessor printing probes strings time
    types
}

with_target! {
    backtraces control d kernel marks memory places processes returns syscalls time variables
}

#[test]
fn every_script_is_run() {
    for entry in fs::read_dir(SCRIPTS).unwrap() {
        let feature = entry.unwrap().file_name().into_string().unwrap();
        for case in ScriptCase::all_of(&feature) {
            let listed = if case.target().is_some() {
                WITH_TARGET
            } else {
                WITHOUT_TARGET
            };
            assert!(
                listed.contains(&&*feature),
                "add {feature} to a list above, for {:?}",
                case.path
            );
        }
    }
}
