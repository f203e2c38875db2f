"""A stand-in for containers: processes on loopback, with the settings that they would get."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import deployments
import numpy as np
import pytest
import safetensors.numpy
from deployments import DEPLOY, ROOT


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(url):
    """The page, or None unless the answer is 200."""
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, timeout=5) as response:
            return response.read().decode()
    except OSError:
        return None


class Host:
    """Runs the programs in build/bin or, given STAGED_ROOT, those of the image as its user."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.stack = stack
        self.running = {}
        self.user = {}
        self.programs = ROOT / "build/bin"
        if "STAGED_ROOT" in os.environ:
            # A copy shows that the programs work wherever they are put.
            self.root = shutil.copytree(os.environ["STAGED_ROOT"], folder / "root")
            self.programs = self.root / "opt/quantd/bin"
            if os.geteuid() == 0:
                user, group = map(int, deployments.instructions("USER")[-1].split(":"))
                self.user = {"user": user, "group": group, "extra_groups": []}
        self.work = folder / "work"
        self.work.mkdir()
        if self.user:
            os.chown(self.work, self.user["user"], self.user["group"])
        self.secrets = folder / "secrets"
        deployments.output(DEPLOY / "make-secrets", self.secrets)
        self.secrets.chmod(0o755)

    def start(self, command, environment=None, stop=subprocess.Popen.terminate, **options):
        log = self.folder / f"{len(self.running)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                command, env=environment, stdout=file, stderr=file, cwd=self.work, **options
            )
        self.running[process] = log
        self.stack.callback(process.wait, 30)
        self.stack.callback(stop, process)
        return process

    def wait_until(self, condition, pause=0.05):
        deadline = time.monotonic() + 60
        while not condition():
            died = any(process.poll() for process in self.running)
            assert not died and time.monotonic() < deadline, self.logs()
            time.sleep(pause)

    def logs(self):
        return "\n".join(log.read_text() for log in self.running.values())

    def replica(self, environment, address, port, http_port):
        listen = {
            "QUANTD_LISTEN": f"{address}:{port}",
            "QUANTD_HTTP_LISTEN": f"{address}:{http_port}",
        }
        environment = deployments.image_environment() | environment | listen
        command = [self.programs / "quantd"]
        process = self.start(command, environment, subprocess.Popen.kill, **self.user)
        self.wait_until(lambda: get(f"http://{address}:{http_port}/readyz") is not None)
        return process

    def idle_metrics(self):
        """Those of a new server that has had no call."""
        port = free_port()
        settings = {"QUANTD_STORE": "sqlite::memory:", "QUANTD_BACKEND": "cpu"}
        self.replica(settings, "127.0.0.1", free_port(), port)
        return get(f"http://127.0.0.1:{port}/metrics")

    def quantctl(self, *arguments):
        command = [self.programs / "quantctl", *arguments]
        return deployments.output(*command, cwd=self.work, env={}, **self.user)

    def credentials(self):
        return [f"--tls-ca={self.secrets}/ca.crt", f"--token-file={self.secrets}/token"]

    def check_main_job(self, session, *server):
        """Calibrates and quantizes there, and expects the bytes of build/bin's embedded server."""
        random = np.random.default_rng(0)
        for file, suffix in (("inputs", ""), ("model", ".weight")):
            tensors = {
                f"layer{index}{suffix}": random.standard_normal((256, 1024), np.float32)
                for index in range(8)
            }
            (self.work / f"{file}.safetensors").write_bytes(safetensors.numpy.save(tensors))

        def embedded(*arguments):
            command = [ROOT / "build/bin/quantctl", *arguments, f"--store=sqlite:{session}.db"]
            deployments.output(*command, cwd=self.work)

        def served(*arguments):
            self.quantctl(*arguments, *server, *self.credentials())

        artifacts = []
        for run in (embedded, served):
            output = self.work / f"{session}-{run.__name__}.safetensors"
            run("observe", "inputs.safetensors", "--raw", f"--session={session}")
            run("quantize", "model.safetensors", "--recipe=smoothquant", f"--session={session}",
                f"--output={output}")  # fmt: skip
            artifacts.append(output.read_bytes())
        assert artifacts[0] == artifacts[1]


@contextlib.contextmanager
def new_host():
    # Other users cannot enter pytest's own folders.
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.chmod(folder, 0o755)
        yield Host(Path(folder), stack)


@pytest.fixture
def host():
    with new_host() as made:
        yield made
