"""What `python -m quantd quantize` is asked for, besides the options of any run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from quantd._texts import Document


@dataclass(frozen=True)
class Job:
    model: str  # A folder, or a name on the Hugging Face Hub.
    documents: list[Document] | None  # With none, the model writes its own.
    windows: int
    evaluation_windows: int
    window_length: int | None
    max_kl: float | None
    device: str | None
    restart: bool
    kv_cache: str | None

    @staticmethod
    def unchecked_folder(output: Path) -> Path:
        """Where a result waits until it is known to be within `max_kl`."""
        return Path(f"{output.resolve()}.quantd-unchecked")
