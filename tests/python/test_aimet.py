"""AIMET's encodings from artifacts and raw files."""

import json

import numpy as np
import pytest
from onnx_models import entries, noise, rebuild

import quantd.aimet
from quantd import InvalidInputError, NotFoundError


def lpbq(**options):
    return {"rules": [{"match": ".*", "method": {"per_block": {"scale_bits": 4, **options}}}]}


def test_the_fields_of_both_versions(client):
    weight = np.float32([[112, 0, 21, 7], [7, 0, 0, 56]])
    artifact = client.quantize({"a.weight": weight}, lpbq(group_size=2)).artifact
    assert quantd.aimet.encodings(artifact) == {
        "version": "2.0.0",
        "encodings": [
            {
                "name": "a.weight",
                "output_dtype": "int4",
                "axis": 1,
                "block_size": 2,
                "per_block_int_scale": [[16, 3], [2, 16]],
                "per_channel_float_scale": [[1], [0.5]],
            }
        ],
    }
    old = quantd.aimet.encodings(artifact, "1.0.0")
    assert (old["activation_encodings"], old["excluded_layers"]) == ([], [])
    assert old["quantizer_args"]["param_bitwidth"] == 4
    assert old["param_encodings"] == [
        {
            "name": "a.weight",
            "enc_type": "LPBQ",
            "dtype": "INT",
            "bw": 8,
            "compressed_bw": 4,
            "is_sym": True,
            "block_size": 2,
            "scale": [1, 0.5],
            "offset": [-128, -128],
            "per_block_int_scale": [16, 3, 2, 16],
        }
    ]


@pytest.mark.parametrize("version", ["1.0.0", "2.0.0"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((6, 64), {"group_size": 16, "quant_min": -8, "pack": True}),
        ((6, 64), {"group_size": -1, "quant_min": -8}),
        ((6, 64), {"group_size": 16, "quant_min": -128, "quant_max": 127, "scale_bits": 7}),
        ((6, 32, 1, 1), {"group_size": 8, "quant_min": -8}),
        ((14, 32, 3, 3), {"block_shape": [1, 8, 3, 3], "quant_min": -8}),
        ((6, 32, 5), {"block_shape": [1, 8, -1], "quant_min": -8}),
    ],
)
def test_a_file_and_the_float_weight_rebuild_ours(client, tmp_path, shape, options, version):
    weight, raw, output = noise(*shape), tmp_path / "raw.safetensors", tmp_path / "out.json"
    client.quantize({"a.weight": weight, "a.bias": noise(6)}, lpbq(**options), raw)
    quantd.aimet.save(raw, output, version)
    entry = entries(json.loads(output.read_text()))["a.weight"]
    assert np.array_equal(rebuild(weight, entry, 1), client.dequantize(raw)["a.weight"].numpy())


def test_the_presets_codes_come_back_from_its_dequantized_weights(client):
    artifact = client.quantize({"a.weight": noise(6, 256) ** 3}, "lpbq").artifact
    ours = client.dequantize(artifact)["a.weight"].numpy()
    entry = entries(quantd.aimet.encodings(artifact))["a.weight"]
    assert np.array_equal(rebuild(ours, entry, 1), ours)


def test_a_block_must_cover_the_kernel(client):
    artifact = client.quantize({"a.weight": noise(4, 16, 3, 3)}, lpbq(group_size=8)).artifact
    with pytest.raises(InvalidInputError, match=r"blocks of \[1, 8, 1, 1\].*\[1, SIZE, -1, -1\]"):
        quantd.aimet.encodings(artifact)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 2, "scale_bits": 0}, "has no multipliers"),
        ({"group_size": 2, "format": "fp8_e4m3"}, "has float codes"),
        ({"group_size": 2, "quant_min": 0, "quant_max": 15}, "unsigned"),
        ({"group_size": 2, "scale_rounding": "truncate"}, "multipliers of 0"),
        ({"block_shape": [2, 2]}, r"blocks of \[2, 2\]"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(client, options, message):
    weight = np.float32([[100, 0, 1, 1]] * 4)
    artifact = client.quantize({"a.weight": weight}, lpbq(**options)).artifact
    with pytest.raises(InvalidInputError, match=f'"a.weight" .*{message}'):
        quantd.aimet.encodings(artifact)


def test_smoothing_that_was_not_folded_is_refused(session):
    session.observe("a", noise(4, 32))
    recipe = lpbq(group_size=8)
    recipe["rules"][0]["transforms"] = [{"smooth": {}}]
    artifact = session.quantize({"a.weight": noise(4, 32, seed=1)}, recipe).artifact
    with pytest.raises(InvalidInputError, match="needs an input_scale"):
        quantd.aimet.encodings(artifact)


def test_bad_sources_are_refused(client, tmp_path):
    raw, floats = tmp_path / "raw.safetensors", tmp_path / "floats.safetensors"
    report = client.quantize({"a.weight": noise(4, 32)}, "lpbq", raw)
    client.dequantize(raw, floats)
    with pytest.raises(InvalidInputError, match="would replace an input"):
        quantd.aimet.save(raw, raw)
    with pytest.raises(InvalidInputError, match=r"version is '0\.6\.1'"):
        quantd.aimet.encodings(raw, "0.6.1")
    with pytest.raises(InvalidInputError, match="is a NoneType"):
        quantd.aimet.encodings(report.artifact)
    with pytest.raises(InvalidInputError, match="is not quantized"):
        quantd.aimet.encodings(floats)
    with pytest.raises(NotFoundError):
        quantd.aimet.encodings(tmp_path / "absent")
    for content, cause in [
        (raw.read_bytes()[:-1], "cut off"),
        (b"", "empty"),
        (b"some text of another kind", "not a safetensors file"),
    ]:
        floats.write_bytes(content)
        with pytest.raises(InvalidInputError, match=cause):
            quantd.aimet.encodings(floats)
