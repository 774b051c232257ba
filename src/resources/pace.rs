//! Bounds the processor time that the daemon spends for one session, which the session's own cgroup does not count.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// After a quiet spell, this much time's worth may be taken at once.
const BURST: Duration = Duration::from_secs(1);

/// A rate limit that delays, and never refuses.
pub struct Pace {
    per_second: f64,
    /// When all that has been taken would be done, at the steady rate.
    done_at: Mutex<Instant>,
}

impl Pace {
    pub fn dns_queries() -> Self {
        Self::new(1000)
    }

    pub fn new_connections() -> Self {
        Self::new(1000)
    }

    pub fn output_bytes() -> Self {
        Self::new(128 << 20)
    }

    fn new(per_second: u32) -> Self {
        Self { per_second: per_second.into(), done_at: Mutex::new(Instant::now()) }
    }

    pub async fn take(&self, amount: usize) {
        let delay = self.delay_for(amount, Instant::now());
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
    }

    fn delay_for(&self, amount: usize, now: Instant) -> Duration {
        let mut done_at = self.done_at.lock();
        *done_at = done_at.max(now) + Duration::from_secs_f64(amount as f64 / self.per_second);
        done_at.saturating_duration_since(now + BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_at_once_and_the_rest_at_the_rate_however_long_the_quiet_before() {
        let pace = Pace::new(100);
        for quiet in [0, 3600] {
            let now = Instant::now() + Duration::from_secs(quiet);
            assert_eq!(pace.delay_for(100, now), Duration::ZERO);
            assert_eq!(pace.delay_for(300, now), Duration::from_secs(3));
        }
    }
}
