//! The soak: a busy target that checks itself is traced while it, and stepdiff, are disturbed at random moments.
//!
//! A round starts the target of `fixtures/soak/target.c`, under stepdiff or to be attached to. It then stops,
//! continues, kills or execs the target, and interrupts, kills or restarts stepdiff. A round fails if the target comes
//! to harm, if anything hangs, if stepdiff leaves something behind, or if a whole trace lacks an event and has no gap.
//!
//! A round's seed decides what is done and after which pauses. The scheduler decides the rest, so a failure may take
//! several tries to repeat. The environment sets the size of the run:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SOAK_ROUNDS` | the rounds for each engine |
//! | `SOAK_SEED` | the seed of the first round; each further round takes the next number |
//! | `SOAK_REPEAT` | how often each round is run |
//! | `SOAK_JOBS` | the rounds that run at once for each engine |
//! | `SOAK_SECONDS` | how long a round may take before it counts as a hang |
//! | `SOAK_BINARY` | the stepdiff to test, such as a release build |

use crate::support::{STEPDIFF, Scratch};
use crate::test_each_engine;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

/// The status of `record` when stepdiff itself has failed.
const OUR_FAILURE: i32 = 125;
/// The ways to ask stepdiff's front process to let go.
const ENDINGS: [Signal; 4] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGKILL,
];

/// What went wrong in a round.
type Checked<T = ()> = Result<T, String>;

test_each_engine!(no_harm_and_no_hang);

fn setting(name: &str, default: u64) -> u64 {
    match std::env::var(name) {
        Ok(text) => text.parse().expect("the soak's settings are numbers"),
        Err(_) => default,
    }
}

fn no_harm_and_no_hang(engine: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc -O1 -pthread", "soak/target.c", "target");
    scratch.build("gcc -O1 -shared -fPIC", "soak/plugin.c", "plugin.so");
    let binary = std::env::var_os("SOAK_BINARY").unwrap_or(STEPDIFF.into());
    let binary = fs::canonicalize(binary).expect("SOAK_BINARY names a file");
    let first_seed = setting("SOAK_SEED", 1);
    let repeats = setting("SOAK_REPEAT", 1);
    let rounds = setting("SOAK_ROUNDS", 12) * repeats;

    let next = AtomicU64::new(0);
    let failures = AtomicU64::new(0);
    let run_rounds = || {
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            if number >= rounds {
                return;
            }
            let seed = first_seed + number / repeats;
            let mut round = Round::new(&scratch, &binary, engine, seed);
            if let Err(failure) = round.run() {
                failures.fetch_add(1, Ordering::Relaxed);
                // Past the harness's capture, so that a long run reports as it goes.
                let report = round.report(&failure);
                std::io::stderr().write_all(report.as_bytes()).unwrap();
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..setting("SOAK_JOBS", 2) {
            scope.spawn(run_rounds);
        }
    });
    let failures = failures.into_inner();
    assert!(failures == 0, "{failures} of {rounds} rounds failed");
}

/// SplitMix64. It is written out so that a seed means the same round whatever becomes of our dependencies.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut mixed = self.0;
        mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) % limit
    }

    fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == 0
    }
}

/// The lines of a pipe, which can be waited for with a deadline.
struct Lines {
    receiver: Receiver<String>,
    seen: Vec<String>,
}

impl Lines {
    fn of(pipe: impl Read + Send + 'static) -> Lines {
        let (sender, receiver) = channel();
        std::thread::spawn(move || {
            for line in BufReader::new(pipe).lines().map_while(Result::ok) {
                // The round may be over.
                let _ = sender.send(line);
            }
        });
        Lines {
            receiver,
            seen: Vec::new(),
        }
    }

    /// The next line, or `None` once every writer has closed the pipe.
    fn next(&mut self, deadline: Instant, awaited: &str) -> Checked<Option<String>> {
        let left = deadline.saturating_duration_since(Instant::now());
        match self.receiver.recv_timeout(left) {
            Ok(line) => {
                self.seen.push(line.clone());
                Ok(Some(line))
            }
            Err(RecvTimeoutError::Disconnected) => Ok(None),
            Err(RecvTimeoutError::Timeout) => Err(format!("HANG before {awaited}")),
        }
    }

    fn contain(&self, text: &str) -> bool {
        self.seen.iter().any(|line| line.contains(text))
    }
}

struct Target {
    pid: i32,
    /// `None` if stepdiff started it.
    child: Option<Child>,
    input: Option<ChildStdin>,
    output: Lines,
    is_stopped: bool,
    is_killed: bool,
    has_run_exec: bool,
}

struct Tracer {
    front: Child,
    stderr: Lines,
    /// It has started the target, and nobody has asked it to let go.
    traces_whole_run: bool,
}

struct Round<'a> {
    binary: &'a Path,
    engine: &'a str,
    seed: u64,
    random: Random,
    /// The working directory of every process of the round, and of no other.
    folder: tempfile::TempDir,
    program: PathBuf,
    deadline: Instant,
    target: Option<Target>,
    tracer: Option<Tracer>,
    /// What has been done so far, for the report.
    history: Vec<String>,
}

impl<'a> Round<'a> {
    fn new(scratch: &Scratch, binary: &'a Path, engine: &'a str, seed: u64) -> Round<'a> {
        let folder = tempfile::tempdir_in(scratch.dir()).unwrap();
        let library = folder.path().join("plugin.so");
        std::os::unix::fs::symlink(scratch.path("plugin.so"), library).unwrap();
        Round {
            binary,
            engine,
            seed,
            random: Random(seed),
            folder,
            program: scratch.path("target"),
            deadline: Instant::now() + Duration::from_secs(setting("SOAK_SECONDS", 60)),
            target: None,
            tracer: None,
            history: Vec::new(),
        }
    }

    fn run(&mut self) -> Checked {
        if self.random.one_in(2) {
            self.launch()?;
        } else {
            self.start_untraced()?;
            self.attach()?;
        }
        for _ in 0..=self.random.below(4) {
            self.pause();
            self.disturb()?;
            if self.target().is_killed {
                break;
            }
        }
        self.pause();
        self.finish()
    }

    fn target(&mut self) -> &mut Target {
        self.target.as_mut().expect("the target is started first")
    }

    /// Short pauses are as likely as long ones, since the delicate moments follow each other closely.
    fn pause(&mut self) {
        let longest = 500 << self.random.below(7);
        std::thread::sleep(Duration::from_micros(self.random.below(longest)));
    }

    fn disturb(&mut self) -> Checked {
        match self.random.below(10) {
            0 | 1 => self.stop_or_continue(),
            2 => self.exec(),
            3 => {
                self.signal_target(Signal::SIGKILL);
                self.target().is_killed = true;
            }
            4 | 5 => return self.check_alive(),
            _ if self.tracer.is_some() => return self.detach(),
            _ => return self.attach(),
        }
        Ok(())
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.folder.path())
            .env_remove("DEBUGINFOD_URLS")
            .env_remove("LD_LIBRARY_PATH");
        command
    }

    fn record(&self) -> Command {
        let mut command = self.command(self.binary);
        command.args(["record", "-o", "trace", "--engine", self.engine]);
        command
    }

    fn launch(&mut self) -> Checked {
        self.history.push("launch".to_owned());
        let mut command = self.record();
        command.arg("--").arg(&self.program);
        let mut front = self.spawn_target(command.stderr(Stdio::piped()));
        self.tracer = Some(Tracer {
            stderr: Lines::of(front.stderr.take().unwrap()),
            front,
            traces_whole_run: true,
        });
        self.await_start()
    }

    fn start_untraced(&mut self) -> Checked {
        let child = self.spawn_target(&mut self.command(&self.program));
        self.target().child = Some(child);
        self.await_start()
    }

    fn spawn_target(&mut self, command: &mut Command) -> Child {
        command.arg(self.seed.to_string());
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        self.target = Some(Target {
            pid: 0,
            child: None,
            input: child.stdin.take(),
            output: Lines::of(child.stdout.take().unwrap()),
            is_stopped: false,
            is_killed: false,
            has_run_exec: false,
        });
        child
    }

    fn await_start(&mut self) -> Checked {
        let pid = self.expect("started ")?;
        self.target().pid = pid.parse().unwrap();
        Ok(())
    }

    /// Waits for the target to say a line that starts so, and returns the rest of that line.
    fn expect(&mut self, start: &str) -> Checked<String> {
        let deadline = self.deadline;
        let awaited = format!("the target said {start:?}");
        loop {
            let Some(line) = self.target().output.next(deadline, &awaited)? else {
                return Err(format!("HARM: the target died before {awaited}"));
            };
            if let Some(rest) = line.strip_prefix(start) {
                return Ok(rest.to_owned());
            }
            check_line(&line)?;
        }
    }

    fn attach(&mut self) -> Checked {
        let pid = self.target().pid.to_string();
        let mut command;
        if self.random.one_in(4) {
            self.history.push("attach a script".to_owned());
            let script = r#"global hits; probe process.function("*").* { hits++ }"#;
            command = self.command(self.binary);
            command.args(["--engine", self.engine, "-x", &pid, "-e", script]);
        } else {
            self.history.push("attach".to_owned());
            command = self.record();
            command.args(["--pid", &pid]);
        }
        command.stdin(Stdio::null()).stdout(Stdio::null());
        let mut front = command.stderr(Stdio::piped()).spawn().unwrap();
        let tracer = self.tracer.insert(Tracer {
            stderr: Lines::of(front.stderr.take().unwrap()),
            front,
            traces_whole_run: false,
        });
        // Otherwise the next disturbance comes while stepdiff is attaching.
        if !self.random.one_in(3) {
            self.history.push("ready".to_owned());
            while !tracer.stderr.contain("ready:") {
                if tracer.stderr.next(self.deadline, "ready")?.is_none() {
                    return Err("stepdiff could not attach".to_owned());
                }
            }
        }
        Ok(())
    }

    fn detach(&mut self) -> Checked {
        let signal = ENDINGS[self.random.below(ENDINGS.len() as u64) as usize];
        // Only under uprobes does a target outlive the process that traces it.
        let kills_all = self.random.one_in(4) && self.engine == "uprobe";
        let tracer = self.tracer.as_mut().expect("there is a tracer");
        tracer.traces_whole_run = false;
        if kills_all {
            self.history.push("kill all of stepdiff".to_owned());
            self.kill_all_of_stepdiff()?;
        } else {
            self.history.push(format!("{signal} to stepdiff"));
            send(tracer.front.id() as i32, signal);
        }
        self.await_tracer()?;
        self.await_clean_target()
    }

    fn kill_all_of_stepdiff(&mut self) -> Checked {
        // Again and again, since stepdiff may be forking a helper.
        self.await_absence(|round| {
            let mut ours = round.processes();
            ours.retain(|pid| link(*pid, "exe").as_deref() == Some(round.binary));
            for &pid in &ours {
                send(pid, Signal::SIGKILL);
            }
            let pid = ours.first()?;
            Some(format!("process {pid} outlives SIGKILL"))
        })
    }

    fn signal_target(&mut self, signal: Signal) {
        self.history.push(format!("{signal} to the target"));
        send(self.target().pid, signal);
    }

    fn stop_or_continue(&mut self) {
        if self.target().is_stopped {
            self.continue_target();
        } else {
            self.signal_target(Signal::SIGSTOP);
            self.target().is_stopped = true;
        }
    }

    fn continue_target(&mut self) {
        if std::mem::take(&mut self.target().is_stopped) {
            self.signal_target(Signal::SIGCONT);
        }
    }

    fn exec(&mut self) {
        self.target().has_run_exec = true;
        if self.random.one_in(2) {
            self.tell_target("exec from the first thread", b"e");
        } else {
            self.tell_target("exec from another thread", b"t");
        }
    }

    fn check_alive(&mut self) -> Checked {
        self.continue_target();
        self.tell_target("check", b"?");
        self.expect("alive").map(drop)
    }

    fn tell_target(&mut self, meaning: &str, byte: &[u8]) {
        self.history.push(meaning.to_owned());
        // If the target has died, the next look at its output says so.
        let _ = self.target().input.as_mut().unwrap().write_all(byte);
    }

    fn finish(&mut self) -> Checked {
        let mut calls = None;
        if !self.target().is_killed {
            self.continue_target();
            self.history.push("finish".to_owned());
            self.target().input = None;
            calls = Some(self.expect("well ")?.parse::<usize>().unwrap());
        }
        let deadline = self.deadline;
        let output = &mut self.target().output;
        while let Some(line) = output.next(deadline, "the end of the target's children")? {
            check_line(&line)?;
        }
        let Some(tracer) = &self.tracer else {
            return Ok(());
        };
        let traced_whole_run = tracer.traces_whole_run;
        let status = self.await_tracer()?;
        if !traced_whole_run {
            return Ok(());
        }
        let expected = if calls.is_some() { 0 } else { 128 + 9 };
        if status.code() != Some(expected) {
            return Err(format!("record ends with {status}, not with {expected}"));
        }
        match calls {
            Some(calls) if !self.target().has_run_exec => self.check_trace(calls),
            _ => Ok(()),
        }
    }

    /// Waits for the end of both of stepdiff's processes, and returns the status of the front one.
    fn await_tracer(&mut self) -> Checked<ExitStatus> {
        let is_killed = self.target().is_killed;
        let tracer = self.tracer.as_mut().expect("there is a tracer");
        let awaited = "the end of stepdiff";
        while tracer.stderr.next(self.deadline, awaited)?.is_some() {}
        let status = tracer.front.wait().unwrap();
        let stderr = &tracer.stderr;
        if stderr.contain("panicked") || stderr.contain("internal error") {
            return Err("stepdiff panicked".to_owned());
        }
        let was_tracing = stderr.contain("ready:") && !is_killed;
        if status.code() == Some(OUR_FAILURE) && was_tracing && !stderr.contain("was killed") {
            return Err("stepdiff failed".to_owned());
        }
        self.tracer = None;
        Ok(status)
    }

    /// The kernel cleans up after a killed process in its own time, so this waits.
    fn await_clean_target(&mut self) -> Checked {
        let pid = self.target().pid;
        self.await_absence(|round| leftover(pid, &round.program))
    }

    /// Waits until `find` finds nothing wrong.
    fn await_absence(&self, find: impl Fn(&Self) -> Option<String>) -> Checked {
        while let Some(wrong) = find(self) {
            if Instant::now() > self.deadline {
                return Err(format!("HARM: {wrong}"));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    fn check_trace(&self, calls: usize) -> Checked {
        let mut show = self.command(self.binary);
        let shown = crate::support::run(show.args(["show", "--json", "trace"]));
        let events = shown.stdout.matches(r#""function":"counted""#).count();
        let has_gap = shown.stdout.contains(r#""kind":"gap""#);
        if shown.status != 0 || events > calls || (events < calls && !has_gap) {
            let said = shown.stderr;
            return Err(format!("LOSS: {events} events for {calls} calls. {said}"));
        }
        Ok(())
    }

    /// The live processes of this round.
    fn processes(&self) -> Vec<i32> {
        let folder = fs::canonicalize(self.folder.path()).unwrap();
        let mut pids = numbered_entries("/proc");
        pids.retain(|&pid| link(pid, "cwd").as_ref() == Some(&folder));
        pids
    }

    fn report(&mut self, failure: &str) -> String {
        let (engine, seed) = (self.engine, self.seed);
        let mut lines = vec![
            format!("\n{engine}, seed {seed}: {failure}"),
            format!("after: {}", self.history.join(", ")),
            format!(
                "repeat: SOAK_SEED={seed} SOAK_ROUNDS=1 SOAK_REPEAT=50 cargo test --test suite soak::no_harm_and_no_hang::{engine}"
            ),
        ];
        if let Some(tracer) = &mut self.tracer {
            lines.extend(tracer.stderr.seen.iter().cloned());
            lines.extend(tracer.stderr.receiver.try_iter());
        }
        if let Some(Ok(Some(status))) = self.target().child.as_mut().map(Child::try_wait) {
            lines.push(format!("the target ended with {status}"));
        }
        // A process whose first thread has ended shows no working directory.
        let mut pids = self.processes();
        if !pids.contains(&self.target().pid) {
            pids.push(self.target().pid);
        }
        for pid in pids {
            for tid in numbered_entries(&format!("/proc/{pid}/task")) {
                lines.push(describe_thread(pid, tid));
            }
        }
        lines.join("\n  ") + "\n"
    }
}

impl Drop for Round<'_> {
    fn drop(&mut self) {
        for pid in self.processes() {
            send(pid, Signal::SIGKILL);
        }
        let front = self.tracer.take().map(|tracer| tracer.front);
        let target = self.target.take().and_then(|target| target.child);
        for mut child in front.into_iter().chain(target) {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// Unasked, a healthy target says only that it has started again.
fn check_line(line: &str) -> Checked {
    if line.starts_with("started ") {
        return Ok(());
    }
    Err(format!("HARM: {line}"))
}

fn send(pid: i32, signal: Signal) {
    assert!(pid > 0);
    // A process that has died too early is noticed by its output.
    let _ = kill(Pid::from_raw(pid), signal);
}

fn numbered_entries(folder: &str) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

fn link(pid: i32, entry: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/{entry}")).ok()
}

/// Empty if the thread has gone.
fn proc_file(tid: i32, entry: &str) -> String {
    fs::read_to_string(format!("/proc/{tid}/{entry}")).unwrap_or_default()
}

fn status_field(tid: i32, name: &str) -> Option<String> {
    let status = proc_file(tid, "status");
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim().to_owned())
}

fn describe_thread(pid: i32, tid: i32) -> String {
    let field = |name| status_field(tid, name).unwrap_or_default();
    let call = proc_file(tid, "syscall");
    format!(
        "{pid}/{tid} {}: {}, parent {}, tracer {}, in {}, call {}",
        field("Name:"),
        field("State:"),
        field("PPid:"),
        field("TracerPid:"),
        proc_file(tid, "wchan"),
        call.split_whitespace().next().unwrap_or("none"),
    )
}

/// Something of stepdiff's that is still in the process: a tracer, generated code, or a change to the program's text.
fn leftover(pid: i32, program: &Path) -> Option<String> {
    for tid in numbered_entries(&format!("/proc/{pid}/task")) {
        if status_field(tid, "TracerPid:").is_some_and(|tracer| tracer != "0") {
            return Some(format!("thread {tid} is still traced"));
        }
    }
    let memory = File::open(format!("/proc/{pid}/mem")).ok()?;
    let file = fs::read(program).unwrap();
    for line in proc_file(pid, "maps").lines() {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        if !fields[1].contains('x') {
            continue;
        }
        let Some(name) = fields.get(5) else {
            return Some(format!("code is left behind: {line}"));
        };
        if Path::new(name).file_name() == program.file_name() {
            let (start, end) = fields[0].split_once('-').unwrap();
            let mut text = vec![0; (hex(end) - hex(start)) as usize];
            memory.read_exact_at(&mut text, hex(start)).ok()?;
            if !file[hex(fields[2]) as usize..].starts_with(&text) {
                return Some("the program's text is not restored".to_owned());
            }
        }
    }
    None
}
