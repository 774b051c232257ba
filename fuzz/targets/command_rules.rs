//! A shell line, against rules that allow `ls` and deny `rm`.

#![no_main]

use std::collections::BTreeMap;

use sandboxd_fuzz::{model::*, policy::*};

libfuzzer_sys::fuzz_target!(|line: &str| {
    let rules = |word: &str| vec![word.to_owned().try_into().unwrap()];
    let commands = &CommandRules { allow: rules("ls"), deny: rules("rm"), ..Default::default() };
    let (functions, orgs, credentials) = (&BTreeMap::new(), &BTreeMap::new(), &Responses::default());
    let (name, command) = (&Name::default(), Command::new(Program::Shell(line.into())));
    let question = Question {
        command: Some(&command),
        script: Some(&Script::of(&command)),
        is_in_image: &|_| true,
        ..Question::about(Asker { org: name, user: name, agent: name, profile: name }, &FunctionName::RunCommand)
    };
    let max_grant = Default::default();
    let policy = Policy { functions, commands, credentials, edits_while_running: Mode::Confirm, max_grant, orgs };
    // With no quoting and no comment, each of these does more than run `ls`.
    let is_plain = !line.contains(['\'', '"', '\\', '#']);
    let does_more = ["`", "(", "${", "$_", " *", " ?"].iter().any(|sign| line.contains(sign));
    assert!(policy.verdict(&question).mode != Mode::Enabled || !is_plain || !does_more);
});
