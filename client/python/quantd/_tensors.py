"""Tensors on their way in and out. Anything with `__dlpack__` on the CPU may go in."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from quantd._errors import InvalidInputError

if TYPE_CHECKING:
    import torch

# NumPy's and PyTorch's names for the types of safetensors.
_TYPE_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U64": "uint64",
    "U32": "uint32",
    "U16": "uint16",
    "U8": "uint8",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_TYPE_CODES = {name: code for code, name in _TYPE_NAMES.items()}
_GPU_ALIGNMENT = 16

# A type, a shape, and either the bytes, or their address on a GPU and what keeps them there.
Lent = tuple[str, Sequence[int], Any] | tuple[str, Sequence[int], int, object]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor as bytes. `numpy()`, `torch()` and DLPack share its memory."""

    dtype: str  # As safetensors names it: "BF16".
    shape: tuple[int, ...]
    data: npt.NDArray[np.uint8]

    def numpy(self) -> npt.NDArray[Any]:
        if self.dtype == "BF16" or self.dtype.startswith(("F8", "F6", "F4")):
            raise InvalidInputError(f"NumPy has no type {self.dtype}; use torch(), or `data`")
        return self.data.view(_TYPE_NAMES[self.dtype]).reshape(self.shape)

    def torch(self) -> torch.Tensor:
        import torch

        dtype = getattr(torch, _TYPE_NAMES[self.dtype])
        if not self.data.size:
            return torch.empty(self.shape, dtype=dtype)
        return torch.from_numpy(self.data).view(dtype).reshape(self.shape)

    def __dlpack__(self, **options: Any) -> Any:
        small_float = self.dtype == "BF16" or self.dtype.startswith("F8")
        return (self.torch() if small_float else self.numpy()).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.data.__dlpack_device__()


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is loaded only when it is sent, so that a model need not fit in memory.

    `load` runs on a thread of the library's, never two at once, and again if a call is retried.
    """

    dtype: Any  # A NumPy or PyTorch type, or its safetensors name.
    shape: Sequence[int]
    load: Callable[[], Any]


class SteadyTensor(LazyTensor):
    """One that later loads leave as it is, so an embedded server may use it in place."""


def type_code(dtype: Any) -> str:
    """The safetensors name of a NumPy or PyTorch type."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name.upper() in _TYPE_NAMES:
        return name.upper()
    if name not in _TYPE_CODES:
        raise InvalidInputError(f"the type {dtype} is unknown; use one of {list(_TYPE_CODES)}")
    return _TYPE_CODES[name]


def wait_for_side_streams() -> None:
    """Waits for this thread's current CUDA streams, before another thread fetches tensors.

    That thread copies on the default stream, which does not wait for any other.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return
    for index in range(torch.cuda.device_count()):
        # Waiting for a default stream is needless, and would open a GPU that is not in use.
        if (stream := torch.cuda.current_stream(index)) != torch.cuda.default_stream(index):
            stream.synchronize()


def lend(array: Any, gpu: int | None, label: str) -> Lent:
    """Leaves a dense PyTorch tensor where it is if that is on `gpu`. Any other goes to the CPU."""
    is_plain = getattr(array, "is_cuda", False) and not hasattr(array, "placements")
    is_dense = is_plain and array.is_contiguous() and array.data_ptr() % _GPU_ALIGNMENT == 0
    if is_dense and array.device.index == gpu:
        sys.modules["torch"].cuda.current_stream(gpu).synchronize()
        return type_code(array.dtype), tuple(array.shape), array.data_ptr(), array
    tensor = as_tensor(array, label)
    return tensor.dtype, tensor.shape, tensor.data


def as_tensor(array: Any, label: str) -> Tensor:
    """Shares the array's memory if it is dense and on the CPU, and otherwise copies it."""
    if isinstance(array, Tensor):
        return array
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        if hasattr(array, "placements"):
            raise InvalidInputError(f"{label} is a DTensor; pass its full_tensor() or to_local()")
        if array.is_meta:
            raise InvalidInputError(f"{label} is on the meta device; load its values first")
        flat = array.detach().cpu().contiguous().reshape(-1)
        data = flat.view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)
        return Tensor(type_code(array.dtype), tuple(array.shape), data)
    if not isinstance(array, np.ndarray | np.generic):
        if not hasattr(array, "__dlpack__"):
            kind = type(array).__name__
            raise InvalidInputError(f"{label} is a {kind}; give an array that supports DLPack")
        from quantd import _native

        dtype, shape, data = _native.from_dlpack(array.__dlpack__())
        return Tensor(dtype, tuple(shape), data)
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return Tensor(type_code(array.dtype), array.shape, array.reshape(-1).view(np.uint8))
