//! What a re-run changes about its target. `why` writes this, and the recorder carries it out.

use super::swaps::Swaps;
use crate::base::Bytes;
use crate::trace::context::{Ids, Limit};
use serde::{Deserialize, Serialize};

/// What is not named here stays as the process was given it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    pub arguments: Option<ReplacedArguments>,
    /// Variables to set, or with `None` to remove.
    pub variables: Vec<(Bytes, Option<Bytes>)>,
    /// The environment starts empty.
    pub clear_environment: bool,
    pub directory: Option<Bytes>,
    pub umask: Option<u32>,
    pub limits: Vec<(String, Limit)>,
    pub ids: Option<Ids>,
    /// Descriptors to open anew, or with `None` to close.
    pub descriptors: Vec<(i32, Option<Reopen>)>,
    pub ignored_signals: Option<u64>,
    pub blocked_signals: Option<u64>,
    /// Descriptors that keep their files, and get these status flags.
    pub descriptor_flags: Vec<(i32, i32)>,
    /// The program is started again with it, since the kernel heeds it only at an exec.
    pub personality: Option<u32>,
    pub swaps: Swaps,
    /// What `Seeder` hands out.
    pub hash_seed: Option<[u8; 32]>,
}

/// A command may run the target's program several times. Only a process that was given `old` gets
/// `new`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplacedArguments {
    pub old: Vec<Bytes>,
    pub new: Vec<Bytes>,
}

/// The arguments of the `open` that gives a descriptor its new file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reopen {
    pub path: Bytes,
    pub flags: i32,
}

impl Changes {
    /// Whether `apply` has anything to do.
    pub fn affect_exec(&self) -> bool {
        let only_later_ones = Changes {
            hash_seed: self.hash_seed,
            swaps: self.swaps.clone(),
            ..Changes::default()
        };
        *self != only_later_ones
    }

    pub(super) fn changed_arguments(&self, given: &[Bytes]) -> Vec<Bytes> {
        match &self.arguments {
            Some(replaced) if replaced.old == given => replaced.new.clone(),
            _ => given.to_vec(),
        }
    }

    /// A variable that gets a new value keeps its position.
    pub(super) fn changed_environment(&self, given: &[Bytes]) -> Vec<Bytes> {
        let mut entries = Vec::new();
        if !self.clear_environment {
            entries.extend_from_slice(given);
        }
        for (name, value) in &self.variables {
            let is_named = |entry: &Bytes| entry.split_variable().0 == &name[..];
            let position = entries.iter().position(is_named).unwrap_or(entries.len());
            entries.retain(|entry| !is_named(entry));
            if let Some(value) = value {
                entries.insert(position, Bytes([&name[..], value].join(&b'=')));
            }
        }
        entries
    }
}
