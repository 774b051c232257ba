//! A shell line, against rules that allow `ls` and deny `rm`.

#![no_main]

use std::collections::BTreeMap;

use sandboxd_fuzz::{model::*, policy::*};

libfuzzer_sys::fuzz_target!(
    // The daemon catches a panic of the shell parser's and pauses the command, so only one that escapes is a finding.
    init: std::panic::set_hook(Box::new(|_| {})),
    |line: &str| {
        let rules = |word: &str| vec![word.to_owned().try_into().unwrap()];
        let commands = CommandRules { allow: rules("ls"), deny: rules("rm"), ..Default::default() };
        let (functions, orgs, credentials) = (&BTreeMap::new(), &BTreeMap::new(), &Responses::default());
        let (name, command) = (&Name::default(), Command::new(Program::Shell(line.into())));
        let question = Question {
            asker: Asker { org: name, user: name, agent: name, profile: name },
            function: &Function::RunCommand,
            effect: Effect::Execute,
            command: Some(&command),
            is_unaccepted: false,
            has_credential: false,
            has_drifted: false,
            is_in_image: &|_| true,
        };
        let mode = Policy { functions, commands: &commands, credentials, orgs }.verdict(&question).mode;
        // With no quoting, each of these does more than run `ls`.
        let is_plain = !line.contains(['\'', '"', '\\']);
        assert!(mode != Mode::Enabled || !is_plain || !line.contains(['$', '`', '(', '*', '?']));
    }
);
