//! Probe points: what they match, and what is said when they match nothing.

use crate::support::*;
use crate::{require, test_each};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

pub const BUILDS: [&str; 4] = ["gcc -O0", "gcc -O2", "clang -O0", "clang -O2"];
pub const CALLS: &str = "places/calls.c";
pub const LINES: &str = "places/lines.c";
const LIBC: &str = "/lib/x86_64-linux-gnu/libc.so.6";

pub fn built(compiler: &str, source: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.build(compiler, source, "prog");
    scratch
}

/// What `-l` prints for a point in `./prog`, without the `process(..).` and the fixtures' folder.
pub fn list(scratch: &Scratch, point: &str) -> Vec<String> {
    shortened(
        &scratch
            .stepdiff(&["-l", &format!("process(\"./prog\").{point}")])
            .success()
            .stdout,
    )
}

pub fn shortened(listing: &str) -> Vec<String> {
    let short = |line: &str| {
        let line = line.split_once("\").").unwrap().1;
        ["places/", "forms/"]
            .iter()
            .fold(line.to_owned(), |line, area| {
                line.replace(fixture(area).to_str().unwrap(), "")
            })
    };
    listing.lines().map(short).collect()
}

pub fn refusal(scratch: &Scratch, point: &str) -> Ran {
    let ran = scratch
        .stepdiff(&["-l", &format!("process(\"./prog\").{point}")])
        .exits(1);
    assert_eq!(ran.stdout, "");
    ran
}

/// The events of one run of `./prog`, with these flags of `record`.
pub fn record(scratch: &Scratch, flags: &[&str]) -> Vec<Value> {
    scratch
        .stepdiff(&[&["record", "-o", "trace"], flags, &["--", "./prog"]].concat())
        .success();
    let is_probe = |event: &Value| {
        ["statement", "call", "return", "mark"].contains(&event["kind"].as_str().unwrap())
    };
    scratch
        .events("trace")
        .into_iter()
        .filter(is_probe)
        .collect()
}

pub fn probe(scratch: &Scratch, point: &str) -> Vec<Value> {
    record(scratch, &["--probe", &format!("process.{point}")])
}

pub fn count(events: &[Value], kind: &str, function: &str) -> usize {
    events
        .iter()
        .filter(|event| event["kind"] == kind && event["function"] == function)
        .count()
}

pub fn on_line(events: &[Value], source: &str, marker: &str) -> usize {
    let line = marked_line(source, marker);
    events
        .iter()
        .filter(|event| event["line"] == line && event["file"].as_str().unwrap().ends_with(source))
        .count()
}

fn script(scratch: &Scratch, text: &str) -> String {
    scratch
        .stepdiff(&["-e", text, "-c", "./prog"])
        .success()
        .stdout
}

/// readelf's statement rows in the file with this name, as address and line, in table order.
pub fn statement_rows(scratch: &Scratch, file: &str) -> Vec<(u64, u64)> {
    let table = scratch
        .shell("readelf -W --debug-dump=decodedline prog")
        .stdout;
    let row = |text: &str| {
        let words: Vec<&str> = text.split_whitespace().collect();
        (words.first()?.ends_with(file) && words.last() == Some(&"x")).then_some(())?;
        Some((
            hex(words[2]),
            words[1].parse().ok().filter(|&line| line != 0)?,
        ))
    };
    table.lines().filter_map(row).collect()
}

pub fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
}

fn line_numbers(listing: &[String]) -> BTreeSet<u64> {
    listing
        .iter()
        .map(|name| {
            name.trim_end_matches("\")")
                .rsplit(':')
                .next()
                .unwrap()
                .parse()
                .unwrap()
        })
        .collect()
}

test_each!(the_listed_lines_are_readelfs_statement_rows {
    gcc_o0_gdwarf_4("gcc -O0 -gdwarf-4"),
    gcc_o1("gcc -O1"),
    gcc_o3_no_pie("gcc -O3 -no-pie"),
    clang_o0("clang -O0"),
    clang_o3_gdwarf_4("clang -O3 -gdwarf-4"),
});
fn the_listed_lines_are_readelfs_statement_rows(build: &str) {
    let scratch = built(build, CALLS);
    for file in ["calls.c", "square.h"] {
        let expected: BTreeSet<u64> = statement_rows(&scratch, file)
            .into_iter()
            .map(|(_, line)| line)
            .collect();
        assert!(!expected.is_empty());
        assert_eq!(
            line_numbers(&list(&scratch, &format!("statement(\"*@{file}:*\")"))),
            expected,
            "{build}"
        );
    }
}

#[test]
fn lines_are_picked_by_list_range_offset_and_nearness() {
    let scratch = built("gcc -O0", LINES);
    let [header, body, after] =
        ["header", "body", "after_gap"].map(|marker| marked_line(LINES, marker));
    let lines = |spec: String| {
        Vec::from_iter(line_numbers(&list(
            &scratch,
            &format!("statement(\"counted@lines.c{spec}\")"),
        )))
    };
    assert_eq!(lines(format!(":{header}-{after}")), [header, body, after]);
    assert_eq!(lines(format!(":{header},{after}")), [header, after]);
    assert_eq!(lines("+2".to_owned()), [header]);
    let gap = format!("statement(\"counted@lines.c:{}\")", body + 1);
    refusal(&scratch, &gap).says(&format!("(try :{body} or :{after})"));
    assert_eq!(
        list(&scratch, &format!("{gap}.nearest")),
        [format!("{gap}.nearest")]
    );
    assert_eq!(probe(&scratch, &format!("{gap}.nearest"))[0]["line"], after);
}

#[test]
fn an_address_must_start_an_instruction() {
    let scratch = built("gcc -O0", CALLS);
    let entry = hex(&scratch.shell("nm prog | grep ' add$'").stdout[..16]);
    assert_eq!(probe(&scratch, &format!("statement({entry:#x})")).len(), 2);
    refusal(&scratch, &format!("statement({:#x})", entry + 2)).says(&format!(
        "try {:#x} or {:#x}",
        entry + 1,
        entry + 4
    ));
    refusal(&scratch, "statement(1)").says("in no function");
    assert_eq!(
        list(&scratch, &format!("function({:#x})", entry + 2)),
        list(&scratch, "function(\"add\")")
    );
}

#[test]
fn labels_callees_and_stubs_fire_where_they_should() {
    let text = r#"
        probe process.function("searched").label("*") { println("label") }
        probe process.function("forwards").callee("add") { println("callee ", $b) }
        probe process.plt("memcmp") { println("plt") }
        probe process.plt("memcmp").return { println("back") }"#;
    for build in [
        "gcc -O0",
        "gcc -O2",
        "gcc -O2 -fcf-protection -Wl,-z,ibtplt",
        "gcc -O2 -fuse-ld=lld",
        "gcc -O2 -fuse-ld=mold",
    ] {
        assert_eq!(
            script(&built(build, CALLS), text),
            "callee 1\nlabel\nplt\nback\n",
            "{build}"
        );
    }
}

#[test]
fn callees_go_as_deep_as_asked() {
    let scratch = built("gcc -O2", CALLS);
    let reaches = |depth, callee: &str| {
        list(&scratch, &format!("function(\"main\").callees({depth})"))
            .concat()
            .contains(callee)
    };
    assert!(
        reaches(1, "callee(\"squares@")
            && !reaches(1, "callee(\"twice@")
            && !reaches(1, "callee(\"complain@")
    );
    assert!(reaches(2, "callee(\"twice@") && reaches(2, "callee(\"complain@"));
}

#[test]
fn an_ifunc_is_probed_in_the_implementation_that_runs() {
    let scratch = built("gcc -O0 -fno-builtin", CALLS);
    let text = r#"probe process.library("libc.so.6").function("memcmp") { if (register("rdx") == 7) println(ppfunc()) }"#;
    let said = script(&scratch, text);
    assert!(
        said.starts_with("__memcmp_") && said.lines().count() == 1,
        "{said}"
    );
}

#[test]
fn marks_survive_merging_and_garbage_collection_under_every_linker() {
    let scratch = Scratch::new();
    scratch.build(
        "g++ -O2 -c -ffunction-sections",
        "places/marks.cpp",
        "first.o",
    );
    scratch.build(
        "g++ -O2 -c -ffunction-sections -DSECOND",
        "places/marks.cpp",
        "second.o",
    );
    for linker in ["bfd", "gold", "lld", "mold"] {
        // gold refuses to link a note whose code it has discarded.
        let collect = if linker == "gold" {
            ""
        } else {
            "-Wl,--gc-sections"
        };
        scratch.shell(&format!(
            "g++ -fuse-ld={linker} {collect} first.o second.o -o prog; strip -g prog"
        ));
        assert_eq!(
            list(&scratch, "provider(\"sh*\").mark(\"item-sold\")"),
            ["provider(\"shop\").mark(\"item__sold\")"]
        );
        let said = script(
            &scratch,
            "global sum probe process.mark(\"item*\") { sum += $arg1 } probe end { println(sum) }",
        );
        assert_eq!(said, "enabled 2\n3\n", "{linker}");
    }
    assert_eq!(list(&scratch, "mark(\"*\")"), ["mark(\"item__sold\")"]);
    refusal(&scratch, "mark(\"item_sold\")").says("nearest: item__sold");
}

test_each!(cpp_names_match_by_scope_and_are_shown_with_it {
    gxx_o0("g++ -O0"),
    gxx_o2_fdebug_types_section("g++ -O2 -fdebug-types-section"),
    clangxx_o0("clang++ -O0"),
});
fn cpp_names_match_by_scope_and_are_shown_with_it(build: &str) {
    let scratch = built(build, "places/names.cpp");
    let names = |pattern: &str| -> Vec<String> {
        let listed = list(&scratch, &format!("function(\"{pattern}@names.cpp\")"));
        listed
            .iter()
            .map(|name| name["function(\"".len()..name.find('@').unwrap()].to_owned())
            .collect()
    };
    assert_eq!(names("add"), ["shop::Basket::add"; 2], "{build}");
    assert_eq!(names("Basket::add(int)"), ["shop::Basket::add"]);
    assert_eq!(names("_ZN4shop6Basket3addEi"), ["shop::Basket::add"]);
    assert_eq!(names("operator[]"), ["shop::Basket::operator[]"]);
    assert_eq!(names("shop::hidden"), ["shop::hidden"]);
    assert_eq!(
        names("shop::same"),
        ["shop::same<double>", "shop::same<int>"]
    );
    refusal(&scratch, "function(\"asket::add\")").says("shop::Basket::add");
    let owner = |marker| {
        list(
            &scratch,
            &format!(
                "statement(\"*@names.cpp:{}\")",
                marked_line("places/names.cpp", marker)
            ),
        )
        .concat()
    };
    assert!(
        owner("in_lambda").contains("main::{lambda}::operator()@")
            && !owner("after_lambda").contains("lambda"),
        "{build}"
    );
}

#[test]
fn the_standard_library_is_left_out_unless_it_is_named() {
    for (build, source, header) in [
        ("g++ -O0", "places/names.cpp", "stl_vector.h"),
        ("g++ -O2", "places/names.cpp", "stl_vector.h"),
        (
            "rustc",
            "places/names.rs",
            "*/library/core/src/iter/range.rs",
        ),
    ] {
        let scratch = built(build, source);
        let files = |flags: &[&str]| -> BTreeSet<String> {
            let events = record(&scratch, &[&["--vars", "none"], flags].concat());
            events
                .iter()
                .map(|event| event["file"].as_str().unwrap().to_owned())
                .collect()
        };
        let own = BTreeSet::from([fixture(source).to_str().unwrap().to_owned()]);
        assert_eq!(files(&[]), own, "{build}");
        assert_eq!(
            files(&[
                "--file",
                &format!("*.{}", source.rsplit('.').next().unwrap())
            ]),
            own,
            "{build}"
        );
        assert!(!files(&["--file", header]).is_empty(), "{build}");
    }
}

#[test]
fn a_go_function_is_entered_once_however_its_stack_grows() {
    require!(installed("go"), "go is not installed");
    let scratch = Scratch::new();
    let cache = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("go");
    run(scratch
        .command("go", &["build", "-o", "prog"])
        .arg(fixture("places/deep.go"))
        .env("GOCACHE", cache))
    .success();
    let events = probe(&scratch, "function(\"main.descend\").{call,return}");
    let depths = events
        .iter()
        .filter(|event| event["kind"] == "call")
        .map(|event| {
            event["vars"]["depth"]
                .as_str()
                .unwrap()
                .parse::<i32>()
                .unwrap()
        });
    assert!(depths.eq((0..100).rev()));
    assert_eq!(count(&events, "return", "main.descend"), 100);
    let events = record(&scratch, &["--vars", "none"]);
    assert_eq!(on_line(&events, "places/deep.go", "descend"), 100);
    assert!(
        events
            .iter()
            .all(|event| event["file"].as_str().unwrap().ends_with("deep.go"))
    );
}

#[test]
fn each_line_of_glibcs_getopt_is_in_the_function_declared_last_before_it() {
    let scratch = Scratch::new();
    let listed = |point: &str| scratch.stepdiff(&["-l", &format!("process(\"{LIBC}\").{point}")]);
    let functions = listed("function(\"*@getopt.c\")");
    require!(
        !functions.stderr.contains("libc6-dbg"),
        "libc6-dbg is not installed"
    );
    let by_line = |ran: Ran| -> Vec<(u64, String)> {
        let name =
            |line: &String| line[line.find('"').unwrap()..line.find('@').unwrap()].to_owned();
        shortened(&ran.success().stdout)
            .iter()
            .map(|line| {
                (
                    line_numbers(std::slice::from_ref(line))
                        .pop_first()
                        .unwrap(),
                    name(line),
                )
            })
            .collect()
    };
    let declared: BTreeMap<u64, String> = by_line(functions).into_iter().collect();
    let statements = by_line(listed("statement(\"*@getopt.c:*\")"));
    assert!(
        statements.len() > 150
            && declared
                .values()
                .any(|name| name.contains("_getopt_initialize"))
    );
    for (line, function) in statements {
        assert_eq!(
            declared.range(..=line).next_back().unwrap().1,
            &function,
            "line {line}"
        );
    }
}

#[test]
fn capital_l_adds_the_variables() {
    let scratch = built("gcc -O0", CALLS);
    let listed = shortened(
        &scratch
            .stepdiff(&[
                "-L",
                "process.function(\"add\").{call,return}",
                "-c",
                "./prog -x",
            ])
            .success()
            .stdout,
    );
    let name = format!("function(\"add@calls.c:{}\")", marked_line(CALLS, "add"));
    assert_eq!(
        listed,
        [
            format!("{name}.call $a:int $b:int"),
            format!("{name}.return $return:int $a:int $b:int")
        ]
    );
}

#[test]
fn a_program_is_found_by_path_link_script_glob_and_pid() {
    let scratch = built("gcc -O0", CALLS);
    scratch.shell(
        "mkdir bin; ln -s ../prog bin/link; printf '#!/usr/bin/env link\\r\\n' > bin/script; chmod +x bin/script",
    );
    let listed = |name: &str| {
        let mut command = scratch.command(STEPDIFF, &["-l", &format!("process({name}).begin")]);
        run(command.env("PATH", scratch.path("bin")))
            .success()
            .stdout
    };
    let real = |path: &std::path::Path| {
        format!(
            "process(\"{}\").begin\n",
            path.canonicalize().unwrap().display()
        )
    };
    for name in ["prog", "link", "script", "bin/script", "./p*g", "*/li?k"] {
        assert_eq!(
            listed(&format!("{name:?}")),
            real(&scratch.path("prog")),
            "{name}"
        );
    }
    assert_eq!(
        listed(&std::process::id().to_string()),
        real(&std::env::current_exe().unwrap())
    );
    scratch
        .stepdiff(&["-l", "process(\"prgo\").begin"])
        .exits(1)
        .says("nearest: prog");
}

#[test]
fn a_library_is_found_as_the_loader_finds_it() {
    let scratch = Scratch::new();
    scratch.shell("mkdir lib");
    scratch.build(
        "gcc -shared -fPIC -Wl,-soname,libopt.so.1",
        "forms/options.c",
        "lib/real-file",
    );
    scratch.shell("ln -s real-file lib/libopt.so.1");
    scratch.build(
        "gcc lib/libopt.so.1 -Wl,-rpath,$ORIGIN/lib",
        "forms/status.c",
        "prog",
    );
    for library in [
        "libopt.so.1",
        "libopt*",
        "lib/libopt.so.1",
        "real-file",
        "*",
    ] {
        let listed = list(
            &scratch,
            &format!("library(\"{library}\").function(\"options_open\")"),
        );
        assert!(
            listed.len() == 1
                && listed[0].contains("/lib/real-file\").function(\"options_open@options.c"),
            "{listed:?}"
        );
    }
    refusal(&scratch, "library(\"libpopt*\").function(\"*\")").says("it loads: libopt.so.1");
}

#[test]
fn a_point_that_matches_nothing_is_told_why() {
    let scratch = built("gcc -O2", CALLS);
    for (point, advice) in [
        ("function(\"serached\")", "nearest: searched"),
        ("function(\"memcmp\")", "add .library("),
        ("statement(\"*@call.c:*\")", "calls.c"),
        ("statement(\"add@square.h:*\")", "it is in: "),
        ("statement(\"frame_dummy@*:*\")", "no debug info"),
        ("function(\"twice\").return", "only inlined"),
        ("function(\"add\").inline", "not inlined"),
        ("function(\"square\").exported", "not exported"),
        ("function(\"leaves\").return", "never returns"),
        ("function(\"searched\").label(\"fuond\")", "nearest: found"),
        ("function(\"squares\").callee(\"twise\")", "nearest: twice"),
        ("plt(\"memcpm\")", "nearest: memcmp"),
        ("mark(\"*\")", "no static probes"),
        ("functoin(\"add\")", "did you mean `.function`"),
        ("statement(\"add@calls.c:x\")", "lines are written"),
    ] {
        refusal(&scratch, point).says(advice);
    }
    scratch
        .stepdiff(&["-l", "process.function(\"main\")"])
        .exits(1)
        .says("-c or -x");
}

#[test]
fn a_closed_pipe_ends_the_list_quietly() {
    let scratch = built("gcc -O0", CALLS);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    // The harness takes the standard output, so the pipe is handed over as the standard input.
    let line = format!("'{STEPDIFF}' -l 'process(\"./prog\").function(\"*\")' >&0");
    let ran = run(scratch.command("bash", &["-c", &line]).stdin(writer)).success();
    assert_eq!(ran.stderr, "");
}

mod oracles {
    use super::*;

    /// gdb steps through every instruction, and the rule is applied to that path and readelf's rows.
    /// `stap`, with the stubs that stand in for a kernel's build tree.
    fn stap(scratch: &Scratch, point: &str) -> BTreeSet<String> {
        scratch.write("kernel/Module.symvers", "");
        scratch.write(
            "kernel/.config",
            "CONFIG_UPROBES=y\nCONFIG_ARCH_SUPPORTS_UPROBES=y\nCONFIG_TRACEPOINTS=y\n",
        );
        scratch.write("kernel/include/config/kernel.release", "6.1.0\n");
        scratch.write(
            "kernel/System.map",
            "0 T arch_uretprobe_hijack_return_addr\n",
        );
        let ran = run(scratch
            .command("stap", &["-l", point, "-r"])
            .arg(scratch.path("kernel")));
        ran.success().stdout.lines().map(str::to_owned).collect()
    }

    #[test]
    fn names_are_those_of_stap() {
        require!(installed("stap"), "systemtap is not installed");
        let scratch = built("gcc -O2", CALLS);
        let points = [
            "function(\"*@*.[ch]\").{call,inline,exported}",
            "function(\"add\").return",
            "function(\"frame_dummy\")",
            "function(\"searched\").label(\"*\")",
            "plt(\"memcmp\")",
            "library(\"libc.so*\").function(\"getenv\")",
        ];
        for point in points.map(|point| format!("process(\"./prog\").{point}")) {
            let ours: BTreeSet<String> = scratch
                .stepdiff(&["-l", &point])
                .success()
                .stdout
                .lines()
                .map(str::to_owned)
                .collect();
            assert_eq!(ours, stap(&scratch, &point), "{point}");
        }
    }
}
