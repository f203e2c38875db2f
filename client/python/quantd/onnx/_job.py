"""What quantizing a model takes, whatever the method."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from quantd._client import Client, Session
from quantd._errors import InvalidInputError
from quantd._files import PathLike
from quantd._progress import Progress
from quantd._report import Report
from quantd._tensors import Tensor
from quantd.onnx._edit import Editor
from quantd.onnx._graph import Graph
from quantd.onnx._layers import FLOAT_TYPES, Notes, excluded_nodes, find_layers
from quantd.onnx._model import Model, Source
from quantd.onnx._weights import Weights


class RunOptions(TypedDict, total=False):
    """As for `Client.quantize`."""

    min_sqnr: float | None
    writer_wait: float
    allow_partial: bool
    progress: bool | Progress | None
    timeout: float | None


def check_choice(option: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InvalidInputError(f"{option} is {value!r}; use one of {list(choices)}")


class Job:
    """One model on its way from float to its output file: `run`, edit, then `save`."""

    def __init__(
        self, source: Source, output: PathLike, opset: int, exclude: Sequence[str]
    ) -> None:
        self.model = Model(source)
        self.model.check_output(output)
        self._output = output
        self._bytes_before = self.model.data_bytes()
        self.model.raise_opset(opset)
        self.graph = Graph(self.model.proto)
        self.notes = Notes()
        self.excluded = excluded_nodes(self.graph, exclude)
        self.layers = find_layers(self.graph, self.excluded, self.notes)
        self.weights = Weights()
        self.editor = Editor(self.model, self.graph)
        self._data: dict[str, Any] = {}

    def run(
        self,
        service: Client | Session,
        tensors: Mapping[str, Any],
        rules: list[dict[str, Any]],
        options: RunOptions,
    ) -> dict[str, Tensor]:
        """Has the service quantize the tensors. Rules tell them apart by their rank."""
        for name in options:
            check_choice("an option", name, list(RunOptions.__annotations__))
        recipe = {"rules": [{"match": "(?s).*", "optional": True, **rule} for rule in rules]}
        report = service.quantize(tensors, recipe, units=[], **options)
        assert report.artifact is not None
        self._data = report.data
        return report.artifact.tensors

    def save(self, external_data: bool) -> Report:
        """Writes the output. The report's sizes are of what that holds."""
        quantized = self.weights.initializers()
        self.editor.finish(self.notes)
        remaining = [t for t in self.model.proto.graph.initializer if t.name in self.graph.types]
        for tensor in remaining:
            if tensor.name in quantized:
                self.notes.add("also kept in float, for nodes that are not quantized", tensor.name)
        sizes = self.editor.bytes_by_layer
        data = self._data
        for layer in data["layers"]:
            layer["bytes_after"] = sizes[layer["name"]]
        data["totals"]["bytes_after"] = sum(sizes.values())
        data["model_bytes_before"] = self._bytes_before
        data["model_bytes_after"] = self.model.data_bytes()
        data["unquantized"] = [t.name for t in remaining if t.data_type in FLOAT_TYPES]
        data["warnings"] += self.notes.lines()
        for line in self.notes.lines():  # Before writing, since a warning may be made an error.
            warnings.warn(line, stacklevel=3)
        self.model.save(self._output, external_data)
        return Report(data)
