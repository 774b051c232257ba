//! The function `request_host`.

use std::{sync::Arc, time::Duration};

use crate::{
    model::*,
    policy::guard::Field,
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Function, Gate, Needs, Target},
    },
};

pub async fn request_host(
    gate: &Arc<Gate>,
    target: Target<rights::RequestHost>,
    request: HostRequest,
) -> Result<Arc<ToolCall>> {
    check_reason(&request.reason)?;
    gate.call(target, request).await?.settled().await
}

impl Function for HostRequest {
    type Right = rights::RequestHost;

    fn needs(&self) -> Needs<'_> {
        Needs::Session
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        vec![Field::Text("the host", &mut self.host), Field::Text("the reason", &mut self.reason)]
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.host.clone()
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        vec![("host", self.host.clone()), ("reason", self.reason.clone())]
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// The grant that opens the host was stored with the approval, so nothing is left to do.
    async fn act(call: Admitted<Self>) -> Result<()> {
        call.succeed(|_| {}).await
    }
}
