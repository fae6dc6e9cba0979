"""Measures a large catalog on MySQL or MariaDB, and prints that table of docs/performance.md."""

import argparse
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import pymysql
from bench_mysql import SETUP, start_leasepool
from contenders import Contenders, Proxy
from servers import scratch_folder, start_mysql
from sessions import POLL_SECONDS, Figures, milliseconds

FUNCTIONS = 5_000
TABLES = 500
# Each body has about 800 bytes and differs from the others. It has strings, so leasepool must ask for its exact text.
STEPS = "IF a = '100' THEN SET a = a - 1; END IF; " * 20


def definitions() -> Iterator[str]:
    for n in range(TABLES):
        yield f"CREATE TABLE t{n} (id INT PRIMARY KEY, at DATE)"
        yield f"CREATE TRIGGER stamp{n} BEFORE INSERT ON t{n} FOR EACH ROW SET NEW.at = CURRENT_DATE"
        yield f"CREATE VIEW v{n} AS SELECT id FROM t{n}"
    for n in range(FUNCTIONS):
        yield f"CREATE FUNCTION f{n}(a INT) RETURNS INT DETERMINISTIC BEGIN {STEPS} RETURN a + {n}; END"
    yield "CREATE FUNCTION enter(a INT) RETURNS INT NO SQL BEGIN SET @tenant = a; RETURN a; END"


def connect(port: int) -> "pymysql.Connection[pymysql.cursors.Cursor]":
    return pymysql.connect(host="127.0.0.1", port=port, user="bench", database="bench", ssl_disabled=True)


def catalog(server_port: int, proxy: Proxy) -> Figures:
    with connect(server_port) as server, connect(proxy.port) as client:
        client.autocommit(True)

        def timed(sql: str = "SELECT f0(1)", pause: float = 0) -> float:
            time.sleep(pause)
            return milliseconds(lambda: client.cursor().execute(sql))

        def after_a_change(number: int) -> float:
            server.query(f"CREATE FUNCTION new{number}() RETURNS INT DETERMINISTIC RETURN 1")
            return timed(pause=POLL_SECONDS + 0.1)

        before = proxy.resident_kib()
        yield "The first call, which waits for the whole catalog", f"{timed():.0f} ms"
        yield "Memory for that catalog", f"{(proxy.resident_kib() - before) / 1024:.0f} MiB"
        yield "A call that waits for a poll", f"{median(timed(pause=POLL_SECONDS + 0.1) for _ in range(5)):.1f} ms"
        yield "The first call after DDL elsewhere", f"{median(map(after_a_change, range(5))):.0f} ms"
        yield "A call of a harmless function", f"{median(timed() for _ in range(2000)):.2f} ms"
        setting = median(timed(f"SELECT enter({n})") for n in range(2000))
        yield "A call of a function that sets a variable", f"{setting:.2f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of the release build")
    parser.add_argument("server", choices=["mysql", "mariadb"])
    options = parser.parse_args()
    with ExitStack() as cleanup:
        folder = scratch_folder(cleanup)
        port = start_mysql(cleanup, folder, options.server, SETUP)
        with connect(port) as server:
            for definition in definitions():
                server.query(definition)
        proxy = start_leasepool(cleanup, Contenders(folder, options.binaries.resolve(), port))
        print(f"| Measurement | On {options.server} |\n|---|---|")
        for name, figure in catalog(port, proxy):
            print(f"| {name} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
