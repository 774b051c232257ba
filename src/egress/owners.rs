//! Tells which command a query or a connection comes from, so that its denial goes into the right record.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    resources::{Account, Work},
    sandbox::{GroupId, Socket, SocketOwners},
};

/// The longest that one search may take, with its wait for a thread.
const SEARCH_TIMEOUT: Duration = Duration::from_millis(500);
/// How much time a session's searches may take in each period. A workload chooses how many descriptors they must read.
const TIME_PER_PERIOD: Duration = Duration::from_secs(2);
const PERIOD: Duration = Duration::from_secs(10);

/// The command that holds a socket, if that can be told.
pub type Owner = Option<GroupId>;

pub struct Owners {
    sockets: SocketOwners,
    /// When the current period began, and how much of it has been spent.
    spent: Mutex<(Instant, Duration)>,
}

impl Owners {
    pub fn new(sockets: SocketOwners) -> Self {
        Self { sockets, spent: Mutex::new((Instant::now(), Duration::ZERO)) }
    }

    pub async fn of(&self, account: &Account, socket: Socket) -> Owner {
        if let Some(only) = self.sockets.sole() {
            return Some(only);
        } else if !self.has_time_left() {
            return None;
        }
        let began = Instant::now();
        let sockets = self.sockets.clone();
        let search = account.run(Work::Short, move || sockets.find(socket, began + SEARCH_TIMEOUT));
        let found = timeout(SEARCH_TIMEOUT, search).await;
        self.spent.lock().1 += began.elapsed();
        found.ok()?.ok()?
    }

    fn has_time_left(&self) -> bool {
        let mut spent = self.spent.lock();
        if spent.0.elapsed() > PERIOD {
            *spent = (Instant::now(), Duration::ZERO);
        }
        spent.1 < TIME_PER_PERIOD
    }
}
