"""Measures leasepool beside PgBouncer and a bare relay, and prints the tables of docs/performance.md."""

import argparse
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import bench_mysql
import psycopg
from contenders import MOST_CLIENTS, PASSWORD, Contenders, Proxy, Setup
from servers import ENVIRONMENT, TOOLS, scratch_folder, start, start_postgres

SMALL = "\\set n random(1, 100000)\nselect :n;\n"
LARGE = "select repeat('x', 1000) from generate_series(1, 1000);\n"
# PgBouncer follows application_name too, so both do the same work for the client.
OWN_SETTINGS = "\\if :fresh\nset application_name = 'client :client_id';\n\\set fresh 0\n\\endif\n" + SMALL
TRANSACTION = "\\set n random(1, 100000)\nbegin;\nselect :n;\ncommit;\n"
READ_ONLY = TRANSACTION.replace("begin", "begin read only")
BULK = "COPY (SELECT repeat('x', 999) FROM generate_series(1, 1000) a, generate_series(1, {megabytes}) b) TO STDOUT"


@dataclass(frozen=True)
class Load:
    clients: int
    script: str = SMALL
    protocol: str = "simple"
    reconnects: bool = False
    tls: bool = False
    database: str = "db0"


@dataclass(frozen=True)
class Result:
    per_second: float
    p99_ms: float
    cpu_us: float


Entry = tuple[Proxy, Load]
RIVALRIES = {
    "1 client": (Setup(), Load(1)),
    "8 clients": (Setup(), Load(8)),
    "64 clients": (Setup(), Load(64)),
    "64 clients, extended": (Setup(), Load(64, protocol="extended")),
    "64 clients, prepared": (Setup(), Load(64, protocol="prepared")),
    "1,000 rows of 1 kB": (Setup(), Load(8, LARGE)),
    "A connection for each transaction": (Setup(), Load(8, reconnects=True)),
    "The same, with SCRAM": (Setup(scram=True), Load(8, reconnects=True)),
    "64 clients, TLS": (Setup(tls=True), Load(64, tls=True)),
    "64 clients, differing settings": (Setup(), Load(64, OWN_SETTINGS)),
}
OVER_SLOW_LINK = {
    "1 ms link, 1 client": Load(1, TRANSACTION),
    "1 ms link, 1 client, extended": Load(1, TRANSACTION, "extended"),
    "1 ms link, 64 clients": Load(64, TRANSACTION),
}
COUNTED = {
    "Instructions, a query": Load(8),
    "Instructions, extended": Load(8, protocol="extended"),
    "Instructions, with a connection": Load(8, reconnects=True),
}
# Each value is a load and the two sides to compare. A side is a set-up and a number of idle clients.
SCALINGS = {
    "2 workers against 1": (Load(64), (Setup(workers=2), 0), (Setup(), 0)),
    "10,000 clients against 1,000": (Load(64), (Setup(), 10000 - 64), (Setup(), 1000 - 64)),
    "100 pools against 10": (Load(64), (Setup(pools=100), 0), (Setup(pools=10), 0)),
    "Strict isolation against the default": (Load(64), (Setup(isolation="strict"), 0), (Setup(), 0)),
    "The primary beside a replica against none": (Load(64, TRANSACTION), (Setup(replica=True), 0), (Setup(), 0)),
    "Reads on a replica against none": (Load(64, READ_ONLY), (Setup(replica=True), 0), (Setup(), 0)),
    "The audit trail against none": (Load(64), (Setup(audit="default"), 0), (Setup(), 0)),
    "The audit trail with transactions": (Load(64), (Setup(audit="transactions"), 0), (Setup(), 0)),
    "The audit trail, reconnecting": (Load(8, reconnects=True), (Setup(audit="default"), 0), (Setup(), 0)),
}


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


class Bench:
    def __init__(self, folder: Path, contenders: Contenders, options: argparse.Namespace) -> None:
        self.folder, self.contenders, self.options = folder, contenders, options

    def run(self, proxy: Proxy, load: Load, seconds: int) -> Result:
        (self.folder / "script.sql").write_text(load.script)
        command = [str(TOOLS / "pgbench"), "-n", "-fscript.sql", "-Dfresh=1", "-l", "--log-prefix=latency"]
        command += [f"-c{load.clients}", f"-T{seconds}", f"-M{load.protocol}", *(["-C"] if load.reconnects else [])]
        command += [self.url(proxy, load)]
        before = proxy.cpu_seconds()
        done = subprocess.run(command, cwd=self.folder, env=ENVIRONMENT, capture_output=True, text=True)
        cpu = proxy.cpu_seconds() - before
        if done.returncode:
            sys.exit(f"pgbench failed:\n{done.stderr}")
        (log,) = self.folder.glob("latency.*")
        latencies = sorted(int(line.split()[2]) for line in log.read_text().splitlines())
        log.unlink()
        count = len(latencies)
        return Result(count / seconds, latencies[count * 99 // 100] / 1000, cpu / count * 1e6)

    def url(self, proxy: Proxy, load: Load) -> str:
        sslmode = "require" if load.tls else "disable"
        return f"postgres://postgres:{PASSWORD}@127.0.0.1:{proxy.port}/{load.database}?sslmode={sslmode}"

    def take_turns(self, entries: list[Entry]) -> list[list[Result]]:
        """Returns the entries' results in each round."""
        for proxy, load in entries:
            self.run(proxy, load, 1)
        rounds = []
        for number in range(self.options.rounds):
            order = entries[::-1] if number % 2 else entries
            results = {entry: self.run(*entry, self.options.seconds) for entry in order}
            rounds.append([results[entry] for entry in entries])
        return rounds

    def compare(self, entries: list[Entry]) -> tuple[list[Result], float]:
        """Returns each entry's medians, and the median ratio of the first entry's CPU to the second's in a round."""
        rounds = self.take_turns(entries)
        medians = [Result(*map(median, zip(*(vars(one).values() for one in runs)))) for runs in zip(*rounds)]
        return medians, median(results[0].cpu_us / results[1].cpu_us for results in rounds)

    def chosen(self, *names: str) -> Iterator[str]:
        return (name for name in names if re.search(self.options.only, name))

    def against_pgbouncer(self) -> None:
        heading("Workload", "CPU ratio", "CPU, µs", "Transactions a second", "p99, ms")
        for name in self.chosen(*RIVALRIES):
            setup, load = RIVALRIES[name]
            with ExitStack() as cleanup:
                unprepared = replace(load, protocol=load.protocol.replace("prepared", "extended"))
                entries = [(self.contenders.leasepool(cleanup, setup), load)]
                entries += [(self.contenders.pgbouncer(cleanup, setup), unprepared)]
                if setup == Setup() and not load.reconnects and load.script != OWN_SETTINGS:
                    entries += [(self.contenders.bare_relay(cleanup), replace(load, database="postgres"))]
                results, ratio = self.compare(entries)
            cells = [(f"{one.cpu_us:,.1f}", f"{one.per_second:,.0f}", f"{one.p99_ms:.2f}") for one in results]
            row(name, f"{ratio:.2f}", *(" / ".join(column) for column in zip(*cells)))

    def over_slow_link(self) -> None:
        heading("BEGIN, a query and COMMIT", "Time against direct", "Rate against PgBouncer", "Transactions a second")
        for name in self.chosen(*OVER_SLOW_LINK):
            load = OVER_SLOW_LINK[name]
            with ExitStack() as cleanup:
                link, remote = self.contenders.behind_slow_link(cleanup)
                entries = [(remote.leasepool(cleanup, Setup()), load), (remote.pgbouncer(cleanup, Setup()), load)]
                # A direct client has a backend of its own, so many of them would be no fair match for a pool.
                entries += [(link, replace(load, database="postgres"))] if load.clients == 1 else []
                rates = [[result.per_second for result in results] for results in self.take_turns(entries)]
            time_ratio = f"{median(rate[2] / rate[0] for rate in rates):.2f}" if load.clients == 1 else ""
            rate_ratio = f"{median(rate[0] / rate[1] for rate in rates):.2f}"
            row(name, time_ratio, rate_ratio, " / ".join(f"{median(rate):,.0f}" for rate in zip(*rates)))

    def instructions(self) -> None:
        heading("For one transaction", "leasepool", "Bare relay")
        for name in self.chosen(*COUNTED):
            load, counted, cells = COUNTED[name], self.contenders.counted(), []
            with ExitStack() as cleanup:
                entries = [(counted.leasepool(cleanup, Setup()), load)]
                if not load.reconnects:
                    entries += [(counted.bare_relay(cleanup), replace(load, database="postgres"))]
                for proxy, own_load in entries:
                    self.run(proxy, own_load, 1)
                    before = proxy.instructions()
                    count = self.run(proxy, own_load, 3).per_second * 3
                    cells.append(f"{(proxy.instructions() - before) / count:,.0f}")
            row(name, *cells)

    def against_itself(self) -> None:
        heading("64 busy clients", "CPU ratio", "CPU, µs", "Transactions a second")
        for name in self.chosen(*SCALINGS):
            load, *sides = SCALINGS[name]
            with ExitStack() as cleanup:
                entries = [(self.contenders.leasepool(cleanup, setup), load) for setup, _ in sides]
                for (proxy, _), (_, idle) in zip(entries, sides):
                    proxy.hold_idle_clients(cleanup, idle)
                results, ratio = self.compare(entries)
            cells = [(f"{one.cpu_us:,.1f}", f"{one.per_second:,.0f}") for one in results]
            row(name, f"{ratio:.2f}", *(" / ".join(column) for column in zip(*cells)))

    def footprint(self, proxy: Proxy) -> dict[str, str]:
        url, figures = self.url(proxy, Load(1)), {}
        self.run(proxy, Load(8), 1)
        time.sleep(2)
        before = proxy.wakeups()
        time.sleep(10)
        figures["Wake-ups a second, just after a load"] = f"{(proxy.wakeups() - before) / 10:.1f}"
        figures["MiB resident, at rest"] = f"{proxy.resident_kib() / 1024:.1f}"
        figures["Of that, not the program's own files"] = f"{proxy.resident_kib('RssAnon') / 1024:.1f}"
        subprocess.run([TOOLS / "psql", "-Xo/dev/null", url, "-c", BULK.format(megabytes=1000)], check=True)
        figures["After a 1 GB COPY"] = f"{proxy.resident_kib() / 1024:.1f}"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("SELECT %s::text", ["x" * 100_000_000])
            figures["After a 100 MB row, there and back"] = f"{proxy.resident_kib() / 1024:.1f}"
        with ExitStack() as cleanup:
            before = proxy.resident_kib()
            proxy.hold_idle_clients(cleanup, 5000)
            figures["KiB for each of 5,000 idle clients"] = f"{(proxy.resident_kib() - before) / 5000:.2f}"
        with ExitStack() as cleanup:
            bulk = [TOOLS / "psql", "-Xo/dev/null", url, "-c", BULK.format(megabytes=1_000_000)]
            start(cleanup, self.folder / "bulk.log", bulk, signal.SIGINT)
            beside = median(self.run(proxy, Load(4), self.options.seconds).p99_ms for _ in range(self.options.rounds))
            figures["p99 in ms of 4 clients beside a bulk COPY"] = f"{beside:.2f}"
        return figures

    def footprints(self) -> None:
        for _ in self.chosen("Footprint"):
            with ExitStack() as cleanup:
                ours = self.footprint(self.contenders.leasepool(cleanup, Setup()))
                theirs = self.footprint(self.contenders.pgbouncer(cleanup, Setup()))
            heading("Footprint", "leasepool", "PgBouncer")
            for name in ours:
                row(name, ours[name], theirs[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of the release build")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=2, help="of each run")
    parser.add_argument("--only", default="", help="a regular expression for the rows to measure")
    parser.add_argument("--mysql-server", choices=["mysql", "mariadb"], default="mysql", help="for the rows named MySQL")
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < MOST_CLIENTS + 1000:
        sys.exit(f"the hard limit on open files is {most}, and the benchmark needs {MOST_CLIENTS + 1000}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    bench_mysql.run(options)
    if not any(re.search(options.only, name) for name in [*RIVALRIES, *OVER_SLOW_LINK, *COUNTED, *SCALINGS, "Footprint"]):
        return
    if not shutil.which("pgbouncer"):
        sys.exit("pgbouncer is not on the PATH: install Debian's package, which puts it in /usr/sbin")
    if any(re.search(options.only, name) for name in COUNTED) and not shutil.which("valgrind"):
        sys.exit("valgrind is not on the PATH: install Debian's package")
    with ExitStack() as cleanup:
        folder = scratch_folder(cleanup)
        postgres_port, _ = start_postgres(cleanup, folder, "trust", "max_connections=300")
        bench = Bench(folder, Contenders(folder, options.binaries.resolve(), postgres_port), options)
        bench.against_pgbouncer()
        bench.over_slow_link()
        bench.instructions()
        bench.against_itself()
        bench.footprints()


if __name__ == "__main__":
    main()
