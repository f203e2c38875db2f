"""Calibration, against inputs that the tests record for themselves."""

import threading
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from models import batches, build, tiny
from torch import nn

import quantd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MODES = {"kernels": {}, "torch": {"reduce_with": "torch"}, "raw": {"raw": True}}
in_each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def calibrate(session, model, data, **options):
    with session.calibrate(model, **{"units": False, **options}) as calibration, torch.no_grad():
        for batch in data:
            model(**batch) if isinstance(batch, dict) else model(batch)
    return calibration


def record(model, data):
    """Each layer's real rows."""
    seen, hooks = defaultdict(list), []
    for name, module in model.named_modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            add = seen[name].append
            hooks.append(module.register_forward_pre_hook(lambda _, args, add=add: add(args[0])))
    with torch.no_grad():
        for batch in data:
            model(**batch)
    for hook in hooks:
        hook.remove()
    keep = torch.cat([batch["attention_mask"].flatten() for batch in data]).bool()
    return {name: torch.cat([x.flatten(0, -2) for x in xs])[keep] for name, xs in seen.items()}


def assert_holds(session, expected, tolerance=0.0):
    assert expected
    for layer, rows in expected.items():
        got, rows = session.statistics(layer), rows.float()
        assert got.rows.tolist() == [len(rows)] * rows.shape[1], layer
        np.testing.assert_allclose(got.min, rows.amin(0), 0, tolerance, err_msg=layer)
        np.testing.assert_allclose(got.max, rows.amax(0), 0, tolerance, err_msg=layer)


def states(session):
    return [writer["state"] for writer in session.writers()]


def large_batch():
    """Enough tokens to reach every expert."""
    parts = batches(6)
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def one_layer():
    return nn.Sequential(nn.Linear(2, 2))


class Pair(nn.Module):
    """Two layers, and something that happens to the input between them."""

    def __init__(self, between):
        super().__init__()
        self.a, self.b, self.between = nn.Linear(2, 2), nn.Linear(2, 2), between

    def forward(self, x):
        x = x.clone()
        return self.a(x) + self.b(self.between(x))


@in_each_mode
@pytest.mark.parametrize("name", ["llama", "opt", "gpt2", "bert"])
def test_holds_the_range_of_real_tokens(session, name, mode):
    model, data = tiny(name), batches(3)
    calibration = calibrate(session, model, data, **mode)
    expected = record(model, data)
    assert_holds(session, expected)
    assert calibration.rows == {layer: len(rows) for layer, rows in expected.items()}
    assert states(session) == ["STATE_FINISHED"]


def test_leaves_the_model_as_it_was(session):
    model, batch = tiny("moe"), large_batch()
    before, threads = model(**batch).logits, threading.active_count()

    def hooks():
        return [(len(m._forward_pre_hooks), len(m._forward_hooks)) for m in model.modules()]

    hooks_before = hooks()
    with session.calibrate(model):
        assert torch.equal(model(**batch).logits, before)
    assert hooks() == hooks_before
    assert threading.active_count() == threads


def test_a_shared_input_is_sent_once(session):
    calibrate(session, tiny("llama"), batches(3))
    aliases = {entry["key"]["layer"]: entry.get("aliases", []) for entry in session.entries()}
    attention, mlp = "model.layers.1.self_attn.", "model.layers.1.mlp."
    assert aliases[attention + "q_proj"] == [attention + "k_proj", attention + "v_proj"]
    assert aliases[mlp + "gate_proj"] == [mlp + "up_proj"]
    assert session.writers()[0]["committed"] == 3 * len(aliases) == 3 * 9


@in_each_mode
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_an_overwritten_input_is_another_input(session, context, mode):
    model, x = Pair(lambda x: x.mul_(10)), torch.tensor([[1.0, 2.0]])
    with session.calibrate(model, units=False, **mode), context():
        model(x)
        model(-x)
    assert_holds(session, {"a": torch.cat([x, -x]), "b": torch.cat([x, -x]) * 10})


def test_layers_that_stop_sharing_are_named(client):
    x = torch.tensor([[1.0, 2.0]])
    model = Pair(lambda x: x if x[0, 0] > 0 else x * 10)
    with pytest.warns(UserWarning, match="a, b shared an input at first.*aliases=False"):
        calibrate(client.session(), model, [x, -x])
    session = client.session()
    calibrate(session, model, [x, -x], aliases=False)
    assert_holds(session, {"a": torch.cat([x, -x]), "b": torch.cat([x, -10 * x])})


@in_each_mode
@pytest.mark.parametrize("batched", [True, False])
def test_convolutions_have_channels_first(session, batched, mode):
    x = torch.randn(2, 3, 5, 4, generator=torch.Generator().manual_seed(0))
    calibrate(session, nn.Sequential(nn.Conv2d(3, 4, 3)), [x] if batched else x, **mode)
    assert_holds(session, {"0": x.permute(0, 2, 3, 1).reshape(-1, 3)})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_torch_reduces_to_the_same_bits_as_our_kernels(client, dtype):
    x = torch.randn(3, 37, 67, generator=torch.Generator().manual_seed(0)).to(dtype)
    x[..., 0], x[..., 1] = -0.0, torch.finfo(dtype).smallest_normal / 4
    results = []
    for reduce_with in ("auto", "torch"):
        session = client.session()
        calibrate(session, nn.Sequential(nn.Linear(67, 1)).to(dtype), x, reduce_with=reduce_with)
        got = session.statistics("0")
        results.append([array.tobytes() for array in (got.rows, got.min, got.max)])
    assert results[0] == results[1]


@in_each_mode
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_bad_batch_is_rejected_whole(client, value, word, mode):
    good, bad = torch.ones(1, 2), torch.tensor([[9.0, 9.0], [9.0, value], [9.0, 9.0]])
    session = client.session()
    with pytest.raises(quantd.InvalidInputError, match=f'"0".*channel 1 holds {word}'):
        calibrate(session, one_layer(), [good, bad, good], **mode)
    assert_holds(session, {"0": torch.ones(2, 2)})
    assert states(session) == ["STATE_FINISHED"]
    options = {"tolerate_rejections": True, **mode}
    assert calibrate(client.session(), one_layer(), [good, bad], **options).rejected == 1


class Reads(torch.overrides.TorchFunctionMode):
    """Counts this thread's calls that would wait for a GPU."""

    NAMES = "item tolist numpy cpu nonzero bincount allclose equal __bool__ __int__ __index__"

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES.split():
            self.counts[function.__name__] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_torch_reduces_without_reading_values_in_any_layer(session, name):
    model, batch = tiny(name), large_batch()
    with torch.no_grad(), Reads() as plain:
        model(**batch)
    with session.calibrate(model, units=False, reduce_with="torch"), Reads() as calibrated:
        model(**batch)
    assert calibrated.counts - plain.counts == {"nonzero": 1}  # For the mask.


def test_generating_counts_each_token_once(session):
    model, [batch] = tiny("llama"), batches(1)
    batch = {key: value.flip(1) for key, value in batch.items()}
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    plain = model.generate(**batch, **options)
    with session.calibrate(model) as calibration:
        assert torch.equal(model.generate(**batch, **options), plain)
    assert calibration.rows["model.layers.0.mlp.up_proj"] == batch["attention_mask"].sum() + 2 * 2
    assert calibration.rows["lm_head"] == 2 * 3
    assert session.units()


def test_an_encoder_and_a_decoder_have_their_own_masks(session):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4}
    model = build("BartForConditionalGeneration", encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes)
    [batch] = batches(1)
    ids, mask = batch["input_ids"], torch.ones(2, 16, dtype=torch.long).tril(4)
    batch |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
    rows = calibrate(session, model, [batch]).rows
    source, cross = batch["attention_mask"].sum(), "model.decoder.layers.0.encoder_attn."
    assert rows["model.encoder.layers.0.fc1"] == rows[cross + "k_proj"] == source
    assert rows[cross + "q_proj"] == rows["lm_head"] == mask.sum()


def test_padding_that_cannot_be_removed_is_reported(client):
    model, [batch] = tiny("llama"), batches(1)
    with pytest.warns(UserWarning, match="inputs of lm_head do not line up"):
        calibration = calibrate(client.session(), model, [batch | {"logits_to_keep": 3}])
    assert calibration.unmasked == ["lm_head"]
    batch["attention_mask"] = torch.ones(2, 1, 16, 16, dtype=torch.bool).tril()
    with pytest.warns(UserWarning, match=r"not a \[sequences, tokens\] tensor"):
        calibrate(client.session(), model, [batch])


def test_a_model_that_was_compiled_and_run_before(session):
    model, data, graphs = nn.Sequential(nn.Linear(2, 2)), [torch.eye(2)], []

    def backend(graph, _):
        return lambda *args: graphs.append(graph) or graph(*args)

    compiled = torch.compile(model, backend=backend)
    with torch.no_grad():
        compiled(data[0])
        calibrate(session, compiled, data)
        assert len(graphs) == 1
        compiled(data[0])
    assert graphs == [graphs[0]] * 2
    assert_holds(session, {"0": data[0]})


@pytest.mark.parametrize("name", ["llama", "moe"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_training_with_checkpointing_under_autocast(client, name, reentrant):
    model, data = tiny(name, use_cache=False).train(), batches(2)
    plain, session = client.session(), client.session()
    with torch.autocast("cpu", torch.bfloat16):
        expected = calibrate(plain, model, data).rows
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with session.calibrate(model) as calibration:
        for batch in data:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(**batch, labels=batch["input_ids"]).loss
            loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert calibration.rows == expected
    assert expected["lm_head"] == sum(batch["attention_mask"].sum() for batch in data)
    for layer in expected:
        assert np.array_equal(session.statistics(layer).max, plain.statistics(layer).max), layer
    assert any("producer" in unit for unit in session.units())


def test_wrappers_do_not_show_in_the_names(session):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, data = tiny("llama"), batches(1)
    expected = record(model, data)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    calibrate(session, torch.compile(model, backend="eager"), data)
    assert_holds(session, expected)


def fused_experts(*args, **kwargs):
    from transformers.integrations.moe import batched_mm_experts_forward

    with torch._C.DisableTorchFunction():
        return batched_mm_experts_forward(*args, **kwargs)


def record_experts(model, batch):
    """Works out each expert's rows of the first block from the routing."""
    experts, calls, expected = model.model.layers[0].mlp.experts, [], {}
    with experts.register_forward_pre_hook(lambda _, args: calls.append(args)), torch.no_grad():
        model(**batch)
    [(tokens, routes, _)] = calls
    for index, weight in enumerate(experts.gate_up_proj.detach()):
        rows = tokens[(routes == index).any(1) & batch["attention_mask"].flatten().bool()]
        gate, up = (rows @ weight.T).chunk(2, 1)
        inputs = {"w1": rows, "w3": rows, "w2": nn.functional.silu(gate) * up}
        prefix = f"model.layers.0.block_sparse_moe.experts.{index}."
        expected |= {prefix + name: x for name, x in inputs.items()}
    return expected


@in_each_mode
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm", "fused"])
def test_each_expert_is_a_layer(session, implementation, mode, monkeypatch):
    from transformers.integrations.moe import ExpertsInterface

    monkeypatch.setitem(ExpertsInterface._global_mapping, "fused", fused_experts)
    model, data = tiny("moe"), [large_batch()]
    expected = record_experts(model, data[0])
    model.config._experts_implementation = implementation
    calibration = calibrate(session, model, data, **mode)
    assert_holds(session, expected, tolerance=1e-5)  # The products are summed in other orders.
    assert all(calibration.rows[layer] == len(rows) for layer, rows in expected.items())


@in_each_mode
def test_an_expert_rejects_only_its_own_nan(session, mode):
    model, data = tiny("moe", num_hidden_layers=1), [large_batch()]
    expected = record_experts(model, data[0])
    model.model.layers[0].mlp.experts.gate_up_proj.data[2, 5] = torch.nan
    calibration = calibrate(session, model, data, tolerate_rejections=True, **mode)
    assert calibration.rejected == 2  # The head's input is the other.
    del expected["model.layers.0.block_sparse_moe.experts.2.w2"]
    assert_holds(session, expected, tolerance=1e-5)


@in_each_mode
def test_experts_without_rows_are_named(session, mode):
    model, batch = tiny("moe", num_hidden_layers=1), {"input_ids": torch.tensor([[5]])}
    expected = record_experts(model, batch | {"attention_mask": torch.ones(1, 1)})
    with pytest.warns(UserWarning, match=r"6 layers saw no rows.*experts\.\d\.w2"):
        calibration = calibrate(session, model, [batch], **mode)
    assert set(calibration.unseen) == {layer for layer, rows in expected.items() if not len(rows)}


def test_units_are_traced_once_and_unobserved(session):
    model, data, passes = tiny("llama"), batches(2), []
    calibrate(session, model, data, units=True)
    assert_holds(session, record(model, data))
    [unit] = [u for u in session.units() if "0.self_attn.q_proj" in str(u["consumers"])]
    assert unit["producer"]["layer"] == "model.layers.0.input_layernorm"
    model.register_forward_hook(lambda *_: passes.append(1))
    calibrate(session, model, data, units=True)
    assert len(passes) == len(data)


@pytest.mark.parametrize("data", [[], [torch.empty(0, 2)]], ids=["no passes", "empty"])
def test_no_rows_is_an_error(session, data):
    with pytest.raises(quantd.StateError, match="saw a row"):
        calibrate(session, one_layer(), data)
    assert states(session) == ["STATE_FINISHED"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.ReLU(), {}, "no linear layers"),
        ({}, {}, "give a torch.nn.Module"),
        (one_layer(), {"on_outage": "ignore"}, '"raise" or "drop"'),
        (one_layer(), {"reduce_with": "numpy"}, '"auto" or "torch"'),
        (one_layer(), {"on_outage": "drop", "writer": "rank-0"}, "which batches to skip"),
    ],
)
def test_bad_arguments(session, model, options, message):
    with pytest.raises(quantd.InvalidInputError, match=message):
        session.calibrate(model, **options)


def failing(data):
    yield from data
    raise KeyError("the loader broke")


def test_an_exception_retires_a_random_writer(session):
    model = one_layer()
    with pytest.warns(UserWarning, match="was abandoned"), pytest.raises(KeyError):
        calibrate(session, model, failing([torch.eye(2)]))
    assert states(session) == ["STATE_ABANDONED"]
    assert_holds(session, {"0": torch.eye(2)})
    assert not model[0]._forward_pre_hooks


@in_each_mode
def test_a_named_writer_resumes_after_an_exception(session, mode):
    model, data = tiny("llama"), batches(3)
    with pytest.warns(UserWarning, match=r'abandon_writer\("rank-0"\)'), pytest.raises(KeyError):
        calibrate(session, model, failing(data[:2]), writer="rank-0", **mode)
    assert states(session) == ["STATE_OPEN"]
    calibrate(session, model, data, writer="rank-0", **mode)
    assert_holds(session, record(model, data))
