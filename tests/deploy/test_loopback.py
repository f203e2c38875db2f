"""Runs the settings of compose and Kubernetes on loopback. Only addresses and paths change."""

import shutil
import signal
import socket
import socketserver
import struct
import subprocess
import threading
import time
from pathlib import Path

import deployments
import numpy as np
import safetensors.numpy
from conftest import free_port, get
from deployments import ROOT

ADDRESSES = [f"127.0.0.{index}" for index in range(2, 10)]


def mount(host, name, files, environment):
    """Copies `files`, given by their paths in a container, and points the environment at them."""
    root = host.folder / name
    for target, source in files.items():
        copy = root / Path(target).relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    return {
        key: f"{root}{value}" if value[0] == "/" else value for key, value in environment.items()
    }


def mount_secrets(host, project, name):
    service = project["services"][name]
    files = {
        Path("/run/secrets", secret["target"]): project["secrets"][secret["source"]]["file"]
        for secret in service["secrets"]
    }
    return mount(host, name, files, service["environment"])


def administer(host, port, script):
    server = ["-h", host.folder / "database", "-p", port, "-U", "postgres"]
    deployments.output("psql", "-v", "ON_ERROR_STOP=1", *server, input=script)


def start_postgres(host, project):
    """Sets it up as the official image would. Returns the variables that lead libpq to it."""
    service = project["services"]["postgres"]
    environment = mount_secrets(host, project, "postgres")
    port, folder, rules = str(free_port()), host.folder / "database", host.folder / "pg_hba.conf"
    folder.mkdir()
    rules.write_text("local all all trust\nhost all all all scram-sha-256\n")
    options = ["-c", "listen_addresses=127.0.0.1", "-p", port, "-c", f"hba_file={rules}"]
    command = [ROOT / "tests/support/postgres", folder, *service["command"][1:], *options]
    host.start(command, stop=lambda process: process.send_signal(signal.SIGQUIT))
    probe = [*service["healthcheck"]["test"][1:], f"--port={port}"]
    host.wait_until(lambda: subprocess.run(probe, capture_output=True).returncode == 0)

    user = environment["POSTGRES_USER"]
    password = Path(environment["POSTGRES_PASSWORD_FILE"]).read_text().strip()
    script = f"CREATE USER {user} PASSWORD '{password}'; CREATE DATABASE {user} OWNER {user};"
    administer(host, port, script)
    return {"PGHOSTADDR": "127.0.0.1", "PGPORT": port}


def start_dns(host, name, addresses):
    """Gives `name` an address for each replica, as Docker's resolver does. Returns its own."""
    question = bytes([len(name)]) + name.encode() + struct.pack("!BHH", 0, 1, 1)

    def answer(request, peer, _):
        query, channel = request
        asked = query[12 : query.index(0, 12) + 5]
        found = addresses if asked == question else []
        reply = query[:2] + struct.pack("!5H", 0x8180, 1, len(found), 0, 0) + asked
        for address in found:
            reply += struct.pack("!3HIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(address)
        channel.sendto(reply, peer)

    server = host.stack.enter_context(socketserver.UDPServer(("127.0.0.1", 0), answer))
    threading.Thread(target=server.serve_forever, args=[0.05]).start()
    host.stack.callback(server.shutdown)
    return "{}:{}".format(*server.server_address)


def quantized_something(address, http_port):
    lines = get(f"http://{address}:{http_port}/metrics").splitlines()
    calls = [line for line in lines if line.startswith("quantd_calls_total") and "Quantize" in line]
    return any(float(line.split()[-1]) for line in calls)


def test_compose(host):
    project = deployments.compose("compose.yaml", SECRETS=str(host.secrets))
    quantd, proxy = project["services"]["quantd"], project["services"]["proxy"]
    port, http_port, front, operators = (free_port() for _ in range(4))
    addresses = ADDRESSES[: quantd["deploy"]["replicas"]]

    def healthy(address):
        place = f"{address}/{http_port}"
        test = [word.replace("127.0.0.1/8080", place) for word in quantd["healthcheck"]["test"]]
        assert place in test[-1]
        return subprocess.run(test[1:], capture_output=True, timeout=10).returncode == 0

    database = start_postgres(host, project)
    environment = mount_secrets(host, project, "quantd") | database
    replicas = [host.replica(environment, address, port, http_port) for address in addresses]
    assert all(map(healthy, addresses))

    environment = mount_secrets(host, project, "proxy") | {
        "QUANTD_PROXY_LISTEN": f"127.0.0.1:{front}",
        "QUANTD_PROXY_HTTP_LISTEN": f"127.0.0.1:{operators}",
        "QUANTD_PROXY_REPLICA_PORT": str(port),
        "QUANTD_PROXY_REPLICA_HTTP_PORT": str(http_port),
        "QUANTD_PROXY_NAMESERVER": start_dns(host, "quantd", addresses),
    }
    haproxy = shutil.which("haproxy") or "/usr/sbin/haproxy"
    master = host.start([haproxy, "-W", "-db", "-f", proxy["volumes"][0]["source"]], environment)
    stats = f"http://127.0.0.1:{operators}/stats;csv"
    host.wait_until(lambda: (get(stats) or "").count(",L7OK,") == len(addresses))

    host.check_main_job("all", f"--server=localhost:{front}")
    assert sum(quantized_something(address, http_port) for address in addresses) > 1

    replicas[0].terminate()
    host.wait_until(lambda: not healthy(addresses[0]))
    host.check_main_job("one-stopping", f"--server=localhost:{front}")
    assert replicas[0].wait(30) == 0

    # Every secret is replaced, and the replicas are not restarted.
    deployments.output(deployments.DEPLOY / "make-secrets", host.folder / "new")
    for file in (host.folder / "new").iterdir():
        shutil.copy(file, host.secrets)
    for service in ("quantd", "proxy"):
        mount_secrets(host, project, service)
    password = (host.secrets / "postgres-password").read_text().strip()
    script = f"""ALTER USER quantd PASSWORD '{password}';
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'quantd';"""
    administer(host, database["PGPORT"], script)
    master.send_signal(signal.SIGUSR2)
    time.sleep(3)  # Replicas read their files every second.
    host.check_main_job("rotated", f"--server=localhost:{front}")
    for secret in ("token", "postgres-password"):
        assert (host.secrets / secret).read_text().strip() not in host.logs()


def test_kubernetes(host):
    objects = deployments.kubernetes("cpu")
    pod = deployments.pod(objects)
    (container,) = pod["containers"]
    # The secrets that docs/operations.md says to create.
    keys = {
        "quantd-tls": ["tls.crt", "tls.key"],
        "quantd-tenants": ["tenants.json"],
        "quantd-postgres": ["pg_service.conf"],
    }
    volumes = {volume["name"]: volume["secret"]["secretName"] for volume in pod["volumes"]}
    files = {
        Path(mounted["mountPath"], key): host.secrets / key
        for mounted in container["volumeMounts"]
        for key in keys[volumes[mounted["name"]]]
    }
    environment = mount(host, "pod", files, deployments.pod_environment(objects))
    environment |= start_postgres(
        host, deployments.compose("compose.yaml", SECRETS=str(host.secrets))
    )

    port, http_port = free_port(), free_port()
    addresses = ADDRESSES[: objects["HorizontalPodAutoscaler"]["spec"]["minReplicas"]]
    for address in addresses:
        host.replica(environment, address, port, http_port)
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            path = container[probe]["httpGet"]["path"]
            assert get(f"http://{address}:{http_port}{path}") is not None, probe

    service = "{name}.{namespace}.svc".format(**objects["Service"]["metadata"])
    target = "ipv4:" + ",".join(f"{address}:{port}" for address in addresses)
    host.check_main_job("round-robin", f"--server={target}", f"--tls-server-name={service}")
    assert all(quantized_something(address, http_port) for address in addresses)


def test_the_job_goes_on_after_an_eviction(host):
    objects = deployments.kubernetes("job")
    (container,) = deployments.pod(objects, "Job")["containers"]
    mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
    files = {Path(mounts["client"], key): host.secrets / key for key in ("ca.crt", "token")}
    environment = mount(host, "job", files, deployments.pod_environment(objects, "Job"))
    service = deployments.kubernetes("base")["Service"]
    address = "{name}.{namespace}.svc".format(**service["metadata"])
    assert environment["QUANTD_SERVER"] == f"{address}:{service['spec']['ports'][0]['port']}"

    port = free_port()
    environment["QUANTD_SERVER"] = f"localhost:{port}"
    secrets = {"TLS_CERT": "tls.crt", "TLS_KEY": "tls.key", "TENANTS": "tenants.json"}
    settings = {f"QUANTD_{name}": str(host.secrets / file) for name, file in secrets.items()}
    settings |= {"QUANTD_STORE": "sqlite::memory:", "QUANTD_BACKEND": "cpu"}
    replica = host.replica(settings, "127.0.0.1", port, free_port())

    model, output = host.work / "model", host.work / "model-fp8"
    model.mkdir()
    (model / "config.json").write_text("{}")
    weight = np.random.default_rng(0).standard_normal((1024, 2048), np.float32)
    tensors = {f"layers.{index}.proj.weight": weight + index for index in range(48)}
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    (model / "model.safetensors").chmod(0o644)  # The job may run as another user.
    program, *arguments = container["command"] + container["args"]
    command = [host.programs / program]
    command += [word.replace(mounts["models"], str(host.work)) for word in arguments]

    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as first:
        while not Path(f"{output}.quantd-partial/checkpoint-1").exists():
            assert first.poll() is None, first.stderr.read()
        replica.send_signal(signal.SIGSTOP)  # So that it cannot finish first.
        first.terminate()
        assert "the finished work is kept" in first.stderr.read()
        replica.send_signal(signal.SIGCONT)
    (fatal,) = (
        rule
        for rule in objects["Job"]["spec"]["podFailurePolicy"]["rules"]
        if rule["action"] == "FailJob"
    )
    assert first.returncode not in [0, *fatal["onExitCodes"]["values"]]
    assert (
        subprocess.run([*command, "--wrong"], capture_output=True).returncode
        in fatal["onExitCodes"]["values"]
    )

    deployments.output(*command, env=environment)
    host.quantctl("quantize", model, "--recipe=fp8", "--output=unbroken")
    resumed, unbroken = (
        folder / "model.safetensors" for folder in (output, host.work / "unbroken")
    )
    assert resumed.read_bytes() == unbroken.read_bytes()
