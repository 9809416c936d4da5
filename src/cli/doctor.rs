//! `stepdiff doctor`
//!
//! To learn whether an engine works here, it has stepdiff trace stepdiff with that engine, and
//! looks for the hit. So whatever would stop a real run stops the trial too, with the same message.

use super::common::printed;
use crate::attach::doctor::{
    TRIAL_POINT, pass_mark_for, try_holding_an_exec, try_seizing_a_protected_process,
};
use crate::base::procfs;
use owo_colors::OwoColorize;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// A trial takes a fraction of a second, or some seconds under emulation.
const TRIAL_LIMIT: Duration = Duration::from_secs(60);

/// Tell what this machine allows, and how to get the rest
#[derive(clap::Args)]
#[command(before_help = "Example:\n  stepdiff doctor")]
pub struct Args {
    /// Be the process that a trial traces, for this long
    #[arg(long, hide = true, value_name = "SECONDS")]
    trial_target: Option<u64>,
}

/// Nothing, or why a thing is not available and what would help.
type Availability = Result<(), String>;

struct DoctorLine {
    subject: &'static str,
    availability: Availability,
    /// What is said if it is available.
    remark: &'static str,
}

pub fn run(args: Args) -> u8 {
    if let Some(seconds) = args.trial_target {
        pass_mark_for(Duration::from_secs(seconds));
        return 0;
    }
    printed(print(&examine()), 2)
}

fn examine() -> Vec<DoctorLine> {
    let rewrite = try_launching("rewrite");
    let ptrace = try_launching("ptrace");
    let uprobe = try_launching("uprobe");
    let launch = rewrite.clone().or(ptrace.clone());
    let attach = try_attaching();
    let attach_to_others = attach
        .clone()
        .and_then(|()| try_seizing_a_protected_process());
    let hold = launch.clone().and_then(|()| try_holding_an_exec());
    let line = |subject, availability, remark| DoctorLine {
        subject,
        availability,
        remark,
    };
    vec![
        line("engine rewrite", rewrite, "the fastest"),
        line("engine ptrace", ptrace, "the reference"),
        line("engine uprobe", uprobe, "the safest for a live service"),
        line("attach to your own processes", attach.clone(), "--pid N"),
        line(
            "attach to other users' processes",
            attach_to_others,
            "--pid N",
        ),
        line("wait under a command", launch, "--name NAME -- CMD"),
        line(
            "wait under an ancestor",
            attach.clone(),
            "--name NAME --pid N",
        ),
        line(
            "wait by name, with fanotify",
            hold,
            "never misses the start",
        ),
        line("wait by name, scanning /proc", attach, "may miss the start"),
    ]
}

fn print(lines: &[DoctorLine]) -> io::Result<()> {
    let width = lines
        .iter()
        .map(|line| line.subject.len())
        .max()
        .unwrap_or(0);
    let mut out = anstream::stdout().lock();
    for line in lines {
        write!(out, "{:width$}  ", line.subject)?;
        match &line.availability {
            Ok(()) => writeln!(out, "{}: {}", "available".green(), line.remark)?,
            Err(remedy) => writeln!(out, "{}: {remedy}", "not available".red())?,
        }
    }
    Ok(())
}

fn try_launching(engine: &str) -> Availability {
    // `-c` takes a line for the shell, so the path goes in single quotes.
    let program = own_program()?;
    let parts: Vec<&[u8]> = program
        .as_os_str()
        .as_bytes()
        .split(|&byte| byte == b'\'')
        .collect();
    let line = [
        b"'",
        &*parts.join(&br"'\''"[..]),
        b"' doctor --trial-target 0",
    ]
    .concat();
    let mut tracer = stepdiff()?;
    tracer
        .args(["--engine", engine, "-c"])
        .arg(OsString::from_vec(line));
    expect_hit(tracer, "")
}

/// The target is no descendant of its tracer, which is what Yama asks about.
fn try_attaching() -> Availability {
    let mut target = stepdiff()?;
    target.args([
        "doctor",
        "--trial-target",
        &TRIAL_LIMIT.as_secs().to_string(),
    ]);
    let mut target = target.spawn().map_err(cannot_run)?;
    let mut tracer = stepdiff()?;
    tracer.args(["-x", &target.id().to_string()]);
    let availability = expect_hit(tracer, "exit()");
    let _ = target.kill();
    let _ = target.wait();
    availability
}

/// Runs a script that prints a word at the trial's mark, and then runs the statement `then`.
fn expect_hit(mut tracer: Command, then: &str) -> Availability {
    tracer.args([
        "-e",
        &format!(r#"probe {TRIAL_POINT} {{ println("hit"); {then} }}"#),
    ]);
    let mut tracer = tracer
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(cannot_run)?;
    if !ends_in_time(&mut tracer) {
        let _ = tracer.kill();
        let _ = tracer.wait();
        return Err(format!(
            "a trial gave no event in {} s",
            TRIAL_LIMIT.as_secs()
        ));
    }
    let output = tracer.wait_with_output().map_err(cannot_run)?;
    if output.status.success() && output.stdout.starts_with(b"hit\n") {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let mut reasons: Vec<&str> = Vec::new();
    for line in said.lines() {
        let line = line
            .trim_start_matches("stepdiff: ")
            .trim_start_matches("error: ");
        // Messages that send the user here would lead in a circle.
        let reason = line.split("; `stepdiff doctor`").next().unwrap_or(line);
        if !reason.starts_with("ready: ") {
            reasons.push(reason);
        }
    }
    if reasons.is_empty() {
        return Err(format!(
            "a trial gave no event, and ended with {}",
            output.status
        ));
    }
    Err(reasons.join("; "))
}

fn ends_in_time(child: &mut Child) -> bool {
    let start = Instant::now();
    while matches!(child.try_wait(), Ok(None)) {
        if start.elapsed() > TRIAL_LIMIT {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

fn own_program() -> Result<PathBuf, String> {
    if !procfs::is_our_namespace() {
        return Err("/proc is not that of our pid namespace; mount one that is, as `unshare --mount-proc` does".to_owned());
    }
    std::env::current_exe().map_err(cannot_run)
}

/// A command that runs stepdiff, with nothing of ours that could slow it or add to what it says.
fn stepdiff() -> Result<Command, String> {
    let mut command = Command::new(own_program()?);
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command
        .env_remove("DEBUGINFOD_URLS")
        .env_remove("STEPDIFF_LOG")
        .env("NO_COLOR", "1");
    Ok(command)
}

fn cannot_run(error: io::Error) -> String {
    format!("stepdiff cannot run itself for a trial ({error})")
}
