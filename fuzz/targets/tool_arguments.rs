//! The arguments of an MCP tool, as a model sends them.

#![no_main]

use serde_json::{Map, Value, json};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(value) = serde_json::from_slice::<Value>(data) else { return };
    for kind in ["string", "integer", "boolean", "array", "object"] {
        let schema = json!({ "properties": { "a": { "type": kind, "additionalProperties": { "type": "string" } } } });
        let arguments = Map::from_iter([("a".into(), value.clone())]);
        let parsed: Value = sandboxd_fuzz::coerce::parse(arguments, schema.as_object().unwrap()).unwrap();
        assert!(kind != "string" || !value.is_string() || parsed["a"] == value, "text stays as it is");
    }
});
