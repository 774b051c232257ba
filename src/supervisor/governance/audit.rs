//! Reading and checking the audit log.

use std::{pin::pin, sync::Arc};

use futures::TryStreamExt;

use crate::{
    model::*,
    supervisor::{
        access::{Authorized, rights},
        shared::Shared,
    },
};

/// How the keys start of the host's settings that have a say in every organization's modes. `%` stands for any name.
const HOST_POLICY_KEYS: [&str; 6] =
    ["functions.", "commands.", "approvals.", "credentials.", "profiles.%.network.ask", "profiles.%.root"];

pub struct Audit {
    shared: Arc<Shared>,
}

impl Audit {
    pub(in crate::supervisor) fn new(shared: Arc<Shared>) -> Self {
        Self { shared }
    }

    /// One page of entries, from beyond a sequence number on, and whether another page follows.
    pub async fn list(
        &self,
        caller: &Authorized<rights::ListAuditEntries>,
        org: Option<Name>,
        oldest_first: bool,
        beyond: Option<i64>,
        size: usize,
    ) -> Result<(Vec<AuditEntry>, bool)> {
        let filter = AuditFilter { org: caller.org_filter(org)?, ..AuditFilter::default() };
        self.shared.store.list_audit(&filter, oldest_first, beyond, size).await
    }

    /// One page of the entries that match, newest first, and the sequence number below which the next page starts. An
    /// organization also gets the changes to the host's settings that shape its modes.
    pub async fn search(
        &self,
        caller: &Authorized<rights::ListAuditEntries>,
        asked: AuditFilter,
        before: Option<i64>,
        size: usize,
    ) -> Result<(Vec<AuditEntry>, Option<i64>)> {
        let filter = AuditFilter { org: caller.org_filter(asked.org)?, host_keys: &HOST_POLICY_KEYS, ..asked };
        let (mut entries, more) = self.shared.store.list_audit(&filter, false, before, size).await?;
        let next = entries.last().filter(|_| more).map(|last| last.sequence);
        let config = self.shared.config();
        let is_of_foreign_tool = |org, key: &str| {
            let function = key.strip_prefix("functions.").and_then(|it| it.trim_matches('"').parse().ok());
            function
                .is_some_and(|it: FunctionName| it.tool().is_some() && !config.policy().allows(org, it.connection()))
        };
        entries.retain(|it| filter.org.as_ref().is_none_or(|org| !is_of_foreign_tool(org, &it.change.subject)));
        Ok((entries, next))
    }

    /// Checks the whole chain. Returns the number of entries that the caller may read, and the last of those as the
    /// head. `saved` is an earlier head, which must still be in the chain.
    pub async fn verify(&self, caller: &Authorized<rights::VerifyAudit>, saved: Option<&str>) -> Result<(u64, String)> {
        let is_head = |(number, hash): (&str, &str)| number.parse::<u64>().is_ok() && hash.parse::<Digest>().is_ok();
        if saved.is_some_and(|head| !head.split_once(':').is_some_and(is_head)) {
            return Err(Error::invalid("a head is SEQUENCE:HASH, as an earlier check gave it"));
        }
        let broken = |problem: std::fmt::Arguments| Err(Reason::AuditBroken.because(problem));
        let mut entries = pin!(self.shared.store.whole_audit());
        let mut is_first = true;
        let mut head = "0:".to_owned();
        let mut own_count = 0;
        let mut own_head = head.clone();
        // Where a log that has lost its oldest entries begins, until an entry says that retention removed them.
        let mut unexplained_start = None;
        let mut unseen = saved;
        while let Some(entry) = entries.try_next().await? {
            let sequence = entry.sequence;
            let follows = format!("{}:{}", entry.sequence.saturating_sub(1), entry.previous);
            if entry.due_hash() != entry.hash {
                return broken(format_args!("entry {sequence} has been edited or moved"));
            } else if follows != head && !is_first {
                return broken(format_args!("an entry before {sequence} has been removed or rewritten"));
            } else if follows != head {
                unexplained_start = Some(follows.clone());
            }
            unexplained_start.take_if(|start| entry.change.action == AUDIT_PRUNED && entry.change.subject == *start);
            is_first = false;
            head = entry.head();
            if caller.own_org().is_none_or(|org| **org == entry.change.org) {
                own_count += 1;
                own_head.clone_from(&head);
            }
            unseen.take_if(|saved| *saved == head || *saved == follows);
        }
        match (unexplained_start, unseen) {
            (Some(_), _) => broken(format_args!("the oldest entries have been removed, and not by retention")),
            (_, Some(saved)) => {
                broken(format_args!("{saved} is not in the log: it was cut off, rewritten, or is past retention"))
            }
            _ => Ok((own_count, own_head)),
        }
    }
}
