//! Reads a connection up to its startup packet or cancel request, and starts TLS on the way if the client asks for it.

use std::{io, time::Instant};

use super::{
    LoginError,
    startup::{Cancel, FirstPacket, MAX_PACKET_BYTES, Startup},
};
use crate::{
    frontend::{Frontend, Rejection},
    net::{
        Link, Stream, proxy,
        tls::{Acceptor, TlsInfo},
    },
    postgres::wire::Violation,
};

const TLS_HANDSHAKE: u8 = 0x16;

pub enum FirstRequest {
    Login(Box<Startup>, Option<TlsInfo>),
    Cancel(Cancel),
}

/// The outer error is that of a TLS handshake, after which the client can be told nothing.
pub async fn read_first_request(
    frontend: &Frontend,
    stream: Stream,
    deadline: Instant,
) -> io::Result<(Link, Result<FirstRequest, LoginError>)> {
    let (mut link, mut tls) = (Link::new(stream), None);
    if let (Some(acceptor), Stream::Tcp(socket)) = (&frontend.tls, &link.stream) {
        let mut first = [0];
        frontend.timers.timeout_at(deadline, socket.peek(&mut first)).await.ok();
        if first == [TLS_HANDSHAKE] {
            (link, tls) = frontend.timers.timeout_at(deadline, Box::pin(start_tls(link, acceptor))).await??;
            // Without ALPN, a client of some other protocol could be tricked into speaking to us.
            if tls.as_ref().is_some_and(|tls| !tls.has_alpn) {
                let outcome =
                    Err(Violation("a direct TLS connection must offer the ALPN protocol \"postgresql\"").into());
                return Ok((link, outcome));
            }
        }
    }
    let mut seen = Vec::new();
    let outcome = loop {
        let packet = frontend.timers.timeout_at(deadline, read_packet(&mut link)).await;
        let request = match packet.unwrap_or_else(|_| Err(Rejection::timed_out().into())) {
            Ok(FirstPacket::Startup(startup)) => break Ok(FirstRequest::Login(startup, tls)),
            Ok(FirstPacket::Cancel(cancel)) => break Ok(FirstRequest::Cancel(cancel)),
            Ok(request) if tls.is_some() || seen.contains(&request) => {
                break Err(Violation("encryption was requested twice").into());
            }
            // An attacker on the path could have sent it, to pass as the client's first encrypted request.
            Ok(_) if !link.inbox.is_empty() => {
                break Err(Violation("received unencrypted data after a request for encryption").into());
            }
            Ok(request) => request,
            Err(error) => break Err(error),
        };
        match (&request, &frontend.tls, &link.stream) {
            (FirstPacket::Tls, Some(acceptor), Stream::Tcp(_)) => {
                link.outbox.push(b'S');
                link.flush().await;
                (link, tls) = frontend.timers.timeout_at(deadline, Box::pin(start_tls(link, acceptor))).await??;
            }
            _ => link.outbox.push(b'N'),
        }
        seen.push(request);
    };
    Ok((link, outcome))
}

async fn start_tls(link: Link, acceptor: &Acceptor) -> io::Result<(Link, Option<TlsInfo>)> {
    let Stream::Tcp(socket) = link.stream else { return Ok((link, None)) };
    let (stream, tls) = acceptor.accept(socket).await?;
    Ok((Link::new(stream), Some(tls)))
}

async fn read_packet(link: &mut Link) -> Result<FirstPacket, LoginError> {
    let start = link.take(4).await?;
    if proxy::is_header_start(&start) {
        return Err(Rejection::unexpected_proxy_header().into());
    }
    let length = start.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
    if !(8..=MAX_PACKET_BYTES).contains(&length) {
        return Err(Violation("invalid length of startup packet").into());
    }
    Ok(FirstPacket::parse(&link.take(length - 4).await?)?)
}
