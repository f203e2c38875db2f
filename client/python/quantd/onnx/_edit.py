"""Putting nodes into a model."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
from onnx import NodeProto, TensorProto, helper

from quantd.onnx._graph import Graph, names_in, reads
from quantd.onnx._layers import Notes
from quantd.onnx._model import DEFAULT_DOMAINS, Bytes, Model

T = TypeVar("T")


def _bytes_of(values: npt.NDArray[Any], kind: int) -> Bytes:
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if kind != TensorProto.INT4:
        return data
    packed = data[0::2] & np.uint8(15)
    packed[: data.size // 2] |= data[1::2] << 4
    return packed


class Editor:
    """Makes a changed copy of a model, in which nothing is in place until `finish`."""

    def __init__(self, model: Model, graph: Graph) -> None:
        self.model, self._graph = model.copy(), graph
        self._taken = names_in(model.proto.graph)
        self._made: dict[Hashable, Any] = {}
        self._new: dict[str, NodeProto] = {}  # By output.
        self._changed: dict[str, NodeProto] = {}  # Likewise, in place of the graph's own.
        self._replaced: set[str] = set()
        self.bytes_by_layer: Counter[str] = Counter()

    def _fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def constant(self, layer: str, role: str, kind: int, values: npt.NDArray[Any]) -> str:
        """Adds an initializer. INT4 values are given one to a byte."""
        name, data = self._fresh(f"{layer}_{role}"), _bytes_of(values, kind)
        self.bytes_by_layer[layer] += data.size
        self.model.add(name, kind, values.shape, lambda: data)
        return name

    def node(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        output = self._fresh(output)
        name = self._fresh(f"{output}/{op_type}")
        self._new[output] = helper.make_node(op_type, inputs, [output], name, **attributes)
        return output

    def cast(self, name: str, source: int, target: int) -> str:
        if source == target:
            return name
        suffix = TensorProto.DataType.Name(target).lower()
        return self.node("Cast", [name], f"{name}_{suffix}", to=target)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returned when it was first given this key."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def replace(self, node: NodeProto, index: int, key: Hashable, make: Callable[[], str]) -> str:
        """Sets a node's input to what `make` returns, `once` for each key."""
        name = self.once(key, make)
        self._replaced.add(node.input[index])
        self._changed.setdefault(node.output[0], copy.deepcopy(node)).input[index] = name
        return name

    def substitute(self, node: NodeProto, result: str) -> None:
        """Puts the new node that gives `result` in this one's place, with its output and name."""
        last = self._changed[node.output[0]] = self._new.pop(result)
        last.output[0], last.name = node.output[0], node.name or last.name
        self._replaced.update(node.input)

    def changed_nodes(self) -> set[str]:
        """By their first outputs."""
        return set(self._changed)

    def finish(self, notes: Notes) -> Model:
        """Puts each new node before its first reader, and drops the weights that were replaced."""
        ordered: list[NodeProto] = []

        def place(node: NodeProto) -> None:
            for name in node.input:
                if name in self._new:
                    place(self._new.pop(name))
            ordered.append(node)

        for node in self._graph.nodes:
            place(self._changed.get(node.output[0], node))

        read, dropped = set(self._graph.outputs), self._replaced & self._graph.constants
        kept: list[NodeProto] = []
        for node in reversed(ordered):
            if dropped.intersection(node.output) and read.isdisjoint(node.output):
                dropped.update(node.input)
            else:
                read.update(reads(node))
                kept.append(NodeProto.FromString(node.SerializeToString()))
        dropped -= read

        graph = self.model.proto.graph
        for value in graph.input:
            if value.name in dropped:
                notes.add("no longer inputs of the model, since they were quantized", value.name)
        del graph.node[:]
        graph.node.extend(reversed(kept))
        for entries in (graph.initializer, graph.input, graph.value_info):
            self.model.remove(entries, dropped)
        imports = self.model.proto.opset_import
        for domain in {node.domain for node in kept} - {
            *DEFAULT_DOMAINS,
            *(i.domain for i in imports),
        }:
            imports.add(domain=domain, version=1)
        return self.model
