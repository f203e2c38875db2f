"""Each limit of docs/limits.md is refused by name, in processes with little memory and time."""

import contextlib
import json
import os
import resource
import sqlite3
import struct
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
from safetensors.numpy import save_file

KEEP = {"match": "x", "optional": True, "method": {"keep": {}}}
INT8 = {"match": ".*", "method": {"per_block": {"group_size": -1}}}
QUANTIZE = ["quantize", "m.safetensors", "-o", "o.safetensors"]


def cap():
    # Stacks count towards the memory, and libraries start threads for each processor.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


@pytest.fixture
def capped(quantctl):
    save_file({"a.weight": np.ones((2, 2), np.float32)}, "m.safetensors")

    def run(*arguments, refusal=None):
        done = quantctl(*arguments, "--backend", "cpu", status=1 if refusal else 0, preexec_fn=cap)
        assert (refusal or "") in done.stderr and len(done.stderr) < 2000

    return run


def write_header(header, data=b"\0\0\0\0"):
    text = json.dumps(header).encode()
    Path("m.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def one_element(rank, at=0):
    return {"dtype": "F32", "shape": [1] * rank, "data_offsets": [at, at + 4]}


def test_rank(capped):
    for rank, copied, refusal in [(8, 64, None), (9, 1, "at most 8"), (2, 65, "at most 64")]:
        write_header({"a.weight": one_element(rank), "b": one_element(copied, 4)}, bytes(8))
        capped(*QUANTIZE, "--recipe", "int8", refusal=refusal)


@pytest.mark.parametrize(("length", "refusal"), [(1024, None), (1025, "1024")])
def test_names(capped, length, refusal):
    name = "n" * length
    for flag in ("--session", "--writer", "--layer", "--alias"):
        flags = {"--session": flag[2:], "--layer": "a", flag: name}
        capped("observe", "m.safetensors", *sum(flags.items(), ()), refusal=refusal)
    write_header({f"{name}.weight": one_element(2)})
    capped(*QUANTIZE, "--recipe", "int8", refusal=refusal)


def test_headers(capped):
    Path("m.safetensors").write_bytes(struct.pack("<Q", 100_000_001) + b"{")
    os.truncate("m.safetensors", 100_000_009)
    capped(*QUANTIZE, "--recipe", "int8", refusal="beyond the 100000000")
    write_header({"a": [[]] * (1 << 22)})
    capped(*QUANTIZE, "--recipe", "int8", refusal="more than 4194304 values")
    write_header({"a": {"dtype": "F32", "shape": [1 << 29] * 2, "data_offsets": [0, 4]}})
    capped(*QUANTIZE, "--recipe", "int8", refusal="more than 2^56 elements")


@pytest.mark.parametrize(
    ("make", "refusal"),
    [
        (lambda: json.dumps({"rules": [KEEP] * 4095 + [INT8]}).ljust(16 << 20), None),
        (lambda: json.dumps({"rules": [KEEP] * 4096 + [INT8]}), "keep to 4096"),
        (lambda: " " * ((16 << 20) + 1), "larger than 16"),
        (lambda: json.dumps([0] * (1 << 18)), "more than 262144 values"),
        (lambda: "[" * 1_000_000, "deeper than 64"),
        (lambda: json.dumps({"rules": [INT8 | {"match": "(a{1000}){1000}"}]}), "rule 1"),
    ],
)
def test_recipes(capped, make, refusal):
    Path("recipe.json").write_text(make())
    capped(*QUANTIZE, "--recipe", "recipe.json", refusal=refusal)


def test_endless_text_files(capped):
    capped(*QUANTIZE, "--recipe", "/dev/zero", refusal="larger than 16")
    capped(*QUANTIZE, "--recipe", "int8", "--units", "/dev/zero", refusal="larger than 100")
    Path("config.json").symlink_to("/dev/zero")
    capped("quantize", "m.safetensors", "-o", "out", "--recipe", "fp8", refusal="larger than 16")


def test_secret_files(build, quantctl):
    Path("tenants").write_text(" " * ((4 << 20) + 1))
    command = [build / "bin/quantd", "--listen", "127.0.0.1:0", "--store", "sqlite:db"]
    for flags in (["--tenants", "tenants"], ["--tls-cert", "/dev/zero", "--tls-key", "/dev/zero"]):
        done = subprocess.run(
            command + flags, capture_output=True, text=True, timeout=60, preexec_fn=cap
        )
        assert done.returncode == 1 and "larger than 4.0 MiB" in done.stderr
    flags = ["--server", "unix:absent", "--token-file", "/dev/zero"]
    assert "64.0 KiB" in quantctl("sessions", "list", *flags, status=1, preexec_fn=cap).stderr


def test_nets(capped):
    Path("large.nnue").write_bytes(struct.pack("<I", 0x7AF32F20))
    os.truncate("large.nnue", (3 << 30) + 1)
    capped("dequantize", "large.nnue", "-o", "o.safetensors", refusal="larger than 3.0 GiB")

    l1, header, end = 32_768 + 128, {}, 0
    shapes = {"input.weight": [22_528, l1 + 8], "input.bias": [l1 + 8]}
    for layer, rows, columns in [("l1", 16, l1), ("l2", 32, 30), ("output", 1, 32)]:
        shapes[f"layer_stacks.{layer}.weight"] = [8 * rows, columns]
        shapes[f"layer_stacks.{layer}.bias"] = [8 * rows]
    for name, shape in shapes.items():
        start, end = end, end + 4 * int(np.prod(shape))
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    write_header(header, b"")
    os.truncate("m.safetensors", os.path.getsize("m.safetensors") + end)
    capped("quantize", "m.safetensors", "-o", "o.nnue", "--recipe", "nnue", refusal="32768 at most")


def fill(table, limit):
    """Copies the table's one row, under other names, until there is room for just one more."""
    with contextlib.closing(sqlite3.connect("db")) as store, store:
        columns = [row[1] for row in store.execute(f"PRAGMA table_info({table})")]
        values = ", ".join({"id": "NULL", "name": "'copy' || i"}.get(c, c) for c in columns)
        store.execute(
            "WITH RECURSIVE n(i) AS (SELECT 3 UNION ALL SELECT i + 1 FROM n WHERE i < ?) "
            f"INSERT INTO {table} SELECT {values} FROM n, (SELECT * FROM {table} LIMIT 1)",
            [limit],
        )
        store.execute(
            "UPDATE tallies SET total = total + ? WHERE name LIKE ?", [limit - 2, f"%{table}"]
        )


@pytest.mark.parametrize(
    ("table", "limit", "flag"),
    [
        ("sessions", 100_000, "--session"),
        ("writers", 1 << 16, "--writer"),
        ("entry_names", 1 << 20, "--layer"),
    ],
)
def test_what_a_store_holds(capped, table, limit, flag):
    def observe(name, **expected):
        flags = {"--store": "sqlite:db", "--session": "s", flag: name}
        capped("observe", "m.safetensors", *sum(flags.items(), ()), **expected)

    observe("first")
    fill(table, limit)
    observe("last")
    observe("beyond", refusal=str(limit))
    observe("last")


@pytest.fixture
def stub(start_server, protocol, tmp_path, monkeypatch):
    """Of a capped server that has a session "s", in the store "db"."""
    monkeypatch.chdir(tmp_path)
    flags = ["--backend", "cpu", "--memory-budget", "256MiB", "--store", "sqlite:db"]
    server = start_server(*flags, preexec_fn=cap)
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = protocol("service_pb2_grpc").QuantizationServiceStub(channel)
        stub.CreateSession(protocol("management_pb2").CreateSessionRequest(name="s"))
        yield stub


def test_units_in_a_session(stub, protocol):
    def add(layer):
        request = {"session": {"name": "s"}, "units": [{"consumers": [{"layer": layer}]}]}
        stub.SetUnits(protocol("management_pb2").SetUnitsRequest(**request, append=True))

    add("first")
    fill("units", 1 << 20)
    add("last")
    with pytest.raises(grpc.RpcError, match="1048576"):
        add("beyond")


def test_quantized_layers_in_a_session(stub, protocol):
    def quantize(layers):
        weight = {"role": "weight", "dtype": "DATA_TYPE_F32", "shape": [1, 1]}
        tensors = [{"layer": f"l{i}", **weight} for i in range(layers)]
        messages = [{"start": {"rule": INT8, "tensors": tensors, "session": {"name": "s"}}}]
        messages += [{"chunk": {"tensor": i, "data": bytes(4)}} for i in range(layers)]
        list(stub.Quantize(protocol("quantize_pb2").QuantizeRequest(**m) for m in messages))

    quantize(1)
    fill("reports", (1 << 20) - 1022)
    quantize(1024)
    with pytest.raises(grpc.RpcError, match="1048576"):
        quantize(1025)


def test_messages(stub, protocol):
    management, session = protocol("management_pb2"), {"name": "s"}

    def quantize(*shapes):
        tensors = [
            {"layer": f"l{i}", "role": "weight", "dtype": "DATA_TYPE_F32", "shape": shape}
            for i, shape in enumerate(shapes)
        ]
        start = {"rule": INT8, "tensors": tensors, "unit": {"consumers": [{"layer": "l0"}]}}
        list(stub.Quantize(iter([protocol("quantize_pb2").QuantizeRequest(start=start)])))

    def observe(role="ROLE_INPUT", parts=1, last=None, **content):
        part = {"key": {"layer": "a", "role": role}, "number": 1, "batches": 1, **content}
        messages = [
            {"open": {"session": session, "writer": "w"}},
            {"batch": {"first": 1, "last": last or parts, "parts": [part] * parts}},
        ]
        list(stub.Observe(protocol("observe_pb2").ObserveRequest(**m) for m in messages))

    def raw(width):
        return {"dtype": "DATA_TYPE_F32", "shape": [1, width]}

    def create(**fields):
        stub.CreateSession(management.CreateSessionRequest(**fields))

    large_unit = {"consumers": [{"layer": f"{i:1000}"} for i in range(1100)]}
    for call, refusal in [
        (lambda: create(name="n" * (4 << 20)), "4194304"),
        (lambda: create(name="t", options={"expected_writers": 65_537}), "65536"),
        (lambda: quantize(*[[1, 1]] * 16_385), "16384"),
        (lambda: quantize([1 << 21, 1 << 20]), "4.0 TiB"),
        (lambda: quantize([1, 1 << 32]), "budget"),
        (lambda: observe(parts=16_385, reduced={"width": 1}), "16384"),
        (lambda: observe(aliases=["b"] * 16_385, raw=raw(1)), "16384"),
        (lambda: observe(last=(1 << 40) + 1, raw=raw(1)), "2^40"),
        (lambda: observe(raw=raw(1 << 26)), "512.0 MiB"),
        (lambda: observe(raw=raw(1 << 24)), "budget"),
        (lambda: observe("ROLE_GRAM", raw=raw(65_537)), "65536"),
        (
            lambda: stub.SetUnits(management.SetUnitsRequest(session=session, units=[large_unit])),
            "1048576",
        ),
    ]:
        with pytest.raises(grpc.RpcError) as refused:
            call()
        assert refusal in refused.value.details()


def test_aliases_of_a_layer(stub, protocol):
    part = {
        "key": {"layer": "a", "role": "ROLE_INPUT"},
        "aliases": [f"{i:1000}" for i in range(1100)],
        "raw": {"dtype": "DATA_TYPE_F32", "shape": [1, 1]},
    }
    messages = [
        {"open": {"session": {"name": "s"}, "writer": "w"}},
        {"batch": {"first": 1, "last": 1, "parts": [part]}},
        {"data": bytes(4)},
        {"finish": {}},
    ]
    *_, last = stub.Observe(protocol("observe_pb2").ObserveRequest(**m) for m in messages)
    assert ["1048576" in each.message for each in last.ack.rejections] == [True]
