//! The function `list_files`.

use std::{sync::Arc, time::Duration};

use crate::{
    model::*,
    policy::guard::Field,
    supervisor::{
        access::rights,
        gate::{Admitted, Binds, Function, Gate, Needs, Target},
    },
};

/// What was found, with no name masked, for the request that waits for it.
struct Found(Arc<Vec<FileInfo>>);

pub async fn list_files(
    gate: &Arc<Gate>,
    target: Target<rights::ListFiles>,
    request: ListRequest,
) -> Result<Arc<ToolCall>> {
    let call = gate.call(target, request).await?;
    let record = call.settled().await?;
    Ok(match call.handed_over::<Found>() {
        Some(found) => Arc::new(ToolCall { files: found.0.clone(), ..ToolCall::clone(&record) }),
        None => record,
    })
}

impl Function for ListRequest {
    type Right = rights::ListFiles;

    fn needs(&self) -> Needs<'_> {
        Needs::Sandbox
    }

    fn binds(&self) -> Binds<'_> {
        Binds::Nothing
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        vec![Field::Path(&mut self.path)]
    }

    fn summary(&self, _: &ToolCall) -> String {
        self.path.to_string()
    }

    fn subject(&self) -> Option<&str> {
        Some(&self.path)
    }

    fn arguments(&self) -> Vec<(&'static str, String)> {
        let after = (!self.after.is_empty()).then(|| ("page_token", hex::encode(&self.after)));
        let skips = self.skips_tool_folders.then(|| ("skip_tool_folders", true.to_string()));
        let depth = self.depth.map(|depth| ("depth", depth.to_string()));
        let watches = self.watches.then(|| ("watch", true.to_string()));
        [Some(("recursive", self.recursive.to_string())), after, skips, depth, watches].into_iter().flatten().collect()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// The page is part of the record, so that a repeat gives the same one.
    async fn act(call: Admitted<Self>) -> Result<()> {
        if call.request.watches {
            return super::watch::act(call).await;
        }
        let request = call.request.clone();
        let listing = call.reader()?.read(|files| files.list(request)).await?;
        let describe = |record: &mut ToolCall| {
            record.set_files(listing.files);
            record.next_page = listing.next;
            call.hand_over(Found(record.files.clone()));
        };
        call.succeed(describe).await
    }
}
