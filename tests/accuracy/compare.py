"""Compares quantd's checkpoints with llm-compressor's and AutoRound's, and with the float model.

The first half of the text calibrates, and the second evaluates. All tools get the same tokens
and group size, and a GPU if there is one. transformers loads every checkpoint, and scores it in
F32. The model is a decoder, or an encoder that fills in masked tokens.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from job import is_encoder, load, load_to_score
from masked import MaskedScorer, masked
from transformers import AutoTokenizer

import quantd

WINDOW = 512


@dataclass(frozen=True)
class Goal:
    """The figure of `ours` is at most `ratio` times the least of the `rivals`'."""

    topic: str
    figure: str
    ours: str
    rivals: tuple
    ratio: float


GOALS = [
    Goal("nearest", "perplexity", "ours w8a8", ("peer w8a8",), 1.005),
    Goal("nearest", "perplexity", "ours fp8", ("peer fp8",), 1.005),
    Goal("nearest", "perplexity", "ours w4a16", ("peer w4a16",), 1.005),
    Goal("gptq", "kl", "ours w4a16-gptq", ("peer w4a16-gptq",), 1.03),
    Goal("gptq", "seconds", "ours w4a16-gptq", ("peer w4a16-gptq",), 0.5),
    Goal("w4a16-best", "kl", "ours w4a16-best", ("peer w4a16-gptq", "peer w4a16-awq"), 0.85),
    Goal("frontier", "kl", "ours w4a16-best", ("peer w4a16-gptq", "autoround w4a16"), 0.6),
    Goal("frontier", "kl", "ours w4a16-signed-best", ("peer w4a16-gptq", "autoround w4a16"), 0.6),
    Goal("frontier", "seconds", "ours w4a16-best", ("autoround w4a16",), 0.5),
    Goal("3-bits", "kl", "ours w3a16-best", ("peer w3a16-gptq", "autoround w3a16"), 0.75),
    Goal(
        "nvfp4-a4", "kl", "ours nvfp4-a4-best", ("peer nvfp4-a4-gptq", "autoround nvfp4-a4"), 0.75
    ),
    Goal("w8a8-best", "kl", "ours w8a8-best", ("peer w8a8-gptq",), 1),
    Goal("mixed", "kl", "ours w4a16-mixed", ("ours w4a16-uniform",), 1),
    Goal("mixed", "weight_bytes", "ours w4a16-mixed", ("ours w4a16-uniform",), 1),
]


def windows(tokenizer, text, most, length=WINDOW):
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    whole = ids[: len(ids) // length * length].view(-1, length)
    if not len(whole):
        sys.exit(f"Half of the text is {len(ids)} tokens; give one with at least {length} in each.")
    if most and most < len(whole):
        return whole[torch.linspace(0, len(whole) - 1, most).round().long()]
    return whole


def converted(model, dtype, folder):
    """The name or path of the model in that type."""
    if dtype is None:
        return str(Path(model).resolve()) if Path(model).is_dir() else model
    load(model, dtype).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


def weight_bytes(folder):
    """Without the files' headers."""
    total = 0
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            total += path.stat().st_size - 8 - int.from_bytes(file.read(8), "little")
    return total


def decoder_scorer(evaluator):
    return lambda folder: evaluator.evaluate(load_to_score(folder)).as_json()


def measure(run, pythons, folder, score):
    """The figures of "TOOL SCHEME", or None if it failed."""
    tool, scheme = run.split()
    output = Path(folder, f"{tool}-{scheme}")
    command = [pythons[tool], Path(__file__).with_name(f"{tool}.py"), "job.json", scheme, output]
    try:
        subprocess.run(command, capture_output=True, text=True, cwd=folder, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"{run} failed: {error}\n{getattr(error, 'stderr', '')[-2000:]}", file=sys.stderr)
        return None
    cost = json.loads(Path(f"{output}.json").read_text())
    return cost | score(output) | {"weight_bytes": weight_bytes(output)}


def show(run, result):
    print(
        f"{run:24}{result['perplexity']:11.3f}{result['kl']:10.5f}"
        f"{result['kl_standard_error'] or 0:9.5f}{result['seconds']:9.1f}"
        f"{result['cpu_seconds']:9.1f}{result['peak_bytes'] / 1e6:9.0f}"
        f"{result['weight_bytes'] / 1e6:9.2f}  {result['device']}",
        flush=True,
    )


class Kept:
    """A file of figures, a line for each run, so that hours of runs can be made in parts."""

    def __init__(self, path, setting):
        self.path, self.setting = path, setting

    def results(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        found = map(json.loads, lines)
        return {each["run"]: each["result"] for each in found if each["setting"] == self.setting}

    def add(self, run, result):
        with self.path.open("a") as file:
            print(json.dumps({"setting": self.setting, "run": run, "result": result}), file=file)


def is_met(goal, results):
    label = f"{goal.figure} of {goal.ours} against {' and '.join(goal.rivals)}"
    found = [results.get(run) for run in (goal.ours, *goal.rivals)]
    if not all(found) or (goal.figure == "seconds" and len({x["device"] for x in found}) > 1):
        print(f"NOT RUN  {label}")
        return False
    ratio = results[goal.ours][goal.figure] / min(results[run][goal.figure] for run in goal.rivals)
    verdict = "met" if ratio <= goal.ratio else "MISSED"
    print(f"{verdict:9}{label}: {ratio:.4f}, for at most {goal.ratio}")
    return ratio <= goal.ratio


def runs_for(goals):
    return list(dict.fromkeys(run for goal in goals for run in (goal.ours, *goal.rivals)))


def parsed_arguments():
    topics = list(dict.fromkeys(goal.topic for goal in GOALS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", help="convert the model first, as to bfloat16")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--window", type=int, default=WINDOW, help="in tokens")
    parser.add_argument("--calibration-windows", type=int, default=32, help="0 for all")
    parser.add_argument("--evaluation-windows", type=int, default=48, help="0 for all")
    parser.add_argument("--autoround-steps", type=int, default=200, help="for each block")
    parser.add_argument("--only", nargs="+", choices=topics, default=topics)
    parser.add_argument(
        "--runs", nargs="+", choices=runs_for(GOALS), metavar="'TOOL SCHEME'", help="only these"
    )
    parser.add_argument("--keep", type=Path, help="a file of figures; its runs are not repeated")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--check", action="store_true", help="fail on a missed or unrun goal")
    return parser.parse_args()


def main():
    arguments = parsed_arguments()
    text = arguments.text.read_text(encoding="utf-8-sig")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    half, length = len(text) // 2, arguments.window
    calibration = windows(tokenizer, text[:half], arguments.calibration_windows, length)
    held_out = windows(tokenizer, text[half:], arguments.evaluation_windows, length)
    print(f"{arguments.model}: windows of {length} tokens, ", end="")
    print(f"{len(calibration)} to calibrate and {len(held_out)} to evaluate")
    print(f"{'':24}{'perplexity':>11}{'KL':>10}{'+-':>9}{'seconds':>9}{'CPU s':>9}", end="")
    print(f"{'peak MB':>9}{'size MB':>9}")
    goals = [goal for goal in GOALS if goal.topic in arguments.only]
    pythons = {"ours": sys.executable, "peer": arguments.peer_python}
    pythons["autoround"] = arguments.peer_python
    setting = {
        "model": Path(arguments.model).name,
        "dtype": arguments.dtype,
        "group_size": arguments.group_size,
        "autoround_steps": arguments.autoround_steps,
        "tokens": zlib.crc32(torch.cat([calibration, held_out]).numpy()),
    }
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        kept = Kept(arguments.keep or Path(folder, "figures"), setting)
        results = kept.results()
        model = converted(arguments.model, arguments.dtype, Path(folder, "float"))
        if is_encoder(model):
            calibration, _ = masked(calibration, tokenizer)
            score = MaskedScorer(model, held_out, tokenizer)
        else:
            evaluator = quantd.Evaluator(load_to_score(model), tokens=held_out)
            score = decoder_scorer(stack.enter_context(evaluator))
        job = {
            "model": model,
            "group_size": arguments.group_size,
            "autoround_steps": arguments.autoround_steps,
            "calibration": calibration.tolist(),
        }
        Path(folder, "job.json").write_text(json.dumps(job))
        for run in runs_for(goals) if arguments.runs is None else arguments.runs:
            if run not in results and (result := measure(run, pythons, folder, score)):
                results[run] = result
                kept.add(run, result)
            if run in results:
                show(run, results[run])
    for result in list(results.values())[:1]:
        print(f"{'float':24}{result['float_perplexity']:11.3f}")
    missed = [goal for goal in goals if not is_met(goal, results)]
    return int(arguments.check and bool(missed))


if __name__ == "__main__":
    sys.exit(main())
