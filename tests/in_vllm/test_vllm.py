"""vLLM's engine loads what the report says that it does, and computes as `emulate` does."""

import functools
import importlib.metadata
import json
import os
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from shapes import SHAPES, VOCABULARY, save_and_load

import quantd

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS, *CALIBRATION = torch.randint(
    3, VOCABULARY, (9, 1, 96), generator=torch.Generator().manual_seed(0)
)
PRESETS = """w8a8 w8a8-static w8a8-best fp8 fp8-static fp8-block w4a16 w4a16-best nvfp4 nvfp4-best
    mxfp4 w2a16-asym-best w3a16-best w4a16-asym w5a16 w6a16 w8a16 w4a8 nvfp4-a4 mxfp4-a4
    mxfp8 w4a16-signed""".split()  # noqa: SIM905
CASES = {preset: (preset, {}) for preset in PRESETS} | {
    "block-kept": ("w4a16", {"ignore": r".*layers\.0"}),
    "projections-kept": ("fp8", {"ignore": r".*layers\.1\..*(k_proj|q_a_proj|experts)"}),
    "5-bits": ("w4a16", {"target_bits": 5}),
    "7-bits": ("w4a16", {"target_bits": 7}),
    "any-width": ("w4a16-asym", {"target_bits": 4.8}),
}
# vLLM has no experts in these, and transformers has them only for Llama 4.
NO_EXPERTS = ("w8a8-static", "w4a8")
WITH_EXPERTS = SHAPES.keys() - {"llama", "gemma3", "qwen3.5"}
REFUSED = {(shape, case) for shape in WITH_EXPERTS - {"llama4"} for case in NO_EXPERTS}
# gpt-oss's experts stay in float.
REFUSED -= {("gpt-oss", "w4a8")}
# What CI runs: each shape once, and each kind of scheme.
QUICK = {
    "llama": "w8a8-static",
    "qwen3-moe": "5-bits",
    "mixtral": "nvfp4",
    "deepseek-v3": "fp8-block",
    "gpt-oss": "w8a8",
    "llama4": "fp8",
    "gemma3": "block-kept",
    "qwen3.5": "w4a16",
}


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """Gives the engine's logits for a folder, how many layers have each of its schemes, and the
    scales of each FP8 cache.
    """
    command = [os.environ["VLLM_PYTHON"], Path(__file__).with_name("serve.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("vllm"), **pipes) as server:

        def compute(folder):
            torch.save(TOKENS[0].tolist(), f"{folder}.tokens")
            print(folder, file=server.stdin, flush=True)
            assert server.stdout.readline() == "0\n"
            result = torch.load(f"{folder}.result")
            if "error" in result:
                raise RuntimeError(result["error"])
            return result["logits"], result["schemes"], result["kv_scales"]

        yield compute


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits[0].float()


def distance(got, want):
    """The median over tokens, since a few may go to another expert."""
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).median())


@pytest.fixture(scope="session")
def prepared(vllm, tmp_path_factory):
    client = quantd.connect(store="sqlite::memory:")

    @functools.cache
    def prepare(shape):
        folder = tmp_path_factory.mktemp(shape) / "float"
        model, session = save_and_load(shape, folder), client.session()
        with torch.no_grad(), session.calibrate(model, gram=True):
            for tokens in CALIBRATION:
                model(input_ids=tokens)
        session.measure_sensitivity(model, [{"input_ids": CALIBRATION[0]}])
        # The control: what the two runtimes differ by in float.
        noise = distance(vllm(folder)[0], logits(model))
        assert noise < 0.03
        return folder, model, session, noise

    return prepare


@pytest.mark.parametrize(
    ("shape", "case"),
    [
        pytest.param(
            shape,
            case,
            id=f"{shape}-{case}" + "-quick" * (QUICK.get(shape) == case),
            marks=pytest.mark.xdist_group(shape),
        )
        for shape in SHAPES
        for case in CASES
    ],
)
def test_the_engine_agrees_with_emulation(vllm, prepared, tmp_path, shape, case):
    folder, model, session, noise = prepared(shape)
    preset, options = CASES[case]
    output = tmp_path / "out"
    try:
        report = session.quantize(folder, preset, output, **options)
    except quantd.InvalidInputError as error:
        assert (shape, case) in REFUSED and "no runtime would load" in str(error), error
        return
    assert (shape, case) not in REFUSED
    loads = next(each["loads"] for each in report.data["runtimes"] if each["name"] == "vLLM")
    assert loads == (shape != "llama4" or case not in NO_EXPERTS)
    if not loads:
        with pytest.raises(RuntimeError, match=r"Unsupported FusedMoe scheme|W4A8"):
            vllm(output)
        return

    got, schemes, _ = vllm(output)
    exact = logits(model)
    with report.emulate(model):
        emulated = logits(model)
    loss = distance(emulated, exact)
    assert any(name.startswith("CompressedTensorsW") for name in schemes)
    assert distance(got, exact) < 1.25 * loss + noise
    # Rounded inputs differ with the least change before them, but rounded weights do not.
    if not any("; inputs" in layer["format"] for layer in report.layers.values()):
        assert distance(got, emulated) < 1.5 * noise


def of_shapes(*shapes):
    return [pytest.param(shape, marks=pytest.mark.xdist_group(shape)) for shape in shapes]


@pytest.mark.parametrize("shape", of_shapes("llama", "qwen3-moe", "mixtral", "gemma3", "qwen3.5"))
def test_the_engine_caches_in_fp8_with_our_scales(vllm, prepared, tmp_path, shape):
    _, model, _, noise = prepared(shape)
    client, batches = (
        quantd.connect(store="sqlite::memory:"),
        [{"input_ids": x} for x in CALIBRATION],
    )
    report = client.quantize_sequentially(model, batches, "w8a16", tmp_path / "out", kv_cache="fp8")
    got, _, scales = vllm(tmp_path / "out")
    stored = load_file(tmp_path / "out/model.safetensors")
    keys = sorted(name for name in stored if name.endswith(".k_scale"))
    assert keys and scales == [[float(stored[n]), float(stored[n[:-7] + "v_scale"])] for n in keys]
    exact = logits(model)
    with report.emulate(model):
        assert distance(got, exact) < 1.25 * distance(logits(model), exact) + noise


@pytest.mark.parametrize("shape", of_shapes("llama", "qwen3-moe", "mixtral", "deepseek-v3"))
def test_the_engine_loads_an_embedding_and_a_head_if_the_report_says_so(
    vllm, prepared, tmp_path, shape
):
    folder, model, session, noise = prepared(shape)
    recipe = json.loads(subprocess.check_output(["quantctl", "presets", "w4a16"]))
    method = recipe["rules"][-1]["method"]
    recipe["rules"].insert(0, {"match": ".*embed_tokens|lm_head", "method": method})
    report = session.quantize(folder, recipe, tmp_path / "out")
    loads = next(each["loads"] for each in report.data["runtimes"] if each["name"] == "vLLM")
    assert loads == (shape != "mixtral")
    if not loads:
        with pytest.raises(RuntimeError, match="embed_tokens"):
            vllm(tmp_path / "out")
        return
    got, schemes, _ = vllm(tmp_path / "out")
    assert schemes["CompressedTensorsEmbeddingWNA16Int"] == 1
    with report.emulate(model):
        assert distance(got, logits(model)) < 1.5 * noise


def test_the_table_of_its_models_is_current_quick():
    folder = Path(__file__).parents[2] / "client/model/formats/compressed_tensors/architectures"
    (package,) = Path(os.environ["VLLM_PYTHON"]).parents[1].glob("lib/*/site-packages/vllm")
    version = next(
        importlib.metadata.distributions(name="vllm", path=[str(package.parent)])
    ).version
    table_of = runpy.run_path(folder / "from_vllm.py")["table_of"]
    assert table_of(package, version) == (folder / "vllm.jsonl").read_text()
