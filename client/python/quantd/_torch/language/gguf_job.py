"""`python -m quantd quantize` for a GGUF file: its twin is fitted, and the file gets the result."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from quantd import _native
from quantd._errors import InvalidInputError, warn
from quantd._job import CORRECTION, Job
from quantd._options import Options
from quantd._report import Report
from quantd._service import Service, calls_of, native_model
from quantd._tensors import LazyTensor
from quantd._torch.language.evaluation import Reference
from quantd._torch.language.gguf_twin import GgufTwin
from quantd._torch.language.job_data import windows_for_job, windows_in_a_batch
from quantd._torch.language.models import default_device
from quantd._torch.model.devices import checked_device
from quantd._torch.observe.calibrate import listed
from quantd._torch.sequential import results
from quantd._torch.sequential.run import SequentialOptions, quantize_sequentially

Rule = dict[str, Any]
_FITTING = ("transforms", "rounding", "guard")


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
    unfitted = _without_fitting(options)
    plan = service.quantize(job.model, replace(unfitted, dry_run=True, min_sqnr=None))
    unfitted = replace(unfitted, quiet=True)
    if plan.recipe:
        unfitted = replace(unfitted, recipe=plan.recipe, target_bits=None, ignore=())
    rules = _rules_by_layer(job.model, options, unfitted)
    calibrates = any("rounding" in rule or "transforms" in rule for rule in rules.values())
    is_measured = job.evaluation_windows and (calibrates or job.documents or job.max_kl is not None)
    if options.dry_run:
        return plan
    if not calibrates and not is_measured:
        return service.quantize(job.model, unfitted)

    twin = GgufTwin(Path(job.model), job.original)
    device = default_device() if job.device is None else checked_device(job.device)
    is_measured = is_measured and _can_be_measured(job, twin)
    counts = (job.windows * calibrates, job.evaluation_windows * bool(is_measured))
    calibration, held_out = windows_for_job(
        job, twin.tokenizer, twin.model.config, counts, lambda: twin.model, False, say
    )
    say("Quantizing")
    if calibrates:
        settings = SequentialOptions(CORRECTION, device, distributed=False, restart=False)
        batches = calibration.split(windows_in_a_batch(calibration, device))
        fitted = _fit(service, twin, rules, [{"input_ids": x} for x in batches], options, settings)
        report = _write(service, twin, rules, fitted, plan, unfitted)
    else:
        report = service.quantize(job.model, unfitted)
    if is_measured:
        say("Loading the result, and comparing it with the float model")
        with closing(Reference(twin.model, held_out, None)) as reference:
            twin.take(service.dequantize(Path(options.output or ""), progress=False))
            report.add_evaluation(reference.compare(twin.model))
    return report


def _unfitted(rule: Rule) -> Rule:
    """It gives the same types, and needs no statistics."""
    return {k: v for k, v in rule.items() if k not in _FITTING} | {"allow_missing_gram": True}


def _without_fitting(options: Options) -> Options:
    rules = options.loaded_recipe().get("rules", ())
    return replace(options, recipe={"rules": list(map(_unfitted, rules))}, group_size=None)


def _rules_by_layer(path: str, options: Options, unfitted: Options) -> dict[str, Rule]:
    """With the types that `unfitted` gives, which may have been chosen for a size."""
    wanted, typed = (
        {each["layer"]: call.rule for call in calls_of(path, given) for each in call.consumers}
        for given in (options, unfitted)
    )
    rules = {name: wanted[name] | {"method": rule["method"]} for name, rule in typed.items()}
    # Layers that share an input may then differ in type, and only one rule may smooth it.
    return rules if options.target_bits is None else _unsmoothed(rules)


def _unsmoothed(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    return {name: {**rule, "transforms": []} for name, rule in rules.items()}


def _recipe_of(rules: Mapping[str, Rule]) -> dict[str, Any]:
    """Layers with equal rules share one, as those that are smoothed together must."""
    layers = defaultdict(list)
    for name, rule in rules.items():
        layers[repr(rule)].append(name)
    runs = (names[i : i + 1024] for names in layers.values() for i in range(0, len(names), 1024))
    return {"rules": [rules[run[0]] | {"match": "|".join(map(re.escape, run))} for run in runs]}


def _can_be_measured(job: Job, twin: GgufTwin) -> bool:
    if not twin.unpaired:
        return True
    reason = f"the file has nothing of the name and shape of {listed(twin.unpaired)}"
    if job.max_kl is not None:
        raise InvalidInputError(f"--max-kl cannot be checked, as {reason}; leave it out")
    warn(f"the result will not be measured, as {reason}; use llama-perplexity")
    return False


def _fit(
    service: Service,
    twin: GgufTwin,
    rules: Mapping[str, Rule],
    batches: list[Any],
    options: Options,
    settings: SequentialOptions,
) -> Report:
    """Under the twin's names, and in memory."""
    own = {name: rules[stored] for name, stored in twin.linear_layers().items() if stored in rules}
    if twin.unpaired:  # A fold might reach one of those.
        own = _unsmoothed(own)
    asked = Options(_recipe_of(own), progress=options.progress, min_sqnr=options.min_sqnr)
    return quantize_sequentially(service, twin.model, batches, asked, settings)


def _write(
    service: Service,
    twin: GgufTwin,
    rules: Mapping[str, Rule],
    fitted: Report,
    plan: Report,
    unfitted: Options,
) -> Report:
    assert fitted.artifact is not None
    stored_layers = twin.linear_layers()
    layers = [each | {"name": stored_layers[each["name"]]} for each in fitted.data["layers"]]
    tensors: dict[str, Any] = {}
    for name, tensor in fitted.artifact.tensors.items():
        layer, _, role = name.rpartition(".")
        if role == "weight_blocks":
            rows = twin.pairs[f"{layer}.weight"].rows
            tensors[f"{stored_layers[layer]}.{role}"] = tensor.torch()[rows]
        elif name in twin.pairs and not tensor.torch().equal(twin.model.get_parameter(name)):
            stored, tensors[stored] = twin.as_stored(name, tensor.torch())  # Smoothing's folds.

    warnings = plan.data["warnings"] + fitted.data["warnings"]
    if rest := {name: rules[name] for name in rules.keys() - set(stored_layers.values())}:
        report = _round(service, twin, rest, unfitted)
        assert report.artifact is not None
        tensors |= report.artifact.tensors
        layers += report.data["layers"]
        warnings += report.data["warnings"]

    output = _native.PartialOutput(unfitted.to_native(), {}, True)
    try:
        output.begin(service.client, None, twin.file, unfitted.to_native())
        output.write(native_model(tensors))
        output.commit()
    finally:
        output.close(False)
    whole = {"layers": layers, "dry_run": False, "warnings": warnings}
    return results.finished({k: v for k, v in plan.data.items() if k != "forecast"} | whole, None)


def _round(
    service: Service, twin: GgufTwin, rules: Mapping[str, Rule], unfitted: Options
) -> Report:
    """What the twin does not multiply by as a layer: embeddings, and stacked experts."""
    tensors = {}
    for name in (f"{layer}.weight" for layer in rules):
        dtype, shape = twin.file.header(name)
        tensors[name] = LazyTensor(dtype, tuple(shape), partial(twin.read, name))
    in_blocks = sorted(layer for layer in rules if layer.startswith("blk."))
    imatrix = unfitted.imatrix if in_blocks else None
    notes = []
    if in_blocks:
        way_out = "" if imatrix else "; give them an --imatrix"
        notes = [f"{listed(in_blocks)} cannot be calibrated here, so get no GPTQ{way_out}"]
    recipe = _recipe_of({layer: _unfitted(rule) for layer, rule in sorted(rules.items())})
    asked = Options(recipe, imatrix=imatrix, min_sqnr=unfitted.min_sqnr, notes=notes)
    return service.quantize(tensors, replace(asked, progress=unfitted.progress))
