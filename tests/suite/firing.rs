//! When the places of lines, calls and returns fire.

use crate::listing::{
    BUILDS, CALLS, LINES, built, count, hex, list, on_line, probe, record, statement_rows,
};
use crate::support::*;
use crate::{require, test_each};
use std::collections::BTreeSet;

#[test]
fn a_line_fires_as_often_when_it_is_probed_alone() {
    let scratch = built("gcc -O0", LINES);
    for (marker, times) in [
        ("header", 4),
        ("body", 3),
        ("one_line", 4),
        ("while", 4),
        ("choice", 7),
        ("turn", 6),
    ] {
        let point = format!("statement(\"*@lines.c:{}\")", marked_line(LINES, marker));
        assert_eq!(probe(&scratch, &point).len(), times, "{marker}");
    }
}

#[test]
fn a_call_fires_once_even_where_a_loop_starts_the_function() {
    for build in BUILDS {
        assert_eq!(
            probe(&built(build, LINES), "function(\"headed\").call").len(),
            2,
            "{build}"
        );
    }
    assert_eq!(
        probe(&built("gcc -O2 -g0", LINES), "function(\"headed\").call").len(),
        2
    );
}

test_each!(parameters_are_read_after_the_prologue {
    gcc_o0("gcc -O0"),
    gcc_o0_fomit_frame_pointer("gcc -O0 -fomit-frame-pointer -fstack-protector-all"),
    clang_o0("clang -O0"),
    clang_o2("clang -O2"),
});
fn parameters_are_read_after_the_prologue(build: &str) {
    let scratch = built(build, CALLS);
    let opening = format!("statement(\"add@calls.c:{}\")", marked_line(CALLS, "add"));
    for point in ["function(\"add\")", "function(\"a?d@*.c\").call", &opening] {
        let vars = &probe(&scratch, point)[0]["vars"];
        assert_eq!(
            (&vars["a"], &vars["b"]),
            (&"40".into(), &"2".into()),
            "{point} under {build}"
        );
    }
}

test_each!(every_call_that_returns_has_one_return {
    gcc_o0("gcc -O0"),
    gcc_o2("gcc -O2"),
    gcc_o2_fno_pie_no("gcc -O2 -fno-pie -no-pie"),
    gcc_o2_g0("gcc -O2 -g0"),
    clang_o2("clang -O2"),
});
fn every_call_that_returns_has_one_return(build: &str) {
    let events = probe(&built(build, CALLS), "function(\"*\").{call,return}");
    for (function, calls) in [
        ("add", 2),
        ("forwards", 1),
        ("through_pointer", 1),
        ("dispatch", 6),
        ("checked", 2),
    ] {
        let counts = ["call", "return"].map(|kind| count(&events, kind, function));
        assert_eq!(counts, [calls, calls], "{function} under {build}");
    }
    assert_eq!(
        ["call", "return"].map(|kind| count(&events, kind, "leaves")),
        [1, 0],
        "{build}"
    );
}

#[test]
fn exceptions_and_panics_pass_through_return_probes() {
    for build in ["g++ -O0", "clang++ -O2"] {
        let scratch = built(build, "places/names.cpp");
        let events = probe(
            &scratch,
            "{function(\"risky\").{call,return}, statement(\"main@*:*\")}",
        );
        assert_eq!(
            ["call", "return"].map(|kind| count(&events, kind, "risky")),
            [3, 2],
            "{build}"
        );
        assert_eq!(on_line(&events, "places/names.cpp", "caught"), 1, "{build}");
    }
    let events = probe(
        &built("rustc", "places/names.rs"),
        "function(\"Counter::bump\").{call,return}",
    );
    assert_eq!(
        ["call", "return"].map(|kind| count(&events, kind, "names::Counter::bump")),
        [3, 2]
    );
}

#[test]
fn a_cold_part_belongs_to_its_function_and_is_no_call() {
    let scratch = built("gcc -O2", CALLS);
    scratch.shell("nm prog | grep checked.cold");
    let events = probe(
        &scratch,
        "{function(\"checked*\"), statement(\"checked@*:*\")}",
    );
    assert_eq!(
        (
            count(&events, "call", "checked"),
            on_line(&events, CALLS, "unlikely")
        ),
        (2, 1)
    );
    assert!(events.iter().all(|event| event["function"] == "checked"));
}

#[test]
fn every_instance_of_an_inline_function_is_probed() {
    for build in BUILDS {
        let scratch = built(build, CALLS);
        let events = probe(
            &scratch,
            "{function(\"square\"), statement(\"square@square.h:*\")}",
        );
        assert_eq!(count(&events, "call", "square"), 4, "{build}");
        assert_eq!(on_line(&events, "places/square.h", "product"), 4, "{build}");
    }
    let name = format!(
        "function(\"square@square.h:{}\")",
        marked_line("places/square.h", "square")
    );
    let expected = [".call", ".inline", ".return"].map(|suffix| format!("{name}{suffix}"));
    assert_eq!(
        list(&built("gcc -O2", CALLS), "function(\"square\").*"),
        expected
    );
}

#[test]
fn lines_that_share_an_address_fire_in_order_under_their_own_functions() {
    let path = |build| {
        let events = record(
            &built(build, CALLS),
            &[
                "--function",
                "squares",
                "--function",
                "square",
                "--function",
                "twice",
            ],
        );
        let from_squares = events
            .iter()
            .filter(|event| event["kind"] == "statement")
            .skip_while(|event| event["function"] != "squares");
        let mut seen = BTreeSet::new();
        from_squares
            .map(|event| format!("{}:{}", event["function"], event["line"]))
            .filter(|step| seen.insert(step.clone()))
            .collect::<Vec<_>>()
    };
    let (mut plain, optimised) = (path("gcc -O0"), path("gcc -O2"));
    // Optimised code has no statement for a closing brace.
    plain.retain(|step| optimised.contains(step));
    assert_eq!((plain.len(), &plain), (10, &optimised));
}

/// As in Debian's python3.11, the unit with the code has another working directory than the one that declares it.
#[test]
fn lines_keep_their_functions_when_only_some_units_have_mapped_paths() {
    let scratch = Scratch::new();
    let sources = fixture("places").display().to_string();
    scratch.shell(&format!(
        "mkdir src build; cp '{sources}'/{{calls.c,square.h}} src; cd build; \
         gcc -g -O2 -flto -ffile-prefix-map=$PWD=./build -c ../src/calls.c; gcc -g -O2 -flto calls.o -o ../prog"
    ));
    let listed = list(&scratch, "statement(\"square@*:*\")");
    assert!(
        listed.len() == 3 && listed.iter().all(|name| name.contains("square.h")),
        "{listed:?}"
    );
}

mod oracles {
    use super::*;

    #[test]
    fn a_line_fires_once_each_time_control_enters_it() {
        require!(installed("gdb"), "gdb is not installed");
        for build in BUILDS {
            let scratch = built(&format!("{build} -no-pie"), LINES);
            scratch.write(
            "steps",
            "break *main\nrun\nset $top = $sp\nwhile $sp <= $top\nprintf \"pc %lx\\n\", $pc\nstepi\nend\n",
        );
            let stepped = scratch
                .shell("gdb -nx -batch -iex 'set debug-file-directory /nonexistent' -x steps prog")
                .stdout;
            let path: Vec<u64> = stepped
                .lines()
                .filter_map(|line| line.strip_prefix("pc "))
                .map(hex)
                .collect();
            let rows = statement_rows(&scratch, "lines.c");
            let events = record(&scratch, &["--vars", "none"]);
            for function in [
                "counted",
                "one_line",
                "tested_first",
                "chosen",
                "dispatched",
                "nested",
                "headed",
            ] {
                let symbol = scratch
                    .shell(&format!("nm -S prog | grep -E ' {function}$'"))
                    .stdout;
                let [start, size] = [0, 1].map(|index| hex(symbol.split(' ').nth(index).unwrap()));
                let fired = events
                    .iter()
                    .filter(|event| event["kind"] == "statement" && event["function"] == function);
                let fired: Vec<u64> = fired.map(|event| event["line"].as_u64().unwrap()).collect();
                assert!(!fired.is_empty());
                let loops = !["chosen", "dispatched"].contains(&function);
                assert_eq!(
                    fired,
                    lines_entered(&path, start..start + size, &rows, loops),
                    "{function} under {build}"
                );
            }
        }
    }

    /// In a function without loops, a backward jump only rejoins from a block that was moved out of line.
    fn lines_entered(
        path: &[u64],
        function: std::ops::Range<u64>,
        rows: &[(u64, u64)],
        loops: bool,
    ) -> Vec<u64> {
        let (mut entered, mut current) = (Vec::new(), None);
        for step in path.windows(2).filter(|step| function.contains(&step[1])) {
            if !function.contains(&step[0]) || loops && step[1] <= step[0] {
                current = None;
            }
            for &(_, line) in rows.iter().filter(|&&(addr, _)| addr == step[1]) {
                entered.extend((current.replace(line) != Some(line)).then_some(line));
            }
        }
        entered
    }
}
