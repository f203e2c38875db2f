"""A random gradient at a model's output, whose mean outer product is the curvature of its loss.

For logits it is that of the log likelihood of a label drawn from the model's own prediction, which
gives the Fisher information: the curvature of the KL divergence. For any other output it is
Gaussian noise, which gives the Gauss-Newton matrix of the squared error.
"""

from __future__ import annotations

from typing import Any

import torch

from quantd._errors import InvalidInputError
from quantd._torch.model.batches import main_output

# Logits are taken in pieces of about this many, which stay in a processor's cache.
_PIECE_ELEMENTS = 1 << 19


def sampled_gradient(
    output: Any, mask: Any, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output's rows without the padding, and the gradient for them.

    The rows' gradients are independent with a mean of zero. They are divided by the root of their
    number, so that the square of their sum estimates the mean of their squares.
    """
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
    if logits is None or rows.shape[1] == 1:  # One logit is a score, not a choice.
        gradient = torch.randn(rows.shape, generator=generator).to(rows)
    else:
        gradient = _of_drawn_labels(rows.detach(), generator)
    return rows, gradient.div_(len(rows) ** 0.5)


def _of_drawn_labels(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    gradient = torch.empty_like(logits)
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    size = max(1, _PIECE_ELEMENTS // logits.shape[1]) if logits.is_cpu else 1024
    for piece, draw, result in zip(
        *(x.split(size) for x in (logits, draws, gradient)), strict=True
    ):
        shares = piece.float().softmax(1)
        labels = torch.searchsorted(shares.cumsum(1), draw).clamp_(max=piece.shape[1] - 1)
        result.copy_(shares.scatter_add_(1, labels, -torch.ones_like(draw)))
    return gradient
