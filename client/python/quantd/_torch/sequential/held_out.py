"""The data that no stage is fitted to, so that it can judge them: the end of the batches."""

from __future__ import annotations

import torch

# A layer keeps at most this many of a batch's.
HELD_OUT_ROWS = 1024


def held_out_shares(batches: int) -> list[float]:
    """For each batch, the share of its last rows that is held out.

    Together they make an eighth of up to 16 batches, two batches of up to 64, and else one in 32.
    """
    held = min(batches / 8, max(2, batches / 32))
    return [min(max(held - later, 0), 1) for later in reversed(range(batches))]


def split_rows(rows: torch.Tensor, share: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Those to fit, and those held out."""
    first = len(rows) - int(share * len(rows))
    return rows[:first], rows[first:]
