"""A real Kubernetes control plane on loopback: etcd, the API server and the Job's controllers.

It has no scheduler and no kubelet, so no container ever runs. Tests report the pods' statuses.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytest

from tests.launch.pods import wait_until

Resource = dict[str, Any]

_PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl", "setpriv")
_LOOPBACK = "127.0.0.1"


class RefusedError(Exception):
    """kubectl failed, or passed on a warning of the server's."""


class Kubectl:
    """kubectl for one namespace of the control plane in `folder`, and for no other cluster."""

    def __init__(self, folder: Path, namespace: str = "default") -> None:
        self.folder, self.namespace = folder, namespace

    def __call__(self, *arguments: str | Path, send: Resource | None = None) -> str:
        result = subprocess.run(
            [
                *("kubectl", f"--kubeconfig={self.folder / 'kubeconfig'}"),
                *(f"--namespace={self.namespace}", "--warnings-as-errors", *arguments),
            ],
            input="" if send is None else json.dumps(send),
            env=_environment(self.folder),
            capture_output=True,
            text=True,
            timeout=60,
        )
        if result.returncode:
            raise RefusedError(result.stderr)
        return result.stdout

    def get(self, *arguments: str) -> Resource:
        return json.loads(self("get", *arguments, "--output=json"))

    def create(self, resource: Resource) -> Resource:
        return json.loads(self("create", "--filename=-", "--output=json", send=resource))

    def succeeds(self, *arguments: str) -> bool:
        try:
            self(*arguments)
        except RefusedError:
            return False
        return True

    def in_restricted_namespace(self) -> "Kubectl":
        """A new namespace, which refuses pods and warns of Jobs that break the strictest level."""
        name = f"test-{secrets.token_hex(4)}"
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        metadata = {"name": name, "labels": labels}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        inside = Kubectl(self.folder, name)
        inside("create", "serviceaccount", "default")
        return inside


@contextmanager
def start_control_plane(folder: Path) -> Iterator[Kubectl]:
    """Its state and logs are in `folder`. Skips the test if a program is missing."""
    for program in _PROGRAMS:
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not on PATH; .ci/run shows where it comes from")
    etcd_port, peer_port, api_port = _free_ports(3)
    etcd, peer = (f"http://{_LOOPBACK}:{port}" for port in (etcd_port, peer_port))
    _write_credentials(folder, api_port)
    kubectl, key = Kubectl(folder), folder / "accounts.key"
    servers: list[subprocess.Popen[bytes]] = []

    def logs() -> str:
        return "\n".join(f"{log}:\n{log.read_text()[-2000:]}" for log in folder.glob("*.log"))

    def is_ready() -> bool:
        assert all(server.poll() is None for server in servers), logs()
        return kubectl.succeeds("get", "--raw=/readyz")

    with ExitStack() as stack:

        def start(program: str, *options: str) -> None:
            servers.append(stack.enter_context(_server(folder, program, *options)))

        start(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--bind-address={_LOOPBACK}",
            f"--advertise-address={_LOOPBACK}",
            f"--secure-port={api_port}",
            "--endpoint-reconciler-type=none",  # It refuses to publish a loopback address.
            f"--cert-dir={folder}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=192.0.2.0/24",
            "--service-account-issuer=dpar-tests",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        wait_until(is_ready, logs, interval=0.5)
        start(
            "kube-controller-manager",
            f"--kubeconfig={folder / 'kubeconfig'}",
            "--controllers=job,podgc",
            "--secure-port=0",
            "--leader-elect=false",
        )
        yield kubectl


def _write_credentials(folder: Path, api_port: int) -> None:
    folder.chmod(0o700)
    key = ["openssl", "genrsa", "-out", str(folder / "accounts.key"), "2048"]
    subprocess.run(key, capture_output=True, check=True)
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
    cluster = {
        "server": f"https://{_LOOPBACK}:{api_port}",
        "certificate-authority": str(folder / "apiserver.crt"),  # The server makes it.
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "tests", "cluster": cluster}],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        "current-context": "tests",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))


def _environment(folder: Path) -> dict[str, str]:
    """Without the user's home, proxies and KUBERNETES_* variables, which lead to other clusters."""
    return {"PATH": os.environ["PATH"], "HOME": str(folder)}


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


@contextmanager
def _server(folder: Path, program: str, *options: str) -> Iterator["subprocess.Popen[bytes]"]:
    # The kernel ends it even if the tests are killed.
    command = ["setpriv", "--pdeathsig=KILL", program, *options]
    with (
        (folder / f"{program}.log").open("wb") as log,
        subprocess.Popen(
            command, env=_environment(folder), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
