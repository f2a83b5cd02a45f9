"""Builds the index tensors that turn a grid's windows into the sequences of `_core/problem.py`.

As in Swin, a window that the grid's edge cuts off continues at the opposite edge. Its parts are
regions that do not attend to each other, so a shift adds no window.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.problem import ROW_ALIGNMENT


def round_up(size: int, multiple: int) -> int:
    # `-(-size // multiple)` is wrong in ONNX, which rounds a negative quotient toward zero.
    return (size + multiple - 1) // multiple * multiple


class Layout(NamedTuple):
    grid: tuple[int, ...]
    window: tuple[int, ...]  # the grid, if there are no windows
    shift: tuple[int, ...]
    prefix: int  # the number of class tokens before the grid's tokens
    # Whether the kernels index the bias table, which requires padded rows, or read a dense bias.
    use_table_lookup: bool = False

    def get_axis_order(self) -> list[int]:
        """Returns the axes in sequence order. With padded rows, the one that pads least is last."""
        axes = list(range(len(self.grid)))
        if not self.use_table_lookup:
            return axes
        last_axis = axes[-1]
        for axis in axes:
            length, best_length = self.window[axis], self.window[last_axis]
            if (
                round_up(length, ROW_ALIGNMENT) * best_length
                < round_up(best_length, ROW_ALIGNMENT) * length
            ):
                last_axis = axis
        return [*(axis for axis in axes if axis != last_axis), last_axis]

    def get_padded_row_length(self) -> int:
        row_length = self.window[self.get_axis_order()[-1]]
        return round_up(row_length, ROW_ALIGNMENT if self.use_table_lookup else 1)

    def get_table_radius(self) -> int:
        """Returns the radius of the flattened bias table, whose rows are two padded rows long."""
        table_row_count = math.prod(
            [2 * self.window[axis] - 1 for axis in self.get_axis_order()[:-1]]
        )
        return table_row_count * self.get_padded_row_length()


class Indices(NamedTuple):
    """The first three fields are those of `Operands`."""

    window_indices: Tensor | None
    table_row_offsets: Tensor | None
    coordinates: Tensor
    bias_indices: Tensor  # each position's row and column in the caller's `bias`; 0 for padding


def build_indices(layout: Layout, device: torch.device) -> Indices:
    window, axis_order, row_length = (
        layout.window,
        layout.get_axis_order(),
        layout.get_padded_row_length(),
    )
    padded_shape = [*(window[axis] for axis in axis_order[:-1]), row_length]
    mesh = torch.meshgrid(
        [torch.arange(size, device=device) for size in padded_shape], indexing="ij"
    )
    local_coords = [mesh[axis_order.index(axis)].flatten() for axis in range(len(window))]
    is_token = local_coords[axis_order[-1]] < window[axis_order[-1]]
    padded_prefix = round_up(layout.prefix, row_length if layout.use_table_lookup else 1)
    prefix_indices = torch.arange(padded_prefix, device=device)
    prefix_indices = prefix_indices.where(prefix_indices < layout.prefix, -1)

    token_indices = (layout.prefix + _flatten_coords(local_coords, window)).where(is_token, -1)
    token_indices = torch.cat([prefix_indices, token_indices])
    coordinates = F.pad(torch.stack(local_coords).where(is_token, -1), (padded_prefix, 0), value=-1)

    window_indices = table_row_offsets = None
    if window != layout.grid or any(layout.shift):
        window_indices = _build_window_indices(layout, local_coords, is_token).int()
    elif layout.use_table_lookup and (
        len(token_indices) != layout.prefix + math.prod(window) or axis_order != sorted(axis_order)
    ):
        window_indices = torch.stack([token_indices, torch.zeros_like(token_indices)])[
            :, None
        ].int()
    if layout.use_table_lookup:
        table_row_offsets = _build_table_row_offsets(
            layout, local_coords, padded_prefix // row_length
        ).int()
    return Indices(window_indices, table_row_offsets, coordinates.int(), token_indices.clamp(min=0))


def _flatten_coords(coords: list[Tensor], shape: Sequence[int]) -> Tensor:
    """Returns the row-major index."""
    index = coords[0]
    for coord, size in zip(coords[1:], shape[1:], strict=True):
        index = index * size + coord
    return index


def _build_window_indices(layout: Layout, local_coords: list[Tensor], is_token: Tensor) -> Tensor:
    axis_count, grid_coords, is_wrapped = len(layout.grid), [], []
    for axis, (length, window, shift) in enumerate(zip(*layout[:3], strict=True)):
        padded_length = round_up(length, window)
        window_starts = torch.arange(shift, shift + padded_length, window, device=is_token.device)
        coord = (
            window_starts.view(-1, *[1] * (axis_count - axis)) + local_coords[axis]
        )  # (*windows, position)
        is_wrapped.append((coord >= padded_length).long())
        grid_coords.append(coord - padded_length * is_wrapped[-1])
        is_token = is_token & (grid_coords[-1] < length)
    token_indices = _flatten_coords(grid_coords, layout.grid).where(is_token, -1)
    region_ids = _flatten_coords(is_wrapped, [2] * axis_count)
    return torch.stack([token_indices, region_ids]).flatten(1, -2)


def _build_table_row_offsets(
    layout: Layout, local_coords: list[Tensor], prefix_row_count: int
) -> Tensor:
    """The class tokens' offsets select the entries that `_position.py` appends to the table."""
    axis_order, row_length, radius = (
        layout.get_axis_order(),
        layout.get_padded_row_length(),
        layout.get_table_radius(),
    )
    table_shape = [*(2 * layout.window[axis] - 1 for axis in axis_order[:-1]), 2 * row_length]
    row_offsets = _flatten_coords(
        [local_coords[axis][::row_length] for axis in axis_order], table_shape
    )
    prefix_offsets = 2 * radius, 3 * radius + 2 * row_length  # as query, as key
    return torch.stack(
        [F.pad(row_offsets, (prefix_row_count, 0), value=offset) for offset in prefix_offsets]
    )
