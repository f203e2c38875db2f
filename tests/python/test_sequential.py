"""Quantizing block by block, and choosing formats for a size."""

import json
import subprocess

import pytest
import torch
from checkpoints import distance, logits
from models import NAMES, batches, build, tiny
from test_checkpoints import bf16, check_loads_as_emulated, state

import quantd
from quantd._torch.sequential import run
from quantd._torch.sequential.recording import Recording

DATA = batches(24)


def error(report, model):
    want = logits(model)
    with report.emulate(model):
        return distance(logits(model), want)


@pytest.mark.parametrize(
    ("name", "preset"),
    [("gqa", "w4a16-best"), ("llama", "w8a8-best"), ("opt", "nvfp4-best"), ("moe", "w4a16-best")],
)
def test_the_checkpoint_loads_and_the_model_is_unchanged(client, tmp_path, name, preset):
    model = bf16(name).train()
    before, sessions = state(model), client.sessions()
    report = client.quantize_sequentially(model, iter(DATA[:6]), preset, tmp_path / "out")
    assert state(model) == before
    assert len(client.sessions()) == len(sessions)
    assert all(layer["output"]["sqnr_db"] > 15 for layer in report.layers.values())
    check_loads_as_emulated(tmp_path / "out", report, model.eval())


@pytest.mark.parametrize("name", NAMES)
def test_it_beats_rounding_to_nearest_on_other_data(client, name):
    model = tiny(name)
    nearest = client.quantize(model, "w4a16", group_size=64)
    best = client.quantize_sequentially(model, DATA, "w4a16-best", group_size=64)
    assert best.layers.keys() == nearest.layers.keys()
    assert best.artifact.tensors.keys() >= nearest.artifact.tensors.keys()
    assert error(best, model) < error(nearest, model)


@pytest.mark.parametrize("room", [300_000, 1 << 30])
def test_states_that_stay_at_hand_change_only_how_often_they_are_read(client, monkeypatch, room):
    reads, read = [], Recording._read_states
    monkeypatch.setattr(Recording, "_read_states", lambda *a: reads.append(a[1:]) or read(*a))

    def run_with(spare):
        reads.clear()
        monkeypatch.setattr(run, "spare_gpu_bytes", lambda *_: spare)
        report = client.quantize_sequentially(tiny("llama"), DATA, "w4a16-best", group_size=64)
        return {n: x.data.tobytes() for n, x in report.artifact.tensors.items()}, len(reads)

    wanted, most_reads = run_with(0)
    got, count = run_with(room)
    assert got == wanted
    assert count < most_reads
    assert (count == len(set(reads))) == (room == 1 << 30)


def rules(**methods):
    return {
        "rules": [
            {"match": name, "method": {"per_block": method}} for name, method in methods.items()
        ]
    }


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16, 16, bias=False)

    def forward(self, x):
        return x + self.linear(x)


@pytest.mark.parametrize("block", [lambda: torch.nn.Linear(16, 16, bias=False), Residual])
def test_a_fine_layer_undoes_the_error_of_a_coarse_one(client, block):
    torch.manual_seed(0)
    model = torch.nn.Sequential(block(), block())
    for weight in model.parameters():
        torch.nn.init.orthogonal_(weight, 0.5)
    x = torch.randn(256, 16)
    recipe = rules(
        **{
            "0.*": {"group_size": -1},
            "1.*": {"group_size": -1, "quant_min": -2047, "quant_max": 2047},
        }
    )
    errors = []
    for correction in (0, 1):
        report = client.quantize_sequentially(model, [x], recipe, correction=correction)
        want = model(x)
        with report.emulate(model):
            errors.append((model(x) - want).norm())
    # The ridge holds back about a tenth of the correction.
    assert errors[1] < 0.25 * errors[0]


def test_layers_outside_blocks_are_calibrated_on_the_float_model(client):
    model = tiny("llama")
    recipe = {
        "rules": [
            {
                "match": ".*(lm_head|o_proj)",
                "method": {"per_block": {"group_size": 32}},
                "rounding": {"gptq": {}},
            }
        ]
    }
    report = client.quantize_sequentially(model, DATA[:2], recipe)
    rows = sum(int(batch["attention_mask"].sum()) for batch in DATA[:2])
    assert [int(layer["rows_observed"]) for layer in report.layers.values()] == [rows] * 3


def test_idle_experts_are_rounded_to_nearest_and_named(client):
    model = tiny("moe", num_local_experts=8)
    with pytest.warns(UserWarning, match="saw no rows"):
        report = client.quantize_sequentially(model, [torch.tensor([[5, 6]])], "w4a16-best")
    idle = [name for name, layer in report.layers.items() if "output" not in layer]
    assert idle
    assert all("no Gram matrix" in str(report.layers[name]["fallbacks"]) for name in idle)


def test_a_convolution_is_rounded_to_nearest_and_named(client):
    model = torch.nn.Sequential(torch.nn.Conv1d(4, 4, 1), torch.nn.Linear(8, 8))
    report = client.quantize_sequentially(model, [torch.randn(900, 4, 8)], "w8a8-best")
    assert ["output" in layer for layer in report.layers.values()] == [False, True]
    session = client.session()
    with session.calibrate(model, gram=True):
        model(torch.randn(9, 4, 8))
    with pytest.raises(quantd.InvalidInputError, match=r"only matrices.*allow_missing_gram"):
        session.quantize(model, "w8a8-best")


class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(2))

    def forward(self, x):
        for expert, chosen in zip(self.experts, (x[:, 0] > 0, x[:, 0] <= 0), strict=True):
            x = x.index_put((chosen,), expert(x[chosen]), accumulate=True)
        return x


def test_experts_that_are_modules_are_not_corrected(client):
    torch.manual_seed(0)
    model, data = torch.nn.Sequential(Routed(), Routed()), [torch.randn(300, 16) for _ in range(2)]
    first, second = (
        client.quantize_sequentially(model, data, "int4", group_size=16, correction=share).artifact
        for share in (0, 1)
    )
    assert all(
        (first.tensors[name].data == each.data).all() for name, each in second.tensors.items()
    )


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids, attention_mask).logits


def test_a_cache_that_cannot_be_turned_off_is_left_out(client):
    model = tiny("llama")
    plain, wrapped = (
        client.quantize_sequentially(each, DATA[:2], "w4a16") for each in (model, Wrapper(model))
    )
    assert wrapped.totals["noise"] == pytest.approx(plain.totals["noise"], rel=1e-4)


def test_a_model_with_one_score_has_sensitivities(session):
    model = build("LlamaForSequenceClassification", num_labels=1, intermediate_size=256)
    session.measure_sensitivity(model, DATA[:2])
    assert all(each["sensitivity"] > 0 for unit in session.units() for each in unit["consumers"])


def test_faults_show_before_the_long_part_and_write_nothing(client, tmp_path):
    model, calls = tiny("llama"), []
    with pytest.raises(quantd.InvalidInputError, match="does not divide"):
        client.quantize_sequentially(
            model, DATA[:2], "w4a16-best", group_size=48, progress=lambda *a: calls.append(a)
        )
    assert not calls
    with pytest.raises(quantd.InvalidInputError, match="no batches"):
        client.quantize_sequentially(model, [], "w4a16-best")
    with pytest.raises(quantd.StateError, match="SQNR"):
        client.quantize_sequentially(model, DATA[:2], "w4a16-best", tmp_path / "out", min_sqnr=60)
    plan = client.quantize_sequentially(
        model, DATA[:2], "w4a16-best", tmp_path / "out", dry_run=True
    )
    assert "Gram matrices take" in str(plan)
    assert not list(tmp_path.iterdir())


def test_sensitivity_predicts_the_divergence(session):
    model = tiny("llama")
    session.measure_sensitivity(model, DATA)
    assert all(parameter.grad is None for parameter in model.parameters())
    found = {
        each["layer"]: each["sensitivity"] for unit in session.units() for each in unit["consumers"]
    }
    for name in ("model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj"):
        weight = model.get_submodule(name).weight
        noise = 3e-3 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        divergences = []
        for batch in DATA:
            outputs = [
                torch.func.functional_call(model, {f"{name}.weight": each}, (), batch).logits
                for each in (weight, weight + noise)
            ]
            want, got = (
                each[batch["attention_mask"] != 0].double().log_softmax(-1) for each in outputs
            )
            divergences.append((want.exp() * (want - got)).sum(-1).mean().item())
        assert found[name] * noise.square().sum().item() == pytest.approx(
            sum(divergences) / len(DATA), rel=0.25
        )


@pytest.mark.parametrize(
    ("name", "preset"), [("llama", "w4a16"), ("llama", "nvfp4"), ("moe", "w4a16")]
)
def test_a_mixed_checkpoint_fits_its_target_and_loads(session, tmp_path, name, preset):
    model = bf16(name)
    session.measure_sensitivity(model, DATA[:2])
    report = session.quantize(model, preset, tmp_path / "out", target_bits=5.5)
    assert 4.5 < report.data["bits_per_weight"] <= 5.5
    assert len(report.recipe["rules"]) > 1
    check_loads_as_emulated(tmp_path / "out", report, model)


@pytest.mark.parametrize(("preset", "bits"), [("w3a16-best", 3.7), ("w4a16-signed-best", 5)])
def test_formats_can_be_chosen_for_searched_scales_of_either_sign(client, preset, bits):
    report = client.quantize_sequentially(bf16("llama"), DATA, preset, target_bits=bits)
    assert bits - 0.5 < report.data["bits_per_weight"] <= bits


def test_formats_can_be_chosen_block_by_block(client):
    report = client.quantize_sequentially(bf16("llama"), DATA, "w4a16-best", target_bits=5)
    assert report.data["bits_per_weight"] <= 5
    assert {encoding.get("packed", False) for encoding in report.artifact.encodings} == {
        False,
        True,
    }
    assert all("damping" in layer["output"] for layer in report.layers.values())


def test_the_command_saves_the_recipe_that_it_chose(tmp_path):
    bf16("llama").save_pretrained(tmp_path / "in")

    def quantize(output, *flags):
        subprocess.run(
            ["quantctl", "quantize", "in", "-o", output, *flags], cwd=tmp_path, check=True
        )
        return (tmp_path / output / "model.safetensors").read_bytes()

    mixed = quantize("a", "--recipe", "w4a16", "--target-bits", "5", "--save-recipe", "chosen.json")
    assert len(json.loads((tmp_path / "chosen.json").read_text())["rules"]) > 1
    assert quantize("b", "--recipe", "chosen.json") == mixed
