//! The project's own promises: imports run one way, `unsafe` stays fenced in, and the manual is true.

use crate::support::{Running, STEPDIFF, Scratch};
use regex::Regex;
use std::path::{Path, PathBuf};

/// A folder may import only from those on earlier rows.
const LAYERS: [&[&str]; 10] = [
    &["base"],
    &["matcher", "arch"],
    &["dwarf"],
    &["vars"],
    &["trace"],
    &["probe"],
    &["attach", "script", "diff", "show"],
    &["record", "logs"],
    &["why"],
    &["cli"],
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files(pattern: &str) -> Vec<(PathBuf, String)> {
    let paths = glob::glob(&format!(
        "{}/{pattern}",
        glob::Pattern::escape(root().to_str().unwrap())
    ))
    .unwrap();
    let read = |path: PathBuf| {
        (
            path.strip_prefix(root()).unwrap().to_owned(),
            std::fs::read_to_string(path).unwrap(),
        )
    };
    let found: Vec<_> = paths.map(Result::unwrap).map(read).collect();
    assert!(!found.is_empty(), "nothing matches {pattern}");
    found
}

#[test]
fn imports_run_one_way_between_the_folders_that_the_architecture_lists() {
    let layer = |folder: &str| LAYERS.iter().position(|row| row.contains(&folder));
    let architecture = &files("ARCHITECTURE.md")[0].1;
    let (import, name) = (
        Regex::new(r"crate::(\w+|\{[^;]*)").unwrap(),
        Regex::new(r"\w+").unwrap(),
    );
    for (path, text) in files("src/*/**/*.rs") {
        let folder = path.iter().nth(1).unwrap().to_str().unwrap();
        assert!(
            layer(folder).is_some() && architecture.contains(&format!("`{folder}/`")),
            "{folder} is not listed"
        );
        for used in import
            .captures_iter(&text)
            .flat_map(|found| name.find_iter(found.get(1).unwrap().as_str()))
        {
            let used = used.as_str();
            assert!(
                used == folder || layer(used) < layer(folder),
                "{} imports {used}",
                path.display()
            );
        }
    }
}

#[test]
fn unsafe_code_is_only_where_the_architecture_says() {
    let architecture = &files("ARCHITECTURE.md")[0].1;
    for (path, _) in files("src/**/*.rs")
        .iter()
        .filter(|(_, text)| text.contains("allow(unsafe_code)"))
    {
        let module = path
            .to_str()
            .unwrap()
            .trim_start_matches("src/")
            .trim_end_matches("mod.rs");
        assert!(
            architecture.contains(&format!("`{module}`")),
            "{module} is not listed"
        );
    }
}

#[test]
fn the_readme_lists_every_page_and_no_link_is_broken() {
    let readme = &files("README.md")[0].1;
    let link = Regex::new(r"\]\(([\w./-]+)(#[\w-]+)?\)").unwrap();
    for (path, text) in files("*.md").into_iter().chain(files("docs/*.md")) {
        assert!(
            path == Path::new("README.md") || readme.contains(path.to_str().unwrap()),
            "{}",
            path.display()
        );
        for found in link.captures_iter(&text) {
            assert!(
                root().join(&path).with_file_name(&found[1]).exists(),
                "{} links to {}",
                path.display(),
                &found[1]
            );
        }
    }
}

#[test]
fn each_help_opens_with_an_example_and_has_a_man_page_and_completions() {
    let scratch = Scratch::new();
    scratch.stepdiff(&["generate", "share"]).success();
    assert!(
        scratch
            .stepdiff(&["--help"])
            .success()
            .stdout
            .starts_with("Example")
    );
    for command in [
        "demo", "why", "record", "show", "diff", "doctor", "generate",
    ] {
        assert!(
            scratch
                .stepdiff(&[command, "--help"])
                .success()
                .stdout
                .starts_with("Example"),
            "{command}"
        );
        assert!(
            scratch
                .path(&format!("share/man/man1/stepdiff-{command}.1"))
                .exists(),
            "{command}"
        );
    }
    let complete = ". share/bash-completion/completions/stepdiff; COMP_WORDS=(stepdiff why --goo); COMP_CWORD=2";
    assert_eq!(
        scratch
            .shell(&format!(
                "{complete}; _stepdiff stepdiff --goo why; echo $COMPREPLY"
            ))
            .stdout,
        "--good\n"
    );
    assert!(
        scratch
            .path("share/zsh/vendor-completions/_stepdiff")
            .exists()
    );
    assert!(
        scratch
            .path("share/fish/vendor_completions.d/stepdiff.fish")
            .exists()
    );
}

/// Runs one `console` block as a single shell script. Lines that start with `$ ` or `> ` are commands, and the others
/// must appear in the output, whole and in order; `...` stands for any text.
fn check_example(scratch: &Scratch, page: &Path, block: &str) {
    let (mut script, mut expected) = ("exec 2>&1\n".to_owned(), "(?sm)".to_owned());
    for line in block.lines() {
        match line.strip_prefix("$ ").or(line.strip_prefix("> ")) {
            Some(command) => script += &format!("{command}\n"),
            None if line.trim() == "..." || line.trim().is_empty() => {}
            None => {
                let parts: Vec<_> = line.trim_end().split("...").map(regex::escape).collect();
                expected += &format!("^{}[ \t]*$.*?", parts.join("[^\n]*"));
            }
        }
    }
    // Only our own folders are on PATH when stepdiff waits for a name: a listener on /usr/bin could hold up the machine.
    let mut shell = scratch.command("bash", &["-c", &script]);
    let path = format!(
        "{}:{}",
        scratch.path(".bin").display(),
        std::env::var("PATH").unwrap()
    );
    let output = Running::start(shell.env("PATH", path)).finish().stdout;
    assert!(
        Regex::new(&expected).unwrap().is_match(&output),
        "{}:\n{block}\ngave\n{output}",
        page.display()
    );
}

#[test]
fn the_manuals_examples_run_as_shown() {
    let block = Regex::new(r"(?ms)^```([^\n]*)\n(.*?)^```$").unwrap();
    let mut examples = 0;
    for (page, text) in files("README.md").into_iter().chain(files("docs/*.md")) {
        let scratch = Scratch::new();
        let waits = "case \" $* \" in *\" -- \"*|*\" -c \"*|\" why \"*|\" demo \"*) ;; *\" --name \"*|*'process(\"'*|*.stp*) PATH=$PWD;; esac";
        scratch.write(
            ".bin/stepdiff.txt",
            format!("#!/bin/sh\n{waits}\nexec '{STEPDIFF}' \"$@\"\n"),
        );
        scratch.shell("install .bin/stepdiff.txt .bin/stepdiff");
        for found in block.captures_iter(&text) {
            if let Some((_, name)) = found[1].split_once("file=") {
                scratch.write(name, &found[2]);
            } else if &found[1] == "console" {
                check_example(&scratch, &page, &found[2]);
                examples += 1;
            }
        }
    }
    assert!(examples > 10);
}
