"""PostgreSQL, quantd and HAProxy as child processes that can be stopped and started again."""

import contextlib
import csv
import http.client
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from waiting import PATIENCE, wait_until

ROOT = Path(__file__).parents[2]

# Below the kernel's ephemeral range, so that no connection takes a port while its owner is down.
_ports = iter(random.SystemRandom().sample(range(20_000, 32_000), 12_000))


def free_port():
    for port in _ports:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise RuntimeError("no port is free")


def http_get(host, port, path):
    """Returns the status and the body. The status is None if nothing answers."""
    connection = http.client.HTTPConnection(host, port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except (OSError, http.client.HTTPException) as error:
        return None, str(error)
    finally:
        connection.close()


class Process:
    """All of its runs append to one log. It inherits none of the caller's settings for quantd."""

    stop_signal = signal.SIGKILL

    def __init__(self, log, command, environment=None):
        self.log, self.command, self.environment = log, command, environment or {}
        self.child = None
        log.touch()

    def start(self, **options):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("QUANTD_", "PG"))}
        with self.log.open("a") as log:
            self.child = subprocess.Popen(
                [str(argument) for argument in self.command],
                env=inherited | {name: str(value) for name, value in self.environment.items()},
                **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options,
            )

    def running(self):
        return self.child is not None and self.child.poll() is None

    def check_running(self):
        assert self.running(), f"{self.log.stem} has ended:\n" + "\n".join(self.lines()[-20:])

    def send(self, number):
        self.child.send_signal(number)

    def wait(self):
        return self.child.wait(PATIENCE)

    def stop(self, number=None):
        if self.running():
            self.send(number or self.stop_signal)
            self.wait()

    def wait_until(self, condition, what):
        """Fails at once if the process ends."""
        return wait_until(lambda: self.check_running() or condition(), f"{self.log.stem} {what}")

    def lines(self):
        return self.log.read_text(errors="replace").split("\n")[:-1]

    def command_line(self):
        return Path(f"/proc/{self.child.pid}/cmdline").read_text().replace("\0", " ")


class Postgres(Process):
    """Over TCP it admits only the user `quantd`, by password: to its database, or as a standby."""

    stop_signal = signal.SIGQUIT  # No checkpoint is written, so the next start recovers.

    def __init__(self, log, folder, password):
        self.folder, self.password, self.port = folder, password, free_port()
        rules = folder / "hba.conf"
        rules.write_text(
            "local all all trust\nhost quantd,replication quantd 127.0.0.1/32 scram-sha-256\n"
        )
        rules.chmod(0o644)
        settings = ["listen_addresses=127.0.0.1", f"hba_file={rules}", "shared_buffers=32MB"]
        options = [word for setting in settings for word in ("-c", setting)]
        super().__init__(log, [ROOT / "tests/support/postgres", folder, "-p", self.port, *options])

    def start(self):
        first = self.child is None and "STANDBY_OF" not in self.environment
        super().start()
        self.wait_until(lambda: self._run("SELECT 1").returncode == 0, "to answer")
        if first:
            self.sql(f"CREATE USER quantd PASSWORD '{self.password}'")
            self.sql("CREATE DATABASE quantd OWNER quantd")

    def start_as_standby(self, primary, port):
        """Copies `primary` by way of `port`. Its commits then wait until this server has them."""
        primary.sql("ALTER USER quantd REPLICATION")
        self.environment["STANDBY_OF"] = primary.url(port)
        self.start()
        # After the copy, or this server would wait for a standby of its own once it is promoted.
        primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'; SELECT pg_reload_conf()")
        state = "SELECT sync_state FROM pg_stat_replication"
        self.wait_until(lambda: primary.sql(state) == ["sync"], "to be synchronous")

    def url(self, *ports):
        """With `ports`, of the servers there, to be tried in that order."""
        places = ",".join(f"127.0.0.1:{port}" for port in ports or [self.port])
        return f"postgresql://quantd:{self.password}@{places}/quantd?sslmode=disable"

    def sql(self, statement, database="postgres"):
        done = self._run(statement, database)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    @contextlib.contextmanager
    def holding(self, statement, database):
        """Keeps a transaction open that has run `statement`."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(self._psql(database), **pipes) as psql:
            print(f"BEGIN; {statement}; SELECT 'held';", file=psql.stdin, flush=True)
            assert psql.stdout.readline() == "held\n"
            yield

    def _run(self, statement, database="postgres"):
        return subprocess.run(self._psql(database), input=statement, capture_output=True, text=True)

    def _psql(self, database):
        place = ["-h", self.folder, "-p", str(self.port), "-U", "postgres", "-d", database]
        return ["psql", "-XAtq", "-v", "ON_ERROR_STOP=1", *place]


class Replica(Process):
    """`flags` are quantd's, given through the environment as a container would give them."""

    def __init__(self, log, host="127.0.0.1", ports=None, **flags):
        self.name, self.host = log.stem, host
        self.port, self.http_port = ports or (free_port(), free_port())
        self.address = f"{host}:{self.port}"
        flags |= {"listen": self.address, "http_listen": f"{host}:{self.http_port}"}
        environment = {f"QUANTD_{name.upper()}": value for name, value in flags.items()}
        super().__init__(log, ["quantd"], environment)

    def status(self, path):
        return http_get(self.host, self.http_port, path)[0]

    def wait_until_ready(self):
        self.wait_until(lambda: self.status("/readyz") == 200, "to be ready")

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        status, text = http_get(self.host, self.http_port, "/metrics")
        assert status == 200, text
        series = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", text, re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for has, value in series if all(pair in has for pair in wanted))

    def active(self, method):
        return int(self.metric("quantd_active_calls", method=method))

    def reserved_bytes(self):
        return self.metric("quantd_memory_reserved_bytes")

    def events(self, since=0):
        """From line `since` on. gRPC's own lines, which are not JSON, are left out."""
        return [json.loads(line) for line in self.lines()[since:] if line.startswith("{")]

    def calls(self, method, since=0):
        return [event for event in self.events(since) if event.get("method") == method]

    def peak_resident_bytes(self):
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10


class Proxy(Process):
    """HAProxy with the shipped configuration. `settings` are its variables, less their prefix."""

    def __init__(self, log, **settings):
        self.port, self.http_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        settings |= {"listen": self.address, "http_listen": f"127.0.0.1:{self.http_port}"}
        environment = {f"QUANTD_PROXY_{name.upper()}": value for name, value in settings.items()}
        program = shutil.which("haproxy") or "/usr/sbin/haproxy"
        # With -dW, a warning about the configuration is an error.
        command = [program, "-db", "-dW", "-f", ROOT / "deploy/haproxy.cfg"]
        super().__init__(log, command, environment)

    def start(self):
        super().start()
        self.wait_until(lambda: self.status("/stats") == 200, "to listen")

    def status(self, path):
        return http_get("127.0.0.1", self.http_port, path)[0]

    def servers(self):
        """HAProxy's statistics of each replica, by name."""
        status, text = http_get("127.0.0.1", self.http_port, "/stats;csv")
        assert status == 200, text
        rows = csv.DictReader(text.splitlines())
        return {row["svname"]: row for row in rows if row["svname"].startswith("replica")}

    def wait_for_state(self, replica, state):
        self.wait_until(
            lambda: self.servers()[replica.name]["status"] == state,
            f"to see {replica.name} {state}",
        )

    def calls(self, method, since=0):
        """The fields logged for calls that have ended, from line `since` on."""
        lines = [line for line in self.lines()[since:] if f"/{method} " in line]
        return [dict(re.findall(r"(\w+)=(\S+)", line)) for line in lines]
