"""Takes one block through its steps, and under the guard, through them again if need be."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from quantd._report import Artifact
from quantd._tensors import as_tensor
from quantd._torch.checkpoint.export import tensors_of
from quantd._torch.model.devices import copies_of
from quantd._torch.sequential import guard
from quantd._torch.sequential.fitting import Fitted, Fitter, OutputGrams
from quantd._torch.sequential.gradients import Gradients
from quantd._torch.sequential.guard import Judge, Stages
from quantd._torch.sequential.plan import Plan
from quantd._torch.sequential.ranks import Ranks
from quantd._torch.sequential.recording import Recording
from quantd._torch.sequential.shifting import input_sums, shifted
from quantd._torch.sequential.source import Source
from quantd._torch.sequential.steps import consumers_of, layers_of, steps_of
from quantd._torch.sequential.token_weights import TokenWeights
from quantd._torch.sequential.twin import Twin
from quantd._torch.units.unit_names import Unit


@dataclass(frozen=True)
class Means:
    """What all the blocks of a run are fitted with."""

    source: Source
    ranks: Ranks
    plan: Plan
    fitter: Fitter
    recording: Recording
    gradients: Gradients | None
    scales_kv_cache: bool


class BlockFitter:
    """It holds the block's copies."""

    def __init__(self, means: Means, block: int, feeds_next: bool) -> None:
        self._means, self._block, self._feeds_next = means, block, feeds_next
        source, survey = means.source, means.plan.survey
        module = source.layout.root.get_submodule(survey.blocks[block])
        copies = means.ranks.all_succeed(lambda: copies_of(module, source.device, source.values))
        names = set(survey.layers[block])
        self._floats = source.layout.part(module, names, copies)
        self._shifts = [each for each in survey.shifts if each.consumers[0] in names]
        self._shifted_layers: set[str] = set()  # Those whose biases have changed.
        self._dense = names.intersection(survey.dense)
        self._units = means.plan.units[block + 1]
        self._steps = steps_of(self._floats, survey, self._units)
        self._token_weights = TokenWeights()

    def fit(self) -> Iterator[Fitted]:
        """Yields results that are final. Then the recording moves on to the block's outputs."""
        if self._means.plan.is_guarded and self._units:
            yield self._guarded()
            return
        output_grams, _ = self._output_grams()
        self._shift(lambda: True)
        with closing(self._twin(Stages())) as twin:
            is_run_again = self._feeds_next or self._means.scales_kv_cache
            yield from self._through(twin, self._steps, Stages(), output_grams, is_run_again)
            yield self._finish(twin)

    def _guarded(self) -> Fitted:
        ranks, recording = self._means.ranks, self._means.recording
        output_grams, unhelpful = self._output_grams()
        batches, masks = recording.batches(self._block, only_held_out=True), recording.masks
        judge = ranks.all_succeed(
            partial(Judge, self._floats.root, batches, masks, self._gradient_of, bool(output_grams))
        )
        can_judge = sum(ranks.each(lambda: judge.rows)) >= guard.FEWEST_ROWS

        def loss_of(twin: Twin) -> float:
            return sum(ranks.each(partial(judge.loss, twin.quantized)))

        def nearest_loss() -> float:
            with closing(self._twin(guard.NEAREST, is_baseline=True)) as twin:
                self._all_of(twin, [self._units], guard.NEAREST, {})
                return loss_of(twin)

        def is_best_yet() -> bool:
            losses.append(nearest_loss())
            return losses[-1] < min(losses[:-1])

        losses = [nearest_loss()] if can_judge else []
        unshifted = self._shift(is_best_yet if can_judge else lambda: False)
        attempts = [*guard.ATTEMPTS, guard.NEAREST] if can_judge else [guard.NEAREST]
        for stages in attempts:
            with closing(self._twin(stages)) as twin:
                fitted = self._all_of(twin, self._steps, stages, output_grams)
                if stages is guard.NEAREST or loss_of(twin) <= min(losses):
                    fitted.add(self._finish(twin))
                    break
        fitted.drop(unshifted, "the shift of its input")
        if stages.dropped:
            fitted.drop(None, stages.dropped)
            fitted.refitted.append(self._means.plan.survey.blocks[self._block])
        else:
            fitted.drop(unhelpful, "passing errors across rows")
        return fitted

    def _shift(self, helps: Callable[[], bool]) -> list[str]:
        """Makes each shift in turn, and keeps it if it then `helps`. Returns the others' layers."""
        if not self._shifts:
            return []
        ranks, recording = self._means.ranks, self._means.recording
        data = recording.batches(self._block), recording.masks, self._token_weights
        by_rank = ranks.each(partial(input_sums, self._floats, self._shifts, *data))
        unshifted = []
        for shift, *sums in zip(self._shifts, *by_rank, strict=True):
            before = self._floats
            total = torch.stack(sums).sum(0)
            self._floats, layers = ranks.all_succeed(partial(shifted, before, shift, total))
            if helps():
                self._shifted_layers |= layers
            else:
                self._floats = before
                unshifted += shift.consumers
        return unshifted

    def _gradient_of(self, batch: int) -> torch.Tensor | None:
        gradients = self._means.gradients
        return None if gradients is None else gradients.at_output(self._block, batch)

    def _twin(self, stages: Stages, is_baseline: bool = False) -> Twin:
        """The baseline needs no Gram matrices, and all the batches only for static scales."""
        recording, fitter = self._means.recording, self._means.fitter
        sees_all = not is_baseline or self._means.plan.has_static_scales
        batches = partial(recording.batches, self._block, only_held_out=not sees_all)
        corrects = stages.aims_beyond_layer and fitter.corrects
        weights = self._token_weights if stages.aims_beyond_layer else TokenWeights()
        return Twin(
            self._floats, self._dense, recording.masks, batches, corrects, weights, not is_baseline
        )

    def _all_of(
        self, twin: Twin, steps: Sequence[Sequence[Unit]], stages: Stages, grams: OutputGrams
    ) -> Fitted:
        whole = Fitted()
        for fitted in self._through(twin, steps, stages, grams, emulates_last=True):
            whole.add(fitted)
        return whole

    def _through(
        self,
        twin: Twin,
        steps: Sequence[Sequence[Unit]],
        stages: Stages,
        output_grams: OutputGrams,
        emulates_last: bool,
    ) -> Iterator[Fitted]:
        ranks, fitter = self._means.ranks, self._means.fitter
        tensors = tensors_of(fitter.options, self._floats)
        for step in steps:
            observe = partial(twin.observe, self._quantized_of(step))
            fitted = fitter.fit(step, tensors, *ranks.all_succeed(observe), output_grams, stages)
            yield fitted
            if step is not steps[-1] or emulates_last:
                ranks.all_succeed(partial(self._emulate, twin, fitted.artifact))
            del fitted

    def _emulate(self, twin: Twin, artifact: Artifact) -> None:
        twin.apply(artifact, self._means.fitter.dequantized(artifact))

    def _finish(self, twin: Twin) -> Fitted:
        """Returns any scales of the key-value cache, and shifted layers that are in no unit."""
        means = self._means
        last = Fitted(twin.kv_scales(means.ranks)) if means.scales_kv_cache else Fitted()
        apart = self._shifted_layers - layers_of(self._units)
        for name, slot in self._floats.slots.items():
            if slot.layer in apart:
                last.artifact.tensors[name] = as_tensor(slot.whole.detach().cpu().clone(), name)
        outputs = twin.outputs(with_floats=means.plan.follows_floats(means.fitter.corrects))
        means.ranks.all_succeed(partial(means.recording.advance, self._block, outputs))
        return last

    def _quantized_of(self, units: Sequence[Unit]) -> set[str]:
        return consumers_of(units).intersection(self._means.plan.matched)

    def _output_grams(self) -> tuple[OutputGrams, Collection[str]]:
        """Those that are to be used, and the layers that theirs did not help."""
        means = self._means
        names = sorted(self._quantized_of(self._units) & self._dense)
        triangles: dict[str, Any] = {}
        if means.gradients is None or means.gradients.shortcoming or not names:
            return triangles, ()
        found = means.gradients.of_layers(self._block, self._floats, names, means.ranks)
        self._token_weights = found.token_weights
        for name in names:
            gram = found.grams.pop(name)
            helps = partial(guard.helps_across_rows, gram, found.held_out.pop(name))
            if not means.plan.is_guarded or means.ranks.first(helps):
                triangles[name] = gram.take_triangle()
        return triangles, set(names) - triangles.keys()
