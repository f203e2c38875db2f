"""`python -m quantd quantize` for a GGUF file: its twin is fitted, and the file gets the result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from quantd import _native
from quantd._errors import InvalidInputError, warn
from quantd._job import CORRECTION, Job
from quantd._options import Options
from quantd._report import Report
from quantd._service import Service, native_model
from quantd._tensors import LazyTensor
from quantd._torch.language.evaluation import Reference
from quantd._torch.language.gguf_rules import (
    Rule,
    recipe_of,
    rules_by_layer,
    smoothed_once,
    unfitted_rule,
    without_fitting,
)
from quantd._torch.language.gguf_twin import GgufTwin
from quantd._torch.language.job_data import warn_of_little_data, windows_for_job, windows_in_a_batch
from quantd._torch.language.models import default_device
from quantd._torch.model.devices import checked_device
from quantd._torch.observe.calibrate import listed
from quantd._torch.sequential import results
from quantd._torch.sequential.run import SequentialOptions, quantize_sequentially


def run_gguf_job(
    service: Service, job: Job, options: Options, say: Callable[[str], None]
) -> Report:
    """As `run_job`. The twin is held in memory whole."""
    if job.kv_cache is not None:
        raise InvalidInputError("a GGUF file has no scales for its cache; leave --kv-cache out")
    options = replace(options, format="gguf")
    if job.max_kl is not None and not options.dry_run:
        if not job.evaluation_windows:
            raise InvalidInputError("--max-kl needs windows to evaluate on; leave one out")
        options = replace(options, output=job.unchecked_path(Path(options.output or "")))
    unfitted = without_fitting(options)
    plan = service.quantize(job.model, replace(unfitted, dry_run=True, min_sqnr=None))
    unfitted = replace(unfitted, quiet=True)
    if plan.recipe:
        unfitted = replace(unfitted, recipe=plan.recipe, target_bits=None, ignore=())
    rules = rules_by_layer(job.model, options, unfitted)
    calibrates = any("rounding" in rule or "transforms" in rule for rule in rules.values())
    is_measured = job.evaluation_windows and (calibrates or job.documents or job.max_kl is not None)
    device = default_device() if job.device is None else checked_device(job.device)
    twin = GgufTwin(Path(job.model), job.original) if calibrates or is_measured else None
    if twin is None and job.original is not None:
        warn("--model is not used, as the recipe needs no calibration and there is no --text")
    is_measured = twin is not None and is_measured and _can_be_measured(job, twin)
    if twin is None or not (calibrates or is_measured):
        return plan if options.dry_run else service.quantize(job.model, unfitted)

    counts = (job.windows * calibrates, job.evaluation_windows * bool(is_measured))
    with twin.on(device) if job.documents is None else nullcontext():
        calibration, held_out = windows_for_job(
            job, twin.tokenizer, twin.model.config, counts, lambda: twin.model, options.dry_run, say
        )
    say("Quantizing")
    if calibrates:
        fitted = _fit(service, twin, rules, calibration, options, device)
        if options.dry_run:
            return _with_forecast(plan, fitted)
        report = _joined(plan, _write(service, twin, rules, fitted, unfitted), options)
    else:
        report = plan if options.dry_run else service.quantize(job.model, unfitted)
    if is_measured and not options.dry_run:
        say("Loading the result, and comparing it with the float model")
        with twin.on(device), closing(Reference(twin.model, held_out, None)) as reference:
            twin.take(Path(options.output or ""))
            report.add_evaluation(reference.compare(twin.model))
    return report


def _can_be_measured(job: Job, twin: GgufTwin) -> bool:
    if not twin.unpaired:
        return True
    reason = f"only one of the file and the model has {listed(twin.unpaired)}"
    if job.max_kl is not None:
        raise InvalidInputError(f"--max-kl cannot be checked, as {reason}; leave it out")
    warn(f"the result will not be measured, as {reason}; use llama-perplexity")
    return False


def _fit(
    service: Service,
    twin: GgufTwin,
    rules: Mapping[str, Rule],
    windows: torch.Tensor,
    options: Options,
    device: torch.device,
) -> Report:
    """Under the twin's names, and in memory."""
    own = {name: rules[stored] for name, stored in twin.layers.items() if stored in rules}
    if not own:
        raise InvalidInputError("the recipe leaves no layer to fit; use a preset without -best")
    widest = max(twin.pairs[f"{name}.weight"].values.shape[1] for name in own)
    warn_of_little_data(windows, widest, twin.model.config)
    batches = [{"input_ids": x} for x in windows.split(windows_in_a_batch(windows, device))]
    recipe = recipe_of(smoothed_once(twin, own, batches[0]))
    asked = Options(
        recipe, progress=options.progress, min_sqnr=options.min_sqnr, dry_run=options.dry_run
    )
    settings = SequentialOptions(CORRECTION, device, distributed=False, restart=False)
    return quantize_sequentially(service, twin.model, batches, asked, settings)


def _with_forecast(plan: Report, fitting: Report) -> Report:
    """The plan's notes are of layers with no statistics, which the real run does not have."""
    memory = {k: v for k, v in fitting.data["forecast"].items() if k.endswith("memory_bytes")}
    layers = [each | {"fallbacks": []} for each in plan.data["layers"]]
    return Report(plan.data | {"forecast": plan.data["forecast"] | memory, "layers": layers})


def _write(
    service: Service,
    twin: GgufTwin,
    rules: Mapping[str, Rule],
    fitted: Report,
    unfitted: Options,
) -> Sequence[Mapping[str, Any]]:
    """Returns the data of each part's report, under the file's names."""
    assert fitted.artifact is not None
    layers = [each | {"name": twin.layers[each["name"]]} for each in fitted.data["layers"]]
    parts = [{**fitted.data, "layers": layers}]
    tensors: dict[str, Any] = {}
    for name, tensor in fitted.artifact.tensors.items():
        layer, _, role = name.rpartition(".")
        if role == "weight_blocks":
            rows = twin.pairs[f"{layer}.weight"].rows
            tensors[f"{twin.layers[layer]}.{role}"] = tensor.torch()[rows]
        elif name in twin.pairs and not tensor.torch().equal(twin.pairs[name].values):
            stored, tensors[stored] = twin.as_stored(name, tensor.torch())  # Smoothing's folds.

    rest = sorted(rules.keys() - set(twin.layers.values()))
    unpaired = set(twin.unpaired)
    if lacking := [layer for layer in rest if f"{layer}.weight" in unpaired]:
        way_out = "" if unfitted.imatrix else "; give them an --imatrix"
        warn(f"{listed(lacking)} cannot be calibrated here, so get no GPTQ{way_out}")
    in_blocks = [layer for layer in rest if layer.startswith("blk.")]
    if unfitted.imatrix and not in_blocks:
        warn("the imatrix is not used, as the text has given every layer's statistics")
    others = [layer for layer in rest if not layer.startswith("blk.")]
    for names, asked in (in_blocks, unfitted), (others, replace(unfitted, imatrix=None)):
        if not names:
            continue
        report = _round(service, twin, {name: rules[name] for name in names}, asked)
        assert report.artifact is not None
        tensors |= report.artifact.tensors
        parts.append(report.data)

    output = _native.PartialOutput(unfitted.to_native(), {}, True)
    try:
        output.begin(service.client, None, twin.file, unfitted.to_native())
        output.write(native_model(tensors))
        output.commit()
    finally:
        output.close(False)
    return parts


def _joined(plan: Report, parts: Sequence[Mapping[str, Any]], options: Options) -> Report:
    """The sizes are the plan's, since the twin's types are not the file's."""
    found = {layer["name"]: layer for part in parts for layer in part["layers"]}
    data = {name: value for name, value in plan.data.items() if name != "forecast"}
    data["layers"] = [
        found[each["name"]] | {size: each[size] for size in ("bytes_before", "bytes_after")}
        for each in plan.data["layers"]
    ]
    data["warnings"] = [each for part in (plan.data, *parts) for each in part["warnings"]]
    return results.finished(
        data | {"dry_run": False, "given_recipe": options.loaded_recipe()}, None
    )


def _round(
    service: Service, twin: GgufTwin, rules: Mapping[str, Rule], unfitted: Options
) -> Report:
    """What the twin does not multiply by as a layer, such as an embedding."""
    tensors: dict[str, Any] = {}
    for layer, rule in rules.items():
        dtype, shape = twin.file.header(name := f"{layer}.weight")
        tensors[name] = LazyTensor(dtype, tuple(shape), partial(twin.read, name))
        if "rounding" in rule and unfitted.imatrix is None:
            tensors[f"{layer}.input_squares"] = torch.ones(shape[1])  # For the search for scales.
    recipe = recipe_of({layer: unfitted_rule(rule) for layer, rule in rules.items()})
    asked = Options(
        recipe, imatrix=unfitted.imatrix, min_sqnr=unfitted.min_sqnr, progress=unfitted.progress
    )
    return service.quantize(tensors, asked)
