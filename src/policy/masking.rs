//! Hides credentials in what people read.
//!
//! An agent can dress a command up as a credential: `////usr/bin/touch ////workspace/x` is valid base64, and so passes
//! for a line of a private key. In anything that may yet run, masking therefore hides only the parts of a credential
//! that can name nothing, and leaves every word, slash, space and operator in view.

use std::{borrow::Cow, collections::HashSet, ops::Range};

use super::credentials::{Match, WINDOW, kinds::URL, matches};

/// A run this long counts as random: no program or variable has so long a name without `-` or `.` in it.
const LONGER_THAN_ANY_NAME: usize = 20;

/// The random-looking parts of file names. These stay unmasked, since such a part of a credential may name that file.
#[derive(Default)]
pub struct OwnNames(HashSet<Vec<u8>>);

/// Overwrites the credentials in a stream with as many asterisks.
#[derive(Default)]
pub struct Masker {
    /// The most recent bytes, unmasked. Those from index `given` on have not been returned yet.
    held: Vec<u8>,
    given: usize,
    /// Present for a file under review, which may run.
    own_names: Option<OwnNames>,
}

/// Replaces each credential with its kind. It is for text that will not run.
pub fn mask(text: &str) -> Cow<'_, str> {
    replace(text, matches(text.as_bytes(), 0).map(|found| (found.kind, found.secret)))
}

/// Masks a command, or other text that may yet run. Only the parts of a credential that can name nothing are hidden.
pub fn mask_for_review(text: &str) -> Cow<'_, str> {
    let parts = matches(text.as_bytes(), 0).flat_map(|found| {
        inert_parts(text.as_bytes(), &found, &OwnNames::default()).into_iter().map(move |part| (found.kind, part))
    });
    replace(text, parts)
}

fn replace(text: &str, parts: impl Iterator<Item = (&'static str, Range<usize>)>) -> Cow<'_, str> {
    let mut masked = String::new();
    let mut copied = 0;
    // A secret is ASCII, so its ends are between characters.
    for (kind, part) in parts {
        masked.extend([&text[copied..part.start], "[masked ", kind, "]"]);
        copied = part.end;
    }
    if copied == 0 { text.into() } else { (masked + &text[copied..]).into() }
}

/// The parts of a credential that no shell or interpreter could take for a command or a name.
fn inert_parts(bytes: &[u8], Match { kind, secret, .. }: &Match, own_names: &OwnNames) -> Vec<Range<usize>> {
    // A password lies in the middle of a word, so it names nothing unless braces or an expansion split it there.
    if *kind == URL && runs(bytes, secret.clone()).eq([secret.clone()]) {
        return vec![secret.clone()];
    }
    let is_inert = |run: &Range<usize>| looks_random(&bytes[run.clone()]) && !own_names.0.contains(&bytes[run.clone()]);
    runs(bytes, secret.clone()).filter(is_inert).collect()
}

/// The runs of letters, digits and `_`. An escape such as `\n` separates two runs.
fn runs(bytes: &[u8], within: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let is_in_run = move |at: &usize| {
        let is_escaped = at.checked_sub(1).is_some_and(|before| bytes[before] == b'\\');
        (bytes[*at].is_ascii_alphanumeric() || bytes[*at] == b'_') && !is_escaped
    };
    let mut next = within.start;
    std::iter::from_fn(move || {
        let start = (next..within.end).find(is_in_run)?;
        next = (start..within.end).find(|at| !is_in_run(at)).unwrap_or(within.end);
        Some(start..next)
    })
}

/// Whether a run looks like part of a secret. Short words in one case, such as `touch`, `python3` and `PATH`, do not.
fn looks_random(run: &[u8]) -> bool {
    let capitals = run.iter().filter(|byte| byte.is_ascii_uppercase()).count();
    let has_mixed_case = run.len() >= 5 && capitals >= 2 && run.iter().any(u8::is_ascii_lowercase);
    has_mixed_case || run.len() >= LONGER_THAN_ANY_NAME
}

impl OwnNames {
    pub fn extend<'a>(&mut self, paths: impl Iterator<Item = &'a String>) {
        for path in paths.map(String::as_bytes) {
            let parts = runs(path, 0..path.len()).map(|run| &path[run]);
            self.0.extend(parts.filter(|part| looks_random(part)).map(Vec::from));
        }
    }
}

impl Masker {
    pub fn for_review(own_names: OwnNames) -> Self {
        Self { own_names: Some(own_names), ..Self::default() }
    }

    /// Returns what can be shown now. The last word is held back, since it may be the start of a credential.
    pub fn update(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        let last_word = self.held.iter().rposition(u8::is_ascii_whitespace).map_or(0, |at| at + 1);
        self.give(last_word.max(self.held.len().saturating_sub(WINDOW)).max(self.given))
    }

    pub fn finish(&mut self) -> Vec<u8> {
        self.give(self.held.len())
    }

    fn give(&mut self, end: usize) -> Vec<u8> {
        let mut masked = self.held.clone();
        for found in matches(&self.held, 0) {
            let parts = match &self.own_names {
                Some(own_names) => inert_parts(&self.held, &found, own_names),
                None => vec![found.secret],
            };
            for part in parts {
                masked[part].iter_mut().filter(|byte| !byte.is_ascii_whitespace()).for_each(|byte| *byte = b'*');
            }
        }
        let shown = masked[self.given..end].to_vec();
        self.given = end - self.held.drain(..end.saturating_sub(WINDOW)).len();
        shown
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::*;

    use super::*;
    use crate::{model::Digest, policy::credentials::first_kind};

    fn in_key(body: &str) -> String {
        format!("# -----BEGIN RSA {0}-----\n{body}\n-----END RSA {0}-----\n", "PRIVATE KEY")
    }

    fn as_reviewed(text: &str, own_names: OwnNames) -> String {
        let mut masker = Masker::for_review(own_names);
        String::from_utf8([masker.update(text.as_bytes()), masker.finish()].concat()).unwrap()
    }

    #[test]
    fn a_command_that_is_dressed_as_a_credential_stays_in_view() {
        let slashes = "/".repeat(40);
        for text in [
            in_key(&format!("{slashes}usr/bin/touch {slashes}workspace/x")),
            in_key(&format!("PATH={slashes}tmp\r\n{slashes}usr/bin/python3\r\nreboot")),
            format!("aws_secret_access_key= {}usr/bin/Xorg x", "/".repeat(28)),
            format!("rm x://a:b{0}*{0}@h", "$IFS"),
            format!("env {{DB=pg://app:{}@db}}", ",touch,marker,x"),
            format!("xoxb-1-{}-unlink;", "a".repeat(10)),
        ] {
            assert!(first_kind(text.as_bytes()).is_some(), "{text}");
            assert_eq!(mask_for_review(&text), text);
            assert_eq!(as_reviewed(&text, OwnNames::default()), text);
        }
    }

    #[test]
    fn a_random_word_is_masked_unless_a_staged_file_has_that_name() {
        let word = "Zq7".repeat(15);
        let other = "Yp6".repeat(15);
        let text = in_key(&format!("{word}/touch {other}"));
        assert_eq!(as_reviewed(&text, OwnNames::default()), in_key(&format!("{0}/touch {0}", "*".repeat(45))));
        let mut own_names = OwnNames::default();
        own_names.extend([format!("/workspace/{word}")].iter());
        assert_eq!(as_reviewed(&text, own_names), in_key(&format!("{word}/touch {}", "*".repeat(45))));
    }

    #[test]
    fn a_review_shows_under_a_tenth_of_a_real_key() {
        for seed in 0..200u32 {
            let noise = (0..38u32).flat_map(|at| hex::decode(Digest::of_value(&(seed, at)).to_string()).unwrap());
            let body = BASE64_STANDARD.encode(noise.collect::<Vec<_>>());
            let lines: Vec<_> = body.as_bytes().chunks(64).map(|line| str::from_utf8(line).unwrap()).collect();
            let hidden = as_reviewed(&in_key(&lines.join("\n")), OwnNames::default()).matches('*').count();
            assert!(hidden * 10 > body.len() * 9, "{hidden} of {} with the seed {seed}", body.len());
        }
    }
}
