"""Writes one of quantd's checkpoints, with the server in this process."""

import json
import subprocess

import torch
from job import head_of, work

import quantd


def sized(stage, model):
    """Options for two of one size. Scales have the model's type: in BF16 both take 4.5 bits."""
    bits = 4 + 8 * model.dtype.itemsize / 32
    return {"uniform": {"group_size": 32}, "mixed": {"target_bits": bits}}.get(stage, {})


def quantize(model, name, job, output):
    client = quantd.connect(store="sqlite::memory:")
    batches = [torch.tensor([ids], device=model.device) for ids in job["calibration"]]
    preset, _, stage = name.partition("-")
    options = {"group_size": job["group_size"]} if preset in ("w4a16", "w3a16") else {}
    options["ignore"] = head_of(model)
    if name.endswith("-best"):
        client.quantize_sequentially(model, batches, name, output, **options)
        return
    session = client.session()
    if stage == "mixed":
        session.measure_sensitivity(model, batches[:: max(1, len(batches) // 8)])
    if stage == "gptq" or preset == "w8a8":
        with session.calibrate(model, gram=stage == "gptq"), torch.no_grad():
            for ids in batches:
                # The head is not quantized, so one token of it is enough.
                model(ids, use_cache=False, logits_to_keep=1)
    recipe = json.loads(subprocess.check_output(["quantctl", "presets", preset]))
    if stage == "gptq":
        recipe["rules"][-1]["rounding"] = {"gptq": {}}
    session.quantize(model, recipe, output, **options | sized(stage, model))


work(quantize)
