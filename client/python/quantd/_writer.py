"""Batches on their way into a session."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from quantd import _native
from quantd._tensors import as_tensor

Role = Literal["input", "weight", "gram"]

# The arrays of Statistics, in the order that the native module has them.
ARRAYS = {
    "rows": np.int64,
    "min": np.float32,
    "max": np.float32,
    "sum": np.float64,
    "sum_squares": np.float64,
    "block_min": np.float32,
    "block_max": np.float32,
    "histogram": np.int64,
    "gram": np.float64,
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Statistics:
    """What was observed of a layer. The first five arrays have an entry for each channel.

    Channels with 0 `rows` were not seen, and their other entries mean nothing.
    """

    rows: npt.NDArray[np.int64]
    min: npt.NDArray[np.float32]
    max: npt.NDArray[np.float32]
    sum: npt.NDArray[np.float64] | None = None  # These two only with moments.
    sum_squares: npt.NDArray[np.float64] | None = None
    block_min: npt.NDArray[np.float32] | None = None  # These four only with blocks.
    block_max: npt.NDArray[np.float32] | None = None
    tensor_shape: Sequence[int] = ()
    block_shape: Sequence[int] = ()  # With no -1.
    channel_axis: int = -1  # -1 for the last axis, else counted from the first.
    # Of all channels together. Bin i counts the values whose magnitude, cut to BF16, has bits i.
    histogram: npt.NDArray[np.int64] | None = None
    # For the role "gram": X^T X, in the order of `numpy.tril_indices`.
    gram: npt.NDArray[np.float64] | None = None


def _names(aliases: Sequence[str]) -> list[str]:
    return [aliases] if isinstance(aliases, str) else list(aliases)


class Writer:
    """One rank's batches. Each counts once, through outages and restarts. Thread-safe.

    As a context manager it finishes on success, and otherwise only stores what it has.
    A batch with NaN or infinity is rejected whole; `flush` and `finish` then raise.
    """

    def __init__(self, native: _native.Writer) -> None:
        self._native = native

    def observe(
        self,
        layer: str,
        batch: Any,
        *,
        role: Role | None = None,
        aliases: Sequence[str] = (),
        channel_axis: int = -1,
        moments: bool = False,
        histogram: bool = False,
        block_shape: Sequence[int] = (),
        column_offset: int = 0,
        full_width: int = 0,
        timeout: float | None = None,
    ) -> None:
        """Adds a batch, which is not retained. `aliases` are layers with the same input.

        The role is by default "weight" if there is a `block_shape`, and otherwise "input".
        """
        tensor = as_tensor(batch, f'the batch of layer "{layer}"')
        observer = (channel_axis, moments, list(block_shape), column_offset, full_width, histogram)
        self._native.observe(
            layer,
            role,
            _names(aliases),
            (tensor.dtype, tensor.shape, tensor.data),
            observer,
            timeout,
        )

    def observe_statistics(
        self,
        layer: str,
        statistics: Statistics,
        *,
        role: Role | None = None,
        aliases: Sequence[str] = (),
        timeout: float | None = None,
    ) -> None:
        """Adds ranges that the caller reduced, and any other statistics, as one batch."""
        given = [(getattr(statistics, name), dtype) for name, dtype in ARRAYS.items()]
        arrays = [
            np.ascontiguousarray([] if array is None else array, dtype).reshape(-1).view(np.uint8)
            for array, dtype in given
        ]
        shapes = list(statistics.tensor_shape), list(statistics.block_shape)
        self._native.observe_statistics(
            layer, role, _names(aliases), arrays, statistics.channel_axis, *shapes, timeout
        )

    def flush(self, timeout: float | None = None) -> None:
        """Waits until every batch so far is durable or rejected."""
        self._native.flush(False, timeout)

    def finish(self, timeout: float | None = None) -> None:
        """As `flush`, and tells the session that no more will come."""
        self._native.flush(True, timeout)

    def close(self) -> None:
        """Tries for a few seconds to store what is left, without finishing."""
        self._native.close()

    @property
    def status(self) -> dict[str, Any]:
        """The fields of `quantd.v1.WriterStatus`, as last acknowledged."""
        status: dict[str, Any] = json.loads(self._native.status())
        return status

    def __enter__(self) -> Writer:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None:
                self.finish()
        finally:
            self.close()
