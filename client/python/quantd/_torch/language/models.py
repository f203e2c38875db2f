"""Loading a language model and its tokenizer, with nothing made up for what is missing."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import torch

from quantd._errors import InvalidInputError, warn
from quantd._torch.checkpoint.comparison import check_whole

Device: TypeAlias = str | int | torch.device | None

_SLACK = 1.5  # Running a model takes half as much again as its weights do.


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_tokenizer(folder: Path) -> Any:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers has made it up.
            raise ValueError("its files are missing")
    except Exception as error:  # Each library that reads a file has exceptions of its own.
        reason = str(error).strip().partition("\n")[0]
        raise InvalidInputError(
            f'the tokenizer of "{folder}" cannot be loaded ({reason}); save it there with '
            "tokenizer.save_pretrained"
        ) from error
    return tokenizer


def language_model_class(config: Any) -> Any:
    """What predicts the next token of a text with such a checkpoint. None if nothing does."""
    import transformers
    from transformers.models.auto import modeling_auto

    name = (config.architectures or [""])[0]
    known = (
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    )
    return getattr(transformers, name) if name in known and not config.is_encoder_decoder else None


def _room_for(folder: Path) -> float:
    return _SLACK * sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def _gpu_bytes() -> list[int]:
    count = torch.cuda.device_count()
    return [torch.cuda.get_device_properties(index).total_memory for index in range(count)]


def has_room(device: torch.device, model: torch.nn.Module) -> bool:
    needed = _SLACK * sum(parameter.nbytes for parameter in model.parameters())
    return device.type != "cuda" or needed < _gpu_bytes()[device.index or 0]


def place_for(folder: Path, wanted: torch.device | None) -> torch.device | None:
    """Where the whole model can run: as wanted, or else on the CPU. None is over all the GPUs."""
    device, gpus = wanted or default_device(), _gpu_bytes()
    if device.type != "cuda" or _room_for(folder) < gpus[device.index or 0]:
        return device
    can_spread = wanted is None and find_spec("accelerate") is not None
    return None if can_spread and _room_for(folder) < sum(gpus) else torch.device("cpu")


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def fits_in_memory(folder: Path, wanted: torch.device | None) -> bool:
    place = place_for(folder, wanted)
    return place is None or place.type != "cpu" or _room_for(folder) < host_bytes()


def _type_to_load_in(config: Any) -> Any:
    """transformers unpacks FP4 only to BF16."""
    stored = str(getattr(config, "quantization_config", ""))
    if "fp4-pack-quantized" not in stored or config.dtype == torch.bfloat16:
        return "auto"
    warn("transformers runs FP4 only in BF16, so the figures include what that type loses")
    return torch.bfloat16


def load_language_model(folder: Path, config: Any, device: torch.device | None) -> Any:
    """With no `device`, it is spread over any GPUs, if accelerate is installed."""
    kind = language_model_class(config)
    if kind is None:
        raise InvalidInputError(
            f'"{folder}" holds a {(config.architectures or ["bare model"])[0]}, which does not '
            "predict the next token; compare other models with `python -m quantd verify`"
        )
    spreads = device is None and torch.cuda.is_available() and find_spec("accelerate") is not None
    try:
        model, found = kind.from_pretrained(
            folder,
            dtype=_type_to_load_in(config),
            device_map="auto" if spreads else None,
            output_loading_info=True,
        )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InvalidInputError(
            f'transformers cannot load "{folder}" ({type(error).__name__}: {reason}); install '
            "what its format needs, or check its files"
        ) from error
    check_whole(folder, found)
    return (model if spreads else model.to(device or default_device())).eval()
