"""Q/DQ models from tiny graphs: placement, weights, files and refusals."""

import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnx_models import (
    CODE_TYPES,
    check_pairs,
    default_session,
    initializers,
    noise,
    pairs,
    parse,
    runtime,
    sqnr,
    values_of,
    with_f16_scales,
)

import quantd
import quantd.onnx
from quantd import InvalidInputError, NotFoundError, StateError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LINEAR = "(float[N, 32] x) => (float[N, 48] y) { y = MatMul(x, w) }"


def linear():
    return parse(LINEAR, w=(32, 48))


def network(kind="float", dtype=np.float32, opset=17):
    text = f"""({kind}[N, 4, 6, 6] x) => ({kind}[N, 3] y) {{
        a = Conv<pads = [1, 1, 1, 1]>(x, conv, bias)
        b = Relu(a)
        c = Conv<group = 2>(b, grouped)
        d = Add(c, b)
        e = Flatten(d)
        f = Gemm<transB = 1>(e, rows, offsets)
        g = Gemm(f, columns)
        y = MatMul(g, last)
    }}"""
    shapes = {"conv": (8, 4, 3, 3), "bias": (8,), "grouped": (8, 4, 1, 1), "rows": (16, 288)}
    return parse(text, opset, dtype, **shapes, offsets=(16,), columns=(16, 5), last=(5, 3))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.onnx"


@pytest.fixture
def convert(session, output):
    """Calibrates, quantizes, checks and runs. Returns the new model and the report."""

    def convert(model, x, least_sqnr=20, **options):
        quantd.onnx.calibrate(session, model, [x], threads=1)
        report = quantd.onnx.quantize(session, model, output, **options)
        onnx.checker.check_model(output, full_check=True)
        expected = runtime(model).run(None, {"x": x})[0]
        for optimize in (False, True):
            assert sqnr(expected, runtime(output, optimize).run(None, {"x": x})[0]) > least_sqnr
        return onnx.load(output), report

    return convert


def quantized(model):
    return {name for name, _ in pairs(model)}


@pytest.mark.parametrize(
    ("target", "format", "tensors"),
    [
        ("tensorrt", "int8", "xbcefg"),
        ("tensorrt", "fp8", "xbcefg"),
        ("tensorrt_rtx", "fp8", "xbcefg"),
        ("onnx", "int8", "xabcefg"),
        ("onnx", "fp8", "xbefg"),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_each_target_gets_its_pairs_and_weights(
    session, convert, output, target, format, tensors, dtype
):
    source = network("float" if dtype is np.float32 else "float16", dtype)
    x = noise(8, 4, 6, 6, dtype=dtype)
    model, report = convert(source, x, 15, target=target, format=format)
    assert quantized(model) == set(tensors)
    assert "Cast" not in {node.op_type for node in model.graph.node}
    qdq = {"target": target, "exponent_bits": 4 * (format == "fp8")}
    # Twice the calibrated range, so that some values saturate.
    assert check_pairs(session, output, {"x": 2 * x}, **qdq) == len(tensors)

    floats, stored = initializers(source), {t.name: t for t in model.graph.initializer}
    assert report.data["unquantized"] == ["bias", "offsets"]
    is_unsigned = (target, format) == ("onnx", "int8")
    for name, values in initializers(model).items():
        if "zero_point" in name:
            assert np.all(values == 128 * (is_unsigned and len(name.split("_")[0]) > 1))
    per_channel = format == "int8" or target == "onnx"
    for name, axis in {"conv": 0, "grouped": 0, "rows": 0, "columns": 1, "last": 1}.items():
        assert name not in stored
        assert stored[f"{name}_quantized"].data_type == (
            TensorProto.UINT8 if is_unsigned else CODE_TYPES[format]
        )
        options = {**qdq, "target": "onnx"} | ({"axis": axis} if per_channel else {})
        recipe = {"rules": [{"match": ".*", "method": {"qdq": options}}]}
        emulated = session.quantize({"w.weight": floats[name]}, recipe)
        if dtype is np.float16:
            emulated = with_f16_scales(session, {"w.weight": floats[name]}, emulated, options)
        ours = emulated.artifact.tensors["w.output"]
        theirs = values_of(output, [f"{name}_dequantized"], {"x": x})[f"{name}_dequantized"]
        assert theirs.astype(dtype).tobytes() == ours.data.tobytes(), name


@pytest.mark.parametrize("method", ["max", "percentile", "mse", "entropy"])
def test_ranges_come_from_the_histogram(session, output, method):
    x = np.random.default_rng(0).laplace(size=(4096, 32)).astype(np.float32)
    quantd.onnx.calibrate(session, linear(), [x])
    options = {"range": method} | ({"percentile": 99} if method == "percentile" else {})
    figures = quantd.onnx.quantize(session, linear(), output, **options).layers["x"]["qdq"]
    assert figures["amax"] <= figures["observed_amax"] == np.abs(x).max()
    assert (figures["amax"] == figures["observed_amax"]) == (method == "max")
    assert check_pairs(session, output, {"x": x}, **options) == 1


def test_ranks_and_batches_of_any_size_give_the_same_file(client, tmp_path):
    x = noise(24, 32)
    whole, split = client.session(), client.session()
    assert quantd.onnx.calibrate(whole, linear(), [x]) == 1
    assert quantd.onnx.calibrate(split, linear(), iter([{"x": x[20:]}, x[:0], x[:3]])) == 3
    quantd.onnx.calibrate(split, linear(), [torch.from_numpy(x[3:20])], writer="rank-1")
    for session in (whole, split):
        quantd.onnx.quantize(session, linear(), tmp_path / session.name, range="mse")
    assert (tmp_path / whole.name).read_bytes() == (tmp_path / split.name).read_bytes()


BLOCKS = """(float[N, 8] x) => (float[N, 8] y) {
    a = MatMul(x, w)
    biased = Add(a, bias)
    identity = Add(x, biased)
    hidden = MatMul(identity, up)
    main = MatMul(hidden, down)
    shortcut = MatMul(identity, v)
    projected = Add(shortcut, main)
    keys = Transpose(projected)
    scores = MatMul(projected, keys)
    mask = ReduceMax<axes = [1]>(x)
    masked = Add(scores, mask)
    y = MatMul(masked, projected)
}"""


@pytest.mark.parametrize(
    ("residuals", "expected"),
    [
        ("both", {"identity": [True, True], "projected": [True, True]}),
        ("auto", {"identity": [True, False], "projected": [True, False]}),
        ("skip", {"identity": [True, False], "projected": [True, False]}),
        ("none", {}),
    ],
)
def test_only_residual_adds_are_quantized(convert, residuals, expected):
    source = parse(BLOCKS, w=(8, 8), up=(8, 8), down=(8, 8), v=(8, 8), bias=(8,))
    model, _ = convert(source, noise(8, 8), residuals=residuals)
    after = {name for _, name in pairs(model)}
    adds = {
        n.output[0]: [x in after for x in n.input] for n in model.graph.node if n.op_type == "Add"
    }
    assert {name: inputs for name, inputs in adds.items() if any(inputs)} == expected
    assert {"keys", "projected", "masked"} <= quantized(model)


def test_a_shared_weight_is_stored_once(convert):
    text = "(float[N, 8] x) => (float[N, 8] y) { a = MatMul(x, w) y = MatMul(a, w) }"
    model, _ = convert(parse(text, w=(8, 8)), noise(8, 8), format="fp8")
    assert set(initializers(model)) == {"x_scale", "a_scale", "w_scale", "w_quantized"}


def test_weights_are_found_behind_constant_identity_and_transpose(convert):
    text = """(float[N, 32] x) => (float[N, 48] y) {
        same = Identity(w)
        turned = Transpose(same)
        y = MatMul(x, turned)
    }"""
    source = parse(text, w=(48, 32))
    source.graph.node.insert(
        0, helper.make_node("Constant", [], ["w"], value=source.graph.initializer.pop())
    )
    model, report = convert(source, noise(4, 32))
    assert {n.op_type for n in model.graph.node} == {"QuantizeLinear", "DequantizeLinear", "MatMul"}
    assert initializers(model)["w_scale"].shape == (48,)
    assert report.layers["w"]["bytes_after"] == 48 * 32 + 48 * 5
    assert report.data["model_bytes_before"] == 48 * 32 * 4
    assert report.data["model_bytes_after"] == report.totals["bytes_after"] == 48 * 37 + 5


def test_a_weight_read_along_two_axes_gets_scales_for_each(convert):
    text = "(float[N, 8] x) => (float[N, 8] y) { a = MatMul(x, w) y = Gemm<transB = 1>(a, w) }"
    model, _ = convert(parse(text, w=(8, 4)), noise(4, 8))
    assert [initializers(model)[name].shape for name in ("w_scale", "w'_scale")] == [(4,), (8,)]


@pytest.mark.parametrize(
    ("body", "shapes", "note"),
    [
        ("y = MatMul(w, x)", {"w": (4, 4)}, 'one scale in all.*"w"'),
        ("y = Gemm<transA = 1>(w, x)", {"w": (4, 4)}, 'one scale in all.*"w"'),
        (
            "a = MatMul(x, w) y = ReduceMax<axes = [0], keepdims = 0>(a)",
            {"w": (2, 4, 4)},
            "one scale",
        ),
        ("a = MatMul(x, w) y = Mul(a, w)", {"w": (4, 4)}, 'also kept in float.*"w"'),
        ("v = Neg(w) a = MatMul(x, v) y = MatMul(a, a)", {"w": (4, 4)}, 'is computed.*"a"'),
        ("v = MatMul(w, w) a = Add(x, v) y = MatMul(a, a)", {"w": (4, 4)}, 'are constant.*"v"'),
        (
            "a = Cast<to = 11>(x) b = MatMul(a, a) c = Cast<to = 1>(b) y = MatMul(c, w)",
            {"w": (4, 4)},
            'the type is DOUBLE.*"b"',
        ),
        (
            """a = MatMul(x, w) yes = Constant<value = bool {1}>()
            y = If(yes) <then_branch = t () => (float[4, 4] b) { b = MatMul(a, v) },
                         else_branch = e () => (float[4, 4] c) { c = Neg(a) }>""",
            {"w": (4, 4), "v": (4, 4)},
            'subgraphs are not quantized: "b"',
        ),
    ],
)
def test_what_is_left_out_or_coarser_is_reported(convert, body, shapes, note):
    source = parse(f"(float[4, 4] x) => (float[4, 4] y) {{ {body} }}", **shapes)
    with pytest.warns(UserWarning, match=note) as caught:
        _, report = convert(source, noise(4, 4))
    assert report.data["warnings"] == [str(each.message) for each in caught]


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_a_clip_between_convolutions_survives(convert, format):
    text = """(float[N, 4, 6, 6] x) => (float[N, 4, 6, 6] y) <float low = {0}, float high = {2}> {
        a = Conv(x, w) b = Clip(a, low, high) y = Conv(b, v)
    }"""
    convert(
        parse(text, w=(4, 4, 1, 1), v=(4, 4, 1, 1)), noise(8, 4, 6, 6), target="onnx", format=format
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("tiny", [1e-8, 0])
@pytest.mark.parametrize(
    ("body", "x", "w", "axis"),
    [
        ("a = Conv(x, w, b) r = Relu(a) y = Conv(r, v)", (2, 8, 4, 4), (8, 8, 1, 1), 0),
        ("a = ConvTranspose(x, w, b) y = Conv(a, v)", (2, 8, 4, 4), (8, 8, 1, 1), 1),
        ("a = Gemm<transB = 1>(x, w, b) y = MatMul(a, v)", (16, 8), (8, 8), 0),
        ("p = MatMul(x, w) a = Add(b, p) y = MatMul(a, v)", (16, 8), (8, 8), 1),
        ("i = Identity(b) a = Gemm(x, w, i) y = MatMul(a, v)", (16, 8), (8, 8), 1),
        ("p = MatMul(x, w) d = Dropout(p) a = Add(d, b) y = MatMul(a, v)", (16, 8), (8, 8), 1),
        ("p = Gemm(x, w) a = Sum(p, b) y = MatMul(a, v)", (16, 8), (8, 8), 1),
    ],
)
def test_a_channel_with_tiny_weights_keeps_its_bias(convert, output, body, x, w, axis, tiny, dtype):
    kind = ("float" if dtype is np.float32 else "float16") + str(list(x))
    source = parse(f"({kind} x) => ({kind} y) {{ {body} }}", dtype=dtype, v=w)
    weight = noise(*w)
    np.moveaxis(weight, axis, 0)[3] *= tiny
    for name, values in {"w": weight, "b": np.full(8, 5)}.items():
        source.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(dtype), name))
    x = noise(*x, dtype=dtype)
    for unsigned_weights in (False, None):
        model, _ = convert(source, x, 33, target="onnx", unsigned_weights=unsigned_weights)
    got = default_session(output).run(None, {"x": x})[0]
    assert sqnr(runtime(source).run(None, {"x": x})[0], got) > 33
    assert initializers(model)["w_quantized"].dtype == np.uint8


def test_a_mask_is_not_taken_for_a_bias(convert):
    text = (
        "(float[16, 16] x) => (float[16, 16] y) { p = MatMul(x, w) s = Add(p, k) y = Softmax(s) }"
    )
    source, mask = parse(text, w=(16, 16)), np.triu(np.full((16, 16), -1e9, np.float32), 1)
    source.graph.initializer.append(onnx.numpy_helper.from_array(mask, "k"))
    assert convert(source, noise(16, 16) / 4, 33)[1].layers["w"]["sqnr_db"] > 40


def test_an_f16_weight_keeps_its_precision_beside_a_large_bias(convert):
    text = "(float16[N, 64] x) => (float16[N, 16] y) { a = Gemm(x, w, b) y = Sub(a, b) }"
    source = parse(text, dtype=np.float16, b=(16,))
    source.graph.initializer.append(
        onnx.numpy_helper.from_array(np.float16(noise(64, 16) / 50), "w")
    )
    with pytest.warns(UserWarning, match='F32 scales and a Cast.*"w"'):
        _, report = convert(source, noise(32, 64, dtype=np.float16) / 10, 28)
    assert report.layers["w"]["sqnr_db"] > 40


def test_an_f16_model_that_cannot_be_converted_gets_casts(session, output):
    text = """(float16[N, 8] x) => (float16[N, 8] y) {
        a = SimplifiedLayerNormalization(x, g) y = MatMul(a, w)
    }"""
    source, batches = (
        parse(text, dtype=np.float16, g=(8,), w=(8, 8)),
        [noise(9, 8, dtype=np.float16)],
    )
    quantd.onnx.calibrate(session, source, batches)
    with pytest.warns(UserWarning, match="cannot convert it to opset 19"):
        report = quantd.onnx.quantize(session, source, output, batches=batches, reduce_range=True)
    assert report.data["output_sqnr_db"] > 28


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
@pytest.mark.parametrize(("group", "channels"), [(1, 3), (2, 6)])
def test_a_transposed_convolution_has_its_scales_on_axis_1(convert, target, group, channels):
    text = f"""(float[N, 4, 5, 5] x) => (float[N, {channels}, 10, 10] y) {{
        a = ConvTranspose<group = {group}, strides = [2, 2]>(x, w, b) y = Relu(a)
    }}"""
    model, _ = convert(
        parse(text, w=(4, 3, 2, 2), b=(channels,)), noise(4, 4, 5, 5), 33, target=target
    )
    assert initializers(model)["w_scale"].shape == (3,) and quantized(model) == {"x"}


@pytest.mark.parametrize("nested", [False, True])
def test_raising_the_opset_keeps_a_group_norm(client, output, nested):
    body = "y = GroupNormalization<num_groups = 2, epsilon = 0.1>(c, gain, shift)"
    if nested:
        body = f"""yes = Constant<value = bool {{1}}>()
        y = If(yes) <then_branch = t () => (float[2, 8, 4, 4] z) {{ z{body[1:]} }},
                     else_branch = e () => (float[2, 8, 4, 4] n) {{ n = Neg(c) }}>"""
    text = f"(float[2, 8, 4, 4] x) => (float[2, 8, 4, 4] y) {{ c = Conv(x, w) {body} }}"
    source, feed = parse(text, 18, w=(8, 8, 1, 1), gain=(2,), shift=(2,)), {"x": noise(2, 8, 4, 4)}
    quantd.onnx.quantize(client, source, output, format="fp8", activations=False)
    assert sqnr(runtime(source).run(None, feed)[0], default_session(output).run(None, feed)[0]) > 25


@pytest.mark.parametrize("batches", [None, [noise(2, 8, 4, 4)]])
def test_an_output_that_does_not_run_is_not_written(client, output, monkeypatch, batches):
    text = """(float[N, 8, H, W] x) => (float[N, 8, ?, ?] y) {
        c = Conv(x, w) y = GroupNormalization<num_groups = 2>(c, gain, shift)
    }"""
    source = parse(text, 18, w=(8, 8, 3, 3), gain=(2,), shift=(2,))
    monkeypatch.setattr("quantd.onnx._opset._rewrite_group_norms", lambda graph: None)
    with pytest.raises(StateError, match="runs the float model but not the quantized one"):
        quantd.onnx.quantize(
            client, source, output, format="fp8", activations=False, batches=batches
        )
    assert not list(output.parent.iterdir())
    quantd.onnx.quantize(client, source, output, format="fp8", activations=False, check=False)
    assert output.exists()


def test_a_model_for_another_runtime_is_written_unchecked(client, output):
    source = parse(
        "(float[4, 4] x) => (float[4, 4] y) { a = MatMul(x, w) y = trt.Own(a) }", w=(4, 4)
    )
    source.opset_import.add(domain="trt", version=1)
    with pytest.warns(UserWarning, match="cannot load the float model"):
        quantd.onnx.quantize(client, source, output, activations=False)
    assert output.exists()


def test_operators_of_other_domains_may_come_first(convert):
    text = """(float[4, 4] x) => (float[4, 4] y) {
        a = com.microsoft.Gelu(x) b = MatMul(a, a) y = MatMul(b, w)
    }"""
    source = parse(text, w=(4, 4))
    source.opset_import.add(domain="com.microsoft", version=1)
    assert quantized(convert(source, noise(4, 4), format="fp8")[0]) == {"a", "b"}


def test_local_functions_are_inlined(convert):
    source = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "own": 1]>
        main (float[N, 32] x) => (float[N, 48] y) { y = own.Linear(x, w) }
        <domain: "own", opset_import: ["": 17]> Linear (a, b) => (c) { c = MatMul(a, b) }""")
    source.graph.initializer.extend(linear().graph.initializer)
    assert set(convert(source, noise(4, 32))[1].layers) == {"x", "w"}


def test_an_old_model_is_raised_to_what_the_format_needs(convert):
    source = parse(LINEAR, 7, w=(32, 48))
    source.ir_version = 3
    source.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, (32, 48)))
    before = source.SerializeToString()
    for format, opset in (("int8", 13), ("fp8", 21)):
        model, _ = convert(source, noise(4, 32), format=format)
        assert (model.opset_import[0].version, len(model.graph.input)) == (opset, 1)
    assert source.SerializeToString() == before


def test_nodes_out_of_order_and_names_in_the_way_do_no_harm(convert):
    text = "(float[N, 8] x) => (float[N, 8] y) { y = Relu(x_scale) x_scale = MatMul(x, w) }"
    convert(parse(text, w=(8, 8)), noise(4, 8))


@pytest.mark.parametrize("exclude", [["rows"], ["f"], ["r.*s"], "rows"])
def test_excluded_nodes_stay_in_float(convert, exclude):
    model, report = convert(network(), noise(8, 4, 6, 6), exclude=exclude)
    assert next(n for n in model.graph.node if n.output == ["f"]).input == ["e", "rows", "offsets"]
    assert "rows" in report.data["unquantized"]


def test_weights_alone_need_no_session(client, output):
    quantd.onnx.quantize(client, network(), output, target="tensorrt_rtx", activations=False)
    onnx.checker.check_model(output, full_check=True)
    assert not quantized(onnx.load(output))
    with pytest.raises(InvalidInputError, match="activations need statistics"):
        quantd.onnx.quantize(client, network(), output)


@pytest.fixture
def external(tmp_path):
    (tmp_path / "in").mkdir()
    path = tmp_path / "in/model.onnx"
    onnx.save(network(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_external_data_is_read_and_written(convert, external, output, monkeypatch):
    x = noise(8, 4, 6, 6)
    inline = initializers(convert(external, x, exclude=["columns"])[0])
    assert not output.with_suffix(".onnx.data").exists()
    monkeypatch.setattr("quantd.onnx._model._MOST_INLINE_BYTES", 5000)
    apart = initializers(convert(external, x, exclude=["columns"])[0])
    assert output.with_suffix(".onnx.data").stat().st_size == 16 * 288
    assert all(np.array_equal(inline[name], apart[name]) for name in inline)
    assert {path.name for path in output.parent.iterdir()} == {"in", "out.onnx", "out.onnx.data"}


def test_bad_files_are_refused(client, external, output):
    def quantize(source, target=output):
        quantd.onnx.quantize(client, source, target, activations=False)

    data = external.with_name("weights")
    (output.parent / "link").symlink_to(external)
    for target in (external, data, output.parent / "link"):
        with pytest.raises(InvalidInputError, match="would replace an input"):
            quantize(external, target)
    with pytest.raises(InvalidInputError, match="not a regular file"):
        quantize(external, external.parent)
    with pytest.raises(NotFoundError, match="in no folder"):
        quantize(external, output / "model.onnx")
    with pytest.raises(InvalidInputError, match="was not loaded"):
        quantize(onnx.load(external, load_external_data=False))
    with pytest.raises(InvalidInputError, match=r"not an ONNX model|has no nodes"):
        quantize(data)
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(InvalidInputError, match="up to byte"):
        quantize(external)
    moved = data.rename(output.parent / "elsewhere")
    data.symlink_to(moved)
    with pytest.raises(InvalidInputError, match="outside the model's folder"):
        quantize(external)
    data.unlink()
    with pytest.raises(NotFoundError, match='"weights", which is missing'):
        quantize(external)
    with pytest.raises(NotFoundError, match="there is no file"):
        quantize(data)
    assert not output.exists()


def test_a_failure_leaves_the_old_output(session, output, monkeypatch):
    quantd.onnx.calibrate(session, linear(), [noise(4, 32)])
    output.write_text("old")
    with pytest.raises(StateError, match="SQNR"):
        quantd.onnx.quantize(session, linear(), output, min_sqnr=90)

    def full_disk(descriptor):
        raise OSError("no space")

    monkeypatch.setattr("os.fsync", full_disk)
    for external_data in (False, True):
        with pytest.raises(OSError, match="no space"):
            quantd.onnx.quantize(session, linear(), output, external_data=external_data)
        assert [path.read_text() for path in output.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int4"}, "format is 'int4'"),
        ({"target": "cpu"}, "target is 'cpu'"),
        ({"target": "tensorrt_rtx"}, "no INT8 activations"),
        ({"percentile": 99}, 'set range="percentile"'),
        ({"exclude": ["z"]}, "matches no Conv"),
        ({"exclude": ["("]}, "not a regular expression"),
        ({"exclude": ["MatMul"]}, "no Conv, Gemm or MatMul to quantize"),
        ({"smooth": 2}, "smooth is 2"),
        ({"smooth": True, "format": "fp8"}, "only INT8 activations"),
        ({"min_output_sqnr": 20}, "give `batches`"),
        ({"min_sqnr": float("nan")}, "min_sqnr is nan"),
        ({"batches": []}, "no batches"),
        ({"batches": [noise(4, 31)]}, "cannot run batch 0"),
        ({"dry_run": True}, "an option is 'dry_run'"),
    ],
)
def test_bad_options_are_refused(session, output, options, message):
    with pytest.raises(InvalidInputError, match=message):
        quantd.onnx.quantize(session, linear(), output, **options)


def test_a_quantized_model_is_refused(session, convert, output):
    model, _ = convert(linear(), noise(4, 32))
    with pytest.raises(InvalidInputError, match="quantized already"):
        quantd.onnx.quantize(session, model, output)


@pytest.mark.parametrize("method", ["max", "mse"])
def test_a_model_that_was_not_calibrated_is_refused(session, output, method):
    with pytest.raises(StateError, match='"x"'):
        quantd.onnx.quantize(session, linear(), output, range=method)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batches"),
        (noise(4, 32), "put it in a list"),
        ([{"z": noise(4, 32)}], r"batch 0 has \['z'\]; give the model's inputs, \['x'\]"),
        ([noise(4, 32), noise(4, 31)], "cannot run batch 1"),
        ([noise(4, 32, dtype=np.float64)], "cannot run batch 0"),
        ([noise(4, 32) * np.nan], '"x"'),
    ],
)
def test_bad_batches_are_refused_and_hold_nothing_up(session, output, batches, message):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of the abandoned writer.
        with pytest.raises(InvalidInputError, match=message):
            quantd.onnx.calibrate(session, linear(), batches)
        quantd.onnx.calibrate(session, linear(), [noise(4, 32)])
        quantd.onnx.quantize(session, linear(), output, writer_wait=0)


def test_onnx_is_optional():
    program = """if True:
        import sys, quantd, quantd.aimet
        assert not {"onnx", "onnxruntime"} & set(sys.modules)
        sys.modules["onnx"] = None
        import quantd.onnx"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "quantd.onnx needs the package onnx; run: pip install" in result.stderr


def test_without_onnxruntime_an_output_is_written_unchecked(client, session, output, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(UserWarning, match="not checked"):
        quantd.onnx.quantize(client, linear(), output, activations=False)
    assert output.exists()
    with pytest.raises(ModuleNotFoundError, match="pip install onnxruntime"):
        quantd.onnx.calibrate(session, linear(), [noise(4, 32)])
