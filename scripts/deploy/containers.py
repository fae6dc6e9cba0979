"""Stands in for a kubelet: runs the binary with a container's arguments, variables and volumes."""

import base64
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from backends import LEASEPOOL, Backends, fetch, run
from cluster import Cluster
from servers import free_port, scratch_folder, wait_for


class Container:
    """A process that runs as the container was declared, apart from its paths and addresses."""

    def __init__(self, cleanup: ExitStack, arguments: list[str], variables: dict[str, str]) -> None:
        self.cleanup, self.arguments, self.variables = cleanup, arguments, variables
        self.port, self.http = free_port(), f"127.0.0.1:{free_port()}"
        self.local = variables | {"LEASEPOOL_LISTEN": f"127.0.0.1:{self.port}", "LEASEPOOL_HTTP": self.http}

    def check(self, *options: str) -> None:
        run(LEASEPOOL, "check", *options, env=self.variables)

    def start(self, probe: str) -> None:
        log = scratch_folder(self.cleanup) / "leasepool.log"
        self.stdout = log.with_name("stdout")
        with log.open("w") as errors, self.stdout.open("w") as output:
            self.process = subprocess.Popen([LEASEPOOL, *self.arguments], env=self.local, stdout=output, stderr=errors)
        self.cleanup.callback(self.process.wait)
        self.cleanup.callback(self.process.kill)
        wait_for(log, lambda: self.get(probe))

    def get(self, path: str) -> str:
        return fetch(f"http://{self.http}{path}")

    def terminate(self) -> None:
        self.process.send_signal(signal.SIGTERM)


def contents(cluster: Cluster, pod: Any, source: Any) -> dict[str, str]:
    """Returns the files of a pod's volume, or of one source of a projected volume."""
    if "configMap" in source:
        return dict(cluster.get("configmap", source["configMap"]["name"])["data"])
    if "secret" in source:
        data = cluster.get("secret", source["secret"]["secretName"])["data"]
        return {name: base64.b64decode(value).decode() for name, value in data.items()}
    if "projected" in source:
        parts = [contents(cluster, pod, part) for part in source["projected"]["sources"]]
        return {name: text for part in parts for name, text in part.items()}
    token = source["serviceAccountToken"]
    options = [f"--duration={token['expirationSeconds']}s", "--bound-object-kind=Pod"]
    options += [f"--bound-object-name={pod['metadata']['name']}"]
    options += [f"--audience={token['audience']}"] if "audience" in token else []
    return {token["path"]: cluster.kubectl("create", "token", pod["spec"]["serviceAccountName"], *options)}


class Pod(Container):
    """A real pod object, admitted under the `restricted` security standard."""

    def __init__(self, cleanup: ExitStack, cluster: Cluster, backends: Backends, workload: Any) -> None:
        template, self.cluster = workload["spec"]["template"], cluster
        metadata = template["metadata"] | {"generateName": "pod-"}
        pod = cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
        self.name, self.spec, root = pod["metadata"]["name"], pod["spec"], scratch_folder(cleanup)
        containers = self.spec.get("initContainers", []) + self.spec["containers"]
        (self.container,) = (container for container in containers if container["name"] == "leasepool")

        def localize(text: str) -> str:
            text = backends.localize(text).replace("/etc/leasepool/", f"{root}/etc/leasepool/")
            text = text.replace("https://cluster.example", cluster.url)
            return text.replace("https://kubernetes.default.svc", cluster.url)

        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        self.files: dict[str, str] = {}
        for mount in self.container["volumeMounts"]:
            folder = Path(f"{root}{mount['mountPath']}")
            folder.mkdir(parents=True)
            for name, text in contents(cluster, pod, volumes[mount["name"]]).items():
                (folder / name).write_text(localize(text))
                self.files[name] = text
        variables = {variable["name"]: localize(variable["value"]) for variable in self.container["env"]}
        super().__init__(cleanup, self.container["args"], variables)

    def port_number(self, port: int | str) -> int:
        numbers = {declared["name"]: declared["containerPort"] for declared in self.container["ports"]}
        return int(numbers.get(port, port))

    def probe_path(self, kind: str, http_address: str) -> str:
        probe = self.container[kind]["httpGet"]
        assert http_address == f"0.0.0.0:{self.port_number(probe['port'])}", f"a kubelet cannot reach the {kind}"
        return str(probe["path"])
