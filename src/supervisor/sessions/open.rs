//! Opening a session, and describing sessions to callers.

use std::sync::Arc;

use super::{Sessions, launch::NEW_WORKSPACE, session::Session};
use crate::{
    model::*,
    policy::{Asker, guard},
    supervisor::access::{Authorized, Tokens, rights},
};

/// A page of sessions ends once their labels have this size, so that it fits in a message.
const LABEL_BYTES_PER_PAGE: usize = 1 << 20;

/// Who opens a session, and how.
pub struct Opening {
    pub caller: Authorized<rights::OpenSession>,
    pub key: SessionKey,
    pub user: Name,
    pub agent: Name,
    pub profile: Option<Name>,
    pub scope: Option<Name>,
    pub report: Option<AgentReport>,
    pub labels: Labels,
    pub lease: Option<Lease>,
    pub works_in_home: bool,
}

/// A session as callers see it.
pub struct SessionView {
    pub record: SessionRecord,
    /// Absent if the configuration no longer has it.
    pub profile: Option<ProfileSummary>,
    pub isolation: Vec<Layer>,
}

impl Sessions {
    pub async fn open(self: &Arc<Self>, opening: Opening) -> Result<SessionView> {
        let Opening { caller, key, user, agent, scope, .. } = &opening;
        if !caller.reaches(&key.org, agent) {
            return Err(Reason::PermissionDenied.because(format_args!("this token is not for the agent \"{agent}\"")));
        }
        guard::check_names("a name", [&*key.org, &key.conversation, user, agent].into_iter().chain(scope.as_deref()))?;
        guard::check_names("a label", opening.labels.texts())?;
        let this = self.clone();
        let work = async move {
            let (session, created) = this.find_or_create(&opening).await?;
            // Under this lock a Reconcile either sees the use, or has already retired the session.
            let _admission = session.admission.lock().await;
            check_match(&session.record(), &opening)?;
            session.check_usable()?;
            this.shared.config().policy().admit(Asker::of(&session.record()))?;
            if let Some(report) = &opening.report {
                this.agents.note_report(&opening.caller, &opening.key.org, &opening.agent, report).await?;
            }
            session.touch();
            if created {
                this.resume(&session).await?;
                if this.live_sessions.taken() >= this.shared.config().concurrency.sessions_per_host {
                    this.cluster.announce().await;
                }
            }
            Ok(this.view(session.record()))
        };
        self.shared.tasks.detach(work).await
    }

    pub async fn get(&self, caller: &Authorized<rights::GetSession>, key: &SessionKey) -> Result<SessionView> {
        Ok(self.view(self.find_for(caller, key).await?.record()))
    }

    pub async fn create_token(
        &self,
        tokens: &Tokens,
        caller: &Authorized<rights::CreateSessionToken>,
        key: &SessionKey,
        role: Role,
        secret: &str,
    ) -> Result<()> {
        let session = self.find_for(caller, key).await?;
        let _alone = session.admission.lock().await;
        session.check_exists()?;
        tokens.create_for_session(caller, &session.record(), role, secret).await
    }

    /// One page of sessions, and whether another follows.
    pub async fn list(
        &self,
        caller: &Authorized<rights::ListSessions>,
        filter: SessionFilter,
        page: &Page,
    ) -> Result<(Vec<SessionView>, bool)> {
        let filter = SessionFilter { org: caller.org_filter(filter.org)?, agents: caller.agents().into(), ..filter };
        let stored = self.shared.store.list_sessions(&filter, page).await?;
        let mut label_bytes = 0;
        let fits = |record: &&SessionRecord| {
            label_bytes += record.labels.size();
            label_bytes <= LABEL_BYTES_PER_PAGE
        };
        let count = stored.iter().take(page.size).take_while(fits).count();
        let more = stored.len() > count;
        Ok((stored.into_iter().take(count).map(|record| self.view(self.freshest(record))).collect(), more))
    }

    /// The flag says whether the session is new.
    async fn find_or_create(&self, opening: &Opening) -> Result<(Arc<Session>, bool)> {
        if let Some(session) = self.loaded(&opening.key) {
            return Ok((session, false));
        }
        let loading = self.loading.lock(&opening.key).await;
        if let Some(session) = self.load(&opening.key, &loading).await? {
            return Ok((session, false));
        }
        self.shared.check_in_service()?;
        let Opening { key, user, agent, .. } = opening;
        let (name, profile) = self.shared.profile_for(&key.org, agent, opening.profile.clone())?;
        let owner =
            Provenance { session_id: Id::generate(), key: key.clone(), user: user.clone(), agent: agent.clone() };
        let mut record = SessionRecord::new(owner, name, opening.scope.clone().unwrap_or_default(), String::new());
        record.labels = opening.labels.clone();
        record.lease = opening.lease;
        record.works_in_home = opening.works_in_home;
        self.shared.config().policy().admit(Asker::of(&record))?;
        record.image = self.images.approved_digest(&profile.image)?;
        self.images.open(&record.image)?;
        record.node = self.shared.store.node().into();
        let change =
            record.change(&opening.caller.principal(), "session.opened").with("user", user).with("agent", agent);
        let change = change.with("profile", &record.profile).with("image", &record.image);
        let session = Session::new(record, &self.shared.resources);
        session.request_ids.fill(&[]);
        session.account.check_room(NEW_WORKSPACE).inspect_err(|error| self.shared.metrics.observe_refusal(error))?;
        // The limits come first, so that a session over one of them leaves no record.
        self.count_as_live(&session).await?;
        self.shared.store.create_session(&session.record(), change).await?;
        self.in_memory.lock().insert(opening.key.clone(), session.clone());
        tracing::info!(session = %session.id, org = %key.org, conversation = &*key.conversation, "session opened");
        Ok((session, true))
    }

    /// Takes a place among the live sessions for one that has no record yet.
    pub(super) async fn count_as_live(&self, session: &Session) -> Result<()> {
        let permit = self.permit_to_live(session).inspect_err(|error| self.shared.metrics.observe_refusal(error))?;
        self.shared.store.check_room(&session.claim(Counted::Sessions, &self.shared.config())).await?;
        session.life.lock().await.permit = Some(permit);
        Ok(())
    }

    pub(in crate::supervisor) fn view(&self, record: SessionRecord) -> SessionView {
        let layout = self.images.layout_of(&record);
        let profile = self.shared.profile(&record).ok().map(|it| it.summary(&record.profile, &record.image, &layout));
        SessionView { record, profile, isolation: self.factory.host().layers().to_vec() }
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
