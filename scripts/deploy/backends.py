"""Starts PostgreSQL and Vault with TLS, and sets them up with the Compose file's own scripts."""

import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psycopg
from servers import ENVIRONMENT, NOBODY, TOOLS, UNPRIVILEGED, free_port, start, start_postgres, wait_for

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
LEASEPOOL, DEPLOY_TOOLS = (Path(argument).resolve() for argument in sys.argv[1:3])
SECRET = os.urandom(16).hex()


def run(*command: Any, stdin: str = "", env: dict[str, str] | None = None, fails: bool = False) -> str:
    """Returns the output, or the error of a command that must fail."""
    env = {**ENVIRONMENT, "PATH": f"{TOOLS}:{DEPLOY_TOOLS}:{os.environ['PATH']}", **(env or {})}
    done = subprocess.run(command, input=stdin, env=env, text=True, capture_output=True, timeout=120)
    assert (done.returncode != 0) == fails, f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stderr if fails else done.stdout


def fetch(url: str, ca: Path | None = None, headers: dict[str, str] | None = None) -> str:
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
    with opener.open(urllib.request.Request(url, headers=headers or {}), timeout=5) as reply:
        return str(reply.read().decode())


def eventually(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline, f"timed out before {what}"
        time.sleep(0.1)


def certificate(folder: Path, name: str) -> tuple[Path, Path]:
    """Returns a self-signed certificate for loopback, and its key."""
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    options = ["-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", "-subj", f"/CN={name}", *extensions]
    run("openssl", "req", *options, "-out", cert, "-keyout", key)
    return cert, key


def compose_services(folder: Path) -> Any:
    options = ["-f", DEPLOY / "compose/compose.yaml", "--env-file", os.devnull, "config", "--format", "json"]
    return json.loads(run("docker-compose", *options, env={"HOME": str(folder)}))["services"]


class Backends:
    def __init__(self, cleanup: ExitStack, folder: Path) -> None:
        self.folder, self.compose = folder, compose_services(folder)
        self.start_postgres(cleanup)
        self.start_vault(cleanup)
        self.set_up_vault()

    def start_postgres(self, cleanup: ExitStack) -> None:
        self.postgres_ca, key = certificate(self.folder, "postgres")
        self.postgres_ca.chmod(0o644)
        if UNPRIVILEGED:
            shutil.chown(key, NOBODY)
        tls = ["ssl=on", f"ssl_cert_file={self.postgres_ca}", f"ssl_key_file={key}"]
        port, self.superuser = start_postgres(cleanup, self.folder, "scram-sha-256", *tls)
        self.postgres_address = f"127.0.0.1:{port}"
        local = {"PGHOST": str(self.folder / "postgres"), "PGPORT": str(port), "SETUP_FILES": str(DEPLOY / "vault")}
        run(DEPLOY / "compose/setup-postgres.sh", env=self.compose["postgres"]["environment"] | local)

    def start_vault(self, cleanup: ExitStack) -> None:
        self.vault_address = f"127.0.0.1:{free_port()}"
        self.vault_ca, log = self.folder / "vault-ca.pem", self.folder / "Vault.log"
        options = ["-dev-tls", f"-dev-tls-cert-dir={self.folder}", f"-dev-listen-address={self.vault_address}"]
        command = [TOOLS / "vault", "server", *options, "-dev-no-store-token", f"-dev-root-token-id={SECRET}"]
        start(cleanup, log, command, signal.SIGTERM)
        url = f"https://{self.vault_address}"
        wait_for(log, lambda: fetch(f"{url}/v1/sys/mounts/secret", self.vault_ca, {"X-Vault-Token": SECRET}))
        self.root = {"VAULT_ADDR": url, "VAULT_CACERT": str(self.vault_ca), "VAULT_TOKEN": SECRET}
        self.root["HOME"] = str(self.folder)

    def set_up_vault(self) -> None:
        local = {"DB_ADDRESS": self.postgres_address, "SETUP_FILES": str(DEPLOY / "vault")}
        run("sh", DEPLOY / "compose/setup-vault.sh", env=self.compose["setup"]["environment"] | local | self.root)

    def vault(self, *arguments: str, fails: bool = False) -> str:
        return run("vault", *arguments, env=self.root, fails=fails)

    def localize(self, text: str) -> str:
        """Points the examples' addresses at these servers."""
        for example, local in (
            ("https://vault.example:8200", f"https://{self.vault_address}"),
            ("http://vault:8200", f"https://{self.vault_address}"),
            ("db.example:5432", self.postgres_address),
            ("postgres:5432", self.postgres_address),
        ):
            text = text.replace(example, local)
        return text

    def count(self, rows: str) -> int:
        with psycopg.connect(self.superuser) as connection:
            return int(connection.execute(f"SELECT count(*) FROM {rows}").fetchall()[0][0])

    def leased_users(self) -> int:
        return self.count("pg_roles WHERE rolname ^@ 'v-'")
