//! `diff` and `why` on scripts.

use super::{PYTHON, events_at, is_at, line_of, pythons, record, scratch_with};
use crate::support::Scratch;
use serde_json::Value;
use std::collections::BTreeSet;

/// Records a command with each value of the variable STEP, and compares the traces.
fn compared(scratch: &Scratch, command: &[&str], steps: [&str; 2]) -> Value {
    for (trace, step) in ["good", "bad"].into_iter().zip(steps) {
        let assignment = format!("STEP={step}");
        // Both traces exist before either run, in case a script lists its folder.
        scratch.shell("touch good bad");
        record(scratch, trace, &[&["env", &assignment], command].concat());
    }
    scratch.stepdiff(&["diff", "--json", "good", "bad"]).json()
}

fn findings(report: &Value) -> &[Value] {
    report["findings"].as_array().unwrap()
}

fn why(scratch: &Scratch, good: &str, bad: &str) -> Value {
    scratch
        .stepdiff(&["why", "--json", "--good", good, "--bad", bad])
        .exits(1)
        .json()
}

fn like_runs_show_nothing(interpreter: &str, name: &str) {
    let report = compared(&scratch_with(&[name]), &[interpreter, name], ["1", "1"]);
    let in_script = findings(&report)
        .iter()
        .filter(|it| it["language"].is_string());
    // Which of a Perl hash's keys comes first really differs.
    let unexpected: Vec<&Value> = in_script.filter(|it| it["variable"] != "$first").collect();
    assert!(unexpected.is_empty(), "{unexpected:#?}");
    assert!(report["good"]["events"].as_u64().unwrap() > 20);
}

crate::test_each!(like_runs_show_nothing {
    python(PYTHON, "values.py"),
    bash("bash", "values.sh"),
    perl("perl", "values.pl"),
    lua("lua5.4", "values.lua"),
});

/// Each script sets one item from STEP on its second line, and fails on its fourth if that is 2.
fn the_item_that_differs_and_the_error_are_named(
    interpreter: &str,
    script: &str,
    item: &str,
    error: &str,
) {
    let scratch = Scratch::new();
    scratch.write("script", script);
    let report = compared(&scratch, &[interpreter, "script"], ["1", "2"]);
    assert_eq!(report["cause"]["name"], "STEP");
    let found = findings(&report).iter().find(|it| it["variable"] == item);
    let found = found.unwrap_or_else(|| panic!("{report:#}"));
    assert_eq!(found["line"], 2);
    assert_eq!(found["source"], script.lines().nth(1).unwrap());
    assert!(found["language"].is_string());

    assert!(report["good"]["errors"].is_null());
    assert_eq!(report["bad"]["errors"][0]["line"], 4, "{report:#}");
    assert_eq!(report["bad"]["errors"][0]["error"], error);
    let is_symptom = |it: &&Value| it["roles"].as_array().unwrap().contains(&"symptom".into());
    assert_eq!(
        findings(&report).iter().find(is_symptom).unwrap()["line"],
        4,
        "{report:#}"
    );
    let shown = scratch
        .stepdiff(&["diff", "good", "bad", "--html", "page.html"])
        .exits(1);
    assert!(
        shown.stdout.contains(&format!("script:4: {error}")),
        "{shown:?}"
    );
    let page = std::fs::read_to_string(scratch.path("page.html")).unwrap();
    assert!(page.contains("script:4: ") && page.contains(item.split('>').next_back().unwrap()));
}

crate::test_each!(the_item_that_differs_and_the_error_are_named {
    python(
        PYTHON,
        "import os\nplan = {'a': 0, 'steps': [0, int(os.environ['STEP'])]}\npair = (5, 6)\n\
         print(pair[plan['steps'][1]])\nprint('done')\n",
        "plan['steps'][1]",
        "IndexError('tuple index out of range')"
    ),
    bash(
        "bash",
        "set -e; declare -A plan\nplan=([a]=0 [steps]=$STEP)\necho start\n[ ${plan[steps]} = 1 ]\necho done\n",
        "plan[steps]",
        "a command failed with status 1 under set -e"
    ),
    perl(
        "perl",
        "my $plan;\n$plan = {a => 0, steps => [0, $ENV{STEP}]};\nprint 'start';\n\
         $plan->{steps}[1] == 1 or die \"too far\\n\";\nprint 'done';\n",
        "$plan->{steps}[1]",
        r#""too far\n""#
    ),
    lua(
        "lua5.4",
        "local plan\nplan = {a = 0, steps = {0, os.getenv('STEP')}}\nprint('start')\n\
         assert(plan.steps[2] == '1', 'too far')\nprint('done')\n",
        "plan.steps[2]",
        r#""script:4: too far""#
    ),
});

#[test]
fn a_key_that_only_one_run_has_is_named_and_a_secret_stays_hidden() {
    let scratch = Scratch::new();
    scratch.write(
        "keys.py",
        "import os\nstep = os.environ['STEP']\nseen = {'a': 1, step: 2}\n\
         logins = [{'password': 'hunter2'}] * int(step)\nprint()\n",
    );
    let report = compared(&scratch, &[PYTHON, "keys.py"], ["1", "2"]);
    let of = |name: &str| {
        findings(&report)
            .iter()
            .find(|it| it["variable"] == name)
            .unwrap()
    };
    assert_eq!(
        [&of("seen['1']")["good"], &of("seen['1']")["bad"]],
        ["2", "<missing>"]
    );
    assert_eq!(of("logins")["bad"], "<hidden>");
}

#[test]
fn iterations_pair_up_across_blocks_and_long_statements() {
    let scratch = Scratch::new();
    scratch.write(
        "loop.py",
        "import contextlib, os\nodd = int(os.environ['STEP'])\nfor n in range(9):\n\
         \x20   with contextlib.nullcontext():\n        if n == odd:\n            print(\n\
         \x20               'odd',\n            )\n    last = n\n",
    );
    for python in pythons() {
        let report = compared(&scratch, &[&python, "loop.py"], ["20", "4"]);
        let named = findings(&report).iter().filter(|it| it["kind"] == "value");
        let names: Vec<&Value> = named.map(|it| &it["variable"]).collect();
        assert_eq!(names, ["odd"], "{python}: {report:#}");
        let flow = findings(&report)
            .iter()
            .find(|it| it["kind"] == "flow")
            .unwrap();
        assert_eq!((&flow["line"], &flow["count"]), (&5.into(), &1.into()));
    }
}

#[test]
fn threads_children_and_asyncio_tasks_pair_up() {
    const NAME: &str = "tasks.py";
    let scratch = scratch_with(&[NAME]);
    for python in pythons() {
        let report = compared(&scratch, &[&python, NAME], ["1", "2"]);
        let events = scratch.events("bad");
        let sums = events_at(&events, "statement", NAME, "add");
        let workers: BTreeSet<String> = sums
            .iter()
            .map(|it| format!("{} {}", it["tid"], it["vars"]["name"]))
            .collect();
        assert_eq!(
            (sums.len(), workers.len()),
            (60, 3),
            "{python}: {workers:?}"
        );

        let in_script = || {
            findings(&report)
                .iter()
                .filter(|it| it["language"] == "python")
        };
        assert!(
            in_script().all(|it| it["kind"] != "flow"),
            "{python}: {report:#}"
        );
        assert!(in_script().any(|it| is_at(it, NAME, "tick") && it["variable"] == "count"));
        let in_work = in_script().filter(|it| it["function"] == "work");
        let tasks: BTreeSet<&str> = in_work.map(|it| it["task"].as_str().unwrap()).collect();
        assert_eq!(tasks.len(), 1, "{python}: {report:#}");
    }
}

#[test]
fn why_follows_a_job_through_bash_python_and_c() {
    let scratch = scratch_with(&["job.sh", "job.py"]);
    scratch.build("gcc -O0", "script_lines/job.c", "job");
    let report = why(
        &scratch,
        "REPORT_UNIT=kilobytes bash job.sh",
        "env -i PATH=/bin bash job.sh",
    );
    assert_eq!(report["cause"]["name"], "REPORT_UNIT");
    assert_eq!(report["cause"]["confirmed"], true);
    assert!(
        is_at(&findings(&report)[0], "job.sh", "default"),
        "{report:#}"
    );
    for (name, marker) in [("job.py", "divisor"), ("job.c", "size"), ("job.c", "check")] {
        let is_found = findings(&report).iter().any(|it| is_at(it, name, marker));
        assert!(is_found, "{name} @{marker}: {report:#}");
    }
    let errors = report["bad"]["errors"].as_array().unwrap();
    let lines: Vec<&Value> = errors.iter().map(|it| &it["line"]).collect();
    assert_eq!(
        lines,
        [line_of("job.py", "run"), line_of("job.sh", "python")]
    );
}

#[test]
fn why_shows_the_text_of_a_script_that_is_itself_the_cause() {
    let scratch = Scratch::new();
    scratch.write("main.sh", ". ./limits.sh\n[ $most -gt 5 ]\n");
    scratch.write("old", "least=1\nmost=9\n: end\n");
    scratch.write("new", "least=1\nmost=3\n: end\n");
    let command = |version| format!("cp {version} limits.sh; exec bash main.sh");
    let (good, bad) = (command("old"), command("new"));
    let flags = [
        "why", "--json", "--name", "bash", "--good", &good, "--bad", &bad,
    ];
    let report = scratch.stepdiff(&flags).exits(1).json();
    assert_eq!(report["cause"]["confirmed"], true, "{report:#}");
    let found = findings(&report).iter().find(|it| it["variable"] == "most");
    let found = found.unwrap_or_else(|| panic!("{report:#}"));
    assert_eq!(
        (&found["source"], &found["bad"]),
        (&"most=9".into(), &"'3'".into())
    );
}

#[test]
fn why_keeps_the_native_place_of_what_acts_before_the_first_line() {
    let scratch = Scratch::new();
    scratch.write("check.lua", "local wanted = limit\nassert(not wanted)\n");
    let report = why(
        &scratch,
        "lua5.4 check.lua",
        "LUA_INIT=limit=1 lua5.4 check.lua",
    );
    assert_eq!(report["cause"]["name"], "LUA_INIT");
    let found = findings(&report);
    assert!(
        found[0]["file"].as_str().unwrap().ends_with(".c"),
        "{report:#}"
    );
    assert_eq!(found[1]["language"], "lua", "{report:#}");
}

#[test]
fn another_type_is_a_difference_and_a_comment_explains_none_away() {
    let scratch = Scratch::new();
    let lines = [
        "import os",
        "index = int(os.environ['STEP'])",
        "items = ([1, 2], (1, 2))[index]",
        "text = ('abc', b'abc')[index]",
        "truth = (1, True)[index]",
        "limit = os.path.getsize('script') * len(os.environ['STEP'])  # time (in seconds)",
        "print()",
    ];
    scratch.write("script", lines.join("\n"));
    let report = compared(&scratch, &[PYTHON, "script"], ["0", "01"]);
    for variable in ["items", "text", "truth", "limit"] {
        assert!(
            findings(&report)
                .iter()
                .any(|it| it["variable"] == variable),
            "{variable}: {report:#}"
        );
    }
}
