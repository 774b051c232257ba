//! The kinds of credential that the guard knows, and the shape of each.

use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

pub const PRIVATE_KEY: &str = "private key";
pub const WEB_TOKEN: &str = "JSON web token";
pub const URL: &str = "password in a URL";
pub const DOCKER_LOGIN: &str = "Docker login";
pub const AWS_SECRET_KEY: &str = "AWS secret key";
pub const GOOGLE_OAUTH: &str = "Google OAuth token";
pub const CARGO_TOKEN: &str = "Cargo token";

/// Each kind with its pattern, whose only capture group is the secret. Every alternative begins with a few fixed
/// characters, which lets the search skip most of a text.
pub const KINDS: [(&str, &str); 23] = [
    (
        PRIVATE_KEY,
        r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn]){0,64}(?:[\w-]{3,12}: [\w ,.()-]{1,80}(?:\s|\\[rn]){1,32}){0,3}((?:[A-Za-z0-9+/=]{40,}(?:\s|\\[rn])*)+(?:[A-Za-z0-9+/=]{1,39}(?:\s|\\[rn])*-----END)?)",
    ),
    ("sandboxd token", r"((?:sbxd|e2b)_[0-9a-f]{64})"),
    ("webhook secret", r"((?:whsec|whsk)_[A-Za-z0-9+/]{32,}={0,2})"),
    // In the CLI's text output and the console's CSV file, the secret key follows with no label.
    ("AWS access key", r"\b((?:AKIA|ASIA)[A-Z0-9]{16}(?:[\t,](?:[0-9TZ:.+-]{10,32}\t)?[A-Za-z0-9+/]{40})?)\b"),
    (
        AWS_SECRET_KEY,
        r#"(?:ecret_access_key|ECRET_ACCESS_KEY|ecretAccessKey|ecret Access Key(?: \[None\])?)[\\"' \t=:|>]{1,24}([A-Za-z0-9+/]{40})"#,
    ),
    (
        "AWS session token",
        r#"(?:aws_session_token|AWS_SESSION_TOKEN|SessionToken)[\\"' \t=:|>]{1,24}([A-Za-z0-9+/]{100,}={0,2})"#,
    ),
    ("AWS session token", r"\b((?:IQoJb3JpZ2lu|FwoGZXIvYXdz|FQoGZXIvYXdz)[A-Za-z0-9+/]{100,}={0,2})"),
    ("GitHub token", r"(?:\b|\\[nrt])(gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{60,})"),
    (
        "GitLab token",
        r"((?:glpat-|\bgl(?:rt|rtr|dt|ptt|cbt|ft|imt|agent|oas|soat|ffct|wt)-|GR1348941)[\w-]{20,}(?:(?:\.[0-9a-z]{2})?\.[0-9a-z]{9}\b)?)",
    ),
    ("Slack token", r"((?:xox[abeprs]|xapp)-[0-9]{1,16}-[A-Za-z0-9-]{10,})"),
    ("Slack webhook", r"hooks\.slack\.com/(?:services|workflows|triggers)/[TE]\w{6,}/(?:\w{6,}/){1,2}(\w{20,})"),
    ("Stripe key", r"([sr]k_live_[A-Za-z0-9]{20,})"),
    ("Google API key", r"(AIzaSy[\w-]{33})"),
    (GOOGLE_OAUTH, r"(GOCSPX-[\w-]{28}|ya29\.[\w.-]{40,}|1//0[\w-]{40,})"),
    ("Anthropic key", r"(sk-ant-[a-z]{3,8}[0-9]{2}-[\w-]{32,})"),
    ("OpenAI key", r"\b(sk-(?:proj|svcacct|admin)-[\w-]{40,}|sk-[A-Za-z0-9]{48}\b)"),
    ("package registry token", r"(npm_[A-Za-z0-9]{36}\b|pypi-AgE[\w-]{50,})"),
    (CARGO_TOKEN, r"\b(cio(?:_tp_)?[A-Za-z0-9]{32})\b"),
    ("Docker token", r"(dckr_[po]at_[\w-]{27,})"),
    (DOCKER_LOGIN, r#""auth\\?": ?\\?"([A-Za-z0-9+/]{12,}={0,2})\\?""#),
    ("Hugging Face token", r"\b(hf_[A-Za-z]{34})\b"),
    // Its header is no secret. To match it too would make the search quadratic, since `eyJ` can recur within one.
    (WEB_TOKEN, r"\.(eyJ[\w-]{10,}\.[\w-]{20,})"),
    (URL, r#"://[^\s/:@"'`<>]{0,128}:([\w.~%!+=,:^-][\w.~%!+=,:^*$#?-]{0,255})@[\w.\[\]:-]{1,64}"#),
];

pub static ANY: LazyLock<Regex> = LazyLock::new(|| {
    let mut builder = RegexBuilder::new(&KINDS.map(|(_, pattern)| pattern).join("|"));
    builder.unicode(false).dfa_size_limit(16 << 20).build().expect("the patterns are valid")
});

/// Whether a project can make its own credentials of this kind, as many do for their tests and manuals.
pub fn is_home_made(kind: &str) -> bool {
    [PRIVATE_KEY, WEB_TOKEN, URL, DOCKER_LOGIN].contains(&kind)
}

pub fn names() -> Vec<&'static str> {
    let mut names = KINDS.map(|(name, _)| name).to_vec();
    names.sort_unstable();
    names.dedup();
    names
}
