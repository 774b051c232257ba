//! Making, listing and ending grants. Policy says what they lift.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use crate::{
    model::*,
    policy::guard,
    supervisor::{
        access::{Authorized, Caller, rights},
        sessions::{Session, Sessions},
        shared::{Shared, log_failure},
    },
};

const DEFAULT_DURATION: Duration = Duration::from_hours(1);
const GRANTS_PER_SESSION: usize = 64;

pub struct Grants {
    shared: Arc<Shared>,
    sessions: Arc<Sessions>,
}

/// What an approver adds to an approval.
#[derive(Default)]
pub struct Giving {
    pub scopes: Vec<Scope>,
    pub duration: Option<Duration>,
    /// Whether a snapshot is taken before the call acts.
    pub snapshot_first: bool,
}

impl Grants {
    pub(super) fn new(shared: Arc<Shared>, sessions: Arc<Sessions>) -> Arc<Self> {
        Arc::new(Self { shared, sessions })
    }

    /// One page of the grants in force, newest first, and the id below which the next page starts.
    pub async fn list(
        &self,
        caller: &Authorized<rights::ListGrants>,
        asked: GrantFilter,
        page: &Page,
    ) -> Result<(Vec<Grant>, Option<Id>)> {
        let org = caller.org_filter(asked.org)?;
        let filter = GrantFilter { org, user: caller.user().cloned(), agents: caller.agents().into(), ..asked };
        let mut grants = self.shared.store.list_grants(&filter, page).await?;
        let next = (grants.len() > page.size).then(|| grants[page.size - 1].id.clone());
        grants.truncate(page.size);

        let config = self.shared.config();
        let policy = config.policy();
        grants.retain(|it| policy.honours(it) && caller.oversees(&it.holder, &it.scope.function(), policy));
        grants.iter_mut().for_each(|grant| grant.expires_at = policy.end_of(grant));
        Ok((grants, next))
    }

    /// How long a grant lasts unless its giver says otherwise, and how long at most.
    pub fn durations(&self) -> [Duration; 2] {
        let longest = self.shared.config().approvals.max_grant;
        [DEFAULT_DURATION.min(longest), longest]
    }

    /// A command that has started under the grant goes on.
    pub async fn revoke(self: &Arc<Self>, caller: Authorized<rights::RevokeGrant>, id: Id) -> Result<Grant> {
        let this = self.clone();
        let work = async move {
            let config = this.shared.config();
            let is_visible = |it: &Grant| caller.oversees(&it.holder, &it.scope.function(), config.policy());
            let grant = this.shared.store.grant(&id).await?.filter(is_visible);
            let grant = grant.ok_or_else(|| Reason::NotFound.because(format_args!("no grant {id} is in force")))?;
            this.end(&grant, &caller.principal(), "it was revoked").await?;
            Ok(Grant { expires_at: Timestamp::now(), ..grant })
        };
        self.shared.tasks.detach(work).await
    }

    /// The grants that would come with `giver`'s approval of a call. They are stored with that decision.
    pub(super) fn draft(&self, giver: &Caller, call: &ToolCall, giving: Giving) -> Result<Vec<Grant>> {
        let Giving { mut scopes, duration, .. } = giving;
        if let Request::RequestHost(request) = &call.request {
            scopes.push(Scope::Host(request.host.clone()));
        }
        if scopes.is_empty() {
            return duration.map_or(Ok(Vec::new()), |_| Err(Error::invalid("a duration needs a grant")));
        }
        let duration = self.duration(duration)?;
        let session =
            self.sessions.loaded(&call.key).ok_or_else(|| Reason::AlreadyDecided.because("the call has ended"))?;
        let config = self.shared.config();
        let held = session.grants().iter().filter(|grant| grant.expires_at > Timestamp::now()).count();
        if held + scopes.len() > GRANTS_PER_SESSION {
            let advice = format_args!("a conversation holds at most {GRANTS_PER_SESSION} grants; revoke some");
            return Err(Error::limit(Reason::InvalidArgument, "grants_per_session", advice));
        }
        let created_at = Timestamp::now();
        let draft = |scope: Scope| {
            guard::check_names("a grant", [&*scope.to_string()])?;
            if !giver.oversees(&call.provenance(), &scope.function(), config.policy()) {
                let why = format_args!("{scope} needs {} in the organization's self_approval", scope.function());
                return Err(Reason::PermissionDenied.because(why));
            }
            Ok(Grant {
                id: Id::generate(),
                holder: call.provenance(),
                generation: call.generation,
                commands: if scope == Scope::Edits { commands_for_edits(&session, call)? } else { Vec::new() },
                scope,
                call_id: call.id.clone(),
                giver: giver.principal(),
                giver_user: giver.user().cloned(),
                giver_token: giver.token().map(|token| token.id.clone()),
                created_at,
                expires_at: created_at + duration,
            })
        };
        scopes.into_iter().map(draft).collect()
    }

    /// Brings a session's copy of its grants up to date.
    pub(super) async fn read_stored(&self, session: &Session) -> Result<()> {
        session.permissions.read_stored(&self.shared.store, &session.id).await
    }

    /// Makes sure that a session relies on no grant that has ended, on whichever node that happened.
    pub(super) async fn drop_ended(&self, session: &Session) -> Result<()> {
        if session.permissions.has_grants() { self.read_stored(session).await } else { Ok(()) }
    }

    /// Ends each grant of `edits` whose commands are all over.
    pub(super) async fn end_spent_edits(&self, session: &Session) -> Result<()> {
        let is_over = |command: &Id| session.calls().iter().all(|call| call.id != *command);
        for spent in session.grants().iter().filter(|it| it.scope == Scope::Edits && it.commands.iter().all(is_over)) {
            self.end(spent, DAEMON, "its command has ended").await?;
        }
        Ok(())
    }

    /// Closes the hosts of grants that end with a token, or on another node. It never returns.
    pub(in crate::supervisor) async fn follow_revocations(self: Arc<Self>, mut revocations: watch::Receiver<()>) {
        while revocations.changed().await.is_ok() {
            for session in self.sessions.all_in_memory() {
                while let failure @ Err(_) = self.drop_ended(&session).await {
                    log_failure(failure);
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    /// Ends the grants that the configuration no longer allows, so that a later change does not bring them back.
    pub(in crate::supervisor) async fn end_disallowed(&self) -> Result<()> {
        let config = self.shared.config();
        let mut page = Page { size: 1000, before: None };
        loop {
            let grants = self.shared.store.list_grants(&GrantFilter::default(), &page).await?;
            let Some(last) = grants.last() else { return Ok(()) };
            page.before = Some(last.id.clone());
            for grant in grants.iter().filter(|grant| !config.policy().honours(grant)) {
                self.end(grant, DAEMON, "the configuration no longer allows it").await?;
            }
        }
    }

    async fn end(&self, grant: &Grant, principal: &str, cause: &str) -> Result<()> {
        self.shared.store.end_grant(grant, principal, cause).await?;
        if let Some(session) = self.sessions.loaded(&grant.holder.key) {
            session.permissions.forget(&grant.id).await;
        }
        Ok(())
    }

    fn duration(&self, asked: Option<Duration>) -> Result<Duration> {
        let [usual, longest] = self.durations();
        let problem = match asked.unwrap_or(usual) {
            _ if longest.is_zero() => "grants are turned off by approvals.max_grant; approve without one".into(),
            duration if duration.is_zero() || duration > longest => {
                format!("a grant lasts for more than zero, and for {} at most", humantime::format_duration(longest))
            }
            duration => return Ok(duration),
        };
        Err(Error::limit(Reason::InvalidArgument, "max_grant", problem))
    }
}

/// With a command, `edits` is for that command. With a write, it is for the commands that had started before that.
fn commands_for_edits(session: &Session, call: &ToolCall) -> Result<Vec<Id>> {
    let commands = match call.request.command() {
        Some(_) => vec![call.id.clone()],
        None => {
            let running = session.running_approved_commands();
            let earlier = session.calls().into_iter().filter(|it| it.current().started_at <= Some(call.created_at));
            earlier.map(|it| it.id.clone()).filter(|id| running.contains(id)).collect()
        }
    };
    let pointless =
        || Error::invalid("edits is for a command, and none from before this write is running; approve without it");
    if commands.is_empty() { Err(pointless()) } else { Ok(commands) }
}
