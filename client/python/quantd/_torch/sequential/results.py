"""The report of a run, and how it emulates the result."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from quantd import _native
from quantd._errors import StateError, warn
from quantd._report import Artifact, Report
from quantd._service import Service
from quantd._tensors import LazyTensor, as_tensor
from quantd._torch.emulate.emulate import Emulation
from quantd._torch.model.kv_cache import SCALE_ROLES
from quantd._torch.model.layout import merged_layout
from quantd._torch.observe.calibrate import listed
from quantd._torch.sequential.output import Progress
from quantd._torch.sequential.plan import Plan


def finished(data: Mapping[str, Any], min_sqnr: float | None) -> Report:
    """With its totals. StateError if a layer is below `min_sqnr`."""
    return Report(json.loads(_native.finished_report(json.dumps(data), min_sqnr)))


def dry_report_of(plan: Plan, wants_correction: bool) -> Report:
    return Report(_warned(plan, _omissions(plan, wants_correction)))


def report_of(plan: Plan, progress: Progress, wants_correction: bool) -> Report:
    notes = []
    if progress.unseen:
        notes.append(
            f"{len(progress.unseen)} layers saw no rows: {listed(progress.unseen)}; calibrate on "
            "more data, or leave them unquantized"
        )
    if progress.unmasked:
        notes.append(
            f"the inputs of {listed(progress.unmasked)} do not line up with the attention mask, so "
            "any padding in them was observed; use batches without padding"
        )
    if progress.diverged:
        notes.append(
            f"{listed(progress.diverged)} shared an input at first but not later, so their "
            "statistics cover each other's inputs; if that costs too much, leave them unquantized"
        )
    if progress.no_gradients:
        notes.append(f"errors were not passed across rows, as {progress.no_gradients}")
    notes += _omissions(plan, wants_correction)
    if progress.refitted:
        notes.append(
            f"held-out data did not show {listed(progress.refitted)} to gain from every stage, so "
            "some were dropped there; calibrate on more data, in at least two sequences"
        )
    data = {name: value for name, value in _warned(plan, notes).items() if name != "forecast"}
    return finished(data | {"layers": progress.reports, "dry_run": False}, None)


def _omissions(plan: Plan, wants_correction: bool) -> list[str]:
    """The stages that the plan already leaves out."""
    notes = []
    if wants_correction and plan.uncorrected:
        notes.append(f"the correction was left out, as {plan.uncorrected}")
    if plan.untrained:
        notes.append(f"scales were not trained, as {plan.untrained}")
    return notes


def _warned(plan: Plan, notes: list[str]) -> dict[str, Any]:
    """Warns of the notes, and returns the plan's report with them."""
    for note in notes:
        warn(note)
    return plan.report | {"warnings": plan.report["warnings"] + notes}


def with_floats(quantized: Artifact, tensors: Mapping[str, LazyTensor]) -> Artifact:
    """The whole model: with copies of the tensors that no step has taken."""
    taken = {
        name.rpartition(".")[0] for name in quantized.tensors if not name.endswith(SCALE_ROLES)
    }
    rest = {name: lazy for name, lazy in tensors.items() if name.rpartition(".")[0] not in taken}
    copies = {name: as_tensor(lazy.load().clone(), name) for name, lazy in rest.items()}
    return Artifact({**copies, **quantized.tensors}, quantized.encodings)


def emulate(
    service: Service,
    quantized: Artifact,
    tensors: Mapping[str, LazyTensor],
    timeout: float | None,
    model: torch.nn.Module,
    expert_inputs: bool,
) -> Emulation:
    """From the result that the report keeps, since the run is too long to repeat."""
    with ExitStack() as undo:
        layout = undo.enter_context(merged_layout(model))
        artifact = with_floats(quantized, tensors)
        floats = service.dequantize(artifact, progress=False, timeout=timeout)
        return Emulation(layout, artifact, floats, expert_inputs, undo)


def refuse_to_emulate(model: torch.nn.Module, expert_inputs: bool) -> Emulation:
    raise StateError(
        "this run was resumed, or its model was not in memory, so only its output has the result; "
        "load that with from_pretrained"
    )
