//! Makes a new conversation whose workspace starts as a copy of another's.

use std::sync::Arc;

use super::{Session, Sessions, copies::Copier, workspace::LockedWorkspace};
use crate::{model::*, policy::Asker, resources::Work};

impl Sessions {
    /// The fork is on its parent's node, and gets none of its grants, snapshots or processes.
    pub(in crate::supervisor) async fn fork(&self, copier: Copier, request: &ForkRequest) -> Result<()> {
        let parent = copier.source.record();
        let key = SessionKey { org: parent.key.org.clone(), conversation: request.conversation.clone() };
        let loading = copier.call.unless_stopped(self.loading.lock(&key)).await?;
        if self.shared.store.session(&key).await?.is_some() || self.shared.store.is_deleted(&key).await? {
            return Err(Reason::SessionMismatch.because("a fork needs a conversation id that has never been used"));
        }
        self.shared.check_in_service()?;
        let user = request.user.clone().unwrap_or(parent.user);
        let owner = Provenance { session_id: Id::generate(), key: key.clone(), user, agent: parent.agent };
        let image = self.images.approved_digest(&parent.image)?;
        let record = SessionRecord {
            labels: parent.labels,
            lease: parent.lease.map(Lease::renewed),
            works_in_home: parent.works_in_home,
            node: parent.node,
            ..SessionRecord::new(owner, parent.profile, parent.scope, image)
        };
        self.shared.config().policy().admit(Asker::of(&record))?;
        let fork = Session::new(record, &self.shared.resources);
        fork.request_ids.fill(&[]);

        let change = fork.record().change(&copier.call.current().principal, "session.forked");
        let change = request.snapshot.iter().fold(change, |change, name| change.with("snapshot", name));
        let made = async {
            self.count_as_live(&fork).await?;
            self.fill_fork(&fork, Copier { account: fork.account.clone(), ..copier }, request.snapshot.as_ref())
                .await?;
            self.shared.store.create_session(&fork.record(), change.with("parent", &parent.key.conversation)).await
        };
        if let Err(error) = made.await {
            self.end_throwaway(&fork).await?;
            return Err(error);
        }
        self.in_memory.lock().insert(fork.key.clone(), fork.clone());
        drop(loading);
        // The fork exists whether or not it can start now. If not, its first call says why.
        let _ = self.resume(&fork).await;
        Ok(())
    }

    async fn fill_fork(&self, fork: &Arc<Session>, copier: Copier, snapshot: Option<&Name>) -> Result<()> {
        let copy = match snapshot {
            Some(name) => self.copy_named(copier, name).await?,
            None => {
                let live = self.resume(&copier.source).await?;
                let mut workspace =
                    copier.call.unless_stopped(LockedWorkspace::acquire(&self.shared, &copier.source)).await?;
                self.copy_workspace(copier, &live, &mut workspace).await?
            }
        };
        fork.edit(|record| {
            (record.storage, record.layout) = (Some(copy.snapshot.storage), copy.snapshot.layout.clone())
        });
        let live = self.open_copy(fork, &fork.record(), &copy).await?;
        fork.life.lock().await.live = live;
        let arrival = self.shared.dir.arrival(&WorkspaceId::of_session(&fork.record()));
        fork.account.run(Work::Long, move || copy.arrive_at(&arrival)).await?.map(drop)
    }
}
