"""`python -m quantd quantize`: from a model's name and a text to a checkpoint and what it lost."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantd._errors import InvalidInputError, StateError, warn
from quantd._job import CORRECTION, Job
from quantd._options import Options
from quantd._report import MIN_SQNR, Report
from quantd._service import Call, Service, calls_of, native_model
from quantd._torch.checkpoint.comparison import compare
from quantd._torch.language.evaluation import Reference
from quantd._torch.language.job_data import warn_of_little_data, windows_for_job, windows_in_a_batch
from quantd._torch.language.models import (
    default_device,
    fits_in_memory,
    language_model_class,
    load_language_model,
    load_tokenizer,
    place_for,
)
from quantd._torch.model.describe import describe_folder
from quantd._torch.model.devices import CPU, checked_device
from quantd._torch.model.stored import config_in, folder_of
from quantd._torch.sequential.run import SequentialOptions, quantize_sequentially

# In the order that they are tried. vLLM's kernels take these.
_GROUP_SIZES = (128, 64, 32)


def run_job(service: Service, job: Job, options: Options, say: Callable[[str], None]) -> Report:
    """`say` is told of each step. With `job.max_kl`, the output waits beside its place."""
    _wanted_device(job)
    folder = folder_of(job.model)
    config = config_in(folder)
    options = replace(options, architecture=describe_folder(folder, native_model(folder).names()))
    options, calls = _with_fitting_groups(folder, options, say)
    calibrates = any(call.needs_calibration for call in calls) or options.target_bits is not None
    is_measured = _can_be_measured(job, folder, config)
    predicts = is_measured and language_model_class(config) is not None
    calibrates = calibrates and (options.target_bits is None or _takes_text(config))
    calibrates = calibrates or job.kv_cache is not None
    if calibrates and not _takes_text(config):
        raise InvalidInputError(
            f'the recipe needs calibration, and "{job.model}" takes more than text; call '
            "quantize_sequentially with its batches, or use a preset such as fp8 or w4a16"
        )
    if options.dry_run and not calibrates:
        return service.quantize(folder, options)
    calibration, held_out = _windows(
        job, folder, config, calibrates, predicts, options.dry_run, say
    )

    target = Path(options.output or "")
    if job.max_kl is not None and not options.dry_run:
        check = replace(options, dry_run=True, assume_ranges=True, quiet=True, target_bits=None)
        service.quantize(folder, replace(check, min_sqnr=None))
        options = replace(options, output=job.unchecked_path(target))
    say("Quantizing")
    if calibrates:
        _warn_of_little_data(calibration, calls, folder, config)
        report = _calibrated(service, job, folder, config, calibration, calls, options)
    else:
        report = service.quantize(folder, options)
    output = Path(options.output or "")
    if is_measured and not options.dry_run:
        say("Loading the result, and comparing it with the float model")
        if predicts:
            with closing(Reference(folder, held_out, job.device)) as reference:
                report.add_evaluation(reference.compare(output))
        else:
            report.verification = compare(folder, output, None, MIN_SQNR, False)
    return report


def accept(job: Job, report: Report, target: Path) -> None:
    """Raises unless the result is good enough, and otherwise puts it in its place."""
    if "evaluation" not in report.data:
        return
    kl = float(report.data["evaluation"]["kl"]["value"])
    if not math.isfinite(kl):
        raise StateError(
            f"the result predicts NaN or infinity, with a KL divergence of {kl}; leave its worst "
            "layers in float, with --ignore"
        )
    if job.max_kl is None:
        return
    unchecked = job.unchecked_path(target)
    if kl > job.max_kl:
        raise StateError(
            f'the KL divergence is {kl:.4g}, above the {job.max_kl:g} allowed, so "{target}" was '
            f'not written, and the result is in "{unchecked}"; give it more bits, or a -best preset'
        )
    if unchecked.is_file():
        unchecked.replace(target)
        return
    target.mkdir(exist_ok=True)
    for earlier in target.glob("model*.safetensors*"):
        earlier.unlink()
    shutil.copytree(unchecked, target, copy_function=shutil.move, dirs_exist_ok=True)
    shutil.rmtree(unchecked)


def _wanted_device(job: Job) -> torch.device | None:
    return None if job.device is None else checked_device(job.device)


def _takes_text(config: Any) -> bool:
    import transformers

    kind = getattr(transformers, (config.architectures or [""])[0], None)
    return getattr(kind, "main_input_name", "") == "input_ids" and not config.is_encoder_decoder


def _can_be_measured(job: Job, folder: Path, config: Any) -> bool:
    obstacle = None
    if not job.evaluation_windows:
        obstacle = "no windows are to be evaluated on"
    elif not fits_in_memory(folder, _wanted_device(job)):
        obstacle = "the model does not fit in this machine's memory"
        warn(f"the result will not be loaded or measured, as {obstacle}")
    if job.max_kl is not None and (obstacle or language_model_class(config) is None):
        reason = obstacle or "the model does not predict the next token"
        raise InvalidInputError(f"--max-kl cannot be checked, as {reason}; leave it out")
    return obstacle is None


def _with_fitting_groups(
    folder: Path, options: Options, say: Callable[[str], None]
) -> tuple[Options, list[Call]]:
    """A preset of integers in groups gets the largest size that leaves no more layers in float."""
    is_preset = not Path(str(options.recipe)).is_file()
    is_free = is_preset and options.group_size is None and options.target_bits is None
    method = options.loaded_recipe()["rules"][-1]["method"] if is_free else {}
    if method.get("per_block", {}).get("group_size") != _GROUP_SIZES[0]:
        return options, calls_of(folder, options)
    found: dict[int, list[Call]] = {}
    for size in _GROUP_SIZES:
        try:
            found[size] = calls_of(folder, replace(options, group_size=size))
        except InvalidInputError:  # It leaves no layer at all.
            if size == _GROUP_SIZES[-1] and not found:
                raise
    size = max(found, key=lambda size: sum(len(call.consumers) for call in found[size]))
    if size != _GROUP_SIZES[0]:
        say(f"Using groups of {size}, since {_GROUP_SIZES[0]} does not divide the model's widths")
    return replace(options, group_size=size), found[size]


def _windows(
    job: Job,
    folder: Path,
    config: Any,
    calibrates: bool,
    evaluates: bool,
    is_dry: bool,
    say: Callable[[str], None],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Those to calibrate on, and those to evaluate on."""
    counts = (job.windows * calibrates, job.evaluation_windows * evaluates)
    if not sum(counts):
        return torch.empty(0), torch.empty(0)
    device = _wanted_device(job)

    def load_writer() -> Any:
        return load_language_model(folder, config, place_for(folder, device))

    writes = language_model_class(config) is not None and fits_in_memory(folder, device)
    return windows_for_job(
        job, load_tokenizer(folder), config, counts, load_writer if writes else None, is_dry, say
    )


def _warn_of_little_data(
    windows: torch.Tensor, calls: list[Call], folder: Path, config: Any
) -> None:
    stored = native_model(folder)
    fitted = {f"{each['layer']}.weight" for c in calls if c.needs_gram for each in c.consumers}
    widths = (stored.header(name)[1][-1] for name in fitted.intersection(stored.names()))
    warn_of_little_data(windows, max(widths, default=0), config)


def _calibrated(
    service: Service,
    job: Job,
    folder: Path,
    config: Any,
    windows: torch.Tensor,
    calls: list[Call],
    options: Options,
) -> Report:
    device = _wanted_device(job) or default_device()
    size = windows_in_a_batch(windows, device)
    model: Any = folder
    if (
        options.target_bits is not None
        and fits_in_memory(folder, CPU)
        and language_model_class(config)
    ):
        # Sensitivities take gradients through the whole model, and much memory for each token.
        model, size = load_language_model(folder, config, CPU), 1
    # Moving the weights is part of fitting them. Other presets keep their meaning.
    correction = CORRECTION if any(call.needs_gram for call in calls) else 0
    settings = SequentialOptions(
        correction, device, distributed=False, restart=job.restart, kv_cache=job.kv_cache
    )
    batches = [{"input_ids": batch} for batch in windows.split(size)]
    return quantize_sequentially(service, model, batches, options, settings)
