"""Models in ONNX Runtime, and batches for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import numpy.typing as npt

from quantd._errors import InvalidInputError
from quantd._tensors import as_tensor

Feed = dict[str, npt.NDArray[Any]]

_FATAL_ONLY = 4  # A level of its log. Errors reach us as exceptions.


def runtime(purpose: str) -> ModuleType:
    try:
        import onnxruntime
    except ImportError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs the package onnxruntime; run: pip install onnxruntime",
            name="onnxruntime",
        ) from error
    module: ModuleType = onnxruntime
    return module


def default_session(path: Path, optimized: bool = True) -> Any:
    """As a user would load it. Unless `optimized`, it computes just what the nodes say."""
    module = runtime("checking a model")
    options = module.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimized:
        options.graph_optimization_level = module.GraphOptimizationLevel.ORT_DISABLE_ALL
    return module.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def input_names(session: Any) -> list[str]:
    return [value.name for value in session.get_inputs()]


def check_batches(batches: Iterable[Any]) -> None:
    if isinstance(batches, Mapping) or hasattr(batches, "shape"):
        raise InvalidInputError(
            f"batches is a {type(batches).__name__}, as one batch would be; put it in a list"
        )


def feed_of(batch: Any, number: int, inputs: Sequence[str]) -> Feed:
    if not isinstance(batch, Mapping):
        if len(inputs) != 1:
            raise InvalidInputError(
                f"batch {number} is a {type(batch).__name__}; give a dict of {inputs}"
            )
        batch = {inputs[0]: batch}
    if set(batch) != set(inputs):
        raise InvalidInputError(
            f"batch {number} has {list(batch)}; give the model's inputs, {inputs}"
        )
    return {
        name: value
        if isinstance(value, np.ndarray)
        else as_tensor(value, f'"{name}" of batch {number}').numpy()
        for name, value in batch.items()
    }


def run_batch(session: Any, names: Sequence[str] | None, feed: Feed, number: int) -> list[Any]:
    """Of the float model, so a failure is the batch's fault."""
    try:
        return list(session.run(names, feed))
    except Exception as error:
        raise InvalidInputError(
            f"ONNX Runtime cannot run batch {number} ({error}); check its types and shapes"
        ) from error
