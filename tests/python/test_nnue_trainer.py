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
