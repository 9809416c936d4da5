//! The demonstration: a status program that works by hand, and ignores its option when a daemon
//! runs it.
//!
//! It runs the commands that it prints, so what it shows is what a user would get.

use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use owo_colors::OwoColorize;

const SOURCES: [(&str, &str); 4] = [
    ("opt.h", include_str!("opt.h")),
    ("opt.c", include_str!("opt.c")),
    ("status.c", include_str!("status.c")),
    ("daemon.c", include_str!("daemon.c")),
];

/// The flags of `cc` for each file.
const BUILDS: [&str; 3] = [
    "-g -fPIC -shared -o libopt.so opt.c",
    "-g -o status status.c -L. -lopt -Wl,-rpath,$ORIGIN",
    "-o daemon daemon.c",
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot write the demo's files in {folder}: {source}; set TMPDIR to a folder that you can write"
    )]
    Files { folder: String, source: io::Error },
    #[error("cannot run cc: {0}; the demo needs a C compiler, such as Debian's gcc and libc6-dev")]
    NoCompiler(io::Error),
    #[error(
        "cc could not build the demo; it needs the C library's headers, such as Debian's libc6-dev\n{0}"
    )]
    Build(String),
    #[error("`{command}` failed; `stepdiff doctor` tells what this machine allows\n{said}")]
    Step { command: String, said: String },
    #[error("cannot run stepdiff's own file: {0}")]
    Run(io::Error),
    #[error("cannot write to standard output: {0}")]
    Io(#[from] io::Error),
}

/// `report_flags` are passed to `why`. With `keep`, the files are made there, and stay.
pub fn run(out: &mut dyn Write, keep: Option<&Path>, report_flags: &[&str]) -> Result<(), Error> {
    let unwritable = |folder: &Path, source| Error::Files {
        folder: folder.display().to_string(),
        source,
    };
    let scratch = tempfile::Builder::new().prefix("stepdiff-demo").tempdir();
    let scratch = scratch.map_err(|source| unwritable(&std::env::temp_dir(), source))?;
    let folder = &std::path::absolute(keep.unwrap_or(scratch.path()))?;
    write_sources(folder).map_err(|source| unwritable(folder, source))?;
    for flags in BUILDS {
        compile(folder, flags)?;
    }

    let mut demo = Demo { out, folder };
    let status = folder.join("status");
    let status = &*status.to_string_lossy();
    demo.say(
        "Run by hand, a status program prints its profile. We record each line of it, and of its option library.",
    )?;
    demo.step(
        &["record", "-o", "good.trace", "--", status, "--profile"],
        &[],
        0,
    )?;
    demo.say("A daemon runs the same command, and gets the wrong report. We wait for the program by name.")?;
    demo.step(
        &[
            "record",
            "-o",
            "bad.trace",
            "--name",
            "status",
            "--",
            "./daemon",
            status,
            "--profile",
        ],
        &[],
        0,
    )?;
    demo.say("Where do the two runs part, and what in the daemon's surroundings did it?")?;
    let report = demo.step(&["why", "good.trace", "bad.trace"], report_flags, 1)?;
    demo.say("In short:")?;
    let verdict = report.lines().next().unwrap_or_default();
    writeln!(demo.out, "{verdict}")?;
    Ok(())
}

fn write_sources(folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    for (name, text) in SOURCES {
        crate::base::create_output(&folder.join(name))?.write_all(text.as_bytes())?;
    }
    Ok(())
}

fn compile(folder: &Path, flags: &str) -> Result<(), Error> {
    let built = Command::new("cc")
        .args(flags.split(' '))
        .current_dir(folder)
        .output()
        .map_err(Error::NoCompiler)?;
    if built.status.success() {
        Ok(())
    } else {
        Err(Error::Build(String::from_utf8_lossy(&built.stderr).into()))
    }
}

struct Demo<'a> {
    out: &'a mut dyn Write,
    folder: &'a Path,
}

impl Demo<'_> {
    fn say(&mut self, text: &str) -> io::Result<()> {
        writeln!(self.out, "{}", format_args!("# {text}").dimmed())
    }

    /// Shows and runs a stepdiff command, which must exit with the status `expected`, and returns
    /// its output. The `unshown` flags are added to it in silence.
    fn step(&mut self, words: &[&str], unshown: &[&str], expected: i32) -> Result<String, Error> {
        let command = format!(
            "stepdiff {}",
            words
                .join(" ")
                .replace(&*self.folder.to_string_lossy(), "$PWD")
        );
        writeln!(self.out, "{}", format_args!("$ {command}").bold())?;
        self.out.flush()?;
        let mut stepdiff = Command::new(std::env::current_exe().map_err(Error::Run)?);
        // A short environment keeps the user's own out of the report.
        stepdiff
            .env_clear()
            .env("HOME", self.folder)
            .env("PATH", "/usr/bin:/bin")
            .env("TMPDIR", std::env::temp_dir());
        let ran = stepdiff
            .args(words)
            .args(unshown)
            .current_dir(self.folder)
            .stdin(Stdio::null())
            .output()
            .map_err(Error::Run)?;
        if ran.status.code() != Some(expected) {
            return Err(Error::Step {
                command,
                said: String::from_utf8_lossy(&ran.stderr).trim_end().into(),
            });
        }
        let [stdout, stderr] = [&ran.stdout, &ran.stderr].map(|text| String::from_utf8_lossy(text));
        writeln!(self.out, "{}{stdout}", stderr.dimmed())?;
        Ok(stdout.into_owned())
    }
}
