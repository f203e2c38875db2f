"""Judges stages on data that they did not see. With little data, any of them can do harm.

A layer's correction, and passing its errors across rows, are each judged before it is rounded.
Then the whole block is, against rounding to nearest. If that is better, the block is fitted again
with fewer stages. With too few rows to judge by, it is rounded to nearest.

A model that pools its tokens averages their separate errors away, and is left with what those of a
sequence have in common. So its data is counted in sequences, however long they are. Holding some
out is not enough: if they resemble the rest, as crops of one image do, they approve too much.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch

from quantd._torch.model.padding import Masks, unpadded_rows
from quantd._torch.observe.grams import Gram
from quantd._torch.sequential.correction import ridge_factor
from quantd._torch.sequential.held_out import HELD_OUT_ROWS, split_rows
from quantd._torch.sequential.twin import Batch

GradientOf = Callable[[int], torch.Tensor | None]  # At the block's output, by batch.


@dataclass(frozen=True)
class Stages:
    """Which of the recipe's a block gets."""

    dropped: str = ""  # For the report.
    aims_beyond_layer: bool = True  # The correction, and what needs the model's gradients.
    changes: Mapping[str, Any] = field(default_factory=dict)  # To each rule.


NEAREST = Stages("GPTQ and the searches", False, {"skip_fitting": True})
# In the order that they are tried, before NEAREST.
ATTEMPTS = (
    Stages(),
    Stages("the correction and the model's gradients", False),
    Stages("GPTQ", False, {"rounding": None}),
)

FEWEST_ROWS = 16  # To judge by.

# For a model that pools its tokens.
ROWS_OF_A_SEQUENCE = 16  # The most that one counts for in GPTQ's least damping.
FEWEST_SEQUENCES_TO_CORRECT = 128

# As the server's default `output_damping`.
_OUTPUT_DAMPING = 0.3


def for_nearest(rule: Mapping[str, Any]) -> dict[str, Any]:
    """For a run that is all NEAREST, in which a -best preset then gives its plain one's bytes."""
    if not rule.get("guard"):
        return dict(rule)
    method = deepcopy(rule["method"])
    blocks = method.get("per_block", {})
    # A search that is skipped leaves scales at the ends, which the presets do only below 8 bits.
    is_int8 = blocks.get("quant_max") == 127 or blocks.get("bits") == 8
    if (
        is_int8
        and blocks.get("scale_fit") == "SCALE_FIT_SEARCH"
        and not blocks.get("signed_scales")
    ):
        del blocks["scale_fit"]
    # AWQ would change nothing, but its folds would join steps, and so move static input scales.
    transforms = [each for each in rule.get("transforms", ()) if "awq" not in each]
    return {**rule, "method": method, "transforms": transforms}


def note_of_dropped(stages: str) -> str:
    return f"without {stages}: held-out data showed no gain"


def helps_across_rows(gram: Gram, held_out: torch.Tensor) -> bool:
    """Whether errors that are shaped by this Gram matrix cost those gradients less.

    Write G = L D L^T, with L unit lower triangular. Passing errors on turns independent rounding
    errors r into L^-T r. A gradient g then meets |L^-1 g|^2 of them, in place of |g|^2.
    """
    factor = ridge_factor(gram, _OUTPUT_DAMPING) if held_out.any() else None
    if factor is None:
        return False
    gradients = held_out.to(factor).T
    shaped = torch.linalg.solve_triangular(factor, gradients, upper=False)
    return bool((shaped * factor.diagonal()[:, None]).norm() < gradients.norm())


class Judge:
    """What an error in a block's output costs, on one rank's held-out rows."""

    def __init__(
        self,
        floats: torch.nn.Module,
        batches: Iterable[Batch],
        masks: Masks,
        gradient_of: GradientOf,
        by_direction: bool,
    ) -> None:
        """A row's squared error counts by its squared gradient, if it has one. `by_direction`, only
        the part of it along the gradients does, as errors that were passed across rows are larger,
        but lie where they cost less.
        """
        self._masks = masks
        self._batches = list(batches)
        self._wanted = [self._rows(x, x.call.run(floats, x.floats)) for x in self._batches]
        self._gradient_of, self._by_direction = gradient_of, by_direction
        self.rows = sum(map(len, self._wanted))

    def loss(self, quantized: torch.nn.Module) -> float:
        total = 0.0
        for batch, wanted in zip(self._batches, self._wanted, strict=True):
            errors = self._rows(batch, batch.call.run(quantized, batch.quantized)) - wanted
            if (found := self._gradient_of(batch.number)) is not None:
                gradients = self._rows(batch, found).to(errors)
                errors = errors @ gradients.T if self._by_direction else errors
                errors = errors * gradients.norm(dim=1, keepdim=True)
            total += float(errors.double().square().sum())
        return total

    def _rows(self, batch: Batch, states: Any) -> torch.Tensor:
        if not isinstance(states, torch.Tensor):
            return torch.empty(0, 0)
        with self._masks.within(batch.call.scope):
            rows = unpadded_rows(states, self._masks.padding(states))
        return split_rows(rows, batch.held_out)[1][-HELD_OUT_ROWS:].float()
