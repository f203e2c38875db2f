"""Applies the manifests to a real API server, which refuses more than their schemas do."""

import itertools
import json
import re
import shutil
from pathlib import Path

import deployments
import pytest
from conftest import new_host
from control_plane import ControlPlane
from deployments import DEPLOY, ROOT

COMPONENT = "scale-on-waiting"
RESTRICTED = "pod-security.kubernetes.io/enforce=restricted"
_namespaces = (f"test-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def cluster():
    with new_host() as host:
        yield ControlPlane(host)


@pytest.fixture
def manifests(tmp_path):
    """A copy, which a test may edit."""
    return shutil.copytree(DEPLOY / "kubernetes", tmp_path / "deploy/kubernetes")


def apply(cluster, manifests, overlay, *components):
    """Applies it in a new namespace, and returns the name of that."""
    namespace, folder = next(_namespaces), manifests / "test"
    folder.mkdir()
    kustomization = {
        "namespace": namespace,
        "resources": [f"../{overlay}"],
        "components": [f"../{name}" for name in components],
    }
    (folder / "kustomization.yaml").write_text(json.dumps(kustomization))
    if overlay == "job":  # The others bring their own.
        cluster.kubectl("create", "namespace", namespace)
        cluster.kubectl("label", "namespace", namespace, RESTRICTED)
    cluster.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", folder)
    return namespace


@pytest.mark.parametrize(("overlay", "gpus"), [("base", "1"), ("cpu", None)])
def test_replicas_are_admitted(cluster, manifests, overlay, gpus):
    namespace = apply(cluster, manifests, overlay)
    # The Deployment has no count, so the second pod shows that the autoscaler has found it.
    for pod in cluster.wait_for_pods(namespace, 2):
        (container,) = pod["spec"]["containers"]
        assert container["resources"]["limits"].get("nvidia.com/gpu") == gpus
    cluster.wait_until(lambda: cluster.get(namespace, "pdb/quantd")["status"]["expectedPods"] == 2)
    assert cluster.succeeds("diff", "-k", manifests / "test"), "applying again would change them"


def test_the_job_is_admitted(cluster, manifests):
    (pod,) = cluster.wait_for_pods(apply(cluster, manifests, "job"), 1)
    assert pod["metadata"]["labels"]["job-name"] == "quantize"


@pytest.mark.parametrize("overlay", ["base", "cpu"])
def test_the_autoscaler_asks_for_waiting_calls(cluster, manifests, host, overlay):
    namespace = apply(cluster, manifests, overlay, COMPONENT)
    cpu, waiting = cluster.get(namespace, "hpa/quantd")["spec"]["metrics"]
    assert cpu["resource"]["name"] == "cpu"
    name = waiting["pods"]["metric"]["name"]

    # No adapter is there to answer, and the least number of replicas runs all the same.
    assert len(cluster.wait_for_pods(namespace, 2)) == 2
    cluster.wait_until(lambda: cluster.events(namespace, "FailedGetPodsMetric"))
    assert name in cluster.events(namespace, "FailedGetPodsMetric")[0]
    assert f"\n{name} 0\n" in host.idle_metrics()


def documented_commands():
    section = (ROOT / "docs/operations.md").read_text().split("\n## Kubernetes\n")[1]
    blocks = re.findall(r"^```sh\n(.*?)^```", section.split("\n## ")[0], re.DOTALL | re.MULTILINE)
    return "".join(blocks).replace("REGISTRY", "registry.invalid").replace("TRAINING", "training")


def mounted_secrets(cluster, pod):
    """The paths at which its container would find the keys of its secrets."""
    (container,) = pod["spec"]["containers"]
    folders = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    namespace = pod["metadata"]["namespace"]
    return {
        str(Path(folders[volume["name"]], key))
        for volume in pod["spec"]["volumes"]
        if "secret" in volume
        for key in cluster.get(namespace, "secret", volume["secret"]["secretName"])["data"]
    }


def test_the_manuals_commands_give_pods_their_files(cluster, manifests, tmp_path):
    shutil.copytree(cluster.host.secrets, tmp_path, dirs_exist_ok=True)
    cluster.kubectl("create", "namespace", "training")
    deployments.output("bash", "-ec", documented_commands(), cwd=tmp_path, env=cluster.environment)

    for pod in cluster.wait_for_pods("quantd", 2) + cluster.wait_for_pods("training", 1):
        (container,) = pod["spec"]["containers"]
        assert container["image"].startswith("registry.invalid/quantd:")
        paths = {each["value"] for each in container["env"] if each["value"].startswith("/")}
        assert paths and paths == mounted_secrets(cluster, pod)
    assert len(cluster.get("quantd", "hpa/quantd")["spec"]["metrics"]) == 2

    clients, _ = cluster.get("quantd", "networkpolicy/quantd")["spec"]["ingress"]
    wanted = clients["from"][0]["namespaceSelector"]["matchLabels"]
    assert wanted.items() <= cluster.get("", "namespace/training")["metadata"]["labels"].items()


POD, JOB, SCALING = "base/deployment.yaml", "job/job.yaml", f"{COMPONENT}/scaling.yaml"
# What is applied, a file, some of its text, what replaces that, and what Kubernetes then says.
PLANTED = [
    (["base"], POD, "readinessProbe", "readynessProbe", "unknown field"),
    (["base"], POD, "{name: tokens, mountPath", "{name: token, mountPath", "Not found"),
    (["cpu"], "cpu/deployment.yaml", "maxSurge: 1", "maxSurge: 0", "may not be 0"),
    (["base", COMPONENT], SCALING, 'averageValue: "4"', 'value: "4"', "averageValue"),
    (["job"], JOB, "restartPolicy: Never", "restartPolicy: OnFailure", "restartPolicy"),
    (["base"], POD, "Escalation: false", "Escalation: true", "allowPrivilegeEscalation"),
    (["job"], JOB, "runAsNonRoot: true", "runAsNonRoot: false", "runAsNonRoot"),
]


@pytest.mark.parametrize(
    ("applied", "file", "old", "new", "message"), PLANTED, ids=[row[-1] for row in PLANTED]
)
def test_a_planted_error_is_refused(cluster, manifests, applied, file, old, new, message):
    text = (manifests / file).read_text()
    assert old in text
    (manifests / file).write_text(text.replace(old, new, 1))
    with pytest.raises(AssertionError, match=message):
        cluster.wait_for_pods(apply(cluster, manifests, *applied), 1 if "job" in applied else 2)
