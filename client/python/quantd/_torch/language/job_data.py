"""The tokens that a job calibrates and evaluates on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from quantd._errors import InvalidInputError, warn
from quantd._job import Job
from quantd._torch.language import windows as cutting

# Calibration should have this many tokens, and for a Gram matrix twice as many as it has channels.
_ENOUGH_TOKENS = 8192
_TOKENS_IN_A_BATCH = {"cpu": 2048, "cuda": 16384}


def windows_for_job(
    job: Job,
    tokenizer: Any,
    config: Any,
    counts: tuple[int, int],
    load_writer: Callable[[], Any] | None,
    is_dry: bool,
    say: Callable[[str], None],
) -> tuple[torch.Tensor, torch.Tensor]:
    """So many to calibrate on, and to evaluate on. With no text, the writer makes them up."""
    length = cutting.window_length(config, job.window_length)
    if job.documents is not None:
        calibration, held_out = cutting.split_windows(job.documents, tokenizer, length, counts)
    elif load_writer is None:
        raise InvalidInputError(f'"{job.model}" cannot write its own text here; give --text FILE')
    elif is_dry:
        calibration, held_out = (torch.zeros(count, length, dtype=torch.long) for count in counts)
    else:
        say(
            f"No text was given, so the model is writing {sum(counts) * length:,} tokens of its own"
        )
        model = load_writer()
        calibration, held_out = (
            cutting.written_windows(model, tokenizer, length, count, seed)
            for seed, count in enumerate(counts)
        )
    for windows in (calibration, held_out):
        cutting.check_vocabulary(windows, config)
    if counts[1]:
        cutting.warn_if_too_few_to_evaluate(held_out)
    say(f"{calibration.numel():,} tokens to calibrate on, and {held_out.numel():,} held out")
    return calibration, held_out


def windows_in_a_batch(windows: torch.Tensor, device: torch.device) -> int:
    return max(1, _TOKENS_IN_A_BATCH.get(device.type, 2048) // int(windows.shape[1]))


def warn_of_little_data(windows: torch.Tensor, widest: int, config: Any) -> None:
    """`widest` is the most channels of a Gram matrix."""
    enough = max(_ENOUGH_TOKENS, 2 * widest * _tokens_for_each_expert_row(config))
    if windows.any() and (tokens := windows.unique(dim=0).numel()) < enough:
        warn(
            f"too little data: {tokens:,} tokens to calibrate on, where this model should have at "
            f"least {enough:,}. Fitting then gains little; give more text, and "
            "raise --windows to take it"
        )


def _tokens_for_each_expert_row(config: Any) -> int:
    """1 for a model with no experts."""
    text = config.get_text_config()
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next(filter(None, (getattr(text, name, None) for name in names)), 1)
    chosen = getattr(text, "num_experts_per_tok", None)
    return max(1, experts // chosen) if isinstance(experts, int) and isinstance(chosen, int) else 1
