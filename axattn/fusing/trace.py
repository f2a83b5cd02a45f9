"""Traces a layer's original forward on the meta device, where inputs use no memory.

The trace shows what a comparison of small outputs cannot: code that depends on the input's size,
and intermediate tensors that outlive the call.
"""

import copy
import gc
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import get_tree_leaves

# Their integer arguments are sizes, which differ between inputs.
_SHAPE_FUNCTIONS = {
    *("__getitem__", "__setitem__", "expand", "narrow", "pad", "repeat", "reshape", "split"),
    *("new_empty", "new_full", "new_ones", "new_zeros", "unflatten", "view"),
}


class Operation(NamedTuple):
    name: str
    scalars: tuple[float, ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{scalar:g}' for scalar in self.scalars)})"


class _Tracer(TorchFunctionMode):
    """Records the operations that return an activation or a one-element tensor, such as a scale.

    An activation is a tensor that is computed from `x`.
    """

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.activations = WeakIdKeyDictionary({x: "input"})

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name, arguments = function.__name__, get_tree_leaves((args, kwargs))
        outputs = [tensor for tensor in get_tree_leaves(result) if isinstance(tensor, Tensor)]
        is_activation = any(
            isinstance(value, Tensor) and value in self.activations for value in arguments
        )
        if is_activation:
            for tensor in outputs:
                self.activations[tensor] = name
        if any(is_activation or tensor.numel() == 1 for tensor in outputs):
            scalar_types = float if name in _SHAPE_FUNCTIONS else (int, float)
            scalars = tuple(value for value in arguments if isinstance(value, scalar_types))
            self.operations.append(Operation(name, scalars))
        return result


def copy_to_meta(layer: nn.Module) -> nn.Module:
    """Copies `layer` to the meta device, except for scalars: BatchNorm reads its batch counter."""
    tensors = [tensor for tensor in (*layer.parameters(), *layer.buffers()) if tensor.ndim]
    memo: dict[int, Any] = {id(tensor): tensor.detach().to("meta") for tensor in tensors}
    memo |= {
        id(tensor): nn.Parameter(memo[id(tensor)]) for tensor in layer.parameters() if tensor.ndim
    }
    return copy.deepcopy(layer, memo)


def find_trace_mismatch(
    layer: nn.Module, small_inputs: tuple[Any, ...], large_inputs: tuple[Any, ...]
) -> str | None:
    """Returns a reason if `layer` stores an activation or treats the two inputs differently."""
    traces = []
    for inputs in (small_inputs, large_inputs):
        x, *arguments = (
            value.to("meta") if isinstance(value, Tensor) else value for value in inputs
        )
        tracer, meta_layer = _Tracer(x := x.detach().requires_grad_()), copy_to_meta(layer)
        with torch.device("meta"), tracer:
            meta_layer(x, *arguments)
        del tracer.activations[x]
        if tracer.activations:
            gc.collect()  # A tensor that only a reference cycle keeps alive is not stored.
        for tensor, name in tracer.activations.items():
            return f"forward stores the result of {name}, of shape {tuple(tensor.shape)}"
        traces.append(tracer.operations)
    for small_operation, large_operation in zip_longest(*traces):
        if small_operation != large_operation:
            shapes = [tuple(inputs[0].shape) for inputs in (small_inputs, large_inputs)]
            return (
                f"forward depends on the input size: it runs {small_operation} "
                f"at shape {shapes[0]} and {large_operation} at shape {shapes[1]}"
            )
    return None
