//! A session that a client has opened.

use anyhow::Result;

use super::Client;
use crate::proto::{OpenSessionRequest, Session, SessionRef};

/// An open session, with the generation that it had when it was opened.
#[derive(Clone)]
pub struct Workspace {
    pub client: Client,
    pub session: Option<SessionRef>,
}

impl Client {
    pub async fn open(&self, opening: OpenSessionRequest) -> Result<Workspace> {
        Ok(self.workspace(self.open_session(opening).await?))
    }

    pub async fn open_session(&self, opening: OpenSessionRequest) -> Result<Session> {
        Ok(self.sandbox().open_session(opening).await?.into_inner())
    }

    pub fn workspace(&self, Session { org, conversation, generation, .. }: Session) -> Workspace {
        Workspace { client: self.clone(), session: Some(SessionRef { org, conversation, generation }) }
    }
}
