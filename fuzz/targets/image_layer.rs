//! Layers of an image, which must change nothing beside their folder. `scripts/fuzz` keeps the host read-only.

#![no_main]

use std::fs;

use sandboxd_fuzz::layer::{Bounds, Tree};
use tar::{EntryType, Header};

/// Each line is a type, a name and a link's target. A fuzzer would rarely get a header's checksum right by itself.
fn archive(lines: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (kind, names) in lines.split(|&byte| byte == b'\n').filter_map(<[u8]>::split_first) {
        let (mut header, mut names) = (Header::new_gnu(), names.split(|&byte| byte == b' '));
        let old = header.as_old_mut();
        for field in [&mut old.name, &mut old.linkname] {
            field.iter_mut().zip(names.next().unwrap_or_default()).for_each(|(place, byte)| *place = *byte);
        }
        header.set_entry_type(EntryType::new(*kind));
        header.set_mode(0o4755);
        [Header::set_size, Header::set_uid, Header::set_gid].iter().for_each(|set| set(&mut header, 0));
        header.set_cksum();
        bytes.extend(header.as_bytes());
    }
    bytes
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let dir = tempfile::tempdir().unwrap();
    let (root, canary) = (dir.path().join("r"), dir.path().join("c"));
    fs::create_dir(&root).and_then(|()| fs::write(&canary, "canary")).unwrap();
    let before = canary.metadata().unwrap().permissions();
    let mut tree = Tree::new(&root, Bounds { bytes: 1 << 20, files: 200 }).unwrap();
    let _ = match data.split_first() {
        Some((b'!', raw)) => tree.apply(raw),
        _ => data.split(|&byte| byte == b'|').try_for_each(|layer| tree.apply(&*archive(layer))),
    };
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2);
    assert_eq!(
        (fs::read_to_string(&canary).unwrap(), canary.metadata().unwrap().permissions()),
        ("canary".into(), before)
    );
    assert_eq!(std::os::unix::fs::MetadataExt::nlink(&canary.metadata().unwrap()), 1);
});
