"""Tensors that wait in a file, since those of all batches together may not fit in memory."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantd._errors import StateError
from quantd._tensors import Tensor, as_tensor

_ALIGNMENT = 64


class Spill:
    """The first `allowance` bytes stay in memory. The file is mapped for reading, so the system
    keeps as much of it in memory as there is room for.
    """

    def __init__(self, path: Path, allowance: int) -> None:
        self.path = path
        self._index_path = path.with_suffix(".json")
        self._allowance = allowance
        self._held: dict[str, torch.Tensor] = {}
        self._index: dict[str, dict[str, Any]] = {}
        self._end = 0

    @classmethod
    def saved_at(cls, path: Path) -> Spill:
        spill = cls(path, 0)
        try:
            spill._index = json.loads(spill._index_path.read_bytes())
            needed = max((e["offset"] + e["bytes"] for e in spill._index.values()), default=0)
            if needed and path.stat().st_size < needed:
                raise ValueError("the file is cut short")
        except (OSError, ValueError) as error:
            raise StateError(
                f'the hidden states of the unfinished run cannot be read from "{path}" ({error}); '
                "go on where that run's ranks were, or start afresh with restart=True"
            ) from error
        return spill

    def __contains__(self, key: str) -> bool:
        return key in self._held or key in self._index

    def __iter__(self) -> Iterator[str]:
        return chain(self._held, self._index)

    def __setitem__(self, key: str, tensor: torch.Tensor) -> None:
        """Keeps a dense copy."""
        if tensor.nbytes <= self._allowance:
            self._allowance -= tensor.nbytes
            self._held[key] = tensor.clone(memory_format=torch.contiguous_format)
            return
        plain = as_tensor(tensor, "a hidden state")
        self._index[key] = {
            "dtype": plain.dtype,
            "shape": plain.shape,
            "device": str(tensor.device),
            "offset": self._end,
            "bytes": plain.data.size,
        }
        with self.path.open("r+b" if self._end else "wb") as file:
            file.seek(self._end)
            file.write(plain.data.data)
        self._end += -(-plain.data.size // _ALIGNMENT) * _ALIGNMENT

    def get(self, key: str, device: torch.device | None) -> torch.Tensor:
        """By default on the device that it came from. It must not be changed."""
        if key in self._held:
            return self._held[key].to(device)
        entry = self._index[key]
        data = np.memmap(self.path, np.uint8, "c", entry["offset"], (entry["bytes"],))
        return Tensor(entry["dtype"], entry["shape"], data).torch().to(device or entry["device"])

    def save(self) -> None:
        """For `saved_at`, which finds only what is beyond the allowance."""
        self._index_path.write_text(json.dumps(self._index))
        for path in (self._index_path, *([self.path] if self._end else [])):
            with path.open("rb") as file:
                os.fsync(file.fileno())

    def delete(self) -> None:
        self._held.clear()
        self.path.unlink(missing_ok=True)
        self._index_path.unlink(missing_ok=True)
