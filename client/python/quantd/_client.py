"""Clients and sessions, as users see them.

Here a model is told apart by its kind: a PyTorch module goes to `quantd._torch`, which is imported
only then, and a path or a dict of tensors goes straight to the service.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from quantd import _native
from quantd._errors import InvalidInputError
from quantd._files import PathLike
from quantd._job import Job
from quantd._nnue import clip_in_place
from quantd._options import Options, QuantizeOptions, Recipe
from quantd._pickles import is_pickle
from quantd._progress import Progress
from quantd._report import Artifact, Emulator, Fingerprint, Report, Undoable, fingerprint
from quantd._service import CONNECT_TIMEOUT, RETRY_FOR, Service
from quantd._sessions import BaseSession, records
from quantd._tensors import Tensor, as_tensor
from quantd._verify import need_loader, verify

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

    from quantd._torch import Calibration, CalibrationOptions, Exports, FakeQuantization


def _quantize(service: Service, model: Any, options: Options) -> Report:
    """Runs on a PyTorch module, a path, or a dict of tensors."""
    if options.verify:
        need_loader()
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(model, torch.nn.Module):
        from quantd import _torch

        report = _torch.quantize_module(service, model, options)
    else:
        report = service.quantize(model, _with_architecture(options, model))
        if options.verify and options.output is not None:
            original = options.assets if isinstance(model, Mapping) else model
            report.verification = verify(original, options.output)
    expected = None if options.dry_run else fingerprint(report)
    report._emulator = Emulator(partial(_emulate, service, options, expected))
    return _named(report, model, options.recipe)


def _with_architecture(options: Options, source: Any) -> Options:
    """With transformers at hand, a folder is described by the very model that would load it."""
    is_path = isinstance(source, str | os.PathLike) and not is_pickle(os.fspath(source))
    loader = ("torch", "transformers")
    if not is_path or not options.is_for_runtimes() or not all(map(find_spec, loader)):
        return options
    names = _native.Model.open(os.fspath(source)).names()
    folder = Path(options.assets or (source if os.path.isdir(source) else Path(source).parent))
    try:
        from quantd import _torch

        return replace(options, architecture=_torch.describe_folder(folder, names))
    except Exception as error:  # A folder needs neither package, whatever its release.
        note = f"the installed transformers could not describe the model ({error})"
        return replace(options, notes=[f"{note}, so quantd went by its own table"])


def _named(report: Report, model: Any, recipe: Recipe) -> Report:
    """With what the user calls the model and the recipe."""
    name = model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")
    report.data["model"] = _printable(
        name or ("" if isinstance(model, Mapping) else type(model).__name__)
    )
    report.data["recipe_name"] = "" if isinstance(recipe, Mapping) else _printable(recipe)
    return report


def _printable(name: PathLike) -> str:
    return os.fsencode(name).decode(errors="replace")


def _emulate(
    service: Service,
    options: Options,
    expected: Fingerprint | None,
    model: torch.nn.Module,
    expert_inputs: bool,
) -> Undoable:
    from quantd import _torch

    return _torch.emulate_run(service, options, expected, model, expert_inputs)


class Session(BaseSession):
    """Observer state that all ranks add to. Lists hold the protocol's messages as dicts."""

    def __init__(self, client: _native.Client, native: _native.Session) -> None:
        super().__init__(native)
        self._client = client

    def calibrate(
        self,
        model: torch.nn.Module,
        recipe: Recipe | None = None,
        **options: Unpack[CalibrationOptions],
    ) -> Calibration:
        """A context manager, inside which the model's forward passes are observed.

        With a `recipe`, it gathers the Gram matrices that quantizing by that will need.
        """
        from quantd import _torch

        if recipe is not None:
            if "gram" in options:
                raise InvalidInputError("the recipe decides on `gram`; give one or the other")
            options["gram"] = _torch.needs_of(model, Options(recipe))[1]
        return _torch.Calibration(self, model, **options)

    def quantize(
        self,
        model: Any,
        recipe: Recipe,
        output: PathLike | None = None,
        **options: Unpack[QuantizeOptions],
    ) -> Report:
        """As `Client.quantize`, with the session's statistics and units.

        Inside `with calibrate`, it takes all that was observed so far.
        """
        given = Options.of(recipe, output, options)
        # Nothing can be calibrating unless the PyTorch support has been imported.
        support = sys.modules.get("quantd._torch")
        with nullcontext() if support is None else support.pausing_calibrations(self):
            return _quantize(Service(self._client, self), model, given)

    def measure_sensitivity(self, model: torch.nn.Module, batches: Iterable[Any]) -> None:
        """Stores in the units what an error in each layer costs the model, for `target_bits`.

        Takes a backward pass for each batch; a few are enough. `batches` are as for
        `Client.quantize_sequentially`.
        """
        from quantd import _torch

        _torch.measure_sensitivity(self, model, batches)


class Client:
    """A connection to the service. Thread-safe, but of no use after `fork`."""

    def __init__(self, native: _native.Client) -> None:
        self._native = native

    def session(
        self,
        name: str | None = None,
        *,
        ragged: bool | None = None,
        expected_writers: int | None = None,
        ttl: float | None = None,
    ) -> Session:
        """Creates the session or joins it. With no name, it is a fresh one. `ttl` is in seconds."""
        opened = self._native.open_session(name or "", ragged, expected_writers, ttl)
        return Session(self._native, opened)

    def sessions(self) -> list[dict[str, Any]]:
        return records(self._native.sessions())

    def quantize(
        self,
        model: Any,
        recipe: Recipe,
        output: PathLike | None = None,
        **options: Unpack[QuantizeOptions],
    ) -> Report:
        """Quantizes a PyTorch module, a dict of tensors, a checkpoint or a GGUF file.

        The model is left as it is.

        An `output` that ends in .safetensors gets the raw format, one in .nnue a Stockfish net, and
        a folder compressed-tensors. With none, the result is the report's `artifact`.
        """
        return _quantize(Service(self._native), model, Options.of(recipe, output, options))

    def quantize_sequentially(
        self,
        model: torch.nn.Module | PathLike,
        batches: Iterable[Any],
        recipe: Recipe,
        output: PathLike | None = None,
        *,
        correction: float = 0.5,
        device: str | int | torch.device | None = None,
        distributed: bool = False,
        restart: bool = False,
        kv_cache: Literal["fp8"] | None = None,
        **options: Unpack[QuantizeOptions],
    ) -> Report:
        """Calibrates and quantizes block by block, each on the outputs of the quantized ones.

        `model` is a module, a checkpoint's folder, or a name on the Hugging Face Hub. A batch is a
        dict of the model's keyword arguments, a tuple of its arguments, or its only one.

        correction: Each layer first makes up for this share of the errors before it.
        device: One block at a time is loaded onto it.
        distributed: Every rank of the default process group makes this call, with the same
            arguments, and they share the work.
        restart: Discard what an unfinished run has left for this output, rather than go on from it.
        kv_cache: Add the scales with which a runtime keeps its keys and values in that format.
        """
        from quantd import _torch

        given = Options.of(recipe, output, options)
        if given.verify:
            need_loader()
        settings = _torch.SequentialOptions(correction, device, distributed, restart, kv_cache)
        report = _torch.quantize_sequentially(
            Service(self._native), model, batches, given, settings
        )
        return _named(report, model, recipe)

    def _run_job(
        self, job: Job, options: Options, say: Callable[[str], None]
    ) -> tuple[Report, Callable[[], None]]:
        """For the command line. Also returns what accepts or refuses the result."""
        from quantd import _torch

        run = _torch.run_job if options.is_for_runtimes() else _torch.run_gguf_job
        report = run(Service(self._native), job, options, say)
        accept = partial(_torch.accept, job, report, Path(options.output or ""))
        return _named(report, job.model, options.recipe), accept

    def _exports(self, options: Options, every: int, calibration_steps: int) -> Exports:
        """For `quantd.trainer`."""
        from quantd import _torch

        return _torch.Exports(Service(self._native), options, every, calibration_steps)

    def dequantize(
        self,
        model: PathLike | Artifact,
        output: PathLike | None = None,
        *,
        dtype: Any = None,
        progress: bool | Progress | None = None,
        timeout: float | None = None,
        concurrency: int | None = None,
    ) -> dict[str, Tensor]:
        """Restores the floats of a raw artifact, a net, or a checkpoint in FP8, MXFP4 or
        compressed-tensors: to `output`, or else as the result.
        """
        return Service(self._native).dequantize(
            model, output, dtype=dtype, progress=progress, timeout=timeout, concurrency=concurrency
        )

    def clip_weights(
        self,
        weight: Any,
        nnue: Mapping[str, Any],
        *,
        virtual_weight: Any = None,
        layer: str = "layer",
    ) -> tuple[Tensor, dict[str, Any]]:
        """Clamps an NNUE layer's weight to what quantizing can hold. Also returns the figures."""
        given = [as_tensor(x, layer) for x in (weight, virtual_weight) if x is not None]
        raw = [(tensor.dtype, tensor.shape, tensor.data) for tensor in given]
        (dtype, shape, data), figures = self._native.clip_weights(layer, json.dumps(nnue), raw)
        return Tensor(dtype, tuple(shape), data), json.loads(figures)

    def clip_nnue(
        self, model: Any, *, features: bool = True, **constants: float
    ) -> dict[str, dict[str, Any]]:
        """Clips, in place, the Stockfish trainer's module or state dict to what its net can hold.

        Without `features`, threats and pawn pairs are left alone. `constants` are options of the
        method nnue, for the nets until Stockfish 18. Returns each weight's figures.
        """
        return clip_in_place(self.clip_weights, model, features, constants)

    def info(self) -> dict[str, Any]:
        return dict(json.loads(self._native.info()))


def fake_quantize(
    model: torch.nn.Module,
    recipe: Recipe,
    *,
    format: Literal["raw", "compressed-tensors"] | None = None,
    group_size: int | None = None,
    ignore: str | Sequence[str] = (),
) -> FakeQuantization:
    """For quantization-aware training: each forward pass rounds the weights as `quantize` would.

    The parameters stay in float, and get straight-through gradients. Export the model with the same
    arguments. `format` is that of the export: by default compressed-tensors for a model of
    transformers, and otherwise raw. It needs no server.
    """
    from quantd import _torch

    usual = "compressed-tensors" if _torch.is_of_transformers(model) else "raw"
    options = Options(recipe, format=format or usual, group_size=group_size, ignore=ignore)
    return _torch.FakeQuantization(model, options)


def connect(
    address: str | None = None,
    *,
    connect_timeout: float = CONNECT_TIMEOUT,
    retry_for: float = RETRY_FOR,
    tls: bool = False,
    tls_ca: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    tls_server_name: str | None = None,
    token: str | None = None,
    token_file: PathLike | None = None,
    insecure: bool = False,
    store: str | None = None,
    backend: Literal["auto", "cpu", "cuda"] | None = None,
    memory_budget: int | None = None,
) -> Client:
    """Connects to the server at "HOST:PORT", or with no address, starts one in this process.

    Calls ride out outages of up to `retry_for` seconds. The options from `tls` to `insecure` mean
    what quantctl's flags do, with the same defaults from the environment. The last three are for
    an embedded server, and mean what quantd's flags do. Unlike quantctl, it ignores QUANTD_SERVER.
    """
    given = (tls_ca, tls_cert, tls_key, tls_server_name, token, token_file)
    if address is None and (tls or any(given)):
        raise InvalidInputError("TLS and tokens are for a remote server; give its address")
    ca, cert, key, name, secret, file = (os.fspath(value or "") for value in given)
    credentials = _native.Credentials(tls, ca, cert, key, name, secret, file, insecure)
    embedded = (store, backend, memory_budget)
    return Client(_native.Client(address, connect_timeout, retry_for, *embedded, credentials))
