"""Tests the chart's example with no passwords: a real API server's tokens, through a real HAProxy."""

import json
import os
import signal
import socket
from contextlib import ExitStack
from typing import Any

from backends import DEPLOY, Backends, eventually, run
from check_chart import CHART
from cluster import Cluster
from containers import Pod, contents
from servers import free_port, scratch_folder, start, wait_for

BALANCER = "127.0.0.9"


def add_teams(backends: Backends, *databases: str) -> None:
    """Runs the commands of the first step in the docs."""
    page = (DEPLOY.parent / "docs/no-passwords.md").read_text()
    for_team, for_all = (block.split("```")[0] for block in page.split("```sh\n")[1:3])
    server = {"PGHOST": str(backends.folder / "postgres"), "PGPORT": backends.postgres_address.split(":")[1]}
    server |= {"PGUSER": "postgres", "PASSWORD": backends.compose["setup"]["environment"]["VAULT_DB_PASSWORD"]}
    for_team = for_team.replace("db.example", backends.postgres_address)
    for script in (*(for_team.replace("team_shop", name) for name in databases), for_all.replace("platform", "shop")):
        run("sh", "-ec", f"cd '{DEPLOY}/vault'\n{script}", env=server | backends.root)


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
    add_teams(backends, "team_shop", "team_big-bank")
    # A controller manager would make the first ConfigMap and the service accounts.
    for name, file in (("kube-root-ca.crt", cluster.ca), ("leasepool-server-ca", cluster.folder / "proxy.crt")):
        cluster.kubectl("create", "configmap", name, f"--from-file=ca.crt={file}")
    cluster.kubectl("create", "namespace", "big-bank")
    for namespace in ("shop", "big-bank"):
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

    of_bank = cluster.kubectl("-n", "big-bank", "create", "token", "default", "--audience=leasepool")
    assert report(files["token"]) == "team_shop_owner\n"
    assert report(of_bank, PGDATABASE="team_big-bank") == "team_big-bank_owner\n"
    assert "does not exist" in report(files["token"], fails=True, PGDATABASE="team_big-bank")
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
        (f"system:serviceaccount:{team}:default", "127.0.0.1", f"team_{team}") for team in ("shop", "big-bank")
    ], uses
    pod.terminate()
    assert pod.process.wait(pod.spec["terminationGracePeriodSeconds"]) == 0
    assert pod.stdout.read_text().count('"event":"lease_revoked"') == 2
