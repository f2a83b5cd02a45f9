"""Sums dq over key blocks in `dq_accum`, a buffer of which each fused program has its own slice."""

import triton
import triton.language as tl

from ..arguments import KernelShape, TensorRef
from .block_info import Block, get_kv_block_range, intersect_ranges
from .indexing import SequenceCoords, multiply_int64, to_scalar_mask
from .load_store import store_tile
from .tile_schedule import Program


@triton.jit
def _accumulate_in_memory(
    tile: tl.tensor, accum_ptr: tl.tensor, has_previous: tl.tensor, has_next: tl.tensor
) -> tl.tensor:
    """Returns `tile` plus the stored sum of the previous tiles, and stores that for the next one.

    The sum is stored in the order of the threads' registers, which needs no layout conversion.
    """
    M: tl.constexpr = tile.shape[0] // 16  # The tile has M x N fragments of 16 x 8.
    N: tl.constexpr = tile.shape[1] // 8
    flat = tile.reshape(M, 2, 8, N, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(tile.numel)
    ptrs = accum_ptr + tl.arange(0, tile.numel)
    flat += tl.load(ptrs, mask=to_scalar_mask(has_previous), other=0.0)
    tl.store(ptrs, flat, mask=to_scalar_mask(has_next))
    return flat.reshape(N, M, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(tile.shape)


@triton.jit
def accumulate_dq(
    dq: tl.tensor,
    grad_q: TensorRef,
    dq_accum_ptr: tl.tensor,
    shape: KernelShape,
    program: Program,
    sequence: SequenceCoords,
    q_block: Block,
    q_block_index: tl.tensor,
    kv_block_index: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Adds one tile's dq, and stores the sum to `grad_q` at the query block's last key block."""
    start, stop = intersect_ranges(
        get_kv_block_range(q_block_index, shape, CONFIG), program.kv_blocks
    )
    if not CONFIG.is_single_kv_block:
        tile_ptr = dq_accum_ptr + multiply_int64(
            q_block_index - program.q_blocks.start, CONFIG.block_m * CONFIG.qk_dim.block_d
        )
        dq = _accumulate_in_memory(dq, tile_ptr, kv_block_index > start, kv_block_index < stop - 1)
    if CONFIG.is_single_kv_block or kv_block_index == stop - 1:
        dq = tl.where(q_block.is_valid[:, None], dq, 0.0)
        store_tile(grad_q, dq, sequence, q_block, program.d_block_index, CONFIG.qk_dim, CONFIG)
