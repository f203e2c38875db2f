"""Which activations get a QuantizeLinear and DequantizeLinear pair."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from onnx import NodeProto

from quantd.onnx._graph import Graph, is_op
from quantd.onnx._layers import Layer

# What may stand between a layer and the Add that ends its branch, given one variable input.
_EPILOGUE = (
    *("Add", "Mul", "Div", "BatchNormalization", "Relu", "Clip", "LeakyRelu"),
    *("Dropout", "Identity", "Reshape", "Transpose"),
)


@dataclass(frozen=True)
class Use:
    """An input of a node that is to read its tensor through a pair."""

    node: NodeProto
    index: int
    type: int
    observed: str  # The tensor whose range gives the scale.

    @property
    def place(self) -> tuple[str, int]:
        return self.node.output[0], self.index


def layer_inputs(graph: Graph, layers: list[Layer]) -> Iterator[Use]:
    for layer in layers:
        for index, name in enumerate(layer.node.input[:2]):
            if name not in graph.constants:
                yield Use(layer.node, index, layer.type, name)


def softmax_products(graph: Graph, layers: list[Layer]) -> set[str]:
    """By their first outputs. Most of attention's probabilities are below half a step of INT8."""

    @functools.cache
    def is_softmax(name: str) -> bool:
        if (node := graph.producer.get(name)) is None:
            return False
        if is_op(node, "Cast", "Dropout", "Identity", "Reshape", "Transpose"):
            return is_softmax(node.input[0])
        if is_op(node, "Mul", "Where"):  # A mask, or zeros for the rows that have no keys.
            return any(map(is_softmax, node.input[-2:]))
        return is_op(node, "Softmax")

    products = (layer.node for layer in layers if layer.weight is None)
    return {node.output[0] for node in products if any(map(is_softmax, node.input[:2]))}


def conv_outputs(graph: Graph, layers: list[Layer]) -> Iterator[Use]:
    """ONNX Runtime has an integer convolution only with a quantized result."""
    for layer in layers:
        name = layer.node.output[0]
        if layer.node.op_type != "Conv" or name in graph.outputs:
            continue
        readers, observed = graph.consumers[name], name
        if len(readers) == 1 and is_op(readers[0], "Relu", "Clip") and readers[0].input[0] == name:
            observed = readers[0].output[0]  # No codes are spent on what it cuts off.
        for node in readers:
            yield from (
                Use(node, index, layer.type, observed)
                for index, source in enumerate(node.input)
                if source == name
            )


def _branch(graph: Graph, weighted: dict[str, Layer], name: str) -> Layer | None:
    """The layer with a weight whose result this is, after its bias, norm or activation."""
    while name not in weighted:
        node = graph.producer.get(name)
        if node is None or not is_op(node, *_EPILOGUE):
            return None
        # A Reshape's second input is a shape, however it was computed.
        variables = node.input[:1] if node.op_type == "Reshape" else graph.variables(node)
        if len(variables) != 1:
            return None
        name = variables[0]
    return weighted[name]


def residual_inputs(
    graph: Graph, layers: list[Layer], excluded: set[str], which: str
) -> Iterator[Use]:
    """The skip connections, and for "both", the branches that they are added to.

    "auto" takes a branch only from a convolution. A transformer's hold outliers that one scale
    cannot cover.

    An Add is residual if it joins a layer's result to a tensor that went into it, or to another
    layer's. That leaves out biases, embeddings and attention masks.
    """
    weighted = {layer.node.output[0]: layer for layer in layers if layer.weight}
    for node in graph.nodes:
        if not is_op(node, "Add") or node.output[0] in excluded or len(graph.variables(node)) != 2:
            continue
        skip, main = sorted((0, 1), key=lambda index: graph.depth[node.input[index]])
        layer = _branch(graph, weighted, node.input[main])
        if layer is None:
            continue
        projected = _branch(graph, weighted, node.input[skip]) not in (None, layer)
        if projected or graph.depends_on(layer.node.output[0], node.input[skip]):
            both = which == "both" or (which == "auto" and layer.node.op_type.startswith("Conv"))
            for index in (0, 1) if both else (skip,):
                yield Use(node, index, layer.type, node.input[index])
