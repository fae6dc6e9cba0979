"""Measures leasepool beside a bare relay on MySQL or MariaDB, and prints that table of docs/performance.md."""

import argparse
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import pymysql
from contenders import MOST_CLIENTS, POOL_SIZE, Contenders, Proxy
from servers import ENVIRONMENT, free_port, scratch_folder, start_mysql

SETUP = "CREATE DATABASE bench; CREATE USER bench; GRANT ALL ON bench.* TO bench;"
TEXT, PREPARED = "--db-ps-mode=disable", "--db-ps-mode=auto"
WORKLOADS = {
    "1 client": ["oltp_point_select", "--threads=1", TEXT],
    "8 clients": ["oltp_point_select", "--threads=8", TEXT],
    "64 clients": ["oltp_point_select", "--threads=64", TEXT],
    "64 clients, prepared": ["oltp_point_select", "--threads=64", PREPARED],
    "8 clients, read and write": ["oltp_read_write", "--threads=8", PREPARED],
}
# sysbench then sends only BEGIN, one statement and COMMIT.
ONE_STATEMENT = ["oltp_read_only", "--point-selects=1", "--range-selects=off", TEXT]
SLOW_LINK = "1 ms link"
IDLE_CLIENTS = 5000


def sysbench(port: int, arguments: list[str]) -> str:
    place = ["--mysql-host=127.0.0.1", f"--mysql-port={port}", "--mysql-user=bench", "--mysql-db=bench"]
    return subprocess.check_output(["sysbench", *place, "--rand-type=uniform", *arguments], env=ENVIRONMENT, text=True)


def start_server(cleanup: ExitStack, folder: Path, product: str) -> int:
    """Starts a server that has sysbench's table, and returns its port."""
    port = start_mysql(cleanup, folder, product, SETUP)
    sysbench(port, ["oltp_read_write", "prepare"])
    return port


def measure(proxy: Proxy, arguments: list[str], seconds: int) -> tuple[float, float]:
    """Returns the proxy's microseconds of CPU for each query, and the queries a second."""
    before = proxy.cpu_seconds()
    count = int(re.findall(r"queries: +(\d+)", sysbench(proxy.port, [*arguments, f"--time={seconds}", "run"]))[0])
    return (proxy.cpu_seconds() - before) / count * 1e6, count / seconds


def start_leasepool(cleanup: ExitStack, contenders: Contenders) -> Proxy:
    port, config = free_port(), contenders.folder / "mysql.toml"
    config.write_text(
        f"[http]\naddress = '127.0.0.1:0'\n[listen]\naddress = '127.0.0.1:0'\nmysql_address = '127.0.0.1:{port}'\n"
        f"max_clients = {MOST_CLIENTS}\n[pools.bench]\nmax_size = {POOL_SIZE}\n"
        f"url = 'mysql://bench@127.0.0.1:{contenders.server_port}/bench?ssl-mode=DISABLED'"
    )
    return contenders.launch(cleanup, port, [contenders.binaries / "leasepool", "run", "--config", config])


def hold_idle_clients(cleanup: ExitStack, proxy: Proxy, count: int) -> None:
    for _ in range(count):
        client = pymysql.connect(host="127.0.0.1", port=proxy.port, database="bench", ssl_disabled=True)
        cleanup.enter_context(client).query("SELECT 1")


def kib_for_each_idle_client(proxy: Proxy) -> float:
    with ExitStack() as cleanup:
        before = proxy.resident_kib()
        hold_idle_clients(cleanup, proxy, IDLE_CLIENTS)
        return (proxy.resident_kib() - before) / IDLE_CLIENTS


def over_slow_link(cleanup: ExitStack, contenders: Contenders, options: argparse.Namespace) -> None:
    link, remote = contenders.behind_slow_link(cleanup)
    proxies, load = [start_leasepool(cleanup, remote), link], [*ONE_STATEMENT, "--threads=1"]
    rounds = [[measure(proxy, load, options.seconds)[1] for proxy in proxies] for _ in range(options.rounds)]
    ratio = median(direct / ours for ours, direct in rounds)
    print(f"\nOver a {SLOW_LINK}, BEGIN, a query and COMMIT take {ratio:.2f} of the time of a direct connection.")


def run(options: argparse.Namespace) -> None:
    chosen = [name for name in [*WORKLOADS, SLOW_LINK] if re.search(options.only, f"MySQL {name}")]
    if not chosen:
        return
    if not shutil.which("sysbench"):
        sys.exit("sysbench is not on the PATH: install Debian's package")
    with ExitStack() as cleanup:
        folder = scratch_folder(cleanup)
        port = start_server(cleanup, folder, options.mysql_server)
        contenders = Contenders(folder, options.binaries.resolve(), port)
        proxies = [start_leasepool(cleanup, contenders), contenders.bare_relay(cleanup)]
        print(f"\n| On {options.mysql_server} | CPU ratio to a bare relay | CPU, µs | Queries a second |\n|---|---|---|---|")
        for name in filter(WORKLOADS.__contains__, chosen):
            rounds = []
            for number in range(options.rounds):
                order = proxies[::-1] if number % 2 else proxies
                results = {proxy: measure(proxy, WORKLOADS[name], options.seconds) for proxy in order}
                rounds.append([results[proxy] for proxy in proxies])
            ratio = median(ours[0] / bare[0] for ours, bare in rounds)
            cpu, rate = ([median(results[side][field] for results in rounds) for side in (0, 1)] for field in (0, 1))
            print(f"| {name} | {ratio:.2f} | {cpu[0]:.1f} / {cpu[1]:.1f} | {rate[0]:,.0f} / {rate[1]:,.0f} |", flush=True)
        if SLOW_LINK in chosen:
            over_slow_link(cleanup, contenders, options)
        print(f"\nEach of {IDLE_CLIENTS:,} idle clients takes {kib_for_each_idle_client(proxies[0]):.2f} KiB.")
