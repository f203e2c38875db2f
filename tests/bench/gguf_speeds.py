"""`quantctl` against llama-quantize, on a Llama with random weights."""

import os
import sys
import tempfile
from pathlib import Path

from service import Process, race_processes
from timing import Line, NotRunError, require

sys.path.insert(0, str(Path(__file__).parent.parent / "python"))
from gguf_models import small, types_in, write

MIXES = ("q4_0", "iq4_nl", "q4_k_m", "q3_k_m", "q8_0")


def model_file(path, blocks):
    """94 MB for each block."""
    return write(small("llama", 2048, blocks, intermediate_size=5632), path)


def quantctl(source, mix):
    output = source.with_name("ours.gguf")
    flags = ["--recipe", mix, "--backend", "cpu", "-q"]
    return Process(output, "quantctl", "quantize", source, "-o", output, *flags)


def against_llama_quantize(options):
    program = options.ggml.parent / "bin/llama-quantize"
    if not program.exists():
        raise NotRunError("llama.cpp is not installed")
    threads = str(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as folder:
        source, output = model_file(Path(folder, "large.gguf"), 11), Path(folder, "theirs.gguf")
        for mix in MIXES:
            ours, peer = (
                quantctl(source, mix),
                Process(output, program, source, output, mix, threads),
            )
            yield race_processes(
                options, f"1 GB of GGUF to {mix}", ours, {"llama-quantize": peer}, 3
            )
            require(types_in(ours.output) == types_in(output), mix)
        yield Line(
            "Its memory", "llama-quantize", ours.peak, peer.peak, peer.peak / ours.peak, None, "MB"
        )
        tenth = quantctl(model_file(Path(folder, "tenth.gguf"), 1), MIXES[-1])
        for _ in range(options.rounds):
            tenth()
        yield Line("Its memory", "0.1 GB", ours.peak, tenth.peak, tenth.peak / ours.peak, 0.9, "MB")


SUITES = {"gguf": against_llama_quantize}
