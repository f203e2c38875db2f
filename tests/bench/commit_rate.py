"""Measures how fast a job's ranks hand a whole model's ranges to PostgreSQL, through replicas.

It starts the database and the replicas on loopback. The ranks share one session, and each has
values of its own. They come in waves, since one machine cannot hold them all. A wave first
observes, which is not timed, and then all of its writers finish at once.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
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
INPUTS = [
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    ["self_attn.o_proj"],
    ["mlp.gate_proj", "mlp.up_proj"],
    ["mlp.down_proj"],
]
TOKENS = 8192  # That a rank sees.
GOAL = 8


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


def logged_bytes(store):
    command = ["psql", "-XAt", store, "-c", "SELECT pg_current_wal_lsn() - '0/0'"]
    return int(subprocess.check_output(command))


class Ranks:
    """Each channel is normal, at a scale of its own, and one in 500 is 10 to 100 times as large.

    A rank's extremes are those of its own tokens, which follow Gumbel's distribution.
    """

    def __init__(self, model):
        blocks, widths = MODELS[model]
        self.entries, self.channels = [], 0
        for block in range(blocks):
            for names, width in zip(INPUTS, widths, strict=True):
                layers = [f"model.layers.{block}.{name}" for name in names]
                self.entries.append((layers, slice(self.channels, self.channels + width)))
                self.channels += width
        self.random = np.random.default_rng(0)
        scales = self.random.lognormal(0, 0.5, self.channels)
        is_outlier = self.random.random(self.channels) < 0.002
        scales[is_outlier] *= 10 ** self.random.uniform(1, 2, is_outlier.sum())
        self.scales = scales.astype(np.float32)
        self.reach = np.zeros((2, self.channels), np.float32)  # Of all ranks so far.
        # Each rank takes a stretch of these, so no two have the same draw for a channel.
        root = np.sqrt(2 * np.log(TOKENS))
        usual = root - np.log(4 * np.pi * np.log(TOKENS)) / (2 * root)
        self.extremes = self.random.gumbel(usual, 1 / root, 2 * self.reach.size).astype(np.float32)

    def observe(self, writer):
        first = self.random.integers(self.reach.size)
        reach = self.scales * self.extremes[first : first + self.reach.size].reshape(2, -1)
        np.maximum(self.reach, reach, out=self.reach)
        for (layer, *aliases), place in self.entries:
            low, high = reach[:, place]
            ranges = quantd.Statistics(rows=np.full(len(low), TOKENS), min=-low, max=high)
            writer.observe_statistics(layer, ranges, aliases=aliases)

    def check(self, session, count):
        for layers, place in self.entries:
            got, (low, high) = session.statistics(layers[-1]), self.reach[:, place]
            if ((got.rows != count * TOKENS) | (got.min != -low) | (got.max != high)).any():
                raise SystemExit(f"the statistics of {layers[-1]} are not those that were sent")


def measure(options):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # The database may run as another user.
        store = options.store or start_postgres(stack, folder)
        addresses = [
            start_replica(stack, folder / f"{i}.log", store) for i in range(options.replicas)
        ]
        name, ranks, waves = os.urandom(8).hex(), Ranks(options.model), []
        sessions = [
            quantd.connect(addresses[i % len(addresses)]).session(name) for i in range(options.wave)
        ]
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(options.wave))
        logged = logged_bytes(store)
        for first in range(0, options.ranks, options.wave):
            # The timer would send some of them while the others are still being made up.
            writers = [
                each.writer(flush_interval=3600) for each in sessions[: options.ranks - first]
            ]
            for writer in writers:
                ranks.observe(writer)
            started = time.monotonic()
            list(pool.map(lambda writer: writer.finish(), writers))
            waves.append(time.monotonic() - started)
            for writer in writers:
                writer.close()
        logged = logged_bytes(store) - logged
        ranks.check(sessions[0], options.ranks)
        sessions[0].delete()
    return {"waves": waves, "logged": logged}


def measure_checkout(checkout, ranks):
    """Its client, with its server."""
    own = {
        "PYTHONPATH": f"{checkout}/client/python",
        "PATH": f"{checkout}/build/bin:{os.environ['PATH']}",
    }
    command = [sys.executable, __file__, *sys.argv[1:], f"--ranks={ranks}", "--json"]
    return json.loads(subprocess.check_output(command, env=os.environ | own))


def show(name, ranks, waves, logged):
    figures = f"{sum(waves):.1f} | {ranks / sum(waves):.1f} | {waves[0]:.1f} | {waves[-1]:.1f}"
    print(f"| {name} | {figures} | {logged / 1e6:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="70b")
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--wave", type=int, default=64, help="ranks that finish at once")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--store", help="the libpq URL of a database to use, and not start one")
    parser.add_argument("--against", type=Path, help="a built checkout of an earlier release")
    parser.add_argument("--against-ranks", type=int, help="for that, if not as many")
    parser.add_argument("--rounds", type=int, default=3, help="of this build, which is short")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}; give at least 1")

    if options.json:
        print(json.dumps(measure(options)))
        return
    print("| Build | Seconds | Ranks/s | First wave, s | Last wave, s | MB of log |")
    print("|---|---|---|---|---|---|")
    rates = []
    for _ in range(options.rounds):
        ours = measure_checkout(ROOT, options.ranks)
        show("This", options.ranks, **ours)
        rates.append(options.ranks / sum(ours["waves"]))
    if options.against:
        ranks = options.against_ranks or options.ranks
        theirs = measure_checkout(options.against.resolve(), ranks)
        show("The earlier", ranks, **theirs)
        ratios = [rate * sum(theirs["waves"]) / ranks for rate in rates]
        spread = f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
        print(f"\n{spread} times as many ranks a second, for a goal of {GOAL}")


if __name__ == "__main__":
    main()
