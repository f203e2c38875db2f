"""Compares the perplexity of quantd's checkpoints with llm-compressor's, scheme by scheme.

The first half of the text calibrates, and the second evaluates. Both tools get the same tokens,
alpha and group size, and transformers loads both tools' checkpoints.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantd

SCHEMES = ["w8a8", "fp8", "w4a16"]
ALPHA = 0.5  # That of the preset w8a8.
WINDOW = 512
TOLERANCE = 0.005


def windows(tokenizer, text, most):
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    whole = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    if not len(whole):
        sys.exit(f"Half of the text is {len(ids)} tokens; give one with at least {WINDOW} in each.")
    if most and most < len(whole):
        return whole[torch.linspace(0, len(whole) - 1, most).round().long()]
    return whole


@torch.no_grad()
def perplexity(model, batches):
    losses = [model(ids[None], labels=ids[None]).loss.item() for ids in batches]
    return math.exp(sum(losses) / len(losses))


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype="auto").eval()


def run_peer(python, job, folder):
    """Returns whether it wrote every checkpoint."""
    Path(folder, "job.json").write_text(json.dumps(job))
    command = [python, Path(__file__).with_name("peer.py"), folder]
    try:
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    except OSError as error:
        print(f"llm-compressor could not be started: {error}", file=sys.stderr)
        return False
    if done.returncode:
        print(f"llm-compressor failed:\n{done.stderr[-2000:]}", file=sys.stderr)
    return not done.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--calibration-windows", type=int, default=32, help="0 for all")
    parser.add_argument("--evaluation-windows", type=int, default=0, help="0 for all")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--check", action="store_true", help="fail on a missed or unrun goal")
    arguments = parser.parse_args()

    text = arguments.text.read_text(encoding="utf-8-sig")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    calibration = windows(tokenizer, text[: len(text) // 2], arguments.calibration_windows)
    evaluation = windows(tokenizer, text[len(text) // 2 :], arguments.evaluation_windows)
    model = load(arguments.model)
    session = quantd.connect(store="sqlite::memory:").session()
    with session.calibrate(model), torch.no_grad():
        for ids in calibration:
            model(ids[None])

    print(f"{arguments.model}: windows of {WINDOW} tokens, ", end="")
    print(f"{len(calibration)} to calibrate and {len(evaluation)} to evaluate")
    print(f"{'scheme':8}{'quantd':>10}{'llm-compressor':>16}{'difference':>12}")
    print(f"{'float':8}{perplexity(model, evaluation):10.3f}", flush=True)
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        source = Path(arguments.model)
        job = {
            "model": str(source.resolve()) if source.is_dir() else arguments.model,
            "schemes": SCHEMES,
            "alpha": ALPHA,
            "group_size": arguments.group_size,
            "calibration": calibration.tolist(),
        }
        compared = run_peer(arguments.peer_python, job, folder)
        for scheme in SCHEMES:
            group_size = arguments.group_size if scheme == "w4a16" else None
            session.quantize(model, scheme, f"{folder}/ours-{scheme}", group_size=group_size)
            ours = perplexity(load(f"{folder}/ours-{scheme}"), evaluation)
            line = f"{scheme:8}{ours:10.3f}{'not run':>16}"
            if compared:
                theirs = perplexity(load(f"{folder}/{scheme}"), evaluation)
                line = f"{scheme:8}{ours:10.3f}{theirs:16.3f}{ours / theirs - 1:+12.2%}"
            missed |= not compared or ours > theirs * (1 + TOLERANCE)
            print(line, flush=True)
    return int(arguments.check and missed)


if __name__ == "__main__":
    sys.exit(main())
