//! Tells secrets from what only has their shape: examples, placeholders, and text that is not a URL at all.

use std::{ops::Range, sync::LazyLock};

use base64::prelude::*;
use regex::bytes::{Regex, RegexBuilder};

use super::kinds::{ANY, AWS_SECRET_KEY, CARGO_TOKEN, DOCKER_LOGIN, GOOGLE_OAUTH, URL};
use crate::model::{Certainty, PLACEHOLDER_PREFIX};

/// What people write in place of a token's random part. A real token holds one about once in ten million.
static FILLER: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"EXAMPLE|[Ee]xample|REDACTED|redacted|PLACEHOLDER|placeholder|x{8,}|X{8,}|0{12,}|[_-](?:your|YOUR)[_-][a-zA-Z_-]*",
    )
});

/// Parts of the tokens that manuals print: those of jwt.io, GitHub, Standard Webhooks and S3.
static PUBLISHED: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"SflKxwRJSMeKKF2QT4fwpMeJf36POk6yJV_adQssw5c|KMUFsIDTnFmyG3nMiGM6H9FNFUROf3wh7SmqJp-QV30|16C7e42F292c6912E7710c838347Ae178B4a|MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw|uV3F3YluFJax1cknvbcGwgjvx4QpvB",
    )
});

/// Passwords that say only "a password goes here", and the defaults that servers and their manuals come with.
static STOCK_PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
    let words = "pass|passwd|password|pwd|pw|secret|token|key|api|access|auth|oauth|basic|change|me|it|this|here|my|your|\
        the|a|some|super|top|not|real|insecure|user|name|db|database|app|proxy|admin|root|guest|test|testing|dev|demo|\
        dummy|fake|example|sample|placeholder|redacted|hidden|masked|foo|bar|baz|tiger|postgres|mysql|mariadb|redis|\
        mongo|minio|rabbitmq|docker";
    regex(&format!(r"^(?:(?i:{words}|x+)[_.-]?|[_.*-])+(?:1|12|123|1234)?$|^.{{1,2}}$|^%(?:s|v|[A-Za-z_]+%)$"))
});

/// A port and what follows it, as in `http://host:8080?to=me@example.org`, which has no password.
static PORT_AND_QUERY: LazyLock<Regex> = LazyLock::new(|| regex(r"^[0-9]{2,5}\?\w+="));

/// An image's digest, as in `docker://alpine:3.20@sha256:...`, or a server in the sandbox itself.
static NO_OTHER_HOST: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^(?:sha(?:256|384|512):|(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(?::|$))"));

fn regex(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).build().expect("the pattern is valid")
}

/// A secret's kind, and how sure it is to be one.
type Judgement = (&'static str, Certainty);

/// `None` means that the match is not a secret. Both ranges are of `text`.
pub fn judge(kind: &'static str, text: &[u8], whole: Range<usize>, secret: Range<usize>) -> Option<Judgement> {
    let value = &text[secret.clone()];
    match kind {
        URL if NO_OTHER_HOST.is_match(&text[secret.end + 1..whole.end]) || PORT_AND_QUERY.is_match(value) => None,
        URL => judge_password(kind, &text[whole.start + "://".len()..secret.start - 1], value),
        DOCKER_LOGIN => {
            let login = String::from_utf8(BASE64_STANDARD.decode(value).ok()?).ok()?;
            let (user, password) = login.split_once(':')?;
            judge_password(kind, user.as_bytes(), password.as_bytes())
        }
        // These have short prefixes, or none, so base64 data and long names would match now and then.
        CARGO_TOKEN | GOOGLE_OAUTH if is_inside_base64(text, &secret) => None,
        CARGO_TOKEN | AWS_SECRET_KEY if !value.iter().any(u8::is_ascii_uppercase) => None,
        _ => Some((kind, judge_token(&text[whole.start..secret.start], value, &text[secret.end..whole.end])?)),
    }
}

/// A token is an example if too little of it is left once the filler is taken out. So adding filler to a real token does
/// not hide it.
fn judge_token(before: &[u8], token: &[u8], after: &[u8]) -> Option<Certainty> {
    let without_filler = FILLER.replace_all(token, b"");
    let rest = PUBLISHED.replace_all(&without_filler, b"");
    match rest.len() == token.len() {
        true => Some(Certainty::Certain),
        false => ANY.is_match(&[before, &rest, after].concat()).then_some(Certainty::Doubtful),
    }
}

fn judge_password(kind: &'static str, user: &[u8], password: &[u8]) -> Option<Judgement> {
    if STOCK_PASSWORD.is_match(password) || password.starts_with(PLACEHOLDER_PREFIX.as_bytes()) {
        return None;
    }
    // A token can serve as a password, and is then treated as the token that it is.
    if let Some(token) = super::matches(password, 0).next() {
        return Some((token.kind, token.certainty));
    }
    if ANY.is_match(password) && !looks_generated(&ANY.replace_all(password, b"")) {
        return None;
    }
    match looks_generated(password) {
        true => Some((kind, Certainty::Certain)),
        false => (user != password).then_some((kind, Certainty::Doubtful)),
    }
}

/// Whether a password looks made by a generator: it is long, and often changes between capitals, small letters and
/// digits. Words with a number at their end do not.
fn looks_generated(password: &[u8]) -> bool {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| regex("%[0-9A-Fa-f]{2}"));
    let password = ESCAPE.replace_all(password, b"");
    let alphanumeric = password.iter().filter(|byte| byte.is_ascii_alphanumeric());
    let classes: Vec<_> = alphanumeric.map(|byte| (byte.is_ascii_uppercase(), byte.is_ascii_digit())).collect();
    let changes = classes.windows(2).filter(|pair| pair[0] != pair[1]).count();
    classes.len() >= 9 && changes >= 5 && changes * 4 >= classes.len()
}

fn is_inside_base64(text: &[u8], secret: &Range<usize>) -> bool {
    let before = match &text[..secret.start] {
        [.., b'\\', b'n' | b'r' | b't'] => None,
        before => before.last(),
    };
    before.is_some_and(|byte| byte.is_ascii_alphanumeric() || b"+/-".contains(byte))
        || text.get(secret.end).is_some_and(|byte| b"+/=".contains(byte))
}
