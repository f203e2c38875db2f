"""Weights in MatMulNBits, as ONNX Runtime reads them."""

import numpy as np
import onnx
import pytest
from onnx_models import default_session, initializers, noise, parse, runtime, sqnr

import quantd.onnx
from quantd import InvalidInputError, StateError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LINEAR = "(float[N, 96] x) => (float[N, 7] y) { y = MatMul(x, w) }"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.onnx"


def run(path, x):
    return default_session(path).run(None, {"x": x})[0]


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("group_size", [16, 32])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_runtime_has_the_services_weights(client, output, bits, group_size, zero_points):
    source = parse(LINEAR, w=(96, 7))
    options = {"bits": bits, "group_size": group_size}
    quantd.onnx.quantize_nbits(
        client, source, output, **options, zero_points=zero_points, search=False
    )
    assert [node.op_type for node in onnx.load(output).graph.node] == ["MatMulNBits"]
    options |= {"asymmetric": True} if zero_points else {"scale_fit": "ends", "signed_scales": True}
    recipe = {"rules": [{"match": "w", "method": {"per_block": options}}]}
    artifact = client.quantize({"w.weight": initializers(source)["w"].T}, recipe).artifact
    ours = client.dequantize(artifact)["w.weight"].numpy().T
    np.testing.assert_allclose(run(output, np.eye(96, dtype=np.float32)), ours, atol=1e-6)


@pytest.mark.parametrize("int8_products", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "body",
    [
        "y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(x, w, b)",
        "t = Transpose(w) a = MatMul(x, t) y = Add(a, b)",
        "a = Gemm(x, w) y = MatMul(a, w)",
        "a = MatMul(x, w) y = Gemm<transB = 1>(a, w, b)",
    ],
)
def test_products_of_each_kind(session, output, body, dtype, int8_products):
    kind = "float[N, 64]" if dtype is np.float32 else "float16[N, 64]"
    source = parse(f"({kind} x) => ({kind} y) {{ {body} }}", dtype=dtype, w=(64, 64), b=(64,))
    x = noise(200, 64, dtype=dtype)
    quantd.onnx.calibrate(session, source, [x], gram=True)
    quantd.onnx.quantize_nbits(session, source, output, bits=8, int8_products=int8_products)
    onnx.checker.check_model(output)
    assert "w" not in initializers(onnx.load(output))
    assert sqnr(runtime(source).run(None, {"x": x})[0], run(output, x)) > 35


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("bits", [2, 4])
def test_the_search_and_gptq_each_lose_less(client, session, output, bits, zero_points):
    source = parse(LINEAR.replace("7", "64"), w=(96, 64))
    x = noise(3000, 12, seed=5) @ noise(12, 96, seed=6) + noise(3000, 96) / 2
    quantd.onnx.calibrate(session, source, [x[:2000]], gram=True)
    figures = []
    for service, search in ((client, False), (client, True), (session, True)):
        options = {"bits": bits, "zero_points": zero_points, "search": search}
        quantd.onnx.quantize_nbits(service, source, output, **options)
        figures.append(sqnr(x[2000:] @ initializers(source)["w"], run(output, x[2000:])))
    assert figures[0] + 0.1 < figures[1] < figures[2] - 4


def test_what_it_cannot_hold_is_reported(client, output):
    text = """(float[N, 32, 1, 24] x) => (float[N, 32, 1, 4] y) {
        c = Conv(x, k) a = MatMul(c, v) y = MatMul(a, w)
    }"""
    with pytest.warns(UserWarning) as caught:
        source = parse(text, k=(32, 32, 1, 1), v=(24, 32), w=(32, 4))
        report = quantd.onnx.quantize_nbits(client, source, output)
    assert [str(each.message)[-3:] for each in caught] == ['"c"', '"a"']
    assert report.layers["w"]["bytes_after"] == 32 * 4 // 2 + 4 * 4


def test_bad_options_and_missing_statistics(client, session, output):
    source = parse(LINEAR, w=(96, 7))
    for options in ({"bits": 3}, {"group_size": 48}, {"gptq": True}):
        with pytest.raises(InvalidInputError, match=next(iter(options))):
            quantd.onnx.quantize_nbits(client, source, output, **options)
    quantd.onnx.calibrate(session, source, [noise(4, 96)])
    with pytest.raises(StateError, match="calibrate with gram=True"):
        quantd.onnx.quantize_nbits(session, source, output)


def test_a_tied_weight_gets_its_own_inputs_gram_matrix(session, output):
    text = "(float[N, 48] x) => (float[N, 48] y) { a = MatMul(x, w) y = Gemm<transB = 1>(a, w) }"
    source, x = parse(text, w=(48, 64)), noise(500, 48)
    quantd.onnx.calibrate(session, source, [x], gram=True)
    with pytest.warns(UserWarning, match="also kept in float"):
        report = quantd.onnx.quantize_nbits(session, source, output, exclude=["a"], batches=[x])
    assert list(report.layers) == ["w'"] and report.data["output_sqnr_db"] > 22
