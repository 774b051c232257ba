//! Deleting a conversation, with its session.

use std::sync::Arc;

use tokio::sync::MutexGuard;

use super::{
    Sessions,
    session::{Session, deleted, not_found},
};
use crate::{
    model::*,
    policy::guard,
    resources::DatabaseReserve,
    supervisor::access::{Authorized, rights},
};

impl Sessions {
    /// Returns whether there was a session. `purge` also removes the conversation's artifacts and records.
    pub async fn delete_conversation(
        self: &Arc<Self>,
        caller: Authorized<rights::DeleteConversation>,
        key: SessionKey,
        purge: bool,
    ) -> Result<bool> {
        guard::check_names("a name", [&*key.org, &key.conversation])?;
        let this = self.clone();
        let work = async move {
            let change = |action| Change::new(Some(&key.org), &caller.principal(), action, &key.conversation);
            let reserve = &this.shared.resources.space.database_reserve;
            reserve.make_room(DatabaseReserve::FOR_RECORDS);
            let loading = this.loading.lock(&key).await;
            let existed = match this.load(&key, &loading).await {
                Ok(Some(session)) if !session.is_within_reach_of(&caller) => return Err(not_found(&key)),
                Ok(Some(session)) => {
                    drop(loading);
                    let change = change("conversation.deleted").with("session", &session.id);
                    this.delete_session(&session, session.admission.lock().await, change).await?
                }
                Err(error) if error.reason != Reason::ConversationDeleted => return Err(error),
                _ if purge && !caller.agents().is_empty() => {
                    return Err(Reason::PermissionDenied.because("with no session, only a token for all agents purges"));
                }
                _ => {
                    this.shared.store.delete_conversation(&key, change("conversation.deleted")).await?;
                    drop(loading);
                    false
                }
            };
            // The purge comes last, since the calls that were cancelled have written their last records.
            if purge {
                let archive = this.archives.lock().values().find(|archive| archive.key == key).cloned();
                if let Some(archive) = archive {
                    archive.end_calls(Reason::Cancelled.because("the conversation was purged"), None).await;
                }
                // The records go last, so that a repeat finds what a failure has left.
                this.shared.remove_artifact_content(&this.shared.store.artifacts_in(&key).await?).await?;
                reserve.make_room(DatabaseReserve::FOR_HOUSEKEEPING);
                this.shared.store.purge_conversation(&key, change("conversation.purged")).await?;
            }
            Ok(existed)
        };
        self.shared.tasks.detach(work).await
    }

    /// Returns false if another request had already deleted the session.
    pub(super) async fn delete_session(
        &self,
        session: &Session,
        _admission: MutexGuard<'_, ()>,
        change: Change,
    ) -> Result<bool> {
        let life = session.life.lock().await;
        self.shared.store.delete_conversation(&session.key, change).await?;
        let existed = session.gone.set(deleted()).is_ok();
        drop(life);
        self.evacuate(session, Reason::Cancelled.because("the conversation was deleted"), None).await;
        self.discard(session).await?;
        tracing::info!(session = %session.id, "conversation deleted");
        Ok(existed)
    }
}
