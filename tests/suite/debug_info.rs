//! Debug info in each of its forms, and the search for it and for source.

use crate::listing::{built, list, refusal, shortened};
use crate::support::*;
use crate::{require, test_each};

const OPTIONS: &str = "forms/options.c";
pub const EVERY_LINE: &str = "process(\"./prog\").statement(\"*@*:*\")";

/// Moves the debug info of `prog` into `prog.debug`.
const SPLIT_OFF: &str = "objcopy --only-keep-debug prog prog.debug; strip prog";
/// Sets `$id` to the build-id of `prog`.
pub const BUILD_ID: &str = "id=$(readelf -n prog | sed -n 's/.*Build ID: //p')";

/// The story's sources, and `./prog` built from them by a shell line in which `$S` names them.
pub fn story(build: &str) -> Scratch {
    let scratch = Scratch::new();
    for name in ["options.h", "options.c", "status.c"] {
        std::fs::copy(fixture("forms").join(name), scratch.path(name)).unwrap();
    }
    scratch.shell(&format!("S='-g status.c options.c -o prog'; {build}"));
    scratch
}

/// Records a good and a bad run, and checks that the first finding is where they part, with its variable readable.
#[track_caller]
fn solves(build: &str, flags: &[&str]) {
    let scratch = story(build);
    for (trace, status) in [("good", 0), ("bad", 1)] {
        let mut command = scratch.command(
            STEPDIFF,
            &[
                &["record", "-o", trace],
                flags,
                &["--", "./prog", "share", "-v"],
            ]
            .concat(),
        );
        command
            .env_remove("POSIXLY_CORRECT")
            .envs((trace == "bad").then_some(("POSIXLY_CORRECT", "1")));
        let ran = run(&mut command).exits(status);
        assert!(!ran.stderr.contains("warning"), "{build}: {}", ran.stderr);
    }
    let report = scratch
        .stepdiff(&["diff", "--json", "good", "bad"])
        .exits(1)
        .json();
    let first = &report["findings"][0];
    let origin = marked_line(OPTIONS, "asks")..=marked_line(OPTIONS, "named") + 1;
    assert!(
        first["function"] == "options_open" && origin.contains(&first["line"].as_u64().unwrap()),
        "{build}: {first}"
    );
    let events = scratch.events("bad");
    // Link-time optimisation can leave the structure with no location at all.
    let shows = |name: &str, text: &str| {
        events.iter().any(|event| {
            event["vars"][name]
                .as_str()
                .is_some_and(|value| value.contains(text))
        })
    };
    assert!(
        shows("options", ".flags=") && shows("count", "3")
            || shows("found", "0") && build.contains("-flto"),
        "{build}: {events:?}"
    );
    assert!(
        events.iter().any(|event| event["function"] == "is_option"
            && event["file"].as_str().unwrap().ends_with("options.h")),
        "{build}"
    );
}

test_each!(the_story_is_solved_under_each_version {
    gcc("gcc"),
    clang("clang"),
});
fn the_story_is_solved_under_each_version(compiler: &str) {
    for flags in [
        "-O0 -gdwarf-4",
        "-O0 -gdwarf-5 -no-pie",
        "-O2 -gdwarf-4 -fdebug-types-section",
        "-O3 -gdwarf-5 -gdwarf64",
    ] {
        solves(&format!("{compiler} {flags} $S"), &[]);
    }
}

test_each!(the_story_is_solved_with_compressed_sections {
    zlib("zlib"),
    zlib_gnu("zlib-gnu"),
    zstd("zstd"),
});
fn the_story_is_solved_with_compressed_sections(method: &str) {
    solves(
        &format!("gcc -O2 $S; objcopy --compress-debug-sections={method} prog"),
        &[],
    );
}

test_each!(the_story_is_solved_after_link_time_optimisation {
    gcc_o2_flto("gcc -O2 -flto $S"),
    clang_o2_flto_fuse_ld("clang -O2 -flto -fuse-ld=lld $S"),
});
fn the_story_is_solved_after_link_time_optimisation(build: &str) {
    solves(build, &["--file", "options.?"]);
}

#[test]
fn the_story_is_solved_under_each_linker_and_statically() {
    for linker in ["gold", "lld", "mold"] {
        solves(
            &format!(
                "gcc -O2 -ffunction-sections -fuse-ld={linker} -Wl,--gc-sections,--icf=all $S"
            ),
            &[],
        );
    }
    for build in [
        "gcc -O2 -static $S",
        "gcc -O2 -static-pie $S",
        "musl-gcc -O2 $S",
        "musl-gcc -O2 -static $S",
    ] {
        solves(build, &[]);
    }
}

#[test]
fn the_story_is_solved_with_split_dwarf() {
    solves("gcc -O2 -gsplit-dwarf $S", &[]);
    solves(
        "clang -O2 -gsplit-dwarf -g -c status.c options.c; clang status.o options.o -o prog",
        &[],
    );
    solves(
        "gcc -O0 -gsplit-dwarf -fdebug-types-section $S; mkdir moved; mv *.dwo moved",
        &["--debug-dir", "moved"],
    );
    solves(
        "gcc -O2 -gdwarf-4 -gsplit-dwarf -fdebug-types-section $S; dwp -e prog; rm *.dwo",
        &[],
    );
    solves(
        "clang -O2 -gsplit-dwarf -g -c status.c options.c; clang status.o options.o -o prog; llvm-dwp -e prog -o prog.dwp; rm *.dwo",
        &[],
    );
}

#[test]
fn a_missing_split_unit_is_named_and_its_lines_remain() {
    let scratch = story("gcc -O0 -gsplit-dwarf $S");
    let whole = scratch.stepdiff(&["-l", EVERY_LINE]).success().stdout;
    scratch.shell("rm prog-options.dwo; mv prog-status.dwo old; gcc -g -O1 -gsplit-dwarf -c status.c; mv status.dwo prog-status.dwo");
    let ran = scratch.stepdiff(&["-l", EVERY_LINE]).success();
    assert_eq!(
        ran.says("prog-options.dwo is missing").says("stale").stdout,
        whole
    );
}

test_each!(rusts_split_debug_info_is_read_packed_and_unpacked {
    packed("packed"),
    unpacked("unpacked"),
});
fn rusts_split_debug_info_is_read_packed_and_unpacked(form: &str) {
    let scratch = built(
        &format!("rustc -Csplit-debuginfo={form}"),
        "places/names.rs",
    );
    let ran = scratch
        .stepdiff(&["-L", "process(\"./prog\").function(\"Counter::bump\")"])
        .success();
    assert!(
        ran.stdout.contains("$by:u32") && ran.stderr.is_empty(),
        "{form}: {ran:?}"
    );
}

#[test]
fn a_rust_method_has_its_usual_name_under_v0_mangling() {
    let scratch = built("rustc -Csymbol-mangling-version=v0", "places/names.rs");
    let found = list(&scratch, "function(\"Counter::bump\")");
    assert!(found[0].contains("\"names::Counter::bump@"), "{found:?}");
}

#[test]
fn the_story_is_solved_after_dwz() {
    let two = "gcc -O2 $S; gcc -O2 $S -o other -DOTHER -fno-pie -no-pie";
    solves(&format!("{two}; dwz prog"), &[]);
    solves(&format!("{two}; dwz -m shared.debug prog other"), &[]);
    solves(&format!("{two}; dwz -5 -m shared.debug prog other"), &[]);
    let by_id = "id=$(readelf -n shared.debug | sed -n 's/.*Build ID: //p'); mkdir -p d/.build-id/${id:0:2}; mv shared.debug d/.build-id/${id:0:2}/${id:2}.debug";
    solves(
        &format!("{two}; dwz -m shared.debug prog other; {by_id}"),
        &["--debug-dir", "d"],
    );
    let scratch = story(&format!(
        "{two}; dwz -m shared.debug prog other; rm shared.debug"
    ));
    refusal(&scratch, "statement(\"*@*:*\")").says("shared dwz file shared.debug");
}

#[test]
fn the_story_is_solved_with_a_separate_debug_file() {
    let link = "objcopy --add-gnu-debuglink=prog.debug prog";
    solves(&format!("gcc -O2 $S; {SPLIT_OFF}; {link}"), &[]);
    solves(
        &format!(
            "gcc -O2 -Wl,--build-id=none $S; {SPLIT_OFF}; {link}; mkdir .debug; mv prog.debug .debug"
        ),
        &[],
    );
    let file = "mkdir -p d/.build-id/${id:0:2}; mv prog.debug d/.build-id/${id:0:2}/${id:2}.debug";
    solves(
        &format!("gcc -O2 $S; {SPLIT_OFF}; {BUILD_ID}; {file}"),
        &["--debug-dir", "d"],
    );
    solves(
        "gcc -O2 $S; mkdir d; cp prog d; strip prog",
        &["--debug-dir", "d"],
    );
}

#[test]
fn a_stale_debug_file_is_passed_over_and_named() {
    for (id, proof) in [("sha1", "build-id"), ("none", "CRC")] {
        let build = format!("gcc -Wl,--build-id={id} $S");
        let scratch = story(&format!(
            "{build} -O2; {SPLIT_OFF}; mv prog.debug stale; {build}; {SPLIT_OFF}; objcopy --add-gnu-debuglink=prog.debug prog; \
             mv prog.debug right; mv stale prog.debug"
        ));
        refusal(&scratch, "statement(\"*@*:*\")")
            .says(&format!("prog.debug: stale: its {proof}"))
            .says(".debug/prog.debug: not there");
        scratch.shell("mkdir .debug; mv right .debug/prog.debug");
        assert!(list(&scratch, "statement(\"*@*:*\")").len() > 15);
    }
}

#[test]
fn symbols_alone_give_function_probes() {
    let mini = "objcopy --only-keep-debug prog mini; strip -g mini; xz mini; strip prog; objcopy --add-section .gnu_debugdata=mini.xz prog";
    for strip in ["strip -g prog", mini] {
        let scratch = story(&format!("gcc -O2 $S; {strip}"));
        assert_eq!(
            list(&scratch, "function(\"options_*\")"),
            ["function(\"options_count\")", "function(\"options_open\")"]
        );
        scratch
            .stepdiff(&[
                "record",
                "-o",
                "t",
                "--probe",
                "process.function(\"options_open\").*",
                "--",
                "./prog",
                "-v",
            ])
            .success();
        assert_eq!(
            scratch
                .events("t")
                .iter()
                .filter(|event| event["kind"] == "return")
                .count(),
            1
        );
        refusal(&scratch, "statement(\"*@*:*\")").says("rebuild it with -g");
    }
}

#[test]
fn a_packaged_program_names_its_debug_package() {
    require!(installed("dpkg"), "the packages are not Debian's");
    let ran = Scratch::new().stepdiff(&["-l", "process(\"/usr/bin/xz\").statement(\"*@*:*\")"]);
    ran.exits(1)
        .says("install xz-utils-dbgsym")
        .says("tried /usr/lib/debug/.build-id/");
}

test_each!(discarded_functions_leave_no_places {
    gcc("gcc"),
    gcc_gdwarf_4("gcc -gdwarf-4"),
    clang("clang"),
});
fn discarded_functions_leave_no_places(build: &str) {
    let scratch = built(
        &format!("{build} -c -ffunction-sections"),
        "places/linked.c",
    );
    scratch.shell("mv prog linked.o");
    for linker in ["bfd", "gold", "lld", "mold"] {
        scratch.shell(&format!(
            "gcc -fuse-ld={linker} -Wl,--gc-sections linked.o -o prog"
        ));
        let listed = list(&scratch, "statement(\"*@*:*\")");
        let has = |marker| {
            listed
                .concat()
                .contains(&format!(":{}\"", marked_line("places/linked.c", marker)))
        };
        assert!(
            has("left") && has("kept") && !has("unused") && listed.len() <= 9,
            "{build}, {linker}: {listed:?}"
        );
        refusal(&scratch, "function(\"unused\")").says("no function");
    }
}

test_each!(folded_functions_share_one_site_and_say_so {
    gold("gold"),
    lld("lld"),
    mold("mold"),
});
fn folded_functions_share_one_site_and_say_so(linker: &str) {
    let scratch = built(
        &format!("clang -O2 -ffunction-sections -fuse-ld={linker} -Wl,--icf=all"),
        "places/linked.c",
    );
    for function in ["left", "right"] {
        let point = format!("process.function(\"{function}\").call");
        let ran = scratch
            .stepdiff(&["record", "-o", "t", "--probe", &point, "--", "./prog"])
            .success();
        ran.says("folded").says("left").says("right");
        assert_eq!(
            scratch
                .events("t")
                .iter()
                .filter(|event| event["kind"] == "call")
                .count(),
            2,
            "{linker}"
        );
    }
    let bodies = list(&scratch, "statement(\"*t@*:*\")");
    let line = |function: &str| {
        format!(
            "statement(\"{function}@linked.c:{}\")",
            marked_line("places/linked.c", function)
        )
    };
    assert!(
        bodies.contains(&line("left")) != bodies.contains(&line("right")),
        "{linker}: {bodies:?}"
    );
}

#[test]
fn a_folded_function_that_has_lost_its_symbol_is_named() {
    let build = "clang -O1 -ffunction-sections -fuse-ld=mold -Wl,--icf=all,--gc-sections";
    let scratch = built(build, "places/linked.c");
    assert_eq!(
        scratch.shell("nm prog | grep -cE ' (left|right)$'").stdout,
        "1\n"
    );
    let ran = scratch
        .stepdiff(&["record", "-o", "t", "--", "./prog"])
        .success();
    assert!(!ran.says("right counts as left").stderr.contains("more"));
    refusal(&scratch, "function(\"right\")").says("folded into the identical \"left\"");
    refusal(&scratch, "function(\"unused\")").says("no function");
}

#[test]
fn a_function_folded_into_one_of_another_unit_is_named() {
    let scratch = Scratch::new();
    let function = |name: &str| format!("int {name}(int x) {{\n return x * 9 + 2;\n}}\n");
    scratch.write("a.c", function("first"));
    let main = "int first(int);\nint main(int c) { return first(c) - second(c); }\n";
    scratch.write("b.c", function("second") + main);
    scratch.shell(
        "clang -w -g -ffunction-sections -fuse-ld=mold -Wl,--icf=all,--gc-sections a.c b.c -o prog",
    );
    scratch
        .stepdiff(&["record", "-o", "t", "--", "./prog"])
        .success()
        .says("second counts as first");
}

/// Writes `bytes` at `at` within a section of `prog`, or within the file itself.
fn patch(scratch: &Scratch, section: Option<&str>, at: usize, bytes: &[u8]) {
    let start = section.map_or(0, |name| {
        let offset = scratch
            .shell(&format!("readelf -SW prog | sed -n 's/.* {name} *PROGBITS *[0-9a-f]* \\([0-9a-f]*\\).*/\\1/p'"))
            .stdout;
        usize::from_str_radix(offset.trim(), 16).unwrap()
    });
    let mut file = std::fs::read(scratch.path("prog")).unwrap();
    file[start + at..][..bytes.len()].copy_from_slice(bytes);
    scratch.write("prog", file);
}

#[test]
fn bad_compression_headers_are_refused() {
    let scratch = story("gcc $S; objcopy --compress-debug-sections=zlib prog");
    patch(
        &scratch,
        Some(".debug_info"),
        8,
        &(300u64 << 20).to_le_bytes(),
    );
    refusal(&scratch, "statement(\"*@*:*\")").says("this file's limit is");
    patch(
        &scratch,
        Some(".debug_info"),
        8,
        &(1u64 << 40).to_le_bytes(),
    );
    refusal(&scratch, "statement(\"*@*:*\")").says("claim to unpack to 1099511627776");
    patch(&scratch, Some(".debug_info"), 0, &[9]);
    refusal(&scratch, "statement(\"*@*:*\")").says("unknown compression method (9)");
    let ran = scratch
        .stepdiff(&["-l", "process(\"./prog\").function(\"main\")"])
        .success()
        .says("only its symbols");
    assert_eq!(shortened(&ran.stdout), ["function(\"main\")"]);
}

#[test]
fn a_section_of_code_within_another_hides_none_of_it() {
    let scratch = story("gcc $S");
    let functions = list(&scratch, "function(\"options_*\")");
    let mut file = std::fs::read(scratch.path("prog")).unwrap();
    let header = |name: &str| {
        let index = scratch
            .shell(&format!(
                "readelf -SW prog | sed -n 's/.*\\[ *\\([0-9]*\\)] {name} .*/\\1/p'"
            ))
            .stdout;
        usize::from_le_bytes(file[0x28..0x30].try_into().unwrap())
            + 64 * index.trim().parse::<usize>().unwrap()
    };
    let (text, others) = (header(".text"), [".init", ".plt", ".fini"].map(header));
    for other in others {
        file.copy_within(text + 16..text + 24, other + 16);
        file[other + 16] += 1;
    }
    scratch.write("prog", file);
    let ran = scratch
        .stepdiff(&["-l", "process(\"./prog\").function(\"options_*\")"])
        .success()
        .says("overlap");
    assert_eq!(shortened(&ran.stdout), functions);
}

#[test]
fn symbols_that_unpack_without_end_are_passed_over() {
    let scratch = story(
        "gcc $S; truncate -s 260M zeros; xz -0 -T2 -k zeros; objcopy --add-section .gnu_debugdata=zeros.xz prog",
    );
    scratch
        .stepdiff(&["-l", "process(\"./prog\").function(\"main\")"])
        .success()
        .says("unpacks to 256 MiB or more");
}

#[test]
fn functions_that_lie_too_deep_are_left_out_with_a_warning() {
    let scratch = Scratch::new();
    let functions: String = (0..300)
        .map(|depth| format!("void f{depth}(void) {{\n"))
        .collect();
    let calls: String = (0..300)
        .rev()
        .map(|depth| format!("}} f{depth}();"))
        .collect();
    scratch.write(
        "deep.c",
        format!("int main(void) {{\n{functions}{calls}\nreturn 0; }}"),
    );
    scratch.shell("gcc -g deep.c -o prog");
    scratch
        .stepdiff(&["record", "-o", "t", "--", "./prog"])
        .success()
        .says("functions nest more than 256 deep");
}

#[test]
fn variables_that_lie_too_deep_are_left_out_with_a_warning() {
    let scratch = Scratch::new();
    let blocks: String = (0..410)
        .map(|depth| format!("{{ volatile int v{depth} = {depth}; "))
        .collect();
    scratch.write(
        "deep.c",
        format!("int main(void) {blocks}\nreturn 0;\n{}", "}".repeat(410)),
    );
    scratch.shell("gcc -g deep.c -o prog");
    scratch
        .stepdiff(&["record", "-o", "t", "--", "./prog"])
        .success()
        .says("400 blocks deep are left out in: main");
    assert!(
        scratch
            .events("t")
            .iter()
            .any(|event| event["line"] == 2 && event["vars"]["v400"] == "400")
    );
}

#[test]
fn other_kinds_of_file_are_refused() {
    let scratch = story("gcc $S");
    patch(&scratch, None, 18, &[183]);
    refusal(&scratch, "function(\"*\")").says("AArch64");
    for (make, reason) in [
        (
            "echo 'void _start(void) {}' | gcc -m32 -nostdlib -x c - -o prog",
            "32-bit",
        ),
        ("gcc -c status.c -o prog", "an object file"),
        (
            "gcc status.c options.c -o prog; truncate -s 500 prog",
            "damaged",
        ),
        ("echo text > prog", "not an ELF"),
        (": > prog", "not an ELF"),
        ("rm prog; mkfifo prog", "not a regular file"),
    ] {
        scratch.shell(make);
        refusal(&scratch, "function(\"*\")").says(reason);
    }
}

/// A program that waits for a file named `go`, and then runs the story.
fn waiting_story() -> Scratch {
    let wait = "echo '__attribute__((constructor)) void w(void) { creat(\"up\", 0600); while (access(\"go\", 0)) usleep(1000); }' > wait.c";
    story(&format!(
        "{wait}; gcc -w -include unistd.h -include fcntl.h -c wait.c; gcc wait.o $S"
    ))
}

/// Attaches to a `waiting_story`, and checks that its own lines and variables are seen.
fn traces_the_mapped_file(scratch: &Scratch, target: Running) {
    let recorder = scratch.stepdiff_ready(&[
        "record",
        "-o",
        "t",
        "--engine",
        "ptrace",
        "--pid",
        &target.pid().to_string(),
    ]);
    scratch.write("go", "");
    target.finish().success();
    recorder.finish().success();
    let line = marked_line(OPTIONS, "named");
    assert!(
        scratch
            .events("t")
            .iter()
            .any(|event| event["line"] == line && event["vars"]["count"] == "2")
    );
}

#[test]
fn a_program_that_was_replaced_is_read_from_its_mapping() {
    let scratch = waiting_story();
    let target = Running::start(&mut scratch.command("./prog", &["-v"]));
    wait_until("it runs", || scratch.path("up").exists());
    scratch.shell("rm prog; cp /bin/true prog");
    traces_the_mapped_file(&scratch, target);
}

#[test]
fn files_are_found_in_the_targets_own_mount_namespace() {
    require!(is_root(), "mounting needs root");
    let scratch = waiting_story();
    scratch.shell(&format!(
        "{SPLIT_OFF}; objcopy --add-gnu-debuglink=prog.debug prog; mkdir inner; cp /bin/true inner/prog"
    ));
    let line = "mount -t tmpfs none inner; mv prog prog.debug inner; exec inner/prog -v";
    let target = Running::start(&mut scratch.command("unshare", &["-m", "bash", "-ec", line]));
    wait_until("it runs", || scratch.path("up").exists());
    traces_the_mapped_file(&scratch, target);
}

/// Whether a trace made with these flags and this environment holds the text of the story's lines.
pub fn has_source(scratch: &Scratch, flags: &[&str], environment: &[(&str, &str)]) -> bool {
    let mut command = scratch.command(
        STEPDIFF,
        &[&["record", "-o", "t"], flags, &["--", "./prog", "-v"]].concat(),
    );
    run(command.envs(environment.iter().copied())).success();
    scratch
        .stepdiff(&["show", "t"])
        .success()
        .stdout
        .contains("options->words = words;")
}

#[test]
fn moved_sources_are_found_by_folder_and_by_prefix() {
    let scratch =
        story("gcc -ffile-prefix-map=$PWD=/build/pkg $S; mkdir -p new/pkg; mv *.[ch] new/pkg");
    assert!(!has_source(&scratch, &[], &[]));
    for flags in [
        ["--source-dir", "new"],
        ["--source-dir", "new/pkg"],
        ["--source-map", "/build=new"],
    ] {
        assert!(has_source(&scratch, &flags, &[]), "{flags:?}");
    }
}
