"""Weights of 2, 4 or 8 bits in ONNX Runtime's MatMulNBits, with float activations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import numpy.typing as npt
from onnx import TensorProto, helper

from quantd._client import Client, Session
from quantd._errors import InvalidInputError, StateError
from quantd._files import PathLike
from quantd._report import Report
from quantd._tensors import Tensor
from quantd.onnx._edit import Editor
from quantd.onnx._graph import attribute
from quantd.onnx._job import Job, RunOptions, check_choice
from quantd.onnx._layers import Layer, reads_last_axis
from quantd.onnx._model import Source
from quantd.onnx._weights import Sent, matrices_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

GROUP_SIZES = (16, 32, 64, 128, 256)
_OPSET = 7  # From which Add and Mul broadcast.
_INT8_PRODUCTS = 4  # The operator's accuracy_level.


@dataclass(frozen=True)
class Blocks:
    """A quantized matrix. Codes and zero points are signed."""

    layer: str
    bits: int
    codes: npt.NDArray[np.int8]  # [outputs, blocks, group size]
    scales: npt.NDArray[Any]  # [outputs, blocks]
    zero_points: npt.NDArray[np.int8] | None = None


def _packed(codes: npt.NDArray[np.int8], bits: int) -> npt.NDArray[np.uint8]:
    """Unsigned, and along the last axis with the first in the lowest bits, to a whole byte."""
    count = 8 // bits
    unsigned = codes.view(np.uint8) + np.uint8(1 << (bits - 1))
    unsigned = np.pad(unsigned, [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % count)])
    packed = np.zeros_like(unsigned[..., ::count])
    for place in range(count):
        packed |= unsigned[..., place::count] << np.uint8(place * bits)
    return packed


def _operands(editor: Editor, blocks: Blocks, kind: int) -> list[str]:
    scales = blocks.scales.astype(helper.tensor_dtype_to_np_dtype(kind))
    codes = _packed(blocks.codes, blocks.bits)
    names = [
        editor.constant(blocks.layer, "quantized", TensorProto.UINT8, codes),
        editor.constant(blocks.layer, "scales", kind, scales),
    ]
    if blocks.zero_points is not None:
        packed = _packed(blocks.zero_points, blocks.bits)
        names.append(editor.constant(blocks.layer, "zero_points", TensorProto.UINT8, packed))
    return names


def put_matmul_nbits(editor: Editor, layer: Layer, blocks: Blocks, int8_products: bool) -> None:
    """In place of a MatMul, or of a Gemm whose first operand is not transposed."""
    node, name = layer.node, layer.node.output[0]
    outputs, count, group_size = blocks.codes.shape
    operands = editor.once(blocks.layer, lambda: _operands(editor, blocks, layer.type))
    result = editor.node(
        "MatMulNBits",
        [node.input[0], *operands],
        f"{name}_product",
        domain="com.microsoft",
        K=count * group_size,
        N=outputs,
        bits=blocks.bits,
        block_size=group_size,
        accuracy_level=_INT8_PRODUCTS if int8_products else 0,
    )

    def scaled(tensor: str, by: str) -> str:
        if (factor := attribute(node, by, 1.0)) == 1:
            return tensor
        value = np.array(factor, helper.tensor_dtype_to_np_dtype(layer.type))
        constant = editor.constant(blocks.layer, by, layer.type, value)
        return editor.node("Mul", [tensor, constant], f"{name}_times_{by}")

    result = scaled(result, "alpha")
    if len(node.input) > 2 and node.input[2]:
        result = editor.node("Add", [result, scaled(node.input[2], "beta")], f"{name}_biased")
    editor.substitute(node, result)


def _check_grams(session: Session, layers: Sequence[str]) -> None:
    entries = [entry for entry in session.entries() if entry["key"]["role"] == "ROLE_GRAM"]
    known = {name for entry in entries for name in (entry["key"]["layer"], *entry["aliases"])}
    if missing := [layer for layer in layers if layer not in known]:
        raise StateError(
            f'the session has no Gram matrix for "{missing[0]}"; calibrate with gram=True and the '
            "same `exclude`, or give the client in place of the session"
        )


def _blocks(results: dict[str, Tensor], sent: Sent, bits: int, size: int, offset: bool) -> Blocks:
    def part(role: str, *last: int) -> npt.NDArray[Any]:
        return results[f"{sent.layer}.{role}"].numpy().reshape(sent.shape[0], -1, *last)

    zero_points = part("zero_points") if offset else None
    return Blocks(sent.layer, bits, part("weight", size), part("scales"), zero_points)


def quantize_nbits(
    service: Client | Session,
    model: Source,
    output: PathLike,
    *,
    bits: Literal[2, 4, 8] = 4,
    group_size: int = 32,
    zero_points: bool = False,
    search: bool = True,
    gptq: bool | None = None,
    int8_products: bool = False,
    exclude: Sequence[str] = (),
    external_data: bool = False,
    **options: Unpack[RunOptions],
) -> Report:
    """Writes the model with MatMulNBits in place of its MatMul and Gemm nodes.

    Given a session that `calibrate` filled with `gram=True`, the search for scales weighs each
    channel by its signal, and `gptq` is the default. A client needs no data. With `int8_products`
    the runtime rounds activations to INT8 as it goes, which is faster.
    """
    check_choice("bits", bits, [2, 4, 8])
    check_choice("group_size", group_size, GROUP_SIZES)
    if gptq and not isinstance(service, Session):
        raise InvalidInputError(
            "gptq needs statistics; give a session that quantd.onnx.calibrate filled with gram=True"
        )
    job = Job(model, output, _OPSET, exclude, options)
    job.weights = matrices_of(job.graph)
    unsuitable = "MatMulNBits multiplies only the last axis of an activation by a matrix"
    chosen = job.weights_in_groups(group_size, unsuitable, suits=reads_last_axis)
    unique = {sent.layer: sent for _, _, sent in chosen}
    tensors: dict[str, Any] = {
        f"{name}.weight": sent.lazy(job.model, sent.shape) for name, sent in unique.items()
    }
    method = {"bits": bits, "group_size": group_size, "scale_type": "weight"}
    method |= {"asymmetric": True} if zero_points else {"scale_fit": "ends", "signed_scales": True}
    rule: dict[str, Any] = {
        "method": {"per_block": method | ({"scale_fit": "search"} if search else {})}
    }
    if isinstance(service, Session):
        if gptq is not False:
            rule |= {"rounding": {"gptq": {}}, "guard": True}
    elif search:
        for name, sent in unique.items():
            tensors[f"{name}.input_squares"] = np.ones(sent.shape[1], np.float32)
    try:
        results = job.run(service, tensors, [rule])
    except StateError:
        if isinstance(service, Session):  # Only now, since the run has waited for the writers.
            _check_grams(service, list(unique))
        raise

    def edit(editor: Editor, in_float: frozenset[str]) -> None:
        for layer, _, sent in chosen:
            if layer.node.output[0] not in in_float:
                blocks = _blocks(results, sent, bits, group_size, zero_points)
                put_matmul_nbits(editor, layer, blocks, int8_products)

    return job.save(edit, external_data)
