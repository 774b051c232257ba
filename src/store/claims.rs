//! Enforces the limits of users and organizations across a cluster. It counts the records themselves, so a slot is
//! taken by the write that starts a call and freed by the one that ends it.

use sqlx::{AnyConnection, query, query_as};

use super::Store;
use crate::model::*;

impl Store {
    /// Checks that the claim fits the cluster's limits now. Outside a cluster, only the daemon's own count applies.
    pub async fn check_room(&self, claim: &Claim) -> Result<()> {
        match self.shared {
            Some(_) => self.count(&mut *self.readers.acquire().await?, claim).await,
            None => Ok(()),
        }
    }

    /// Like `check_room`, but holds a lock so that nobody else takes the slot before the transaction ends.
    pub(super) async fn reserve(&self, tx: &mut AnyConnection, claim: Option<&Claim>) -> Result<()> {
        let Some(claim) = claim else { return Ok(()) };
        lock(tx, &format!("{} {}", claim.kind, claim.org)).await?;
        self.count(tx, claim).await
    }

    async fn count(&self, connection: &mut AnyConnection, claim: &Claim) -> Result<()> {
        macro_rules! among {
            ($rows:literal) => {
                concat!(
                    "SELECT COUNT(*) FILTER (WHERE user_name = $1), COUNT(*), ",
                    "(SELECT COUNT(*) FROM nodes WHERE id = $2 AND lost = 0) FROM ",
                    $rows,
                    " AND org = $3"
                )
            };
        }
        let count = query_as(match claim.kind {
            Counted::Sessions => among!("sessions WHERE state = 'live'"),
            Counted::Pending => among!("tool_calls WHERE state <> 'finished' AND state = 'pending'"),
            Counted::Commands => among!(
                "tool_calls WHERE state <> 'finished' AND state = 'running' \
                 AND (function IN ('run_command', 'run_interactive') OR function LIKE '%.%')"
            ),
        });
        let count = count.bind(&*claim.user).bind(&self.node).bind(&*claim.org);
        match count.fetch_one(connection).await? {
            (user, org, 1i64) => claim.check([user, org, 0].map(|count: i64| count as usize)),
            _ => Err(Error::moved()),
        }
    }
}

/// Takes a named lock until the transaction ends. The audit log's lock must be taken last.
pub(super) async fn lock(tx: &mut AnyConnection, name: &str) -> Result<()> {
    // There, all writes go through one connection.
    if tx.backend_name() == "SQLite" {
        return Ok(());
    }
    query("INSERT INTO locks VALUES ($1) ON CONFLICT (name) DO UPDATE SET name = $1").bind(name).execute(tx).await?;
    Ok(())
}
