"""A server with two tenants, and the ways in which one of them can be careless.

Each overload is a context manager, which holds it up until it is left. The tests check that the
other tenant is served meanwhile, and tests/bench/neighbours.py measures how well.
"""

import contextlib
import functools
import http.client
import json
import os
import queue
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

ROOT = Path(__file__).parents[2]
MIB = 1 << 20
BUDGET = 64 * MIB
TOKENS = {"careless": "c" * 32, "modest": "m" * 32}
CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
PATIENCE = 120  # Only ends a test that has failed.


@functools.cache
def methods():
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto", f"-o{file.name}"]
        subprocess.run([*command, "--include_imports", "quantd/v1/service.proto"], check=True)
        described = descriptor_pb2.FileDescriptorSet.FromString(file.read())
    pool = descriptor_pool.DescriptorPool()
    for each in described.file:
        pool.Add(each)
    return pool.FindServiceByName("quantd.v1.QuantizationService").methods_by_name


def method(channel, name):
    """As a stream in both directions. A request is its fields, or its bytes."""
    request, response = (
        message_factory.GetMessageClass(each)
        for each in (methods()[name].input_type, methods()[name].output_type)
    )
    return channel.stream_stream(
        f"/quantd.v1.QuantizationService/{name}",
        lambda given: given if isinstance(given, bytes) else request(**given).SerializeToString(),
        response.FromString,
    )


def bearer(tenant):
    return [("authorization", f"Bearer {TOKENS[tenant]}")] if tenant else []


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server(contextlib.ExitStack):
    """Its log is a pipe, which is read only while `reading` is set."""

    def __init__(self, folder, *flags, limits=(), quotas=None):
        super().__init__()
        tenants = [{"name": name, "tokens": [token]} for name, token in TOKENS.items()]
        tenants[0] |= quotas or {}
        (folder / "tenants").write_text(json.dumps({"tenants": tenants}))
        self.store = folder / "db"
        usual = [
            *("--listen=127.0.0.1:0", "--http-listen=127.0.0.1:0", "--backend=cpu", "--threads=2"),
            *(f"--store=sqlite:{self.store}", f"--tenants={folder}/tenants"),
            *(f"--memory-budget={BUDGET}", "--drain-timeout=2s"),
        ]
        command = ["prlimit", *limits, "--", ROOT / "build/bin/quantd", *usual, *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.events, self.reading = [], threading.Event()
        self.reading.set()
        threading.Thread(target=self._read_log, daemon=True).start()
        self.callback(self.reading.set)
        self.callback(self.process.wait)
        self.callback(self.process.kill)
        wait_until(lambda: self.logged("serving http"))
        self.address, self.http = (
            self.logged(x)[0]["address"] for x in ("serving", "serving http")
        )
        self.channel = self.connect()

    def _read_log(self):
        with self.process.stderr as lines:
            for line in lines:
                self.events.append(json.loads(line))
                self.reading.wait()

    def logged(self, name):
        return [event for event in self.events if event["event"] == name]

    def connect(self):
        return self.enter_context(grpc.insecure_channel(self.address, CHANNEL))

    def start(self, tenant, name, *requests, channel=None):
        """Returns the call. Put further requests in its `more`, and None to end them."""
        more = queue.Queue()
        for request in requests:
            more.put(request)
        invoke = method(channel or self.channel, name)
        call = invoke(iter(more.get, None), metadata=bearer(tenant), timeout=PATIENCE)
        call.more = more
        if not call.add_callback(lambda: more.put(None)):
            more.put(None)
        return call

    def ask(self, tenant, name, *requests, channel=None):
        invoke = method(channel or self.channel, name)
        return list(invoke(iter(requests), metadata=bearer(tenant), timeout=PATIENCE))

    def small_job(self):
        """The modest tenant observes a layer, and quantizes it."""
        session = {"name": os.urandom(8).hex()}
        self.ask("modest", "CreateSession", session)
        raw = {"dtype": "DATA_TYPE_F32", "shape": [256, 256]}
        data = b"\0\0\x80\x3f" * 256 * 256
        batch = {"first": 1, "last": 1, "parts": [{"key": {"layer": "a"}, "raw": raw}]}
        opening = {"open": {"session": session, "writer": "w"}}
        self.ask("modest", "Observe", opening, {"batch": batch}, {"data": data}, {"finish": {}})
        start = start_of(session, [256, 256], smoothquant={})
        replies = self.ask("modest", "Quantize", start, {"chunk": {"data": data}})
        assert replies[-1].result.layers[0].rows_observed == 256

    def get(self, path):
        with contextlib.closing(http.client.HTTPConnection(self.http, timeout=PATIENCE)) as link:
            link.request("GET", path)
            response = link.getresponse()
            return response.status, response.read().decode()

    def metric(self, series):
        found = re.search(rf"^{re.escape(series)} (\S+)$", self.get("/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else 0

    def status(self, field):
        text = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", text)[1])

    def socket(self, address):
        host, port = address.split(":")
        return self.enter_context(socket.create_connection((host, int(port))))


def start_of(session, shape, **kind):
    tensor = {"layer": "a", "role": "weight", "dtype": "DATA_TYPE_F32", "shape": shape}
    return {"start": {"session": session, "rule": {"method": kind}, "tensors": [tensor]}}


def empty_items(field, size=4 * MIB):
    """A list of empty messages, which take two bytes each until they are parsed."""
    return bytes([field << 3 | 2, 0]) * (size // 2)


@contextlib.contextmanager
def repeating(step, pause=0):
    stop = threading.Event()

    def run():
        while not stop.wait(pause):
            with contextlib.suppress(grpc.RpcError, OSError):
                step()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def swollen_messages(server, tenant, request, wanted):
    channel = server.connect()

    def send():
        calls = [
            server.start(tenant, "SetUnits", request, None, channel=channel) for _ in range(16)
        ]
        return {call.code().name for call in calls}

    assert send() == {wanted}
    with repeating(send, pause=0.2):
        yield


def swollen_messages_without_a_token(server):
    return swollen_messages(server, None, empty_items(2), "UNAUTHENTICATED")


def swollen_messages_over_the_limit(server):
    return swollen_messages(server, "careless", empty_items(2), "INVALID_ARGUMENT")


def swollen_messages_under_the_limit(server):
    """They are parsed, and only then found to name no session."""
    return swollen_messages(server, "careless", empty_items(2, MIB), "INVALID_ARGUMENT")


@contextlib.contextmanager
def large_health_checks(server):
    """They need no token, and gRPC answers them itself."""
    check = server.connect().unary_unary("/grpc.health.v1.Health/Check")
    request = b"\x7a\x80\x80\xc0\x01" + bytes(3 * MIB)  # An unknown field.

    def send():
        for call in [check.future(request, timeout=PATIENCE) for _ in range(200)]:
            call.exception()

    send()
    with repeating(send, pause=1):
        yield


@contextlib.contextmanager
def calls_that_send_nothing(server):
    channel = server.connect()
    calls = [server.start(each, "GetSession", channel=channel) for each in [None, "careless"] * 100]
    wait_until(lambda: server.metric('quantd_active_calls{method="GetSession"}') == 100)
    assert server.ask("careless", "GetServerInfo", {})
    yield calls


def gram_batch(width):
    part = {"key": {"layer": "a", "role": "ROLE_GRAM"}, "reduced": {"width": width, "gram": True}}
    return {"batch": {"first": 1, "last": 1, "parts": [part]}}


def hoard(server, writer="w"):
    """Declares a Gram matrix that takes nearly the whole budget."""
    server.ask("careless", "CreateSession", {"name": "s"})
    opening = {"open": {"session": {"name": "s"}, "writer": writer}}
    return server.start("careless", "Observe", opening, gram_batch(2200))


@contextlib.contextmanager
def a_slow_call_that_holds_the_budget(server):
    call = hoard(server)
    wait_until(lambda: server.metric("quantd_memory_reserved_bytes") > BUDGET - 4 * MIB)
    with repeating(lambda: call.more.put({"data": b"\0"}), pause=0.1):
        yield call


@contextlib.contextmanager
def a_thousand_calls(server, request, is_settled):
    invoke = method(server.connect(), "Quantize")
    calls = [invoke(iter([request]), metadata=bearer("careless")) for _ in range(1000)]
    wait_until(is_settled)
    yield calls
    for call in calls:
        call.cancel()


def calls_that_wait_for_writers(server):
    server.ask("careless", "CreateSession", {"name": "s", "options": {"expected_writers": 1}})
    request = start_of({"name": "s"}, [1, 2], per_block={})
    request["start"]["writer_wait"] = {"seconds": PATIENCE}
    active = 'quantd_active_calls{method="Quantize"}'
    return a_thousand_calls(server, request, lambda: server.metric(active) == 1000)


@contextlib.contextmanager
def calls_that_wait_for_memory(server):
    request = start_of(None, [1, 2], per_block={"group_size": 2})
    with (
        a_slow_call_that_holds_the_budget(server),
        a_thousand_calls(server, request, lambda: server.metric("quantd_waiting_calls") == 1000),
    ):
        yield


@contextlib.contextmanager
def a_log_that_nobody_reads(server):
    server.reading.clear()
    while not server.metric("quantd_log_lines_dropped_total"):
        for _ in range(200):
            with contextlib.suppress(grpc.RpcError):
                server.ask("careless", "GetSession", {"session": {"name": "\x01" * 200}})
    yield


@contextlib.contextmanager
def slow_http_clients(server):
    slow = [server.socket(server.http) for _ in range(200)]

    def drip():
        for each in slow:
            with contextlib.suppress(OSError):
                each.send(b"G")

    with repeating(drip, pause=0.5):
        yield


@contextlib.contextmanager
def endless_http_headers(server):
    def send():
        with server.socket(server.http) as link:
            link.sendall(b"GET /livez HTTP/1.1\r\nA: ")
            for _ in range(300):
                link.sendall(b"a" * MIB)

    with repeating(send, pause=0.05):
        time.sleep(0.2)
        yield


OVERLOADS = [
    swollen_messages_without_a_token,
    swollen_messages_over_the_limit,
    swollen_messages_under_the_limit,
    large_health_checks,
    calls_that_send_nothing,
    a_slow_call_that_holds_the_budget,
    calls_that_wait_for_writers,
    calls_that_wait_for_memory,
    a_log_that_nobody_reads,
    slow_http_clients,
    endless_http_headers,
]
