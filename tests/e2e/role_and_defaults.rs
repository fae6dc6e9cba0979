//! Clients get the pool's role and settings and the server's current defaults, even behind a proxy.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use crate::support::{
    pooler::{PASSWORD, Pooler},
    postgres::{APP_PASSWORD, Postgres, shop_url},
    wait_within,
    wire::*,
};

/// Passes on only the user and the database of each startup packet, as some proxies do.
fn parameter_dropping_proxy(port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own_port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut near in listener.incoming().map_while(Result::ok) {
            let mut far = TcpStream::connect(("127.0.0.1", port)).unwrap();
            if near.read(&mut [0; 10_000]).is_ok() {
                far.write_all(&startup(0, &[("user", "app"), ("database", "shop")])).unwrap();
            }
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                to.set_nodelay(true).unwrap();
                thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(std::net::Shutdown::Write)));
            }
        }
    });
    own_port
}

fn assert_role_and_settings_outlast_every_reset(port: u16) {
    const SEEN: &str =
        "SELECT concat_ws('|', current_user, current_setting('work_mem'), current_setting('app.region', true))";
    let users =
        ["app", "other"].map(|name| format!("[users.{name}]\npassword = '{PASSWORD}'\npools = ['shop']\n")).concat();
    let keys = "max_size = 1\nrole = 'orders_owner'\nsettings = { work_mem = 9216, app.region = 'eu' }";
    for mode in ["transaction", "session"] {
        let pooler = Pooler::start(&format!(
            "{users}[pools.shop]\n{}\n{keys}\nmode = '{mode}'",
            shop_url(&[port], "sslmode=disable")
        ));
        let mut client = pooler.connect("shop");
        assert_eq!(client.value(SEEN), "orders_owner|9MB|eu");
        for reset in
            ["DISCARD ALL", "RESET SESSION AUTHORIZATION; RESET ALL", "RESET ROLE; RESET work_mem; RESET app.region"]
        {
            client.value("SET ROLE visitor; SET work_mem = '1MB'; SET app.region = 'us'");
            client.value("SET lock_timeout = 5");
            assert_eq!(client.value(SEEN), "visitor|1MB|us");
            client.value(reset);
            assert_eq!(client.value(SEEN), "orders_owner|9MB|eu", "after {reset}");
        }
        client.value("DISCARD ALL");
        assert_eq!(client.value(SEEN), "orders_owner|9MB|eu");
        // These cases rely on the pool's own resets: after a session or a pin, between users, and between settings.
        client.value("SELECT pg_advisory_lock_shared(1)");
        client.quit();
        for (user, name) in [("app", ""), ("other", ""), ("other", "named"), ("other", "")] {
            let parameters = [("user", user), ("database", "shop"), ("application_name", name)];
            let mut client =
                Client::try_connect(pooler.port, &parameters[..2 + usize::from(!name.is_empty())], PASSWORD).unwrap();
            assert_eq!(client.value(SEEN), "orders_owner|9MB|eu", "{mode} {user} {name}");
            client.quit();
        }
    }
}

#[test]
fn the_role_and_the_settings_outlast_every_reset() {
    let postgres = Postgres::start();
    assert_role_and_settings_outlast_every_reset(postgres.port);
}

#[test]
fn role_and_settings_hold_behind_a_proxy_that_drops_startup_parameters() {
    let postgres = Postgres::start();
    assert_role_and_settings_outlast_every_reset(parameter_dropping_proxy(postgres.port));
}

#[test]
fn a_new_client_sees_a_changed_default_within_five_seconds() {
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "min_size = 3");
    let view = |port, own: &[(&str, &str)]| {
        let parameters = [&[("user", "app"), ("database", "shop")], own].concat();
        let mut clients = [(); 3].map(|()| Client::try_connect(port, &parameters, APP_PASSWORD).unwrap());
        let seen = clients.each_mut().map(|client| (client.parameters.clone(), client.value("BEGIN; SHOW work_mem")));
        clients.iter_mut().for_each(|client| _ = client.value("COMMIT"));
        seen
    };
    let own_settings: [&[_]; 2] = [&[], &[("default_transaction_read_only", "off"), ("application_name", "writer")]];
    for change in [
        "ALTER DATABASE shop SET work_mem = '7MB'; ALTER ROLE app SET DateStyle = 'German'",
        "ALTER ROLE app RESET ALL; ALTER ROLE app IN DATABASE shop SET work_mem = '8MB'",
        "ALTER SYSTEM SET default_transaction_read_only = on",
    ] {
        let before = own_settings.map(|own| view(pooler.port, own));
        let mut setters = [(); 3].map(|()| pooler.connect("shop"));
        setters.iter_mut().for_each(|client| _ = client.value("BEGIN; SET default_transaction_read_only = off"));
        setters.iter_mut().for_each(|client| _ = client.value("COMMIT"));
        postgres.sql(change);
        postgres.sql("SELECT pg_reload_conf()");
        // A single login after an idle period must be enough to see the change.
        thread::sleep(Duration::from_secs(5));
        let after = own_settings.map(|own| view(pooler.port, own));
        assert_eq!(after, own_settings.map(|own| view(postgres.port, own)), "after {change}");
        assert_ne!(after, before);
    }
    let before = pooler.metric("connections_closed_total", &[]);
    postgres.set("default_transaction_read_only", "off");
    wait_within(Duration::from_secs(5), "a steady stream of logins to see it", || {
        pooler.connect("shop").parameters["default_transaction_read_only"] == "off"
    });
    assert_eq!(pooler.metric("connections_closed_total", &[]), before, "a reload needs no new backend");
}

#[test]
fn a_client_can_cancel_another_by_sql_as_the_login_and_not_as_the_role() {
    const SLEEP: &str = "SELECT pg_sleep(600)";
    let postgres = Postgres::start();
    let pooler = Pooler::for_shop(&postgres, "role = 'orders_owner'");
    let (mut sleeper, mut client) = (pooler.connect("shop"), pooler.connect("shop"));
    let cancel = format!("SELECT pg_cancel_backend({})", sleeper.value("BEGIN; SELECT pg_backend_pid()"));
    sleeper.send(&[&query(SLEEP)]);
    postgres.wait_until_running(SLEEP);
    client.error(&cancel).assert_error("ERROR", "42501", "");
    assert_eq!(client.value(&format!("BEGIN; SET LOCAL ROLE NONE; {cancel}; COMMIT")), "t");
    first_column(sleeper.until(b'Z')).unwrap_err().assert_error("ERROR", "57014", "");
    assert_eq!(client.value("SELECT current_user"), "orders_owner");
}
