//! Input past the stated limits, files as other systems save them, odd paths, and output that cannot be written.

mod stderr;

use crate::support::{Ran, STEPDIFF, Scratch, run, wait_until};

/// A shell line in which `$S` is stepdiff.
fn bash(scratch: &Scratch, line: &str) -> Ran {
    run(scratch.command("bash", &["-ec", line]).env("S", STEPDIFF))
}

fn script(text: &str) -> Ran {
    let scratch = Scratch::new();
    scratch.write("big.stp", text);
    bash(&scratch, "ulimit -v 2097152; $S big.stp")
}

fn each(count: usize, part: impl Fn(usize) -> String) -> String {
    (1..=count).map(part).collect()
}

#[test]
fn scripts_that_would_exhaust_the_compiler_are_refused() {
    let doubling = each(39, |n| format!("@define m{n} %( @m{0} @m{0} %)\n", n - 1));
    let long = "x".repeat(100_000);
    let lopsided = "(".repeat(100) + "1" + &("+1".repeat(100) + ")").repeat(100);
    let aliases = each(30, |n| format!("probe a{n} = a{0}, a{0} {{}}\n", n - 1));
    for (text, why) in [
        (
            format!("probe begin {{ x = {} }}", "(".repeat(1000)),
            "nests more than 256",
        ),
        (
            format!("probe begin {}", "{".repeat(1000)),
            "nests more than 256",
        ),
        (
            format!("probe begin {{ x = 1{} }}", "+1".repeat(2000)),
            "more than 1024 operators",
        ),
        (
            format!("probe begin {{ x = {lopsided} }}"),
            "more than 1024 operators",
        ),
        (
            format!("probe a{} {{}}", ".{a,b}".repeat(20)),
            "more than 4096 probe points",
        ),
        (
            format!("probe a{} {{}}", ".a".repeat(40)),
            "at most 32 components",
        ),
        (
            format!("probe a{}.a(\"{long}\") {{}}", ".{a,b}".repeat(12)),
            "64 MiB of probe points",
        ),
        (
            format!("@define m0 %( \"{long}\" %) {doubling} @m39"),
            "expands to more than",
        ),
        (
            format!("@define m0 %( \"{long}\" %) {doubling} global s = @m4"),
            "at most 1 MiB",
        ),
        (
            format!("probe a0 = b(\"{long}\")? {{}} {aliases} probe a30 {{}}"),
            "operations",
        ),
        (
            "probe begin { \"\" =~ \"(a{1000}){1000}\" }".into(),
            "too large",
        ),
    ] {
        script(&text).exits(1).says(why);
    }
}

#[test]
fn scripts_within_the_limits_run() {
    let chain = each(2000, |n| format!("if (x == {n}) println({n}) else "));
    assert_eq!(
        script(&format!("probe oneshot {{ x = 1999 {chain} next }}"))
            .success()
            .stdout,
        "1999\n"
    );
    let calls = each(8, |n| {
        format!(
            "function f{n}(x) {{ return f{}(x){} }}\n",
            n - 1,
            " + x".repeat(100)
        )
    });
    let sum = format!("function f0(x) {{ return x{} }}", " + x".repeat(999));
    assert_eq!(
        script(&format!("{sum} {calls} probe oneshot {{ println(f8(1)) }}"))
            .success()
            .stdout,
        "1800\n"
    );
    let typos = script(&format!(
        "probe oneshot {{ {} }}",
        each(100, |n| format!("a = b{n} + 1\n"))
    ))
    .success();
    assert_eq!(
        typos
            .says("more variables")
            .stderr
            .matches("is never assigned")
            .count(),
        20
    );
}

#[test]
fn a_handler_that_prints_for_ever_is_stopped() {
    for statement in [
        format!("print(\"{}\")", "x".repeat(100_000)),
        "warn(\"x\")".into(),
    ] {
        let script = format!("probe begin {{ for (;;) {statement} }}");
        Scratch::new()
            .stepdiff(&[
                "-w",
                "-o",
                "/dev/null",
                "--suppress-time-limits",
                "-e",
                &script,
            ])
            .exits(1)
            .says("may print 256 MiB");
    }
}

#[test]
fn files_that_never_end_and_patterns_that_multiply_are_refused() {
    let scratch = Scratch::new();
    scratch.write("log", "a\n");
    scratch.write("rules", "a=red\n".repeat(1001));
    scratch.write("latin", b"# caf\xe9\ncaf\xe9=red\n");
    for (line, status, why) in [
        ("/dev/zero", 1, "at most 16 MiB"),
        ("show /dev/zero", 2, "not a stepdiff trace"),
        ("diff /dev/zero /dev/zero", 2, "over 256 MiB"),
        ("show --highlight-file /dev/zero log", 2, "at most 1 MiB"),
        (
            "show --highlight-file rules log",
            2,
            "rules:1001: a file can have 1000 rules",
        ),
        (
            "show --highlight-file latin log",
            2,
            "latin:2: this is not UTF-8",
        ),
        (
            &format!("-l process{}", ".a".repeat(40)),
            1,
            "at most 32 components",
        ),
    ] {
        bash(
            &scratch,
            &format!("ulimit -v 2097152; RAYON_NUM_THREADS=2 $S {line}"),
        )
        .exits(status)
        .says(why);
    }
}

#[test]
fn scripts_rules_and_logs_may_have_crlf_and_either_byte_order_mark() {
    let scratch = Scratch::new();
    let encodings: [fn(String) -> Vec<u8>; 3] = [
        String::into_bytes,
        |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for encode in encodings {
        let save = |name, text: &str| {
            scratch.write(
                name,
                encode(format!("\u{feff}{}", text.replace('\n', "\r\n"))),
            )
        };
        save("lib/word.stpm", "@define word %(\n\"é\"\n%)\n");
        save(
            "a.stp",
            "# a comment\nprobe oneshot {\n println(@word)\n}\n",
        );
        save("rules", "é=red\n\n# a comment\n");
        save("log", "10:00:02 é\n10:00:01 a\n");
        assert_eq!(
            scratch.stepdiff(&["-I", "lib", "a.stp"]).success().stdout,
            "é\n"
        );
        let shown = scratch.stepdiff(&[
            "show",
            "--sort",
            "--color=always",
            "--highlight-file",
            "rules",
            "log",
        ]);
        assert_eq!(
            shown.success().stdout,
            "10:00:01 a\n10:00:02 \x1b[31mé\x1b[0m\n"
        );
    }
}

#[test]
fn paths_and_arguments_may_hold_spaces_and_any_bytes() {
    let scratch = Scratch::new();
    scratch.write(
        "p.c",
        "int twice(int n) { return n + n; }\nint main(int count) { return twice(count) != 2; }\n",
    );
    let lines = r#"D=$'a \xe9'; mkdir "$D"; mv p.c "$D/$D.c"; P="./$D/$D"; gcc -g -o "$P" "$P.c"; export TMPDIR="$PWD/$D"
        echo 'global g probe process.function("twice") { println(text_str(g . @1), $n, uaddr() > 0) }' > "$P.stp"
        $S "$P.stp" "$D" -G "g=$D" -I "$D" -o "$P.out" -c "'$P'" --debug-dir "$D" --source-map "$D=$D"; cat "$P.out"
        $S -e "probe process(\"$P\").function(\"twice\") { println(\$n) }" -c "'$P'"
        $S -l "process(\"$P\").function(\"*@$D.c\")" | wc -l
        $S record -o "$P.trace" --file "$D.c" -- "$P"
        $S record -o "$P.again" --source-dir "$D" --probe "process(\"$P\").statement(\"*@$D.c:*\")" -- "$P"
        $S show --file "$D.c" --headers-only "$P.trace" | grep -om1 twice
        $S show "$P.trace" | grep -om1 'n + n'
        $S show --perfetto "$P.json" "$P.trace"
        $S diff --html "$P.html" "$P.trace" "$P.again" > /dev/null
        $S why --json --runs 1 --good "'$P'" --bad "'$P' '$D'" | grep -o '"confirmed":true'"#;
    // Both the cause and the line are confirmed.
    assert_eq!(
        bash(&scratch, lines).success().stdout,
        "a \\351a \\35111\n1\n2\ntwice\nn + n\n\"confirmed\":true\n\"confirmed\":true\n"
    );
}

#[test]
fn a_closed_pipe_is_a_normal_end_and_a_full_disk_is_an_error() {
    let scratch = Scratch::new();
    scratch.build("gcc", "why/picky.c", "picky");
    scratch
        .stepdiff(&["record", "-o", "t", "--", "./picky", "quiet"])
        .success();
    scratch.write("log", "10:00:00 a\n");
    let lines = [
        "--help",
        "doctor",
        "show t",
        "show --json t",
        "show --summary t",
        "show --sort log",
        "diff t t",
        "diff log log",
        "-l 'process(\"./picky\").function(\"main\")'",
        "-e 'probe oneshot { println(1) }'",
    ];
    for line in lines {
        let (reader, closed) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = scratch.command("sh", &["-c", &format!("exec \"$0\" {line}"), STEPDIFF]);
        command.stdout(closed.try_clone().unwrap()).stderr(closed);
        let mut child = command.spawn().unwrap();
        wait_until("stepdiff has ended", || child.try_wait().unwrap().is_some());
        assert!(child.wait().unwrap().success(), "{line}");
        assert_ne!(
            bash(&scratch, &format!("$S {line} > /dev/full"))
                .says("No space left")
                .status,
            0,
            "{line}"
        );
    }
}

#[test]
fn a_commands_name_after_a_script_is_an_argument_and_no_flag_is_ignored() {
    let scratch = Scratch::new();
    scratch.write("a.stp", "probe oneshot { print(@1) }");
    assert_eq!(
        scratch
            .stepdiff(&["-e", "probe oneshot { print(@1) }", "show"])
            .success()
            .stdout,
        "show"
    );
    assert_eq!(
        scratch.stepdiff(&["a.stp", "-w", "help"]).success().stdout,
        "help"
    );
    assert!(
        scratch
            .stepdiff(&["--color", "never", "show", "a.stp"])
            .success()
            .stdout
            .starts_with("probe")
    );
    scratch
        .stepdiff(&["--engine", "ptrace", "record", "-o", "t", "--", "true"])
        .exits(125)
        .says("go after its name");
    scratch.stepdiff(&["-c", "true"]).exits(1).says("no script");
    assert!(
        scratch
            .stepdiff(&[])
            .exits(1)
            .stderr
            .starts_with("Examples:")
    );
}
