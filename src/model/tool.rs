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
    /// Its start.
    pub description: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolRequest {
    pub function: FunctionName,
    /// A JSON object, with its keys sorted. What is reviewed and what is sent both come from this text.
    pub arguments: String,
}

/// An organization's word on what one definition of a tool does.
#[derive(Clone, Debug)]
pub struct Acceptance {
    pub org: Name,
    pub function: FunctionName,
    pub digest: Digest,
    pub effect: Effect,
    pub principal: String,
    pub at: Timestamp,
    /// Another definition has been seen since. It stays set if that changes back.
    pub lapsed: bool,
}

impl ToolDefinition {
    /// Acceptances store it, so a new field must add nothing to the JSON while it is unset.
    pub fn digest(&self) -> Digest {
        Digest::of_value(self)
    }
}

impl ToolRequest {
    /// Empty arguments are an empty object.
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

    /// Laid out for a reader.
    pub fn readable(&self) -> String {
        indented(&self.arguments)
    }
}

impl Acceptance {
    /// Whether it covers the definition that was seen, if one was.
    pub fn holds_for(&self, seen: Option<Digest>) -> bool {
        !self.lapsed && seen.is_none_or(|digest| digest == self.digest)
    }
}

/// JSON on several lines. A text that masking has left as something else stays as it is.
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
