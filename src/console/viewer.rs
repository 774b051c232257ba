//! The signed-in user, and the state that every page's handler receives.

use std::{sync::Arc, time::Duration};

use axum::{Extension, extract::State};
use futures::{Stream, StreamExt};

use crate::{
    model::{Digest, Result, SessionKey},
    supervisor::{
        Authorized, Caller, Supervisor, Target,
        rights::{Right, Rule},
    },
};

pub type Shared = State<Arc<Supervisor>>;

/// How soon a page that streams notices that its reader has signed out.
const RECHECK: Duration = Duration::from_secs(15);

/// Someone who has signed in.
#[derive(Clone)]
pub struct Viewer {
    pub caller: Caller,
    /// The CSRF token that each of the viewer's forms carries.
    pub csrf: Digest,
    /// The secret in the viewer's session cookie.
    pub secret: String,
}

pub type Viewing = Extension<Viewer>;

impl Viewer {
    /// Checks that the viewer has the right `R`, and returns the proof that a use case requires.
    pub fn authorize<R: Right>(&self) -> Result<Authorized<R>> {
        self.caller.authorize()
    }

    /// Whether the viewer has this right. Pages use it to choose which links and buttons to show.
    pub fn may(&self, rule: Rule) -> bool {
        self.caller.check(rule).is_ok()
    }

    /// Where a function goes that the viewer calls. Nobody acts for an agent in the console.
    pub fn as_operator<R: Right>(&self, key: SessionKey) -> Result<Target<R>> {
        Ok(Target {
            caller: self.authorize()?,
            key,
            generation: None,
            request_id: None,
            time_limit: None,
            as_operator: true,
        })
    }

    /// Passes `items` through until the viewer's sign-in or token ends.
    pub fn while_signed_in<S: Stream>(
        &self,
        supervisor: &Arc<Supervisor>,
        items: S,
    ) -> impl Stream<Item = S::Item> + use<S> {
        let supervisor = supervisor.clone();
        let secret = self.secret.clone();
        let mut revocations = supervisor.tokens.watch_revocations();
        items.take_until(tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
            while supervisor.sign_ins.identify(&secret).await.is_ok() {
                let _ = tokio::time::timeout(RECHECK, revocations.changed()).await;
            }
        })))
    }
}
