"""Rounding for the whole model's loss, and the guard against too little data."""

import json
import subprocess

import pytest
import torch
from checkpoints import distance, logits
from models import batches, tiny

DATA = batches(24)


def best(**changes):
    recipe = json.loads(subprocess.check_output(["quantctl", "presets", "w4a16-best"]))
    recipe["rules"][-1] |= changes
    return recipe


def crossed(report):
    return {name for name, layer in report.layers.items() if layer["output"]["across_rows"]}


class Narrow(torch.nn.Module):
    """Residual blocks, of whose result only four directions are read."""

    def __init__(self, last=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(2))
        self.register_buffer("reader", torch.randn(512, 4))
        self.last = last

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.last(x) @ self.reader


def error_of(report, model, x):
    want = model(x)
    with report.emulate(model):
        return float((model(x) - want).square().mean())


def rows(count):
    return torch.randn(count, 512, generator=torch.Generator().manual_seed(count))


@torch.no_grad()
def test_errors_go_where_the_model_does_not_look(client):
    model, data = Narrow(), rows(4096).split(512)
    recipes = best(), best(rounding={"gptq": {}})
    across, plain = (client.quantize_sequentially(model, data, each) for each in recipes)
    assert crossed(across) == {"blocks.0", "blocks.1"} and not crossed(plain)
    # Of eight bands, only the last one's errors are left.
    assert error_of(across, model, rows(256)) < 0.3 * error_of(plain, model, rows(256))


@pytest.mark.parametrize("name", ["llama", "opt", "gpt2", "bert", "moe"])
def test_every_block_of_a_transformer_gets_gradients(client, name):
    model = tiny(name)
    report = client.quantize_sequentially(model, DATA, best(guard=False), group_size=64)
    assert crossed(report) == {
        name for name in report.layers if "experts" not in name and any(c.isdigit() for c in name)
    }
    assert all(each.grad is None for each in model.parameters())
    assert not any("output_" in name.rpartition(".")[2] for name in report.artifact.tensors)


@torch.no_grad()
@pytest.mark.parametrize(
    ("model", "count", "reason"),
    [
        (Narrow(), 1000, "needs 1,024 tokens for this model, and there are 1,000"),
        (Narrow(last=torch.detach), 1024, "gradients cannot be taken"),
    ],
)
def test_without_gradients_it_is_gptq_and_says_so(client, model, count, reason):
    with pytest.warns(UserWarning, match=reason):
        report = client.quantize_sequentially(model, [rows(count)], "w4a16-best")
    assert not crossed(report)
    assert any(reason in warning for warning in report.data["warnings"])


@torch.no_grad()
def test_a_block_that_loses_to_rounding_to_nearest_is_fitted_with_fewer_stages(client):
    model = torch.nn.Sequential(Narrow().blocks[0])
    # All but the held-out batch lie in half the directions, and so hide what an error costs.
    data = [*(rows(7 * 64)[:, :256] @ rows(256)).split(64), rows(64)]
    reckless = {"gptq": {"damping": 1e-6}}
    guarded, unguarded = best(rounding=reckless), best(rounding=reckless, guard=False)
    with pytest.warns(UserWarning, match="some were dropped there"):
        report = client.quantize_sequentially(model, data, guarded)
    assert "held-out data showed no gain" in str(report.layers["0"]["fallbacks"])
    nearest = error_of(client.quantize(model, "w4a16"), model, rows(300))
    assert error_of(report, model, rows(300)) < 1.01 * nearest
    harmed = client.quantize_sequentially(model, data[:-1], unguarded)
    assert error_of(harmed, model, rows(300)) > 1.2 * nearest


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("count", [1, 4, 8])
@pytest.mark.parametrize("preset", ["w4a16", "w3a16", "nvfp4"])
def test_little_data_does_no_harm(client, preset, count):
    model = tiny("llama")
    want, errors = logits(model), []
    fitted = client.quantize_sequentially(model, DATA[:count], f"{preset}-best")
    for report in (fitted, client.quantize(model, preset)):
        with report.emulate(model):
            errors.append(distance(logits(model), want))
    assert errors[0] <= errors[1]
