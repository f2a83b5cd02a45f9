"""Blocks of queries or keys: their tokens, their validity, and which blocks attend to which."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, TensorRef
from .indexing import SequenceCoords, get_sequence_coords, get_sequence_offset, multiply_int64


class Block(NamedTuple):
    """Consecutive positions of a sequence. The vectors are [block_m] or [block_n]."""

    start: tl.tensor  # the first position
    positions: tl.tensor
    token_indices: tl.tensor  # in the tensors; equal to `positions` unless sequences are windows
    in_bounds: tl.tensor  # position < seqlen
    is_token: tl.tensor  # in bounds, and not the padding of a window
    is_valid: tl.tensor  # a token that the query or key mask keeps
    has_invalid: tl.tensor  # scalar; False guarantees that all positions are valid


class BlockRange(NamedTuple):
    """A half-open range of block indices."""

    start: tl.tensor
    stop: tl.tensor


@triton.jit
def _load_token_indices(
    window_indices: TensorRef, sequence: SequenceCoords, positions: tl.tensor, in_bounds: tl.tensor
) -> tl.tuple:
    """Returns `token_indices` and `is_token` of a `Block`."""
    if window_indices is None:
        return positions, in_bounds
    else:
        window_ptr = window_indices.ptr + multiply_int64(
            sequence.inner, window_indices.stride_inner
        )
        token_indices = tl.load(window_ptr + positions, mask=in_bounds, other=-1)
        return token_indices, token_indices >= 0


@triton.jit
def _load_valid_bits(
    mask: TensorRef,
    window_indices: TensorRef,
    sequence: SequenceCoords,
    start: tl.tensor,
    seqlen: tl.tensor,
    BIT_COUNT: tl.constexpr,
) -> tl.tensor:
    """Returns an int32 whose bit b is set if position `start + b` is valid."""
    bits = tl.arange(0, BIT_COUNT)
    token_indices, is_valid = _load_token_indices(
        window_indices, sequence, start + bits, start + bits < seqlen
    )
    sequence_ptr = mask.ptr + get_sequence_offset(mask, sequence)
    mask_ptrs = sequence_ptr + multiply_int64(token_indices, mask.stride_position)
    is_valid = tl.load(mask_ptrs, mask=is_valid, other=0) != 0
    return tl.sum(is_valid.to(tl.int32) << bits)


@triton.jit
def _get_block(
    mask: TensorRef,
    window_indices: TensorRef,
    sequence: SequenceCoords,
    block_index: tl.tensor,
    seqlen: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    IS_EVEN: tl.constexpr,
) -> Block:
    start, offsets = block_index * BLOCK_SIZE, tl.arange(0, BLOCK_SIZE)
    in_bounds = tl.full((BLOCK_SIZE,), 1, tl.int1) if IS_EVEN else start + offsets < seqlen
    token_indices, is_token = _load_token_indices(
        window_indices, sequence, start + offsets, in_bounds
    )
    if mask is None:
        is_valid = is_token
        has_invalid = ((start + BLOCK_SIZE > seqlen) & (not IS_EVEN)) | (window_indices is not None)
    else:
        # The mask is loaded once, into scalars. A vector would be loaded again for each layout.
        BIT_COUNT: tl.constexpr = 32 if BLOCK_SIZE > 32 else BLOCK_SIZE
        word = _load_valid_bits(mask, window_indices, sequence, start, seqlen, BIT_COUNT)
        has_invalid = word != (-1 if BIT_COUNT == 32 else (1 << BIT_COUNT) - 1)
        for word_start in tl.static_range(32, BLOCK_SIZE, 32):
            next_word = _load_valid_bits(
                mask, window_indices, sequence, start + word_start, seqlen, BIT_COUNT
            )
            word = tl.where(offsets < word_start, word, next_word)
            has_invalid = has_invalid | (next_word != -1)
        is_valid = (word >> (offsets & 7)) & (1 << (offsets & 24)) != 0  # bit offsets % 32
    return Block(
        start=start,
        positions=start + offsets,
        token_indices=token_indices,
        in_bounds=in_bounds,
        is_token=is_token,
        is_valid=is_valid,
        has_invalid=has_invalid,
    )


@triton.jit
def get_q_block(
    inputs: OperandRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    block_index: tl.tensor,
    CONFIG: tl.constexpr,
) -> Block:
    """Returns a block of block_m queries."""
    return _get_block(
        inputs.query_mask,
        inputs.window_indices,
        sequence,
        block_index,
        shape.seqlen_q,
        CONFIG.block_m,
        CONFIG.is_even_mn,
    )


@triton.jit
def get_kv_block(
    inputs: OperandRefs,
    shape: KernelShape,
    sequence: SequenceCoords,
    block_index: tl.tensor,
    CONFIG: tl.constexpr,
) -> Block:
    """Returns a block of block_n keys."""
    return _get_block(
        inputs.key_mask,
        inputs.window_indices,
        sequence,
        block_index,
        shape.seqlen_k,
        CONFIG.block_n,
        CONFIG.is_even_mn,
    )


@triton.jit
def locate_q_block(flat_index: tl.tensor, shape: KernelShape, CONFIG: tl.constexpr) -> tl.tuple:
    """Returns (sequence, q_block_index) of an index over the query blocks of all sequences."""
    q_block_count = tl.cdiv(shape.seqlen_q, CONFIG.block_m)
    return get_sequence_coords(flat_index // q_block_count, shape), flat_index % q_block_count


@triton.jit
def get_block_range(
    block_index: tl.tensor,
    span_left: tl.tensor,
    span_right: tl.tensor,
    other_seqlen: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    OTHER_BLOCK_SIZE: tl.constexpr,
) -> BlockRange:
    """Returns the blocks of the other side (keys for queries, and vice versa) within the span."""
    start = tl.maximum(block_index * BLOCK_SIZE - span_left, 0) // OTHER_BLOCK_SIZE
    stop_position = tl.minimum(block_index * BLOCK_SIZE + BLOCK_SIZE + span_right, other_seqlen)
    return BlockRange(start, tl.cdiv(stop_position, OTHER_BLOCK_SIZE))


@triton.jit
def get_kv_block_range(
    q_block_index: tl.tensor, shape: KernelShape, CONFIG: tl.constexpr
) -> BlockRange:
    """Returns the key blocks that a query block attends to."""
    return get_block_range(
        q_block_index,
        shape.span_left,
        shape.span_right,
        shape.seqlen_k,
        CONFIG.block_m,
        CONFIG.block_n,
    )


@triton.jit
def get_q_block_range(
    kv_block_index: tl.tensor, shape: KernelShape, CONFIG: tl.constexpr
) -> BlockRange:
    """Returns the query blocks that attend to a key block."""
    return get_block_range(
        kv_block_index,
        shape.span_right,
        shape.span_left,
        shape.seqlen_q,
        CONFIG.block_n,
        CONFIG.block_m,
    )


@triton.jit
def intersect_ranges(a: BlockRange, b: BlockRange) -> BlockRange:
    return BlockRange(tl.maximum(a.start, b.start), tl.minimum(a.stop, b.stop))
