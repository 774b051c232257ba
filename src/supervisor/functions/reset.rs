//! The function `reset_workspace`.

use std::{sync::Arc, time::Duration};

use crate::{
    model::*,
    policy::guard::Field,
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Function, Gate, Needs, Target},
        sessions::SessionView,
    },
};

pub async fn reset_workspace(
    gate: &Arc<Gate>,
    target: Target<rights::ResetWorkspace>,
) -> Result<(Arc<ToolCall>, SessionView)> {
    let call = gate.call(target, ResetRequest).await?;
    Ok((call.settled().await?, call.session_view()))
}

impl Function for ResetRequest {
    type Right = rights::ResetWorkspace;

    fn needs(&self) -> Needs<'_> {
        Needs::Session
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        Vec::new()
    }

    fn summary(&self, _: &ToolCall) -> String {
        "the workspace".into()
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    fn frees_room(&self) -> bool {
        true
    }

    async fn act(call: Admitted<Self>) -> Result<()> {
        call.reset_workspace().await
    }
}
