"""The QuantizeLinear and DequantizeLinear nodes of activations and weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from quantd._tensors import Tensor
from quantd.onnx._edit import Editor
from quantd.onnx._layers import Weight
from quantd.onnx._placement import Use
from quantd.onnx._scales import Floats
from quantd.onnx._weights import Sent

_OFFSET = 128


@dataclass(frozen=True)
class Scale:
    """Best of its tensor's own type, since a Cast beside a pair can prevent fusion."""

    values: Floats
    type: int


@dataclass(frozen=True)
class Nodes:
    editor: Editor
    type: int  # Of the codes.
    # The same values, for which ONNX Runtime has slower kernels that never saturate.
    unsigned_weights: bool

    def _grid(self, layer: str, scale: Scale, kind: int) -> list[str]:
        stored = scale.values.astype(helper.tensor_dtype_to_np_dtype(scale.type))
        grid = [self.editor.constant(layer, "scale", scale.type, stored)]
        # ONNX Runtime's optimizer wrongly drops a Relu before a pair with an FP8 zero point.
        if self.type == TensorProto.INT8:
            zeros = np.full(stored.shape, _OFFSET if kind == TensorProto.UINT8 else 0, np.uint8)
            grid.append(self.editor.constant(layer, "zero_point", kind, zeros))
        return grid

    def pair(self, name: str, use: Use, scale: Scale) -> str:
        inputs = [
            self.editor.cast(name, use.type, scale.type),
            *self._grid(use.observed, scale, self.type),
        ]
        kind = {} if self.type == TensorProto.INT8 else {"output_dtype": self.type}
        codes = self.editor.node("QuantizeLinear", inputs, f"{name}_quantized", **kind)
        values = self.editor.node("DequantizeLinear", [codes, *inputs[1:]], f"{name}_dequantized")
        return self.editor.cast(values, scale.type, use.type)

    def weight(self, sent: Sent, weight: Weight, codes: Tensor, scale: Scale) -> str:
        name, arranged = sent.layer, sent.arranged(codes.data.reshape(sent.shape), weight.order)
        kind = self.type
        if self.unsigned_weights and weight.index == 1:
            kind, arranged = TensorProto.UINT8, arranged + np.uint8(_OFFSET)
        inputs = [self.editor.constant(name, "quantized", kind, arranged)]
        inputs += self._grid(name, scale, kind)
        axis = {"axis": weight.order.index(sent.order[0])} if scale.values.ndim else {}
        values = self.editor.node("DequantizeLinear", inputs, f"{name}_dequantized", **axis)
        return self.editor.cast(values, scale.type, weight.tensor.data_type)
