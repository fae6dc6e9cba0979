//! A client's login, from the greeting to the OK that lets it in.
//!
//! [`Handshake::run`] greets the client, negotiates TLS and reads the client's [`Response`]. [`admit`] then checks the
//! password if the frontend asks for one, and registers the client. COM_CHANGE_USER goes through [`admit`] again.

mod handshake;
mod password;

use std::{cell::Cell, io, sync::Arc};

pub use handshake::Handshake;
use tokio::sync::Semaphore;

use super::{
    MyPool,
    wire::{MyError, Violation, code, handshake::Response},
};
use crate::{
    frontend::{Attempt, Frontend, Login, NewClient, Registration, Rejection, jwt::MAX_TOKEN_BYTES},
    net::Link,
};

/// This is the limit for PostgreSQL's startup packet too.
const MAX_PACKET_BYTES: usize = 10_000;
const MAX_TOKEN_PACKET_BYTES: usize = MAX_PACKET_BYTES + MAX_TOKEN_BYTES;

/// A client that has been let in, and has not had its OK yet.
pub struct Admitted {
    /// `None` for the console.
    pub pool: Option<Arc<MyPool>>,
    pub registration: Registration,
}

/// A [`Rejection`] in this protocol's terms.
pub enum LoginError {
    Refused {
        reason: &'static str,
        error: MyError,
    },
    /// The client has left. It was a health check or a port scan.
    Gone,
}

impl From<Rejection> for LoginError {
    fn from(Rejection { reason, error }: Rejection) -> Self {
        Self::Refused { reason, error: error.into() }
    }
}

impl From<Violation> for LoginError {
    fn from(violation: Violation) -> Self {
        io::Error::from(violation).into()
    }
}

impl From<io::Error> for LoginError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidData => Self::Refused { reason: "protocol", error: code::HANDSHAKE.with(error) },
            _ => Self::Gone,
        }
    }
}

/// Returns an id that is far above those of any server, so that a KILL of a server's id never hits a client.
fn draw_id() -> i32 {
    fastrand::i32(1 << 30..)
}

/// `hashing` bounds how many passwords are hashed at once.
pub async fn admit(
    frontend: &Frontend,
    hashing: &Semaphore,
    link: &mut Link,
    handshake: &mut Handshake,
    attempt: &Attempt<'_>,
    response: &Response,
) -> Result<Admitted, LoginError> {
    let login = Login::start::<MyPool>(frontend, attempt)?;
    let user = password::Exchange { link, handshake, hashing }.run(&login, response).await?;
    // The greeting's id was free when it was drawn. If another login has taken it since, any other will have to do.
    let announced = Cell::new(Some(handshake.id));
    let draw_pid = &|_| announced.take().unwrap_or_else(draw_id);
    // No cancel request of PostgreSQL's can show this secret.
    let cancel_secret = &crate::frontend::scram::random::<16>()?;
    let (local, tls) = (link.stream.local_address(), link.stream.describe_tls());
    let client = NewClient { local, tls, is_replication: false, cancel_secret, draw_pid };
    let (registration, pool) = login.admit(user.as_ref(), client)?;
    Ok(Admitted { pool, registration })
}
