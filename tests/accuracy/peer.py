"""Writes one of llm-compressor's checkpoints, with its defaults. Runs in its own environment."""

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from job import head_of, work
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

PRESETS = {"w8a8": "W8A8", "fp8": "FP8_DYNAMIC", "w4a16": "W4A16"}
PRESETS |= {"w3a16": "W4A16", "nvfp4-a4": "NVFP4"}
ALPHA = 0.5  # That of our preset w8a8.

# Its AWQ pins memory for copies to a GPU, which fails where there is none.
if not torch.cuda.is_available():
    torch.Tensor.pin_memory = lambda tensor: tensor


def quantize(model, name, job, output):
    preset = next(preset for preset in PRESETS if name.startswith(preset))
    stage = name.removeprefix(preset).lstrip("-")
    scheme = preset_name_to_scheme(PRESETS[preset], ["Linear"])
    if preset in ("w4a16", "w3a16"):
        scheme.weights.group_size, scheme.weights.num_bits = job["group_size"], int(preset[1])
    rounding = GPTQModifier if stage == "gptq" else QuantizationModifier
    recipe = [rounding(config_groups={"group_0": scheme}, ignore=head_of(model))]
    if preset == "w8a8":
        recipe.insert(0, SmoothQuantModifier(smoothing_strength=ALPHA))
    if stage == "awq":
        recipe.insert(0, AWQModifier())
    data = {}
    if stage or preset == "w8a8":
        windows = job["calibration"]
        masks = [[1] * len(ids) for ids in windows]
        data = {
            "dataset": Dataset.from_dict({"input_ids": windows, "attention_mask": masks}),
            "num_calibration_samples": len(windows),
            "max_seq_length": len(windows[0]),
        }
    oneshot(model=model, recipe=recipe, **data)
    model.save_pretrained(output, save_compressed=True)


work(quantize)
