"""Loads and faults that bring the demo's second pool into each diagnosis."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import psycopg

POOL = "reports"
USUAL_SECONDS = 0.015


class Scenarios:
    NAMES = (
        *("healthy", "burst", "undersized", "leak", "clients_failing", "slow_backend", "lock_wait"),
        *("credentials_failing", "disabled", "paused", "unreachable"),
    )

    def __init__(
        self, url: str, superuser: str, console: str, without_vault_role: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.url, self.superuser, self.console, self.without_vault_role = url, superuser, console, without_vault_role
        self.lock = threading.Lock()
        self.stopped = threading.Event()
        self.threads: list[threading.Thread] = []
        # The pool learns its usual query time from these.
        with self.connect("warm-up") as connection:
            for _ in range(100):
                connection.execute("SELECT pg_sleep(%s)", [USUAL_SECONDS])

    def connect(self, name: str) -> psycopg.Connection:
        return psycopg.connect(self.url, autocommit=True, application_name=name)

    def switch_to(self, name: str) -> None:
        """Stops the running scenario, and starts the one with this name."""
        light: list[Callable[[], None]] = [lambda: self.repeat(USUAL_SECONDS, pause=0.02)] * 8
        workloads: dict[str, list[Callable[[], None]]] = {
            "healthy": light,
            "burst": [self.burst],
            "undersized": [lambda: self.repeat(USUAL_SECONDS)] * 30,
            "slow_backend": [lambda: self.repeat(0.8)] * 30,
            "lock_wait": [self.hold_lock, *[self.wait_for_lock] * 4, *light],
            "leak": [*[self.forget_commit] * 2, *light],
            "clients_failing": [self.end_backends, *light],
            "credentials_failing": [self.break_vault_role, *light],
            "disabled": [lambda: self.command_until_stopped("DISABLE", "ENABLE"), *light],
            "paused": [lambda: self.command_until_stopped("PAUSE", "RESUME"), *light],
            "unreachable": [self.refuse_connections],
        }
        with self.lock:
            self.stopped.set()
            for thread in self.threads:
                thread.join()
            self.stopped.clear()
            chosen = workloads.get(name, [])
            self.threads = [threading.Thread(target=self.run_until_stopped, args=(workload,)) for workload in chosen]
            for thread in self.threads:
                thread.start()

    def run_until_stopped(self, workload: Callable[[], None]) -> None:
        while not self.stopped.wait(0.1):
            # The previous scenario may have left the pool unable to serve.
            with suppress(psycopg.OperationalError):
                workload()

    def repeat(self, seconds: float, pause: float = 0) -> None:
        with self.connect("dashboard") as connection:
            while not self.stopped.wait(pause):
                connection.execute("SELECT pg_sleep(%s)", [seconds])

    def burst(self) -> None:
        connections = [self.connect("cron") for _ in range(120)]
        for connection in connections:
            connection.pgconn.send_query(f"SELECT pg_sleep({USUAL_SECONDS})".encode())
        for connection in connections:
            connection.pgconn.get_result()
            connection.close()
        self.stopped.wait(8)

    def forget_commit(self) -> None:
        with self.connect("nightly-export") as connection:
            connection.execute("BEGIN")
            connection.execute("SELECT count(*) FROM pg_class WHERE relname = 'invoices'")
            self.stopped.wait()

    def hold_lock(self) -> None:
        with self.connect("migration") as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS invoices ()")
            with connection.transaction():
                connection.execute("LOCK invoices")
                while not self.stopped.is_set():
                    connection.execute("SELECT pg_sleep(%s)", [USUAL_SECONDS])

    def wait_for_lock(self) -> None:
        with self.connect("billing") as connection, suppress(psycopg.errors.UndefinedTable):
            connection.execute("SELECT count(*) FROM invoices")

    def end_backends(self) -> None:
        busy = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND wait_event = 'PgSleep' LIMIT 1"
        with psycopg.connect(self.superuser, autocommit=True) as admin:
            while not self.stopped.wait(0.5):
                admin.execute(f"SELECT pg_terminate_backend(({busy}))", [POOL])

    def command(self, name: str) -> None:
        with psycopg.connect(self.console, autocommit=True) as console:
            console.pgconn.exec_(f"{name} {POOL}".encode())

    def command_until_stopped(self, name: str, opposite: str) -> None:
        self.command(name)
        self.stopped.wait()
        self.command(opposite)

    def break_vault_role(self) -> None:
        with self.without_vault_role():
            self.command("ROTATE")
            self.stopped.wait()

    def refuse_connections(self) -> None:
        with psycopg.connect(self.superuser, autocommit=True) as admin:
            admin.execute(f"ALTER DATABASE {POOL} ALLOW_CONNECTIONS false")
            admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [POOL])
            self.stopped.wait()
            admin.execute(f"ALTER DATABASE {POOL} ALLOW_CONNECTIONS true")
