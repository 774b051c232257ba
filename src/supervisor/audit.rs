//! Reading and checking the audit log.

use std::pin::pin;

use futures::TryStreamExt;

use super::{Caller, Supervisor};
use crate::model::*;

impl Supervisor {
    /// The flag says whether another page follows.
    pub async fn list_audit(
        &self,
        caller: &Caller,
        org: Option<Name>,
        oldest_first: bool,
        beyond: Option<i64>,
        size: usize,
    ) -> Result<(Vec<AuditEntry>, bool)> {
        self.store.list_audit(&caller.org_filter(org)?, oldest_first, beyond, size).await
    }

    /// Returns the number of entries and the head. `saved` is an earlier head, which must still be in the chain.
    pub async fn verify_audit(&self, saved: Option<&str>) -> Result<(u64, String)> {
        let is_head = |(number, hash): (&str, &str)| number.parse::<u64>().is_ok() && hash.parse::<Digest>().is_ok();
        if saved.is_some_and(|head| !head.split_once(':').is_some_and(is_head)) {
            return Err(Error::invalid("a head is SEQUENCE:HASH, as an earlier check gave it"));
        }
        let broken = |problem: std::fmt::Arguments| Err(Reason::AuditBroken.because(problem));
        let mut entries = pin!(self.store.whole_audit());
        let (mut count, mut head, mut unvouched, mut unseen) = (0, "0:".to_owned(), None, saved);
        while let Some(entry) = entries.try_next().await? {
            let (sequence, follows) =
                (entry.sequence, format!("{}:{}", entry.sequence.saturating_sub(1), entry.previous));
            if entry.due_hash() != entry.hash {
                return broken(format_args!("entry {sequence} has been edited or moved"));
            } else if follows != head && count > 0 {
                return broken(format_args!("an entry before {sequence} has been removed or rewritten"));
            } else if follows != head {
                unvouched = Some(follows.clone());
            }
            unvouched.take_if(|start| entry.change.action == AUDIT_PRUNED && entry.change.subject == *start);
            (count, head) = (count + 1, entry.head());
            unseen.take_if(|saved| *saved == head || *saved == follows);
        }
        match (unvouched, unseen) {
            (Some(_), _) => broken(format_args!("the oldest entries have been removed, and not by retention")),
            (_, Some(saved)) => {
                broken(format_args!("{saved} is not in the log: it was cut off, rewritten, or is past retention"))
            }
            _ => Ok((count, head)),
        }
    }
}
