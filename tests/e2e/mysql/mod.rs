//! The tests of MariaDB and MySQL. They run on MySQL, and `make test-mariadb` runs them on MariaDB.

mod backend_login;
mod differential;
mod drivers;
mod identity;
mod leases;
mod leftovers;
mod login;
mod on_demand;
mod operations;
mod pinning;
mod relay;
mod replicas;
mod round_trips;
mod routines;
mod state;
