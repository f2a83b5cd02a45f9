"""Loads and stores of tiles, directly on the caller's strided tensors.

`DIM` is the tensor's `HeadDim`, and `d_block_index` selects one block of its channels.
"""

import triton
import triton.language as tl

from ..arguments import KernelShape, TensorRef
from .block_info import Block
from .indexing import SequenceCoords, get_channels, get_sequence_offset, multiply_int64


@triton.jit
def get_token_ptrs(ref: TensorRef, sequence: SequenceCoords, block: Block) -> tl.tensor:
    """Returns pointers into a tensor with one channel: [block size]."""
    sequence_ptr = ref.ptr + get_sequence_offset(ref, sequence)
    return sequence_ptr + multiply_int64(block.token_indices, ref.stride_position)


@triton.jit
def _get_tile_ptrs(
    ref: TensorRef,
    sequence: SequenceCoords,
    block: Block,
    channels: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    row_offsets = get_sequence_offset(ref, sequence)
    row_offsets += multiply_int64(block.token_indices, ref.stride_position)
    if CONFIG.alignment > 1:
        row_offsets = tl.multiple_of(row_offsets, CONFIG.alignment)
    return ref.ptr + row_offsets[:, None] + multiply_int64(channels, ref.stride_d)[None, :]


@triton.jit
def load_tile(
    ref: TensorRef,
    sequence: SequenceCoords,
    block: Block,
    d_block_index: tl.tensor,
    DIM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns [block size, block_d] in input_dtype. Invalid rows are zero, whatever they hold."""
    channels = get_channels(d_block_index, DIM)
    mask = block.is_valid[:, None] & (channels < DIM.size)[None, :]
    ptrs = _get_tile_ptrs(ref, sequence, block, channels, CONFIG)
    return tl.load(ptrs, mask=mask, other=0.0).to(CONFIG.input_dtype)


@triton.jit
def store_tile(
    ref: TensorRef,
    tile: tl.tensor,
    sequence: SequenceCoords,
    block: Block,
    d_block_index: tl.tensor,
    DIM: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Stores [block size, block_d] to all tokens of the block, including the masked ones."""
    channels = get_channels(d_block_index, DIM)
    mask = block.is_token[:, None] & (channels < DIM.size)[None, :]
    ptrs = _get_tile_ptrs(ref, sequence, block, channels, CONFIG)
    tl.store(ptrs, tile.to(ref.ptr.dtype.element_ty), mask=mask)


@triton.jit
def load_bias_tile(
    bias: TensorRef,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    kv_block: Block,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns [block_m, block_n] of a bias whose rows are aligned and padded to 8 elements."""
    # The order matters: Triton drops the `multiple_of` hint if the last term folds to zero.
    row_offsets = (
        get_sequence_offset(bias, sequence)
        + multiply_int64(kv_block.start, bias.stride_d)
        + multiply_int64(q_block.positions, bias.stride_position)
    )
    columns = tl.arange(0, CONFIG.block_n)[None, :]
    in_bounds = q_block.in_bounds[:, None] & (
        CONFIG.is_even_mn | (columns < tl.cdiv(shape.seqlen_k - kv_block.start, 8) * 8)
    )
    ptrs = bias.ptr + tl.multiple_of(row_offsets, 8)[:, None] + columns
    return tl.load(ptrs, mask=in_bounds, other=0.0)
