//! The background jobs of finished commands, from their start until an agent has been told of their end.

use sqlx::{AnyConnection, query};

use super::{
    Store, denials,
    format::encode,
    query::{Sql, records},
};
use crate::model::*;

impl Store {
    /// The calls of a node whose records still list processes as running, without their files.
    pub async fn calls_with_running_jobs(&self, node: &str) -> Result<Vec<ToolCall>> {
        let select = query(
            "SELECT body FROM tool_calls WHERE id IN (SELECT call_id FROM background_jobs WHERE has_ended = 0) \
             AND node = $1",
        );
        records(select.bind(node).fetch_all(&self.readers).await?)
    }

    /// Stores a finished call's record again, since its job has been denied something or has ended. A record that has
    /// expired meanwhile is not brought back.
    pub async fn amend_for_job(&self, call: &ToolCall) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        let amend = query("UPDATE tool_calls SET body = $1 WHERE id = $2").bind(encode(call)).bind(&*call.id);
        if amend.execute(&mut *tx).await?.rows_affected() > 0 {
            denials::replace(&mut tx, call).await?;
        }
        let Some(job) = call.ended_job() else { return self.commit(tx).await };
        let note = match job.was_cut_short() {
            true => query("UPDATE background_jobs SET has_ended = 1 WHERE call_id = $1"),
            false => query("DELETE FROM background_jobs WHERE call_id = $1"),
        };
        note.bind(&*call.id).execute(&mut *tx).await?;
        self.commit(tx).await
    }

    /// A session's jobs that were cut short, and that no result has told of. It gives the oldest 1024 at most.
    pub async fn untold_jobs(&self, session: &Id) -> Result<Vec<EndedJob>> {
        let select = query(
            "SELECT body FROM tool_calls WHERE id IN \
             (SELECT call_id FROM background_jobs WHERE session_id = $1 AND has_ended = 1) ORDER BY id LIMIT 1024",
        );
        let calls: Vec<ToolCall> = records(select.bind(&**session).fetch_all(&self.readers).await?)?;
        Ok(calls.into_iter().filter_map(|call| call.result?.background).collect())
    }
}

/// Whether storing this call starts a job, or tells of any.
pub(super) fn are_involved(call: &ToolCall) -> bool {
    call.result.as_ref().is_some_and(|result| !result.left_running.is_empty() || !result.ended_jobs.is_empty())
}

/// Notes the job that a finishing call leaves, and forgets those that its result tells of.
pub(super) async fn save(connection: &mut AnyConnection, call: &ToolCall) -> Result<()> {
    let Some(result) = &call.result else { return Ok(()) };
    if !result.left_running.is_empty() {
        let insert = query("INSERT INTO background_jobs VALUES ($1, $2, 0) ON CONFLICT DO NOTHING");
        insert.bind(&*call.id).bind(&*call.session_id).execute(&mut *connection).await?;
    }
    let told: Vec<&str> = result.ended_jobs.iter().map(|job| &*job.call_id).collect();
    if !told.is_empty() {
        Sql::new("DELETE FROM background_jobs").one_of(" WHERE call_id", &told).build().execute(connection).await?;
    }
    Ok(())
}
