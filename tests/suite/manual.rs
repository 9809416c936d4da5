//! The manual's examples run as shown. CONTRIBUTING.md has the rules for writing one.

use crate::project::files;
use crate::support::{STEPDIFF, Scratch, run};
use regex::Regex;
use std::path::Path;

/// Stands in for stepdiff on `PATH`. When stepdiff may wait for a name, only the page's folder is
/// left on its `PATH`, because a listener on /usr/bin could hold up the whole machine.
const WRAPPER: &str = r#"#!/bin/sh
case " $* " in
*" -- "* | *" -c "* | " why "* | " demo "*) ;;
*" --name "* | *'process("'* | *.stp*) PATH=$PWD ;;
esac
"#;

/// A `console` block.
struct Example {
    commands: Vec<String>,
    /// Lines that must appear in the output, whole and in order. `...` stands for any text.
    output: Vec<String>,
}

impl Example {
    fn parse(block: &str) -> Example {
        let mut commands: Vec<String> = Vec::new();
        let mut output = Vec::new();
        for line in block.lines() {
            if let Some(command) = line.strip_prefix("$ ") {
                commands.push(command.to_owned());
            } else if let Some(continuation) = line.strip_prefix("> ") {
                *commands.last_mut().unwrap() += &format!("\n{continuation}");
            } else if !matches!(line.trim(), "" | "...") {
                output.push(line.trim_end().to_owned());
            }
        }
        Example { commands, output }
    }

    fn output_pattern(&self) -> Regex {
        let mut pattern = "(?sm)".to_owned();
        for line in &self.output {
            let parts: Vec<_> = line.split("...").map(regex::escape).collect();
            pattern += &format!("^{}[ \t]*$.*?", parts.join("[^\n]*"));
        }
        Regex::new(&pattern).unwrap()
    }

    /// Runs the commands as one shell script, and checks their statuses and output.
    fn check(&self, scratch: &Scratch, page: &Path) {
        let statuses = scratch.write(".bin/statuses", "");
        let mut script = "exec 2>&1\n".to_owned();
        for command in &self.commands {
            script += &format!("{command}\necho $? >>'{}'\n", statuses.display());
        }
        let path = format!(
            "{}:{}",
            scratch.path(".bin").display(),
            std::env::var("PATH").unwrap()
        );
        let output = run(scratch.command("bash", &["-c", &script]).env("PATH", path)).stdout;

        let page = page.display();
        let statuses = std::fs::read_to_string(statuses).unwrap();
        let mut statuses = statuses.lines();
        for command in &self.commands {
            let expected = match command.rsplit_once("# exits with ") {
                Some((_, status)) => status,
                None => "0",
            };
            assert_eq!(
                statuses.next(),
                Some(expected),
                "{page}: the status of\n{command}\nafter\n{output}"
            );
        }
        assert!(
            self.output_pattern().is_match(&output),
            "{page} shows\n{}\nbut the output is\n{output}",
            self.output.join("\n")
        );
    }
}

/// Runs a page's examples in order, in one folder. Returns how many there are.
fn check_page(page: &Path, text: &str) -> usize {
    let scratch = Scratch::new();
    scratch.write(
        ".bin/stepdiff.txt",
        format!("{WRAPPER}exec '{STEPDIFF}' \"$@\"\n"),
    );
    scratch.shell("install .bin/stepdiff.txt .bin/stepdiff");
    let block = Regex::new(r"(?ms)^```([^\n]*)\n(.*?)^```$").unwrap();
    let mut examples = 0;
    for found in block.captures_iter(text) {
        let (_, [tag, body]) = found.extract();
        if let Some((_, name)) = tag.split_once("file=") {
            scratch.write(name, body);
        } else if tag == "console" {
            Example::parse(body).check(&scratch, page);
            examples += 1;
        }
    }
    examples
}

/// The manual is the oracle here, and its examples take most of a minute.
mod oracles {
    use super::*;

    #[test]
    fn the_examples_run_as_shown() {
        let pages = [files("README.md"), files("docs/*.md")].concat();
        let mut examples = 0;
        let mut failed = Vec::new();
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (page, text) in &pages {
                threads.push((page, scope.spawn(|| check_page(page, text))));
            }
            for (page, thread) in threads {
                match thread.join() {
                    Ok(count) => examples += count,
                    Err(_) => failed.push(page),
                }
            }
        });
        assert!(failed.is_empty(), "examples fail in {failed:?}");
        assert!(examples > 10, "only {examples} examples were found");
    }
}
