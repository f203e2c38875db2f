"""What a runtime demands of the scales of Q/DQ nodes, beyond covering their values."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import NodeProto, TensorProto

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


def _bias_name(graph: Graph, node: NodeProto) -> str:
    """Its own, or the one that a runtime will merge into a product. Empty if there is none."""
    if len(node.input) > 2 and node.input[2]:
        return str(node.input[2])
    readers = graph.consumers[node.output[0]] if is_op(node, "Gemm", "MatMul") else []
    while len(readers) == 1 and is_op(readers[0], "Identity", "Dropout"):
        readers = graph.consumers[readers[0].output[0]]
    if len(readers) != 1 or not is_op(readers[0], "Add", "Sum"):
        return ""
    return next((str(name) for name in readers[0].input if name in graph.constants), "")


def bias_of(model: Model, graph: Graph, layer: Layer) -> Floats | None:
    """Its magnitudes by channel, or a 0 if it has none. None if it is computed from constants."""
    name = _bias_name(graph, layer.node)
    if name not in graph.constants:
        return np.zeros(1, np.float32)
    while name in graph.producer and is_op(graph.producer[name], "Cast", "Identity"):
        name = graph.producer[name].input[0]
    if (stored := graph.stored(name)) is None:
        return None if name in layer.node.input else np.zeros(1, np.float32)
    values = np.atleast_1d(model.array(stored[0]).transpose(stored[1]))
    if values.size != values.shape[-1] or not values.size:  # Such as a mask, which stays float.
        return np.zeros(1, np.float32)
    return np.nan_to_num(np.abs(values.astype(np.float32)), posinf=0).reshape(-1)


def least_weight_scales(bias: Floats, input_scale: float, kind: int) -> Floats:
    """Integer kernels hold a bias as INT32, at the input's scale times the weight's. A channel with
    tiny weights, as a folded batch norm leaves, would get a scale at which its bias overflows.
    """
    of_bias = np.maximum(bias.astype(np.float64) / _MOST_BIAS_CODE[kind], _LEAST_BIAS_SCALE[kind])
    return np.asarray(np.where(bias > 0, of_bias / input_scale, 0), np.float32)
