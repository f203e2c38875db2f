"""A deployment on loopback: PostgreSQL, three replicas and HAProxy, with TLS and tokens."""

import contextlib
import tempfile
from pathlib import Path

from processes import Postgres, Proxy, Replica
from relay import DatabaseRelay, Relay
from stubs import Stub

import quantd


class Cluster(contextlib.ExitStack):
    """Ends all that it started on exit, and checks that no log holds a secret.

    `flags` go to every replica. `disk` is the database's folder. With `relayed`, replicas reach the
    database through `database_relay`. Nothing but the database runs before `start`.
    """

    def __init__(self, logs, credentials, *, disk=None, relayed=False, proxy=None, **flags):
        super().__init__()
        self.logs, self.credentials = logs, credentials
        self.callback(self._check_logs)
        self.database = self.new_database("postgres", disk)
        self.database_relay = self.closing(DatabaseRelay(self.database.port)) if relayed else None

        self.flags = {
            "store": self.database.url((self.database_relay or self.database).port),
            "backend": "cpu",
            "threads": 2,
            "memory_budget": "2GiB",
            "tls_cert": credentials.cert("replica"),
            "tls_key": credentials.key("replica"),
            "tls_client_ca": credentials.cert("ca"),
            "tenants": credentials.tenants_file,
            "drain_delay": "1s",
        } | flags
        self.replicas = [self.new_replica(f"replica{number}") for number in (1, 2, 3)]
        self.proxy = self.new_proxy("proxy", **proxy or {})

    def start(self):
        for replica in self.replicas:
            replica.start()
        for replica in self.replicas:
            replica.wait_until_ready()
        self.proxy.start()
        self.wait_until_whole()

    def wait_until_whole(self):
        for replica in self.replicas:
            replica.wait_until_ready()
            self.proxy.wait_for_state(replica, "UP")

    def new_database(self, name, disk=None):
        # Not among the logs, where the database's user may not be allowed.
        disk = disk or Path(self.enter_context(tempfile.TemporaryDirectory(prefix="quantd-")))
        password = self.credentials.database_password
        return self.own(Postgres(self.logs / f"{name}.log", disk, password))

    def new_replica(self, name, **flags):
        return self.own(Replica(self.logs / f"{name}.log", **self.flags | flags))

    def new_proxy(self, name, **settings):
        usual = {
            "cert": self.credentials.cert("proxy"),
            "replica_ca": self.credentials.cert("ca"),
            "replica_cert": self.credentials.cert("client"),
            "check_interval": "400ms",
            "max_connections": 256,
        }
        for number, replica in enumerate(self.replicas, 1):
            usual[f"replica_{number}"] = replica.address
            usual[f"replica_{number}_http_port"] = replica.http_port
        return self.own(Proxy(self.logs / f"{name}.log", **usual | settings))

    def new_relay(self):
        """A way to the proxy that can be broken."""
        return self.closing(Relay(self.proxy.port))

    def client(self, address=None, **options):
        """The Python client, by default through the proxy. Replicas want its certificate."""
        return quantd.connect(
            address or self.proxy.address,
            tls_ca=str(self.credentials.cert("ca")),
            tls_cert=str(self.credentials.cert("client")),
            tls_key=str(self.credentials.key("client")),
            token=self.credentials.tokens["ours"],
            **options,
        )

    def client_environment(self):
        return {
            "QUANTD_SERVER_CA": self.credentials.cert("ca"),
            "QUANTD_TOKEN_FILE": self.credentials.token_file,
        }

    def stub(self, address=None, tenant="ours", identity="client"):
        return self.stub_with(f"Bearer {self.credentials.tokens[tenant]}", address, identity)

    def stub_with(self, authorization, address=None, identity="client"):
        address = address or self.proxy.address
        return self.closing(Stub(address, self.credentials, authorization, identity))

    def total(self, metric, **labels):
        return sum(replica.metric(metric, **labels) for replica in self.replicas)

    def own(self, process):
        self.callback(process.stop)
        return process

    def closing(self, thing):
        return self.enter_context(contextlib.closing(thing))

    def _check_logs(self):
        for log in self.logs.glob("*.log"):
            assert not self.credentials.leaked_in(log.read_text(errors="replace")), log
