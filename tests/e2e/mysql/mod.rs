//! The tests of MariaDB and MySQL. They run on MySQL, and `make test-mariadb` runs them on MariaDB.

mod backend_login;
mod drivers;
mod leases;
mod login;
mod operations;
mod relay;
mod state;
