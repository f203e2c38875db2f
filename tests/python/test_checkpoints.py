"""Checkpoints load in transformers, and compute there as `emulate` says that they will."""

import functools
import json
import shutil
import subprocess
from unittest.mock import ANY

import pytest
import torch
import transformers
from checkpoints import distance, files, load, logits, quantized_layers, tensors
from models import batches, build, tiny

import quantd

PRESETS = ["w8a8", "w8a8-static", "fp8", "fp8-static", "fp8-block", "w4a16", "nvfp4", "mxfp4"]
PRESETS += ["w3a16", "w4a16-asym", "w5a16", "w6a16", "w4a8", "nvfp4-a4", "mxfp4-a4", "mxfp8"]
PRESETS += ["w4a16-signed"]
LINEAR_LAYERS = {"llama": 14, "gqa": 14, "opt": 12, "moe": 32}
# Of the logits' norm. Leaving out only the inputs' Q/DQ already errs by more.
TOLERANCE = 1e-3


def bf16(name, **options):
    """As if loaded in bf16. A cast would also round the rotary frequencies, which are unsaved."""
    model = tiny(name, **options)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def state(model):
    values = {
        name: t.flatten().view(torch.uint8).numpy().tobytes()
        for name, t in model.state_dict().items()
    }
    attributes = [sorted(vars(module)) for module in model.modules()]
    return values, attributes, model.config.to_dict(), model.training


@pytest.fixture(scope="module")
def calibrated(client):
    """One model and one calibration for each architecture, which serve all recipes."""

    @functools.cache
    def calibrate(name):
        model, session = bf16(name), client.session()
        with torch.no_grad(), session.calibrate(model):
            for batch in batches(4):
                model(**batch)
        return model, session

    return calibrate


def check_loads_as_emulated(folder, report, model, most_loss=0.6):
    loaded = load(folder)
    got = logits(loaded)  # The first pass decompresses the weights.
    with report.emulate(model, expert_inputs=False):
        theirs = loaded.state_dict()
        for name, ours in model.state_dict().items():
            assert ours.dtype == theirs[name].dtype and torch.equal(ours, theirs[name]), name
        assert distance(got, logits(model)) < TOLERANCE
    assert 5 * TOLERANCE < distance(got, logits(model)) < most_loss
    return loaded


@pytest.mark.parametrize(
    ("name", "preset"),
    [(name, preset) for name in ("llama", "opt") for preset in PRESETS]
    + [("moe", "fp8"), ("moe", "w8a8"), ("moe", "w4a16"), ("gqa", "w8a8")],
)
def test_preset_loads_and_computes_as_emulated(calibrated, tmp_path, name, preset):
    model, session = calibrated(name)
    before = state(model)
    report = session.quantize(model, preset, output=tmp_path)
    assert state(model) == before
    assert sorted(quantized_layers(tmp_path)) == sorted(report.layers)
    assert len(report.layers) == LINEAR_LAYERS[name]
    # Three bits leave little of a random model.
    check_loads_as_emulated(tmp_path, report, model, most_loss=0.8 if preset == "w3a16" else 0.6)
    assert state(model) == before


@pytest.mark.filterwarnings("ignore:transformers cannot load")
@pytest.mark.parametrize(
    "preset", [each for each in PRESETS if each not in ("w8a8-static", "w4a8")]
)
def test_the_report_is_right_on_whether_experts_load(calibrated, tmp_path, preset):
    model, session = calibrated("moe")
    report = session.quantize(model, preset, output=tmp_path)
    try:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        with report.emulate(model, expert_inputs=False):
            loads = distance(logits(loaded), logits(model)) < TOLERANCE
    except RuntimeError:
        loads = False
    assert report.data["runtimes"][0] == {"name": "transformers", "loads": loads, "notes": ANY}


def integers(**options):
    method = {"per_block": {"scale_type": "weight", **options}}
    return {"rules": [{"match": r".*_proj", "method": method}]}


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(
    "options",
    [
        {"group_size": 32, "scale_fit": "ends", "signed_scales": True},
        {"group_size": 32, "asymmetric": True},
        {"group_size": -1, "asymmetric": True},
    ],
    ids=["signed", "zero points", "by channel"],
)
def test_integers_of_every_width_are_packed_densely(client, tmp_path, bits, options):
    # The zero points of k's 24 rows do not fill whole words.
    model = build("LlamaForCausalLM", intermediate_size=96, head_dim=24, num_key_value_heads=1)
    model.model.layers[0].self_attn.k_proj.weight.data[5] = 0
    report = client.quantize(model, integers(bits=bits, **options), tmp_path / "out")
    stored, loaded = tensors(tmp_path / "out"), load(tmp_path / "out")
    assert stored["model.layers.0.mlp.up_proj.weight_packed"].nbytes == 96 * 128 * bits // 8
    logits(loaded)
    restored = client.dequantize(tmp_path / "out")
    with report.emulate(model):
        for name, ours in model.state_dict().items():
            assert torch.equal(ours, loaded.state_dict()[name]), name
            assert torch.equal(ours, restored[name].torch()), name
    # The report counts a byte for each zero point, and no shapes.
    size = sum(tensor.nbytes for tensor in stored.values())
    assert int(report.data["model_bytes_after"]) == pytest.approx(size, rel=0.03)


def test_signed_scales_lose_less(client):
    model, options = tiny("llama"), {"bits": 3, "group_size": 32, "scale_fit": "ends"}
    plain, signed = (
        client.quantize(model, integers(**options, signed_scales=each)) for each in (False, True)
    )
    for name, layer in signed.layers.items():
        assert layer["noise"] < 0.9 * plain.layers[name]["noise"]


def test_a_target_of_bits_chooses_widths_only_for_a_rule_with_bits(client, tmp_path):
    model = bf16("llama")
    report = client.quantize(model, "w3a16", tmp_path, target_bits=3.7)
    assert {layer["format"][:4] for layer in report.layers.values()} == {"INT3", "INT4"}
    stored = tensors(tmp_path)
    size = sum(t.nbytes for name, t in stored.items() if name.endswith(("_packed", "_scale")))
    assert 3.5 < 8 * size / report.totals["elements"] == report.data["bits_per_weight"] <= 3.7
    check_loads_as_emulated(tmp_path, report, model)
    layers = client.quantize(model, "w4a16", target_bits=5.5).layers
    assert {layer["format"][:4] for layer in layers.values()} <= {"INT4", "INT8"}


def test_nvfp4_inputs_need_calibration(client, tmp_path):
    with pytest.raises(quantd.StateError, match="needs statistics of its input"):
        client.quantize(bf16("llama"), "nvfp4-a4", tmp_path)


def test_smoothing_is_folded_into_the_norms(calibrated, tmp_path):
    model, session = calibrated("llama")
    session.quantize(model, "w8a8", output=tmp_path)
    name = "model.layers.0.input_layernorm.weight"
    assert not torch.equal(tensors(tmp_path)[name], model.state_dict()[name])


def test_one_calibration_serves_recipes_in_any_order(calibrated, tmp_path):
    model, session = calibrated("opt")
    entries = session.entries()
    for folder, preset in [
        ("first", "w8a8-static"),
        ("other", "fp8-static"),
        ("last", "w8a8-static"),
    ]:
        session.quantize(model, preset, output=tmp_path / folder)
    assert files(tmp_path / "first") == files(tmp_path / "last") != files(tmp_path / "other")
    assert session.entries() == entries


def test_fused_layers_share_scales_without_calibration(client, tmp_path):
    client.quantize(bf16("llama"), "nvfp4", output=tmp_path)
    stored = tensors(tmp_path)
    q, k, v, o = (stored[f"model.layers.0.self_attn.{x}_proj.weight_global_scale"] for x in "qkvo")
    assert q == k == v != o


def test_tied_embeddings_are_stored_once(client, tmp_path):
    model = bf16("gqa")
    client.quantize(model, "w4a16", output=tmp_path)
    assert "lm_head.weight" not in tensors(tmp_path)
    loaded = load(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_gpt2_is_refused_and_raw_holds_it(client, tmp_path):
    model = tiny("gpt2")
    with pytest.raises(quantd.InvalidInputError, match=r"Conv1D.*raw.*h\.0\.attn\.c_attn"):
        client.quantize(model, "fp8", output=tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))

    # Square, so that only the values can show which axis was taken for the outputs.
    client.quantize(model, "fp8", output=tmp_path / "raw.safetensors")
    restored = client.dequantize(tmp_path / "raw.safetensors")
    name = "transformer.h.0.attn.c_proj.weight"
    peaks = model.state_dict()[name].abs().amax(0)
    torch.testing.assert_close(restored[name].torch().abs().amax(0), peaks, rtol=1e-6, atol=0)


def test_smoothing_that_was_not_folded_is_emulated(client):
    model, session = tiny("bert"), client.session()
    with torch.no_grad(), session.calibrate(model):
        for batch in batches(2):
            model(**batch)
    report = session.quantize(model, "w8a8-static", format="raw")
    name = "bert.encoder.layer.1.intermediate.dense"
    factors, scale = (
        report.artifact.tensors[f"{name}.{role}"].torch()
        for role in ("input_scale", "activation_scale")
    )
    assert factors.max() > 1.5 * factors.min()
    layer = model.get_submodule(name)
    x = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))
    with report.emulate(model):
        codes = (x * factors / scale).round().clamp(-128, 127)
        want = (codes * scale) @ (layer.weight / factors).T + layer.bias
        torch.testing.assert_close(layer(input=x), want)


def test_experts_inputs_are_emulated(client):
    model = tiny("moe")
    experts = model.model.layers[0].mlp.experts
    x = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))

    def fp8(rows):
        scale = rows.abs().amax(-1, keepdim=True) / 448
        return (rows / scale).to(torch.float8_e4m3fn).float() * scale

    with torch.no_grad(), client.quantize(model, "fp8").emulate(model):
        gate, up = (fp8(x) @ experts.gate_up_proj[2].T).chunk(2, -1)
        want = fp8(torch.nn.functional.silu(gate) * up) @ experts.down_proj[2].T
        torch.testing.assert_close(experts(x, torch.full((8, 1), 2), torch.ones(8, 1)), want)


def test_emulation_reaches_compiled_code_and_is_undone(client):
    model = torch.nn.Sequential(tiny("llama").model.layers[0].mlp)
    compiled = torch.compile(model, backend="eager")
    x = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))
    before = compiled(x)
    report = client.quantize(compiled, "fp8")
    emulation = report.emulate(compiled)
    assert torch.equal(compiled(x), model(x)) and not torch.equal(compiled(x), before)
    for again in (report.emulate, lambda model: client.quantize(model, "fp8")):
        with pytest.raises(quantd.StateError, match="undo"):
            again(model)
    emulation.undo()
    emulation.undo()
    assert torch.equal(compiled(x), before)


def test_a_module_without_a_config_needs_assets(client, tmp_path):
    with pytest.raises(quantd.InvalidInputError, match=r"Sequential.*assets.*raw"):
        client.quantize(torch.nn.Sequential(torch.nn.Linear(128, 128)), "fp8", output=tmp_path)


@pytest.fixture
def saved(tmp_path):
    folder = tmp_path / "saved"
    bf16("llama").save_pretrained(folder)
    vocabulary = {"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("a", "b")]).save_pretrained(folder)
    return folder


def test_configs_are_the_models_and_the_tokenizer_its_folders(client, saved, tmp_path):
    model = load(saved).half()
    model.generation_config.max_new_tokens = 7
    client.quantize(model, "fp8", output=tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float16"
    assert load(tmp_path / "out").generation_config.max_new_tokens == 7
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("abb") == [3, 2]

    client.quantize(model, "fp8", output=tmp_path / "given", assets=saved)
    assert (
        files(tmp_path / "given")["generation_config.json"]
        == files(saved)["generation_config.json"]
    )

    shutil.rmtree(saved)
    with pytest.warns(UserWarning, match="no tokenizer"):
        client.quantize(model, "fp8", output=tmp_path / "bare")


def test_quantctl_quantizes_a_saved_folder(client, saved, tmp_path):
    out, store = tmp_path / "out", f"sqlite:{tmp_path}/db"
    arguments = ["quantize", saved, "-o", out, "--recipe", "fp8", "--store", store]
    subprocess.run([shutil.which("quantctl") or "quantctl", *arguments], check=True, timeout=120)
    assert len(quantized_layers(out)) == 14
    assert files(out)["tokenizer.json"] == files(saved)["tokenizer.json"]
    model = load(saved)
    check_loads_as_emulated(out, client.quantize(model, "fp8", output=tmp_path / "ours"), model)


def with_embedding_and_head(bits):
    recipe = json.loads(subprocess.check_output(["quantctl", "presets", "w8a16"]))
    method = {"per_block": {"group_size": 128, "bits": bits}}
    recipe["rules"].insert(0, {"match": ".*embed_tokens|lm_head", "method": method})
    return recipe


@pytest.mark.parametrize("name", ["llama", "opt"])
def test_an_embedding_and_a_head_load_quantized(client, tmp_path, name):
    model = bf16(name, tie_word_embeddings=False)
    report = client.quantize(model, with_embedding_and_head(8), tmp_path)
    assert len(quantized_layers(tmp_path)) == LINEAR_LAYERS[name] + 2
    check_loads_as_emulated(tmp_path, report, model)


def test_an_embedding_in_a_format_of_its_own_is_not_for_transformers(client, tmp_path):
    with pytest.warns(UserWarning, match="transformers cannot load.*only one format"):
        client.quantize(bf16("llama"), with_embedding_and_head(4), tmp_path)
