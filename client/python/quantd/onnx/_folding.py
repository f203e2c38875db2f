"""The constants that can divide an activation's channels, in place of a node that would."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx import NodeProto, TensorProto

from quantd.onnx._graph import Graph, attribute, is_op

_HOMOGENEOUS = ("Relu", "LeakyRelu", "Identity")  # f(x / s) = f(x) / s for a positive s.


@dataclass(frozen=True)
class Fold:
    """An initializer whose entries along `axis` are each divided by a factor to this power."""

    tensor: TensorProto
    axis: int
    power: int = 1


def _constant(graph: Graph, node: NodeProto, index: int, axis: int, width: int) -> list[Fold]:
    stored = graph.stored(node.input[index])
    if stored is None or not graph.is_private(node, index) or not stored[1]:
        return []
    tensor, order = stored
    # A scalar is not made a vector: runtimes fuse patterns such as GELU by their constants.
    return [Fold(tensor, order[axis])] if tensor.dims[order[axis]] == width else []


def _operand(graph: Graph, node: NodeProto, index: int, width: int) -> list[Fold]:
    name = node.input[index]
    if name in graph.constants:
        return _constant(graph, node, index, -1, width)
    return find_folds(graph, name, width) if graph.is_private(node, index) else []


def _all_of(*parts: list[Fold]) -> list[Fold]:
    return [fold for part in parts for fold in part] if all(parts) else []


def find_folds(graph: Graph, name: str, width: int) -> list[Fold]:
    """For the last axis of a tensor. Empty if the graph does not allow it."""
    node = graph.producer.get(name)
    if node is None or name != node.output[0]:
        return []

    def operand(index: int) -> list[Fold]:
        return _operand(graph, node, index, width)

    def constants(first: int, axis: int = -1) -> list[list[Fold]]:
        """The input at `first`, and the bias after it if there is one."""
        given = [index for index in range(first, len(node.input)) if node.input[index]]
        return [_constant(graph, node, i, axis if i == first else -1, width) for i in given]

    if is_op(node, *_HOMOGENEOUS):
        return operand(0)
    if is_op(node, "Mul"):
        first, second = sorted((0, 1), key=lambda index: node.input[index] not in graph.constants)
        return operand(first) or operand(second)
    if is_op(node, "Div"):
        divisor = _constant(graph, node, 1, -1, width)
        return [Fold(fold.tensor, fold.axis, -1) for fold in divisor] or operand(0)
    # With two variables it may be a residual, whose own pairs have their scales already.
    if is_op(node, "Add", "Sub") and len(graph.variables(node)) == 1:
        return _all_of(operand(0), operand(1))
    if is_op(node, "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"):
        folds = _all_of(*constants(1))
        return folds if all(math.prod(fold.tensor.dims) == width for fold in folds) else []
    if is_op(node, "MatMul", "Gemm"):
        folds = _all_of(*constants(1, 0 if attribute(node, "transB", 0) else -1))
        return folds if folds and len(folds[0].tensor.dims) > 1 else []
    return []
