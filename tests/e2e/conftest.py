import json
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def build():
    return ROOT / "build"


@pytest.fixture
def server(build, tmp_path_factory):
    """A quantd on a free port; `events()` gives its log."""
    folder = tmp_path_factory.mktemp("server")
    log = folder / "log"

    def events():
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]]

    command = [build / "bin/quantd", "--listen", "127.0.0.1:0", "--store", f"sqlite:{folder}/db"]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
        try:
            while not (serving := [event for event in events() if event["event"] == "serving"]):
                assert process.poll() is None, log.read_text()
                time.sleep(0.01)
            yield SimpleNamespace(address=serving[0]["address"], events=events, process=process)
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture
def quantctl(build, tmp_path, tmp_path_factory, monkeypatch):
    """Runs quantctl in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))

    def run(*arguments, status=0, **options):
        command = [build / "bin/quantctl", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert done.returncode == status, done.stderr
        return done

    return run
