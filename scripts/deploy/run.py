"""Tests deploy/ and the workflow. Takes the binary, and the folder of the tools in conda-packages.txt."""

import signal
import sys
from contextlib import ExitStack

import check_chart
import check_sidecar
import check_tokens
import psycopg
from backends import DEPLOY, LEASEPOOL, Backends, eventually, run
from cluster import Cluster
from containers import Container
from servers import scratch_folder


def compose_settings_work(cleanup: ExitStack, cluster: Cluster, backends: Backends) -> None:
    published = {port.get("host_ip") for service in backends.compose.values() for port in service.get("ports", [])}
    assert published == {"127.0.0.1"}, published
    # A second `docker compose up` runs the set-up again, so that must work.
    backends.set_up_vault()
    variables = {name: backends.localize(value) for name, value in backends.compose["leasepool"]["environment"].items()}
    container = Container(cleanup, ["run"], variables | {"VAULT_CACERT": str(backends.vault_ca)})
    container.check()
    container.start("/readyz")
    run(LEASEPOOL, "health", env=container.local)
    with psycopg.connect(f"postgres://app:app@127.0.0.1:{container.port}/orders") as connection:
        assert connection.execute("SELECT session_user").fetchall()[0][0].startswith("v-approle")
    container.terminate()
    assert container.process.wait(30) == 0
    eventually("the lease was revoked", lambda: backends.leased_users() == 0)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    run("actionlint", *(DEPLOY.parent / ".github/workflows").iterdir())
    print("ok  actionlint", flush=True)
    with ExitStack() as servers:
        folder = scratch_folder(servers)
        backends, cluster = Backends(servers, folder), Cluster(servers, folder)
        cluster.connect(backends)
        # The order matters, because later checks use what earlier ones applied.
        for test in (
            compose_settings_work,
            check_sidecar.serves_its_app,
            check_sidecar.starts_before_the_network,
            check_sidecar.token_ends_with_its_pod,
            check_chart.installs,
            check_chart.replicas_share_a_budget,
            check_chart.variants_are_valid,
            check_chart.refuses_bad_values,
            check_chart.package_carries_the_alerts,
            check_tokens.pods_reach_only_their_team,
        ):
            with ExitStack() as cleanup:
                test(cleanup, cluster, backends)
            print(f"ok  {test.__module__}.{test.__name__}".replace("__main__.", ""), flush=True)


if __name__ == "__main__":
    main()
