//! Recognizes credentials, in whole texts and in streams.

use std::{ops::Range, sync::LazyLock};

use regex::bytes::{Regex, RegexBuilder};

/// The overlap kept between chunks of a stream. It exceeds the longest credential, so none is missed at a boundary.
pub const WINDOW: usize = 8 << 10;

/// Each kind of credential, with its pattern. The pattern's only capture group is the secret.
const KINDS: [(&str, &str); 16] = [
    (
        "private key",
        r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn]){0,64}(?:[\w-]{3,12}: [\w ,.()-]{1,80}(?:\s|\\[rn]){1,32}){0,3}((?:[A-Za-z0-9+/=]{40,}(?:\s|\\[rn])*)+(?:[A-Za-z0-9+/=]{1,39}(?:\s|\\[rn])*-----END)?)",
    ),
    ("sandboxd token", r"(sbxd_[0-9a-f]{64})"),
    ("AWS access key", r"\b((?:AKIA|ASIA)[A-Z0-9]{16})\b"),
    ("AWS secret key", r#"(?:aws_secret_access_key|AWS_SECRET_ACCESS_KEY)["' ]{0,4}[=:]["' ]{0,4}([A-Za-z0-9+/]{40})"#),
    ("GitHub token", r"(?:\b|\\[nrt])(gh[pousr]_[A-Za-z0-9]{36,}|github_pat_\w{60,})"),
    ("GitLab token", r"(glpat-[\w-]{20,})"),
    ("Slack token", r"(xox[abeprs]-[0-9]{1,16}-[A-Za-z0-9-]{10,})"),
    ("Slack webhook", r"hooks\.slack\.com/services/T\w{6,}/B\w{6,}/(\w{20,})"),
    ("Stripe key", r"([sr]k_live_[A-Za-z0-9]{20,})"),
    ("Google API key", r"(AIzaSy[\w-]{33})"),
    ("Anthropic key", r"(sk-ant-[a-z]{3,8}[0-9]{2}-[\w-]{32,})"),
    ("OpenAI key", r"\b(sk-(?:proj|svcacct|admin)-[\w-]{40,}|sk-[A-Za-z0-9]{48}\b)"),
    ("package registry token", r"(npm_[A-Za-z0-9]{36}\b|pypi-AgE[\w-]{50,})"),
    ("Hugging Face token", r"\b(hf_[A-Za-z]{34})\b"),
    ("JSON web token", r"(eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{20,})"),
    (URL, r#"://[^\s/:@"'`<>]{0,128}:([\w.~%!+=,:^-][\w.~%!+=,:^*$#?-]{0,255})@[\w.\[\]:-]{1,64}"#),
];
pub(super) const URL: &str = "password in a URL";

static ANY: LazyLock<Regex> = LazyLock::new(|| {
    let mut builder = RegexBuilder::new(&KINDS.map(|(_, pattern)| pattern).join("|"));
    builder.unicode(false).dfa_size_limit(16 << 20).build().expect("the patterns are valid")
});

#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    pub kind: &'static str,
    pub line: u64,
}

pub(super) struct Match {
    pub kind: &'static str,
    start: usize,
    pub secret: Range<usize>,
}

/// Finds the first credential in a stream.
#[derive(Default)]
pub struct Scanner {
    /// The bytes still to scan. After the first scan they begin with one scanned byte, as context for `\b`.
    held: Vec<u8>,
    from: usize,
    lines_before: u64,
    found: Option<Found>,
}

pub fn find(bytes: &[u8]) -> Option<Found> {
    matches(bytes, 0).next().map(|found| Found { kind: found.kind, line: 1 + lines(&bytes[..found.start]) })
}

pub(super) fn matches(bytes: &[u8], mut from: usize) -> impl Iterator<Item = Match> {
    std::iter::from_fn(move || {
        loop {
            // Finding is much faster than capturing, and mostly ends the search.
            let groups = ANY.captures_at(bytes, ANY.find_at(bytes, from)?.start())?;
            let whole = groups.get_match();
            let (secret, (kind, _)) = groups.iter().skip(1).zip(KINDS).find(|(group, _)| group.is_some())?;
            let secret = secret?;
            from = secret.end();
            if kind != URL || !is_harmless_url(secret.as_bytes(), &bytes[secret.end() + 1..whole.end()]) {
                return Some(Match { kind, start: whole.start(), secret: secret.range() });
            }
        }
    })
}

/// Whether a URL's password is a format string or a placeholder, or is for a server in the sandbox itself.
fn is_harmless_url(password: &[u8], authority: &[u8]) -> bool {
    let own: [&[u8]; 4] = [b"localhost", b"127.0.0.1", b"0.0.0.0", b"[::1]"];
    password == b"%s"
        || password.starts_with(crate::model::PLACEHOLDER_PREFIX.as_bytes())
        || own.iter().any(|host| matches!(authority.strip_prefix(*host), Some([] | [b':', ..])))
}

fn lines(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}

impl Scanner {
    pub fn update(&mut self, bytes: &[u8]) {
        if self.found.is_none() {
            self.held.extend_from_slice(bytes);
        }
        if self.held.len() >= 8 * WINDOW {
            let sure = self.held.len() - WINDOW;
            self.scan(sure);
            self.lines_before += lines(&self.held[..sure - 1]);
            self.held.drain(..sure - 1);
            self.from = 1;
        }
    }

    pub fn finish(mut self) -> Option<Found> {
        self.scan(usize::MAX);
        self.found
    }

    /// Records the first match that starts before `sure`. A later match might change when more bytes arrive.
    fn scan(&mut self, sure: usize) {
        let first = matches(&self.held, self.from).next().filter(|found| found.start < sure);
        if let Some(Match { kind, start, .. }) = first {
            self.found.get_or_insert(Found { kind, line: self.lines_before + 1 + lines(&self.held[..start]) });
        }
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::*;

    use super::*;
    use crate::{
        model::Digest,
        policy::masking::{Masker, mask},
    };

    /// Fake credentials, assembled at run time so that no secret scanner flags this file.
    fn fakes() -> Vec<(&'static str, String)> {
        let fill = |length| "Zq7".repeat(40)[..length].to_owned();
        let key = |newline| ["-----BEGIN RSA PRIVATE KEY-----", &fill(64), &fill(64), "-----END RSA"].join(newline);
        vec![
            ("private key", key("\r\n")),
            ("private key", key("\\n")),
            ("sandboxd token", format!("sbxd_{}", Digest::of(b"Zq7"))),
            ("AWS access key", format!("AKIA{}", fill(16).to_uppercase())),
            ("GitHub token", format!("ghp_{}", fill(36))),
            ("Slack token", format!("xoxb-1234-{}", fill(24))),
            ("Anthropic key", format!("sk-ant-api03-{}", fill(90))),
            ("JSON web token", format!("eyJ{0}.eyJ{0}.{0}", fill(30))),
            (URL, format!("postgres://app:{}@localhost.example.org/db", fill(9))),
        ]
    }

    #[test]
    fn a_credential_is_found_and_masked_wherever_the_stream_is_cut() {
        for (kind, fake) in fakes() {
            assert!(!mask(&fake).contains("Zq7") && mask(&fake).contains(kind), "{kind}");
            for padding in [7 * WINDOW - 20, 8 * WINDOW - 20] {
                let text = format!("{}x = {fake} # {}", "\n".repeat(padding), "y ".repeat(WINDOW));
                for cut in (padding..padding + fake.len() + 6).step_by(5).chain([8 * WINDOW]) {
                    let (first, second) = text.as_bytes().split_at(cut);
                    let mut scanner = Scanner::default();
                    let mut masker = Masker::default();
                    [first, second].into_iter().for_each(|chunk| scanner.update(chunk));
                    assert_eq!(scanner.finish(), Some(Found { kind, line: padding as u64 + 1 }));
                    let shown = [masker.update(first), masker.update(second), masker.finish()].concat();
                    assert_eq!(shown.len(), text.len());
                    assert!(shown.contains(&b'*') && !shown.contains(&b'Z'), "{kind} cut at {cut}");
                }
            }
        }
    }

    #[test]
    fn what_only_looks_secret_raises_no_alarm() {
        let noise = (0u32..100_000).flat_map(|at| hex::decode(Digest::of(&at.to_le_bytes()).to_string()).unwrap());
        let noise: Vec<u8> = noise.collect();
        for text in [
            include_str!("../../Cargo.lock"),
            include_str!("credentials.rs"),
            &format!("data:image/png;base64,{}", BASE64_STANDARD.encode(&noise)),
            &BASE64_URL_SAFE.encode(&noise),
            &hex::encode(&noise),
            "123e4567-e89b-12d3-a456-426614174000 task-runner-with-a-long-name-that-goes-on-and-on-and-on-and-on",
            "postgres://app:secret@localhost:5432/db redis://:secret@127.0.0.1 http://u:p@[::1]/",
            "https://x:$TOKEN@h.org https://x:${TOKEN}@h.org https://%s:%s@h.org ssh://git@h.org:22/r@v1",
            "if line == '-----BEGIN PRIVATE KEY-----': pass",
        ] {
            assert_eq!(find(text.as_bytes()), None, "{}", &text[..40]);
        }
    }
}
