//! Gathers the credentials of one call, and works out which of them policy must respond to.

use std::{cmp::Reverse, collections::HashSet, path::Path};

use super::{
    credentials::{Found, MAX_VALUES, kinds},
    exemptions::Exemptions,
    masking::mask,
};
use crate::model::{Certainty, Credential, Digest, Id, Waiver, shorten};

/// How many of its credentials a call's record lists.
const MAX_REPORTED: usize = 16;

#[derive(Default)]
pub struct Findings {
    exemptions: Exemptions,
    /// Each different value that is not exempt, with its digest.
    counted: Vec<(Credential, Digest)>,
    seen: HashSet<(Digest, Certainty)>,
    exempt: Vec<Credential>,
    /// Stands for all the values beyond [`MAX_VALUES`], none of which can be approved for later.
    overflow: Option<Credential>,
}

/// What a call's record keeps of its findings.
#[derive(Default)]
pub struct Weighed {
    /// The one that decides policy's response comes first.
    pub credentials: Vec<Credential>,
    pub to_remember: Vec<Digest>,
}

impl Findings {
    pub fn new(exemptions: Exemptions) -> Self {
        Self { exemptions, ..Self::default() }
    }

    /// Adds what was found in a text, such as "the command".
    pub fn add_text(&mut self, found: Vec<Found>, what: &str) {
        self.add(found, |line| format!("line {line} of {what}"), false);
    }

    /// Adds what was found in something that has no lines worth naming.
    pub fn add_value(&mut self, found: Vec<Found>, what: impl Fn() -> String) {
        self.add(found, |_| what(), false);
    }

    pub fn add_file(&mut self, mut found: Vec<Found>, path: &str) {
        for found in found.iter_mut().filter(|found| kinds::is_home_made(found.kind) && is_test_or_manual(path)) {
            found.certainty = Certainty::Doubtful;
        }
        let place = |line| format!("line {line} of {}", shorten(&mask(path), 300));
        self.add(found, place, self.exemptions.paths.has(path));
    }

    fn add(&mut self, found: Vec<Found>, place: impl Fn(u64) -> String, is_exempt_place: bool) {
        let was_cut_short = found.len() > MAX_VALUES && !is_exempt_place;
        for Found { kind, line, certainty, value } in found {
            let credential = |waiver| Credential { kind: kind.into(), place: place(line), certainty, waiver };
            if was_cut_short || (self.counted.len() == MAX_VALUES && !is_exempt_place) {
                let too_many = format!("one of over {MAX_VALUES} different values");
                self.overflow.get_or_insert_with(|| Credential::certain(&too_many, &place(line)));
            } else if is_exempt_place || self.exemptions.kinds.has(kind) {
                self.exempt.extend((self.exempt.len() < MAX_REPORTED).then(|| credential(Some(Waiver::Exempt))));
            } else if self.seen.insert((value, certainty)) {
                self.counted.push((credential(None), value));
            }
        }
    }

    /// Whether an earlier approval could make a difference.
    pub fn has_any_to_weigh(&self) -> bool {
        !self.counted.is_empty()
    }

    /// Waives each value that `approved` holds, unless this call refuses values of the certainty that it was approved
    /// with. So one that was approved as doubtful has been judged an example, also where it now looks real.
    pub fn weigh(self, session: &Id, approved: &HashSet<Digest>, refuses: impl Fn(Certainty) -> bool) -> Weighed {
        let key = |value, certainty| Digest::of_value(&(session, value, certainty == Certainty::Certain));
        let mut weighed = Weighed { credentials: self.overflow.into_iter().collect(), to_remember: Vec::new() };
        for (mut credential, value) in self.counted {
            let was_approved_as = |certainty| approved.contains(&key(value, certainty));
            let is_waived = (was_approved_as(Certainty::Doubtful) && !refuses(Certainty::Doubtful))
                || (was_approved_as(Certainty::Certain) && !refuses(credential.certainty));
            match is_waived {
                true => credential.waiver = Some(Waiver::Approved),
                false => weighed.to_remember.push(key(value, credential.certainty)),
            }
            weighed.credentials.push(credential);
        }
        weighed.credentials.extend(self.exempt);
        weighed.credentials.sort_by_key(|credential| (credential.waiver.is_some(), Reverse(credential.certainty)));
        cut_to_report(&mut weighed.credentials);
        weighed
    }
}

/// If some that an approval would cover do not fit, the last entry says how many.
fn cut_to_report(credentials: &mut Vec<Credential>) {
    let unlisted = credentials.iter().skip(MAX_REPORTED).filter(|credential| credential.waiver.is_none()).count();
    credentials.truncate(MAX_REPORTED);
    if let (Some(last), 1..) = (credentials.last_mut(), unlisted) {
        last.place += &format!(", and {unlisted} more different values");
    }
}

fn is_test_or_manual(path: &str) -> bool {
    const WORDS: [&str; 17] = [
        "test",
        "tests",
        "testing",
        "testdata",
        "unit",
        "spec",
        "fixture",
        "fixtures",
        "mock",
        "mocks",
        "dummy",
        "dummyserver",
        "example",
        "examples",
        "doc",
        "docs",
        "readme",
    ];
    let is_prose = Path::new(path).extension().is_some_and(|extension| extension == "md" || extension == "rst");
    let mut words = path.split(|c: char| !c.is_ascii_alphabetic());
    let is_marked = is_prose || words.any(|word| WORDS.iter().any(|known| known.eq_ignore_ascii_case(word)));
    is_marked && !path.split('/').any(|name| name == "..")
}
