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

/// Where a function is declared.
#[derive(Default)]
pub struct Declaration {
    pub file: Option<&'static Arc<SourceFile>>,
    pub line: u32,
    pub column: u32,
}

impl Declaration {
    /// Here and below, `language` is that of the unit with the code, as dwz's partial units state
    /// none.
    pub fn of_die(die: Die, language: Option<DwLang>) -> Declaration {
        let stated = Declaration::stated_by(die);
        // gcc gives a lambda's place only on its closure type.
        if stated.line == 0
            && is_nested(die, language)
            && let Some(closure) = die.origins().last().and_then(Die::parent)
        {
            return Declaration::stated_by(closure);
        }
        stated
    }

    /// An entry leaves out whatever its origin has already.
    fn stated_by(die: Die) -> Declaration {
        let (mut file, mut line, mut column) = (None, None, None);
        for origin in die.origins() {
            let [own_file, own_line, own_column] = origin.attrs([
                gimli::DW_AT_decl_file,
                gimli::DW_AT_decl_line,
                gimli::DW_AT_decl_column,
            ]);
            file = file.or_else(|| origin.unit.file(own_file?.udata_value()?));
            line = line.or_else(|| own_line?.udata_value());
            column = column.or_else(|| own_column?.udata_value());
            if file.is_some() && line.is_some() && column.is_some() {
                break;
            }
        }
        Declaration {
            file,
            line: line.unwrap_or(0) as u32,
            column: column.unwrap_or(0) as u32,
        }
    }
}

/// Whether a function lies within the lines of another, as a lambda does.
pub fn is_nested(die: Die, language: Option<DwLang>) -> bool {
    let declared = die.origins().last().unwrap_or(die);
    has_scopes(language) && scopes_around(declared).any(|it| it.tag() == gimli::DW_TAG_subprogram)
}

/// What a function is called.
pub struct FunctionName {
    /// With its scope.
    pub full: String,
    pub linkage: Option<Cow<'static, str>>,
}

impl FunctionName {
    pub fn of_die(die: Die, language: Option<DwLang>) -> FunctionName {
        let linkage = linkage_name(die);
        let mut prefix = String::new();
        if has_scopes(language) {
            prefix = scope_prefix(die.origins().last().unwrap_or(die));
        }
        FunctionName {
            full: full_name(die, linkage.as_deref(), prefix, language),
            linkage,
        }
    }

    pub fn of_symbol(symbol: &'static str) -> FunctionName {
        FunctionName {
            full: demangle(symbol),
            linkage: is_mangled(symbol).then_some(symbol.into()),
        }
    }

    pub fn matches(&self, pattern: &Glob) -> bool {
        pattern.matches_function(&self.full)
            || self
                .linkage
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

/// The name that a function or a variable has in the symbol table.
pub fn symbol_name(die: Die) -> Option<Cow<'static, str>> {
    linkage_name(die).or_else(|| die.name())
}

fn linkage_name(die: Die) -> Option<Cow<'static, str>> {
    die.origins().find_map(|die| {
        die.string(gimli::DW_AT_linkage_name)
            .or_else(|| die.string(gimli::DW_AT_MIPS_linkage_name))
    })
}

/// Under LTO, gcc labels a unit of mixed languages with the richest of them.
fn has_scopes(language: Option<DwLang>) -> bool {
    language.is_none_or(|language| !FLAT_LANGUAGES.contains(&language))
}

/// Innermost first.
fn scopes_around(declared: Die) -> impl Iterator<Item = Die> {
    let parent = |die: &Die| die.origins().last()?.parent();
    std::iter::successors(declared.parent(), parent).take(MAX_SCOPES)
}

/// The names of the scopes around a declaration, each followed by `::`. Anonymous namespaces are
/// left out, as the programmer leaves them out.
fn scope_prefix(declared: Die) -> String {
    let mut prefix = String::new();
    for outer in scopes_around(declared) {
        let own_name = || {
            outer
                .name()
                .or_else(|| outer.follow(gimli::DW_AT_signature)?.name())
        };
        let name = match outer.tag() {
            gimli::DW_TAG_namespace | gimli::DW_TAG_module | gimli::DW_TAG_subprogram => own_name(),
            gimli::DW_TAG_structure_type
            | gimli::DW_TAG_class_type
            | gimli::DW_TAG_union_type
            | gimli::DW_TAG_enumeration_type => match own_name() {
                None if is_call_operator(declared) => Some("{lambda}".into()),
                name => name,
            },
            _ => None,
        };
        if let Some(name) = name {
            prefix = [&name, "::", &prefix].concat();
        }
    }
    prefix
}

fn is_call_operator(function: Die) -> bool {
    function
        .name()
        .is_some_and(|name| name.starts_with("operator()"))
}
