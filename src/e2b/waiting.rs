//! Waiting for a call on behalf of a request that may be given up.

use std::time::Duration;

use super::problem::Answer;
use crate::{
    client::Client,
    proto::{CallState, CancelToolCallRequest, ToolCall},
};

/// How long E2B's SDKs wait for a request by default. It is the time limit of one that does not state its own.
pub const USUAL_PATIENCE: Duration = Duration::from_mins(1);

/// Cancels a call when it is dropped, as it is when its request's connection closes.
pub struct CancelOnDrop(Option<(Client, String)>);

impl CancelOnDrop {
    pub fn new(client: &Client, call_id: &str) -> Self {
        Self(Some((client.clone(), call_id.into())))
    }

    pub fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some((client, id)) = self.0.take() {
            let request = CancelToolCallRequest { id, ..Default::default() };
            tokio::spawn(async move { client.calls().cancel_tool_call(request).await });
        }
    }
}

/// The call, once it has reached `state` or a later one. If it has failed, that is the error.
pub async fn reached(client: &Client, call: Option<ToolCall>, state: CallState) -> Answer<ToolCall> {
    let guard = call.as_ref().map(|call| CancelOnDrop::new(client, &call.id));
    let call = client.reached(call, state).await;
    guard.into_iter().for_each(CancelOnDrop::disarm);
    Ok(call?)
}
