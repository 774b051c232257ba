//! Connects through an operator's HTTP proxy.

use std::io;

use base64::prelude::*;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::config::Proxy;

/// The port of plain HTTP. Proxies commonly refuse CONNECT to it, so its requests are proxied one by one.
pub const PLAIN_HTTP: u16 = 80;
const MAX_ANSWER: usize = 16 << 10;

/// The value of `Proxy-Authorization`.
pub fn authorization(proxy: &Proxy) -> Option<String> {
    proxy.credentials_file.as_ref().map(|_| format!("Basic {}", BASE64_STANDARD.encode(&proxy.credentials.0)))
}

/// Asks for a tunnel to `HOST:PORT`.
pub async fn tunnel(stream: &mut TcpStream, proxy: &Proxy, target: &str) -> io::Result<()> {
    let login = authorization(proxy).map(|value| format!("Proxy-Authorization: {value}\r\n")).unwrap_or_default();
    stream.write_all(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n").as_bytes()).await?;
    // Read byte by byte, since whatever follows the proxy's response belongs to the tunnel.
    let mut answer = Vec::new();
    while !answer.ends_with(b"\n\r\n") && !answer.ends_with(b"\n\n") && answer.len() < MAX_ANSWER {
        answer.push(stream.read_u8().await?);
    }
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut response = httparse::Response::new(&mut headers);
    match (response.parse(&answer), response.code) {
        (Ok(httparse::Status::Complete(_)), Some(200..300)) => Ok(()),
        (_, code) => Err(io::Error::other(format!("the proxy answered with the status {}", code.unwrap_or(0)))),
    }
}
