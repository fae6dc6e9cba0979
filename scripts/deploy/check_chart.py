"""Tests the Helm chart in deploy/helm/leasepool."""

import json
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import psycopg
from backends import DEPLOY, SECRET, Backends, certificate, eventually
from cluster import Cluster
from containers import Pod

CHART = DEPLOY / "helm/leasepool"
EXAMPLE = ["-f", CHART / "example-values.yaml"]
BUDGET = 12


def install(cluster: Cluster, *settings: str, chart: Any = CHART) -> Any:
    cluster.helm("upgrade", "--install", "leasepool", chart, *EXAMPLE, *(f"--set={each}" for each in settings))
    return cluster.get("deployment", "leasepool")


def installs(cleanup: ExitStack, cluster: Cluster, backends: Backends) -> None:
    cert, key = certificate(cluster.folder, "proxy")
    files = [f"--from-file={name}={path}" for name, path in (("tls.crt", cert), ("tls.key", key), ("ca.crt", cert))]
    cluster.kubectl("create", "secret", "generic", "leasepool-tls", "--type=kubernetes.io/tls", *files)
    cluster.kubectl("create", "secret", "generic", "leasepool-users", f"--from-literal=web={SECRET}")
    cluster.helm("lint", "--strict", CHART, *EXAMPLE)
    pod = Pod(cleanup, cluster, backends, install(cluster))
    pod.check("--connect")
    # A mesh's proxy may start after leasepool, so only readiness may wait for Vault.
    for probe in pod.container.keys() & {"startupProbe", "livenessProbe"}:
        assert pod.container[probe]["httpGet"]["path"] == "/healthz", probe

    listen = tomllib.loads(pod.files["leasepool.toml"])["listen"]
    port = listen["address"].removeprefix("0.0.0.0:")
    assert listen["peers"] == f"leasepool-peers.shop.svc:{port}"
    service, peers = (cluster.get("service", name)["spec"] for name in ("leasepool", "leasepool-peers"))
    assert peers["clusterIP"] == "None" and peers["publishNotReadyAddresses"]
    assert pod.port_number(service["ports"][0]["targetPort"]) == int(port)
    for labels in (service["selector"], peers["selector"], cluster.get("pdb", "leasepool")["spec"]["selector"]):
        assert selected(cluster, "pods", labels.get("matchLabels", labels)) == [f"pod/{pod.name}"]


def selected(cluster: Cluster, kind: str, labels: dict[str, str]) -> list[str]:
    return cluster.kubectl("get", kind, "-oname", "-l", ",".join(map("=".join, labels.items()))).split()


def replicas_share_a_budget(cleanup: ExitStack, cluster: Cluster, backends: Backends) -> None:
    deployment = install(cluster, f"config.pools.orders.budget.connections={BUDGET}", "drain.delaySeconds=1")
    pods = [Pod(cleanup, cluster, backends, deployment) for _ in range(deployment["spec"]["replicas"])]
    for pod in pods:
        http = tomllib.loads(pod.files["leasepool.toml"])["http"]["address"]
        pod.start(pod.probe_path("readinessProbe", http))
        pod.get(pod.probe_path("livenessProbe", http))

    def query(pod: Pod, **changes: str) -> None:
        options: dict[str, Any] = {"password": SECRET, "sslmode": "verify-full"} | changes
        url = f"postgres://web@127.0.0.1:{pod.port}/orders?sslrootcert={cluster.folder / 'proxy.crt'}"
        with psycopg.connect(url, autocommit=True, **options) as connection:
            connection.execute("SELECT pg_sleep(0.4)")

    for change, refusal in (({"password": "wrong"}, "password"), ({"sslmode": "disable"}, "TLS")):
        try:
            query(pods[0], **change)
        except psycopg.OperationalError as error:
            assert refusal in str(error), error
        else:
            raise AssertionError(f"a client with {change} got in")

    with ThreadPoolExecutor(BUDGET * len(pods)) as clients:
        queries, peak = [clients.submit(query, pod) for pod in pods * BUDGET], 0
        while not all(each.done() for each in queries):
            peak = max(peak, backends.count("pg_stat_activity WHERE usename ^@ 'v-'"))
            time.sleep(0.05)
    for each in queries:
        each.result()
    assert 2 * len(pods) < peak <= BUDGET, f"{peak} connections on a budget of {BUDGET}"

    for pod in pods:
        pod.terminate()
    assert all(pod.process.wait(pod.spec["terminationGracePeriodSeconds"]) == 0 for pod in pods)
    eventually("the leases were revoked", lambda: backends.leased_users() == 0)


def variants_are_valid(cleanup: ExitStack, cluster: Cluster, backends: Backends) -> None:
    for settings, expected in (
        ("tls.enabled=false,tls.secretName=", '"password_file"'),
        ("tls.clientCA=true,usersSecret=,config.users.web.certificate=web", '"client_ca"'),
        ("config.listen.max_clients=1000000,workers=auto,replicas=1", '"max_clients" = 1000000\n'),
        (
            "config.vaults.own.auth.method=kubernetes,config.vaults.own.auth.role=own,"
            "config.pools.orders.credentials.vault=own",
            '"own" = { "auth" = { "jwt_file"',
        ),
        ('config.pools.orders.settings.search_path="a b"', r'"\"a b\""'),
    ):
        pod = Pod(cleanup, cluster, backends, install(cluster, settings))
        assert expected in pod.files["leasepool.toml"], pod.files["leasepool.toml"]
        pod.check()


def refuses_bad_values(cleanup: ExitStack, cluster: Cluster, backends: Backends) -> None:
    for setting, message in (
        ("image.repository=", "image.repository must"),
        ("tls.secretName=", "tls.secretName must"),
        ("usersSecret=", "with the key web"),
        ("config.users.web.password=x", "put it in usersSecret"),
        ("config.users=null", "needs a user"),
        ("config.pools=null", "needs a pool"),
        ("config.audit.file=audit.jsonl", "can write nowhere else"),
        ("config.users.web.jwt.ca_file=/etc/leasepool/cluster/ca.crt", "needs clusterKeys"),
        ("replicas=16", "at least 64"),
    ):
        error = cluster.helm("install", "bad", CHART, "--dry-run=server", *EXAMPLE, f"--set={setting}", fails=True)
        assert message in error, error


def package_carries_the_alerts(cleanup: ExitStack, cluster: Cluster, backends: Backends) -> None:
    # Stand-ins for the Prometheus Operator's definitions, which take any content.
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("ServiceMonitor", "PrometheusRule"):
        plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
        versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions}
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        cluster.create({**head, "metadata": {"name": f"{plural}.{group}"}, "spec": spec})
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    cluster.helm("package", CHART, "--destination", cluster.folder)
    (package,) = cluster.folder.glob("leasepool-*.tgz")
    install(cluster, "serviceMonitor.enabled=true", "prometheusRule.enabled=true", chart=package)

    source = "apiVersion: monitoring.coreos.com/v1\nkind: PrometheusRule\nmetadata: { name: source }\n"
    source += (DEPLOY / "prometheus/alerts.yml").read_text()
    groups = json.loads(cluster.kubectl("create", "--dry-run=client", "-ojson", "-f-", stdin=source))["groups"]
    assert cluster.get("prometheusrule", "leasepool")["spec"]["groups"] == groups
    monitor = cluster.get("servicemonitor", "leasepool")["spec"]
    assert selected(cluster, "services", monitor["selector"]["matchLabels"]) == ["service/leasepool-peers"]
    ports = {port["name"]: port["port"] for port in cluster.get("service", "leasepool-peers")["spec"]["ports"]}
    assert ports[monitor["endpoints"][0]["port"]] == 9432
