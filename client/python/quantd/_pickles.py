"""Checkpoints that PyTorch pickled, such as Lightning's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from quantd._errors import InvalidInputError, NotFoundError, StateError

_TRAINING_STATE = ("optimizer_state_dict", "scheduler_state_dict")


def is_pickle(path: str) -> bool:
    return path.lower().endswith((".ckpt", ".pt", ".pth")) and not os.path.isdir(path)


def without_training_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Trainers nest the state of an optimizer or a scheduler among a model's weights."""
    return {
        name: value
        for name, value in state.items()
        if not (str(name).endswith(_TRAINING_STATE) and isinstance(value, Mapping))
    }


def load_pickle(path: str) -> dict[str, Any]:
    """Its state dict. No code in the file is run."""
    if not os.path.exists(path):
        raise NotFoundError(f'"{path}" does not exist; check the path')
    try:
        import torch
    except ImportError as error:
        raise StateError(f'reading "{path}" needs PyTorch; pip install torch') from error
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InvalidInputError(
            f'"{path}" is damaged, or holds objects that cannot be loaded without running code '
            f"({type(error).__name__}); if you trust it, load it yourself and pass its state dict"
        ) from error
    state = loaded.get("state_dict", loaded) if isinstance(loaded, Mapping) else None
    state = without_training_state(state) if isinstance(state, Mapping) else {}
    if not state or not all(map(torch.is_tensor, state.values())):
        raise InvalidInputError(
            f'"{path}" is neither a state dict nor has one under "state_dict"; load it yourself, '
            "and pass its tensors"
        )
    return state
