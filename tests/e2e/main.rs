//! leasepool's binary against real PostgreSQL, Vault and drivers.

mod backend_login;
mod cancel;
mod command_line;
mod differential;
mod drivers;
mod held_state;
mod hostile;
mod leases;
mod login;
mod pooling;
mod prepared;
mod relay;
mod secrets;
mod sessions;
mod settings;
mod support;
mod tls;
mod users;
mod vault_check;
mod vault_login;
mod vault_outages;
