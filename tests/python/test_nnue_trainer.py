"""Stockfish's trainer as a caller: its module, its checkpoints and its clipping."""

import argparse

import models
import pytest
import torch
from torch import nn

import quantd


@pytest.fixture
def model():
    return models.nnue_trainer()


def net_of(client, source, path, **options):
    with pytest.warns(UserWarning, match="loads this net of 16 only if"):
        report = client.quantize(source, "nnue", path, **options)
    return path.read_bytes(), report


def test_a_module_a_state_dict_and_a_checkpoint_give_one_net(client, model, tmp_path):
    prefixed = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": prefixed}, tmp_path / "last.ckpt")
    options = {"engine": "15.1", "description": "mine"}
    wanted, report = net_of(client, model.state_dict(), tmp_path / "a.nnue", **options)
    assert report.data["nnue"]["engine"] == "15.1" and wanted[12:16] == b"mine"
    for source in (model, tmp_path / "last.ckpt"):
        assert net_of(client, source, tmp_path / "b.nnue", **options)[0] == wanted

    restored = client.dequantize(tmp_path / "a.nnue")
    assert restored.keys() == model.state_dict().keys()
    assert net_of(client, restored, tmp_path / "c.nnue", **options)[0] == wanted


def test_a_checkpoint_that_needs_code_to_load_is_refused(client, model, tmp_path):
    path = tmp_path / "last.ckpt"
    torch.save({"state_dict": model.state_dict(), "arguments": argparse.Namespace()}, path)
    with pytest.raises(quantd.InvalidInputError, match="without running code"):
        client.quantize(path, "nnue", tmp_path / "a.nnue")
    torch.save([1], path)
    with pytest.raises(quantd.InvalidInputError, match="neither a state dict"):
        client.quantize(path, "nnue", tmp_path / "a.nnue")


def test_clipping_in_place_is_the_trainers(client, model):
    stacks = model["layer_stacks"]
    weights = {name: stacks[name]["linear"].weight for name in stacks}
    for weight in weights.values():
        nn.init.normal_(weight, std=2)
    shared = stacks["l1"]["factorized_linear"].weight.detach().repeat(8, 1)
    hidden, output = torch.tensor(127 / 64), 127 * 127 / 9600
    wanted = {
        "l1": weights["l1"].clamp(-hidden - shared, hidden - shared),
        "l2": weights["l2"].clamp(-hidden, hidden),
        "output": weights["output"].clamp(-output, output),
    }
    moved = [int((wanted[name] != weights[name]).sum()) for name in wanted]
    figures = client.clip_nnue(model)
    assert [layer["clipped"] for layer in figures.values()] == moved and min(moved) > 0
    for name, weight in weights.items():
        assert torch.equal(weight, wanted[name]) and weight.requires_grad

    with pytest.raises(quantd.InvalidInputError, match="no weights such as"):
        client.clip_nnue(nn.Linear(2, 2))


def newest_trainer():
    shapes = {f"input.features.{i}.weight": (n, 24) for i, n in enumerate((59808, 4560, 24576))}
    shapes |= {"input.features.2.virtual_weight": (768, 24), "input.bias": (24,)}
    layers = {"l1.linear": (256, 16), "l1.factorized_linear": (32, 16), "l2.linear": (256, 64)}
    for name, shape in (layers | {"output.linear": (8, 128)}).items():
        shapes |= {f"layer_stacks.{name}.weight": shape, f"layer_stacks.{name}.bias": shape[:1]}
    torch.manual_seed(0)
    state = {f"model.{name}": torch.randn(shape) for name, shape in shapes.items()}
    return state | {
        "jitter_buffer_value": torch.zeros(1),
        "lambda_scheduler_state_dict": {},
        "optimizer_state_dict": {"state": {0: {"step": torch.zeros(())}}, "param_groups": [{}]},
    }


def test_the_newest_trainers_checkpoint_has_entries_that_are_not_tensors(client, tmp_path):
    state = newest_trainer()
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "last.ckpt")
    net, report = net_of(client, tmp_path / "last.ckpt", tmp_path / "a.nnue")
    assert report.data["nnue"]["engine"] == "SFNNv16"
    assert net_of(client, state, tmp_path / "b.nnue")[0] == net


def test_clipping_follows_the_architecture(client, model):
    state = newest_trainer()
    before = {name: x.clone() for name, x in state.items() if torch.is_tensor(x)}
    assert len(client.clip_nnue(state, features=False)) == 3
    assert state["model.input.features.0.weight"].max() > 1
    figures = client.clip_nnue(state)
    shared = before["model.layer_stacks.l1.factorized_linear.weight"].repeat(8, 1)
    for name, weight in before.items():
        if name.endswith(("features.0.weight", "features.1.weight")):
            assert figures[name]["clipped"] == (weight.abs() > 127 / 256).sum()
            weight.clamp_(-127 / 256, 127 / 256)
        elif name.endswith("l1.linear.weight"):
            weight.clamp_(-127 / 128 - shared, 127 / 128 - shared)
        elif name.endswith(".linear.weight"):
            most = 127 / (64 if ".l2." in name else 128)
            weight.clamp_(-most, most)
        assert torch.equal(state[name], weight), name

    of_18 = {name: x.numpy() for name, x in model.state_dict().items()}
    rows = of_18["input.weight"] = torch.randn(79856 + 22528, 24).numpy()
    client.clip_nnue(of_18)
    assert (rows[:79856].min(), rows[:79856].max()) == pytest.approx((-128 / 255, 127 / 255))
    assert rows[79856].max() > 0.5


def test_clipping_takes_several_nets_other_features_and_dense_layers_alone(client, model):
    old, new = model.state_dict(), newest_trainer()
    state = {f"ema.{name}": x.clone() for name, x in old.items()} | {"_extra_state": {}}
    state |= {"ema.input.weight": torch.zeros(45056, 24)}
    state |= {name: x for name, x in new.items() if "layer_stacks" in name}
    bounds = [figures["max_weight"] for figures in client.clip_nnue(state).values()]
    assert bounds == pytest.approx([127 / scale for scale in (64, 64, 9600 / 127, 128, 64, 128)])
    with pytest.raises(quantd.InvalidInputError, match="leave the constants out"):
        client.clip_nnue(new, nnue2score=600)
