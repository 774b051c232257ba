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

use super::Supervisor;
use crate::model::*;

type Counters = Family<Vec<(&'static str, String)>, Counter>;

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
}

impl Supervisor {
    /// In the OpenMetrics text format.
    pub fn metrics(&self) -> String {
        let (mut registry, metrics) = (Registry::with_prefix("sandboxd"), &self.metrics);
        let (nodes, own) = (self.nodes(), self.config().shared_digest());
        for (name, help, value) in [
            ("live_sessions", "Sessions with a sandbox", self.live_sessions.taken()),
            ("running_commands", "Commands that hold a slot", self.running_commands.taken()),
            ("queued_commands", "Commands that wait for a slot", self.running_commands.waiting()),
            ("pending_approvals", "Calls that wait for a decision", self.pending_calls.taken()),
            ("nodes", "Nodes of the cluster", nodes.len()),
            (
                "differing_nodes",
                "Nodes whose configuration is not this one's",
                nodes.iter().filter(|node| node.config != own).count(),
            ),
            ("draining", "Whether new work is refused", usize::from(*self.draining.borrow())),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        for (name, help, family) in [
            ("calls", "Finished tool calls", &metrics.calls),
            ("decisions", "Approvals and rejections", &metrics.decisions),
            ("limit_hits", "Limits that were hit", &metrics.limit_hits),
            ("network_denials", "Denials in the results of commands", &metrics.denials),
        ] {
            registry.register(name, help, family.clone());
        }
        for (name, help, histogram) in [
            ("start_latency_seconds", "From a call's arrival or approval to its start", &metrics.start_latency),
            ("approval_wait_seconds", "From a call's arrival to its decision", &metrics.approval_wait),
            ("command_duration_seconds", "How long commands ran", &metrics.command_duration),
            ("sandbox_start_seconds", "How long a sandbox took to build", &metrics.sandbox_start),
        ] {
            registry.register(name, help, histogram.clone());
        }
        let mut text = String::new();
        encode(&mut text, &registry).expect("a string takes every write");
        text
    }
}

/// A caller can name any tool.
fn label(function: &FunctionName) -> String {
    if function.tool().is_some() { "tool".into() } else { function.to_string() }
}
