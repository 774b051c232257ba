//! Links for people who have no token: a download of one artifact, or a preview of one forwarded port.

use std::fmt;

use url::Url;

use super::{ConversationId, Id, Name, Provenance, Timestamp, Vouched, download_name};

#[derive(Clone, Debug)]
pub struct WebLink {
    pub id: Id,
    pub holder: Provenance,
    /// The call that policy admitted for it.
    pub call_id: Id,
    pub target: LinkTarget,
    pub maker: Vouched,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
    /// How many of its uses are in the audit log.
    pub uses: i64,
}

#[derive(Clone, Debug)]
pub enum LinkTarget {
    Artifact(Id),
    Port(u16),
}

/// Which links a listing holds. An absent field matches every link.
#[derive(Default)]
pub struct LinkFilter {
    pub org: Option<Name>,
    pub conversation: Option<ConversationId>,
}

/// Where people reach links. Downloads are served under its host's name, and each preview under a name below that.
#[derive(Clone)]
pub struct LinkSite(pub Url);

/// What a request's host name stands for.
pub enum LinkHost {
    Downloads,
    Preview { secret: String },
}

impl LinkSite {
    pub fn download_url(&self, secret: &str, artifact_path: &str) -> Url {
        let mut url = self.0.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.extend(["download", secret, &download_name(artifact_path)]);
        }
        url
    }

    pub fn preview_origin(&self, secret: &str) -> String {
        format!("{}://{secret}.{}", self.0.scheme(), self.0.authority())
    }

    pub fn host(&self, name: &str) -> Option<LinkHost> {
        match name.to_ascii_lowercase().strip_suffix(self.0.host_str()?)? {
            "" => Some(LinkHost::Downloads),
            label => Some(LinkHost::Preview { secret: label.strip_suffix('.')?.into() }),
        }
    }
}

impl fmt::Display for LinkTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Artifact(id) => write!(formatter, "artifact {id}"),
            Self::Port(port) => write!(formatter, "port {port}"),
        }
    }
}
