"""Shifts the inputs of a block's layers to a mean of zero, so that they lose less when rounded.

A channel's mean carries no information, but takes up the range of the scale that it shares.
`units/shifts` tells how a shift folds into biases.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from quantd._torch.model.layout import Layout
from quantd._torch.model.padding import Masks, unpadded_rows
from quantd._torch.observe.hooks import first_argument
from quantd._torch.sequential.held_out import split_rows
from quantd._torch.sequential.quantized_copy import copy_of
from quantd._torch.sequential.token_weights import TokenWeights
from quantd._torch.sequential.twin import Batch
from quantd._torch.units.shifts import Shift


def input_sums(
    block: Layout,
    shifts: Sequence[Shift],
    batches: Iterable[Batch],
    masks: Masks,
    token_weights: TokenWeights,
) -> list[torch.Tensor]:
    """For each shift, the weighted sum of its input's rows, and last that of the weights."""
    layers = [block.layers[shift.consumers[0]] for shift in shifts]
    widths = (layer.weight.whole.shape[layer.input_axis] for layer in layers)
    sums = [torch.zeros(width + 1, dtype=torch.float64, device="cpu") for width in widths]

    def add(place: int, batch: Batch, module: Any, args: Any, kwargs: Any) -> None:
        x = first_argument(args, kwargs)
        rows = unpadded_rows(x, masks.padding(x)).float()
        rows = torch.nn.functional.pad(rows, (0, 1), value=1)
        factors = token_weights.row_factors(shifts[place].consumers, batch.number, len(rows))
        weighted = rows if factors is None else rows * factors.to(rows).square()
        sums[place] += split_rows(weighted, batch.held_out)[0].sum(0).cpu()

    for batch in batches:
        with ExitStack() as hooks, masks.within(batch.call.scope):
            for place, layer in enumerate(layers):
                hook = partial(add, place, batch)
                hooks.enter_context(
                    layer.weight.module.register_forward_pre_hook(hook, with_kwargs=True)
                )
            batch.call.run(block.root, batch.quantized)
    return sums


def shifted(block: Layout, shift: Shift, sums: torch.Tensor) -> tuple[Layout, set[str]]:
    """A copy of the block that shares all but some biases with it, and the layers of those."""
    means = (sums[:-1] / sums[-1]).nan_to_num(0, 0, 0)
    copy, layers = copy_of(block), set()
    for name, change in shift.changes(block, means).items():
        bias = copy.slots[name].whole
        bias.data = (bias.data + change.to(bias.device)).to(bias.dtype)
        layers.add(copy.slots[name].layer)
    return copy, layers
