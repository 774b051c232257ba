//! The credential guard: where it looks in a call, and what it masks in the call's record.

use std::{borrow::Cow, sync::Arc};

use super::{
    Findings,
    credentials::{find_all, first_kind},
    masking::{mask, mask_for_review},
};
use crate::model::*;

/// A part of a request whose text the agent chose. Each function lists its own, and the guard scans and masks them.
pub enum Field<'a> {
    /// A credential in it is always refused.
    Path(&'a mut WorkspacePath),
    /// Any other text, with what an error calls it.
    Text(&'static str, &'a mut String),
    Command(&'a mut Command),
    ToolArguments(&'a mut ToolRequest),
}

pub fn refusal(Credential { kind, place, .. }: &Credential) -> Error {
    Reason::CredentialDetected
        .because(format_args!("{place} holds a credential ({kind})"))
        .with("kind", kind)
        .with("place", place)
}

/// Refuses a name that holds a credential. Names are the keys of records, so no setting can allow that.
pub fn check_names<'a>(what: &str, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let found = names.into_iter().find_map(|name| first_kind(name.as_bytes()));
    found.map_or(Ok(()), |kind| Err(refusal(&Credential::certain(kind, what))))
}

/// Checks every file name of a call: those in its request, and those of the files that it brings.
pub fn check_file_names(fields: &[Field], files: &[FileInfo]) -> Result<()> {
    let asked = fields.iter().flat_map(|field| match field {
        Field::Path(path) => vec![&**path],
        Field::Command(command) => command.stdin_path().into_iter().chain([&command.cwd]).collect(),
        Field::Text(..) | Field::ToolArguments(_) => Vec::new(),
    });
    let in_files = files.iter().flat_map(|file| file.link_target.iter().chain([&file.path]));
    check_names("a file name", asked.map(|path| &**path).chain(in_files.map(String::as_str)))
}

/// Checks a write's resolved path, since a link may lead to a name that would be refused in a request.
pub fn check_resolved(asked: &str, resolved: String) -> Result<String> {
    check_names("a file name", (asked != resolved).then_some(&*resolved)).map(|()| resolved)
}

/// Masks a link's target, in which a command may have put a credential.
pub fn mask_link_target(file: &mut FileInfo) {
    file.link_target.iter_mut().for_each(hide);
}

pub fn scan_command(command: &Command, findings: &mut Findings) {
    for word in command.program.words() {
        findings.add_text(find_all(word.as_bytes()), "the command");
    }
    for (name, value) in &command.env {
        let place = || format!("the variable {}", shorten(&mask(name), 300));
        findings.add_value(find_all(format!("{name}={value}").as_bytes()), place);
    }
    findings.add_text(find_all(command.reason.as_bytes()), "the reason");
}

/// Scans both the raw JSON and its decoded strings: an escape can hide a credential, and some credentials are recognized
/// only together with their key.
pub fn scan_arguments(request: &ToolRequest, findings: &mut Findings) {
    let mut scan = |text: &str| findings.add_value(find_all(text.as_bytes()), || "the arguments".into());
    scan(&request.arguments);
    rewrite_strings(&mut serde_json::from_str(&request.arguments).unwrap_or_default(), |text| {
        scan(text);
        text.into()
    });
}

/// Finds the credentials that policy rules on. Those in file names are always refused, and are not listed.
pub fn scan_fields(fields: &[Field], findings: &mut Findings) {
    for field in fields {
        match field {
            Field::Path(_) => {}
            Field::Text(what, text) => findings.add_value(find_all(text.as_bytes()), || what.to_string()),
            Field::Command(command) => scan_command(command, findings),
            Field::ToolArguments(request) => scan_arguments(request, findings),
        }
    }
}

/// Masks a field. `may_run` means that the call was not refused, so its approver must still see all that could execute.
pub fn mask_field(field: Field, may_run: bool) {
    let mask = |text: &str| if may_run { mask_for_review(text) } else { mask(text) }.into_owned();
    match field {
        Field::Path(path) => hide_path(path),
        Field::Text(_, text) => hide(text),
        Field::ToolArguments(request) => {
            let mut value = serde_json::from_str(&request.arguments).unwrap_or_default();
            rewrite_strings(&mut value, mask);
            request.arguments = mask(&value.to_string());
        }
        Field::Command(command) => {
            match &mut command.program {
                Program::Shell(line) => *line = mask(line),
                Program::Argv(argv) => argv.iter_mut().for_each(|word| *word = mask(word)),
            }
            // A name and its value are masked together, since some credentials are recognized by their names.
            let entries = command.env.iter().map(|(name, value)| mask(&format!("{name}={value}")));
            command.env = entries.filter_map(|it| it.split_once('=').map(|(a, b)| (a.into(), b.into()))).collect();
            hide(&mut command.reason);
            hide_path(&mut command.cwd);
            if let Stdin::File(path) = &mut command.stdin {
                hide_path(path);
            }
        }
    }
}

/// Masks everything that a record gains after its request: files, errors, results and the decision.
pub fn mask_record(call: &mut ToolCall, has_new_files: bool) {
    let is_flagged = |file: &FileInfo| {
        file.link_target
            .iter()
            .chain(&file.resolved_path)
            .chain([&file.path])
            .any(|name| first_kind(name.as_bytes()).is_some())
    };
    if has_new_files && call.files.iter().any(is_flagged) {
        for file in Arc::make_mut(&mut call.files) {
            file.link_target.iter_mut().chain(&mut file.resolved_path).chain([&mut file.path]).for_each(hide);
        }
    }
    let errors = call.published.iter_mut().flat_map(|it| &mut it.error).chain(&mut call.error);
    errors.flat_map(|error| error.details.values_mut().chain([&mut error.message])).for_each(hide);
    let changes = call.result.iter_mut().flat_map(|result| &mut result.changes);
    changes.flat_map(|it| [&mut it.created, &mut it.changed, &mut it.removed]).flatten().for_each(hide);
    call.result.iter_mut().flat_map(|result| &mut result.denials).for_each(|denial| hide(&mut denial.host));
    call.tool.iter_mut().for_each(|tool| hide(&mut tool.description));
    call.decision.iter_mut().for_each(|decision| hide(&mut decision.reason));
}

fn hide(text: &mut String) {
    if let Cow::Owned(masked) = mask(text) {
        *text = masked;
    }
}

fn hide_path(path: &mut WorkspacePath) {
    *path = mask(path).parse().unwrap_or_default();
}
