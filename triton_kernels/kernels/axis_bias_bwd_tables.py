"""The kernel that propagates the gradient of `axis_bias` to `decomposed_rel`."""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, decode_unspecialized
from ..common.axis_bias import (
    CHUNK_ROW_COUNT,
    get_chunks_per_axis,
    get_table_chunk_ptrs,
    load_skewed_axis_bias_grad,
)
from ..common.block_info import get_q_block, locate_q_block
from ..common.indexing import multiply_int64
from ..common.load_store import load_tile
from ..common.matmul import dot


@triton.jit
def axis_bias_bwd_tables_kernel(
    inputs: OperandRefs, grads: OperandRefs, encoded_shape: tl.tuple, CONFIG: tl.constexpr
) -> None:
    """Writes partial sums to `grads.decomposed_rel`, whose batch index is the split.

    The grid is [split, table chunk, channel block]. The splits interleave over the query blocks of
    all sequences.
    """
    shape = KernelShape(*decode_unspecialized(encoded_shape))
    chunk_count = CONFIG.axis_count * get_chunks_per_axis(shape)
    d_block_index = tl.program_id(0) % CONFIG.d_block_count
    chunk_index = tl.program_id(0) // CONFIG.d_block_count % chunk_count
    split_index = tl.program_id(0) // CONFIG.d_block_count // chunk_count
    split_count = tl.num_programs(0) // CONFIG.d_block_count // chunk_count
    sequence_count = shape.batch_size * shape.outer_size * shape.inner_size * shape.head_count
    block_count = sequence_count * tl.cdiv(shape.seqlen_q, CONFIG.block_m)

    acc = tl.zeros((CHUNK_ROW_COUNT, CONFIG.qk_dim.block_d), CONFIG.acc_dtype)
    for flat_index in range(split_index, block_count, split_count):
        sequence, q_block_index = locate_q_block(flat_index, shape, CONFIG)
        q_block = get_q_block(inputs, shape, sequence, q_block_index, CONFIG)
        d_products = load_skewed_axis_bias_grad(
            grads.axis_bias, inputs.coordinates, shape, sequence, q_block, chunk_index, CONFIG
        )
        q = load_tile(inputs.q, sequence, q_block, d_block_index, CONFIG.qk_dim, CONFIG)
        acc = dot(tl.trans(d_products), q, acc, CONFIG)

    partials = grads.decomposed_rel
    ptrs, in_bounds = get_table_chunk_ptrs(partials, shape, chunk_index, d_block_index, CONFIG)
    tl.store(ptrs + multiply_int64(split_index, partials.stride_batch), acc, mask=in_bounds)
