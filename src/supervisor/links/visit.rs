//! Using a link. Each request is checked anew: the link, its maker's token, its call, policy and the transfer limits.

use std::{ops::Range, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;

use super::{Links, artifact_of, entry, take_room_for_record};
use crate::{
    model::*,
    supervisor::{
        access::Caller,
        functions::{connect, content_of},
        gate::{Piece, Submitted},
        sessions::Session,
    },
};

/// Each request is in the audit log, which the holder of a link must not be able to fill.
const REQUESTS_PER_DOWNLOAD_LINK: i64 = 1000;
/// The principal of whoever has a link. No token can have it.
const HOLDER: &str = "link:";

/// A link that is in force, whose secret someone has shown.
pub struct Presented {
    pub link: WebLink,
    pub maker: Caller,
    links: Arc<Links>,
    revocations: watch::Receiver<()>,
}

impl Links {
    pub fn site(&self) -> Option<&LinkSite> {
        self.site.as_ref()
    }

    pub async fn present(self: &Arc<Self>, secret: &str) -> Result<Presented> {
        let revocations = self.tokens.watch_revocations();
        let link = self.shared.store.link_for(Digest::of(secret.as_bytes())).await?.ok_or_else(not_in_force)?;
        let maker = self.tokens.caller_behind(link.maker.clone()).await?;
        Ok(Presented { link, maker, links: self.clone(), revocations })
    }
}

/// These work only on the node that has the link's session.
impl Presented {
    pub async fn artifact(&self) -> Result<Artifact> {
        let LinkTarget::Artifact(_) = self.link.target else { return Err(not_in_force()) };
        if self.link.uses >= REQUESTS_PER_DOWNLOAD_LINK {
            let message = format_args!("this link has served its {REQUESTS_PER_DOWNLOAD_LINK} requests");
            return Err(Reason::NotFound.because(message));
        }
        let call = self.call().await?;
        call.check_still_allowed()?;
        artifact_of(&call.current()).cloned()
    }

    pub async fn download(self, range: Range<u64>) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let call = self.call().await?;
        let (session, limits) = (call.session().clone(), call.profile()?.limits);
        let size = range.end - range.start;
        session.check_room_out(size, &limits)?;
        let pieces = content_of(&call, artifact_of(&call.current())?, range.clone()).await?;
        take_room_for_record(&call)?;
        let used = entry(HOLDER, "link.used", &self.link).with("offset", range.start).with("length", size);
        self.links.shared.store.note_link_use(&self.link.id, i64::MAX, used).await?;

        // A task of its own lets go of the file when the link ends, however slow the receiver is.
        let (sender, receiver) = mpsc::channel(2);
        tokio::spawn(async move {
            let Ok(last) = sender.clone().reserve_owned().await else { return };
            let sent = tokio::select! {
                sent = send(pieces, size, &session, &limits, &sender) => sent,
                error = self.until_ended() => Err(error),
                error = until_deleted(&session) => Err(error),
            };
            if let Err(error) = sent {
                last.send(Err(error));
            }
        });
        Ok(ReceiverStream::new(receiver))
    }

    /// Makes a connection to the preview's port, and returns what the server sends. Only the first is audited.
    pub async fn connect(
        self,
        inbound: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<impl Stream<Item = Result<Bytes>> + Send + 'static> {
        let LinkTarget::Port(port) = self.link.target else { return Err(not_in_force()) };
        let call = self.call().await?;
        if self.link.uses == 0 {
            self.links.shared.store.note_link_use(&self.link.id, 1, entry(HOLDER, "link.used", &self.link)).await?;
        }
        connect(call, port, inbound, self.until_ended()).await
    }

    async fn call(&self) -> Result<Submitted> {
        self.links.gate.rejoin(&self.maker, &self.link.holder.key, &self.link.call_id).await
    }

    async fn until_ended(mut self) -> Error {
        loop {
            let _ = tokio::time::timeout(self.link.expires_at.remaining(), self.revocations.changed()).await;
            if let Err(error) =
                self.links.shared.store.link(&self.link.id).await.and_then(|it| it.ok_or_else(not_in_force))
            {
                return error;
            }
        }
    }
}

async fn send(
    pieces: impl Stream<Item = Result<Piece>>,
    mut left: u64,
    session: &Session,
    limits: &Limits,
    receiver: &mpsc::Sender<Result<Bytes>>,
) -> Result<()> {
    let mut pieces = pin!(pieces);
    while let Ok(place) = receiver.reserve().await
        && let Some(Piece::Data(data)) = pieces.try_next().await?
    {
        session.check_exists()?;
        session.spend_out(data.len() as u64, limits)?;
        left = left.saturating_sub(data.len() as u64);
        // The copy frees the session's room for chunks, which a slow stranger must not hold.
        let copy = Bytes::copy_from_slice(&data);
        drop(data);
        if left == 0 {
            // The last bytes wait for the check of the digest, since a browser takes them for success.
            pieces.try_next().await?;
        }
        place.send(Ok(copy));
    }
    Ok(())
}

async fn until_deleted(session: &Session) -> Error {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if let Err(error) = session.check_exists() {
            return error;
        }
    }
}

fn not_in_force() -> Error {
    Reason::NotFound.because("this link has expired, was revoked, or never existed")
}
