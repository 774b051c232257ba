//! Identifiers, checked when they are made.

use std::{fmt, ops::Deref, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Error, Result, is_hidden};

/// Defines a string type that `check` validates, whether the value comes from a request, a file or the database.
macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                let check: fn(String) -> Result<String> = $check;
                check(text).map(Self)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                text.to_owned().try_into()
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

checked_string!(
    /// The name of an organization, user, agent, profile or scope.
    Name,
    |text| match sized("a name", text, 128)? {
        text if text.chars().any(is_hidden) => {
            Err(Error::invalid(format_args!("the name {text:?} holds a control or invisible character")))
        }
        text => Ok(text),
    }
);

checked_string!(
    /// The runtime's id for a conversation. Never part of a path.
    ConversationId,
    |text| sized("a conversation id", text, 256)
);

checked_string!(
    /// The caller's idempotency key for a request, which makes it safe to send twice.
    RequestId,
    |text| sized("a request id", text, 128)
);

checked_string!(
    /// An id that the daemon made. Later ones sort higher, and it is safe as a file name.
    Id,
    |text| match uuid::Uuid::try_parse(&text) {
        Ok(id) => Ok(id.to_string()),
        Err(_) => Err(Error::invalid(format_args!("{text:?} is not an id that sandboxd made"))),
    }
);

checked_string!(
    /// An absolute path inside a sandbox. Any `..` is kept, since only the sandbox knows where its links lead.
    WorkspacePath,
    |text| {
        let base = if text.starts_with('/') { "" } else { WORKSPACE };
        // Measure the absolute form, since that is what is stored, and checked again when it is read.
        let length = if base.is_empty() { text.len() } else { base.len() + 1 + text.len() };
        if length > MAX_PATH_BYTES || text.contains('\0') {
            return Err(Error::invalid("a path is at most 4000 bytes once it is absolute, and holds no NUL"));
        }
        let parts = base.split('/').chain(text.split('/')).filter(|part| !matches!(*part, "" | "."));
        Ok(format!("/{}", parts.collect::<Vec<_>>().join("/")))
    }
);

pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/home/sandbox";
pub const MAX_PATH_BYTES: usize = 4000;

/// The key that identifies a session.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SessionKey {
    pub org: Name,
    pub conversation: ConversationId,
}

impl Default for Name {
    fn default() -> Self {
        Self("default".into())
    }
}

impl Name {
    /// Stands for a user who is in every team, in a question to policy. No real name can equal it.
    pub fn in_every_team() -> Self {
        Self("\0".into())
    }
}

impl Default for WorkspacePath {
    fn default() -> Self {
        Self(WORKSPACE.into())
    }
}

impl Id {
    pub fn generate() -> Self {
        Self(uuid::Uuid::now_v7().to_string())
    }
}

impl From<&Id> for RequestId {
    fn from(id: &Id) -> Self {
        Self(id.0.clone())
    }
}

fn sized(what: &str, text: String, max: usize) -> Result<String> {
    match text.len() {
        size if size == 0 || size > max => Err(Error::invalid(format_args!("{what} is 1 to {max} bytes, not {size}"))),
        _ => Ok(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_become_absolute_and_keep_their_dots() {
        for (given, want) in [
            ("", "/workspace"),
            ("a//b/./c/", "/workspace/a/b/c"),
            ("/", "/"),
            ("/tmp/x", "/tmp/x"),
            ("a/../b", "/workspace/a/../b"),
        ] {
            assert_eq!(&*given.parse::<WorkspacePath>().unwrap(), want);
        }
        assert!("a\0b".parse::<WorkspacePath>().is_err());
    }
}
