"""Converts the position parameters of `bias_attention` to the operands of `_core/problem.py`.

Tables are expanded with slices and `unfold`, because the gradient of indexing is not deterministic.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.checks import is_exporting
from .._core.problem import Operands, get_accumulator_dtype
from ._index_cache import get_indices
from ._layout import Layout

# From this sequence length on, the kernels index the bias table. Below it they read a dense
# (heads, L, L) bias, which all windows share and which needs no padded rows.
MIN_TABLE_LOOKUP_SEQLEN = 1024


def add_position_parameters(
    inputs: Operands, layout: Layout, rel: Sequence[Tensor] | None, prefix_bias: Tensor | None
) -> Operands:
    """`inputs` has flat tokens, and `bias_table` and `bias` in the caller's shapes."""
    is_1d = len(layout.grid) == 1 and not layout.prefix  # Its tables need no conversion.
    table = inputs.bias_table
    if table is None and prefix_bias is not None and layout.prefix:
        table = prefix_bias.new_zeros(len(prefix_bias), *(2 * size - 1 for size in layout.window))
    if table is not None and not is_1d:
        table = table.to(get_accumulator_dtype(inputs.q.dtype))
        class_token_bias = (
            table.new_zeros(len(table), 3) if prefix_bias is None else prefix_bias.to(table)
        )
        layout = layout._replace(
            use_table_lookup=_should_use_table_lookup(layout, inputs.bias, len(table))
        )
        if layout.use_table_lookup:
            inputs = inputs._replace(bias_table=_flatten_table(table, class_token_bias, layout))
        else:
            bias = _expand_to_dense_bias(table, class_token_bias, layout)
            inputs = inputs._replace(
                bias_table=None, bias=bias if inputs.bias is None else bias + inputs.bias
            )
    if prefix_bias is not None and not layout.prefix:  # Its gradient must be zero, not None.
        inputs = inputs._replace(q=inputs.q + prefix_bias[:0].sum().to(inputs.q.dtype))

    indices = get_indices(layout, inputs.q)
    inputs = inputs._replace(
        window_indices=indices.window_indices, table_row_offsets=indices.table_row_offsets
    )
    if layout.use_table_lookup and inputs.bias is not None and indices.window_indices is not None:
        bias = torch.atleast_2d(inputs.bias)
        for dim in (-2, -1):
            bias = bias.index_select(dim, indices.bias_indices) if bias.shape[dim] > 1 else bias
        inputs = inputs._replace(bias=bias)
    if rel is not None and is_1d:
        return inputs._replace(rel_q=rel[0])
    if rel is not None:
        paddings = [max(layout.window) - size for size in layout.window]
        tables = [
            F.pad(table, (0, 0, padding, padding))
            for table, padding in zip(rel, paddings, strict=True)
        ]
        return inputs._replace(decomposed_rel=torch.stack(tables), coordinates=indices.coordinates)
    return inputs


def _should_use_table_lookup(layout: Layout, bias: Tensor | None, head_count: int) -> bool:
    if is_exporting():
        return False
    seqlen = math.prod(layout.window)
    if bias is not None and bias.ndim == 4 and len(bias) > 1:
        # A dense bias plus a broadcast per-sample bias would be as large as the scores.
        return seqlen >= MIN_TABLE_LOOKUP_SEQLEN or bias[0].numel() < head_count * seqlen**2
    return seqlen >= MIN_TABLE_LOOKUP_SEQLEN


def _expand_offsets_to_pairs(table: Tensor, dim: int) -> Tensor:
    """Returns table[j - i + length - 1], with i at `dim` and j as a new last dimension."""
    length = (table.shape[dim] + 1) // 2
    if not torch.compiler.is_compiling():
        return table.unfold(dim, length, 1).flip(dim)
    # `unfold` would specialise the graph on `length`. Copies of 2 * length entries, read as rows
    # of 2 * length - 1, shift by one in each row.
    copies = F.pad(table.movedim(dim, -1), (0, 1))[..., None, :].expand(
        *[-1] * (table.ndim - 1), length, -1
    )
    rows = (
        copies.flatten(-2)
        .narrow(-1, 0, length * (2 * length - 1))
        .unflatten(-1, (length, 2 * length - 1))
    )
    return rows.narrow(-1, length - 1, length).movedim(-2, dim)


def _expand_to_dense_bias(table: Tensor, class_token_bias: Tensor, layout: Layout) -> Tensor:
    """Returns `(heads, L, L)`."""
    for axis in range(len(layout.window)):
        table = _expand_offsets_to_pairs(table, 1 + axis)
    token_count, prefix = math.prod(layout.window), layout.prefix
    bias = table.reshape(-1, token_count, token_count)
    if not prefix:
        return bias
    as_query, as_key, as_both = class_token_bias[:, :, None, None].unbind(1)
    prefix_rows = torch.cat(
        [as_both.expand(-1, prefix, prefix), as_query.expand(-1, prefix, token_count)], 2
    )
    return torch.cat([prefix_rows, torch.cat([as_key.expand(-1, token_count, prefix), bias], 2)], 1)


def _flatten_table(table: Tensor, class_token_bias: Tensor, layout: Layout) -> Tensor:
    """Returns `(heads, 2R + 1)`, to be indexed through `table_row_offsets`."""
    axis_order, row_length, radius = (
        layout.get_axis_order(),
        layout.get_padded_row_length(),
        layout.get_table_radius(),
    )
    padding = row_length - layout.window[axis_order[-1]]
    rows = F.pad(table.permute(0, *(1 + axis for axis in axis_order)), (padding + 1, padding))
    flat_table = F.pad(rows.flatten(1), (0, 1))
    if not layout.prefix:
        return flat_table
    as_query, as_key, as_both = class_token_bias[:, :, None].unbind(1)
    suffix = as_both.expand(-1, 3 * row_length), as_key.expand(-1, 2 * radius)
    return torch.cat([as_query.expand(-1, 2 * radius + 3 * row_length), flat_table, *suffix], 1)
