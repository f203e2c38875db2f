"""A block of the float model, beside a copy of it that is quantized step by step.

Two hidden states go through the blocks for each batch: the float model's through the original, and
the quantized model's through the copy. For each step's layers, in the order that they run:

1. `observe` runs the copy, and sums the ranges and Gram matrices of the layers' inputs. These
   include the errors of all that was quantized before, as the inputs will at inference. It also
   runs the original, whose outputs are the targets of the least-squares `correction`.
2. The server quantizes the corrected weights, and `apply` has the copy emulate the result.

Fitting a layer on quantized inputs to float outputs is known as asymmetric reconstruction (Nagel et
al., 2020, "Up or Down? Adaptive Rounding for Post-Training Quantization").
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from quantd._report import Artifact
from quantd._tensors import Tensor
from quantd._torch.model.layout import Layer, Layout
from quantd._torch.model.padding import Masks
from quantd._torch.observe.hooks import first_argument
from quantd._torch.sequential.blocks import Call, StopForwardError
from quantd._torch.sequential.correction import Captured, Correction, residual_writers
from quantd._torch.sequential.kv_scales import observed_kv_scales
from quantd._torch.sequential.observation import Observation
from quantd._torch.sequential.quantized_copy import QuantizedCopy
from quantd._torch.sequential.ranks import Ranks
from quantd._torch.sequential.token_weights import RowCounts, TokenWeights


class Batch(NamedTuple):
    """A block's call, with its hidden state in the float model and in the quantized one."""

    number: int
    call: Call
    floats: torch.Tensor
    quantized: torch.Tensor
    held_out: float  # The share of its rows.


@contextmanager
def _capturing(
    hidden: torch.Tensor, layers: Collection[Layer], until: Collection[str]
) -> Iterator[Captured]:
    """Ends the call early, once all the layers in `until` have their inputs, if there are any."""
    captured = Captured(hidden)

    def keep_input(name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        captured.inputs[name] = first_argument(args, kwargs)
        if until and captured.inputs.keys() >= set(until):
            raise StopForwardError

    def keep_output(name: str, module: torch.nn.Module, args: Any, output: Any) -> None:
        captured.outputs[name] = output.clone()

    with ExitStack() as hooks:
        for layer in layers:
            module, keep = layer.weight.module, hooks.enter_context
            keep(
                module.register_forward_pre_hook(partial(keep_input, layer.name), with_kwargs=True)
            )
            keep(module.register_forward_hook(partial(keep_output, layer.name)))
        try:
            yield captured
        except StopForwardError as stop:
            # Its frames refer back to it, and would keep the batch until the next collection.
            stop.__traceback__ = None


class Twin:
    def __init__(
        self,
        block: Layout,
        dense: Collection[str],
        masks: Masks,
        batches: Callable[[], Iterator[Batch]],
        corrects: bool,
        token_weights: TokenWeights,
        with_grams: bool,
    ) -> None:
        """`dense` are the layers that take every token once."""
        self._masks = masks
        self._token_weights = token_weights
        self._with_grams = with_grams
        self._batches = batches
        self._corrects = corrects
        self._float = block
        self._quantized = QuantizedCopy(block)
        self._copy = self._quantized.layout
        self.quantized = self._copy.root
        self._dense = [name for name in block.layers if name in dense]
        self._writers: list[str] | None = None

    def observe(self, names: Collection[str]) -> tuple[Observation, dict[str, Correction]]:
        """Calibrates those layers of the copy."""
        part = self._copy.part(self._copy.root, names)
        linear = [name for name in self._dense if name in names]
        until = linear if len(linear) == len(part.layers) else []
        corrections: dict[str, Correction] = {}
        captured = until
        if self._corrects and linear:
            writers = self._residual_writers()
            corrections = {name: Correction(self._float.layers[name], writers) for name in linear}
            captured = list({*linear, *writers})
        originals = [self._float.layers[name] for name in captured]
        copies = [self._copy.layers[name] for name in captured]
        with ExitStack() as stack:
            observation = Observation(part, self._masks, stack, self._with_grams)
            for batch in self._batches() if part.layers else ():
                counts = RowCounts(batch.number, batch.held_out, self._token_weights)
                observation.begin_pass(counts)
                with self._masks.within(batch.call.scope):
                    with _capturing(batch.quantized, copies, until) as in_copy:
                        batch.call.run(self._copy.root, batch.quantized)
                    observation.end_pass()
                    if not corrections:
                        continue
                    with _capturing(batch.floats, originals, linear) as in_float:
                        batch.call.run(self._float.root, batch.floats)
                    for name, correction in corrections.items():
                        padding = self._masks.padding(in_copy.inputs.get(name, batch.floats))
                        correction.add(in_float, in_copy, padding, counts)
        return observation, corrections

    def apply(self, artifact: Artifact, dequantized: Mapping[str, Tensor]) -> None:
        """Makes the copy emulate these quantized layers, as well as those of earlier steps."""
        self._quantized.apply(artifact, dequantized)

    def outputs(self, with_floats: bool) -> Iterator[tuple[Any, Any]]:
        """For each batch, the float block's and the copy's."""
        for batch in self._batches():
            floats = batch.call.run(self._float.root, batch.floats) if with_floats else None
            yield floats, batch.call.run(self._copy.root, batch.quantized)

    def kv_scales(self, ranks: Ranks) -> Artifact:
        """Of the copy as it is, which then uses them."""

        def run() -> None:
            for batch in self._batches():
                batch.call.run(self._copy.root, batch.quantized)

        scales = observed_kv_scales(self._copy, run, ranks)
        self.apply(scales, {})
        return scales

    def close(self) -> None:
        self._quantized.close()

    def _residual_writers(self) -> list[str]:
        if self._writers is None:
            _, call, hidden, *_ = next(self._batches())
            with _capturing(hidden, [self._float.layers[n] for n in self._dense], ()) as captured:
                result = call.run(self._float.root, hidden)
            self._writers = residual_writers(hidden, captured.outputs, result)
        return self._writers
