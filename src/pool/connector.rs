//! All that the pool knows of a wire protocol.

use std::task::Waker;

use super::Chore;
use crate::credentials::Conninfo;

pub trait Connector: Send + Sync + 'static {
    type Connection: Send + 'static;

    fn connect(&self, conninfo: &Conninfo) -> impl Future<Output = Result<Self::Connection, ConnectError>> + Send;

    /// Does the chore. A check also returns those of `logins` that the server no longer knows.
    fn tend(
        &self,
        connection: &mut Self::Connection,
        chore: Chore,
        logins: &[String],
    ) -> impl Future<Output = Result<Vec<String>, String>> + Send;

    /// Stops whatever runs on the connection, and returns once the server has closed its end.
    fn close(&self, connection: &mut Self::Connection) -> impl Future<Output = ()> + Send;

    /// The name by which the server knows the connection's user.
    fn login(connection: &Self::Connection) -> String;

    /// Whether an idle connection shows an error or EOF. Makes no system call unless it has news.
    fn is_broken(connection: &Self::Connection) -> bool;

    /// Has `waker` woken when an idle connection may have broken.
    fn watch(connection: &Self::Connection, waker: &Waker);
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct ConnectError {
    /// The server turned down these credentials, so others might work.
    pub is_refusal: bool,
    pub text: String,
}
