//! A lock for each conversation, which exists only while someone holds it or waits for it.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use crate::model::SessionKey;

#[derive(Default)]
pub struct KeyLocks(Mutex<HashMap<SessionKey, Arc<tokio::sync::Mutex<()>>>>);

pub struct KeyGuard<'a> {
    locks: &'a KeyLocks,
    key: &'a SessionKey,
    /// Absent while the lock is being waited for.
    held: Option<OwnedMutexGuard<()>>,
}

impl KeyLocks {
    pub async fn lock<'a>(&'a self, key: &'a SessionKey) -> KeyGuard<'a> {
        // The guard is made first, so that a wait which is cancelled cleans up too.
        let mut guard = KeyGuard { locks: self, key, held: None };
        let lock = self.0.lock().entry(key.clone()).or_default().clone();
        guard.held = Some(lock.lock_owned().await);
        guard
    }
}

impl Drop for KeyGuard<'_> {
    fn drop(&mut self) {
        self.held = None;
        let mut locks = self.locks.0.lock();
        if locks.get(self.key).is_some_and(|lock| Arc::strong_count(lock) == 1) {
            locks.remove(self.key);
        }
    }
}
