//! Whether a function runs, pauses or is refused.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::Function;

/// In rising order of strictness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Mode {
    Enabled,
    Confirm,
    Disabled,
}

/// A mode, and the setting that it comes from.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub mode: Mode,
    pub rule: String,
}

pub fn verdict(functions: &BTreeMap<Function, Mode>, function: Function) -> Verdict {
    match functions.get(&function) {
        Some(&mode) => Verdict { mode, rule: format!("functions.{function}") },
        None => Verdict { mode: default_mode(function), rule: "default".into() },
    }
}

fn default_mode(function: Function) -> Mode {
    match function {
        Function::ListFiles | Function::ReadFile | Function::StageFiles => Mode::Enabled,
        Function::ResetWorkspace | Function::RunCommand => Mode::Confirm,
    }
}
