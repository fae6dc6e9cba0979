//! A slow link to a server, which counts the round trips that cross it.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

/// Whatever is sent without a wait for the server arrives within this, and so belongs to the same round trip.
const DELAY: Duration = Duration::from_millis(15);
const ATTEMPTS: usize = 10;

pub struct SlowLink {
    pub port: u16,
    round_trips: Arc<AtomicUsize>,
}

impl SlowLink {
    pub fn to(target: u16) -> Self {
        let (listener, round_trips) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<AtomicUsize>::default());
        let link = Self { port: listener.local_addr().unwrap().port(), round_trips: round_trips.clone() };
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(("127.0.0.1", target)) else { continue };
                let (has_asked, round_trips) = (Arc::new(AtomicBool::new(false)), round_trips.clone());
                let asks = has_asked.clone();
                forward(&near, &far, move || asks.store(true, SeqCst));
                forward(&far, &near, move || {
                    if has_asked.load(SeqCst) {
                        thread::sleep(DELAY);
                        has_asked.store(false, SeqCst);
                        round_trips.fetch_add(1, SeqCst);
                    }
                });
            }
        });
        link
    }

    /// Counts the round trips that have ended. Each is counted before its reply is passed on.
    pub fn round_trips(&self) -> usize {
        self.round_trips.load(SeqCst)
    }

    /// Asserts how many round trips `work` waits for. The pool's own, such as a poll, can add to one attempt.
    #[track_caller]
    pub fn assert_count(&self, what: &str, expected: usize, mut work: impl FnMut()) {
        let mut counts = Vec::new();
        while counts.len() < ATTEMPTS && counts.last().is_none_or(|count| *count > expected) {
            thread::sleep(DELAY * 4);
            let before = self.round_trips();
            work();
            counts.push(self.round_trips() - before);
        }
        assert_eq!(counts.last(), Some(&expected), "the round trips of {what} were {counts:?}");
    }
}

fn forward(from: &TcpStream, to: &TcpStream, before_each: impl Fn() + Send + 'static) {
    let [mut from, mut to] = [from, to].map(|socket| socket.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            before_each();
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Write).ok();
    });
}
