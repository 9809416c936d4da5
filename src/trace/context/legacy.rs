//! A difference as text, for the code that does not use `ContextDifference` yet.

use super::difference::compare_contexts;
use super::input::Input;
use super::item::{ContextItem, ContextKind};
use super::process::{Context, SIGNALS, signal_name};
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Difference {
    pub kind: ContextKind,
    pub name: String,
    pub good: Option<String>,
    pub bad: Option<String>,
}

pub fn differences(good: &Context, bad: &Context) -> Vec<Difference> {
    let shown = |found: super::ContextDifference| Difference {
        kind: found.kind(),
        name: found.item().name(),
        good: found.shown().good,
        bad: found.shown().bad,
    };
    compare_contexts(good, bad).into_iter().map(shown).collect()
}

impl Difference {
    pub fn item(&self) -> ContextItem {
        item(self.kind, &self.name)
    }
}

impl ContextKind {
    pub fn phrase(self, name: &str) -> String {
        item(self, name).phrase()
    }
}

impl Input {
    pub fn reads(&self, difference: &Difference) -> bool {
        self.reveals(&item(difference.kind, &difference.name))
    }
}

fn item(kind: ContextKind, name: &str) -> ContextItem {
    match kind {
        ContextKind::Env => ContextItem::Variable(name.into()),
        ContextKind::Arg => ContextItem::Argument(name.parse().unwrap_or(0)),
        ContextKind::Cwd => ContextItem::Directory,
        ContextKind::Umask => ContextItem::Umask,
        ContextKind::Rlimit => ContextItem::Limit(name.into()),
        ContextKind::Fd => ContextItem::Descriptor(name.parse().unwrap_or(-1)),
        ContextKind::Signal => ContextItem::Signal(
            SIGNALS
                .into_iter()
                .find(|&it| signal_name(it) == name)
                .unwrap_or(0),
        ),
        ContextKind::File => ContextItem::File(name.into()),
        ContextKind::Library => ContextItem::Library(name.into()),
        ContextKind::Id if name == "uid" => ContextItem::User,
        ContextKind::Id if name == "gid" => ContextItem::Group,
        ContextKind::Id => ContextItem::Groups,
        ContextKind::Other => ContextItem::Attribute(name.into()),
    }
}
