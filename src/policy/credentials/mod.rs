//! Recognizes credentials, in whole texts and in streams.

mod examples;
pub mod kinds;
#[cfg(test)]
mod tests;

use std::{collections::HashSet, ops::Range};

use kinds::{ANY, KINDS};

use crate::model::{Certainty, Digest};

/// The overlap kept between chunks of a stream. It exceeds the longest credential, so none is missed at a boundary.
pub const WINDOW: usize = 8 << 10;
/// The most different values that one call may hold and still have each of them weighed.
pub const MAX_VALUES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    pub kind: &'static str,
    pub line: u64,
    pub certainty: Certainty,
    /// The digest of the secret, which is the same however its lines are indented or ended.
    pub value: Digest,
}

pub(super) struct Match {
    pub kind: &'static str,
    start: usize,
    pub secret: Range<usize>,
    certainty: Certainty,
}

/// Finds the first place of each different credential in a stream. It gives up after one more than [`MAX_VALUES`].
#[derive(Default)]
pub struct Scanner {
    /// The bytes still to scan. After the first scan they begin with some scanned bytes, as context.
    held: Vec<u8>,
    from: usize,
    /// How many lines have ended before `from`.
    lines_before: u64,
    found: Vec<Found>,
    seen: HashSet<Digest>,
}

/// The kind of the first credential in a text.
pub fn first_kind(bytes: &[u8]) -> Option<&'static str> {
    matches(bytes, 0).next().map(|found| found.kind)
}

pub fn find_all(bytes: &[u8]) -> Vec<Found> {
    let mut scanner = Scanner::default();
    bytes.chunks(8 * WINDOW).for_each(|chunk| scanner.update(chunk));
    scanner.finish()
}

pub(super) fn matches(bytes: &[u8], mut from: usize) -> impl Iterator<Item = Match> {
    let next = move || {
        loop {
            // Finding is much faster than capturing, and mostly ends the search.
            let groups = ANY.captures_at(bytes, ANY.find_at(bytes, from)?.start())?;
            let whole = groups.get_match();
            let (secret, (kind, _)) = groups.iter().skip(1).zip(KINDS).find(|(group, _)| group.is_some())?;
            let secret = secret?.range();
            let start = whole.start();
            if let Some((judged_kind, certainty)) = examples::judge(kind, bytes, whole.range(), secret.clone()) {
                from = secret.end;
                let mut found = Vec::new();
                // A URL's user may be a token, as in `https://TOKEN:x-oauth-basic@host`.
                if kind == kinds::URL {
                    found.extend(matches(&bytes[..secret.start], start + 1).map(|user| Match { start, ..user }));
                }
                found.push(Match { kind: judged_kind, start, secret, certainty });
                return Some(found);
            }
            from = if kind == kinds::URL { start + 1 } else { secret.end };
        }
    };
    std::iter::from_fn(next).flatten()
}

fn lines(bytes: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', bytes).count() as u64
}

impl Scanner {
    pub fn update(&mut self, bytes: &[u8]) {
        if self.found.len() > MAX_VALUES {
            return;
        }
        self.held.extend_from_slice(bytes);
        if self.held.len() >= 8 * WINDOW {
            self.scan(self.held.len() - WINDOW);
            let context = self.from.min(2);
            self.held.drain(..self.from - context);
            self.from = context;
        }
    }

    pub fn finish(mut self) -> Vec<Found> {
        self.scan(self.held.len());
        self.found
    }

    /// Records the matches that start before `sure`, and moves past them. A later one might change as more bytes arrive.
    fn scan(&mut self, sure: usize) {
        let mut scanned = sure.max(self.from);
        for Match { kind, start, secret, certainty } in matches(&self.held, self.from) {
            if start >= sure || self.found.len() > MAX_VALUES {
                break;
            }
            self.lines_before += lines(&self.held[self.from..start]);
            self.from = start;
            scanned = scanned.max(secret.end);
            let visible = self.held[secret].iter().copied().filter(|byte| !byte.is_ascii_whitespace());
            let value = Digest::of(&visible.collect::<Vec<_>>());
            if self.seen.insert(value) {
                self.found.push(Found { kind, line: self.lines_before + 1, certainty, value });
            }
        }
        self.lines_before += lines(&self.held[self.from..scanned]);
        self.from = scanned;
    }
}
