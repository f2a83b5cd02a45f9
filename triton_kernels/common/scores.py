"""One tile of attention scores, which the forward and backward kernels compute alike."""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs
from .axis_bias import add_axis_bias
from .block_info import Block
from .indexing import SequenceCoords, multiply_int64
from .load_store import load_bias_tile, load_tile
from .mask import apply_mask
from .matmul import dot_nt
from .relative import (
    dot_key_table,
    dot_query_table,
    get_table_offset,
    load_bias_table_tile,
    load_table_pair,
)
from .softmax import LOG2_E


@triton.jit
def load_scale(
    inputs: OperandRefs, head: tl.tensor, uniform_scale: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns the head's softmax scale in acc_dtype."""
    if inputs.scale is not None:
        scale_ptr = inputs.scale.ptr + multiply_int64(head, inputs.scale.stride_head)
        return tl.load(scale_ptr).to(CONFIG.acc_dtype)
    else:
        return tl.full((), uniform_scale, CONFIG.acc_dtype)


@triton.jit
def _compute_qk_terms(
    q: tl.tensor,
    k: tl.tensor,
    inputs: OperandRefs,
    shape: KernelShape,
    head: tl.tensor,
    diagonal_offset: tl.tensor,
    scale: tl.tensor,
    d_block_index: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns scale q[i]·k[j] + q[i]·rel_q[j - i] + k[j]·rel_k[j - i] over one channel block."""
    DIM: tl.constexpr = CONFIG.qk_dim
    scores = dot_nt(q, k, None, CONFIG) * (scale * LOG2_E if CONFIG.prescale_log2e else scale)
    if inputs.rel_q is not None:
        rel_q = load_table_pair(
            inputs.rel_q, head, shape.rel_q_radius, diagonal_offset, d_block_index, DIM, CONFIG
        )
        scores += dot_query_table(q, rel_q, CONFIG)
    if inputs.rel_k is not None:
        rel_k = load_table_pair(
            inputs.rel_k, head, shape.rel_k_radius, diagonal_offset, d_block_index, DIM, CONFIG
        )
        scores += dot_key_table(k, rel_k, CONFIG)
    return scores


@triton.jit
def compute_scores(
    q: tl.tensor,
    k: tl.tensor,
    inputs: OperandRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    kv_block: Block,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
    bias_tile: tl.tensor = None,
) -> tl.tensor:
    """Returns the masked scores with all position terms: [block_m, block_n].

    If the head has several channel blocks, it ignores `q` and `k` and loads each block. A caller
    that holds this tile of the bias passes it as `bias_tile`.
    """
    head, diagonal_offset = sequence.head, kv_block.start - q_block.start
    if CONFIG.d_block_count == 1:
        scores = _compute_qk_terms(q, k, inputs, shape, head, diagonal_offset, scale, 0, CONFIG)
    else:
        scores = tl.zeros((CONFIG.block_m, CONFIG.block_n), CONFIG.acc_dtype)
        for d_block_index in range(tl.cdiv(CONFIG.qk_dim.size, CONFIG.qk_dim.block_d)):
            q_slice = load_tile(inputs.q, sequence, q_block, d_block_index, CONFIG.qk_dim, CONFIG)
            k_slice = load_tile(inputs.k, sequence, kv_block, d_block_index, CONFIG.qk_dim, CONFIG)
            scores += _compute_qk_terms(
                q_slice, k_slice, inputs, shape, head, diagonal_offset, scale, d_block_index, CONFIG
            )

    if inputs.bias_table is not None:
        table_offset = get_table_offset(inputs, shape, q_block, kv_block)
        scores += load_bias_table_tile(
            inputs.bias_table, head, shape.bias_table_radius, table_offset, CONFIG
        )
    if inputs.bias is not None:
        if bias_tile is None:
            bias = load_bias_tile(inputs.bias, shape, sequence, q_block, kv_block, CONFIG)
        else:
            bias = bias_tile
        scores += bias.to(CONFIG.acc_dtype)
    if inputs.axis_bias is not None:
        scores = add_axis_bias(scores, inputs, sequence, q_block, kv_block, CONFIG)
    return apply_mask(scores, inputs, shape, sequence, q_block, kv_block, CONFIG)
