//! What has been written to each workspace. An entry is stored once, and reviews refer to entries by position.

use sqlx::{AnyConnection, Row, any::AnyRow, query, query_scalar};

use super::{
    Store,
    format::encode,
    query::{Sql, record, records},
};
use crate::model::*;

/// The most rows in one statement. SQLite's time to bind `$n` parameters is quadratic in their number.
const BATCH: usize = 50;
/// How many entries are loaded with a review's record. The rest are read a page at a time.
const FIRST_PAGE: usize = 100;

/// How a workspace's entries have changed since it was last saved.
#[derive(Default)]
pub struct EntryChanges {
    pub added: Vec<Entry>,
    /// The numbers of the entries that are no longer current, and that a review may refer to.
    pub ended: Vec<u64>,
    /// The numbers of the entries that are no longer current, and that no review has seen.
    pub deleted: Vec<u64>,
    /// The new entries take the place of the list that format 1 kept.
    pub replaces_staged_files: bool,
}

/// A file as format 1 listed it, under the path that the agent gave.
pub struct StagedInFormat1 {
    pub path: String,
    /// See [`FileInfo::own_digest`].
    pub digest: Option<Digest>,
    pub staged_at: Timestamp,
}

impl Store {
    pub async fn workspace_head(&self, id: &WorkspaceId) -> Result<Option<WorkspaceHead>> {
        let select = query("SELECT body FROM workspaces WHERE id = $1").bind(id.to_string());
        select.fetch_optional(&self.readers).await?.map(record).transpose()
    }

    pub async fn revision(&self, id: &WorkspaceId) -> Result<Digest> {
        let select = query_scalar("SELECT revision FROM workspaces WHERE id = $1").bind(id.to_string());
        let stored: Option<String> = select.fetch_optional(&self.readers).await?;
        stored.map_or(Ok(id.first_revision()), |revision| revision.parse())
    }

    /// The staged files, and the removals after `approved_position`.
    pub async fn current_entries(&self, id: &WorkspaceId, approved_position: u64) -> Result<Vec<Entry>> {
        let select = entries_of(id, approved_position).text(" AND ended_in IS NULL");
        records(select.build().fetch_all(&self.readers).await?)
    }

    /// Up to `count` of the files that a review lists after the named ones.
    pub async fn reviewed_files(
        &self,
        id: &WorkspaceId,
        reviewed: &ReviewedWorkspace,
        skip: usize,
        count: usize,
    ) -> Result<Vec<FileInfo>> {
        let position = reviewed.position as i64;
        let select = entries_of(id, reviewed.approved_position)
            .bind(" AND number <= ", position)
            .bind(" AND (ended_in IS NULL OR ended_in > ", position)
            .text(")");
        let select =
            reviewed.named_entries.iter().fold(select, |sql, &named| sql.bind(" AND number <> ", named as i64));
        let select = select.bind(" ORDER BY number DESC LIMIT ", count as i64).bind(" OFFSET ", skip as i64);
        let entries: Vec<Entry> = records(select.build().fetch_all(&self.readers).await?)?;
        Ok(entries.iter().map(|entry| reviewed.show(entry)).collect())
    }

    /// Adds the first page of a review's entries to its named files. `total` counts all of its files.
    pub async fn add_first_page(
        &self,
        id: &WorkspaceId,
        reviewed: &ReviewedWorkspace,
        total: usize,
        named: &mut Vec<FileInfo>,
    ) -> Result<()> {
        if total > named.len() {
            named.extend(self.reviewed_files(id, reviewed, 0, FIRST_PAGE).await?);
        }
        Ok(())
    }

    /// Saves a workspace's head and its changed entries. Fails if the session is gone, or is on another node.
    pub async fn save_workspace(&self, id: &WorkspaceId, head: &WorkspaceHead, changes: &EntryChanges) -> Result<()> {
        let key = id.to_string();
        let mut tx = self.writer.begin().await?;
        let save = query(
            "INSERT INTO workspaces SELECT $1, org, conversation, $2, NULL, $3 FROM sessions WHERE id = $4 AND node = $5 \
             ON CONFLICT (id) DO UPDATE SET revision = $2, body = $3",
        );
        let save = save.bind(&key).bind(head.revision.to_string()).bind(encode(head));
        if save.bind(&*id.session).bind(&self.node).execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::moved());
        }
        for batch in changes.added.chunks(BATCH) {
            let mut insert = Sql::new("INSERT INTO workspace_entries (workspace, number, is_removal, body) VALUES ");
            for (row, entry) in batch.iter().enumerate() {
                insert = insert.bind(if row == 0 { "(" } else { "), (" }, &key).bind(", ", entry.number as i64);
                insert = insert.text(if entry.is_removal() { ", 1" } else { ", 0" }).bind(", ", encode(entry));
            }
            insert.text(")").build().execute(&mut *tx).await?;
        }
        for batch in changes.ended.chunks(BATCH) {
            let update = Sql::new("UPDATE workspace_entries")
                .bind(" SET ended_in = ", head.position as i64)
                .bind(", ended_at = ", Timestamp::now().0);
            where_numbered(update, &key, batch).build().execute(&mut *tx).await?;
        }
        for batch in changes.deleted.chunks(BATCH) {
            where_numbered(Sql::new("DELETE FROM workspace_entries"), &key, batch).build().execute(&mut *tx).await?;
        }
        if changes.replaces_staged_files {
            forget_staged_files(&mut tx, &id.session).await?;
        }
        self.commit(tx).await
    }

    /// A session's staged files as format 1 stored them, oldest first.
    pub async fn staged_files_of_format_1(&self, session: &Id) -> Result<Vec<StagedInFormat1>> {
        let select = query(
            "SELECT COALESCE(long_path, path), digest, staged_at FROM staged_files WHERE session_id = $1 ORDER BY 3, 1",
        );
        let staged = |row: &AnyRow| {
            let digest = row.try_get::<Option<&str>, _>(1)?.map(str::parse).transpose()?;
            Ok(StagedInFormat1 { path: row.try_get(0)?, digest, staged_at: Timestamp(row.try_get(2)?) })
        };
        select.bind(&**session).fetch_all(&self.readers).await?.iter().map(staged).collect()
    }

    /// Describes the loss of a session's files, with the staged ones by name.
    pub async fn describe_reset(&self, session: &SessionRecord, cause: ResetCause) -> Result<Reset> {
        let entries = self.current_entries(&WorkspaceId::of_session(session), i64::MAX as u64).await?;
        let files = entries.into_iter().map(|entry| entry.file).filter(|file| file.kind != FileKind::Directory);
        let older = self.staged_files_of_format_1(&session.id).await?;
        let mut lost: Vec<_> = files.map(|file| file.path).chain(older.into_iter().map(|file| file.path)).collect();
        lost.sort();
        Ok(Reset::new(cause, lost.iter().map(String::as_str)))
    }

    /// Deletes a batch of the workspaces and entries that ended before `ended_before`. Any call that
    /// refers to one is older still.
    pub async fn expire_workspace_records(&self, ended_before: Timestamp) -> Result<()> {
        for delete in [
            "DELETE FROM workspaces WHERE id IN (SELECT id FROM workspaces WHERE ended_at < $1 LIMIT 20)",
            "DELETE FROM workspace_entries WHERE (workspace, number) IN \
             (SELECT workspace, number FROM workspace_entries WHERE ended_at < $1 LIMIT 5000)",
        ] {
            query(delete).bind(ended_before.0).execute(&self.writer).await?;
        }
        Ok(())
    }
}

/// Notes that a conversation's files are gone, so that their record expires with its calls.
pub(super) async fn end(connection: &mut AnyConnection, key: &SessionKey) -> Result<()> {
    let update = query("UPDATE workspaces SET ended_at = $1 WHERE org = $2 AND conversation = $3 AND ended_at IS NULL");
    update.bind(Timestamp::now().0).bind(&*key.org).bind(hex::encode(&*key.conversation)).execute(connection).await?;
    Ok(())
}

pub(super) async fn forget_staged_files(connection: &mut AnyConnection, session: &Id) -> Result<()> {
    query("DELETE FROM staged_files WHERE session_id = $1").bind(&**session).execute(connection).await?;
    Ok(())
}

fn where_numbered(statement: Sql, workspace: &str, numbers: &[u64]) -> Sql {
    let mut statement = statement.bind(" WHERE workspace = ", workspace);
    for (at, &number) in numbers.iter().enumerate() {
        statement = statement.bind(if at == 0 { " AND number IN (" } else { ", " }, number as i64);
    }
    statement.text(")")
}

fn entries_of(id: &WorkspaceId, approved_position: u64) -> Sql {
    Sql::new("SELECT body FROM workspace_entries")
        .bind(" WHERE workspace = ", id.to_string())
        .bind(" AND (is_removal = 0 OR number > ", approved_position as i64)
        .text(")")
}
