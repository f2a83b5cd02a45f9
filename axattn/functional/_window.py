"""Shrinks a window that exceeds the grid, so that a call's cost depends on the grid alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.checks import is_exporting
from .._core.problem import Operands
from ._layout import Layout


def clip_window_to_grid(
    inputs: Operands, layout: Layout, rel: Sequence[Tensor] | None
) -> tuple[Operands, Layout, Sequence[Tensor] | None]:
    """Returns an equivalent call in which no window length exceeds the grid's.

    The bias table, the bias and `rel` have the caller's shapes. They are sliced to the entries that
    a pair of tokens can select, so their gradients keep those shapes and are zero elsewhere.
    """
    if is_exporting():  # an exported graph must be valid at every grid size
        return inputs, layout, rel
    for axis, length in enumerate(layout.grid):
        if layout.window[axis] <= length:
            continue
        start, offset_count = layout.window[axis] - length, 2 * length - 1
        if inputs.bias_table is not None:
            inputs = inputs._replace(
                bias_table=inputs.bias_table.narrow(1 + axis, start, offset_count)
            )
        if rel is not None:
            rel = [*rel[:axis], rel[axis].narrow(0, start, offset_count), *rel[axis + 1 :]]
        if inputs.bias is not None:
            inputs = inputs._replace(bias=_clip_bias(inputs.bias, layout, axis))
        shift = layout.shift[axis] if layout.shift[axis] < length else 0
        layout = layout._replace(
            window=(*layout.window[:axis], length, *layout.window[axis + 1 :]),
            shift=(*layout.shift[:axis], shift, *layout.shift[axis + 1 :]),
        )
    return inputs, layout, rel


def _clip_bias(bias: Tensor, layout: Layout, axis: int) -> Tensor:
    """On `axis`, token t has index (t - shift) mod window within its window."""
    length, window, shift = layout.grid[axis], layout.window[axis], layout.shift[axis]
    for dim in range(max(0, bias.ndim - 2), bias.ndim):
        if bias.shape[dim] == 1:
            continue
        bias = bias.unflatten(dim, layout.window)
        after_border = bias.narrow(dim + axis, 0, max(0, length - shift))
        before_border = bias.narrow(dim + axis, window - shift, min(shift, length))
        bias = torch.cat([after_border, before_border], dim + axis)
        bias = bias.flatten(dim, dim + len(layout.window) - 1)
    return bias
