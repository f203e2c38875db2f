"""A trained ResNet-18 and a trained BERT, through ONNX Runtime and against its own quantizer."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx_models
import pytest
from onnx_models import assert_is_lpbq, check_pairs, default_session, initializers, sqnr, values_of

import quantd.onnx


@pytest.fixture(scope="module", params=["resnet18", "minilm"])
def real(request, tmp_path_factory):
    if request.param == "resnet18":
        return onnx_models.resnet18(tmp_path_factory.mktemp("resnet"), 24, 20)
    return onnx_models.minilm(24, 20)


@pytest.fixture(scope="module")
def calibrated(client, real):
    session = client.session()
    quantd.onnx.calibrate(session, real.path, real.calibration, gram=True)
    return session


@pytest.fixture(scope="module")
def expected(real):
    return real.outputs(real.path)


@pytest.fixture(scope="module")
def peer_sqnr(real, expected, tmp_path_factory):
    path = tmp_path_factory.mktemp("peer") / "out.onnx"
    # Given Relu too, it takes a convolution's range from after that, which is its best.
    real.quantize_static(path, ["Conv", "Gemm", "MatMul", "Relu"])
    return sqnr(expected, real.outputs(path))


def one_sample(real):
    return {name: values[:1] for name, values in real.evaluation[0].items()}


def assert_survives_optimizing(real, path):
    def run(model, optimize):
        return onnx_models.runtime(model, optimize).run(None, one_sample(real))[0]

    expected = run(real.path, False)
    assert sqnr(expected, run(path, True)) > sqnr(expected, run(path, False)) - 3


@pytest.mark.parametrize("target", ["tensorrt", "onnx"])
def test_int8_agrees_as_well_as_quantize_static(
    real, calibrated, expected, peer_sqnr, tmp_path, target
):
    output = tmp_path / "out.onnx"
    report = quantd.onnx.quantize(calibrated, real.path, output, target=target)
    assert not report.data["warnings"]
    onnx.checker.check_model(output, full_check=True)
    assert check_pairs(calibrated, output, one_sample(real), target=target) > 20
    assert sqnr(expected, real.outputs(output)) >= peer_sqnr
    assert_survives_optimizing(real, output)

    graph = onnx.load(output).graph
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            assert [name in dequantized for name in node.input] == [True, True, False][
                : len(node.input)
            ]
    if target == "tensorrt":
        adds = [len(dequantized & set(n.input)) for n in graph.node if n.op_type == "Add"]
        assert list(filter(None, adds)) == ([2] * 8 if "resnet" in real.path.name else [1] * 12)


def test_fp8_pairs_equal_the_emulation(real, calibrated, tmp_path):
    output = tmp_path / "out.onnx"
    quantd.onnx.quantize(calibrated, real.path, output, format="fp8")
    onnx.checker.check_model(output, full_check=True)
    assert check_pairs(calibrated, output, one_sample(real), exponent_bits=4) > 20
    assert_survives_optimizing(real, output)


@pytest.mark.filterwarnings("ignore:left in float")
def test_aimet_rebuilds_the_lpbq_weights_from_the_float_ones(client, real, tmp_path):
    output, source = tmp_path / "out", onnx.load(real.path)
    report = quantd.onnx.quantize_lpbq(
        client, real.path, output, encodings=tmp_path / "a.encodings"
    )
    onnx.checker.check_model(onnx.load(output), full_check=True)
    assert len(report.layers) == (20 if "resnet" in real.path.name else 36)
    onnx.save(onnx.version_converter.convert_version(source, 17), tmp_path / "a.onnx")
    program = Path(__file__).with_name("in_aimet.py")
    subprocess.run([os.environ["AIMET_PYTHON"], program, tmp_path], check=True)
    theirs, floats = np.load(tmp_path / "a.npz"), initializers(source)
    ours = values_of(output, [f"{name}_dequantized" for name in report.layers], one_sample(real))
    for name in report.layers:
        assert np.array_equal(theirs[name], ours[f"{name}_dequantized"]), name
        assert_is_lpbq(client, theirs[name], floats[name], int("resnet" in real.path.name), 32)


bert_alone = pytest.mark.parametrize("real", ["minilm"], indirect=True)


@bert_alone
@pytest.mark.parametrize("target", ["tensorrt", "onnx"])
def test_smoothing_takes_the_bert_to_20_db(real, calibrated, expected, tmp_path, target):
    quantd.onnx.quantize(calibrated, real.path, tmp_path / "out", target=target, smooth=True)
    assert sqnr(expected, real.outputs(tmp_path / "out", default_session)) >= 20


@bert_alone
@pytest.mark.parametrize("zero_points", [False, True])
def test_four_bits_lose_less_than_the_runtimes_own(
    client, real, calibrated, expected, tmp_path, zero_points
):
    output = tmp_path / "out.onnx"
    real.quantize_nbits(output, "default", symmetric=not zero_points)
    figures = [sqnr(expected, real.outputs(output, default_session))]
    for service in (client, calibrated):
        quantd.onnx.quantize_nbits(service, real.path, output, zero_points=zero_points)
        figures.append(sqnr(expected, real.outputs(output, default_session)))
    assert figures[0] < figures[1] < figures[2]
