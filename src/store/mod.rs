//! The database. Each method is a whole transaction, synced to disk before it returns unless it takes a [`Durability`].

mod artifacts;
mod audit;
mod batch;
mod bucket;
mod call_search;
mod calls;
mod claims;
mod commit;
mod credentials;
mod denials;
pub mod format;
mod governance;
mod grants;
mod holdings;
mod jobs;
mod links;
mod log;
mod migrate;
mod nodes;
mod outbox;
mod query;
mod sessions;
mod sign_ins;
mod signals;
#[cfg(test)]
mod tests;
mod tokens;
mod workspaces;

use std::{path::Path, time::Duration};

use anyhow::Context;
use sqlx::{
    AnyPool, Connection, Executor, SqlSafeStr,
    any::AnyPoolOptions,
    migrate::{Migration, MigrationType, Migrator},
};
use url::Url;

pub use self::{
    batch::Durability,
    bucket::Bucket,
    calls::{SideEffects, request_key},
    holdings::Owned,
    workspaces::{EntryChanges, StagedInFormat1},
};
use crate::model::Error;

/// The migrations in order, never edited once released. Listed by hand, since `sqlx::migrate!` would
/// compile sqlx a second time.
fn migrations(is_postgres: bool) -> [(&'static str, &'static str); 9] {
    let call_search = match is_postgres {
        true => include_str!("migrations/0007_call_search.postgres.sql"),
        false => include_str!("migrations/0007_call_search.sqlite.sql"),
    };
    [
        ("initial", include_str!("migrations/0001_initial.sql")),
        ("workspaces", include_str!("migrations/0002_workspaces.sql")),
        ("background_jobs", include_str!("migrations/0003_background_jobs.sql")),
        ("approved_credentials", include_str!("migrations/0004_approved_credentials.sql")),
        ("grants", include_str!("migrations/0005_grants.sql")),
        ("call_indexes", include_str!("migrations/0006_call_indexes.sql")),
        ("call_search", call_search),
        ("links", include_str!("migrations/0008_links.sql")),
        ("leases", include_str!("migrations/0009_leases.sql")),
    ]
}

const SQLITE_SETTINGS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = FAST";
/// A node that is cut off in the middle of a transaction must not keep its locks.
const POSTGRES_SETTINGS: &str = "SET idle_in_transaction_session_timeout = '5s'; SET application_name = 'sandboxd'";

pub struct Store {
    writer: AnyPool,
    readers: AnyPool,
    /// The id of the node whose sessions and calls this store writes. Empty outside a cluster.
    node: String,
    shared: Option<Shared>,
    /// Group commit, for SQLite only. PostgreSQL does that itself.
    batcher: Option<batch::Batcher>,
}

/// What only PostgreSQL has.
struct Shared {
    url: Url,
    /// A separate pool for leases, so that no load can keep a lease from being renewed.
    leases: AnyPool,
}

impl Store {
    /// Opens a SQLite database, creating it if it is missing, and brings its schema up to date.
    pub async fn open(path: &Path) -> anyhow::Result<Self> {
        let file = Url::from_file_path(path).map_err(|()| anyhow::anyhow!("{path:?} is not absolute"))?;
        let url = format!("sqlite://{}?mode=rwc", file.path());
        // Every connection is opened now and kept, so that records can be written when descriptors run out.
        let pool = |size| options(size, SQLITE_SETTINGS).min_connections(size).idle_timeout(None).connect(&url);
        let open = async {
            // One connection, since SQLite has one writer, and waiting here is cheaper than its retries.
            let writer = migrated(pool(1).await?, false).await?;
            let readers = pool(4).await?;
            let batcher = Some(batch::Batcher::new(writer.clone(), log::Log::tend(path, readers.clone())?));
            anyhow::Ok(Self { writer, readers, node: String::new(), shared: None, batcher })
        };
        open.await.with_context(|| format!("open the database {}", path.display()))
    }

    /// Connects to PostgreSQL, and brings the schema up to date.
    pub async fn connect(url: &Url) -> anyhow::Result<Self> {
        let pool = |size| {
            let options = options(size, POSTGRES_SETTINGS).acquire_timeout(Duration::from_secs(10));
            // Ping a connection that has been idle, since the server may have restarted meanwhile.
            let options = options.before_acquire(|connection, about| {
                Box::pin(async move { Ok(about.idle_for.as_millis() < 250 || connection.ping().await.is_ok()) })
            });
            options.connect_lazy(url.as_str())
        };
        let open = async {
            let shared = Some(Shared { url: url.clone(), leases: pool(1)? });
            // Connect once without a pool, which would hide the cause of a failure behind its timeout.
            tokio::time::timeout(Duration::from_secs(10), sqlx::AnyConnection::connect(url.as_str()))
                .await??
                .close()
                .await?;
            anyhow::Ok(Self {
                writer: migrated(pool(6)?, true).await?,
                readers: pool(4)?,
                node: String::new(),
                shared,
                batcher: None,
            })
        };
        open.await.with_context(|| format!("open the database on {}", url.host_str().unwrap_or("this host")))
    }

    pub fn for_node(self, node: String) -> Self {
        Self { node, ..self }
    }

    pub fn node(&self) -> &str {
        &self.node
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}

fn options(connections: u32, settings: &'static str) -> AnyPoolOptions {
    sqlx::any::install_default_drivers();
    AnyPoolOptions::new()
        .max_connections(connections)
        .max_lifetime(None)
        .test_before_acquire(false)
        .after_connect(move |connection, _| Box::pin(async move { connection.execute(settings).await.map(drop) }))
}

async fn migrated(pool: AnyPool, is_postgres: bool) -> anyhow::Result<AnyPool> {
    let migrations = (1..).zip(migrations(is_postgres)).map(|(version, (name, sql))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    Migrator::with_migrations(migrations.collect()).run(&pool).await?;
    Ok(pool)
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::provider(format_args!("the database failed: {error}"))
    }
}
