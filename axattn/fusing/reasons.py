"""The checks, common to all adapters, that make a fused call fall back to the original forward.

Here and in `forwards.py`, a reason is a string that names the parameter and its value.
"""

import reprlib
from typing import Any

import torch
from torch import Tensor

from .. import _compat, backends
from .._core import checks
from ..functional._sharded import is_sharded

# These do not affect a layer's result. transformers passes all but the last to every layer.
_IGNORED_ARGUMENTS = (
    "interpolate_pos_encoding",
    "num_items_in_batch",
    "output_hidden_states",
    "return_dict",
    "chunk_size",
)


def format_value(value: Any) -> str:
    """Formats `value` for a reason, without the elements of a tensor."""
    if torch.compiler.is_compiling():  # It records no reason, and would specialize on the value.
        return "..."
    if isinstance(value, Tensor):
        return f"<{value.dtype} tensor of shape {tuple(value.shape)}>"
    return reprlib.repr(value)


def check_input(x: Any) -> str | None:
    """Returns a reason if the kernels cannot run on the layer's first argument in this context."""
    if checks.is_exporting():
        return "the model is being exported or traced"
    if not isinstance(x, Tensor) or x.is_nested or is_sharded(x):
        return f"the input must be a dense local tensor, got {type(x).__name__}"
    if not x.numel():
        return f"the input {format_value(x)} is empty"
    if not backends.has_kernel_backend(x.device):
        return f"no kernel backend is available for device={format_value(x.device)}"
    if _compat.is_forward_ad_active():
        return "forward-mode automatic differentiation is active"
    return None


def check_extra_arguments(arguments: dict[str, Any], defaults: dict[str, Any]) -> str | None:
    """Returns a reason if one of the `arguments`, which the adapter does not take, is in effect."""
    for name, value in arguments.items():
        if name not in _IGNORED_ARGUMENTS and not (
            _is_disabled(value) and _is_disabled(defaults.get(name))
        ):
            return f"the argument {name}={format_value(value)} is not supported"
    return None


def _is_disabled(value: Any) -> bool:
    return value is None or value is False
