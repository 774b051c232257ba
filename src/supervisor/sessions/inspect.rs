//! What an operator sees of sessions: what they use, what runs in them, and their snapshots. None of it wakes one.

use std::{cmp::Reverse, collections::HashSet, os::unix::fs::MetadataExt, sync::Arc};

use super::{SessionView, Sessions};
use crate::{
    model::*,
    resources::blocking,
    supervisor::access::{Authorized, rights},
};

/// A ranking looks at this many live sessions, and at this many of the newest.
const RANKED: usize = 2000;

pub struct SessionUse {
    pub view: SessionView,
    /// Present if it has a sandbox on this node.
    pub load: Option<Load>,
    /// The bytes in use, if it has a disk on this node.
    pub disk: Option<u64>,
    /// Those in force. After a reload, a sandbox and a disk keep the ones that they were made with.
    pub limits: Limits,
}

#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumString, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Ranking {
    Cpu,
    Memory,
    Processes,
    Disk,
    LastUsed,
}

impl Sessions {
    pub async fn measure(self: &Arc<Self>, views: Vec<SessionView>) -> Result<Vec<SessionUse>> {
        let this = self.clone();
        blocking(move || views.into_iter().map(|view| this.use_of(view)).collect()).await
    }

    /// The `count` sessions that rank highest.
    pub async fn rank(
        self: &Arc<Self>,
        caller: &Authorized<rights::ListSessions>,
        filter: SessionFilter,
        ranking: Ranking,
        count: usize,
    ) -> Result<Vec<SessionUse>> {
        let page = Page { size: RANKED, before: None };
        let (mut views, more) = self.list(caller, filter.clone(), &page).await?;
        if more && filter.state.is_none() {
            let live = SessionFilter { state: Some(SessionState::Live), ..filter };
            views.extend(self.list(caller, live, &page).await?.0);
        }
        let mut seen = HashSet::new();
        views.retain(|view| seen.insert(view.record.id.clone()));
        let mut all = self.measure(views).await?;
        all.sort_by_key(|it| {
            Reverse(match ranking {
                Ranking::Cpu => it.load.map(|load| (load.cores * 1000.0) as u64),
                Ranking::Memory => it.load.map(|load| load.memory),
                Ranking::Processes => it.load.map(|load| load.processes),
                Ranking::Disk => it.disk,
                Ranking::LastUsed => it.view.record.last_used_at.0.try_into().ok(),
            })
        });
        all.truncate(count);
        Ok(all)
    }

    /// The newest `count` of a session's calls that are unfinished or have left something running, with their processes.
    pub async fn running(
        &self,
        caller: &Authorized<rights::GetSession>,
        key: &SessionKey,
        count: usize,
    ) -> Result<Vec<(Arc<ToolCall>, Vec<ProcessInfo>)>> {
        let calls = self.find_for(caller, key).await?.calls();
        let list = move || {
            let calls = calls.iter().rev().map(|call| (call.current(), call.processes()));
            let shown = calls.filter(|(call, _)| call.revision > 0 && call.can_be_cancelled()).take(count);
            shown.map(|(call, processes)| (call, processes.map(|it| it.list()).unwrap_or_default())).collect()
        };
        blocking(list).await
    }

    /// Oldest first.
    pub async fn snapshots_of(
        &self,
        caller: &Authorized<rights::GetSession>,
        key: &SessionKey,
    ) -> Result<Vec<Snapshot>> {
        self.snapshots(&*self.find_for(caller, key).await?).await
    }

    /// This blocks.
    fn use_of(&self, view: SessionView) -> SessionUse {
        let live = self.loaded(&view.record.key).and_then(|session| session.life.try_lock().ok()?.live.clone());
        let image = self.shared.dir.disk(&view.record.id).metadata().ok();
        let mut limits = view.profile.as_ref().map(|profile| profile.limits.clone()).unwrap_or_default();
        if let Some(live) = &live {
            let Limits { memory, cpus, processes, .. } = live.limits;
            limits = Limits { memory, cpus, processes, disk: live.spec.room_in_memory(), ..limits };
        }
        limits.disk = image.as_ref().map_or(limits.disk, |image| Size(image.len()));
        let disk = live.as_ref().and_then(|live| live.sandbox.disk_used()).or(image.map(|image| image.blocks() * 512));
        SessionUse { view, load: live.map(|live| live.sandbox.load()), disk, limits }
    }
}
