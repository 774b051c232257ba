//! Infers a tool's effect from its definition, and finds inconsistencies. This only advises an operator.

use crate::model::{Effect, ToolDefinition};

/// The verbs that suggest each effect. The first row with a word of the tool's name wins.
const VERBS: [(Effect, &str); 6] = [
    (Effect::Privileged, "buy charge grant pay purchase refund revoke transfer"),
    (Effect::Delete, "clear delete destroy drop erase purge remove wipe"),
    (Effect::Send, "invite notify post publish reply send share"),
    (Effect::Execute, "deploy eval exec execute restart run"),
    (Effect::Update, "change edit modify move patch rename replace set update write"),
    (Effect::Create, "add create insert"),
];
/// Words that make a tool privileged, unless its name and hints show that it only reads.
const SENSITIVE: &str = "bid billing budget payment permission permissions price role spend";

pub fn proposed_effect(tool: &ToolDefinition) -> Effect {
    match (suggested_by_name(tool), hint(tool, "readOnlyHint"), hint(tool, "destructiveHint")) {
        (None, Some(true), None | Some(false)) => Effect::Read,
        _ if has_word(tool, SENSITIVE) => Effect::Privileged,
        (Some(Effect::Create) | None, _, Some(false)) => Effect::Create,
        (Some(Effect::Create) | None, ..) => Effect::Update,
        (Some(effect), ..) => effect,
    }
}

pub fn doubts(tool: &ToolDefinition) -> Vec<String> {
    let read_only = hint(tool, "readOnlyHint");
    let destructive = hint(tool, "destructiveHint");
    let suggested = suggested_by_name(tool);
    let text = format!("{}{}", tool.title, tool.description);
    let all = [
        (read_only.is_none(), "readOnlyHint is missing"),
        (read_only != Some(true) && destructive.is_none(), "destructiveHint is missing"),
        (read_only == Some(true) && destructive == Some(true), "it claims to be read-only and destructive at once"),
        (read_only == Some(true) && suggested.is_some(), "it claims to be read-only, and its name says otherwise"),
        (
            destructive == Some(false) && suggested == Some(Effect::Delete),
            "it claims to destroy nothing, and its name says otherwise",
        ),
        (tool.description.is_empty(), "it has no description"),
        (
            text.contains(|c: char| crate::model::is_hidden(c) && !c.is_whitespace()),
            "its description holds hidden characters",
        ),
    ];
    all.into_iter().filter(|(applies, _)| *applies).map(|(_, doubt)| doubt.into()).collect()
}

fn hint(tool: &ToolDefinition, name: &str) -> Option<bool> {
    tool.annotations[name].as_bool()
}

fn suggested_by_name(tool: &ToolDefinition) -> Option<Effect> {
    VERBS.into_iter().find(|(_, verbs)| has_word(tool, verbs)).map(|(effect, _)| effect)
}

/// Whether the tool's name, in snake, kebab or camel case, contains one of the space-separated `words`.
fn has_word(tool: &ToolDefinition, words: &str) -> bool {
    let letters = tool.function.tool().map_or("", |(_, name)| name).chars();
    let spaced: String = letters.flat_map(|c| c.is_ascii_uppercase().then_some(' ').into_iter().chain([c])).collect();
    let mut own = spaced.split(|c: char| !c.is_ascii_alphabetic());
    own.any(|own| words.split(' ').any(|word| word.eq_ignore_ascii_case(own)))
}
