"""Scales for a key-value cache in FP8."""

import pytest
import torch
from checkpoints import distance, load, logits, tensors
from models import batches, build, tiny
from test_checkpoints import TOLERANCE, bf16

import quantd

DATA = batches(12)


@pytest.mark.parametrize(
    ("name", "preset"), [("gqa", "w8a8"), ("moe", "w8a16"), ("llama", "w4a16-best")]
)
def test_transformers_rounds_keys_and_values_as_emulated(client, tmp_path, name, preset):
    model, options = bf16(name), {"correction": 0, "kv_cache": "fp8"}
    report = client.quantize_sequentially(model, DATA, preset, tmp_path / "out", **options)
    loaded = load(tmp_path / "out")
    got = logits(loaded)
    with report.emulate(model):
        assert distance(got, logits(model)) < TOLERANCE
    for module in loaded.modules():
        if hasattr(module, "k_scale"):
            module.quantization_enabled = False
    assert distance(got, logits(loaded)) > 5 * TOLERANCE


@torch.no_grad()
def test_the_scales_are_of_what_the_quantized_model_caches(client, tmp_path):
    """So they are after the rotary embedding, and after smoothing was folded into the values."""
    model = tiny("llama", num_hidden_layers=1)
    client.quantize_sequentially(model, DATA, "w8a8", tmp_path / "out", kv_cache="fp8")
    with client.quantize_sequentially(model, DATA, "w8a8", format="compressed-tensors").emulate(
        model
    ):
        cached = [model(**batch, use_cache=True).past_key_values.layers[0] for batch in DATA]
    stored = tensors(tmp_path / "out")
    for role, states in (("k_scale", "keys"), ("v_scale", "values")):
        largest = max(float(getattr(each, states).abs().max()) for each in cached)
        assert float(stored[f"model.layers.0.self_attn.{role}"]) == pytest.approx(largest / 224)


@torch.no_grad()
def test_an_emulated_model_generates_with_its_cache(client):
    model, ids = tiny("llama"), DATA[0]["input_ids"][:1]
    with client.quantize_sequentially(model, DATA, "w8a16", kv_cache="fp8").emulate(model):
        cache = model(ids[:, :-1], use_cache=True).past_key_values
        last = model(ids[:, -1:], past_key_values=cache).logits[0, -1]
        assert distance(last, model(ids).logits[0, -1]) < 0.01
    assert len(cache.layers[0].keys.unique()) <= 255


@pytest.mark.parametrize(
    ("model", "kv_cache", "message"),
    [
        (lambda: tiny("bert"), "fp8", "BertForMaskedLM does not"),
        (lambda: build("BartForConditionalGeneration", decoder_layers=1), "fp8", "for decoders"),
        (lambda: tiny("opt"), "fp8", "num_key_value_heads"),
        (lambda: tiny("llama"), "int8", "kv_cache is 'int8'"),
    ],
)
def test_what_has_no_such_cache_is_refused(client, tmp_path, model, kv_cache, message):
    with pytest.raises(quantd.InvalidInputError, match=message):
        client.quantize_sequentially(model(), DATA, "fp8", tmp_path / "out", kv_cache=kv_cache)
    assert not list(tmp_path.iterdir())
