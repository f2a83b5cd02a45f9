"""The problem that every backend solves: softmax attention over the sequences of a grid.

With query i, key j and the offset δ = j - i:

    s[i, j] = scale q[i]·k[j] + q[i]·rel_q[δ] + k[j]·rel_k[δ] + bias_table[δ] + bias[i, j]
              + Σ_a q[i]·decomposed_rel[a, coordinates[a, j] - coordinates[a, i]]
    out[i]  = Σ_j softmax(s)[i, j] (v[j] + rel_v[δ])

A sequence is identified by (batch, outer, inner, head), where outer and inner are the grid axes
that are not attended. Three index tensors, built in functional/_layout.py, turn windows and grids
of several axes into sequences:

- `window_indices`: the grid is flattened, and each sequence is a window. A position has a token
  index, or -1 for padding, and a region ID. A query attends only to keys of its own region. If a
  window has several regions, its last position has a nonzero ID.
- `table_row_offsets`: a sequence consists of rows of `padded_row_length` positions, a multiple of
  `ROW_ALIGNMENT`. A position's index is its row's offset plus its column, and `bias_table` is read
  at the key's index minus the query's, without clamping.
- `coordinates`: each position's coordinate on each axis, or -1 for a position without that term.

`Options.output_mode` selects the outputs:

- "default": `out`.
- "separate_rel_v": `out` is P·v, and `out_rel` is P·rel_v.
- "return_lse": `out`, and `lse`, each query's log Σ_j exp(s[i, j]), which is -inf without a key.
- "score_stats": no attention. v is not read, the scale is 1, and seqlen_q equals seqlen_k. For
  q·k and, if both tables are given, for q·rel_q and k·rel_k, `out` holds Σ (term - mean_shift) and
  Σ (term - mean_shift)² over all unmasked pairs. It is shaped like a token with 2 or 6 channels.

The functional layer has validated everything that reaches this module.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

MAX_SEQLEN = 2**29  # As span_left or span_right, it masks no key.
TABLES = ("rel_q", "rel_k", "rel_v", "bias_table")
MASKS = ("query_mask", "key_mask")
INDICES = ("window_indices", "table_row_offsets", "coordinates")
PER_TOKEN = ("q", "k", "v", *MASKS)
ROW_ALIGNMENT = 16
RNG_RANGE = 2**24  # Dropout draws an integer below this for each attention probability.
OutputMode = Literal["default", "separate_rel_v", "return_lse", "score_stats"]


class Operands(NamedTuple):
    """The input tensors of a call. Those before the masks are differentiable."""

    q: Tensor  # (batch, *grid, heads, head_dim_qk)
    k: Tensor  # like q, with seqlen_k on the attended axis
    v: Tensor  # like k, with head_dim_v channels
    scale: Tensor | None = None  # (heads,)
    rel_q: Tensor | None = None  # ([heads,] 2R + 1, head_dim_qk)
    rel_k: Tensor | None = None
    rel_v: Tensor | None = None  # ([heads,] 2R + 1, head_dim_v)
    bias_table: Tensor | None = None  # (heads, 2R + 1)
    bias: Tensor | None = None  # broadcasts to (batch, heads, seqlen_q, seqlen_k)
    decomposed_rel: Tensor | None = None  # (axes, 2R + 1, head_dim_qk)
    query_mask: Tensor | None = None  # (batch, *grid), True where valid
    key_mask: Tensor | None = None
    window_indices: Tensor | None = None  # int32 (token index and region ID, windows, seqlen)
    table_row_offsets: Tensor | None = None  # int32 (as query and as key, rows)
    coordinates: Tensor | None = None  # int32 (axes, seqlen)
    dropout_seeds: Tensor | None = None  # int32 (batch, outer, inner, heads); see dropout.py
    mean_shift: Tensor | None = None  # (heads, terms), in the accumulator dtype


class AttentionOutputs(NamedTuple):
    out: Tensor
    out_rel: Tensor | None = None  # in "separate_rel_v" mode
    lse: Tensor | None = None  # (batch, *grid, heads, 1), in "return_lse" mode


DIFFERENTIABLE = Operands._fields[: Operands._fields.index(MASKS[0])]
POSITION_PARAMETERS = DIFFERENTIABLE[3:]


class Options(NamedTuple):
    axis: int  # the attended grid axis; not negative
    uniform_scale: float  # applies if there is no `scale` tensor
    # Query i attends to keys i - span_left to i + span_right. A limit requires equal lengths.
    span_left: int = MAX_SEQLEN
    span_right: int = MAX_SEQLEN
    dropout_threshold: int = 0  # the dropout probability times RNG_RANGE
    output_mode: OutputMode = "default"
    function: str = ""  # the public function or layer, for `record_calls`


class ProblemShape(NamedTuple):
    batch_size: int
    outer_size: int  # This and inner_size are 1 if the grid lacks that axis.
    inner_size: int  # the window count, with `window_indices`
    head_count: int
    seqlen_q: int
    seqlen_k: int
    head_dim_qk: int
    head_dim_v: int
    span_left: int  # at most seqlen_q - 1
    span_right: int  # at most seqlen_k - 1
    padded_row_length: int  # 0 without `table_row_offsets`
    axis_count: int  # This and max_axis_length, R + 1, are 0 without `decomposed_rel`.
    max_axis_length: int


def get_operands(tensors: Mapping[str, Tensor]) -> Operands:
    return Operands._make(map(tensors.get, Operands._fields))


def get_problem_shape(inputs: Operands, options: Options) -> ProblemShape:
    batch_size, *grid, head_count, head_dim_qk = inputs.q.shape
    seqlen_q, seqlen_k = grid[options.axis], inputs.k.shape[1 + options.axis]
    outer_size, inner_size = (1, 1, *grid[: options.axis], *grid[options.axis + 1 :])[-2:]
    if inputs.window_indices is not None:
        _, inner_size, seqlen_q = inputs.window_indices.shape
        seqlen_k = seqlen_q
    row_offsets, decomposed_rel = inputs.table_row_offsets, inputs.decomposed_rel
    return ProblemShape(
        batch_size=batch_size,
        outer_size=outer_size,
        inner_size=inner_size,
        head_count=head_count,
        seqlen_q=seqlen_q,
        seqlen_k=seqlen_k,
        head_dim_qk=head_dim_qk,
        head_dim_v=inputs.v.shape[-1],
        span_left=min(options.span_left, seqlen_q - 1),
        span_right=min(options.span_right, seqlen_k - 1),
        padded_row_length=0 if row_offsets is None else seqlen_k // row_offsets.shape[1],
        axis_count=0 if decomposed_rel is None else len(decomposed_rel),
        max_axis_length=0 if decomposed_rel is None else decomposed_rel.shape[1] // 2 + 1,
    )


def get_sequence_strides(name: str, tensor: Tensor, axis: int) -> Sequence[int]:
    """Returns the strides over (batch, outer, inner, head, position, channel); 0 broadcasts.

    `name` is that of an operand or an output, or of its gradient. The position of a table is its
    row, and the head of `decomposed_rel` is its axis. The position of `bias` is the query, and its
    channel is the key. The channel of an index tensor is its first dimension.
    """
    name = name.removeprefix("grad_")
    strides = [
        stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    if name == "dropout_seeds":
        return *strides, 0, 0
    if name in INDICES:
        return 0, 0, strides[1] if name == "window_indices" else 0, 0, 1, strides[0]
    if name in (*PER_TOKEN, *AttentionOutputs._fields):
        batch, *grid, head, channel = (*strides, 0, 0) if name in MASKS else strides
        position = grid.pop(axis)
        outer, inner = (0, 0, *grid)[-2:]
        return batch, outer, inner, head, position, channel
    if name in ("scale", "bias_table", "mean_shift"):
        strides = [*strides, 0, 0][:3]
    batch, head, position, channel = (0, 0, 0, 0, *strides)[-4:]
    return batch, 0, 0, head, position, channel


def map_tokens(inputs: Operands, function: Callable[[Tensor], Tensor]) -> Operands:
    """Applies `function` to each operand that has an entry per token."""
    tensors: list[Any] = [
        function(tensor) if tensor is not None and name in PER_TOKEN else tensor
        for name, tensor in zip(inputs._fields, inputs, strict=True)
    ]
    return Operands(*tensors)


def get_table_radius(name: str, table: Tensor | None) -> int:
    return 0 if table is None else table.shape[-1 if name == "bias_table" else -2] // 2


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of the softmax and of all accumulators."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def allocate_outputs(inputs: Operands, output_mode: OutputMode) -> AttentionOutputs:
    q = inputs.q
    if inputs.mean_shift is not None:
        head_count, term_count = inputs.mean_shift.shape
        return AttentionOutputs(
            inputs.mean_shift.new_empty(*[1] * (q.ndim - 2), head_count, 2 * term_count)
        )
    out = _allocate_out(inputs)
    if output_mode == "return_lse":
        return AttentionOutputs(
            out, lse=q.new_empty(*q.shape[:-1], 1, dtype=get_accumulator_dtype(q.dtype))
        )
    return AttentionOutputs(out, _allocate_out(inputs) if output_mode == "separate_rel_v" else None)


def _allocate_out(inputs: Operands) -> Tensor:
    """Preserves the memory format of v, so that an NCHW input gives an NCHW output."""
    if inputs.q.shape == inputs.k.shape:
        return torch.empty_like(inputs.v)
    return inputs.v.new_empty((*inputs.q.shape[:-1], inputs.v.shape[-1]))


def allocate_gradient(inputs: Operands, name: str) -> Tensor:
    """The gradient of a position parameter is contiguous and has the accumulator dtype."""
    operand = getattr(inputs, name)
    if name in POSITION_PARAMETERS:
        return operand.new_empty(operand.shape, dtype=get_accumulator_dtype(inputs.q.dtype))
    return torch.empty_like(operand)
