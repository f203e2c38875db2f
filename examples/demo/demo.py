"""Calibrates a language model against a quantd server, and quantizes it to INT8.

Prints the report, and the model's size and perplexity before and after.
"""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[2] / "LICENSE"
TOKENS = 256


@contextmanager
def running_server(folder: str) -> Iterator[str]:
    """Yields the address of a new server."""
    command = ["quantd", "--listen", "127.0.0.1:0", "--store", f"sqlite:{folder}/sessions.db"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            events = (json.loads(line) for line in server.stderr)
            serving = next(event for event in events if event["event"] == "serving")
            server.stderr.close()
            print(f"quantd is serving on {serving['address']}, with {serving['backend']}")
            yield serving["address"]
        finally:
            server.terminate()


def perplexity(model: torch.nn.Module, batches: list[torch.Tensor]) -> float:
    losses = [float(model(batch, labels=batch).loss) for batch in batches]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else MODEL
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(name)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT.read_text(), return_tensors="pt").input_ids
    batches = list(tokens.split(TOKENS, dim=1))
    calibration, evaluation = batches[0:8:2], batches[1:8:2]

    with tempfile.TemporaryDirectory() as folder, running_server(folder) as address:
        session = quantd.connect(address).session("demo")
        with session.calibrate(model, raw=True):
            for batch in calibration:
                model(batch)
        report = session.quantize(model, "w8a8", output=f"{folder}/w8a8")
        quantized = AutoModelForCausalLM.from_pretrained(f"{folder}/w8a8")
        before, after = perplexity(model, evaluation), perplexity(quantized, evaluation)
        size = sum(file.stat().st_size for file in Path(folder, "w8a8").glob("*.safetensors"))

    print(report)
    print(f"{'':8}{'MiB':>8}{'perplexity':>12}")
    print(f"{'before':8}{report.data['model_bytes_before'] / 2**20:8.1f}{before:12.3f}")
    print(f"{'after':8}{size / 2**20:8.1f}{after:12.3f}")


if __name__ == "__main__":
    main()
