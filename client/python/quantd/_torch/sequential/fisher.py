"""The loss at a model's output, and a random gradient whose mean outer product is its curvature.

For logits the loss is the KL divergence. The gradient is that of the log likelihood of a label
drawn from the model's own prediction, which gives the Fisher information. For any other output the
loss is the squared error, and the gradient Gaussian noise, which gives the Gauss-Newton matrix.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from quantd._errors import InvalidInputError
from quantd._torch.model.batches import main_output

# Logits are taken in pieces of about this many, which stay in a processor's cache.
_PIECE_ELEMENTS = 1 << 19


def output_rows(output: Any, mask: Any) -> tuple[torch.Tensor, bool]:
    """The rows of a model's output without the padding, and whether they are logits."""
    logits = getattr(output, "logits", None)
    values = main_output(output) if logits is None else logits
    if not isinstance(values, torch.Tensor):
        raise InvalidInputError(
            f"the model returns a {type(output).__name__}; to take its gradients, "
            "wrap it so that it returns a tensor"
        )
    is_masked = isinstance(mask, torch.Tensor) and mask.shape == values.shape[:2]
    if is_masked and values.ndim == 3 and not mask.all():
        values = values[mask.to(values.device) != 0]
    rows = values.reshape(-1, values.shape[-1])
    return rows, logits is not None and rows.shape[1] > 1  # One logit is a score, not a choice.


def sampled_gradient(
    output: Any, mask: Any, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `output_rows`, and the gradient for them.

    The rows' gradients are independent with a mean of zero. They are divided by the root of their
    number, so that the square of their sum estimates the mean of their squares.
    """
    rows, are_logits = output_rows(output, mask)
    if are_logits:
        gradient = _of_drawn_labels(rows.detach(), generator)
    else:
        gradient = torch.randn(rows.shape, generator=generator).to(rows)
    return rows, gradient.div_(len(rows) ** 0.5)


def divergence_of(
    rows: torch.Tensor, wanted: torch.Tensor, are_logits: bool
) -> tuple[float, torch.Tensor]:
    """The loss itself, summed over the rows, and its gradient."""
    gradient, total = torch.empty_like(rows), rows.new_zeros((), dtype=torch.float64)
    for ours, theirs, result in _pieces(rows, wanted, gradient):
        if are_logits:
            ours, theirs = ours.float().log_softmax(1), theirs.float().log_softmax(1)
            shares = theirs.exp()
            total += (shares * (theirs - ours)).masked_fill_(shares == 0, 0).sum()
            result.copy_(ours.exp() - shares)
        else:
            total += result.copy_(ours - theirs).float().square().sum() / 2
    return float(total), gradient


def _pieces(logits: torch.Tensor, *others: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    size = max(1, _PIECE_ELEMENTS // logits.shape[1]) if logits.is_cpu else 1024
    return zip(*(each.split(size) for each in (logits, *others)), strict=True)


def _of_drawn_labels(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    gradient = torch.empty_like(logits)
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    for piece, draw, result in _pieces(logits, draws, gradient):
        shares = piece.float().softmax(1)
        labels = torch.searchsorted(shares.cumsum(1), draw).clamp_(max=piece.shape[1] - 1)
        result.copy_(shares.scatter_add_(1, labels, -torch.ones_like(draw)))
    return gradient
