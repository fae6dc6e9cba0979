"""Runs the loads from which a profile-guided build learns. What they never reach is compiled for size."""

import argparse
from contextlib import ExitStack
from pathlib import Path

import bench_mysql
from bench import READ_ONLY, RIVALRIES, TRANSACTION, Bench, Load
from contenders import Contenders, Setup
from servers import scratch_folder, start_postgres

SECONDS = 2
POSTGRES_LOADS = [
    *RIVALRIES.values(),
    *((Setup(), Load(16, TRANSACTION, protocol)) for protocol in ("simple", "extended", "prepared")),
    (Setup(workers=2), Load(64)),
    (Setup(isolation="strict"), Load(16)),
    (Setup(audit="transactions"), Load(16)),
    (Setup(replica=True), Load(16, READ_ONLY + TRANSACTION + READ_ONLY)),
    (Setup(replica=True), Load(16, READ_ONLY, "prepared")),
]
MYSQL_LOADS = [*bench_mysql.WORKLOADS.values(), ["oltp_read_write", "--threads=8", bench_mysql.TEXT]]


def train_on_postgres(options: argparse.Namespace) -> None:
    with ExitStack() as cleanup:
        folder = scratch_folder(cleanup)
        port, _ = start_postgres(cleanup, folder, "trust")
        contenders = Contenders(folder, options.binaries.resolve(), port)
        for setup, load in POSTGRES_LOADS:
            with ExitStack() as process:
                Bench(folder, contenders, options).run(contenders.leasepool(process, setup), load, SECONDS)


def train_on_mysql(options: argparse.Namespace) -> None:
    with ExitStack() as cleanup:
        folder = scratch_folder(cleanup)
        port = bench_mysql.start_server(cleanup, folder, "mysql")
        proxy = bench_mysql.start_leasepool(cleanup, Contenders(folder, options.binaries.resolve(), port))
        for load in MYSQL_LOADS:
            bench_mysql.measure(proxy, load, SECONDS)
        with ExitStack() as clients:
            bench_mysql.hold_idle_clients(clients, proxy, 500)


def try_servers() -> None:
    with ExitStack() as cleanup:
        folder = scratch_folder(cleanup)
        start_postgres(cleanup, folder, "trust")
        bench_mysql.start_server(cleanup, folder, "mysql")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, nargs="?", help="the instrumented build's folder; omit it to try the servers")
    options = parser.parse_args()
    if not options.binaries:
        return try_servers()
    print("Training on PostgreSQL and MySQL for about a minute.", flush=True)
    train_on_postgres(options)
    train_on_mysql(options)


if __name__ == "__main__":
    main()
