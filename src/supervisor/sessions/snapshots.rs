//! Making, listing and deleting a session's snapshots. Each is a [copy](super::copies) with a record in its folder, so it
//! goes when the session's files do.

use std::{fs, sync::Arc};

use super::{
    LiveSandbox, Session, Sessions,
    copies::{Copier, WorkspaceCopy},
    workspace::LockedWorkspace,
};
use crate::{
    model::*,
    resources::Work,
    store::format::{decode, encode},
};

const RECORD: &str = "snapshot.json";

/// Who wants a snapshot.
pub enum Wanted {
    ByAgent(Option<Name>),
    /// Before a call acts. At the limit, it takes the place of the oldest other that an approver wanted.
    ByApprover {
        name: Name,
        approver: String,
    },
}

impl Sessions {
    /// Oldest first.
    pub(in crate::supervisor) async fn snapshots(&self, session: &Session) -> Result<Vec<Snapshot>> {
        let folder = self.shared.dir.snapshots(&session.id);
        let read = move || {
            let records =
                fs::read_dir(folder).into_iter().flatten().map(|entry| fs::read_to_string(entry?.path().join(RECORD)));
            let mut all = Vec::<Snapshot>::new();
            for record in records {
                match record {
                    Ok(json) => all.extend(decode(&json)),
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                    Err(error) => return Err(Error::provider(error)),
                }
            }
            all.sort_by(|one, other| one.id.cmp(&other.id));
            Ok(all)
        };
        session.account.run(Work::Short, read).await?
    }

    pub(in crate::supervisor) async fn create_snapshot(
        &self,
        copier: Copier,
        live: &Arc<LiveSandbox>,
        workspace: &mut LockedWorkspace,
        wanted: Wanted,
    ) -> Result<Snapshot> {
        let (session, call) = (copier.source.clone(), copier.call.current());
        let _changing = copier.call.unless_stopped(session.snapshots.lock()).await?;
        let existing = self.snapshots(&session).await?;
        let is_by_approver = matches!(wanted, Wanted::ByApprover { .. });
        let replaced = self.make_place(&session, &existing, is_by_approver.then_some(&call))?;
        let (name, created_by) = match wanted {
            Wanted::ByAgent(name) => (name.map_or_else(|| next_number(&existing), Ok)?, call.principal.clone()),
            Wanted::ByApprover { name, approver } => (name, approver),
        };
        if existing.iter().any(|snapshot| snapshot.name == name) {
            return Err(Error::invalid(format_args!("there is a snapshot {:?} already; choose another name", &*name)));
        }

        let mut copy = self.copy_workspace(copier, live, workspace).await?;
        let before_call = is_by_approver.then(|| call.id.clone());
        copy.snapshot = Snapshot { name, created_by, before_call, ..copy.snapshot };
        let place = self.shared.dir.snapshots(&session.id).join(&*copy.snapshot.id);
        let keep = move || {
            fs::write(copy.folder().join(RECORD), encode(&copy.snapshot)).map_err(Error::provider)?;
            copy.keep_at(&place)
        };
        let snapshot = session.account.run(Work::Long, keep).await??;
        if let Some(replaced) = replaced {
            self.remove_snapshot(&session, replaced).await?;
        }
        Ok(snapshot)
    }

    /// Fails if an approver could not have a snapshot taken before this call.
    pub(in crate::supervisor) async fn check_place_before(&self, session: &Session, call: &ToolCall) -> Result<()> {
        self.make_place(session, &self.snapshots(session).await?, Some(call)).map(drop)
    }

    pub(in crate::supervisor) async fn delete_snapshot(&self, copier: &Copier, name: &Name) -> Result<Snapshot> {
        let _changing = copier.call.unless_stopped(copier.source.snapshots.lock()).await?;
        let snapshot = self.find_snapshot(copier, name).await?;
        self.remove_snapshot(&copier.source, &snapshot).await.map(|()| snapshot)
    }

    pub(super) async fn copy_named(&self, copier: Copier, name: &Name) -> Result<WorkspaceCopy> {
        let session = copier.source.clone();
        let _not_deleted = copier.call.unless_stopped(session.snapshots.lock()).await?;
        let snapshot = self.find_snapshot(&copier, name).await?;
        self.copy_snapshot(copier, snapshot).await
    }

    /// A snapshot that is newer than the call is not the one that was meant, or approved.
    async fn find_snapshot(&self, Copier { source, call, .. }: &Copier, name: &Name) -> Result<Snapshot> {
        match self.snapshots(source).await?.into_iter().find(|snapshot| snapshot.name == *name) {
            Some(found) if found.created_at <= call.current().created_at => Ok(found),
            Some(_) => Err(Reason::NotFound.because(format_args!("the snapshot \"{name}\" is newer than this call"))),
            None => Err(Reason::NotFound.because(format_args!("there is no snapshot \"{name}\""))),
        }
    }

    /// Returns the snapshot that must go for a new one, if any must. `before` is the call, if an approver wants it.
    fn make_place<'a>(
        &self,
        session: &Session,
        existing: &'a [Snapshot],
        before: Option<&ToolCall>,
    ) -> Result<Option<&'a Snapshot>> {
        let limit = self.shared.profile(&session.record())?.limits.snapshots as usize;
        if existing.len() < limit {
            return Ok(None);
        }
        let is_needed =
            |snapshot: &Snapshot| before.is_some_and(|call| call.request.snapshot() == Some(&snapshot.name));
        let oldest = existing.iter().find(|it| it.before_call.is_some() && !is_needed(it));
        // An approver's may be one too many, so that no agent can keep it from being taken.
        if before.is_some() && limit > 0 && (oldest.is_some() || existing.len() == limit) {
            return Ok(oldest);
        }
        Err(Error::limit(Reason::DiskLimit, "snapshots", format_args!("a session has at most {limit} snapshots")))
    }

    /// It is moved to the spool first, so that a crash leaves no half of it.
    async fn remove_snapshot(&self, session: &Session, snapshot: &Snapshot) -> Result<()> {
        let folder = self.shared.dir.snapshots(&session.id).join(&*snapshot.id);
        let doomed = self.shared.dir.spool().join(&*snapshot.id);
        let account = session.account.clone();
        let remove = move || fs::rename(folder, &doomed).map_err(Into::into).and_then(|()| account.remove(&doomed));
        Ok(session.account.run(Work::Long, remove).await??)
    }
}

fn next_number(existing: &[Snapshot]) -> Result<Name> {
    let highest = existing.iter().filter_map(|snapshot| snapshot.name.parse::<u32>().ok()).max();
    (u64::from(highest.unwrap_or(0)) + 1).to_string().parse()
}
