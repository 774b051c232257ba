//! Other servers' tools: what they claim, what an operator has accepted, and what is asked of them.

use serde::Serialize;
use serde_json::Value;

use super::{Digest, Effect, Error, FunctionName, Name, Result, Timestamp};

const MAX_ARGUMENT_BYTES: usize = 1 << 20;

/// A tool as its server describes it. None of it is to be trusted.
#[derive(Clone, Debug, Serialize)]
pub struct ToolDefinition {
    pub function: FunctionName,
    pub title: String,
    pub description: String,
    pub input_schema: Value,
    pub output_schema: Value,
    pub annotations: Value,
}

/// The definition that a call was last checked against.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolPin {
    pub digest: Digest,
    /// The start of the tool's description.
    pub description: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolRequest {
    pub function: FunctionName,
    /// A JSON object, with its keys sorted. What is reviewed and what is sent both come from this text.
    pub arguments: String,
}

/// An operator's acceptance of one definition of a tool, with its effect, for one organization.
#[derive(Clone, Debug)]
pub struct Acceptance {
    pub org: Name,
    pub function: FunctionName,
    pub digest: Digest,
    pub effect: Effect,
    pub principal: String,
    pub at: Timestamp,
    /// Whether a different definition has been seen since. It stays set if the definition changes back.
    pub lapsed: bool,
}

impl ToolDefinition {
    /// The definition's digest. Acceptances store it, so a new field must add nothing to the JSON while it is unset.
    pub fn digest(&self) -> Digest {
        Digest::of_value(self)
    }
}

impl ToolRequest {
    /// Validates and normalizes the arguments. An empty string stands for `{}`.
    pub fn new(function: FunctionName, arguments: &str) -> Result<Self> {
        if function.tool().is_none() {
            return Err(Error::invalid(format_args!("{function} is built in, and has an RPC of its own")));
        }
        let text = if arguments.is_empty() { "{}" } else { arguments };
        let too_long = || Error::invalid("the arguments are at most 1 MiB");
        let text = Some(text).filter(|text| text.len() <= MAX_ARGUMENT_BYTES).ok_or_else(too_long)?;
        let object = serde_json::from_str(text).map(Value::Object);
        let mut object = object.map_err(|_| Error::invalid("the arguments must be a JSON object, at most 127 deep"))?;
        object.sort_all_objects();
        let arguments =
            Some(object.to_string()).filter(|text| text.len() <= MAX_ARGUMENT_BYTES).ok_or_else(too_long)?;
        Ok(Self { function, arguments })
    }

    /// The arguments as indented JSON.
    pub fn readable(&self) -> String {
        indented(&self.arguments)
    }
}

impl Acceptance {
    /// Whether the acceptance still holds: it has not lapsed, and matches the digest `seen`, if there is one.
    pub fn holds_for(&self, seen: Option<Digest>) -> bool {
        !self.lapsed && seen.is_none_or(|digest| digest == self.digest)
    }
}

/// Pretty-prints JSON. Text that masking has made invalid is returned unchanged.
pub fn indented(json: &str) -> String {
    serde_json::from_str::<Value>(json).map_or_else(|_| json.into(), |value| format!("{value:#}"))
}

/// Passes every string and key in a JSON value through `change`.
pub fn rewrite_strings(value: &mut Value, mut change: impl FnMut(&str) -> String) {
    let mut unseen = vec![value];
    while let Some(part) = unseen.pop() {
        match part {
            Value::String(text) => *text = change(text),
            Value::Array(items) => unseen.extend(items),
            Value::Object(fields) => {
                *fields = std::mem::take(fields).into_iter().map(|(key, value)| (change(&key), value)).collect();
                unseen.extend(fields.values_mut());
            }
            _ => {}
        }
    }
}
