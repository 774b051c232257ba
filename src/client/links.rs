//! Making links.

use std::time::Duration;

use anyhow::Result;

use super::{Workspace, new_request_id};
use crate::proto::*;

impl Workspace {
    /// Waits for approval, if that is needed.
    pub async fn link(&self, target: create_link_request::Target, duration: Option<Duration>) -> Result<Link> {
        let request = CreateLinkRequest {
            session: self.session.clone(),
            request_id: new_request_id(),
            target: Some(target),
            duration: duration.map(TryInto::try_into).transpose()?,
        };
        loop {
            match self.client.sandbox().create_link(request.clone()).await?.into_inner() {
                CreateLinkResponse { link: Some(link), .. } => return Ok(link),
                CreateLinkResponse { call, .. } => self.client.reached(call, CallState::Running).await?,
            };
        }
    }
}
