"""Gram matrices, and the stages that read them, against the textbook's formulas."""

import numpy as np
import pytest
import torch
from models import batches, tiny

import quantd

INT4 = {"quant_min": -8, "quant_max": 7}


def recipe(method, **stages):
    return {"rules": [{"match": ".*", "min_rank": 2, "method": {"per_block": method}, **stages}]}


def inputs(rows, width, seed=0):
    """With correlated channels of unequal size."""
    random = np.random.default_rng(seed)
    shared = random.normal(size=(rows, 8)) @ random.normal(size=(8, width))
    return ((shared + random.normal(size=(rows, width))) * random.lognormal(0, 0.5, width)).astype(
        "f"
    )


def weights(rows, width):
    return np.random.default_rng(1).normal(size=(rows, width)).astype("f")


def restored(client, report):
    return client.dequantize(report.artifact)["a.weight"].numpy()


def textbook_gptq(weight, gram, scales, order):
    """Optimal brain quantization: after each channel, the others move by a row of the inverse."""
    weight = weight.astype("d")
    inverse = np.linalg.inv(
        gram + np.diag(0.05 * np.median(gram.diagonal()) + 1e-6 * gram.diagonal())
    )
    codes = np.zeros_like(weight)
    for j in order:
        codes[:, j] = np.clip(np.rint(weight[:, j] / scales[:, j]), -8, 7)
        weight -= np.outer((weight[:, j] - codes[:, j] * scales[:, j]) / inverse[j, j], inverse[j])
        inverse -= np.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return codes


@pytest.mark.parametrize("activation_order", [False, True])
def test_gptq_gives_the_textbooks_codes(session, activation_order):
    x, weight = inputs(400, 165), weights(140, 165)
    session.observe("a", x, role="gram")
    rounding = {"gptq": {"activation_order": activation_order}}
    report = session.quantize(
        {"a.weight": weight}, recipe(INT4 | {"group_size": 55}, rounding=rounding)
    )
    got = {name: tensor.numpy() for name, tensor in report.artifact.tensors.items()}
    gram = x.astype("d").T @ x.astype("d")
    order = np.argsort(-gram.diagonal()) if activation_order else range(165)
    want = textbook_gptq(weight, gram, got["a.scales"].repeat(55, 1), order)
    # F32 may round a near tie the other way, and the rest of that row then differs.
    assert (got["a.weight"] != want).any(1).sum() <= 2


def test_a_transposed_weight_gets_the_same_codes(client, session):
    x, weight = inputs(200, 64), weights(24, 64)
    session.observe("a", x, role="gram")
    method = INT4 | {"group_size": 16, "scale_fit": "search"}
    best = recipe(method, rounding={"gptq": {}})
    plain = session.quantize({"a.weight": weight}, best)
    units = [{"consumers": [{"layer": "a", "input_axis": 0}]}]
    transposed = session.quantize({"a.weight": weight.T}, best, units=units)
    assert np.array_equal(restored(client, plain), restored(client, transposed).T)


def test_awq_protects_the_busy_channels(client, session):
    x, weight = inputs(200, 64), weights(24, 64)
    x[:, ::16] *= 50
    session.observe("a", x)
    session.observe("a", x, role="gram")
    method = INT4 | {"group_size": 16, "scale_fit": "ends"}
    plain = session.quantize({"a.weight": weight}, recipe(method)).layers["a"]
    report = session.quantize({"a.weight": weight}, recipe(method, transforms=[{"awq": {}}]))
    layer = report.layers["a"]
    assert 0.2 <= layer["smoothing"]["alpha"] <= 0.8
    assert layer["output"]["noise"] < 0.25 * plain["output"]["noise"]
    error = x.astype("d") @ (weight - restored(client, report)).T
    assert layer["output"]["noise"] == pytest.approx((error**2).sum(), rel=1e-3)


def test_the_alpha_found_is_near_the_best_for_the_true_error(session):
    x, weight = inputs(300, 64), weights(48, 64)
    x[:, 3] *= 200
    session.observe("a", x)
    session.observe("a", x, role="gram")

    def true_noise(smooth):
        rule = recipe(
            {"group_size": -1, "quant_min": -128, "quant_max": 127},
            transforms=[{"smooth": smooth}],
            activations={"scales": "token"},
        )
        got = {
            k: t.numpy()
            for k, t in session.quantize({"a.weight": weight}, rule).artifact.tensors.items()
        }
        smoothed = x * got["a.input_scale"]
        step = abs(smoothed).max(1, keepdims=True) / 127
        output = (np.rint(smoothed / step) * step) @ (
            got["a.weight"] * got["a.scales"].reshape(-1, 1)
        ).T
        return ((output - x.astype("d") @ weight.T) ** 2).sum()

    every = [true_noise({"alpha": tenths / 10}) for tenths in range(11)]
    assert true_noise({"alpha_search": True}) <= 1.15 * min(every) < 0.2 * max(every)


def test_a_gram_matrix_of_width_8192(client, session):
    x, weight = inputs(96, 8192), weights(4, 8192)
    with session.writer() as writer:
        writer.observe("a", x[:40], role="gram")
    with session.writer(raw=True) as writer:
        writer.observe("a", x[40:], role="gram")
    gram = session.statistics("a", "gram").gram
    for i in (0, 1023, 1024, 5000, 8191):
        want = x[:, i].astype("d") @ x[:, : i + 1]
        assert np.allclose(gram[i * (i + 1) // 2 :][: i + 1], want, rtol=1e-4, atol=1e-2)
    del gram
    report = session.quantize(
        {"a.weight": weight}, recipe(INT4 | {"group_size": 128}, rounding={"gptq": {}})
    )
    # With far more channels than rows, nearly all of the error can be undone.
    assert np.linalg.norm(x @ (weight - restored(client, report)).T) < 0.02 * np.linalg.norm(
        x @ weight.T
    )
    session.delete_statistics("a", "gram")
    assert not session.entries()


@pytest.mark.parametrize("mode", [{}, {"raw": True}, {"reduce_with": "torch"}])
def test_calibrate_sums_the_named_layers_without_their_padding(session, mode):
    model, seen = tiny("llama", intermediate_size=400), []
    name = "model.layers.1.mlp.down_proj"
    model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with (
        torch.no_grad(),
        session.calibrate(model, gram=r".*1\.(mlp.down|self_attn.k)_proj", units=False, **mode),
    ):
        for batch in batches(3):
            model(**batch)
    x = torch.cat(
        [each[batch["attention_mask"] != 0] for each, batch in zip(seen, batches(3), strict=True)]
    ).double()
    got = session.statistics(name, "gram")
    assert set(got.rows) == {len(x)}
    assert np.allclose(got.gram, (x.T @ x).numpy()[np.tril_indices(400)], rtol=1e-4, atol=1e-4)
    assert session.statistics("model.layers.1.self_attn.v_proj", "gram").gram.size == 128 * 129 // 2
    with pytest.raises(quantd.QuantdError, match="gram"):
        session.statistics("model.layers.0.mlp.down_proj", "gram")


def test_a_rejected_batch_adds_nothing_to_the_gram_matrix(session):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with session.calibrate(model, gram=True, units=False, tolerate_rejections=True) as calibration:
        for batch in ([[1.0, 2.0]], [[5.0, 5.0], [torch.inf, 1.0]], [[0.0, 3.0]]):
            model(torch.tensor(batch))
    assert calibration.rejected == 1
    assert session.statistics("0", "gram").gram.tolist() == [1, 2, 13]


@pytest.mark.parametrize("gram", ["nothing", "(", ["lm_head", "model.norm"]])
def test_gram_must_name_layers(session, gram):
    with pytest.raises(quantd.InvalidInputError, match="gram"):
        session.calibrate(tiny("llama"), gram=gram)


ACROSS_ROWS = {"gptq": {"across_rows": True}}


def gram_of(x):
    return x.T @ x


def test_rows_get_the_targets_that_least_squares_gives_them(client, session):
    """Given the errors of the bands that are done, a band is best at the conditional mean."""
    x, weight, gradients = inputs(400, 48), weights(150, 48), gram_of(inputs(600, 150, seed=2))
    session.observe("a", x, role="gram")
    rules = recipe(INT4 | {"group_size": 16}, rounding=ACROSS_ROWS)
    got = restored(
        client, session.quantize({"a.weight": weight, "a.output_gram": gradients}, rules)
    )

    signal = gradients.diagonal()
    damped = gradients + np.diag(0.3 * np.sort(signal)[75] + 1e-6 * signal).astype("d")
    order = np.argsort(-signal)
    for first in (0, 64, 128):
        done, left = order[:first], order[first:]
        moves = np.linalg.solve(damped[left][:, left], damped[left][:, done] @ (weight - got)[done])
        targets = (weight[left] + moves)[:64].astype("f")
        want = restored(client, session.quantize({"a.weight": targets}, rules))
        assert (np.abs(got[left[:64]] - want).max(1) > 1e-3).sum() <= 2


def test_a_transposed_weight_gets_the_same_values_across_rows(client, session):
    weight, gradients = weights(150, 48), gram_of(inputs(600, 150, seed=2))
    session.observe("a", inputs(400, 48), role="gram")
    rules = recipe(INT4 | {"group_size": 16, "scale_fit": "search"}, rounding=ACROSS_ROWS)
    plain = session.quantize({"a.weight": weight, "a.output_gram": gradients}, rules)
    units = [{"consumers": [{"layer": "a", "input_axis": 0}]}]
    turned = {"a.weight": weight.T.copy(), "a.output_gram": gradients}
    got = restored(client, session.quantize(turned, rules, units=units))
    assert np.array_equal(got.T, restored(client, plain))


def test_a_fold_into_a_layer_rescales_its_gradients(client, session):
    weight, gradients = weights(128, 48), gram_of(inputs(600, 128, seed=2))
    session.observe("a", inputs(400, 48), role="gram")
    session.observe("b", inputs(400, 128, seed=3))
    rules = recipe(INT4 | {"group_size": 16}, rounding=ACROSS_ROWS)
    smoothing = {"match": "b", "method": {"per_block": {"group_size": 16}}}
    both = {"rules": [smoothing | {"transforms": [{"smooth": {}}]}, *rules["rules"]]}
    tensors = {"a.weight": weight, "b.weight": weights(8, 128), "a.output_gram": gradients}
    units = [{"consumers": [{"layer": "b"}], "producer": {"layer": "a"}}]
    ones = {"a.output_scale": np.ones(128, "f"), "a.bias": np.ones(128, "f")}
    folded = session.quantize(tensors | ones, both, units=units)

    scale = folded.artifact.tensors["a.bias"].numpy()[:, None]
    alone = {"a.weight": weight * scale, "a.output_gram": gradients / scale / scale.T}
    want = restored(client, session.quantize(alone, rules))
    assert np.median(np.abs(restored(client, folded) - want).max(1) / scale[:, 0]) < 1e-3
