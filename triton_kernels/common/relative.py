"""The relative position terms: matmuls with the table rows that a tile needs, and a skew.

`diagonal_offset` is j - i on the tile's main diagonal. See skew.py for `DiagonalPair`.
"""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, TensorRef
from .block_info import Block
from .indexing import get_channels, multiply_int64
from .matmul import dot
from .skew import DiagonalPair, get_tile_indices, unskew_by_key, unskew_by_query


@triton.jit
def _get_table_row_ptrs(
    table: TensorRef, head: tl.tensor, radius: tl.tensor, offsets: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Returns pointers to the rows of a contiguous table. Offsets are clamped to its radius."""
    first_row = multiply_int64(tl.where(table.stride_head != 0, head, 0), 2 * radius + 1)
    center_ptr = table.ptr + (first_row + radius) * DIM.size
    return center_ptr + tl.minimum(tl.maximum(offsets, -radius), radius) * DIM.size


@triton.jit
def load_table_rows(
    table: TensorRef,
    head: tl.tensor,
    radius: tl.tensor,
    offsets: tl.tensor,
    d_block_index: tl.tensor,
    DIM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns table[offsets]: [block_n, block_d]."""
    channels = get_channels(d_block_index, DIM)[None, :]
    ptrs = _get_table_row_ptrs(table, head, radius, offsets[:, None], DIM) + channels
    return tl.load(ptrs, mask=channels < DIM.size, other=0.0).to(CONFIG.input_dtype)


@triton.jit
def load_table_pair(
    table: TensorRef,
    head: tl.tensor,
    radius: tl.tensor,
    diagonal_offset: tl.tensor,
    d_block_index: tl.tensor,
    DIM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> DiagonalPair:
    """Returns the table rows of all offsets in a tile: a pair of [block_n, block_d]."""
    offsets = diagonal_offset + tl.arange(0, CONFIG.block_n)
    return DiagonalPair(
        load_table_rows(table, head, radius, offsets, d_block_index, DIM, CONFIG),
        load_table_rows(table, head, radius, offsets - CONFIG.block_n, d_block_index, DIM, CONFIG),
    )


@triton.jit
def dot_query_table(x: tl.tensor, table_rows: DiagonalPair, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns x[i] · table[j - i]: [block_m, block_n]."""
    upper = dot(x, tl.trans(table_rows.upper), None, CONFIG)  # [i, t]
    lower = dot(x, tl.trans(table_rows.lower), None, CONFIG)
    return unskew_by_query(upper, lower, CONFIG)


@triton.jit
def dot_key_table(x: tl.tensor, table_rows: DiagonalPair, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns x[j] · table[j - i]: [block_m, block_n]."""
    upper = dot(table_rows.upper, tl.trans(x), None, CONFIG)  # [t, j]
    lower = dot(table_rows.lower, tl.trans(x), None, CONFIG)
    return unskew_by_key(upper, lower, CONFIG)


@triton.jit
def accumulate_relative(
    acc: tl.tensor, skewed_w: DiagonalPair, table_rows: DiagonalPair, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns acc[i] + Σ_j w[i, j] table[j - i], given `skew_by_query(w)`: [block_m, block_d]."""
    acc = dot(skewed_w.upper, table_rows.upper, acc, CONFIG)
    return dot(skewed_w.lower, table_rows.lower, acc, CONFIG)


@triton.jit
def get_table_offset(
    inputs: OperandRefs, shape: KernelShape, q_block: Block, kv_block: Block
) -> tl.tensor:
    """Returns the table offset of the tile's main diagonal.

    With `table_row_offsets`, each block lies within one padded row of the grid.
    """
    row_offsets = inputs.table_row_offsets
    if row_offsets is None:
        return kv_block.start - q_block.start
    else:
        row_length = shape.padded_row_length
        q_offset = tl.load(row_offsets.ptr + q_block.start // row_length)
        q_offset += q_block.start % row_length
        k_offset = tl.load(row_offsets.ptr + row_offsets.stride_d + kv_block.start // row_length)
        return k_offset + kv_block.start % row_length - q_offset


@triton.jit
def load_bias_table_tile(
    bias_table: TensorRef,
    head: tl.tensor,
    radius: tl.tensor,
    diagonal_offset: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns bias_table[j - i]: [block_m, block_n]."""
    SIZE: tl.constexpr = CONFIG.block_n
    i, j = get_tile_indices(CONFIG)
    offsets = diagonal_offset - SIZE + tl.arange(0, 2 * SIZE)
    ptrs = _get_table_row_ptrs(bias_table, head, radius, offsets, CONFIG.scalar_dim)
    values = tl.load(ptrs).to(CONFIG.acc_dtype)  # [2 * block_n]
    index = SIZE + (j & 7) - (i & 7) + 8 * ((j >> 3) - (i >> 3))  # SIZE + j - i; see skew.py
    return tl.gather(values, index.reshape(SIZE * SIZE), 0).reshape(SIZE, SIZE)
