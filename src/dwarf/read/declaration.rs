//! What functions are called, and where they are declared.

use super::die::Die;
use crate::dwarf::elf::demangle::{demangle, is_mangled, linkage_matches};
use crate::dwarf::find::source_file::SourceFile;
use crate::matcher::Glob;
use gimli::DwLang;
use std::{borrow::Cow, sync::Arc};

/// Real names have a few scopes; the chain of parents in damaged entries can loop.
const MAX_SCOPES: usize = 64;

/// The languages whose functions lie in no namespace or class.
const FLAT_LANGUAGES: [DwLang; 7] = [
    gimli::DW_LANG_C,
    gimli::DW_LANG_C89,
    gimli::DW_LANG_C99,
    gimli::DW_LANG_C11,
    gimli::DW_LANG_C17,
    gimli::DW_LANG_Go,
    gimli::DW_LANG_Mips_Assembler,
];

/// A function in the source, which all its instances share.
pub struct Declaration {
    /// With its scope.
    pub name: String,
    pub linkage_name: Option<Cow<'static, str>>,
    pub file: Option<&'static Arc<SourceFile>>,
    pub line: u32,
    pub column: u32,
    /// It lies within the lines of another function, as a lambda does.
    pub is_nested: bool,
}

/// The scopes around a declaration.
#[derive(Default)]
struct Enclosure {
    /// Each is followed by `::`.
    prefix: String,
    has_function: bool,
}

impl Declaration {
    /// `language` is that of the unit with the code, as dwz's partial units state none.
    pub fn of_die(die: Die, language: Option<DwLang>) -> Declaration {
        let linkage_name = linkage_name(die);
        let declared = die.origins().last().unwrap_or(die);
        let enclosure = if has_scopes(language) {
            enclosure_of(declared)
        } else {
            Enclosure::default()
        };
        // gcc gives a lambda's place only on its closure type.
        let placed = if enclosure.has_function && die.holder(gimli::DW_AT_decl_line).is_none() {
            declared.parent().unwrap_or(die)
        } else {
            die
        };
        let number = |name| {
            placed
                .origins()
                .find_map(|origin| origin.number(name))
                .unwrap_or(0)
        };
        Declaration {
            name: full_name(die, linkage_name.as_deref(), enclosure.prefix, language),
            linkage_name,
            file: placed
                .origins()
                .find_map(|origin| origin.source_file(gimli::DW_AT_decl_file)),
            line: number(gimli::DW_AT_decl_line) as u32,
            column: number(gimli::DW_AT_decl_column) as u32,
            is_nested: enclosure.has_function,
        }
    }

    pub fn of_symbol(symbol: &'static str) -> Declaration {
        Declaration {
            name: demangle(symbol),
            linkage_name: if is_mangled(symbol) {
                Some(symbol.into())
            } else {
                None
            },
            file: None,
            line: 0,
            column: 0,
            is_nested: false,
        }
    }

    pub fn matches(&self, pattern: &Glob) -> bool {
        pattern.matches_function(&self.name)
            || self
                .linkage_name
                .as_ref()
                .is_some_and(|name| linkage_matches(name, pattern))
    }
}

fn full_name(
    die: Die,
    linkage_name: Option<&str>,
    prefix: String,
    language: Option<DwLang>,
) -> String {
    let Some(bare) = die.name() else {
        return linkage_name.map(demangle).unwrap_or_default();
    };
    match linkage_name {
        // Rust's entries say `{impl#3}` where its symbols name the type.
        Some(symbol) if language == Some(gimli::DW_LANG_Rust) => demangle(symbol),
        // With line tables alone, clang leaves out the scopes.
        Some(symbol) if prefix.is_empty() && symbol.starts_with("_ZN") => demangle(symbol),
        _ => prefix + &bare,
    }
}

/// A quick test that spares most entries the search for their scope. It errs only towards `true`.
pub fn may_match(die: Die, language: Option<DwLang>, patterns: &[Glob]) -> bool {
    let Some(bare) = die.name() else {
        return true;
    };
    for pattern in patterns {
        let needs_scope = pattern.is_scoped() || pattern.as_str().contains(['(', '{']);
        if needs_scope && !pattern.rules_out(&bare) || pattern.matches_function(&bare) {
            return true;
        }
    }
    // Where there are scopes a linkage name is mangled, and only a mangled pattern can match it.
    if has_scopes(language) && !patterns.iter().any(|pattern| is_mangled(pattern.as_str())) {
        return false;
    }
    linkage_name(die).is_some_and(|name| {
        patterns
            .iter()
            .any(|pattern| linkage_matches(&name, pattern))
    })
}

pub fn linkage_name(die: Die) -> Option<Cow<'static, str>> {
    die.origins().find_map(|die| {
        die.string(gimli::DW_AT_linkage_name)
            .or_else(|| die.string(gimli::DW_AT_MIPS_linkage_name))
    })
}

/// Under LTO, gcc labels a unit of mixed languages with the richest of them.
fn has_scopes(language: Option<DwLang>) -> bool {
    language.is_none_or(|language| !FLAT_LANGUAGES.contains(&language))
}

/// Anonymous namespaces are left out, as the programmer leaves them out.
fn enclosure_of(declared: Die) -> Enclosure {
    let mut enclosure = Enclosure::default();
    let parent = |die: &Die| die.origins().last()?.parent();
    for outer in std::iter::successors(declared.parent(), parent).take(MAX_SCOPES) {
        let own_name = || {
            outer
                .name()
                .or_else(|| outer.follow(gimli::DW_AT_signature)?.name())
        };
        let name = match outer.tag() {
            gimli::DW_TAG_namespace | gimli::DW_TAG_module => own_name(),
            gimli::DW_TAG_structure_type
            | gimli::DW_TAG_class_type
            | gimli::DW_TAG_union_type
            | gimli::DW_TAG_enumeration_type => match own_name() {
                None if is_call_operator(declared) => Some("{lambda}".into()),
                name => name,
            },
            gimli::DW_TAG_subprogram => {
                enclosure.has_function = true;
                own_name()
            }
            _ => None,
        };
        if let Some(name) = name {
            enclosure.prefix = [&name, "::", &enclosure.prefix].concat();
        }
    }
    enclosure
}

fn is_call_operator(function: Die) -> bool {
    function
        .name()
        .is_some_and(|name| name.starts_with("operator()"))
}
