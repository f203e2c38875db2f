"""The HTTP port, and flags from the environment."""

import http.client
import os
import subprocess

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file


def get(server, path, method="GET"):
    connection = http.client.HTTPConnection(server.http, timeout=60)
    connection.request(method, path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_metrics_count_what_was_done(quantctl, start_server):
    server = start_server(QUANTD_MEMORY_BUDGET="1GiB")
    save_file({"a.weight": np.ones((256, 1024), np.float32)}, "a.safetensors")
    remote = ["--server", server.address]
    quantctl("quantize", "a.safetensors", "-o", "b.safetensors", "--recipe", "int8", *remote)
    quantctl("observe", "a.safetensors", "--session", "s", *remote)
    quantctl("sessions", "show", "none", *remote, status=1)
    families = text_string_to_metric_families(get(server, "/metrics")[1])
    values = {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }
    assert values["quantd_calls_total", "OK", "Quantize"] == 2  # One is the dry run.
    assert values["quantd_calls_total", "GetSession", "NOT_FOUND"] == 1
    assert values["quantd_call_seconds_count", "Quantize"] == 2
    assert 0 < values["quantd_bytes_total", "Quantize", "in"] - 2**20 < 1000
    assert 0 < values["quantd_bytes_total", "Quantize", "out"] - 2**18 < 3000
    assert values[("quantd_kernel_seconds_total",)] > 0
    assert values[("quantd_commit_seconds_count",)] == 1
    assert values[("quantd_memory_budget_bytes",)] == 2**30
    assert values["quantd_active_calls", "Quantize"] == values[("quantd_waiting_calls",)] == 0


def test_a_stopping_server_is_unready_but_serves_on(quantctl, start_server, eventually):
    server = start_server("--drain-delay", "5s")
    statuses = {"/livez": 200, "/readyz": 200, "/readyz?stopping=404": 200, "/": 404}
    assert {path: get(server, path)[0] for path in statuses} == statuses
    assert get(server, "/readyz", "POST")[0] == 405
    server.process.terminate()
    eventually(lambda: server.events("draining"))
    statuses |= {"/readyz": 503, "/readyz?stopping=404": 404}
    assert {path: get(server, path)[0] for path in statuses} == statuses
    quantctl("info", "--server", server.address, "--connect-timeout", "1s")


def test_a_flag_beats_its_variable_and_a_bad_variable_is_an_error(build, start_server):
    server = start_server("--memory-budget", "2GB", QUANTD_MEMORY_BUDGET="1GB")
    assert server.events("serving")[0]["memory_budget"] == 2 * 10**9
    for variables, message in [
        ({"QUANTD_DRAIN_DELAY": "soon"}, "--drain-delay"),
        ({"QUANTD_LISTEN": "0.0.0.0:0", "QUANTD_INSECURE": "false"}, "--insecure"),
        ({"QUANTD_HTTP_LISTEN": server.http}, "cannot serve HTTP"),
    ]:
        usual = {**os.environ, "QUANTD_LISTEN": "127.0.0.1:0", "QUANTD_STORE": "sqlite::memory:"}
        done = subprocess.run(
            build / "bin/quantd", env=usual | variables, capture_output=True, text=True, timeout=60
        )
        assert done.returncode and message in done.stderr


def test_a_misspelt_variable_is_named_without_its_value(start_server):
    server = start_server(QUANTD_TENANT="hunter2", QUANTD_THREADS="1")
    names = server.events("variables ignored")[0]["names"].split()
    assert "QUANTD_TENANT" in names and "QUANTD_THREADS" not in names
    assert "hunter2" not in server.log.read_text()
