//! Opening, finding and listing sessions.

use std::{os::unix::fs::MetadataExt, sync::Arc};

use super::{Caller, Supervisor, guard, session::Session, verdict::asker};
use crate::{config::Profile, model::*};

/// Who opens a session, and how.
pub struct Opening {
    pub caller: Caller,
    pub key: SessionKey,
    pub user: Name,
    pub agent: Name,
    pub profile: Option<Name>,
    pub scope: Option<Name>,
    pub report: Option<AgentReport>,
}

/// A session as callers see it.
pub struct SessionView {
    pub record: SessionRecord,
    /// Absent if the configuration no longer has it.
    pub profile: Option<ProfileSummary>,
    pub isolation: Vec<Layer>,
}

impl Supervisor {
    pub async fn open_session(self: &Arc<Self>, opening: Opening) -> Result<SessionView> {
        let Opening { caller, key, user, agent, scope, .. } = &opening;
        if !caller.reaches(&key.org, agent) {
            return Err(Reason::PermissionDenied.because(format_args!("this token is not for the agent \"{agent}\"")));
        }
        guard::check_names("a name", [&*key.org, &key.conversation, user, agent].into_iter().chain(scope.as_deref()))?;
        self.detached(async move |this| {
            let (session, created) = this.find_or_create(&opening).await?;
            // Under this lock a Reconcile either sees the use, or has already retired the session.
            let _admission = session.admission.lock().await;
            check_match(&session.record(), &opening)?;
            session.check_usable()?;
            this.config().policy().admit(asker(&session.record()))?;
            if let Some(report) = &opening.report {
                this.note_report(&opening.caller, &opening.key.org, &opening.agent, report).await?;
            }
            session.touch();
            if created {
                this.resume(&session).await?;
                if this.live_sessions.taken() >= this.config().concurrency.sessions_per_host {
                    this.announce().await;
                }
            }
            Ok(this.view(session.record()))
        })
        .await
    }

    pub async fn get_session(&self, caller: &Caller, key: &SessionKey) -> Result<SessionView> {
        Ok(self.view(self.session_for(caller, key).await?.record()))
    }

    /// The flag says whether another page follows.
    pub async fn list_sessions(
        &self,
        caller: &Caller,
        filter: SessionFilter,
        page: &Page,
    ) -> Result<(Vec<SessionView>, bool)> {
        let filter = SessionFilter { org: caller.org_filter(filter.org)?, agents: caller.agents().into(), ..filter };
        let stored = self.store.list_sessions(&filter, page).await?;
        let more = stored.len() > page.size;
        Ok((stored.into_iter().take(page.size).map(|record| self.view(self.freshest(record))).collect(), more))
    }

    /// What its commands use, if it has a sandbox here, and how much of its disk is taken, if it has one.
    pub fn use_of(&self, record: &SessionRecord) -> (Option<Load>, Option<u64>) {
        let live = self.in_use(&record.key).and_then(|session| session.life.try_lock().ok()?.live.clone());
        let stored = || self.dir.disk(&record.id).metadata().ok().map(|found| found.blocks() * 512);
        let disk = live.as_ref().and_then(|live| live.sandbox.disk_used()).or_else(stored);
        (live.map(|live| live.sandbox.load()), disk)
    }

    pub(super) async fn session_for(&self, caller: &Caller, key: &SessionKey) -> Result<Arc<Session>> {
        let session = self.session(key).await?;
        session.is_within_reach_of(caller).then_some(session).ok_or_else(|| not_found(key))
    }

    pub(super) async fn session(&self, key: &SessionKey) -> Result<Arc<Session>> {
        let session = match self.in_use(key) {
            Some(session) => session,
            None => self.load(key, &self.loading.lock().await).await?.ok_or_else(|| not_found(key))?,
        };
        session.check_exists().map(|()| session)
    }

    /// Brings a session into use. `None` means that there is none, and that its conversation was not deleted.
    pub(super) async fn load(
        &self,
        key: &SessionKey,
        _loading: &tokio::sync::MutexGuard<'_, ()>,
    ) -> Result<Option<Arc<Session>>> {
        if let Some(session) = self.in_use(key) {
            return Ok(Some(session));
        }
        match self.store.session(key).await? {
            Some(mut record) => {
                self.settle(&mut record).await?;
                (record.node == self.store.node()).then_some(()).ok_or_else(Error::moved)?;
                Ok(Some(self.sessions.lock().entry(key.clone()).or_insert(Session::new(record)).clone()))
            }
            None if self.store.is_deleted(key).await? => Err(deleted()),
            None => Ok(None),
        }
    }

    pub(super) fn in_use(&self, key: &SessionKey) -> Option<Arc<Session>> {
        self.sessions.lock().get(key).cloned()
    }

    /// A stored record, with the changes that have not been saved yet.
    pub(super) fn freshest(&self, stored: SessionRecord) -> SessionRecord {
        self.in_use(&stored.key).map_or(stored, |session| session.record())
    }

    async fn find_or_create(&self, opening: &Opening) -> Result<(Arc<Session>, bool)> {
        if let Some(session) = self.in_use(&opening.key) {
            return Ok((session, false));
        }
        let loading = self.loading.lock().await;
        if let Some(session) = self.load(&opening.key, &loading).await? {
            return Ok((session, false));
        }
        self.check_in_service()?;
        let Opening { key, user, agent, .. } = opening;
        let (name, profile) = self.profile_for(&key.org, agent, opening.profile.clone())?;
        let owner =
            Provenance { session_id: Id::generate(), key: key.clone(), user: user.clone(), agent: agent.clone() };
        let mut record = SessionRecord::new(owner, name, opening.scope.clone().unwrap_or_default(), String::new());
        self.config().policy().admit(asker(&record))?;
        record.image = self.approved_image(&profile.image)?;
        self.image(&record.image)?;
        record.node = self.store.node().into();
        self.dir.check_free_space(self.config().storage.min_free)?;
        let change = record.change(&opening.caller.principal, "session.opened").with("user", user).with("agent", agent);
        let change = change.with("profile", &record.profile).with("image", &record.image);
        let session = Session::new(record);
        // First, so that a session over the limit leaves no record.
        let permit = self.permit_to_live(&session).inspect_err(|error| self.metrics.observe_refusal(error))?;
        self.store.check_room(&session.claim(Counted::Sessions, &self.config())).await?;
        session.life.lock().await.permit = Some(permit);
        self.store.create_session(&session.record(), change).await?;
        self.sessions.lock().insert(opening.key.clone(), session.clone());
        tracing::info!(session = %session.id, org = %opening.key.org, conversation = &*opening.key.conversation, "session opened");
        Ok((session, true))
    }

    /// The profile of a new session. The agent's assignment, if it has one, leaves no choice.
    pub(super) fn profile_for(&self, org: &Name, agent: &Name, asked: Option<Name>) -> Result<(Name, Profile)> {
        let config = self.config();
        let name = match (config.policy().assigned_profile(org, agent), asked) {
            (Some(own), Some(asked)) if *own != asked => {
                return Err(Reason::SessionMismatch.because(format_args!("the agent's profile is \"{own}\"")));
            }
            (own, asked) => asked.or(own.cloned()).unwrap_or_default(),
        };
        let unknown = || Error::invalid(format_args!("the configuration has no profile \"{name}\""));
        let profile = config.profiles.get(&name).ok_or_else(unknown)?.clone();
        Ok((name, profile))
    }

    pub(super) fn profile(&self, session: &SessionRecord) -> Result<Profile> {
        let missing = || format!("the session's profile \"{}\" is no longer in the configuration", session.profile);
        self.config().profiles.get(&session.profile).cloned().ok_or_else(|| Reason::SessionMismatch.because(missing()))
    }

    pub(super) fn view(&self, record: SessionRecord) -> SessionView {
        let profile = self.profile(&record).ok().map(|profile| profile.summary(&record.profile, &record.image));
        SessionView { record, profile, isolation: self.host.layers().to_vec() }
    }
}

fn check_match(record: &SessionRecord, opening: &Opening) -> Result<()> {
    let fields = [
        ("user", &record.user, Some(&opening.user)),
        ("agent", &record.agent, Some(&opening.agent)),
        ("profile", &record.profile, opening.profile.as_ref()),
        ("scope", &record.scope, opening.scope.as_ref()),
    ];
    match fields.into_iter().find(|(_, own, asked)| asked.is_some_and(|asked| asked != *own)) {
        Some((field, ..)) => Err(Reason::SessionMismatch.because(format_args!("the session has another {field}"))),
        None => Ok(()),
    }
}

pub(super) fn not_found(key: &SessionKey) -> Error {
    Reason::SessionNotFound.because(format_args!("\"{}\" has no session for {:?}", key.org, &*key.conversation))
}

pub(super) fn deleted() -> Error {
    Reason::ConversationDeleted.because("the conversation was deleted")
}
