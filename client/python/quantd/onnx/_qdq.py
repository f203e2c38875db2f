"""INT8 and FP8 models with QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from onnx import TensorProto

from quantd._client import Client, Session
from quantd._errors import InvalidInputError
from quantd._files import PathLike
from quantd._report import Report
from quantd._tensors import Tensor
from quantd.onnx._edit import Editor
from quantd.onnx._job import Job, RunOptions, check_choice
from quantd.onnx._layers import Weight, nothing_to_quantize
from quantd.onnx._model import Source
from quantd.onnx._placement import Use, conv_outputs, layer_inputs, residual_inputs
from quantd.onnx._weights import Sent

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class _Format:
    type: int
    exponent_bits: int
    opset: int


_FORMATS = {
    "int8": _Format(TensorProto.INT8, 0, 13),
    "fp8": _Format(TensorProto.FLOAT8E4M3FN, 4, 21),
}


@dataclass(frozen=True)
class _Nodes:
    """Makes nodes from the service's results.

    Scales are F32, and F16 values are cast on both sides, since an F16 scale gives other codes.
    """

    editor: Editor
    results: dict[str, Tensor]
    type: int

    def _grid(self, layer: str) -> list[str]:
        scale = self.results[f"{layer}.scale"].numpy()
        grid = [self.editor.constant(layer, "scale", TensorProto.FLOAT, scale)]
        # ONNX Runtime's optimizer wrongly drops a Relu before a pair with an FP8 zero point.
        if self.type == TensorProto.INT8:
            zeros = np.zeros(scale.shape, np.int8)
            grid.append(self.editor.constant(layer, "zero_point", self.type, zeros))
        return grid

    def pair(self, name: str, use: Use) -> str:
        grid = self._grid(use.observed)
        wide = self.editor.cast(name, use.type, TensorProto.FLOAT)
        kind = {} if self.type == TensorProto.INT8 else {"output_dtype": self.type}
        codes = self.editor.node("QuantizeLinear", [wide, *grid], f"{name}_quantized", **kind)
        values = self.editor.node("DequantizeLinear", [codes, *grid], f"{name}_dequantized")
        return self.editor.cast(values, TensorProto.FLOAT, use.type)

    def weight(self, sent: Sent, weight: Weight) -> str:
        name = sent.layer
        codes = sent.arranged(self.results[f"{name}.codes"].data.reshape(sent.shape), weight.order)
        inputs = [self.editor.constant(name, "quantized", self.type, codes), *self._grid(name)]
        per_channel = weight.axes is not None and self.results[f"{name}.scale"].shape != ()
        axis = {"axis": weight.order.index(sent.order[0])} if per_channel else {}
        values = self.editor.node("DequantizeLinear", inputs, f"{name}_dequantized", **axis)
        return self.editor.cast(values, TensorProto.FLOAT, weight.tensor.data_type)


def _uses(job: Job, target: str, format: str, residuals: str) -> list[Use]:
    uses = list(layer_inputs(job.graph, job.layers))
    if target != "onnx" and residuals != "none":
        uses += residual_inputs(job.graph, job.layers, job.excluded, residuals)
    if target == "onnx" and format == "int8":
        outputs = conv_outputs(job.graph, job.layers)
        uses += (use for use in outputs if use.node.output[0] not in job.excluded)
    return list({(use.node.output[0], use.index): use for use in uses}.values())


def quantize(
    service: Session | Client,
    model: Source,
    output: PathLike,
    *,
    format: Literal["int8", "fp8"] = "int8",
    target: Literal["tensorrt", "tensorrt_rtx", "onnx"] = "tensorrt",
    range: Literal["max", "percentile", "mse", "entropy"] = "mse",
    percentile: float | None = None,
    activations: bool = True,
    residuals: Literal["auto", "both", "skip", "none"] = "auto",
    exclude: Sequence[str] = (),
    external_data: bool = False,
    **options: Unpack[RunOptions],
) -> Report:
    """Writes the model with its Conv, Gemm and MatMul nodes quantized, leaving it as it is.

    Activations get their scales by `range` from the session that `calibrate` filled. Without
    `activations`, only weights are quantized, and a client will do. `residuals` says which inputs
    of residual Adds the TensorRT targets quantize. The report's layers are named after tensors.
    """
    check_choice("format", format, list(_FORMATS))
    check_choice("target", target, ["tensorrt", "tensorrt_rtx", "onnx"])
    check_choice("range", range, ["max", "percentile", "mse", "entropy"])
    check_choice("residuals", residuals, ["auto", "both", "skip", "none"])
    if percentile is not None and range != "percentile":
        raise InvalidInputError(
            f'percentile is {percentile}, but range is "{range}"; set range="percentile"'
        )
    if activations and not isinstance(service, Session):
        raise InvalidInputError(
            "activations need statistics; give the session that quantd.onnx.calibrate filled, or "
            "set activations=False"
        )
    if activations and (target, format) == ("tensorrt_rtx", "int8"):
        raise InvalidInputError(
            'TensorRT-RTX has no INT8 activations; set format="fp8", or activations=False'
        )

    job = Job(model, output, _FORMATS[format].opset, exclude)
    uses = _uses(job, target, format, residuals) if activations else []
    tensors: dict[str, Any] = {f"{use.observed}.input": np.zeros(0, np.float32) for use in uses}
    has_channel_scales = format == "int8" or target == "onnx"
    weighted = []
    for layer in job.layers:
        if (weight := layer.weight) is None:
            continue
        per_channel = has_channel_scales and weight.axes is not None
        if has_channel_scales and not per_channel:
            note = "one scale in all, since it is the first operand or not a matrix"
            job.notes.add(note, weight.tensor.name)
        sent = job.weights.add(weight, per_channel=per_channel)
        shape = sent.shape if per_channel else (math.prod(sent.shape),)
        tensors[f"{sent.layer}.weight"] = sent.lazy(job.model, shape)
        weighted.append((layer.node, weight, sent))
    if not tensors:
        raise nothing_to_quantize(job.notes)

    qdq = {"target": target, "exponent_bits": _FORMATS[format].exponent_bits}
    ranges = {"range": range} | ({} if percentile is None else {"percentile": percentile})
    rules: list[dict[str, Any]] = [
        {"min_rank": 2, "method": {"qdq": {**qdq, "codes": True, "axis": 0}}},
        {"min_rank": 1, "method": {"qdq": {**qdq, "codes": True}}},
        {"method": {"qdq": {**qdq, **ranges}}},
    ]
    nodes = _Nodes(job.editor, job.run(service, tensors, rules, options), _FORMATS[format].type)
    for use in uses:
        name = use.node.input[use.index]
        job.editor.replace(use.node, use.index, name, partial(nodes.pair, name, use))
    for node, weight, sent in weighted:
        key = (sent.layer, weight.order)
        job.editor.replace(node, weight.index, key, partial(nodes.weight, sent, weight))
    return job.save(external_data)
