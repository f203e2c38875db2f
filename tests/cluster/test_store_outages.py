"""A full disk or a lost database is an error, never an acknowledgement, and it passes by itself."""

import errno
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import stubs
from waiting import PATIENCE, wait_until


@pytest.fixture
def small_disk():
    with tempfile.TemporaryDirectory(prefix="quantd-") as folder:
        mount = ["mount", "-t", "tmpfs", "-o", "size=128m,mode=755", "tmpfs", folder]
        if (done := subprocess.run(mount, capture_output=True, text=True)).returncode:
            pytest.skip(f"a disk to fill needs the right to mount a tmpfs: {done.stderr.strip()}")
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def fill(path):
    with path.open("wb", buffering=0) as file, pytest.raises(OSError) as failure:
        for _ in range(256):
            file.write(bytes(1 << 20))
    assert failure.value.errno == errno.ENOSPC


def noise(number):
    """A batch whose statistics take 512 KiB, and do not compress."""
    return np.random.default_rng(number).standard_normal((2, 1 << 16), np.float32)


def check_stored(session, layer, numbers):
    rows, statistics = np.concatenate([noise(n) for n in numbers]), session.statistics(layer)
    assert set(statistics.rows) == {len(rows)}
    np.testing.assert_array_equal(statistics.max, rows.max(0))


def wait_until_serving(cluster):
    """With no replica started again, and none left with only dead connections."""
    cluster.wait_until_whole()
    for replica in cluster.replicas:
        stub = cluster.stub(replica.address)
        wait_until(lambda stub=stub: stub.ask("CreateSession")[0] == "OK", "a write to succeed")


def readiness(cluster):
    return [replica.status("/readyz") for replica in cluster.replicas]


def test_a_full_disk(small_disk, new_cluster):
    cluster = new_cluster(disk=small_disk)
    session, stub = cluster.client().session("s"), cluster.stub()
    patient = session.writer("patient", raw=True)
    call, _ = stubs.open_writer(stub, "s", "plain")
    assert stubs.commit_batch(call, 1, "a", noise(1))

    fill(small_disk / "filler")
    # The database may have a little room left inside its files.
    failed = next(n for n in range(2, 50) if not stubs.commit_batch(call, n, "a", noise(n)))
    assert call.code() == "UNAVAILABLE", call.responses.details()
    assert "No space left on device" in cluster.database.log.read_text()
    wait_until(lambda: 503 in readiness(cluster), "the replica that failed to be unready")

    patient.observe("b", noise(0))
    with pytest.raises(ConnectionError):
        patient.flush(timeout=2)
    assert int(patient.status["committed"]) == 0
    assert 503 in readiness(cluster)

    (small_disk / "filler").unlink()
    patient.finish(timeout=PATIENCE)
    wait_until_serving(cluster)
    call, committed = stubs.open_writer(stub, "s", "plain")
    assert committed == failed - 1
    assert stubs.commit_batch(call, failed, "a", noise(failed))

    # What was acknowledged is on the disk, not only in the database's memory.
    cluster.database.stop()
    cluster.database.start()
    check_stored(session, "a", range(1, failed + 1))
    check_stored(session, "b", [0])


def test_sqlite_on_a_full_disk_is_unready_until_a_session_is_deleted(small_disk, new_cluster):
    cluster = new_cluster()
    replica = cluster.new_replica("lone", store=f"sqlite:{small_disk}/db")
    replica.start()
    replica.wait_until_ready()
    client = cluster.client(replica.address)
    doomed, kept = client.session("doomed"), client.session("kept")
    for session, wide in ((doomed, 64), (kept, 16)):
        with session.writer() as writer:
            for number in range(wide):
                writer.observe(f"wide.{number}", noise(number))
            for number in range(1000):
                writer.observe(f"narrow.{number}", noise(number % 4)[:, :450])

    fill(small_disk / "filler")
    wait_until(lambda: replica.status("/readyz") == 503, "it to be unready")
    doomed.delete()
    assert shutil.disk_usage(small_disk).free > 32 << 20
    wait_until(lambda: replica.status("/readyz") == 200, "it to be ready")
    with kept.writer() as writer:
        writer.observe("wide.0", noise(1))
    check_stored(kept, "wide.0", [0, 1])


@pytest.mark.parametrize("loss", ["crashes", "stops answering"])
def test_a_lost_database(new_cluster, loss):
    cluster = new_cluster(relayed=loss == "stops answering")
    session, stub = cluster.client().session("s"), cluster.stub()
    patient = session.writer("patient", raw=True)
    # The proxy ends streams when it finds a replica unready. Without it, the replica has to.
    ways = {"proxied": stub, "direct": cluster.stub(cluster.replicas[0].address)}
    calls = {name: stubs.open_writer(way, "s", name)[0] for name, way in ways.items()}
    for name, call in calls.items():
        assert stubs.commit_batch(call, 1, name, noise(1))

    if loss == "crashes":
        cluster.database.stop()
    else:
        cluster.database_relay.muted = True
    with ThreadPoolExecutor() as pool:
        patient.observe("patient", noise(0))
        finished = pool.submit(patient.finish, timeout=2 * PATIENCE)
        tries = [pool.submit(stubs.commit_batch, c, 2, name, noise(2)) for name, c in calls.items()]
        assert not any(acknowledged.result() for acknowledged in tries)
        assert calls["direct"].code() == "UNAVAILABLE"
        assert calls["proxied"].code() in stubs.RETRYABLE
        for replica in cluster.replicas:
            cluster.proxy.wait_for_state(replica, "DOWN")
            assert replica.status("/livez") == 200
        assert cluster.replicas[0].status("/readyz") == cluster.proxy.status("/readyz") == 503
        refused = stub.open("CreateSession", name="new")
        assert refused.code() == "UNAVAILABLE"
        assert "no replica that is ready" in refused.responses.details()
        assert not finished.done()

        if loss == "crashes":
            cluster.database.start()
        else:
            cluster.database_relay.cut()
        finished.result()

    wait_until_serving(cluster)
    check_stored(session, "patient", [0])
    for name, way in ways.items():
        call, committed = stubs.open_writer(way, "s", name)
        assert committed == 1
        assert stubs.commit_batch(call, 2, name, noise(2))
        check_stored(session, name, [1, 2])
