"""Calibrates and quantizes a small model with the installed package and programs."""

import json
import subprocess
import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import quantd

assert quantd.__file__.startswith(sys.prefix)
sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes))
tokens = torch.arange(64).view(2, 32)
command = ["quantd", "--listen", "127.0.0.1:0", "--backend", "cpu"]
with (
    subprocess.Popen(command, stderr=subprocess.PIPE) as server,
    tempfile.TemporaryDirectory() as folder,
    torch.no_grad(),
):
    try:
        address = json.loads(server.stderr.readline())["address"]
        session = quantd.connect(address).session()
        with session.calibrate(model):
            want = model(tokens).logits
        assert session.quantize(model, "w8a8", output=folder).totals["layers"] == 7
        got = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
        assert 0 < (got - want).norm() < 0.05 * want.norm()
        listed = subprocess.check_output(["quantctl", "sessions", "list", "--server", address])
        assert session.name.encode() in listed
    finally:
        server.terminate()
