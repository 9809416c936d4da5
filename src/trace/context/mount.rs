//! The file systems that a process sees.

use crate::base::{Bytes, escaped};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::Path;

/// The options that make calls fail.
const RESTRICTIONS: [&str; 4] = ["ro", "noexec", "nosuid", "nodev"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MountedFileSystem {
    pub point: Bytes,
    /// Such as `ext4`.
    pub kind: String,
    /// Those that restrict it, and `size=`. The others may hold passwords, and explain no failure.
    pub options: Vec<String>,
}

impl MountedFileSystem {
    /// `options` are all of its options.
    pub fn new(point: Bytes, kind: String, mut options: Vec<String>) -> MountedFileSystem {
        options.retain(|option| RESTRICTIONS.contains(&&**option) || option.starts_with("size="));
        MountedFileSystem {
            point,
            kind,
            options,
        }
    }

    pub fn has_option(&self, name: &str) -> bool {
        self.options.iter().any(|option| option == name)
    }

    /// The one that holds `path`. Of two at one point the later hides the earlier.
    pub fn holding<'m>(
        mounts: &'m [MountedFileSystem],
        path: &Path,
    ) -> Option<&'m MountedFileSystem> {
        let around = mounts
            .iter()
            .filter(|mount| path.starts_with(mount.point.as_path()));
        around.max_by_key(|mount| mount.point.len())
    }
}

/// Without its point, and escaped for a terminal.
impl fmt::Display for MountedFileSystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&escaped(&self.kind))?;
        for option in &self.options {
            write!(f, ", {}", escaped(option))?;
        }
        Ok(())
    }
}
