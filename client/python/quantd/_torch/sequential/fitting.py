"""Has the server quantize one step. Its Gram matrices go with the calls, and are never stored."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy.typing as npt
import torch

from quantd._errors import StateError
from quantd._options import Options
from quantd._report import Artifact
from quantd._service import Service, matched_layers
from quantd._tensors import LazyTensor, Tensor
from quantd._torch.model.devices import release_idle_memory
from quantd._torch.sequential.correction import Correction, ridge_factor
from quantd._torch.sequential.findings import Findings
from quantd._torch.sequential.guard import Stages, note_of_dropped
from quantd._torch.sequential.observation import Observation
from quantd._torch.sequential.plan import Plan
from quantd._torch.sequential.ranks import Ranks
from quantd._torch.sequential.steps import consumers_of, layers_of, share_of
from quantd._torch.units.unit_names import Unit

_GRAM = ".input_gram"

# The packed Gram matrices of the loss's gradients, by layer.
OutputGrams = dict[str, npt.NDArray[Any]]


@dataclass
class Fitted(Findings):
    artifact: Artifact = field(default_factory=lambda: Artifact({}, []))

    def drop(self, layers: Collection[str] | None, stages: str) -> None:
        """Notes that the guard has dropped them, for those layers or with None for all."""
        self.note_fallback(layers, note_of_dropped(stages))

    def add(self, other: Fitted) -> None:
        self.artifact.tensors.update(other.artifact.tensors)
        self.artifact.encodings.extend(other.artifact.encodings)
        self.add_findings(other)


class Fitter:
    def __init__(
        self,
        service: Service,
        ranks: Ranks,
        plan: Plan,
        options: Options,
        strength: float,
        device: torch.device | None,
    ) -> None:
        self.corrects = plan.corrects(strength)
        self._most_rows = plan.most_rows
        self._device = device
        self._service = service
        self._ranks = ranks
        self._strength = strength
        self._matched = set(plan.matched)
        self._rules = [{**rule, "optional": True} for rule in plan.recipe["rules"]]
        self.options = replace(
            options,
            output=None,
            format=options.resolved_format(),
            ignore=(),
            source_files=(),
            min_sqnr=None,
            target_bits=None,
            verify=False,
            progress=False,
            quiet=True,
        )

    def fit(
        self,
        step: Sequence[Unit],
        tensors: Mapping[str, LazyTensor],
        observation: Observation,
        corrections: dict[str, Correction],
        output_grams: OutputGrams,
        stages: Stages,
    ) -> Fitted:
        """Each rank makes the calls for its share, and all get the whole. It uses up the sums."""
        observation.add_up(self._ranks, self._device)
        for correction in corrections.values():
            correction.add_up(self._ranks)
        own = share_of(step, self._ranks.rank, self._ranks.count)
        grams = {n: output_grams.pop(n) for n in consumers_of(step) & output_grams.keys()}
        whole = Fitted(
            unseen=[name for name, rows in observation.rows().items() if not rows],
            unmasked=sorted(observation.unmasked),
            diverged=sorted(observation.diverged),
        )
        fit = partial(self._fit, own, tensors, observation, corrections, grams, stages)
        for part in self._ranks.each(fit):
            whole.add(part)
        return whole

    def dequantized(self, artifact: Artifact) -> dict[str, Tensor]:
        return self._service.dequantize(artifact, progress=False, timeout=self.options.timeout)

    def _fit(
        self,
        units: Sequence[Unit],
        available: Mapping[str, LazyTensor],
        observation: Observation,
        corrections: dict[str, Correction],
        output_grams: OutputGrams,
        stages: Stages,
    ) -> Fitted:
        if not units:
            return Fitted()
        names = layers_of(units)
        tensors: dict[str, Any] = {
            name: tensor for name, tensor in available.items() if name.rpartition(".")[0] in names
        }
        # The whole model decided which layers stay in float, and a part of it might differ.
        kept = "|".join(map(re.escape, sorted(names - self._matched)))
        rules = [{"match": kept, "method": {"keep": {}}, "optional": True}, *self._rules]
        rules = [{**rule, **stages.changes} for rule in rules]
        options = replace(self.options, recipe={"rules": rules}, units=units)
        with self._service.temporary_session() as session:
            observation.send_ranges(session, names, self._most_rows)
            corrected = self._corrected(observation, corrections, consumers_of(units))
            tensors |= {f"{n}.weight": each for n, each in corrected.items() if each is not None}
            matched = matched_layers(tensors, options)
            units, grams = _with_grams(units, observation, matched)
            # With one rule each is sent once, and no network can lose it.
            if self._service.client.is_embedded and len(set(matched.values())) == 1:
                grams = {name: _handed_over(triangle) for name, triangle in grams.items()}
            for name in output_grams.keys() & matched.keys():
                triangle = output_grams.pop(name)
                grams[f"{name}.output_gram"] = triangle
                grams[f"{name}.output_scale"] = torch.ones(math.isqrt(2 * len(triangle)))
            release_idle_memory()
            service = replace(self._service, session=session)
            report = service.quantize(tensors | grams, replace(options, units=units))
        release_idle_memory()
        artifact = report.artifact or Artifact({}, [])
        for name in grams:
            artifact.tensors.pop(name, None)
        rows = observation.rows()
        for name, layer in report.layers.items():
            if name + _GRAM in grams and "no Gram matrix" in str(layer["fallbacks"]):
                raise StateError("the server takes no Gram matrices with a call; upgrade it")
            layer["rows_observed"] = str(rows.get(name) or layer["rows_observed"])
        fitted = Fitted(artifact, reports=report.data["layers"])
        fitted.drop([name for name, each in corrected.items() if each is None], "the correction")
        return fitted

    def _corrected(
        self, observation: Observation, corrections: dict[str, Correction], names: set[str]
    ) -> dict[str, torch.Tensor | None]:
        """By layer, with None where it does not help. Readers of one input share its factor."""
        weights = {}
        for readers, gram in observation.grams.items():
            # The first layers of the first block have no errors before them.
            erring = [
                name
                for name in readers
                if name in names and name in corrections and corrections[name].cross_products.any()
            ]
            if erring and (factor := ridge_factor(gram)) is not None:
                for name in erring:
                    weights[name] = corrections.pop(name).weight(factor, self._strength)
                del factor
        corrections.clear()
        return weights


def _handed_over(triangle: npt.NDArray[Any]) -> LazyTensor:
    """It is freed once it is sent, so that a server in this process holds the only copy."""
    held = [triangle]

    def load() -> npt.NDArray[Any]:
        if not held:
            raise StateError(
                "a call of the embedded server failed after it had taken its Gram matrix; check "
                "its store, and run again to go on from the last finished block"
            )
        return held.pop()

    return LazyTensor(triangle.dtype, triangle.shape, load)


def _with_grams(
    units: Sequence[Unit], observation: Observation, rules: Mapping[str, int]
) -> tuple[list[Unit], dict[str, Any]]:
    """A unit gets a call for each of its rules, in which the first reader of an input brings it."""
    triangles: dict[str, Any] = {}
    for readers in list(observation.grams):
        gram = observation.grams.pop(readers)
        if not rules.keys().isdisjoint(readers):
            triangles |= dict.fromkeys(readers, gram.take_triangle())
    grams: dict[str, Any] = {}

    def with_grams(unit: Unit) -> Unit:
        bringers: dict[tuple[int, int], str] = {}
        consumers = []
        for consumer in unit["consumers"]:
            name = consumer["layer"]
            if name in triangles and name in rules:
                first = bringers.setdefault((id(triangles[name]), rules[name]), name)
                grams[first + _GRAM] = triangles[name]
                consumer = consumer if first == name else {**consumer, "gram_of": first}
            consumers.append(consumer)
        return {**unit, "consumers": consumers}

    return [with_grams(unit) for unit in units], grams
