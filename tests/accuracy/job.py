"""What the tools' workers share. Each makes one checkpoint, in a process of its own."""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def is_encoder(model):
    return any(
        name.endswith("MaskedLM") for name in AutoConfig.from_pretrained(model).architectures
    )


def load(model, dtype="auto"):
    kind = AutoModelForMaskedLM if is_encoder(model) else AutoModelForCausalLM
    loaded, info = kind.from_pretrained(model, dtype=dtype, output_loading_info=True)
    assert not info["missing_keys"], info
    return loaded.to(DEVICE).eval()


def load_to_score(model):
    """In F32. Weights are unpacked as the first pass starts, and those of FP4 always to BF16."""
    loaded = load(model, torch.float32)

    def widen(module, inputs):
        module.weight.data = module.weight.data.float()

    for module in loaded.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(widen)
    return loaded


def head_of(model):
    """The linear layers that are in no block. Every tool leaves them in float."""
    linear = (name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear))
    return [name for name in linear if not any(map(str.isdigit, name.split(".")))]


def work(quantize):
    """Calls quantize(model, name, job, output) for the command line's JOB_FILE NAME OUTPUT.

    The time runs from loading the model until the checkpoint is written.
    """
    job_file, name, output = sys.argv[1:]
    job = json.loads(Path(job_file).read_text())
    started, cpu_started = time.monotonic(), time.process_time()
    quantize(load(job["model"]), name, job, output)
    seconds, cpu_seconds = time.monotonic() - started, time.process_time() - cpu_started
    # getrusage would count the memory of the process that started this one.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    cost = {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_bytes": peak}
    cost["device"] = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    Path(f"{output}.json").write_text(json.dumps(cost))
