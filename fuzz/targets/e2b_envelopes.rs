//! The body of a Connect stream, as one of E2B's SDKs sends it.

#![no_main]

use std::{io, sync::Arc};

use axum::body::Body;
use sandboxd_fuzz::{
    e2b_body::{Intake, reader},
    resources::{Messages, Resources},
};
use serde_json::Value;

/// The messages before the body's end or its first fault, and whether it had a fault.
async fn read_in_pieces(body: &[u8], piece_size: usize) -> (Vec<Value>, bool) {
    let pieces: Vec<_> = body.chunks(piece_size).map(|piece| io::Result::Ok(piece.to_vec())).collect();
    let mut stream = reader(Body::from_stream(futures::stream::iter(pieces)));
    let mut intake = Intake::new(Arc::new(Resources { messages: Messages }), ());
    let mut messages = Vec::new();
    loop {
        match intake.next(&mut stream).await {
            Ok(Some(message)) => messages.push(message),
            end => return (messages, end.is_err()),
        }
    }
}

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { assert_eq!(read_in_pieces(body, 1).await, read_in_pieces(body, usize::MAX).await) });
});
