"""Writes one of AutoRound's checkpoints, with its SignRoundV2. Runs in the peers' environment."""

import shutil
import tempfile

import torch
from auto_round import AutoRound
from auto_round.algorithms.quantization.sign_round.config import SignRoundConfig
from job import DEVICE, head_of, work
from transformers import AutoTokenizer

SCHEMES = {"w4a16": "W4A16", "w3a16": "W3A16", "nvfp4-a4": "NVFP4"}


def quantize(model, name, job, output):
    windows = torch.tensor(job["calibration"])
    groups = {"group_size": job["group_size"], "sym": True} if name.startswith("w") else {}
    run = AutoRound(
        model,
        AutoTokenizer.from_pretrained(job["model"]),
        scheme=SCHEMES[name],
        alg_configs=SignRoundConfig(iters=job["autoround_steps"], enable_alg_ext=True),
        dataset=list(windows.split(1)),
        nsamples=windows.shape[0],
        seqlen=windows.shape[1],
        ignore_layers=",".join(head_of(model)),
        device_map=DEVICE,
        amp=model.dtype != torch.float32,  # It would cast the model to BF16.
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
        **groups,
    )
    with tempfile.TemporaryDirectory() as scratch:
        _, folder = run.quantize_and_save(scratch, format="llm_compressor")
        shutil.move(folder[0] if isinstance(folder, list) else folder, output)


work(quantize)
