"""Compiles the CUDA kernels, and checks the code for what emulation cannot show."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from machine_code import kernels_of

ROOT = Path(__file__).parents[2]
SOURCES = ROOT / "kernels/cuda"
FLAGS = [line for line in (SOURCES / "nvcc.flags").read_text().split("\n") if line.startswith("-")]
GPUS = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"]

INEXACT = re.compile(r"\.approx|\.ftz|div\.full")
FUSED = re.compile(r"\b(fma|mad)\.(r[nzmp]\.)?\w*f(16|32|64)")
WIDE_LOAD = re.compile(r"ld\.global(\.\w+)*\.(v4\.[ubf]32|v2\.[ubf]64)")
# By their mangled names: the kernels that load packs of 8 floats, those that divide, and those that
# ask for fused products.
WIDE = re.compile(r"\d(?!Fast)[A-Za-z]+Kernel\w*Li8E|FusedKernel|Fast(Groups|Tiles)")
DIVIDES = re.compile(r"FusedKernel|RoundKernel|ScalesKernel|AdjustKernel")
FUSES = re.compile(r"Fast(Groups|Tiles)")

# Instructions for an element on an H100, where 11.6 for each byte moved allow 85% of a copy's rate.
# Most keep a fifth of that spare. The first three cannot. The first that matches counts.
BUDGETS = {
    r"FastTiles.*ExtraE1": 34,  # With factors.
    r"FastTiles.*CoderILi4": 25,
    r"FastGroups.*CoderILi4EEELi2": 26,  # Groups of 16.
    r"FastGroups.*CoderILi4|FastDequantize.*Li4E": 23,
    r"FastGroups.*E2M1": 24,
    r"Fast": 28,
}
# What a turn of each main loop must take in. It is for 32 elements.
NEEDED = {"FastGroups": "STG.E.128|DADD", "FastTiles": "BAR|DADD", "FastDequantize": "F2FP.BF16"}

# Each breaks one rule, to show that the check for it can fail.
PLANTED = {
    "inexact": "__global__ void K(float* x) { x[0] = __fdividef(x[1], x[2]); }",
    "fused": "__global__ void K(float* x) { x[0] = fmaf(x[1], x[2], x[3]); }",
    "no 128-bit load": "template <int> __global__ void AKernel(float* x) { x[0] = x[1]; }"
    "template __global__ void AKernel<8>(float*);",
    "no div.rn": "__global__ void RoundKernel(float* x) { x[0] = x[1] * x[2]; }",
    "Local memory used": "__global__ void K(int* x) { int a[99];"
    "for (int i = 0; i < 99; ++i) a[x[i]] = i; x[0] = a[x[1]]; }",
    "over its budget": "__global__ void FastTilesKernel(double* x) { double a = 0;\n"
    "#pragma unroll 1\nwhile (a < x[0]) {\n"
    "#pragma unroll\nfor (int i = 0; i < 500; ++i) a = a * a + i; } x[1] = a; }",
}


def arithmetic_faults(ptx):
    functions, *kernels = re.split(r"\.entry ", ptx)
    for body in (functions, *kernels):
        name = "a function" if body is functions else body.split("(")[0].strip()
        if found := INEXACT.search(body):
            yield f"{name}: inexact arithmetic, {found[0]}"
        if (found := FUSED.search(body)) and not FUSES.search(name):
            yield f"{name}: a fused product, {found[0]}"
        if WIDE.search(name) and not WIDE_LOAD.search(body):
            yield f"{name}: no 128-bit load"
        if DIVIDES.search(name) and "div.rn.f32" not in body:
            yield f"{name}: no div.rn"


def budget_faults(cubin):
    for kernel in kernels_of(subprocess.check_output(["nvdisasm", "-c", cubin], text=True)):
        for needed in (each for kind, each in NEEDED.items() if kind in kernel.name):
            count = kernel.least_for_a_turn(needed) / 32
            budget = next(most for kind, most in BUDGETS.items() if re.search(kind, kernel.name))
            if count > budget:
                yield f"{kernel.name}: {count:.1f} for an element is over its budget of {budget}"


def check(source, gpu):
    """Returns the number of kernels, and their faults. The source may ask which GPU it is for."""
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "code.ptx"), Path(folder, "code.cubin")
        includes = [f"-I{ROOT}", f"-I{ROOT}/kernels/base/include"]
        command = ["nvcc", *FLAGS, *includes, "-Werror=all-warnings", f"-arch={gpu}", "--ptx"]
        subprocess.run([*command, source, "-o", ptx], check=True)
        faults = list(arithmetic_faults(ptx.read_text()))
        strict = ["--fmad=false", "-warn-spills", "-warn-lmem-usage", "-Werror"]
        command = ["ptxas", f"-arch={gpu}", *strict, ptx, "-o", cubin]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            faults.append(done.stderr)
        elif gpu == "sm_90":
            faults += budget_faults(cubin)
        return ptx.read_text().count(".entry "), [f"{gpu}: {fault}" for fault in faults]


def check_planted(fault):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "planted.cu")
        source.write_text(PLANTED[fault])
        _, found = check(source, "sm_90")
    return [] if any(fault in line for line in found) else [f"a planted fault was missed: {fault}"]


def main():
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = product(sorted(SOURCES.glob("*.cu")), GPUS)
        results = list(pool.map(lambda job: check(*job), jobs))
        faults = [fault for missed in pool.map(check_planted, PLANTED) for fault in missed]
    faults += [fault for _, found in results for fault in found]
    kernels = sum(count for count, _ in results) // len(GPUS)
    if f"/*kernels=*/{kernels})" not in (ROOT / "tests/cuda/backend_test.cc").read_text():
        faults.append(f"TheStartUpCheckRunsEveryKernel must expect {kernels} kernels")
    print(
        *faults, f"{kernels} kernels on {len(GPUS)} architectures: {len(faults)} faults", sep="\n"
    )
    return 1 if faults or not kernels else 0


if __name__ == "__main__":
    sys.exit(main())
