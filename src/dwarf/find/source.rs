//! Finds the text of source files.

use super::debuginfod::Artifact;
use super::locator::{Locator, Search};
use super::root::relative;
use super::source_file::SourceFile;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

/// SQLite's amalgamation is 9 MB.
const MAX_SOURCE_BYTES: u64 = 64 << 20;

/// The source of one module.
pub struct SourceTexts {
    locator: Arc<Locator>,
    build_id: Option<&'static [u8]>,
    /// What was read ahead from under a foreign root, by the key of the file.
    kept: Mutex<FxHashMap<u64, Arc<[u8]>>>,
}

impl SourceTexts {
    pub fn new(locator: Arc<Locator>, build_id: Option<&'static [u8]>) -> SourceTexts {
        SourceTexts {
            locator,
            build_id,
            kept: Mutex::default(),
        }
    }

    /// The text of a file: through the prefix maps, from the source folders, from where it was
    /// compiled, or from debuginfod.
    pub fn text(&self, file: &SourceFile) -> Option<Arc<[u8]>> {
        if let Some(text) = self
            .kept
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get(&file.key)
        {
            return Some(text.clone());
        }
        self.local_text(file)
            .or_else(|| self.read(&self.download(file)?))
    }

    /// When the file that `text` gives was last changed, unless it comes from debuginfod.
    pub fn modified(&self, file: &SourceFile) -> Option<SystemTime> {
        let paths = candidates(self.locator.search(), file);
        let open = |path: &PathBuf| self.locator.root().open_each(path).find_map(Result::ok);
        paths
            .iter()
            .find_map(open)?
            .metadata()
            .ok()?
            .modified()
            .ok()
    }

    /// Gets these files into debuginfod's cache, so that `text` has them once we are offline.
    pub fn download_ahead<'f>(&self, files: impl Iterator<Item = &'f SourceFile>) {
        if self.locator.can_download() {
            for file in distinct(files) {
                self.text(file);
            }
        }
    }

    /// Reads these files now if the process has a root of its own. Their lines are asked for when
    /// hits are written, and by then a short process has ended and its root is out of reach.
    pub fn read_ahead<'f>(&self, files: impl Iterator<Item = &'f SourceFile>) {
        if !self.locator.root().is_foreign() {
            return;
        }
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        for file in distinct(files) {
            if !kept.contains_key(&file.key)
                && let Some(text) = self.local_text(file)
            {
                kept.insert(file.key, text);
            }
        }
    }

    fn local_text(&self, file: &SourceFile) -> Option<Arc<[u8]>> {
        candidates(self.locator.search(), file)
            .iter()
            .find_map(|path| self.read(path))
    }

    fn download(&self, file: &SourceFile) -> Option<PathBuf> {
        // A server knows files only by their absolute paths.
        if !file.full_path.starts_with('/') {
            return None;
        }
        self.locator.download(
            self.build_id?,
            Artifact::Source(&file.full_path),
            &mut Vec::new(),
        )
    }

    fn read(&self, path: &Path) -> Option<Arc<[u8]>> {
        let file = self.locator.root().open_each(path).find_map(Result::ok)?;
        let mut text = Vec::new();
        file.take(MAX_SOURCE_BYTES).read_to_end(&mut text).ok()?;
        Some(text.into())
    }
}

fn distinct<'f>(
    files: impl Iterator<Item = &'f SourceFile>,
) -> impl Iterator<Item = &'f SourceFile> {
    let mut seen = FxHashSet::default();
    files.filter(move |file| seen.insert(file.key))
}

/// In the order that the manual gives.
fn candidates(search: &Search, file: &SourceFile) -> Vec<PathBuf> {
    let full = Path::new(&file.full_path);
    let spelled = Path::new(&file.path);
    // A relative path is under `.`, which is what `-ffile-prefix-map=$PWD=.` leaves.
    let dotted = Path::new(".").join(full);
    let mut paths = Vec::new();
    for (old, new) in &search.prefix_maps {
        for form in [full, spelled, &dotted] {
            if let Ok(rest) = form.strip_prefix(old) {
                paths.push(new.join(rest));
            }
        }
    }
    let mut tail = relative(full).components();
    while !tail.as_path().as_os_str().is_empty() {
        for folder in &search.source_dirs {
            paths.push(folder.join(tail.as_path()));
        }
        tail.next();
    }
    // `..` after a symbolic link leads elsewhere than the normalised path does.
    paths.push(Path::new(file.compile_dir.as_deref().unwrap_or_default()).join(spelled));
    paths.push(full.to_owned());
    paths.extend(file.exact_path.clone().map(PathBuf::from));
    paths
}
