//! Agents, tools, images and settings: what operators change. Each change is stored with its audit entry.

use std::collections::BTreeMap;

use sqlx::{query, query_as};

use super::{
    Store, audit,
    format::encode,
    query::{record, records},
};
use crate::model::*;

impl Store {
    /// Forgets the tokens that ended, and the conversations that were deleted, before then.
    pub async fn expire_remains(&self, before: Timestamp) -> Result<()> {
        for delete in ["DELETE FROM tokens WHERE ends_at < $1", "DELETE FROM tombstones WHERE deleted_at < $1"] {
            query(delete).bind(before.0).execute(&self.writer).await?;
        }
        Ok(())
    }

    pub async fn agents(&self) -> Result<Vec<Agent>> {
        records(query("SELECT body FROM agents").fetch_all(&self.readers).await?)
    }

    pub async fn save_agent(&self, agent: &Agent, change: Change) -> Result<()> {
        let save = query("INSERT INTO agents VALUES ($1, $2, $3) ON CONFLICT (org, name) DO UPDATE SET body = $3");
        self.audited(save.bind(&*agent.org).bind(&*agent.name).bind(encode(agent)), change, Some(Signal::Governance))
            .await
    }

    pub async fn acceptances(&self) -> Result<Vec<Acceptance>> {
        records(query("SELECT body FROM acceptances").fetch_all(&self.readers).await?)
    }

    pub async fn save_acceptance(&self, it: &Acceptance, change: Change) -> Result<()> {
        let save =
            query("INSERT INTO acceptances VALUES ($1, $2, $3) ON CONFLICT (org, function) DO UPDATE SET body = $3");
        self.audited(
            save.bind(&*it.org).bind(it.function.to_string()).bind(encode(it)),
            change,
            Some(Signal::Governance),
        )
        .await
    }

    pub async fn images(&self) -> Result<Vec<ImageRecord>> {
        records(query("SELECT body FROM images").fetch_all(&self.readers).await?)
    }

    pub async fn save_image(&self, image: &ImageRecord, change: Change) -> Result<()> {
        let save = query("INSERT INTO images VALUES ($1, $2) ON CONFLICT (digest) DO UPDATE SET body = $2");
        self.audited(save.bind(&*image.digest).bind(encode(image)), change, Some(Signal::Governance)).await
    }

    pub async fn delete_image(&self, digest: &str, change: Change) -> Result<()> {
        self.audited(query("DELETE FROM images WHERE digest = $1").bind(digest), change, Some(Signal::Governance)).await
    }

    /// How many workspaces use each image.
    pub async fn image_uses(&self, org: Option<&Name>) -> Result<BTreeMap<String, i64>> {
        let count = query_as(
            "SELECT image, COUNT(*) FROM sessions WHERE storage IS NOT NULL AND ($1 = '' OR org = $1) GROUP BY image",
        );
        Ok(count.bind(org.map_or("", |org| org)).fetch_all(&self.readers).await?.into_iter().collect())
    }

    pub async fn settings(&self) -> Result<BTreeMap<String, String>> {
        let row = query("SELECT body FROM settings").fetch_optional(&self.readers).await?;
        Ok(row.map(record).transpose()?.unwrap_or_default())
    }

    pub async fn save_settings(&self, settings: &BTreeMap<String, String>, changes: Vec<Change>) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        let save = query("INSERT INTO settings VALUES (1, $1) ON CONFLICT (id) DO UPDATE SET body = $1");
        save.bind(encode(settings)).execute(&mut *tx).await?;
        for change in changes {
            audit::append(&mut tx, change).await?;
        }
        self.commit(tx).await
    }
}
