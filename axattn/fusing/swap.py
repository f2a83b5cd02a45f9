"""Fuses a layer by giving it a subclass whose forward calls the adapter or the original forward.

A subclass, unlike a patched instance, also applies to the replicas that `DataParallel` makes.
"""

import inspect
from functools import cache
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._core.call_log import record_original_forward
from .adapters import ADAPTERS, Adapter
from .dropout import get_dropout_arguments
from .reasons import check_extra_arguments, check_input
from .snapshot import find_change, take_snapshot
from .verification import find_mismatch

_SNAPSHOT_ATTRIBUTE = "_axattn_snapshot"


def is_fused(layer: nn.Module) -> bool:
    return hasattr(type(layer), "_axattn_original")


def verify_and_install(layer: Any, adapter: Adapter) -> str | None:
    """Fuses `layer` if it passes verification. Otherwise unfuses it and returns the reason."""
    if is_fused(layer) and _check_snapshot(layer) is None:
        return None
    uninstall(layer)
    if (reason := find_mismatch(layer, adapter)) is not None:
        return reason
    vars(layer)[_SNAPSHOT_ATTRIBUTE] = take_snapshot(layer)
    original_type = type_before_parametrizations(layer)
    layer.__class__ = _replace_base(
        type(layer), original_type, _get_fused_type(original_type, adapter.name)
    )
    return None


def uninstall(layer: Any) -> None:
    """Restores the original class of `layer`, if it is fused."""
    vars(layer).pop(_SNAPSHOT_ATTRIBUTE, None)
    if is_fused(layer):
        fused_type = next(base for base in type(layer).__mro__ if "_axattn_original" in vars(base))
        layer.__class__ = _replace_base(type(layer), fused_type, layer._axattn_original)


def _check_snapshot(layer: nn.Module) -> str | None:
    """Returns a reason if `layer` has changed since its verification, or has been unfused."""
    # A wrapper can keep the fused forward as a bound method after `unfuse`.
    snapshot = getattr(layer, _SNAPSHOT_ATTRIBUTE, None)
    return "the layer is not fused" if snapshot is None else find_change(layer, snapshot)


def _replace_base(layer_type: type, old_base: type, new_base: type) -> type:
    """Returns `layer_type` with `new_base` in place of `old_base`, which is itself or a base.

    Parametrizations and FSDP generate subclasses, and expect them to remain the most derived.
    They are cloned, because a deep copy of the layer shares them.
    """
    if layer_type is old_base:
        return new_base
    if not issubclass(layer_type, old_base):
        return layer_type
    bases = tuple(_replace_base(base, old_base, new_base) for base in layer_type.__bases__)
    return type(layer_type.__name__, bases, dict(vars(layer_type)))


@cache
def _get_fused_type(original_type: Any, adapter_name: str) -> Any:
    """Returns the cached subclass of `original_type` whose forward uses the adapter."""
    adapter = ADAPTERS[adapter_name]
    signature = inspect.signature(original_type.forward)
    parameter_names = list(signature.parameters)[1:]
    defaults = {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if parameter.default is not parameter.empty
    }
    adapter_parameter_names = parameter_names[: adapter.forward.__code__.co_argcount - 1]

    def try_adapter(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the adapter's result, or the reason to run the original forward."""
        if len(args) > len(parameter_names):
            return f"forward takes {len(parameter_names)} arguments, got {len(args)} by position"
        remaining = {**dict(zip(parameter_names, args, strict=False)), **kwargs}
        arguments = [remaining.pop(name, defaults.get(name)) for name in adapter_parameter_names]
        reason = (
            check_input(arguments[0])
            or check_extra_arguments(remaining, defaults)
            or _check_snapshot(layer)
        )
        if reason is not None:
            return reason
        dropout = get_dropout_arguments(layer, adapter.dropout_name)
        if isinstance(dropout, str):
            return dropout
        return adapter.forward(layer, *arguments, **dropout)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = try_adapter(self, args, kwargs)
        if not isinstance(result, str):
            return result
        record_original_forward(self, result)
        return original_type.forward(self, *args, **kwargs)

    def reduce_for_pickle(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new, (original_type, adapter_name), self.__getstate__()

    def set_state(self: nn.Module, state: dict[str, Any]) -> None:
        original_type.__setstate__(self, state)
        if state.get(_SNAPSHOT_ATTRIBUTE) is None:
            verify_and_install(self, adapter)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    members = {
        "forward": forward,
        "__reduce_ex__": reduce_for_pickle,
        "__setstate__": set_state,
        "__module__": original_type.__module__,
        "_axattn_original": original_type,
    }
    return type(original_type.__name__, (original_type,), members)


def _new(original_type: Any, adapter_name: str) -> nn.Module:
    """Creates a fused layer for unpickling. Stored pickles contain this function's import path."""
    return object.__new__(_get_fused_type(original_type, adapter_name))
