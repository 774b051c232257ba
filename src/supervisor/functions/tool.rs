//! The functions that are other servers' tools. A tool's result is kept as its call's stdout.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    model::*,
    policy::guard::Field,
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Function, Gate, Needs, Target},
    },
};

/// Returns the call, and the result as JSON. A call that has not finished comes with none.
pub async fn call_tool(
    gate: &Arc<Gate>,
    target: Target<rights::CallTool>,
    request: ToolRequest,
    waits: bool,
) -> Result<(Arc<ToolCall>, Option<String>)> {
    let call = gate.call(target, request).await?;
    let record = if waits { call.settled().await? } else { call.reached(|call| call.revision > 0).await? };
    if !record.is_finished() {
        return Ok((record, None));
    }
    let result =
        tokio::fs::read_to_string(call.shared().dir.output(&record.session_id, &record.id, Stream::Stdout)).await;
    let gone = |_| Reason::NotFound.because("the tool has run, and its result is no longer kept").after_start();
    Ok((record, Some(result.map_err(gone)?)))
}

impl Function for ToolRequest {
    type Right = rights::CallTool;

    fn needs(&self) -> Needs<'_> {
        Needs::Connection(&self.function)
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        vec![Field::ToolArguments(self)]
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.arguments.clone()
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

    async fn act(mut call: Admitted<Self>) -> Result<()> {
        let link = call.link()?;
        let began = Instant::now();
        let answer = call.handle().unless_stopped(link.call(&call.request)).await.map_err(Error::after_start)?;
        if answer.as_ref().is_err_and(|error| error.reason == Reason::ProviderError) {
            call.session().server_links.forget(call.request.function.connection());
        }
        let json = answer?;
        call.release_slot();

        let keep = async {
            tokio::fs::create_dir_all(call.shared().dir.outputs(&call.session().id)).await.map_err(Error::provider)?;
            call.output_log(Stream::Stdout, link.settings.max_result.0).append(json.into()).await
        };
        keep.await.map_err(Error::after_start)?;
        let result = CommandResult { output: call.finish_output(), wall_time: began.elapsed(), ..Default::default() };
        call.succeed(|record| record.result = Some(result)).await?;
        call.prune_output(false).await;
        Ok(())
    }
}
