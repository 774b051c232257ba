//! Starting, suspending, resetting and deleting a session's sandbox.

use std::{
    fs,
    sync::{Arc, atomic::Ordering},
    time::Instant,
};

use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::{
    Caller, SessionView, Supervisor, Target,
    gate::{Job, Submission},
    guard,
    quota::Permit,
    session::{Life, Live, Session},
    sessions::{deleted, not_found},
    state_dir::remove,
    stopping,
};
use crate::{
    config::{Profile, RootMode},
    egress::{self, Egress},
    model::*,
    sandbox::{LaunchError, Root, Spec},
};

impl Supervisor {
    pub async fn reset_workspace(self: &Arc<Self>, target: Target) -> Result<(Arc<ToolCall>, SessionView)> {
        let session = self.session_for(&target.caller, &target.key).await?;
        let call = self.submit(&session, Submission::new(target, Request::ResetWorkspace)).await?.settled().await?;
        Ok((call, self.view(session.record())))
    }

    /// Returns whether there was a session.
    pub async fn delete_conversation(self: &Arc<Self>, caller: Caller, key: SessionKey, purge: bool) -> Result<bool> {
        guard::check_names("a name", [&*key.org, &key.conversation])?;
        self.detached(async move |this| {
            let change = |action| Change::new(Some(&key.org), &caller.principal, action, &key.conversation);
            let loading = this.loading.lock().await;
            let existed = match this.load(&key, &loading).await {
                Ok(Some(session)) if !session.is_within_reach_of(&caller) => return Err(not_found(&key)),
                Ok(Some(session)) => {
                    drop(loading);
                    this.delete_session(&session, change("conversation.deleted").with("session", &session.id)).await?
                }
                Err(error) if error.reason != Reason::ConversationDeleted => return Err(error),
                _ if purge && !caller.agents().is_empty() => {
                    return Err(Reason::PermissionDenied.because("with no session, only a token for all agents purges"));
                }
                _ => {
                    this.store.delete_conversation(&key, change("conversation.deleted")).await?;
                    drop(loading);
                    false
                }
            };
            // Only now, since the calls that were cancelled have written their last records.
            if purge {
                let archive = this.archives.lock().values().find(|archive| archive.key == key).cloned();
                if let Some(archive) = archive {
                    archive.end_calls(Reason::Cancelled.because("the conversation was purged"), None).await;
                }
                // The records go last, so that a repeat finds what a failure has left.
                this.remove_artifacts(&this.store.artifacts_in(&key).await?).await?;
                this.store.purge_conversation(&key, change("conversation.purged")).await?;
            }
            Ok(existed)
        })
        .await
    }

    /// Returns whether this is what deleted it.
    async fn delete_session(&self, session: &Session, change: Change) -> Result<bool> {
        let _admission = session.admission.lock().await;
        let life = session.life.lock().await;
        self.store.delete_conversation(&session.key, change).await?;
        let existed = session.gone.set(deleted()).is_ok();
        drop(life);
        self.evacuate(session, Reason::Cancelled.because("the conversation was deleted"), None).await;
        self.discard(session).await?;
        tracing::info!(session = %session.id, "conversation deleted");
        Ok(existed)
    }

    /// The function `reset_workspace`.
    pub(super) async fn reset(&self, job: &Job) -> Result<()> {
        let session = &job.session;
        let _admission = job.call.unless_stopped(session.admission.lock()).await?;
        self.evacuate(session, Reason::Cancelled.because("the workspace was reset"), Some(&job.call.id)).await;
        let principal = &job.call.current().principal;
        self.erase_for(principal, session, &mut *session.life.lock().await, ResetCause::Requested).await?;
        self.finish(&job.call, |call| call.finish(Outcome::Succeeded)).await;
        Ok(())
    }

    /// The session's sandbox, started if need be.
    pub(super) async fn resume(&self, session: &Arc<Session>) -> Result<Arc<Live>> {
        let mut life = session.life.lock().await;
        self.check_running()?;
        session.check_usable()?;
        if life.live.as_ref().is_some_and(|live| !live.sandbox.is_alive()) {
            tracing::warn!(session = %session.id, "the sandbox has died");
            halt(&mut life).await;
        }
        let permit = life.permit.take().map_or_else(|| self.permit_to_live(session), Ok)?;
        let (live, _image_kept) = match life.live.clone() {
            Some(live) => (live, None),
            None => {
                let kept = self.image_lock.read().await;
                (self.start_sandbox(session, &mut life).await?, Some(kept))
            }
        };
        life.live = Some(live.clone());
        let storage = Some(self.host.storage());
        if (session.record().state, session.record().storage) != (SessionState::Live, storage) {
            let woken = |record: &mut SessionRecord| (record.state, record.storage) = (SessionState::Live, storage);
            if let Err(error) = self.save(session, &mut life, None, woken).await {
                // Files that are in memory last only while their sandbox does.
                if session.record().storage != Some(WorkspaceStorage::Memory) {
                    halt(&mut life).await;
                }
                return Err(error);
            }
        }
        life.permit = Some(permit);
        Ok(live)
    }

    pub(super) fn permit_to_live(&self, session: &Session) -> Result<Permit> {
        self.live_sessions.take(&session.claim(Counted::Sessions, &self.config()))
    }

    async fn start_sandbox(&self, session: &Arc<Session>, life: &mut Life) -> Result<Arc<Live>> {
        match session.record().storage {
            Some(WorkspaceStorage::Memory) => self.erase(session, life, ResetCause::Restarted).await?,
            Some(stored) if stored != self.host.storage() => self.erase(session, life, ResetCause::Damaged).await?,
            _ => {}
        }
        if let Some(live) = self.launch(session).await? {
            return Ok(live);
        }
        self.erase(session, life, ResetCause::Damaged).await?;
        self.launch(session).await?.ok_or_else(|| Error::provider("a new disk could not be mounted"))
    }

    /// `None` means that the disk is damaged.
    pub(super) async fn launch(&self, session: &Session) -> Result<Option<Arc<Live>>> {
        let record = session.record();
        let (profile, format_disk) = (self.profile(&record)?, record.storage.is_none());
        if format_disk {
            self.dir.check_free_space(self.config().storage.min_free)?;
            // Only a workspace's files hold a retired image in place.
            let digest = self.approved_image(&record.image).or_else(|_| self.approved_image(&profile.image))?;
            session.edit(|record| record.image = digest);
        }
        let (image, began) = (self.image(&session.record().image)?, Instant::now());
        fs::create_dir_all(self.dir.outputs(&session.id)).map_err(Error::provider)?;
        let (spec, disk, host) = (spec_for(&profile, image.root), self.dir.disk(&session.id), self.host.clone());
        session.edit(|record| record.writable_root = spec.writable_root);
        let launched = match format_disk.then(|| self.take_spare(&spec, &disk)).flatten() {
            Some(spare) => Ok(spare),
            None => spawn_blocking(move || host.launch(&spec, &disk, format_disk)).await?,
        };
        let (sandbox, sockets) = match launched {
            Ok(launched) => launched,
            Err(LaunchError::DamagedDisk) => return Ok(None),
            Err(LaunchError::Fault(fault)) => return Err(Error::provider(fault)),
        };

        self.metrics.sandbox_start.observe(began.elapsed().as_secs_f64());

        let config = self.config.clone();
        let policy = move || {
            let config = config.read();
            let profile = config.profiles.get(&record.profile);
            egress::Policy {
                allowlist: profile.map(|profile| profile.network.clone()).unwrap_or_default(),
                secrets: profile.map(|profile| profile.secrets.clone()).unwrap_or_default(),
                network: config.network.clone(),
                max_connections: profile.map_or(0, |profile| profile.limits.connections as usize),
            }
        };
        let span = tracing::info_span!(parent: None, "egress", session = %session.id);
        let egress =
            span.in_scope(|| Egress::serve(sockets, self.authority.clone(), policy)).map_err(Error::provider)?;
        Ok(Some(Arc::new(Live {
            sandbox,
            egress,
            limits: profile.limits,
            env: image.env,
            forwarded: Arc::default(),
            stopped: CancellationToken::new(),
        })))
    }

    /// Moves a session with no calls to `state`, keeping its files and as little else as it can.
    pub(super) async fn rest(
        &self,
        session: &Session,
        life: &mut Life,
        state: SessionState,
        change: Option<Change>,
    ) -> Result<()> {
        session.links.clear();
        if self.host.storage() == WorkspaceStorage::Disk {
            halt(life).await;
        }
        life.permit = None;
        let erase_at =
            (state == SessionState::Retired).then(|| Timestamp::now() + self.config().lifecycle.retire_grace);
        self.save(session, life, change, |record| (record.state, record.erase_at) = (state, erase_at)).await?;
        tracing::info!(session = %session.id, %state, "session at rest");
        Ok(())
    }

    /// Ends every call but `spared`, and the sandbox. The caller holds `admission`.
    async fn evacuate(&self, session: &Session, why: Error, spared: Option<&Id>) {
        let ending = session.end_calls(why, spared);
        // Frees the calls that wait on the sandbox. One of them may yet start it again.
        halt(&mut *session.life.lock().await).await;
        ending.await;
        session.links.clear();
        halt(&mut *session.life.lock().await).await;
    }

    /// Starts a new generation, with no files.
    pub(super) async fn erase(&self, session: &Session, life: &mut Life, cause: ResetCause) -> Result<()> {
        self.erase_for(DAEMON, session, life, cause).await
    }

    async fn erase_for(&self, principal: &str, session: &Session, life: &mut Life, cause: ResetCause) -> Result<()> {
        halt(life).await;
        session.check_exists()?;
        let reset = self.store.describe_reset(&session.record(), cause).await?;
        let doomed = match cause {
            ResetCause::Expired | ResetCause::Retired => self.dir.session(&session.id),
            _ => self.dir.disk(&session.id),
        };
        // After a crash between this and the record, the missing disk brings the same reset about.
        spawn_blocking(move || remove(&doomed)).await??;

        let apply = |record: &mut SessionRecord| record.start_generation(reset.clone());
        let mut next = session.record();
        apply(&mut next);
        self.store.reset_session(&next, next.change(principal, "session.reset").with("cause", cause)).await?;
        session.edit(apply);
        tracing::info!(session = %session.id, %cause, "workspace reset");
        Ok(())
    }

    /// Removes what is left of a session whose record is gone.
    pub(super) async fn discard(&self, session: &Session) -> Result<()> {
        let dir = self.dir.session(&session.id);
        spawn_blocking(move || remove(&dir)).await??;
        self.sessions.lock().retain(|_, own| own.id != session.id);
        Ok(())
    }

    /// Stores a change, and only then makes it.
    pub(super) async fn save(
        &self,
        session: &Session,
        _: &mut Life,
        entry: Option<Change>,
        change: impl Fn(&mut SessionRecord),
    ) -> Result<()> {
        session.check_exists()?;
        session.unsaved.store(false, Ordering::Release);
        let mut next = session.record();
        let was_live = next.state == SessionState::Live;
        change(&mut next);
        let claim =
            (!was_live && next.state == SessionState::Live).then(|| session.claim(Counted::Sessions, &self.config()));
        let saved = self.store.save_session(&next, entry, claim).await;
        saved.inspect_err(|_| session.unsaved.store(true, Ordering::Release))?;
        session.apply_saved(change);
        Ok(())
    }

    /// For a daemon that is stopping.
    pub(super) async fn put_away(&self, session: &Session) {
        let _admission = session.admission.lock().await;
        self.evacuate(session, stopping(), None).await;
        let suspend = |record: &mut SessionRecord| {
            if record.state == SessionState::Live {
                record.state = SessionState::Suspended;
            }
        };
        if let Err(error) = self.save(session, &mut *session.life.lock().await, None, suspend).await {
            tracing::warn!(session = %session.id, %error, "the next start will suspend the session");
        }
    }
}

pub(super) fn spec_for(profile: &Profile, root: Root) -> Spec {
    Spec { root, writable_root: profile.root == RootMode::Writable, limits: profile.limits.clone() }
}

/// Stops the sandbox, if there is one.
pub(super) async fn halt(life: &mut Life) {
    life.permit = None;
    if let Some(live) = life.live.take() {
        live.stopped.cancel();
        live.egress.stop();
        let _ = spawn_blocking(move || live.sandbox.stop()).await;
    }
}
