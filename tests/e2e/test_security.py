"""TLS, tokens and quotas, between quantd and quantctl."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

TOKENS = {"a": "token-of-a-0123456789", "b": "token-of-b-0123456789"}
QUICK = ["--connect-timeout", "500ms"]


def issue(name, authority=None):
    """Writes NAME.crt and NAME.key, for the host quantd.test."""
    command = (
        f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    )
    command += f" -keyout {name}.key -out {name}.crt -addext subjectAltName=DNS:quantd.test"
    if authority:
        command += f" -CA {authority}.crt -CAkey {authority}.key"
    subprocess.run(command.split(), check=True, capture_output=True)


def write_tokens(tokens=TOKENS, **quotas):
    tenants = [{"name": name, "tokens": [token], **quotas} for name, token in tokens.items()]
    Path("next").write_text(json.dumps({"tenants": tenants}))
    Path("next").replace("tenants.json")


def holding(token):
    return {"env": {**os.environ, "QUANTD_TOKEN": token}}


@pytest.fixture(autouse=True)
def files(quantctl):
    for authority, holder in [("ca", "server"), ("other-ca", "other")]:
        issue(authority)
        issue(holder, authority)
    issue("client", "ca")
    write_tokens()
    save_file({"x": np.ones((2, 8), np.float32)}, "batch.safetensors")


def identity(name):
    return ["--tls-cert", f"{name}.crt", "--tls-key", f"{name}.key"]


def trusting(server, authority="ca", name="quantd.test"):
    return ["--server", server.address, "--tls-ca", f"{authority}.crt", "--tls-server-name", name]


def test_each_side_checks_the_other(quantctl, start_server):
    server = start_server(*identity("server"), "--tls-client-ca", "ca.crt")
    quantctl("info", *trusting(server), *identity("client"))
    for flags in [
        trusting(server),
        [*trusting(server), *identity("other")],
        [*trusting(server, "other-ca"), *identity("client")],
        [*trusting(server, name="elsewhere.test"), *identity("client")],
        ["--server", server.address, "--tls-server-name", "quantd.test", *identity("client")],
    ]:
        assert "the other's certificate" in quantctl("info", *flags, *QUICK, status=1).stderr
    assert "needs TLS" in quantctl("info", "--server", server.address, *QUICK, status=1).stderr
    assert len(server.events("call")) == 2  # Connecting, and `info`.


def test_certificates_are_reloaded(quantctl, start_server, eventually):
    for name in ("server", "other"):
        Path(name).mkdir()
        for kind in ("crt", "key"):
            Path(f"{name}.{kind}").rename(f"{name}/tls.{kind}")
    Path("current").symlink_to("server")
    server = start_server(*identity("current/tls"))
    quantctl("info", *trusting(server))
    Path("next").symlink_to("other")
    Path("next").replace("current")
    eventually(lambda: quantctl("info", *trusting(server, "other-ca"), *QUICK, status=None).stdout)
    quantctl("info", *trusting(server), *QUICK, status=1)
    Path("current/tls.crt").write_text("cut short")
    eventually(lambda: server.events("tls files broken"))


def test_tenants_are_apart_and_tokens_are_reloaded(quantctl, start_server, eventually):
    server = start_server(*identity("server"), "--tenants", "tenants.json")
    remote = trusting(server)
    Path("token").write_text(f"{TOKENS['a']}\r\n", encoding="utf-16")
    quantctl("observe", "batch.safetensors", "--session", "s", *remote, "--token-file", "token")
    quantctl("sessions", "show", "s", *remote, **holding(TOKENS["a"]))
    done = quantctl("sessions", "show", "s", *remote, status=1, **holding(TOKENS["b"]))
    assert "NOT_FOUND" in done.stderr
    assert "set QUANTD_TOKEN" in quantctl("info", *remote, status=1).stderr

    fresh = "a-fresh-token-0123456789"
    Path("tenants.json").write_text(f'{{"tenants": [\n{{"tokens": ["{fresh}\n')
    eventually(lambda: any("line 2" in e["message"] for e in server.events("tokens not reloaded")))
    quantctl("info", *remote, **holding(TOKENS["a"]))
    assert "not known" in quantctl("info", *remote, status=1, **holding(fresh)).stderr
    write_tokens({"a": fresh})
    eventually(lambda: server.events("tokens reloaded"))
    quantctl("sessions", "show", "s", *remote, **holding(fresh))
    quantctl("info", *remote, status=1, **holding(TOKENS["a"]))
    assert "0123456789" not in server.log.read_text()
    assert {event.get("tenant") for event in server.events("call")} == {"a", "b", None}


@pytest.mark.parametrize(
    ("quota", "message"),
    [
        ({"max_sessions": 1}, 'RESOURCE_EXHAUSTED: tenant "a" would have 2 sessions'),
        ({"max_statistics_bytes": 100}, "128 bytes of statistics, but its quota is 100"),
    ],
)
def test_a_quota_stops_only_its_tenant(quantctl, start_server, quota, message):
    write_tokens(**quota)
    server = start_server("--tenants", "tenants.json")
    observe = ["observe", "batch.safetensors", "--server", server.address, "--session"]
    quantctl(*observe, "one", **holding(TOKENS["a"]))
    assert message in quantctl(*observe, "two", status=1, **holding(TOKENS["a"])).stderr
    quantctl(*observe, "two", **holding(TOKENS["b"]))
    quantctl("sessions", "delete", "one", "--server", server.address, **holding(TOKENS["a"]))
    quantctl(*observe, "two", **holding(TOKENS["a"]))


def test_calls_beyond_the_quota_wait_their_turn(quantctl, start_server):
    write_tokens(max_calls=1)
    server = start_server("--tenants", "tenants.json")
    save_file({f"{i}.weight": np.ones((1024, 1024), np.float32) for i in range(8)}, "m.safetensors")
    command = [
        "m.safetensors",
        "-o",
        "q.safetensors",
        "--recipe",
        "int8",
        "--server",
        server.address,
    ]
    quantctl("quantize", *command, **holding(TOKENS["a"]))
    assert any("has the 1 calls" in event.get("message", "") for event in server.events("call"))


@pytest.mark.parametrize(
    ("flags", "tokens", "message"),
    [
        (["--listen", "0.0.0.0:0"], None, "in unencrypted"),
        (["--tls-cert", "server.crt"], None, "give both files"),
        (
            ["--tls-cert", "server.crt", "--tls-key", "other.key"],
            None,
            "not that of the certificate",
        ),
        (["--tls-cert", "server.key", "--tls-key", "server.key"], None, "not a certificate"),
        (identity("missing"), None, "No such file"),
        (["--tls-client-ca", "ca.crt"], None, "needs TLS"),
        ([], b'{"tenants": [{"name": "a", "tokens": ["0123456789"]}]}', "from 16 to"),
        ([], b'{"tenants": [{"name": "a", "tokens": [], "0123456789": 1}]}', "a field other than"),
        ([], b'{"tenants": [{"name": "a", "tokens": [], "max_calls": -1}]}', "0 or more"),
        (
            [],
            b'{"tenants": [{"name": "a", "tokens": ["%s", "%s"]}]}' % (b"x" * 16, b"x" * 16),
            "before",
        ),
        ([], b'{"tenants": [{"name": "a", "tokens": [], "tokens": []}]}', "a field twice"),
        (["--tenants", '{"tokens": ["0123456789"]}'], None, "not its contents"),
        ([], b"a 0123456789-0123456789", "line 1 is not JSON"),
        ([], '{"tenants": []}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_setup_is_refused_at_the_start(build, flags, tokens, message):
    if tokens:
        Path("tenants.json").write_bytes(tokens)
    command = [build / "bin/quantd", "--listen", "127.0.0.1:0", "--tenants", "tenants.json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and message in done.stderr and "0123456789" not in done.stderr


def test_a_password_is_wiped_from_the_command_line(start_server, quantctl):
    url = "postgresql://user:hunter2@/db?password=hunter3&host=/none"
    server = start_server("--store", url, "--store", "sqlite::memory:")
    assert b"hunter" not in Path(f"/proc/{server.process.pid}/cmdline").read_bytes()
    assert server.events("password shown") and "hunter" not in server.log.read_text()
    assert "hunter" not in quantctl("info", url, status=2).stderr


def test_a_token_may_come_by_a_pipe_and_is_never_repeated(quantctl, start_server):
    write_tokens(max_calls=0)
    remote = ["--server", start_server("--tenants", "tenants.json").address]
    quantctl("info", *remote, "--token-file", "/dev/stdin", input=TOKENS["a"])
    for flag, status in [("--token", 2), ("--token-file", 1)]:
        assert TOKENS["a"] not in quantctl("info", *remote, flag, TOKENS["a"], status=status).stderr
    environment = {**os.environ, "QUANTD_SERVER": remote[1]}
    assert "UNAUTHENTICATED" in quantctl("info", status=1, env=environment).stderr
    quantctl("info", "--backend", "cpu", env=environment)
