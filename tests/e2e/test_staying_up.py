"""Crowds, careless neighbours and a store that fails."""

import asyncio
import contextlib
import os
import resource
import signal
import sqlite3
import struct
import subprocess
from pathlib import Path

import grpc
import overloads
import pytest
from overloads import CHANNEL, PATIENCE, bearer, method, wait_until


def outcome(call):
    """Its status comes only after its responses have been read."""
    with contextlib.suppress(grpc.RpcError):
        list(call)
    return call.code().name


@pytest.fixture
def serve(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **more: stack.enter_context(overloads.Server(tmp_path, *flags, **more))


@pytest.mark.parametrize("overload", overloads.OVERLOADS, ids=lambda each: each.__name__)
def test_a_neighbour_is_served_and_the_server_stops(serve, overload):
    server = serve("--progress-timeout=1h", "--stall-timeout=1h")
    with overload(server):
        server.small_job()
        assert server.get("/livez")[0] == server.get("/readyz")[0] == 200
        assert server.status("Threads") < 100
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert not server.logged("stopped with calls running")


async def write_together(server, count):
    """Each rank has a connection, and all have their streams open before any sends."""
    all_open, threads = asyncio.Barrier(count), []
    connecting = asyncio.Semaphore(256)

    async def rank(number):
        async with grpc.aio.insecure_channel(server.address, CHANNEL) as channel:
            async with connecting:
                call = method(channel, "Observe")(metadata=bearer("careless"))
                await call.write({"open": {"session": {"name": "s"}, "writer": str(number)}})
                assert (await call.read()).HasField("opened")
            if await all_open.wait() == 0:
                assert server.metric("quantd_connections") > count
            part = {"key": {"layer": "a"}, "raw": {"dtype": "DATA_TYPE_F32", "shape": [1, 2]}}
            await call.write({"batch": {"first": 1, "last": 1, "parts": [part]}})
            await call.write({"data": struct.pack("<2f", number, -number)})
            await call.write({"finish": {}})
            await call.done_writing()
            assert [reply.ack.committed async for reply in replies(call)][-1] == 1
            assert await call.code() == grpc.StatusCode.OK
            if number % 64 == 0:
                threads.append(server.status("Threads"))

    async def replies(call):
        while (reply := await call.read()) is not grpc.aio.EOF:
            yield reply

    await asyncio.wait_for(asyncio.gather(*map(rank, range(count))), 2 * PATIENCE)
    return max(threads)


def test_4096_writers_under_a_soft_limit_of_1024_descriptors(serve):
    count, (_, hard) = 4096, resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2 * count:
        pytest.skip(f"the hard limit on descriptors is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    server = serve(limits=["--nofile=1024:"])
    server.ask("careless", "CreateSession", {"name": "s"})
    assert asyncio.run(write_together(server, count)) < 100

    request = {"session": {"name": "s"}, "keys": [{"layer": "a"}]}
    header, data = server.ask("careless", "GetStatistics", request)
    assert header.entry.header.row_counts[0].rows == count
    assert struct.unpack("<4f", data.data) == (0, 1 - count, count - 1, 0)
    wait_until(lambda: len(server.logged("call")) == count + 2)
    assert {call["code"] for call in server.logged("call")} == {"OK"}


def test_out_of_descriptors_it_is_unready_but_commits_and_recovers(serve):
    server = serve(limits=["--nofile=300"])
    server.small_job()
    crowd = [server.socket(server.address) for _ in range(400)]
    wait_until(lambda: server.logged("connections refused"))
    assert (server.get("/readyz")[0], server.get("/livez")[0]) == (503, 200)
    server.small_job()
    for each in crowd:
        each.close()
    wait_until(lambda: server.get("/readyz")[0] == 200)
    assert server.ask("modest", "GetServerInfo", {}, channel=server.connect())


def test_a_slow_call_keeps_its_memory_only_until_it_is_wanted(serve):
    server = serve("--progress-timeout=200ms")
    with overloads.a_slow_call_that_holds_the_budget(server) as slow:
        for _ in range(10):
            server.small_job()
        received = 'quantd_bytes_total{direction="in",method="Observe"}'
        before = server.metric(received)
        wait_until(lambda: server.metric(received) > before + 20)
        assert not server.logged("stalled call cancelled")
        start = overloads.start_of(None, [1, 2], per_block={"group_size": 2})
        replies = server.ask("careless", "Quantize", start, {"chunk": {"data": bytes(8)}})
        assert replies[-1].HasField("result")
        assert outcome(slow) == "CANCELLED"
    wait_until(lambda: server.logged("stalled call cancelled"))
    assert server.logged("stalled call cancelled")[0]["peer"].startswith("ipv4:127.0.0.1")


def test_what_a_quota_could_never_hold_takes_no_memory(serve):
    call = overloads.hoard(serve(quotas={"max_statistics_bytes": 1000}))
    assert outcome(call) == "RESOURCE_EXHAUSTED" and "quota is 1000" in call.details()


def test_calls_that_wait_for_writers_all_go_on_when_the_last_ends(serve):
    server = serve("--memory-budget=1GiB")
    with overloads.calls_that_wait_for_writers(server) as calls:
        server.ask("careless", "AbandonWriter", {"session": {"name": "s"}, "writer": "w"})
        # They were sent no tensor.
        assert set(map(outcome, calls)) == {"INVALID_ARGUMENT"}


def test_calls_that_wait_for_a_writer_leave_it_room(serve):
    server = serve()
    server.ask("modest", "CreateSession", {"name": "s", "options": {"expected_writers": 1}})
    start = overloads.start_of({"name": "s"}, [1, 2], per_block={"group_size": 2})["start"]
    start["tensors"] = [start["tensors"][0] | {"layer": str(i)} for i in range(512)]
    start |= {"writer_wait": {"seconds": PATIENCE}, "dry_run": True}
    waiting = [server.start("modest", "Quantize", {"start": start}, None) for _ in range(400)]
    wait_until(lambda: server.metric('quantd_active_calls{method="Quantize"}') == len(waiting))
    empty = {"dtype": "DATA_TYPE_F32", "shape": [0, 1]}
    parts = [{"key": {"layer": str(i)}, "raw": empty} for i in range(64)]
    opening = {"open": {"session": {"name": "s"}, "writer": "w"}}
    batch = {"batch": {"first": 1, "last": 64, "parts": parts}}
    assert server.ask("modest", "Observe", opening, batch, {"finish": {}})[-1].ack.committed == 64
    assert outcome(waiting[0]) == "OK"


def test_a_log_tells_how_much_it_dropped_once_it_is_read_again(serve):
    server = serve()
    with overloads.a_log_that_nobody_reads(server):
        server.reading.set()
        wait_until(lambda: server.logged("log lines dropped"))
    dropped = server.metric("quantd_log_lines_dropped_total")
    assert sum(each["count"] for each in server.logged("log lines dropped")) == dropped


@contextlib.contextmanager
def locked(store):
    with contextlib.closing(sqlite3.connect(store, timeout=PATIENCE)) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield


@contextlib.contextmanager
def moved(store):
    store.rename(store.with_name("away"))
    yield
    store.with_name("away").rename(store)


@contextlib.contextmanager
def overwritten(store):
    with locked(store), store.open("r+b", buffering=0) as file:
        start = file.read(100)
        os.pwrite(file.fileno(), b"x" * 100, 0)
    yield
    with store.open("r+b") as file:
        file.write(start)


@pytest.mark.parametrize("fault", [locked, moved, overwritten])
def test_it_is_unready_while_its_store_cannot_commit(serve, fault):
    server = serve()
    with fault(server.store):
        wait_until(lambda: server.get("/readyz")[0] == 503)
        assert server.get("/livez")[0] == 200 and server.metric("quantd_ready") == 0
    wait_until(lambda: server.get("/readyz")[0] == 200)
    server.small_job()


def test_a_locked_store_obeys_a_timeout_and_an_interrupt(quantctl, build, tmp_path):
    arguments = ["sessions", "list", "--store", "sqlite:db"]
    quantctl(*arguments)
    with locked(tmp_path / "db"):
        # Left alone, these would wait for 30 seconds.
        command = [build / "bin/quantctl", *arguments]
        done = subprocess.run([*command, "--timeout", "200ms"], capture_output=True, timeout=25)
        assert done.returncode == 1 and b"another process holds it" in done.stderr
        with subprocess.Popen(command) as waiting:
            files = Path(f"/proc/{waiting.pid}/fd")
            wait_until(lambda: any(each.resolve().name == "db" for each in files.iterdir()))
            waiting.send_signal(signal.SIGINT)
            assert waiting.wait(25) == 130


def test_a_locked_store_does_not_keep_it_from_stopping(serve):
    server = serve()
    with locked(server.store):
        call = server.start("modest", "ListSessions", {}, None)
        wait_until(lambda: server.get("/readyz")[0] == 503)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert call.code() != grpc.StatusCode.OK
    wait_until(lambda: server.logged("stopped"))
