"""Questions about a model's main graph."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import NodeProto, TensorProto, helper

from quantd._errors import InvalidInputError
from quantd.onnx._model import DEFAULT_DOMAINS, subgraphs


def is_op(node: NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in DEFAULT_DOMAINS


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def label(node: NodeProto) -> str:
    return str(node.name or node.output[0])


def nested_nodes(node: NodeProto) -> Iterator[NodeProto]:
    for graph in subgraphs(node):
        yield from graph.node


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and every name that its subgraphs use."""
    names = [*node.input, *(name for inner in nested_nodes(node) for name in inner.input)]
    names += [output.name for graph in subgraphs(node) for output in graph.output]
    return [name for name in names if name]


def names_in(main: onnx.GraphProto) -> set[str]:
    """Of tensors and nodes, at any depth."""
    names: set[str] = set()
    for graph in (main, *(inner for node in main.node for inner in subgraphs(node))):
        for entries in (graph.input, graph.initializer, graph.value_info, graph.node):
            names.update(entry.name for entry in entries)
        names.update(name for node in graph.node for name in node.output)
    return names


def in_order(nodes: list[NodeProto]) -> list[NodeProto]:
    """Puts each node after those that it reads from. A list that is in order stays as it is."""
    place = {name: i for i, node in enumerate(nodes) for name in node.output}
    needs = {i: [place[x] for x in reads(node) if x in place] for i, node in enumerate(nodes)}
    if all(earlier < i for i in needs for earlier in needs[i]):
        return nodes
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise InvalidInputError(
            f'node "{label(nodes[error.args[1][0]])}" depends on itself; export the model again'
        ) from None


class Graph:
    """An index of the graph as it was when this was made."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.nodes = in_order(list(graph.node))
        self.initializers: dict[str, TensorProto] = {t.name: t for t in graph.initializer}
        self.inputs = {value.name for value in graph.input}
        self.outputs = {output.name for output in graph.output}
        self.producer: dict[str, NodeProto] = {}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        self.constants = set(self.initializers)  # With all that is computed from them alone.
        self.depth: dict[str, int] = defaultdict(int)  # The longest path from an input.
        for node in self.nodes:
            inputs = reads(node)
            for name in dict.fromkeys(inputs):
                self.consumers[name].append(node)
            if self.constants.issuperset(inputs) and not node.op_type.startswith("Random"):
                self.constants.update(node.output)
            for name in node.output:
                self.producer[name] = node
                self.depth[name] = 1 + max((self.depth[x] for x in inputs), default=0)
        self.types = {name: tensor.data_type for name, tensor in self.initializers.items()}
        inferred = onnx.shape_inference.infer_shapes(model).graph
        for value in (*inferred.input, *inferred.value_info, *inferred.output):
            if value.type.tensor_type.elem_type:
                self.types[value.name] = value.type.tensor_type.elem_type

    def variables(self, node: NodeProto) -> list[str]:
        """The inputs that depend on the model's."""
        return [name for name in node.input if name and name not in self.constants]

    def stored(self, name: str) -> tuple[TensorProto, tuple[int, ...]] | None:
        """The initializer behind Identity and Transpose nodes, and the order they give its axes."""
        path = []
        while name not in self.initializers:
            node = self.producer.get(name)
            if node is None or not is_op(node, "Identity", "Transpose"):
                return None
            path.append(node)
            name = node.input[0]
        order = tuple(range(len(self.initializers[name].dims)))
        for node in reversed(path):
            if node.op_type == "Transpose":
                perm = attribute(node, "perm", reversed(range(len(order))))
                order = tuple(order[axis] for axis in perm)
        return self.initializers[name], order

    def is_private(self, node: NodeProto, index: int, is_weight: bool = False) -> bool:
        """Whether a node's input is seen nowhere else, nor is the initializer behind it.

        A weight may be an input of the model too, which quantizing it will end.
        """
        name = node.input[index]
        while True:
            readers = self.consumers[name]
            is_an_end = (name in self.inputs and not is_weight) or name in self.outputs
            if is_an_end or len(readers) != 1 or reads(readers[0]).count(name) != 1:
                return False
            if name in self.initializers or name not in self.constants:
                return True
            if not is_op(self.producer[name], "Identity", "Transpose"):
                return False
            name = self.producer[name].input[0]

    def depends_on(self, name: str, earlier: str) -> bool:
        stack, seen = [name], {name}
        while stack:
            for source in self.producer[stack.pop()].input:
                if source == earlier:
                    return True
                if source not in seen and source and self.depth[source] > self.depth[earlier]:
                    seen.add(source)
                    stack.append(source)
        return False
