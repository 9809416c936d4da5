//! The source language of an entry, and the compiler that wrote it.

use crate::dwarf::Die;
use std::borrow::Cow;

/// A language that is not listed is treated as C.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    C,
    Cpp,
    Rust,
    Go,
    Fortran,
}

impl Language {
    /// Under LTO a function's own unit is an artificial one, so the unit of its origin counts.
    pub fn of(die: Die) -> Language {
        let Some(code) = die.origins().filter_map(|die| die.unit.language()).last() else {
            return Language::C;
        };
        match code {
            gimli::DW_LANG_C_plus_plus
            | gimli::DW_LANG_C_plus_plus_03
            | gimli::DW_LANG_C_plus_plus_11
            | gimli::DW_LANG_C_plus_plus_14
            | gimli::DW_LANG_C_plus_plus_17
            | gimli::DW_LANG_C_plus_plus_20 => Language::Cpp,
            gimli::DW_LANG_Rust => Language::Rust,
            gimli::DW_LANG_Go => Language::Go,
            gimli::DW_LANG_Fortran77
            | gimli::DW_LANG_Fortran90
            | gimli::DW_LANG_Fortran95
            | gimli::DW_LANG_Fortran03
            | gimli::DW_LANG_Fortran08
            | gimli::DW_LANG_Fortran18 => Language::Fortran,
            _ => Language::C,
        }
    }

    /// The lower bound of an array that states none.
    pub(super) fn first_index(self) -> u64 {
        if self == Language::Fortran { 1 } else { 0 }
    }
}

/// What the compiler says of itself: its name, its version and, for gcc and Go, its flags.
pub struct Producer(Cow<'static, str>);

impl Producer {
    /// That of the unit which first declares the entry, as for its language.
    pub fn of(die: Die) -> Producer {
        let producers = die
            .origins()
            .filter_map(|die| die.unit.root().string(gimli::DW_AT_producer));
        Producer(producers.last().unwrap_or_default())
    }

    pub fn is_gcc(&self) -> bool {
        self.0.starts_with("GNU ")
    }

    pub fn has_flag(&self, flag: &str) -> bool {
        self.0.split([' ', ';']).any(|word| word == flag)
    }
}
