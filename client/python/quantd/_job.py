"""What `python -m quantd quantize` is asked for, besides the options of any run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from quantd._texts import Document

CORRECTION = 0.5  # As `quantize_sequentially` has it by default.


@dataclass(frozen=True)
class Job:
    model: str  # A folder, a name on the Hugging Face Hub, or a GGUF file.
    documents: list[Document] | None  # With none, the model writes its own.
    windows: int
    evaluation_windows: int
    window_length: int | None
    max_kl: float | None
    device: str | None
    restart: bool
    kv_cache: str | None
    original: str | None = None  # For a GGUF file: the folder or name of what it was made from.

    @staticmethod
    def unchecked_path(output: Path) -> Path:
        """Where a result waits until it is known to be within `max_kl`."""
        return Path(f"{output.resolve()}.quantd-unchecked")
