"""The gradients of the float model's loss at each block's output, as a `sweep` has found them.

The Gram matrices of the layers' gradients, which `gptq.across_rows` takes, are far larger than
these. So they are computed from them when a block's turn comes.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from quantd._torch.model.layout import Layout
from quantd._torch.model.padding import unpadded_rows
from quantd._torch.observe.grams import Gram
from quantd._torch.sequential.blocks import Call
from quantd._torch.sequential.held_out import HELD_OUT_ROWS, split_rows
from quantd._torch.sequential.ranks import Ranks
from quantd._torch.sequential.recording import Recording
from quantd._torch.sequential.spill import Spill
from quantd._torch.sequential.token_weights import TokenWeights
from quantd._torch.sequential.twin import Batch

_TINY = torch.finfo(torch.float32).tiny
_SAVED_AS = "gradients"


@dataclass(frozen=True)
class LayerGradients:
    """What is kept of those at the outputs of a block's layers."""

    grams: dict[str, Gram]
    held_out: dict[str, torch.Tensor]
    token_weights: TokenWeights


class Gradients:
    """For some of one rank's batches."""

    def __init__(self, recording: Recording, spill: Spill, shortcoming: str = "") -> None:
        self.shortcoming = shortcoming  # Why they will not do for `of_layers`.
        self._recording = recording
        self._spill = spill

    @classmethod
    def empty(cls, recording: Recording) -> Gradients:
        return cls(recording, recording.spill(_SAVED_AS, durable=True))

    @classmethod
    def saved(cls, recording: Recording, shortcoming: str) -> Gradients:
        return cls(recording, recording.saved_spill(_SAVED_AS), shortcoming)

    def __contains__(self, place: tuple[int, int]) -> bool:
        """Of a block and a batch."""
        return f"{place[0]} {place[1]}" in self._spill

    def delete(self) -> None:
        self._spill.delete()

    def save(self) -> None:
        self._spill.save()

    def at_output(self, block: int, number: int) -> torch.Tensor | None:
        return self._spill.get(f"{block} {number}", None) if (block, number) in self else None

    def of_layers(
        self, block: int, floats: Layout, names: Collection[str], ranks: Ranks
    ) -> LayerGradients:
        found = LayerGradients({}, {}, TokenWeights())
        for name in names:
            weight, axis = floats.layers[name].weight.whole, floats.layers[name].input_axis
            found.grams[name] = Gram(weight.shape[1 - axis], weight.device, torch.float32)
            found.held_out[name] = torch.empty(0, weight.shape[1 - axis])
        ranks.all_succeed(partial(self._observe, block, floats, found))
        found.token_weights.add_up(ranks)
        for name in names:
            found.held_out[name] = torch.cat(ranks.each(partial(found.held_out.pop, name)))
            ranks.add_up(found.grams[name].sums)
        return found

    def _observe(self, block: int, floats: Layout, found: LayerGradients) -> None:
        masks = self._recording.masks
        layers = {name: floats.layers[name].weight for name in found.grams}
        # A layer's rounding errors go with the size of its weights.
        sizes = {name: slot.whole.float().square().mean() for name, slot in layers.items()}

        def add(name: str, batch: Batch, gradient: torch.Tensor) -> None:
            rows = unpadded_rows(gradient, masks.padding(gradient)).float()
            lengths = rows.norm(dim=1)
            found.token_weights.add(name, batch.number, lengths.square() * sizes[name])
            # Each keeps the root of its length, since a few tokens' would drown the rest.
            rows = rows / lengths.sqrt().clamp(min=_TINY)[:, None]
            fitted, held_out = split_rows(rows, batch.held_out)
            if len(fitted):
                found.grams[name].add(fitted)
            found.held_out[name] = torch.cat(
                [found.held_out[name], held_out[-HELD_OUT_ROWS:].cpu()]
            )

        def watch(name: str, batch: Batch, module: Any, args: Any, output: torch.Tensor) -> None:
            if output.requires_grad:
                output.register_hook(partial(add, name, batch))

        for number in (n for n in self._recording.held_out if (block, n) in self):
            batch = self._recording.batch(block, number)
            with ExitStack() as hooks, masks.within(batch.call.scope):
                for name, slot in layers.items():
                    hooks.enter_context(
                        slot.module.register_forward_hook(partial(watch, name, batch))
                    )
                self.at_input(floats.root, batch.call, batch.floats, block, batch.number)

    def at_input(
        self, module: torch.nn.Module, call: Call, hidden: torch.Tensor, block: int, number: int
    ) -> torch.Tensor:
        """The gradient at the block's input."""
        with torch.enable_grad():
            leaf = hidden.detach().requires_grad_()
            output = call.run(module, leaf)
            gradient = self._spill.get(f"{block} {number}", output.device).to(output.dtype)
            return torch.autograd.grad(output, leaf, gradient)[0]

    def keep(self, block: int, number: int, gradient: torch.Tensor) -> None:
        """Only its direction counts. At a size of 1 it neither vanishes nor overflows in F16."""
        gradient = gradient.float().nan_to_num(0, 0, 0)
        size = gradient.square().mean().sqrt().clamp(min=_TINY)
        self._spill[f"{block} {number}"] = (gradient / size).to("cpu", torch.bfloat16)
