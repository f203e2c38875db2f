"""Rounding for the whole model's loss, and the guard against too little data."""

import json
import subprocess

import pytest
import torch
from checkpoints import distance, logits
from models import batches, build, tiny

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


def test_a_short_last_batch_is_not_all_that_is_held_out(client):
    data = [*DATA[:12], {"input_ids": DATA[12]["input_ids"][:1, :3]}]
    report = client.quantize_sequentially(tiny("llama"), data, "w4a16-best")
    assert any("damping" in layer["output"] for layer in report.layers.values())


def test_one_sequence_is_rounded_to_nearest(client):
    model, ids = tiny("llama"), torch.cat([each["input_ids"][:1] for each in DATA[:4]], 1)
    with pytest.warns(UserWarning, match="at least two sequences"):
        fitted = client.quantize_sequentially(model, [ids], "w4a16-best").artifact.tensors
    for name, tensor in client.quantize(model, "w4a16").artifact.tensors.items():
        assert fitted[name].data.tobytes() == tensor.data.tobytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("preset", ["w8a8", "w4a8", "nvfp4-a4", "mxfp4-a4", "w3a16"])
def test_one_sequence_gives_the_plain_preset_to_the_byte(client, preset):
    model, data = tiny("llama"), [sequences(1)[0]]
    fitted, plain = (
        client.quantize_sequentially(model, data, name, **options).artifact.tensors
        for name, options in ((f"{preset}-best", {}), (preset, {"correction": 0}))
    )
    assert fitted.keys() == plain.keys()
    for name, tensor in plain.items():
        assert fitted[name].data.tobytes() == tensor.data.tobytes(), name


def test_one_sequence_leaves_a_layer_in_no_block_unfitted_too(client):
    model = torch.nn.Module()
    model.layer = Narrow().blocks[0]
    model.forward = lambda x: model.layer(x)
    with pytest.warns(UserWarning, match="the layers in no block to gain"):
        fitted = client.quantize_sequentially(model, [rows(64)[None]], "w4a16-best")
    for name, tensor in client.quantize(model, "w4a16").artifact.tensors.items():
        assert fitted.artifact.tensors[name].data.tobytes() == tensor.data.tobytes()


def classifier():
    return build("BertForSequenceClassification", intermediate_size=256, num_hidden_layers=1)


def sequences(count):
    return torch.randint(3, 128, (count, 64), generator=torch.Generator().manual_seed(0)).split(4)


def fitted_to(client, model, count, recipe, **options):
    """The damping of a layer with 128 inputs, and the error of one with errors before it."""
    report = client.quantize_sequentially(model, sequences(count), recipe, **options)
    block = "bert.encoder.layer.0"
    query = report.layers[f"{block}.attention.self.query"]
    assert int(query["rows_observed"]) == 64 * count
    return query["output"]["damping"], report.layers[f"{block}.intermediate.dense"]["output"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_model_that_pools_its_tokens_is_damped_by_its_sequences(client):
    assert fitted_to(client, classifier(), 16, best())[0] == 128 / 4 / (16 * 16)
    assert fitted_to(client, classifier(), 16, best(guard=False))[0] == 0.05
    assert fitted_to(client, tiny("bert", num_hidden_layers=1), 16, best())[0] == 0.05


class Headed(torch.nn.Module):
    def __init__(self, result):
        super().__init__()
        self.body, self.result = tiny("bert", num_hidden_layers=1).bert, result
        self.head = torch.nn.Sequential(torch.nn.LayerNorm(128))

    def forward(self, ids):
        tokens = self.body(ids).last_hidden_state
        return self.result(tokens, self.head(tokens[:, 0]))


@pytest.mark.parametrize(
    ("result", "pools"),
    [
        (lambda tokens, pooled: pooled, True),
        (lambda tokens, pooled: pooled[:, 0], True),
        (lambda tokens, pooled: (pooled.sum(), pooled), True),
        (lambda tokens, pooled: {"tokens": tokens, "logits": pooled}, True),
        (lambda tokens, pooled: (tokens, pooled), False),
        (lambda tokens, pooled: tokens[..., 0], False),
        (lambda tokens, pooled: tokens.flatten(0, 1), False),
    ],
)
def test_pooling_is_told_from_the_output(client, recwarn, result, pools):
    client.quantize_sequentially(Headed(result), sequences(4), best(train_scales=False))
    assert any("pools its tokens" in str(each.message) for each in recwarn) == pools


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("count", "is_corrected"), [(124, False), (128, True)])
def test_a_model_that_pools_its_tokens_is_corrected_only_on_many_sequences(
    client, recwarn, count, is_corrected
):
    model, recipe = classifier(), best(train_scales=False)
    without, asked = (fitted_to(client, model, count, recipe, correction=x) for x in (0, 0.5))
    assert (asked != without) == is_corrected
    notes = [
        each for each in recwarn if f"128 sequences for it, and there are {count}" in str(each)
    ]
    assert len(notes) == (not is_corrected)


def test_a_dry_run_tells_that_the_correction_is_left_out(client):
    with pytest.warns(UserWarning, match="128 sequences for it, and there are 8"):
        report = client.quantize_sequentially(classifier(), sequences(8), best(), dry_run=True)
    assert any("the correction was left out" in each for each in report.data["warnings"])


def test_a_model_that_reads_its_routers_logits_has_gradients(client):
    model = tiny("moe", output_router_logits=True)
    assert crossed(client.quantize_sequentially(model, DATA, best(guard=False)))


def test_a_first_block_with_no_gradients_is_no_error(client):
    model = Narrow()
    model.blocks[0].forward = torch.no_grad()(model.blocks[0].forward)
    with pytest.warns(UserWarning, match="gradients cannot be taken"):
        client.quantize_sequentially(model, [rows(1024)], "w4a16-best")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_expert_that_no_held_out_token_reaches_gets_its_static_scale(client):
    model = tiny("moe", num_local_experts=8, num_hidden_layers=1)
    alike = {"input_ids": torch.full((1, 64), 5)}
    report = client.quantize_sequentially(model, [*DATA[:14], alike], "nvfp4-a4-best")
    assert sum("experts" in name for name in report.layers) == 24
