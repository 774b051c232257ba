//! Cuts an output stream of any length down to what fits in a model's context.

use crate::model::whole_length;

/// The most bytes of each stream in a result, and of one page of a file.
pub const BUDGET: usize = 16 << 10;

/// The start of a stream and its end, or one page of it.
pub struct Window {
    /// Where `head` starts.
    start: u64,
    head: Vec<u8>,
    head_room: usize,
    tail: Vec<u8>,
    /// The offset just past the last byte seen.
    end: u64,
    asked: u64,
}

impl Window {
    pub fn new(page_from: Option<u64>) -> Self {
        let (start, head_room) = page_from.map_or((0, BUDGET / 2), |offset| (offset, BUDGET));
        Self { start, head: Vec::new(), head_room, tail: Vec::new(), end: start, asked: start }
    }

    pub fn add(&mut self, offset: u64, mut data: &[u8]) {
        if self.head.is_empty() {
            self.start = offset;
        } else if offset != self.end {
            self.tail.clear();
        }
        self.end = offset + data.len() as u64;
        if offset == self.start + self.head.len() as u64 {
            let room = data.len().min(self.head_room - self.head.len());
            self.head.extend(data.split_off(..room).unwrap_or_default());
        }
        self.tail.extend(data);
        self.tail.drain(..self.tail.len().saturating_sub(BUDGET - self.head_room));
    }

    /// The text, if there is any, and the offset of the first byte that it leaves out.
    pub fn text(mut self) -> (Option<String>, Option<u64>) {
        let lost = self.start - self.asked.min(self.start);
        let mut text = if lost > 0 { format!("[{lost} bytes are no longer kept]\n") } else { String::new() };
        let mut next = None;
        let tail_start = self.end - self.tail.len() as u64;
        if self.start + (self.head.len() as u64) < tail_start {
            self.head.truncate(whole_length(&self.head));
            let offset = *next.insert(self.start + self.head.len() as u64);
            if !self.tail.is_empty() {
                self.head.extend(format!("\n[{} bytes are not shown]\n", tail_start - offset).bytes());
            }
        }
        self.head.append(&mut self.tail);
        text += &String::from_utf8_lossy(&self.head);
        ((!text.is_empty()).then_some(text), next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seen(page_from: Option<u64>, stream: &[u8]) -> (Option<String>, Option<u64>) {
        let mut window = Window::new(page_from);
        let from = page_from.unwrap_or(0);
        stream[from as usize..].chunks(1000).zip((from..).step_by(1000)).for_each(|(data, at)| window.add(at, data));
        window.text()
    }

    #[test]
    fn pages_add_up_to_the_stream_and_split_no_character() {
        let stream = "aé€".repeat(BUDGET);
        let mut joined = String::new();
        let mut next = Some(0);
        while next.is_some() {
            let page;
            (page, next) = seen(next, stream.as_bytes());
            joined += &page.unwrap();
        }
        assert_eq!(joined, stream);
    }

    #[test]
    fn only_a_stream_over_the_budget_is_cut() {
        assert_eq!(seen(None, &[b'a'; BUDGET]), (Some("a".repeat(BUDGET)), None));
        let half = "a".repeat(BUDGET / 2);
        let cut = format!("{half}\n[1 bytes are not shown]\n{half}");
        assert_eq!(seen(None, &[b'a'; BUDGET + 1]), (Some(cut), Some(BUDGET as u64 / 2)));
    }
}
