"""What keeps an ONNX model's output near the float one's: smoothing, and nodes left in float."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx_models import default_session, initializers, noise, pairs, parse, runtime, sqnr

import quantd.onnx
from quantd import StateError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GAINS = np.float32([60, *[1] * 15])


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.onnx"


def model_of(body, dtype=np.float32, **values):
    """`gains` has an outlier, which the rows of `w` undo."""
    kind = "float[N, 16]" if dtype is np.float32 else "float16[N, 16]"
    model = parse(f"({kind} x) => ({kind} y) {{ {body} }}")
    values = {"gains": GAINS, "w": noise(16, 16, seed=1) / GAINS[:, None], **values}
    read = {name for node in model.graph.node for name in node.input}
    for name in sorted(read & values.keys()):
        model.graph.initializer.append(numpy_helper.from_array(values[name].astype(dtype), name))
    return model


def measured(source, output, x):
    return sqnr(runtime(source).run(None, {"x": x})[0], runtime(output).run(None, {"x": x})[0])


OTHERS = {"b": noise(16), "v": noise(16, 16, seed=2) * GAINS, "u": noise(16, 16, seed=3) / 4}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("body", "folded_into"),
    [
        ("a = LayerNormalization(x, gains, b) y = MatMul(a, w)", "gains, b"),
        ("m = Mul(x, gains) a = Add(m, b) y = Gemm(a, w)", "gains, b"),
        ("m = MatMul(x, v) r = Add(b, m) a = Relu(r) y = MatMul(a, w)", "b, v"),
        ("t = Transpose(v) a = Gemm<transB = 1>(x, t, b) y = MatMul(a, w)", "v, b"),
        ("s = Sigmoid(x) m = MatMul(x, v) a = Mul(s, m) y = MatMul(a, w)", "v"),
        ("r = Reciprocal(gains) a = Div(x, r) y = MatMul(a, w)", ""),
        ("m = Mul(x, gains) a = Abs(m) y = MatMul(a, w)", ""),
        ("a = Mul(x, gains) m = MatMul(a, w) s = Div(a, gains) y = Add(m, s)", ""),
        ("a = Mul(x, gains) m = MatMul(a, w) t = Tanh(gains) y = Mul(m, t)", ""),
    ],
)
def test_smoothing_is_folded_where_the_graph_allows(session, output, body, folded_into, dtype):
    source, x = model_of(body, dtype, **OTHERS), noise(256, 16, dtype=dtype)
    quantd.onnx.calibrate(session, source, [x])
    quantd.onnx.quantize(session, source, output)
    plain = measured(source, output, x)
    report = quantd.onnx.quantize(
        session, source, output, smooth=True, reduce_range=True, batches=[x]
    )
    onnx.checker.check_model(output, full_check=True)
    assert measured(source, output, x) > max(plain + 10, 28)
    assert report.data["output_sqnr_db"] == pytest.approx(measured(source, output, x), abs=1)
    figures = report.layers["a" if folded_into else "a_smoothed"]
    assert figures["smoothing"]["folded_into"] == folded_into
    assert ("a_smoothing" in initializers(onnx.load(output))) == (not folded_into)


def test_a_skip_connection_with_outliers_stays_in_float(session, output):
    source, x = model_of("a = Mul(x, gains) m = MatMul(a, w) y = Add(m, a)"), noise(64, 16)
    quantd.onnx.calibrate(session, source, [x])
    for residuals, wanted in (("auto", {"a_smoothed"}), ("skip", {"a_smoothed", "a"})):
        quantd.onnx.quantize(session, source, output, smooth=0.5, residuals=residuals)
        assert {name for name, _ in pairs(onnx.load(output))} == wanted


def test_what_smoothing_cannot_help_or_touch_is_left(session, output):
    source, x = (
        model_of("a = MatMul(x, u) m = MatMul(a, v) y = MatMul(m, v)", **OTHERS),
        noise(999, 16),
    )
    quantd.onnx.calibrate(session, source, [x])
    with pytest.warns(UserWarning, match='not smoothed, since other nodes read it too: "v"'):
        report = quantd.onnx.quantize(session, source, output, smooth=True)
    assert not any("smoothing" in layer for layer in report.layers.values())
    session.delete_statistics("x/channels")
    with pytest.raises(StateError, match='no ranges for the channels of "x"'):
        quantd.onnx.quantize(session, source, output, smooth=True)


@pytest.mark.parametrize(
    ("options", "is_quantized"),
    [
        ({}, True),
        ({"smooth": True}, False),
        ({"smooth": True, "attention": True}, True),
        ({"attention": False}, False),
    ],
)
def test_smoothing_leaves_a_softmaxs_product_in_float(session, output, options, is_quantized):
    body = """k = Transpose(x) s = MatMul(x, k) q = Softmax(s) n = IsNaN(q) p = Where(n, s, q)
        m = MatMul(p, x) y = MatMul(m, u)"""
    source = model_of(body, **OTHERS)
    quantd.onnx.calibrate(session, source, [noise(64, 16)])
    layers = quantd.onnx.quantize(session, source, output, **options).layers
    assert ("p" in layers) == is_quantized and "k" in layers


def test_a_loss_in_the_runtimes_kernels_is_reported(session, output):
    """They saturate on x86 without VNNI, and nowhere else."""
    source, x = model_of("y = MatMul(x, u)", u=np.ones((16, 16))), np.abs(noise(64, 16))
    quantd.onnx.calibrate(session, source, [x])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantd.onnx.quantize(session, source, output, batches=[x])
    saturates = sqnr(x @ np.ones((16, 16)), default_session(output).run(None, {"x": x})[0]) < 30
    assert any("set reduce_range=True" in str(each.message) for each in caught) == saturates
    report = quantd.onnx.quantize(session, source, output, batches=[x], reduce_range=True)
    assert report.data["output_sqnr_db"] > 40
    assert initializers(onnx.load(output))["u_quantized"].max() == 63


def test_the_fewest_nodes_stay_in_float(session, output):
    body = "f = MatMul(x, u) a = Mul(f, gains) m = MatMul(a, w) y = MatMul(m, last)"
    source, x = (
        model_of(
            body,
            **OTHERS,
            last=noise(16, 16, seed=4),
            gains=GAINS**1.3,
            w=noise(16, 16) / GAINS[:, None] ** 1.3,
        ),
        noise(256, 16),
    )
    quantd.onnx.calibrate(session, source, [x])

    def quantize(**options):
        return quantd.onnx.quantize(
            session, source, output, batches=iter([x]), reduce_range=True, **options
        )

    with pytest.warns(UserWarning, match="an SQNR of only"):
        assert "SQNR of the model's output" in str(quantize())
    with pytest.warns(UserWarning, match='for the output to reach 28 dB: "m"$'):
        report = quantize(min_output_sqnr=28)
    assert set(report.layers) == {"x", "u", "m", "last"} and "w" in report.data["unquantized"]
    got = default_session(output).run(None, {"x": x})[0]
    assert report.data["output_sqnr_db"] == pytest.approx(
        sqnr(runtime(source).run(None, {"x": x})[0], got), abs=0.01
    )
    assert report.data["output_sqnr_db"] >= 28
    assert len(quantize(min_output_sqnr=0).layers) == 6

    before = output.read_bytes()
    with pytest.raises(StateError, match="with even one node quantized"):
        quantize(min_output_sqnr=90)
    assert [path.read_bytes() for path in output.parent.iterdir()] == [before]


def test_a_goal_out_of_reach_gives_no_float_model(session, output):
    source, x = model_of("a = MatMul(x, u) y = Add(a, x)", **OTHERS), noise(64, 16)
    quantd.onnx.calibrate(session, source, [x])
    with pytest.raises(StateError, match="with even one node quantized"):
        quantd.onnx.quantize(session, source, output, batches=[x], min_output_sqnr=np.float32(90))


def test_smoothing_one_branch_keeps_the_others_pair(session, output):
    body = "h = Sin(x) a = MatMul(x, w) c = MatMul(h, u) y = Add(a, c)"
    source, x = model_of(body, **OTHERS), noise(999, 16) * GAINS
    quantd.onnx.calibrate(session, source, [x])
    layers = quantd.onnx.quantize(session, source, output, smooth=True).layers
    assert set(layers) == {"x_smoothed", "h", "a", "w", "u"}


def test_masked_entries_are_no_signal(client, output):
    mask = np.float32([-1e9, *[0] * 15])
    source, x = model_of("a = MatMul(x, u) y = Add(a, b)", **OTHERS | {"b": mask}), noise(64, 16)
    report = quantd.onnx.quantize_nbits(client, source, output, group_size=16, batches=[x])
    assert 18 < report.data["output_sqnr_db"] < 30


def test_weights_alone_leave_activations_in_float_only_if_the_session_says_so(client, output):
    source = parse("(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }")
    gains = np.float32([300, *[1] * 63])
    source.graph.initializer.append(
        numpy_helper.from_array(noise(64, 64) * (gains == 1)[:, None], "w")
    )
    x = noise(32, 64) * gains
    with pytest.warns(UserWarning, match=r"option (\S+) is 1") as caught:
        quantd.onnx.quantize(client, source, output, activations=False, batches=[x])
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(str(caught[0].message).split()[-3], "1")
    got = onnxruntime.InferenceSession(str(output), options).run(None, {"x": x})[0]
    assert sqnr(x @ initializers(source)["w"], got) > 35
