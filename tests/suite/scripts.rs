//! Scripts: the files under `tests/scripts`, SystemTap's own examples, and scripts that wait or attach.
//!
//! `tst.NAME.stp` must succeed and `err.NAME.stp` must exit with 1. Either prints what `NAME.out` holds, or nothing;
//! there, `...` stands for any text within a line. Comments at the top of a script say how it is run:
//!
//! | Comment | Meaning |
//! |---|---|
//! | `// target: CMD` | under each engine with `-c CMD`, where `./shop` is built from `fixtures/scripts/shop.c` |
//! | `// build: COMPILER FLAGS` | how that is built |
//! | `// args: WORDS` | more of the command line |
//! | `// says: TEXT` | stderr has this |
//! | `// stops` | it must stop the target; without this, it must not |

use crate::engines::ENGINES;
use crate::require;
use crate::support::{
    Ran, Running, STEPDIFF, Scratch, fixture, installed, is_root, run, unique_name, wait_until,
};
use nix::sys::signal::Signal;
use regex::Regex;
use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;

const SHOP: &str = "scripts/shop.c";
const EXAMPLES: &str = "/usr/share/systemtap/examples";

fn engines() -> Vec<&'static str> {
    let mut engines = ENGINES.to_vec();
    engines.extend((is_root() && !engines.contains(&"uprobe")).then_some("uprobe"));
    engines
}

fn shop(compiler: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.build(&format!("{compiler} -pthread"), SHOP, "shop");
    scratch
}

/// Whether the text is the pattern, in which `...` stands for any text within a line.
fn fits(text: &str, pattern: &str) -> bool {
    let parts: Vec<_> = pattern.split("...").map(regex::escape).collect();
    Regex::new(&format!("^{}$", parts.join(".*")))
        .unwrap()
        .is_match(text)
}

struct Case {
    path: PathBuf,
    text: String,
}

impl Case {
    fn comments(&self, key: &str) -> impl Iterator<Item = &str> {
        self.text
            .lines()
            .filter_map(move |line| line.strip_prefix("// ")?.strip_prefix(key))
    }

    fn run(&self, folder: &Path, more: &[&str]) -> Ran {
        let mut command = std::process::Command::new(STEPDIFF);
        command
            .current_dir(folder)
            .stdin(Stdio::null())
            .args(more)
            .arg(&self.path);
        run(command.args(self.comments("args: ").flat_map(str::split_whitespace)))
    }

    fn judge(&self, ran: &Ran) -> Result<(), String> {
        let status = i32::from(
            self.path
                .file_name()
                .unwrap()
                .to_str()
                .unwrap()
                .starts_with("err."),
        );
        let expected = std::fs::read_to_string(self.path.with_extension("out")).unwrap_or_default();
        let is_said = self
            .comments("says: ")
            .all(|text| ran.stderr.contains(text));
        let is_right = ran.status == status && fits(&ran.stdout, &expected) && is_said;
        is_right
            .then_some(())
            .ok_or_else(|| format!("exit {}\n{}{}", ran.status, ran.stdout, ran.stderr))
    }

    fn under(&self, engine: &str, target: &str, scratch: &Scratch) -> Result<(), String> {
        let ran = self.run(scratch.dir(), &["--engine", engine, "-c", target]);
        if engine == "uprobe" && self.comments("stops").next().is_some() {
            let is_refused = ran.status == 1 && ran.stderr.contains("must stop the target");
            return is_refused.then_some(()).ok_or(format!("{engine}: {ran:?}"));
        }
        self.judge(&ran).map_err(|why| format!("{engine}: {why}"))
    }
}

fn check_feature(feature: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/scripts")
        .join(feature);
    let paths = std::fs::read_dir(&folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let paths: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|it| it == "stp"))
        .collect();
    assert!(!paths.is_empty());
    let (mut builds, mut failures) = (HashMap::new(), String::new());
    for path in paths {
        let case = Case {
            text: std::fs::read_to_string(&path).unwrap(),
            path,
        };
        let result = match case.comments("target: ").next() {
            None => case.judge(&case.run(&folder, &[])),
            Some(target) => {
                let compiler = case.comments("build: ").next().unwrap_or("gcc -O0");
                let scratch = builds
                    .entry(compiler.to_owned())
                    .or_insert_with(|| shop(compiler));
                engines()
                    .into_iter()
                    .try_for_each(|engine| case.under(engine, target, scratch))
            }
        };
        failures.extend(
            result
                .err()
                .map(|why| format!("--- {}: {why}\n", case.path.display())),
        );
    }
    assert!(failures.is_empty(), "\n{failures}");
}

macro_rules! features {
    ($($feature:ident)*) => {
        $(#[test]
        fn $feature() {
            check_feature(stringify!($feature));
        })*

        #[test]
        fn every_folder_of_scripts_is_run() {
            for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scripts")).unwrap() {
                let name = entry.unwrap().file_name();
                assert!([$(stringify!($feature)),*].contains(&name.to_str().unwrap()), "{name:?}");
            }
        }
    };
}

features! {
    aggregates arrays backtraces control functions limits marks memory numbers places preprocessor printing probes
    processes returns strings time types variables
}

#[track_caller]
fn assert_fits(text: &str, pattern: &str) {
    assert!(fits(text, pattern), "expected\n{pattern}\nfound\n{text}");
}

/// Starts a script that waits for a name. It watches only the scratch folder.
fn waiting(scratch: &Scratch, script: &str) -> Running {
    Running::start(
        scratch
            .command(STEPDIFF, &["-e", script])
            .env("PATH", scratch.dir()),
    )
    .until_ready()
}

#[test]
fn every_statement_of_a_program_that_starts_later_is_printed() {
    let (scratch, name) = (Scratch::new(), unique_name("sh"));
    require!(is_root(), "only root can catch a start for certain");
    let program = scratch.build("gcc -O0 -pthread", SHOP, &name);
    let script = waiting(
        &scratch,
        &format!(r#"probe process("{name}").statement("*@*:*") {{println (pid(), " ", pp())}}"#),
    );
    let pids = [(); 2].map(|()| {
        let child = Running::start(&mut scratch.command(&program, &[]));
        let pid = child.pid();
        child.finish().success();
        pid
    });
    script.signal(Signal::SIGINT);
    let printed = script.finish().success().stdout;
    let [first, second] = pids.map(|pid| {
        printed
            .lines()
            .filter_map(|line| line.strip_prefix(&format!("{pid} ")))
            .collect::<Vec<_>>()
    });
    assert_fits(
        first[0],
        &format!(
            r#"process("{}").statement("main@.../shop.c:...")"#,
            program.display()
        ),
    );
    assert!(
        first.len() > 50 && first == second && first.len() * 2 == printed.lines().count(),
        "{printed}"
    );
}

#[test]
fn a_library_point_applies_to_the_programs_that_other_points_name() {
    let (scratch, name) = (Scratch::new(), unique_name("sh"));
    require!(is_root(), "only root can catch a start for certain");
    scratch.write(
        "lib.c",
        "int twice(int n) { int sum = n + n; return sum; }\n",
    );
    scratch.write(
        "main.c",
        "int twice(int);\nint main(void) { int half = 21; return twice(half) != 42; }\n",
    );
    scratch.shell(&format!(
        "gcc -g -shared -fPIC -o libtwice.so lib.c; gcc -g -o {name} main.c ./libtwice.so; cp {name} other"
    ));
    let points = format!(
        r#"process("{name}").statement("*@*:*"), process("./libtwice.so").function("tw*").*"#
    );
    let body = format!(r#"{{if (execname()=="{name}") println (pid(), " ", pp()," ",$$vars$)}}"#);
    let script = waiting(&scratch, &format!("probe {points}\n  {body}"));
    scratch.shell(&format!("./other; ./{name}"));
    script.signal(Signal::SIGTERM);
    let expected = "\
... process(\"/...\").statement(\"main@.../main.c:2\") half=...
... process(\"/.../libtwice.so\").function(\"twice@.../lib.c:1\").call n=21 sum=...
... process(\"/.../libtwice.so\").function(\"twice@.../lib.c:1\").exported n=21 sum=...
... process(\"/.../libtwice.so\").function(\"twice@.../lib.c:1\").return n=21 sum=...
";
    assert_fits(&script.finish().success().stdout, expected);
}

#[test]
fn a_library_alone_is_probed_in_every_process_that_the_script_cares_for() {
    require!(is_root(), "uprobes need root");
    let scratch = Scratch::new();
    scratch.write("lib.c", "int twice(int n) { return n + n; }\n");
    scratch.write(
        "main.c",
        "int twice(int);\nint main(int argc, char **argv) { return !twice(argc); }\n",
    );
    scratch.shell("gcc -g -shared -fPIC -o libtwice.so lib.c; gcc -o wanted main.c ./libtwice.so; cp wanted other");
    let body =
        r#"{ if (execname() != "wanted") next; println(execname(), " ", $n, " ", $return) }"#;
    let script = waiting(
        &scratch,
        &format!(r#"probe process("./libtwice.so").function("twice").return {body}"#),
    );
    scratch.shell("./wanted; ./other; ./wanted a b");
    script.signal(Signal::SIGINT);
    assert_eq!(script.finish().success().stdout, "wanted 1 2\nwanted 3 6\n");
}

#[test]
fn a_guarded_mark_of_a_daemon_is_on_only_while_attached() {
    require!(
        installed("dtrace"),
        "dtrace, from systemtap-sdt-dev, is not installed"
    );
    let scratch = Scratch::new();
    let (provider, source) = (fixture("scripts/provider.d"), fixture("scripts/courier.c"));
    scratch.shell(&format!(
        "dtrace -h -s {provider:?} -o provider.h; dtrace -G -s {provider:?} -o provider.o
         gcc -g -O2 -I. -o courier {source:?} provider.o"
    ));
    let script = r#"probe process.mark("packet__sent") {
        println($$provider, " ", @cast($arg1, "struct packet")->serial); if ($1 > 1) tracemem($arg1, $arg2) }"#;
    for engine in engines() {
        let mut daemon = Running::start(scratch.command("./courier", &[]).stdin(Stdio::piped()));
        let (mut input, mut sent) = (daemon.child.stdin.take().unwrap(), 0);
        let mut send = || {
            input.write_all(b"x").unwrap();
            sent += 1;
            wait_until("the daemon answers", || {
                daemon.stdout_so_far().lines().count() == sent
            });
        };
        send();
        let tracer = scratch.stepdiff_ready(&[
            "--engine",
            engine,
            "-x",
            &daemon.pid().to_string(),
            "-e",
            script,
            "2",
        ]);
        send();
        tracer.signal(Signal::SIGINT);
        let printed = tracer.finish().success().stdout;
        send();
        drop(input);
        assert_eq!(
            daemon.finish().success().stdout,
            "off\non\noff\n",
            "{engine}"
        );
        let row = "         0: 02 00 00 00 68 65 6c 6c 6f 00 00 00 00 00 00 00  ....hello.......";
        assert_eq!(
            printed.lines().step_by(2).collect::<Vec<_>>(),
            ["courier 2", row],
            "{engine}"
        );
    }
}

#[test]
fn the_calls_of_a_python_function_are_counted_exactly() {
    require!(
        Path::new("/usr/bin/python3.11").exists(),
        "Debian's python3.11 is not installed"
    );
    let scratch = Scratch::new();
    scratch.write(
        "fib.py",
        "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\nfib(12)\n",
    );
    // In 3.11 the interpreter looks at its other marks only while `line` is probed.
    let script = r#"global calls
        probe python.call = process.mark("function__entry") { file = user_string($arg1); name = user_string($arg2) }
        probe process.mark("line") {}
        probe python.call { if (name == "fib") calls[file =~ "fib.py$", $arg3]++ }"#;
    for engine in engines() {
        let ran = scratch.stepdiff(&[
            "--engine",
            engine,
            "-e",
            script,
            "-c",
            "/usr/bin/python3.11 -IS fib.py",
        ]);
        assert_eq!(ran.success().stdout, "calls[1,1]=465\n", "{engine}");
    }
}

#[test]
fn the_profile_timer_samples_a_running_thread() {
    let scratch = shop("gcc -O2");
    let daemon = Running::start(&mut scratch.command("./shop", &["spin"]));
    let script = r#"probe timer.profile { if (probefunc() == "spin") { println(usymname(ustack(1))); exit() } }"#;
    assert_eq!(
        scratch
            .stepdiff(&["-e", script, "-x", &daemon.pid().to_string()])
            .success()
            .stdout,
        "main\n"
    );
}

#[test]
fn verbose_says_which_handlers_stop_the_target() {
    let script = "probe process.function(\"total\") { x = $list->id }\nprobe process.function(\"fill\") { ubacktrace() }";
    let ran = shop("gcc -O0")
        .stepdiff(&["-v", "-e", script, "-c", "./shop"])
        .success();
    ran.says("function(\"total\"): 1 place; the handler is planned")
        .says("the handler stops the target: a backtrace needs the thread's stack (<input>:2:34)");
}

#[test]
fn a_script_without_a_target_ends_cleanly_on_a_signal() {
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let script = Scratch::new().stepdiff_ready(&[
            "-e",
            r#"probe timer.s(999) {} probe end { println("bye") }"#,
        ]);
        script.signal(signal);
        assert_eq!(script.finish().success().stdout, "bye\n");
    }
}

#[test]
fn a_script_comes_from_stdin_with_crlf_and_goes_to_a_file_or_a_closed_pipe() {
    let scratch = Scratch::new();
    scratch.write(
        "a.stp",
        b"\xef\xbb\xbfprobe oneshot {\r\n println(@1, $2, \"\xff\" == \"\\377\") # \xfe\r\n}\r\n",
    );
    assert_eq!(
        scratch
            .shell(&format!("{STEPDIFF:?} -o out - x -5 < a.stp; cat out"))
            .stdout,
        "x-51\n"
    );
    let endless =
        format!("set -o pipefail; {STEPDIFF:?} -e 'probe timer.ms(1) {{ println(1) }}' | head -1");
    assert_eq!(scratch.shell(&endless).stdout, "1\n");
    scratch
        .stepdiff(&["-e", "probe oneshot { println(1) }", "-o", "/dev/full"])
        .exits(1)
        .says("No space left");
    scratch
        .stepdiff(&["recrod"])
        .exits(1)
        .says("did you mean `stepdiff record`?");
}

#[test]
fn timers_and_the_aliases_of_a_library_can_be_listed() {
    let scratch = shop("gcc -O0");
    scratch.write(
        "lib/shop.stp",
        r#"probe shop.total = process("./shop").function("total") { name = "x"; id = $list->id }
probe shop.gone = process("./shop").function("gone") {}"#,
    );
    assert_eq!(
        scratch
            .stepdiff(&["-I", "lib", "-L", "shop.*"])
            .success()
            .stdout,
        "shop.total name:string id:long\n"
    );
    assert_eq!(
        scratch
            .stepdiff(&["-l", "timer.s(1), oneshot"])
            .success()
            .stdout,
        "oneshot\ntimer.s(1)\n"
    );
    scratch
        .stepdiff(&["-l", r#"kernel.function("f")"#])
        .exits(1)
        .says("only user space");
}

/// Runs one of SystemTap's examples where it is installed. `Q` at the start of an argument stands for the program.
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
fn systemtaps_examples_that_need_no_target_run_unchanged() {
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
fn systemtaps_call_graphs_run_unchanged() {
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
fn systemtaps_line_tools_run_unchanged() {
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
fn systemtaps_watchdog_runs_unchanged() {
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
