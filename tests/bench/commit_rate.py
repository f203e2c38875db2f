"""Measures how fast writers commit a whole model's ranges to PostgreSQL, through replicas.

It starts the database and the replicas on loopback. All writers share one session, as the ranks of
a job do. In each round they all send every entry at once, with values that change the stored ones.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import quantd

ROOT = Path(__file__).parents[2]
# The number of blocks, and the widths of a block's four distinct inputs.
MODELS = {
    "135m": (30, [576, 576, 576, 1536]),
    "8b": (32, [4096, 4096, 4096, 14336]),
    "70b": (80, [8192, 8192, 8192, 28672]),
}
BYTES_PER_CHANNEL = 8  # A minimum and a maximum.


def start(stack, command, log, stop):
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file)
    stack.callback(process.wait)
    stack.callback(process.send_signal, stop)
    return process


def wait_for(process, log, text):
    """The first line of the log that holds `text`."""
    while not (lines := [line for line in log.read_text().split("\n")[:-1] if text in line]):
        if process.poll() is not None:
            raise SystemExit(log.read_text())
        time.sleep(0.05)
    return lines[0]


def start_postgres(stack, folder):
    """With the settings of deploy/compose.yaml."""
    (folder / "postgres").mkdir()
    options = ["-c", "shared_buffers=512MB", "-c", "max_wal_size=4GB"]
    command = [ROOT / "tests/support/postgres", folder / "postgres", *options]
    log = folder / "postgres.log"
    wait_for(start(stack, command, log, signal.SIGQUIT), log, "ready to accept connections")
    return f"postgresql://postgres@/postgres?host={folder / 'postgres'}"


def start_replica(stack, log, store):
    command = ["quantd", "--listen=127.0.0.1:0", "--backend=cpu", "--memory-budget=8GiB"]
    process = start(stack, [*command, f"--store={store}"], log, signal.SIGTERM)
    return json.loads(wait_for(process, log, '"serving"'))["address"]


def query(store, sql):
    return subprocess.check_output(["psql", "-XAt", store, "-c", sql], text=True).strip()


def commit_together(writers, entries, numbers):
    """Gives each writer ranges, and flushes all at once. Returns when each was acknowledged."""
    for writer, number in zip(writers, numbers, strict=False):
        ranges = {}
        for width in set(entries.values()):
            low, high = np.random.default_rng(number).random((2, width), np.float32)
            high[number % width] = number  # A range that is unchanged would not be written.
            ranges[width] = quantd.Statistics(rows=np.ones(width, np.int64), min=-low, max=high)
        for layer, width in entries.items():
            writer.observe_statistics(layer, ranges[width])

    started = []
    barrier = threading.Barrier(len(writers), lambda: started.append(time.monotonic()))

    def flush(writer):
        barrier.wait()
        writer.flush()
        return time.monotonic() - started[0]

    with concurrent.futures.ThreadPoolExecutor(len(writers)) as pool:
        return list(pool.map(flush, writers))


def measure(store, clients, model, count, seconds):
    blocks, widths = MODELS[model]
    entries = {f"{block}.{i}": width for block in range(blocks) for i, width in enumerate(widths)}
    session = clients[0].session()
    writers = [
        clients[index % len(clients)].session(session.name).writer(flush_interval=3600)
        for index in range(count)
    ]
    numbers = itertools.count(1)
    commit_together(writers[:1], entries, numbers)  # A session registers entries only once.

    log_position = "SELECT pg_current_wal_lsn() - '0/0'"
    logged = int(query(store, log_position))
    waits, elapsed = [], 0
    while not waits or elapsed < seconds:
        waits += commit_together(writers, entries, numbers)
        elapsed += max(waits[-count:])
    rate = len(waits) / elapsed
    logged = int(query(store, log_position)) - logged

    for writer in writers:
        writer.finish()
    for layer in entries:
        if not (session.statistics(layer).rows == len(waits) + 1).all():
            raise SystemExit(f"the rows of {layer} do not add up to the commits")
    session.delete()
    megabytes = sum(entries.values()) * BYTES_PER_CHANNEL / 1e6
    print(
        f"| {model} | {megabytes:.1f} | {count} | {rate:.1f} | {rate * megabytes:.0f} "
        f"| {statistics.median(waits):.2f} | {max(waits):.2f} | {logged / len(waits) / 1e6:.1f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["135m", "70b"])
    parser.add_argument("--writers", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5, help="of rounds, for each line")
    parser.add_argument("--retry-for", type=float, default=120, help="the clients', in seconds")
    parser.add_argument("--store", help="the libpq URL of a database to use, and not start one")
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # The database may run as another user.
        store = options.store or start_postgres(stack, folder)
        clients = [
            quantd.connect(
                start_replica(stack, folder / f"replica{index}.log", store),
                retry_for=options.retry_for,
            )
            for index in range(options.replicas)
        ]
        print(f"PostgreSQL {query(store, 'SHOW server_version')}, {os.cpu_count()} cores,", end=" ")
        print(f"load average {os.getloadavg()[0]:.1f} at the start\n")
        print("| Model | MB | Writers | Commits/s | MB/s | Median s | Longest s | MB of WAL |")
        print("|---|---|---|---|---|---|---|---|")
        for model in options.models:
            for count in options.writers:
                measure(store, clients, model, count, options.seconds)


if __name__ == "__main__":
    main()
