//! Keeps a lone read, and holds its reply back until the first row, so that the primary can still take it over. It does
//! no I/O.

use crate::net::Pipe;

/// A reply is not held back beyond this size, and no more than this is kept between reads.
const MAX_HELD_BYTES: usize = 64 * 1024;

/// What the start of a reply shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Undecided,
    /// The reply is the client's, whether or not it is an error.
    Served,
    /// The replica has refused the request, which has had no effect.
    Refused,
}

/// It belongs to a replica's backend, so that idle clients do not pay for its buffers.
#[derive(Default)]
pub struct SecondTry {
    /// This is `None` while no request is kept.
    verdict: Option<Verdict>,
    request: Vec<u8>,
    reply: Vec<u8>,
}

impl SecondTry {
    /// Call it at the start of each loan, with the request if the primary may take that over.
    pub fn keep(&mut self, request: Option<&[u8]>) {
        let request = request.filter(|request| request.len() <= MAX_HELD_BYTES);
        self.verdict = request.map(|_| Verdict::Undecided);
        request.unwrap_or_default().clone_into(&mut self.request);
        self.reply.clear();
    }

    pub fn is_undecided(&self) -> bool {
        self.verdict == Some(Verdict::Undecided)
    }

    pub fn is_refused(&self) -> bool {
        self.verdict == Some(Verdict::Refused)
    }

    /// Takes what is about to go to the client out of the pipe, and puts it all back once `judge` finds it served.
    pub fn filter(&mut self, pipe: &mut Pipe, judge: impl FnOnce(&[u8]) -> Verdict) {
        match self.verdict {
            None | Some(Verdict::Served) => {}
            Some(Verdict::Refused) => pipe.drain(|_| {}),
            Some(Verdict::Undecided) => {
                pipe.drain(|output| self.reply.extend_from_slice(output));
                let verdict = judge(&self.reply);
                let is_too_long = verdict == Verdict::Undecided && self.reply.len() > MAX_HELD_BYTES;
                self.verdict = Some(if is_too_long { Verdict::Served } else { verdict });
                if self.verdict == Some(Verdict::Served) {
                    pipe.inject().append(&mut self.reply);
                    self.reply.shrink_to(MAX_HELD_BYTES);
                }
            }
        }
    }

    /// Returns the request, if it has been refused. Call it once the whole reply has come.
    pub fn take_refused(&mut self) -> Option<&[u8]> {
        self.verdict.take_if(|verdict| *verdict == Verdict::Refused).map(|_| &self.request[..])
    }
}
