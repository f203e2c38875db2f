"""All that is settled before the long part: the blocks, the units, and each layer's rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantd._errors import warn
from quantd._options import Options, unit_list
from quantd._scheme import has_static_scale
from quantd._service import Service, matched_layers, native_model
from quantd._tensors import LazyTensor
from quantd._torch.checkpoint.export import with_units
from quantd._torch.model.batches import Arguments
from quantd._torch.sequential import guard
from quantd._torch.sequential.held_out import held_out_shares, sequences_in
from quantd._torch.sequential.sensitivity import with_sensitivities
from quantd._torch.sequential.source import Source
from quantd._torch.sequential.steps import consumers_of, within
from quantd._torch.sequential.survey import Survey, survey
from quantd._torch.units.unit_names import Unit

_SENSITIVITY_BATCHES = 8


@dataclass(frozen=True)
class Plan:
    """Plain data, which ranks share and a resumed run reads back."""

    survey: Survey
    matched: list[str]  # The layers to quantize.
    # Those of the layers in no block, and then those of each block. None reaches beyond its own.
    units: list[list[Unit]]
    recipe: dict[str, Any]  # With the formats that were chosen for `target_bits`.
    report: dict[str, Any]  # Of a dry run.
    untrained: str = ""  # Why scales that the recipe would train cannot be.
    pooled_sequences: int | None = None  # Their number, if the guard counts those and not tokens.

    @classmethod
    def of_json(cls, fields: Mapping[str, Any]) -> Plan:
        return cls(**{**fields, "survey": Survey.of_json(fields["survey"])})

    @property
    def is_guarded(self) -> bool:
        return any(rule.get("guard") for rule in self.recipe["rules"])

    @property
    def needs_gradients(self) -> bool:
        roundings = (rule.get("rounding", {}) for rule in self.recipe["rules"])
        return any(rounding.get("gptq", {}).get("across_rows") for rounding in roundings)

    @property
    def trains_scales(self) -> bool:
        return not self.untrained and any(rule.get("train_scales") for rule in self.recipe["rules"])

    @property
    def has_static_scales(self) -> bool:
        return any(has_static_scale(rule.get("activations", {})) for rule in self.recipe["rules"])

    @property
    def most_rows(self) -> int | None:
        """That a layer's observed rows count for."""
        return self.pooled_sequences and self.pooled_sequences * guard.ROWS_OF_A_SEQUENCE

    @property
    def uncorrected(self) -> str:
        """Why the correction must be left out. Empty if it need not be."""
        fewest = guard.FEWEST_SEQUENCES_TO_CORRECT
        if self.pooled_sequences is None or self.pooled_sequences >= fewest:
            return ""
        return (
            f"a model that pools its tokens needs {fewest} sequences for it, and there are "
            f"{self.pooled_sequences}"
        )

    def corrects(self, strength: float) -> bool:
        return strength > 0 and not self.uncorrected

    def follows_floats(self, corrects: bool) -> bool:
        """Whether the float model's hidden states go through the blocks too."""
        return corrects or self.is_guarded or self.needs_gradients

    def settled(self, options: Options) -> Options:
        """For another dry run, which chooses nothing."""
        units = [unit for place in self.units for unit in place]
        return replace(_dry(options), recipe=self.recipe, units=units, target_bits=None)


def _shifts_inputs(recipe: Mapping[str, Any]) -> bool:
    return any(rule.get("shift_inputs") for rule in recipe["rules"])


def _dry(options: Options) -> Options:
    return replace(
        options, dry_run=True, assume_ranges=True, verify=False, min_sqnr=None, progress=False
    )


def make_plan(
    service: Service,
    source: Source,
    tensors: Mapping[str, LazyTensor],
    batches: Sequence[Arguments],
    options: Options,
) -> Plan:
    """Finds what is wrong with the recipe or the output. `service` has an empty session."""
    layout, given = source.layout, options.loaded_recipe()
    recipe = given
    if not (options.dry_run or any(held_out_shares(batches))):
        recipe = {"rules": list(map(guard.for_nearest, recipe["rules"]))}
        options = replace(options, recipe=recipe)
    matched = set(matched_layers(tensors, options))
    folds = any(
        rule.get("transforms") or "smoothquant" in rule["method"] for rule in recipe["rules"]
    )
    found = survey(
        source,
        batches[0],
        matched,
        units=options.units is None,
        producers=folds,
        shifts=_shifts_inputs(recipe),
    )
    places = [set(layers) for layers in found.layers]
    outside = {slot.layer for slot in layout.slots.values()}.difference(*places)
    if (count := len(outside & matched)) > max(2, len(matched) / 2):
        warn(
            f"{count} of {len(matched)} layers are in no list of blocks that run once, so they are "
            "calibrated together, on the float model"
        )

    units = found.units if options.units is None else unit_list(options.units)
    units = service.units(with_units(service, replace(options, units=units), layout))
    if options.target_bits is not None and source.is_in_memory:
        units = with_sensitivities(units, layout, batches[:_SENSITIVITY_BATCHES])
    units += [{"consumers": [{"layer": name}]} for name in sorted(matched - consumers_of(units))]
    units = [unit for unit in units if not matched.isdisjoint(consumers_of([unit]))]
    # The format may join experts that stay in float, which no fold can then reach.
    apart = set(native_model(tensors, options.source_files).prepared_layers(options.to_native()))
    by_place = [within(units, names & apart, folds) for names in (outside, *places)]

    every = [unit for place in by_place for unit in place]
    report = service.quantize(tensors, replace(_dry(options), units=every))
    bare = replace(found, units=[])
    data = report.data | {"given_recipe": given}
    plan = Plan(bare, sorted(matched), by_place, report.recipe or recipe, data)
    if plan.is_guarded and found.pools_tokens:
        return replace(plan, pooled_sequences=sequences_in(batches))
    return plan
