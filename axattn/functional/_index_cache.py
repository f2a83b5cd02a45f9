"""A least-recently-used cache of the index tensors of `_layout.py`, limited in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

import torch
from torch import Tensor

from .._core.checks import is_traced
from ._layout import Indices, Layout, build_indices

MAX_BYTES = 64 << 20  # over all devices; a layout takes about 8 bytes per token
MAX_ENTRY_COUNT = 256


class IndexCache:
    """Eviction only drops a reference, so a pending backward pass keeps its indices."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Indices, int]] = OrderedDict()
        self._byte_count = 0
        self._lock = threading.Lock()

    def get_or_build(
        self, layout: Layout, device: torch.device, stream: torch.cuda.Stream | None = None
    ) -> Indices:
        """The allocator reuses freed memory in the order of the stream that allocated it, so each
        `stream` has its own entries and never reads a tensor that another stream has evicted.
        """
        key = layout, device, stream
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        with torch.inference_mode(False):
            indices = build_indices(layout, device)
        byte_count = sum(t.untyped_storage().nbytes() for t in indices if t is not None)
        with self._lock:
            if byte_count <= MAX_BYTES and key not in self._entries:
                self._entries[key] = indices, byte_count
                self._byte_count += byte_count
            while self._byte_count > MAX_BYTES or len(self._entries) > MAX_ENTRY_COUNT:
                _, (_, evicted_byte_count) = self._entries.popitem(last=False)
                self._byte_count -= evicted_byte_count
        return indices


_cache = IndexCache()


def get_indices(layout: Layout, q: Tensor) -> Indices:
    """Returns the indices of `layout` on q's device."""
    if is_traced(q):
        return build_indices(layout, q.device)
    if not q.is_cuda:
        return _cache.get_or_build(layout, q.device)
    with torch.cuda.device(q.device):
        # A CUDA graph stores addresses, not references, so it must own its indices.
        if torch.cuda.is_current_stream_capturing():
            return build_indices(layout, q.device)
        return _cache.get_or_build(layout, q.device, torch.cuda.current_stream())
