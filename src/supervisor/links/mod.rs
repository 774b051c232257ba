//! Making, listing and revoking links. A link gives out what one admitted call allows, for no longer than its maker could.

mod visit;

use std::{sync::Arc, time::Duration};

use ring::rand::{SystemRandom, generate};
pub use visit::Presented;

use super::{
    access::{Authorized, Caller, Tokens, rights},
    functions::open_forward,
    gate::{Gate, Submitted, Target},
    sessions::Sessions,
    shared::Shared,
};
use crate::model::*;

const USUAL_DOWNLOAD_DURATION: Duration = Duration::from_hours(1);
const LONGEST_DOWNLOAD_DURATION: Duration = Duration::from_hours(7 * 24);
const LINKS_PER_SESSION: usize = 1000;
/// About what a link or one of its audit entries takes in the database.
const RECORD_BYTES: u64 = 1024;

pub struct Links {
    pub(super) shared: Arc<Shared>,
    pub(super) tokens: Arc<Tokens>,
    pub(super) sessions: Arc<Sessions>,
    pub(super) gate: Arc<Gate>,
    /// Absent if links are off.
    pub(super) site: Option<LinkSite>,
}

impl Links {
    /// Returns the call and, unless that is pending, the link with its URL.
    pub async fn create(
        &self,
        to: Target<rights::CreateLink>,
        target: LinkTarget,
        duration: Option<Duration>,
    ) -> Result<(Arc<ToolCall>, Option<(WebLink, String)>)> {
        let maker = Caller::clone(&to.caller);
        // An artifact can be read after its conversation has been deleted, but no link outlives that.
        self.sessions.find_for(&maker, &to.key).await?;
        let off = || Error::invalid("links are off; start the daemon with --links 127.0.0.1:8082");
        let site = self.site.as_ref().ok_or_else(off)?;
        let (call, record, ends_at) = match &target {
            LinkTarget::Artifact(id) => self.admit_download(to, id.clone(), duration).await?,
            LinkTarget::Port(port) => self.admit_preview(to, *port, duration).await?,
        };
        if record.state == CallState::Pending {
            return Ok((record, None));
        }
        call.check_still_allowed()?;
        if self.shared.store.has_revoked_link(&record.id).await? {
            return Err(Reason::Cancelled.because("this request's link has been revoked"));
        }

        // It must fit in one label of a host name.
        let secret = hex::encode(generate::<[u8; 20]>(&SystemRandom::new()).map_err(Error::provider)?.expose());
        let url = match &target {
            LinkTarget::Artifact(_) => site.download_url(&secret, &artifact_of(&record)?.path).into(),
            LinkTarget::Port(_) => site.preview_origin(&secret) + "/",
        };
        let link = WebLink {
            id: Id::generate(),
            holder: record.provenance(),
            call_id: record.id.clone(),
            target,
            maker: maker.vouched(),
            created_at: Timestamp::now(),
            expires_at: maker.token().map_or(ends_at, |token| ends_at.min(token.expires_at)),
            uses: 0,
        };
        self.store(&call, &link, &secret).await?;
        Ok((record, Some((link, url))))
    }

    /// One page of the links that are in force, and where the next page starts.
    pub async fn list(
        &self,
        caller: &Authorized<rights::ListLinks>,
        asked: LinkFilter,
        page: &Page,
    ) -> Result<(Vec<WebLink>, Option<Id>)> {
        let filter = LinkFilter { org: caller.org_filter(asked.org)?, ..asked };
        let mut links = self.shared.store.list_links(&filter, caller.agents(), page).await?;
        let next = (links.len() > page.size).then(|| links[page.size - 1].id.clone());
        links.truncate(page.size);
        Ok((links, next))
    }

    pub async fn revoke(self: &Arc<Self>, caller: Authorized<rights::RevokeLink>, id: Id) -> Result<WebLink> {
        let this = self.clone();
        let work = async move {
            let is_visible = |link: &WebLink| caller.reaches(&link.holder.key.org, &link.holder.agent);
            let link = this.shared.store.link(&id).await?.filter(is_visible);
            let link = link.ok_or_else(|| Reason::NotFound.because(format_args!("no link {id} is in force")))?;
            this.shared.store.revoke_link(&id, entry(&caller.principal(), "link.revoked", &link)).await?;
            this.tokens.announce_revocation();
            Ok(WebLink { expires_at: Timestamp::now(), ..link })
        };
        self.shared.tasks.detach(work).await
    }

    /// Returns the call, its record, and when a link under it is to end.
    async fn admit_download(
        &self,
        to: Target<rights::CreateLink>,
        id: Id,
        duration: Option<Duration>,
    ) -> Result<(Submitted, Arc<ToolCall>, Timestamp)> {
        let duration = duration.unwrap_or(USUAL_DOWNLOAD_DURATION);
        if duration.is_zero() || duration > LONGEST_DOWNLOAD_DURATION {
            return Err(Error::invalid("a download link's duration is above zero and at most 7 days"));
        }
        let call = self.gate.call(to.with_right()?, ReadArtifactRequest(id)).await?;
        let record = call.settled().await?;
        Ok((call, record, Timestamp::now() + duration))
    }

    async fn admit_preview(
        &self,
        to: Target<rights::CreateLink>,
        port: u16,
        duration: Option<Duration>,
    ) -> Result<(Submitted, Arc<ToolCall>, Timestamp)> {
        let request = ForwardRequest { port, duration, is_for_link: true };
        let (call, record) = open_forward(&self.gate, to.with_right()?, request).await?;
        let duration = duration.unwrap_or(call.profile()?.limits.max_command_timeout);
        let ends_at = record.started_at.unwrap_or_else(Timestamp::now) + duration;
        Ok((call, record, ends_at))
    }

    async fn store(&self, call: &Submitted, link: &WebLink, secret: &str) -> Result<()> {
        let session = call.session();
        let _alone = session.lock_admission().await;
        if self.shared.store.count_links(&session.id).await? >= LINKS_PER_SESSION {
            return Err(exceeded("links_per_session", LINKS_PER_SESSION));
        }
        take_room_for_record(call)?;
        let created = entry(&link.maker.principal, "link.created", link).with("expires", link.expires_at);
        self.shared.store.add_link(link, Digest::of(secret.as_bytes()), created).await
    }
}

fn artifact_of(call: &ToolCall) -> Result<&Artifact> {
    call.artifacts.first().ok_or_else(|| Error::provider("the call has no artifact"))
}

fn take_room_for_record(call: &Submitted) -> Result<()> {
    let account = &call.session().account;
    account.check_room_for_record(RECORD_BYTES).map(|()| account.add_record(RECORD_BYTES))
}

fn entry(principal: &str, action: &str, link: &WebLink) -> Change {
    let key = &link.holder.key;
    let change = Change::new(Some(&key.org), principal, action, &link.id);
    change.with("to", &link.target).with("conversation", &key.conversation).with("call", &link.call_id)
}
