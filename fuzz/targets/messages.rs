//! What init and its children send the daemon, through the real channel.

#![no_main]

use std::{fs::File, io::Write, time::Duration};

use sandboxd_fuzz::{
    model::{Changes, Document},
    sandbox::{channel::Channel, protocol::*, tree::Manifest},
};

fn receive<T: serde::de::DeserializeOwned>(frame: &[u8]) {
    let (ours, theirs) = Channel::pair(Duration::from_secs(1)).unwrap();
    File::from(theirs).write_all(frame).unwrap();
    let _ = ours.receive::<T>();
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((kind, body)) = data.split_first() else { return };
    let length = (body.len() as u32).to_le_bytes();
    // Half the time the length is the input's own too.
    let frame = if kind & 0x80 == 0 { [&length, body].concat() } else { body.into() };
    match kind % 12 {
        0 => receive::<Ready>(&frame),
        1 => receive::<Launched>(&frame),
        2 => receive::<Result<Vec<Result<Stat, FileError>>, FileError>>(&frame),
        3 => receive::<Result<Vec<Option<Stat>>, FileError>>(&frame),
        4 => receive::<Result<Listing, FileError>>(&frame),
        5 => receive::<Result<Changes, FileError>>(&frame),
        6 => receive::<Ended>(&frame),
        7 => receive::<Result<Vec<Result<String, FileError>>, FileError>>(&frame),
        8 => receive::<Manifest>(&frame),
        9 => receive::<Document>(&frame),
        10 => receive::<Vec<Watched>>(&frame),
        _ => receive::<StartFailure>(&frame),
    }
});
