//! The chain of dependences from a cause to its symptom, and the edit between two builds.

use super::{has_lines_of_libc, why};
use crate::support::{STEPDIFF, Scratch, fixture, marked_line};
use crate::{require, test_each};
use serde_json::Value;

fn pipeline(compiler: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.build(compiler, "why/pipeline.c", "pipeline");
    scratch
}

fn report(scratch: &Scratch, good: &str, bad: &str, flags: &[&str]) -> Value {
    let flags = [&["--json", "--runs=1"], flags].concat();
    why(scratch, good, bad, &flags).exits(1).json()
}

fn of_sizes(scratch: &Scratch, how: &str, flags: &[&str]) -> Value {
    let [good, bad] = [48, 96].map(|size| format!("CACHE_KB={size} ./pipeline {how}"));
    report(scratch, &good, &bad, flags)
}

fn chain(report: &Value) -> Vec<&Value> {
    let indexes = report["chain"].as_array().unwrap().iter();
    indexes
        .map(|index| &report["findings"][index.as_u64().unwrap() as usize])
        .collect()
}

/// The lines with these markers are on the chain, in this order.
#[track_caller]
fn assert_passes(report: &Value, markers: &[&str]) {
    let mut lines = chain(report).into_iter().map(|finding| &finding["line"]);
    for marker in markers {
        let line = marked_line("why/pipeline.c", marker);
        assert!(lines.any(|it| *it == line), "{marker}: {report:#}");
    }
}

fn a_value_is_followed_through_libraries_the_heap_and_globals(compiler: &str) {
    let report = of_sizes(&pipeline(compiler), "check", &[]);
    assert_passes(&report, &["parsed", "scaled", "decides"]);
    let links = chain(&report);
    assert!(
        links.iter().all(|it| it["function"] != "note"),
        "{report:#}"
    );
    assert!(
        links
            .iter()
            .all(|it| it["file"].as_str().unwrap().ends_with("pipeline.c"))
    );
    assert!(
        links
            .iter()
            .any(|it| it["good"] == "48000" && it["bad"] == "96000"),
        "{report:#}"
    );
    assert!(links.iter().any(|it| it["confirmed"] == true), "{report:#}");
    assert_eq!(links.last().unwrap()["bad"], "ends: exit status 3");
}

test_each!(a_value_is_followed_through_libraries_the_heap_and_globals {
    unoptimised("gcc -O0"),
    optimised("gcc -O2"),
    by_clang("clang -O2"),
    static_and_at_a_fixed_address("gcc -O1 -static"),
});

#[test]
fn the_text_shows_the_chain_and_cites_only_what_it_shows() {
    let (good, bad) = (
        "CACHE_KB=48 ./pipeline check",
        "CACHE_KB=96 ./pipeline check",
    );
    let text = why(&pipeline("gcc -O1"), good, bad, &["--runs=1"])
        .exits(1)
        .stdout;
    let headings: Vec<&str> = text.lines().filter_map(|it| it.split(' ').next()).collect();
    let position = |heading| headings.iter().position(|it| *it == heading).unwrap();
    assert!(position("origin") < position("turning") && position("turning") < position("symptom"));
    for cited in text.split("follows from ").skip(1) {
        let number = cited.split(':').next().unwrap();
        assert!(text.contains(&format!("{number} pipeline.c:")), "{text}");
    }
}

#[test]
fn a_crash_is_the_symptom_and_has_its_section() {
    let report = of_sizes(&pipeline("gcc -O0"), "crash", &[]);
    assert_passes(&report, &["scaled", "faults"]);
    let crash = &report["crash"];
    assert_eq!(
        (&crash["signal"], &crash["address"]),
        (&"SIGSEGV".into(), &"0x7".into())
    );
    assert_eq!(crash["line"], marked_line("why/pipeline.c", "faults"));
    assert_eq!(
        crash["stack"],
        serde_json::json!(["last_byte", "work", "main"])
    );
    assert_eq!(crash["vars"]["block"], "0x0");
}

#[test]
fn the_chain_goes_on_into_a_child() {
    let report = of_sizes(&pipeline("gcc -O1"), "parent", &["--name=pipeline"]);
    assert_passes(&report, &["scaled", "decides", "hears"]);
}

#[test]
fn two_inputs_are_narrowed_to_a_word_and_copies_of_it_are_not_the_origin() {
    let scratch = pipeline("gcc -O1");
    scratch.write("monday", "first 1\nsecond 2\nthird 48\n");
    scratch.write("tuesday", "one 3\ntwo 4\nlast99 96\n");
    let report = report(
        &scratch,
        "./pipeline check monday",
        "./pipeline check tuesday",
        &[],
    );
    let findings = report["findings"].as_array().unwrap();
    assert_eq!(
        findings[0]["line"],
        marked_line("why/pipeline.c", "parsed"),
        "{report:#}"
    );
    let reader = &findings[findings[0]["follows"]["finding"].as_u64().unwrap() as usize];
    assert_eq!(reader["line"], marked_line("why/pipeline.c", "reads"));
    assert_eq!(
        [&reader["good"], &reader["bad"]],
        ["\"last99 48\"", "\"last99 96\""]
    );
}

#[test]
fn the_window_follows_the_symptom() {
    let scratch = pipeline("gcc -O1");
    scratch.write("small", "size 48\n");
    scratch.write("large", "size 96\n");
    let (good, bad) = ("./pipeline late small", "./pipeline late large");
    let report = report(&scratch, good, bad, &["--max-hits=50000"]);
    assert_passes(&report, &["parsed", "scaled", "decides"]);
    assert_eq!(
        chain(&report)[1]["follows"]["reason"],
        "it takes its value from there"
    );
}

#[test]
fn a_long_end_after_the_symptom_does_not_hide_the_origin() {
    let scratch = small_program(
        r#"int size = atoi(getenv("SIZE"));
           dprintf(1, "%d\n", 2 * size);
           for (volatile int turn = 0; size > 1 && turn < 200000; turn++) {}
           return size > 1;"#,
    );
    let report = report(
        &scratch,
        "SIZE=1 ./small",
        "SIZE=2 ./small",
        &["--max-hits=50000"],
    );
    let bounds = report["proof"]["bounds"].to_string();
    assert!(!bounds.contains("inferred"), "{report:#}");
    assert_eq!(chain(&report)[0]["line"], 8, "{report:#}");
}

#[test]
fn a_search_path_that_finds_another_library_leads_to_the_edit_in_that() {
    let scratch = Scratch::new();
    scratch.write("old/limit.c", "int limit(void) {\n    return 64;\n}\n");
    scratch.write("new/limit.c", "int limit(void) {\n    return 16;\n}\n");
    scratch.write(
        "main.c",
        "int limit(void);\nint main(void) {\n    if (limit() < 20)\n        return 3;\n}\n",
    );
    scratch
        .shell("for v in old new; do (cd $v; gcc -g -shared limit.c -o liblimit.so); done; gcc -g main.c -Lold -llimit")
        .exits(0);
    let (good, bad) = (
        "LD_LIBRARY_PATH=old ./a.out",
        "LD_LIBRARY_PATH=new:old ./a.out",
    );
    let report = report(&scratch, good, bad, &[]);
    let cause = &report["cause"];
    assert_eq!(
        cause["advice"], "take \"new\" out of LD_LIBRARY_PATH",
        "{report:#}"
    );
    assert!(
        cause["detail"]
            .as_str()
            .unwrap()
            .contains("through a library"),
        "{report:#}"
    );
    let origin = &report["findings"][0];
    assert_eq!(
        (&origin["function"], &origin["line"]),
        (&"limit".into(), &2.into()),
        "{report:#}"
    );
}

#[test]
fn the_line_that_allocates_a_block_is_not_blamed_for_a_wrong_index() {
    let scratch = Scratch::new();
    let source = |allocation: &str, operator: char| {
        format!(
            "#include <stdlib.h>
             volatile int size = 8;
             int main(void) {{
                 int head = 0, sum = 0;
                 int *ring = {allocation};
                 for (int i = 0; i < 8; i++) ring[i] = 0;
                 for (int i = 1; i <= 30; i++) {{
                     ring[head % size] = i;
                     if (i > 8)
                         head = (head + 1) {operator} size;
                 }}
                 for (int i = 0; i < 8; i++) sum += ring[i];
                 return sum != 212;
             }}"
        )
    };
    scratch.write("old/ring.c", source("calloc(size, 4)", '%'));
    scratch.write("new/ring.c", source("malloc(size * 4)", '&'));
    scratch
        .shell("for v in old new; do (cd $v; gcc -g -O1 ring.c); done")
        .exits(0);
    let report = report(&scratch, "old/a.out", "new/a.out", &[]);
    assert_eq!(report["findings"][0]["line"], 10, "{report:#}");
}

/// `link` makes `$v/check` of `check.c` and `$v/round.c`, and `run` runs the build in `$v`.
fn a_loop_that_ends_on_a_wrong_result_leads_to_the_edit(link: &str, run: &str) {
    let scratch = Scratch::new();
    for (folder, half) in [("old", 5), ("new", 4)] {
        let source =
            format!("int rounded(int x) {{\n int half = {half};\n return (x + half) / 10;\n}}\n");
        scratch.write(&format!("{folder}/round.c"), source);
    }
    scratch.write(
        "check.c",
        "int rounded(int), (*call)(int) = ROUNDED;
         int main(int argc, char **argv) {
             if (argc > 1) call = dlsym(dlopen(argv[1], RTLD_NOW), \"rounded\");
             for (int i = 0; i < 9; i++)
                 if (call(i) != (i >= 5))
                     return 3;
         }",
    );
    scratch
        .shell(&format!(
            "CC='gcc -g -include dlfcn.h'; for v in old new; do {link}; done"
        ))
        .exits(0);
    let [good, bad] = ["old", "new"].map(|folder| run.replace("$v", folder));
    let report = report(&scratch, &good, &bad, &[]);
    let origin = &report["findings"][0];
    assert!(origin["edit"] == true && origin["line"] == 2, "{report:#}");
}

test_each!(a_loop_that_ends_on_a_wrong_result_leads_to_the_edit {
    in_the_program("$CC -DROUNDED=rounded check.c $v/round.c -o $v/check", "$v/check"),
    in_the_library_of_a_stripped_program(
        "$CC -shared $v/round.c -o $v/libround.so; $CC -s -DROUNDED=rounded check.c -L$v -lround",
        "LD_LIBRARY_PATH=$v ./a.out",
    ),
    in_a_plug_in("$CC -shared $v/round.c -o $v/p.so; $CC -DROUNDED=0 check.c", "./a.out $v/p.so"),
});

#[test]
fn without_a_finding_the_edited_lines_that_ran_are_named() {
    let scratch = Scratch::new();
    for (folder, count) in [("old", 3), ("new", 2)] {
        let source = format!("int main(void) {{\n return !printf(\"%d\", {count});\n}}\n");
        scratch.write(&format!("{folder}/count.c"), source);
    }
    scratch
        .shell("for v in old new; do (cd $v; gcc -g -include stdio.h count.c); done")
        .exits(0);
    let report = report(&scratch, "old/a.out", "new/a.out", &["--function", "main"]);
    assert!(
        report["look_next"].to_string().contains("ran: count.c:2"),
        "{report:#}"
    );
}

#[test]
fn a_window_that_misses_the_origin_is_reported() {
    let report = of_sizes(&pipeline("gcc -O1"), "late", &["--max-hits=50000"]);
    let bounds = report["proof"]["bounds"].to_string();
    assert!(
        bounds.contains("not within the last 100,000 instructions"),
        "{report:#}"
    );
}

#[test]
fn what_is_computed_from_a_secret_is_hidden() {
    let [good, bad] = ["4800e", "9600e"].map(|it| format!("CACHE_TOKEN=0.{it} ./pipeline check"));
    let bad = bad.replace("0.", "");
    let report = report(&pipeline("gcc -O1"), &good, &bad, &[]);
    assert_passes(&report, &["scaled", "decides"]);
    let shown = Value::from_iter(chain(&report).into_iter().cloned()).to_string();
    assert!(!shown.contains("9600"), "{shown}");
}

/// Builds `./small` from the body of its `main`.
fn small_program(body: &str) -> Scratch {
    let scratch = Scratch::new();
    let mut source = String::new();
    for header in ["fcntl", "pthread", "stdio", "stdlib", "sys/mman", "unistd"] {
        source += &format!("#include <{header}.h>\n");
    }
    scratch.write(
        "small.c",
        format!("{source}int main(int argc, char **argv) {{\n{body}\n}}\n"),
    );
    scratch
        .shell("gcc -g -w -pthread small.c -o small")
        .exits(0);
    scratch
}

#[test]
fn a_secret_is_hidden_although_only_a_part_of_its_line_is_shown() {
    let scratch = small_program(
        r#"int n = atoi(getenv("N"));
           printf("connecting with %s to the db server, n=%d\n", getenv("DB_PASSWORD"), n + 1);
           return 0;"#,
    );
    let [good, bad] =
        [1, 2].map(|n| format!("DB_PASSWORD=swordfish99swordtail77xyz N={n} ./small"));
    let report = report(&scratch, &good, &bad, &[]);
    assert_eq!(
        chain(&report).last().unwrap()["bad"],
        "<hidden>",
        "{report:#}"
    );
    assert!(!report["findings"].to_string().contains("swordtail"));
}

#[test]
fn a_forced_run_does_not_write_to_a_file_that_both_runs_only_open() {
    let scratch = small_program(
        r#"int fd = open("data", O_RDWR);
           int n = atoi(getenv("N"));
           if (getenv("N")[0] == '9')
               return 3;
           if (n > 5)
               write(fd, "lost", 4);
           return 0;"#,
    );
    let data = scratch.write("data", "precious");
    let report = report(&scratch, "N=1 ./small", "N=9 ./small", &[]);
    assert!(!chain(&report).is_empty());
    assert_eq!(std::fs::read_to_string(data).unwrap(), "precious");
}

#[test]
fn an_argument_that_is_the_origin_is_named() {
    let scratch = small_program("if (argv[1][0] == 'b')\nreturn 4;\nreturn 0;");
    let report = report(&scratch, "./small a", "./small b", &[]);
    let origin = ["variable", "good", "bad"].map(|key| &chain(&report)[0][key]);
    assert_eq!(origin, ["argument 1", "\"a\"", "\"b\""], "{report:#}");
}

#[test]
fn data_of_another_file_leads_back_to_where_that_file_was_chosen() {
    let scratch = small_program(
        r#"const char *name = "old";
           if (access("flag", F_OK) == 0)
               name = "new";
           char *data = mmap(0, 2, PROT_READ, MAP_PRIVATE, open(name, O_RDONLY), 0);
           int status = 0;
           if (data[0] == 'o')
               status = data[1] - '0';
           return status;"#,
    );
    scratch.write("old", "o3");
    scratch.write("new", "n0");
    let report = report(&scratch, ">flag; ./small", "rm -f flag; ./small", &[]);
    assert_eq!(
        chain(&report)[0]["variable"],
        "access(\"flag\")",
        "{report:#}"
    );
}

#[test]
fn a_request_that_a_library_makes_of_its_own_accord_is_also_shown_at_its_line_there() {
    let scratch = small_program("if (system(\"true\") != 0)\nreturn 3;\nreturn 0;");
    require!(has_lines_of_libc(&scratch), "libc6-dbg is not installed");
    let report = report(&scratch, "./small", "trap '' CHLD; ./small", &[]);
    for (rank, function) in ["main", "do_system"].into_iter().enumerate() {
        let finding = &report["findings"][rank];
        let found = ["function", "variable", "bad"].map(|key| &finding[key]);
        assert_eq!(found, [function, "wait()", "ECHILD"], "{report:#}");
    }
}

#[test]
fn an_exit_status_is_not_forced() {
    let scratch = small_program("int n = atoi(getenv(\"N\"));\nreturn n;");
    let report = report(&scratch, "N=0 ./small", "N=3 ./small", &[]);
    let links = chain(&report);
    assert!(!links.is_empty());
    assert!(links.iter().all(|it| it["confirmed"] != true), "{report:#}");
}

#[test]
fn a_store_that_another_thread_has_replaced_ends_the_exact_chain() {
    let scratch = small_program(
        r#"static int level;
           void *set(void *unused) { level = atoi(getenv("N")) * 2; return unused; }
           level = atoi(getenv("N")) + 1000;
           pthread_t thread;
           pthread_create(&thread, 0, set, 0);
           pthread_join(thread, 0);
           int seen = level;
           if (seen > 10)
               return 3;
           return 0;"#,
    );
    let report = report(&scratch, "N=1 ./small", "N=9 ./small", &[]);
    let links = chain(&report);
    let reader = links.iter().find(|link| link["bad"] == "18").unwrap();
    // There is no exact chain, so the link comes from the names in the statement.
    assert_eq!(
        reader["follows"]["reason"], "the statement reads it",
        "{report:#}"
    );
}

#[test]
fn two_traces_get_a_chain_too() {
    let scratch = pipeline("gcc -O2");
    for (trace, size) in [("good", 48), ("bad", 96)] {
        scratch.shell(&format!(
            "CACHE_KB={size} {STEPDIFF} record -o {trace} -- ./pipeline check || true"
        ));
    }
    let report = scratch
        .stepdiff(&["why", "--json", "good", "bad"])
        .exits(1)
        .json();
    assert_passes(&report, &["parsed", "scaled", "decides"]);
    assert!(
        chain(&report).iter().any(|it| it["confirmed"] == true),
        "{report:#}"
    );
}

/// The edits that every new build has. None changes what it prints.
const HARMLESS: [(&str, &str); 4] = [
    ("/* Keeps", "/* One more line. */\n/* Keeps"),
    ("looked_at++", "looked_at += 3"),
    ("100 + index * 2", "(index + 50) << 1"),
    ("total", "worth"),
];

fn edited(fault: [&str; 2]) -> String {
    let mut text = std::fs::read_to_string(fixture("why/stock.c")).unwrap();
    for (old, new) in HARMLESS.into_iter().chain([fault.into()]) {
        assert!(text.contains(old));
        text = text.replace(old, new);
    }
    text
}

fn the_guilty_edit_is_first(compilers: [&str; 2], marker: &str, fault: [&str; 2]) {
    let scratch = Scratch::new();
    scratch.write(
        "old/stock.c",
        std::fs::read(fixture("why/stock.c")).unwrap(),
    );
    scratch.write("new/stock.c", edited(fault));
    for (folder, compiler) in ["old", "new"].into_iter().zip(compilers) {
        scratch
            .shell(&format!("cd {folder} && {compiler} -g -o stock stock.c"))
            .success();
    }
    let report = report(&scratch, "old/stock", "new/stock", &[]);
    let origin = &report["findings"][0];
    assert_eq!(
        origin["line"],
        marked_line("why/stock.c", marker),
        "{report:#}"
    );
    assert_eq!(origin["edit"], true);
    assert!(
        origin["good"].as_str().unwrap().contains(fault[0]),
        "{origin:#}"
    );
}

test_each!(the_guilty_edit_is_first {
    wrong_value(["gcc -O2"; 2], "value", ["item->count + boxes", "item->count - boxes"]),
    wrong_constant(["gcc -O2"; 2], "constant", ["DOZEN 12", "DOZEN 10"]),
    deleted_test(["gcc -O1"; 2], "guard", ["if (count > item->count) return;", ""]),
    other_compiler_and_level(["gcc -O0", "clang -O2"], "value", ["item->count + boxes", "item->count - boxes"]),
});

#[test]
fn two_builds_in_one_folder_keep_their_own_source() {
    let scratch = Scratch::new();
    scratch.write("old.c", std::fs::read(fixture("why/stock.c")).unwrap());
    scratch.write(
        "new.c",
        edited(["item->count + boxes", "item->count - boxes"]),
    );
    scratch
        .shell("for v in old new; do cp $v.c stock.c; gcc -g -O1 -o $v stock.c; done")
        .success();
    let [good, bad] = ["old", "new"].map(|it| format!("cp {it}.c stock.c; cp {it} stock; ./stock"));
    let text = why(&scratch, &good, &bad, &["--runs=1", "--name=stock"])
        .exits(1)
        .stdout;
    let line = marked_line("why/stock.c", "value") + 1;
    assert!(
        text.lines()
            .next()
            .unwrap()
            .ends_with(&format!("the likeliest edit: stock.c:{line}")),
        "{text}"
    );
    assert!(
        text.contains("good: item->count = item->count + boxes"),
        "{text}"
    );
    assert!(
        text.contains("bad:  item->count = item->count - boxes"),
        "{text}"
    );

    // With only the newer source at hand, nothing is said to be edited or unedited.
    scratch.shell("cp new.c stock.c; touch new").success();
    let report = report(&scratch, "./old", "./new", &[]);
    assert!(
        report["findings"][0]["detail"]
            .as_str()
            .unwrap()
            .contains("without the source"),
        "{report:#}"
    );
}
