"""Tests the chart's example with no passwords: a real API server's tokens, through a real HAProxy."""

import json
import os
import signal
import socket
from contextlib import ExitStack
from typing import Any

import psycopg
from backends import DEPLOY, Backends, eventually, run
from check_chart import CHART
from cluster import Cluster
from containers import Pod, contents
from servers import free_port, scratch_folder, start, wait_for

BALANCER = "127.0.0.9"


def add_team(backends: Backends, database: str) -> None:
    """Makes the database and its dynamic role from the supplied files."""
    creation, revocation = (
        (DEPLOY / "vault" / name).read_text().replace("orders", database) for name in ("creation.sql", "revocation.sql")
    )
    with psycopg.connect(backends.superuser, autocommit=True) as connection:
        connection.execute(f"CREATE ROLE {database}_owner ADMIN vault")
        connection.execute(f"CREATE DATABASE {database} OWNER {database}_owner")
    statements = [f"creation_statements={creation}", f"revocation_statements={revocation}"]
    backends.vault("write", f"database/roles/{database}", "db_name=orders", *statements)


def start_haproxy(cleanup: ExitStack, pod: Pod) -> int:
    folder, port = scratch_folder(cleanup), free_port()
    config = (DEPLOY / "haproxy/haproxy.cfg").read_text().replace("bind :6432", f"bind 127.0.0.1:{port}")
    for name in ("leasepool-1", "leasepool-2"):
        config = config.replace(f"{name}.example:6432", f"127.0.0.1:{pod.port} source {BALANCER}")
    (folder / "haproxy.cfg").write_text(config.replace("port 9432", f"port {pod.http.split(':')[1]}"))
    command = ["haproxy", "-db", "-f", folder / "haproxy.cfg"]
    start(cleanup, folder / "haproxy.log", command, signal.SIGTERM, env={"PATH": f"{os.environ['PATH']}:/usr/sbin"})
    wait_for(folder / "haproxy.log", lambda: socket.create_connection(("127.0.0.1", port)).close())
    return port


def pods_reach_only_their_team(cleanup: ExitStack, cluster: Cluster, backends: Backends) -> None:
    backends.vault("write", "database/config/orders", "allowed_roles=orders,team_shop,team_bank")
    for database in ("team_shop", "team_bank"):
        add_team(backends, database)
    policy = (DEPLOY / "vault/policy.hcl").read_text().replace('orders"', 'team_*"').replace("orders/*", "team_*")
    run("vault", "policy", "write", "teams", "-", stdin=policy, env=backends.root)
    bound = ["bound_service_account_names=leasepool", "bound_service_account_namespaces=shop"]
    backends.vault("write", "auth/kubernetes/role/teams", "audience=vault", "token_policies=teams", *bound)
    # A controller manager would make the first ConfigMap and the service accounts.
    for name, file in (("kube-root-ca.crt", cluster.ca), ("leasepool-server-ca", cluster.folder / "proxy.crt")):
        cluster.kubectl("create", "configmap", name, f"--from-file=ca.crt={file}")
    cluster.kubectl("create", "namespace", "bank")
    for namespace in ("shop", "bank"):
        cluster.kubectl("-n", namespace, "create", "serviceaccount", "default")

    values = ["-f", CHART / "example-token-values.yaml", f"--set=config.listen.proxy_protocol={BALANCER}"]
    values += ["--set=drain.delaySeconds=0"]
    cluster.helm("lint", "--strict", CHART, *values)
    cluster.helm("upgrade", "--install", "leasepool", CHART, *values)
    pod = Pod(cleanup, cluster, backends, cluster.get("deployment", "leasepool"))
    assert [volume["secret"]["secretName"] for volume in pod.spec["volumes"] if "secret" in volume] == ["leasepool-tls"]
    pod.check("--connect", "--database", "team_shop")
    pod.start("/readyz")
    port = start_haproxy(cleanup, pod)

    client = json.loads(cluster.kubectl("create", "-ojson", "-f", DEPLOY / "kubernetes/token-client.yaml"))
    (container,), (volume,) = client["spec"]["containers"], client["spec"]["volumes"]
    folder, mount = scratch_folder(cleanup), container["volumeMounts"][0]["mountPath"]
    files = contents(cluster, client, volume)
    variables = {variable["name"]: variable["value"].replace(mount, str(folder)) for variable in container["env"]}

    def report(token: str, fails: bool = False, **changes: Any) -> str:
        for name, text in (files | {"token": token}).items():
            (folder / name).write_text(text)
        local = variables | {"PGHOST": "127.0.0.1", "PGPORT": str(port)} | changes
        return run(*(word.replace(mount, str(folder)) for word in container["command"]), env=local, fails=fails)

    of_bank = cluster.kubectl("-n", "bank", "create", "token", "default", "--audience=leasepool")
    assert report(files["token"]) == "team_shop_owner\n"
    assert report(of_bank, PGDATABASE="team_bank") == "team_bank_owner\n"
    assert "does not exist" in report(files["token"], fails=True, PGDATABASE="team_bank")
    assert "does not exist" in report(of_bank, fails=True)
    header, claims, _ = files["token"].split(".")
    for token in (
        cluster.kubectl("create", "token", "default"),
        f"{header}.{claims}.{of_bank.split('.')[2]}",
        f"eyJhbGciOiJub25lIn0.{claims}.",
    ):
        assert report(token, fails=True).endswith('password authentication failed for user "pod"\n')

    eventually("the trail was written", lambda: pod.stdout.read_text().count('"event":"refusal"') == 5)
    lines = map(json.loads, pod.stdout.read_text().splitlines())
    uses = [(line["subject"], line["address"], line["lease_id"]) for line in lines if line["event"] == "lease_used"]
    assert [(subject, address.split(":")[0], lease.split("/")[2]) for subject, address, lease in uses] == [
        (f"system:serviceaccount:{team}:default", "127.0.0.1", f"team_{team}") for team in ("shop", "bank")
    ], uses
    pod.terminate()
    assert pod.process.wait(pod.spec["terminationGracePeriodSeconds"]) == 0
    assert pod.stdout.read_text().count('"event":"lease_revoked"') == 2
