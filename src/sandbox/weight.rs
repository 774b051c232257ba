//! Lets a short command go ahead of the sandboxes that keep the processor busy.
//!
//! A busy sandbox gets a low weight. That costs it nothing while a core is free, and busy ones share equally. One that
//! is crowded out is no longer busy, and gets its weight back.

use std::time::{Duration, Instant};

use super::cgroup::Cgroup;

/// A sandbox is busy if it has used more than this part of one core since it was last weighed.
const BUSY: f64 = 0.25;

#[derive(Default)]
pub struct Weight {
    /// When it was last weighed, and its processor time then.
    last: Option<(Instant, Duration)>,
    is_low: bool,
    /// How many cores it kept busy until then.
    pub cores: f64,
}

impl Weight {
    pub fn adjust(&mut self, sandbox: &Cgroup, has_processes: bool) {
        let now = has_processes.then(|| (Instant::now(), sandbox.cpu_time()));
        self.cores = std::mem::replace(&mut self.last, now)
            .zip(now)
            .map_or(0.0, |((then, before), (now, after))| after.saturating_sub(before).div_duration_f64(now - then));
        let is_busy = self.cores > BUSY;
        if is_busy != self.is_low && sandbox.set_low_weight(is_busy).is_ok() {
            self.is_low = is_busy;
        }
    }
}
