//! A grant as an approver writes it, and as it is proposed for a shell line.

#![no_main]

use sandboxd_fuzz::{model::*, policy::*};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let written = format!("prefix:{text}").parse::<Scope>().ok();
    let proposed = propose_prefixes(&Script::of(&Command::new(Program::Shell(text.into()))));
    for scope in written.into_iter().chain(proposed) {
        // Quoting may take one over the limit on its length.
        if let Ok(again) = scope.to_string().parse::<Scope>() {
            assert_eq!(again, scope, "a grant means what it shows");
        }
    }
});
