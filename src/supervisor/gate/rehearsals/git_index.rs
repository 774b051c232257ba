//! Tells a git index that has only been refreshed from one in which something has been staged or unstaged.
//!
//! The format is that of `gitformat-index(5)`.

const HASH: usize = 20;
const HAS_MORE_FLAGS: u16 = 0x4000;

/// Each entry's mode, object, flags and path, without the times and sizes that a refresh rewrites. It knows versions 2
/// and 3 with SHA-1, which git writes by default.
pub fn staged_in(mut index: &[u8]) -> Option<Vec<u8>> {
    let [b'D', b'I', b'R', b'C', 0, 0, 0, 2 | 3, count @ ..] = take::<12>(&mut index)? else { return None };
    let mut staged = Vec::new();
    for _ in 0..u32::from_be_bytes(count) {
        let entry = index;
        staged.extend(&take::<40>(&mut index)?[24..28]);
        let object = take::<HASH>(&mut index)?;
        let flags = u16::from_be_bytes(take(&mut index)?);
        let more_flags = if flags & HAS_MORE_FLAGS == 0 { [0; 2] } else { take(&mut index)? };
        let path = &index[..memchr::memchr(0, index).filter(|length| *length == usize::from(flags & 0xFFF))?];
        staged.extend([&object[..], &flags.to_be_bytes(), &more_flags, path].concat());
        index = entry.get((entry.len() - index.len() + path.len() + 1).next_multiple_of(8)..)?;
    }
    // An extension whose name starts with a capital is a cache. Any other has a say in what is staged.
    while index.len() > HASH {
        let [b'A'..=b'Z', _, _, _, size @ ..] = take::<8>(&mut index)? else { return None };
        index = index.get(u32::from_be_bytes(size) as usize..)?;
    }
    Some(staged)
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}
