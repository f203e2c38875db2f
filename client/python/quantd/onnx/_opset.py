"""Raising a model's opset."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import onnx
import onnx.version_converter
from onnx import NodeProto, helper, numpy_helper

from quantd._errors import InvalidInputError
from quantd.onnx._graph import attribute, is_op, names_in
from quantd.onnx._model import DEFAULT_DOMAINS, Model, subgraphs

# From then on GroupNormalization has a gain for each channel, and not for each group.
_GAINS_BY_CHANNEL = 21


def _as_instance_norm(node: NodeProto, fresh: Callable[[], str]) -> Iterator[NodeProto]:
    """A GroupNormalization with a gain for each group, which ONNX's converter gets wrong."""
    x, gain, shift = node.input
    by_group, grouped, normal, shape = (fresh() for _ in range(4))
    sizes = np.array([0, attribute(node, "num_groups", 1), -1], np.int64)
    epsilon = attribute(node, "epsilon", 1e-5)
    yield helper.make_node("Constant", [], [by_group], value=numpy_helper.from_array(sizes))
    yield helper.make_node("Reshape", [x, by_group], [grouped])
    yield helper.make_node(
        "InstanceNormalization", [grouped, gain, shift], [normal], node.name, epsilon=epsilon
    )
    yield helper.make_node("Shape", [x], [shape])
    yield helper.make_node("Reshape", [normal, shape], node.output)


def _rewrite_group_norms(main: onnx.GraphProto) -> None:
    taken = names_in(main)
    unused = (name for i in itertools.count() if (name := f"group_norm_{i}") not in taken)
    # The innermost first, since a graph's nodes are replaced by copies.
    for graph in reversed([main, *(inner for node in main.node for inner in subgraphs(node))]):
        for index in reversed(range(len(graph.node))):
            if is_op(graph.node[index], "GroupNormalization"):
                nodes = list(_as_instance_norm(graph.node[index], unused.__next__))
                del graph.node[index]
                for node in reversed(nodes):
                    graph.node.insert(index, node)


def raise_opset(model: Model, least: int) -> None:
    imports = model.proto.opset_import
    opset = max((i.version for i in imports if i.domain in DEFAULT_DOMAINS), default=0)
    if opset < _GAINS_BY_CHANNEL <= least:
        _rewrite_group_norms(model.proto.graph)
    if opset < least:
        try:
            model.proto = onnx.version_converter.convert_version(model.proto, least)
        except Exception as error:
            raise InvalidInputError(
                f"the model has opset {opset}, and ONNX cannot convert it to the {least} that "
                f"is needed ({error}); export it with opset {least} or later"
            ) from error
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", least)])
    model.proto.ir_version = max(model.proto.ir_version, needed)
