"""Index arithmetic: from a program to its sequence, and from a sequence to element offsets."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import KernelShape, TensorRef


class SequenceCoords(NamedTuple):
    """The indices that identify one sequence."""

    batch: tl.tensor
    outer: tl.tensor
    inner: tl.tensor
    head: tl.tensor


@triton.jit
def _zero_extend(value: tl.tensor) -> tl.tensor:
    tensor = value  # A stride of 1 arrives as a constexpr, which the assignment makes a tensor.
    return (tensor if tensor.dtype.primitive_bitwidth == 64 else tensor.to(tl.uint32)).to(tl.int64)


@triton.jit
def multiply_int64(index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Multiplies non-negative integers. With zero extension that is one instruction, not four."""
    return _zero_extend(index) * _zero_extend(stride)


@triton.jit
def to_scalar_mask(condition: tl.tensor) -> tl.tensor:
    """Makes a scalar comparison usable as a mask. The interpreter would broadcast it as int."""
    return tl.where(condition, True, False)


@triton.jit
def unravel_index(
    index: tl.tensor, size_1: tl.tensor, size_2: tl.tensor, size_3: tl.tensor
) -> tl.tuple:
    """Returns the coordinates of `index` in a row-major array [any, size_1, size_2, size_3]."""
    # Unsigned division takes fewer instructions.
    index, size_3 = tl.cast(index, tl.uint32), tl.cast(size_3, tl.uint32)
    size_2, size_1 = tl.cast(size_2, tl.uint32), tl.cast(size_1, tl.uint32)
    quotient_3 = index // size_3
    quotient_2 = quotient_3 // size_2
    return (
        (quotient_2 // size_1).to(tl.int32),
        (quotient_2 % size_1).to(tl.int32),
        (quotient_3 % size_2).to(tl.int32),
        (index % size_3).to(tl.int32),
    )


@triton.jit
def get_sequence_coords(sequence_index: tl.tensor, shape: KernelShape) -> SequenceCoords:
    """Unravels an index. Heads vary fastest, so that adjacent programs share memory sectors."""
    return SequenceCoords(
        *unravel_index(sequence_index, shape.outer_size, shape.inner_size, shape.head_count)
    )


@triton.jit
def get_sequence_index(sequence: SequenceCoords, shape: KernelShape) -> tl.tensor:
    """Inverts `get_sequence_coords`."""
    outer_index = sequence.batch * shape.outer_size + sequence.outer
    return (outer_index * shape.inner_size + sequence.inner) * shape.head_count + sequence.head


@triton.jit
def get_sequence_offset(ref: TensorRef, sequence: SequenceCoords) -> tl.tensor:
    """Returns the offset of the sequence's first element from `ref.ptr`."""
    return (
        multiply_int64(sequence.batch, ref.stride_batch)
        + multiply_int64(sequence.outer, ref.stride_outer)
        + multiply_int64(sequence.inner, ref.stride_inner)
        + multiply_int64(sequence.head, ref.stride_head)
    )


@triton.jit
def get_channels(d_block_index: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Returns the channel indices of one block of the `HeadDim` DIM: [block_d]."""
    return d_block_index * DIM.block_d + tl.arange(0, DIM.block_d)
