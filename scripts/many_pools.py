"""Measures a thousand pools in use, and prints that table of docs/performance.md."""

import argparse
import re
import resource
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psycopg
from contenders import Contenders, Proxy
from servers import free_port, scratch_folder, start_postgres

POOLS = 1000
ROUND_SECONDS = 15
REPEATS = 5
REQUESTS = {"The status page's poll": "/status?view=summary", "`/metrics`": "/metrics", "`/status`": "/status"}
CONFIG = """
http.address = "127.0.0.1:{http}"
listen = {{ address = "127.0.0.1:{port}", max_clients = 2000 }}
pools."*".url = "postgres://postgres@127.0.0.1:{server}/postgres"
"""


def memory(proxy: Proxy) -> str:
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{proxy.pid}/status").read_text())[0])
    return f"{proxy.resident_kib() / 1024:.0f} MiB resident, {peak / 1024:.0f} MiB at the peak"


def fetch(http: int, path: str) -> int:
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{http}{path}") as answer:
        return len(answer.read())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of the release build")
    parser.add_argument("--seconds", type=int, default=315, help="how long the pools are used; their charts hold 300")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as cleanup:
        folder, binaries, port, http = scratch_folder(cleanup), options.binaries.resolve(), free_port(), free_port()
        server, _ = start_postgres(cleanup, folder, "trust", f"max_connections={2 * POOLS}")
        config = folder / "many.toml"
        config.write_text(CONFIG.format(http=http, port=port, server=server))
        command: list[object] = [binaries / "leasepool", "run", "--config", config]
        proxy = Contenders(folder, binaries, server).launch(cleanup, port, command)
        urls = (f"postgres://postgres@127.0.0.1:{port}/db{number}" for number in range(POOLS))
        clients = [cleanup.enter_context(psycopg.connect(url, autocommit=True)) for url in urls]
        for _ in range(options.seconds // ROUND_SECONDS):
            for client in clients:
                client.execute("SELECT 1")
                time.sleep(ROUND_SECONDS / POOLS)
            fetch(http, "/metrics")
            fetch(http, "/status?view=summary")
        print(f"| Measurement | Result |\n|---|---|\n| Memory | {memory(proxy)} |")
        for name, path in REQUESTS.items():
            before = proxy.cpu_seconds()
            size = max(fetch(http, path) for _ in range(REPEATS))
            milliseconds = (proxy.cpu_seconds() - before) * 1000 / REPEATS
            print(f"| {name} | {size / 1000:,.0f} KB, {milliseconds:.0f} ms of CPU time |")
        print(f"| Memory after those requests | {memory(proxy)} |")


if __name__ == "__main__":
    main()
