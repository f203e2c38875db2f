"""INT8 and FP8 models with QuantizeLinear and DequantizeLinear nodes."""

from __future__ import annotations

import math
from collections import defaultdict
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
from quantd.onnx._job import Job, Remedies, RunOptions, check_choice
from quantd.onnx._layers import Layer, Weight, nothing_to_quantize
from quantd.onnx._model import Source
from quantd.onnx._pairs import Nodes, Scale
from quantd.onnx._placement import (
    Use,
    conv_outputs,
    layer_inputs,
    residual_inputs,
    softmax_products,
)
from quantd.onnx._scales import Floats, bias_of, least_weight_scales, storable
from quantd.onnx._smooth import smooth_inputs
from quantd.onnx._weights import Sent

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class _Format:
    type: int
    exponent_bits: int
    opset: int
    most_code: int


_FORMATS = {
    "int8": _Format(TensorProto.INT8, 0, 13, 127),
    "fp8": _Format(TensorProto.FLOAT8E4M3FN, 4, 21, 448),
}
# Without VNNI, x86 adds two products of a byte and a weight in 16 bits, and saturates.
_MOST_REDUCED_CODE = 63
_INT8_REMEDIES = Remedies(
    for_kernels="its INT8 kernels saturate on x86 without VNNI, so there set reduce_range=True",
    for_loss="set smooth=True, or min_output_sqnr",
)
_F16_SCALES = 19  # The first opset that has them.
_SLIGHT_SHARE = 0.01  # Of a weight's range: a channel within it matters little.


def _allow_f16_scales(job: Job) -> bool:
    if not any(layer.type == TensorProto.FLOAT16 for layer in job.layers):
        return True
    try:
        job.raise_opset(_F16_SCALES)
    except InvalidInputError:
        note = f"has F32 scales and Casts, since ONNX cannot convert it to opset {_F16_SCALES}"
        job.notes.add(note, job.model.proto.graph.name)
        return False
    return True


class _Run:
    """Activations come first, since smoothing and the weights' scales depend on theirs."""

    def __init__(self, job: Job, format: str, target: str, residuals: str | None) -> None:
        """Without `residuals`, no activation is quantized."""
        self._job, self._target, self._residuals = job, target, residuals
        self._format = _FORMATS[format]
        self._qdq = {"target": target, "exponent_bits": self._format.exponent_bits}
        self._has_f16_scales = _allow_f16_scales(job)
        self._scales: dict[str, Scale] = {}  # Of activations.
        self._scale_types: dict[str, int] = {}  # Of weights.
        self._with_outliers: set[str] = set()
        self._weights: list[tuple[Layer, Weight, Sent]] = []
        self._results: dict[str, Tensor] = {}
        # Chosen now, since smoothing may change which branch of an Add is the longer.
        self._residual_places: set[tuple[str, int]] = set()
        if residuals not in (None, "none") and target != "onnx":
            found = residual_inputs(job.graph, job.layers, job.excluded, str(residuals))
            self._residual_places = {use.place for use in found}

    def _scale(self, name: str, values: Floats, kind: int) -> Scale:
        kind = kind if self._has_f16_scales else TensorProto.FLOAT
        return Scale(storable(values, kind, name), kind)

    def _uses(self, in_float: frozenset[str]) -> list[Use]:
        if self._residuals is None:
            return []
        graph, excluded = self._job.graph, self._job.excluded
        layers = [layer for layer in self._job.layers if layer.node.output[0] not in in_float]
        uses = list(layer_inputs(graph, layers))
        spared = self._with_outliers if self._residuals == "auto" else set()
        for use in residual_inputs(graph, layers, excluded, "both"):
            if use.place in self._residual_places and use.observed not in spared:
                uses.append(use)
        if self._target == "onnx" and self._format.type == TensorProto.INT8:
            uses += (use for use in conv_outputs(graph, layers) if use.place[0] not in excluded)
        return list({use.place: use for use in uses}.values())

    def choose_ranges(self, service: Session | Client, ranges: dict[str, Any]) -> None:
        types = {use.observed: use.type for use in self._uses(frozenset())}
        empty = {f"{name}.input": np.zeros(0, np.float32) for name in types}
        results = self._job.run(service, empty, [{"method": {"qdq": self._qdq | ranges}}])
        for name, kind in types.items():
            self._scales[name] = self._scale(name, results[f"{name}.scale"].numpy(), kind)

    def smooth(self, session: Session, alpha: float | None) -> None:
        types = {use.observed: use.type for use in self._uses(frozenset())}
        for name, done in smooth_inputs(self._job, session, alpha).items():
            scale = np.array(done.amax / self._format.most_code)
            self._scales[done.tensor] = self._scale(name, scale, types[name])
            self._with_outliers.add(name)
            self._job.figures[done.tensor] = done.figures(self._job.figures[name])

    def _least_scales(self, layer: Layer, weight: Weight) -> Floats:
        none = np.zeros(1, np.float32)
        if self._residuals is None or self._format.type != TensorProto.INT8:
            return none
        if (bias := bias_of(self._job.model, self._job.graph, layer)) is None:
            note = "its bias is computed, and may overflow INT32 (fold the model's constants first)"
            self._job.notes.add(note, weight.tensor.name)
            return none
        scale = self._scales[layer.node.input[1 - weight.index]]
        if (
            scale.type != layer.type
        ):  # Behind a Cast, no runtime takes the layer for an integer one.
            return none
        return least_weight_scales(bias, float(scale.values), layer.type)

    def _amax(
        self, sent: Sent, channels: int, floors: list[Floats], reduced: bool
    ) -> Floats | None:
        """What gives the weight the scales that runtimes need. None if its own range does."""
        least = np.zeros(channels, np.float32)
        for floor in floors:
            least = np.maximum(least, floor if floor.size == channels else floor.max())
        kind = sent.tensor.data_type if self._has_f16_scales else TensorProto.FLOAT
        self._scale_types[sent.layer] = kind
        if kind == TensorProto.FLOAT and not reduced and not least.any():
            return None
        values = self._job.model.array(sent.tensor).transpose(sent.order)
        axes = tuple(range(channels > 1, values.ndim))
        most = np.float32(self._format.most_code)
        magnitudes = np.maximum(values.max(axes), -values.min(axes)).astype(np.float32).reshape(-1)
        own = magnitudes / (np.float32(_MOST_REDUCED_CODE) if reduced else most)
        if not np.isfinite(own).all():
            return None  # The service names the value.
        is_costly = ((least > 2 * own) & (own > _SLIGHT_SHARE * own.max())).any()
        if is_costly and kind == TensorProto.FLOAT16:
            note = "has F32 scales and a Cast, or ONNX Runtime would overflow its bias in F16"
            self._job.notes.add(note, sent.tensor.name)
            kind = self._scale_types[sent.layer] = TensorProto.FLOAT
            least[:] = 0
        elif is_costly:
            self._job.notes.add("has coarser scales, for its bias to fit INT32", sent.tensor.name)
        if kind == TensorProto.FLOAT and not reduced and (own >= least).all():
            return None
        return storable(np.maximum(own, least), kind, sent.layer) * most

    def quantize_weights(self, service: Session | Client, reduce_range: bool) -> None:
        job = self._job
        has_channel_scales = self._format.type == TensorProto.INT8 or self._target == "onnx"
        tensors: dict[str, Any] = {}
        floors = defaultdict(list)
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
            floors[sent.layer].append(self._least_scales(layer, weight))
            self._weights.append((layer, weight, sent))
        if not tensors and not self._scales:
            raise nothing_to_quantize(job.notes)
        for name, sent in {sent.layer: sent for _, _, sent in self._weights}.items():
            shape = tensors[f"{name}.weight"].shape
            amax = self._amax(sent, shape[0] if shape[1:] else 1, floors[name], reduce_range)
            if amax is not None:
                tensors[f"{name}.amax"] = amax
        rules: list[dict[str, Any]] = [
            {"min_rank": 2, "method": {"qdq": {**self._qdq, "codes": True, "axis": 0}}},
            {"method": {"qdq": {**self._qdq, "codes": True}}},
        ]
        self._results = job.run(service, tensors, rules)

    def edit(self, editor: Editor, in_float: frozenset[str], unsigned_weights: bool) -> None:
        nodes = Nodes(editor, self._format.type, unsigned_weights)
        for use in self._uses(in_float):
            name = use.node.input[use.index]
            make = partial(nodes.pair, name, use, self._scales[use.observed])
            editor.replace(use.node, use.index, name, make)
        for layer, weight, sent in self._weights:
            if layer.node.output[0] not in in_float:
                scales = self._results[f"{sent.layer}.scale"].numpy()
                scale = Scale(scales, self._scale_types[sent.layer])
                make = partial(
                    nodes.weight, sent, weight, self._results[f"{sent.layer}.codes"], scale
                )
                editor.replace(layer.node, weight.index, (sent.layer, weight.order), make)


def _alpha(smooth: bool | float) -> float | None:
    if isinstance(smooth, bool):
        return None
    if not isinstance(smooth, int | float) or not 0 <= smooth <= 1:
        raise InvalidInputError(f"smooth is {smooth!r}; give True, or an alpha from 0 to 1")
    return float(smooth)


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
    smooth: bool | float = False,
    attention: bool | None = None,
    reduce_range: bool = False,
    unsigned_weights: bool | None = None,
    exclude: Sequence[str] = (),
    external_data: bool = False,
    **options: Unpack[RunOptions],
) -> Report:
    """Writes the model with its convolutions and products quantized, leaving it as it is.

    Activations get their scales by `range` from the session that `calibrate` filled. Without
    `activations`, only weights are quantized, and a client will do. `residuals` says which inputs
    of residual Adds the TensorRT targets quantize. `smooth` is for SmoothQuant: True, or its alpha.
    `attention` is whether to quantize products of a Softmax's result: by default, unless smoothing.
    `reduce_range` gives INT8 weights 7 bits, for x86 without VNNI. For the target "onnx" they are
    otherwise `unsigned_weights`, which are right there too. The report's layers are named after
    tensors.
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

    alpha = _alpha(smooth)
    if smooth is not False and not (activations and format == "int8"):
        raise InvalidInputError("smoothing helps only INT8 activations; leave `smooth` out")
    if reduce_range and format != "int8":
        raise InvalidInputError("reduce_range is for INT8; leave it out")
    can_be_unsigned = (target, format) == ("onnx", "int8")
    if unsigned_weights and not can_be_unsigned:
        raise InvalidInputError('unsigned_weights are for INT8 and the target "onnx"; leave it out')
    if unsigned_weights is None:
        unsigned_weights = can_be_unsigned and activations and not reduce_range

    job = Job(model, output, _FORMATS[format].opset, exclude, options)
    if activations and format == "int8":
        job.remedies = _INT8_REMEDIES
    if attention is False or (attention is None and smooth is not False):
        job.leave_in_float(softmax_products(job.graph, job.layers))
    run = _Run(job, format, target, residuals if activations else None)
    run.choose_ranges(
        service, {"range": range} | ({} if percentile is None else {"percentile": percentile})
    )
    if smooth is not False and isinstance(service, Session):
        run.smooth(service, alpha)
    run.quantize_weights(service, reduce_range)
    return job.save(partial(run.edit, unsigned_weights=unsigned_weights), external_data)
