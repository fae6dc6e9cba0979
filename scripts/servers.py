"""Starts throwaway servers on loopback, and stops them again."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psycopg
import pymysql

TOOLS = Path(sys.executable).parent
# Nothing here may follow the user's own settings to another server.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name in ("PATH", "LANG")}
NOBODY = 65534
# PostgreSQL and PgBouncer refuse to run as root.
UNPRIVILEGED: dict[str, Any] = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


def scratch_folder(cleanup: ExitStack) -> Path:
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="leasepool-", dir="/tmp")))
    folder.chmod(0o755)
    return folder


def free_port(wanted: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", wanted))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for(log: Path, attempt: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        try:
            attempt()
            return
        except (OSError, psycopg.OperationalError, pymysql.OperationalError):
            time.sleep(0.1)
    sys.exit(f"{log.stem} did not start:\n{log.read_text()}")


def start(cleanup: ExitStack, log: Path, command: list[Any], stop: int, **options: Any) -> int:
    """Starts a server, and returns its pid."""
    # The server gets its own session, so that Ctrl-C does not reach it and we choose the order of stopping.
    output = cleanup.enter_context(log.open("w"))
    options = {"env": ENVIRONMENT} | options
    child = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options)
    cleanup.callback(child.wait)
    cleanup.callback(child.send_signal, stop)
    return child.pid


def start_postgres(cleanup: ExitStack, folder: Path, host_auth: str, *settings: str) -> tuple[int, str]:
    """Starts PostgreSQL, and returns its port and the superuser's connection string."""
    options = ["-N", "--no-locale", "-EUTF8", "-Upostgres", "-Atrust", f"--auth-host={host_auth}"]
    return start_cluster(cleanup, folder, [TOOLS / "initdb", *options], *settings)


def start_standby(cleanup: ExitStack, primary_port: int) -> int:
    """Starts a streaming replica of a server that trusts its superuser, and returns its port."""
    copy = [TOOLS / "pg_basebackup", "-RN", "-cfast", "-Upostgres", "-h127.0.0.1", f"-p{primary_port}"]
    # It would warn of the primary's socket.
    copy += ["-doptions=-cclient_min_messages=error"]
    return start_cluster(cleanup, scratch_folder(cleanup), copy, "max_connections=300")[0]


def start_cluster(cleanup: ExitStack, folder: Path, create: list[Any], *settings: str) -> tuple[int, str]:
    port, data, log = free_port(), folder / "postgres", folder / "PostgreSQL.log"
    data.mkdir(mode=0o700)
    if UNPRIVILEGED:
        os.chown(data, NOBODY, NOBODY)
    owner = {"cwd": data} | UNPRIVILEGED
    subprocess.run([*create, "-D", data], check=True, stdout=subprocess.DEVNULL, env=ENVIRONMENT, **owner)
    server = [TOOLS / "postgres", "-D", data, "-k", data, "-h", "127.0.0.1", "-p", str(port), "-F"]
    start(cleanup, log, server + [f"-c{setting}" for setting in settings], signal.SIGINT, **owner)
    superuser = f"host={data} port={port} user=postgres"
    wait_for(log, lambda: psycopg.connect(superuser).close())
    return port, superuser


def mysql_program(product: str, name: str) -> list[str]:
    """Returns the start of a command. MySQL's programs are fetched on first use, and MariaDB's must be installed."""
    if product == "mysql":
        scripts = Path(__file__).parent
        folder = subprocess.check_output([scripts / "tools.sh", scripts / "mysql-8.4.txt"], text=True).strip()
        return [f"{folder}/{name}", "--no-defaults"]
    own_name = name.replace("mysql", "mariadb")
    if path := shutil.which(own_name, path=f"{os.environ['PATH']}:/usr/sbin"):
        return [path, "--no-defaults"]
    sys.exit(f"{own_name} is not installed. Install Debian's mariadb-server-core and mariadb-client, or use DB=mysql.")


def start_mysql(cleanup: ExitStack, folder: Path, product: str, sql: str, *settings: str) -> int:
    """Starts MySQL or MariaDB, runs `sql` on it as root, and returns its port."""
    port, data, log, path = free_port(), folder / product, folder / f"{product}.log", folder / "mysql.sock"
    options = [f"--datadir={data}", *(["--user=root"] if os.geteuid() == 0 else [])]
    server = [*mysql_program(product, "mysqld"), *options]
    if product == "mysql":
        install, settings = [*server, "--initialize-insecure"], (*settings, "--mysqlx=OFF")
    else:
        install = [*mysql_program(product, "mysql-install-db"), *options, "--auth-root-authentication-method=normal"]
        install += ["--skip-test-db"]
    subprocess.run(install, check=True, capture_output=True, env=ENVIRONMENT)
    place = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={path}", "--skip-log-bin"]
    start(cleanup, log, [*server, *place, "--innodb-flush-log-at-trx-commit=2", *settings], signal.SIGTERM)
    wait_for(log, lambda: pymysql.connect(unix_socket=str(path), user="root").close())
    # Anyone on this host could log in as root otherwise.
    sql += "DELETE FROM mysql.global_priv WHERE user = 'root';" if product == "mariadb" else "DROP USER root@localhost;"
    client = [*mysql_program(product, "mysql"), "-uroot", f"--socket={path}"]
    subprocess.run(client, input=sql + ("FLUSH PRIVILEGES;" if product == "mariadb" else ""), text=True, check=True, env=ENVIRONMENT)
    return port
