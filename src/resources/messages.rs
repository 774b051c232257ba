//! The memory that requests and responses take while they are on their way.

use std::time::Duration;

use bytes::Bytes;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Account, Tenant, Work,
    quota::{Demand, Permit, Quota},
};
use crate::model::{Error, Reason, Result};

const MIB: usize = 1 << 20;
const UNLIMITED: usize = usize::MAX;

// Each limit is for a token, its organization and the host.
const OPEN_REQUESTS: [usize; 3] = [UNLIMITED, 4096, 32_768];
const OPEN_REQUESTS_OF_USERS: [usize; 3] = [32, 4096, 32_768];
const OPEN_REQUESTS_OF_LINKS: [usize; 3] = [64, 256, 32_768];
const ARRIVING_BYTES: [usize; 3] = [32 * MIB, 48 * MIB, 256 * MIB];
/// With this much unsent, responses go on in small pieces, one at a time.
const UNSENT_BYTES_TO_SLOW: [usize; 3] = [UNLIMITED, 16 * MIB, 128 * MIB];
/// With this much unsent, a response that has a large piece to send is ended.
const UNSENT_BYTES: [usize; 3] = [UNLIMITED, 48 * MIB, 512 * MIB];

/// Requests up to this size take no room, so that large ones cannot starve ordinary calls.
const MAX_SMALL_REQUEST: usize = 64 << 10;
/// How long a large request waits for room. While it waits, it may hold up the others on its connection.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(1);
const WAIT_FOR_LINK: Duration = Duration::from_secs(10);

const LARGE_CHUNK: usize = 256 << 10;
const SMALL_CHUNK: usize = 16 << 10;
/// A small chunk, with the message around it.
pub(super) const MAX_SMALL_PIECE: usize = 2 * SMALL_CHUNK;

#[derive(Default)]
pub struct Messages {
    open: Quota,
    arriving: Quota,
    unsent: Quota,
}

/// Room for one chunk of a file or of output, which is about to be read for a response.
pub struct ChunkRoom {
    size: usize,
    _permit: Option<Permit>,
}

/// A chunk that keeps its room until it has been encoded.
struct Chunk {
    data: Vec<u8>,
    _room: ChunkRoom,
}

impl Messages {
    /// Counts a request, until its response has ended.
    pub fn open(&self, tenant: &Tenant) -> Result<Permit> {
        let limits = if tenant.is_user() { OPEN_REQUESTS_OF_USERS } else { OPEN_REQUESTS };
        self.open.take(Demand { resource: "requests", tenant: tenant.clone(), limits, amount: 1 })
    }

    /// The same for a link's request. It waits for a turn, since a page can ask for hundreds of files at once.
    pub async fn open_for_link(&self, tenant: &Tenant) -> Result<Permit> {
        let demand = Demand { resource: "requests", tenant: tenant.clone(), limits: OPEN_REQUESTS_OF_LINKS, amount: 1 };
        let full = |_| Reason::ConcurrencyLimit.because("too many requests are open at once");
        tokio::time::timeout(WAIT_FOR_LINK, self.open.wait_for(demand)).await.map_err(full)?
    }

    /// Takes room for a request that is arriving, unless it is a small one.
    pub async fn room_to_arrive(&self, tenant: &Tenant, size: usize) -> Result<Option<Permit>> {
        if size <= MAX_SMALL_REQUEST {
            return Ok(None);
        }
        let demand =
            Demand { resource: "arriving_bytes", tenant: tenant.clone(), limits: ARRIVING_BYTES, amount: size };
        let full = |_| Error::provider("too many large messages are arriving at once").with("limit", "arriving_bytes");
        tokio::time::timeout(WAIT_FOR_ROOM, self.arriving.wait_for(demand)).await.map_err(full)?.map(Some)
    }

    pub fn open_requests(&self) -> usize {
        self.open.taken()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.taken()
    }

    /// An empty permit, which a response raises as it buffers bytes.
    pub(super) fn count_unsent(&self, tenant: &Tenant) -> Permit {
        self.unsent.take_regardless(unsent(tenant, UNSENT_BYTES, 0))
    }

    pub(super) fn must_slow_down(&self, tenant: &Tenant) -> bool {
        self.unsent.check(&unsent(tenant, UNSENT_BYTES_TO_SLOW, 0)).is_err()
    }

    pub(super) fn check_room_to_send(&self, tenant: &Tenant) -> Result<()> {
        self.unsent.check(&unsent(tenant, UNSENT_BYTES, 0))
    }
}

impl Account {
    /// Calls `read` on a thread, with how many of the `wanted` bytes there is room for.
    ///
    /// A response is not polled while its caller does not read. So a task waits for the turn, or such a response could
    /// be given one and never use it.
    pub async fn read_chunk<T: Send + 'static>(
        &self,
        wanted: u64,
        read: impl FnOnce(usize) -> T + Send + 'static,
    ) -> Result<(ChunkRoom, T)> {
        let account = self.clone();
        let in_turn = async move {
            let turn = account.turn(Work::Short).await?;
            let room = account.room_for_chunk(wanted);
            let size = room.size;
            Ok((room, turn.run(move || read(size)).await?))
        };
        AbortOnDropHandle::new(tokio::spawn(in_turn)).await?
    }

    /// Counts what a response keeps in memory between two of its messages.
    pub fn keep_unsent(&self, bytes: usize) -> Result<Permit> {
        self.resources.messages.unsent.take(unsent(&self.tenant, UNSENT_BYTES, bytes))
    }

    /// The room is small while the organization has much unsent, so that nobody has to wait.
    fn room_for_chunk(&self, wanted: u64) -> ChunkRoom {
        let size = wanted.min(LARGE_CHUNK as u64) as usize;
        let demand = unsent(&self.tenant, UNSENT_BYTES_TO_SLOW, size);
        let permit = (size > SMALL_CHUNK).then(|| self.resources.messages.unsent.take(demand).ok()).flatten();
        ChunkRoom { size: if permit.is_some() { size } else { size.min(SMALL_CHUNK) }, _permit: permit }
    }
}

impl ChunkRoom {
    pub fn fill(self, data: Vec<u8>) -> Bytes {
        Bytes::from_owner(Chunk { data, _room: self })
    }
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

fn unsent(tenant: &Tenant, limits: [usize; 3], amount: usize) -> Demand {
    Demand { resource: "unsent_bytes", tenant: tenant.clone(), limits, amount }
}
