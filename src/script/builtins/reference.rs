//! Generates the reference page from the tables, and keeps the tables honest.

use super::{Builtin, BuiltinNeeds, TABLES, all, d};
use crate::script::value::ScriptType;
use std::path::Path;

const INTRODUCTION: &str = "\
# Built-in functions

This page is generated from the tables in `src/script/builtins/`; see [Adding a built-in](adding-a-builtin.md).
`print`, `printf` and their kin, and the operators that start with `@`, are in [Scripts](scripts.md).

The last column says what a call asks of the engine:

| Cost | Meaning |
|---|---|
| time | The clock is read at every hit. |
| capture | The engine copies the value as the thread passes. If the address depends on the script's state, the thread stops. |
| stop | The thread waits while the handler runs. |
| kernel | The kernel copies the value when a [probe of the kernel](kernel.md) fires. |
";

const D_INTRODUCTION: &str = "\
# D's variables, actions and subroutines

This page is generated from the tables in `src/script/builtins/d/`; see
[Adding a built-in](adding-a-builtin.md). What takes a format, an aggregation or a value of any type
is in [D programs](dtrace.md). The costs are those of the [built-in functions](builtins.md).
";

fn page(introduction: &str, tables: &[(&str, &[Builtin])]) -> String {
    let mut page = introduction.to_owned();
    for (heading, table) in tables {
        page += &format!("\n## {heading}\n\n| Function | What it does | Cost |\n|---|---|---|\n");
        for builtin in *table {
            let cost = match builtin.needs {
                BuiltinNeeds::Nothing
                | BuiltinNeeds::NoEffect
                | BuiltinNeeds::SameAsFirstArgument
                | BuiltinNeeds::Credentials
                | BuiltinNeeds::CommandLine => "",
                BuiltinNeeds::Processor => "stop",
                BuiltinNeeds::Kernel(_) => "kernel",
                BuiltinNeeds::Clock | BuiltinNeeds::Order => "time",
                BuiltinNeeds::Capture(_) => "capture",
                BuiltinNeeds::Stop(_) => "stop",
            };
            page += &format!("| `{}` | {} | {cost} |\n", builtin.signature, builtin.doc);
        }
    }
    page
}

fn project(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[test]
fn the_pages_are_current() {
    for (name, page) in [
        ("docs/builtins.md", page(INTRODUCTION, &TABLES)),
        ("docs/d-builtins.md", page(D_INTRODUCTION, &d::TABLES)),
    ] {
        let path = project(name);
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(&path, &page).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == page,
            "run this test again with UPDATE_DOCS=1"
        );
    }
}

#[test]
fn signatures_are_typed_and_distinct() {
    let mut seen = std::collections::HashSet::new();
    for builtin in all() {
        assert!(
            builtin.parameters().all(|ty| ty != ScriptType::Void),
            "{}",
            builtin.signature
        );
        assert!(
            seen.insert((builtin.name(), builtin.parameters().count())),
            "{}",
            builtin.signature
        );
    }
}

#[test]
fn each_is_called_by_a_test_script() {
    let scripts = glob::glob(&format!(
        "{}/*/*.stp",
        glob::Pattern::escape(project("tests/scripts").to_str().unwrap())
    ));
    let text: String = scripts
        .unwrap()
        .map(|path| std::fs::read_to_string(path.unwrap()).unwrap())
        .collect();
    let words: std::collections::HashSet<&str> = text
        .split_inclusive(|c: char| !c.is_alphanumeric() && c != '_')
        .collect();
    let untested: Vec<_> = all()
        .map(|builtin| builtin.name())
        .filter(|name| !words.contains(&*format!("{name}(")))
        .collect();
    assert!(
        untested.is_empty(),
        "no script in tests/scripts calls {untested:?}"
    );
}
