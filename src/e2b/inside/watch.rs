//! Watching a folder: as a stream, or as a watcher that is polled. A watcher's id is its call's.

use std::time::Duration;

use async_stream::try_stream;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Sandbox;
use crate::{
    client::new_request_id,
    e2b::{
        body::stream_response,
        problem::{Answer, Kind, not_offered},
        waiting::{CancelOnDrop, reached},
    },
    proto::*,
};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Watch {
    path: String,
    recursive: bool,
    include_entry: bool,
    allow_network_mounts: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct OfWatcher {
    watcher_id: String,
}

impl Sandbox {
    pub(super) async fn watch(self, asked: Watch) -> Answer {
        let id = self.start_watch(asked).await?;
        let guard = CancelOnDrop::new(&self.client, &id);
        Ok(stream_response(try_stream! {
            let _guard = guard;
            yield json!({ "start": {} });
            loop {
                let wait = self.time_left().map_or(self.keepalive, |left| left.min(self.keepalive));
                if wait.is_zero() {
                    Err(Kind::Late.because("the watch's timeout has passed"))?;
                }
                let events = self.take_events(&id, wait).await?;
                if events.is_empty() {
                    yield json!({ "keepalive": {} });
                }
                for event in events {
                    yield json!({ "filesystem": event });
                }
            }
        }))
    }

    pub(super) async fn create_watcher(&self, asked: Watch) -> Answer<Value> {
        Ok(json!({ "watcherId": self.start_watch(asked).await? }))
    }

    pub(super) async fn watcher_events(&self, OfWatcher { watcher_id }: OfWatcher) -> Answer<Value> {
        Ok(json!({ "events": self.take_events(&watcher_id, Duration::ZERO).await? }))
    }

    pub(super) async fn remove_watcher(&self, OfWatcher { watcher_id: id }: OfWatcher) -> Answer<Value> {
        let request = CancelToolCallRequest { id, ..Default::default() };
        Ok(self.client.calls().cancel_tool_call(request).await.map(|_| json!({}))?)
    }

    async fn start_watch(
        &self,
        Watch { path, recursive, include_entry, allow_network_mounts }: Watch,
    ) -> Answer<String> {
        if include_entry || allow_network_mounts {
            return Err(not_offered("entries or network mounts in a watch"));
        }
        let request = WatchFilesRequest { session: self.reference(), request_id: new_request_id(), path, recursive };
        loop {
            let call = self.client.sandbox().watch_files(request.clone()).await?.into_inner().call.unwrap_or_default();
            if call.state() >= CallState::Running {
                return Ok(call.id);
            }
            reached(&self.client, Some(call), CallState::Running).await?;
        }
    }

    async fn take_events(&self, id: &str, wait: Duration) -> Answer<Vec<Value>> {
        let request = TakeFileEventsRequest { id: id.into(), wait: wait.try_into().ok() };
        match self.client.sandbox().take_file_events(request).await {
            Ok(taken) => Ok(taken.into_inner().events.iter().map(describe).collect()),
            Err(status) => Err(self.explain(status.into()).await),
        }
    }
}

fn describe(event: &FileEvent) -> Value {
    let kind = match event.kind() {
        FileEventKind::Created => "EVENT_TYPE_CREATE",
        FileEventKind::Written => "EVENT_TYPE_WRITE",
        FileEventKind::Removed => "EVENT_TYPE_REMOVE",
        FileEventKind::MovedAway => "EVENT_TYPE_RENAME",
        FileEventKind::Attributes => "EVENT_TYPE_CHMOD",
        FileEventKind::Unspecified => "EVENT_TYPE_UNSPECIFIED",
    };
    json!({ "name": event.path, "type": kind })
}
