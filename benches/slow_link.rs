//! The slow link of `make bench`. It forwards TCP connections, and makes each round trip take a millisecond longer.
//!
//! All of the delay is on the way to the server. It uses threads, because tokio's timers count whole milliseconds.

use std::{
    error::Error,
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
    time::Duration,
};

const DELAY: Duration = Duration::from_millis(1);

fn main() -> Result<(), Box<dyn Error>> {
    let [_, listen_address, server_address] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: slow_link LISTEN_ADDRESS SERVER_ADDRESS".into());
    };
    for client in TcpListener::bind(listen_address)?.incoming() {
        let (client, server) = (client?, TcpStream::connect(server_address)?);
        for (from, to, delay) in [(&client, &server, DELAY), (&server, &client, Duration::ZERO)] {
            let (from, to) = (from.try_clone()?, to.try_clone()?);
            thread::spawn(move || forward(from, to, delay));
        }
    }
    Ok(())
}

fn forward(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 16];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        thread::sleep(delay);
        to.write_all(&buffer[..count])?;
    }
    to.shutdown(Shutdown::Write)
}
