//! What each tool takes. The comments here are what a model reads.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

/// Refuses an argument that it does not have, such as a conversation.
macro_rules! arguments {
    ($($item:item)+) => {$(
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        $item
    )+};
}

arguments! {
    pub struct RunCommand {
        /// A bash line or script.
        pub command: String,
        /// Why you need it, in a sentence. An approver reads this.
        #[serde(default)]
        pub reason: String,
        /// The default is the working directory.
        #[serde(default)]
        pub cwd: String,
        #[serde(default)]
        pub env: BTreeMap<String, String>,
        /// Ends the command and its background jobs. Ask for a long one to keep a server running.
        pub timeout_seconds: Option<u32>,
        pub stdin: Option<String>,
        /// For installing system packages, where the workspace allows that.
        #[serde(default)]
        pub as_root: bool,
        /// Hosts to ask an approver for, while it runs. A result's `next` says which can be asked for.
        #[serde(default)]
        pub hosts: Vec<String>,
    }

    pub struct RequestHost {
        /// HOST, HOST:PORT or a preset such as @pypi.
        pub host: String,
        /// Why you need it, in a sentence. An approver reads this.
        pub reason: String,
    }

    pub struct WriteFile {
        /// Absolute, or relative to the working directory. Missing folders are made.
        pub path: String,
        pub content: String,
        /// The content is base64, for a file that is not text.
        #[serde(default)]
        pub base64: bool,
        #[serde(default)]
        pub executable: bool,
    }

    pub struct ReadFile {
        /// Absolute, or relative to the working directory.
        pub path: String,
        /// Counted from 1.
        #[serde(default)]
        pub start_line: u64,
        /// The last line to give.
        #[serde(default)]
        pub end_line: u64,
        /// In bytes: an earlier result's next_offset.
        #[serde(default)]
        pub offset: u64,
    }

    pub struct EditFile {
        pub path: String,
        /// The exact text to replace. It must occur once, unless replace_all is set.
        pub old_string: String,
        pub new_string: String,
        #[serde(default)]
        pub replace_all: bool,
        /// Only when an earlier result asks for it.
        pub read_id: Option<String>,
    }

    pub struct SearchFiles {
        /// A regular expression for a line; (?i) ignores case. Without it, only names are given.
        #[serde(default)]
        pub pattern: String,
        /// For the files' names, such as *.py or src/**/test_*.
        #[serde(default)]
        pub glob: String,
        /// The default is the working directory.
        #[serde(default)]
        pub path: String,
        /// In bytes: an earlier result's next_offset.
        #[serde(default)]
        pub offset: u64,
    }

    pub struct ListFiles {
        /// The default is the working directory.
        #[serde(default)]
        pub path: String,
        #[serde(default)]
        pub recursive: bool,
        /// An earlier result's next_page_token.
        #[serde(default)]
        pub page_token: String,
    }

    pub struct MoveFile {
        pub path: String,
        /// The whole new path.
        pub destination: String,
        #[serde(default)]
        pub overwrite: bool,
    }

    pub struct RemoveFile {
        pub path: String,
        /// Needed for a folder that is not empty.
        #[serde(default)]
        pub recursive: bool,
    }

    pub struct PublishFiles {
        /// Files or folders.
        pub paths: Vec<String>,
    }

    pub struct Listing {
        /// An earlier result's next_page_token.
        #[serde(default)]
        pub page_token: String,
    }

    pub struct Nothing {}

    pub struct CreateSnapshot {
        /// The default is a number.
        #[serde(default)]
        pub name: String,
    }

    pub struct NamedSnapshot {
        pub name: String,
    }

    pub struct ForkSession {
        /// The new conversation's id is this one's, a dot, and this name.
        pub name: String,
        /// The default is the workspace as it is now.
        #[serde(default)]
        pub snapshot: String,
    }

    #[derive(Default)]
    pub struct GetToolCall {
        pub id: String,
        /// Gives a page of stdout from this byte on, in place of its start and end.
        pub stdout_offset: Option<u64>,
        /// Likewise for stderr.
        pub stderr_offset: Option<u64>,
        /// For an approver: an earlier result's next_page_token, for more of the review's files.
        #[serde(default)]
        pub page_token: String,
    }

    pub struct ListToolCalls {
        /// Only those that wait for a decision.
        #[serde(default)]
        pub pending: bool,
        /// An earlier result's next_page_token.
        #[serde(default)]
        pub page_token: String,
    }

    pub struct OneCall {
        pub id: String,
    }

    pub struct ReadReviewFile {
        pub id: String,
        /// One of the review's files. Leave it out for the command's stdin.
        #[serde(default)]
        pub path: String,
        /// In place of a path: stdout, stderr or diff, of the call's rehearsal.
        pub rehearsal_part: Option<String>,
        /// In bytes: an earlier result's next_offset.
        #[serde(default)]
        pub offset: u64,
    }

    pub struct ApproveToolCall {
        pub id: String,
        /// review.digest, from get_tool_call.
        pub digest: String,
        /// Each is prefix:WORDS, commands or edits. review.review.proposed_grants says what each means.
        #[serde(default)]
        pub grants: Vec<String>,
        /// How long they last, or a requested host stays open. The default is an hour.
        pub grant_seconds: Option<u32>,
        /// Takes a snapshot of the workspace just before the call acts.
        #[serde(default)]
        pub snapshot_first: bool,
    }

    pub struct RevokeGrant {
        pub id: String,
    }

    pub struct RejectToolCall {
        pub id: String,
        /// The agent reads this.
        pub reason: String,
    }
}
