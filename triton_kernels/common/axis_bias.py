"""The decomposed relative position term, Σ_a q[i] · decomposed_rel[a, key - query coordinate].

Before the attention kernels, `compute_axis_bias_kernel` writes two tensors whose columns are
(axis, key coordinate):

    axis_bias[i, column]    the term of query i for a key with that coordinate on that axis
    key_one_hot[j, column]  1 if key j has that coordinate on that axis

The term of a tile is then axis_bias key_one_hotᵀ. The kernels that read or differentiate the
tables take them in chunks of `CHUNK_ROW_COUNT` rows; `chunk_index` runs over all axes.
"""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, TensorRef
from .block_info import Block
from .indexing import SequenceCoords, get_channels, get_sequence_offset, multiply_int64
from .load_store import load_tile
from .matmul import dot_nt

CHUNK_ROW_COUNT = tl.constexpr(32)


@triton.jit
def get_key_one_hot_ptrs(
    key_one_hot: TensorRef, block: Block, column_block_index: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns [block size, axis_bias_dim.block_d]."""
    ROW_STRIDE: tl.constexpr = CONFIG.axis_bias_dim.block_d * CONFIG.axis_bias_block_count
    block_ptr = key_one_hot.ptr + multiply_int64(block.start, ROW_STRIDE)
    row_ptrs = block_ptr + tl.arange(0, block.positions.shape[0])[:, None] * ROW_STRIDE
    return row_ptrs + get_channels(column_block_index, CONFIG.axis_bias_dim)[None, :]


@triton.jit
def load_key_one_hot(
    key_one_hot: TensorRef, kv_block: Block, column_block_index: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns [block_n, axis_bias_dim.block_d]."""
    ptrs = get_key_one_hot_ptrs(key_one_hot, kv_block, column_block_index, CONFIG)
    return tl.load(ptrs, mask=kv_block.in_bounds[:, None], other=0.0).to(CONFIG.input_dtype)


@triton.jit
def add_axis_bias(
    scores: tl.tensor,
    inputs: OperandRefs,
    sequence: SequenceCoords,
    q_block: Block,
    kv_block: Block,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Adds the term to the scores. A matmul uses idle tensor cores, and a gather would not."""
    for column_block_index in tl.range(CONFIG.axis_bias_block_count, num_stages=1):
        axis_bias = load_tile(
            inputs.axis_bias, sequence, q_block, column_block_index, CONFIG.axis_bias_dim, CONFIG
        )
        key_one_hot = load_key_one_hot(inputs.key_one_hot, kv_block, column_block_index, CONFIG)
        scores = dot_nt(axis_bias, key_one_hot, scores, CONFIG)
    return scores


@triton.jit
def get_chunks_per_axis(shape: KernelShape) -> tl.tensor:
    return tl.cdiv(2 * shape.max_axis_length - 1, CHUNK_ROW_COUNT)


@triton.jit
def get_table_chunk_ptrs(
    tables: TensorRef,
    shape: KernelShape,
    chunk_index: tl.tensor,
    d_block_index: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Returns pointers into the tables or their gradient, and a mask: [chunk row, block_d]."""
    chunks_per_axis = get_chunks_per_axis(shape)
    rows = chunk_index % chunks_per_axis * CHUNK_ROW_COUNT + tl.arange(0, CHUNK_ROW_COUNT)[:, None]
    channels = get_channels(d_block_index, CONFIG.qk_dim)[None, :]
    axis_ptr = tables.ptr + multiply_int64(chunk_index // chunks_per_axis, tables.stride_head)
    row_ptrs = axis_ptr + multiply_int64(rows, tables.stride_position)
    ptrs = row_ptrs + multiply_int64(channels, tables.stride_d)
    return ptrs, (rows < 2 * shape.max_axis_length - 1) & (channels < CONFIG.qk_dim.size)


@triton.jit
def load_table_chunk(
    tables: TensorRef,
    shape: KernelShape,
    chunk_index: tl.tensor,
    d_block_index: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns [chunk row, block_d] of decomposed_rel."""
    ptrs, in_bounds = get_table_chunk_ptrs(tables, shape, chunk_index, d_block_index, CONFIG)
    return tl.load(ptrs, mask=in_bounds, other=0.0).to(CONFIG.input_dtype)


@triton.jit
def get_skewed_axis_bias_ptrs(
    axis_bias: TensorRef,
    coordinates: TensorRef,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    chunk_index: tl.tensor,
) -> tl.tuple:
    """Returns pointers into axis_bias or its gradient, and their mask: [block_m, chunk row]."""
    chunks_per_axis, axis_length = get_chunks_per_axis(shape), shape.max_axis_length
    axis = chunk_index // chunks_per_axis
    rows = chunk_index % chunks_per_axis * CHUNK_ROW_COUNT + tl.arange(0, CHUNK_ROW_COUNT)[None, :]
    axis_ptr = coordinates.ptr + multiply_int64(axis, coordinates.stride_d)
    q_coordinates = tl.load(axis_ptr + q_block.positions, mask=q_block.is_valid, other=-1)[:, None]
    k_coordinates = q_coordinates + rows - (axis_length - 1)
    sequence_ptr = axis_bias.ptr + get_sequence_offset(axis_bias, sequence)
    row_ptrs = (
        sequence_ptr + multiply_int64(q_block.token_indices, axis_bias.stride_position)[:, None]
    )
    ptrs = row_ptrs + (axis * axis_length + k_coordinates)
    return ptrs, (q_coordinates >= 0) & (k_coordinates >= 0) & (k_coordinates < axis_length)


@triton.jit
def load_skewed_axis_bias_grad(
    grad_axis_bias: TensorRef,
    coordinates: TensorRef,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    chunk_index: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns the gradient of q[i] · decomposed_rel[row]: [block_m, chunk row]."""
    ptrs, in_bounds = get_skewed_axis_bias_ptrs(
        grad_axis_bias, coordinates, shape, sequence, q_block, chunk_index
    )
    return tl.load(ptrs, mask=in_bounds, other=0.0).to(CONFIG.input_dtype)
