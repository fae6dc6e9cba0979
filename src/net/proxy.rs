//! Reads the PROXY protocol's header, with which a load balancer says whose connection it is passing on.

use std::net::SocketAddr;

use proxy_header::{Error, ParseConfig, Protocol, ProxyHeader};
use tokio::{io::AsyncReadExt, net::TcpStream};

/// How a header of version 1 and one of version 2 start.
const STARTS: [&[u8; 4]; 2] = [b"PROX", b"\r\n\r\n"];
/// Most headers fit in one look of this size.
const PEEK_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HeaderError {
    /// Something else came first, and none of it has been read.
    Missing,
    Malformed,
    Closed,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Header {
    /// This is `None` if the balancer names no TCP client, as in a health check.
    pub client: Option<SocketAddr>,
    pub length: usize,
}

/// Whether a connection's first four bytes are those of a header.
pub fn is_header_start(bytes: &[u8]) -> bool {
    STARTS.iter().any(|start| bytes == *start)
}

/// Returns `None` until the whole header is there.
pub fn parse(bytes: &[u8]) -> Result<Option<Header>, HeaderError> {
    if bytes.first().is_some_and(|first| STARTS.iter().all(|start| start[0] != *first)) {
        return Err(HeaderError::Missing);
    }
    match ProxyHeader::parse(bytes, ParseConfig { include_tlvs: false, allow_v1: true, allow_v2: true }) {
        Ok((header, length)) => match header.proxied_address() {
            Some(addresses) if addresses.protocol != Protocol::Stream => Err(HeaderError::Malformed),
            addresses => Ok(Some(Header { client: addresses.map(|addresses| addresses.source), length })),
        },
        Err(Error::BufferTooShort) => Ok(None),
        Err(_) => Err(HeaderError::Malformed),
    }
}

/// Reads the header and not a byte more, since TLS may start right behind it.
pub async fn read_header(socket: &mut TcpStream) -> Result<Header, HeaderError> {
    let (mut bytes, mut chunk) = (Vec::new(), [0; PEEK_BYTES]);
    loop {
        let taken = bytes.len();
        let count = socket.peek(&mut chunk).await.ok().filter(|count| *count > 0).ok_or(HeaderError::Closed)?;
        bytes.extend_from_slice(&chunk[..count]);
        let header = parse(&bytes)?;
        let count = header.as_ref().map_or(count, |header| header.length.saturating_sub(taken).min(count));
        socket.read_exact(&mut chunk[..count]).await.map_err(|_| HeaderError::Closed)?;
        if let Some(header) = header {
            return Ok(header);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncWriteExt, net::TcpListener};

    use super::*;

    fn version_2(command: u8, family: u8, rest: &[u8]) -> Vec<u8> {
        [b"\r\n\r\n\0\r\nQUIT\n", &[command, family][..], &(rest.len() as u16).to_be_bytes(), rest].concat()
    }

    const ADDRESSES: &[u8] = &[192, 0, 2, 7, 10, 0, 0, 1, 0, 99, 0, 1];

    #[tokio::test]
    async fn a_header_may_come_in_any_pieces_and_what_follows_is_left() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let with_large_field = [ADDRESSES, &[4, 3, 232], &[0; 1000]].concat();
        for (header, client) in [
            (b"PROXY TCP4 192.0.2.7 10.0.0.1 99 1\r\n".to_vec(), "192.0.2.7:99"),
            (b"PROXY TCP6 2001:db8::7 ::1 99 1\r\n".to_vec(), "[2001:db8::7]:99"),
            (b"PROXY UNKNOWN\r\n".to_vec(), ""),
            (version_2(0x21, 0x11, &with_large_field), "192.0.2.7:99"),
            (version_2(0x20, 0x11, ADDRESSES), ""),
            (version_2(0x20, 0, b""), ""),
        ] {
            for size in [1, 7, usize::MAX] {
                let mut sender = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
                let (mut receiver, bytes) = (listener.accept().await.unwrap().0, [&header[..], b"rest"].concat());
                let send = async move {
                    for piece in bytes.chunks(size) {
                        sender.write_all(piece).await.unwrap();
                        tokio::task::yield_now().await;
                    }
                };
                let ((), read) = tokio::join!(send, read_header(&mut receiver));
                assert_eq!(read, Ok(Header { client: client.parse().ok(), length: header.len() }));
                let mut rest = String::new();
                receiver.read_to_string(&mut rest).await.unwrap();
                assert_eq!(rest, "rest");
            }
        }
    }

    #[test]
    fn what_is_no_header_of_a_tcp_connection_is_refused() {
        assert_eq!(parse(&[0]), Err(HeaderError::Missing));
        for bytes in [
            b"PROXY TCP4 192.0.2.777 10.0.0.1 99 1\r\n".to_vec(),
            b"PROXY TCP4 ::1 ::1 99 1\r\n".to_vec(),
            [&b"PROXY TCP4 "[..], &[b'1'; 100]].concat(),
            version_2(0x21, 0x12, ADDRESSES),
            version_2(0x21, 0x11, &ADDRESSES[..8]).into_iter().chain([0; 8]).collect(),
            version_2(0x22, 0x11, ADDRESSES),
        ] {
            assert_eq!(parse(&bytes), Err(HeaderError::Malformed), "{}", bytes.escape_ascii());
        }
    }
}
