"""Block codecs, against ggml's own."""

import llama_cpp
import numpy as np
import pytest

import quantd

PLAIN = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"]
CODECS = [*PLAIN, "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]


def recipe(codec, search=False, **stages):
    method = {"codec": codec} | ({"scale_fit": "search"} if search else {})
    return {"rules": [{"match": "a", "method": {"per_block": method}, **stages}]}


def weights(rows, width, scale=0.02):
    return np.float32(np.random.default_rng(0).standard_t(4, (rows, width)) * scale)


def blocks_of(report):
    return report.artifact.tensors["a.weight_blocks"].numpy()


def noise_of(blocks, codec, weight, importance=1):
    return ((llama_cpp.decode(blocks, codec) - weight).astype("d") ** 2 * importance).sum()


@pytest.mark.parametrize("codec", PLAIN)
@pytest.mark.parametrize("scale", [1e-6, 0.02, 300])
def test_plain_rounding_gives_ggmls_bytes(client, codec, scale):
    weight = weights(301, 4096, scale)
    weight[0] = 0
    weight[1] = np.round(weight[1] / scale * 2)  # Ties, and extremes of both signs.
    report = client.quantize({"a.weight": weight}, recipe(codec))
    np.testing.assert_array_equal(blocks_of(report), llama_cpp.encode(weight, codec))


@pytest.mark.parametrize("codec", CODECS)
def test_any_bytes_decode_as_in_ggml(client, codec):
    artifact = client.quantize({"a.weight": weights(1, 256)}, recipe(codec)).artifact
    width = artifact.tensors["a.weight_blocks"].shape[1]
    blocks = np.random.default_rng(1).integers(256, size=(600, width), dtype=np.uint8)
    blocks = blocks[np.isfinite(llama_cpp.decode(blocks, codec)).all(1)][:200]
    artifact = client.quantize({"a.weight": weights(200, 256)}, recipe(codec)).artifact
    artifact.tensors["a.weight_blocks"] = blocks
    restored = client.dequantize(artifact)["a.weight"].numpy()
    np.testing.assert_array_equal(restored, llama_cpp.decode(blocks, codec))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("has_importance", [False, True])
def test_the_error_is_as_reported_and_no_more_than_ggmls(client, codec, has_importance):
    weight, model = weights(67, 1024), {}
    importance = None
    if has_importance:
        importance = np.float32(np.random.default_rng(2).lognormal(0, 1, 1024))
        model["a.input_squares"] = importance
    report = client.quantize(model | {"a.weight": weight}, recipe(codec, has_importance))
    ours, theirs = blocks_of(report), llama_cpp.encode(weight, codec, importance)
    assert report.layers["a"]["noise"] == pytest.approx(noise_of(ours, codec, weight), rel=1e-5)
    counts = importance if has_importance else 1
    assert noise_of(ours, codec, weight, counts) <= noise_of(theirs, codec, weight, counts)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("stage", ["plain", "search", "gptq"])
def test_odd_blocks_lose_no_more_than_usual(client, codec, stage):
    weight = weights(8, 256)
    weight[0], weight[1], weight[2] = 0, 0.5, -0.5
    weight[3] = abs(weight[3]) + 0.1
    weight[4, 32:] = 0
    weight[5] = 0
    weight[5, 77] = 3
    weight[6] *= 1e-30
    model = {"a.weight": weight, "a.input_gram": np.eye(256, dtype="f")}
    stages = {"rounding": {"gptq": {}}} if stage == "gptq" else {}
    report = client.quantize(model, recipe(codec, stage != "plain", **stages))
    errors = np.linalg.norm(llama_cpp.decode(blocks_of(report), codec) - weight, axis=1)
    share = 0.5 if codec == "q2_k" else 0.25
    assert (errors <= share * np.linalg.norm(weight, axis=1) + 1e-20).all(), errors


@pytest.mark.parametrize("codec", CODECS)
def test_gptq_lowers_the_error_in_the_output(client, codec):
    random = np.random.default_rng(3)
    x = random.normal(size=(2000, 64)) @ random.normal(size=(64, 512)) / 4
    x = (x + random.normal(size=x.shape)) * random.lognormal(0, 0.5, 512)
    gradients = random.normal(size=(2000, 16)) @ random.normal(size=(16, 150))
    gradients += random.normal(size=gradients.shape)
    weight = weights(150, 512)
    model = {"a.weight": weight, "a.input_gram": np.float32(x.T @ x)}

    def output_errors(more=None, **stages):
        report = client.quantize(model | (more or {}), recipe(codec, True, **stages))
        errors = x @ (llama_cpp.decode(blocks_of(report), codec) - weight).T
        assert report.layers["a"]["output"]["noise"] == pytest.approx((errors**2).sum(), rel=1e-3)
        return errors

    searched, compensated = output_errors(), output_errors(rounding={"gptq": {}})
    assert (compensated**2).sum() < 0.5 * (searched**2).sum()
    output_gram = {"a.output_gram": np.float32(gradients.T @ gradients)}
    across = output_errors(output_gram, rounding={"gptq": {"across_rows": True}})
    assert ((across @ gradients.T) ** 2).sum() < 0.8 * ((compensated @ gradients.T) ** 2).sum()


@pytest.mark.parametrize("codec", [codec for codec in CODECS if codec != "mxfp4"])
def test_a_scale_beyond_f16_is_refused(client, codec):
    weight = weights(2, 256)
    weight[1, 5] = 1e12
    with pytest.raises(quantd.InvalidInputError, match='"a"'):
        client.quantize({"a.weight": weight}, recipe(codec))


@pytest.mark.parametrize(
    ("squares", "words"),
    [(np.ones(31, "f"), "one for each input"), (-np.ones(32, "f"), "sums of squares")],
)
def test_squares_that_fit_no_input_are_refused(client, squares, words):
    model = {"a.weight": weights(2, 32), "a.input_squares": squares}
    with pytest.raises(quantd.InvalidInputError, match=words):
        client.quantize(model, recipe("q4_0", True))


def test_a_codec_comes_back_from_a_raw_file(client, tmp_path):
    model = {"a.weight": weights(4, 64)}
    client.quantize(model, recipe("q4_0"), tmp_path / "a.safetensors")
    wanted = client.dequantize(client.quantize(model, recipe("q4_0")).artifact)["a.weight"].numpy()
    got = client.dequantize(tmp_path / "a.safetensors")["a.weight"].numpy()
    np.testing.assert_array_equal(got, wanted)
