//! Turns the process that an SDK asks for into the command that policy and approvers see, and back.
//!
//! The SDKs ask for a login shell, which would first run the profile files in the agent's own home. None is started.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::proto::Command;

const BASH: &str = "/bin/bash";
const TERMINAL_AS_ASKED: [&str; 2] = ["-i", "-l"];
const TERMINAL: [&str; 4] = [BASH, "--noprofile", "--norc", "-i"];

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Process {
    cmd: String,
    args: Vec<String>,
    envs: HashMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

impl Process {
    /// Its own variables override those of its sandbox.
    pub fn into_command(self, of_sandbox: impl IntoIterator<Item = (String, String)>) -> Command {
        let env = of_sandbox.into_iter().chain(self.envs).collect();
        let mut command = Command { cwd: self.cwd.unwrap_or_default(), env, ..Default::default() };
        let words: Vec<_> = [self.cmd].into_iter().chain(self.args).collect();
        if words[0] == BASH && words[1..] == TERMINAL_AS_ASKED {
            command.argv = TERMINAL.map(String::from).into();
            // Readline's file can bind a key to any text.
            command.env.insert("INPUTRC".into(), "/dev/null".into());
        } else if let Some(line) = line_of(&words) {
            command.shell = inner_line(line).unwrap_or_else(|| if line.is_empty() { "true" } else { line }.into());
        } else {
            command.argv = words;
        }
        command
    }

    pub fn of(Command { shell, mut argv, cwd, env, .. }: Command) -> Self {
        let (cmd, args) = match argv.is_empty() {
            true => (BASH.into(), vec!["-l".into(), "-c".into(), shell]),
            false if argv == TERMINAL => (BASH.into(), TERMINAL_AS_ASKED.map(String::from).into()),
            false => (argv.remove(0), argv),
        };
        Self { cmd, args, envs: env, cwd: Some(cwd) }
    }
}

/// The line that these words give to bash, or to any login shell.
fn line_of(words: &[String]) -> Option<&str> {
    let [shell, flags @ .., line] = words else { return None };
    let is_login = match &flags.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["-l" | "--login", "-c"] | ["-lc"] => true,
        ["-c"] => false,
        _ => return None,
    };
    let name = shell.strip_prefix("/usr/bin/").or(shell.strip_prefix("/bin/")).unwrap_or(shell);
    (name == "bash" || (name == "sh" && is_login)).then_some(line)
}

/// Agent frameworks wrap their line in one more shell. It is taken out only if it is quoted as Python's shlex does, in
/// which the outer shell could expand nothing.
fn inner_line(line: &str) -> Option<String> {
    let words = shlex::split(line)?;
    let inner = line_of(&words).filter(|inner| !inner.is_empty())?;
    let start = words[..words.len() - 1].join(" ");
    let is_plain = inner.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"@%+=:,./-_".contains(&byte));
    let quoted = format!("'{}'", inner.replace('\'', r#"'"'"'"#));
    let given = line.strip_prefix(&start)?.strip_prefix(' ')?;
    (given == quoted || (is_plain && given == inner)).then(|| inner.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrapped_line_is_taken_out_only_if_that_changes_nothing() {
        for (line, inner) in [
            ("sh -lc ls", Some("ls")),
            ("/bin/bash -c 'ls $HOME'", Some("ls $HOME")),
            (r#"sh -lc 'echo '"'"'a b'"'"''"#, Some("echo 'a b'")),
            ("bash -l -c 'ls'", Some("ls")),
            ("sh -c 'echo a'", None),
            ("./sh -lc ls", None),
            ("sh -lc \"ls $(id)\"", None),
            ("sh -lc ls;id", None),
            ("sh -lc 'ls' >out", None),
            ("sh -lc 'ls $1' sh a", None),
            ("sh -lc\nls", None),
            ("sh -lc 'ls -a' #x", None),
        ] {
            assert_eq!(inner_line(line).as_deref(), inner, "{line}");
        }
    }
}
