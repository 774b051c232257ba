use std::time::Duration;

use super::*;
use crate::{
    config::Config,
    model::*,
    policy::{Asker, Script},
};

fn grant(scope: &str, commands: &[Id]) -> Grant {
    let key = SessionKey { org: Name::default(), conversation: "c".parse().unwrap() };
    Grant {
        id: Id::generate(),
        holder: Provenance { session_id: Id::generate(), key, user: Name::default(), agent: Name::default() },
        generation: 1,
        scope: scope.parse().unwrap_or_else(|_| Scope::Host(scope.into())),
        commands: if scope == "edits" { commands.into() } else { Vec::new() },
        call_id: Id::generate(),
        giver: "approver".into(),
        giver_user: None,
        giver_token: None,
        created_at: Timestamp::now(),
        expires_at: Timestamp::now() + Duration::from_hours(1),
    }
}

fn mode_of(config: &str, grants: &[Grant], line: &str) -> Mode {
    let name = &Name::default();
    let command = &Command::new(Program::Shell(line.into()));
    let question = Question {
        command: Some(command),
        script: Some(&Script::of(command)),
        grants,
        is_in_image: &|program| !program.contains('/'),
        ..Question::about(Asker { org: name, user: name, agent: name, profile: name }, &FunctionName::RunCommand)
    };
    Config::parse(config).unwrap().policy().verdict(&question).mode
}

#[test]
fn a_prefix_covers_a_line_whose_every_part_is_granted_or_allowed() {
    let config = "commands = { allow = ['cd', 'tail', 'wc'], variables = ['CI'] }";
    let grants = ["prefix:.venv/bin/pytest", "prefix:git status", "prefix:timeout"].map(|scope| grant(scope, &[]));
    for line in [".venv/bin/pytest *.py", "cd x && CI=1 .venv/bin/pytest -q 2>&1 | tail -5", "timeout 5 git status -s"]
    {
        assert_eq!(mode_of(config, &grants, line), Mode::Enabled, "{line}");
    }
    for line in [
        "git push",
        "git -c core.pager=id status",
        "git status; rm x",
        "git status $(rm x)",
        "git status $X",
        "git status >~/.gitconfig",
        "git status &",
        "PATH=. git status",
        "./git status",
        "timeout 5 rm x",
        "git status | wc *",
        "git status | ./wc",
    ] {
        assert_eq!(mode_of(config, &grants, line), Mode::Confirm, "{line}");
    }
}

#[test]
fn a_grant_ends_at_its_time_and_when_a_reload_takes_its_ground_away() {
    let old = Grant { created_at: Timestamp::now() - Duration::from_mins(10), ..grant("commands", &[]) };
    let of_user = Grant { giver_user: Some(Name::default()), ..old.clone() };
    for (config, grant, want) in [
        ("", old.clone(), Mode::Enabled),
        ("", Grant { expires_at: Timestamp::now(), ..old.clone() }, Mode::Confirm),
        ("approvals.max_grant = '5m'", old.clone(), Mode::Confirm),
        ("approvals.max_grant = '0s'", old, Mode::Confirm),
        ("orgs.default.self_approval = ['run_command']", of_user.clone(), Mode::Enabled),
        ("orgs.default.self_approval = ['publish_files']", of_user, Mode::Confirm),
    ] {
        assert_eq!(mode_of(config, &[grant], "make"), want, "{config}");
    }
}

/// Draws configurations, calls and sets of grants. What must hold is worked out from the draw, apart from the policy.
#[test]
fn no_grant_lifts_what_no_grant_may() {
    let name = &Name::default();
    let running = [Id::generate(), Id::generate()];
    let functions = ["run_command", "run_command", "run_interactive", "stage_files", "publish_files", "request_host"];
    let scopes = ["commands", "edits", "prefix:git", "prefix:make", "prefix:rm", "pypi.org"];
    let mut lifted = 0;
    for seed in 0..4000u32 {
        let mut noise = hex::decode(Digest::of_value(&seed).to_string()).unwrap().into_iter();
        let mut draw = |choices: usize| usize::from(noise.next().unwrap()) % choices;
        let function: FunctionName = functions[draw(functions.len())].parse().unwrap();
        let [general, own, overridden, edits, edits_overridden] =
            [(); 5].map(|()| [None, None, None, Some("enabled"), Some("confirm"), Some("disabled")][draw(6)]);
        let [has_drifted, has_credential, as_root, names_host, has_rules, is_expired] = [(); 6].map(|()| draw(6) == 0);
        let line = ["git status", "git push", "make && rm x", "make"][draw(4)];

        let mut text = String::from("profiles.default.network.ask = ['*']\ncredentials.in_requests = 'confirm'\n");
        for (setting, mode) in [
            (format!("functions.{function}"), general),
            (format!("orgs.default.agents.default.functions.{function}"), own),
            (format!("orgs.default.overrides.{function}"), overridden),
            ("approvals.edits_while_running".into(), edits),
            ("orgs.default.overrides.edits_while_running".into(), edits_overridden),
        ] {
            text.extend(mode.map(|mode| format!("{setting} = '{mode}'\n")));
        }
        let layer = ["", "orgs.default.", "orgs.default.agents.default."][draw(3)];
        text.extend(has_rules.then(|| format!("{layer}commands = {{ confirm = ['git push'], deny = ['rm'] }}")));
        let config = Config::parse(&text).unwrap();

        let mut grants: Vec<_> = scopes.into_iter().filter(|_| draw(2) == 0).map(|it| grant(it, &running)).collect();
        grants.iter_mut().filter(|_| is_expired).for_each(|grant| grant.expires_at = Timestamp::now());
        let hosts = if names_host { vec!["pypi.org".into()] } else { Vec::new() };
        let command = Command { as_root, hosts, ..Command::new(Program::Shell(line.into())) };
        let script = Script::of(&command);
        let is_command = function.effect() == Effect::Execute;
        let question = Question {
            command: is_command.then_some(&command),
            script: Some(&script),
            credential: has_credential.then_some(Certainty::Certain),
            has_drifted,
            running: if function.is_write() { &running } else { &[] },
            hosts: if is_command { &command.hosts } else { &[] },
            network: &config.profiles[name].network,
            ..Question::about(Asker { org: name, user: name, agent: name, profile: name }, &function)
        };
        let without = config.policy().verdict(&question);
        let with = config.policy().verdict(&Question { grants: &grants, ..question });

        let holds_back = |mode: Option<&str>| mode.is_some_and(|mode| mode != "enabled");
        let is_beyond_grants = match function {
            FunctionName::RunCommand => as_root || names_host || (has_rules && !matches!(line, "git status" | "make")),
            FunctionName::StageFiles => holds_back(edits_overridden) || holds_back(own.or(general)),
            _ => true,
        };
        if is_beyond_grants || holds_back(overridden) || has_drifted || has_credential || is_expired {
            assert_eq!(with.mode, without.mode, "seed {seed}: {function} {line:?} under\n{text}");
        } else if with.mode != without.mode {
            assert_eq!((without.mode, with.mode), (Mode::Confirm, Mode::Enabled), "seed {seed}");
            assert!(!with.grants.is_empty() && with.rule() == GRANT, "seed {seed}");
            lifted += 1;
        }
    }
    assert!(lifted > 100, "only {lifted} calls were lifted");
}
