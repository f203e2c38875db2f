"""Quantizing and dequantizing whole models, given as paths or as dicts of tensors."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from quantd import _native
from quantd._errors import InvalidInputError, QuantdError, warn
from quantd._files import PathLike
from quantd._options import Options, unit_list
from quantd._pickles import is_pickle, load_pickle, without_training_state
from quantd._progress import Progress, progress_bar
from quantd._report import Artifact, Report
from quantd._scheme import has_static_scale
from quantd._sessions import BaseSession
from quantd._tensors import (
    LazyTensor,
    Lent,
    SteadyTensor,
    Tensor,
    as_tensor,
    lend,
    type_code,
    wait_for_side_streams,
)

# The defaults of `connect`, in seconds.
CONNECT_TIMEOUT = 10
RETRY_FOR = 120


def native_model(source: Any, files: Sequence[str] = ()) -> _native.Model:
    """`files` are where a dict's tensors come from, which the output must not replace."""
    if isinstance(source, str | os.PathLike):
        if not is_pickle(path := os.fspath(source)):
            return _native.Model.open(path)
        source = load_pickle(path)
    model = _native.Model()
    model.files = list(files)
    if isinstance(source, Artifact):
        model.set_encodings([json.dumps(encoding) for encoding in source.encodings])
        source = source.tensors
    if not isinstance(source, Mapping):
        raise InvalidInputError(
            f"the model is a {type(source).__name__}; give a path, a dict of tensors or a module"
        )
    wait_for_side_streams()
    for name, value in without_training_state(source).items():
        lazy = value if isinstance(value, LazyTensor) else _deferred(name, value)

        def load(gpu: int | None, name: str = name, lazy: LazyTensor = lazy) -> Lent:
            return lend(lazy.load(), gpu, f'tensor "{name}"')

        model.add(
            name, type_code(lazy.dtype), list(lazy.shape), load, isinstance(lazy, SteadyTensor)
        )
    return model


def _deferred(name: str, array: Any) -> LazyTensor:
    # What is on a GPU stays there until its turn.
    if not getattr(array, "is_cuda", False):
        array = as_tensor(array, f'tensor "{name}"')
    return SteadyTensor(array.dtype, array.shape, lambda: array)


def _tensors_of(result: _native.Result) -> dict[str, Tensor]:
    return {
        name: Tensor(dtype, tuple(shape), data) for name, (dtype, shape, data) in result.tensors
    }


def matched_layers(tensors: Mapping[str, Any], options: Options) -> dict[str, int]:
    """Those that the recipe quantizes, each with a number that stands for its rule."""
    return native_model(tensors, options.source_files).matched_layers(options.to_native())


@dataclass(frozen=True)
class Call:
    """One that a run would make. Its messages are dicts, without the fields that are not set."""

    rule: dict[str, Any]
    consumers: list[dict[str, Any]]  # Those that it quantizes.
    needs_gram: bool

    @property
    def needs_calibration(self) -> bool:
        rule = self.rule
        is_static = has_static_scale(rule.get("activations", {}))
        return (
            self.needs_gram or is_static or "transforms" in rule or "smoothquant" in rule["method"]
        )


def calls_of(source: PathLike | Mapping[str, Any], options: Options) -> list[Call]:
    """Reads no weight, and asks no server."""
    calls = []
    for text, needs_gram in native_model(source, options.source_files).calls(options.to_native()):
        start = json.loads(text)
        consumers = [each for each in start["unit"]["consumers"] if not each.get("rescale_only")]
        calls.append(Call(start["rule"], consumers, needs_gram))
    return calls


@dataclass(frozen=True)
class Service:
    """Where a run goes: a connection, and the session whose statistics it reads, if any."""

    client: _native.Client
    session: BaseSession | None = None

    @classmethod
    def embedded(cls) -> Service:
        """A server in this process that keeps nothing on disk."""
        none = _native.Credentials(False, "", "", "", "", "", "", False)
        store = "sqlite::memory:"
        return cls(_native.Client(None, CONNECT_TIMEOUT, RETRY_FOR, store, None, None, none))

    @contextmanager
    def temporary_session(self) -> Iterator[BaseSession]:
        session = BaseSession(self.client.open_session("", None, None, None))
        try:
            yield session
        finally:
            with suppress(QuantdError):  # It expires anyway.
                session.delete()

    def units(self, options: Options) -> list[dict[str, Any]]:
        """Those that a run would use."""
        if options.units is not None:
            return unit_list(options.units)
        return [] if self.session is None else self.session.units()

    def quantize(self, source: PathLike | Mapping[str, Any], options: Options) -> Report:
        """Runs on a path, or on a dict of arrays and LazyTensors."""
        session = None if self.session is None else self.session._native
        with progress_bar("quantizing", options.progress) as bar:
            model = native_model(source, options.source_files)
            result = self.client.quantize(session, model, options.to_native(), bar, options.timeout)
        in_memory = options.output is None and not options.dry_run
        artifact = (
            Artifact(_tensors_of(result), json.loads(result.encodings)) if in_memory else None
        )
        report = Report(json.loads(result.report), artifact)
        report.data["warnings"] += options.notes
        of_calibration = report.data.get("calibration", {}).get("warnings", [])
        for warning in [] if options.quiet else report.data["warnings"] + of_calibration:
            warn(warning)
        return report

    def dequantize(
        self,
        source: PathLike | Artifact,
        output: PathLike | None = None,
        *,
        dtype: Any = None,
        progress: bool | Progress | None = None,
        timeout: float | None = None,
        concurrency: int | None = None,
    ) -> dict[str, Tensor]:
        target = None if output is None else os.fspath(output)
        code = None if dtype is None else type_code(dtype)
        with progress_bar("dequantizing", progress) as bar:
            model = native_model(source)
            result = self.client.dequantize(model, target, code, concurrency, bar, timeout)
        for warning in json.loads(result.report)["warnings"]:
            warn(warning)
        return _tensors_of(result)
