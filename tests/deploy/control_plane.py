"""etcd, the Kubernetes API server and its controllers, on loopback.

There is no node, so pods are admitted and stay pending.
"""

import json
import os
import secrets
import subprocess

import deployments
from conftest import free_port

# The API server takes a Deployment or a Job whose pods it will refuse. These create the pods.
CONTROLLERS = "deployment,replicaset,job,serviceaccount,horizontalpodautoscaling,disruption"


class ControlPlane:
    def __init__(self, host):
        self.host = host
        # Nothing else is inherited, so no command can find a cluster of the user's.
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(host.work),
            "KUBECONFIG": str(host.work / "kubeconfig"),
        }
        self._start_api_server(self._start_etcd())
        self._start(
            "kube-controller-manager",
            f"--kubeconfig={self.environment['KUBECONFIG']}",
            "--secure-port=0",
            "--leader-elect=false",
            f"--controllers={CONTROLLERS}",
            "--horizontal-pod-autoscaler-sync-period=1s",
        )

    def kubectl(self, *arguments, **options):
        return deployments.output("kubectl", *arguments, env=self.environment, **options)

    def succeeds(self, *arguments):
        options = {"env": self.environment, "capture_output": True, "timeout": 60}
        return subprocess.run(["kubectl", *arguments], **options).returncode == 0

    def get(self, namespace, *what):
        return json.loads(self.kubectl("get", f"--namespace={namespace}", "--output=json", *what))

    def events(self, namespace, reason):
        found = self.get(namespace, "events", f"--field-selector=reason={reason}")["items"]
        return [event["message"] for event in found]

    def wait_until(self, condition):
        self.host.wait_until(condition, pause=0.3)

    def wait_for_pods(self, namespace, count):
        """Returns them, or fails with the reason why they are refused."""

        def admitted():
            refusals = self.events(namespace, "FailedCreate")
            # A new namespace gets its service account a moment later.
            assert not [each for each in refusals if "service account" not in each], refusals
            return len(self.get(namespace, "pods")["items"]) == count

        self.wait_until(admitted)
        return self.get(namespace, "pods")["items"]

    def _start(self, *command):
        self.host.start(command, self.environment, subprocess.Popen.kill)

    def _start_etcd(self):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        return clients

    def _start_api_server(self, etcd):
        port, token, work = free_port(), secrets.token_hex(16), self.host.work
        url = f"https://127.0.0.1:{port}"
        (work / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        deployments.output("openssl", "genrsa", "-out", work / "accounts.key", "2048")
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # The others refuse a loopback address.
            f"--secure-port={port}",
            "--cert-dir=certificates",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--service-account-issuer={url}",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        )
        authority = f"--certificate-authority={work}/certificates/apiserver.crt"
        self.kubectl("config", "set-cluster", "test", f"--server={url}", authority)
        self.kubectl("config", "set-credentials", "admin", f"--token={token}")
        self.kubectl("config", "set-context", "test", "--cluster=test", "--user=admin")
        self.kubectl("config", "use-context", "test")
        self.wait_until(lambda: self.succeeds("get", "--raw=/readyz"))
