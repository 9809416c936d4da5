//! Values, as their programmers wrote them. Most fixtures state their own answers in comments.

mod calls;
mod globals;
mod marks;
mod oracles;

use crate::support::{STEPDIFF, Scratch, fixture, installed, marked_line, run};
use crate::{require, test_each};
use serde_json::Value;

const ENGINES: [&str; 2] = ["ptrace", "rewrite"];

/// The compiler of a build such as `"clang -O2"`.
fn compiler(build: &str) -> &str {
    build.split(' ').next().unwrap()
}

fn not_installed(build: &str) -> String {
    format!("{} is not installed", compiler(build))
}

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
    let mut all = Vec::<Expected>::new();
    let mut settled = 0;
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
            for expected in &mut all[settled..] {
                expected.line = index as u64 + 1;
            }
            settled = all.len();
        }
    }
    assert!(!all.is_empty(), "{source} expects nothing");
    all
}

/// A `~` in the pattern stands for any text.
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

fn check(source: &str, build: &str) {
    require!(installed(compiler(build)), &not_installed(build));
    let scratch = Scratch::new();
    let source = format!("values/{source}");
    scratch.build(build, &source, "program");
    check_built(&scratch, &source, build);
}

test_each!(check {
    c_gcc_dwarf4("types.c", "gcc -O0 -gdwarf-4"),
    c_gcc_dwarf5("types.c", "gcc -O0 -gdwarf-5"),
    c_gcc_optimised("types.c", "gcc -O2"),
    c_gcc_optimised_dwarf4("types.c", "gcc -O2 -gdwarf-4 -no-pie"),
    c_clang_dwarf4("types.c", "clang -O0 -gdwarf-4"),
    c_clang_dwarf5("types.c", "clang -O0 -gdwarf-5"),
    c_clang_optimised("types.c", "clang -O2"),
    cpp_gcc("containers.cc", "g++ -std=c++17 -O0"),
    cpp_gcc_optimised("containers.cc", "g++ -std=c++17 -O2"),
    cpp_gcc_old_abi("containers.cc", "g++ -std=c++17 -O0 -D_GLIBCXX_USE_CXX11_ABI=0"),
    cpp_clang("containers.cc", "clang++ -std=c++17 -O0"),
    cpp_clang_old_abi("containers.cc", "clang++ -std=c++17 -O0 -D_GLIBCXX_USE_CXX11_ABI=0"),
    rust("containers.rs", "rustc --edition=2021"),
    fortran("arrays.f90", "gfortran -O0"),
    fortran_dwarf4("arrays.f90", "gfortran -O0 -gdwarf-4"),
    views_and_entry_values("optimised.c", "gcc -O2"),
    views_and_entry_values_dwarf4("optimised.c", "gcc -O2 -gdwarf-4"),
    views_and_entry_values_split("optimised.c", "gcc -O2 -gsplit-dwarf"),
    views_and_entry_values_split_dwarf4("optimised.c", "gcc -O2 -gsplit-dwarf -gdwarf-4"),
});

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

/// A probe point for the marked line of a fixture, in the program or in a library.
fn at_marker(library: Option<&str>, source: &str, marker: &str) -> String {
    let module = library.map_or(String::new(), |name| format!(r#".library("{name}")"#));
    format!(
        r#"process{module}.statement("*@{}:{}")"#,
        file_name(source),
        marked_line(source, marker)
    )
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
