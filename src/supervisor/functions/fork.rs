//! The function `fork_session`.

use std::{sync::Arc, time::Duration};

use crate::{
    model::*,
    policy::guard::{self, Field},
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Function, Gate, Needs, Target},
    },
};

/// A name that holds a credential is refused here, so the call has no field to scan.
pub async fn fork_session(
    gate: &Arc<Gate>,
    target: Target<rights::ForkSession>,
    request: ForkRequest,
) -> Result<Arc<ToolCall>> {
    let names = [request.snapshot.as_deref(), request.user.as_deref(), Some(&*request.conversation)];
    guard::check_names("a name", names.into_iter().flatten())?;
    gate.call(target, request).await?.settled().await
}

impl Function for ForkRequest {
    type Right = rights::ForkSession;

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
        self.conversation.to_string()
    }

    fn subject(&self) -> Option<&str> {
        None
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        let snapshot = self.snapshot.iter().map(|name| ("snapshot", name.to_string()));
        let user = self.user.iter().map(|name| ("user", name.to_string()));
        snapshot.chain(user).chain([("new_conversation", self.conversation.to_string())]).collect()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    async fn act(call: Admitted<Self>) -> Result<()> {
        call.fork().await?;
        call.succeed(|_| {}).await
    }
}
