"""A least-squares correction of a layer's weights, for the errors of the layers before it.

In the quantized model a layer gets inputs X that are already in error, so even its float weights W
miss the float model's outputs Y, by E = Y - X W^T. The change D that removes most of E is a ridge
regression:

    minimise |E - X D^T|^2 + lambda |D|^2,   so   D^T = (X^T X + lambda I)^-1 X^T E

The server then rounds W + strength * D in place of W. A strength below 1 keeps D from overfitting
the calibration data. This is the correction of Arai and Ichikawa, 2025, "Quantization Error
Propagation: Revisiting Layer-Wise Post-Training Quantization".

For a layer whose output is added to the residual stream, such as o_proj or down_proj, E is the
error of the stream after that addition. So the layer also cancels errors that bypass it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from quantd._torch.model.devices import CPU
from quantd._torch.model.layout import Layer
from quantd._torch.model.padding import Padding, unpadded_rows
from quantd._torch.observe.grams import Gram, add_products, factor_type
from quantd._torch.sequential.held_out import HELD_OUT_ROWS
from quantd._torch.sequential.ranks import Ranks
from quantd._torch.sequential.token_weights import RowCounts

# The ridge, as a multiple of the median of the Gram matrix's diagonal. With the mean, one outlying
# channel would drown the rest.
_DAMPING = 0.1
# Sums in F32 may leave the matrix a little indefinite. The ridge then rises tenfold, this often.
_MAX_RAISES = 6
# Of a block's output, in norm: what rounding in 16 bits may leave unexplained.
_RESIDUAL_TOLERANCE = 0.02
_SAMPLED_TOKENS = 512  # Enough to tell which layers add to it.


def residual_writers(
    hidden: torch.Tensor, outputs: Mapping[str, torch.Tensor], result: torch.Tensor
) -> list[str]:
    """The layers whose `outputs` a block adds to `hidden` to get its `result`, if it does so."""
    names = [name for name, output in outputs.items() if output.shape == hidden.shape]
    if not names or not isinstance(result, torch.Tensor) or result.shape != hidden.shape:
        return []
    # Regresses the block's change on the outputs: one that is added has a coefficient of 1.
    terms = torch.stack([_sample_of(outputs[name]) for name in names], 1)
    result = _sample_of(result)
    change = result - _sample_of(hidden)
    used = torch.linalg.lstsq(terms, change[:, None]).solution[:, 0] > 0.5
    unexplained = change - terms[:, used].sum(1)
    if not unexplained.norm() <= _RESIDUAL_TOLERANCE * result.norm():
        return []
    return [name for name, is_used in zip(names, used, strict=True) if is_used]


def _sample_of(states: torch.Tensor) -> torch.Tensor:
    """Evenly spaced tokens, on the CPU: under a device_map, states may be on several devices."""
    rows = states.reshape(-1, states.shape[-1])
    step = max(1, len(rows) // _SAMPLED_TOKENS)
    # Not from the first: a sequence's first token can be so large as to hide the rest.
    return rows[step - 1 :: step].cpu().flatten().double()


@dataclass
class Captured:
    """What linear layers took and gave in one call of a block. The last may not have run."""

    hidden: torch.Tensor  # The block's own input.
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)


def ridge_factor(gram: Gram, damping: float = _DAMPING) -> torch.Tensor | None:
    """The Cholesky factor of X^T X + lambda I. None if X was all zeros, or its sums overflowed."""
    matrix = gram.lower()
    diagonal = matrix.diagonal()
    if not diagonal.any():
        return None
    ridge = damping * diagonal[diagonal > 0].median() + 1e-5 * diagonal
    for _ in range(_MAX_RAISES):
        diagonal += ridge
        factor, failure = torch.linalg.cholesky_ex(matrix)
        if not failure:
            return factor
        ridge *= 10
    return None


class Correction:
    """The regression for one linear layer. `writers` are the block's `residual_writers`."""

    def __init__(self, layer: Layer, writers: Sequence[str]) -> None:
        self._name = layer.name
        self._is_transposed = layer.kind == "transposed"
        weight = layer.weight.whole.detach()
        self._weight = weight.T if self._is_transposed else weight  # As [outputs, inputs].
        # A layer that adds to the residual stream can also undo the errors that are in it.
        self._is_residual_writer = layer.name in writers
        self._earlier = writers[: writers.index(layer.name)] if self._is_residual_writer else []
        # E^T X, summed over the batches.
        self.cross_products = torch.zeros(self._weight.shape, device=weight.device)
        self._held_out: list[tuple[torch.Tensor, torch.Tensor]] = []  # Rows of E and of X.

    def add(
        self, floats: Captured, quantized: Captured, padding: Padding | None, counts: RowCounts
    ) -> None:
        """Adds a batch, whose tensors may be on several devices.

        One in which the layer does not take every token, as if it were an expert, adds no error.
        """
        inputs = [each.inputs.get(self._name) for each in (floats, quantized)]
        tokens = floats.hidden.shape[:-1].numel()
        if any(x is None or x.shape[:-1].numel() != tokens for x in inputs):
            return
        if not all(name in each.outputs for name in self._earlier for each in (floats, quantized)):
            return
        device = self._weight.device
        errors = self._output_error(floats, quantized)
        for name in self._earlier:
            errors += _difference(floats.outputs[name], quantized.outputs[name]).to(device)
        if self._is_residual_writer:
            errors += _difference(floats.hidden, quantized.hidden).to(device)
        x = quantized.inputs[self._name].to(device)
        (errors, later_errors), (x, later_x) = (
            counts.split(self._name, unpadded_rows(each, padding)) for each in (errors, x)
        )
        if len(later_x):
            last = slice(-HELD_OUT_ROWS, None)
            self._held_out.append(
                (later_errors[last].to(CPU, copy=True), later_x[last].to(CPU, copy=True))
            )
        if len(x):
            dense = {
                "dtype": factor_type(x),
                "memory_format": torch.contiguous_format,
                "copy": True,
            }
            add_products(self.cross_products, errors.T.to(**dense), x.T.to(**dense))

    def add_up(self, ranks: Ranks) -> None:
        self._held_out = [pair for own in ranks.each(lambda: self._held_out) for pair in own]
        ranks.add_up(self.cross_products)

    def weight(self, factor: torch.Tensor, strength: float) -> torch.Tensor | None:
        """W + strength * D, from the `ridge_factor`. It uses up the sums.

        With rows held out, the strength is at most what is best for those. None if that is 0.
        """
        change, factor = self.cross_products, factor.to(self._weight.device)
        for triangle, upper in ((factor.T, True), (factor, False)):
            change = torch.linalg.solve_triangular(triangle, change, upper=upper, left=False)
        if self._held_out:
            errors, x = (torch.cat(rows).to(change) for rows in zip(*self._held_out, strict=True))
            moves = x @ change.T
            best = float((errors * moves).sum() / moves.square().sum())
            if not best > 0:
                return None
            strength = min(strength, best)
        weight = change.mul_(strength).add_(self._weight).to(self._weight.dtype)
        return (weight.T if self._is_transposed else weight).contiguous()

    def _output_error(self, floats: Captured, quantized: Captured) -> torch.Tensor:
        name, device = self._name, self._weight.device
        if name in floats.outputs and name in quantized.outputs:
            return _difference(floats.outputs[name], quantized.outputs[name]).to(device)
        # Both blocks have the same weight, so one product does for two.
        change = _difference(floats.inputs[name], quantized.inputs[name]).to(self._weight)
        return torch.nn.functional.linear(change, self._weight).float()


def _difference(wanted: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    return wanted.float() - got.float()
