"""Lets a caller modify an attention output in place, although the backward pass needs it.

A copy would cost every call a pass over the output. Instead, the backward pass detects the
modification and recomputes the output.
"""

from torch import Tensor

from .. import _compat


class VersionTracker:
    """Shares a tensor's version counter but not its storage, which checkpointing can still free."""

    __slots__ = "_alias", "_version"

    def __init__(self, tensor: Tensor) -> None:
        self._alias, self._version = tensor.detach(), _compat.get_version(tensor)
        self._alias.data = tensor.new_empty(0)

    def is_modified(self) -> bool:
        return _compat.get_version(self._alias) != self._version


def can_track_version(tensor: Tensor) -> bool:
    return _compat.HAS_VERSION_COUNTER and type(tensor) is Tensor and not tensor.is_inference()
