"""Making a float model compute as its quantized checkpoint does."""

from __future__ import annotations

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from quantd._errors import InvalidInputError, StateError
from quantd._report import Artifact
from quantd._tensors import Tensor
from quantd._torch.emulate.inputs import InputQuantizer
from quantd._torch.model.bypasses import catch_bypasses
from quantd._torch.model.kv_cache import SCALE_ROLES, cached_attentions, intercept_cache
from quantd._torch.model.layout import Layer, Layout, Slot
from quantd._torch.model.sharded import is_sharded
from quantd._torch.model.wrappers import replace_forward

_Experts = list[tuple[Slot, InputQuantizer]]

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm")
_emulating: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def refuse_if_emulating(root: torch.nn.Module) -> None:
    """Its weights are rounded and rescaled already, and no longer those that were calibrated."""
    if root in _emulating:
        raise StateError("the model is emulating a quantized one; call the emulation's undo()")


class Emulation:
    """Gives the model the dequantized weights and Q/DQ on its layers' inputs, until `undo()`.

    Gradients pass straight through the rounding of inputs, but one for a replaced tensor is an
    error: that may be rescaled, and `undo()` would take back its training. The replaced values wait
    in CPU memory.
    """

    def __init__(
        self,
        layout: Layout,
        artifact: Artifact,
        dequantized: Mapping[str, Tensor],
        expert_inputs: bool,
        undo: ExitStack | None = None,
    ) -> None:
        """It takes over what `undo` holds, as the last to be undone."""
        if is_sharded(layout):
            raise InvalidInputError("a sharded model cannot be emulated; load it in one process")
        refuse_if_emulating(layout.root)
        with ExitStack() as self._undo:  # A failure undoes the steps before it.
            if undo is not None:
                self._undo.push(undo.pop_all())
            _emulating.add(layout.root)
            self._undo.callback(_emulating.discard, layout.root)
            quantize_inputs(layout, artifact, self._undo, expert_inputs)
            for name, slot in layout.with_whole_stacks(dequantized).items():
                if name in layout.beside and name not in dequantized:
                    continue
                if name not in dequantized:
                    raise InvalidInputError(
                        f'the result lacks tensor "{name}"; emulate the model that was quantized'
                    )
                self._replace_values(slot, dequantized[name].torch())
            self._undo = self._undo.pop_all()

    def undo(self) -> None:
        """Restores the model bit for bit. A second call does nothing."""
        self._undo.close()

    def __enter__(self) -> Emulation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def _replace_values(self, slot: Slot, values: torch.Tensor) -> None:
        before = slot.of(slot.whole.detach()).to("cpu", copy=True)
        if values.shape != before.shape:
            raise InvalidInputError(
                f'tensor "{slot.name}" has shape {list(before.shape)}, and {list(values.shape)} in '
                "the result; emulate the model that was quantized"
            )
        if not torch.equal(before, values):
            self._undo.callback(_assign, slot, before)
            _assign(slot, values)
            self._refuse_gradients(slot)

    def _refuse_gradients(self, slot: Slot) -> None:
        tensor = slot.whole
        if tensor.is_floating_point() and not tensor.is_inference():
            was_trained = tensor.requires_grad  # A frozen one may be thawed meanwhile.
            hook = tensor.requires_grad_().register_hook(partial(_refuse_gradient, slot.name))
            tensor.requires_grad_(was_trained)
            self._undo.callback(hook.remove)


def quantize_inputs(
    layout: Layout, artifact: Artifact, undo: ExitStack, expert_inputs: bool = True
) -> None:
    """Puts Q/DQ on the inputs of the layers whose encodings have it, and on the keys and
    values that have scales, until `undo` closes.
    """
    experts: dict[torch.nn.Module, _Experts] = defaultdict(list)
    quantizers: dict[Layer, InputQuantizer] = {}
    for encoding in artifact.encodings:
        if not encoding.get("activations"):
            continue
        name = encoding["tensor"]["layer"]
        if name not in layout.layers:
            raise InvalidInputError(
                f'the recipe quantizes the input of "{name}", which is no linear layer, '
                "convolution or expert of the model; give it a `keep` rule"
            )
        layer = layout.layers[name]
        slot, module = layer.weight, layer.weight.module
        # From the end, as a convolution's input may lack the batch axis.
        channel_axis = 1 - slot.whole.ndim if layer.kind == "convolution" else -1
        quantizer = InputQuantizer.of(encoding, artifact.tensors, channel_axis)
        if layer.kind == "expert":
            experts[module].append((slot, quantizer))
        else:
            # Not a hook: code that torch.compile has already made would not notice one.
            replace_forward(module, partial(_forward, module.forward, quantizer), undo)
            quantizers[layer] = quantizer
    catch_bypasses(layout.root, quantizers, lambda layer, x: quantizers[layer](x), undo)
    _quantize_caches(layout, artifact, undo)
    for module, parts in experts.items() if expert_inputs else ():
        forward = partial(_forward_experts, module, parts)
        replace_forward(module, forward, undo)


def _quantize_caches(layout: Layout, artifact: Artifact, undo: ExitStack) -> None:
    if not any(name.endswith(SCALE_ROLES) for name in artifact.tensors):
        return
    for name, module in cached_attentions(layout).items():
        scales = [artifact.tensors.get(f"{name}.{role}") for role in SCALE_ROLES]
        if quantizers := [InputQuantizer.of_cache(each) for each in scales if each is not None]:
            intercept_cache(module, partial(_cached, *quantizers), undo)


def _cached(
    of_keys: InputQuantizer, of_values: InputQuantizer, keys: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return of_keys(keys), of_values(values)


def _forward_experts(
    module: torch.nn.Module,
    parts: _Experts,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Under transformers' choice of fused kernels lies a plain loop over the experts.
    with _ExpertInputs(parts) as mode:
        output = inspect.unwrap(type(module).forward)(module, *args, **kwargs)
    if not mode.seen and all(x.numel() for x in args if isinstance(x, torch.Tensor)):
        raise InvalidInputError(
            f"{type(module).__name__} has no plain product for each expert, so their inputs "
            "cannot be quantized; pass expert_inputs=False to emulate"
        )
    return output


class _ExpertInputs(TorchFunctionMode):  # type: ignore[misc]
    """Quantizes what is multiplied by an expert, which it knows by the weight's address."""

    def __init__(self, parts: _Experts) -> None:
        super().__init__()
        # Parts of one matrix, such as gate and up, share an input and so a quantizer.
        self._quantizers = {slot.whole[slot.expert].data_ptr(): q for slot, q in parts}
        self.seen = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if getattr(function, "__name__", "") in _PRODUCTS and len(args) > 1:
            self.seen = True
            args = (self._quantized(args[0], args[1]), *args[1:])
        return function(*args, **(kwargs or {}))

    def _quantized(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if weight.ndim == 3 and x.shape[:-2] == weight.shape[:1]:  # All experts at once.
            return torch.stack([self._quantized(*each) for each in zip(x, weight, strict=True)])
        quantizer = self._quantizers.get(weight.data_ptr())
        return x if quantizer is None else quantizer(x)


def _forward(
    usual: Callable[..., Any], quantizer: InputQuantizer, /, *args: Any, **kwargs: Any
) -> Any:
    if args:
        return usual(quantizer(args[0]), *args[1:], **kwargs)
    first = next(iter(inspect.signature(usual).parameters))
    return usual(**{**kwargs, first: quantizer(kwargs[first])})


def _refuse_gradient(name: str, gradient: torch.Tensor) -> None:
    raise StateError(
        f'tensor "{name}" cannot be trained while the model emulates a report, since undo() would '
        "restore it; train under quantd.fake_quantize, or freeze the model first"
    )


def _assign(slot: Slot, values: torch.Tensor) -> None:
    # Only inference mode may write to tensors that were made in it.
    with torch.inference_mode(slot.whole.is_inference()):
        slot.of(slot.whole.detach()).copy_(values)
