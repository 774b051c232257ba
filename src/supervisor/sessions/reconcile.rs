//! Brings sessions in line with the conversations that a runtime still has.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use super::Sessions;
use crate::{
    model::*,
    supervisor::access::{Authorized, rights},
};

pub struct Reconciliation {
    pub caller: Authorized<rights::Reconcile>,
    pub org: Name,
    pub scope: Name,
    /// The server's time just before the runtime read its list of conversations.
    pub as_of: Timestamp,
    /// The digests of the live conversations' ids. Digests have a fixed size, which bounds the memory used.
    pub live: HashSet<Digest>,
    pub allow_empty: bool,
    pub dry_run: bool,
    /// Whether another node forwarded this request. That node then handles the rest of the cluster.
    pub is_forwarded: bool,
}

#[derive(Default)]
pub struct Reconciled {
    pub retired: Vec<ConversationId>,
    pub restored: Vec<ConversationId>,
    /// The other nodes that have something to change, each with those of its conversations that are listed.
    pub elsewhere: Vec<(Node, Vec<ConversationId>)>,
}

impl Sessions {
    pub async fn reconcile(self: &Arc<Self>, asked: Reconciliation) -> Result<Reconciled> {
        if asked.live.is_empty() && !asked.allow_empty {
            return Err(Error::invalid("an empty list would retire every session; confirm it with allow_empty"));
        }
        if asked.as_of > Timestamp::now() {
            return Err(Error::invalid("as_of is in the future; take it from ListSessions' server_time"));
        }
        let this = self.clone();
        let work = async move {
            let mut changed = Reconciled::default();
            let mut theirs: BTreeMap<String, Vec<SessionRecord>> = BTreeMap::new();
            let mut own = Vec::new();
            for mut stored in this.shared.store.sessions_in_scope(&asked.org, &asked.scope).await? {
                if !asked.is_forwarded {
                    this.place_if_lost(&mut stored).await?;
                }
                if stored.node == this.cluster.node_id() {
                    own.push(stored)
                } else {
                    theirs.entry(stored.node.clone()).or_default().push(stored)
                }
            }
            theirs
                .retain(|_, sessions| !asked.is_forwarded && sessions.iter().any(|it| asked.next_state(it).is_some()));
            for (node, sessions) in theirs {
                let listed = sessions.into_iter().filter(|it| asked.lists(it)).map(|it| it.key.conversation).collect();
                changed.elsewhere.extend(this.cluster.other_node(&node).await?.map(|node| (node, listed)));
            }
            for stored in own {
                let record = this.freshest(stored);
                let moved = match asked.next_state(&record) {
                    Some(_) if !asked.dry_run => this.move_session(&record.key, &asked).await?,
                    planned => planned,
                };
                match moved {
                    Some(SessionState::Retired) => changed.retired.push(record.key.conversation),
                    Some(_) => changed.restored.push(record.key.conversation),
                    None => {}
                }
            }
            Ok(changed)
        };
        self.shared.tasks.detach(work).await
    }

    async fn move_session(&self, key: &SessionKey, asked: &Reconciliation) -> Result<Option<SessionState>> {
        self.shared.tasks.check_running()?;
        let session = match self.find(key).await {
            Err(error) if !error.recoverable() => return Ok(None),
            found => found?,
        };
        // The state is decided again, now that nothing can use the session.
        let _admission = session.admission.lock().await;
        let (Ok(()), Some(state)) = (session.check_exists(), asked.next_state(&session.record())) else {
            return Ok(None);
        };
        session.end_calls(Reason::Cancelled.because("the session was retired"), None).await;
        let action = if state == SessionState::Retired { "session.retired" } else { "session.restored" };
        let change = session.record().change(&asked.caller.principal(), action);
        self.rest(&session, &mut *session.life.lock().await, state, Some(change)).await?;
        Ok(Some(state))
    }
}

impl Reconciliation {
    fn lists(&self, session: &SessionRecord) -> bool {
        self.live.contains(&Digest::of(session.key.conversation.as_bytes()))
    }

    fn next_state(&self, session: &SessionRecord) -> Option<SessionState> {
        let is_listed = self.lists(session);
        match session.state {
            _ if !self.caller.reaches(&session.key.org, &session.agent) => None,
            SessionState::Retired => is_listed.then_some(SessionState::Suspended),
            _ => (!is_listed && session.last_used_at < self.as_of).then_some(SessionState::Retired),
        }
    }
}
