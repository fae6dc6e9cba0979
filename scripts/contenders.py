"""The proxies that the benchmark compares, and what the kernel knows of each."""

import copy
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from servers import ENVIRONMENT, TOOLS, UNPRIVILEGED, free_port, start, start_standby, wait_for

POOL_SIZE = 8
MOST_CLIENTS = 11000
PASSWORD = "benchmark"
# A startup packet for user postgres and database db0.
STARTUP = b"\0\0\0\x24\0\3\0\0user\0postgres\0database\0db0\0\0"
READY = b"Z\0\0\0\5I"


@dataclass(frozen=True)
class Proxy:
    pid: int
    port: int

    def cpu_seconds(self) -> float:
        """Returns the process's user and system time. The clock's id is what clock_getcpuclockid would give."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def instructions(self) -> int:
        """Returns how many instructions all threads have run in user space. The process must be under callgrind."""
        command = ["vgdb", f"--pid={self.pid}", "status", "internal"]
        status = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=30)
        return sum(map(int, re.findall(r"^events-\d+: (\d+)", status, re.M)))

    def resident_kib(self, field: str = "VmRSS") -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0])

    def wakeups(self) -> int:
        threads = "".join(path.read_text() for path in Path(f"/proc/{self.pid}/task").glob("*/status"))
        return sum(map(int, re.findall(r"^voluntary_ctxt_switches:\s*(\d+)", threads, re.M)))

    def hold_idle_clients(self, cleanup: ExitStack, count: int) -> None:
        """Opens clients that each log in, run one query and then stay idle."""
        for _ in range(count):
            client = cleanup.enter_context(socket.create_connection(("127.0.0.1", self.port), timeout=10))
            for request in (STARTUP, b"Q\0\0\0\x0dselect 1\0"):
                client.sendall(request)
                reply = b""
                while not reply.endswith(READY):
                    if not (more := client.recv(4096)):
                        raise ConnectionError(f"an idle client was turned away: {reply!r}")
                    reply += more


@dataclass(frozen=True)
class Setup:
    """Pools are named db0, db1 and so on, and all lead to one database."""

    tls: bool = False
    scram: bool = False
    pools: int = 1
    pool_size: int = POOL_SIZE
    workers: int = 1
    isolation: str = "user"
    budget: int = 0
    # "default" or "transactions" turns the audit trail on.
    audit: str = ""
    replica: bool = False


class Contenders:
    def __init__(self, folder: Path, binaries: Path, server_port: int) -> None:
        self.folder, self.binaries, self.server_port = folder, binaries, server_port
        self.wrapper: list[object] = []
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "server.key"]
        request = ["req", "-x509", "-subj", "/CN=localhost", *key, "-out", "server.crt"]
        subprocess.run([TOOLS / "openssl", *request], cwd=folder, check=True, capture_output=True)
        (folder / "server.key").chmod(0o644)
        (folder / "users.txt").write_text(f'"postgres" "{PASSWORD}"\n')

    def launch(self, cleanup: ExitStack, port: int, command: list[object], **options: object) -> Proxy:
        log = self.folder / f"{Path(str(command[0])).name}-{port}.log"
        pid = start(cleanup, log, self.wrapper + command, signal.SIGTERM, cwd=self.folder, **options)
        wait_for(log, lambda: socket.create_connection(("127.0.0.1", port)).close())
        return Proxy(pid, port)

    def leasepool(self, cleanup: ExitStack, setup: Setup) -> Proxy:
        port, names = free_port(), [f"db{number}" for number in range(setup.pools)]
        lines = ["[http]", "address = '127.0.0.1:0'"]
        lines += ["[listen]", f"address = '127.0.0.1:{port}'", f"max_clients = {MOST_CLIENTS}"]
        if setup.tls:
            lines += ["tls = { cert = 'server.crt', key = 'server.key' }"]
        if setup.scram:
            lines += ["[users.postgres]", f"password = '{PASSWORD}'", f"pools = {names}"]
        if setup.audit:
            lines += ["[audit]", f"file = '{port}.jsonl'", f"transactions = {str(setup.audit != 'default').lower()}"]
        for name in names:
            lines += [f"[pools.{name}]", f"max_size = {setup.pool_size}", f"isolation = '{setup.isolation}'"]
            lines += [f"url = 'postgres://postgres@127.0.0.1:{self.server_port}/postgres'"]
            if setup.budget:
                lines += ["acquire_timeout = '60s'", f"budget = {{ name = 'all', connections = {setup.budget} }}"]
            if setup.replica:
                lines += [f"replicas = {{ url = 'postgres://127.0.0.1:{start_standby(cleanup, self.server_port)}' }}"]
        config = self.folder / f"{port}.toml"
        config.write_text("\n".join(lines))
        command = [self.binaries / "leasepool", "run", "--config", config, "--workers", str(setup.workers)]
        return self.launch(cleanup, port, command)

    def pgbouncer(self, cleanup: ExitStack, setup: Setup) -> Proxy:
        port, target = free_port(), f"host=127.0.0.1 port={self.server_port} dbname=postgres"
        lines = ["[databases]", *(f"db{number} = {target}" for number in range(setup.pools))]
        lines += ["[pgbouncer]", "listen_addr = 127.0.0.1", f"listen_port = {port}", "unix_socket_dir ="]
        lines += ["pool_mode = transaction", f"default_pool_size = {setup.pool_size}"]
        lines += [f"max_client_conn = {MOST_CLIENTS}", "log_connections = 0", "log_disconnections = 0"]
        lines += ["auth_file = users.txt", f"auth_type = {'scram-sha-256' if setup.scram else 'trust'}"]
        if setup.tls:
            lines += ["client_tls_sslmode = allow", "client_tls_cert_file = server.crt"]
            lines += ["client_tls_key_file = server.key"]
        config = self.folder / f"{port}.ini"
        config.write_text("\n".join(lines))
        libraries = {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
        return self.launch(cleanup, port, ["pgbouncer", config], env=ENVIRONMENT | libraries, **UNPRIVILEGED)

    def bare_relay(self, cleanup: ExitStack) -> Proxy:
        return self.forwarder(cleanup, "bare_relay")

    def behind_slow_link(self, cleanup: ExitStack) -> tuple[Proxy, "Contenders"]:
        """Returns a link of 1 ms to the server, and contenders that reach the server through it."""
        link, remote = self.forwarder(cleanup, "slow_link"), copy.copy(self)
        remote.server_port = link.port
        return link, remote

    def forwarder(self, cleanup: ExitStack, name: str) -> Proxy:
        port = free_port()
        addresses = [f"127.0.0.1:{number}" for number in (port, self.server_port)]
        return self.launch(cleanup, port, [self.binaries / "examples" / name, *addresses])

    def counted(self) -> "Contenders":
        """Returns contenders that run under callgrind, for `Proxy.instructions`."""
        counted = copy.copy(self)
        counted.wrapper = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null"]
        return counted
