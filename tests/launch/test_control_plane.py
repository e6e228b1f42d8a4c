"""The kustomizations on a real control plane. The tests play the scheduler and the kubelet."""

import json
import os
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.launch.control_plane import RefusedError, start_control_plane
from tests.launch.kustomization import edited_copy
from tests.launch.pods import MANIFESTS, manifest, wait_until

pytestmark = pytest.mark.integration

RETRIES = manifest("job.yaml")["spec"]["backoffLimit"]
LONGEST_BACK_OFF_S = 600
# It accepts any MPIJob. The pod templates are still checked in full, as pods.
OPEN_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "mpijobs.kubeflow.org"},
    "spec": {
        "group": "kubeflow.org",
        "scope": "Namespaced",
        "names": {"kind": "MPIJob", "plural": "mpijobs"},
        "versions": [
            {
                "name": "v2beta1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with start_control_plane(tmp_path_factory.mktemp("control-plane")) as kubectl:
        if crd := os.environ.get("DPAR_MPIJOB_CRD"):
            kubectl("apply", "--server-side", "--filename", crd)  # Too large for the client's way.
        else:
            kubectl.create(OPEN_CRD)
        wait_until(lambda: kubectl.succeeds("get", "mpijobs"), lambda: "no MPIJobs", interval=0.5)
        yield kubectl


@pytest.fixture
def kubectl(control_plane):
    return control_plane.in_restricted_namespace()


def allow_privilege_escalation(path):
    text = path.read_text()
    path.write_text(text.replace("PrivilegeEscalation: false", "PrivilegeEscalation: true"))


def create_pod_of(kubectl, role):
    """The operator makes its pods from the stored templates, and only pods face pod security."""
    replicas = kubectl.get("mpijob/dpar")["spec"]["mpiReplicaSpecs"][role]
    spec = replicas["template"]["spec"] | {"restartPolicy": replicas["restartPolicy"]}
    metadata = {"name": f"dpar-{role.lower()}"}
    return kubectl.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def test_the_mpijob_and_its_pods_are_admitted(kubectl):
    kubectl("apply", "--filename", MANIFESTS / "volume.yaml")
    kubectl("apply", "--kustomize", MANIFESTS)
    for role in ("Launcher", "Worker"):
        for volume in create_pod_of(kubectl, role)["spec"]["volumes"]:
            if "configMap" in volume:
                kubectl.get("configmap", volume["configMap"]["name"])
            elif "persistentVolumeClaim" in volume:
                kubectl.get("pvc", volume["persistentVolumeClaim"]["claimName"])


def test_a_less_restricted_mpijob_gets_no_pods(kubectl, tmp_path):
    folder = edited_copy(tmp_path, "mpijob.yaml")
    allow_privilege_escalation(folder / "mpijob.yaml")
    kubectl("apply", "--kustomize", folder)
    for role in ("Launcher", "Worker"):
        with pytest.raises(RefusedError, match=r"forbidden.*restricted.*allowPrivilegeEscalation"):
            create_pod_of(kubectl, role)


def test_a_less_restricted_job_gets_no_pods(kubectl, tmp_path):
    folder = edited_copy(tmp_path, "job.yaml")
    allow_privilege_escalation(folder / "job.yaml")
    with pytest.raises(RefusedError, match=r"restricted.*allowPrivilegeEscalation"):
        kubectl("apply", "--kustomize", folder)
    wait_until(
        lambda: "is forbidden: violates PodSecurity" in kubectl("get", "events"),
        lambda: kubectl("get", "events,pods"),
        interval=0.5,
    )
    assert kubectl.get("pods")["items"] == []


class Job:
    """The applied Job, and a node of its own on which its pods seem to run."""

    def __init__(self, kubectl):
        self.kubectl, self.node = kubectl, kubectl.namespace
        self._started = set()
        kubectl.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": self.node}})

    def status(self):
        return self.kubectl.get("job/dpar")["status"]

    def new_pods(self):
        pods = self.kubectl.get("pods")["items"]
        return [pod for pod in pods if pod["metadata"]["name"] not in self._started]

    def start_next_pod(self):
        """Wait for the Job controller's next pod, and report it as running."""
        (pod,) = self._wait(self.new_pods)
        name = pod["metadata"]["name"]
        self._started.add(name)
        self._post(name, "binding", "v1", "Binding", target={"kind": "Node", "name": self.node})
        self._report(name, "Running", {"running": {}})
        return name

    def end(self, pod, code, *, ago_s=LONGEST_BACK_OFF_S):
        """The back-off counts from the pod's end, so an end that is long ago skips it."""
        ended = datetime.now(UTC).replace(microsecond=0) - timedelta(seconds=ago_s)
        state = {"terminated": {"exitCode": code, "finishedAt": ended.isoformat()}}
        self._report(pod, "Failed" if code else "Succeeded", state)
        return ended

    def evict(self, pod):
        """What `kubectl drain` does. The API server itself marks the pod as disrupted."""
        self._post(pod, "eviction", "policy/v1", "Eviction")

    def outcome(self):
        def final_conditions():
            conditions = self.status().get("conditions", [])
            return [each for each in conditions if each["type"] in ("Complete", "Failed")]

        (condition,) = self._wait(final_conditions)
        assert self.new_pods() == []
        return condition["type"], condition["reason"], self.status().get("failed", 0)

    def _wait(self, condition):
        return wait_until(
            condition, lambda: self.kubectl("describe", "job/dpar"), timeout=60, interval=0.3
        )

    def _post(self, pod, subresource, version, kind, **fields):
        path = f"/api/v1/namespaces/{self.kubectl.namespace}/pods/{pod}/{subresource}"
        resource = {"apiVersion": version, "kind": kind, "metadata": {"name": pod}, **fields}
        self.kubectl("create", f"--raw={path}", "--filename=-", send=resource)

    def _report(self, pod, phase, state):
        status = {"phase": phase, "containerStatuses": [{"name": "train", "state": state}]}
        patch = json.dumps({"status": status})
        self.kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "--patch", patch)


@pytest.fixture
def job(kubectl, tmp_path):
    folder = edited_copy(tmp_path, "job.yaml")
    kubectl("apply", "--filename", folder / "volume-one-node.yaml")
    kubectl("apply", "--kustomize", folder)
    return Job(kubectl)


def test_a_stop_with_a_checkpoint_uses_no_retry_but_backs_off(job):
    job.end(job.start_next_pod(), 75, ago_s=0)
    ended = job.end(job.start_next_pod(), 75, ago_s=15)
    pod = job.start_next_pod()
    created = datetime.fromisoformat(job.kubectl.get("pod", pod)["metadata"]["creationTimestamp"])
    assert (created - ended).total_seconds() >= 20  # Twice the first back-off.
    for _ in range(RETRIES - 1):
        job.end(pod, 75)
        pod = job.start_next_pod()
    job.end(pod, 0)
    assert job.outcome() == ("Complete", "CompletionsReached", 0)


def test_bad_input_fails_the_job_at_once(job):
    job.end(job.start_next_pod(), 2)
    assert job.outcome() == ("Failed", "PodFailurePolicy", 1)


def test_crashes_are_retried_up_to_the_limit(job):
    for attempt in range(RETRIES + 1):
        job.end(job.start_next_pod(), 137 if attempt % 2 else 1)
    assert job.outcome() == ("Failed", "BackoffLimitExceeded", RETRIES + 1)


def test_a_disruption_uses_no_retry_whatever_the_exit_code(job):
    for code in (137, 2):
        pod = job.start_next_pod()
        job.evict(pod)
        job.end(pod, code)
    job.end(job.start_next_pod(), 0)
    assert job.outcome() == ("Complete", "CompletionsReached", 0)


def test_a_lost_nodes_pod_is_replaced_only_once_the_node_is_out_of_service(job):
    pod = job.start_next_pod()
    job.evict(pod)  # No kubelet is left to report its end.
    job.kubectl("delete", "pod", pod, "--force", "--wait=false")
    time.sleep(13)  # A replacement would come after the first back-off, 10 s.
    assert (job.status()["terminating"], job.new_pods()) == (1, [])

    taint = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
    job.kubectl("taint", "node", job.node, taint)
    job.end(job.start_next_pod(), 0)
    assert job.outcome() == ("Complete", "CompletionsReached", 0)
