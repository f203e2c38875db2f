"""`quantctl` against llama-quantize, on a Llama with random weights."""

import os
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from service import Process, race_processes
from timing import Line, NotRunError, require

sys.path.insert(0, str(Path(__file__).parent.parent / "python"))
from gguf_models import finish, small, types_in, write

# With whether it has an imatrix.
CASES = (
    ("q4_k_m", False),
    ("q3_k_m", False),
    ("iq4_nl", False),
    ("q4_0", True),
    ("q4_0", False),
    ("q8_0", False),
)


def model_file(path, blocks):
    """94 MB for each block."""
    return write(small("llama", 2048, blocks, intermediate_size=5632), path)


def imatrix_file(source, path):
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    for key in "count", "size":
        writer.add_uint32(f"imatrix.chunk_{key}", 1)
    for tensor in gguf.GGUFReader(source).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2:
            sums = random.lognormal(size=(1, int(tensor.shape[0]))).astype("f")
            writer.add_tensor(f"{tensor.name}.in_sum2", sums)
            writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), "f"))
    finish(writer)
    return path


def quantctl(source, mix, *flags):
    output = source.with_name("ours.gguf")
    flags = [*flags, "--recipe", mix, "--backend", "cpu", "-q"]
    return Process(output, "quantctl", "quantize", source, "-o", output, *flags)


def against_llama_quantize(options):
    program = options.ggml.parent / "bin/llama-quantize"
    if not program.exists():
        raise NotRunError("llama.cpp is not installed")
    threads = str(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as folder:
        source, output = model_file(Path(folder, "large.gguf"), 11), Path(folder, "theirs.gguf")
        imatrix = imatrix_file(source, Path(folder, "imatrix.gguf"))
        for mix, is_weighted in CASES:
            flags = ["--imatrix", imatrix] * is_weighted
            ours = quantctl(source, mix, *flags)
            peer = Process(output, program, *flags, source, output, mix, threads)
            name = f"1 GB of GGUF to {mix}{', with an imatrix' * is_weighted}"
            yield race_processes(options, name, ours, {"llama-quantize": peer}, 3)
            require(types_in(ours.output) == types_in(output), mix)
        yield Line(
            "Its memory", "llama-quantize", ours.peak, peer.peak, peer.peak / ours.peak, None, "MB"
        )
        double = quantctl(model_file(source, 22), mix)
        for _ in range(options.rounds):
            double()
        yield Line(
            "2 GB, memory", "1 GB", double.peak, ours.peak, ours.peak / double.peak, 0.9, "MB"
        )


SUITES = {"gguf": against_llama_quantize}
