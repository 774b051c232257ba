//! Reads a tool's arguments as models and clients really send them: numbers in quotes, and null for what is left out.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::client::Failure;

/// An error names the argument that is wrong.
pub fn parse<T: DeserializeOwned>(mut arguments: Map<String, Value>, schema: &Map<String, Value>) -> anyhow::Result<T> {
    arguments.retain(|_, value| !value.is_null());
    for (name, value) in &mut arguments {
        schema.get("properties").and_then(|all| all.get(name)).inspect(|schema| coerce(value, schema));
    }
    Ok(serde_path_to_error::deserialize(Value::from(arguments)).map_err(Failure::invalid)?)
}

/// Converts a value to its schema's type, where it can mean only one thing.
fn coerce(value: &mut Value, schema: &Value) {
    let is = |kind: &str| schema["type"] == kind || schema["type"].get(0).is_some_and(|first| first == kind);
    match &*value {
        Value::String(text) if !is("string") => match serde_json::from_str(text) {
            Ok(meant) => *value = meant,
            Err(_) if is("boolean") => {
                text.to_lowercase().parse::<bool>().into_iter().for_each(|it| *value = it.into())
            }
            Err(_) if is("array") => *value = vec![value.take()].into(),
            Err(_) => {}
        },
        Value::Number(_) | Value::Bool(_) if is("string") => *value = value.to_string().into(),
        _ => {}
    }
    match value {
        Value::Number(number) if is("integer") && number.is_f64() => {
            let whole = number.as_f64().filter(|it| it.fract() == 0.0 && (0.0..1e15).contains(it));
            whole.into_iter().for_each(|whole| *number = (whole as u64).into());
        }
        Value::Object(entries) => entries.values_mut().for_each(|entry| coerce(entry, &schema["additionalProperties"])),
        _ => {}
    }
}
