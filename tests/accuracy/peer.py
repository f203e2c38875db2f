"""Writes llm-compressor's checkpoints for FOLDER/job.json. Runs in its own environment."""

import json
import sys
from pathlib import Path

from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM

PRESETS = {"w8a8": "W8A8", "fp8": "FP8_DYNAMIC", "w4a16": "W4A16"}

folder = Path(sys.argv[1])
job = json.loads((folder / "job.json").read_text())
windows = job["calibration"]
for name in job["schemes"]:
    scheme = preset_name_to_scheme(PRESETS[name], ["Linear"])
    if name == "w4a16":
        scheme.weights.group_size = job["group_size"]
    recipe = [QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])]
    data = {}
    if name == "w8a8":
        recipe.insert(0, SmoothQuantModifier(smoothing_strength=job["alpha"]))
        masks = [[1] * len(ids) for ids in windows]
        data = {
            "dataset": Dataset.from_dict({"input_ids": windows, "attention_mask": masks}),
            "num_calibration_samples": len(windows),
            "max_seq_length": len(windows[0]),
        }
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype="auto")
    oneshot(model=model, recipe=recipe, **data)
    model.save_pretrained(folder / name, save_compressed=True)
