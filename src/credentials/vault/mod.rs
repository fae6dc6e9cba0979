//! Everything that speaks to Vault.

mod api;
mod login;
mod secrets;
mod session;
mod settings;

pub use secrets::HeldLease;
pub use session::Vault;
pub use settings::{Auth, SecretText, Settings};
