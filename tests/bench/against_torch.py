"""Times quantd's kernels and eager PyTorch in turn, on the same matrix and cores."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

SHAPE = (4096, 14336)
GOAL = 8.0
EPSILON = 1e-5


def observe(batch):
    # Staying in bf16 is exact, and faster than widening first.
    return batch.abs().amax(dim=0).float()


def smoothquant(weight, activations):
    weight = weight.float()
    columns = weight.abs().amax(dim=0).clamp_min(EPSILON)
    weight *= activations.clamp_min(EPSILON).pow(0.5) / columns.pow(0.5)
    scales = weight.abs().amax(dim=1, keepdim=True).clamp_min(EPSILON) / 127
    return weight.div_(scales).round_().clamp_(-128, 127).to(torch.int8)


def torch_seconds(run):
    run()
    times = []
    for _ in range(5):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def quantd_seconds(program, folder):
    options = ["--benchmark_format=json", "--benchmark_filter=(observe|smoothquant)/BF16"]
    result = json.loads(subprocess.check_output([program, folder, *options]))
    seconds = {run["name"].split("/")[0]: run["real_time"] / 1e3 for run in result["benchmarks"]}
    return seconds, result["context"]["backend"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--check", action="store_true", help="fail on a missed goal")
    arguments = parser.parse_args()

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    matrix = torch.randn(SHAPE, generator=torch.Generator().manual_seed(1)).bfloat16()
    activations = observe(matrix).flip(0)
    peers = {
        "observe": lambda: observe(matrix),
        "smoothquant": lambda: smoothquant(matrix, activations),
    }
    rounds = {name: [] for name in peers}
    with tempfile.TemporaryDirectory() as folder:
        matrix.view(torch.int16).numpy().tofile(Path(folder, "matrix"))
        for _ in range(arguments.rounds):
            ours, backend = quantd_seconds(arguments.program, folder)
            for name, run in peers.items():
                rounds[name].append((ours[name], torch_seconds(run)))
        for name, run in peers.items():
            if Path(folder, name).read_bytes() != run().numpy().tobytes():
                sys.exit(f"{name}: quantd and PyTorch give different results")

    print(f"bf16 {SHAPE[0]} x {SHAPE[1]}; quantd on {backend}; PyTorch {torch.__version__}")
    print(f"Medians of {arguments.rounds} rounds, in G elements/s. The results are identical.\n")
    print(f"{'kernel':12} {'quantd':>8} {'PyTorch':>8} {'ratio':>6} {'lowest':>7} {'goal':>5}")
    missed = False
    for name, pairs in rounds.items():
        ours, theirs = (
            matrix.numel() / 1e9 / statistics.median(t) for t in zip(*pairs, strict=True)
        )
        ratios = [peer / own for own, peer in pairs]
        ratio = statistics.median(ratios)
        missed |= ratio < GOAL
        print(f"{name:12} {ours:8.2f} {theirs:8.2f} {ratio:6.1f} {min(ratios):7.1f} {GOAL:5.0f}")
    return int(arguments.check and missed)


if __name__ == "__main__":
    sys.exit(main())
