//! All that tenants share of the daemon and its host: the state disk, the memory for messages, threads and
//! processor time.
//!
//! Whatever is taken here is held by a value that gives it back when it is dropped, so a cancelled task leaks nothing.

mod messages;
mod pace;
mod quota;
mod response;
mod space;
mod threads;

use std::{path::Path, sync::Arc};

pub use messages::ChunkRoom;
pub use messages::Messages;
pub use pace::Pace;
pub use quota::{Permit, Quota};
pub use response::metered;
pub use space::{
    Allowance, AttachedDisk, DISK_IMAGE, DatabaseReserve, Reservation, Space, SteadyWrites, in_blocks, remove,
    size_of_files,
};
use threads::Threads;
pub use threads::{MAX_BLOCKING_THREADS, Work, blocking};
use tokio::sync::watch;

use crate::{
    config::Config,
    model::{Id, Name},
};

pub struct Resources {
    pub space: Space,
    pub messages: Messages,
    threads: Threads,
}

/// No organization's name has a line break in it.
const USERS_OF: &str = "users of\n";
const LINKS_OF: &str = "links of\n";

/// An organization, and one of its members: a session, a user or a token's principal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tenant {
    /// Empty for a caller who belongs to no organization.
    org: Arc<str>,
    member: Arc<str>,
}

/// One session's way to the resources. What it takes counts against it, its organization and the host.
#[derive(Clone)]
pub struct Account {
    resources: Arc<Resources>,
    tenant: Tenant,
}

impl Resources {
    pub fn new(state_dir: &Path, reserve: DatabaseReserve, config: watch::Receiver<Arc<Config>>) -> Arc<Self> {
        let space = Space::new(state_dir, reserve, config);
        Arc::new(Self { space, messages: Messages::default(), threads: Threads::default() })
    }

    pub fn account(self: &Arc<Self>, org: &Name, session: &Id) -> Account {
        Account { resources: self.clone(), tenant: Tenant::new(org, session) }
    }

    /// How many threads are at work for tenants.
    pub fn busy_threads(&self) -> usize {
        self.threads.busy()
    }
}

impl Tenant {
    pub fn new(org: &str, member: &str) -> Self {
        Self { org: org.into(), member: member.into() }
    }

    /// A user who approves their own agent. Such users count apart from their organization, which they cannot crowd out.
    pub fn of_user(org: &str, user: &str) -> Self {
        Self::new(&format!("{USERS_OF}{org}"), user)
    }

    /// Whoever has a link. These too count apart from the organization.
    pub fn of_link(org: &str, link: &str) -> Self {
        Self::new(&format!("{LINKS_OF}{org}"), link)
    }

    fn is_user(&self) -> bool {
        self.org.starts_with(USERS_OF)
    }
}
