"""Fake quantization of a layer's input, as its encoding prescribes.

Each step is in the input's own type and in the order that the compressed-tensors package uses,
since in bf16 any other gives other codes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from quantd._errors import InvalidInputError
from quantd._scheme import InputScheme
from quantd._tensors import Tensor
from quantd._torch.emulate.fake_quantize import FakeQuantizer

# By the values of `quantd.v1.Activations`.
_FORMATS = {
    "NUMBER_FORMAT_INT": InputScheme(format="int", code_min=-128, code_max=127),
    "NUMBER_FORMAT_FP8_E4M3": InputScheme(format="fp8_e4m3", code_min=-448, code_max=448),
    "NUMBER_FORMAT_FP4_E2M1": InputScheme(format="fp4_e2m1", code_min=-6, code_max=6),
}
_GRANULARITIES: dict[str, Literal["tensor", "row", "group"]] = {
    "SCALES_TENSOR": "tensor",
    "SCALES_TOKEN": "row",
    "SCALES_GROUP": "group",
}
_SCALE_TYPES: dict[str, Literal["e8m0", "fp8_e4m3"]] = {
    "SCALE_TYPE_E8M0": "e8m0",
    "SCALE_TYPE_FP8_E4M3": "fp8_e4m3",
}


def _scheme_of(layer: str, activations: Mapping[str, Any]) -> InputScheme:
    number_format, scales = activations.get("format"), activations.get("scales")
    if number_format not in _FORMATS or scales not in _GRANULARITIES:
        raise InvalidInputError(
            f'layer "{layer}": activations of {number_format} with {scales} cannot be '
            f"emulated; use one of {list(_FORMATS)} with one of {list(_GRANULARITIES)}"
        )
    return replace(
        _FORMATS[number_format],
        granularity=_GRANULARITIES[scales],
        group_size=activations["group_size"] if scales == "SCALES_GROUP" else None,
        scale_type=_SCALE_TYPES.get(activations.get("scale_type", "")),
    )


@dataclass(frozen=True, eq=False)
class _Constant:
    """Keeps a copy on each device, since to copy from the host is to wait for the stream."""

    values: torch.Tensor
    _copies: dict[torch.device, torch.Tensor] = field(default_factory=dict)

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._copies:
            # One that was made in inference mode could not serve a later pass with gradients.
            with torch.inference_mode(False):
                self._copies[device] = self.values.to(device)
        return self._copies[device]


@dataclass(frozen=True, eq=False)
class InputQuantizer:
    quantizer: FakeQuantizer
    static_scale: _Constant | None  # The tensor's scale, or NVFP4's global one.
    input_scale: _Constant | None  # Smoothing that was not folded.
    channel_axis: int

    @classmethod
    def of(
        cls, encoding: Mapping[str, Any], tensors: Mapping[str, Tensor], channel_axis: int
    ) -> InputQuantizer:
        layer = encoding["tensor"]["layer"]
        scheme = _scheme_of(layer, encoding["activations"])
        static = None
        if scheme.granularity == "tensor":
            static = _Constant(tensors[f"{layer}.activation_scale"].torch())
        elif scheme.scale_type == "fp8_e4m3":
            static = _Constant(tensors[f"{layer}.activation_global_scale"].torch())
        role = encoding.get("input_scale_role")
        factors = tensors[f"{layer}.{role}"].torch().float().flatten() if role else None
        smoothing = None if factors is None or bool((factors == 1).all()) else _Constant(factors)
        return cls(FakeQuantizer(scheme), static, smoothing, channel_axis)

    @classmethod
    def of_cache(cls, scale: Tensor) -> InputQuantizer:
        """For keys or values in FP8."""
        scheme = replace(_FORMATS["NUMBER_FORMAT_FP8_E4M3"], granularity="tensor")
        return cls(FakeQuantizer(scheme), _Constant(scale.torch()), None, -1)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.movedim(self.channel_axis, -1)
        if self.input_scale is None:
            rows = self._round(rows)
        else:
            # The dequantized weight has the factors in it, so they are taken out again.
            factors = self.input_scale.on(x.device)
            factors = factors.repeat(rows.shape[-1] // len(factors))  # A convolution's groups.
            rows = self._round((rows * factors).to(x.dtype)) / factors
        return rows.to(x.dtype).movedim(-1, self.channel_axis)

    def _round(self, rows: torch.Tensor) -> torch.Tensor:
        if self.static_scale is None:
            return self.quantizer(rows)
        scale = self.static_scale.on(rows.device)
        if self.quantizer.scheme.granularity == "tensor":
            # Under autocast the scale may be the wider, and the result keeps its precision.
            rows = rows.to(torch.promote_types(rows.dtype, scale.dtype))
        return self.quantizer(rows, scale)
