"""The forward kernel: FlashAttention's online softmax, with position terms."""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, TensorRef, decode_unspecialized
from ..common.block_info import get_kv_block, get_kv_block_range, get_q_block
from ..common.dropout import compute_dropout_scales
from ..common.indexing import get_sequence_coords, to_scalar_mask
from ..common.load_store import get_token_ptrs, load_tile, store_tile
from ..common.matmul import dot
from ..common.relative import accumulate_relative, load_table_pair
from ..common.scores import compute_scores, load_scale
from ..common.skew import skew_by_query
from ..common.softmax import LOG2_E, compute_exp, get_softmax_stats_ptrs


@triton.jit
def attention_fwd_kernel(
    inputs: OperandRefs,
    out: TensorRef,
    out_rel: TensorRef,
    lse: TensorRef,
    softmax_stats_ptr: tl.tensor,
    encoded_shape: tl.tuple,
    uniform_scale: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    """Computes out[i] = Σ_j softmax(scores)[i, j] (v[j] + rel_v[j - i]).

    The grid is [sequence, query block, channel block]. A program loops over the key blocks.
    """
    V_DIM: tl.constexpr = CONFIG.v_dim
    shape = KernelShape(*decode_unspecialized(encoded_shape))
    d_block_index = tl.program_id(0) % CONFIG.d_block_count
    flat_index = tl.program_id(0) // CONFIG.d_block_count
    q_block_count = 1 if CONFIG.is_single_tile else tl.cdiv(shape.seqlen_q, CONFIG.block_m)
    q_block_index = flat_index % q_block_count
    sequence = get_sequence_coords(flat_index // q_block_count, shape)
    head = sequence.head
    scale = load_scale(inputs, head, uniform_scale, CONFIG)

    q_block = get_q_block(inputs, shape, sequence, q_block_index, CONFIG)
    q = load_tile(inputs.q, sequence, q_block, d_block_index, CONFIG.qk_dim, CONFIG)

    m_i = tl.full((CONFIG.block_m,), -float("inf"), CONFIG.acc_dtype)  # running row maximum
    l_i = tl.zeros((CONFIG.block_m,), CONFIG.acc_dtype)  # running row sum
    acc = tl.zeros((CONFIG.block_m, V_DIM.block_d), CONFIG.acc_dtype)
    acc_rel = tl.zeros((CONFIG.block_m, V_DIM.block_d), CONFIG.acc_dtype)  # for out_rel
    start, stop = get_kv_block_range(q_block_index, shape, CONFIG)
    # Triton loads a bias in the layout of the scores only within a loop.
    SINGLE_ITERATION: tl.constexpr = CONFIG.is_single_kv_block and inputs.bias is None
    for kv_block_index in range(0 if SINGLE_ITERATION else start, 1 if SINGLE_ITERATION else stop):
        kv_block = get_kv_block(inputs, shape, sequence, kv_block_index, CONFIG)
        k = load_tile(inputs.k, sequence, kv_block, d_block_index, CONFIG.qk_dim, CONFIG)
        v = load_tile(inputs.v, sequence, kv_block, d_block_index, V_DIM, CONFIG)
        scores = compute_scores(q, k, inputs, shape, sequence, q_block, kv_block, scale, CONFIG)

        m_new = tl.maximum(m_i, tl.max(scores, 1))
        shift = tl.where(m_new == -float("inf"), 0.0, m_new)
        p = compute_exp(scores - shift[:, None], CONFIG)  # [block_m, block_n]
        if not CONFIG.is_single_kv_block:
            alpha = compute_exp(m_i - shift, CONFIG)
            l_i *= alpha
            acc *= alpha[:, None]
            acc_rel *= alpha[:, None]
        m_i = m_new
        l_i += tl.sum(p, 1)
        if inputs.dropout_seeds is not None:
            p *= compute_dropout_scales(
                inputs.dropout_seeds, shape, sequence, q_block, kv_block, CONFIG
            )

        acc = dot(p.to(CONFIG.input_dtype), v, acc, CONFIG)
        if inputs.rel_v is not None:
            offset = kv_block.start - q_block.start
            rel_v = load_table_pair(
                inputs.rel_v, head, shape.rel_v_radius, offset, d_block_index, V_DIM, CONFIG
            )
            p_by_query = skew_by_query(p.to(CONFIG.input_dtype), CONFIG)
            if CONFIG.output_mode == "separate_rel_v":
                acc_rel = accumulate_relative(acc_rel, p_by_query, rel_v, CONFIG)
            else:
                acc = accumulate_relative(acc, p_by_query, rel_v, CONFIG)

    has_no_key = l_i == 0
    inverse_row_sum = 1 / tl.where(has_no_key, 1.0, l_i)
    acc *= inverse_row_sum[:, None]
    if inputs.query_mask is not None:
        acc = tl.where(q_block.is_valid[:, None], acc, 0.0)
    store_tile(out, acc, sequence, q_block, d_block_index, V_DIM, CONFIG)

    row_max_ptrs, log2_inverse_sum_ptrs = get_softmax_stats_ptrs(
        softmax_stats_ptr, shape, sequence, q_block
    )
    stats_mask = q_block.in_bounds & to_scalar_mask(d_block_index == 0)
    if CONFIG.output_mode == "separate_rel_v":
        acc_rel *= inverse_row_sum[:, None]
        store_tile(out_rel, acc_rel, sequence, q_block, d_block_index, V_DIM, CONFIG)
    if CONFIG.output_mode == "return_lse":
        row_lse = (m_i / LOG2_E if CONFIG.prescale_log2e else m_i) - tl.log(inverse_row_sum)
        tl.store(get_token_ptrs(lse, sequence, q_block), row_lse, mask=stats_mask)
    # For a query without a key, row_max = +inf makes the backward kernels' probabilities zero.
    tl.store(row_max_ptrs, tl.where(has_no_key, float("inf"), m_i), mask=stats_mask)
    tl.store(log2_inverse_sum_ptrs, tl.log2(inverse_row_sum), mask=stats_mask)
