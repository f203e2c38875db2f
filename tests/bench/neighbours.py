"""Measures a server under each overload of a careless tenant, with a budget of 64 MiB.

The careless tenant's client runs in this process too, so it slows the modest one's.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "e2e"))
import overloads
from overloads import BUDGET, MIB

JOBS = 30
DRAIN_TIMEOUT = 2
# The goals.
BEYOND_BUDGET = 512 * MIB
SLOWDOWN = 3
PROBE_SECONDS = 1


def times(work):
    for _ in range(JOBS):
        started = time.monotonic()
        work()
        yield time.monotonic() - started


def measure(overload):
    """Prints a row, and returns whether it meets the goals."""
    flags = [f"--drain-timeout={DRAIN_TIMEOUT}", "--progress-timeout=1h"]
    with tempfile.TemporaryDirectory() as folder, overloads.Server(Path(folder), *flags) as server:
        usual = statistics.mean(times(server.small_job))
        with overload(server):
            slowdown = statistics.mean(times(server.small_job)) / usual
            probe = max(times(lambda: server.get("/readyz")))
            peak, threads = server.status("VmHWM") << 10, server.status("Threads")
            started = time.monotonic()
            server.process.terminate()
            server.process.wait()
            stop = time.monotonic() - started
    name = overload.__name__.replace("_", " ").capitalize()
    print(f"| {name} | {peak / MIB:.0f} | {threads} | {slowdown:.1f} | {probe:.3f} | {stop:.1f} |")
    return (
        peak <= BUDGET + BEYOND_BUDGET
        and slowdown <= SLOWDOWN
        and probe <= PROBE_SECONDS
        and round(stop) <= DRAIN_TIMEOUT
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail on a missed goal")
    options = parser.parse_args()
    print("| Overload | Peak MiB | Threads | Small job, times as long | Probe, s | Stop, s |")
    print("|---|---|---|---|---|---|")
    met = [measure(overload) for overload in overloads.OVERLOADS]
    return int(options.check and not all(met))


if __name__ == "__main__":
    sys.exit(main())
