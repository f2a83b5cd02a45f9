"""The probabilities p of one tile and the gradient of its scores, ds = p (dp - delta)."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import BackwardRefs, KernelShape, OperandRefs
from .block_info import Block
from .dropout import compute_dropout_scales
from .indexing import SequenceCoords
from .load_store import load_tile
from .matmul import dot_nt
from .relative import dot_query_table, load_table_pair
from .scores import compute_scores
from .softmax import RowStats, compute_probabilities, load_grad_out, load_row_stats


class QueryTileState(NamedTuple):
    """What a backward kernel loads for one query block."""

    q: tl.tensor  # [block_m, block_d]
    do: tl.tensor  # [block_m, block_d]
    do_rel: tl.tensor  # equal to `do` unless output_mode is "separate_rel_v"
    stats: RowStats


@triton.jit
def load_query_state(
    inputs: OperandRefs,
    saved: BackwardRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    d_block_index: tl.tensor,
    CONFIG: tl.constexpr,
) -> QueryTileState:
    q = load_tile(inputs.q, sequence, q_block, d_block_index, CONFIG.qk_dim, CONFIG)
    do, do_rel = load_grad_out(saved, sequence, q_block, d_block_index, CONFIG)
    return QueryTileState(q, do, do_rel, load_row_stats(saved, shape, sequence, q_block, CONFIG))


@triton.jit
def _compute_dp(
    do: tl.tensor,
    do_rel: tl.tensor,
    v: tl.tensor,
    inputs: OperandRefs,
    shape: KernelShape,
    head: tl.tensor,
    diagonal_offset: tl.tensor,
    d_block_index: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns do[i]·v[j] + do_rel[i]·rel_v[j - i] over one channel block: [block_m, block_n]."""
    DIM: tl.constexpr = CONFIG.v_dim
    dp = dot_nt(do, v, None, CONFIG)
    if inputs.rel_v is not None:
        rel_v = load_table_pair(
            inputs.rel_v, head, shape.rel_v_radius, diagonal_offset, d_block_index, DIM, CONFIG
        )
        dp += dot_query_table(do_rel, rel_v, CONFIG)
    return dp


@triton.jit
def _get_delta(
    p: tl.tensor,
    dp: tl.tensor,
    stats: RowStats,
    inputs: OperandRefs,
    shape: KernelShape,
    q_block: Block,
    kv_block: Block,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns delta[i] = Σ_j p[i, j] dp[i, j] - grad_lse[i], over all keys: [block_m]."""
    HAS_LSE: tl.constexpr = CONFIG.output_mode == "return_lse"
    IS_16_BIT: tl.constexpr = inputs.q.ptr.dtype.element_ty.primitive_bitwidth == 16
    delta = stats.delta
    if CONFIG.is_single_kv_block:
        delta = tl.sum(p * dp, 1)
        if HAS_LSE:
            delta += stats.delta
    elif CONFIG.is_local and IS_16_BIT and not HAS_LSE:
        # stats.delta comes from the rounded output. Over few keys that error does not average
        # out, so a query whose keys all lie in this tile computes delta from the tile.
        first_key = tl.maximum(q_block.positions - shape.span_left, 0)
        last_key = tl.minimum(q_block.positions + shape.span_right, shape.seqlen_k - 1)
        has_all_keys = (first_key >= kv_block.start) & (last_key < kv_block.start + CONFIG.block_n)
        delta = tl.where(has_all_keys, tl.sum(p * dp, 1), delta)
    return delta


@triton.jit
def compute_p_and_ds(
    state: QueryTileState,
    k: tl.tensor,
    v: tl.tensor,
    inputs: OperandRefs,
    saved: BackwardRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    kv_block: Block,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
    bias_tile: tl.tensor = None,
) -> tl.tuple:
    """Returns p after dropout, and ds. Both are [block_m, block_n] in acc_dtype."""
    scores = compute_scores(
        state.q, k, inputs, shape, sequence, q_block, kv_block, scale, CONFIG, bias_tile
    )
    p = compute_probabilities(scores, state.stats, CONFIG)

    head, diagonal_offset = sequence.head, kv_block.start - q_block.start
    if CONFIG.d_block_count == 1:
        dp = _compute_dp(state.do, state.do_rel, v, inputs, shape, head, diagonal_offset, 0, CONFIG)
    else:
        dp = tl.zeros((CONFIG.block_m, CONFIG.block_n), CONFIG.acc_dtype)
        for d_block_index in range(tl.cdiv(CONFIG.v_dim.size, CONFIG.v_dim.block_d)):
            do, do_rel = load_grad_out(saved, sequence, q_block, d_block_index, CONFIG)
            v_slice = load_tile(inputs.v, sequence, kv_block, d_block_index, CONFIG.v_dim, CONFIG)
            dp += _compute_dp(
                do, do_rel, v_slice, inputs, shape, head, diagonal_offset, d_block_index, CONFIG
            )
    if inputs.dropout_seeds is None:
        dropout_scales = 1.0
    else:
        dropout_scales = compute_dropout_scales(
            inputs.dropout_seeds, shape, sequence, q_block, kv_block, CONFIG
        )
    dp *= dropout_scales
    delta = _get_delta(p, dp, state.stats, inputs, shape, q_block, kv_block, CONFIG)
    return p * dropout_scales, p * (dp - delta[:, None])
