//! The project's own promises: imports run one way, `unsafe` stays fenced in, and links lead somewhere.

use crate::support::Scratch;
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

/// The path and text of each of the project's files that match a glob.
pub fn files(pattern: &str) -> Vec<(PathBuf, String)> {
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
