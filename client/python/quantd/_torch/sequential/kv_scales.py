"""Scales for a key-value cache in FP8: one for each attention's keys, and one for its values.

They are observed in the quantized block, since folds rescale the values.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch

from quantd._errors import InvalidInputError
from quantd._report import Artifact
from quantd._tensors import LazyTensor, as_tensor
from quantd._torch.model.batches import Arguments
from quantd._torch.model.kv_cache import SCALE_ROLES, cached_attentions, intercept_cache
from quantd._torch.model.layout import Layout
from quantd._torch.sequential.ranks import Ranks
from quantd._torch.sequential.source import Source

# The largest magnitude observed gets half the largest code. A float loses next to nothing by that,
# and has room for what calibration did not see.
_OBSERVED_CODE = 224


def planned_kv_scales(source: Source, batch: Arguments) -> dict[str, LazyTensor]:
    """They have no values: each is written with its block. A pass shows that all can be found."""
    layout = source.layout
    attentions = cached_attentions(layout)
    config: Any = getattr(layout.root, "config", None)
    is_decoder = bool(attentions) and config is not None and not config.is_encoder_decoder
    # transformers cannot load the scales without that number.
    if not is_decoder or not hasattr(config.get_text_config(), "num_key_value_heads"):
        raise InvalidInputError(
            "kv_cache is for decoders of transformers that have num_key_value_heads, and cache "
            f"what k_proj and v_proj or qkv_proj give; a {type(layout.root).__name__} does not, "
            "so leave it out"
        )
    with source.running():
        seen = _magnitudes(attentions, lambda: layout.root(*batch[0], **batch[1]))
    for name in attentions.keys() - seen.keys():
        _refuse_unobserved(name)
    return {
        f"{name}.{role}": LazyTensor(_type_of(module), (1,), partial(_refuse_unobserved, name))
        for name, module in attentions.items()
        for role in SCALE_ROLES
    }


def observed_kv_scales(block: Layout, run: Callable[[], None], ranks: Ranks) -> Artifact:
    """`run` takes this rank's batches through the block."""
    attentions = cached_attentions(block)
    by_rank = ranks.each(partial(_magnitudes, attentions, run)) if attentions else []
    tensors = {}
    for name, module in attentions.items():
        if not (seen := [each[name] for each in by_rank if name in each]):
            _refuse_unobserved(name)
        dtype, largest = _type_of(module), torch.stack(seen).amax(0)
        if not largest.isfinite().all():
            raise InvalidInputError(
                f'the keys or values of "{name}" hold NaN or infinity; run the model in a wider '
                "type, or leave kv_cache out"
            )
        scales = (largest / _OBSERVED_CODE).clamp(min=torch.finfo(dtype).tiny).to(dtype)
        for role, scale in zip(SCALE_ROLES, scales, strict=True):
            tensors[f"{name}.{role}"] = as_tensor(scale[None].clone(), role)
    return Artifact(tensors, [])


def _magnitudes(
    attentions: Mapping[str, torch.nn.Module], run: Callable[[], None]
) -> dict[str, torch.Tensor]:
    largest: dict[str, torch.Tensor] = {}

    def observe(
        name: str, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        found = torch.stack([keys.abs().amax(), values.abs().amax()]).float()
        largest[name] = largest.get(name, found).maximum(found)
        return keys, values

    with ExitStack() as undo:
        for name, module in attentions.items():
            intercept_cache(module, partial(observe, name), undo)
        run()
    return {name: each.cpu() for name, each in largest.items()}


def _type_of(attention: torch.nn.Module) -> torch.dtype:
    return next(attention.parameters()).dtype


def _refuse_unobserved(attention: str) -> NoReturn:
    raise InvalidInputError(
        f'"{attention}" cached no keys or values for these batches, so it has no scales; give '
        "batches that reach it, or leave kv_cache out"
    )
