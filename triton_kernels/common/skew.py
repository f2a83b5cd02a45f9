"""Converts a square tile between (query, key) indices and (query or key, offset) indices.

A tile of B = block_n queries and keys has 2B - 1 offsets j - i. They are wrapped onto the B
diagonals t = (j - i) mod B, with i and j relative to the tile. On and above the main diagonal,
diagonal t has the offset `diagonal_offset + t`; below it, `diagonal_offset + t - B`. So data that
is indexed by offset is a `DiagonalPair`, and one B x B gather converts between [i, j] and [i, t]
or [t, j].

Indices are split into their quotient and remainder by 8. In that form the compiler sees how few
distinct values a thread has.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class DiagonalPair(NamedTuple):
    """Two tiles that are indexed by the diagonal t."""

    upper: tl.tensor  # for the offsets diagonal_offset + t
    lower: tl.tensor  # for the offsets diagonal_offset + t - block_n


@triton.jit
def get_tile_indices(CONFIG: tl.constexpr) -> tl.tuple:
    """Returns the row indices [block_n, 1] and the column indices [1, block_n]."""
    return tl.arange(0, CONFIG.block_n)[:, None], tl.arange(0, CONFIG.block_n)[None, :]


@triton.jit
def _is_sum_less(a: tl.tensor, b: tl.tensor, SIGN: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """Returns a + SIGN * b < LIMIT."""
    return (a & 7) + SIGN * (b & 7) < LIMIT - 8 * ((a >> 3) + SIGN * (b >> 3))


@triton.jit
def _is_upper_by_query(CONFIG: tl.constexpr) -> tl.tensor:
    """Returns whether entry [i, t] lies on or above the main diagonal: i + t < block_n."""
    i, t = get_tile_indices(CONFIG)
    return _is_sum_less(i, t, 1, CONFIG.block_n)


@triton.jit
def _is_upper_by_key(CONFIG: tl.constexpr) -> tl.tensor:
    """Returns whether entry [t, j] lies on or above the main diagonal: t <= j."""
    t, j = get_tile_indices(CONFIG)
    return _is_sum_less(t, j, -1, 1)


@triton.jit
def _add_wrapped(a: tl.tensor, b: tl.tensor, SIGN: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Returns (a + SIGN * b) mod block_n, as its quotient and remainder by 8."""
    low = (a & 7) + SIGN * (b & 7)
    return ((low >> 3) + ((a >> 3) + SIGN * (b >> 3))) & (CONFIG.block_n // 8 - 1), low & 7


@triton.jit
def _gather_tile(
    tile: tl.tensor, rows: tl.tuple, columns: tl.tuple, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns tile[rows, columns], with each index given as its quotient and remainder by 8.

    A flat gather goes through shared memory in the order of its source. In the order of the
    tensor cores' 8 x 8 fragments, neither the stores nor the loads have bank conflicts.
    """
    N: tl.constexpr = CONFIG.block_n // 8
    fragments = tile.reshape(N, 8, N, 4, 2)
    if tile.dtype.primitive_bitwidth == 16:
        fragments = fragments.permute(0, 2, 1, 3, 4)
        index_in_fragment = rows[1] * 8 + columns[1]
    else:
        fragments = fragments.permute(0, 2, 4, 1, 3)
        index_in_fragment = (columns[1] & 1) * 32 + rows[1] * 4 + (columns[1] >> 1)
    index = (rows[0] * N + columns[0]) * 64 + index_in_fragment
    gathered = tl.gather(fragments.reshape(N * N * 64), index.reshape(N * N * 64), 0)
    return gathered.reshape(tile.shape)


@triton.jit
def _rotate_rows(tile: tl.tensor, SIGN: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns tile[row, (column + SIGN * row) mod block_n]."""
    row, column = get_tile_indices(CONFIG)
    return _gather_tile(tile, (row >> 3, row & 7), _add_wrapped(column, row, SIGN, CONFIG), CONFIG)


@triton.jit
def _reflect_columns(tile: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns tile[(column - row) mod block_n, column]. It is its own inverse."""
    row, column = get_tile_indices(CONFIG)
    source_rows = _add_wrapped(column, row, -1, CONFIG)
    return _gather_tile(tile, source_rows, (column >> 3, column & 7), CONFIG)


@triton.jit
def skew_by_query(tile: tl.tensor, CONFIG: tl.constexpr) -> DiagonalPair:
    """Converts [i, j] to a pair of [i, t], each zero where the other one applies."""
    skewed, is_upper = _rotate_rows(tile, 1, CONFIG), _is_upper_by_query(CONFIG)
    return DiagonalPair(tl.where(is_upper, skewed, 0.0), tl.where(is_upper, 0.0, skewed))


@triton.jit
def skew_by_key(tile: tl.tensor, CONFIG: tl.constexpr) -> DiagonalPair:
    """Converts [i, j] to a pair of [t, j], each zero where the other one applies."""
    skewed, is_upper = _reflect_columns(tile, CONFIG), _is_upper_by_key(CONFIG)
    return DiagonalPair(tl.where(is_upper, skewed, 0.0), tl.where(is_upper, 0.0, skewed))


@triton.jit
def unskew_by_query(upper: tl.tensor, lower: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Converts a pair of [i, t] to [i, j]."""
    return _rotate_rows(tl.where(_is_upper_by_query(CONFIG), upper, lower), -1, CONFIG)


@triton.jit
def unskew_by_key(upper: tl.tensor, lower: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Converts a pair of [t, j] to [i, j]."""
    return _reflect_columns(tl.where(_is_upper_by_key(CONFIG), upper, lower), CONFIG)
