"""Runs MySQL or MariaDB, Vault, leasepool and a light load on loopback, and shows writes going on through rotations."""

import signal
import sys
from contextlib import ExitStack
from typing import Any

import pymysql
from demo import CLIENTS, DEPLOY, ROOT_TOKEN, Load, fetch, seconds_to_run, start_vault, stop_on_signals
from servers import free_port, mysql_program, scratch_folder, start, start_mysql, wait_for


def insert_visit(connection: Any) -> str:
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO visits (login) VALUES (CURRENT_USER())")
        cursor.execute("SELECT login FROM visits WHERE id = LAST_INSERT_ID()")
        connection.commit()
        return str(cursor.fetchone()[0])


def main(binary: str, product: str) -> int:
    seconds, stop = seconds_to_run(), stop_on_signals()
    with ExitStack() as cleanup:
        folder = scratch_folder(cleanup)
        setup = f"SET @vault_password = '{ROOT_TOKEN}';\n" + (DEPLOY / "mysql" / f"setup-{product}.sql").read_text()
        setup += "CREATE TABLE orders.visits (id SERIAL, login TEXT, at TIMESTAMP DEFAULT CURRENT_TIMESTAMP);"
        server_port = start_mysql(cleanup, folder, product, setup)
        _, vault_table = start_vault(cleanup, folder, "mysql", f"{{}}@tcp(127.0.0.1:{server_port})/", DEPLOY / "mysql")
        port, http = free_port(6033), f"127.0.0.1:{free_port(9432)}"
        config, log = folder / "leasepool.toml", folder / "leasepool.log"
        config.touch(0o600)
        config.write_text(
            f"[listen]\naddress = '127.0.0.1:0'\nmysql_address = '127.0.0.1:{port}'\n{vault_table}"
            f"[pools.orders]\nurl = '{product}://127.0.0.1:{server_port}/orders'\nrole = 'orders_owner'\n"
            "credentials = { source = 'vault', path = 'database/creds/orders' }\nmax_size = 4\n"
        )
        start(cleanup, log, [binary, "run", "--config", config, "--http", http], signal.SIGTERM)
        wait_for(log, lambda: fetch(f"http://{http}/readyz"))
        client = f"{mysql_program(product, 'mysql')[0]} -h 127.0.0.1 -P {port}"
        print(
            f"\nIn pool orders, {CLIENTS} clients share 4 backends. Vault's leases last 6 s, and 9 s at most.",
            "Ctrl-C stops it all.\n",
            f"  page:     http://{http}/",
            f"  connect:  {client} orders",
            f"  console:  {client} leasepool -e 'SHOW POOLS'\n",
            sep="\n",
            flush=True,
        )
        load = Load(lambda: pymysql.connect(host="127.0.0.1", port=port, database="orders"), insert_visit, stop)
        load.watch(f"http://{http}", seconds, "orders")
    return load.sum_up()


if __name__ == "__main__":
    if sys.argv[2] not in ("mysql", "mariadb"):
        sys.exit("DB must be postgres, mysql or mariadb")
    sys.exit(main(sys.argv[1], sys.argv[2]))
