"""What a runtime demands of the scales of Q/DQ nodes, beyond covering their values."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import TensorProto

from quantd._errors import InvalidInputError
from quantd.onnx._graph import Graph, is_op
from quantd.onnx._layers import Layer
from quantd.onnx._model import Model

Floats = npt.NDArray[np.float32]

# By the model's type. Half of INT32's range leaves room for the sum of the products. In an F16
# model ONNX Runtime computes the codes, and their scale, in F16.
_MOST_BIAS_CODE: dict[int, float] = {TensorProto.FLOAT: 2.0**30, TensorProto.FLOAT16: 2.0**15}
_LEAST_BIAS_SCALE: dict[int, float] = {TensorProto.FLOAT: 2.0**-126, TensorProto.FLOAT16: 2.0**-24}


def storable(scales: npt.NDArray[Any], kind: int, name: str) -> Floats:
    """The next scales that the type holds. They go up, so that nothing more is clipped."""
    if kind != TensorProto.FLOAT16:
        return np.asarray(scales, np.float32)
    if scales.max() > np.finfo(np.float16).max:
        raise InvalidInputError(
            f'"{name}" needs a scale of {scales.max():g}, beyond F16; exclude its node'
        )
    nearest = np.asarray(scales, np.float16)
    above = np.nextafter(nearest, np.float16(np.inf))
    return np.where(nearest < scales, above, nearest).astype(np.float32)


def _bias_name(graph: Graph, layer: Layer) -> str:
    """Its own, or the one that a runtime will merge into it."""
    node = layer.node
    if len(node.input) > 2 and node.input[2]:
        return str(node.input[2])
    for reader in graph.consumers[node.output[0]]:
        if is_op(reader, "Add") and len(graph.variables(reader)) == 1:
            return next(str(name) for name in reader.input if name in graph.constants)
    return ""


def least_weight_scales(model: Model, graph: Graph, layer: Layer, input_scale: float) -> Floats:
    """For each of the bias's channels, or one for all.

    Integer kernels hold a bias as INT32, at the input's scale times the weight's. A channel with
    tiny weights, as a folded batch norm leaves, would get a scale at which its bias overflows.
    """
    stored = graph.stored(_bias_name(graph, layer))
    if stored is None or 0 in stored[0].dims:
        return np.zeros(1, np.float32)
    bias = np.atleast_1d(np.abs(model.array(stored[0]).transpose(stored[1]), dtype=np.float32))
    most = np.nan_to_num(bias, posinf=0).reshape(-1, bias.shape[-1]).max(0)
    of_bias = np.maximum(most / _MOST_BIAS_CODE[layer.type], _LEAST_BIAS_SCALE[layer.type])
    return np.asarray(np.where(most > 0, of_bias / input_scale, 0), np.float32)
