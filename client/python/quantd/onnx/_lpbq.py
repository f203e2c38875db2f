"""4-bit weights in blocks whose scales are multiples of their channel's."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import numpy.typing as npt
from onnx import TensorProto, helper

from quantd import _encodings
from quantd._client import Client, Session
from quantd._errors import InvalidInputError
from quantd._files import PathLike, check_output, staged
from quantd._report import Report
from quantd._tensors import Tensor
from quantd.onnx._edit import Editor
from quantd.onnx._job import Job, RunOptions, check_choice
from quantd.onnx._layers import Weight, reads_last_axis
from quantd.onnx._model import Source
from quantd.onnx._nbits import GROUP_SIZES, Blocks, put_matmul_nbits
from quantd.onnx._weights import Sent

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OPSET = 21


@dataclass(frozen=True)
class _Lpbq:
    """One weight, with its output channels first, and each array of its rank."""

    sent: Sent
    group_size: int
    codes: npt.NDArray[np.int8]
    multipliers: npt.NDArray[np.uint8]
    channel_scales: npt.NDArray[np.float32]

    @property
    def scales(self) -> npt.NDArray[np.float32]:
        return self.multipliers.astype(np.float32) * self.channel_scales

    def encoding(self) -> _encodings.Scales:
        """In the initializer's layout."""
        sent, stored = self.sent, range(self.codes.ndim)
        arrays = (sent.arranged(each, stored) for each in (self.multipliers, self.channel_scales))
        return _encodings.Scales(
            sent.tensor.name, next(arrays), next(arrays), sent.order[1], self.group_size
        )

    def by_position(self, blocks: npt.NDArray[Any], weight: Weight) -> npt.NDArray[Any]:
        """A block covers the whole kernel, but ONNX wants a scale for each position in it."""
        spread = np.broadcast_to(blocks, (*blocks.shape[:2], *self.codes.shape[2:]))
        return self.sent.arranged(spread, weight.order)

    def dequantize(self, editor: Editor, weight: Weight, scales: str) -> str:
        name, codes = self.sent.layer, self.sent.arranged(self.codes, weight.order)
        inputs = [editor.constant(name, "quantized", TensorProto.INT4, codes), scales]
        blocks = {"axis": weight.order.index(self.sent.order[1]), "block_size": self.group_size}
        return editor.node("DequantizeLinear", inputs, f"{name}_dequantized", **blocks)


def _chained(editor: Editor, lpbq: _Lpbq, weight: Weight) -> str:
    """Two levels of scales, as Qualcomm's tools read them."""
    name = lpbq.sent.layer
    multipliers = lpbq.by_position(lpbq.multipliers, weight)
    levels = [
        editor.constant(name, "block_scales", TensorProto.UINT8, multipliers),
        editor.constant(name, "channel_scales", TensorProto.FLOAT, lpbq.channel_scales.reshape(-1)),
    ]
    axis = weight.order.index(lpbq.sent.order[0])
    scales = editor.node("DequantizeLinear", levels, f"{name}_scale", axis=axis)
    values = lpbq.dequantize(editor, weight, scales)
    return editor.cast(values, TensorProto.FLOAT, weight.tensor.data_type)


def _blockwise(editor: Editor, lpbq: _Lpbq, weight: Weight) -> str:
    """One level, in the weight's type, since TensorRT takes no integer multipliers."""
    kind = weight.tensor.data_type
    scales = lpbq.by_position(lpbq.scales, weight).astype(helper.tensor_dtype_to_np_dtype(kind))
    return lpbq.dequantize(editor, weight, editor.constant(lpbq.sent.layer, "scale", kind, scales))


def _foldable(editor: Editor, lpbq: _Lpbq, weight: Weight) -> str:
    """Plain arithmetic. ONNX Runtime does that once, but a DequantizeLinear in every run."""
    name, sent = lpbq.sent.layer, lpbq.sent
    scales = lpbq.scales.reshape(sent.shape[0], -1, 1)
    blocks = lpbq.codes.reshape(*scales.shape[:2], -1)
    codes = editor.constant(name, "quantized", TensorProto.INT4, blocks)
    factors = [
        editor.cast(codes, TensorProto.INT4, TensorProto.FLOAT),
        editor.constant(name, "scales", TensorProto.FLOAT, scales),
    ]
    shape = editor.constant(name, "shape", TensorProto.INT64, np.array(sent.shape, np.int64))
    product = editor.node("Mul", factors, f"{name}_blocks")
    values = editor.node("Reshape", [product, shape], f"{name}_dequantized")
    if weight.order != sent.order:
        order = [sent.order.index(axis) for axis in weight.order]
        values = editor.node("Transpose", [values], f"{name}_transposed", perm=order)
    return editor.cast(values, TensorProto.FLOAT, weight.tensor.data_type)


_FORMS = {"qualcomm": _chained, "onnxruntime": _foldable, "tensorrt": _blockwise}


def _rounded_as_aimet(
    job: Job, results: dict[str, Tensor], sent: Sent, group_size: int, quant_min: int
) -> tuple[_Lpbq, bool]:
    """The service's scales, with AIMET's codes. Also whether `quant_min` clamped some of those.

    Encodings hold no codes, so their reader rounds the float weights again. It differs from the
    service only at ties, where both codes are as near, but a channel's largest weight is often one.
    """
    ones = [1] * (len(sent.shape) - 2)
    multipliers, channel_scales = (
        results[f"{sent.layer}.{role}"].numpy().reshape(sent.shape[0], -1, *ones)
        for role in ("block_scales", "channel_scales")
    )
    scales = (multipliers.astype(np.float32) * channel_scales).reshape(sent.shape[0], -1, 1)
    weight = job.model.array(sent.tensor).transpose(sent.order).reshape(*scales.shape[:2], -1)
    codes = _encodings.aimet_codes(weight, scales).reshape(sent.shape)
    lpbq = _Lpbq(sent, group_size, np.maximum(codes, quant_min), multipliers, channel_scales)
    return lpbq, bool(codes.min() < quant_min)


def _check_encodings(job: Job, path: PathLike, output: PathLike, weights: Sequence[Sent]) -> None:
    check_output(path, job.model.files)
    if os.path.realpath(path) in map(os.path.realpath, (output, f"{output}.data")):
        raise InvalidInputError(f'encodings and output are both "{path}"; rename one')
    for sent in weights:
        if sent.layer != sent.tensor.name:
            raise InvalidInputError(
                f'weight "{sent.tensor.name}" is read along two axes, but can have only one '
                "encoding; exclude one of its nodes"
            )


def quantize_lpbq(
    service: Client | Session,
    model: Source,
    output: PathLike,
    *,
    target: Literal["qualcomm", "onnxruntime", "tensorrt"] = "qualcomm",
    group_size: int = 32,
    quant_min: Literal[-8, -7] = -8,
    encodings: PathLike | None = None,
    encodings_version: _encodings.Version = "2.0.0",
    exclude: Sequence[str] = (),
    external_data: bool = False,
    **options: Unpack[RunOptions],
) -> Report:
    """Writes the model with INT4 weights, in the nodes that suit `target`.

    A block is `group_size` input channels of one output channel, with the whole of a kernel.
    `encodings` names a file for AIMET's JSON, which describes the float model's initializers.
    """
    if not isinstance(group_size, int) or group_size < 1:
        raise InvalidInputError(f"group_size is {group_size!r}; use a positive integer, such as 32")
    check_choice("target", target, list(_FORMS))
    check_choice("quant_min", quant_min, [-8, -7])
    check_choice("encodings_version", encodings_version, _encodings.VERSIONS)
    job = Job(model, output, _OPSET, exclude, options)
    chosen = job.weights_in_groups(group_size, "the weight is the first operand or not a matrix")
    unique = list({sent.layer: sent for _, _, sent in chosen}.values())
    if encodings is not None:
        _check_encodings(job, encodings, output, unique)

    tensors = {
        f"{sent.layer}.weight": sent.lazy(job.model, (*sent.shape[:2], math.prod(sent.shape[2:])))
        for sent in unique
    }
    per_block = {"block_shape": [1, group_size, -1], "quant_min": quant_min, "scale_bits": 4}
    results = job.run(service, tensors, [{"method": {"per_block": per_block}}])
    weights = {}
    for sent in unique:
        weights[sent.layer], clamped = _rounded_as_aimet(job, results, sent, group_size, quant_min)
        del results[f"{sent.layer}.weight"]
        if clamped and encodings is not None:
            note = "AIMET will use the code -8, which a quant_min of -7 leaves out"
            job.notes.add(note, sent.layer)

    def edit(editor: Editor, in_float: frozenset[str]) -> None:
        for layer, weight, sent in chosen:
            lpbq = weights[sent.layer]
            if layer.node.output[0] in in_float:
                continue
            if target == "onnxruntime" and reads_last_axis(layer) and group_size in GROUP_SIZES:
                codes = lpbq.codes.reshape(sent.shape[0], -1, group_size)
                put_matmul_nbits(editor, layer, Blocks(sent.layer, 4, codes, lpbq.scales), False)
            else:
                make = partial(_FORMS[target], editor, lpbq, weight)
                editor.replace(layer.node, weight.index, (sent.layer, weight.order), make)

    with ExitStack() as stack:

        def stage_encodings(editor: Editor) -> None:
            if encodings is not None:
                scales = [weights[name].encoding() for name in editor.bytes_by_layer]
                document = _encodings.document(scales, encodings_version)
                _encodings.dump(document, stack.enter_context(staged(encodings)))

        return job.save(edit, external_data, stage_encodings)
