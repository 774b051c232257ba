//! Tells from a client's first bytes whether a server could take them for TLS or HTTP.

use rustls::server::Acceptor;

#[derive(Debug, PartialEq)]
pub enum Opening {
    /// A whole ClientHello, with its server name.
    Tls(Option<String>),
    /// The start of a TLS record, with more to come.
    PartialTls,
    BrokenTls,
    Http,
    /// Neither TLS nor HTTP, whatever bytes follow.
    Opaque,
    /// Could still turn out to be TLS or HTTP.
    Unsure,
}

pub fn classify(bytes: &[u8]) -> Opening {
    match bytes {
        [] | [0x14..=0x18] => Opening::Unsure,
        // Any TLS record, since some servers skip others on their way to the hello.
        [0x14..=0x18, 3, ..] => client_hello(bytes),
        _ => request_line(bytes),
    }
}

fn client_hello(mut bytes: &[u8]) -> Opening {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).map(|_| acceptor.accept()) {
            Ok(Ok(Some(accepted))) => return Opening::Tls(accepted.client_hello().server_name().map(String::from)),
            Ok(Ok(None)) => {}
            _ => return Opening::BrokenTls,
        }
    }
    Opening::PartialTls
}

/// Detects an HTTP request line as leniently as any server would. The strict parse later refuses look-alikes.
fn request_line(bytes: &[u8]) -> Opening {
    let text = bytes.trim_ascii_start();
    let end = text.iter().position(|&byte| byte == b'\n');
    let line = text[..end.unwrap_or(text.len())].to_ascii_lowercase();
    let method = line.split(u8::is_ascii_whitespace).next().unwrap_or_default();
    let has = |needle: &[u8]| line.windows(needle.len()).any(|window| window == needle);
    match () {
        () if !method.iter().all(u8::is_ascii_graphic) => Opening::Opaque,
        // HTTP/0.9 has no version, and can still name a host.
        () if has(b"http/") || (method == b"get" && has(b"://")) => Opening::Http,
        () if end.is_some() => Opening::Opaque,
        () => Opening::Unsure,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_a_server_could_read_as_tls_or_http_is_recognized() {
        let cases: [(&[u8], _); 11] = [
            (b"GET / HTTP/1.1\r\n", Opening::Http),
            (b"\r\n\r\nget\t/\thttp/1.0", Opening::Http),
            (b"GET http://other/\r\n", Opening::Http),
            (b"PRI * HTTP/2.0\r\n", Opening::Http),
            (b"GET /a-long-pa", Opening::Unsure),
            (b"\x16", Opening::Unsure),
            (b"\x16\x03\x01\x02\x00\x01", Opening::PartialTls),
            (b"\x15\x03\x01\x00\x02\x01\x00", Opening::BrokenTls),
            (b"SSH-2.0-OpenSSH_9.2\r\n", Opening::Opaque),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", Opening::Opaque),
            (b"*2\r\n$3\r\nGET\r\n$6\r\nhttp/1\r\n", Opening::Opaque),
        ];
        for (bytes, want) in cases {
            assert_eq!(classify(bytes), want, "{}", bytes.escape_ascii());
        }
    }
}
