//! Which files of `src/` use which, found with regular expressions.
//!
//! A file uses another if it names something that is defined there, in a private `use` or in a path
//! that starts with `crate` or `super`. Re-exports are followed to the definition, and are not uses
//! themselves, so a `mod.rs` that only lists its folder's interface is part of no circle.

use super::product_code;
use regex::Regex;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The segments of a path from the crate's root, such as `["dwarf", "Module"]`.
type ItemPath = Vec<String>;

/// Re-exports that lead further than this go round in a circle themselves.
const MAX_REEXPORTS: usize = 10;

#[derive(Default)]
struct SourceFile {
    path: PathBuf,
    /// The names that it defines.
    items: BTreeSet<String>,
    /// What each name that it imports or re-exports stands for.
    aliases: BTreeMap<String, ItemPath>,
    /// The modules of which it imports or re-exports everything.
    globs: Vec<ItemPath>,
    uses: Vec<ItemPath>,
}

/// The files, by their modules.
pub struct Imports(BTreeMap<ItemPath, SourceFile>);

impl Imports {
    pub fn of_the_product() -> Imports {
        let files = product_code("src/*/**/*.rs");
        let modules: BTreeSet<ItemPath> = files.iter().map(|(path, _)| module_of(path)).collect();
        let declaration = Regex::new(r"(?m)^[ \t]*(pub(?:\([^)]*\))? )?use ([^;]+);").unwrap();
        let inline_path = Regex::new(r"[^\w:$]((?:crate|super)(?:::\w+)+)").unwrap();
        let item = Regex::new(r"\b(?:struct|enum|fn|const|type|trait|static) (\w+)").unwrap();

        let mut imports = Imports(BTreeMap::new());
        for (path, code) in files {
            let module = module_of(&path);
            let mut file = SourceFile {
                path,
                ..SourceFile::default()
            };
            file.items
                .extend(item.captures_iter(&code).map(|found| found[1].to_owned()));
            for found in declaration.captures_iter(&code) {
                let is_reexport = found.get(1).is_some();
                for leaf in leaves(&found[2]) {
                    let (written, alias) = match leaf.split_once(" as ") {
                        Some((written, alias)) => (written, Some(alias.to_owned())),
                        None => (&*leaf, None),
                    };
                    let Some(target) = absolute(written, &module, &modules) else {
                        continue;
                    };
                    let (name, parent) = target.split_last().unwrap();
                    if name == "*" {
                        file.globs.push(parent.to_vec());
                    } else {
                        file.aliases
                            .insert(alias.unwrap_or(name.clone()), target.clone());
                    }
                    if !is_reexport {
                        file.uses.push(target);
                    }
                }
            }
            for found in inline_path.captures_iter(&declaration.replace_all(&code, "")) {
                file.uses.extend(absolute(&found[1], &module, &modules));
            }
            imports.0.insert(module, file);
        }
        imports
    }

    /// Each largest set of files that all reach one another.
    pub fn circles(&self) -> BTreeSet<Vec<&Path>> {
        let mut direct: BTreeMap<&ItemPath, BTreeSet<&ItemPath>> = BTreeMap::new();
        for (module, file) in &self.0 {
            let homes = file.uses.iter().filter_map(|used| self.home_of(used, 0));
            direct.insert(module, homes.filter(|&home| home != module).collect());
        }
        let mut reached: BTreeMap<&ItemPath, BTreeSet<&ItemPath>> = BTreeMap::new();
        for &module in direct.keys() {
            let seen = reached.entry(module).or_default();
            let mut pending = vec![module];
            while let Some(next) = pending.pop() {
                pending.extend(direct[next].iter().filter(|&&used| seen.insert(used)));
            }
        }
        let mut circles = BTreeSet::new();
        for (module, others) in &reached {
            if others.contains(module) {
                let members = others
                    .iter()
                    .filter(|&other| reached[other].contains(module));
                circles.insert(members.map(|&member| &*self.0[member].path).collect());
            }
        }
        circles
    }

    /// The module that defines an item.
    fn home_of(&self, item: &[String], depth: usize) -> Option<&ItemPath> {
        let mut prefixes = (1..=item.len()).rev().map(|length| &item[..length]);
        let (module, file) = prefixes.find_map(|prefix| self.0.get_key_value(prefix))?;
        let rest = &item[module.len()..];
        let Some((name, members)) = rest.split_first() else {
            return Some(module);
        };
        if depth == MAX_REEXPORTS {
            return Some(module);
        }
        if let Some(target) = file.aliases.get(name) {
            return self.home_of(&[target, members].concat(), depth + 1);
        }
        for glob in &file.globs {
            if let Some(home) = self.home_of(&[glob, rest].concat(), depth + 1)
                && self.0[home].items.contains(name)
            {
                return Some(home);
            }
        }
        Some(module)
    }
}

fn module_of(file: &Path) -> ItemPath {
    let path = file.with_extension("");
    let segments = path
        .iter()
        .skip(1)
        .map(|segment| segment.to_str().unwrap().to_owned());
    segments.filter(|segment| segment != "mod").collect()
}

/// `a::b` and `a::c::d` for `a::{b, c::{d}}`.
fn leaves(tree: &str) -> Vec<String> {
    let mut leaves = Vec::new();
    // The prefix of each group that is open.
    let mut prefixes = vec![String::new()];
    for piece in format!("{tree},").split_inclusive(['{', '}', ',']) {
        let (name, delimiter) = piece.split_at(piece.len() - 1);
        let path = format!("{}{}", prefixes.last().unwrap(), name.trim());
        if delimiter == "{" {
            prefixes.push(path);
            continue;
        }
        if !name.trim().is_empty() {
            leaves.push(path.replace("::self", ""));
        }
        if delimiter == "}" {
            prefixes.pop();
        }
    }
    leaves
}

/// A path as it is written in a module. `None` if it leads out of the crate.
fn absolute(written: &str, here: &ItemPath, modules: &BTreeSet<ItemPath>) -> Option<ItemPath> {
    let mut path = here.clone();
    for (position, segment) in written.split("::").enumerate() {
        match segment {
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            "self" => {}
            name => {
                path.push(name.to_owned());
                if position == 0 && !modules.contains(&path) {
                    return None;
                }
            }
        }
    }
    Some(path)
}
