"""Sets scores[i, j] to -inf where query i does not attend to key j. scores: [block_m, block_n]."""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, TensorRef
from .block_info import Block
from .indexing import SequenceCoords, multiply_int64


@triton.jit
def _apply_span_mask(
    scores: tl.tensor, shape: KernelShape, q_block: Block, kv_block: Block, CONFIG: tl.constexpr
) -> tl.tensor:
    """Keeps the scores with -span_left <= j - i <= span_right."""
    diagonal_offset = kv_block.start - q_block.start
    crosses_left_boundary = diagonal_offset - CONFIG.block_m < -shape.span_left - 1
    crosses_right_boundary = diagonal_offset + CONFIG.block_n > shape.span_right + 1
    # Most tiles of a long sequence lie within the span, and skip the elementwise mask.
    if crosses_left_boundary | crosses_right_boundary:
        offsets = kv_block.positions[None, :] - q_block.positions[:, None]
        in_span = (offsets >= -shape.span_left) & (offsets <= shape.span_right)
        scores = tl.where(in_span, scores, -float("inf"))
    return scores


@triton.jit
def _apply_region_mask(
    scores: tl.tensor,
    window_indices: TensorRef,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    kv_block: Block,
) -> tl.tensor:
    """Keeps the scores whose query and key lie in the same region of a shifted window."""
    window_ptr = window_indices.ptr + multiply_int64(sequence.inner, window_indices.stride_inner)
    region_ids_ptr = window_ptr + window_indices.stride_d
    # The last position is in region 0 only if all positions are.
    if tl.load(region_ids_ptr + shape.seqlen_k - 1) != 0:
        i, j = q_block.positions, kv_block.positions
        q_region_ids = tl.load(region_ids_ptr + i, mask=i < shape.seqlen_q, other=0)
        k_region_ids = tl.load(region_ids_ptr + j, mask=j < shape.seqlen_k, other=0)
        scores = tl.where(q_region_ids[:, None] == k_region_ids[None, :], scores, -float("inf"))
    return scores


@triton.jit
def apply_mask(
    scores: tl.tensor,
    inputs: OperandRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    kv_block: Block,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Applies the span, the query and key masks, the end of the keys, and the window regions."""
    if CONFIG.is_local:
        scores = _apply_span_mask(scores, shape, q_block, kv_block, CONFIG)
    if inputs.query_mask is not None and q_block.has_invalid:
        scores = tl.where(q_block.is_valid[:, None], scores, -float("inf"))
    if kv_block.has_invalid:
        scores = tl.where(kv_block.is_valid[None, :], scores, -float("inf"))
    if inputs.window_indices is not None:
        scores = _apply_region_mask(
            scores, inputs.window_indices, shape, sequence, q_block, kv_block
        )
    return scores
