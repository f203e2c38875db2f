"""What a run has to tell of the layers that it has quantized."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(kw_only=True)
class Findings:
    reports: list[dict[str, Any]] = field(default_factory=list)
    # Layers that saw no rows, whose rows did not fit the mask, and that ceased to share an input.
    unseen: list[str] = field(default_factory=list)
    unmasked: list[str] = field(default_factory=list)
    diverged: list[str] = field(default_factory=list)
    refitted: list[str] = field(default_factory=list)  # Blocks that the guard sent back.

    def note_fallback(self, layers: Collection[str] | None, note: str) -> None:
        """For those layers, or with None for all."""
        for report in self.reports:
            if layers is None or report["name"] in layers:
                report["fallbacks"] = [*report["fallbacks"], note]

    def add_findings(self, other: Findings) -> None:
        for each in fields(Findings):
            getattr(self, each.name).extend(getattr(other, each.name))
