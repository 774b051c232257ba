//! The functions that are other servers' tools.

use std::sync::Arc;

use futures::future::join_all;

use super::{
    Caller, Ruling, Supervisor, Target,
    accepting::pick,
    gate::{Admitted, Job, Submission},
    links::Link,
    output,
    verdict::{Subject, asker},
};
use crate::{
    model::*,
    policy::{Mode, masking::mask},
};

const DESCRIPTION_BYTES: usize = 1000;
/// Of all the definitions that one session is offered, so that they fit in a message.
const OFFER_BYTES: usize = 3 << 20;

/// What a session may use.
pub struct Offer {
    /// None is disabled.
    pub functions: Vec<(Ruling, Option<ToolDefinition>)>,
    /// The connections whose tools are missing from it.
    pub failures: Vec<Error>,
}

impl Supervisor {
    pub async fn list_functions(self: &Arc<Self>, caller: &Caller, key: &SessionKey) -> Result<Offer> {
        let (session, config) = (self.session_for(caller, key).await?, self.config());
        self.detached(async move |this| {
            let record = session.record();
            let allowed =
                config.connections.keys().filter(|name| config.policy().exclusion(asker(&record), name).is_none());
            let (mut all, mut failures, mut bytes): (Vec<_>, _, _) =
                (FunctionName::built_in().map(|it| (it, None)).collect(), Vec::new(), 0);
            for listed in join_all(allowed.map(|name| this.link(&session, name))).await {
                let fitting = listed.and_then(|(_, tools)| {
                    bytes += serde_json::to_vec(&tools).map_or(0, |json| json.len());
                    let too_many = || Error::provider("the connections' definitions are over 3 MiB in all");
                    if bytes <= OFFER_BYTES { Ok(tools) } else { Err(too_many()) }
                });
                match fitting {
                    Ok(tools) => all.extend(tools.into_iter().map(|tool| (tool.function.clone(), Some(tool)))),
                    Err(error) => { tracing::warn!(session = %session.id, error = &*mask(&error.message), "some tools are not offered"); failures.push(error); }
                }
            }
            let rulings = all.into_iter().map(|(function, tool)| {
                let subject =
                    Subject { definition: tool.as_ref().map(ToolDefinition::digest), ..Subject::of(function) };
                (this.ruling(&record, &subject), tool)
            });
            Ok(Offer { functions: rulings.filter(|(it, _)| it.verdict.mode != Mode::Disabled).collect(), failures })
        })
        .await
    }

    /// With the result as JSON. A pending call comes with none.
    pub async fn call_tool(
        self: &Arc<Self>,
        target: Target,
        request: ToolRequest,
        waits: bool,
    ) -> Result<(Arc<ToolCall>, Option<String>)> {
        let session = self.session_for(&target.caller, &target.key).await?;
        let call = self.submit(&session, Submission::new(target, Request::CallTool(request))).await?;
        let call = if waits { call.settled().await? } else { call.reached(|call| call.revision > 0).await? };
        if !call.is_finished() {
            return Ok((call, None));
        }
        let result = tokio::fs::read_to_string(self.dir.output(&session.id, &call.id, Stream::Stdout)).await;
        let gone = |_| Reason::NotFound.because("the tool has run, and its result is no longer kept").after_start();
        Ok((call, Some(result.map_err(gone)?)))
    }

    /// For a tool: has the call's record say how its server defines it now, which policy and the review then go by.
    pub(super) async fn look_up(&self, job: &Job) -> Result<Option<Arc<Link>>> {
        let record = job.call.current();
        let Request::CallTool(ToolRequest { function, .. }) = &record.request else { return Ok(None) };
        if self.connection(function.connection())?.url.is_none() {
            // First, and not to be cut short by a cancellation.
            self.resume(&job.session).await?;
        }
        let (link, tools) = job.call.unless_stopped(self.link(&job.session, function.connection())).await??;
        let tool = pick(tools, function)?;
        let pin =
            Some(ToolPin { digest: tool.digest(), description: shorten(&tool.description, DESCRIPTION_BYTES).into() });
        if record.tool != pin {
            let pinned = self.update(&job.call, |call| {
                call.tool = pin;
                call.rule = self.verdict(&job.session.record(), &Subject::of_call(call, &record.request)).rule();
                Ok(())
            });
            pinned.await?;
        }
        Ok(Some(link))
    }

    /// The result is kept as the call's stdout.
    pub(super) async fn use_tool(
        &self,
        Job { session, call }: &Job,
        admitted: Admitted,
        request: &ToolRequest,
    ) -> Result<()> {
        let Admitted { link, slot, workspace, .. } = admitted;
        drop(workspace);
        let (link, began) = (link.ok_or_else(|| Error::provider("the call has no server"))?, std::time::Instant::now());
        let answer = call.unless_stopped(link.call(request)).await.map_err(Error::after_start)?;
        let json = answer.inspect_err(|error| {
            if error.reason == Reason::ProviderError {
                session.links.forget(request.function.connection());
            }
        })?;
        drop(slot);

        let path = self.dir.output(&session.id, &call.id, Stream::Stdout);
        let keep = async {
            tokio::fs::create_dir_all(self.dir.outputs(&session.id)).await.map_err(Error::provider)?;
            output::Writer::new(path, call, Stream::Stdout, link.settings.max_result.0).append(json.into()).await
        };
        keep.await.map_err(Error::after_start)?;
        let result = CommandResult { output: *call.output.borrow(), wall_time: began.elapsed(), ..Default::default() };
        let output = result.output;
        self.finish(call, |call| {
            call.result = Some(result);
            call.finish(Outcome::Succeeded);
        })
        .await;
        self.prune_output(session, output).await;
        Ok(())
    }
}
