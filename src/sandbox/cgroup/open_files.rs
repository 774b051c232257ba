//! Keeps a cgroup's files open while commands come and go, since opening one costs several times as much as reading it.

use std::{
    collections::HashMap,
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;

/// It keeps nothing until `keep` is called, so that idle sessions and background jobs hold none of these descriptors.
#[derive(Debug, Default)]
pub struct OpenFiles(Mutex<Option<HashMap<PathBuf, Arc<File>>>>);

impl OpenFiles {
    pub fn keep(&self) {
        self.0.lock().get_or_insert_default();
    }

    pub fn are_kept(&self) -> bool {
        self.0.lock().is_some()
    }

    pub fn close(&self) {
        *self.0.lock() = None;
    }

    /// One path must always come with the same `open`.
    pub(super) fn get(&self, path: PathBuf, open: fn(&Path) -> io::Result<File>) -> io::Result<Arc<File>> {
        let mut kept = self.0.lock();
        if let Some(file) = kept.as_ref().and_then(|kept| kept.get(&path)) {
            return Ok(file.clone());
        }
        let file = Arc::new(open(&path)?);
        if let Some(kept) = &mut *kept {
            kept.insert(path, file.clone());
        }
        Ok(file)
    }
}
