//! What Prometheus scrapes. No label holds anything that a caller chose.

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::ConstGauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::model::*;

type Counters = Family<Vec<(&'static str, String)>, Counter>;

/// A figure that is read at the time of a scrape: its name, its help text and its value.
pub type Gauge = (&'static str, &'static str, usize);

pub struct Metrics {
    calls: Counters,
    decisions: Counters,
    limit_hits: Counters,
    denials: Counters,
    start_latency: Histogram,
    approval_wait: Histogram,
    command_duration: Histogram,
    pub sandbox_start: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        // From half a millisecond to over half an hour.
        let [start_latency, approval_wait, command_duration, sandbox_start] =
            [(); 4].map(|()| Histogram::new(exponential_buckets(0.0005, 4.0, 12)));
        let (calls, decisions, limit_hits, denials) = Default::default();
        Self { calls, decisions, limit_hits, denials, start_latency, approval_wait, command_duration, sandbox_start }
    }
}

impl Metrics {
    /// Counts one change to a call's record.
    pub fn observe(&self, before: &ToolCall, after: &ToolCall) {
        let seconds = |from: Timestamp, to: Timestamp| (to.0 - from.0) as f64 / 1e6;
        let count =
            |family: &Counters, label, value: String, by| _ = family.get_or_create(&vec![(label, value)]).inc_by(by);
        if let (None, Some(decision)) = (&before.decision, &after.decision) {
            count(&self.decisions, "decision", if decision.approved { "approved" } else { "rejected" }.into(), 1);
            self.approval_wait.observe(seconds(after.created_at, decision.at));
        }
        if let (None, Some(started_at)) = (before.started_at, after.started_at) {
            self.start_latency
                .observe(seconds(after.decision.as_ref().map_or(after.created_at, |it| it.at), started_at));
        }
        let Some(outcome) = after.outcome else { return };
        let labels = vec![("function", label(&after.request.function())), ("outcome", outcome.to_string())];
        self.calls.get_or_create(&labels).inc();
        after.error.iter().for_each(|error| self.observe_refusal(error));
        if let Some(result) = &after.result {
            self.command_duration.observe(result.wall_time.as_secs_f64());
            result.limits_hit.iter().for_each(|limit| count(&self.limit_hits, "limit", limit.to_string(), 1));
            result.denials.iter().for_each(|it| count(&self.denials, "reason", it.reason.to_string(), it.count.into()));
        }
    }

    /// Counts the limit that an error names, if it names one.
    pub fn observe_refusal(&self, error: &Error) {
        if let Some(limit) = error.details.get("limit") {
            self.limit_hits.get_or_create(&vec![("limit", limit.clone())]).inc();
        }
    }

    /// Everything, in the OpenMetrics text format.
    pub fn render(&self, gauges: &[Gauge]) -> String {
        let mut registry = Registry::with_prefix("sandboxd");
        for &(name, help, value) in gauges {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        for (name, help, family) in [
            ("calls", "Finished tool calls", &self.calls),
            ("decisions", "Approvals and rejections", &self.decisions),
            ("limit_hits", "Limits that were hit", &self.limit_hits),
            ("network_denials", "Denials in the results of commands", &self.denials),
        ] {
            registry.register(name, help, family.clone());
        }
        for (name, help, histogram) in [
            ("start_latency_seconds", "From a call's arrival or approval to its start", &self.start_latency),
            ("approval_wait_seconds", "From a call's arrival to its decision", &self.approval_wait),
            ("command_duration_seconds", "How long commands ran", &self.command_duration),
            ("sandbox_start_seconds", "How long a sandbox took to build", &self.sandbox_start),
        ] {
            registry.register(name, help, histogram.clone());
        }
        let mut text = String::new();
        encode(&mut text, &registry).expect("a string takes every write");
        text
    }
}

/// All tools share one label, since a caller can name any tool.
fn label(function: &FunctionName) -> String {
    if function.tool().is_some() { "tool".into() } else { function.to_string() }
}
