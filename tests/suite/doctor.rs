//! `doctor` says that a thing is available only where it really works.

use crate::require;
use crate::support::{NO_UPROBES, STEPDIFF, Scratch, has_fanotify, has_uprobes, is_root, run};
use crate::waiting::stepdiff_without;
use std::process::Command;

/// What `doctor` says about each subject.
struct DoctorReport(String);

impl DoctorReport {
    fn of(mut stepdiff: Command) -> DoctorReport {
        DoctorReport(run(stepdiff.arg("doctor")).success().stdout)
    }

    fn about(&self, subject: &str) -> &str {
        let line = self.0.lines().find_map(|line| line.strip_prefix(subject));
        line.unwrap_or_else(|| panic!("no {subject}:\n{}", self.0))
            .trim_start()
    }

    fn allows(&self, subject: &str) -> bool {
        self.about(subject).starts_with("available")
    }
}

#[test]
fn everything_is_available_to_root_on_a_recent_kernel() {
    require!(has_uprobes() && has_fanotify(), NO_UPROBES);
    let scratch = Scratch::new();
    let report = DoctorReport::of(scratch.command(STEPDIFF, &[]));
    assert_eq!(report.0.matches("  available: ").count(), 9, "{}", report.0);
}

#[test]
fn other_users_processes_need_a_privilege() {
    require!(is_root(), "only root can drop its privileges");
    let scratch = Scratch::new();
    let report = DoctorReport::of(scratch.unprivileged());
    assert!(report.allows("wait under a command"), "{}", report.0);
    assert!(
        !report.allows("attach to other users' processes"),
        "{}",
        report.0
    );
}

/// Where stepdiff can do without the thing, `doctor` must say "available", and otherwise name it.
fn it_agrees_with_a_real_recording(lack: &str, cause: &str) {
    let scratch = Scratch::new();
    scratch.build("gcc -O0", "waiting/brief.c", "brief");
    let report = DoctorReport::of(stepdiff_without(&scratch, lack));
    for engine in ["rewrite", "ptrace"] {
        let flags = ["record", "-o", engine, "--engine", engine, "--", "./brief"];
        run(stepdiff_without(&scratch, lack).args(flags));
        let works = scratch
            .stepdiff(&["show", engine])
            .stdout
            .contains("seen = number");
        let subject = format!("engine {engine}");
        assert_eq!(report.allows(&subject), works, "{}", report.0);
        assert!(
            works || report.about(&subject).contains(cause),
            "{}",
            report.0
        );
    }
}
crate::test_each!(it_agrees_with_a_real_recording {
    without_ptrace("ptrace", "ptrace"),
    without_executable_memory("execmem", "execmem"),
    without_get_syscall_info("syscall-info", "ptrace"),
});

#[test]
fn nothing_is_available_with_the_proc_of_another_pid_namespace() {
    require!(is_root(), "a pid namespace needs root");
    let scratch = Scratch::new();
    // The outer namespace keeps all other processes out of that `/proc`.
    let nested = ["-pf", "--mount-proc", "unshare", "-pf", STEPDIFF];
    let report = DoctorReport::of(scratch.command("unshare", &nested));
    assert_eq!(
        report.0.matches("not available: /proc ").count(),
        9,
        "{}",
        report.0
    );
}
