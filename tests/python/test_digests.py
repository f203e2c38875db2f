"""What every preset makes of one small model, so that no change to it goes unnoticed.

After a change that is meant to alter a result, run this file as a program to record it again.
"""

import hashlib
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors import deserialize

import quantd

RECORD = Path(__file__).with_name("digests.json")
WIDTH, HIDDEN, TOKENS = 256, 384, 1024
# Some presets have no place in compressed-tensors.
RAW_ONLY = ["smoothquant", "lpbq", "qdq-int8", "qdq-fp8"]
EXACT = ["int8", "int4", "w8a8", "w8a8-static", "fp8", "fp8-static", "fp8-block", "w4a16"]
EXACT += ["nvfp4", "mxfp4", "w2a16-asym", "w3a16", "w4a16-asym", "w5a16", "w6a16", "w8a16", "w4a8"]
EXACT += ["nvfp4-a4", "mxfp4-a4", "mxfp8"]
FITTED = ["w4a16-best", "w8a8-best", "nvfp4-best", "w2a16-asym-best", "w3a16-best"]
EXACT += ["w4a16-signed"]
FITTED += ["w4a16-signed-best", "w4a16-asym-best", "w4a8-best", "nvfp4-a4-best", "mxfp4-a4-best"]
CASES = [f"{name} raw" for name in RAW_ONLY + EXACT] + [f"{name} folder" for name in EXACT]
CASES += ["nnue net"]
CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
# The producer, the width of the input, and the outputs of each consumer.
UNITS = [
    ("input_layernorm", WIDTH, {f"self_attn.{each}_proj": WIDTH for each in "qkv"}),
    ("self_attn.v_proj", WIDTH, {"self_attn.o_proj": WIDTH}),
    ("post_attention_layernorm", WIDTH, {"mlp.gate_proj": HIDDEN, "mlp.up_proj": HIDDEN}),
    ("mlp.up_proj", HIDDEN, {"mlp.down_proj": WIDTH}),
]


def integers(name, *shape):
    """Bell-shaped, from -510 to 510, and the same under every release of NumPy."""
    noise = hashlib.shake_128(name.encode()).digest(4 * math.prod(shape))
    return np.frombuffer(noise, np.uint8).reshape(*shape, 4).sum(-1, dtype=np.int64) - 510


def inputs(name, width):
    """Correlated channels of very different sizes."""
    common = integers(name + "common", TOKENS, 16) @ integers(name + "mixing", 16, width)
    sizes = 2 ** np.clip(integers(name + "sizes", width) // 100 + 2, 0, 6)
    return np.float32((common // 256 + integers(name, TOKENS, width)) * sizes / 1024)


def calibrated(client):
    """A block of Llama's in F16, and a session that has observed it."""
    session = client.session()
    tensors = {"model.embed_tokens.weight": np.float16(integers("embedding", 8, WIDTH) / 4096)}
    units = []
    for producer, width, consumers in UNITS:
        layers = {f"model.layers.0.{name}": rows for name, rows in consumers.items()}
        producer = f"model.layers.0.{producer}"
        gain = np.float16(1 + integers(producer, WIDTH) / 1024)
        tensors.setdefault(f"{producer}.weight", gain)
        for layer, rows in layers.items():
            tensors[f"{layer}.weight"] = np.float16(integers(layer, rows, width) / 4096)
        first, *others = layers
        for role in ("input", "gram"):
            session.observe(first, inputs(producer, width), role=role, aliases=others)
        consumers = [{"layer": layer} for layer in layers]
        units.append({"consumers": consumers, "producer": {"layer": producer}})
    session.set_units(units)
    return session, tensors


def small_net():
    shapes = {"input": (22528, 32), "layer_stacks.l1": (128, 32), "layer_stacks.l2": (256, 30)}
    shapes["layer_stacks.output"] = (8, 32)
    tensors = {"input.psqt_weight": np.float32(integers("psqt", 22528, 8) / 4096)}
    for layer, shape in shapes.items():
        tensors[f"{layer}.weight"] = np.float32(integers(layer, *shape) / 1024)
        outputs = shape[1] if layer == "input" else shape[0]
        tensors[f"{layer}.bias"] = np.float32(integers(layer + "bias", outputs) / 1024)
    return tensors


def digest_of(session, tensors, case, folder):
    preset, kind = case.split()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    digest = hashlib.sha256()
    if kind == "folder":
        session.quantize(tensors, preset, folder / "out", assets=folder)
        config = json.loads((folder / "out/config.json").read_text())
        digest.update(json.dumps(config["quantization_config"], sort_keys=True).encode())
    elif kind == "net":
        session.quantize(small_net(), preset, folder / "model.safetensors", units=[])
    else:
        session.quantize(tensors, preset, folder / "model.safetensors")
    for name, tensor in sorted(deserialize(next(folder.rglob("model.safetensors")).read_bytes())):
        digest.update(f"{name} {tensor['dtype']} {tensor['shape']}".encode() + tensor["data"])
    return digest.hexdigest()


def output_sqnr(session, tensors, preset):
    """The mean over the layers, in dB. Their codes may differ between processors."""
    recipe = json.loads(subprocess.check_output(["quantctl", "presets", preset]))
    # These are the errors on the observed rows, which the guard's higher damping does not aim at.
    recipe["rules"][-1]["guard"] = False
    layers = session.quantize(tensors, recipe).layers.values()
    return round(float(np.mean([layer["output"]["sqnr_db"] for layer in layers])), 3)


@pytest.fixture(scope="module")
def block(client):
    return calibrated(client)


@pytest.mark.parametrize("case", CASES)
def test_a_preset_gives_the_recorded_bytes(block, case, tmp_path):
    assert digest_of(*block, case, tmp_path) == json.loads(RECORD.read_text())[case]


@pytest.mark.parametrize("preset", FITTED)
def test_a_fitted_preset_loses_no_more_than_was_recorded(block, preset):
    assert output_sqnr(*block, preset) > json.loads(RECORD.read_text())[preset] - 0.02


def test_every_preset_is_recorded(client):
    with pytest.raises(quantd.NotFoundError) as refusal:
        client.quantize({}, "none of them")
    presets = str(refusal.value).split("choose from ")[1].split(", ")
    presets = {name for name in presets if not re.match(r"i?q\d|mxfp4_moe", name)}  # Not GGUF's.
    assert presets == {case.split()[0] for case in json.loads(RECORD.read_text())}


if __name__ == "__main__":
    model = calibrated(quantd.connect(store="sqlite::memory:", backend="cpu"))
    record = {preset: output_sqnr(*model, preset) for preset in FITTED}
    for each in CASES:
        with tempfile.TemporaryDirectory() as temporary:
            record[each] = digest_of(*model, each, Path(temporary))
    RECORD.write_text(json.dumps(record, indent=2) + "\n")
