"""The transposing copy between a caller's tensor and its channels-last staging buffer."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.indexing import multiply_int64

TILE_SIZE = tl.constexpr(64)


class TokenTensorRef(NamedTuple):
    """A tensor of shape [batch, token, head, channel] and its strides."""

    ptr: Any
    stride_batch: int
    stride_token: int
    stride_head: int | None  # None if it is head_dim * stride_d
    stride_d: int
    terminator: None = None  # as in `OperandRefs`


@triton.jit
def _get_tile_ptrs(
    ref: TokenTensorRef,
    batch: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    if ref.stride_head is None:
        channel_offsets = multiply_int64(channels, ref.stride_d)
    else:
        head_offsets = multiply_int64(channels // HEAD_DIM, ref.stride_head)
        channel_offsets = head_offsets + multiply_int64(channels % HEAD_DIM, ref.stride_d)
    batch_ptr = ref.ptr + multiply_int64(batch, ref.stride_batch)
    return batch_ptr + multiply_int64(tokens, ref.stride_token) + channel_offsets


@triton.jit
def copy_tokens_kernel(
    src: TokenTensorRef,
    dst: TokenTensorRef,
    token_count: tl.tensor,
    CHANNEL_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """Copies one tile. The grid is [batch, token block, block of the channels of all heads]."""
    CHANNEL_BLOCK_COUNT: tl.constexpr = (CHANNEL_COUNT + TILE_SIZE - 1) // TILE_SIZE
    flat_index = tl.program_id(0) // CHANNEL_BLOCK_COUNT
    token_block_count = tl.cdiv(token_count, TILE_SIZE)
    tokens = flat_index % token_block_count * TILE_SIZE + tl.arange(0, TILE_SIZE)[:, None]
    channel_block_index = tl.program_id(0) % CHANNEL_BLOCK_COUNT
    channels = channel_block_index * TILE_SIZE + tl.arange(0, TILE_SIZE)[None, :]
    in_bounds = (tokens < token_count) & (channels < CHANNEL_COUNT)
    batch = flat_index // token_block_count
    tile = tl.load(_get_tile_ptrs(src, batch, tokens, channels, HEAD_DIM), mask=in_bounds)
    tl.store(_get_tile_ptrs(dst, batch, tokens, channels, HEAD_DIM), tile, mask=in_bounds)
