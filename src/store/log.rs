//! Tends SQLite's write-ahead log, away from any request: syncs what was only written, and moves it into the database.

use std::{fs::File, path::Path, sync::Arc, time::Duration};

use sqlx::{AnyPool, Executor};
use tokio::sync::watch;

/// How long a sync is put off. If a synced write comes meanwhile, it takes the others along.
const PAUSE: Duration = Duration::from_millis(50);
/// SQLite itself checkpoints at 1,000 pages, inside whichever commit gets there. This many commits take fewer.
const COMMITS_PER_CHECKPOINT: u64 = 48;

#[derive(Clone, Copy, Default)]
struct Progress {
    commits: u64,
    is_synced: bool,
}

/// Its task ends when it is dropped.
pub struct Log(watch::Sender<Progress>);

impl Log {
    /// A connection must be open, and stay so, since the log is removed with the last one.
    pub fn tend(database: &Path, readers: AnyPool) -> std::io::Result<Self> {
        let mut path = database.as_os_str().to_owned();
        path.push("-wal");
        let (progress, watched) = watch::channel(Progress::default());
        tokio::spawn(follow(watched, Arc::new(File::open(path)?), readers));
        Ok(Self(progress))
    }

    pub fn note_commit(&self, is_synced: bool) {
        self.0.send_modify(|progress| *progress = Progress { commits: progress.commits + 1, is_synced });
    }
}

async fn follow(mut progress: watch::Receiver<Progress>, log: Arc<File>, readers: AnyPool) {
    let mut checkpointed_at = 0;
    while progress.changed().await.is_ok() {
        tokio::time::sleep(PAUSE).await;
        let Progress { commits, is_synced } = *progress.borrow_and_update();
        if !is_synced {
            let log = log.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || log.sync_data()).await {
                tracing::error!(%error, "the database's log could not be synced");
            }
        }
        if commits - checkpointed_at >= COMMITS_PER_CHECKPOINT {
            checkpointed_at = commits;
            // This keeps no writer waiting. If it fails, so will SQLite's own, which reports that.
            let _ = readers.execute("PRAGMA wal_checkpoint(PASSIVE)").await;
        }
    }
}
