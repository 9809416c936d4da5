//! SystemTap's own examples, which must run unchanged.

use super::{assert_fits, shop};
use crate::require;
use crate::support::{STEPDIFF, Scratch, run};
use regex::Regex;
use std::collections::BTreeSet;
use std::path::Path;

const EXAMPLES: &str = "/usr/share/systemtap/examples";

/// Runs an example where it is installed. `Q` at the start of an argument stands for the program.
fn example(scratch: &Scratch, name: &str, arguments: &[&str]) -> String {
    let arguments = arguments.iter().map(|argument| {
        argument
            .strip_prefix('Q')
            .map_or(argument.to_string(), |rest| {
                format!("process(\"./shop\"){rest}")
            })
    });
    run(scratch
        .command(STEPDIFF, &[&format!("{EXAMPLES}/{name}.stp")])
        .args(arguments))
    .success()
    .stdout
}

macro_rules! require_examples {
    () => {
        require!(
            Path::new(EXAMPLES).exists(),
            "SystemTap's examples, from systemtap-doc, are not installed"
        )
    };
}

#[test]
fn those_that_need_no_target_run_unchanged() {
    require_examples!();
    let scratch = shop("gcc -O0");
    assert_eq!(
        example(&scratch, "general/helloworld", &[]),
        "hello world\n"
    );
    let program = scratch.path("shop").display().to_string();
    assert_eq!(
        example(&scratch, "general/sizeof", &["item", &program]),
        format!("type item in {program} byte-size: 32\n")
    );
    for (name, rows, cell) in [
        ("", 16, "\x1b[47;37;1m Bold   \x1b[0;0m\n"),
        ("2", 32, "\x1b[47;37;7m Colors \x1b[0;0m\n"),
    ] {
        let table = example(&scratch, &format!("general/ansi_colors{name}"), &[]);
        assert!(
            table.lines().count() == 2 + rows && table.ends_with(cell),
            "{table}"
        );
    }
    let game = example(&scratch, "stapgames/lifegame", &["-T", "0.7"]);
    let cell = Regex::new(r"\[(\d+);(\d+)Ho").unwrap();
    let cells = |screen| {
        cell.captures_iter(screen)
            .map(|at| [1, 2].map(|axis| at[axis].parse::<i32>().unwrap()))
            .collect()
    };
    let screens: Vec<BTreeSet<_>> = game.split("\x1b[J").skip(1).map(cells).collect();
    assert!(screens.len() > 3 && screens[0].len() == 5);
    for pair in screens.windows(2) {
        let lives = |&[y, x]: &[i32; 2]| {
            let around = pair[0]
                .iter()
                .filter(|[row, column]| row.abs_diff(y) <= 1 && column.abs_diff(x) <= 1)
                .count();
            around == 3 || around == 4 && pair[0].contains(&[y, x])
        };
        assert_eq!(
            pair[1],
            (1..=15)
                .flat_map(|y| (1..=15).map(move |x| [y, x]))
                .filter(lives)
                .collect()
        );
    }
}

#[test]
fn the_call_graphs_run_unchanged() {
    require_examples!();
    let scratch = shop("gcc -O0");
    let check = |name, points: &[&str], lines: &[&str]| {
        let expected: String = lines
            .iter()
            .map(|line| format!("... shop(...):{line}\n"))
            .collect();
        assert_fits(
            &example(&scratch, name, &[points, &["-c", "./shop"]].concat()),
            &expected,
        );
    };
    let lines = [
        "->factorial",
        " ->factorial",
        "  ->factorial",
        "  <-factorial",
        " <-factorial",
        "<-factorial",
    ];
    check(
        "general/callgraph",
        &["Q.function(\"fac*@shop.c\")"],
        &lines,
    );
    let points = ["Q.function(\"price\")", "Q.function(\"first_price\")"];
    check(
        "general/para-callgraph",
        &points,
        &["->price item=0x... size=0x0", "<-price return=0x14"],
    );
    let call = "->price item={.id=2, .name=\"fig\", .prices=[20, 21, 22], .next=...} size=0";
    check(
        "general/para-callgraph-verbose",
        &points,
        &[call, "<-price return=0x14"],
    );
    let graph = example(
        &scratch,
        "profiling/graphcall",
        &["./shop", "fill", "-c", "./shop"],
    );
    assert_fits(
        &graph.lines().skip(4).take(2).collect::<Vec<_>>().join("\n"),
        "call ... fill+0x...\nmain+0x...",
    );
    let calls = example(&scratch, "process/ltrace", &["-c", "./shop"]);
    for call in [
        r"(?m)^strlen \(0x\w+, .*=6$",
        r"(?m)^mprotect \(0x\w+000, 0x1000, 0, .*=0$",
        r"(?m)^close \(0x4d2, ",
    ] {
        assert!(
            Regex::new(call).unwrap().is_match(&calls),
            "{call}\n{calls}"
        );
    }
}

#[test]
fn the_line_tools_run_unchanged() {
    require_examples!();
    let scratch = shop("gcc -O0");
    let example = |name, arguments: &[&str]| {
        example(&scratch, name, &[arguments, &["-c", "./shop"]].concat())
    };

    let times = example("general/func_time_stats", &["Q.function(\"price\")"]);
    assert_fits(
        times.lines().next().unwrap(),
        "intervals min:...us avg:...us max:...us count:5 variance:...",
    );
    assert_eq!(times.matches('@').count(), 5, "{times}");

    let changes = example(
        "general/varwatch",
        &["Q.statement(\"total@*:35-38\")", "$sum"],
    );
    assert_eq!(
        changes.lines().skip(1).step_by(2).collect::<Vec<_>>(),
        ["10", "30", "60"],
        "{changes}"
    );

    let failure = example(
        "general/whythefail",
        &["Q", "check", "$return == -1", "$status$"],
    );
    let steps = [
        (48, "..."),
        (49, "..."),
        (50, "0"),
        (51, "0"),
        (55, "0"),
        (56, "-1"),
        (57, "-1"),
        (58, "-1"),
    ];
    let steps = steps
        .map(|(line, status)| format!("shop[...] .../shop.c:{line} $status$: {status}\n"))
        .concat();
    let counts = "entry count: 2\nexit-hit count: 1\nexit-miss count: 1\nstatement count: 13\n";
    assert_fits(
        &failure,
        &format!(
            "\nshop[...] process(\"./shop\") function(check) $return: -1\n{steps}\nstatistics:\n{counts}"
        ),
    );

    let lines = example("profiling/linetimes", &["Q", "total"]);
    let loop_back =
        Regex::new(r#"(?m)^process.*shop.c:36"\)\n\tprocess.*shop.c:35"\) 3$"#).unwrap();
    assert!(
        lines.contains("total call count: 1") && loop_back.is_match(&lines),
        "{lines}"
    );
}

#[test]
fn the_watchdog_runs_unchanged() {
    require_examples!();
    require!(
        !Path::new("/usr/bin/pstack").exists(),
        "the shell's complaint about pstack is what shows that it was called"
    );
    let scratch = Scratch::new();
    let watch = |stop| {
        let arguments = [
            &format!("{EXAMPLES}/general/watchdog.stp"),
            "begin",
            stop,
            "5",
            "-T",
            "0.1",
        ];
        scratch
            .stepdiff(&arguments)
            .success()
            .stderr
            .matches("/usr/bin/pstack")
            .count()
    };
    assert_eq!([watch("never"), watch("timer.ms(7)")], [1, 0]);
}
