//! Values, as their programmers wrote them. Most fixtures state their own answers in comments.

use crate::require;
use crate::support::{STEPDIFF, Scratch, fixture, installed, marked_line, run};
use serde_json::Value;
use std::collections::HashMap;

const ENGINES: [&str; 2] = ["ptrace", "rewrite"];

/// A variable's value at a line.
struct Expected {
    line: u64,
    name: String,
    pattern: String,
    /// It is not expected of a build with this flag.
    except: String,
}

/// Reads the comments `//= NAME VALUE` and `//=FLAG NAME VALUE`, which speak of the next line of code.
fn expectations(source: &str) -> Vec<Expected> {
    let text = std::fs::read_to_string(fixture(source)).unwrap();
    let (mut all, mut settled) = (Vec::<Expected>::new(), 0);
    for (index, line) in text.lines().map(str::trim).enumerate() {
        if let Some(comment) = line.strip_prefix("//=").or(line.strip_prefix("!=")) {
            let [flag, name, pattern] = comment.splitn(3, ' ').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            all.push(Expected {
                line: 0,
                name: name.into(),
                pattern: pattern.into(),
                except: flag.into(),
            });
        } else {
            all[settled..]
                .iter_mut()
                .for_each(|expected| expected.line = index as u64 + 1);
            settled = all.len();
        }
    }
    assert!(!all.is_empty(), "{source} expects nothing");
    all
}

fn fits(pattern: &str, value: &str) -> bool {
    let parts: Vec<String> = pattern.split('~').map(regex::escape).collect();
    regex::Regex::new(&format!("^{}$", parts.join(".*")))
        .unwrap()
        .is_match(value)
}

fn file_name(source: &str) -> &str {
    source.rsplit('/').next().unwrap()
}

/// The statement events of `./program first "second one"` in one source file.
fn record(scratch: &Scratch, source: &str, flags: &[&str]) -> Vec<Value> {
    let command = [
        "--file",
        file_name(source),
        "-o",
        "trace",
        "--",
        "./program",
        "first",
        "second one",
    ];
    scratch
        .stepdiff(&[&["record"], flags, &command].concat())
        .success();
    let mut events = scratch.events("trace");
    events.retain(|event| event["kind"] == "statement");
    events
}

fn check_built(scratch: &Scratch, source: &str, build: &str) {
    let mut wrong = Vec::new();
    for engine in ENGINES {
        let events = record(scratch, source, &["--engine", engine]);
        for Expected {
            line,
            name,
            pattern,
            except,
        } in expectations(source)
        {
            let found = events
                .iter()
                .find(|event| event["line"] == line)
                .and_then(|event| event["vars"][&name].as_str());
            let is_excused = build.split(' ').any(|flag| flag == except);
            if !is_excused && !found.is_some_and(|value| fits(&pattern, value)) {
                wrong.push(format!(
                    "{engine}, line {line}: {name} is {} and not {pattern}",
                    found.unwrap_or("missing")
                ));
            }
        }
    }
    assert!(wrong.is_empty(), "{build} {source}:\n{}", wrong.join("\n"));
}

fn check(source: &str, builds: &[&str]) {
    for build in builds {
        let compiler = build.split(' ').next().unwrap();
        require!(installed(compiler), &format!("{compiler} is not installed"));
        let scratch = Scratch::new();
        scratch.build(build, source, "program");
        check_built(&scratch, source, build);
    }
}

#[test]
fn c_under_gcc() {
    check(
        "values/types.c",
        &[
            "gcc -O0 -gdwarf-4",
            "gcc -O0 -gdwarf-5",
            "gcc -O2",
            "gcc -O2 -gdwarf-4 -no-pie",
        ],
    );
}

#[test]
fn c_under_clang() {
    check(
        "values/types.c",
        &["clang -O0 -gdwarf-4", "clang -O0 -gdwarf-5", "clang -O2"],
    );
}

#[test]
fn cpp_under_gcc() {
    check(
        "values/containers.cc",
        &["g++ -std=c++17 -O0", "g++ -std=c++17 -O2"],
    );
}

#[test]
fn cpp_under_clang() {
    check("values/containers.cc", &["clang++ -std=c++17 -O0"]);
}

#[test]
fn rust() {
    check("values/containers.rs", &["rustc --edition=2021"]);
}

#[test]
fn fortran() {
    check(
        "values/arrays.f90",
        &["gfortran -O0", "gfortran -O0 -gdwarf-4"],
    );
}

#[test]
fn go() {
    require!(installed("go"), "go is not installed");
    let (scratch, source) = (Scratch::new(), "values/frames.go");
    scratch.build_go(&["-gcflags=-N -l"], source, "program");
    check_built(&scratch, source, "go");
    let line = marked_line(source, "unwind");
    let events = record(&scratch, source, &[]);
    let depths = events
        .iter()
        .filter(|event| event["line"] == line)
        .map(|event| event["vars"]["depth"].as_str().unwrap());
    assert!(depths.map(|depth| depth.parse::<u32>().unwrap()).eq(1..=40));
}

#[test]
fn views_and_entry_values_show_what_optimised_code_has_dropped() {
    check(
        "values/optimised.c",
        &[
            "gcc -O2",
            "gcc -O2 -gdwarf-4",
            "gcc -O2 -gsplit-dwarf",
            "gcc -O2 -gsplit-dwarf -gdwarf-4",
        ],
    );
}

/// What a script prints, which must be the same under each engine.
fn output_of(scratch: &Scratch, script: &str) -> String {
    let outputs = ENGINES.map(|engine| {
        scratch
            .stepdiff(&["--engine", engine, "-e", script, "-c", "./program"])
            .success()
            .stdout
    });
    assert_eq!(outputs[0], outputs[1], "the engines disagree");
    outputs[0].clone()
}

#[test]
fn arguments_and_results_follow_the_calling_convention() {
    require!(installed("clang"), "clang is not installed");
    let source = std::fs::read_to_string(fixture("values/calls.c")).unwrap();
    let expected: String = source
        .lines()
        .filter_map(|line| Some(format!("{}\n", line.strip_prefix("//> ")?)))
        .collect();
    // A statement with no line is at the very entry, before the prologue has stored anything.
    for (build, entry) in [
        ("gcc -O0", "statement"),
        ("gcc -O0", "function"),
        ("clang -O0", "statement"),
        ("gcc -O2 -fno-ipa-cp -fno-ipa-sra", "function"),
    ] {
        let scratch = Scratch::new();
        scratch.build(build, "values/calls.c", "program");
        let script = format!(
            r#"probe process.{entry}("*@calls.c") {{ if (ppfunc() != "main") print($$parms$) }}
               probe process.function("*@calls.c").return {{ if (ppfunc() != "main") println(" -> ", $return$) }}"#
        );
        assert_eq!(output_of(&scratch, &script), expected, "{build}, {entry}");
    }
}

#[test]
fn the_raw_and_deep_forms_are_systemtaps() {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "values/types.c", "program");
    let line = |name: &str| {
        expectations("values/types.c")
            .iter()
            .find(|expected| expected.name == name)
            .unwrap()
            .line
    };
    let script = format!(
        r#"probe process.statement("*@types.c:{}") {{ println($$vars) }}
           probe process.statement("*@types.c:{}") {{ println($$vars); println($record$$) }}"#,
        line("minus"),
        line("record")
    );
    let output = output_of(&scratch, &script);
    for part in [
        "minus=0xffffffffffffffff large=0xee6b2800 ",
        " letter=0x41 ",
        " huge=? ",
        " half=0x4004000000000000 ",
        "record={...} ",
        " matrix=[...] ",
        "{.a=-1, .inner={.x=3, .y='c'}, .numbers=[4, 5, 6], ",
    ] {
        assert!(output.contains(part), "no {part:?} in {output}");
    }
}

#[test]
fn scripts_read_members_thread_locals_and_errno() {
    let source = "values/globals.c";
    let script = format!(
        r#"probe process.library("libbump.so").statement("*@globals.c:{}") {{ println($in_library, " ", $errno) }}
           probe process.statement("*@globals.c:{}") {{
               println($in_program, " ", $errno, " ", @var("optind"), " ", $list->next->delta, " ", $list->flag, " ",
                   $list->next->row[1][0], " ", $list->next->row[1]$, " ", &@cast(0, "struct node")[1], " ",
                   @cast(&@var("tail@globals.c"), "node")->value)
           }}"#,
        marked_line(source, "library"),
        marked_line(source, "program")
    );
    for model in ["global-dynamic", "initial-exec"] {
        let scratch = Scratch::new();
        scratch.build(
            &format!("gcc -DLIBRARY -shared -fPIC -ftls-model={model}"),
            source,
            "libbump.so",
        );
        scratch.build(
            "gcc -w -pthread -L. -lbump -Wl,-rpath,$ORIGIN",
            source,
            "program",
        );
        let expected = "21 9\n11 2 1 -3 1 3 [3, 4] 24 2\n22 9\n12 2 1 -3 1 3 [3, 4] 24 2\n";
        assert_eq!(output_of(&scratch, &script), expected, "{model}");
    }
}

#[test]
fn a_marks_arguments_have_their_sizes_and_signs() {
    require!(
        std::path::Path::new("/usr/include/x86_64-linux-gnu/sys/sdt.h").exists(),
        "systemtap-sdt-dev is not installed"
    );
    for build in ["gcc -O0", "gcc -O2", "gcc -O2 -fno-pie -no-pie -g0"] {
        let scratch = Scratch::new();
        scratch.build(build, "values/marks.c", "program");
        let output = output_of(
            &scratch,
            r#"probe process.mark("all") { println($$parms$, " ", $arg2 * 2) }"#,
        );
        assert_eq!(
            output, "$arg1=20 $arg2=-2 $arg3=0.25 $arg4=-5 $arg5=99 $arg6=30 $arg7=65535 -4\n",
            "{build}"
        );
    }
}

#[test]
fn long_strings_that_differ_late_are_different() {
    let (scratch, source) = (Scratch::new(), "values/long_text.c");
    scratch.build("gcc -O0", source, "program");
    let text_with = |last: &str, engine: &str| {
        let arguments = [
            "record",
            "--engine",
            engine,
            "--function",
            "look",
            "-o",
            last,
            "--",
            "./program",
        ];
        run(scratch.command(STEPDIFF, &arguments).env("LAST", last)).success();
        let event = scratch
            .events(last)
            .into_iter()
            .find(|event| event["line"] == marked_line(source, "look"))
            .unwrap();
        assert_eq!(event["vars"]["literal"], "\"far\"");
        event["vars"]["text"].as_str().unwrap().to_owned()
    };
    let good = text_with("x", "ptrace");
    assert!(
        fits("\"aaaa~\"...(1048576 bytes, hash ~)", &good) && good.len() < 400,
        "{good}"
    );
    assert_eq!(good, text_with("x", "rewrite"));
    assert_ne!(good, text_with("y", "rewrite"));
    let report = scratch
        .stepdiff(&["diff", "--json", "x", "y"])
        .exits(1)
        .json();
    assert!(
        report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .any(|finding| finding["variable"] == "text"),
        "{report}"
    );
}

#[test]
fn garbage_in_containers_harms_neither_side() {
    let (scratch, source) = (Scratch::new(), "values/garbage.cc");
    scratch.build("g++ -std=c++17 -O0", source, "program");
    for (engine, depth) in [("ptrace", "flat"), ("rewrite", "flat"), ("rewrite", "deep")] {
        let mut events = record(
            &scratch,
            source,
            &["--engine", engine, "--vars", depth, "--function", "look"],
        );
        events.retain(|event| event["line"] == marked_line(source, "look"));
        let values: Vec<&str> = events
            .iter()
            .map(|event| event["vars"]["all"].as_str().unwrap())
            .collect();
        assert_eq!(values.len(), 40);
        assert!(
            values
                .iter()
                .all(|value| value.starts_with("{.text=") && value.len() < 1 << 20)
        );
        assert!(values.iter().any(|value| value.contains("<unreadable>")));
    }
}

/// The lines in order, without the repeats of a line within one function.
fn line_order<'a>(steps: impl Iterator<Item = (&'a Value, &'a Value)>) -> Vec<&'a Value> {
    let mut last = HashMap::new();
    steps
        .filter(|&(function, line)| last.insert(function, line) != Some(line))
        .map(|(_, line)| line)
        .collect()
}

#[test]
fn lines_and_integers_agree_with_gdb() {
    require!(
        installed("gdb") && installed("clang"),
        "gdb or clang is not installed"
    );
    let (source, oracle) = ("../../bench/hot.c", fixture("values/steps.py"));
    let mut unoptimised = Vec::new();
    for build in ["gcc -O0", "gcc -O2", "clang -O0", "clang -O2"] {
        let scratch = Scratch::new();
        scratch.build(&format!("{build} -no-pie"), source, "program");
        scratch
            .stepdiff(&[
                "record",
                "--file",
                "hot.c",
                "-o",
                "trace",
                "--",
                "./program",
            ])
            .success();
        let mut events = scratch.events("trace");
        events.retain(|event| event["kind"] == "statement");
        let output = run(&mut scratch.command(
            "gdb",
            &["-nx", "-batch", "-x", oracle.to_str().unwrap(), "program"],
        ))
        .success()
        .stdout;
        let stops: Vec<Value> = output
            .lines()
            .filter_map(|line| serde_json::from_str(line.strip_prefix("stop ")?).ok())
            .collect();
        let rows = || {
            stops.iter().flat_map(|stop| {
                stop["lines"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(move |line| (stop, line))
            })
        };
        assert_eq!(
            line_order(
                events
                    .iter()
                    .map(|event| (&event["function"], &event["line"]))
            ),
            line_order(rows().map(|(stop, line)| (&stop["function"], line))),
            "{build}"
        );

        let (mut unread, mut compared) = (rows(), 0);
        for event in &events {
            let is_same = |(stop, line): &(&Value, &Value)| {
                stop["address"] == event["address"] && **line == event["line"]
            };
            // A function's opening line is probed after the prologue, where it has no row.
            let Some((stop, _)) = rows().find(is_same).and_then(|_| unread.find(is_same)) else {
                continue;
            };
            for (name, read) in stop["vars"].as_object().unwrap() {
                let (ours, number) = (&event["vars"][name], read[0].as_i64().unwrap());
                if read[1].as_u64() >= event["line"].as_u64() {
                    continue;
                }
                // Where lines share an address gdb sees only the last, and the earlier ones are as if unoptimised.
                let is_earlier = stop["lines"].as_array().unwrap().last() != Some(&event["line"]);
                let as_unoptimised =
                    |other: &Value| other["line"] == event["line"] && other["vars"][name] == *ours;
                let agrees = [number.to_string(), format!("'{}'", number as u8 as char)]
                    .iter()
                    .any(|text| ours == text);
                assert!(
                    agrees || (is_earlier && unoptimised.iter().any(as_unoptimised)),
                    "{build}: {name} in {event} and {stop}"
                );
                compared += 1;
            }
        }
        assert!(compared > 500, "{build}: only {compared} were compared");
        if unoptimised.is_empty() {
            unoptimised = events;
        }
    }
}

#[test]
fn optimised_glibc_agrees_with_gdb() {
    let has_debug_info = std::path::Path::new("/usr/share/doc/libc6-dbg").exists();
    require!(
        installed("gdb") && has_debug_info,
        "gdb or libc6-dbg is not installed"
    );
    let script = fixture("../../bench/gdb_values.py");
    let arguments = [
        "-B",
        script.to_str().unwrap(),
        STEPDIFF,
        "--only",
        "glibc",
        "--sample",
        "800",
    ];
    run(&mut Scratch::new().command("python3", &arguments)).success();
}
