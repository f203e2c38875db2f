"""Observing a float model's activations in ONNX Runtime."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import TensorProto

from quantd._client import Session
from quantd._errors import InvalidInputError, QuantdError
from quantd._tensors import as_tensor
from quantd.onnx._graph import Graph
from quantd.onnx._layers import FLOAT_TYPES, Notes, excluded_nodes, find_layers
from quantd.onnx._model import Model, Source, embed
from quantd.onnx._placement import conv_outputs, layer_inputs, residual_inputs

_NUMPY_TYPES = (*FLOAT_TYPES, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)


def _tensors_to_observe(graph: Graph, exclude: Sequence[str]) -> list[str]:
    """What any target, with any further exclusions, may ask for."""
    excluded = excluded_nodes(graph, exclude)
    layers = find_layers(graph, excluded, Notes())
    uses = (
        *layer_inputs(graph, layers),
        *conv_outputs(graph, layers),
        *residual_inputs(graph, layers, excluded, "both"),
    )
    return list(dict.fromkeys(use.observed for use in uses))


class _Runner:
    """The model in ONNX Runtime, with the observed tensors as its outputs."""

    def __init__(
        self, source: Source, exclude: Sequence[str], providers: Sequence[Any], threads: int | None
    ) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise ModuleNotFoundError(
                "calibrating needs the package onnxruntime; run: pip install onnxruntime",
                name="onnxruntime",
            ) from error
        model = Model(source)
        graph = Graph(model.proto)
        self._names = _tensors_to_observe(graph, exclude)
        for name in self._names:
            if name not in graph.outputs:
                model.proto.graph.output.add(name=name)
        unread = {name for name in graph.initializers if not graph.consumers[name]} - graph.outputs
        inputs = {value.name for value in model.proto.graph.input}
        model.remove(model.proto.graph.input, inputs.intersection(graph.initializers))
        model.remove(model.proto.graph.initializer, unread)

        # Weights are handed over apart from the graph, which could not hold 2 GB of them.
        self._weights = {}  # They must outlive the session.
        for tensor in model.proto.graph.initializer:
            if tensor.name in model.detached and tensor.data_type in _NUMPY_TYPES:
                values = model.array(tensor)
                self._weights[tensor.name] = onnxruntime.OrtValue.ortvalue_from_numpy(values)
            elif tensor.name in model.detached:
                embed(tensor, model.detached[tensor.name]())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        # Spinning threads would take the cores from the observer.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self._weights:
            options.add_external_initializers(list(self._weights), list(self._weights.values()))
        try:
            data = model.proto.SerializeToString()
            self._session = onnxruntime.InferenceSession(data, options, list(providers))
        except Exception as error:
            raise InvalidInputError(
                f"ONNX Runtime cannot load the model ({error}); check it, and `providers`"
            ) from error
        self._inputs = [value.name for value in self._session.get_inputs()]

    def _feed(self, batch: Any, number: int) -> dict[str, npt.NDArray[Any]]:
        if not isinstance(batch, Mapping):
            if len(self._inputs) != 1:
                raise InvalidInputError(
                    f"batch {number} is a {type(batch).__name__}; give a dict of {self._inputs}"
                )
            batch = {self._inputs[0]: batch}
        if set(batch) != set(self._inputs):
            raise InvalidInputError(
                f"batch {number} has {list(batch)}; give the model's inputs, {self._inputs}"
            )
        return {
            name: value
            if isinstance(value, np.ndarray)
            else as_tensor(value, f'"{name}" of batch {number}').numpy()
            for name, value in batch.items()
        }

    def run(self, batch: Any, number: int) -> Iterable[tuple[str, npt.NDArray[Any]]]:
        feed = self._feed(batch, number)
        try:
            return zip(self._names, self._session.run(self._names, feed), strict=True)
        except Exception as error:
            raise InvalidInputError(
                f"ONNX Runtime cannot run batch {number} ({error}); check its types and shapes"
            ) from error


def calibrate(
    session: Session,
    model: Source,
    batches: Iterable[Any],
    *,
    exclude: Sequence[str] = (),
    writer: str | None = None,
    tolerate_rejections: bool = False,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    threads: int | None = None,
) -> int:
    """Runs the float model on each batch, and adds its activations' histograms to the session.

    A batch is a dict of arrays by input name, or the array itself for a model with one input.
    One calibration serves every target, format and range. Returns the number of batches.
    """
    if not isinstance(session, Session):
        raise InvalidInputError(
            f"the session is a {type(session).__name__}; give what client.session() returns"
        )
    if isinstance(batches, Mapping) or hasattr(batches, "shape"):
        raise InvalidInputError(
            f"batches is a {type(batches).__name__}, as one batch would be; put it in a list"
        )
    runner = _Runner(model, exclude, providers, threads)
    name, count = writer or f"onnx-{uuid.uuid4().hex}", 0
    try:
        with session.writer(name, tolerate_rejections=tolerate_rejections) as opened:
            for batch in batches:
                for layer, values in runner.run(batch, count):
                    # As one channel, since shapes may differ between batches.
                    flat = values.reshape(1, values.size)
                    opened.observe(layer, flat, channel_axis=0, histogram=True)
                count += 1
            if not count:
                raise InvalidInputError("there were no batches; give at least one")
    except BaseException:
        if writer is None:  # Nobody can resume it, and it would hold up quantizing.
            with suppress(QuantdError):
                session.abandon_writer(name)
                if count:
                    warnings.warn(
                        f'calibration was cut short, so writer "{name}" was abandoned; the '
                        f'batches that it had sent stay in session "{session.name}"',
                        stacklevel=2,
                    )
        raise
    return count
