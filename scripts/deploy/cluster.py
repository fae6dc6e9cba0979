"""Starts etcd and kube-apiserver. There is no kubelet, so nothing that is applied runs by itself."""

import json
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from backends import DEPLOY_TOOLS, SECRET, Backends, certificate, fetch, run
from servers import free_port, start, wait_for


class Cluster:
    def __init__(self, cleanup: ExitStack, folder: Path) -> None:
        self.folder, port = folder, free_port()
        self.url = f"https://127.0.0.1:{port}"
        self.ca, key = certificate(folder, "apiserver")
        (folder / "tokens.csv").write_text(f"{SECRET},admin,admin,system:masters\n")
        options = {
            "etcd-servers": self.start_etcd(cleanup),
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "tls-cert-file": self.ca,
            "tls-private-key-file": key,
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.96.0.0/24",
        }
        log, flags = folder / "kube-apiserver.log", [f"--{name}={value}" for name, value in options.items()]
        start(cleanup, log, [DEPLOY_TOOLS / "kube-apiserver", *flags], signal.SIGKILL)
        wait_for(log, lambda: fetch(f"{self.url}/readyz", self.ca, {"Authorization": f"Bearer {SECRET}"}))

        self.environment = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
        self.kubectl("config", "set-cluster", "test", f"--server={self.url}", f"--certificate-authority={self.ca}")
        self.kubectl("config", "set-credentials", "admin", f"--token={SECRET}")
        self.kubectl("config", "set-context", "test", "--cluster=test", "--user=admin", "--namespace=shop")
        self.kubectl("config", "use-context", "test")
        self.kubectl("create", "namespace", "shop")
        self.kubectl("label", "namespace", "shop", "pod-security.kubernetes.io/enforce=restricted")

    def start_etcd(self, cleanup: ExitStack) -> str:
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        log = self.folder / "etcd.log"
        flags = [f"--{kind}-client-urls={clients}" for kind in ("listen", "advertise")]
        flags += [f"--{kind}-peer-urls={peers}" for kind in ("listen", "initial-advertise")]
        flags += [f"--initial-cluster=default={peers}", f"--data-dir={self.folder / 'etcd'}"]
        start(cleanup, log, [DEPLOY_TOOLS / "etcd", *flags], signal.SIGKILL)
        wait_for(log, lambda: fetch(f"{clients}/health"))
        return clients

    def kubectl(self, *arguments: Any, stdin: str = "") -> str:
        return run("kubectl", *arguments, stdin=stdin, env=self.environment)

    def helm(self, *arguments: Any, fails: bool = False) -> str:
        return run("helm", *arguments, env=self.environment, fails=fails)

    def get(self, kind: str, name: str) -> Any:
        return json.loads(self.kubectl("get", kind, name, "-ojson"))

    def create(self, manifest: dict[str, Any]) -> Any:
        return json.loads(self.kubectl("create", "-f-", "-ojson", stdin=json.dumps(manifest)))

    def connect(self, backends: Backends) -> None:
        """Lets Vault review this cluster's tokens, and gives pods the servers' CAs."""
        self.kubectl("create", "serviceaccount", "vault")
        binding = ["--clusterrole=system:auth-delegator", "--serviceaccount=shop:vault"]
        self.kubectl("create", "clusterrolebinding", "vault", *binding)
        reviewer = self.kubectl("create", "token", "vault").strip()
        backends.vault("auth", "enable", "kubernetes")
        config = [f"kubernetes_host={self.url}", f"kubernetes_ca_cert=@{self.ca}", f"token_reviewer_jwt={reviewer}"]
        backends.vault("write", "auth/kubernetes/config", "disable_local_ca_jwt=true", *config)
        bound = ["bound_service_account_names=orders,leasepool", "bound_service_account_namespaces=shop"]
        backends.vault("write", "auth/kubernetes/role/orders", "audience=vault", "token_policies=orders", *bound)
        files = [f"--from-file=vault.crt={backends.vault_ca}", f"--from-file=postgres.crt={backends.postgres_ca}"]
        self.kubectl("create", "configmap", "leasepool-ca", *files)
