//! Files that change or go away while they are traced, and memory that cannot be had to read them.

use crate::support::*;
use crate::{require, test_each, test_each_engine};

const VERSION: &str = "modules/version.c";

/// The value of `number` each time that `version()` returned.
fn versions(scratch: &Scratch) -> Vec<String> {
    let line = marked_line(VERSION, "version");
    let mut numbers = Vec::new();
    for event in scratch.events("t") {
        if event["function"] == "version" && event["line"] == line {
            numbers.push(event["vars"]["number"].as_str().unwrap().to_owned());
        }
    }
    numbers
}

/// Records a shell line in a mount namespace that encloses stepdiff too.
fn record_with_own_mounts(scratch: &Scratch, engine: &str, line: &str) -> Ran {
    let record = [
        "-m", STEPDIFF, "record", "-o", "t", "--engine", engine, "--", "sh", "-ec", line,
    ];
    run(&mut scratch.command("unshare", &record)).success()
}

test_each_engine!(a_program_that_is_written_over_is_read_anew);
fn a_program_that_is_written_over_is_read_anew(engine: &str) {
    let scratch = Scratch::new();
    for version in [1, 2, 3] {
        scratch.build(
            &format!("gcc -DVERSION={version}"),
            VERSION,
            &format!("v{version}"),
        );
    }
    // The first and the third have the same size, and are given the same time.
    let line = "touch -r v1 v3; for new in v1 v3 v2; do cp -p $new prog; ./prog; done; : > prog";
    scratch
        .stepdiff(&[
            "record", "-o", "t", "--engine", engine, "--", "sh", "-ec", line,
        ])
        .success();
    assert_eq!(versions(&scratch), ["1", "3", "2"]);
}

test_each_engine!(a_library_that_is_written_over_is_read_anew);
fn a_library_that_is_written_over_is_read_anew(engine: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc", "modules/opener.c", "prog");
    scratch.build("gcc -shared -fPIC -DVERSION=1", VERSION, "libv.so");
    scratch.build("gcc -shared -fPIC -DVERSION=2", VERSION, "new.so");
    let command = ["./prog", "./libv.so", "cp new.so libv.so"];
    let record = ["record", "-o", "t", "--engine", engine, "--"];
    let ran = scratch
        .stepdiff(&[&record[..], &command].concat())
        .success();
    assert_eq!(ran.stdout, "version 1\nversion 2\n");
    assert_eq!(versions(&scratch), ["1", "2"]);
}

test_each!(debug_info_outlives_its_file {
    truncated(": > prog.debug"),
    written_over("cp /bin/sh prog.debug"),
});
fn debug_info_outlives_its_file(damage: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc", "modules/late.c", "prog");
    scratch.shell(
        "objcopy --only-keep-debug prog prog.debug; strip prog; \
         objcopy --add-gnu-debuglink=prog.debug prog",
    );
    let ran = scratch
        .stepdiff(&["record", "-o", "t", "--", "./prog", damage])
        .success();
    assert_eq!(ran.stdout, "7\n");
    let events = scratch.events("t");
    let line = marked_line("modules/late.c", "late");
    let late = events.iter().find(|event| event["line"] == line).unwrap();
    assert_eq!(late["vars"]["pair"], "{.left=3, .right=4}");
}

test_each_engine!(the_mount_of_an_ended_program_can_be_removed);
fn the_mount_of_an_ended_program_can_be_removed(engine: &str) {
    require!(is_root(), "mounting needs root");
    let scratch = Scratch::new();
    scratch.build("gcc -DVERSION=1", VERSION, "prog");
    scratch.shell(
        "objcopy --only-keep-debug prog prog.debug; objcopy -S --add-gnu-debuglink=prog.debug prog",
    );
    let line = "mkdir m; mount -t tmpfs none m; mv prog prog.debug m; m/prog; umount m";
    record_with_own_mounts(&scratch, engine, line);
    assert_eq!(versions(&scratch), ["1"]);
}

#[test]
fn the_root_of_an_ended_program_can_be_removed_and_its_source_is_kept() {
    require!(is_root(), "mounting needs root");
    let scratch = Scratch::new();
    let source = std::fs::read(fixture(VERSION)).unwrap();
    scratch.write("inner.c", source);
    let prefix = unique_name("/src");
    scratch.shell(&format!(
        "gcc -g -static -DVERSION=1 -ffile-prefix-map=$PWD={prefix} inner.c -o prog"
    ));
    let line = format!(
        "PATH=$PATH:/usr/sbin; mkdir m; mount -t tmpfs none m; mkdir m{prefix}; \
         mv inner.c m{prefix}; cp prog m; chroot m /prog; umount m"
    );
    record_with_own_mounts(&scratch, "auto", &line);
    let shown = scratch.stepdiff(&["show", "t"]).success().stdout;
    assert!(shown.contains("return number;"), "{shown}");
}

#[test]
fn deleted_programs_keep_no_space_and_no_descriptor() {
    require!(is_root(), "mounting needs root");
    let scratch = Scratch::new();
    scratch.build("gcc -DVERSION=1", VERSION, "prog");
    let line = "mkdir m; mount -t tmpfs -o size=64k none m; \
                for i in 1 2 3 4 5 6 7 8; do cp prog m/p$i; m/p$i; rm m/p$i; done; \
                tracer=$(sed -n 's/^TracerPid:\\s*//p' /proc/$$/status); \
                ls -l /proc/$tracer/fd; cat /proc/$tracer/maps";
    let held = record_with_own_mounts(&scratch, "ptrace", line).stdout;
    assert!(held.contains("[stack]") && !held.contains("/m/p"), "{held}");
    assert_eq!(versions(&scratch).len(), 8);
}

#[test]
fn a_library_that_there_is_no_memory_for_is_skipped_with_a_message() {
    let scratch = Scratch::new();
    scratch.build("gcc", "modules/opener.c", "prog");
    // Probing this much code would take more than the limit, though running it takes little.
    let bulk = "void bulk(void) { __asm__(\".fill 12000000, 1, 0x90\"); }";
    scratch.write("bulk.c", bulk);
    let source = fixture(VERSION);
    scratch.shell(&format!(
        "gcc -g -shared -fPIC -DVERSION=1 bulk.c '{}' -o libv.so",
        source.display()
    ));
    let ran = scratch.shell(&format!(
        "ulimit -v 500000; '{STEPDIFF}' record -o t -- ./prog ./libv.so true"
    ));
    let ran = ran.says("not enough memory").says("libv.so");
    assert_eq!(ran.stdout, "version 1\nversion 1\n");
    let line = marked_line("modules/opener.c", "prints");
    let events = scratch.events("t");
    assert_eq!(
        events.iter().filter(|event| event["line"] == line).count(),
        2
    );
}

#[test]
fn the_tokens_of_a_search_path_are_expanded_as_the_loader_does() {
    let scratch = Scratch::new();
    scratch.build("gcc -shared -fPIC -DVERSION=1", VERSION, "libv.so");
    scratch.write(
        "main.c",
        "int version(void); int main(void) { return version() - 1; }",
    );
    // The loader itself says where it looks.
    scratch.shell(
        "gcc main.c -L. -lv -Wl,-rpath,'${ORIGIN}/a/$LIB/b/${PLATFORM}' -o prog; \
         wanted=$(LD_DEBUG=libs ./prog 2>&1 | sed -n 's|.*trying file=\\(.*/a/.*\\)|\\1|p' | tail -1); \
         mkdir -p \"$(dirname \"$wanted\")\"; mv libv.so \"$wanted\"; ./prog",
    );
    let point = "process(\"./prog\").library(\"libv.so\").function(\"version\")";
    let listed = scratch.stepdiff(&["-l", point]).success().stdout;
    assert!(
        listed.contains("/a/lib") && listed.contains("version@"),
        "{listed}"
    );
}
