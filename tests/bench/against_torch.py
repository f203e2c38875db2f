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
GOAL = 8
EPSILON = 1e-5


def observe(batch):
    return batch.float().abs().amax(dim=0)


def observe_unwidened(batch):
    return batch.abs().amax(dim=0).float()


def smoothquant(weight, activations):
    weight = weight.float()
    columns = weight.abs().amax(dim=0).clamp_min(EPSILON)
    # In double, since PyTorch's f32 square root is not correctly rounded.
    a, w = (x.double().pow(0.5).float() for x in (activations.clamp_min(EPSILON), columns))
    weight *= a / w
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
    # For each line: our kernel, PyTorch's form of it, and the goal if there is one.
    lines = {
        "observe": ("observe", lambda: observe(matrix), GOAL),
        "observe, PyTorch in bf16": ("observe", lambda: observe_unwidened(matrix), 0),
        "smoothquant": ("smoothquant", lambda: smoothquant(matrix, activations), GOAL),
    }
    rounds = {name: [] for name in lines}
    with tempfile.TemporaryDirectory() as folder:
        matrix.view(torch.int16).numpy().tofile(Path(folder, "matrix"))
        for _ in range(arguments.rounds):
            ours, backend = quantd_seconds(arguments.program, folder)
            for name, (kernel, run, _) in lines.items():
                rounds[name].append((ours[kernel], torch_seconds(run)))
        for name, (kernel, run, _) in lines.items():
            if Path(folder, kernel).read_bytes() != run().numpy().tobytes():
                sys.exit(f"{name}: quantd and PyTorch give different results")

    print(f"bf16 {SHAPE[0]} x {SHAPE[1]}; quantd on {backend}; PyTorch {torch.__version__}")
    print(f"Medians of {arguments.rounds} rounds, in G elements/s. The results are identical.\n")
    print(f"{'':26}{'quantd':>8}{'PyTorch':>9}{'ratio':>7}{'lowest':>8}{'goal':>6}")
    missed = False
    for name, pairs in rounds.items():
        own, peer = (matrix.numel() / 1e9 / statistics.median(t) for t in zip(*pairs, strict=True))
        ratios = [theirs / ours for ours, theirs in pairs]
        ratio, goal = statistics.median(ratios), lines[name][2]
        missed |= ratio < goal
        print(f"{name:26}{own:8.2f}{peer:9.2f}{ratio:7.1f}{min(ratios):8.1f}{goal or '-':>6}")
    return int(arguments.check and missed)


if __name__ == "__main__":
    sys.exit(main())
