use std::collections::BTreeMap;

use super::*;
use crate::model::{FunctionName, Name, Program};

/// The verdict on a line where commands otherwise have the mode `otherwise`.
fn judge(rules: &str, otherwise: Mode, line: &str) -> Verdict {
    let name = &Name::default();
    let command = &Command::new(Program::Shell(line.into()));
    let policy = Policy {
        functions: &[(FunctionName::RunCommand, otherwise)].into(),
        commands: &toml::from_str(rules).unwrap(),
        credentials: &Responses::default(),
        edits_while_running: Mode::Confirm,
        max_grant: std::time::Duration::ZERO,
        orgs: &BTreeMap::new(),
    };
    policy.verdict(&Question {
        command: Some(command),
        script: Some(&Script::of(command)),
        is_in_image: &|program| !program.starts_with('.'),
        ..Question::about(Asker { org: name, user: name, agent: name, profile: name }, &FunctionName::RunCommand)
    })
}

#[track_caller]
fn check(rules: &str, otherwise: Mode, wanted: Mode, lines: &[&str]) {
    let verdicts = lines.iter().map(|line| (line, judge(rules, otherwise, line)));
    let wrong: Vec<_> =
        verdicts.filter(|(_, it)| it.mode != wanted).map(|(line, it)| format!("{line:?}: {it:?}")).collect();
    assert!(wrong.is_empty(), "not {wanted}:\n{}", wrong.join("\n"));
}

const DENY: &str =
    "deny = ['touch', 'git push', 'git log --output', 'rm -rf', 'npm publish', 'aws s3 rm', 'cat /etc/shadow']";
const ALLOW: &str = "allow = ['git show', 'ls', 'head', 'cd', 'env', 'find', 'timeout 5 wc']\nvariables = ['LC_ALL']";

#[test]
fn a_deny_rule_refuses_what_matches() {
    let lines = [
        "touch m",
        "/usr/bin/touch m",
        "\"$HOME/bin/touch\" m",
        "t'ou'\\ch m",
        "git $'push'",
        "git $'\\x70us\\150'",
        "git -C x push",
        "git -C \"$d\" --no-pager -c a.b=c push origin",
        "git >log push",
        "git \\\n  push",
        "npm --registry r publish",
        "rm x -rf",
        "cat a /etc/shadow",
        "bash -co pipefail 'touch m'",
        "bash --norc -ce -- 'touch m'",
        "cat >n.txt <<EOF\ntext\nEOF\ngit push",
        "cat <<'EOF' && git push\ntext\nEOF",
        "cat <<EOF\nsee $(touch m)\nEOF",
        "cat <<EOF\n`touch m`\nEOF",
        "echo \"a ${x:-$(touch m)}\"",
        "ls <(touch m)",
        "X=1 env -u Y Z=2 timeout -k 1 5 nice -n 3 touch m",
        "sudo -u x touch m",
        "ls | xargs -n1 -I{} touch {}",
        "find . -name x -exec touch {} +",
        "time touch m",
        "! touch m",
        "eval 'touch m'",
        "trap 'touch m' EXIT",
        "f() { touch m; }",
        "for f in a b; do touch $f; done",
        "case x in (a|b) touch m;; esac",
        "[ a ] || touch m",
        "[[ -f $(touch m) ]]",
        "touch m\n)",
        "echo ${x@P}; git push",
        "x=$(echo \"a #1\"); git push",
        "time (git push)",
        "cat <<E; ls\nx\nE\ngit push",
        "echo $(case a in a) touch m;; esac)",
        "/usr/lib/git-core/git-push",
        "git --shallow-file x push",
        "tou\\\nch m",
        "git log --output=\"$f\"",
        "aws --profile x s3 rm y",
    ];
    check(DENY, Mode::Enabled, Mode::Disabled, &lines);
}

#[test]
fn a_deny_rule_pauses_what_might_match() {
    let lines = [
        "X=touch; env $X m",
        "$X m",
        "{touch,m}",
        "/usr/bin/tou?h m",
        "git \"$X\"",
        "git pu*",
        "git -C $d status",
        "git -c alias.p=push p",
        "echo push | xargs git",
        "rm -f -r x",
        "echo 'touch m' | sh",
        "sh <<<'touch m'",
        "echo 'touch m' | sh /dev/stdin",
        "source <(echo touch m)",
        "echo 'touch m' >s; sh s",
        "sh -c \"$X\"",
        "sh -c '[[ a || touch m ]]'",
        "env -S 'touch m'",
        "find . $X",
        "watch touch m",
        "coproc touch m",
        "alias t=touch",
        "hash -p /usr/bin/touch t; t m",
        "x='a[$(touch m)]'; echo $((x))",
        "x='a[$(touch m)]'; [[ $x -eq 1 ]]",
        "x='$(touch m)'; echo ${x@P}",
        "printf -v 'a[$(touch m)]' x",
        "declare -a x='($(touch m))'",
        "PS4='$(touch m)'; set -x; ls",
        "echo >&'$(touch m)'",
        r#"echo "${x:-"$""(touch m)"}""#,
        "printf -v x -v 'a[$(touch m)]' 1",
        "y='1 a[$(touch)]=1'; \\declare x=$y",
        "declare DIRSTACK='($(touch m))'",
        ": ${x[0]=1}; declare x='($(touch m))'",
        "linux='a[$(touch m)]'; echo $((OSTYPE))",
        "history -s 'touch m'; fc",
        r#"sh -c "eval \$'#;touch m'""#,
        "shopt -s extglob\n!(x)",
        "HOME=push; git ~",
        "setarch x86_64 touch m",
        "X=push git --config-env=alias.p=X p",
        "git -c \"Alias.p=$v\" p",
        "git --config-env=alias.p=\"$v\" p",
        "git log --outp=f",
        "git log -\"$x\"f",
        "rm -f\"$r\" x",
        "rm \"$e\"-r -f x",
        "aws --profile s3 s3 rm x",
        "aws s\"$n\" rm x",
        "[[ a =~ ( ]] #) ]]; touch m",
        "[[ a == @(]] #) ]]; touch m",
        "cat <<A\n$('tou\\\nch' m)\nA",
        "cat <<-A\n$(cat <<B\n\tB\ntouch m\nB\n)\nA",
        "cat <<'\u{1}'\n\u{1}\u{1}\ntouch m\n\u{1}",
        "echo $(cat <<E\nx\nE\ngit; push)",
        "echo $(cat <<E; git; push\nx\nE\n)",
        "echo $(cat <<E\nE) $(touch m\nE\n)",
        r#"echo "$$("'$(touch m)'")""#,
        r#"echo "$${x:-"'$(touch m)'"}""#,
        "echo \"$((touch m #))\n))\"",
        "OSTYPE=1 true; linux='a[$(touch m)]'; echo $((OSTYPE))",
        "cat <<EOF\nno end",
        "ls '",
    ];
    check(DENY, Mode::Enabled, Mode::Confirm, &lines);
}

#[test]
fn a_deny_rule_passes_everyday_lines() {
    let lines = [
        "git stash push",
        "git --no-pager stash push -m \"$message\"",
        "git -C push status",
        "git log --grep push",
        "git commit -m \"$(cat <<'EOF'\nDo not touch (or push) it\nEOF\n)\"",
        "npm run publish",
        "rm -f *.o",
        "python3 -c 'print(1<<3)'",
        "python3 - <<'PY'\nimport os\nprint(os.getcwd(), '$(touch m)')\nPY",
        "cat >n.txt <<EOF\ntouch m\ngit push $HOME ${USER:-me}\nEOF",
        "cat <<-EOF | sort >n.txt\n\tb \\\n\ta\n\tEOF\nwc -l n.txt",
        "cat <<EOF >n.txt\nnaïve 日本語\nEOF\n",
        "grep -c touch <<<\"$text\"",
        "echo touch # touch m",
        "command -v touch && find . -name touch",
        "find \"$dir\" -name '*.py' -exec grep -l touch {} \\;",
        "timeout 5 grep touch f 2>&1 | tail -n +2",
        "ls | xargs -0 -P4 wc -l",
        "cd src && source .venv/bin/activate && .venv/bin/pytest -q tests/{a,b}.py",
        "set -euo pipefail; export PATH=$HOME/bin:$PATH; \"$VENV/bin/pip\" list",
        "bash -lc 'ls -la' && sh ./build.sh",
        "for i in {1..5}; do echo $((i * 2)) \"${f%.txt}\"; done",
        "n=0; while [ $n -lt 3 ]; do n=$((n + 1)); done; for ((i = 0; i < 3; i++)); do :; done",
        "while IFS= read -r line; do printf '%s\\n' \"$line\"; done <f",
        "if [ -f \"$f\" ] && [[ $x =~ ^(a|b)$ || $? -ne 0 ]]; then echo \"a $(date +%s) `id -u`\"; fi",
        "case $1 in *.txt | a) echo text ;; *) ;; esac",
        "f() { local x=\"$1\"; echo \"$x\"; }; f a",
        "files=(a b); echo \"${files[@]}\" ${#files[@]}",
        "python3 -m http.server 8000 >/dev/null 2>&1 & pid=$!; sleep 1; kill $pid; wait $pid",
        "(cd x; make) && { ls; } >out 2>&-",
        "awk '{print $1}' f | sed -e 's/(a)/\\1/' && diff <(ls a) <(ls b)",
        "curl -s \\\n  -H 'A: b' \\\n  localhost",
        "python3 - <<'PY' 2>&1 | tail; echo done\nPYTHON = 1\nPY",
        "cat <<A <<B &\n  $(date)\nA\nb\nB",
        "time (make &&\\\nmake test); if true; then (cd a; ls) fi",
        "x=$(echo \"number #12\"); echo \"${x:-'none'}\" \"${x//$'\\n'/ }\" \"${!a[@]}\"",
        "ENV=test ./run >\"$out\"; bash ~/setup.sh; bash \"$DIR/run.sh\"; $HOME/.cargo/bin/cargo build",
        "start=$(date +%s); for i in $(seq 10); do echo $((i - start)); done; [ ${PIPESTATUS[0]} -eq 0 ]",
        "pids=(); sleep 1 & pids+=($!); wait \"${pids[@]}\"; export PATH=\"$HOME/bin:$PATH\"",
        "read -p 'Go? [y/N] ' answer; flock /tmp/lock make",
        "read -rp 'Go? [y/N] ' answer; echo $((10#08)) $$",
        "cat <<'PY'\nPYPROJECT = Path('x')\nPY",
        "ls |\\\nhead",
        "aws --profile x s3 ls; git log --oneline --grep=\"$x\"; rm -f \"$d\"/a.o",
        "",
    ];
    check(DENY, Mode::Enabled, Mode::Enabled, &lines);
}

#[test]
fn an_allow_rule_covers_literal_words_and_patterns_that_cannot_become_options() {
    let lines = [
        "git show HEAD~1",
        "git show HEAD^{tree} HEAD@{1}",
        "ls tests/*.py ./* src/{a,b}.rs",
        "ls ~ ~/notes",
        "cd /tmp && LC_ALL=C ls 'a b' 2>&1 | head >/dev/null # a comment",
        "env LC_ALL=C ls",
        "find . -name '*.py'",
        "timeout 5 wc -l f",
        "time ls",
    ];
    check(ALLOW, Mode::Confirm, Mode::Enabled, &lines);
    let lines = [
        "ls *.py",
        "ls -*",
        "ls {-a,b}",
        "ls a\"$X\"",
        "ls a*$X",
        "git sho?",
        "git log",
        "./ls",
        "ls >m",
        "ls 2>&1m",
        "ls &",
        "ls |",
        "ls; ; ls",
        "ls | time ls",
        "head <<EOF\na\nEOF",
        "env touch m",
        "env PATH=. ls",
        "find . -exec touch m \\;",
        "timeout 5 ls; timeout 6 wc",
        "wc",
        "X=1",
    ];
    check(ALLOW, Mode::Confirm, Mode::Confirm, &lines);
}

#[test]
fn a_line_that_is_too_deep_or_too_long_to_read_pauses() {
    let nested = |open: &str, close: &str, depth| format!("{}ls{}", open.repeat(depth), close.repeat(depth));
    let lines = [
        nested("$(", ")", 20_000),
        nested("\"${x:-", "}\"", 10_000),
        nested("( ", " )", 20_000),
        nested("if ", "; then :; fi", 8_000),
        "a|".repeat(60_000),
        format!("cat <<E\n{}{}", "\t".repeat(60_000), "a\\\n".repeat(23_000)),
        format!("$X {}={}", "a".repeat(60_000), ":~".repeat(35_000)),
        "a[;".repeat(40_000) + "]",
        format!("xargs -I {} ls {}", "b".repeat(60_000), "a ".repeat(30_000)),
        nested("env ", "", 30_000),
        nested("ls;", "", 40_000),
        nested("cat <<E ", "", 10_000),
        nested("find -exec ", "", 10_000),
    ];
    check(DENY, Mode::Enabled, Mode::Confirm, &lines.each_ref().map(String::as_str));
}
