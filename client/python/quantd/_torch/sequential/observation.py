"""The ranges and Gram matrices of a step's inputs, which stay in this process until it is sent."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from quantd._sessions import BaseSession
from quantd._torch.model.layout import Layout
from quantd._torch.model.padding import Masks
from quantd._torch.observe.grams import Gram, Grams
from quantd._torch.observe.hooks import LayerHooks
from quantd._torch.observe.reduction import Readers, Reducer
from quantd._torch.observe.shares import Share
from quantd._torch.sequential.ranks import Ranks
from quantd._torch.sequential.token_weights import RowCounts
from quantd._writer import Role, Statistics


class _Ranges(dict[Readers, Statistics]):
    """A reducer's destination that merges what it gets. NaN stays, for the session to refuse."""

    def submit(self, job: Callable[[], None], size: int) -> None:
        job()

    def observe(self, layers: Readers, rows: Any, offset: int, width: int) -> None:
        raise AssertionError("a step's batches are reduced in this process")

    def observe_statistics(self, layers: Readers, statistics: Statistics, role: Role) -> None:
        if (earlier := self.get(layers)) is not None:
            statistics = Statistics(
                rows=earlier.rows + statistics.rows,
                min=np.minimum(earlier.min, statistics.min),
                max=np.maximum(earlier.max, statistics.max),
            )
        self[layers] = statistics


class _FittedGrams(Grams):
    counts: RowCounts | None = None

    def add(self, readers: Readers, rows: torch.Tensor, share: Share) -> None:
        if len(fitted := rows if self.counts is None else self.counts.of_input(readers, rows)):
            super().add(readers, fitted, share)


class Observation:
    """Of all the layers of `part`, for as long as `stack` is open."""

    def __init__(
        self, part: Layout, masks: Masks, stack: ExitStack, with_grams: bool = True
    ) -> None:
        self._layers = part.layers
        self._ranges = _Ranges()
        matrices = [name for name, layer in part.layers.items() if layer.kind != "convolution"]
        self._sums = _FittedGrams(matrices if with_grams else (), torch.float32)
        self.grams = self._sums.by_readers
        self._hooks = LayerHooks(
            part, Reducer(self._ranges, False, False, self._sums), masks, stack
        )
        self.unmasked: set[str] = set()
        self.diverged: set[str] = set()

    def begin_pass(self, counts: RowCounts) -> None:
        """For the ranges all rows count alike, even those that are held out."""
        self._sums.counts = counts

    def end_pass(self) -> None:
        self._hooks.end_pass()

    def add_up(self, ranks: Ranks, device: torch.device | None) -> None:
        """Gives every rank the statistics of all. A rank may have seen nothing of an expert."""
        widths = {readers: gram.width for readers, gram in self.grams.items()}
        hooks = self._hooks
        found = ranks.each(lambda: (dict(self._ranges), widths, hooks.unmasked, hooks.diverged))
        self._ranges = _Ranges()
        for ranges, theirs, unmasked, diverged in found:
            for readers, statistics in ranges.items():
                self._ranges.observe_statistics(readers, statistics, "input")
            widths = widths | theirs
            self.unmasked |= unmasked
            self.diverged |= diverged
        for readers, width in sorted(widths.items()):
            if readers not in self.grams:
                place = device or self._layers[readers[0]].weight.whole.device
                self.grams[readers] = Gram(width, place, torch.float32)
            ranks.add_up(self.grams[readers].sums)

    def rows(self) -> dict[str, int]:
        """By layer."""
        seen = {n: int(each.rows.max()) for names, each in self._ranges.items() for n in names}
        return {name: seen.get(name, 0) for name in self._layers}

    def send_ranges(
        self, session: BaseSession, layers: Collection[str], most_rows: int | None
    ) -> None:
        """The server damps a Gram matrix by the rows that it is told of."""
        with session.writer() as writer:
            for readers, statistics in self._ranges.items():
                if not set(readers).isdisjoint(layers):
                    counted = replace(statistics, rows=statistics.rows.clip(0, most_rows))
                    writer.observe_statistics(readers[0], counted, aliases=readers[1:])
