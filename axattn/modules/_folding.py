"""Decides whether a parent may use a child module's parameters without calling the child.

Folding skips the child's `__call__`, and with it every hook, adapter, parametrization and pruning
mask. It is therefore valid only for a stock module. The parent must call any other child.
"""

from typing import Any

from torch import nn

from .._compat import assume_constant_result, has_call_overrides, has_plain_parameters


def can_fold(module: Any, *stock_types: type[nn.Module], **settings: Any) -> bool:
    """Returns whether calling `module` runs only the `forward` of one of `stock_types`.

    The result can change between calls, so do not cache it. Submodules are not checked.

    Args:
        settings: The expected attribute values, such as `stride=(1, 1)` or `bias=None`.
    """
    if type(module) not in stock_types and not _is_alias_class(type(module), stock_types):
        return False
    if has_call_overrides(module) or not has_plain_parameters(module):
        return False
    for name, expected in settings.items():
        actual = getattr(module, name)
        if (actual is not None) if expected is None else (actual != expected):
            return False
    return True


@assume_constant_result
def _is_alias_class(module_type: type, stock_types: tuple[type, ...]) -> bool:
    """Returns whether `module_type` subclasses a stock type and defines no method or property.

    Upstream Axial-DeepLab declares `qkv_transform` as such a subclass of `nn.Conv1d`.
    """
    bases = module_type.__bases__
    if len(bases) != 1 or bases[0] not in stock_types:
        return False
    return not any(hasattr(member, "__get__") for member in vars(module_type).values())
