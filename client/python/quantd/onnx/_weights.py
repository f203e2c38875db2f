"""Weights on their way to the service and back."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import TensorProto, helper

from quantd._tensors import LazyTensor
from quantd.onnx._graph import Graph
from quantd.onnx._layers import Notes, Weight, find_layers, reads_last_axis
from quantd.onnx._model import Model


@dataclass(frozen=True)
class Sent:
    """An initializer as the service sees it: with its output, then its input channels first."""

    layer: str
    tensor: TensorProto
    order: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims[axis] for axis in self.order)

    def lazy(self, model: Model, shape: tuple[int, ...]) -> LazyTensor:
        dtype = helper.tensor_dtype_to_np_dtype(self.tensor.data_type)
        return LazyTensor(
            dtype, shape, lambda: model.array(self.tensor).transpose(self.order).reshape(shape)
        )

    def arranged(self, values: npt.NDArray[Any], order: Iterable[int]) -> npt.NDArray[Any]:
        """Turns a result's axes into this order of the initializer's."""
        return np.transpose(values, [self.order.index(axis) for axis in order])


class Weights:
    """Has each initializer sent once for each axis that its readers take as their output's."""

    def __init__(self) -> None:
        self._sent: dict[tuple[str, tuple[int, ...] | None], Sent] = {}
        self._names: set[str] = set()

    def add(self, weight: Weight, *, per_channel: bool) -> Sent:
        name, order = weight.tensor.name, tuple(range(len(weight.order)))
        if per_channel and weight.axes is not None:
            order = (*(weight.order[axis] for axis in weight.axes), *weight.order[2:])
        key = (name, order if per_channel else None)
        if key not in self._sent:
            while name in self._names:
                name += "'"
            self._names.add(name)
            self._sent[key] = Sent(name, weight.tensor, order)
        return self._sent[key]

    def initializers(self, layers: Container[str]) -> set[str]:
        return {sent.tensor.name for sent in self._sent.values() if sent.layer in layers}


def matrices_of(graph: Graph) -> Weights:
    """With names that no option changes, since a session's Gram matrices go by them."""
    weights = Weights()
    for layer in find_layers(graph, set(), Notes()):
        if layer.weight is not None and reads_last_axis(layer):
            weights.add(layer.weight, per_channel=True)
    return weights
