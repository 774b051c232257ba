//! The text in which an approver reads a rehearsal's changes: a line for each, with the diff of a text file below it.

use std::{
    io::Read,
    time::{Duration, Instant},
};

use similar::TextDiff;

use super::{
    compare::{Difference, Named},
    summary::describe,
};
use crate::{model::escape, supervisor::sessions::Side};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Once the diffs have taken this much room or time, the other files get only their lines.
const MAX_DIFF_BYTES: usize = 4 << 20;
const MAX_DIFF_TIME: Duration = Duration::from_secs(3);
/// After this long, one file's diff is no longer the shortest. It is still right.
const TIME_PER_FILE: Duration = Duration::from_millis(200);
const MAX_BYTES: usize = 32 << 20;

/// This blocks.
pub fn of(differences: &[&Difference], sides: &[Side; 2]) -> String {
    let deadline = Instant::now() + MAX_DIFF_TIME;
    let mut text = String::new();
    let mut diff_bytes = 0;
    for (at, difference) in differences.iter().enumerate() {
        if text.len() > MAX_BYTES {
            return text + &format!("[{} more changes are left out]\n", differences.len() - at);
        }
        let change = describe(difference);
        let detail = if change.detail.is_empty() { String::new() } else { format!(" ({})", change.detail) };
        text += &escape(&format!("{} {}{detail}", change.kind, change.path));
        text.push('\n');
        if difference.has_new_content && difference.files().all(|(_, node)| node.is_file()) {
            let hunks = match diff_bytes < MAX_DIFF_BYTES && Instant::now() < deadline {
                true => hunks_of(difference, sides)
                    .unwrap_or_else(|| "[not shown: it is not text, or is over 1 MiB]\n".into()),
                false => "[not shown: there are too many changes]\n".into(),
            };
            diff_bytes += hunks.len();
            text += &hunks;
            // A file that ends in a bare CR must not swallow the next one's line.
            text.extend((!text.ends_with('\n')).then_some('\n'));
        }
    }
    text
}

fn hunks_of(difference: &Difference, [before, after]: &[Side; 2]) -> Option<String> {
    let (old, new) = (text_of(difference.old, before)?, text_of(difference.new, after)?);
    Some(TextDiff::configure().timeout(TIME_PER_FILE).diff_lines(&old, &new).unified_diff().to_string())
}

/// A file that is not there counts as empty.
fn text_of(file: Option<Named>, side: &Side) -> Option<String> {
    let mut text = String::new();
    if let Some((path, node)) = file {
        (node.size <= MAX_FILE_BYTES).then_some(())?;
        side.server.open(path).ok()?.file.take(MAX_FILE_BYTES).read_to_string(&mut text).ok()?;
    }
    Some(text).filter(|text| !text.contains('\0'))
}
