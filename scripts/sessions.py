"""Measures a large catalog and many listeners, and prints that table of docs/performance.md."""

import argparse
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psycopg
from contenders import Contenders, Proxy, Setup
from servers import scratch_folder, start_postgres

OBJECTS = 50_000
LISTENERS = 5_000
POLL_SECONDS = 4
MAKE = """DO $$ BEGIN FOR n IN {first}..{last} LOOP
    EXECUTE format('CREATE TABLE t%s (id int PRIMARY KEY, at date DEFAULT now())', n);
    EXECUTE format('CREATE FUNCTION f%s(a int) RETURNS int LANGUAGE plpgsql
        AS ''BEGIN UPDATE t%s SET at = now() WHERE id = a; RETURN a; END''', n, n);
END LOOP; END $$"""
ENTER = "CREATE FUNCTION enter(t text) RETURNS text RETURN set_config('app.tenant', t, false)"

Connection = psycopg.Connection[tuple[object, ...]]
Figures = Iterator[tuple[str, str]]


def connect(cleanup: ExitStack, proxy: Proxy, database: str = "db0") -> Connection:
    url = f"postgres://postgres@127.0.0.1:{proxy.port}/{database}"
    return cleanup.enter_context(psycopg.connect(url, autocommit=True))


def milliseconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def usual(client: Connection, sql: bytes, pause: float = 0) -> str:
    times = []
    for _ in range(50 if pause else 2000):
        time.sleep(pause)
        times.append(milliseconds(lambda: client.execute(sql)))
    return f"{median(times):.2f} ms"


def server_milliseconds(server: Connection) -> float:
    """Returns the CPU time that the backends of the other clients have used."""
    others = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    return sum(Proxy(int(str(pid)), 0).cpu_seconds() for (pid,) in server.execute(others.encode())) * 1000


def catalog(cleanup: ExitStack, server: Connection, proxy: Proxy) -> Figures:
    client, console = connect(cleanup, proxy), connect(cleanup, proxy, "leasepool")
    before, began = proxy.resident_kib(), time.monotonic()
    times = [milliseconds(lambda: client.execute("SELECT 1"))]
    while any(kind == "all" for _, kind, *_ in console.execute("SHOW ROUTINES")):
        times.append(milliseconds(lambda: client.execute("SELECT 1")))
    yield "First read of 50,000 functions and 50,000 tables", f"{time.monotonic() - began:.1f} s"
    yield "The first query, and the slowest other during that read", f"{times[0]:.0f} ms and {max(times[1:]):.0f} ms"
    yield "Memory for that catalog", f"{(proxy.resident_kib() - before) / 1024:.0f} MiB"
    polls = []
    for _ in range(12):
        before_poll = server_milliseconds(server)
        client.execute("SELECT 1")
        time.sleep(POLL_SECONDS + 0.1)
        polls.append(server_milliseconds(server) - before_poll)
    yield "The server's CPU time for one poll", f"{median(polls):.1f} ms"
    yield "A query that reaches no suspect", usual(client, b"SELECT 1")
    yield "A query that calls a function that sets a setting", usual(client, b"SELECT enter('a')")
    yield "`CREATE TABLE`", f"{milliseconds(lambda: client.execute('CREATE TABLE one_more ()')):.0f} ms"


def listeners(cleanup: ExitStack, server: Connection, proxy: Proxy) -> Figures:
    clients = [connect(cleanup, proxy) for _ in range(LISTENERS)]
    for client in clients:
        client.execute("LISTEN news")
    yield "A listener's occasional query", usual(clients[0], b"SELECT 1", pause=0.06)
    before = proxy.cpu_seconds()
    for _ in range(20):
        server.execute("NOTIFY news")
        for client in clients:
            list(client.notifies(timeout=10, stop_after=1))
    yield "leasepool's CPU time to notify 5,000 listeners", f"{(proxy.cpu_seconds() - before) * 1000 / 20:.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of the release build")
    binaries = parser.parse_args().binaries.resolve()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as cleanup:
        folder = scratch_folder(cleanup)
        port, superuser = start_postgres(cleanup, folder, "trust")
        server = cleanup.enter_context(psycopg.connect(superuser, autocommit=True))
        for first in range(0, OBJECTS, 500):
            server.execute(MAKE.format(first=first, last=first + 499).encode())
        server.execute(ENTER)
        server.execute("VACUUM ANALYZE pg_class, pg_proc, pg_depend, pg_attrdef, pg_index, pg_constraint, pg_type")
        proxy = Contenders(folder, binaries, port).leasepool(cleanup, Setup())
        print("| Measurement | Result |\n|---|---|")
        for measure in (catalog, listeners):
            for name, figure in measure(cleanup, server, proxy):
                print(f"| {name} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
