//! Finding a session: in memory, in the store, or on another node.

use std::sync::Arc;

use super::{
    Sessions,
    key_locks::KeyGuard,
    request_ids::MOST_LOADED,
    session::{Session, deleted, not_found},
};
use crate::{model::*, supervisor::access::Caller};

impl Sessions {
    /// A session that is out of the caller's reach is reported as missing.
    pub(in crate::supervisor) async fn find_for(&self, caller: &Caller, key: &SessionKey) -> Result<Arc<Session>> {
        check_reach(caller, key)?;
        let session = self.find(key).await?;
        session.is_within_reach_of(caller).then_some(session).ok_or_else(|| not_found(key))
    }

    /// Where the relative paths of a request to this session start.
    pub async fn folders(&self, caller: &Caller, key: &SessionKey) -> Result<Folders> {
        Ok(self.images.folders_of(&self.find_for(caller, key).await?.record()))
    }

    pub(in crate::supervisor) async fn find(&self, key: &SessionKey) -> Result<Arc<Session>> {
        let session = match self.loaded(key) {
            Some(session) => session,
            None => self.load(key, &self.loading.lock(key).await).await?.ok_or_else(|| not_found(key))?,
        };
        session.check_exists().map(|()| session)
    }

    /// Brings a session into memory. `None` means that there is none, and that its conversation was not deleted.
    pub(super) async fn load(&self, key: &SessionKey, _loading: &KeyGuard<'_>) -> Result<Option<Arc<Session>>> {
        if let Some(session) = self.loaded(key) {
            return Ok(Some(session));
        }
        match self.shared.store.session(key).await? {
            Some(mut record) => {
                self.place_if_lost(&mut record).await?;
                if record.node != self.shared.store.node() {
                    return Err(Error::moved());
                }
                let session = Session::new(record, &self.shared.resources);
                for job in self.shared.store.untold_jobs(&session.id).await? {
                    session.note_ended_job(job);
                }
                let keys = self.shared.store.request_keys(key, MOST_LOADED + 1).await?;
                if keys.len() <= MOST_LOADED {
                    session.request_ids.fill(&keys);
                }
                session.permissions.read_stored(&self.shared.store, &session.id).await?;
                Ok(Some(self.in_memory.lock().entry(key.clone()).or_insert(session).clone()))
            }
            None if self.shared.store.is_deleted(key).await? => Err(deleted()),
            None => Ok(None),
        }
    }

    pub(in crate::supervisor) fn loaded(&self, key: &SessionKey) -> Option<Arc<Session>> {
        self.in_memory.lock().get(key).cloned()
    }

    /// A stored record, with the changes that have not been saved yet.
    pub(super) fn freshest(&self, stored: SessionRecord) -> SessionRecord {
        self.loaded(&stored.key).map_or(stored, |session| session.record())
    }

    /// The conversation's session or, once that is gone, a stand-in that has its identity and no workspace.
    pub(in crate::supervisor) async fn find_or_archived(
        &self,
        caller: &Caller,
        key: &SessionKey,
    ) -> Result<Arc<Session>> {
        check_reach(caller, key)?;
        let gone = match self.find(key).await {
            Err(error) if !error.recoverable() => error,
            _ => return self.find_for(caller, key).await,
        };
        let owner = self.shared.store.publisher(key).await?.ok_or(gone)?;
        if !caller.reaches(&key.org, &owner.agent) {
            return Err(not_found(key));
        }
        let (profile, _) = self.shared.profile_for(&key.org, &owner.agent, None)?;
        let record = SessionRecord::new(owner, profile, Name::default(), String::new());
        let archive = Session::new(record, &self.shared.resources);
        Ok(self.archives.lock().entry(archive.id.clone()).or_insert(archive).clone())
    }

    /// The node that has a conversation, or is to have it. `None` is this one. The agent and the profile matter only
    /// for placing a new session.
    pub async fn node_of(&self, key: &SessionKey, agent: &Name, profile: Option<Name>) -> Result<Option<Node>> {
        if self.loaded(key).is_some() {
            return Ok(None);
        }
        let node = match self.shared.store.session(key).await? {
            Some(mut record) => {
                self.place_if_lost(&mut record).await?;
                record.node
            }
            None => {
                self.choose_node(key, self.shared.profile_for(&key.org, agent, profile).ok().map(|(_, it)| it.image))
            }
        };
        self.cluster.other_node(&node).await
    }

    /// Gives a node to a session that has lost its own.
    pub(super) async fn place_if_lost(&self, record: &mut SessionRecord) -> Result<()> {
        if record.node.is_empty() && self.cluster.is_member() {
            let chosen = self.choose_node(&record.key, self.shared.profile(record).ok().map(|profile| profile.image));
            record.node = self.shared.store.place_session(&record.id, &chosen).await?;
        }
        Ok(())
    }

    fn choose_node(&self, key: &SessionKey, image: Option<String>) -> String {
        self.cluster.choose_node(key, image.and_then(|image| self.images.approved_digest(&image).ok()))
    }
}

/// Comes before any look at the conversation, so that nothing about one that is out of reach shows in the error.
fn check_reach(caller: &Caller, key: &SessionKey) -> Result<()> {
    caller.reaches_conversation(key).then_some(()).ok_or_else(|| not_found(key))
}
