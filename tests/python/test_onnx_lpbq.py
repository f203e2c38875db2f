"""LPBQ weights in ONNX, and their AIMET encodings."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import (
    assert_is_lpbq,
    default_session,
    initializers,
    noise,
    parse,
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
    ("y = ConvTranspose(x, w)", (1, 32, 4, 4), (32, 6, 2, 2), 0),
]


def layer(node, x, w, dtype=np.float32):
    kind = "float" if dtype is np.float32 else "float16"
    text = f"({kind}{list(x)} x) => ({kind}[{','.join('?' * len(x))}] y) {{ {node} }}"
    return parse(text, dtype=dtype, w=w)


@pytest.mark.parametrize(("node", "x", "w", "axis"), LAYERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_each_target_has_the_services_weights(client, tmp_path, node, x, w, axis, dtype):
    source, feed = layer(node, x, w, dtype), {"x": noise(*x, dtype=dtype)}
    results, op_types = {}, {}
    for target in ("onnxruntime", "tensorrt", "qualcomm"):
        output = tmp_path / "out.onnx"
        quantd.onnx.quantize_lpbq(client, source, output, group_size=16, target=target)
        onnx.checker.check_model(output, full_check=True)
        results[target] = default_session(output).run(None, feed)[0]
        op_types[target] = [each.op_type for each in onnx.load(output).graph.node]
    assert [each.count("DequantizeLinear") for each in op_types.values()] == [0, 1, 2]
    assert ("MatMulNBits" in op_types["onnxruntime"]) == ("Conv" not in node)
    first, second = onnx.load(output).graph.node[:2]
    assert second.input[1] == first.output[0]

    theirs = values_of(output, second.output, feed)[second.output[0]]
    theirs = theirs.T if "Transpose(w)" in node else theirs
    weight = initializers(source)["w"]
    assert_is_lpbq(client, theirs, weight, axis, 16)
    assert sqnr(runtime(source).run(None, feed)[0], results["qualcomm"]) > 10
    # ONNX Runtime rounds the activations too, where it merges one DequantizeLinear into a product.
    assert sqnr(results["qualcomm"], results["tensorrt"]) > 30
    assert sqnr(results["qualcomm"], results["onnxruntime"]) > 50


def test_aimet_rebuilds_our_weights_from_the_float_ones(client, tmp_path):
    wanted = {}
    cases = [(each, version) for each in LAYERS for version in ("1.0.0", "2.0.0")]
    for number, ((node, x, w, _), version) in enumerate(cases):
        source, stem = layer(node, x, w), tmp_path / str(number)
        if number % 3:  # Weights that were trained in BF16 meet far more ties.
            coarse = initializers(source)["w"].view(np.uint32) & 0xFFFF0000
            source.graph.initializer[0].raw_data = coarse.tobytes()
        for index, each in enumerate(source.graph.node):
            each.name = f"node{index}"
        onnx.save(source, f"{stem}.onnx")
        options = {"encodings": f"{stem}.encodings", "encodings_version": version}
        quantd.onnx.quantize_lpbq(client, source, f"{stem}.out", group_size=16, **options)
        ours = values_of(f"{stem}.out", ["w_dequantized"], {"x": noise(*x)})["w_dequantized"]
        wanted[stem] = ours.T if "Transpose(w)" in node else ours
    program = Path(__file__).with_name("in_aimet.py")
    subprocess.run([os.environ["AIMET_PYTHON"], program, tmp_path], check=True)
    for (stem, ours), case in zip(wanted.items(), cases, strict=True):
        assert np.array_equal(np.load(f"{stem}.npz")["w"], ours), case


def test_an_odd_number_of_codes_in_the_range_of_the_preset(client, tmp_path):
    source, output = layer("y = MatMul(x, w)", (2, 9), (9, 3)), tmp_path / "out.onnx"
    quantd.onnx.quantize_lpbq(client, source, output, group_size=3, quant_min=-7)
    theirs = values_of(output, ["w_dequantized"], {"x": noise(2, 9)})["w_dequantized"]
    assert_is_lpbq(client, theirs, initializers(source)["w"], 0, 3, -7)


def test_a_code_that_aimet_would_not_clamp_is_reported(client, tmp_path):
    source, files = layer("y = MatMul(x, w)", (2, 256), (256, 64)), tmp_path / "out"
    with pytest.warns(UserWarning, match="AIMET will use the code -8"):
        options = {"group_size": 2, "quant_min": -7, "encodings": f"{files}.json"}
        quantd.onnx.quantize_lpbq(client, source, files, **options)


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
