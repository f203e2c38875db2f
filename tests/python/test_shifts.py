"""Inputs that are shifted to a mean of zero, with the shift folded into biases."""

import pytest
import torch
from checkpoints import distance, files, logits
from models import batches, build, tiny
from test_checkpoints import check_loads_as_emulated, state
from test_large_models import Run
from test_trained_scales import changed, recipe

DATA = batches(24)
NOT_KEPT = "without the shift of its input"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def off_centre(model):
    """With norms whose outputs are far from zero."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.bias.data = 2 * torch.randn(module.bias.shape, generator=generator)
    return model


def shifted_biases(client, model, preset="w8a8", data=DATA):
    """The first block's, and the report of that run."""
    plain, shifted = (
        client.quantize_sequentially(
            model, data, recipe(preset, shift_inputs=shifts, transforms=[]), correction=0
        )
        for shifts in (False, True)
    )
    names = (name for name in changed(shifted, plain) if name.endswith(".bias"))
    return {name.partition(".0.")[2].removesuffix(".bias") for name in names} - {""}, shifted


def phi():
    return build("PhiForCausalLM", intermediate_size=256)


def biased_gqa():
    return tiny("gqa", attention_bias=True, mlp_bias=True)


OPT_ATTENTION = {f"self_attn.{each}_proj" for each in ("q", "k", "v", "out")}
BERT_FFN = {"attention.output.LayerNorm", "intermediate.dense", "output.dense"}


@pytest.mark.parametrize(
    ("model", "biases"),
    [
        # ReLU lets a factor through, but no shift.
        (lambda: tiny("opt"), {"self_attn_layer_norm", "final_layer_norm", "fc1", *OPT_ATTENTION}),
        (lambda: tiny("gpt2"), {"ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc"}),
        (lambda: tiny("bert"), {"attention.self.value", "attention.output.dense", *BERT_FFN}),
        (biased_gqa, {"self_attn.v_proj", "self_attn.o_proj"}),
        (lambda: tiny("llama"), set()),
    ],
    ids=["opt", "gpt2", "bert", "gqa", "llama"],
)
def test_shifts_are_found_and_keep_what_the_model_computes(client, model, biases):
    model = off_centre(model())
    before = state(model)
    found, report = shifted_biases(client, model)
    assert found == biases and state(model) == before
    want = logits(model)
    with report.emulate(model):
        assert distance(logits(model), want) < 0.05


def test_keys_need_a_bias_only_if_they_are_rotated(client):
    unrotated, rotated = tiny("opt"), phi()
    for layer in (*unrotated.model.decoder.layers, *rotated.model.layers):
        layer.self_attn.k_proj.bias = None
    assert "self_attn_layer_norm" in shifted_biases(client, unrotated)[0]
    assert "input_layernorm" in shifted_biases(client, phi())[0]
    assert "input_layernorm" not in shifted_biases(client, rotated)[0]


class Normed(torch.nn.Module):
    """A norm and two layers that read it, with `between` after the norm."""

    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.between = torch.nn.LayerNorm(64), between
        self.a, self.b = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)

    def forward(self, x):
        x = self.between(self.norm(x))
        return self.a(x) * self.b(x)


def shifted_in(client, block, dtype=torch.float32):
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Identity(), block)).to(dtype)
    data = torch.randn(4, 2, 8, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    report = client.quantize_sequentially(
        model, data, recipe("w8a8", shift_inputs=True, transforms=[])
    )
    return not torch.equal(report.artifact.tensors["0.1.norm.bias"].torch(), block.norm.bias)


@pytest.mark.parametrize(
    ("between", "is_shifted"),
    [
        (lambda x: x.flatten(0, 1), True),
        (lambda x: torch.nn.functional.pad(x, (0, 0, 0, -x.shape[1] % 4)), False),
        (lambda x: x * (x[..., :1] < 100), False),
        (lambda x: x.masked_fill_(x[..., :1] > 100, 0), False),
    ],
    ids=["view", "padding", "mask", "mask in place"],
)
def test_nothing_is_shifted_past_zeros_that_other_batches_may_have(client, between, is_shifted):
    assert shifted_in(client, Normed(between)) == is_shifted


def test_a_block_that_cannot_run_in_f32_is_not_shifted(client):
    assert shifted_in(client, Normed(lambda x: x), torch.bfloat16)
    with pytest.warns(UserWarning, match="an f32 copy of the model does not run"):
        assert not shifted_in(client, Normed(lambda x: x.bfloat16()), torch.bfloat16)


def test_a_bias_that_layers_share_stays(client):
    block = Normed(lambda x: x)
    block.b.bias = block.a.bias
    assert not shifted_in(client, block)


def test_a_bias_that_blocks_share_stays(client):
    model = tiny("opt")
    first, second = model.model.decoder.layers
    second.fc1.bias = first.fc1.bias
    assert not shifted_biases(client, model)[0]


@torch.no_grad()
def test_the_inputs_then_have_a_mean_of_zero(client):
    model, ids = off_centre(tiny("bert")), torch.cat([each["input_ids"] for each in DATA])
    report = shifted_biases(client, model, data=ids.split(8))[1]
    block, seen = model.bert.encoder.layer[1], []
    for layer in (block.attention.output.dense, block.intermediate.dense):
        layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].mean((0, 1)).norm()))
    model(ids)
    with report.emulate(model):
        model(ids)
    assert seen[2] < 0.02 * seen[0] and seen[3] < 0.02 * seen[1]


@pytest.mark.parametrize("preset", ["nvfp4-a4-best", "mxfp4-a4-best"])
def test_four_bit_inputs_lose_less(client, preset):
    model, errors = off_centre(tiny("opt")), []
    want = logits(model)
    for chosen in (preset, recipe(preset, shift_inputs=False)):
        with client.quantize_sequentially(model, DATA, chosen).emulate(model):
            errors.append(distance(logits(model), want))
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize("name", ["opt", "bert"])
def test_the_checkpoint_has_the_shifted_biases(client, tmp_path, name):
    model = off_centre(tiny(name)).bfloat16()
    report = client.quantize_sequentially(model, DATA, "nvfp4-a4-best", tmp_path / "out")
    assert not all(NOT_KEPT in str(each["fallbacks"]) for each in report.layers.values())
    check_loads_as_emulated(tmp_path / "out", report, model)


class Passing(torch.nn.Module):
    """Its one block is two layers with nothing between, of which the second is quantized."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        pair = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
        self.blocks = torch.nn.ModuleList([pair])

    def forward(self, x):
        return self.blocks[0](x)


@pytest.mark.parametrize(("held_out_mean", "is_kept"), [(5, True), (0, False)])
def test_the_guard_drops_a_shift_that_other_data_does_not_share(client, held_out_mean, is_kept):
    model, data = Passing(), torch.randn(8, 64, 64, generator=torch.Generator().manual_seed(0))
    data[:7] += 5
    data[7] += held_out_mean
    report = client.quantize_sequentially(model, data, "nvfp4-a4-best", ignore="blocks.0.0")
    assert (NOT_KEPT not in str(report.layers["blocks.0.1"]["fallbacks"])) == is_kept
    bias = report.artifact.tensors["blocks.0.1.bias"].torch()
    assert torch.equal(bias, model.blocks[0][1].bias) != is_kept


def test_one_sequence_gives_the_plain_preset(client):
    model, data = off_centre(tiny("opt")), [DATA[0]["input_ids"][:1]]
    plain = client.quantize_sequentially(model, data, "nvfp4-a4", correction=0)
    assert not changed(plain, client.quantize_sequentially(model, data, "nvfp4-a4-best"))


def test_a_stopped_run_from_a_folder_goes_on_to_the_same_bytes(client, tmp_path):
    off_centre(tiny("bert", num_hidden_layers=4)).save_pretrained(tmp_path / "in")
    run = Run(client, tmp_path, tmp_path / "in")
    run(recipe="nvfp4-a4-best")
    whole = run.output.rename(tmp_path / "whole")
    run(stop_at=2, recipe="nvfp4-a4-best")
    run(recipe="nvfp4-a4-best")
    assert run.reached == [2, 3, 4] and files(run.output) == files(whole)
