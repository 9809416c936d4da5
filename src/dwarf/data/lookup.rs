//! Finds types and file-level variables by name. The nearest unit is tried first, and the others only if that fails.

use super::locations::{Frame, Location};
use super::scopes::Declared;
use super::term::Term;
use super::types::{TypeDie, keyword, scope_of};
use crate::base::parallel;
use crate::dwarf::{Die, Module};
use crate::matcher::Glob;
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;

/// The types and variables outside functions in one unit, by their unqualified names.
#[derive(Default)]
struct Index {
    named: FxHashMap<Cow<'static, str>, Vec<Die>>,
    /// The roots of the partial units that it imports.
    imports: Vec<Die>,
}

impl Index {
    fn read(root: Die) -> Index {
        let (mut index, mut scopes) = (Index::default(), vec![root]);
        while let Some(scope) = scopes.pop() {
            for child in scope.children() {
                let tag = child.tag();
                let is_record = keyword(tag).is_some() && tag != gimli::DW_TAG_enumeration_type;
                if is_record || matches!(tag, gimli::DW_TAG_namespace | gimli::DW_TAG_module) {
                    scopes.push(child);
                }
                if tag == gimli::DW_TAG_imported_unit {
                    index.imports.extend(child.follow(gimli::DW_AT_import));
                } else if (is_type(child) || tag == gimli::DW_TAG_variable)
                    && let Some(name) = child.name()
                {
                    index.named.entry(name).or_default().push(child);
                }
            }
        }
        index
    }
}

fn is_type(die: Die) -> bool {
    keyword(die.tag()).is_some()
        || matches!(die.tag(), gimli::DW_TAG_typedef | gimli::DW_TAG_base_type)
}

#[derive(Default)]
pub struct Names {
    /// By the unit's root.
    units: FxHashMap<Die, Index>,
    definitions: FxHashMap<TypeDie, TypeDie>,
}

impl Names {
    /// The type under typedefs and qualifiers, with its members, if any unit has those.
    pub fn complete(&mut self, module: &Module, ty: TypeDie) -> Option<TypeDie> {
        let ty = ty.peeled()?;
        if !ty.is_declaration() {
            return Some(ty);
        }
        if let Some(&known) = self.definitions.get(&ty) {
            return Some(known);
        }
        let scope = ty.scope();
        let defines = |die: Die| {
            keyword(die.tag()).is_some()
                && !TypeDie::new(die).is_declaration()
                && scope_of(die) == scope
        };
        let found = self
            .find(module, Some(ty.die), &ty.name(), defines)
            .map_or(ty, TypeDie::new);
        self.definitions.insert(ty, found);
        Some(found)
    }

    /// `text` is as in the source: `struct stat`, `size_t`, `ns::Thing`, `unsigned long`.
    pub fn type_named(
        &mut self,
        module: &Module,
        near: Option<Die>,
        text: &str,
    ) -> Option<TypeDie> {
        let tagged = text
            .trim()
            .split_once(' ')
            .filter(|(word, _)| ["struct", "class", "union", "enum"].contains(word));
        let (scope, name) = split_scope(tagged.map_or(text, |(_, name)| name).trim());
        let fits = |die: Die| {
            let is_right_kind = if tagged.is_some() {
                keyword(die.tag()).is_some()
            } else {
                is_type(die)
            };
            is_right_kind && !TypeDie::new(die).is_declaration() && is_in(die, scope)
        };
        let found = spellings(name)
            .into_iter()
            .find_map(|name| self.find(module, near, &name, fits));
        found.map(TypeDie::new)
    }

    /// `file` is a pattern for the source file of the variable's unit.
    pub fn variable(
        &mut self,
        frame: &Frame,
        near: Option<Die>,
        text: &str,
        file: Option<&str>,
    ) -> Option<(TypeDie, Location)> {
        let ((scope, name), file) = (split_scope(text), file.map(Glob::new));
        let fits = |die: Die| {
            let in_file = |file: &Glob| die.origins().any(|die| file.matches_path(&unit_path(die)));
            die.tag() == gimli::DW_TAG_variable
                && is_in(die, scope)
                && file.as_ref().is_none_or(in_file)
        };
        let locate =
            |die| Declared::new(die).map(|variable| (variable.ty, variable.location(frame)));
        let is_located =
            |die| locate(die).is_some_and(|(_, location)| location != Location::Absent);
        if let Some(defined) =
            self.find(frame.module, near, name, |die| fits(die) && is_located(die))
        {
            return locate(defined);
        }
        // A library's variable that the program uses, such as `optind`, is copied into the program.
        let declared = self.find(frame.module, near, name, fits)?;
        let symbol = frame
            .module
            .symbol_named(name)
            .filter(|symbol| !symbol.is_function && symbol.addr.0 != 0);
        Some((
            TypeDie::of(declared)?,
            symbol.map_or(Location::Absent, |symbol| {
                Location::Memory(Term::module(symbol.addr))
            }),
        ))
    }

    fn find(
        &mut self,
        module: &Module,
        near: Option<Die>,
        name: &str,
        fits: impl Fn(Die) -> bool,
    ) -> Option<Die> {
        let first_in = |index: &Index| {
            index
                .named
                .get(name)?
                .iter()
                .copied()
                .find(|&die| fits(die))
        };
        let mut nearby: Vec<Die> = near
            .iter()
            .flat_map(|die| die.origins())
            .map(|die| die.unit.root())
            .collect();
        let mut seen = FxHashSet::default();
        while let Some(root) = nearby.pop() {
            let index = self.units.entry(root).or_insert_with(|| Index::read(root));
            if let Some(found) = first_in(index) {
                return Some(found);
            }
            nearby.extend(index.imports.iter().filter(|&&import| seen.insert(import)));
        }
        let roots: Vec<Die> = module.units().into_iter().map(|unit| unit.root()).collect();
        let unread: Vec<Die> = roots
            .iter()
            .copied()
            .filter(|root| !self.units.contains_key(root))
            .collect();
        self.units
            .extend(parallel::map(&unread, 8, |&root| (root, Index::read(root))));
        roots.iter().find_map(|root| first_in(&self.units[root]))
    }
}

/// Splits at the last `::` that is outside template arguments.
fn split_scope(text: &str) -> (Option<&str>, &str) {
    match text[..text.find('<').unwrap_or(text.len())].rfind("::") {
        Some(at) => (Some(&text[..at]), &text[at + 2..]),
        None => (None, text),
    }
}

/// Whole components of the scope must match, from the inside out.
fn is_in(die: Die, scope: Option<&str>) -> bool {
    scope.is_none_or(|scope| {
        scope_of(die)
            .strip_suffix(scope)
            .is_some_and(|outer| outer.is_empty() || outer.ends_with("::"))
    })
}

fn unit_path(die: Die) -> String {
    let root = die.unit.root();
    let name = root.name().unwrap_or_default();
    match root.string(gimli::DW_AT_comp_dir) {
        Some(folder) if !name.starts_with('/') => format!("{folder}/{name}"),
        _ => name.into_owned(),
    }
}

/// gcc calls an `unsigned long` a `long unsigned int`.
fn spellings(name: &str) -> Vec<String> {
    let mut words: Vec<&str> = name.split_whitespace().collect();
    if words.is_empty()
        || !words
            .iter()
            .all(|word| ["unsigned", "long", "short"].contains(word))
    {
        return vec![name.to_owned()];
    }
    words.sort_by_key(|&word| word == "unsigned");
    vec![words.join(" ") + " int", name.to_owned()]
}
