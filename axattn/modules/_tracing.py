"""Support for `torch.fx` symbolic tracing, whose proxies have no shape, dtype or device."""

from typing import Any

from torch import nn
from torch.fx import Proxy

from .._compat import has_call_overrides


def trace_as_leaf(layer: nn.Module, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    """Records `layer.forward(x, *args, **kwargs)` as one node of the graph that `x` belongs to."""
    tracer: Any = x.tracer
    if layer is tracer.root:
        raise TypeError(
            f"{type(layer).__name__} is a leaf module for torch.fx and cannot be the root of a "
            "trace; trace a module that holds it, such as nn.Sequential(layer)"
        )
    if not has_call_overrides(layer):
        return tracer.create_proxy("call_module", tracer.path_of_module(layer), (x, *args), kwargs)
    # The tracer records the layer's hooks, so a call_module node would run them a second time.
    attributes = {name: value for name, value in vars(layer).items() if isinstance(value, Proxy)}
    arguments = list(layer.modules()), attributes, x, *args
    return tracer.create_proxy("call_function", call_forward, arguments, kwargs)


def call_forward(
    modules: list[nn.Module], attributes: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Runs the `forward` of `modules[0]` without its hooks.

    Args:
        modules: The layer, then its submodules, which fx deletes unless a node refers to them.
        attributes: The tensors that the layer's pre-hooks assign, such as pruned position tables.
    """
    layer = modules[0]
    vars(layer).update(attributes)
    return type(layer).forward(layer, *args, **kwargs)
