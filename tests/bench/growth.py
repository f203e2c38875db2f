"""Measures how time and memory grow with ten times the layers, names, sessions or rules.

Each run has a server of its own on loopback, so the memory of quantctl is the client's alone. The
tensors are tiny, and the store is SQLite in memory: what is timed is the bookkeeping, whose growth
a wait for the disk at every commit would hide.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from commit_rate import start_replica
from safetensors import safe_open
from safetensors.numpy import save_file
from timing import require, seconds

import quantd

GROWTH = 10
TIME_GOAL = 12
BYTES_PER_LAYER_GOAL = 1500
SHAPE = (2, 128)
# A shard's header may take 100 MB, which so many tiny tensors would pass at the default size.
SHARD_SIZE = "10MB"
MAX_RULES = 4096
LAYERS_IN_A_SOURCE_SHARD = 10_000
EXPERTS = 256


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int = 0


@contextlib.contextmanager
def served():
    """A scratch folder, and the address of a new server."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        yield Path(name), start_replica(stack, Path(name, "log"), "sqlite::memory:")


def layer_name(index):
    return f"layers.{index}.proj"


def expert_name(index):
    """As a large mixture of experts has them: longer, and some fused with others."""
    block, expert = divmod(index // 3, EXPERTS)
    return f"model.layers.{block}.mlp.experts.{expert}.{('gate', 'up', 'down')[index % 3]}_proj"


def checkpoint(folder, count, name_of):
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    # Values that differ, so that --target-bits has something to choose by.
    weights = np.random.default_rng(0).standard_normal((count, *SHAPE), np.float32)
    files = {}
    for start in range(0, count, LAYERS_IN_A_SOURCE_SHARD):
        part = weights[start : start + LAYERS_IN_A_SOURCE_SHARD].astype(np.float16)
        tensors = {f"{name_of(i)}.weight": each for i, each in enumerate(part, start)}
        save_file(tensors, folder / f"{start}.safetensors")
        files |= dict.fromkeys(tensors, f"{start}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def quantized_layers(folder):
    count = 0
    for shard in folder.glob("*.safetensors"):
        with safe_open(shard, "numpy") as file:
            names = file.keys()
        count += sum(name.endswith(".weight_scale") for name in names)
    return count


def quantize(count, recipe, *flags, name_of=layer_name):
    """A whole run of quantctl. `recipe` is a preset's name or a recipe's JSON."""
    with served() as (folder, address):
        source = checkpoint(folder / "model", count, name_of)
        output, peak = folder / "out", folder / "peak"
        if not isinstance(recipe, str):
            (folder / "recipe.json").write_text(json.dumps(recipe))
            recipe = folder / "recipe.json"
        # A child of this process would count this one's memory as its own.
        command = ["time", "-f", "%M", "-o", peak, "quantctl", "quantize", source, "-o", output]
        command += ["--server", address, "--recipe", recipe, "--max-shard-size", SHARD_SIZE, *flags]

        def run():
            done = subprocess.run([*command, "-q"], capture_output=True, text=True, check=False)
            if done.returncode != 0:
                raise SystemExit(f"{count:,} layers failed:\n{done.stderr[-3000:]}")

        taken = seconds(run)
        require(quantized_layers(output) == count, "layers")
        return Cost(taken, 1024 * int(peak.read_text()))


def layers(count):
    return quantize(count, "w4a16")


def experts(count):
    return quantize(count, "w4a16", name_of=expert_name)


def target_bits(count):
    return quantize(count, "w4a16", "--target-bits", "6")


def rules(count):
    """A rule for each layer, so that the model grows with its recipe."""
    method = {"per_block": {"group_size": SHAPE[1], "bits": 4, "pack": True}}
    listed = [{"match": re.escape(layer_name(i)), "method": method} for i in range(count)]
    return quantize(count, {"rules": listed})


def names(count):
    batch = np.ones((1, 8), np.float32)
    with served() as (_, address):
        session = quantd.connect(address).session()

        def run():
            with session.writer() as writer:
                for index in range(count):
                    writer.observe(layer_name(index), batch)

        taken = seconds(run)
        require(len(session.entries()) == count, "names")
        return Cost(taken)


def sessions(count):
    with served() as (_, address):
        client = quantd.connect(address)

        def run():
            for index in range(count):
                client.session(f"session-{index}")

        taken = seconds(run)
        require(len(client.sessions()) == count, "sessions")
        return Cost(taken)


# What each measures, and its smaller count.
SUITES = {
    "layers": (layers, 70_000),
    "experts": (experts, 70_000),
    "target-bits": (target_bits, 70_000),
    "names": (names, 7_000),
    "sessions": (sessions, 7_000),
    "rules": (rules, 400),
}


def measure(run, count, rounds):
    """The median costs at `count` and at ten times that, which take turns."""
    costs = [[run(count), run(GROWTH * count)] for _ in range(rounds)]
    return [
        Cost(
            statistics.median(cost.seconds for cost in column),
            statistics.median_low(cost.peak_bytes for cost in column),
        )
        for column in zip(*costs, strict=True)
    ]


def show(name, count, small, large, unit, growth, goal, growth_unit):
    """Prints a row, and returns whether its goal is met."""
    met = growth <= goal
    print(
        f"| {name} | {count:,} | {small:.2f} {unit} | {large:.2f} {unit} "
        f"| {growth:.1f} {growth_unit} | {goal:g}{'' if met else ', MISSED'} |",
        flush=True,
    )
    return met


def compare(name, count, rounds):
    """Yields whether each of the suite's goals is met."""
    small, large = measure(SUITES[name][0], count, rounds)
    ratio = large.seconds / small.seconds
    yield show(name, count, small.seconds, large.seconds, "s", ratio, TIME_GOAL, "times")
    if name in ("layers", "experts", "target-bits"):
        added = (large.peak_bytes - small.peak_bytes) / ((GROWTH - 1) * count)
        peaks = (small.peak_bytes / 1e6, large.peak_bytes / 1e6)
        goal = BYTES_PER_LAYER_GOAL / 1e3
        yield show(f"{name}, memory", count, *peaks, "MB", added / 1e3, goal, "KB a layer")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help=f"a regular expression for {list(SUITES)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every count")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--check", action="store_true", help="fail on a missed goal")
    options = parser.parse_args()
    if not 0 < options.scale < float("inf") or options.rounds < 1:
        parser.error("--scale and --rounds must be positive")
    counts = {
        name: max(1, round(count * options.scale))
        for name, (_, count) in SUITES.items()
        if re.search(options.only, name)
    }
    if not counts:
        parser.error(f"--only {options.only!r} matches none of {list(SUITES)}")
    if GROWTH * counts.get("rules", 0) > MAX_RULES:
        parser.error(f"a recipe holds {MAX_RULES} rules; lower --scale, or leave them out")

    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f} at the start\n")
    print(f"| What grows | N | At N | At {GROWTH} N | Growth | Goal, at most |")
    print("|---|---|---|---|---|---|")
    met = [each for name, count in counts.items() for each in compare(name, count, options.rounds)]
    return int(options.check and not all(met))


if __name__ == "__main__":
    sys.exit(main())
