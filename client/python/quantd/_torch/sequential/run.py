"""Quantizes a model block by block, each calibrated on the quantized blocks before it.

This is the order of work in GPTQ (Frantar et al., 2022, "GPTQ: Accurate Post-Training Quantization
for Generative Pre-trained Transformers"). A layer is fitted to the inputs that it will really get,
and only one block's weights and one step's Gram matrices need be in memory at a time.

1. Rank 0 opens the output's work folder, and makes the `plan` unless an earlier run has left one.
2. Each rank records the blocks' arguments for its share of the batches. That pass also calibrates
   the layers that are in no block, which are the first stage.
3. If the recipe passes errors across rows, a `sweep` forward and back finds the gradients.
4. Each block is a stage, and is quantized in steps. Its results are written, its outputs become the
   next block's hidden states, and only then is the stage recorded as finished.
5. If the recipe says so, rank 0 trains the scales of the whole result, and writes them again.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from quantd._errors import InvalidInputError, StateError
from quantd._files import PathLike
from quantd._options import Options
from quantd._progress import progress_bar
from quantd._report import MIN_SQNR, Artifact, Emulator, Report
from quantd._service import Service
from quantd._tensors import LazyTensor
from quantd._torch.checkpoint.comparison import compare
from quantd._torch.checkpoint.export import prepared, tensors_of
from quantd._torch.model.batches import Arguments, arguments_of, evaluating
from quantd._torch.model.devices import CPU, moved
from quantd._torch.model.precision import quick_products
from quantd._torch.sequential import results
from quantd._torch.sequential.block_fitter import BlockFitter, Means
from quantd._torch.sequential.fitting import Fitted, Fitter
from quantd._torch.sequential.forecast import (
    layer_bytes,
    needs_of,
    spare_gpu_bytes,
    why_scales_stay,
)
from quantd._torch.sequential.gradients import Gradients
from quantd._torch.sequential.guard import NEAREST, Stages
from quantd._torch.sequential.held_out import held_out_shares
from quantd._torch.sequential.kv_scales import planned_kv_scales
from quantd._torch.sequential.observation import Observation
from quantd._torch.sequential.output import PartialOutput, Progress
from quantd._torch.sequential.plan import Plan, make_plan
from quantd._torch.sequential.ranks import Ranks, joined
from quantd._torch.sequential.recording import Recording
from quantd._torch.sequential.source import Source, digest_of, opened
from quantd._torch.sequential.steps import consumers_of
from quantd._torch.sequential.sweep import gradients_of
from quantd._torch.sequential.trained_scales import ScaleTrainer, Trained


@dataclass(frozen=True)
class SequentialOptions:
    """See `Client.quantize_sequentially`."""

    correction: float
    device: str | int | torch.device | None
    distributed: bool
    restart: bool
    kv_cache: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.correction <= 1:
            raise InvalidInputError(f"correction is {self.correction}; give a share from 0 to 1")
        if self.kv_cache not in (None, "fp8"):
            raise InvalidInputError(f'kv_cache is {self.kv_cache!r}; give "fp8", or leave it out')


def quantize_sequentially(
    service: Service,
    model: torch.nn.Module | PathLike,
    batches: Iterable[Any],
    options: Options,
    settings: SequentialOptions,
) -> Report:
    # Every layer that can have a Gram matrix will: that leaves idle experts and convolutions.
    rules = [{**r, "allow_missing_gram": True} for r in options.loaded_recipe().get("rules", ())]
    options = replace(options, recipe={"rules": rules}, group_size=None)
    with ExitStack() as stack:
        ranks = stack.enter_context(joined(settings.distributed))
        stack.enter_context(torch.inference_mode(False))
        source = ranks.all_succeed(lambda: stack.enter_context(opened(model, settings.device)))
        root = source.layout.root
        calls = ranks.all_succeed(lambda: arguments_of(root, batches))
        calls = calls if source.is_in_memory else moved(calls, CPU)
        for context in (evaluating(root), torch.no_grad()):
            stack.enter_context(context)
        options = stack.enter_context(prepared(source.completed(options), source.layout))
        with quick_products(root):
            report = _Run(service, ranks, source, calls, options, settings).report()
        if options.verify and (output := options.output) is not None:
            first = [calls[0][0] or calls[0][1]]
            check = partial(compare, source.original, output, first, MIN_SQNR, False)
            report.verification = ranks.first(check)
        return report


class _Run:
    def __init__(
        self,
        service: Service,
        ranks: Ranks,
        source: Source,
        batches: Sequence[Arguments],
        options: Options,
        settings: SequentialOptions,
    ) -> None:
        self._service = service
        self._ranks = ranks
        self._source = source
        self._batches = batches
        self._options = options
        self._settings = settings
        self._tensors = tensors_of(options, source.layout, source.read)
        self._kv_scales: dict[str, LazyTensor] = {}
        if settings.kv_cache:
            self._kv_scales = ranks.all_succeed(partial(planned_kv_scales, source, batches[0]))
        self._output: PartialOutput | None = None
        self._progress = Progress()
        self._stage = Progress()  # What the stage that is under way has added.
        self._kept: Fitted | None = None  # The whole result, where the report needs it.

    def report(self) -> Report:
        options, ranks = self._options, self._ranks
        identity = self._checked_identity()
        with ExitStack() as stack:
            self._progress, scratch = ranks.first(partial(self._begin, identity, stack))
            plan = self._progress.plan
            assert plan is not None
            if options.dry_run:
                return results.dry_report_of(plan, self._settings.correction > 0)
            if options.output is None or (self._source.is_in_memory and not self._progress.stages):
                self._kept = Fitted()
            folder = scratch or Path(stack.enter_context(tempfile.TemporaryDirectory("-quantd")))
            shares = held_out_shares(self._batches)
            own = {number: shares[number] * plan.is_guarded for number in self._own_batches()}
            name, durable = f"rank-{ranks.rank}", scratch is not None
            recording = Recording(self._source, plan.survey, own, folder, name, durable)
            with closing(recording):
                self._quantize(plan, recording)
            if plan.trains_scales:
                self._train_scales(plan)
            report = results.report_of(plan, self._progress, self._settings.correction > 0)
            self._on_output(PartialOutput.commit)
        if self._kept is None:
            report._emulator = Emulator(results.refuse_to_emulate)
            return report
        kept = (self._kept.artifact, self._tensors)
        if options.output is None:
            report.artifact = results.with_floats(*kept)
        report._emulator = Emulator(partial(results.emulate, self._service, *kept, options.timeout))
        return report

    def _checked_identity(self) -> dict[str, str]:
        """What the result depends on, besides the options. The ranks must agree on both."""
        count, options = self._ranks.count, self._options
        if len(self._batches) < count:
            raise InvalidInputError(
                f"{count} ranks cannot share {len(self._batches)} batches; give each rank all of "
                "them, and at least one for each rank"
            )
        if count == 1 and (options.output is None or options.dry_run):
            return {}
        leaves = torch.utils._pytree.tree_leaves([(a, sorted(k.items())) for a, k in self._batches])
        identity = {
            "the batches": digest_of(leaves),
            "the correction": repr(float(self._settings.correction)),
            "the key-value cache": str(self._settings.kv_cache),
            "the number of ranks": str(count),
            **self._ranks.all_succeed(self._source.identity),
        }
        # Each machine may have its own copy of the files, and its own paths.
        shared = {what: each for what, each in identity.items() if not what.startswith("the file ")}
        shared["the options"] = replace(
            options, output=None, assets=None, verify=False, source_files=()
        ).to_native()
        for rank, theirs in enumerate(found := self._ranks.each(lambda: shared)):
            for what in (what for what in theirs if theirs[what] != found[0].get(what)):
                raise InvalidInputError(
                    f"ranks 0 and {rank} differ in {what}; give every rank the same arguments"
                )
        return identity

    def _begin(self, identity: Mapping[str, str], stack: ExitStack) -> tuple[Progress, Path | None]:
        """On rank 0. Returns what is done already, with the plan, and where the ranks may write."""
        options, output = self._options, None
        if options.output is not None and not options.dry_run:
            output = self._output = PartialOutput(options, identity, self._settings.restart)
            stack.enter_context(output.closing())
        progress = Progress()
        if output is not None:
            progress.add(output.earlier)
            results.finished({"layers": progress.reports}, options.min_sqnr)
        tensors = self._tensors | self._kv_scales
        with self._service.temporary_session() as session:
            service = replace(self._service, session=session)
            plan = progress.plan or make_plan(
                service, self._source, tensors, self._batches, options
            )
            if progress.plan is None and plan.trains_scales:
                plan = replace(plan, untrained=why_scales_stay(self._source, plan, self._batches))
            corrects = plan.corrects(self._settings.correction)
            needs = needs_of(self._source, plan, self._batches, corrects)
            if output is not None:
                output.begin(service, tensors, plan, needs.disk)
        forecast = needs.added_to(plan.report["forecast"])
        progress.plan = replace(plan, report={**plan.report, "forecast": forecast})
        return progress, None if output is None else output.scratch

    def _quantize(self, plan: Plan, recording: Recording) -> None:
        ranks, count = self._ranks, len(plan.survey.blocks)
        fitter = Fitter(
            self._service,
            ranks,
            plan,
            self._options,
            self._settings.correction,
            self._source.device,
        )
        first = max(self._progress.stages - 1, 0)
        sizes = layer_bytes(self._source.layout)
        ends = [0, *accumulate(sum(map(sizes.__getitem__, each)) for each in plan.survey.layers)]
        self._record(plan, fitter, recording, first)
        gradients = self._gradients(plan, recording, first)
        means = Means(
            self._source, ranks, plan, fitter, recording, gradients, bool(self._kv_scales)
        )
        recording.room = spare_gpu_bytes(self._source, plan) // 2
        wanted = self._options.progress if ranks.rank == 0 else False
        with progress_bar("quantizing blocks", wanted) as bar:
            tell = bar or (lambda done, total: None)
            ranks.first(partial(tell, ends[first], ends[-1]))
            for block in range(first, count):
                self._quantize_block(means, block)
                self._end_stage(block + 2)
                recording.forget_earlier()
                ranks.first(partial(tell, ends[block + 1], ends[-1]))
        if gradients is not None:
            gradients.delete()

    def _record(self, plan: Plan, fitter: Fitter, recording: Recording, first: int) -> None:
        """For the blocks from `first` on. It is also the stage of the layers in no block."""
        ranks, layout = self._ranks, self._source.layout
        units = [] if self._progress.stages else plan.units[0]
        with ExitStack() as hooks:
            part = layout.part(layout.root, consumers_of(units).intersection(plan.matched))
            observation = Observation(part, recording.masks, hooks)
            own = self._own_batches()
            ranks.all_succeed(partial(recording.record, own, first, observation.end_pass))
        if units:
            is_unjudged = plan.is_guarded and not any(held_out_shares(self._batches))
            stages = NEAREST if is_unjudged else Stages()
            fitted = fitter.fit(units, self._tensors, observation, {}, {}, stages)
            if is_unjudged:
                fitted.drop(None, stages.dropped)
                fitted.refitted.append("the layers in no block")
            self._accept(fitted)
            self._end_stage(1)

    def _own_batches(self) -> dict[int, Arguments]:
        return dict(list(enumerate(self._batches))[self._ranks.rank :: self._ranks.count])

    def _gradients(self, plan: Plan, recording: Recording, first: int) -> Gradients | None:
        """For the blocks from `first` on. An earlier run has left them, if it finished any."""
        if not plan.needs_gradients or not any(plan.units[first + 1 :]):
            return None
        if first:
            return Gradients.saved(recording, shortcoming=self._progress.no_gradients)
        found = gradients_of(self._source, self._ranks, plan.survey, recording, self._own_batches())
        self._stage.no_gradients = found.shortcoming
        return found

    def _quantize_block(self, means: Means, block: int) -> None:
        """Its copies are gone on return, before those of the next block are made."""
        feeds_next = any(self._ranks.each(partial(means.recording.is_chained, block + 1)))
        if not (means.plan.units[block + 1] or feeds_next or self._kv_scales):
            means.recording.advance(block, ())
            return
        for fitted in BlockFitter(means, block, feeds_next).fit():
            self._accept(fitted)

    def _train_scales(self, plan: Plan) -> None:
        """It is no stage of its own: a resumed run starts again from the scales that were kept."""

        def train() -> Trained:
            output, wanted = self._output, self._options.progress
            whole = (
                (self._kept or Fitted()).artifact if output is None else output.kept(self._progress)
            )
            dequantize = partial(
                self._service.dequantize, progress=False, timeout=self._options.timeout
            )
            trainer = ScaleTrainer(self._source, plan.survey.blocks, self._batches, plan.is_guarded)
            with progress_bar("training scales", not callable(wanted) and wanted, "step") as bar:
                return trainer.train(whole, dequantize, bar or (lambda done, total: None))

        trained = self._ranks.first(train)
        scales = Artifact(trained.scales, [])
        self._on_output(lambda output: output.write(scales))
        if self._kept is not None:
            self._kept.add(Fitted(scales))
        if trained.shortcoming:
            self._progress.note_fallback(trained.layers, trained.shortcoming)

    def _accept(self, fitted: Fitted) -> None:
        try:
            results.finished({"layers": fitted.reports}, self._options.min_sqnr)
        except StateError:  # A resumed run would come to the same end.
            self._on_output(lambda output: output.close(keep=False))
            raise
        self._on_output(lambda output: output.write(fitted.artifact))
        if self._progress.plan is not None and self._progress.plan.trains_scales:
            self._on_output(lambda output: output.keep(fitted.artifact))
            self._stage.encodings += fitted.artifact.encodings
        if self._kept is not None:
            self._kept.add(fitted)
        self._stage.add_findings(fitted)

    def _end_stage(self, stages: int) -> None:
        stage, self._stage = replace(self._stage, stages=stages), Progress()
        self._ranks.all_succeed(self._source.check_unchanged)
        self._on_output(lambda output: output.checkpoint(stage))
        self._progress.add(stage)

    def _on_output(self, action: Callable[[PartialOutput], None]) -> None:
        self._ranks.first(lambda: None if self._output is None else action(self._output))
