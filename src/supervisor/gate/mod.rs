//! The one way to a function:
//!
//! ```text
//! validate -> policy -> record -> [approval] -> [slot] -> check again -> act -> record
//! ```
//!
//! `submission` takes a request in, and `admission` walks it through the other steps in a task of its own, so that no
//! step depends on a connection. `function` says what the gate must know of each function.

mod admission;
mod admitted;
mod approvals;
mod call;
mod calls;
mod connections;
mod credentials;
mod function;
mod grants;
mod inputs;
mod jobs;
mod loopback;
mod output;
mod output_pipe;
mod reader;
mod recovery;
mod rehearsals;
mod reviews;
mod slots;
mod snapshots;
mod states;
mod submission;
mod verdicts;
mod watching;

use std::sync::Arc;

pub use admitted::{Admission, Admitted, Screened};
pub use approvals::Approvals;
pub use calls::Calls;
pub use connections::{ConnectionView, Connections, Offer, ToolView};
pub use credentials::{findings_for, weigh_credentials};
pub use function::{Binds, DescribeCall, Function, Needs};
pub use grants::{Giving, Grants};
pub use inputs::Spooled;
pub use jobs::AtWork;
pub use output::{Chunk, OutputLog};
pub use output_pipe::OutputPipe;
pub use reader::{Content, Piece, ReadOnlyFiles, WorkspaceReader, stream_file};
pub use rehearsals::{Rehearsals, Rehearsing};
pub use reviews::Reviews;
use slots::Slots;
pub use submission::{Attachments, Submission, Submitted, Target};
pub use verdicts::{Explanation, Inquiry, Ruling, Verdicts};
pub use watching::Event;

use super::{
    cluster::Cluster,
    governance::{AcceptedTools, Agents},
    images::Images,
    sessions::Sessions,
    shared::{Gauge, Shared},
    webhooks::Webhooks,
};

pub struct Gate {
    shared: Arc<Shared>,
    sessions: Arc<Sessions>,
    calls: Arc<Calls>,
    verdicts: Arc<Verdicts>,
    reviews: Arc<Reviews>,
    connections: Arc<Connections>,
    grants: Arc<Grants>,
    rehearsals: Arc<Rehearsals>,
    approvals: Arc<Approvals>,
    slots: Arc<Slots>,
}

/// The parts of the supervisor that the gate is built on.
pub struct Dependencies {
    pub shared: Arc<Shared>,
    pub cluster: Arc<Cluster>,
    pub sessions: Arc<Sessions>,
    pub images: Arc<Images>,
    pub agents: Arc<Agents>,
    pub accepted_tools: Arc<AcceptedTools>,
    pub webhooks: Arc<Webhooks>,
}

impl Gate {
    pub(super) fn new(dependencies: Dependencies) -> Arc<Self> {
        let Dependencies { shared, cluster, sessions, images, agents, accepted_tools, webhooks } = dependencies;
        let calls = Calls::new(shared.clone(), cluster, sessions.clone(), webhooks, DescribeCall::summary);
        let verdicts = Verdicts::new(shared.clone(), images, agents, accepted_tools.clone());
        let reviews = Reviews::new(shared.clone(), sessions.clone(), calls.clone());
        let connections =
            Connections::new(shared.clone(), sessions.clone(), calls.clone(), verdicts.clone(), accepted_tools);
        let grants = Grants::new(shared.clone(), sessions.clone());
        let slots = Arc::new(Slots::new(shared.clone(), calls.clone()));
        let rehearsals = Arc::new(Rehearsals {
            shared: shared.clone(),
            sessions: sessions.clone(),
            calls: calls.clone(),
            verdicts: verdicts.clone(),
            reviews: reviews.clone(),
            slots: slots.clone(),
        });
        let approvals = Approvals::new(
            shared.clone(),
            calls.clone(),
            verdicts.clone(),
            reviews.clone(),
            connections.clone(),
            grants.clone(),
            rehearsals.clone(),
        );
        Arc::new(Self { shared, sessions, calls, verdicts, reviews, connections, grants, rehearsals, approvals, slots })
    }

    pub fn calls(&self) -> &Arc<Calls> {
        &self.calls
    }

    pub fn verdicts(&self) -> &Verdicts {
        &self.verdicts
    }

    pub fn reviews(&self) -> &Reviews {
        &self.reviews
    }

    pub fn connections(&self) -> &Arc<Connections> {
        &self.connections
    }

    pub fn grants(&self) -> &Arc<Grants> {
        &self.grants
    }

    pub fn rehearsals(&self) -> &Rehearsals {
        &self.rehearsals
    }

    pub fn approvals(&self) -> &Approvals {
        &self.approvals
    }

    pub fn gauges(&self) -> [Gauge; 3] {
        [
            ("running_commands", "Commands that hold a slot", self.slots.taken()),
            ("queued_commands", "Commands that wait for a slot", self.slots.waiting()),
            ("pending_approvals", "Calls that wait for a decision", self.approvals.pending_count()),
        ]
    }
}
