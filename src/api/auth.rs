//! Tells who is calling.

use tonic::{Request, transport::server::UdsConnectInfo};

use super::Api;
use crate::{
    model::{Reason, Result},
    supervisor::Caller,
};

impl Api {
    /// The caller and its message. Only root and the daemon's own user are let in.
    pub(super) async fn enter<T>(&self, request: Request<T>) -> Result<(Caller, T)> {
        let peer = request.extensions().get::<UdsConnectInfo>().and_then(|connection| connection.peer_cred);
        match peer.map(|peer| peer.uid()) {
            Some(uid) if uid == 0 || uid == rustix::process::geteuid().as_raw() => {
                Ok((Caller::local(uid), request.into_inner()))
            }
            _ => Err(Reason::Unauthenticated.because("this user may not use the daemon")),
        }
    }
}
