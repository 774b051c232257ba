//! A tool call as a person reads it: the review before, and the result after.

use humantime::format_duration;

use super::print::{columns, size, span, time};
use crate::{
    client::{Failure, describe_end, describe_grant, destination, hosts_to_ask_for, json::word, named_in_arguments},
    model::{describe_approver, escape, indented, shorten},
    proto::*,
};

/// The most files that a review lists, so that it fits a screen.
const FILES_SHOWN: usize = 20;

/// Labelled lines. Every line of a value is marked as such, so that no value can pass for a label.
#[derive(Default)]
pub struct Sheet(Vec<String>);

impl Sheet {
    pub fn add(&mut self, label: &str, value: impl AsRef<str>) {
        if !value.as_ref().is_empty() {
            self.0.push(format!("{label:<12}{}", escape(value.as_ref())));
        }
    }

    pub fn add_lines(&mut self, label: &str, text: &str) {
        for (at, line) in text.split('\n').enumerate().filter(|_| !text.is_empty()) {
            self.0.push(format!("{:<10}│ {}", if at == 0 { label } else { "" }, escape(line)));
        }
    }

    pub fn add_profile(&mut self, profile: &Profile) {
        let digest = Some(&*profile.image_digest).filter(|digest| *digest != profile.image).unwrap_or_default();
        self.add("Image", format!("{} (profile {}) {digest}", profile.image, profile.name).trim_end());
        if let Some(limits) = profile.limits {
            let memory = size(limits.memory_bytes);
            let disk = size(limits.disk_bytes);
            self.add(
                "Limits",
                format!("{memory} memory, {} CPUs, {} processes, {disk} disk", limits.cpus, limits.processes),
            );
        }
        self.add("Network", if profile.allow.is_empty() { "none".into() } else { profile.allow.join(", ") });
        self.add("  if asked", profile.ask.join(", "));
        self.add("  except", profile.deny.join(", "));
        self.add("  private", profile.allow_private.join(", "));
        self.add("Mounts", profile.mounts.join(", "));
        self.add("Root", if profile.writable_root { "writable" } else { "" });
        self.add("Runs as", &profile.user);
        self.add("Works in", &profile.working_dir);
        for Secret { name, hosts, header } in &profile.secrets {
            self.add("Secret", format!("{name}, in {header} to {}", hosts.join(", ")));
        }
    }

    pub fn text(self) -> String {
        self.0.join("\n")
    }
}

/// Everything about a call. What it asks for comes first, then its files, and then who asks and under which limits.
pub fn describe(call: &ToolCall) -> String {
    let mut sheet = Sheet::default();
    sheet.add("Call", format!("{} ({}, {})", call.id, call.function, status(call)));
    sheet.add("OPENS HOST", call.review.as_ref().map_or("", |review| &review.host_notice));
    if let Some(rehearsal) = call.rehearsal.as_ref().filter(|_| call.state() == CallState::Pending) {
        sheet.add("REHEARSED", &rehearsal.notice);
    }
    if let Some(command) = &call.command {
        let default_timeout = call.review.as_ref().and_then(|review| review.profile.as_ref()?.limits?.command_timeout);
        add_command(&mut sheet, command, default_timeout);
    }
    sheet.add("Path", &call.path);
    let arguments: std::collections::BTreeMap<_, _> = call.arguments.iter().collect();
    arguments.into_iter().for_each(|(name, value)| sheet.add("Argument", format!("{name} = {value}")));
    if !call.arguments_json.is_empty() {
        sheet.add_lines("Arguments", &indented(&call.arguments_json));
        sheet.add("Tool", format!("(unverified) {}", call.tool_description));
    }
    add_files(&mut sheet, call);
    for Credential { kind, place, remark, .. } in &call.credentials {
        let remark = if remark.is_empty() { String::new() } else { format!(" ({remark})") };
        sheet.add("Credential", format!("{kind} in {place}{remark}"));
    }
    call.published.iter().filter_map(publication).for_each(|it| sheet.add("Publish", it));
    if let Some(review) = &call.review {
        review.background.iter().for_each(|it| sheet.add("Running", format!("{} {}", it.pid, it.command)));
        review.profile.iter().for_each(|profile| sheet.add_profile(profile));
        sheet.add("Open now", review.open_hosts.join(", "));
    }
    sheet.add("Asked by", format!("agent {} for user {} in organization {}", call.agent, call.user, call.org));
    sheet.add("Session", format!("{} (generation {})", call.conversation, call.generation));
    sheet.add("Made", format!("{} by {}", time(call.create_time), call.principal));
    sheet.add("Waits for", &call.queued_by);
    sheet.add("Rule", &call.rule);
    call.grants.iter().for_each(|grant| sheet.add("Granted", describe_grant(grant)));
    if let Some(review) = call.review.as_ref().filter(|_| call.state() == CallState::Pending) {
        if review.changes > 0 {
            sheet.add("Changed", format!("this review has changed {} times since the call was made", review.changes));
        }
        sheet.add("Expires", time(review.expire_time));
        sheet.add("Digest", &review.digest);
        sheet.add("", "It binds the request, the profile and the files with a SHA-256. The rest is context.");
        add_proposed_grants(&mut sheet, &review.proposed_grants);
    }
    if let Some(decision) = &call.decision {
        let verb = if decision.approved { "Approved" } else { "Rejected" };
        let Decision { principal, user, decide_time, reason, grants, .. } = decision;
        sheet.add(verb, format!("by {} at {} {reason}", describe_approver(principal, Some(user)), time(*decide_time)));
        grants.iter().for_each(|grant| sheet.add("  granting", grant_with_end(grant)));
        sheet.add("  snapshot", &decision.snapshot);
    }
    if call.result.as_ref().is_some_and(|result| result.rehearsed) {
        let fate = if call.decision.is_some() { "whose changes were kept" } else { "which was harmless" };
        sheet.add("Result", format!("that of its rehearsal, {fate}"));
    }
    call.result.iter().flat_map(remarks).for_each(|remark| sheet.add("Note", remark));
    if let Some(error) = call.error.clone().map(Failure::from) {
        sheet.add("Error", format!("{} [{}]", error.message, error.reason));
    }
    sheet.text()
}

/// Says how a call was decided, and which grants came with that.
pub fn decided(call: &ToolCall) -> String {
    let decision = call.decision.clone().unwrap_or_default();
    let headline = format!("{} {}", call.id, if decision.approved { "approved" } else { "rejected" });
    let grants = decision.grants.iter().map(|grant| format!("\ngranted {}", escape(&grant_with_end(grant))));
    let snapshot =
        (!decision.snapshot.is_empty()).then(|| format!("\nthe snapshot {} is taken first", decision.snapshot));
    [headline].into_iter().chain(grants).chain(snapshot).collect()
}

fn grant_with_end(grant: &Grant) -> String {
    format!("{} until {} ({})", grant.scope, time(grant.expire_time), grant.id)
}

/// Numbers the proposals. What they mean is said once for each kind.
fn add_proposed_grants(sheet: &mut Sheet, proposed: &[ProposedGrant]) {
    let numbered: Vec<_> = (1..).zip(proposed).collect();
    for (at, kind) in numbered.chunk_by(|(_, one), (_, next)| one.meaning == next.meaning).enumerate() {
        let scopes: Vec<_> = kind.iter().map(|(number, grant)| format!("[{number}] {}", grant.scope)).collect();
        sheet.add(if at == 0 { "May grant" } else { "" }, scopes.join("  "));
        sheet.add("", format!("    {}.", kind[0].1.meaning));
    }
}

/// Says whether one file was published. Returns `None` while it still waits.
pub fn publication(PublishResult { path, artifact, error }: &PublishResult) -> Option<String> {
    let failure = error.clone().map(Failure::from).map(|it| format!("{path} is not published: {it} [{}]", it.reason));
    artifact.as_ref().map(|it| format!("{path} is the artifact {}", it.id)).or(failure)
}

fn add_command(sheet: &mut Sheet, command: &Command, default_timeout: Option<prost_types::Duration>) {
    sheet.add_lines(if command.argv.is_empty() { "Shell" } else { "Argv" }, &command_line(command));
    sheet.add(
        "Reason",
        if command.reason.is_empty() { String::new() } else { format!("(unverified) {}", command.reason) },
    );
    sheet.add("Directory", &command.cwd);
    if let Some(timeout) = command.timeout.or(default_timeout) {
        sheet.add("Timeout", format_duration(span(Some(timeout))).to_string());
    }
    let env: std::collections::BTreeMap<_, _> = command.env.iter().collect();
    env.into_iter().for_each(|(name, value)| sheet.add("Variable", format!("{name}={value}")));
    sheet.add("User", if command.as_root { "root, within the sandbox" } else { "" });
    sheet.add("Stdin", &command.stdin_path);
    if command.open_stdin || command.terminal.is_some() {
        sheet.add("Stdin", "open: approving this approves whatever is typed later");
    }
    if !command.stdin_sha256.is_empty() {
        sheet.add("Stdin", format!("{}, SHA-256 {}", size(command.stdin_size), command.stdin_sha256));
    }
}

fn command_line(command: &Command) -> String {
    match command.argv.is_empty() {
        true => command.shell.clone(),
        false => shlex::try_join(command.argv.iter().map(String::as_str)).unwrap_or_default(),
    }
}

/// Lists the first files that need a look, and counts the others.
fn add_files(sheet: &mut Sheet, call: &ToolCall) {
    let all = call.file_count as usize;
    let leading = leading_count(call);
    let mut shown: Vec<_> = call.files.iter().take(leading).cloned().collect();
    // Removed files are listed last, since the files that exist matter more.
    shown.sort_by_key(|file| file.marks().any(|mark| mark == FileMark::Removed));
    shown.truncate(FILES_SHOWN);
    sheet.add_lines("Files", &file_table(&shown));
    let more = if call.review.is_some() { "more that need a look" } else { "more" };
    let counts = [(leading - shown.len(), more), (all.saturating_sub(leading), "staged earlier")];
    let counts: Vec<_> =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")).collect();
    if !counts.is_empty() {
        sheet.add("Not listed", format!("{}; see `calls show --files`", counts.join(", and ")));
    }
}

fn leading_count(call: &ToolCall) -> usize {
    // An older daemon, which has no revisions, does not count the leading files.
    let review = call.review.as_ref().filter(|review| !review.revision.is_empty());
    review.map_or(call.file_count, |review| review.leading_file_count) as usize
}

pub fn leaves_files_out(call: &ToolCall) -> bool {
    leading_count(call).min(FILES_SHOWN) < call.file_count as usize
}

pub fn file_table(files: &[File]) -> String {
    let row = |file: &File| {
        let has = |wanted| file.marks().any(|mark| mark == wanted);
        if has(FileMark::Removed) {
            return [file_name(file), String::new(), String::new(), "removed".into()];
        }
        let marks = file.marks.iter().filter(|&&mark| mark != FileMark::Binding as i32);
        let mut notes: Vec<_> = marks.map(|&mark| word("FileMark", mark).replace('_', " ")).collect();
        notes.extend((!file.marks.is_empty() && !has(FileMark::Binding)).then(|| "not bound".into()));
        notes.extend(unusual_mode(file).map(|mode| format!("mode {mode:03o}")));
        let extent = if file.kind() == FileKind::File { size(file.size) } else { word("FileKind", file.kind) };
        [file_name(file), extent, file.sha256.clone(), notes.join(", ")]
    };
    if files.is_empty() { String::new() } else { columns([""; 4], files.iter().map(row)) }
}

/// A file's mode, if it is not the usual one. Mode 0 with no time means that an upload did not set a mode.
fn unusual_mode(file: &File) -> Option<u32> {
    let usual = match file.kind() {
        FileKind::File => 0o644,
        FileKind::Directory => 0o755,
        _ => return None,
    };
    (file.mode != usual && (file.mode != 0 || file.modify_time.is_some())).then_some(file.mode)
}

pub fn file_name(file: &File) -> String {
    let mut name = file.path.clone();
    if !file.resolved_path.is_empty() {
        name = format!("{} (given as {name})", file.resolved_path);
    }
    if file.link_target.is_empty() { name } else { format!("{name} -> {}", file.link_target) }
}

/// The state or, once there is one, the outcome.
pub fn status(call: &ToolCall) -> String {
    match call.outcome() {
        Outcome::Unspecified => word("CallState", call.state),
        outcome => ending(outcome, call.result.as_ref()),
    }
}

pub fn ending(outcome: Outcome, result: Option<&CommandResult>) -> String {
    match outcome {
        Outcome::Exited => format!("exited {}", result.map_or(0, CommandResult::exit_code)),
        Outcome::Signaled => format!("signaled {}", result.map_or(0, CommandResult::signal)),
        _ => word("Outcome", outcome.into()),
    }
}

/// What was asked, in a few words.
pub fn gist(call: &ToolCall) -> String {
    match &call.command {
        Some(command) if command.hosts.is_empty() => shorten(&command_line(command), 60).into_owned(),
        Some(command) => format!("(opens {}) {}", command.hosts.join(", "), shorten(&command_line(command), 60)),
        None if let Some(name) = named_in_arguments(call) => name.clone(),
        None if !call.arguments_json.is_empty() => shorten(&call.arguments_json, 60).into_owned(),
        None if let Some(port) = call.arguments.get("port") => format!("port {port}"),
        None if call.path.is_empty() && call.file_count > 0 => format!("{} files", call.file_count),
        None => shorten(&call.path, 60).into_owned(),
    }
}

/// The limits, denials and other notable things that a command ran into, even if it exited with 0.
pub fn remarks(result: &CommandResult) -> Vec<String> {
    let limits = result.limits_hit.iter().map(|&limit| format!("hit the {} limit", word("Limit", limit)));
    let denials = result.denials.iter().map(|denial| {
        let doubt = if denial.uncertain { ", perhaps to another command" } else { "" };
        let reason = word("DenialReason", denial.reason).replace('_', " ");
        format!("network denied {} ({reason}){doubt}", destination(denial))
    });
    let flags: String = hosts_to_ask_for(result).iter().map(|host| format!(" --host {host}")).collect();
    let denials = denials.chain((!flags.is_empty()).then(|| format!("to ask an approver, run it again with{flags}")));
    let left = result
        .left_running
        .iter()
        .map(|it| format!("left running until {}: {} {}", time(it.deadline), it.pid, it.command));
    let changes = result.changes.iter().flat_map(|it| {
        let kinds = [("created", &it.created), ("changed", &it.changed), ("removed", &it.removed)];
        let each = kinds.into_iter().flat_map(|(verb, paths)| paths.iter().map(move |path| format!("{verb} {path}")));
        each.chain(it.incomplete.then(|| "the list of changes is incomplete".into()))
    });
    let ended = result.background.iter().chain(&result.ended_jobs).map(describe_end);
    limits.chain(denials).chain(left).chain(ended).chain(changes).collect()
}
