//! How deep a variable is shown.
//!
//! SystemTap's rules hold for C: a variable that is a pointer to a struct is followed, a member that
//! is one is not, and the flat depth opens one level of structs. Whatever stands for its contents,
//! such as a reference, a smart pointer or a container, is followed wherever it is, for a few hops.

use serde::{Deserialize, Serialize};

/// The bounds of the two depths that follow anything. `docs/values.md` states them.
const FLAT_LEVELS: u8 = 1;
const FLAT_HOPS: u8 = 3;
const DEEP_LEVELS: u8 = 6;
const DEEP_HOPS: u8 = 5;

/// A `char **` whose name ends like this is taken to be a vector that ends with a null pointer.
const VECTOR_NAME_ENDINGS: [&str; 3] = ["argv", "envp", "environ"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Depth {
    /// `$$vars`: numbers in hex, and nothing followed.
    Raw,
    /// `$$vars$`
    Flat,
    /// `$$vars$$`
    Deep,
}

/// How much further down a type is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reach {
    /// Levels of structs.
    pub(super) levels: u8,
    /// References, smart pointers and containers.
    hops: u8,
    pub(super) is_deep: bool,
    /// It is the variable itself, and not a part of it.
    pub(super) is_variable: bool,
    /// A pointer to strings is known to point at a vector that ends with a null pointer.
    pub(super) is_vector: bool,
}

impl Reach {
    /// For a variable of this name.
    pub fn of(depth: Depth, name: &str) -> Reach {
        let is_deep = depth == Depth::Deep;
        let name = name.trim_matches('_');
        let is_named_as_vector = name == "av"
            || VECTOR_NAME_ENDINGS
                .iter()
                .any(|ending| name.ends_with(ending));
        Reach {
            levels: if is_deep { DEEP_LEVELS } else { FLAT_LEVELS },
            hops: if is_deep { DEEP_HOPS } else { FLAT_HOPS },
            is_deep,
            is_variable: true,
            is_vector: is_deep || is_named_as_vector,
        }
    }

    /// For a part of the object that costs nothing, such as an item of an array or of a tuple.
    pub(super) fn part(self) -> Reach {
        Reach {
            is_variable: false,
            is_vector: false,
            ..self
        }
    }

    /// For the members of a struct. `None` if the struct lies too deep to be opened.
    pub(super) fn members(self) -> Option<Reach> {
        Some(Reach {
            levels: self.levels.checked_sub(1)?,
            ..self.part()
        })
    }

    /// Only one member of a union is live, so following the others would chase garbage.
    pub(super) fn within_union(self) -> Reach {
        Reach { hops: 0, ..self }
    }

    /// For what a reference refers to. `None` if no hop is left.
    pub(super) fn referent(self) -> Option<Reach> {
        Some(Reach {
            hops: self.hops.checked_sub(1)?,
            ..self
        })
    }

    /// For what a container holds. A struct in it is opened even if the container is itself a member,
    /// but at the flat depth that is granted only once.
    pub(super) fn contents(self) -> Option<Reach> {
        let mut contents = self.referent()?.part();
        if self.hops >= FLAT_HOPS {
            contents.levels = contents.levels.max(1);
        }
        Some(contents)
    }
}
