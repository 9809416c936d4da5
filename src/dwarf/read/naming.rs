//! What functions are called, and where they are declared.

use crate::dwarf::{Die, SourceFile};
use crate::matcher::Glob;
use gimli::{AttributeValue, DwAt};
use std::{borrow::Cow, sync::Arc};

const MAX_SCOPES: usize = 64;

/// Substitutions let a short symbol stand for an enormous name.
const MAX_DEMANGLED: usize = 64 << 10;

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

impl Declaration {
    /// `language` is that of the unit with the code, as dwz's partial units state none.
    pub fn of_die(die: Die, language: Option<gimli::DwLang>) -> Declaration {
        let linkage_name = linkage_name(die);
        let declared = die.origins().last().unwrap_or(die);
        let (scope, is_nested) = if has_scopes(language) {
            scope_of(declared)
        } else {
            Default::default()
        };
        let demangled = || linkage_name.as_deref().map(demangle);
        let name = match die.name() {
            // Rust's entries say `{impl#3}` where its symbols name the type.
            Some(bare) if language == Some(gimli::DW_LANG_Rust) => {
                demangled().unwrap_or_else(|| scope + &bare)
            }
            // With line tables alone, clang leaves out the scopes.
            Some(bare)
                if scope.is_empty()
                    && linkage_name
                        .as_ref()
                        .is_some_and(|name| name.starts_with("_ZN")) =>
            {
                demangled().unwrap_or(bare.into_owned())
            }
            Some(bare) => scope + &bare,
            None => demangled().unwrap_or_default(),
        };
        // gcc gives a lambda's place only on its closure type.
        let placed = if is_nested && die.holder(gimli::DW_AT_decl_line).is_none() {
            declared.parent().unwrap_or(die)
        } else {
            die
        };
        let number = |name| {
            placed
                .origins()
                .find_map(|origin| origin.number(name))
                .unwrap_or(0) as u32
        };
        let file = placed
            .origins()
            .find_map(|origin| file_of(origin, gimli::DW_AT_decl_file));
        Declaration {
            name,
            linkage_name,
            file,
            line: number(gimli::DW_AT_decl_line),
            column: number(gimli::DW_AT_decl_column),
            is_nested,
        }
    }

    pub fn of_symbol(symbol: &'static str) -> Declaration {
        let linkage_name = is_mangled(symbol).then_some(symbol.into());
        Declaration {
            name: demangle(symbol),
            linkage_name,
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

/// A quick test that spares most entries the search for their scope. It errs only towards `true`.
pub fn may_match(die: Die, language: Option<gimli::DwLang>, patterns: &[Glob]) -> bool {
    let Some(bare) = die.name() else { return true };
    let by_name = |pattern: &Glob| {
        let needs_scope = pattern.is_scoped() || pattern.as_str().contains(['(', '{']);
        needs_scope && !pattern.rules_out(&bare) || pattern.matches_function(&bare)
    };
    // Where there are scopes a linkage name is mangled, and only a pattern that is mangled too can match it.
    let needs_linkage =
        !has_scopes(language) || patterns.iter().any(|pattern| is_mangled(pattern.as_str()));
    let by_linkage = |name: Cow<str>| {
        patterns
            .iter()
            .any(|pattern| linkage_matches(&name, pattern))
    };
    patterns.iter().any(by_name) || needs_linkage && linkage_name(die).is_some_and(by_linkage)
}

/// Whether a pattern means the function that has this symbol, or of which this symbol is a clone.
pub fn symbol_matches(symbol: &str, pattern: &Glob) -> bool {
    // Mangling spells out every name but those of the constructors and destructors of a few classes in `std`.
    if pattern.rules_out(symbol)
        && !["_ZNSs", "_ZNSa", "_ZNSb", "_ZNSi", "_ZNSo", "_ZNSd"]
            .iter()
            .any(|it| symbol.starts_with(it))
    {
        return false;
    }
    let plain = if is_mangled(symbol) {
        Cow::Owned(demangle(symbol))
    } else {
        symbol.into()
    };
    linkage_matches(symbol, pattern) || pattern.matches_function(without_clone_suffix(&plain))
}

/// Wildcards would find their letters anywhere in a mangled name, so they apply only if the pattern is mangled too.
/// A pattern with a parameter list picks one overload.
fn linkage_matches(name: &str, pattern: &Glob) -> bool {
    let without_spaces = |text: &str| text.replace(' ', "");
    let is_signature = || {
        let signature = without_spaces(&demangle_cpp(
            name,
            cpp_demangle::DemangleOptions::new().no_return_type(),
        )?);
        Some(
            signature
                .strip_suffix(&without_spaces(pattern.as_str()))
                .is_some_and(|scope| scope.is_empty() || scope.ends_with("::")),
        )
    };
    (!is_mangled(name) || is_mangled(pattern.as_str())) && pattern.matches(name)
        || pattern.as_str().contains('(') && is_signature() == Some(true)
}

pub fn without_clone_suffix(name: &str) -> &str {
    let suffixes = [
        ".constprop",
        ".isra",
        ".part",
        ".cold",
        ".lto_priv",
        ".llvm",
        ".localalias",
    ];
    &name[..suffixes
        .iter()
        .filter_map(|suffix| name.find(suffix))
        .min()
        .unwrap_or(name.len())]
}

fn is_mangled(name: &str) -> bool {
    name.starts_with("_Z") || name.starts_with("_R")
}

/// With its scope, but with no parameters, return type or hash.
pub fn demangle(symbol: &str) -> String {
    if !is_mangled(symbol) {
        return symbol.to_owned();
    }
    let (base, suffix) = symbol.split_at(without_clone_suffix(symbol).len());
    let rust = rustc_demangle::try_demangle(base)
        .ok()
        .map(|name| format!("{name:#}"));
    let options = cpp_demangle::DemangleOptions::new()
        .no_params()
        .no_return_type();
    rust.or_else(|| demangle_cpp(base, options)).map_or_else(
        || symbol.to_owned(),
        |name| name.replace("(anonymous namespace)::", "") + suffix,
    )
}

fn demangle_cpp(symbol: &str, options: cpp_demangle::DemangleOptions) -> Option<String> {
    struct Bounded(String);
    impl std::fmt::Write for Bounded {
        fn write_str(&mut self, text: &str) -> std::fmt::Result {
            self.0.push_str(text);
            if self.0.len() > MAX_DEMANGLED {
                Err(std::fmt::Error)
            } else {
                Ok(())
            }
        }
    }
    let mut name = Bounded(String::new());
    cpp_demangle::Symbol::new(symbol)
        .ok()?
        .structured_demangle(&mut name, &options)
        .ok()?;
    Some(name.0)
}

pub fn linkage_name(die: Die) -> Option<Cow<'static, str>> {
    die.origins().find_map(|die| {
        die.string(gimli::DW_AT_linkage_name)
            .or_else(|| die.string(gimli::DW_AT_MIPS_linkage_name))
    })
}

pub fn file_of(die: Die, attribute: DwAt) -> Option<&'static Arc<SourceFile>> {
    let AttributeValue::FileIndex(index) = die.value(attribute)? else {
        return None;
    };
    die.unit.file(index)
}

/// Under LTO, gcc labels a unit of mixed languages with the richest of them.
fn has_scopes(language: Option<gimli::DwLang>) -> bool {
    use gimli::{
        DW_LANG_C, DW_LANG_C11, DW_LANG_C17, DW_LANG_C89, DW_LANG_C99, DW_LANG_Go,
        DW_LANG_Mips_Assembler,
    };
    let flat = [
        DW_LANG_C,
        DW_LANG_C89,
        DW_LANG_C99,
        DW_LANG_C11,
        DW_LANG_C17,
        DW_LANG_Go,
        DW_LANG_Mips_Assembler,
    ];
    language.is_none_or(|language| !flat.contains(&language))
}

/// The scopes around a declaration, each followed by `::`, and whether a function is among them. Anonymous namespaces
/// are left out, as the programmer leaves them out.
fn scope_of(declared: Die) -> (String, bool) {
    let (mut scope, mut is_nested) = (String::new(), false);
    let parent = |die: &Die| die.origins().last()?.parent();
    for outer in std::iter::successors(declared.parent(), parent).take(MAX_SCOPES) {
        let name = || {
            outer
                .name()
                .or_else(|| outer.follow(gimli::DW_AT_signature)?.name())
        };
        let name = match outer.tag() {
            gimli::DW_TAG_namespace | gimli::DW_TAG_module => name(),
            gimli::DW_TAG_structure_type
            | gimli::DW_TAG_class_type
            | gimli::DW_TAG_union_type
            | gimli::DW_TAG_enumeration_type => name().or_else(|| {
                declared
                    .name()?
                    .starts_with("operator()")
                    .then_some("{lambda}".into())
            }),
            gimli::DW_TAG_subprogram => {
                is_nested = true;
                name()
            }
            _ => None,
        };
        if let Some(name) = name {
            scope = [&name, "::", &scope].concat();
        }
    }
    (scope, is_nested)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_lose_parameters_and_hashes_but_keep_clone_suffixes() {
        assert_eq!(demangle("_ZN2ns1K3getEi.cold"), "ns::K::get.cold");
        assert_eq!(
            demangle("_ZN4prog5parse17h0123456789abcdefE"),
            "prog::parse"
        );
        assert_eq!(demangle("_Zjunk"), "_Zjunk");
    }

    #[test]
    fn wildcards_do_not_see_into_mangled_names() {
        let matches = |pattern| symbol_matches("_ZN2ns1K3getEPKc", &Glob::new(pattern));
        assert!(matches("get") && matches("_ZN2ns*") && matches("K::get(char const *)"));
        assert!(!matches("*ns*") && !matches("get(int)"));
    }
}
