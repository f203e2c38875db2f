"""Finds the gradients of the float model's loss at each block's output, a block at a time.

A sweep forward keeps the blocks' inputs. The rest of the model then gives the gradient at the last
block's output, and a sweep back runs each block again to pass it on. A block whose output is not
the next one's input, as an encoder's last is, answers for its own output's squared error.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from quantd._errors import InvalidInputError, StateError
from quantd._torch.model.batches import Arguments, main_output
from quantd._torch.model.devices import copies_of, release_idle_memory
from quantd._torch.sequential.blocks import Call, skip_blocks
from quantd._torch.sequential.fisher import sampled_gradient
from quantd._torch.sequential.gradients import Gradients
from quantd._torch.sequential.ranks import Ranks
from quantd._torch.sequential.recording import Recording
from quantd._torch.sequential.source import Source
from quantd._torch.sequential.spill import Spill
from quantd._torch.sequential.survey import Survey
from quantd._torch.units.units import is_out_of_memory

# In tokens for each channel of the hidden state. More gain little, and take room for every block.
_FEWEST_TOKENS, _ENOUGH_TOKENS = 2, 8
_AFFORDABLE_TOKENS = 16384  # For any width.


def sampled_batches(count: int, tokens: int, width: int) -> set[int]:
    """Those of `count` whose gradients are fitted to. None, if they have too few tokens."""
    if tokens < _FEWEST_TOKENS * width:
        return set()
    step = max(1, tokens // max(_AFFORDABLE_TOKENS, _ENOUGH_TOKENS * width))
    # One of each run of `step`, at a place that moves, so that all ranks have some.
    return {n for n in range(count) if n % step == n // step % step}


def gradients_of(
    source: Source, ranks: Ranks, survey: Survey, recording: Recording, own: Mapping[int, Arguments]
) -> Gradients:
    """For enough of the batches, and for those held out. This rank has `own`."""
    total = sum(ranks.each(recording.tokens))
    count = sum(ranks.each(lambda: len(own)))
    sampled = sampled_batches(count, total, survey.state_width)
    chosen = {n: batch for n, batch in own.items() if n in sampled or recording.held_out[n]}
    gradients = Gradients.empty(recording)
    failures = ranks.each(_Sweep(source, survey, recording, gradients, chosen, bool(sampled)).run)
    ranks.all_succeed(gradients.save)
    fewest = _FEWEST_TOKENS * survey.state_width
    too_few = f"that needs {fewest:,} tokens for this model, and there are {total:,}"
    gradients.shortcoming = next(filter(None, failures), "") if sampled else too_few
    return gradients


@dataclass(frozen=True)
class _Sweep:
    source: Source
    survey: Survey
    recording: Recording
    gradients: Gradients
    batches: Mapping[int, Arguments]
    is_for_layers: bool  # Else only for the guard.

    def run(self) -> str | None:
        """Returns why not, if the model has no gradients."""
        if not self.batches:
            return None
        inputs, last = self.recording.spill("sweep"), len(self.survey.blocks) - 1
        try:
            for block in range(last + 1):
                self._forward(block, inputs)
            with self.source.running():
                for number in self.batches:
                    self._at_end(number, inputs.get(f"{last + 1} {number}", None))
            for block in range(last, -1, -1):
                self._back(block, inputs)
        except Exception as error:
            if not _is_models_own(error):
                raise
            return why_no_gradients(error)
        finally:
            inputs.delete()
        return None

    def _forward(self, block: int, inputs: Spill) -> None:
        module, is_last = self._copy_of(block), block == len(self.survey.blocks) - 1
        for number in self.batches:
            call, hidden = self._call(block, number, inputs)
            output = call.run(module, hidden)
            if not isinstance(output, torch.Tensor):
                raise InvalidInputError(f"a block returns a {type(output).__name__}")
            if is_last or self.recording.call(block + 1, number)[1] is None:
                inputs[f"{block + 1} {number}"] = (
                    output if self.source.device is None else output.cpu()
                )
            else:
                noise = torch.randn(output.shape, generator=_generator(number))
                self.gradients.keep(block, number, noise)

    def _at_end(self, number: int, last_output: torch.Tensor) -> None:
        modules = self.survey.modules(self.source.layout.root)
        find = partial(_gradient_at_last, self.source.layout.root, modules, self.batches[number])
        try:
            gradient = find(last_output, self.survey.skipped, _generator(number))
        except Exception as error:  # It may read more of the blocks, such as their routers' logits.
            if not self.survey.skipped or not _is_models_own(error):
                raise
            gradient = find(last_output, (), _generator(number))
        self.gradients.keep(len(modules) - 1, number, gradient)

    def _back(self, block: int, inputs: Spill) -> None:
        module = self._copy_of(block)
        for place, number in enumerate(self.batches):
            is_needed = block > 0 and (block - 1, number) not in self.gradients
            # One pass shows whether `of_layers` can be done.
            if is_needed or (place == 0 and self.is_for_layers):
                call, hidden = self._call(block, number, inputs)
                gradient = self.gradients.at_input(module, call, hidden, block, number)
                if is_needed:
                    self.gradients.keep(block - 1, number, gradient)

    def _copy_of(self, block: int) -> torch.nn.Module:
        release_idle_memory()
        module = self.source.layout.root.get_submodule(self.survey.blocks[block])
        copies = copies_of(module, self.source.device, self.source.values)
        copy: torch.nn.Module = copies[id(module)]
        return copy

    def _call(self, block: int, number: int, inputs: Spill) -> tuple[Call, torch.Tensor]:
        call, hidden = self.recording.call(block, number)
        if hidden is None:
            hidden = inputs.get(f"{block} {number}", self.source.device)
        return call, hidden


def _generator(batch: int) -> torch.Generator:
    return torch.Generator().manual_seed(batch)


def _is_models_own(error: Exception) -> bool:
    """To go on after any other would make the result depend on the machine."""
    return not (isinstance(error, StateError | OSError) or is_out_of_memory(error))


def why_no_gradients(error: Exception) -> str:
    reason = str(error).partition("\n")[0]
    return f"the model's gradients cannot be taken ({type(error).__name__}: {reason})"


def _gradient_at_last(
    root: torch.nn.Module,
    modules: Sequence[torch.nn.Module],
    batch: Arguments,
    last_output: torch.Tensor,
    skipped: Sequence[int | None],
    generator: torch.Generator,
) -> torch.Tensor:
    """The gradient at the last block's output, from a pass in which that block gives it."""
    leaf = last_output.detach().requires_grad_()

    def give(module: torch.nn.Module, args: Any, output: Any) -> Any:
        torch.set_grad_enabled(True)  # For the rest of the pass.
        hidden = leaf.to(main_output(output).device, copy=True)
        return hidden if isinstance(output, torch.Tensor) else (hidden, *tuple(output)[1:])

    with ExitStack() as undo, torch.no_grad():
        skip_blocks(modules, skipped, undo)
        undo.enter_context(modules[-1].register_forward_hook(give))
        output = root(*batch[0], **batch[1])
        rows, gradient = sampled_gradient(output, batch[1].get("attention_mask"), generator)
        return torch.autograd.grad(rows, leaf, gradient)[0]
