//! The line that one of E2B's SDKs gives to bash.

#![no_main]

use sandboxd_fuzz::e2b_command::Process;

libfuzzer_sys::fuzz_target!(|line: &str| {
    let asked = serde_json::json!({ "cmd": "/bin/bash", "args": ["-l", "-c", line] });
    let command = serde_json::from_value::<Process>(asked).unwrap().into_command([]);
    if command.shell != line && !line.is_empty() {
        assert_eq!(shlex::split(line).unwrap().last(), Some(&command.shell), "only a wrapping shell is taken off");
    }
});
