//! The route `/files`, by which files' content goes in and out.

use axum::{
    body::Body,
    http::{header, request::Parts},
    response::IntoResponse,
};
use futures::{StreamExt, TryStreamExt, channel::mpsc, stream::iter};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Sandbox, files::name_in, upload};
use crate::{
    client::new_request_id,
    e2b::{
        body::{Intake, query},
        problem::{Answer, Kind},
    },
    proto::*,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FileQuery {
    path: Option<String>,
    username: Option<String>,
}

impl Sandbox {
    pub(super) async fn download(&self, head: &Parts) -> Answer {
        let path = self.path_in(head)?.ok_or_else(|| Kind::Invalid.because("the request needs a path"))?;
        let request =
            ReadFileRequest { session: self.reference(), request_id: new_request_id(), path, ..Default::default() };
        loop {
            let mut messages = self.client.sandbox().read_file(request.clone()).await?.into_inner();
            let call = messages.message().await?.and_then(|first| first.call).unwrap_or_default();
            if call.state() == CallState::Finished {
                let headers = [
                    (header::CONTENT_TYPE, "application/octet-stream".into()),
                    (header::CONTENT_LENGTH, call.files.first().map_or(0, |file| file.size).to_string()),
                ];
                return Ok((headers, Body::from_stream(messages.map_ok(|message| message.data))).into_response());
            }
            self.finished(Some(call)).await?;
        }
    }

    /// All of a request's files are staged by one call, or none is.
    pub(super) async fn upload(&self, mut intake: Intake, head: &Parts, body: Body) -> Answer<Value> {
        let path = self.path_in(head)?;
        intake.take_room(upload::MOST_HELD).await?;
        let (sender, parts) = mpsc::channel(1);
        let first = StageFilesRequest { session: self.reference(), follow_links: true, ..Default::default() };
        let mut sandbox = self.client.sandbox();
        // Either side's error drops the other.
        let staging = async { Ok(sandbox.stage_files(iter([first]).chain(parts)).await?.into_inner().call) };
        let (call, ()) = tokio::try_join!(biased; staging, upload::send(&head.headers, path, body, sender))?;
        drop(intake);
        let call = self.client.whole(self.finished(call).await?).await?;
        Ok(call
            .files
            .iter()
            .map(|file| json!({ "name": name_in(&file.path), "type": "file", "path": file.path }))
            .collect())
    }

    fn path_in(&self, head: &Parts) -> Answer<Option<String>> {
        let FileQuery { path, username } = query(&head.uri)?;
        self.check_file_user(username.as_deref()).map(|()| path)
    }
}
