//! The cache of debug info changes no result, whatever state it is in.

use crate::require;
use crate::support::{Running, STEPDIFF, Scratch, is_root, marked_line, run, wait_until};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

const BULKY: &str = "modules/bulky.c";
const GCC: &str = "gcc -O2 -gz -fno-eliminate-unused-debug-types -Wl,--build-id=0x0123456789abcdef";
const POINT: &str = r#"process("./prog").statement("*@bulky.c:*")"#;
const NOBODY: u32 = 65534;

/// A folder with `prog`, and with the cache under `home`.
struct Cached {
    scratch: Scratch,
}

impl Cached {
    fn new() -> Cached {
        let cached = Cached {
            scratch: Scratch::new(),
        };
        cached.scratch.build(GCC, BULKY, "prog");
        cached.scratch.shell("mkdir home");
        cached.settle("prog");
        cached
    }

    /// A file that has only just changed is not cached.
    fn settle(&self, name: &str) {
        let changed = self.scratch.path(name).metadata().unwrap().ctime();
        let settled = SystemTime::UNIX_EPOCH + Duration::from_secs(changed as u64 + 3);
        wait_until("the file is old enough", || SystemTime::now() > settled);
    }

    fn command(&self, program: &str, args: &[&str]) -> Command {
        let mut command = self.scratch.command(program, args);
        command
            .env("XDG_CACHE_HOME", self.scratch.path("home/cache"))
            .env_remove("STEPDIFF_CACHE_MB")
            .env("STEPDIFF_LOG", "debug");
        command
    }

    fn list(&self) -> Command {
        self.command(STEPDIFF, &["-L", POINT])
    }

    fn record(&self, trace: &str) -> Command {
        self.command(STEPDIFF, &["record", "-o", trace, "--", "./prog"])
    }

    /// Each statement of a trace, with its values.
    fn statements(&self, trace: &str) -> Vec<String> {
        let mut events = self.scratch.events(trace);
        events.retain(|event| event["kind"] == "statement");
        let keys = ["function", "file", "line", "vars", "globals"];
        let text = |event: &serde_json::Value| keys.map(|key| event[key].to_string()).join(" ");
        events.iter().map(text).collect()
    }

    /// What `-L` and `record` give under a limit, and the log of both.
    fn results(&self, megabytes: &str) -> (String, String) {
        let listed = run(self.list().env("STEPDIFF_CACHE_MB", megabytes)).success();
        let recorded = run(self.record("t").env("STEPDIFF_CACHE_MB", megabytes)).success();
        let results = listed.stdout + &self.statements("t").join("\n");
        (results, listed.stderr + &recorded.stderr)
    }

    fn folder(&self) -> PathBuf {
        self.scratch.path("home/cache/stepdiff")
    }

    /// The contents of the entries of `prog`.
    fn entries(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let files = fs::read_dir(self.folder()).into_iter().flatten().flatten();
        files
            .filter(|file| {
                file.file_name()
                    .to_string_lossy()
                    .starts_with("0123456789abcdef-")
            })
            .map(|file| (file.path(), fs::read(file.path()).unwrap()))
            .collect()
    }
}

/// How many lines of a log say this of an entry of `prog`.
fn count(log: &str, what: &str) -> usize {
    let is_it = |line: &&str| line.contains(what) && line.contains("0123456789abcdef-");
    log.lines().filter(is_it).count()
}

#[test]
fn results_are_the_same_without_it_the_first_time_and_the_second() {
    let cached = Cached::new();
    let (without, _) = cached.results("0");
    assert!(
        without.contains("square") && without.contains(".high=4"),
        "{without}"
    );
    assert!(!cached.scratch.path("home/cache").exists());

    let (first, log) = cached.results("");
    assert_eq!(first, without);
    for kind in ["sections", "entries", "lines", "files", "statements"] {
        assert!(log.contains(&format!("-{kind}\"")), "{kind}: {log}");
    }
    let (second, log) = cached.results("");
    assert_eq!(second, without);
    assert!(count(&log, "found in the cache") >= 5, "{log}");
    assert_eq!(count(&log, "not in the cache"), 0, "{log}");
    assert_eq!(cached.folder().metadata().unwrap().mode() & 0o777, 0o700);
}

#[test]
fn the_c_library_is_listed_alike_with_it_and_without() {
    let scratch = Scratch::new();
    let point = r#"process("/bin/ls").library("libc.so.6").statement("*@getopt.c:*")"#;
    let list = || scratch.command(STEPDIFF, &["-L", point]);
    let without = run(list().env("STEPDIFF_CACHE_MB", "0"));
    require!(without.status == 0, "libc6-dbg is not installed");
    for _ in 0..2 {
        assert_eq!(run(&mut list()).success().stdout, without.stdout);
    }
}

#[test]
fn a_damaged_entry_is_made_again() {
    let cached = Cached::new();
    let (expected, _) = cached.results("");
    let whole = cached.entries();
    let damages: [fn(&mut Vec<u8>); 4] = [
        |bytes| *bytes.last_mut().unwrap() ^= 1,
        |bytes| bytes.truncate(bytes.len() - 1),
        |bytes| bytes.fill(0xff),
        Vec::clear,
    ];
    for damage in damages {
        for (path, mut bytes) in whole.clone() {
            damage(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
        assert_eq!(cached.results("").0, expected);
        assert!(cached.entries() == whole);
    }
}

#[test]
fn an_entry_from_another_stepdiff_is_replaced() {
    let cached = Cached::new();
    let expected = run(&mut cached.list()).success().stdout;
    let before = cached.entries().len();
    cached.scratch.shell(&format!("cp '{STEPDIFF}' other"));
    let ran = run(&mut cached.command("./other", &["-L", POINT])).success();
    assert_eq!(ran.stdout, expected);
    assert_eq!(count(&ran.stderr, "from another stepdiff"), before);
    assert_eq!(cached.entries().len(), before);
}

#[test]
fn a_program_that_is_written_over_is_read_anew_though_its_build_id_is_the_same() {
    let cached = Cached::new();
    let line = |marker| format!("bulky.c\" {} ", marked_line(BULKY, marker));
    assert!(cached.results("").0.contains(&line("usual")));
    cached
        .scratch
        .build(&format!("{GCC} -DOTHER"), BULKY, "other");
    cached
        .scratch
        .shell("touch -r prog other; cp -p other prog");
    cached.settle("prog");
    let (results, log) = cached.results("");
    assert!(
        results.contains(&line("other")) && !results.contains(&line("usual")),
        "{results}"
    );
    assert!(count(&log, "written to the cache") >= 5, "{log}");
}

#[test]
fn runs_that_fill_it_at_the_same_time_agree() {
    let cached = Cached::new();
    let traces = ["t1", "t2", "t3", "t4"];
    for running in traces.map(|trace| Running::start(&mut cached.record(trace))) {
        running.finish().success();
    }
    let log = run(&mut cached.record("later")).success().stderr;
    assert_eq!(count(&log, "not in the cache"), 0, "{log}");
    for trace in traces {
        assert_eq!(cached.statements(trace), cached.statements("later"));
    }
    let names = cached.scratch.shell("ls home/cache/stepdiff").stdout;
    assert!(!names.contains("partial"), "{names}");
}

#[test]
fn what_another_user_could_have_written_is_not_used() {
    require!(is_root(), "giving files away needs root");
    let cached = Cached::new();
    let list = || run(&mut cached.list()).success();
    let give = |path: &PathBuf, owner| std::os::unix::fs::chown(path, Some(owner), None).unwrap();

    // As under sudo, with the user's own HOME.
    let home = cached.scratch.path("home");
    give(&home, NOBODY);
    let expected = list().says("is another user's").stdout;
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
    give(&home, 0);

    list();
    let entries: Vec<PathBuf> = cached.entries().into_keys().collect();
    give(&entries[0], NOBODY);
    fs::set_permissions(&entries[1], fs::Permissions::from_mode(0o602)).unwrap();
    let elsewhere = cached.scratch.write("elsewhere", "kept");
    fs::remove_file(&entries[2]).unwrap();
    std::os::unix::fs::symlink(&elsewhere, &entries[2]).unwrap();
    let ran = list();
    assert_eq!(ran.stdout, expected);
    assert_eq!(
        count(&ran.stderr, "written to the cache"),
        3,
        "{}",
        ran.stderr
    );
    assert_eq!(fs::read_to_string(elsewhere).unwrap(), "kept");

    fs::set_permissions(cached.folder(), fs::Permissions::from_mode(0o770)).unwrap();
    let ran = list().says("another user can write to it");
    assert_eq!(ran.stdout, expected);
    assert_eq!(count(&ran.stderr, "found in the cache"), 0);
}

#[test]
fn what_was_used_longest_ago_makes_room() {
    let cached = Cached::new();
    let write = |name: &str, hours_ago: u64| {
        let path = cached
            .scratch
            .write(&format!("home/cache/stepdiff/{name}"), vec![0; 1 << 20]);
        let time = SystemTime::now() - Duration::from_secs(hours_ago * 3600);
        fs::File::open(&path).unwrap().set_modified(time).unwrap();
        path
    };
    // The sections take between one megabyte and two.
    let log = run(cached.list().env("STEPDIFF_CACHE_MB", "1"))
        .success()
        .stderr;
    assert_eq!(count(&log, "cannot be cached"), 1, "{log}");
    let files = [
        write("not-ours", 4),
        write("partial-x.entry", 3),
        write("older.entry", 2),
        write("newer.entry", 1),
    ];
    run(cached.list().env("STEPDIFF_CACHE_MB", "3")).success();
    assert_eq!(files.map(|path| path.exists()), [true, false, false, true]);
    assert!(cached.entries().values().map(Vec::len).sum::<usize>() > 1 << 20);
}

#[test]
fn a_folder_that_is_missing_full_or_read_only_does_no_harm() {
    require!(is_root(), "mounting needs root");
    let cached = Cached::new();
    let expected = run(cached.list().env("STEPDIFF_CACHE_MB", "0"))
        .success()
        .stdout;
    for (preparation, reason) in [
        (
            "mount -t tmpfs -o ro,mode=755 none home",
            "the cache cannot be used",
        ),
        (
            "mount -t tmpfs -o size=1m,mode=755 none home",
            "no storage space",
        ),
        (
            "mount -t tmpfs none home; touch home/cache",
            "the cache cannot be used",
        ),
        ("mount -t tmpfs none home; ulimit -f 500", "file too large"),
    ] {
        let line = format!("mkdir -p home; {preparation}; exec \"$0\" -L \"$1\"");
        let words = [
            "--mount",
            "--propagation=private",
            "bash",
            "-ec",
            &line,
            STEPDIFF,
            POINT,
        ];
        let ran = run(&mut cached.command("unshare", &words))
            .success()
            .says(reason);
        assert_eq!(ran.stdout, expected);
    }
}

#[test]
fn a_small_program_is_not_cached_and_a_bad_limit_is_named() {
    let cached = Cached {
        scratch: Scratch::new(),
    };
    cached.scratch.build("gcc -O2 -gz", BULKY, "prog");
    cached.scratch.shell("mkdir home");
    cached.settle("prog");
    run(&mut cached.list()).success();
    assert!(!cached.scratch.path("home/cache").exists());
    run(cached.list().env("STEPDIFF_CACHE_MB", "lots"))
        .success()
        .says("STEPDIFF_CACHE_MB is \"lots\", so no cache is used");
}

#[test]
fn a_missing_home_is_not_made() {
    let cached = Cached::new();
    cached.scratch.shell("rmdir home");
    run(&mut cached.list()).success();
    assert!(!cached.scratch.path("home").exists());
}
