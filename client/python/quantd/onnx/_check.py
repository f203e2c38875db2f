"""Trying an output in a default session of ONNX Runtime, before it is committed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from quantd._errors import InvalidInputError, StateError
from quantd._files import PathLike, scratch_beside
from quantd.onnx._graph import is_op, nested_nodes
from quantd.onnx._layers import Notes
from quantd.onnx._model import Model
from quantd.onnx._runtime import (
    Feed,
    check_batches,
    default_session,
    feed_of,
    input_names,
    run_batch,
    runtime,
)

# Tried for the open axes of an input, but for its first.
_SIZES = (1, 64)
_MASKED = -9000  # Below it, in a float output.


class _Progress(IntEnum):
    NONE = 0
    LOADS = 1
    RUNS = 2


def _made_up_feeds(model: onnx.ModelProto) -> Iterator[Feed]:
    """Of ones. There are none where such input might never end."""
    nodes = [each for node in model.graph.node for each in (node, *nested_nodes(node))]
    stored = {tensor.name for tensor in model.graph.initializer}
    types = {v.name: v.type.tensor_type for v in model.graph.input if v.name not in stored}
    if any(is_op(node, "Loop") for node in nodes) or not all(t.elem_type for t in types.values()):
        return
    for size in _SIZES:
        yield {
            name: np.ones(
                [
                    axis.dim_value if axis.dim_value > 0 else size if index else 1
                    for index, axis in enumerate(kind.shape.dim)
                ],
                onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type),
            )
            for name, kind in types.items()
        }


def _try(path: Path, feeds: Iterable[Feed]) -> tuple[_Progress, object]:
    """How far the model gets with any of them, and why no further."""
    try:
        session = default_session(path)
    except Exception as error:
        return _Progress.NONE, error
    cause: object = None
    for feed in feeds:
        try:
            session.run(None, feed)
            return _Progress.RUNS, None
        except Exception as error:
            cause = error
    return _Progress.LOADS, cause


def _broken(cause: object) -> StateError:
    return StateError(
        f"ONNX Runtime runs the float model but not the quantized one ({cause}), so nothing was "
        "written; exclude the node that it names, export the model with opset 21, or for "
        "another runtime set check=False"
    )


def _is_float(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind == "f"


class Check:
    """Compares outputs with the float model on the caller's batches, or else just runs them."""

    def __init__(self, source: Model, output: PathLike, batches: Iterable[Any] | None) -> None:
        self._source, self._output = source.copy(), output
        self._feeds: list[Feed] = []
        self._expected: list[list[Any]] = []
        if batches is None:
            return
        check_batches(batches)
        runtime("comparing on batches")
        with self._source_file() as path:
            try:
                session = default_session(path)
            except Exception as error:
                raise InvalidInputError(
                    f"ONNX Runtime cannot load the float model ({error}); leave `batches` out"
                ) from error
            for number, batch in enumerate(batches):
                feed = feed_of(batch, number, input_names(session))
                # A loader may fill the same array again.
                self._feeds.append({name: values.copy() for name, values in feed.items()})
                self._expected.append(run_batch(session, None, feed, number))
        if not self._feeds:
            raise InvalidInputError("there were no batches; give at least one")

    @contextmanager
    def _file_of(self, model: Model) -> Iterator[Path]:
        with scratch_beside(self._output) as folder:
            model.write(folder / "model.onnx", external_data=True)
            yield folder / "model.onnx"

    @contextmanager
    def _source_file(self) -> Iterator[Path]:
        if len(self._source.files) == 1:  # ONNX Runtime refuses external data behind some links.
            yield self._source.files[0]
        else:
            with self._file_of(self._source) as path:
                yield path

    def sqnr_of(self, model: Model) -> float | None:
        with self._file_of(model) as path:
            return self.sqnr(path, Notes())

    def sqnr(self, path: Path, notes: Notes, optimized: bool = True) -> float | None:
        """In dB, of the worst float output. None if there is nothing to compare."""
        if not self._feeds:
            self._check_that_it_runs(path, notes)
            return None
        try:
            session = default_session(path, optimized)
            results = [session.run(None, feed) for feed in self._feeds]
        except Exception as error:
            raise _broken(error) from error
        figures = []
        for index, output in enumerate(session.get_outputs()):
            pairs = [(a[index], b[index]) for a, b in zip(self._expected, results, strict=True)]
            if not all(_is_float(want) and want.shape == got.shape for want, got in pairs):
                notes.add(
                    "not compared, since it is no float tensor of a steady shape", output.name
                )
                continue
            signal = noise = 0.0
            for want, got in pairs:
                is_masked = (want < _MASKED) & np.isclose(got, want, rtol=1e-3)
                known = np.isfinite(want) & ~is_masked
                signal += np.square(want[known], dtype=np.float64).sum()
                noise += np.square(got[known].astype(np.float64) - want[known]).sum()
            if noise == 0:
                figures.append(math.inf)
            else:
                figures.append(10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf)
        return min(figures, default=None)

    def _check_that_it_runs(self, path: Path, notes: Notes) -> None:
        try:
            runtime("checking the output")
        except ModuleNotFoundError as error:
            notes.add(f"not checked, since {error}", str(self._output))
            return
        ours, cause = _try(path, _made_up_feeds(self._source.proto))
        if ours == _Progress.RUNS:
            return
        with self._source_file() as source:
            floats, their_cause = _try(source, _made_up_feeds(self._source.proto))
        if floats > ours:
            raise _broken(cause)
        if ours == _Progress.NONE:
            note = f"not checked, since ONNX Runtime cannot load the float model ({their_cause})"
        else:
            note = "loaded but not run, since made-up inputs do not suit it (give `batches`)"
        notes.add(note, str(self._output))
