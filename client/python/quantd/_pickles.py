"""Checkpoints that PyTorch pickled, such as Lightning's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from quantd._errors import InvalidInputError, NotFoundError, StateError


def is_pickle(path: str) -> bool:
    return path.lower().endswith((".ckpt", ".pt", ".pth")) and not os.path.isdir(path)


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
    if not isinstance(state, Mapping) or not all(map(torch.is_tensor, state.values())):
        raise InvalidInputError(
            f'"{path}" is neither a state dict nor has one under "state_dict"; load it yourself, '
            "and pass its tensors"
        )
    return dict(state)
