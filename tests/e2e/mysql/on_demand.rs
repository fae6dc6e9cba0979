//! Pools that are made on demand, and an upgrade, for MariaDB's and MySQL's clients.

use rustix::process::Signal;

use crate::support::{free_port, mysql::Mysql, mysql_wire::Login, pooler::Pooler, postgres::APP_PASSWORD};

#[test]
fn a_pattern_logs_in_as_the_client_and_a_kill_reaches_the_old_process() {
    let server = Mysql::start();
    server.sql("CREATE DATABASE `team a`; GRANT ALL ON `team%`.* TO app");
    let config = format!(
        "[listen]\naddress = '127.0.0.1:{}'\nmysql_address = '127.0.0.1:{}'\nreuse_port = true\non_sigterm = 'wait_for_clients'\n\
         [http]\naddress = '127.0.0.1:0'\n[users.app]\npassword = '{APP_PASSWORD}'\npools = ['*']\n\
         [pools.'team*']\nurl = 'mysql://127.0.0.1:{}/{{database}}'\ncredentials.source = 'client'",
        free_port(),
        free_port(),
        server.port
    );
    let mut old = Pooler::launch_as_configured(&config, |_| {});
    let login = |database| Login { database, password: APP_PASSWORD, ..Login::APP };
    let mut client = old.try_mysql(login("team a")).unwrap();
    assert_eq!(client.sql("SELECT concat(database(), ' ', substring_index(user(), '@', 1))"), "team a app");
    assert_eq!(["team b", "shop", ""].map(|database| old.try_mysql(login(database)).err().unwrap().0), [1049; 3]);
    assert!(!old.get("/metrics").1.contains("team b"));

    let new = Pooler::launch_as_configured(&config, |_| {});
    old.process.signal(Signal::TERM);
    let mut logins = std::iter::repeat_with(|| new.try_mysql(login("team a")).unwrap());
    let mut killer = logins.find(|_| new.metric("logins_total", &[]) > 0.0).unwrap();
    killer.sql(&format!("KILL {}", client.id));
    assert!(client.try_sql("SELECT SLEEP(30)").is_err());
    assert!(old.exit_status().success());
}
