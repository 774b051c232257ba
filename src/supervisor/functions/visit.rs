//! `forward_port` for a visitor, who may be any stranger. A visitor chooses only the port: all who ask for one share a
//! call, and none learns why it was refused.

use std::{future::pending, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::Stream;
use tokio_stream::wrappers::ReceiverStream;

use super::connect;
use crate::{
    model::*,
    supervisor::{
        access::{Caller, rights},
        gate::{Gate, Submitted, Target},
    },
};

/// How many of a session's ports may be open to visitors, waiting, or lately refused.
const MAX_PORTS: usize = 16;
/// How long one visit waits for approval. The call goes on waiting.
const APPROVAL_WAIT: Duration = Duration::from_secs(25);
/// For how long a port is not asked for again, once its call has been rejected or has failed.
const AFTER_REJECTION: Duration = Duration::from_mins(10);
const AFTER_FAILURE: Duration = Duration::from_secs(10);

/// Makes one connection, and returns what the server sends.
pub async fn visit_port(
    gate: &Arc<Gate>,
    target: Target<rights::ForwardPort>,
    port: u16,
    inbound: impl Stream<Item = Result<Bytes>> + Send + 'static,
) -> Result<ReceiverStream<Result<Bytes>>> {
    let visit = async {
        let call = call_for(gate, target, port).await?;
        let running = tokio::time::timeout(
            APPROVAL_WAIT,
            call.reached(|call| matches!(call.state, CallState::Running | CallState::Finished)),
        )
        .await;
        running.map_err(|_| Error::transient(format_args!("port {port} waits for approval")))??;
        connect(call, port, inbound, pending()).await
    };
    visit.await.map_err(|error| match error.reason {
        Reason::Rejected | Reason::FunctionDisabled | Reason::AgentNotAllowed | Reason::ApprovalExpired => {
            Reason::PermissionDenied.because(format_args!("port {port} is not open to visitors"))
        }
        _ => error,
    })
}

async fn call_for(gate: &Arc<Gate>, target: Target<rights::ForwardPort>, port: u16) -> Result<Submitted> {
    let (visitor, key) = (Caller::clone(&target.caller), target.key.clone());
    let request = ForwardRequest { port, duration: None, is_for_link: true };
    let submission = gate.begin(Target { request_id: None, time_limit: None, ..target }, request.clone()).await?;
    // What policy refuses leaves no record, since strangers could fill the store with those.
    submission.screen()?;
    let session = submission.session().clone();
    let mut known = session.visits.lock().await;
    // An earlier daemon may have left some pending.
    let recovered = session.calls().into_iter().filter(|call| visitor.made(&call.current()));
    let recovered: Vec<_> = recovered.filter(|call| known.iter().all(|it| it.id != call.id)).collect();
    known.extend(recovered);
    known.retain(|call| still_counts(&call.current()));
    match known.iter().find(|call| call.current().request == request.clone().into()) {
        Some(call) => gate.rejoin(&visitor, &key, &call.id).await,
        None if known.len() >= MAX_PORTS => Err(exceeded("ports_of_visitors", MAX_PORTS)),
        None => submission.submit().await.inspect(|call| known.push(call.handle().clone())),
    }
}

fn still_counts(call: &ToolCall) -> bool {
    let wait = match call.outcome {
        Some(Outcome::Rejected) => AFTER_REJECTION,
        Some(Outcome::Failed) => AFTER_FAILURE,
        _ => Duration::ZERO,
    };
    call.finished_at.is_none_or(|end| end + wait > Timestamp::now())
}
