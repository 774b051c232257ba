//! The nodes of a cluster, their leases, and which node owns each session.

use std::time::Duration;

use sqlx::{AnyPool, Row, query, query_scalar};

use super::{Store, audit, format::encode, query::record, workspaces};
use crate::model::*;

/// Joins the parts of a SQL statement, with the database's current time between each two.
macro_rules! with_now {
    ($first:literal $(, $rest:literal)+) => {
        concat!($first $(, "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS BIGINT)", $rest)+)
    };
}

impl Store {
    /// Joins, or renews the lease. Returns false, and changes nothing, if the node has been given up for lost.
    pub async fn renew(&self, node: &Node, lease: Duration, is_joining: bool, is_news: bool) -> Result<bool> {
        let statement = query(match is_joining {
            true => with_now!(
                "INSERT INTO nodes VALUES ($1, ",
                " + $2, 0, $3) ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until, body = $3 \
                 WHERE nodes.lost = 0"
            ),
            false => with_now!("UPDATE nodes SET lease_until = ", " + $2, body = $3 WHERE id = $1 AND lost = 0"),
        });
        let statement = statement.bind(&node.id).bind(lease.as_micros() as i64);
        let mut connection = self.leases().acquire().await?;
        let is_held = statement.bind(encode(node)).execute(&mut *connection).await?.rows_affected() == 1;
        if is_news {
            self.signal(&mut connection, Signal::Nodes).await?;
        }
        Ok(is_held)
    }

    pub async fn nodes(&self) -> Result<Vec<Node>> {
        let select = query(with_now!(
            "SELECT body, lost, CAST(CASE WHEN lease_until < ",
            " THEN 1 ELSE 0 END AS BIGINT) FROM nodes ORDER BY id"
        ));
        let node = |row: sqlx::any::AnyRow| {
            let flags: (i64, i64) = (row.try_get(1)?, row.try_get(2)?);
            let node: Node = record(row)?;
            let state = match flags {
                (1, _) => NodeState::Lost,
                (_, 1) => NodeState::Silent,
                _ => node.state,
            };
            Ok(Node { state, ..node })
        };
        select.fetch_all(&self.readers).await?.into_iter().map(node).collect()
    }

    /// Marks a node as lost, unless it has renewed its lease meanwhile.
    pub async fn declare_lost(&self, node: &str, change: Change) -> Result<()> {
        let update = query(with_now!("UPDATE nodes SET lost = 1 WHERE id = $1 AND lost = 0 AND lease_until < ", ""));
        self.audited(update.bind(node), change, Some(Signal::Nodes)).await
    }

    /// Up to 500 of a node's sessions.
    pub async fn sessions_on(&self, node: &str) -> Result<Vec<SessionRecord>> {
        self.sessions_where(query("SELECT body, node FROM sessions WHERE node = $1 LIMIT 500").bind(node)).await
    }

    /// Leaves a lost node's session with no node and no files, unless someone else has just done so.
    pub async fn abandon_session(&self, session: &SessionRecord, change: Change) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        if super::sessions::save(session, &session.node).execute(&mut *tx).await?.rows_affected() == 1 {
            query("UPDATE sessions SET node = '' WHERE id = $1").bind(&*session.id).execute(&mut *tx).await?;
            workspaces::end(&mut tx, &session.key).await?;
            workspaces::forget_staged_files(&mut tx, &session.id).await?;
            super::grants::lock(&mut tx).await?;
            audit::append(&mut tx, change).await?;
            super::grants::end_with_workspace(&mut tx, &session.id, DAEMON).await?;
        }
        Ok(tx.commit().await?)
    }

    /// Deletes a lost node's record, once it has no session and no unfinished call.
    pub async fn forget_node(&self, node: &str) -> Result<()> {
        let delete = query(
            "DELETE FROM nodes WHERE id = $1 AND lost = 1 AND NOT EXISTS (SELECT 1 FROM sessions WHERE node = $1) \
             AND NOT EXISTS (SELECT 1 FROM tool_calls WHERE state <> 'finished' AND node = $1)",
        );
        Ok(delete.bind(node).execute(&self.writer).await.map(drop)?)
    }

    /// Assigns a session to `node`, if it has no node and `node` is not lost. Returns the node that it then has.
    pub async fn place_session(&self, session: &Id, node: &str) -> Result<String> {
        let update = "UPDATE sessions SET node = CASE WHEN node = '' AND \
            EXISTS (SELECT 1 FROM nodes WHERE id = $2 AND lost = 0) THEN $2 ELSE node END WHERE id = $1 RETURNING node";
        let placed = query_scalar(update).bind(&**session).bind(node).fetch_all(&self.writer).await?;
        placed.into_iter().next().ok_or_else(Error::moved)
    }

    pub async fn node_of_call(&self, call: &Id) -> Result<Option<String>> {
        let select = query_scalar("SELECT node FROM tool_calls WHERE id = $1 AND node IS NOT NULL");
        Ok(select.bind(&**call).fetch_optional(&self.readers).await?)
    }

    fn leases(&self) -> &AnyPool {
        self.shared.as_ref().map_or(&self.writer, |shared| &shared.leases)
    }
}
