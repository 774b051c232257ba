//! A session that a client has opened.

use std::time::Duration;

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

    pub fn workspace(&self, session: Session) -> Workspace {
        Workspace { client: self.clone(), session: Some(session.reference(None)) }
    }
}

impl Session {
    /// Names it, at its present generation, in a request for a function.
    pub(crate) fn reference(&self, time_limit: Option<Duration>) -> SessionRef {
        SessionRef {
            org: self.org.clone(),
            conversation: self.conversation.clone(),
            generation: self.generation,
            time_limit: time_limit.and_then(|limit| limit.try_into().ok()),
        }
    }
}
