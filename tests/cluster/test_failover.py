"""The primary dies under load, and its standby is promoted. Each batch counts once."""

import threading
import time

import numpy as np
import pytest
import workload
from faults import RANKS, Job
from relay import Relay
from waiting import wait_until


class ReplicationRelay(Relay):
    """While `muted`, the standby gets no log. The primary hears of it only while `confirming`."""

    def __init__(self, port):
        self.confirming = threading.Event()
        self.confirming.set()
        super().__init__(port)

    def on_request(self, link, data):
        if data.startswith(b"d"):  # CopyData. To hold up a login would delay the primary's end.
            self.confirming.wait()
        super().on_request(link, data)

    def close(self):
        self.confirming.set()
        super().close()


def batches(database):
    """How many a reader sees. A primary shows no commit that still waits for its standby."""
    return int(*database.sql("SELECT sum(committed) FROM writers", "quantd"))


def lose_commits(replication, primary, standby):
    """Leaves a writer's commit in the primary's log that the standby will never get."""
    replication.muted = True
    waiting = """SELECT pid FROM pg_stat_activity JOIN pg_locks USING (pid)
        WHERE wait_event = 'SyncRep' AND relation = 'writers'::regclass
        AND mode = 'RowExclusiveLock'"""
    wait_until(lambda: primary.sql(waiting, "quantd"), "a commit to wait for the standby")


def lose_confirmations(replication, primary, standby):
    """Leaves batches on the standby that the primary will never acknowledge."""

    def caught():
        replication.confirming.clear()
        time.sleep(0.3)
        if batches(standby) > batches(primary):
            return True
        replication.confirming.set()  # The commit that waits may have no batch, and block others.
        return False

    wait_until(caught, "the standby to be ahead")


@pytest.mark.parametrize("lose", [lose_commits, lose_confirmations])
def test_a_standby_is_promoted_under_load(new_cluster, seed, report, lose):
    """Nobody hears of the last commits. Writers must replay them only if the standby lacks them."""
    cluster = new_cluster(start=False, commit_interval="1s")
    primary, standby = cluster.database, cluster.new_database("standby")
    standby.command.append("-F")  # To sync the copy takes seconds, and this server never crashes.
    replication = cluster.closing(ReplicationRelay(primary.port))
    standby.start_as_standby(primary, replication.port)
    for replica in cluster.replicas:
        # The standby is first, so a replica must pass over a server that answers.
        replica.environment["QUANTD_STORE"] = primary.url(standby.port, primary.port)
    cluster.start()
    job = Job(cluster, "failover", seed)
    job.wait_for_progress()

    lose(replication, primary, standby)
    primary.stop()

    for replica in cluster.replicas:
        cluster.proxy.wait_for_state(replica, "DOWN")
    # They stay so, though the standby would answer any query.
    until = time.monotonic() + 1.5
    while time.monotonic() < until:
        assert standby.sql("SHOW transaction_read_only", "quantd") == ["on"]
        for replica in cluster.replicas:
            assert (replica.status("/readyz"), replica.status("/livez")) == (503, 200)
        time.sleep(0.2)

    assert standby.sql("SELECT pg_promote()") == ["t"]
    promoted = time.monotonic()
    cluster.wait_until_whole()
    job.wait_for_progress()
    resumed = time.monotonic() - promoted
    counts = job.finish()

    writers = {
        each["name"]: (each["state"], int(each["committed"]), int(each["rejected_batches"]))
        for each in job.session.writers()
    }
    assert len(counts) == RANKS
    assert writers == {
        workload.writer_name(rank): ("STATE_FINISHED", count, 0) for rank, count in counts.items()
    }
    for layer, fields in workload.expected_statistics(seed, counts).items():
        statistics = job.session.statistics(layer)
        for field, values in fields.items():
            np.testing.assert_array_equal(getattr(statistics, field), values, f"{field} of {layer}")
    report(
        f"failover after {lose.__name__}: {RANKS} writers, {sum(counts.values())} "
        f"batches; all had committed again {resumed:.1f} s after the promotion"
    )
