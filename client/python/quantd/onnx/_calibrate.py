"""Observing a float model's activations in ONNX Runtime."""

from __future__ import annotations

import uuid
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy.typing as npt
from onnx import TensorProto

from quantd._client import Session
from quantd._errors import InvalidInputError, QuantdError
from quantd.onnx._graph import Graph
from quantd.onnx._layers import (
    FLOAT_TYPES,
    Notes,
    channels_of,
    excluded_nodes,
    find_layers,
    reads_last_axis,
)
from quantd.onnx._model import Model, Source, embed
from quantd.onnx._placement import conv_outputs, layer_inputs, residual_inputs
from quantd.onnx._runtime import check_batches, feed_of, input_names, run_batch, runtime
from quantd.onnx._weights import matrices_of

_NUMPY_TYPES = (*FLOAT_TYPES, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)


@dataclass(frozen=True)
class _Wanted:
    """What any target, with any further exclusions, may ask for."""

    tensors: list[str]
    # The inputs of products by a matrix, with the service's names for the weights that read them.
    weights: dict[str, list[str]]


def _wanted(graph: Graph, exclude: Sequence[str]) -> _Wanted:
    excluded = excluded_nodes(graph, exclude)
    layers = find_layers(graph, excluded, Notes())
    uses = (
        *layer_inputs(graph, layers),
        *conv_outputs(graph, layers),
        *residual_inputs(graph, layers, excluded, "both"),
    )
    names, weights = matrices_of(graph), defaultdict(list)
    for layer in layers:
        if layer.weight is not None and reads_last_axis(layer):
            weights[layer.node.input[0]].append(names.add(layer.weight, per_channel=True).layer)
    return _Wanted(list(dict.fromkeys(use.observed for use in uses)), dict(weights))


def _gram_names(weights: dict[str, list[str]]) -> dict[str, list[list[str]]]:
    """For each tensor, the weights that share a Gram matrix. One of several inputs has its own."""
    inputs = Counter(name for readers in weights.values() for name in readers)
    groups = {}
    for tensor, readers in weights.items():
        together = [name for name in readers if inputs[name] == 1]
        apart = [[name] for name in dict.fromkeys(readers) if inputs[name] > 1]
        groups[tensor] = [together, *apart] if together else apart
    return groups


class _Runner:
    """The model in ONNX Runtime, with the observed tensors as its outputs."""

    def __init__(
        self, source: Source, exclude: Sequence[str], providers: Sequence[Any], threads: int | None
    ) -> None:
        onnxruntime = runtime("calibrating")
        model = Model(source)
        graph = Graph(model.proto)
        self.wanted = _wanted(graph, exclude)
        self._names = self.wanted.tensors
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

    def run(self, batch: Any, number: int) -> Iterable[tuple[str, npt.NDArray[Any]]]:
        feed = feed_of(batch, number, input_names(self._session))
        return zip(self._names, run_batch(self._session, self._names, feed, number), strict=True)


def calibrate(
    session: Session,
    model: Source,
    batches: Iterable[Any],
    *,
    gram: bool = False,
    exclude: Sequence[str] = (),
    writer: str | None = None,
    tolerate_rejections: bool = False,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    threads: int | None = None,
) -> int:
    """Runs the float model on each batch, and adds its activations' histograms to the session.

    A batch is a dict of arrays by input name, or the array itself for a model with one input.
    One calibration serves every target, format and range. `gram` adds what `quantize_nbits` fits
    weights to. Returns the number of batches.
    """
    if not isinstance(session, Session):
        raise InvalidInputError(
            f"the session is a {type(session).__name__}; give what client.session() returns"
        )
    check_batches(batches)
    runner = _Runner(model, exclude, providers, threads)
    grams = _gram_names(runner.wanted.weights) if gram else {}
    name, count = writer or f"onnx-{uuid.uuid4().hex}", 0
    try:
        with session.writer(name, tolerate_rejections=tolerate_rejections) as opened:
            for batch in batches:
                for layer, values in runner.run(batch, count):
                    # As one channel, since shapes may differ between batches.
                    flat = values.reshape(1, values.size)
                    opened.observe(layer, flat, channel_axis=0, histogram=True)
                    if layer in runner.wanted.weights:
                        opened.observe(channels_of(layer), values, moments=True)
                    for first, *aliases in grams.get(layer, []):
                        opened.observe(first, values, role="gram", aliases=aliases)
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
