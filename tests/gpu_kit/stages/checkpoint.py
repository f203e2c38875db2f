"""quantctl on a checkpoint of 2 GB, with each preset that rounds to nearest."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import torch
from safetensors.torch import save_file

from gpu_kit.stages.llama import LLAMA_3_8B, SMALL, random_llama
from gpu_kit.trial import Trial, run


def _presets_that_round_to_nearest() -> list[str]:
    """Less `nnue`, which is for another kind of model."""

    def printed(*arguments: str) -> str:
        return subprocess.check_output(["quantctl", "presets", *arguments], text=True)

    names = [line.split()[0] for line in printed().partition("\n\n")[0].splitlines()[1:]]
    rules = {name: json.loads(printed(name))["rules"] for name in names if name != "nnue"}
    return [name for name in rules if not any("rounding" in rule for rule in rules[name])]


def _write_inputs(trial: Trial) -> tuple[Path, Path]:
    """A checkpoint, and a batch of activations for each of its layers."""
    widths, blocks = (LLAMA_3_8B, 5) if trial.has_gpu else (SMALL, 2)
    model = random_llama(widths, blocks, trial.device).model.layers
    activations = {
        name: torch.randn(64, layer.in_features) * torch.randn(layer.in_features).exp()
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear)
    }
    files = trial.scratch / "model.safetensors", trial.scratch / "activations.safetensors"
    save_file(model.state_dict(), files[0])
    save_file(activations, files[1])
    return files


def _compare(trial: Trial, job: str, command: list[str | Path], ways: dict[str, list[str]]) -> None:
    """Runs the command with the flags of each way, and keeps only the last job's outputs."""
    for label, flags in ways.items():
        shutil.rmtree(trial.scratch / label, ignore_errors=True)
        (trial.scratch / label).mkdir()
        with trial.timing("seconds", job, label):
            run("quantctl", *command, "-o", trial.scratch / label / f"{job}.safetensors", *flags)
    trial.require_same_files(trial.scratch / "subject", trial.scratch / "baseline")


def check(trial: Trial) -> str:
    model, activations = _write_inputs(trial)
    size = trial.figures["bytes"] = model.stat().st_size
    presets = _presets_that_round_to_nearest()
    quantize: list[str | Path] = ["quantize", model, "-q", "--recipe"]
    with (
        trial.server("subject", *trial.subject_flags()) as subject,
        trial.server("baseline", *trial.baseline_flags()) as baseline,
    ):
        remote = {"subject": ["--server", subject.address]}
        remote["baseline"] = ["--server", baseline.address]
        for flags in remote.values():
            run("quantctl", "observe", activations, "--session", "kit", *flags)
        for preset in presets:
            _compare(trial, preset, [*quantize, preset, "--session", "kit"], remote)

    # These start a server of their own, so their times include opening and checking the GPU.
    embedded = {"subject": trial.subject_flags(), "baseline": trial.baseline_flags()}
    _compare(trial, "embedded-int4", [*quantize, "int4"], embedded)
    codes = (trial.scratch / "baseline/embedded-int4.safetensors").replace(model)
    _compare(trial, "embedded-dequantize", ["dequantize", codes], embedded)

    subject_total, baseline_total = (
        math.fsum(trial.figures["seconds"][preset][label] for preset in presets) for label in remote
    )
    return (
        f"{len(presets)} presets give the CPU's bytes for {size / 1e9:.2f} GB, in "
        f"{subject_total:.1f} s against {baseline_total:.1f} s"
    )
