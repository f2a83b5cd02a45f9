"""Accumulates the gradients of rel_q, rel_k, rel_v and bias_table without atomics.

Each program adds them into its own workspace, [channel, offset], with the offsets not yet clamped
to the table's radius. The host sums the workspaces, and `reduce_table_grads_kernel` applies the
clamp. In the kernels' `grads`, a table refers to its rows of the workspace.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import OperandRefs, TensorRef
from .indexing import get_channels
from .matmul import accumulate_transposed, init_accumulator, read_accumulator
from .skew import DiagonalPair
from .tile_schedule import Program


class TableGrads(NamedTuple):
    """The accumulators in registers; see matmul.py for their layout. Unused ones are dead code."""

    rel_q: DiagonalPair
    rel_k: DiagonalPair
    rel_v: DiagonalPair
    bias_table: DiagonalPair


@triton.jit
def _init_pair(DIM: tl.constexpr, CONFIG: tl.constexpr) -> DiagonalPair:
    return DiagonalPair(init_accumulator(DIM, CONFIG), init_accumulator(DIM, CONFIG))


@triton.jit
def init_table_grads(CONFIG: tl.constexpr) -> TableGrads:
    return TableGrads(
        rel_q=_init_pair(CONFIG.qk_dim, CONFIG),
        rel_k=_init_pair(CONFIG.qk_dim, CONFIG),
        rel_v=_init_pair(CONFIG.v_dim, CONFIG),
        bias_table=_init_pair(CONFIG.scalar_dim, CONFIG),
    )


@triton.jit
def _add_to_workspace(
    acc: tl.tensor,
    workspace: TensorRef,
    program: Program,
    column: tl.tensor,
    DIM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Adds an accumulator to block_n columns of the program's workspace, starting at `column`."""
    channels = get_channels(program.d_block_index, DIM)[:, None]
    aligned_column = column // CONFIG.block_n * CONFIG.block_n  # equal, but provably aligned
    ptrs = workspace.ptr + (program.workspace_index * workspace.stride_batch + aligned_column)
    ptrs += channels * workspace.stride_d + tl.arange(0, CONFIG.block_n)[None, :]
    total = tl.load(ptrs, mask=channels < DIM.size) + tl.trans(read_accumulator(acc, DIM, CONFIG))
    tl.store(ptrs, total, mask=channels < DIM.size)


@triton.jit
def _flush_upper(
    pair: DiagonalPair,
    workspace: TensorRef,
    program: Program,
    column: tl.tensor,
    DIM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> DiagonalPair:
    if workspace is not None:
        _add_to_workspace(pair.upper, workspace, program, column, DIM, CONFIG)
    return DiagonalPair(pair.lower, tl.zeros_like(pair.lower))


@triton.jit
def flush_table_grads(
    table_grads: TableGrads,
    grads: OperandRefs,
    program: Program,
    column: tl.tensor,
    CONFIG: tl.constexpr,
) -> TableGrads:
    """Adds each upper accumulator to the workspace at `column`, and moves the lower one up."""
    rel_q, rel_k, rel_v, bias_table = table_grads
    return TableGrads(
        _flush_upper(rel_q, grads.rel_q, program, column, CONFIG.qk_dim, CONFIG),
        _flush_upper(rel_k, grads.rel_k, program, column, CONFIG.qk_dim, CONFIG),
        _flush_upper(rel_v, grads.rel_v, program, column, CONFIG.v_dim, CONFIG),
        _flush_upper(bias_table, grads.bias_table, program, column, CONFIG.scalar_dim, CONFIG),
    )


@triton.jit
def flush_single_tile_table_grads(
    table_grads: TableGrads,
    inputs: OperandRefs,
    grads: OperandRefs,
    program: Program,
    CONFIG: tl.constexpr,
) -> None:
    """Flushes the accumulators that single-tile sequences keep in registers until the end."""
    if CONFIG.is_single_tile and inputs.table_row_offsets is None:
        table_grads = flush_table_grads(table_grads, grads, program, CONFIG.block_n, CONFIG)
        flush_table_grads(table_grads, grads, program, 0, CONFIG)


@triton.jit
def accumulate_table_grad(
    pair: DiagonalPair,
    skewed_w: DiagonalPair,
    x: tl.tensor,
    workspace: TensorRef,
    program: Program,
    column: tl.tensor,
    DIM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> DiagonalPair:
    """Adds Σ_a skewed_w[a, t] x[a] to a table's gradient, and returns what stays in registers.

    If each sequence is a single tile, both accumulators persist across sequences. Otherwise the
    upper one is complete and is flushed, and the lower one is the upper of the next query block.
    """
    upper = accumulate_transposed(pair.upper, skewed_w.upper, x, CONFIG)
    if CONFIG.is_single_tile:
        return DiagonalPair(upper, accumulate_transposed(pair.lower, skewed_w.lower, x, CONFIG))
    else:
        _add_to_workspace(upper, workspace, program, column, DIM, CONFIG)
        lower = accumulate_transposed(init_accumulator(DIM, CONFIG), skewed_w.lower, x, CONFIG)
        return DiagonalPair(lower, pair.lower)


@triton.jit
def add_table_grad_to_workspace(
    skewed_w: DiagonalPair,
    x: tl.tensor,
    workspace: TensorRef,
    program: Program,
    column: tl.tensor,
    DIM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Replaces `accumulate_table_grad` where a tile's offsets do not continue in the next tile."""
    lower_column = column - CONFIG.block_n
    upper = accumulate_transposed(None, skewed_w.upper, x, CONFIG)
    _add_to_workspace(upper, workspace, program, column, DIM, CONFIG)
    lower = accumulate_transposed(None, skewed_w.lower, x, CONFIG)
    _add_to_workspace(lower, workspace, program, lower_column, DIM, CONFIG)
