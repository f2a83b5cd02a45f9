"""The kernel that reduces the workspace of common/table_grads.py to the parameters' gradients."""

import triton
import triton.language as tl

from ..arguments import decode_unspecialized

PARAMETER_COUNT = tl.constexpr(5)  # `scale`, as a table of radius 0, and the four tables
_BLOCK_SIZE = tl.constexpr(128)


@triton.jit
def _sum_over_heads(
    ptrs: tl.tensor, mask: tl.tensor, head_count: tl.tensor, head_stride: tl.tensor
) -> tl.tensor:
    total = tl.load(ptrs, mask=mask, other=0.0)
    for head in range(1, head_count):
        total += tl.load(ptrs + head * head_stride, mask=mask, other=0.0)
    return total


@triton.jit
def _reduce_channel(
    dst_ptr: tl.tensor,
    dst_row_stride: tl.tensor,
    radius: tl.tensor,
    src_ptr: tl.tensor,
    head_count: tl.tensor,
    head_stride: tl.tensor,
    zero_offset_column: tl.tensor,
    offset_count: tl.tensor,
) -> None:
    """Writes one channel of a table. Its end rows also receive the offsets beyond the radius."""
    sum_below = tl.zeros((_BLOCK_SIZE,), src_ptr.dtype.element_ty)
    sum_above = tl.zeros((_BLOCK_SIZE,), src_ptr.dtype.element_ty)
    for start in range(0, offset_count, _BLOCK_SIZE):
        columns = start + tl.arange(0, _BLOCK_SIZE)
        sums = _sum_over_heads(src_ptr + columns, columns < offset_count, head_count, head_stride)
        sum_below += tl.where(columns - zero_offset_column < -radius, sums, 0.0)
        sum_above += tl.where(columns - zero_offset_column > radius, sums, 0.0)
    for start in range(0, 2 * radius + 1, _BLOCK_SIZE):
        rows = start + tl.arange(0, _BLOCK_SIZE)
        columns = rows - radius + zero_offset_column
        sums = _sum_over_heads(
            src_ptr + columns, (columns >= 0) & (columns < offset_count), head_count, head_stride
        )
        sums += tl.where(rows == 0, tl.sum(sum_below), 0.0)
        sums += tl.where(rows == 2 * radius, tl.sum(sum_above), 0.0)
        tl.store(dst_ptr + rows.to(tl.int64) * dst_row_stride, sums, mask=rows <= 2 * radius)


@triton.jit
def reduce_table_grads_kernel(
    workspace_ptr: tl.tensor,
    grads: tl.tuple,
    encoded_radii: tl.tuple,
    encoded_sizes: tl.tuple,
    CHANNEL_COUNTS: tl.constexpr,
) -> None:
    """Clamps the offsets of `workspace`, [head, channel, offset]. The grid is [head, channel].

    `grads`, the radii and `CHANNEL_COUNTS` have an entry for each parameter, whose channels are
    concatenated in the workspace. For a table that the heads share, head 0 sums all heads.
    """
    head_count, channel_count, zero_offset_column, offset_count = decode_unspecialized(
        encoded_sizes
    )
    radii = decode_unspecialized(encoded_radii)
    head, channel = tl.program_id(0) // channel_count, tl.program_id(0) % channel_count
    src_ptr = workspace_ptr + tl.program_id(0).to(tl.int64) * offset_count
    head_stride = channel_count.to(tl.int64) * offset_count
    for PARAMETER in tl.static_range(PARAMETER_COUNT):
        grad = grads[PARAMETER]
        if grad is not None:
            is_shared = tl.full((), 0, tl.int64) + grad.stride_head == 0
            is_own_channel = (channel >= 0) & (channel < CHANNEL_COUNTS[PARAMETER])
            if is_own_channel & ((head == 0) | ~is_shared):
                _reduce_channel(
                    grad.ptr + head.to(tl.int64) * grad.stride_head + channel * grad.stride_d,
                    grad.stride_position,
                    radii[PARAMETER],
                    src_ptr,
                    tl.where(is_shared, head_count, 1),
                    head_stride,
                    zero_offset_column,
                    offset_count,
                )
            channel -= CHANNEL_COUNTS[PARAMETER]
