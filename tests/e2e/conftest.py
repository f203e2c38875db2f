import importlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[2]
GRPC_LOG = re.compile(r"[EWI]\d{4} ")  # Such as of a failed handshake.


@pytest.fixture(scope="session")
def build():
    return ROOT / "build"


@pytest.fixture
def start_server(build, tmp_path_factory):
    """Starts a quantd on free ports; `events()` gives its log."""
    servers = []

    def start(*flags, preexec_fn=None, **variables):
        folder = tmp_path_factory.mktemp("server")
        log = folder / "log"

        def events(name=None):
            lines = [line for line in log.read_text().split("\n")[:-1] if not GRPC_LOG.match(line)]
            return [event for event in map(json.loads, lines) if name in (None, event["event"])]

        environment = {
            **os.environ,
            "QUANTD_LISTEN": "127.0.0.1:0",
            "QUANTD_HTTP_LISTEN": "127.0.0.1:0",
            "QUANTD_STORE": f"sqlite:{folder}/db",
            **variables,
        }
        with log.open("w") as errors:
            process = subprocess.Popen(
                [build / "bin/quantd", *flags],
                stderr=errors,
                env=environment,
                preexec_fn=preexec_fn,
            )
        servers.append(process)
        while not events("serving http"):
            assert process.poll() is None, log.read_text()
            time.sleep(0.01)
        address, http = (events(name)[0]["address"] for name in ("serving", "serving http"))
        return SimpleNamespace(address=address, http=http, events=events, log=log, process=process)

    yield start
    for process in servers:
        process.terminate()
    assert [process.wait() for process in servers] == [0] * len(servers)


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def eventually():
    """Waits for a condition. The limit is only there to end a test that has failed."""

    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    return wait


@pytest.fixture
def quantctl(build, tmp_path, tmp_path_factory, monkeypatch):
    """Runs quantctl in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))

    def run(*arguments, status=0, **options):
        command = [build / "bin/quantctl", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert status in (None, done.returncode), done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def protocol(build, tmp_path_factory):
    """Generates the stubs, and returns a function that imports one of their modules."""
    protos, folder = build.parent / "proto", tmp_path_factory.mktemp("stubs")
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}", *outputs]
    subprocess.run([*command, *protos.glob("quantd/v1/*.proto")], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield lambda name: importlib.import_module(f"quantd.v1.{name}")


@pytest.fixture
def make_net(quantctl):
    def run(tensors, *options, output="net.nnue", status=0):
        save_file(tensors, "trainer.safetensors")
        arguments = ["trainer.safetensors", "--recipe", "nnue", "-o", output, *options]
        return quantctl("quantize", *arguments, status=status)

    return run
