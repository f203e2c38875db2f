"""A model that can be edited and saved, whatever its size."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from quantd._errors import InvalidInputError, NotFoundError
from quantd._files import PathLike, check_output, scratch_beside

Source: TypeAlias = PathLike | onnx.ModelProto
Bytes = npt.NDArray[np.uint8]

DEFAULT_DOMAINS = ("", "ai.onnx")
# A protobuf message holds under 2 GiB. The margin is for the tensors' framing.
_MOST_INLINE_BYTES = (1 << 31) - (1 << 24)
# Smaller tensors stay in the graph, where shape inference can read them.
_FEWEST_DETACHED_ELEMENTS = 1024
# Runtimes can map external data that starts on a page.
_ALIGNMENT = 4096


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The graphs inside a node, at any depth."""
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield graph
            for inner in graph.node:
                yield from subgraphs(inner)


def _copy_fields(source: Any, target: Any, but: Iterable[str]) -> None:
    for field, value in source.ListFields():
        if field.name in but:
            continue
        if isinstance(value, str | bytes | int):
            setattr(target, field.name, value)
        else:
            getattr(target, field.name).MergeFrom(value)


def _inline_bytes(tensor: TensorProto) -> Bytes:
    if not tensor.HasField("raw_data"):
        tensor = numpy_helper.from_array(numpy_helper.to_array(tensor))
    return np.frombuffer(tensor.raw_data, np.uint8)


def _point_at(tensor: TensorProto, **place: object) -> None:
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def embed(tensor: TensorProto, data: Bytes) -> None:
    """Makes an external tensor hold its own data."""
    del tensor.external_data[:]
    tensor.ClearField("data_location")
    tensor.raw_data = data.tobytes()


class Model:
    """A copy of the source whose large initializers are placeholders, read on demand.

    So `proto` stays small enough for ONNX's own tools. Constant nodes become initializers, and
    local functions are inlined.
    """

    def __init__(self, source: Source) -> None:
        self.files: list[Path] = []  # The model's own first, then its external data.
        self.detached: dict[str, Callable[[], Bytes]] = {}
        original = source if isinstance(source, onnx.ModelProto) else self._read(source)
        if not original.graph.node:
            raise InvalidInputError("the model has no nodes; give an ONNX model, or its path")
        self.proto = onnx.ModelProto()
        _copy_fields(original, self.proto, but=["graph"])
        graph = self.proto.graph
        _copy_fields(original.graph, graph, but=["initializer", "node"])
        for tensor in original.graph.initializer:
            self._adopt(tensor.name, tensor)
        for node in original.graph.node:
            is_constant = node.op_type == "Constant" and node.domain in DEFAULT_DOMAINS
            if is_constant and node.attribute and node.attribute[0].name == "value":
                self._adopt(node.output[0], node.attribute[0].t)
            else:
                graph.node.append(node)
        self._embed_nested()
        if self.proto.ir_version < 4:  # Until then, every initializer had to be an input too.
            self.proto.ir_version = 4
            self.remove(graph.input, {tensor.name for tensor in graph.initializer})
        if self.proto.functions:
            self.proto = onnx.inliner.inline_local_functions(self.proto)

    def _read(self, source: PathLike) -> onnx.ModelProto:
        if not isinstance(source, str | os.PathLike):
            raise InvalidInputError(
                f"the model is a {type(source).__name__}; give a path or an onnx.ModelProto"
            )
        path = Path(source)
        if not path.is_file():
            raise NotFoundError(f'there is no file "{path}"; give an ONNX model')
        self.files.append(path)
        try:
            return onnx.load(path, format="protobuf", load_external_data=False)
        except OSError:
            raise
        except Exception as error:
            raise InvalidInputError(
                f'"{path}" is not an ONNX model ({error}); export or download it again'
            ) from error

    def _external_bytes(self, tensor: TensorProto) -> Bytes:
        place = {entry.key: entry.value for entry in tensor.external_data}
        label = f'tensor "{tensor.name}" is stored in "{place.get("location", "")}"'
        if not self.files:
            raise InvalidInputError(f"{label}, which was not loaded; give the model's path instead")
        path = (self.files[0].parent / place.get("location", "")).resolve()
        # In a download cache, the model and its data are both links into another folder.
        folders = (self.files[0].parent.resolve(), self.files[0].resolve().parent)
        if not any(path.is_relative_to(folder) for folder in folders):
            raise InvalidInputError(f"{label}, outside the model's folder; move it there")
        if not path.is_file():
            raise NotFoundError(f"{label}, which is missing; put it beside the model")
        size = path.stat().st_size
        offset = int(place.get("offset", 0))
        length = int(place.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise InvalidInputError(
                f"{label} up to byte {offset + length}, but that has {size}; copy it again"
            )
        if path not in self.files:
            self.files.append(path)
        return (
            np.memmap(path, np.uint8, "r", offset, (length,)) if length else np.zeros(0, np.uint8)
        )

    def _adopt(self, name: str, tensor: TensorProto) -> None:
        external = tensor.data_location == TensorProto.EXTERNAL
        load = partial(self._external_bytes if external else _inline_bytes, tensor)
        if tensor.data_type == TensorProto.STRING:
            own = self.proto.graph.initializer.add()
            own.CopyFrom(tensor)
            own.name = name
            return
        if external:
            load()  # A missing file fails now, and `files` is complete.
        self.add(name, tensor.data_type, tensor.dims, load)

    def _embed_nested(self) -> None:
        nodes = [*self.proto.graph.node, *(n for f in self.proto.functions for n in f.node)]
        graphs = [graph for node in nodes for graph in subgraphs(node)]
        nodes += [node for graph in graphs for node in graph.node]
        tensors = [tensor for graph in graphs for tensor in graph.initializer]
        tensors += [t for node in nodes for a in node.attribute for t in (a.t, *a.tensors)]
        for tensor in tensors:
            if tensor.data_location == TensorProto.EXTERNAL:
                embed(tensor, self._external_bytes(tensor))

    def add(self, name: str, kind: int, shape: Iterable[int], load: Callable[[], Bytes]) -> None:
        """Adds an initializer, whose bytes `load` gives as `raw_data` would hold them."""
        tensor = self.proto.graph.initializer.add(name=name, data_type=kind, dims=shape)
        if math.prod(tensor.dims) < _FEWEST_DETACHED_ELEMENTS:
            tensor.raw_data = load().tobytes()
        else:
            _point_at(tensor, location="#detached")  # ONNX's checker does not look for a "#".
            self.detached[name] = load

    def remove(self, entries: Any, names: set[str]) -> None:
        """Removes named entries from one of the graph's lists."""
        for index in reversed(range(len(entries))):
            if entries[index].name in names:
                del entries[index]

    def array(self, tensor: TensorProto) -> npt.NDArray[Any]:
        """The values of an initializer of a type that NumPy has."""
        data: Bytes = self.detached.get(tensor.name, partial(_inline_bytes, tensor))()
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
        needed = math.prod(tensor.dims) * dtype.itemsize
        if data.size < needed:
            raise InvalidInputError(
                f'tensor "{tensor.name}" has {data.size} bytes, but its shape {list(tensor.dims)} '
                f"needs {needed}; export the model again"
            )
        return np.ndarray(tuple(tensor.dims), dtype, data)

    def data_bytes(self) -> int:
        """The size of the initializers."""
        return sum(
            self.detached[t.name]().size if t.name in self.detached else len(t.raw_data)
            for t in self.proto.graph.initializer
        )

    def copy(self) -> Model:
        """One that can be edited apart. Large initializers are not copied."""
        other = copy.copy(self)
        other.proto, other.detached = copy.deepcopy(self.proto), dict(self.detached)
        return other

    def rescale(self, tensor: TensorProto, axis: int, factors: npt.NDArray[np.float32]) -> None:
        """Multiplies the initializer of that name along an axis, whenever it is read."""
        own = next(each for each in self.proto.graph.initializer if each.name == tensor.name)
        earlier = copy.copy(self)
        earlier.detached = {own.name: self.detached[own.name]} if own.name in self.detached else {}
        along = factors.reshape(-1, *[1] * (len(own.dims) - 1 - axis))

        def load() -> Bytes:
            values = earlier.array(own)
            scaled: Bytes = (values * along).astype(values.dtype).reshape(-1).view(np.uint8)
            return scaled

        if own.name in self.detached:
            self.detached[own.name] = load
        else:
            own.CopyFrom(
                TensorProto(
                    name=own.name, data_type=own.data_type, dims=own.dims, raw_data=load().tobytes()
                )
            )

    def check_output(self, output: PathLike) -> None:
        """Raises unless `save` could write there without harm to the source."""
        for path in (output, f"{os.fspath(output)}.data"):
            check_output(path, self.files)

    def write(self, path: Path, external_data: bool) -> list[Path]:
        """Writes the model, with PATH.data if asked or if too large. Returns the data's first."""
        proto, data_path = copy.deepcopy(self.proto), Path(f"{path}.data")
        tensors = [t for t in proto.graph.initializer if t.name in self.detached]
        external = bool(tensors) and (
            external_data or proto.ByteSize() + self.data_bytes() > _MOST_INLINE_BYTES
        )
        with ExitStack() as stack:
            data_file = stack.enter_context(data_path.open("xb")) if external else None
            for tensor in tensors:
                data = self.detached[tensor.name]()
                if data_file is None:
                    embed(tensor, data)
                    continue
                offset = data_file.seek(-data_file.tell() % _ALIGNMENT, os.SEEK_CUR)
                data_file.write(data.data)
                _point_at(tensor, location=data_path.name, offset=offset, length=data.size)
        path.write_bytes(proto.SerializeToString())
        return [data_path, path] if external else [path]

    def save(self, output: PathLike, external_data: bool, accept: Callable[[Path], None]) -> None:
        """As `write`, but the files appear whole, and only if `accept` returns."""
        path = Path(output)
        with scratch_beside(path) as folder:
            written = self.write(folder / path.name, external_data)
            for each in written:  # A full disk shows now, with the old output intact.
                with each.open("r+b") as file:
                    os.fsync(file.fileno())
            accept(written[-1])
            if len(written) > 1:
                path.unlink(missing_ok=True)  # An older model must never meet the new data.
            for each in written:
                each.replace(path.with_name(each.name))
