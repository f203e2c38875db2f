"""4-bit weights in blocks whose scales are multiples of their channel's."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from onnx import NodeProto, TensorProto

from quantd import _encodings
from quantd._client import Client, Session
from quantd._errors import InvalidInputError
from quantd._files import PathLike, check_output, staged
from quantd._report import Report
from quantd._tensors import Tensor
from quantd.onnx._edit import Editor
from quantd.onnx._graph import label
from quantd.onnx._job import Job, RunOptions, check_choice
from quantd.onnx._layers import Weight, nothing_to_quantize
from quantd.onnx._model import Source
from quantd.onnx._weights import Sent

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OPSET = 21


def _scales(results: dict[str, Tensor], sent: Sent, group_size: int) -> _encodings.Scales:
    """In the initializer's layout."""
    channels, ones = sent.shape[0], [1] * (len(sent.shape) - 2)
    blocks = results[f"{sent.layer}.block_scales"].numpy().reshape(channels, -1, *ones)
    floats = results[f"{sent.layer}.channel_scales"].numpy().reshape(channels, 1, *ones)
    stored = range(len(sent.shape))
    return _encodings.Scales(
        sent.tensor.name,
        sent.arranged(blocks, stored),
        sent.arranged(floats, stored),
        sent.order[1],
        group_size,
    )


def _dequantize(
    editor: Editor, results: dict[str, Tensor], sent: Sent, weight: Weight, group_size: int
) -> str:
    name, (channels, inputs, *kernel) = sent.layer, sent.shape
    output_axis, input_axis = (weight.order.index(axis) for axis in sent.order[:2])
    # A block covers the whole kernel, but ONNX wants a scale for each position in it.
    blocks = results[f"{name}.block_scales"].numpy().reshape(channels, -1, *[1] * len(kernel))
    blocks = np.broadcast_to(blocks, (channels, inputs // group_size, *kernel))
    floats = results[f"{name}.channel_scales"].numpy()
    codes = results[f"{name}.weight"].numpy().reshape(sent.shape)

    first = [
        editor.constant(
            name, "block_scales", TensorProto.UINT8, sent.arranged(blocks, weight.order)
        ),
        editor.constant(name, "channel_scales", TensorProto.FLOAT, floats),
    ]
    second = [
        editor.constant(name, "quantized", TensorProto.INT4, sent.arranged(codes, weight.order)),
        editor.node("DequantizeLinear", first, f"{name}_scale", axis=output_axis),
    ]
    values = editor.node(
        "DequantizeLinear", second, f"{name}_dequantized", axis=input_axis, block_size=group_size
    )
    return editor.cast(values, TensorProto.FLOAT, weight.tensor.data_type)


def _select(job: Job, group_size: int) -> list[tuple[NodeProto, Weight, Sent]]:
    chosen = []
    for layer in job.layers:
        if (weight := layer.weight) is None:
            continue
        if weight.axes is None:
            reason = "the weight is the first operand or not a matrix"
        elif (inputs := weight.shape[weight.axes[1]]) % group_size:
            reason = f"group_size {group_size} does not divide {inputs} input channels"
        else:
            chosen.append((layer.node, weight, job.weights.add(weight, per_channel=True)))
            continue
        job.notes.add(f"left in float, since {reason}", label(layer.node))
    if not chosen:
        raise nothing_to_quantize(job.notes)
    return chosen


def quantize_lpbq(
    service: Client | Session,
    model: Source,
    output: PathLike,
    *,
    group_size: int = 32,
    quant_min: Literal[-8, -7] = -8,
    encodings: PathLike | None = None,
    encodings_version: _encodings.Version = "2.0.0",
    exclude: Sequence[str] = (),
    external_data: bool = False,
    **options: Unpack[RunOptions],
) -> Report:
    """Writes the model with each weight behind two chained DequantizeLinear nodes.

    A block is `group_size` input channels of one output channel, with the whole of a kernel.
    `encodings` names a file for AIMET's JSON, which describes the float model's initializers.
    """
    if not isinstance(group_size, int) or group_size < 1:
        raise InvalidInputError(f"group_size is {group_size!r}; use a positive integer, such as 32")
    check_choice("quant_min", quant_min, [-8, -7])
    check_choice("encodings_version", encodings_version, _encodings.VERSIONS)
    job = Job(model, output, _OPSET, exclude)
    chosen = _select(job, group_size)
    unique = {sent.layer: sent for _, _, sent in chosen}.values()
    if encodings is not None:
        check_output(encodings, job.model.files)
        if os.path.realpath(encodings) in map(os.path.realpath, (output, f"{output}.data")):
            raise InvalidInputError(f'encodings and output are both "{encodings}"; rename one')
        for sent in unique:
            if sent.layer != sent.tensor.name:
                raise InvalidInputError(
                    f'weight "{sent.tensor.name}" is read along two axes, but can have only one '
                    "encoding; exclude one of its nodes"
                )

    tensors = {
        f"{sent.layer}.weight": sent.lazy(job.model, (*sent.shape[:2], math.prod(sent.shape[2:])))
        for sent in unique
    }
    per_block = {"block_shape": [1, group_size, -1], "quant_min": quant_min, "scale_bits": 4}
    rules: list[dict[str, Any]] = [{"method": {"per_block": per_block}}]
    results = job.run(service, tensors, rules, options)
    for node, weight, sent in chosen:
        make = partial(_dequantize, job.editor, results, sent, weight, group_size)
        job.editor.replace(node, weight.index, (sent.layer, weight.order), make)
    with ExitStack() as stack:
        if encodings is not None:
            scales = [_scales(results, sent, group_size) for sent in unique]
            document = _encodings.document(scales, encodings_version)
            _encodings.dump(document, stack.enter_context(staged(encodings)))
        return job.save(external_data)
