//! What keeps a process from acting on the rest of the machine.
//!
//! A command that is harmless in a container can delete real files outside it. So `why` gives a
//! process's arguments and variables only to a process that is confined at least as much. It does
//! not set any confinement up. It only compares two, with `Confinement::missing_from`.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The key of `Confinement::namespaces` for the root directory, which is compared as a namespace is.
pub const ROOT_DIRECTORY: &str = "root";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Confinement {
    /// The kernel's random id of this boot. The ids of namespaces mean nothing outside it.
    pub boot: String,
    /// By their names in `/proc/PID/ns`, and `ROOT_DIRECTORY`.
    pub namespaces: BTreeMap<String, Namespace>,
    /// A hash of the root directory's path and of the table of mounts, if any namespace is private.
    /// The kernel gives the id of a namespace that has ended to the next one, so equal ids are not
    /// enough.
    pub mounts: Option<u64>,
    /// The kernel does not show what filters do, so they are compared by their number.
    pub seccomp_filters: u32,
    pub no_new_privileges: bool,
    /// The capabilities that it could not have even as root. Bit `n` is capability `n`.
    pub withheld_capabilities: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Namespace {
    pub id: u64,
    /// Whether it differs from the machine's own. `None` if the recorder could not tell.
    pub private: Option<bool>,
}

impl Confinement {
    /// A part of this confinement that `other` lacks, as words that complete "it ran with …".
    pub fn missing_from(&self, other: &Confinement) -> Option<String> {
        for (kind, namespace) in &self.namespaces {
            if !self.shares_namespace(kind, namespace, other) {
                return Some(describe_namespace(kind));
            }
        }
        if self.seccomp_filters > other.seccomp_filters {
            return Some("a seccomp filter".to_owned());
        }
        if self.withheld_capabilities & !other.withheld_capabilities != 0 {
            return Some("fewer capabilities".to_owned());
        }
        if self.no_new_privileges && !other.no_new_privileges {
            return Some("no_new_privs set".to_owned());
        }
        None
    }

    /// Which of its namespaces are known not to be the machine's own, as a report shows them.
    pub fn private_namespaces(&self) -> String {
        let mut kinds = Vec::new();
        for (kind, namespace) in &self.namespaces {
            if namespace.private == Some(true) && kind != ROOT_DIRECTORY {
                kinds.push(kind.as_str());
            }
        }
        if kinds.is_empty() {
            return "the machine's own".to_owned();
        }
        format!("private {}", kinds.join(", "))
    }

    fn shares_namespace(&self, kind: &str, namespace: &Namespace, other: &Confinement) -> bool {
        let is_same_boot = self.boot == other.boot;
        let has_same_id = other.namespaces.get(kind).map(|it| it.id) == Some(namespace.id);
        match namespace.private {
            Some(false) => true,
            Some(true) => is_same_boot && has_same_id && self.mounts == other.mounts,
            // Another boot leaves nothing to compare, and nothing suggests a private namespace.
            None => !is_same_boot || has_same_id,
        }
    }

    /// The confinement as a command that `starter` ran has set it up.
    ///
    /// Such a command makes its namespaces anew in each run, so their ids are left out. Two of them
    /// then count as equal if they are of the same kinds and show the same mounts.
    pub fn as_set_up_under(&self, starter: &Confinement) -> Confinement {
        let mut set_up = self.clone();
        set_up.namespaces.retain(|kind, namespace| {
            starter.namespaces.get(kind).map(|it| it.id) != Some(namespace.id)
        });
        for namespace in set_up.namespaces.values_mut() {
            *namespace = Namespace {
                id: 0,
                private: Some(true),
            };
        }
        set_up
    }
}

fn describe_namespace(kind: &str) -> String {
    match kind {
        ROOT_DIRECTORY => "its own root directory".to_owned(),
        "mnt" => "its own mount namespace".to_owned(),
        "net" => "its own network namespace".to_owned(),
        _ => format!("its own {} namespace", crate::base::escaped(kind)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_mount_namespace(boot: &str, id: u64, private: Option<bool>) -> Confinement {
        Confinement {
            boot: boot.into(),
            namespaces: [("mnt".to_owned(), Namespace { id, private })].into(),
            ..Confinement::default()
        }
    }

    #[test]
    fn a_private_namespace_is_had_only_inside_it() {
        let recorded = in_mount_namespace("a", 7, Some(true));
        assert_eq!(recorded.missing_from(&recorded), None);
        let same_id_reused = Confinement {
            mounts: Some(1),
            ..recorded.clone()
        };
        let outside = in_mount_namespace("a", 1, Some(false));
        let other_boot = in_mount_namespace("b", 7, Some(true));
        for other in [same_id_reused, outside, other_boot] {
            assert!(recorded.missing_from(&other).is_some(), "{other:?}");
        }
    }

    #[test]
    fn what_ran_unconfined_may_run_anywhere() {
        let container = in_mount_namespace("b", 7, Some(true));
        for private in [Some(false), None] {
            let recorded = in_mount_namespace("a", 1, private);
            assert_eq!(recorded.missing_from(&container), None);
        }
    }

    #[test]
    fn two_commands_that_set_up_the_same_are_confined_alike() {
        let starter = in_mount_namespace("a", 1, Some(false));
        let [first, second, plain] = [7, 8, 1]
            .map(|id| in_mount_namespace("a", id, Some(id != 1)).as_set_up_under(&starter));
        assert_eq!(first.missing_from(&second), None);
        assert_eq!(plain.missing_from(&first), None);
        assert!(first.missing_from(&plain).is_some());
    }
}
