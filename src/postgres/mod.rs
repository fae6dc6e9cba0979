//! The PostgreSQL wire protocol: logins on both legs, the relay between them, and cancels.

mod backend;
mod door;
mod link;
mod login;
mod registry;
mod relay;
mod replication;
mod route;
mod sql;
mod state;
mod tracker;
mod wire;

pub use backend::Connector;
pub use door::{Door, DoorRules};
pub use route::Route;
pub use tracker::{Isolation, Mode, Rules};
