"""The data that no stage is fitted to, so that it can judge them: the last sequences.

They are whole ones. The tokens of one text, or the patches of one image, are so alike that a stage
which has learnt some of them by heart would seem to help on the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from quantd._torch.model.batches import Arguments
from quantd._torch.units.trace import tensors_in

# A layer keeps at most this many of a batch's.
HELD_OUT_ROWS = 1024
# One token in 32 is held out, within these bounds. Of little data it is one in 8.
_FEW_TOKENS, _MANY_TOKENS = 1024, 4096
_FEWEST_TOKENS = 32  # Enough for the guard to judge by, even if some are padding.
_TOKENS_OF_A_SIGNAL = 256  # For an image or a clip, whose number only the model knows.


def held_out_shares(batches: Sequence[Arguments]) -> list[float]:
    """For each batch, the share of its last rows that is held out. The first sequence never is."""
    sizes = list(map(_size_of, batches))
    total = sum(sequences * length for sequences, length in sizes)
    wanted = min(total / 8, min(max(total / 32, _FEW_TOKENS), _MANY_TOKENS))
    wanted = max(wanted, min(total / 2, _FEWEST_TOKENS))
    shares = [0.0] * len(batches)
    for number, (sequences, length) in reversed(list(enumerate(sizes))):
        held = min(max(0, math.ceil(wanted / length)), sequences - (number == 0))
        shares[number] = held / sequences
        wanted -= held * length
    return shares


def sequences_in(batches: Sequence[Arguments]) -> int:
    """By each batch's largest input, as a few texts may come with many images."""
    return sum(max((len(x) for x in tensors_in(each) if x.ndim > 1), default=1) for each in batches)


def _size_of(batch: Arguments) -> tuple[int, int]:
    """Its sequences, and about how many tokens each has."""
    found = (x for x in tensors_in([batch[1].get("input_ids"), batch]) if x.ndim > 1 and x.numel())
    if (first := next(found, None)) is None:
        return 1, 1
    if not first.is_floating_point():
        return len(first), first[0].numel()
    return len(first), 1 if first.ndim == 2 else _TOKENS_OF_A_SIGNAL


def split_rows(rows: torch.Tensor, share: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Those to fit, and those held out."""
    first = len(rows) - round(share * len(rows))
    return rows[:first], rows[first:]
