//! What a call's record says about a credential. It never holds the value.

#[derive(Clone, Debug, PartialEq)]
pub struct Credential {
    pub kind: String,
    pub place: String,
    pub certainty: Certainty,
    /// Why policy did not respond to it, if it did not.
    pub waiver: Option<Waiver>,
}

/// How sure the guard is that a value is a real secret, in rising order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Certainty {
    /// It may well be an example or a test's fixture, and only a person can tell.
    Doubtful,
    #[default]
    Certain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiver {
    /// The configuration exempts its kind or its file.
    Exempt,
    /// An approver has let the same value through in this conversation.
    Approved,
}

impl Credential {
    pub fn certain(kind: &str, place: &str) -> Self {
        Self { kind: kind.into(), place: place.into(), certainty: Certainty::Certain, waiver: None }
    }

    /// The credential that decides policy's response to a call. A record lists that one first.
    pub fn deciding(all: &[Self]) -> Option<&Self> {
        all.first().filter(|first| first.waiver.is_none())
    }

    /// What an approver should know besides its kind and place.
    pub fn remark(&self) -> &'static str {
        match (self.waiver, self.certainty) {
            (Some(Waiver::Exempt), _) => "exempt",
            (Some(Waiver::Approved), _) => "approved before",
            (None, Certainty::Doubtful) => "perhaps only an example",
            (None, Certainty::Certain) => "",
        }
    }
}
