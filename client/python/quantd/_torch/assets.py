"""The files that a checkpoint holds besides its weights."""

from __future__ import annotations

import copy
import shutil
import warnings
from pathlib import Path

import torch

from quantd import _native
from quantd._errors import InvalidInputError

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


def write_assets(model: torch.nn.Module, folder: Path) -> None:
    """Writes the model's configs as they are now, and copies what it was loaded beside."""
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        raise InvalidInputError(
            f"compressed-tensors needs a config.json, and a {type(model).__name__} has no "
            'transformers config; name a folder that holds one as `assets`, or use format "raw"'
        )
    config = copy.deepcopy(model.config)
    if source := _source_of(config.name_or_path, getattr(config, "_commit_hash", None)):
        for file in source.iterdir():
            if file.is_file() and _native.is_asset(file.name):
                shutil.copyfile(file, folder / file.name)
    if config.name_or_path and not any((folder / name).exists() for name in _TOKENIZER_FILES):
        warnings.warn(
            f'no tokenizer of "{config.name_or_path}" is on this machine, so the output has none; '
            "add it with tokenizer.save_pretrained(output)",
            stacklevel=2,
        )

    # A config learns of neither a cast nor its model's class until the model is saved.
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        generation = copy.deepcopy(model.generation_config)
        generation.compile_config = None  # It is of this process, and would not load.
        generation.to_json_file(folder / "generation_config.json")


def _source_of(name_or_path: str, commit: str | None) -> Path | None:
    """The folder that the model came from, which may be in the hub's cache. Never downloads."""
    if not name_or_path:
        return None
    if Path(name_or_path).is_dir():
        return Path(name_or_path)
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name_or_path, "config.json", revision=commit)
    except ValueError:  # Not a repository's name: a folder that is gone.
        return None
    return Path(found).parent if isinstance(found, str) else None
