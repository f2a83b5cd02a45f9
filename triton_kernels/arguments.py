"""The structures that the host passes to the kernels."""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl


class TensorRef(NamedTuple):
    """A tensor and its strides, in the order of `get_sequence_strides`."""

    ptr: Any
    stride_batch: int = 0
    stride_outer: int = 0
    stride_inner: int = 0
    stride_head: int = 0
    stride_position: int = 0
    stride_d: int = 0


# An absent tensor is None, which is a compile-time constant: `if ref is not None` costs nothing.
type OptionalRef = TensorRef | Any


class OperandRefs(NamedTuple):
    """The `Operands` of a call, or their gradients."""

    q: OptionalRef = None
    k: OptionalRef = None
    v: OptionalRef = None
    scale: OptionalRef = None
    rel_q: OptionalRef = None
    rel_k: OptionalRef = None
    rel_v: OptionalRef = None
    bias_table: OptionalRef = None
    bias: OptionalRef = None
    decomposed_rel: OptionalRef = None
    query_mask: OptionalRef = None
    key_mask: OptionalRef = None
    window_indices: OptionalRef = None
    table_row_offsets: OptionalRef = None
    coordinates: OptionalRef = None
    dropout_seeds: OptionalRef = None
    mean_shift: OptionalRef = None
    axis_bias: OptionalRef = None  # Both are derived from decomposed_rel; see common/axis_bias.py.
    key_one_hot: OptionalRef = None
    # A tuple of tuples must end in None, or Triton 3.6 forgets which of the last strides are 1.
    terminator: None = None


class BackwardRefs(NamedTuple):
    """What a backward kernel reads besides the operands."""

    out: TensorRef
    grad_out: TensorRef
    out_rel: OptionalRef
    grad_out_rel: OptionalRef
    grad_lse: OptionalRef
    softmax_stats_ptr: Any
    row_stats_ptr: Any = None  # See common/softmax.py. None if the keys fit in one block.
    terminator: None = None  # as in `OperandRefs`


class KernelShape(NamedTuple):
    """The run-time integers of a call. Those that `ProblemShape` has are defined there."""

    batch_size: int
    outer_size: int
    inner_size: int
    head_count: int
    seqlen_q: int
    seqlen_k: int
    span_left: int
    span_right: int
    padded_row_length: int
    max_axis_length: int
    dropout_threshold: int
    rel_q_radius: int
    rel_k_radius: int
    rel_v_radius: int
    bias_table_radius: int


class TileSchedule(NamedTuple):
    """How the persistent backward programs divide the work; see common/tile_schedule.py."""

    batch_group_count: int  # 1, or batch_size if each program stays within one batch element
    head_group_count: int  # 1, or head_count if each program stays within one head
    sequence_split_count: int  # programs that interleave over the sequences of a group
    kv_split_count: int  # programs that divide the key blocks of a sequence
    q_split_count: int  # programs that divide its query blocks
    zero_offset_column: int  # the column of offset j - i = 0 in the table-gradient workspace
    offset_count: int  # the columns of that workspace


class HeadDim(NamedTuple):
    """A channel dimension and its tile size."""

    size: int
    block_d: int  # a power of two, at least 16


class KernelConfig(NamedTuple):
    """The compile-time constants of a kernel, which receives them as `CONFIG`."""

    block_m: int  # queries in a tile
    block_n: int  # keys in a tile; equal to block_m if the call has a table
    is_single_tile: bool  # seqlen_q <= block_m and seqlen_k <= block_n
    is_single_kv_block: bool  # seqlen_k <= block_n
    is_even_mn: bool  # block_m divides seqlen_q, and block_n divides seqlen_k
    is_local: bool  # span_left or span_right masks a key
    qk_dim: HeadDim
    v_dim: HeadDim
    d_block_count: int
    alignment: int  # a divisor, in elements, of the offset of every token's first channel
    input_dtype: tl.dtype  # of the matmul operands
    acc_dtype: tl.dtype
    dot_precision: str
    output_mode: str  # as in `Options`
    prescale_log2e: bool  # the scores include the factor log2(e)
    row_stat_count: int  # 2 or 4; see common/softmax.py
    axis_count: int
    axis_bias_dim: HeadDim
    axis_bias_block_count: int
    disable_licm: bool  # as in `TileConfig`
    transpose_scores: bool  # as in `TileConfig`
    scalar_dim: HeadDim = HeadDim(size=1, block_d=16)  # of bias_table


class _ConstexprFields:
    def __init__(self, fields: KernelConfig | HeadDim) -> None:
        self.fields = fields
        for name, value in fields._asdict().items():
            is_nested = type(value) is HeadDim
            setattr(self, name, tl.constexpr(wrap_constexpr(value) if is_nested else value))

    def __repr__(self) -> str:  # This is part of Triton's cache key.
        return repr(self.fields)


@cache
def wrap_constexpr(fields: KernelConfig | HeadDim) -> Any:
    """Returns `fields` as a kernel argument. Triton 3.6 needs each field marked as constexpr."""
    return fields if triton.knobs.runtime.interpret else _ConstexprFields(fields)


def encode_unspecialized(values: tuple[int, ...]) -> tuple[int, ...]:
    """Maps non-negative integers to odd, negative ones, on which Triton does not specialize.

    Triton compiles another kernel for an integer that is 1 or a multiple of 16, and
    `do_not_specialize` does not apply to the elements of a tuple (Triton 3.6 to 3.9).
    """
    return tuple(~(2 * value) for value in values)


@triton.jit
def decode_unspecialized(encoded_values: tl.tuple) -> tl.tuple:
    """Inverts `encode_unspecialized`."""
    return [(-1 - value) >> 1 for value in encoded_values]
