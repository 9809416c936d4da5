//! The contents of files that runs have read, in a folder that only we can enter.

use crate::trace::context::ContentId;
use std::fs;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

pub struct ContentStore(PathBuf);

impl ContentStore {
    pub fn new(parent: &Path) -> io::Result<ContentStore> {
        let folder = parent.join("contents");
        fs::DirBuilder::new().mode(0o700).create(&folder)?;
        Ok(ContentStore(folder))
    }

    /// Recorders write into it too.
    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// The file that has these contents.
    pub fn path(&self, id: ContentId) -> io::Result<PathBuf> {
        let path = self.0.join(id.file_name());
        if fs::metadata(&path).is_ok_and(|file| file.len() == id.size) {
            return Ok(path);
        }
        Err(io::Error::other(
            "its copy is missing or short; is the temporary folder full?",
        ))
    }

    pub fn read(&self, id: ContentId) -> io::Result<Vec<u8>> {
        fs::read(self.path(id)?)
    }

    pub fn put(&self, bytes: &[u8]) -> io::Result<ContentId> {
        let id = ContentId::of(bytes);
        if self.path(id).is_err() {
            fs::write(self.0.join(id.file_name()), bytes)?;
        }
        Ok(id)
    }
}
