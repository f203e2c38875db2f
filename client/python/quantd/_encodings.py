"""The layout of AIMET's encodings files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

import numpy as np
import numpy.typing as npt

from quantd._errors import InvalidInputError

Version = Literal["1.0.0", "2.0.0"]
VERSIONS = ("1.0.0", "2.0.0")


@dataclass(frozen=True)
class Scales:
    """One weight's scales. Both arrays have its rank, and their product is each block's scale."""

    name: str
    multipliers: npt.NDArray[np.uint8]
    channel_scales: npt.NDArray[np.float32]
    block_axis: int
    block_size: int
    bits: int = 4  # Of the codes.


def aimet_codes(weight: npt.NDArray[Any], scales: npt.NDArray[np.float32]) -> npt.NDArray[np.int8]:
    """Its 4-bit codes: it adds the offset in F32, and then rounds ties upwards."""
    shifted = np.clip(weight.astype(np.float32, copy=False) / scales + np.float32(8), 0, 15)
    whole = np.floor(shifted)
    codes: npt.NDArray[np.int8] = (whole + (shifted - whole >= 0.5) - 8).astype(np.int8)
    return codes


def _entry_1(scales: Scales) -> dict[str, Any]:
    channels = scales.channel_scales.size
    multipliers = scales.multipliers
    if multipliers.ndim == 2:  # Channel by channel, even if it is stored [in, out].
        multipliers = np.moveaxis(multipliers, scales.block_axis, 1)
    # The largest multiplier is 2^scale_bits, and codes times multipliers have this many bits.
    width = scales.bits + (int(scales.multipliers.max()) - 1).bit_length()
    return {
        "name": scales.name,
        "enc_type": "LPBQ",
        "dtype": "INT",
        "bw": width,
        "compressed_bw": scales.bits,
        "is_sym": True,
        "block_size": scales.block_size,
        "scale": scales.channel_scales.reshape(-1).tolist(),
        "offset": [-(1 << (width - 1))] * channels,
        "per_block_int_scale": multipliers.reshape(-1).tolist(),
    }


def _entry_2(scales: Scales) -> dict[str, Any]:
    return {
        "name": scales.name,
        "output_dtype": f"int{scales.bits}",
        "axis": scales.block_axis,
        "block_size": scales.block_size,
        "per_block_int_scale": scales.multipliers.tolist(),
        "per_channel_float_scale": scales.channel_scales.tolist(),
    }


def document(weights: Sequence[Scales], version: Version) -> dict[str, Any]:
    if version not in VERSIONS:
        raise InvalidInputError(f"version is {version!r}; use one of {list(VERSIONS)}")
    if version == "2.0.0":
        return {"version": version, "encodings": [_entry_2(scales) for scales in weights]}
    return {
        "version": version,
        "activation_encodings": [],
        "param_encodings": [_entry_1(scales) for scales in weights],
        "excluded_layers": [],
        "quantizer_args": {
            "activation_bitwidth": 16,  # The format lists it, though no activation has an encoding.
            "dtype": "int",
            "is_symmetric": True,
            "param_bitwidth": max(scales.bits for scales in weights),
            "per_channel_quantization": True,
            "quant_scheme": "post_training_tf",
        },
    }


def dump(content: Mapping[str, Any], file: BinaryIO) -> None:
    file.write(json.dumps(content, separators=(",", ":")).encode() + b"\n")
