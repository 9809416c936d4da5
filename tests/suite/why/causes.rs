//! Causes that are not in the context: files, libraries and answers of the kernel.

use crate::support::{STEPDIFF, Scratch, fixture, installed, is_root, run, unique_name};
use crate::{require, test_each};
use serde_json::{Value, json};

const NEEDS_ROOT: &str = "namespaces and owners need root";

fn particular() -> Scratch {
    let scratch = Scratch::new();
    scratch.build("gcc", "why/particular.c", "particular");
    scratch
}

/// Runs `why`, as root inside a mount namespace so that no mount can stay behind.
fn why(scratch: &Scratch, words: &[&str]) -> Value {
    let enclosure = if is_root() { "unshare" } else { "env" };
    let flag = if is_root() { "-m" } else { "--" };
    let start = [flag, STEPDIFF, "why", "--json", "--cause-only", "--runs=2"];
    run(scratch.command(enclosure, &start).args(words))
        .exits(1)
        .json()
}

/// The bad line also gets a variable that does not matter.
fn of_lines(scratch: &Scratch, good: &str, bad: &str) -> Value {
    why(
        scratch,
        &["--good", good, "--bad", &format!("export JOB=1; {bad}")],
    )
}

/// `name` is how the cause's name ends, and `detail` is part of its detail.
#[track_caller]
fn assert_proved(report: &Value, kind: &str, name: &str, detail: &str) {
    let cause = &report["cause"];
    assert_eq!(
        (&cause["kind"], &cause["confirmed"], &cause["with"]),
        (&json!(kind), &json!(true), &json!([])),
        "{report:#}"
    );
    assert!(cause["name"].as_str().unwrap().ends_with(name), "{cause:#}");
    assert!(
        cause["detail"].as_str().unwrap().contains(detail),
        "{cause:#}"
    );
}

fn is_proved(good: &str, bad: &str, [kind, name, detail]: [&str; 3]) {
    assert_proved(&of_lines(&particular(), good, bad), kind, name, detail);
}

test_each!(is_proved {
    line_of_a_file(
        "printf 'a=1\\nworkers=2\\nb=1\\n' >conf; ./particular settings conf",
        "printf 'a=2\\nnew=1\\nworkers=0\\nb=2\\n' >conf; ./particular settings conf",
        ["file", "/conf", "line 3 is \"workers=2\" in the good run, \"workers=0\" in the bad"],
    ),
    file_that_is_touched_first(
        "echo workers=2 >conf; sh -c 'touch conf; chmod 600 conf; ./particular settings conf'",
        "echo workers=0 >conf; sh -c 'touch conf; chmod 600 conf; ./particular settings conf'",
        ["file", "/conf", "workers=0"],
    ),
    file_above_a_link(
        "mkdir -p r/v1; ln -sfn r/v1 now; echo workers=2 >r/conf; ./particular settings now/../conf",
        "mkdir -p r/v1; ln -sfn r/v1 now; echo workers=0 >r/conf; ./particular settings now/../conf",
        ["file", "/r/conf", "workers=0"],
    ),
    file_of_passwords(
        "echo workers=2 >.pgpass; ./particular settings .pgpass",
        "echo workers=0 >.pgpass; ./particular settings .pgpass",
        ["file", "/.pgpass", "it differs from line 1 on; --show-secrets"],
    ),
    missing_file(
        "touch conf; ./particular settings conf",
        "rm -f conf; ./particular settings conf",
        ["file", "/conf", "missing in the bad"],
    ),
    extra_file_in_a_folder(
        "rm -rf d; mkdir d; echo a >d/a; ./particular plugins d",
        "mkdir -p d; echo b >d/a; echo >d/b; echo workers=0 >d/a.bak; ./particular plugins d",
        ["file", "/d/a.bak", "missing in the good"],
    ),
    link_to_nothing_in_a_folder(
        "rm -rf d; mkdir d; echo a >d/a; ./particular plugins d",
        "rm -rf d; mkdir d; echo b >d/a; ln -s gone d/b; ./particular plugins d",
        ["file", "/d/b", "a broken link to gone in the bad"],
    ),
    mode_that_is_looked_at(
        "echo 1 >key; chmod 600 key; ./particular private key",
        "echo 2 >key; chmod 644 key; ./particular private key",
        ["file", "/key", "0644 in the bad"],
    ),
    script_that_may_not_be_run(
        "echo 'exit 0' >hook; chmod 755 hook; sh -c './hook || exit 3'",
        "echo 'exit 0' >hook; chmod 644 hook; sh -c './hook || exit 3'",
        ["file", "/hook", "mode 0644"],
    ),
    time_of_a_file(
        "touch -d 2020-01-01 in; touch -d 2021-01-01 out; ./particular newer out in",
        "touch -d 2020-01-01 in; touch -d 2019-01-01 out; ./particular newer out in",
        ["file", "/out", "2019-01-01"],
    ),
    line_of_piped_input(
        "printf 'a\\nb\\nc\\n' | ./particular settings -",
        "printf 'x\\nb\\nworkers=0\\nc\\n' | ./particular settings -",
        ["fd", "0", "workers=0"],
    ),
    line_of_the_file_that_an_argument_names(
        "seq 40 >monday; ./particular settings monday",
        "(seq 2 30; echo workers=0; seq 9) >tuesday; ./particular settings tuesday",
        ["arg", "2", "workers=0"],
    ),
    line_of_a_file_beneath_a_variable(
        "mkdir -p g; echo a >g/a; printf 'x=1\\nworkers=2\\n' >g/b; D=g sh -c './particular plugins $D; exit $?'",
        "mkdir -p b; echo b >b/a; printf 'x=2\\nworkers=0\\n' >b/b; D=b sh -c './particular plugins $D; exit $?'",
        ["env", "D", "/b/b in the bad\nline 2 is \"workers=2\" in the good run"],
    ),
    extra_file_beneath_the_working_directory(
        "mkdir -p g; echo a >g/a; cd g; ../particular plugins .",
        "mkdir -p b; echo b >b/a; echo workers=0 >b/stray; cd b; ../particular plugins .",
        ["cwd", "", "/b/stray in the bad\nmissing in the good run"],
    ),
    mode_of_the_file_that_an_argument_names(
        "echo 1 >old; chmod 600 old; ./particular private old",
        "echo 2 >new; chmod 644 new; ./particular private new",
        ["arg", "2", "its mode is 0600 in the good run, 0644 in the bad"],
    ),
    line_of_a_named_file_in_a_folder_that_both_runs_list(
        "echo 1 >monday; touch tuesday; sh -c 'echo * >/dev/null; ./particular settings $0; exit $?' monday",
        "echo workers=0 >tuesday; sh -c 'echo * >/dev/null; ./particular settings $0; exit $?' tuesday",
        ["arg", "3", "\"workers=0\" in the bad"],
    ),
    element_of_a_path(
        "mkdir -p a b; PATH=/usr/bin:/bin sh -c 'true; sleep 0'",
        "mkdir -p a b; ln -sf /bin/false b/sleep; PATH=$PWD/a:$PWD/b:/usr/bin:/bin sh -c 'true; sleep 0'",
        ["env", "PATH", "element 2 is only in the bad run"],
    ),
    program_that_a_script_runs(
        "cp /bin/true tool; sh -c './tool; exit $?'",
        "cp /bin/false tool; sh -c './tool; exit $?'",
        ["file", "/tool", "bytes"],
    ),
    call_that_a_filter_kills(
        "./particular group",
        "cp particular sandbox; ./sandbox filter ./particular group",
        ["syscall", "getpgid", "seccomp"],
    ),
    personality(
        "./particular layout",
        "setarch -R ./particular layout",
        ["other", "personality", "randomisation off"],
    ),
});

fn is_proved_as_root(good: &str, bad: &str, expected: [&str; 3]) {
    require!(is_root(), NEEDS_ROOT);
    is_proved(good, bad, expected);
}

test_each!(is_proved_as_root {
    owner_of_a_file(
        "touch repo; chown 0 repo; ./particular owned repo",
        "touch repo; chown 4242 repo; ./particular owned repo",
        ["file", "/repo", "4242:0 in the bad"],
    ),
    read_only_mount_and_a_temporary_name(
        "mkdir -p spool; ./particular temporary spool",
        "unshare -m sh -c 'mount -t tmpfs -o ro none spool; exec ./particular temporary spool'",
        ["syscall", "openat", "is read-only"],
    ),
    read_only_mount_beneath_an_argument(
        "mkdir -p spool; ./particular temporary spool",
        "mkdir -p ro; unshare -m sh -c 'mount -t tmpfs -o ro none ro; exec ./particular temporary ro'",
        ["arg", "2", "is read-only"],
    ),
    file_of_a_sandbox_that_first_asks_a_server_in_vain(
        "echo workers=2 >conf; unshare -n ./particular ask conf",
        "echo workers=0 >conf; unshare -n ./particular ask conf",
        ["file", "/conf", "workers=0"],
    ),
    missing_proc(
        "./particular settings /proc/self/comm",
        "unshare -m sh -c 'mount -t tmpfs none /proc; exec ./particular settings /proc/self/comm'",
        ["syscall", "openat", "/comm) fails with ENOENT"],
    ),
    missing_capability(
        "touch conf; chown 4242 conf; chmod 600 conf; ./particular settings conf",
        "setpriv --bounding-set=-all ./particular settings conf",
        ["syscall", "openat", "CAP_DAC_OVERRIDE"],
    ),
    host_name(
        "unshare -u sh -c 'hostname desk; exec ./particular host'",
        "unshare -u sh -c 'echo ci_7 >/proc/sys/kernel/hostname; exec ./particular host'",
        ["syscall", "uname", "\"ci_7\" in the bad"],
    ),
    clock_with_a_deadline(
        "./particular uptime",
        "unshare -T --fork --monotonic 900000000 ./particular uptime",
        ["syscall", "clock_gettime", "CLOCK_MONOTONIC"],
    ),
    limit_of_the_control_group(
        "unshare -m sh -c 'mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; echo max >pids.max; exec grep -q max pids.max'",
        "unshare -m sh -c 'mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; echo 64 >pids.max; exec grep -q max pids.max'",
        ["file", "/pids.max", "\"64\" in the bad"],
    ),
});

#[test]
fn the_number_of_cpus_is_proved() {
    let cpus = std::thread::available_parallelism().unwrap().get();
    require!(cpus > 1, "it needs two CPUs");
    let bad = "taskset -c 0 ./particular cpus";
    is_proved(
        "./particular cpus",
        bad,
        ["syscall", "sched_getaffinity", "1 CPU in the bad"],
    );
}

#[test]
fn an_address_that_is_taken_is_proved_and_named() {
    let name = unique_name("");
    let good = format!("./particular listen {name}");
    let bad = format!("cp particular holder; ./holder hold {name} '{good}'");
    is_proved(
        &good,
        &bad,
        [
            "syscall",
            "bind",
            &format!("unix:@{name}) fails with EADDRINUSE"),
        ],
    );
}

#[test]
fn when_undoing_one_cause_is_not_enough_the_next_is_found() {
    let line = |a, b| format!("echo {a} >a; echo {b} >b; ./particular both a b");
    let report = of_lines(
        &particular(),
        &line("x", "y"),
        &line("workers=0", "workers=0"),
    );
    let cause = &report["cause"];
    let names = [&cause["name"], &cause["with"][0]["name"]].map(|it| it.as_str().unwrap());
    assert!(
        names[0].ends_with("/a") && names[1].ends_with("/b"),
        "{report:#}"
    );
    assert_eq!(cause["confirmed"], true);
}

#[test]
fn a_difference_that_makes_the_good_run_fail_in_another_way_is_not_the_cause() {
    // The bad run never comes to `b`. Without it, the good run would exit with 1 too.
    let good = "echo x >a; echo y >b; sh -c 'ls b >/dev/null 2>&1; exec ./particular both a b'";
    let bad =
        "echo workers=0 >a; rm -f b; sh -c 'ls b >/dev/null 2>&1; exec ./particular both a b'";
    let cause = &of_lines(&particular(), good, bad)["cause"];
    assert!(cause["name"].as_str().unwrap().ends_with("/a"), "{cause:#}");
}

#[test]
fn a_swap_whose_control_fails_proves_nothing() {
    // Any stand-in for the output makes the line's own check fail.
    let good = "seq 3 >want; seq 3 >in; cat in >out; cmp -s out want";
    let bad = "seq 4 >in; cat in | tee out >/dev/null; cmp -s out want";
    let report = why(
        &particular(),
        &["--name", "cat", "--good", good, "--bad", bad],
    );
    assert_proved(&report, "file", "/in", "\"4\"");
}

#[test]
fn no_file_is_changed_and_no_root_is_needed() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = particular();
    scratch.shell("mkdir good bad; echo a >good/conf; echo workers=0 >bad/conf");
    let line = |side| format!("ln -sfn {side} live; ./particular settings live/conf");
    let words = [
        "why",
        "--json",
        "--cause-only",
        "--good",
        &line("good"),
        "--bad",
        &line("bad"),
    ];
    let report = run(scratch.unprivileged().args(words)).exits(1).json();
    assert_proved(&report, "file", "/live/conf", "workers=0");
    assert_eq!(
        scratch.shell("cat good/conf bad/conf").stdout,
        "a\nworkers=0\n"
    );
}

#[test]
fn a_password_in_a_guilty_line_or_in_a_url_is_hidden() {
    let line = |text| format!("echo {text} >conf; ./particular settings conf");
    let bad = format!(
        "export proxy=http://me:hunter22@host.invalid; {}",
        line("password=wrongly")
    );
    let report = of_lines(&particular(), &line("password=swordfish"), &bad).to_string();
    assert!(report.contains("password=<hidden>"), "{report}");
    for secret in ["hunter22", "swordfish"] {
        assert!(!report.contains(secret), "{report}");
    }
}

/// A folder with a program and a library of this limit, that can be a root.
fn build_root(scratch: &Scratch, folder: &str, limit: u32) {
    let source = fixture("why/versioned.c").display().to_string();
    scratch.shell(&format!(
        "mkdir -p {folder}$PWD; cp particular {folder}$PWD; here=$PWD; cd {folder}$PWD
         gcc -shared -fPIC -DLIMIT={limit} -o liblimit.so.1 -Wl,-soname,liblimit.so.1 {source}
         gcc -o versioned {source} liblimit.so.1 -Wl,-rpath,$here; cd $here
         cp --parents $(ldd particular | grep -o '/[^ ]*') {folder}"
    ));
}

/// Records `command` here, and in a root that `prepare` changes. The root is then deleted.
fn record_here_and_in_a_root(scratch: &Scratch, command: &str, prepare: &str) {
    build_root(scratch, "here", 10);
    build_root(scratch, "jail", 5);
    let name = command.split(['/', ' ']).nth(1).unwrap();
    scratch.shell(&format!(
        "cp here$PWD/{{versioned,liblimit.so.1}} .; cp /usr/bin/env jail
         (cd jail$PWD; {prepare})
         {STEPDIFF} record --files --allow-empty -o good -- {command}
         ! {STEPDIFF} record --files --allow-empty -o bad --name {name} -- \\
             chroot jail /env -C $PWD {command}
         rm -r jail"
    ));
}

#[test]
fn a_line_and_a_library_from_a_root_that_is_gone_are_proved() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = particular();
    scratch.write("conf", "a=1\nworkers=2\n");
    let prepare = "printf 'a=2\\nworkers=0\\n' >conf";
    record_here_and_in_a_root(&scratch, "./particular settings conf", prepare);
    assert_proved(
        &why(&scratch, &["good", "bad"]),
        "file",
        "/conf",
        "workers=0",
    );
    let kept = scratch.summary("bad")["kept_files"].to_string();
    assert!(kept.contains("/conf") && kept.contains("libc.so"), "{kept}");

    record_here_and_in_a_root(&scratch, "./versioned", "true");
    assert_proved(
        &why(&scratch, &["good", "bad"]),
        "library",
        "/liblimit.so.1",
        "hash",
    );
    let ran = scratch.stepdiff(&["why", "--dry-run", "good", "bad"]);
    ran.exits(1).says("may run code from bad");
}

#[test]
fn a_file_from_a_root_cannot_make_a_run_here_delete_anything() {
    require!(is_root(), NEEDS_ROOT);
    let scratch = particular();
    scratch.write("conf", "a=1\n");
    scratch.write("precious", "");
    let prepare = "printf 'clean=precious\\nworkers=0\\n' >conf";
    record_here_and_in_a_root(&scratch, "./particular settings conf", prepare);
    let report = why(&scratch, &["good", "bad"]);
    assert!(scratch.path("precious").exists(), "{report:#}");
    assert_proved(&report, "file", "/conf", "workers=0");
}

/// Records a good and a bad run of one command, between which the file `conf` goes bad.
fn record_before_and_after(scratch: &Scratch, flags: &[&str]) {
    for (trace, text, status) in [("good", "workers=2\n", 0), ("bad", "workers=0\n", 1)] {
        scratch.write("conf", text);
        let command = ["--", "sh", "-c", "./particular settings conf; exit $?"];
        let words = [&["record", "--allow-empty", "-o", trace], flags, &command].concat();
        scratch.stepdiff(&words).exits(status);
    }
}

#[test]
fn a_good_run_that_no_longer_works_gets_its_files_back() {
    let scratch = particular();
    record_before_and_after(&scratch, &["--files"]);
    let report = why(&scratch, &["good", "bad"]);
    assert_proved(&report, "file", "/conf", "workers=0");
    assert_eq!(report["cause"]["process"], "particular");
}

#[test]
fn without_the_contents_a_file_is_only_a_suspect() {
    let scratch = particular();
    record_before_and_after(&scratch, &[]);
    scratch.write("conf", "workers=3\n");
    let shown = scratch.stepdiff(&["why", "good", "bad"]).exits(1).stdout;
    let first = shown.lines().next().unwrap();
    assert!(
        first.contains("the bad run was not reproduced") && first.ends_with("/conf"),
        "{shown}"
    );
    assert!(
        shown.contains("--files") && !shown.contains("confirmed"),
        "{shown}"
    );
}

#[test]
fn a_re_run_gets_a_terminal_of_the_recorded_size() {
    require!(installed("script"), "script is not installed");
    let scratch = particular();
    for (trace, columns) in [("good", 80), ("bad", 20)] {
        let line =
            format!("stty cols {columns}; {STEPDIFF} record -o {trace} -- ./particular width");
        run(&mut scratch.command("script", &["-qc", &line, "/dev/null"])).success();
    }
    assert_proved(
        &why(&scratch, &["good", "bad"]),
        "fd",
        "0",
        "20x0 in the bad",
    );
}

#[test]
fn equal_contents_are_stored_once_and_a_huge_file_is_named_and_left_out() {
    let scratch = Scratch::new();
    scratch.shell("head -c 4M /dev/urandom >a; cp a b; truncate -s 257M huge");
    let record = |trace: &str, files: &[&str]| {
        let start = [
            "record",
            "--files",
            "--allow-empty",
            "-o",
            trace,
            "--",
            "head",
            "-qc0",
        ];
        let ran = scratch.stepdiff(&[&start, files].concat()).success();
        (ran, scratch.path(trace).metadata().unwrap().len())
    };
    let (_, one) = record("one", &["a"]);
    let (ran, all) = record("all", &["a", "b", "huge"]);
    ran.says("huge was not kept")
        .says("check these for secrets");
    assert!(one > 4 << 20 && all < one + (1 << 20), "{one} and {all}");
}

/// Records `job` after each of the two preparations, the good one last, and runs `why` on the traces.
fn of_recorded_job(scratch: &Scratch, job: &str, [good, bad]: [&str; 2]) -> Value {
    scratch.write("job", job);
    for (trace, prepare) in [("bad", bad), ("good", good)] {
        let record = format!("{STEPDIFF} record --files --allow-empty -o {trace} -- sh job");
        scratch.shell(&format!("{prepare}; {record} || true"));
    }
    why(scratch, &["good", "bad"])
}

fn a_re_run_of_a_trace_leaves_this_machines_file_alone(job: &str, bad: &str) {
    let scratch = Scratch::new();
    of_recorded_job(&scratch, job, ["echo mine >data; echo 1 >conf", bad]);
    assert_eq!(std::fs::read(scratch.path("data")).unwrap(), b"mine\n");
}

test_each!(a_re_run_of_a_trace_leaves_this_machines_file_alone {
    made_when_missing("[ -e data ] || { echo default >data; exit 1; }", "true"),
    read_and_replaced("sed -i s/x/y/ data; grep -q 1 conf", "echo theirs >data; echo 0 >conf"),
    deleted_when_old(
        "find data -mtime +30 -delete; test -e data",
        "echo mine >data; touch -d 2001-01-01 data",
    ),
});

#[test]
fn a_complaint_about_another_file_is_another_failure() {
    let job = "for f in a b; do cmp -s $f $f.copy || { echo \"job: mismatch in ./$f\" >&2; exit 1; }; done";
    let good = "for f in a a.copy b b.copy; do echo 1 >$f; done";
    let bad = "for f in a a.copy b; do echo 2 >$f; done; echo 1 >b.copy";
    let report = of_recorded_job(&Scratch::new(), job, [good, bad]);
    assert_proved(&report, "file", "/b", "\"2\" in the bad");
}

#[test]
fn a_library_that_is_read_and_not_loaded_is_a_file() {
    let scratch = Scratch::new();
    let (good, bad) = ("echo 1 >libx.so; cat libx.so", "rm -f libx.so; cat libx.so");
    let flags = ["--json", "--cause-only", "--name=cat"];
    let report = super::why(&scratch, good, bad, &flags).exits(1).json();
    assert_eq!(report["cause"]["kind"], "file", "{report:#}");
}
