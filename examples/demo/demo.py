"""Streams a language model's activations and weights to a quantd server, and prints the report."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[2] / "LICENSE"
BATCHES = 4
TOKENS = 128


@contextmanager
def running_server(folder: Path) -> Iterator[str]:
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


def linear_inputs(checkpoint: str) -> Iterator[dict[str, torch.Tensor]]:
    """Yields the input of every linear layer, for one batch of text after another."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(checkpoint)(TEXT.read_text(), return_tensors="pt")
    names = {layer: name for name, layer in model.named_modules()}
    inputs: dict[str, torch.Tensor] = {}

    def keep(layer: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        inputs[names[layer]] = arguments[0].bfloat16()

    for layer in names:
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(keep)
    for batch in tokens.input_ids.split(TOKENS, dim=1)[:BATCHES]:
        with torch.no_grad():
            model(batch)
        yield inputs


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else MODEL
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with tempfile.TemporaryDirectory() as folder, running_server(Path(folder)) as address:

        def quantctl(*arguments: str) -> None:
            sys.stdout.flush()
            subprocess.run(["quantctl", *arguments, "--server", address], check=True)

        for inputs in linear_inputs(model):
            save_file(inputs, f"{folder}/batch.safetensors")
            quantctl("observe", f"{folder}/batch.safetensors", "--session", "demo", "--raw")
        output = f"{folder}/model.safetensors"
        quantctl("quantize", model, "-o", output, "--recipe", "smoothquant", "--session", "demo")


if __name__ == "__main__":
    main()
