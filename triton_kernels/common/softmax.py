"""The softmax, and the per-query statistics from which the backward kernels recompute it.

The forward kernel writes `softmax_stats`, [sequence, 2, seqlen_q]: `row_max`, and
`log2_inverse_sum` = -log2 Σ_j exp(scores[i, j] - row_max[i]).

The first backward kernel packs them with delta[i] = Σ_j p[i, j] dp[i, j] into `row_stats`,
[sequence, seqlen_q, row_stat_count], which takes one load per tile. A row is (row_max, delta,
log2_inverse_sum, unused). If `row_stat_count` is 2, the scores are small enough for `row_max` to
hold the whole log-sum-exp. If the keys fit in one block, there is no `row_stats`: each kernel
computes delta from its tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import BackwardRefs, KernelShape
from .block_info import Block
from .indexing import SequenceCoords, get_sequence_index, multiply_int64
from .load_store import get_token_ptrs, load_tile

LOG2_E = tl.constexpr(1.4426950408889634)


class RowStats(NamedTuple):
    """The statistics of a query block, each [block_m]."""

    row_max: tl.tensor
    log2_inverse_sum: tl.tensor
    delta: tl.tensor


@triton.jit
def _to_log2_units(score_difference: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """A bias can be huge, so with one only a difference of scores is multiplied by log2(e)."""
    return score_difference if CONFIG.prescale_log2e else score_difference * LOG2_E


@triton.jit
def compute_exp(score_difference: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns the exponential of a difference of two results of `compute_scores`."""
    return tl.exp2(_to_log2_units(score_difference, CONFIG))


@triton.jit
def compute_probabilities(scores: tl.tensor, stats: RowStats, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns the softmax p from the saved statistics: [block_m, block_n]."""
    shifted_scores = scores - stats.row_max[:, None]
    if CONFIG.row_stat_count == 2:
        return tl.exp2(shifted_scores)
    else:  # row_max can be so large that adding log2_inverse_sum to it would round that away.
        return tl.exp2(_to_log2_units(shifted_scores, CONFIG) + stats.log2_inverse_sum[:, None])


@triton.jit
def get_softmax_stats_ptrs(
    softmax_stats_ptr: tl.tensor, shape: KernelShape, sequence: SequenceCoords, q_block: Block
) -> tl.tuple:
    """Returns the pointers to row_max and to log2_inverse_sum, each [block_m]."""
    sequence_offset = multiply_int64(get_sequence_index(sequence, shape), 2 * shape.seqlen_q)
    row_max_ptrs = softmax_stats_ptr + sequence_offset + q_block.positions
    return row_max_ptrs, row_max_ptrs + shape.seqlen_q


@triton.jit
def _load_softmax_stats(
    saved: BackwardRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    CONFIG: tl.constexpr,
) -> RowStats:
    """Returns the forward kernel's statistics. `delta` has only the term -grad_lse."""
    row_max_ptrs, log2_inverse_sum_ptrs = get_softmax_stats_ptrs(
        saved.softmax_stats_ptr, shape, sequence, q_block
    )
    row_max = tl.load(row_max_ptrs, mask=q_block.in_bounds, other=float("inf"))
    log2_inverse_sum = tl.load(log2_inverse_sum_ptrs, mask=q_block.in_bounds, other=0.0)
    delta = tl.zeros((CONFIG.block_m,), CONFIG.acc_dtype)
    if CONFIG.output_mode == "return_lse":
        grad_lse_ptrs = get_token_ptrs(saved.grad_lse, sequence, q_block)
        delta -= tl.load(grad_lse_ptrs, mask=q_block.is_valid, other=0.0)
    if CONFIG.row_stat_count == 2:
        row_max -= log2_inverse_sum
    return RowStats(row_max, log2_inverse_sum, delta)


@triton.jit
def load_grad_out(
    saved: BackwardRefs,
    sequence: SequenceCoords,
    q_block: Block,
    d_block_index: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Returns (do, do_rel), the gradients of p v and of the rel_v term: [block_m, block_d]."""
    do = load_tile(saved.grad_out, sequence, q_block, d_block_index, CONFIG.v_dim, CONFIG)
    if CONFIG.output_mode == "separate_rel_v":
        return do, load_tile(
            saved.grad_out_rel, sequence, q_block, d_block_index, CONFIG.v_dim, CONFIG
        )
    else:
        return do, do


@triton.jit
def _get_row_stats_ptrs(
    saved: BackwardRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns [block_m, row_stat_count]."""
    COUNT: tl.constexpr = CONFIG.row_stat_count
    first_row = multiply_int64(get_sequence_index(sequence, shape), shape.seqlen_q) + q_block.start
    block_ptr = saved.row_stats_ptr + first_row * COUNT
    return block_ptr + tl.arange(0, CONFIG.block_m)[:, None] * COUNT + tl.arange(0, COUNT)[None, :]


@triton.jit
def store_row_stats(
    saved: BackwardRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    CONFIG: tl.constexpr,
) -> None:
    """Computes delta[i] = out[i] · grad_out[i] and writes `row_stats`.

    The programs of all channel blocks store the same values.
    """
    row_max, log2_inverse_sum, delta = _load_softmax_stats(saved, shape, sequence, q_block, CONFIG)
    for d_block_index in range(tl.cdiv(CONFIG.v_dim.size, CONFIG.v_dim.block_d)):
        do, do_rel = load_grad_out(saved, sequence, q_block, d_block_index, CONFIG)
        out = load_tile(saved.out, sequence, q_block, d_block_index, CONFIG.v_dim, CONFIG)
        products = out.to(CONFIG.acc_dtype) * do
        if CONFIG.output_mode == "separate_rel_v":
            out_rel = load_tile(
                saved.out_rel, sequence, q_block, d_block_index, CONFIG.v_dim, CONFIG
            )
            products += out_rel.to(CONFIG.acc_dtype) * do_rel
        delta += tl.sum(products, 1)
    packed = tl.join(row_max, delta)
    if CONFIG.row_stat_count == 4:
        packed = tl.join(packed, tl.join(log2_inverse_sum, delta)).reshape(CONFIG.block_m, 4)
    ptrs = _get_row_stats_ptrs(saved, shape, sequence, q_block, CONFIG)
    tl.store(ptrs, packed, mask=q_block.in_bounds[:, None])


@triton.jit
def load_row_stats(
    saved: BackwardRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    CONFIG: tl.constexpr,
) -> RowStats:
    """Returns the statistics of a query block. With a single key block, `delta` is incomplete."""
    if CONFIG.is_single_kv_block:
        return _load_softmax_stats(saved, shape, sequence, q_block, CONFIG)
    else:
        ptrs = _get_row_stats_ptrs(saved, shape, sequence, q_block, CONFIG)
        packed = tl.load(ptrs, mask=q_block.in_bounds[:, None], other=0.0)
        log2_inverse_sum = tl.zeros((CONFIG.block_m,), CONFIG.acc_dtype)
        if CONFIG.row_stat_count == 4:
            packed, second_pair = packed.reshape(CONFIG.block_m, 2, 2).split()
            log2_inverse_sum, _ = second_pair.split()
        row_max, delta = packed.split()
        return RowStats(tl.where(q_block.in_bounds, row_max, float("inf")), log2_inverse_sum, delta)
