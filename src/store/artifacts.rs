//! The records of artifacts. They are written with the call that publishes them.

use sqlx::{AnyConnection, query, query_as, query_scalar};

use super::{
    Store,
    format::encode,
    holdings::{Owned, owned},
    query::{Sql, record, records},
};
use crate::model::*;

impl Store {
    pub async fn artifact(&self, session: &Id, id: &Id) -> Result<Option<Artifact>> {
        let select = query("SELECT body FROM artifacts WHERE session_id = $1 AND id = $2");
        select.bind(&**session).bind(&**id).fetch_optional(&self.readers).await?.map(record).transpose()
    }

    /// One page of a session's artifacts, with one extra if another page follows.
    pub async fn list_artifacts(&self, session: &Id, page: &Page) -> Result<Vec<Artifact>> {
        let sql = Sql::new("SELECT body FROM artifacts").bind(" WHERE session_id = ", &**session);
        records(sql.page(page).build().fetch_all(&self.readers).await?)
    }

    /// The session that last published in a conversation.
    pub async fn publisher(&self, key: &SessionKey) -> Result<Option<Provenance>> {
        let select =
            query("SELECT provenance FROM artifacts WHERE org = $1 AND conversation = $2 ORDER BY id DESC LIMIT 1");
        let row = select.bind(&*key.org).bind(hex::encode(&*key.conversation)).fetch_optional(&self.readers).await?;
        row.map(record).transpose()
    }

    pub async fn artifact_ids(&self) -> Result<Vec<String>> {
        Ok(query_scalar("SELECT id FROM artifacts").fetch_all(&self.readers).await?)
    }

    /// Up to 500 of the artifacts that were made before `time`.
    pub async fn artifacts_made_before(&self, time: Timestamp) -> Result<Vec<Owned>> {
        let select = query_as("SELECT id, org, session_id FROM artifacts WHERE created_at < $1 LIMIT 500");
        select.bind(time.0).fetch_all(&self.readers).await?.into_iter().map(owned).collect()
    }

    pub async fn artifacts_in(&self, key: &SessionKey) -> Result<Vec<Owned>> {
        let select = query_as("SELECT id, org, session_id FROM artifacts WHERE org = $1 AND conversation = $2");
        let rows = select.bind(&*key.org).bind(hex::encode(&*key.conversation)).fetch_all(&self.readers).await?;
        rows.into_iter().map(owned).collect()
    }

    pub async fn forget_artifacts(&self, artifacts: &[Owned]) -> Result<()> {
        let ids: Vec<&str> = artifacts.iter().map(|artifact| &*artifact.id).collect();
        if !ids.is_empty() {
            Sql::new("DELETE FROM artifacts").one_of(" WHERE id", &ids).build().execute(&self.writer).await?;
        }
        Ok(())
    }
}

pub(super) async fn insert(connection: &mut AnyConnection, artifact: &Artifact, owner: &Provenance) -> Result<()> {
    query("INSERT INTO artifacts VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (id) DO NOTHING")
        .bind(&*artifact.id)
        .bind(&*owner.session_id)
        .bind(&*owner.key.org)
        .bind(hex::encode(&*owner.key.conversation))
        .bind(artifact.created_at.0)
        .bind(encode(artifact))
        .bind(encode(owner))
        .execute(connection)
        .await?;
    Ok(())
}
