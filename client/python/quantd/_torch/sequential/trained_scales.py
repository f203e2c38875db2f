"""Trains the scales of a quantized model on its KL divergence from the float one. The codes stay.

Every stage before this looks at one layer or block. This one sees how the errors of all add up. It
is the "distilled weight quantization" of MLX. It takes Adam's steps on a factor for each scale,
with gradients passed straight through the rounding to the scale's type.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from quantd._errors import StateError
from quantd._progress import Progress
from quantd._report import Artifact
from quantd._tensors import Tensor, as_tensor
from quantd._torch.model.batches import Arguments
from quantd._torch.model.devices import moved, release_idle_memory
from quantd._torch.model.layout import Layout
from quantd._torch.model.precision import quick_products
from quantd._torch.model.wrappers import replace_forward
from quantd._torch.sequential.fisher import divergence_of, output_rows
from quantd._torch.sequential.guard import FEWEST_ROWS, note_of_dropped
from quantd._torch.sequential.held_out import held_out_shares, split_rows
from quantd._torch.sequential.quantized_copy import QuantizedCopy, copy_of
from quantd._torch.sequential.source import Source
from quantd._torch.sequential.sweep import why_no_gradients

Dequantize = Callable[[Artifact], Mapping[str, Tensor]]

_MOST_STEPS = 32  # Each takes one batch.
# The most that one step moves a block's largest value, in steps of its grid.
_RATE = 0.004


# By layer: the name of its scales, and the shape of a block.
_Trainable = dict[str, tuple[str, Sequence[int]]]


def _trainable(artifact: Artifact, layout: Layout) -> _Trainable:
    """Not a weight that layers share, nor one scale for a tensor, which fused layers share."""
    uses = Counter(id(each) for _, each in layout.root.named_parameters(remove_duplicate=False))
    found: _Trainable = {}
    for encoding in artifact.encodings:
        name = encoding["tensor"]["layer"]
        layer, scales = layout.layers.get(name), f"{name}.{encoding.get('scales_role')}"
        if (
            layer is not None
            and layer.kind in ("linear", "transposed")
            and uses[id(layer.weight.whole)] == 1
            and scales in artifact.tensors
            and artifact.tensors[scales].dtype in ("F32", "F16", "BF16")
            and math.prod(artifact.tensors[scales].shape) > 1
            and not encoding.get("per_block", {}).get("scale_bits")
        ):
            found[name] = scales, [int(size) for size in encoding["block_shape"]]
    return found


class _Scaling(torch.nn.Module):  # type: ignore[misc]
    """Turns a weight that is counted in steps of its scales into its values."""

    def __init__(self, steps: torch.Tensor, scales: torch.Tensor, block: Sequence[int]) -> None:
        super().__init__()
        self.first = scales.to(steps.device)
        self.change = torch.zeros(scales.shape, device=steps.device, requires_grad=True)
        self.rate = _RATE / max(1.0, float(steps.abs().max()))
        self._block = [whole if n < 0 else n for n, whole in zip(block, steps.shape, strict=True)]

    def scales(self) -> torch.Tensor:
        return (self.first * (1 + self.change)).to(self.first.dtype)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        rows, columns = self._block
        down, across = len(steps) // rows, steps.shape[1] // columns
        blocks = steps.reshape(down, rows, across, columns)
        values = blocks * self.scales().float().reshape(down, 1, across, 1)
        return values.to(steps.dtype).reshape(steps.shape)


def _add_scalings(
    layout: Layout, trainable: _Trainable, first: Mapping[str, Tensor]
) -> dict[str, _Scaling]:
    scalings = {}
    for layer, (name, block) in trainable.items():
        slot = layout.layers[layer].weight
        scalings[name] = _Scaling(slot.whole, first[name].torch(), block)
        parametrize.register_parametrization(
            slot.module, slot.attribute, scalings[name], unsafe=True
        )
    return scalings


@dataclass(frozen=True)
class Trained:
    layers: Collection[str]
    scales: dict[str, Tensor]  # By their names.
    shortcoming: str = ""  # If so, they are as they were.


class ScaleTrainer:
    """It holds the whole model twice, but one block's activations at a time."""

    def __init__(
        self,
        source: Source,
        blocks: Sequence[str],
        batches: Sequence[Arguments],
        is_guarded: bool,
    ) -> None:
        self._source = source
        self._blocks = blocks
        self._is_guarded = is_guarded
        held_out = (share * is_guarded for share in held_out_shares(batches))
        self._batches = list(zip(batches, held_out, strict=True))

    def train(self, artifact: Artifact, dequantize: Dequantize, progress: Progress) -> Trained:
        """What the model itself does not allow is a shortcoming, so the result is never lost."""
        trainable = _trainable(artifact, self._source.layout)
        first = {name: artifact.tensors[name] for name, _ in trainable.values()}
        kept = partial(Trained, list(trainable), first)
        if not trainable:
            return kept()
        ones = {name: as_tensor(torch.ones_like(x.torch()), name) for name, x in first.items()}
        in_steps = dequantize(Artifact(artifact.tensors | ones, artifact.encodings))
        release_idle_memory()
        try:
            with ExitStack() as undo:
                floats, copy = self._copies(undo)
                copy.apply(artifact, in_steps)
                del in_steps
                scalings = _add_scalings(copy.layout, trainable, first)
                loss = partial(self._loss, floats.root, copy.layout.root)
                if not self._improve(loss, list(scalings.values()), progress):
                    return kept(note_of_dropped("trained scales"))
        except (StateError, OSError):  # Its files have changed, or cannot be read.
            raise
        except Exception as error:
            return kept(f"without trained scales: {why_no_gradients(error)}")
        scales = {name: as_tensor(each.scales().cpu(), name) for name, each in scalings.items()}
        return Trained(list(trainable), scales)

    def _copies(self, undo: ExitStack) -> tuple[Layout, QuantizedCopy]:
        floats = copy_of(self._source.layout, self._source.device, self._source.values)
        copy = undo.enter_context(closing(QuantizedCopy(floats)))
        for module in map(copy.layout.root.get_submodule, self._blocks):
            replace_forward(module, partial(_run_twice, module, module.forward), undo)
        return floats, copy

    def _improve(
        self, loss: Callable[..., _Loss], scalings: Sequence[_Scaling], progress: Progress
    ) -> bool:
        def judged() -> tuple[float, int]:
            losses = (loss(batch, share, True) for batch, share in self._batches if share)
            sums = [(total, len(rows)) for total, rows, _ in losses]
            return sum(total for total, _ in sums), sum(count for _, count in sums)

        to_beat, rows_to_judge = judged()
        if self._is_guarded and rows_to_judge < FEWEST_ROWS:
            return False
        fitted = [each for each in self._batches if each[1] < 1]
        count = min(len(fitted), _MOST_STEPS)
        optimizer = torch.optim.Adam([{"params": each.change} for each in scalings], eps=1e-12)
        for step in range(count):
            progress(step, count)
            with torch.enable_grad():
                _, rows, gradient = loss(*fitted[step * len(fitted) // count], False)
            optimizer.zero_grad()
            rows.backward(gradient, inputs=[each.change for each in scalings])
            for group, each in zip(optimizer.param_groups, scalings, strict=True):
                group["lr"] = each.rate * min(1, 2 * (1 - step / count))
                if each.change.grad is not None:  # It may overflow in F16.
                    each.change.grad.nan_to_num_(0, 0, 0)
            optimizer.step()
        progress(count, count)
        return not self._is_guarded or judged()[0] < to_beat

    def _loss(
        self,
        floats: torch.nn.Module,
        quantized: torch.nn.Module,
        batch: Arguments,
        share: float,
        is_held_out: bool,
    ) -> _Loss:
        device = self._source.device
        args, kwargs = batch if device is None else moved(batch, device)

        def rows_of(model: torch.nn.Module) -> tuple[torch.Tensor, bool]:
            rows, are_logits = output_rows(model(*args, **kwargs), kwargs.get("attention_mask"))
            return split_rows(rows, share)[is_held_out], are_logits

        with torch.no_grad():
            wanted, are_logits = rows_of(floats)
        rows, _ = rows_of(quantized)
        total, gradient = divergence_of(rows.detach(), wanted, are_logits)
        return total, rows, gradient


# The sum over some rows of the output, those rows, and the gradient for them.
_Loss = tuple[float, torch.Tensor, torch.Tensor]


def _run_twice(
    block: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Now, and again on the way back, so that its activations need not be kept."""

    def run() -> Any:
        with quick_products(block):  # The way back is outside the run's own.
            return forward(*map(_own_copy, args), **kwargs)

    return checkpoint(run, use_reentrant=False) if torch.is_grad_enabled() else run()


def _own_copy(argument: Any) -> Any:
    """A block may overwrite its hidden state."""
    return argument.clone() if isinstance(argument, torch.Tensor) else argument
