//! The names that symbols stand for, and matching patterns against them.

use crate::matcher::Glob;
use cpp_demangle::DemangleOptions;

/// Substitutions let a short symbol stand for an enormous name.
const MAX_DEMANGLED_BYTES: usize = 64 << 10;

/// What gcc and LLVM append to the symbols of a function's clones and parts.
const CLONE_SUFFIXES: [&str; 7] = [
    ".constprop",
    ".isra",
    ".part",
    ".cold",
    ".lto_priv",
    ".llvm",
    ".localalias",
];

/// Members of the classes in `std` that mangling abbreviates. Their constructors and destructors
/// are the only functions whose symbols do not spell out their names.
const ABBREVIATED_CLASSES: [&str; 6] = ["_ZNSs", "_ZNSa", "_ZNSb", "_ZNSi", "_ZNSo", "_ZNSd"];

/// Whether a pattern means the function that has this symbol, or of which this symbol is a clone.
pub fn symbol_matches(symbol: &str, pattern: &Glob) -> bool {
    if pattern.rules_out(symbol)
        && !ABBREVIATED_CLASSES
            .iter()
            .any(|start| symbol.starts_with(start))
    {
        return false;
    }
    if linkage_matches(symbol, pattern) {
        return true;
    }
    if is_mangled(symbol) {
        pattern.matches_function(without_clone_suffix(&demangle(symbol)))
    } else {
        pattern.matches_function(without_clone_suffix(symbol))
    }
}

/// Whether a pattern spells this linkage name, or has a parameter list that picks this overload.
pub fn linkage_matches(name: &str, pattern: &Glob) -> bool {
    // Wildcards would find their letters anywhere in a mangled name, so they apply to one only if
    // the pattern is mangled too.
    if (!is_mangled(name) || is_mangled(pattern.as_str())) && pattern.matches(name) {
        return true;
    }
    pattern.as_str().contains('(') && has_signature(name, pattern.as_str())
}

/// Spaces do not count, and outer scopes may be left out.
fn has_signature(name: &str, wanted: &str) -> bool {
    let Some(signature) = demangle_cpp(name, DemangleOptions::new().no_return_type()) else {
        return false;
    };
    signature
        .replace(' ', "")
        .strip_suffix(&wanted.replace(' ', ""))
        .is_some_and(|scope| scope.is_empty() || scope.ends_with("::"))
}

/// `f` for `f.constprop.0`.
pub fn without_clone_suffix(name: &str) -> &str {
    let is_suffix = |&dot: &usize| {
        CLONE_SUFFIXES
            .iter()
            .any(|suffix| name[dot..].starts_with(suffix))
    };
    let first = memchr::memchr_iter(b'.', name.as_bytes()).find(is_suffix);
    &name[..first.unwrap_or(name.len())]
}

/// By the schemes of C++ or of Rust.
pub fn is_mangled(name: &str) -> bool {
    name.starts_with("_Z") || name.starts_with("_R")
}

/// The name with its scope, but with no parameters, return type or hash.
pub fn demangle(symbol: &str) -> String {
    if !is_mangled(symbol) {
        return symbol.to_owned();
    }
    let (base, suffix) = symbol.split_at(without_clone_suffix(symbol).len());
    let name = match rustc_demangle::try_demangle(base) {
        Ok(name) => Some(without_brackets_around_type(format!("{name:#}"))),
        Err(_) => demangle_cpp(base, DemangleOptions::new().no_params().no_return_type()),
    };
    match name {
        Some(name) => name.replace("(anonymous namespace)::", "") + suffix,
        None => symbol.to_owned(),
    }
}

/// Rust's v0 mangling spells a method `<a::Type>::f`, where people write `a::Type::f`. A method of a
/// trait, `<a::Type as Trait>::f`, stays as it is.
fn without_brackets_around_type(name: String) -> String {
    let parts = name
        .strip_prefix('<')
        .and_then(|rest| rest.rsplit_once(">::"));
    match parts {
        Some((owner, method))
            if owner.starts_with(char::is_alphabetic)
                && !owner.contains(" as ")
                && owner.matches('<').count() == owner.matches('>').count() =>
        {
            format!("{owner}::{method}")
        }
        _ => name,
    }
}

fn demangle_cpp(symbol: &str, options: DemangleOptions) -> Option<String> {
    let mut name = BoundedName(String::new());
    cpp_demangle::Symbol::new(symbol)
        .ok()?
        .structured_demangle(&mut name, &options)
        .ok()?;
    Some(name.0)
}

/// Refuses to grow past `MAX_DEMANGLED_BYTES`.
struct BoundedName(String);

impl std::fmt::Write for BoundedName {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_DEMANGLED_BYTES {
            Err(std::fmt::Error)
        } else {
            Ok(())
        }
    }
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
