"""The kernel that propagates the gradient of `axis_bias` to q; see common/axis_bias.py."""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, decode_unspecialized
from ..common.axis_bias import get_chunks_per_axis, load_skewed_axis_bias_grad, load_table_chunk
from ..common.block_info import get_q_block, locate_q_block
from ..common.load_store import load_tile, store_tile
from ..common.matmul import dot


@triton.jit
def axis_bias_bwd_dq_kernel(
    inputs: OperandRefs, grads: OperandRefs, encoded_shape: tl.tuple, CONFIG: tl.constexpr
) -> None:
    """Adds to `grads.q` in place. The grid is [sequence, query block, channel block]."""
    shape = KernelShape(*decode_unspecialized(encoded_shape))
    d_block_index = tl.program_id(0) % CONFIG.d_block_count
    flat_index = tl.program_id(0) // CONFIG.d_block_count
    sequence, q_block_index = locate_q_block(flat_index, shape, CONFIG)
    q_block = get_q_block(inputs, shape, sequence, q_block_index, CONFIG)

    dq = load_tile(grads.q, sequence, q_block, d_block_index, CONFIG.qk_dim, CONFIG)
    dq = dq.to(CONFIG.acc_dtype)  # [block_m, block_d]
    for chunk_index in range(CONFIG.axis_count * get_chunks_per_axis(shape)):
        d_products = load_skewed_axis_bias_grad(
            grads.axis_bias, inputs.coordinates, shape, sequence, q_block, chunk_index, CONFIG
        )
        table_rows = load_table_chunk(
            inputs.decomposed_rel, shape, chunk_index, d_block_index, CONFIG
        )
        dq = dot(d_products, table_rows, dq, CONFIG)
    store_tile(grads.q, dq, sequence, q_block, d_block_index, CONFIG.qk_dim, CONFIG)
