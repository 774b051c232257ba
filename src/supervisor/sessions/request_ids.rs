//! Tells that a request id is new to a session, which nearly all are, without asking the store.

use parking_lot::Mutex;

use crate::model::Digest;

/// A session that is loaded with more calls than this always asks the store.
pub const MOST_LOADED: usize = 2000;
/// With 1,000 ids, one new id in 300 is mistaken for a used one, and with 10,000 one in five.
const BYTES: usize = 4096;

/// A Bloom filter of the keys of the session's requests. Until it has been filled, any may have been used.
#[derive(Default)]
pub struct RequestIds(Mutex<Option<Vec<u8>>>);

impl RequestIds {
    /// `keys` are all that the store has for the session. No call may have been added yet.
    pub fn fill(&self, keys: &[Digest]) {
        *self.0.lock() = Some(vec![0; BYTES]);
        keys.iter().for_each(|key| self.add(key));
    }

    pub fn add(&self, key: &Digest) {
        if let Some(filter) = &mut *self.0.lock() {
            places(key).into_iter().for_each(|(byte, bit)| filter[byte] |= bit);
        }
    }

    pub fn may_contain(&self, key: &Digest) -> bool {
        self.0.lock().as_ref().is_none_or(|filter| places(key).into_iter().all(|(byte, bit)| filter[byte] & bit != 0))
    }
}

/// The two bits that stand for a key, each as a byte's index and a mask.
fn places(key: &Digest) -> [(usize, u8); 2] {
    let key = key.bytes();
    [0, 2]
        .map(|at| usize::from(u16::from_le_bytes([key[at], key[at + 1]])))
        .map(|bit| (bit / 8 % BYTES, 1 << (bit % 8)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_used_key_is_never_called_new_and_a_new_one_seldom_used() {
        let keys: Vec<_> = (0..2000u32).map(|number| Digest::of(&number.to_le_bytes())).collect();
        let (used, new) = keys.split_at(1000);
        let ids = RequestIds::default();
        assert!(new.iter().all(|key| ids.may_contain(key)));
        ids.fill(&used[..500]);
        used[500..].iter().for_each(|key| ids.add(key));
        assert!(used.iter().all(|key| ids.may_contain(key)));
        assert!(new.iter().filter(|key| ids.may_contain(key)).count() < 10);
    }
}
