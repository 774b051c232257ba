//! Pure decisions, with no I/O.

mod address;
mod allowlist;
pub mod claims;
pub mod credentials;
mod exemptions;
mod findings;
mod grants;
pub mod guard;
mod host;
pub mod masking;
mod mode;
mod rehearsal;
mod rules;
mod secret;
mod settings;
mod shell;

pub use allowlist::{Allowlist, Rule};
pub use findings::{Findings, Weighed};
pub use grants::GRANT;
pub use host::{Host, HostName};
pub use mode::{Asker, Question, Verdict};
pub use rehearsal::{ALLOW_HARMLESS, Discard, RehearsalRules, Rehearse};
pub use rules::propose_prefixes;
pub use secret::{Hidden, Secret, placeholder};
pub use settings::{CommandRules, Key, Mode, Org, Policy, Responses, key};
pub use shell::Script;
