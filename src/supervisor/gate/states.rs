//! The states of a call, and what follows from each step between them. Nothing here does any I/O.
//!
//! ```text
//! queued -> pending -> queued -> running -> finished
//!    |         ^----------'         ^
//!    '------------------------------'
//! ```
//!
//! A call that needs no approval is never pending. One whose review changes after its approval is pending again. One that a
//! grant releases is queued as if it had never paused. Any state can lead to finished.

use crate::{
    model::*,
    policy::{GRANT, Mode, Verdict},
};

/// The third change to an approved review ends the call, where earlier ones only void the approval.
const LAST_CHANGE: u32 = 3;

/// A call that has paused stays bound to its review, whatever the policy now is. One that has started before is a
/// publish that is being continued, and has had all the approval that it needs.
pub fn needs_approval(call: &ToolCall, mode: Mode) -> bool {
    call.started_at.is_none() && (mode == Mode::Confirm || call.review.is_some())
}

/// `seen` is the digest of the review that the approver read. A rejection need not give one.
pub fn decide(call: &mut ToolCall, seen: Option<Digest>, decision: Decision) -> Result<()> {
    let Some(review) = call.open_review() else {
        return Err(Reason::AlreadyDecided.because(format_args!("the call is {}, not pending", call.state)));
    };
    review.check_current()?;
    if seen.map_or(decision.approved, |digest| digest != review.digest) {
        return Err(Reason::ReviewChanged.because("that is not the digest of the review as it now stands"));
    }
    match (decision.approved, decision.reason.as_str()) {
        (true, _) => call.state = CallState::Queued,
        (false, "") => call.fail(Reason::Rejected.because("the approver rejected it")),
        (false, reason) => call.fail(Reason::Rejected.because(format_args!("the approver rejected it: {reason}"))),
    }
    call.decision = Some(decision);
    Ok(())
}

/// Takes back an approval, since what it was given for has changed.
pub fn void_approval(call: &mut ToolCall) -> Result<()> {
    if let Some(review) = &mut call.review {
        if review.voided + 1 == LAST_CHANGE {
            return Err(Reason::ReviewChanged.because("what was approved changed three times before it could start"));
        }
        review.voided += 1;
    }
    call.decision = None;
    call.state = CallState::Pending;
    Ok(())
}

/// Lets a pending call go on, now that a grant covers it. If the grant ends before it starts, it gets a new review.
pub fn release(call: &mut ToolCall, verdict: &Verdict) -> Result<()> {
    if call.state != CallState::Pending {
        return Err(Reason::AlreadyDecided.because("the call has been decided"));
    }
    if call.request.command().is_some() {
        call.set_files(Vec::new());
    }
    call.review = None;
    call.rehearsal.iter_mut().for_each(Rehearsal::void);
    call.state = CallState::Queued;
    note_grounds(call, verdict);
    Ok(())
}

/// Has a call that nobody has decided name the grants that it runs under, or the rule that finds it harmless.
pub fn note_grounds(call: &mut ToolCall, verdict: &Verdict) {
    if call.review.is_none() && (call.rule == GRANT || !verdict.grants.is_empty() || verdict.is_for_harmless()) {
        call.rule = verdict.rule();
        call.grants.clone_from(&verdict.grants);
    }
}

pub fn start(call: &mut ToolCall) {
    call.state = CallState::Running;
    call.queued_by = None;
    call.started_at.get_or_insert_with(Timestamp::now);
    call.rehearsal.iter_mut().filter(|it| it.state == RehearsalState::Running).for_each(Rehearsal::void);
}

/// Lets a partial publish go on with the copies that were approved.
pub fn reopen(call: &mut ToolCall) {
    call.state = CallState::Queued;
    call.outcome = None;
    call.error = None;
    call.finished_at = None;
}

/// Ends a call that the last daemon left unfinished. One that may have started is never started again.
pub fn interrupt(call: &mut ToolCall) {
    let error = Reason::Interrupted.because("the daemon died before the call had finished");
    call.abandon(Error { started: call.started_at.is_some(), ..error });
}

pub fn lose_node(call: &mut ToolCall) {
    call.fail(match call.started_at {
        Some(_) => Reason::Interrupted.because("the node was lost before the call had finished").after_start(),
        None => Reason::WorkspaceReset.because("the node was lost, with the workspace, before the call started"),
    });
}

/// Which of the cluster's limits this step newly counts against, if any.
pub fn newly_taken(before: &ToolCall, after: &ToolCall, takes_slot: bool) -> Option<Counted> {
    match after.state {
        CallState::Pending => before.review.is_none().then_some(Counted::Pending),
        CallState::Running => (takes_slot && before.state != CallState::Running).then_some(Counted::Commands),
        CallState::Queued | CallState::Finished => None,
    }
}

/// If a crash of the host undoes this step, the call becomes `interrupted`, and still never runs again.
pub fn ends_a_command(before: &ToolCall, after: &ToolCall) -> bool {
    before.state == CallState::Running && after.is_finished() && after.request.command().is_some()
}

pub fn newly_published<'a>(before: &'a ToolCall, after: &'a ToolCall) -> impl Iterator<Item = &'a Artifact> {
    let both = before.published.iter().zip(&after.published);
    both.filter(|(old, _)| old.artifact.is_none()).filter_map(|(_, new)| new.artifact.as_ref())
}

pub fn newly_granted<'a>(before: &ToolCall, after: &'a ToolCall) -> &'a [Grant] {
    after.decision.as_ref().filter(|_| before.decision.is_none()).map_or(&[], |decision| &decision.grants)
}

/// A step is audited if it is a decision, begins a rehearsal for an approver, publishes something, or deletes a snapshot
/// for an operator.
pub fn audit_entries(before: &ToolCall, after: &ToolCall) -> Vec<Change> {
    let org = Some(&after.key.org);
    let mut entries = Vec::new();
    if let (None, Some(decision), Some(review)) = (&before.decision, &after.decision, &after.review) {
        let action = if decision.approved { "call.approved" } else { "call.rejected" };
        let entry = Change::new(org, &decision.principal, action, &after.id);
        let entry = entry.with("function", after.request.function()).with("rule", &after.rule);
        let entry = decision.user.iter().fold(entry, |entry, user| entry.with("user", user));
        let entry = decision.snapshot.iter().fold(entry, |entry, name| entry.with("snapshot", name));
        entries.push(entry.with("digest", review.digest).with("reason", &decision.reason));
    }
    let is_new = |it: &&Rehearsal| before.rehearsal.as_ref().is_none_or(|last| last.id != it.id);
    if let Some(rehearsal) = after.rehearsal.as_ref().filter(is_new).filter(|it| it.asked_by != DAEMON) {
        entries.push(Change::new(org, &rehearsal.asked_by, "call.rehearsed", &after.id));
    }
    if let (Request::DeleteSnapshot(request), Some(Outcome::Succeeded)) = (&after.request, after.outcome)
        && after.is_by_operator()
    {
        let entry = Change::new(org, &after.principal, "snapshot.deleted", &after.key.conversation);
        entries.push(entry.with("snapshot", &request.0));
    }
    for artifact in newly_published(before, after) {
        let entry = Change::new(org, &after.principal, "artifact.published", &artifact.id);
        entries.push(entry.with("call", &after.id).with("sha256", artifact.sha256));
    }
    entries
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::config::Profile;

    fn queued() -> ToolCall {
        let key = SessionKey { org: Name::default(), conversation: "c".parse().unwrap() };
        let owner = Provenance { session_id: Id::generate(), key, user: Name::default(), agent: Name::default() };
        let session = SessionRecord::new(owner, Name::default(), Name::default(), String::new());
        ToolCall::new(&session, "runtime".into(), Command::new(Program::Shell("ls".into())).into(), None, shown())
    }

    fn pending() -> ToolCall {
        let review = Review {
            digest: shown(),
            expires_at: Timestamp::now() + Duration::from_hours(1),
            profile: Profile::default().summary(&Name::default(), HOST_IMAGE, &Layout::default()),
            background: Vec::new(),
            changes: 0,
            voided: 0,
            workspace: None,
            proposed_grants: Vec::new(),
            open_hosts: Vec::new(),
        };
        ToolCall { state: CallState::Pending, review: Some(review), ..queued() }
    }

    fn shown() -> Digest {
        Digest::of(b"shown")
    }

    fn decided(mut call: ToolCall, seen: Option<Digest>, approved: bool) -> Result<ToolCall, Reason> {
        decide(&mut call, seen, Decision::new(approved, "approver", String::new())).map_err(|error| error.reason)?;
        Ok(call)
    }

    fn approved() -> ToolCall {
        decided(pending(), Some(shown()), true).unwrap()
    }

    #[test]
    fn a_decision_needs_a_pending_call_and_an_approval_the_digest_of_its_review() {
        let mut expired = pending();
        expired.review.as_mut().unwrap().expires_at = Timestamp::now();
        let other = Some(Digest::of(b"other"));
        let cases = [
            (pending(), Some(shown()), true, Ok(CallState::Queued)),
            (pending(), Some(shown()), false, Ok(CallState::Finished)),
            (pending(), None, false, Ok(CallState::Finished)),
            (pending(), None, true, Err(Reason::ReviewChanged)),
            (pending(), other, true, Err(Reason::ReviewChanged)),
            (pending(), other, false, Err(Reason::ReviewChanged)),
            (expired, Some(shown()), true, Err(Reason::ApprovalExpired)),
            (queued(), Some(shown()), true, Err(Reason::AlreadyDecided)),
            (approved(), Some(shown()), false, Err(Reason::AlreadyDecided)),
        ];
        for (number, (call, seen, approves, expected)) in cases.into_iter().enumerate() {
            assert_eq!(decided(call, seen, approves).map(|call| call.state), expected, "case {number}");
        }
    }

    #[test]
    fn a_call_that_has_paused_needs_its_approval_even_if_the_policy_is_relaxed() {
        assert!(!needs_approval(&queued(), Mode::Enabled));
        assert!(needs_approval(&queued(), Mode::Confirm));
        assert!(needs_approval(&pending(), Mode::Enabled));
        assert!(needs_approval(&approved(), Mode::Enabled));
    }

    #[test]
    fn two_changes_void_an_approval_and_the_third_ends_the_call() {
        let mut call = approved();
        for _ in 0..2 {
            void_approval(&mut call).unwrap();
            assert!(call.decision.is_none());
            call = decided(call, Some(shown()), true).unwrap();
        }
        assert_eq!(void_approval(&mut call).unwrap_err().reason, Reason::ReviewChanged);
    }

    #[test]
    fn a_crash_frees_the_request_id_only_of_a_call_that_had_not_started() {
        for end in [interrupt, lose_node] {
            let mut waiting = queued();
            let mut running = queued();
            start(&mut running);
            end(&mut waiting);
            end(&mut running);
            assert!(waiting.is_finished() && !waiting.holds_request_id());
            assert!(running.is_finished() && running.holds_request_id());
        }
    }

    #[test]
    fn each_limit_is_claimed_once_and_a_decision_is_audited_once() {
        let mut running = approved();
        start(&mut running);
        let taken = |before, after, takes_slot| newly_taken(before, after, takes_slot).map(|kind| kind.to_string());
        let [queued, pending, approved] = [queued(), pending(), approved()];
        assert_eq!(taken(&queued, &pending, true).as_deref(), Some("pending"));
        assert_eq!(taken(&approved, &pending, true), None);
        assert_eq!(taken(&approved, &running, true).as_deref(), Some("commands"));
        assert_eq!(taken(&approved, &running, false), None);
        assert_eq!(taken(&running, &running, true), None);

        let actions = |before, after| audit_entries(before, after).into_iter().map(|it| it.action).collect::<Vec<_>>();
        assert_eq!(actions(&pending, &approved), ["call.approved"]);
        assert!(actions(&approved, &running).is_empty());
    }
}
