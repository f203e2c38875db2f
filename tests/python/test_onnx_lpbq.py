"""LPBQ weights in ONNX, and their AIMET encodings."""

import json

import numpy as np
import onnx
import pytest
from onnx_models import (
    entries,
    initializers,
    lpbq_weight,
    noise,
    parse,
    rebuild,
    runtime,
    sqnr,
    values_of,
)

import quantd.onnx
from quantd import InvalidInputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# The node, the shapes of its input and weight, and the weight's axis of input channels.
LAYERS = [
    ("y = MatMul(x, w)", (2, 48), (48, 40), 0),
    ("y = Gemm(x, w)", (2, 48), (48, 5), 0),
    ("y = Gemm<transB = 1>(x, w)", (2, 48), (5, 48), 1),
    ("t = Transpose(w) y = MatMul(x, t)", (2, 48), (5, 48), 1),
    ("y = MatMul(x, w)", (2, 16), (16, 3), 0),
    ("y = MatMul(x, w)", (2, 48), (48, 1), 0),
    ("y = Conv(x, w)", (1, 32, 4, 4), (6, 32, 3, 3), 1),
    ("y = Conv(x, w)", (1, 32, 4, 4), (6, 32, 1, 1), 1),
    ("y = Conv<group = 2>(x, w)", (1, 64, 5), (6, 32, 3), 1),
]


def layer(node, x, w, dtype=np.float32):
    kind = "float" if dtype is np.float32 else "float16"
    text = f"({kind}{list(x)} x) => ({kind}[{','.join('?' * len(x))}] y) {{ {node} }}"
    return parse(text, dtype=dtype, w=w)


@pytest.mark.parametrize(("node", "x", "w", "axis"), LAYERS)
@pytest.mark.parametrize(
    ("version", "dtype"), [("1.0.0", np.float32), ("2.0.0", np.float32), ("2.0.0", np.float16)]
)
def test_the_runtime_and_the_json_give_our_weights(
    client, tmp_path, node, x, w, axis, version, dtype
):
    source, feed = layer(node, x, w, dtype), {"x": noise(*x, dtype=dtype)}
    output, encodings = tmp_path / "out.onnx", tmp_path / "out.encodings"
    quantd.onnx.quantize_lpbq(
        client, source, output, group_size=16, encodings=encodings, encodings_version=version
    )
    onnx.checker.check_model(output, full_check=True)
    first, second = onnx.load(output).graph.node[:2]
    assert first.op_type == second.op_type == "DequantizeLinear"
    assert second.input[1] == first.output[0]

    weight = initializers(source)["w"]
    ours = lpbq_weight(client, weight, axis, 16)
    theirs = values_of(output, second.output, feed)[second.output[0]].astype(dtype)
    assert np.array_equal(theirs.T if "Transpose" in node else theirs, ours)
    entry = entries(json.loads(encodings.read_text()))["w"]
    assert np.array_equal(rebuild(weight, entry, axis).astype(dtype), ours)
    expected = runtime(source).run(None, feed)[0]
    assert sqnr(expected, runtime(output, optimize=True).run(None, feed)[0]) > 10


def test_an_odd_number_of_codes_in_the_range_of_the_preset(client, tmp_path):
    source, output = layer("y = MatMul(x, w)", (2, 9), (9, 3)), tmp_path / "out.onnx"
    quantd.onnx.quantize_lpbq(client, source, output, group_size=3, quant_min=-7)
    theirs = values_of(output, ["w_dequantized"], {"x": noise(2, 9)})["w_dequantized"]
    assert np.array_equal(theirs, lpbq_weight(client, initializers(source)["w"], 0, 3, -7))


def test_a_weight_that_blocks_do_not_divide_is_reported(client, tmp_path):
    text = "(float[N, 3] x) => (float[N, 4] y) { a = MatMul(x, v) y = MatMul(a, w) }"
    with pytest.warns(UserWarning, match='group_size 32 does not divide 3 input channels: "a"'):
        report = quantd.onnx.quantize_lpbq(
            client, parse(text, v=(3, 64), w=(64, 4)), tmp_path / "o"
        )
    assert (list(report.layers), report.data["unquantized"]) == (["w"], ["v"])
    assert report.layers["w"]["bytes_after"] == 64 * 4 // 2 + 2 * 4 + 4 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 0}, "group_size is 0"),
        ({"group_size": 5}, "to quantize; left in float, since group_size 5"),
        ({"encodings_version": "0.6.1"}, "encodings_version is '0.6.1'"),
        ({"encodings": "out.onnx"}, "are both"),
        ({"encodings": "in.onnx"}, "would replace an input"),
        ({"encodings": "out.json"}, 'weight "w" is read along two axes'),
    ],
)
def test_bad_options_write_nothing(client, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    source = layer("a = MatMul(x, w) y = Gemm<transB = 1>(a, w)", (2, 32), (32, 32))
    onnx.save(source, "in.onnx")
    with pytest.raises(InvalidInputError, match=message):
        quantd.onnx.quantize_lpbq(client, "in.onnx", "out.onnx", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.onnx"]
