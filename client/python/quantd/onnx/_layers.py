"""The convolutions and products that can be quantized, and why the others cannot."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from onnx import NodeProto, TensorProto

from quantd._errors import InvalidInputError
from quantd.onnx._graph import Graph, attribute, is_op, label, nested_nodes

OP_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)
_QUANTIZED_OP = re.compile(
    r".*(QuantizeLinear|Integer|IntegerToFloat|NBits|Bnb4)|(QLinear|DynamicQuantize).*|QGemm"
)


@dataclass(frozen=True)
class Weight:
    """A constant operand. Its axes are counted as the node sees them."""

    index: int  # Among the node's inputs.
    tensor: TensorProto
    order: tuple[int, ...]  # The node sees `tensor` transposed by this.
    axes: tuple[int, int] | None  # Of output and input channels, if it has such.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims[axis] for axis in self.order)


@dataclass(frozen=True)
class Layer:
    node: NodeProto
    type: int  # Of its operands.
    weight: Weight | None  # None for a product of two activations.


def reads_last_axis(layer: Layer) -> bool:
    """Whether it multiplies the last axis of its first operand by a constant matrix."""
    has_channels = layer.weight is not None and layer.weight.axes is not None
    is_product = layer.node.op_type in ("Gemm", "MatMul")
    return has_channels and is_product and not attribute(layer.node, "transA", 0)


def channels_of(tensor: str) -> str:
    """The session's name for the statistics of each of its channels. Its own has a histogram."""
    return f"{tensor}/channels"


class Notes:
    """What the report is to warn of, with the names that each note applies to."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, note: str, name: str) -> None:
        self._names[note][f'"{name}"'] = None

    def lines(self) -> list[str]:
        return [f"{note}: {', '.join(names)}" for note, names in self._names.items()]


def excluded_nodes(graph: Graph, exclude: Sequence[str]) -> set[str]:
    """The first outputs of the nodes that the expressions match. Each must match some."""
    names = {}
    for node in graph.nodes:
        if is_op(node, *OP_TYPES, "Add"):
            stored = filter(None, map(graph.stored, node.input[:2]))
            weights = [tensor.name for tensor, _ in stored]
            names[node.output[0]] = [label(node), node.output[0], node.op_type, *weights]
    excluded: set[str] = set()
    for text in [exclude] if isinstance(exclude, str) else exclude:
        found = {output for output, own in names.items() if text in own}
        try:
            found = found or {
                output for output, own in names.items() if any(re.fullmatch(text, x) for x in own)
            }
        except re.error as error:
            raise InvalidInputError(
                f'exclude has "{text}", which is not a regular expression ({error}); write .* for '
                "any text"
            ) from None
        if not found:
            examples = ", ".join(f'"{own[0]}"' for own in list(names.values())[:3])
            raise InvalidInputError(
                f'exclude has "{text}", which matches no Conv, Gemm, MatMul or Add; it must match '
                f"the whole of a node's name (such as {examples}), type, output or weight"
            )
        excluded |= found
    return excluded


def _channel_axes(node: NodeProto, index: int, rank: int) -> tuple[int, int] | None:
    if node.op_type == "Conv":
        return (0, 1) if index == 1 else None
    if (
        node.op_type == "ConvTranspose"
    ):  # With groups, each index of axis 1 serves one channel of each.
        return (1, 0) if index == 1 else None
    if index == 0 or rank != 2:
        return None  # Runtimes have integer kernels for no other scales per channel.
    return (0, 1) if attribute(node, "transB", 0) else (1, 0)


def _layer(graph: Graph, node: NodeProto, usual_type: int) -> Layer | str:
    """The layer, or why there is none."""
    constant = [index for index in (0, 1) if node.input[index] in graph.constants]
    if len(constant) == 2:
        return "both operands are constant (fold the model's constants first)"
    known = [graph.types[name] for name in (*node.input[:2], *node.output) if name in graph.types]
    kind = known[0] if known else usual_type
    if kind not in FLOAT_TYPES:
        return f"the type is {TensorProto.DataType.Name(kind)}, not FLOAT or FLOAT16"
    if not constant:
        return Layer(node, kind, None)
    stored = graph.stored(node.input[constant[0]])
    if stored is None:
        return "the weight is computed (fold the model's constants first)"
    tensor, order = stored
    if 0 in tensor.dims:
        return "the weight is empty"
    axes = _channel_axes(node, constant[0], len(order))
    return Layer(node, kind, Weight(constant[0], tensor, order, axes))


def find_layers(graph: Graph, excluded: set[str], notes: Notes) -> list[Layer]:
    """Raises if the model is quantized already, or has nothing to quantize."""
    # Shape inference stops at operators of other domains. Past them, the weights' type is assumed.
    stored = {t.data_type for t in graph.initializers.values() if len(t.dims) > 1}
    floats = stored.intersection(FLOAT_TYPES)
    usual_type = floats.pop() if len(floats) == 1 else TensorProto.UNDEFINED
    layers = []
    for node in graph.nodes:
        for each in (node, *nested_nodes(node)):
            if _QUANTIZED_OP.fullmatch(each.op_type):
                raise InvalidInputError(
                    f'the model is quantized already (node "{label(each)}" is a {each.op_type}); '
                    "start from the float model"
                )
            if each is not node and is_op(each, *OP_TYPES):
                notes.add("left in float, since subgraphs are not quantized", label(each))
        if is_op(node, *OP_TYPES) and node.output[0] not in excluded:
            layer = _layer(graph, node, usual_type)
            if isinstance(layer, str):
                notes.add(f"left in float, since {layer}", label(node))
            else:
                layers.append(layer)
    if not layers:
        raise nothing_to_quantize(notes)
    return layers


def nothing_to_quantize(notes: Notes) -> InvalidInputError:
    reasons = "; ".join(notes.lines()) or "check the model, and `exclude`"
    return InvalidInputError(f"the model has no Conv, Gemm or MatMul to quantize; {reasons}")
