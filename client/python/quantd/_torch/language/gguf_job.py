"""`python -m quantd quantize` for a GGUF file: its twin is fitted, and the file gets the result."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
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
from quantd._torch.sequential.steps import consumers_of
from quantd._torch.units.units import find_units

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
    if not calibrates and not is_measured:
        return service.quantize(job.model, unfitted)
    counts = (job.windows * calibrates, job.evaluation_windows * bool(is_measured))
    calibration, held_out = windows_for_job(
        job, twin.tokenizer, twin.model.config, counts, lambda: twin.model, False, say
    )
    say("Quantizing")
    if calibrates:
        settings = SequentialOptions(CORRECTION, device, distributed=False, restart=False)
        batches = calibration.split(windows_in_a_batch(calibration, device))
        fitted = _fit(service, twin, rules, [{"input_ids": x} for x in batches], options, settings)
        parts = _write(service, twin, rules, fitted, unfitted)
        report = _joined(plan, parts, options)
    else:
        report = service.quantize(job.model, unfitted)
    if is_measured:
        say("Loading the result, and comparing it with the float model")
        with closing(Reference(twin.model, held_out, None)) as reference:
            twin.take(Path(options.output or ""))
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
    return {name: wanted[name] | {"method": rule["method"]} for name, rule in typed.items()}


def _smoothed_once(twin: GgufTwin, rules: Mapping[str, Rule], batch: Any) -> dict[str, Rule]:
    """Only one rule may smooth an input, so the one with the most weights does."""
    smoothed: set[str] = set()
    if not twin.unpaired:  # A fold might reach one of those.
        for unit in find_units(twin.layout, (), batch, producers=False):
            names = sorted(consumers_of([unit]).intersection(rules))
            weights: Counter[str] = Counter()
            for name in names:
                weights[repr(rules[name])] += twin.pairs[f"{name}.weight"].values.numel()
            smoothed |= {n for n in names if repr(rules[n]) == weights.most_common(1)[0][0]}
    return {n: rule if n in smoothed else rule | {"transforms": []} for n, rule in rules.items()}


def _recipe_of(rules: Mapping[str, Rule]) -> dict[str, Any]:
    """A block's layers with equal rules share one, as those that are smoothed together must."""
    alike = defaultdict(list)
    for name, rule in rules.items():
        alike[(repr(rule), *re.findall(r"\d+", name)[:1])].append(name)
    patterns = {names[0]: "|".join(map(re.escape, names)) for names in alike.values()}
    return {"rules": [rules[name] | {"match": match} for name, match in patterns.items()]}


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
    own = {name: rules[stored] for name, stored in twin.layers.items() if stored in rules}
    recipe = _recipe_of(_smoothed_once(twin, own, batches[0]))
    asked = Options(recipe, progress=options.progress, min_sqnr=options.min_sqnr)
    return quantize_sequentially(service, twin.model, batches, asked, settings)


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
    in_blocks = [layer for layer in rest if layer.startswith("blk.")]
    if in_blocks:
        way_out = "" if unfitted.imatrix else "; give them an --imatrix"
        warn(f"{listed(in_blocks)} cannot be calibrated here, so get no GPTQ{way_out}")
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
    tensors = {}
    for name in (f"{layer}.weight" for layer in rules):
        dtype, shape = twin.file.header(name)
        tensors[name] = LazyTensor(dtype, tuple(shape), partial(twin.read, name))
    recipe = _recipe_of({layer: _unfitted(rule) for layer, rule in rules.items()})
    asked = Options(recipe, imatrix=unfitted.imatrix, min_sqnr=unfitted.min_sqnr)
    return service.quantize(tensors, replace(asked, progress=unfitted.progress))
