//! The database. Each method is a whole transaction, synced to disk before it returns.

mod artifacts;
mod audit;
mod calls;
mod denials;
mod governance;
mod outbox;
mod query;
mod sessions;
mod sign_ins;

use std::path::Path;

use anyhow::Context;
use sqlx::{AnyPool, Executor, any::AnyPoolOptions};

pub use self::calls::Along;
use crate::model::Error;

pub struct Store {
    /// One connection, since SQLite has one writer, and waiting here is cheaper than its retries.
    writer: AnyPool,
    readers: AnyPool,
}

impl Store {
    /// Creates the database if it is missing, and brings its schema up to date.
    pub async fn open(path: &Path) -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        let file = url::Url::from_file_path(path).map_err(|()| anyhow::anyhow!("{path:?} is not absolute"))?;
        let url = format!("sqlite://{}?mode=rwc", file.path());
        let open = async {
            let writer = pool(&url, 1).await?;
            sqlx::migrate!("src/store/migrations").run(&writer).await?;
            anyhow::Ok(Self { writer, readers: pool(&url, 4).await? })
        };
        open.await.with_context(|| format!("open the database {}", path.display()))
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}

/// Every connection is opened now and kept, so that records can be written when descriptors run out.
async fn pool(url: &str, connections: u32) -> sqlx::Result<AnyPool> {
    const SETTINGS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = FAST";
    AnyPoolOptions::new()
        .min_connections(connections)
        .max_connections(connections)
        .idle_timeout(None)
        .max_lifetime(None)
        .test_before_acquire(false)
        .after_connect(|connection, _| Box::pin(async { connection.execute(SETTINGS).await.map(drop) }))
        .connect(url)
        .await
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::provider(format_args!("the database failed: {error}"))
    }
}
