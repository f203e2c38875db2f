"""Scales that are trained last, on the whole model's KL divergence."""

import json
import subprocess
import threading

import pytest
import torch
from models import batches, tiny
from test_checkpoints import bf16, check_loads_as_emulated

from quantd._torch.sequential import forecast

DATA = [batch["input_ids"] for batch in batches(32)]


def recipe(preset, **changes):
    rules = json.loads(subprocess.check_output(["quantctl", "presets", preset]))["rules"]
    return {"rules": [*rules[:-1], rules[-1] | changes]}


@torch.no_grad()
def divergence(report, model):
    def predictions():
        return model(torch.cat(DATA)).logits.float().log_softmax(-1)

    wanted = predictions()
    with report.emulate(model):
        return float((wanted.exp() * (wanted - predictions())).sum(-1).mean())


def changed(one, other):
    theirs = other.artifact.tensors
    return {n for n, x in one.artifact.tensors.items() if not (x.data == theirs[n].data).all()}


@pytest.mark.parametrize(
    ("name", "preset"),
    [("llama", "w3a16"), ("gpt2", "w4a16-asym"), ("moe", "w4a16"), ("opt", "w4a8")],
)
def test_they_lower_the_divergence_and_change_nothing_else(client, name, preset):
    model, options = tiny(name), {"correction": 0, "group_size": 64}
    plain = client.quantize_sequentially(model, DATA, preset, **options)
    trained = client.quantize_sequentially(
        model, DATA, recipe(preset, train_scales=True), **options
    )
    assert divergence(trained, model) < divergence(plain, model)
    assert {each.rpartition(".")[2] for each in changed(trained, plain)} == {"scales"}
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_checkpoint_has_the_trained_ones(client, tmp_path):
    model = bf16("llama")
    for name, trains in (("plain", False), ("trained", True)):
        report = client.quantize_sequentially(
            model, DATA, recipe("w4a16", train_scales=trains), tmp_path / name, correction=0
        )
    check_loads_as_emulated(tmp_path / "trained", report, model)
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 2


def test_the_guard_drops_them_if_it_has_nothing_to_judge_by(client):
    model, data = tiny("llama"), [DATA[0][:1, :8]] * 2
    reports = [
        client.quantize_sequentially(model, data, recipe("w4a16-best", train_scales=trains))
        for trains in (False, True)
    ]
    assert not changed(*reports)
    assert all("without trained scales" in str(x["fallbacks"]) for x in reports[1].layers.values())


def test_a_model_that_is_too_large_goes_without_and_is_told(client, monkeypatch):
    model, wanted = tiny("llama"), recipe("w4a16", train_scales=True)
    monkeypatch.setattr(forecast, "_MOST_TRAINED_ON_CPU", 1000)
    with pytest.warns(UserWarning, match="scales were not trained, as on the CPU"):
        report = client.quantize_sequentially(model, DATA, wanted)
    assert not changed(report, client.quantize_sequentially(model, DATA, "w4a16"))


def with_and_without(client, model, wanted=None, data=DATA[:4]):
    rules = (wanted or recipe("w4a16"))["rules"]
    recipes = ({"rules": [x | {"train_scales": trains} for x in rules]} for trains in (True, False))
    return [client.quantize_sequentially(model, data, each, correction=0) for each in recipes]


def test_a_wrapped_forward_is_not_what_is_trained(client):
    model = tiny("llama")
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)
    assert changed(*with_and_without(client, model))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_model_that_cannot_be_copied_keeps_its_result(client):
    model = tiny("llama")
    model.lock = threading.Lock()
    trained, plain = with_and_without(client, model)
    assert not changed(trained, plain)
    assert all("cannot pickle" in str(layer["fallbacks"]) for layer in trained.layers.values())


def test_what_layers_share_is_left_alone(client):
    model = tiny("llama")
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight
    one_scale = {"per_block": {"format": "fp8_e4m3", "block_shape": [-1, -1]}}
    wanted = {"rules": [{"match": ".*self_attn.*", "method": one_scale}, *recipe("w4a16")["rules"]]}
    assert changed(*with_and_without(client, model, wanted)) == {
        f"model.layers.{name}_proj.scales"
        for name in ("0.mlp.down", "1.mlp.down", "1.mlp.gate", "1.mlp.up")
    }
