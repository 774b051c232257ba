//! Replaces a workspace with one of its snapshots.

use std::time::Duration;

use super::{
    Sessions,
    copies::{Copier, settle_arrivals},
    session::Life,
};
use crate::{model::*, resources::blocking};

/// How long the session's other calls have to end. Their sandbox must outlast them, since the restore may yet fail.
const END_TIMEOUT: Duration = Duration::from_secs(30);

impl Sessions {
    /// Ends the session's other calls and its processes, and starts a new generation from a copy of the snapshot. If it
    /// fails, the files are as they were. `then` runs before any new call can begin.
    pub(in crate::supervisor) async fn restore<F: Future<Output = Result<()>>>(
        &self,
        copier: Copier,
        name: &Name,
        then: impl FnOnce(Snapshot) -> F,
    ) -> Result<()> {
        let Copier { source: session, call, .. } = copier.clone();
        let copy = self.copy_named(copier, name).await?;
        let reset = Reset::new(ResetCause::Restored, [].into_iter());
        let Snapshot { storage, layout, .. } = copy.snapshot.clone();
        let apply = |record: &mut SessionRecord| {
            record.start_generation(reset.clone());
            (record.storage, record.layout) = (Some(storage), layout.clone());
        };
        let next_record = || {
            let mut next = session.record();
            next.check_generation(call.current().generation)?;
            apply(&mut next);
            Result::<_>::Ok(next)
        };
        let mut replacement = Life { live: self.open_copy(&session, &next_record()?, &copy).await?, permit: None };

        let swap = async {
            let _admission = call.unless_stopped(session.admission.lock()).await?;
            let ending = session.end_calls(Reason::Cancelled.because("the workspace was restored"), Some(&call.id));
            let stuck = |_| Error::provider("the session's other calls have not ended");
            tokio::time::timeout(END_TIMEOUT, ending).await.map_err(stuck)?;

            let mut life = session.life.lock().await;
            session.check_usable()?;
            let next = next_record()?;
            let workspace = WorkspaceId::of_session(&next);
            let (account, arrival) = (session.account.clone(), self.shared.dir.arrival(&workspace));
            let snapshot = blocking(move || account.remove(&arrival).map(|()| copy.arrive_at(&arrival))).await???;
            let change = next.change(&call.current().principal, "session.restored").with("snapshot", name);
            self.shared.store.reset_session(&next, change).await?;
            session.edit(apply);

            session.server_links.clear();
            life.halt().await;
            life.live = replacement.live.take();
            // If this fails, the next start of the sandbox does it.
            let (shared, account) = (self.shared.clone(), session.account.clone());
            let _ = blocking(move || settle_arrivals(&shared.dir, &account, &workspace)).await;
            drop(life);
            then(snapshot).await
        };
        let outcome = swap.await;
        replacement.halt().await;
        outcome
    }
}
