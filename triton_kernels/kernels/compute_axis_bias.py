"""The kernel that prepares `decomposed_rel` for the attention kernels; see common/axis_bias.py."""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, decode_unspecialized
from ..common.axis_bias import (
    CHUNK_ROW_COUNT,
    get_chunks_per_axis,
    get_key_one_hot_ptrs,
    get_skewed_axis_bias_ptrs,
    load_table_chunk,
)
from ..common.block_info import Block, get_q_block, locate_q_block
from ..common.indexing import get_channels, multiply_int64
from ..common.load_store import load_tile
from ..common.matmul import dot


@triton.jit
def _store_key_one_hot(
    inputs: OperandRefs,
    shape: KernelShape,
    block: Block,
    column_block_index: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    columns = get_channels(column_block_index, CONFIG.axis_bias_dim)[None, :]
    one_hot = tl.zeros((CONFIG.block_m, CONFIG.axis_bias_dim.block_d), tl.int1)
    for axis in tl.static_range(CONFIG.axis_count):
        axis_ptr = inputs.coordinates.ptr + multiply_int64(axis, inputs.coordinates.stride_d)
        coordinates = tl.load(
            axis_ptr + block.positions, mask=block.positions < shape.seqlen_k, other=-1
        )
        key_columns = tl.where(coordinates < 0, -1, coordinates + axis * shape.max_axis_length)
        one_hot |= key_columns[:, None] == columns
    ptrs = get_key_one_hot_ptrs(inputs.key_one_hot, block, column_block_index, CONFIG)
    values = one_hot.to(CONFIG.acc_dtype).to(inputs.key_one_hot.ptr.dtype.element_ty)
    tl.store(ptrs, values, mask=block.in_bounds[:, None])


@triton.jit
def compute_axis_bias_kernel(
    inputs: OperandRefs, encoded_shape: tl.tuple, CONFIG: tl.constexpr
) -> None:
    """Writes `inputs.axis_bias`, which must start as zeros, and `inputs.key_one_hot`.

    The grid is [sequence, query block]. The programs of the first sequence write `key_one_hot`.
    """
    shape = KernelShape(*decode_unspecialized(encoded_shape))
    sequence, q_block_index = locate_q_block(tl.program_id(0), shape, CONFIG)
    q_block = get_q_block(inputs, shape, sequence, q_block_index, CONFIG)
    if tl.program_id(0) < tl.cdiv(shape.seqlen_q, CONFIG.block_m):
        for column_block_index in range(CONFIG.axis_bias_block_count):
            _store_key_one_hot(inputs, shape, q_block, column_block_index, CONFIG)

    for chunk_index in range(CONFIG.axis_count * get_chunks_per_axis(shape)):
        products = tl.zeros((CONFIG.block_m, CHUNK_ROW_COUNT), CONFIG.acc_dtype)
        for d_block_index in range(tl.cdiv(CONFIG.qk_dim.size, CONFIG.qk_dim.block_d)):
            q = load_tile(inputs.q, sequence, q_block, d_block_index, CONFIG.qk_dim, CONFIG)
            table_rows = load_table_chunk(
                inputs.decomposed_rel, shape, chunk_index, d_block_index, CONFIG
            )
            products = dot(q, tl.trans(table_rows), products, CONFIG)
        ptrs, in_bounds = get_skewed_axis_bias_ptrs(
            inputs.axis_bias, inputs.coordinates, shape, sequence, q_block, chunk_index
        )
        tl.store(ptrs, products.to(inputs.axis_bias.ptr.dtype.element_ty), mask=in_bounds)
