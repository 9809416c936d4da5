//! The printed forms of recent values.
//!
//! From one line to the next most variables stay as they are, and decoding and printing a structure
//! costs far more than comparing its captured words with those seen before.

use super::capture::Captured;
use super::types::{TypeId, Types};
use super::variable::{Recipe, Variable};
use rustc_hash::FxHasher;
use std::cell::Cell;
use std::fmt::Write;
use std::hash::{Hash, Hasher};

/// Enough for the variables of a deep loop nest, and few enough to stay in the processor's cache.
const PLACES: usize = 256;
/// With `PLACES`, this bounds the captured words that are kept to 1 MiB.
const MAX_KEPT_WORDS: usize = 512;

/// It must always be used with the same `Types`.
#[derive(Default)]
pub struct ValueTexts {
    /// A value has one place, given by its hash, where it replaces the one before.
    places: Vec<KnownText>,
    /// What `join` gave last.
    line: String,
}

#[derive(Default)]
struct KnownText {
    /// `None` if the text must not be used again.
    variable: Option<(TypeId, Recipe)>,
    words: Vec<u64>,
    text: String,
}

impl ValueTexts {
    /// `$$vars` and its kin: `name=value`, joined by spaces.
    pub fn join(&mut self, variables: &[Variable], types: &Types, captured: &dyn Captured) -> &str {
        let mut line = std::mem::take(&mut self.line);
        line.clear();
        for variable in variables {
            if !line.is_empty() {
                line.push(' ');
            }
            line.push_str(&variable.name);
            line.push('=');
            line.push_str(self.text(variable, types, captured));
        }
        self.line = line;
        &self.line
    }

    fn text(&mut self, variable: &Variable, types: &Types, captured: &dyn Captured) -> &str {
        if self.places.is_empty() {
            self.places.resize_with(PLACES, KnownText::default);
        }
        let words = variable.slot().map_or(&[][..], |slot| captured.slot(slot));
        let mut hasher = FxHasher::default();
        (variable.ty, words).hash(&mut hasher);
        let known = &mut self.places[hasher.finish() as usize % PLACES];

        let is_like_variable = known.variable.as_ref().is_some_and(|(ty, recipe)| {
            *ty == variable.ty
                && recipe.source == variable.recipe.source
                && recipe.leaves == variable.recipe.leaves
        });
        if is_like_variable && known.words == words {
            return &known.text;
        }

        let watched = WatchedCapture {
            captured,
            needed_more: Cell::new(false),
        };
        known.text.clear();
        // Writing to a string cannot fail.
        let _ = write!(known.text, "{}", variable.value(types, &watched));
        known.words.clear();
        if watched.needed_more.get() || words.len() > MAX_KEPT_WORDS {
            known.variable = None;
            return &known.text;
        }
        known.words.extend_from_slice(words);
        if !is_like_variable {
            known.variable = Some((variable.ty, variable.recipe.clone()));
        }
        &known.text
    }
}

/// Notes whether a value rests on more than the variable's own slot.
struct WatchedCapture<'a> {
    captured: &'a dyn Captured,
    needed_more: Cell<bool>,
}

impl Captured for WatchedCapture<'_> {
    fn slot(&self, index: usize) -> &[u64] {
        self.captured.slot(index)
    }

    fn entry_slot(&self) -> Option<&[u64]> {
        self.needed_more.set(true);
        self.captured.entry_slot()
    }

    fn symbol(&self, addr: u64) -> Option<(&str, u64)> {
        self.needed_more.set(true);
        self.captured.symbol(addr)
    }
}
