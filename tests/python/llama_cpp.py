"""llama.cpp's programs and ggml's library, from the folder in $LLAMA_CPP."""

import ctypes
import functools
import os
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np


def _folder():
    assert "LLAMA_CPP" in os.environ, "run this through scripts/test, which installs llama.cpp"
    return Path(os.environ["LLAMA_CPP"])


def run(program, *arguments):
    """What it printed."""
    command = [_folder() / "bin" / f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


class Judge:
    """llama-perplexity, which scores the second half of each chunk of the text."""

    def __init__(self, original, text, logits, context, chunks):
        threads = len(os.sched_getaffinity(0))
        self._flags = ["-f", text, "-c", context, "-b", context, "--chunks", chunks, "-t", threads]
        self._flags += ["--kl-divergence-base", logits]
        run("perplexity", "-m", original, *self._flags)

    def kl(self, model):
        # It logs from a thread that it does not wait for, so a busy machine loses the last lines.
        for _ in range(20):
            printed = run("perplexity", "-m", model, *self._flags, "--kl-divergence")
            if found := re.search(r"Mean +KLD: +(\S+) ", printed):
                return float(found[1])
        raise AssertionError(printed[-3000:])


@functools.cache
def _ggml():
    return ctypes.CDLL(_folder() / "lib/libggml-base.so")


def _pointer(array):
    return ctypes.c_void_p(None if array is None else array.ctypes.data)


def type_of(codec):
    return gguf.GGMLQuantizationType[codec.upper()]


def encode(weight, codec, importance=None):
    values, size = gguf.GGML_QUANT_SIZES[type_of(codec)]
    blocks = np.zeros((len(weight), weight.shape[1] // values * size), np.uint8)
    sizes = map(ctypes.c_int64, (0, *weight.shape))
    _ggml().ggml_quantize_chunk(
        int(type_of(codec)), _pointer(weight), _pointer(blocks), *sizes, _pointer(importance)
    )
    return blocks


def decode(blocks, codec):
    values, size = gguf.GGML_QUANT_SIZES[type_of(codec)]
    weight = np.zeros((len(blocks), blocks.shape[1] // size * values), np.float32)
    function = _ggml()[f"dequantize_row_{codec.replace('_k', '_K')}"]
    function(_pointer(blocks), _pointer(weight), ctypes.c_int64(weight.size))
    return weight
