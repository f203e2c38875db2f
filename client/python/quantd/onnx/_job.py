"""What quantizing a model takes, whatever the method."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict

from quantd import _native
from quantd._client import Client, Session
from quantd._errors import InvalidInputError, StateError, warn
from quantd._files import PathLike
from quantd._progress import Progress
from quantd._report import Report
from quantd._tensors import Tensor
from quantd.onnx._check import Check
from quantd.onnx._edit import Editor
from quantd.onnx._fewest import fewest_in_float
from quantd.onnx._graph import Graph, label
from quantd.onnx._layers import (
    FLOAT_TYPES,
    Layer,
    Notes,
    Weight,
    excluded_nodes,
    find_layers,
    nothing_to_quantize,
)
from quantd.onnx._model import Model, Source
from quantd.onnx._opset import raise_opset
from quantd.onnx._weights import Sent, Weights

# Quantizes all but the nodes whose first outputs it is given.
Edit = Callable[[Editor, frozenset[str]], None]

# In dB, of the model's output.
_POOR_SQNR = 15
_GOOD_SQNR = 35
_NOTABLE_LOSS = 3


@dataclass(frozen=True)
class Remedies:
    """What a method advises if its output is worse in a default session, or poor in any."""

    for_kernels: str = (
        "it rounds the activations to INT8 too, unless int8_products is False or, for Q/DQ nodes, "
        "its option session.qdq_matmulnbits_accuracy_level is 1"
    )
    for_loss: str = "set min_output_sqnr, or take more bits"


class RunOptions(TypedDict, total=False):
    """The first three are for the model's output. The others are as for `Client.quantize`."""

    check: bool
    batches: Iterable[Any] | None
    min_output_sqnr: float | None
    min_sqnr: float | None
    writer_wait: float
    allow_partial: bool
    progress: bool | Progress | None
    timeout: float | None


def check_choice(option: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InvalidInputError(f"{option} is {value!r}; use one of {list(choices)}")


def _threshold(option: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
        raise InvalidInputError(f"{option} is {value!r}; give a finite number of dB, such as 20")
    return None if value is None else float(value)


class Job:
    """One model on its way from float to its output file: `run`, and then `save`."""

    def __init__(
        self,
        source: Source,
        output: PathLike,
        opset: int,
        exclude: Sequence[str],
        options: RunOptions,
    ) -> None:
        for name in options:
            check_choice("an option", name, list(RunOptions.__annotations__))
        self._options: dict[str, Any] = dict(options)  # Those that are left are the service's.
        batches = self._options.pop("batches", None)
        self._min_sqnr, self._min_output_sqnr = (
            _threshold(name, self._options.pop(name, None))
            for name in ("min_sqnr", "min_output_sqnr")
        )
        if self._min_output_sqnr is not None and batches is None:
            raise InvalidInputError("min_output_sqnr needs data to measure on; give `batches`")
        self._is_checked = self._options.pop("check", True)
        if batches is not None and not self._is_checked:
            raise InvalidInputError("`batches` are for the check, which is off; leave one out")
        self.model = Model(source)
        self.model.check_output(output)
        self._output, self._exclude = output, exclude
        self._bytes_before = self.model.data_bytes()
        self._floats = {t.name for t in self.model.proto.graph.initializer}
        self._check = Check(self.model, output, batches)
        self._also_excluded: set[str] = set()
        self.notes = Notes()
        self.remedies = Remedies()
        self.weights = Weights()
        self.figures: dict[str, dict[str, Any]] = {}  # Each layer's report.
        self._data: dict[str, Any] = {}
        self.raise_opset(opset)

    def raise_opset(self, least: int) -> None:
        raise_opset(self.model, least)
        self.continue_with(self.model)

    def leave_in_float(self, outputs: set[str]) -> None:
        self._also_excluded |= outputs
        self.continue_with(self.model)

    def continue_with(self, model: Model) -> None:
        """Takes a model that computes the same. Earlier layers and nodes are then out of date."""
        self.model = model
        self.graph = Graph(model.proto)
        self.excluded = excluded_nodes(self.graph, self._exclude) | self._also_excluded
        self.layers = find_layers(self.graph, self.excluded, self.notes)

    def weights_in_groups(
        self, group_size: int, unsuitable: str, suits: Callable[[Layer], bool] = lambda _: True
    ) -> list[tuple[Layer, Weight, Sent]]:
        """Those whose input channels fall into such groups. Each other layer gets a note."""
        chosen = []
        for layer in self.layers:
            if (weight := layer.weight) is None:
                continue
            if weight.axes is None or not suits(layer):
                reason = unsuitable
            elif (inputs := weight.shape[weight.axes[1]]) % group_size:
                reason = f"group_size {group_size} does not divide {inputs} input channels"
            else:
                chosen.append((layer, weight, self.weights.add(weight, per_channel=True)))
                continue
            self.notes.add(f"left in float, since {reason}", label(layer.node))
        if not chosen:
            raise nothing_to_quantize(self.notes)
        return chosen

    def run(
        self, service: Client | Session, tensors: Mapping[str, Any], rules: list[dict[str, Any]]
    ) -> dict[str, Tensor]:
        """Has the service quantize the tensors."""
        if not tensors:
            return {}
        recipe = {"rules": [{"match": "(?s).*", "optional": True, **rule} for rule in rules]}
        report = service.quantize(tensors, recipe, units=[], **self._options)
        assert report.artifact is not None
        self.figures |= report.layers
        self._data = self._data or report.data
        return report.artifact.tensors

    def _edited(self, edit: Edit, in_float: frozenset[str]) -> Editor:
        editor = Editor(self.model, self.graph)
        edit(editor, in_float)
        return editor

    def _choose_floats(self, edit: Edit) -> frozenset[str]:
        def sqnr_with(in_float: frozenset[str]) -> float:
            sqnr = self._check.sqnr_of(self._edited(edit, in_float).finish(Notes()))
            if sqnr is None:
                raise InvalidInputError(
                    "min_output_sqnr needs an output that is a float tensor of a steady shape; "
                    "make one, such as the logits, an output of the model"
                )
            return sqnr

        if (least := self._min_output_sqnr) is None:
            return frozenset()
        changed = self._edited(edit, frozenset()).changed_nodes()
        layers = [layer.node.output[0] for layer in self.layers]
        return fewest_in_float([name for name in layers if name in changed], sqnr_with, least)

    def _report(self, editor: Editor, model: Model, in_float: frozenset[str]) -> dict[str, Any]:
        """Its sizes are of what the output holds."""
        sizes = editor.bytes_by_layer
        quantized = self.weights.initializers(sizes)
        stored = (t for t in model.proto.graph.initializer if t.data_type in FLOAT_TYPES)
        remaining = [tensor.name for tensor in stored if tensor.name in self._floats]
        for name in remaining:
            if name in quantized:
                self.notes.add("also kept in float, for nodes that are not quantized", name)
        for node in self.graph.nodes:
            if in_float.intersection(node.output):
                note = f"left in float, for the output to reach {self._min_output_sqnr:g} dB"
                self.notes.add(note, label(node))
        data = self._data | {
            "layers": [self.figures[name] | {"bytes_after": size} for name, size in sizes.items()],
            "model_bytes_before": self._bytes_before,
            "model_bytes_after": model.data_bytes(),
            "unquantized": remaining,
        }
        return dict(json.loads(_native.finished_report(json.dumps(data), self._min_sqnr)))

    def _findings(self, path: Path, sqnr: float) -> Iterator[str]:
        as_written = self._check.sqnr(path, Notes(), optimized=False) or 0
        if sqnr < min(as_written, _GOOD_SQNR) - _NOTABLE_LOSS:
            yield (
                f"the model's output has {sqnr:.1f} dB in a default session, but {as_written:.1f} "
                f"with ONNX Runtime's optimizer off; {self.remedies.for_kernels}"
            )
        elif sqnr < _POOR_SQNR and self._min_output_sqnr is None:
            yield f"the model's output has an SQNR of only {sqnr:.1f} dB; {self.remedies.for_loss}"

    def save(
        self, edit: Edit, external_data: bool, before_commit: Callable[[Editor], None] | None = None
    ) -> Report:
        """Writes the output, which appears only once ONNX Runtime has been tried on it."""
        in_float = self._choose_floats(edit)
        editor = self._edited(edit, in_float)
        model = editor.finish(self.notes)
        data = self._report(editor, model, in_float)

        def accept(path: Path) -> None:
            sqnr = self._check.sqnr(path, self.notes) if self._is_checked else None
            lines = self.notes.lines()
            if sqnr == -math.inf:
                raise StateError(
                    "the quantized model's output is not finite, or not 0 where the float model's "
                    "is, so nothing was written; set min_output_sqnr, or exclude some nodes"
                )
            if sqnr is not None and math.isfinite(sqnr):
                data["output_sqnr_db"] = sqnr
                lines += self._findings(path, sqnr)
            data["warnings"] += lines
            for line in lines:  # Before the commit, since a warning may be made an error.
                warn(line)
            if before_commit is not None:
                before_commit(editor)

        model.save(self._output, external_data, accept)
        return Report(data)
