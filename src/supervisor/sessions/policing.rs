//! Checks that go over every running sandbox, for what its cgroup does not hold it to.

use std::collections::HashSet;

use super::{Session, Sessions};
use crate::{model::Id, resources::blocking};

impl Sessions {
    /// Kills the commands of each session whose sockets hold too much memory. Returns whether there was one.
    pub(in crate::supervisor) async fn enforce_socket_limits(&self) -> bool {
        let busy = self.all_in_memory().into_iter().filter(|session| has_processes(session));
        let rehearsing = self.all_in_memory().into_iter().filter_map(|session| session.rehearsal.lock().upgrade());
        let sandboxes: Vec<_> = busy.filter_map(|session| session.settled_sandbox()).chain(rehearsing).collect();
        let enforce = move || sandboxes.iter().filter(|live| live.sandbox.enforce_socket_limit()).count() > 0;
        blocking(enforce).await.unwrap_or(true)
    }

    /// `watched` are the sessions that had processes the last time. Idle sandboxes are not touched, since one that is
    /// held is not suspended.
    pub(in crate::supervisor) async fn adjust_weights(&self, watched: &mut HashSet<Id>) {
        let watched_before = std::mem::take(watched);
        let mut sandboxes = Vec::new();
        for session in self.all_in_memory() {
            let has_processes = has_processes(&session);
            if !has_processes && !watched_before.contains(&session.id) {
                continue;
            }
            let sandbox = session.settled_sandbox();
            // One that could not be reached is tried again, so that it is not left with a low weight.
            if has_processes || sandbox.is_none() {
                watched.insert(session.id.clone());
            }
            sandboxes.extend(sandbox.map(|live| (live, has_processes)));
        }
        let adjust = move || {
            for (live, has_processes) in sandboxes {
                live.sandbox.adjust_weight(has_processes);
            }
        };
        let _ = blocking(adjust).await;
    }
}

fn has_processes(session: &Session) -> bool {
    !session.processes().is_empty() || !session.server_links.is_empty()
}
