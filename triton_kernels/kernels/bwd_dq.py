"""The dQ kernel, which runs before the dK/dV kernel if the backward pass is not fused."""

import triton
import triton.language as tl

from ..arguments import BackwardRefs, KernelShape, OperandRefs, decode_unspecialized
from ..common.axis_bias import load_key_one_hot
from ..common.block_info import get_kv_block, get_kv_block_range, get_q_block, locate_q_block
from ..common.load_store import load_tile, store_tile
from ..common.matmul import dot
from ..common.relative import accumulate_relative, load_table_pair
from ..common.score_grad import compute_p_and_ds, load_query_state
from ..common.scores import load_scale
from ..common.skew import skew_by_query
from ..common.softmax import store_row_stats


@triton.jit
def attention_bwd_dq_kernel(
    inputs: OperandRefs,
    saved: BackwardRefs,
    grads: OperandRefs,
    encoded_shape: tl.tuple,
    uniform_scale: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    """Computes dq[i] = Σ_j ds[i, j] (scale k[j] + rel_q[j - i]), and writes `row_stats`.

    The grid is [sequence, query block, axis_bias column block, channel block]. A program loops
    over the key blocks. It also stores its tile of the gradient of `axis_bias`, and one partial
    sum of the gradient of `scale`.
    """
    QK_DIM: tl.constexpr = CONFIG.qk_dim
    shape = KernelShape(*decode_unspecialized(encoded_shape))
    flat_index = tl.program_id(0) // (CONFIG.d_block_count * CONFIG.axis_bias_block_count)
    d_block_index = tl.program_id(0) % CONFIG.d_block_count
    column_block_index = tl.program_id(0) // CONFIG.d_block_count % CONFIG.axis_bias_block_count
    sequence, q_block_index = locate_q_block(flat_index, shape, CONFIG)
    head = sequence.head
    scale = load_scale(inputs, head, uniform_scale, CONFIG)

    q_block = get_q_block(inputs, shape, sequence, q_block_index, CONFIG)
    if not CONFIG.is_single_kv_block:
        store_row_stats(saved, shape, sequence, q_block, CONFIG)
        tl.debug_barrier()
    state = load_query_state(inputs, saved, shape, sequence, q_block, d_block_index, CONFIG)

    dq = tl.zeros((CONFIG.block_m, QK_DIM.block_d), CONFIG.acc_dtype)  # without `scale`
    dq_rel = tl.zeros((CONFIG.block_m, QK_DIM.block_d), CONFIG.acc_dtype)
    d_axis_bias = tl.zeros((CONFIG.block_m, CONFIG.axis_bias_dim.block_d), CONFIG.acc_dtype)
    start, stop = get_kv_block_range(q_block_index, shape, CONFIG)
    SINGLE_ITERATION: tl.constexpr = CONFIG.is_single_tile
    for kv_block_index in range(0 if SINGLE_ITERATION else start, 1 if SINGLE_ITERATION else stop):
        kv_block = get_kv_block(inputs, shape, sequence, kv_block_index, CONFIG)
        k = load_tile(inputs.k, sequence, kv_block, d_block_index, QK_DIM, CONFIG)
        v = load_tile(inputs.v, sequence, kv_block, d_block_index, CONFIG.v_dim, CONFIG)
        _, ds = compute_p_and_ds(
            state, k, v, inputs, saved, shape, sequence, q_block, kv_block, scale, CONFIG
        )
        ds = ds.to(CONFIG.input_dtype)  # [block_m, block_n]
        dq = dot(ds, k, dq, CONFIG)
        if inputs.rel_q is not None:
            offset = kv_block.start - q_block.start
            rel_q = load_table_pair(
                inputs.rel_q, head, shape.rel_q_radius, offset, d_block_index, QK_DIM, CONFIG
            )
            dq_rel = accumulate_relative(dq_rel, skew_by_query(ds, CONFIG), rel_q, CONFIG)
        if inputs.axis_bias is not None:
            key_one_hot = load_key_one_hot(inputs.key_one_hot, kv_block, column_block_index, CONFIG)
            d_axis_bias = dot(ds, key_one_hot, d_axis_bias, CONFIG)

    if grads.scale is not None:
        dscale = tl.where(q_block.is_valid, tl.sum(dq * state.q.to(CONFIG.acc_dtype), 1), 0.0)
        dscale_ptr = grads.scale.ptr + tl.program_id(0)
        tl.store(dscale_ptr, tl.where(column_block_index == 0, tl.sum(dscale), 0))
    if inputs.axis_bias is not None:
        DIM: tl.constexpr = CONFIG.axis_bias_dim
        d_axis_bias = tl.where(q_block.is_valid[:, None], d_axis_bias, 0.0)
        store_tile(grads.axis_bias, d_axis_bias, sequence, q_block, column_block_index, DIM, CONFIG)
    if column_block_index == 0:
        dq = tl.where(q_block.is_valid[:, None], dq * scale + dq_rel, 0.0)
        store_tile(grads.q, dq, sequence, q_block, d_block_index, QK_DIM, CONFIG)
