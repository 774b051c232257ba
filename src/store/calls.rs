//! The records of tool calls.

use std::sync::Arc;

use sqlx::{AnyConnection, query, query_scalar};

use super::{
    Store, artifacts, audit,
    batch::{Durability, Statement},
    credentials, denials,
    format::{encode, encode_list},
    grants, jobs, outbox,
    query::{Sql, record, records, text},
};
use crate::model::*;

/// What is stored in the same transaction as a call's record.
#[derive(Default)]
pub struct SideEffects {
    /// The call's files have changed.
    pub files: bool,
    pub artifacts: Vec<Artifact>,
    pub changes: Vec<Change>,
    pub denials: Vec<Denial>,
    /// The credentials that this change approves. An approval comes with an audit entry too.
    pub approved_credentials: Vec<Digest>,
    /// The grants that come with this change's approval.
    pub grants: Vec<Grant>,
    pub notices: Vec<Notice>,
    /// The slot that the call takes with this change. The record is not stored unless the cluster's limits allow it.
    pub claim: Option<Claim>,
    /// The call is or was pending, which other nodes' watchers should know.
    pub changes_inbox: bool,
    /// A record that comes with anything else is always synced.
    pub durability: Durability,
}

impl SideEffects {
    fn is_empty(&self) -> bool {
        let Self { files, artifacts, changes, denials, notices, .. } = self;
        !files && artifacts.is_empty() && changes.is_empty() && denials.is_empty() && notices.is_empty()
    }
}

impl Store {
    /// Inserts or replaces the record.
    pub async fn save_call(&self, call: &ToolCall, effects: &SideEffects) -> Result<()> {
        self.save_call_as(call, effects, Some(&self.node)).await
    }

    /// Ends a lost node's call, unless someone else has just done so. That node can no longer write it.
    pub async fn abandon_call(&self, call: &ToolCall, effects: &SideEffects) -> Result<()> {
        self.save_call_as(call, effects, None)
            .await
            .or_else(|error| if error == Error::moved() { Ok(()) } else { Err(error) })
    }

    async fn save_call_as(&self, call: &ToolCall, effects: &SideEffects, node: Option<&str>) -> Result<()> {
        let claim = effects.claim.as_ref().filter(|_| self.shared.is_some());
        let is_signalled = effects.changes_inbox && self.shared.is_some();
        if effects.is_empty() && !jobs::are_involved(call) && claim.is_none() && !is_signalled {
            return was_saved(self.execute(save(call, node, effects.durability)?).await?);
        }
        let mut tx = self.writer.begin().await?;
        self.reserve(&mut tx, claim).await?;
        if self.shared.is_some() && call.is_finished() && is_stored(&mut tx, call).await? {
            return Ok(());
        }
        was_saved(save(call, node, Durability::Now)?.query().execute(&mut *tx).await?.rows_affected())?;
        if is_signalled {
            self.signal(&mut tx, Signal::Pending(call.id.clone())).await?;
        }
        if effects.files {
            let replace = query("INSERT INTO call_files VALUES ($1, $2) ON CONFLICT (call_id) DO UPDATE SET body = $2");
            let own = call.reviewed_workspace().map_or(call.files.len(), |reviewed| reviewed.named_count);
            replace.bind(&*call.id).bind(encode_list(&call.files[..own])).execute(&mut *tx).await?;
        }
        jobs::save(&mut tx, call).await?;
        credentials::remember(&mut tx, &call.session_id, &effects.approved_credentials).await?;
        for artifact in &effects.artifacts {
            artifacts::insert(&mut tx, artifact, &call.provenance()).await?;
        }
        for denial in &effects.denials {
            denials::insert(&mut tx, call, denial).await?;
        }
        for notice in &effects.notices {
            outbox::insert(&mut tx, notice).await?;
        }
        if !effects.grants.is_empty() {
            grants::lock(&mut tx).await?;
        }
        for change in &effects.changes {
            audit::append(&mut tx, change.clone()).await?;
        }
        for grant in &effects.grants {
            grants::insert(&mut tx, grant).await?;
        }
        self.commit(tx).await
    }

    pub async fn call(&self, id: &Id) -> Result<Option<ToolCall>> {
        self.one_call(Sql::new("SELECT body FROM tool_calls").bind(" WHERE id = ", &**id)).await
    }

    pub async fn call_for_request(&self, session: &Id, request: &RequestId) -> Result<Option<ToolCall>> {
        let sql = Sql::new("SELECT body FROM tool_calls")
            .bind(" WHERE request_key = ", request_key(session, request).to_string());
        self.one_call(sql).await
    }

    /// Up to `most` of the keys that a conversation's requests have taken.
    pub async fn request_keys(&self, key: &SessionKey, most: usize) -> Result<Vec<Digest>> {
        // The organization is kept from choosing the index, since its own is far wider.
        let select = query_scalar::<_, String>(
            "SELECT request_key FROM tool_calls WHERE conversation = $1 AND org || '' = $2 AND request_key IS NOT NULL LIMIT $3",
        );
        let select = select.bind(hex::encode(&*key.conversation)).bind(&*key.org).bind(most as i64);
        select.fetch_all(&self.readers).await?.iter().map(|key| key.parse()).collect()
    }

    pub async fn unfinished_calls(&self, node: &str) -> Result<Vec<ToolCall>> {
        let select =
            query("SELECT body FROM tool_calls WHERE state <> 'finished' AND node = $1 ORDER BY id").bind(node);
        let mut calls = records(select.fetch_all(&self.readers).await?)?;
        for call in &mut calls {
            self.load_files(call).await?;
        }
        Ok(calls)
    }

    /// Deletes and returns up to 500 finished calls made before `made_before`, except those of other listed nodes.
    pub async fn expire_calls(&self, made_before: Timestamp) -> Result<Vec<ToolCall>> {
        let delete = query(
            "DELETE FROM tool_calls WHERE id IN (SELECT id FROM tool_calls WHERE created_at < $1 AND state = 'finished' \
             AND COALESCE(node, '') NOT IN (SELECT id FROM nodes WHERE id <> $2) LIMIT 500) RETURNING body",
        );
        records(delete.bind(made_before.0).bind(&self.node).fetch_all(&self.writer).await?)
    }

    async fn one_call(&self, select: Sql) -> Result<Option<ToolCall>> {
        let Some(row) = select.build().fetch_optional(&self.readers).await? else { return Ok(None) };
        let mut call = record(row)?;
        self.load_files(&mut call).await?;
        Ok(Some(call))
    }

    async fn load_files(&self, call: &mut ToolCall) -> Result<()> {
        if call.file_count > 0 {
            let select = query("SELECT body FROM call_files WHERE call_id = $1").bind(&*call.id);
            let mut files = record(select.fetch_one(&self.readers).await?)?;
            if let Some(reviewed) = call.reviewed_workspace() {
                self.add_first_page(&WorkspaceId::of_call(call), reviewed, call.file_count, &mut files).await?;
            }
            call.files = Arc::new(files);
        }
        Ok(())
    }
}

/// An end is saved until the store answers, so an earlier try may have succeeded unheard. This waits for one that is
/// still being committed.
async fn is_stored(tx: &mut AnyConnection, call: &ToolCall) -> Result<bool> {
    let compare = query_scalar("SELECT body = $2 FROM tool_calls WHERE id = $1 FOR UPDATE");
    Ok(compare.bind(&*call.id).bind(encode(call)).fetch_optional(tx).await?.unwrap_or(false))
}

fn save(call: &ToolCall, node: Option<&str>, durability: Durability) -> Result<Statement> {
    const SAVE: &str = "INSERT INTO tool_calls VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13) \
        ON CONFLICT (id) DO UPDATE SET request_key = $4, state = $8, outcome = $9, node = $12, body = $13 \
        WHERE tool_calls.node IS NOT NULL";
    let bound = query(SAVE)
        .bind(&*call.id)
        .bind(&*call.key.org)
        .bind(hex::encode(&*call.key.conversation))
        .bind(call.holds_request_id().then(|| request_key(&call.session_id, &call.request_id).to_string()))
        .bind(&*call.user)
        .bind(&*call.agent)
        .bind(call.request.function().to_string())
        .bind(call.state.to_string())
        .bind(text(&call.outcome))
        .bind(call.created_at.0)
        .bind(&*call.principal)
        .bind(node)
        .bind(encode(call));
    Statement::new(SAVE, bound, durability)
}

/// A record that is another node's is left unchanged.
pub(super) fn was_saved(rows: u64) -> Result<()> {
    if rows == 1 { Ok(()) } else { Err(Error::moved()) }
}

pub fn request_key(session: &Id, request: &RequestId) -> Digest {
    Digest::of_value(&(session, request))
}
