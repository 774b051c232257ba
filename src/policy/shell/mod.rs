//! What a command would run, as far as its text can tell.
//!
//! A line is read once from left to right, by bash's rules, and no tree is built: each simple command is noted as it is
//! met. Whatever the parser does not know for certain puts the script in doubt, and then rules pause it.
//!
//! The parser is our own because the line is hostile, and it runs in the daemon. brush-parser backtracks for a time that
//! is exponential in the nesting. tree-sitter-bash takes gigabytes to recover from `a|a|a|...`, where no time limit
//! reaches it, and it reads quotes and here-documents otherwise than bash does.

mod analysis;
mod builtins;
mod grammar;
mod heredoc;
mod names;
mod parser;
mod pieces;
mod quoting;
mod reading;
mod script;
mod simple_command;
mod word;
mod wrappers;

pub use self::{
    names::is_reserved_word,
    script::{Invocation, Script},
    word::Word,
    wrappers::is_wrapper_or_shell,
};
