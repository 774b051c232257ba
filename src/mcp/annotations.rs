//! A tool's annotations, from its effect alone. They tell a client our intent; the gate does not depend on them.

use rmcp::model::ToolAnnotations;

use crate::model::Effect::{self, *};

/// `is_foreign` marks another server's tool.
pub fn of(effect: Effect, is_foreign: bool) -> ToolAnnotations {
    let (read_only, destructive) = match effect {
        Read => (true, false),
        Create => (false, false),
        // A draft can overwrite or remove a scratch file.
        Draft | Update | Execute | Send | Delete | Privileged => (false, true),
    };
    let reaches_out = is_foreign || matches!(effect, Execute | Send);
    ToolAnnotations::new().read_only(read_only).destructive(destructive).idempotent(read_only).open_world(reaches_out)
}
