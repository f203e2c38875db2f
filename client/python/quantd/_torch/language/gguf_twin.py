"""The model of transformers that a GGUF file holds, with each tensor paired with the file's.

llama.cpp's converter renames tensors, reorders the rows of some, and adds 1 to some norms. Only the
names are looked up. The rest is read off the weights, which also shows that the two are one model.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from quantd import _native
from quantd._errors import InvalidInputError, warn
from quantd._tensors import Tensor
from quantd._torch.language.models import has_room, host_bytes, load_language_model, load_tokenizer
from quantd._torch.model.devices import CPU
from quantd._torch.model.layout import Layout, Slot
from quantd._torch.model.loader import quietly
from quantd._torch.model.stacks import DOWN, GATE_UP
from quantd._torch.model.stored import config_in, folder_of

_HEAD, _EMBEDDING = "output.weight", "token_embd.weight"
_TEXT_PART = "language_model."  # In the names of a model that also takes images or sound.


@dataclass(frozen=True)
class Pair:
    """The file's tensor `stored` is `values[rows] + offset`."""

    slot: Slot
    stored: str
    rows: torch.Tensor
    offset: float = 0

    @property
    def values(self) -> torch.Tensor:
        return self.slot.of(self.slot.whole.detach())


class GgufTwin:
    """Its linear layers are all stored [out, in], and its head has a weight of its own."""

    def __init__(self, path: Path, original: str | None) -> None:
        self._path, self._original = path, original
        self.file = _native.Model.open(str(path))
        headers = {name: self.file.header(name) for name in self.file.names()}
        self._shapes = {name: tuple(shape) for name, (_, shape) in headers.items()}
        self._head = _HEAD if _HEAD in headers else _EMBEDDING
        self.model, self.tokenizer = self._load({dtype for dtype, _ in headers.values()})
        _make_linear(self.model)
        self._match_vocabulary()
        layout = self.layout = Layout(self.model)
        self.pairs = self._paired(layout)  # By the names of the model's checkpoint.
        self.unpaired = self._only_in_the_file() + _only_in_the_model(layout, self.pairs)
        # The file's layer for each of the model's that multiplies by a matrix.
        self.layers = {
            name: self.pairs[layer.weight.name].stored.removesuffix(".weight")
            for name, layer in layout.layers.items()
            if layer.weight.name in self.pairs
        }

    def read(self, stored: str) -> torch.Tensor:
        dtype, shape, data = self.file.read(stored)
        return Tensor(dtype, tuple(shape), data).torch()

    def as_stored(self, name: str, changed: torch.Tensor) -> tuple[str, torch.Tensor]:
        """The file's name and form of new values for a tensor of the model."""
        pair = self.pairs[name]
        values = changed[pair.rows].float() + pair.offset
        return pair.stored, values.to(self.read(pair.stored).dtype)

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        """Meanwhile the model is there, if it has room."""
        self.model.to(device if has_room(device, self.model) else CPU)
        try:
            yield
        finally:
            self.model.to(CPU)

    def take(self, path: Path) -> None:
        """Gives the model the weights of another file of it, as the package gguf decodes them."""
        import gguf

        tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for pair in self.pairs.values():
            expert, own = pair.slot.expert, pair.values
            tensor = tensors[pair.stored.replace(f"_exps.{expert}.", "_exps.")]
            data = tensor.data if expert is None else tensor.data[expert]
            floats = torch.tensor(gguf.dequantize(data, tensor.tensor_type))
            own[pair.rows] = (floats - pair.offset).to(own)

    def _load(self, types: set[str]) -> tuple[Any, Any]:
        import transformers

        if self._original is not None:
            folder = folder_of(self._original)
            return load_language_model(folder, config_in(folder), CPU), load_tokenizer(folder)
        # transformers first makes every tensor F32, and then copies it into the model.
        if (needed := 6 * sum(map(math.prod, self._shapes.values()))) > host_bytes():
            raise InvalidInputError(
                f'running "{self._path}" by itself takes {needed / 2**30:.1f} GiB, and there are '
                f"{host_bytes() / 2**30:.1f}; name the model that it was converted from, with "
                "--model, or use an --imatrix and a preset without -best"
            )
        path = self._path.resolve()
        try:
            if len(self.file.files) > 1:
                raise ValueError("it is split")
            with quietly():
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    path.parent, gguf_file=str(path)
                )
                model, found = transformers.AutoModelForCausalLM.from_pretrained(
                    path.parent,
                    gguf_file=str(path),
                    dtype=torch.bfloat16 if "BF16" in types else torch.float32,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,
                )
            if wrong := [*found["missing_keys"], *(each[0] for each in found["mismatched_keys"])]:
                raise ValueError(f'it expects another "{min(wrong)}"')
        except Exception as error:  # Each of its readers has exceptions of its own.
            raise self._needs_original(str(error).strip().partition("\n")[0]) from error
        return model.eval(), tokenizer

    def _needs_original(self, reason: str) -> InvalidInputError:
        return InvalidInputError(
            f'transformers cannot run "{self._path}" by itself ({reason}); name the model that '
            "it was converted from, with --model"
        )

    def _match_vocabulary(self) -> None:
        """The converter may add rows for tokens that never occur, or drop such rows."""
        rows = len(self.model.get_input_embeddings().weight)
        if (wanted := self._shapes.get(_EMBEDDING, (rows,))[0]) == rows:
            return
        self.model.resize_token_embeddings(wanted, mean_resizing=False)
        for layer, stored in (
            (self.model.get_input_embeddings(), _EMBEDDING),
            (self.model.get_output_embeddings(), self._head),
        ):
            if self._shapes[stored] == layer.weight.shape:
                layer.weight.data[rows:] = self.read(stored)[rows:]

    def _only_in_the_file(self) -> list[str]:
        left = sorted(self._shapes.keys() - {pair.stored for pair in self.pairs.values()})
        # An original has these in its settings.
        rotary = [name for name in left if name.startswith("rope_")]
        left = [name for name in left if name not in rotary]
        if left and self._original is None:
            raise self._needs_original(f'it leaves out "{left[0]}"')
        if rotary and self._original is None:
            warn(
                f'transformers leaves out "{rotary[0]}", so what is calibrated and measured is not '
                "quite the file's model; name the one that it was converted from, with --model"
            )
        return left

    def _paired(self, layout: Layout) -> dict[str, Pair]:
        names = _name_map(self.file, self.model.config.get_text_config().num_hidden_layers)
        paths = {module: path for path, module in self.model.named_modules()}
        pairs = {}
        for name, slot in layout.slots.items():
            stored = _stored_name(slot, paths[slot.module], names)
            if slot.module is self.model.get_output_embeddings() and slot.attribute == "weight":
                stored = self._head
            if stored is None or self._shapes.get(stored) != slot.of(slot.whole).shape:
                continue
            if (pair := _pair_of(slot, stored, self.read(stored))) is None:
                raise self._not_one_model(f'its "{name}" does not have the values of "{stored}"')
            pairs[name] = pair
        if not any(pair.stored.startswith("blk.") for pair in pairs.values()):
            raise self._not_one_model("none of its blocks' tensors is in the file")
        return pairs

    def _not_one_model(self, reason: str) -> InvalidInputError:
        model = f'"{self._original}"' if self._original else "what transformers has read"
        return InvalidInputError(
            f'{model} is not the model in "{self._path}": {reason}; give --model the one that the '
            "file was converted from, or use an --imatrix and a preset without -best"
        )


def _name_map(file: _native.Model, blocks: int) -> Any:
    import gguf

    architecture = file.metadata.get("general.architecture")
    for each, name in gguf.MODEL_ARCH_NAMES.items():
        if name == architecture:
            return gguf.get_tensor_name_map(each, blocks)
    raise InvalidInputError(
        f'the package gguf does not know the architecture "{architecture}"; upgrade it'
    )


def _stored_name(slot: Slot, path: str, names: Any) -> str | None:
    """`path` is that of the slot's module. None for what the converter may compute anew."""
    if slot.expert is not None:
        block = re.search(r"\.(\d+)\.", path)
        if block is None or slot.attribute not in (GATE_UP, DOWN):
            return None
        is_up = slot.rows is not None and slot.rows.start
        part = "down" if slot.attribute == DOWN else "up" if is_up else "gate"
        return f"blk.{block[1]}.ffn_{part}_exps.{slot.expert}.weight"
    if slot.attribute not in ("weight", "bias"):
        return None
    layer = names.get_name(slot.layer.replace(_TEXT_PART, "")) or names.get_name(
        path.replace(_TEXT_PART, "")
    )
    return f"{layer}.{slot.attribute}" if layer else None


def _only_in_the_model(layout: Layout, pairs: Mapping[str, Pair]) -> list[str]:
    """Parameters that text goes through."""
    part = _TEXT_PART if any(_TEXT_PART in name for name in pairs) else ""
    return [
        name
        for name, slot in layout.slots.items()
        if part in name and name not in pairs and isinstance(slot.whole, torch.nn.Parameter)
    ]


def _make_linear(model: Any) -> None:
    from transformers.pytorch_utils import Conv1D

    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = torch.nn.Linear(*module.weight.shape, device="meta")
            linear.weight = torch.nn.Parameter(module.weight.detach().T.contiguous())
            linear.bias = module.bias
            model.set_submodule(name, linear)
    head = model.get_output_embeddings()
    if head is not None and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


def _pair_of(slot: Slot, name: str, stored: torch.Tensor) -> Pair | None:
    own = slot.of(slot.whole.detach())
    rows = torch.arange(len(own))
    # Either may have been rounded from the other. F16 loses small values, and BF16 digits.
    types = sorted({own.dtype, stored.dtype}, key=lambda dtype: torch.finfo(dtype).eps)
    digit = torch.finfo(types[-1]).eps
    if own.ndim == 1 and torch.allclose(own.float() + 1, stored.float(), digit):
        return Pair(slot, name, rows, offset=1)
    for dtype in types:
        own, stored = (each.to(dtype).reshape(len(rows), -1) for each in (own, stored))
    if not own.equal(stored):
        rows[_order_by_content(stored)] = _order_by_content(own)
    return Pair(slot, name, rows) if own[rows].equal(stored) else None


def _order_by_content(matrix: torch.Tensor) -> torch.Tensor:
    """By a hash of each row. It is of integers, since sums of floats depend on their order."""
    seeded = torch.Generator().manual_seed(0)
    factors = torch.randint(1 << 62, matrix.shape[1:], generator=seeded) | 1
    hashes = [(rows.float().view(torch.int32) * factors).sum(1) for rows in matrix.split(1024)]
    return torch.cat(hashes).argsort(stable=True)
