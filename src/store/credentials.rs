//! The credentials that approvers have let through, which do not pause a conversation again.

use std::collections::HashSet;

use sqlx::{AnyConnection, query, query_scalar};

use super::Store;
use crate::model::*;

/// The most that one session remembers. Any further value asks each time.
const MAX_PER_SESSION: usize = 4096;

impl Store {
    pub async fn approved_credentials(&self, session: &Id) -> Result<HashSet<Digest>> {
        let select = query_scalar("SELECT digest FROM approved_credentials WHERE session_id = $1").bind(&**session);
        let digests: Vec<String> = select.fetch_all(&self.readers).await?;
        digests.iter().map(|digest| digest.parse()).collect()
    }
}

pub(super) async fn remember(connection: &mut AnyConnection, session: &Id, digests: &[Digest]) -> Result<()> {
    if digests.is_empty() {
        return Ok(());
    }
    let count = query_scalar("SELECT COUNT(*) FROM approved_credentials WHERE session_id = $1").bind(&**session);
    let known: i64 = count.fetch_one(&mut *connection).await?;
    for digest in digests.iter().take(MAX_PER_SESSION.saturating_sub(known as usize)) {
        let insert =
            query("INSERT INTO approved_credentials SELECT id, $2 FROM sessions WHERE id = $1 ON CONFLICT DO NOTHING");
        insert.bind(&**session).bind(digest.to_string()).execute(&mut *connection).await?;
    }
    Ok(())
}
