"""Tiles of the terms q·k, q·rel_q and k·rel_k for the output mode "score_stats".

The statistics of each term are separate (see axattn/_core/problem.py), so no term needs a skew.
The rows of a tile are a block of queries if `SIDE` is 0, and a block of keys if it is 1. Its
columns are the positions of the other side or, with `USE_TABLE`, the distances to them, which
start at -span_left. Here seqlen_q equals seqlen_k, and block_m equals block_n.
"""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, TensorRef
from .block_info import Block, BlockRange, get_block_range, get_kv_block, get_q_block
from .indexing import SequenceCoords, get_sequence_offset, multiply_int64
from .load_store import load_tile
from .matmul import dot_nt
from .relative import load_table_rows


@triton.constexpr_function
def _get_term_index(side: int, use_table: bool) -> int:
    """Returns 0 for q·k, 1 for q·rel_q and 2 for k·rel_k."""
    return use_table * (1 + side)


@triton.jit
def get_side_block(
    inputs: OperandRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    block_index: tl.tensor,
    SIDE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> Block:
    if SIDE:
        return get_kv_block(inputs, shape, sequence, block_index, CONFIG)
    else:
        return get_q_block(inputs, shape, sequence, block_index, CONFIG)


@triton.jit
def get_side_span(shape: KernelShape, SIDE: tl.constexpr) -> tl.tuple:
    """Returns how far to the left and to the right a row of `SIDE` pairs with the other side."""
    span_left = tl.minimum(shape.span_left, shape.seqlen_k - 1)
    span_right = tl.minimum(shape.span_right, shape.seqlen_k - 1)
    return (span_right, span_left) if SIDE else (span_left, span_right)


@triton.jit
def get_column_block_range(
    shape: KernelShape,
    row_block: Block,
    SIDE: tl.constexpr,
    USE_TABLE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> BlockRange:
    """Returns the column blocks in which `row_block` has a pair within the span."""
    span_left, span_right = get_side_span(shape, SIDE)
    if USE_TABLE:
        start = tl.maximum(span_left - (row_block.start + CONFIG.block_m - 1), 0) // CONFIG.block_n
        last_column = span_left + tl.minimum(span_right, shape.seqlen_k - 1 - row_block.start)
        return BlockRange(start, last_column // CONFIG.block_n + 1)
    else:
        row_block_index = row_block.start // CONFIG.block_m
        return get_block_range(
            row_block_index, span_left, span_right, shape.seqlen_k, CONFIG.block_m, CONFIG.block_n
        )


@triton.jit
def load_row_operand(
    inputs: OperandRefs,
    sequence: SequenceCoords,
    block: Block,
    d_block_index: tl.tensor,
    SIDE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of q or k: [block_m, block_d]."""
    ref = inputs.k if SIDE else inputs.q
    return load_tile(ref, sequence, block, d_block_index, CONFIG.qk_dim, CONFIG)


@triton.jit
def load_column_operand(
    inputs: OperandRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    column_block_index: tl.tensor,
    d_block_index: tl.tensor,
    SIDE: tl.constexpr,
    USE_TABLE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of the other side, or of this side's table: [block_n, block_d]."""
    if USE_TABLE:
        first_distance = column_block_index * CONFIG.block_n - get_side_span(shape, SIDE)[0]
        distances = first_distance + tl.arange(0, CONFIG.block_n)
        return load_table_rows(
            inputs.rel_k if SIDE else inputs.rel_q,
            sequence.head,
            shape.rel_k_radius if SIDE else shape.rel_q_radius,
            -distances if SIDE else distances,
            d_block_index,
            CONFIG.qk_dim,
            CONFIG,
        )
    else:
        block = get_side_block(inputs, shape, sequence, column_block_index, 1 - SIDE, CONFIG)
        return load_row_operand(inputs, sequence, block, d_block_index, 1 - SIDE, CONFIG)


@triton.jit
def compute_deviations(
    inputs: OperandRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    row_block: Block,
    column_block_index: tl.tensor,
    SIDE: tl.constexpr,
    USE_TABLE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Returns one term minus its `mean_shift`, and which pairs are unmasked: [block_m, block_n]."""
    head_ptr = inputs.mean_shift.ptr + multiply_int64(sequence.head, inputs.mean_shift.stride_head)
    mean_shift_ptr = head_ptr + _get_term_index(SIDE, USE_TABLE) * inputs.mean_shift.stride_position
    deviations = tl.zeros((CONFIG.block_m, CONFIG.block_n), CONFIG.acc_dtype)
    deviations -= tl.load(mean_shift_ptr)
    for d_block_index in range(CONFIG.d_block_count):
        rows = load_row_operand(inputs, sequence, row_block, d_block_index, SIDE, CONFIG)
        columns = load_column_operand(
            inputs, shape, sequence, column_block_index, d_block_index, SIDE, USE_TABLE, CONFIG
        )
        deviations = dot_nt(rows, columns, deviations, CONFIG)

    # A row pairs with `pair_count` positions of the other side, starting at `span_start`.
    span_left, span_right = get_side_span(shape, SIDE)
    span_start = tl.maximum(row_block.positions - span_left, 0)
    span_stop = tl.minimum(row_block.positions + span_right + 1, shape.seqlen_k)
    pair_count = tl.where(row_block.is_valid, span_stop - span_start, 0)
    first_position = column_block_index * CONFIG.block_n + (
        row_block.positions - span_left if USE_TABLE else 0
    )
    pair_index = (first_position - span_start)[:, None] + tl.arange(0, CONFIG.block_n)[None, :]
    is_unmasked = pair_index.to(tl.uint32) < pair_count.to(tl.uint32)[:, None]
    mask = inputs.query_mask if SIDE else inputs.key_mask
    if mask is not None:
        sequence_ptr = mask.ptr + get_sequence_offset(mask, sequence)
        ptrs = sequence_ptr + multiply_int64(span_start[:, None] + pair_index, mask.stride_position)
        is_unmasked = tl.load(ptrs, mask=is_unmasked, other=0) != 0
    return deviations, is_unmasked


@triton.jit
def compute_term_grad(
    inputs: OperandRefs,
    grad_out: TensorRef,
    shape: KernelShape,
    sequence: SequenceCoords,
    row_block: Block,
    column_block_index: tl.tensor,
    SIDE: tl.constexpr,
    USE_TABLE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns the gradient of one term, d_sum + 2 deviation d_square_sum: [block_m, block_n]."""
    head_ptr = grad_out.ptr + multiply_int64(sequence.head, grad_out.stride_head)
    d_sum_ptr = head_ptr + 2 * _get_term_index(SIDE, USE_TABLE) * grad_out.stride_d
    deviations, is_unmasked = compute_deviations(
        inputs, shape, sequence, row_block, column_block_index, SIDE, USE_TABLE, CONFIG
    )
    d_square_sum = tl.load(d_sum_ptr + grad_out.stride_d)
    ds = deviations * (2 * d_square_sum) + tl.load(d_sum_ptr)
    return tl.where(is_unmasked, ds, 0.0).to(CONFIG.input_dtype)
