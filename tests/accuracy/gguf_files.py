"""Compares quantd's GGUF files with those of llama-quantize and an imatrix, by llama-perplexity.

Both tools calibrate on the same windows of the text. The files are scored on another text.
"""

import argparse
import os
import pydoc_data.topics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from compare import WINDOW, windows
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parent.parent / "python"))
import gguf_models
import llama_cpp

# The most of llama-quantize's KL divergence, by the ending of our preset.
GOALS = {"": 1, "-best": 0.5}


def sample(tokenizer, text, count, path):
    pieces = map(tokenizer.decode, windows(tokenizer, text, count))
    path.write_text("".join(pieces), encoding="utf-8")
    return path


class Contest:
    def __init__(self, arguments, folder):
        self.folder, self.count = folder, arguments.calibration_windows
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        self.original = gguf_models.write(model, folder / "f16.gguf", tokenizer)
        text = arguments.text.read_text(encoding="utf-8-sig")
        self.calibration = sample(tokenizer, text[: len(text) // 2], self.count, folder / "a.txt")
        other = "\n".join(pydoc_data.topics.topics.values())
        if arguments.evaluate_on:
            other = arguments.evaluate_on.read_text(encoding="utf-8-sig")
        chunks = arguments.evaluation_windows
        held_out = sample(tokenizer, other, chunks, folder / "b.txt")
        self.judge = llama_cpp.Judge(self.original, held_out, folder / "logits", WINDOW, chunks)
        self.imatrix = folder / "imatrix.gguf"
        self.threads = len(os.sched_getaffinity(0))
        flags = ["-c", WINDOW, "-b", WINDOW, "--no-ppl", "-t", self.threads]
        llama_cpp.run(
            "imatrix", "-m", self.original, "-f", self.calibration, *flags, "-o", self.imatrix
        )

    def theirs(self, mix, output):
        llama_cpp.run(
            "quantize", "--imatrix", self.imatrix, self.original, output, mix, self.threads
        )

    def ours(self, preset, output):
        program, data = ["quantctl"], ["--imatrix", self.imatrix]
        if preset.endswith("-best"):
            program = [sys.executable, "-m", "quantd"]
            data = ["--text", self.calibration, "--windows", self.count, "--evaluation-windows", 0]
        command = [*program, "quantize", self.original, "-o", output, "--recipe", preset, *data]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)

    def measure(self, tool, preset):
        output, started = self.folder / "out.gguf", time.perf_counter()
        getattr(self, tool)(preset, output)
        seconds = time.perf_counter() - started
        kl, size = self.judge.kl(output), output.stat().st_size
        print(f"{tool:8}{preset:14}{kl:10.5f}{size:14,}{seconds:9.1f}", flush=True)
        return kl, size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--evaluate-on", type=Path, help="by default, Python's documentation")
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2 or a Llama")
    parser.add_argument("--mixes", nargs="+", default=["q4_0", "iq4_nl", "q4_k_m", "q3_k_m"])
    parser.add_argument("--calibration-windows", type=int, default=32)
    parser.add_argument("--evaluation-windows", type=int, default=24)
    parser.add_argument("--check", action="store_true", help="fail on a missed goal")
    arguments = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        contest = Contest(arguments, Path(folder))
        print(f"{'':22}{'KL':>10}{'bytes':>14}{'seconds':>9}")
        for mix in arguments.mixes:
            their_kl, their_size = contest.measure("theirs", mix)
            for ending, goal in GOALS.items():
                kl, size = contest.measure("ours", mix + ending)
                is_met = kl <= goal * their_kl and size <= their_size
                print(f"{'met' if is_met else 'MISSED':8}{kl / their_kl:.3f}, for at most {goal}")
                missed |= not is_met
    return int(arguments.check and missed)


if __name__ == "__main__":
    sys.exit(main())
