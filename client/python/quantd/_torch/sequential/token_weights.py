"""How much each token counts in a Gram matrix (GuidedQuant: Kim et al., 2025, arXiv:2505.07004).

An error in a layer's output costs more at some tokens than at others: above all at a sequence's
first, to whose keys and values all the rest attend. The square of the loss's gradient says how
much. That comes from one drawn label, and is noisy, so its root is taken, with an even share added.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import torch

from quantd._torch.sequential.held_out import split_rows
from quantd._torch.sequential.ranks import Ranks

_EVEN_SHARE = 0.2


class TokenWeights:
    """Of one block's layers."""

    def __init__(self) -> None:
        self._costs: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)

    def add(self, layer: str, batch: int, costs: torch.Tensor) -> None:
        """`costs` are by row, in a unit that the block's layers share."""
        self._costs[layer][batch] = costs.nan_to_num(0, 0, 0).cpu()

    def add_up(self, ranks: Ranks) -> None:
        """Gives every rank those of all."""
        for theirs in ranks.each(lambda: {name: dict(x) for name, x in self._costs.items()}):
            for layer, costs in theirs.items():
                self._costs[layer] = dict(sorted((self._costs[layer] | costs).items()))

    def row_factors(self, readers: Collection[str], batch: int, rows: int) -> torch.Tensor | None:
        """[rows, 1], for the input of those layers: the roots of weights whose mean is 1."""
        found = (self._costs_of(layer, batch, rows) for layer in readers)
        if not (costs := [each for each in found if each is not None]):
            return None
        weights = torch.stack(costs).sum(0).sqrt()
        shares = (weights / weights.mean()).nan_to_num(1)
        return (shares * (1 - _EVEN_SHARE) + _EVEN_SHARE).sqrt()[:, None]

    def _costs_of(self, layer: str, batch: int, rows: int) -> torch.Tensor | None:
        """A batch with no gradients of its own takes the mean at each place in those like it."""
        known = self._costs.get(layer, {})
        alike = [
            x for x in ([known[batch]] if batch in known else known.values()) if len(x) == rows
        ]
        return torch.stack(alike).mean(0) if alike else None


class RowCounts:
    """How the rows of one batch count, alike in a Gram matrix and in its corrections."""

    def __init__(self, batch: int, held_out: float, weights: TokenWeights) -> None:
        self._batch, self._held_out, self._weights = batch, held_out, weights
        self._factors: dict[str, torch.Tensor | None] = {}

    def of_input(self, readers: Collection[str], rows: torch.Tensor) -> torch.Tensor:
        """The rows to fit, weighted."""
        factors = self._weights.row_factors(readers, self._batch, len(rows))
        self._factors |= dict.fromkeys(readers, factors)
        return self.split(next(iter(readers)), rows)[0]

    def split(self, layer: str, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Those to fit and those held out, weighted as the layer's input was."""
        factors = self._factors.get(layer)
        if factors is not None and len(factors) == len(rows):
            # F16 has no room for a large factor.
            rows = rows * factors.to(
                rows.device, torch.float32 if rows.dtype == torch.float16 else rows.dtype
            )
        return split_rows(rows, self._held_out)
