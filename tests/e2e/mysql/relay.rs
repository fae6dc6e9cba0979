//! The relay gives each client the packets that a direct connection would, whatever its capabilities.

use std::io::Write;

use crate::support::{
    mysql::{Mysql, is_mariadb},
    mysql_wire::{Command::*, *},
};

const SCHEMA: &str = "DROP DATABASE shop; CREATE DATABASE shop; USE shop; \
    CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, n INT, b LONGBLOB); INSERT INTO t (n) VALUES (1), (2), (3); \
    CREATE DEFINER = app PROCEDURE two() BEGIN SELECT 1 a; SELECT 2 b, 3 c; END; \
    CREATE DEFINER = app PROCEDURE answer(OUT n BIGINT) BEGIN SELECT 'first'; SET n = 42; END";
/// The flags of an EOF before rows that clients act on.
const EARLY_FLAGS: u16 = CURSOR_EXISTS | OUT_PARAMETERS;

/// Plays one client's script, and notes each reply. `between` runs wherever a pooler may give the backend away.
struct Play<'a> {
    client: Client,
    between: &'a mut dyn FnMut(),
    notes: Vec<String>,
}

impl Play<'_> {
    fn run(&mut self, command: Command, argument: impl AsRef<[u8]>) -> Reply {
        let reply = self.client.run(command, &argument);
        let mut packets = reply.packets.clone();
        for eof in &reply.early_eofs {
            packets[*eof] =
                (u16::from_le_bytes([packets[*eof][3], packets[*eof][4]]) & EARLY_FLAGS).to_le_bytes().into();
        }
        match &reply.error {
            Some(error) => *packets.last_mut().unwrap() = error.0.to_string().into(),
            None if command == COM_STMT_PREPARE => packets[0][1..5].fill(0),
            None => {}
        }
        let label = if matches!(command, COM_QUERY | COM_STMT_PREPARE) { argument.as_ref() } else { b"" };
        let shown: Vec<_> = packets.iter().map(|packet| packet.escape_ascii().to_string()).collect();
        self.notes.push(format!("{command:?} {}: {}", label.escape_ascii(), shown.join("  ")));
        reply
    }

    fn sql(&mut self, sql: &str) {
        self.run(COM_QUERY, sql);
    }

    fn prepare(&mut self, sql: &str) -> u32 {
        let id = u32::from_le_bytes(self.run(COM_STMT_PREPARE, sql).packets[0][1..5].try_into().unwrap());
        (self.between)();
        id
    }

    fn text_protocol(&mut self) {
        for sql in [
            "SELECT 1 WHERE FALSE",
            "SELECT NULL, '', x'fe', x'ff', x'00'",
            "UPDATE t SET n = 1 WHERE id = 1",
            "INSERT INTO t (n) VALUES (4); SELECT n FROM t; SELECT * FROM missing; DO 1",
            "SELECT (SELECT n FROM t u WHERE u.id <= t.id) FROM t ORDER BY id",
            "CALL two()",
            "SELECT CAST('x' AS SIGNED)",
            "SET time_zone = '+02:00'",
            "SET NAMES latin1",
            "SELECT @@time_zone, @@sql_mode, 'é'",
            "DO 1; LOAD DATA LOCAL INFILE 'any' INTO TABLE t (n)",
            "SELECT COUNT(*), LAST_INSERT_ID() FROM t",
        ] {
            self.sql(sql);
            (self.between)();
        }
        for sql in ["BEGIN", "INSERT INTO t (id) VALUES (1)", "SHOW WARNINGS", "SELECT id FROM t WHERE id = 1"] {
            self.sql(sql);
        }
        self.run(COM_PING, "");
        self.sql("ROLLBACK");
        for (command, argument) in
            [(COM_PING, ""), (COM_FIELD_LIST, "t\0"), (COM_INIT_DB, "other"), (COM_INIT_DB, "mysql")]
        {
            self.run(command, argument);
            (self.between)();
        }
        for option in [1, 0] {
            // MySQL would repeat the last statement's count of warnings in the next reply.
            self.sql("USE shop");
            self.run(COM_SET_OPTION, [option, 0]);
            self.sql("SELECT 1; SELECT 2");
        }
    }

    fn binary_protocol(&mut self) {
        let add = self.prepare("SELECT ? + ? AS sum");
        for (values, has_types) in [([1, 2], true), ([3, 4], false)] {
            self.run(COM_STMT_EXECUTE, execute(add, false, &numbers(&values, has_types)));
            (self.between)();
        }
        self.run(COM_STMT_PREPARE, "SELECT * FROM missing");
        let (rows, fetch) = (self.prepare("SELECT id FROM t WHERE id <= 3 ORDER BY id"), |id: u32| {
            [id, 2].map(u32::to_le_bytes).concat()
        });
        let twin = self.prepare("SELECT id FROM t WHERE id <= 3 ORDER BY id");
        for id in [rows, twin] {
            self.run(COM_STMT_EXECUTE, execute(id, true, &[]));
        }
        for id in [rows, twin, rows, rows] {
            self.run(COM_STMT_FETCH, fetch(id));
        }
        self.run(COM_STMT_RESET, twin.to_le_bytes());
        (self.between)();
        self.run(COM_STMT_FETCH, fetch(twin));
        let insert = self.prepare("INSERT INTO t (b) VALUES (?)");
        for piece in ["long ", "data"] {
            self.client.send(COM_STMT_SEND_LONG_DATA, [&insert.to_le_bytes()[..], &[0, 0], piece.as_bytes()].concat());
        }
        self.run(COM_STMT_EXECUTE, execute(insert, false, &[0, 1, 0xFC, 0]));
        (self.between)();
        self.sql("SELECT b FROM t WHERE id = LAST_INSERT_ID()");
        let call = self.prepare("CALL answer(?)");
        self.run(COM_STMT_EXECUTE, execute(call, false, &numbers(&[0], true)));
        self.client.send(COM_STMT_CLOSE, add.to_le_bytes());
        self.run(COM_STMT_EXECUTE, execute(add, false, &numbers(&[1, 2], true)));
        self.run(COM_RESET_CONNECTION, "");
        (self.between)();
        self.sql("SELECT @@time_zone, @@character_set_client, LAST_INSERT_ID(), DATABASE()");
        self.run(COM_STMT_EXECUTE, execute(call, false, &numbers(&[0], true)));
    }
}

#[test]
fn every_reply_is_that_of_a_direct_connection() {
    let server = Mysql::start();
    let poolers = ["max_size = 1", "mode = 'session'"].map(|keys| server.pooler(keys));
    let (usual, eof, track) =
        (Login::APP.flags | Flags::CLIENT_LOCAL_FILES, Flags::CLIENT_DEPRECATE_EOF, Flags::CLIENT_SESSION_TRACK);
    let unusual =
        Flags::CLIENT_FOUND_ROWS | Flags::CLIENT_IGNORE_SPACE | Flags::CLIENT_LOCAL_FILES | Flags::CLIENT_MULTI_RESULTS;
    for flags in [usual, usual | eof, usual | track, usual | eof | track, unusual, unusual | eof] {
        let login = Login { flags, ..Login::APP };
        let play = |connect: &dyn Fn() -> Client, between: &mut dyn FnMut()| {
            server.sql(SCHEMA);
            let mut play = Play { client: connect(), between, notes: Vec::new() };
            play.client.file = b"7\n".repeat(6000);
            play.text_protocol();
            play.binary_protocol();
            play.notes
        };
        let expected = play(&|| server.direct(login), &mut || {});
        // The stranger's flags have the only backend replaced, so the client finds nothing of its own there.
        let mut stranger = poolers[0]
            .try_mysql(Login { flags: usual ^ Flags::CLIENT_PS_MULTI_RESULTS, collation: 8, ..Login::APP })
            .unwrap();
        let mut visit =
            || assert_eq!(stranger.sql("SELECT @@time_zone, LAST_INSERT_ID(), DATABASE()"), "SYSTEM|0|shop");
        let shared = play(&|| poolers[0].try_mysql(login).unwrap(), &mut visit);
        let in_session = play(&|| poolers[1].try_mysql(login).unwrap(), &mut || {});
        for (index, expected) in expected.iter().enumerate() {
            assert_eq!(&shared[index], expected, "{flags:?}");
            assert_eq!(&in_session[index], expected, "session mode, {flags:?}");
        }
    }
}

#[test]
fn messages_of_sixteen_megabytes_and_more_are_streamed() {
    let server = Mysql::start();
    let pooler = server.pooler("");
    let mut client = pooler.mysql();
    let id = client.prepare("SELECT LENGTH(?)").unwrap();
    let length_of = |client: &mut Client, size: usize, types: &[u8]| {
        let parameters = [&[0], types, &[0xFE], &(size as u64).to_le_bytes(), &vec![b'x'; size]].concat();
        let row = client.run(COM_STMT_EXECUTE, execute(id, false, &parameters)).rows.remove(0);
        assert_eq!(u32::from_le_bytes(row[2..6].try_into().unwrap()) as usize, size);
    };
    length_of(&mut client, 1, &[1, 0xFC, 0]);
    // With the two bytes of types that leasepool puts in, these end just before, at and just after a packet's end.
    for size in [MAX_PAYLOAD - 24, MAX_PAYLOAD - 23, MAX_PAYLOAD - 22, MAX_PAYLOAD - 21, 2 * MAX_PAYLOAD] {
        length_of(&mut client, size, &[0]);
    }
    for size in [MAX_PAYLOAD - 5, MAX_PAYLOAD - 4, MAX_PAYLOAD + 9] {
        let rows = client.run(COM_QUERY, format!("SELECT REPEAT('x', {size})")).rows;
        assert_eq!(rows[0].len(), size + if size > MAX_PAYLOAD { 9 } else { 4 });
    }
    let size = MAX_PAYLOAD - "xSELECT LENGTH('') n".len();
    assert_eq!(client.sql(&format!("SELECT LENGTH('{}') n", "y".repeat(size))), size.to_string());
    assert!(pooler.peak_memory() < 48, "a message was buffered");
}

#[test]
fn commands_that_are_sent_at_once_are_answered_in_order() {
    let server = Mysql::start();
    let pooler = server.pooler("max_size = 1");
    let mut client = pooler.mysql();
    for number in 0..200 {
        client.send(COM_QUERY, format!("SELECT {number}"));
        client.send(COM_PING, "");
        client.send(COM_QUERY, "SELECT nonsense");
    }
    client.send(COM_QUIT, "");
    for number in 0..200 {
        let replies = [(); 3].map(|()| client.next_reply().text().map_err(|error| error.0));
        assert_eq!(replies, [Ok(number.to_string()), Ok(String::new()), Err(1054)]);
    }

    let mut client = pooler.mysql();
    server.sql("CREATE TABLE shop.t (n INT)");
    assert_eq!(client.error("LOAD DATA LOCAL INFILE '/etc/hostname' INTO TABLE t").0, 1148);
    assert!(client.run(COM_STATISTICS, "").packets[0].starts_with(b"Uptime"));
    let id = client.prepare("SELECT 5").unwrap();
    let last = client.run(COM_STMT_EXECUTE, execute(u32::MAX, false, &[]));
    assert!(!is_mariadb() || last == client.run(COM_STMT_EXECUTE, execute(id, false, &[])));
}

#[test]
fn bad_input_gets_an_error_and_costs_no_slot() {
    let server = Mysql::start_with(&["--max-allowed-packet=1M"]);
    let pooler = server.pooler("max_size = 1\n[listen]\nlogin_timeout = '3s'\nstall_timeout = '2s'");
    let mut client = pooler.mysql();
    let id = client.prepare("SELECT ?").unwrap();
    for (command, argument, number) in [
        (COM_BINLOG_DUMP, vec![0; 20], 1047),
        (COM_SET_OPTION, vec![9, 0], 1047),
        (COM_STMT_EXECUTE, vec![1], 1210),
        (COM_STMT_EXECUTE, execute(id, false, &[0, 1, 8]), 1210),
        (COM_STMT_EXECUTE, execute(id, false, &numbers(&[1], false)), 1210),
        (COM_STMT_EXECUTE, execute(id + 1, false, &vec![0; 100_000]), 1243),
    ] {
        assert_eq!(client.run(command, argument).error.unwrap().0, number);
    }
    client.socket.write_all(&[1, 0, 0, 7, 14]).unwrap();
    assert_eq!(client.next_reply().error.unwrap().0, 1156);

    let mut stalled = pooler.mysql();
    stalled.socket.write_all(&[&[0, 0, 1, 0, 3][..], &[b' '; 20_000]].concat()).unwrap();
    assert!(stalled.next_reply().error.unwrap().1.contains("stall_timeout"));
    let too_large = pooler.mysql().error(&format!("SELECT '{}'", "x".repeat(2 << 20)));
    assert!([1153, 1158].contains(&too_large.0), "{too_large:?}");

    for (bytes, expected) in
        [(&b"GET / HTTP/1.1\r\n\r\n"[..], "no MySQL login"), (&[2, 0, 0, 1, 0, 0], "cut short"), (&[], "login_timeout")]
    {
        let mut socket = std::net::TcpStream::connect(("127.0.0.1", pooler.mysql_port())).unwrap();
        socket.write_all(bytes).unwrap();
        let answer = std::io::Read::bytes(std::io::BufReader::new(socket)).map(Result::unwrap).collect::<Vec<_>>();
        assert!(answer.escape_ascii().to_string().contains(expected), "{}", answer.escape_ascii());
    }
    assert_eq!(pooler.mysql().sql("SELECT 1"), "1");
    pooler.wait_for_metric("pool_connections", &["idle"], 1);
}
