"""Other libraries' additive masks are finite, so a masked key can have a nonzero probability."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.checks import is_traced
from .reasons import format_value

_SWIN_MASK_VALUE = -100.0
_MIN_TRIANGLE_INF = 1e9  # ESMFold's; scores that far apart have lost all float32 precision


def partition_windows(x: Tensor, window: Sequence[int]) -> Tensor:
    """Reshapes (batch, H, W, channels) to (batch * window_count, window_area, channels)."""
    x = x.unflatten(2, (-1, window[1])).unflatten(1, (-1, window[0]))
    return x.transpose(2, 3).reshape(-1, window[0] * window[1], x.shape[-1])


def merge_windows(windows: Tensor, grid: Sequence[int], window: Sequence[int]) -> Tensor:
    """Inverts `partition_windows`."""
    channel_count = windows.shape[-1]
    x = windows.reshape(-1, grid[0] // window[0], grid[1] // window[1], *window, channel_count)
    return x.transpose(2, 3).reshape(-1, *grid, channel_count)


def build_shift_mask(
    grid: Sequence[int], window: Sequence[int], shift: Sequence[int], device: torch.device
) -> Tensor:
    """Returns Swin's (window_count, window_area, window_area) mask for a grid rolled by -shift."""
    is_wrapped_row, is_wrapped_column = (
        torch.arange(length, device=device) >= length - offset
        for length, offset in zip(grid, shift, strict=True)
    )
    region_ids = 2 * is_wrapped_row[:, None] + is_wrapped_column
    region_ids = partition_windows(region_ids[None, :, :, None], window)
    return (region_ids != region_ids.mT) * _SWIN_MASK_VALUE


def check_triangle_mask(mask: Tensor, key_dim: int, inf: float) -> str | None:
    """Returns a reason unless the bias `inf * (mask - 1)` is equivalent to a boolean key mask.

    In a sequence without a valid key it is not: the result depends on how the sum is rounded.
    """
    if inf < _MIN_TRIANGLE_INF:
        return f"inf={format_value(inf)} is too small to exclude a masked key"
    if is_traced(mask) or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return f"the values of mask={format_value(mask)} cannot be read in a traced call"
    is_valid = mask == 1
    if not ((is_valid | (mask == 0)).all() & is_valid.any(key_dim).all()):
        return (
            f"mask={format_value(mask)} has a fully masked sequence or a value other than 0 and 1"
        )
    return None
