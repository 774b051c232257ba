//! What the records say about who holds the state disk.

use sqlx::query_as;

use super::Store;
use crate::model::*;

/// An id, with the organization and the session that it belongs to.
pub struct Owned {
    pub id: Id,
    pub org: Name,
    pub session: Id,
}

impl Store {
    /// This node's sessions. Each is its own owner.
    pub async fn session_owners(&self) -> Result<Vec<Owned>> {
        let select = query_as("SELECT id, org, id FROM sessions WHERE node = $1").bind(&self.node);
        select.fetch_all(&self.readers).await?.into_iter().map(owned).collect()
    }

    pub async fn artifact_owners(&self) -> Result<Vec<Owned>> {
        let select = query_as("SELECT id, org, session_id FROM artifacts");
        select.fetch_all(&self.readers).await?.into_iter().map(owned).collect()
    }

    /// The bytes of each organization's calls and staged files. It is empty for PostgreSQL, which has its own disk.
    pub async fn record_sizes(&self) -> Result<Vec<(String, u64)>> {
        if self.shared.is_some() {
            return Ok(Vec::new());
        }
        // The constants stand for the other columns and the indexes.
        let select = query_as(
            "SELECT org, SUM(size) FROM (\
             SELECT org, octet_length(body) + 700 AS size FROM tool_calls UNION ALL \
             SELECT org, octet_length(call_files.body) FROM call_files JOIN tool_calls ON id = call_id UNION ALL \
             SELECT org, octet_length(workspace_entries.body) + 100 FROM workspace_entries JOIN workspaces ON id = workspace\
             ) GROUP BY org",
        );
        let sizes: Vec<(String, i64)> = select.fetch_all(&self.readers).await?;
        Ok(sizes.into_iter().map(|(org, size)| (org, size.unsigned_abs())).collect())
    }
}

pub(super) fn owned((id, org, session): (String, String, String)) -> Result<Owned> {
    Ok(Owned { id: id.try_into()?, org: org.try_into()?, session: session.try_into()? })
}
