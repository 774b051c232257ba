//! Remembers which review of a call each approver has looked at, so that the next can be compared with it.
//!
//! It is context and binds nothing. None of it outlasts the daemon.

use std::{collections::VecDeque, sync::Arc};

use super::Reviews;
use crate::{
    model::*,
    supervisor::access::{Authorized, rights::ReadReviewFile},
};

/// The most approvers that one call remembers.
const MAX_LOOKS: usize = 8;

#[derive(Default)]
pub struct Looks(VecDeque<Look>);

struct Look {
    approver: String,
    latest: Arc<ToolCall>,
    /// The last one before it that was of another review.
    earlier: Option<Arc<ToolCall>>,
}

impl Reviews {
    /// Notes that the caller looks at this record. Returns the one with the review that they saw before, if there is one.
    pub async fn note_look(
        &self,
        caller: &Authorized<ReadReviewFile>,
        record: &Arc<ToolCall>,
    ) -> Option<Arc<ToolCall>> {
        let call = self.calls.find_for(caller, &record.id).await.ok()?;
        let Looks(looks) = &mut *call.looks.lock();
        let approver = describe_approver(&caller.principal(), caller.user().map(|user| &**user));
        let last = looks.iter().position(|look| look.approver == approver).and_then(|at| looks.remove(at));
        let changes = |call: &ToolCall| call.review.as_ref().map(|review| review.changes);
        let earlier = last
            .and_then(|last| if changes(&last.latest) == changes(record) { last.earlier } else { Some(last.latest) });
        looks.truncate(MAX_LOOKS - 1);
        looks.push_front(Look { approver, latest: record.clone(), earlier: earlier.clone() });
        earlier
    }
}
