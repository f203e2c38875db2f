"""Quantizing and emulating a model that is on --device."""

import pytest
import torch
from checkpoints import distance
from devices import assert_same_artifacts, keep_busy, on, side_stream, waits
from models import batches, tiny
from test_calibrate import calibrate

import quantd

pytestmark = pytest.mark.device


@pytest.mark.parametrize(("name", "preset"), [("llama", "w4a16"), ("gpt2", "fp8"), ("moe", "fp8")])
def test_weights_on_the_device_give_the_same_bytes(client, device, name, preset):
    model = tiny(name).bfloat16()
    want = client.quantize(model, preset).artifact
    assert_same_artifacts(client.quantize(model.to(device), preset).artifact, want)


def test_weights_on_the_servers_gpu_are_not_copied_to_the_host(client, cuda, monkeypatch):
    values = torch.randn(65, 129, generator=torch.Generator().manual_seed(0)).bfloat16()

    def of(weight):
        return client.quantize({"a.weight": weight}, "int8").artifact

    assert_same_artifacts(of(values.to(cuda)[1:]), of(values[1:]))  # Unaligned, and so copied.
    assert_same_artifacts(of(values.to(cuda).T), of(values.T))
    want = of(values)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda _: pytest.fail("it was copied"))
    assert_same_artifacts(of(values.to(cuda)), want)


@pytest.mark.parametrize("kind", ["module", "dict", "lazy"])
def test_weights_written_on_a_busy_side_stream_are_quantized_as_written(client, cuda, kind):
    model = torch.nn.Sequential(torch.nn.Linear(128, 64, bias=False)).to(cuda)
    weight = model[0].weight.detach()
    source = {
        "module": model,
        "dict": {"0.weight": weight},
        "lazy": {"0.weight": quantd.LazyTensor(weight.dtype, weight.shape, lambda: weight)},
    }[kind]
    # The first round loads the kernels, which can wait for the device too.
    for values in torch.randn(2, 64, 128, generator=torch.Generator().manual_seed(0)):
        want, there = client.quantize({"0.weight": values}, "int8").artifact, values.to(cuda)
        with side_stream():
            keep_busy()
            weight.copy_(there)
            got = client.quantize(source, "int8").artifact
        assert_same_artifacts(got, want)


def quantized(session, device, name, preset):
    """Raw, so that smoothing which cannot be folded stays as factors, as some of BERT's does."""
    model = tiny(name).to(device)
    calibrate(session, model, on(device, batches(2)), units=True)
    return model, session.quantize(model, preset, format="raw")


@pytest.mark.parametrize("preset", ["w8a8", "w8a8-static", "fp8", "fp8-static", "fp8-block"])
def test_an_emulated_layer_rounds_as_on_the_cpu(session, device, preset):
    model, report = quantized(session, device, "bert", preset)
    name = "bert.encoder.layer.1.intermediate.dense"
    x = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    plain, before = tiny("bert"), {key: t.clone() for key, t in model.state_dict().items()}
    with torch.no_grad():
        with report.emulate(plain):
            want = plain.get_submodule(name)(x)
        with report.emulate(model):
            got = model.get_submodule(name)(x.to(device)).cpu()
        assert distance(want, plain.get_submodule(name)(x)) > 1e-3
    # With the same codes, only the order of the sums differs.
    assert distance(got, want) < 1e-5
    assert [key for key, t in model.state_dict().items() if not torch.equal(t, before[key])] == []


def test_emulated_experts_round_their_inputs(client, device):
    model = tiny("moe").to(device)
    experts = model.model.layers[0].mlp.experts
    x = torch.randn(8, 128, generator=torch.Generator().manual_seed(0)).to(device)
    call = (x, torch.full((8, 1), 2, device=device), torch.ones(8, 1, device=device))

    def fp8(rows):
        scale = rows.abs().amax(-1, keepdim=True) / rows.new_tensor(448)
        return (rows / scale).to(torch.float8_e4m3fn).float() * scale

    with torch.no_grad(), client.quantize(model, "fp8").emulate(model):
        gate, up = (fp8(x) @ experts.gate_up_proj[2].T).chunk(2, -1)
        want = fp8(torch.nn.functional.silu(gate) * up) @ experts.down_proj[2].T
        # Leaving out either rounding errs by about 0.025.
        assert distance(experts(*call), want) < 5e-3


@pytest.mark.parametrize(("name", "preset"), [("bert", "w8a8-static"), ("llama", "fp8")])
def test_an_emulated_pass_waits_for_no_layer(session, cuda, name, preset):
    (model, report), [batch] = quantized(session, cuda, name, preset), on(cuda, batches(1))
    with torch.no_grad():
        plain = waits(lambda: model(**batch))
        with report.emulate(model):
            model(**batch)
            emulated = waits(lambda: model(**batch))
    assert emulated.total() <= plain.total(), f"{emulated}, and without us {plain}"
