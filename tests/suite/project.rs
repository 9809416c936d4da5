//! The project's own promises: imports run one way, `unsafe` stays fenced in, and links lead somewhere.

mod imports;

use crate::support::Scratch;
use regex::Regex;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// A folder may import only from those on earlier rows.
const LAYERS: [&[&str]; 11] = [
    &["base"],
    &["matcher", "arch"],
    &["dwarf", "kernel"],
    &["vars"],
    &["trace"],
    &["language"],
    &["probe"],
    &["attach", "script", "diff", "show"],
    &["record", "logs", "view"],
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

/// As `files`, but without comments, tests and fuzz targets.
fn product_code(pattern: &str) -> Vec<(PathBuf, String)> {
    let unwanted =
        Regex::new(r"(?m)(^|\s)//.*|^#\[cfg\((test|fuzzing)\)\]\n(pub )?mod \w+ \{(?s:.*?)^\}")
            .unwrap();
    let mut code = Vec::new();
    for (path, text) in files(pattern) {
        let is_test = path
            .with_extension("")
            .iter()
            .any(|name| name == "tests" || name == "fuzz");
        if !is_test {
            code.push((path, unwanted.replace_all(&text, "").into_owned()));
        }
    }
    code
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let imports = imports::Imports::of_the_product();
    let circles = imports.circles();
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn nothing_of_x86_64_is_outside_its_two_folders() {
    let signs = [
        r"iced_x86|is_x86_feature_detected|arch::x86_64|target_arch|x86_[A-Za-z]",
        r"EM_X86_64|R_X86_64|X86_64::|user_regs_struct|user_fpregs_struct",
        // Registers, as names, fields or text.
        r"(?i:\b(r[abcd]x|r[sd]i|r[sb]p|rip|orig_rax|[er]flags|[fg]s_base|[xy]mm\d+|int3)\b)",
        // System calls that newer processors lack.
        r"\bSYS_(open|creat|stat|lstat|access|readlink|pipe|dup2|v?fork|time|poll|select|epoll_wait|arch_prctl)\b",
        r"const \w*PAGE\w*: \w+ = (4096|0x1000|4 << 10)",
    ];
    let sign = Regex::new(&signs.join("|")).unwrap();
    let homes = ["src/arch/x86_64", "src/attach/engine/rewrite/x86_64"].map(Path::new);
    let mut found = BTreeSet::new();
    for (path, code) in product_code("src/**/*.rs") {
        if homes.iter().any(|home| path.starts_with(home)) {
            continue;
        }
        // The module above each of the two folders chooses it.
        let chooses = homes
            .iter()
            .any(|home| path == home.with_file_name("mod.rs"));
        for word in sign.find_iter(&code).map(|word| word.as_str()) {
            if !(chooses && word == "target_arch") {
                found.insert(format!("{}: {word}", path.display()));
            }
        }
    }
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn a_search_for_a_public_type_finds_one() {
    let definition =
        Regex::new(r"(?m)^\s*pub(?:\([^)]*\))? (?:struct|enum|union|trait|type) (\w+)").unwrap();
    let mut homes: BTreeMap<String, Vec<PathBuf>> = BTreeMap::new();
    for (path, code) in product_code("src/**/*.rs") {
        for found in definition.captures_iter(&code) {
            homes
                .entry(found[1].to_owned())
                .or_default()
                .push(path.clone());
        }
    }
    // These are always named with their module.
    let exempt = ["Error", "Args", "Options"];
    homes.retain(|name, files| files.len() > 1 && !exempt.contains(&name.as_str()));
    let shared: Vec<String> = homes
        .iter()
        .map(|(name, files)| format!("{name}: {files:?}"))
        .collect();
    assert!(shared.is_empty(), "{}", shared.join("\n"));
}

/// The architecture must give the folder's path, or its name on a line about a folder above it.
#[test]
fn every_folder_is_described_in_the_architecture_or_by_its_parent() {
    let architecture = &files("ARCHITECTURE.md")[0].1;
    let sources = files("src/*/**/*.rs");
    let mut folders = BTreeSet::new();
    for (path, _) in &sources {
        let below_src = path.strip_prefix("src").unwrap().ancestors().skip(1);
        folders.extend(below_src.filter(|folder| folder.file_name().is_some()));
    }
    folders.retain(|folder| {
        let name = folder.file_name().unwrap().to_str().unwrap();
        let mention = Regex::new(&format!(r"`([\w/]*/)?{name}(/[\w/.]*)?`")).unwrap();
        let top = format!("`{}/", folder.iter().next().unwrap().display());
        let parent = root().join("src").join(folder).with_file_name("mod.rs");
        let parent = std::fs::read_to_string(parent).unwrap_or_default();
        let by_architecture = architecture
            .lines()
            .any(|line| line.contains(&top) && mention.is_match(line));
        let by_parent = parent
            .lines()
            .any(|line| line.starts_with("//!") && mention.is_match(line));
        !by_architecture && !by_parent
    });
    assert!(folders.is_empty(), "{folders:#?}");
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
