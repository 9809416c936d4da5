//! Variables outside the frame of the probe: globals, thread-locals, and those of enclosing functions.

use super::{at_marker, compiler, not_installed, output_of};
use crate::support::{Scratch, installed};
use crate::{require, test_each};

fn members_thread_locals_and_errno(model: &str) {
    let source = "values/globals.c";
    let script = format!(
        r#"probe {} {{ println($in_library, " ", $errno) }}
           probe {} {{
               println($in_program, " ", $errno, " ", @var("optind"), " ", $list->next->delta, " ",
                   $list->flag, " ", $list->next->row[1][0], " ", $list->next->row[1]$, " ",
                   &@cast(0, "struct node")[1], " ", @cast(&@var("tail@globals.c"), "node")->value)
           }}"#,
        at_marker(Some("libbump.so"), source, "library"),
        at_marker(None, source, "program")
    );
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
    assert_eq!(output_of(&scratch, &script), expected);
}

test_each!(members_thread_locals_and_errno {
    global_dynamic("global-dynamic"),
    initial_exec("initial-exec"),
});

/// `build` is for the library and the program alike.
fn a_librarys_thread_locals(build: &str, library_flags: &str) {
    require!(installed(compiler(build)), &not_installed(build));
    let source = "values/thread_locals.c";
    let scratch = Scratch::new();
    scratch.write("versions.map", "ADVANCE_1 { global: *; };");
    let library = scratch.build(
        &format!("{build} -DLIBRARY -shared -fPIC {library_flags}"),
        source,
        "libadvance.so",
    );
    let linking = if build.contains("-DLOADED") {
        ""
    } else {
        "-L. -ladvance -Wl,-rpath,$ORIGIN"
    };
    scratch.build(&format!("{build} -pthread {linking}"), source, "program");
    let script = format!(
        r#"probe {} {{ println($before, " ", $exported, " ", $private) }}"#,
        at_marker(library.to_str(), source, "library")
    );
    assert_eq!(
        output_of(&scratch, &script),
        "1111 4243 71\n1111 4243 71\n1111 4244 72\n"
    );
}

test_each!(a_librarys_thread_locals {
    descriptors("gcc", "-mtls-dialect=gnu2"),
    descriptors_after_dlopen("gcc -DLOADED", "-mtls-dialect=gnu2"),
    after_dlopen("gcc -DLOADED", ""),
    without_libc("gcc", "-nostdlib"),
    musl("musl-gcc", ""),
    musl_with_versions("musl-gcc", "-Wl,--version-script=versions.map"),
    musl_descriptors_after_dlopen("musl-gcc -DLOADED", "-mtls-dialect=gnu2"),
});

fn errno(build: &str) {
    require!(installed(compiler(build)), &not_installed(build));
    let source = "values/errno.c";
    let scratch = Scratch::new();
    scratch.build(build, source, "program");
    let script = format!(
        "probe {} {{ println($errno) }}",
        at_marker(None, source, "closed")
    );
    assert_eq!(output_of(&scratch, &script), "9\n");
}

test_each!(errno {
    static_glibc("gcc -static"),
    static_pie("gcc -static-pie"),
    musl("musl-gcc"),
    static_musl("musl-gcc -static"),
});

fn a_name_means_what_it_does_in_the_source(build: &str) {
    require!(installed(compiler(build)), &not_installed(build));
    let source = "values/linkage.cc";
    let scratch = Scratch::new();
    scratch.build(
        &format!("{build} -DLIBRARY -shared -fPIC"),
        source,
        "liblevel.so",
    );
    scratch.build(&format!("{build} -DOTHER -c"), source, "other.o");
    scratch.build(&format!("{build} -DTHIRD -c"), source, "third.o");
    scratch.build(
        &format!("{build} other.o third.o -L. -llevel -Wl,-rpath,$ORIGIN"),
        source,
        "program",
    );
    // clang describes no variable that a file only declares.
    let (imported, in_library, in_program) = match compiler(build) {
        "g++" => (("$from_program", "$depth"), "40", "30"),
        _ => (("0", "0"), "0", "0"),
    };
    let script = format!(
        r#"probe {} {{ println($level, " ", {}) }}
           probe {} {{ println($count) }}
           probe {} {{ println($count, " ", $shared, " ", $defined_elsewhere, " ", {}) }}"#,
        at_marker(Some("liblevel.so"), source, "library"),
        imported.0,
        at_marker(None, source, "namespace"),
        at_marker(None, source, "program"),
        imported.1,
    );
    assert_eq!(
        output_of(&scratch, &script),
        format!("2 {in_library}\n12\n10 60 50 {in_program}\n")
    );
}

test_each!(a_name_means_what_it_does_in_the_source {
    gcc("g++"),
    clang("clang++"),
});

#[test]
fn a_nested_function_sees_the_variables_around_it() {
    let source = "values/nested.c";
    let scratch = Scratch::new();
    scratch.build("gcc -O0", source, "program");
    let script = format!(
        r#"probe {} {{ println($total, " ", $between, " ", $calls, " ", $row$, " ", $row[1], " ", $size) }}"#,
        at_marker(None, source, "inner")
    );
    assert_eq!(output_of(&scratch, &script), "40 20 5 [8, 9] 9 2\n");
}

#[test]
fn a_fortran_procedure_sees_its_host_and_its_common_blocks() {
    require!(installed("gfortran"), "gfortran is not installed");
    let source = "values/hosts.f90";
    let scratch = Scratch::new();
    scratch.build("gfortran -O0", source, "program");
    let script = format!(
        r#"probe {} {{ println($total) }}
           probe {} {{ println($$locals$) }}
           probe {} {{ println($n, " ", $row$, " ", $shared) }}"#,
        at_marker(None, source, "program"),
        at_marker(None, source, "outer"),
        at_marker(None, source, "inner")
    );
    assert_eq!(
        output_of(&scratch, &script),
        "40\nshared=4 row=[8, 9]\n2 [8, 9] 4\n"
    );
}
