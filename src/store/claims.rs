//! The limits of users and organizations across a cluster. What is counted is the records themselves, so a slot is
//! taken by the write that starts a call and freed by the one that ends it.

use sqlx::{AnyConnection, query, query_as};

use super::Store;
use crate::model::*;

impl Store {
    /// Whether there is room at this moment. Outside a cluster the daemon's own count is all there is.
    pub async fn check_room(&self, claim: &Claim) -> Result<()> {
        match self.shared {
            Some(_) => self.count(&mut *self.readers.acquire().await?, claim).await,
            None => Ok(()),
        }
    }

    /// The same, and nobody else takes that room before the transaction ends.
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

/// Held until the transaction ends. The audit log's is taken last.
pub(super) async fn lock(tx: &mut AnyConnection, name: &str) -> Result<()> {
    query("INSERT INTO locks VALUES ($1) ON CONFLICT (name) DO UPDATE SET name = $1").bind(name).execute(tx).await?;
    Ok(())
}
