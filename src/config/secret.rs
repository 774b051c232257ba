//! Reads a secret from the file that a setting names.

use std::{fs::File, io::Read, path::Path};

use crate::policy::Hidden;

const MAX_SECRET_BYTES: u64 = 16 << 10;

pub fn secret(path: &Path) -> Result<Hidden, String> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_SECRET_BYTES + 1).read_to_string(&mut text));
    let length = read.map_err(|error| format!("cannot be read: {error}"))?;
    let value = text.trim_start_matches('\u{feff}').trim();
    match length as u64 <= MAX_SECRET_BYTES
        && !value.is_empty()
        && value.bytes().all(|byte| matches!(byte, b' '..=b'~'))
    {
        true => Ok(Hidden(value.into())),
        false => Err("must hold one line of printable ASCII, of at most 16 KiB".into()),
    }
}
