//! What a statement leaves goes to its own client or to nobody.

use crate::support::{
    mysql::{Mysql, is_mariadb},
    mysql_wire::{Command::*, *},
};

#[test]
fn a_plain_question_is_answered_after_others_have_had_the_backend() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t (id INT AUTO_INCREMENT PRIMARY KEY); INSERT INTO shop.t VALUES (1), (2), (3)");
    server.direct(Login::APP).sql("CREATE FUNCTION changed() RETURNS INT NO SQL RETURN ROW_COUNT()");
    let pooler = server.pooler("max_size = 1");
    let (mut client, mut stranger) = (pooler.mysql(), pooler.mysql());
    let mut ask_after = |client: &mut Client, sql: &str, question: &str| {
        client.try_sql(sql).ok();
        stranger.sql("SELECT CAST('private' AS SIGNED) UNION SELECT 5");
        client.try_sql(question).unwrap_or_else(|error| error.1)
    };
    assert!(ask_after(&mut client, "SELECT CAST('own' AS SIGNED)", "SHOW WARNINGS").ends_with("value: 'own'"));
    assert!(ask_after(&mut client, "SELECT * FROM absent", "SHOW ERRORS").starts_with("Error|1146|"));
    assert_eq!(ask_after(&mut client, "SELECT * FROM t", "SHOW WARNINGS"), "");
    assert_eq!(ask_after(&mut client, "SELECT SQL_CALC_FOUND_ROWS * FROM t LIMIT 1", "SELECT FOUND_ROWS()"), "3");
    assert_eq!(
        ask_after(&mut client, "INSERT INTO t VALUES (), (), ()", "SELECT ROW_COUNT(), LAST_INSERT_ID()"),
        "3|4"
    );
    for (sql, question) in [
        ("SELECT * FROM t LIMIT 1, 1", "SELECT FOUND_ROWS()"),
        ("SELECT * FROM t LIMIT 2", "SET @a = 1; SELECT FOUND_ROWS()"),
        ("DELETE FROM t WHERE id = 7", "SELECT changed()"),
        ("DELETE FROM t WHERE id = 6", "SET @n = ROW_COUNT()"),
        ("SELECT CAST('own' AS SIGNED)", "GET DIAGNOSTICS @n = NUMBER"),
    ] {
        assert!(ask_after(&mut client, sql, question).contains("no longer has"), "{question}");
    }
    client.sql("SHOW CREATE TABLE t");
    assert!(client.error("SELECT FOUND_ROWS()").1.contains("no longer has"));
    // The client has shown what it reads, so it now keeps its backend for that.
    client.sql("INSERT INTO t VALUES (), ()");
    assert_eq!(client.sql("SELECT ROW_COUNT() + LAST_INSERT_ID()"), "9");

    let mut binary = pooler.mysql();
    let question = binary.prepare("SELECT ROW_COUNT()").unwrap();
    binary.sql("DELETE FROM t WHERE id < 4");
    stranger.sql("SELECT 1");
    assert_eq!(binary.run(COM_STMT_EXECUTE, execute(question, false, &[])).rows, [[0, 0, 3, 0, 0, 0, 0, 0, 0, 0]]);
}

#[test]
fn a_newcomer_finds_nothing_of_a_stranger() {
    let server = Mysql::start();
    server.sql("CREATE TABLE shop.t AS SELECT 1 n UNION SELECT 2 UNION SELECT 3");
    let pooler = server.pooler("max_size = 1");
    let (mut client, padding) = (pooler.mysql(), " ".repeat(20_000));
    for (script, expected) in [
        (&["SHOW WARNINGS"][..], ""),
        (&["DO 1", "GET DIAGNOSTICS @n = NUMBER", "SELECT @n"], "0"),
        (&["DO 1; SHOW WARNINGS"], ""),
        (&[&format!("{padding} SHOW WARNINGS")], ""),
        (&["DO 1; SELECT FOUND_ROWS()"], "1"),
        (&["SHOW WARNINGS", "SELECT FOUND_ROWS()"], "0"),
    ] {
        client.sql("SELECT CAST('private' AS SIGNED) FROM t");
        let mut newcomer = pooler.mysql();
        let last = script.iter().map(|sql| newcomer.sql(sql)).collect::<Vec<_>>().pop().unwrap();
        assert_eq!(last, expected, "{}", script[0].trim());
    }
    if is_mariadb() {
        let mut stranger = pooler.mysql();
        server.sql("USE shop; CREATE SEQUENCE s; CREATE SEQUENCE r; CREATE TABLE u (id INT DEFAULT NEXT VALUE FOR s)");
        assert_eq!(client.sql("BEGIN; INSERT INTO u VALUES ()"), "");
        assert_eq!(client.sql("SELECT PREVIOUS VALUE FOR s; COMMIT"), "1");
        assert_eq!([stranger.sql("SELECT NEXTVAL(r)"), stranger.sql("SELECT LASTVAL(r)")], ["1", "1"]);
        assert!(stranger.error("SELECT LASTVAL(s)").1.contains("no longer has"));
        stranger.sql("SELECT NEXT VALUE FOR s");
        pooler.wait_until_released();
    }
}

#[test]
fn a_count_and_an_unread_insert_id_are_answered_together_after_a_probe() {
    let server = Mysql::start();
    let pooler = server.pooler("");
    let mut client = pooler.mysql();
    client.sql("CREATE TEMPORARY TABLE t (id INT AUTO_INCREMENT PRIMARY KEY); INSERT INTO t VALUES (), ()");
    pooler.wait_for_metric("pinned_connections", &["temp"], 1);
    assert_eq!(client.sql("SELECT ROW_COUNT(), LAST_INSERT_ID()"), "2|1");
}
