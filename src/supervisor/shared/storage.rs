//! A daemon's state directory, its database and its bucket, which must belong together.

use std::{fs, io::Write, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};

use super::state_dir::StateDir;
use crate::{
    config::Config,
    model::{Id, NodeState},
    resources::remove,
    store::{Bucket, Store},
};

pub struct Storage {
    pub(super) dir: StateDir,
    pub(super) store: Store,
    pub(super) bucket: Option<Bucket>,
}

impl Storage {
    /// A node that has run before waits for its database and its bucket. Any other daemon fails at once.
    pub async fn open(config: &Config, state_dir: &Path) -> Result<Self> {
        let dir = StateDir::claim(state_dir)?;
        // With the wrong database no workspace would have a record, and recovery would erase them all.
        match (config.database.is_some(), dir.database().exists(), dir.node().exists()) {
            (true, true, _) => {
                anyhow::bail!("{} holds a SQLite state; run `sandboxd migrate` first", state_dir.display())
            }
            (false, false, true) => {
                anyhow::bail!("{} is a cluster's node, and the configuration has no database", state_dir.display())
            }
            _ => {}
        }
        loop {
            match Self::connect(config, &dir).await {
                Ok((store, bucket)) => return Ok(Self { dir, store, bucket }),
                Err(error) if config.database.is_some() && dir.node().exists() => tracing::warn!("waiting: {error:#}"),
                Err(error) => return Err(error),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn connect(config: &Config, dir: &StateDir) -> Result<(Store, Option<Bucket>)> {
        let bucket = match &config.storage.artifacts {
            Some(settings) => Some(Bucket::open(settings).await?),
            None => None,
        };
        let Some(url) = &config.database else { return Ok((Store::open(&dir.database()).await?, bucket)) };
        let old = fs::read_to_string(dir.node()).unwrap_or_default();
        let store = Store::connect(url).await?.for_node(old.clone());
        let is_kept = match store.nodes().await?.iter().find(|node| node.id == old) {
            Some(node) => node.state != NodeState::Lost,
            // A node id that is not listed is kept only after a migration, which stores sessions first.
            None => !old.is_empty() && !store.session_ids().await?.is_empty(),
        };
        let would_erase = !is_kept && fs::read_dir(dir.sessions())?.next().is_some();
        ensure!(
            !would_erase || store.is_used().await?,
            "the database is empty, and {} holds another's workspaces; to join this one, remove it",
            dir.path().display()
        );
        // Under a new id nothing here has a record, and so recovery erases it.
        Ok((if is_kept { store } else { store.for_node(new_node_id(dir)?) }, bucket))
    }
}

/// Moves a stopped daemon's SQLite state and artifacts to the configuration's database and bucket, and makes it the
/// cluster's first node. Returns how many there were of each kind. A failure leaves the SQLite state as it was.
pub async fn migrate(config: &Config, state_dir: &Path) -> Result<Vec<(&'static str, usize)>> {
    let (url, bucket) =
        config.database.as_ref().zip(config.storage.artifacts.as_ref()).context("the configuration has no database")?;
    let dir = StateDir::claim(state_dir)?;
    ensure!(dir.database().exists(), "{} holds no SQLite state", state_dir.display());
    let source = Store::open(&dir.database()).await?;
    let target = Store::connect(url).await?;
    let bucket = Bucket::open(bucket).await?;

    ensure!(
        !target.is_used().await?,
        "the PostgreSQL database has been used; give an empty one, and start its nodes afterwards"
    );
    let artifacts: Vec<Id> = source.artifact_ids().await?.into_iter().map(Id::try_from).collect::<Result<_, _>>()?;
    for id in artifacts.iter().filter(|id| dir.artifact(id).exists()) {
        bucket.put(id, &dir.artifact(id)).await?;
    }
    let counts = source.copy_into(&target.for_node(new_node_id(&dir)?)).await?;
    source.close().await;
    fs::rename(dir.database(), dir.database().with_extension("migrated"))?;
    artifacts.iter().try_for_each(|id| remove(&dir.artifact(id)))?;
    Ok(counts)
}

fn new_node_id(dir: &StateDir) -> Result<String> {
    let id = Id::generate().to_string();
    let mut file = tempfile::NamedTempFile::new_in(dir.spool())?;
    file.write_all(id.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(dir.node())?;
    fs::File::open(dir.path())?.sync_all()?;
    Ok(id)
}
