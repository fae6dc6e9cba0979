"""Runs PostgreSQL, Vault, leasepool and a light load on loopback, and shows rotations and diagnoses."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg
import pymysql
from scenarios import POOL, Scenarios
from servers import ENVIRONMENT, TOOLS, free_port, scratch_folder, start, start_postgres, wait_for

DEPLOY = Path(__file__).parent.parent / "deploy" / "vault"
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
ROOT_TOKEN = os.urandom(16).hex()
CLIENTS = 8
MOST_POOLS = 5000


def fetch(url: str, body: dict[str, Any] | None = None, method: str | None = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"X-Vault-Token": ROOT_TOKEN}, method=method)
    with HTTP.open(request, timeout=10) as reply:
        return str(reply.read().decode())


def start_database(cleanup: ExitStack, folder: Path) -> tuple[int, str]:
    """Starts PostgreSQL, and returns its port and the superuser's connection string."""
    port, superuser = start_postgres(cleanup, folder, "scram-sha-256")
    setup = ["-Xq", superuser, "-v", f"vault_password={ROOT_TOKEN}", "-f", str(DEPLOY / "setup.sql")]
    subprocess.run([TOOLS / "psql", *setup, "-c", f"CREATE DATABASE {POOL} OWNER orders_owner"], check=True, env=ENVIRONMENT)
    return port, superuser


def start_vault(cleanup: ExitStack, folder: Path, plugin: str, server: str, sql_folder: Path) -> tuple[str, str]:
    """Returns Vault's address, and leasepool's [vault] table. `server` is the plugin's URL, with `{}` for the login."""
    place, log = f"127.0.0.1:{free_port(18200)}", folder / "Vault.log"
    options = ["-dev", "-dev-no-store-token", f"-dev-root-token-id={ROOT_TOKEN}", f"-dev-listen-address={place}"]
    start(cleanup, log, [TOOLS / "vault", "server", *options], signal.SIGTERM)
    wait_for(log, lambda: fetch(f"http://{place}/v1/sys/mounts/secret"))

    def write(path: str, **body: Any) -> Any:
        return json.loads(fetch(f"http://{place}/v1/{path}", body) or "{}")

    write("sys/mounts/database", type="database")
    write(
        "database/config/orders",
        plugin_name=f"{plugin}-database-plugin",
        allowed_roles=["orders", POOL],
        connection_url=server.format("{{username}}:{{password}}"),
        username="vault",
        password=ROOT_TOKEN,
    )
    kinds = ("creation", "revocation")
    statements = {f"{kind}_statements": [(sql_folder / f"{kind}.sql").read_text()] for kind in kinds}
    write("database/roles/orders", db_name="orders", default_ttl=6, max_ttl=9, **statements)
    write(f"database/roles/{POOL}", db_name="orders", default_ttl="5m", max_ttl="1h", **statements)
    for name in ("orders", POOL):
        write(f"sys/policies/acl/{name}", policy=(DEPLOY / "policy.hcl").read_text().replace("orders", name))
    write("sys/auth/approle", type="approle")
    write("auth/approle/role/orders", role_id="orders", token_policies=["orders", POOL], token_ttl="1m")
    secret_id = write("auth/approle/role/orders/secret-id")["data"]["secret_id"]
    auth = f"method = 'approle', role_id = 'orders', secret_id = '{secret_id}'"
    return f"http://{place}", f"[vault]\naddress = 'http://{place}'\nauth = {{ {auth} }}\n"


@contextmanager
def without_role(vault: str) -> Iterator[None]:
    url = f"{vault}/v1/database/roles/{POOL}"
    role = json.loads(fetch(url))["data"]
    fetch(url, method="DELETE")
    try:
        yield
    finally:
        fetch(url, role)


def start_leasepool(
    cleanup: ExitStack, folder: Path, vault_table: str, postgres_port: int, pool_count: int
) -> tuple[str, str, str]:
    """Starts leasepool, and returns the addresses for apps, for an admin's console and for the status page."""
    port, http = free_port(6432), f"127.0.0.1:{free_port(9432)}"
    config, log = folder / "leasepool.toml", folder / "leasepool.log"
    config.touch(0o600)
    pools = [("orders", "orders", "max_size = 4"), (POOL, POOL, "min_size = 20\nleak_threshold = '3s'")]
    pools += [(f"tenant_{number}", POOL, "min_size = 0") for number in range(pool_count - len(pools))]
    tables = [
        f"[pools.{name}]\nurl = 'postgres://127.0.0.1:{postgres_port}/{database}'\nrole = 'orders_owner'\n"
        f"credentials = {{ source = 'vault', path = 'database/creds/{database}' }}\n{keys}\n"
        for name, database, keys in pools
    ]
    # On the socket, leasepool's own system user may give the console commands.
    config.write_text(f"[listen]\naddress = ['127.0.0.1:{port}', '{folder}']\n{vault_table}{''.join(tables)}")
    start(cleanup, log, [sys.argv[1], "run", "--config", config, "--http", http], signal.SIGTERM)
    wait_for(log, lambda: fetch(f"http://{http}/readyz"))
    return f"postgres://app@127.0.0.1:{port}", f"host={folder} port={port} dbname=leasepool", f"http://{http}"


class Load:
    """Clients that each open a connection, and then write a row and note its login ten times a second."""

    def __init__(self, connect: Callable[[], Any], write: Callable[[Any], str], stop: threading.Event) -> None:
        self.logins: list[str] = []
        self.errors: list[str] = []
        self.stop = stop
        self.clients = [threading.Thread(target=self.keep_writing, args=(connect, write)) for _ in range(CLIENTS)]
        for client in self.clients:
            client.start()

    def keep_writing(self, connect: Callable[[], Any], write: Callable[[Any], str]) -> None:
        with connect() as connection:
            while not self.stop.wait(0.1):
                try:
                    self.logins.append(write(connection))
                except (psycopg.Error, pymysql.Error) as error:
                    self.errors.append(str(error))

    def watch(self, http: str, seconds: float, pool: str) -> None:
        """Prints a line each second, with the diagnosis of `pool`, and ends the clients when time is up."""
        end = time.monotonic() + seconds
        try:
            while not self.stop.wait(1) and time.monotonic() < end:
                orders = pool_status(http, "orders")
                print(
                    f"writes {len(self.logins):5}  errors {len(self.errors)}",
                    f"rotations {max(own['generation'] for own in orders['credentials'] if own['current_at']) - 1}",
                    f"next in {max(0, (orders['next_rotation_at'] or 0) - orders['now']):.1f} s",
                    "".join(self.logins[-1:])[:24],
                    f"{pool}: {pool_status(http, pool)['diagnosis']['state']}",
                    sep="  ",
                    flush=True,
                )
        finally:
            self.stop.set()
            for client in self.clients:
                client.join()

    def sum_up(self) -> int:
        print(f"\n{len(self.logins)} writes as {len(set(self.logins))} Vault users, with {len(self.errors)} errors.")
        print(*self.errors[:3], sep="\n", end="")
        return 1 if self.errors else 0


def insert_visit(connection: psycopg.Connection) -> str:
    return str(connection.execute("INSERT INTO visits DEFAULT VALUES RETURNING login").fetchall()[0][0])


def seconds_to_run() -> float:
    seconds = os.environ.get("DEMO_SECONDS") or "inf"
    if seconds != "inf" and not seconds.isdigit():
        sys.exit("DEMO_SECONDS must be a whole number of seconds")
    return float(seconds)


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    for kind in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(kind, lambda *_: stop.set())
    return stop


def pool_status(http: str, name: str) -> Any:
    status = json.loads(fetch(f"{http}/status?pool={name}&limit=2"))
    return {"now": status["now"], **status["pools"][0]}


def read_commands(scenarios: Scenarios, stop: threading.Event) -> None:
    with suppress(OSError), open(0, errors="replace", closefd=False) as keyboard:
        for line in keyboard:
            matches = [name for name in Scenarios.NAMES if name.startswith(line.strip().lower())]
            if len(matches) != 1:
                print(f"Type one of: {', '.join(Scenarios.NAMES)}")
            elif not stop.is_set():
                scenarios.switch_to(matches[0])


def main() -> int:
    seconds = seconds_to_run()
    pool_count = os.environ.get("DEMO_POOLS") or "2"
    if not pool_count.isdecimal() or not 2 <= int(pool_count) <= MOST_POOLS:
        sys.exit(f"DEMO_POOLS must be a whole number from 2 to {MOST_POOLS}")
    first_scenario = os.environ.get("DEMO_STATE") or "healthy"
    if first_scenario not in Scenarios.NAMES:
        sys.exit(f"DEMO_STATE must be one of: {', '.join(Scenarios.NAMES)}")
    stop = stop_on_signals()
    with ExitStack() as cleanup:
        folder = scratch_folder(cleanup)
        postgres_port, superuser = start_database(cleanup, folder)
        server = f"postgres://{{}}@127.0.0.1:{postgres_port}/orders"
        vault, vault_table = start_vault(cleanup, folder, "postgresql", server, DEPLOY)
        url, console, http = start_leasepool(cleanup, folder, vault_table, postgres_port, int(pool_count))
        scenarios = Scenarios(f"{url}/{POOL}", superuser, console, lambda: without_role(vault))
        cleanup.callback(scenarios.switch_to, "")
        print(
            f"\nIn pool orders, {CLIENTS} clients share 4 backends. Vault's leases last 6 s, and 9 s at most.",
            f"To simulate a problem in the second pool, {POOL}, type it and Enter:",
            f"{', '.join(Scenarios.NAMES)}.",
            "Ctrl-C stops it all.\n",
            f"  page:     {http}/",
            f"  connect:  {TOOLS / 'psql'} {url}/orders",
            f"  console:  {TOOLS / 'psql'} '{console}' -c 'SHOW DIAGNOSIS'\n",
            sep="\n",
            flush=True,
        )
        scenarios.switch_to(first_scenario)
        # A background job that reads its terminal would be stopped.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        threading.Thread(target=read_commands, args=(scenarios, stop), daemon=True).start()
        with psycopg.connect(f"{url}/orders") as connection:
            connection.execute("CREATE TABLE visits (login name DEFAULT session_user, at timestamptz DEFAULT now())")
        load = Load(lambda: psycopg.connect(f"{url}/orders", autocommit=True), insert_visit, stop)
        load.watch(http, seconds, POOL)
    return load.sum_up()


if __name__ == "__main__":
    sys.exit(main())
