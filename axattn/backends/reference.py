"""The definition of the problem, in plain PyTorch: any device, differentiable to any order.

Large calls run in blocks that the backward pass recomputes, so that memory stays bounded.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .. import _compat
from .._core.checks import get_autocast_dtype, is_exporting
from .._core.dropout import apply_dropout
from .._core.problem import (
    MASKS,
    PER_TOKEN,
    TABLES,
    AttentionOutputs,
    Operands,
    Options,
    get_accumulator_dtype,
    get_problem_shape,
    map_tokens,
)

MAX_BLOCK_ELEMENTS = 2**22  # for a block's scores, and for a table that is expanded per score
_LOCAL_BLOCK_M = 128  # the queries of a block if the call has a span


class _Range(NamedTuple):
    """Unlike a `range`, it can hold the symbolic sizes of an export."""

    start: int
    stop: int


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.upcasts = True


_state = _ThreadState()


@contextmanager
def disable_upcast() -> Iterator[None]:
    """Makes this thread's reference calls compute in the input dtype, as plain PyTorch would."""
    outer_upcasts, _state.upcasts = _state.upcasts, False
    try:
        yield
    finally:
        _state.upcasts = outer_upcasts


def compute_attention(inputs: Operands, options: Options) -> AttentionOutputs:
    """Computes in float32 or better."""
    packed, dtype = _compute_packed_outputs(inputs, options), inputs.q.dtype
    if options.output_mode == "score_stats":
        return AttentionOutputs(packed.sum(list(range(packed.ndim - 2)), keepdim=True))
    if options.output_mode == "return_lse":
        return AttentionOutputs(packed[..., :-1].to(dtype), lse=packed[..., -1:])
    if options.output_mode == "separate_rel_v":
        return AttentionOutputs(*packed.to(dtype).chunk(2, -1))
    return AttentionOutputs(packed.to(dtype))


def _compute_packed_outputs(inputs: Operands, options: Options) -> Tensor:
    """Returns all outputs of each query, concatenated along the channels."""
    if inputs.window_indices is not None:
        return _compute_in_windows(inputs, inputs.window_indices.long(), options)
    q = inputs.q
    if inputs.table_row_offsets is not None:  # Expand them to one index per position.
        columns = torch.arange(
            get_problem_shape(inputs, options).padded_row_length, device=q.device
        )
        inputs = inputs._replace(
            table_row_offsets=(inputs.table_row_offsets[..., None] + columns).flatten(1)
        )
    sequences = _to_sequences(
        inputs, options, get_accumulator_dtype(q.dtype) if _state.upcasts else q.dtype
    )
    if is_exporting():
        query_range, key_range = _Range(0, sequences.q.shape[3]), _Range(0, sequences.k.shape[3])
        out = _compute_block(sequences, options, query_range, key_range)
    elif q.numel() == 0 or inputs.k.numel() == 0:
        out = _create_differentiable_zeros(sequences, options)
    else:
        with (
            torch.autocast(q.device.type, enabled=False) if get_autocast_dtype(q) else nullcontext()
        ):
            out = _compute_in_blocks(sequences, options)
    leading_shape = q.movedim(1 + options.axis, -2).shape[:-1]
    return out.reshape(*leading_shape, out.shape[-1]).movedim(-2, 1 + options.axis)


def _compute_in_windows(inputs: Operands, window_indices: Tensor, options: Options) -> Tensor:
    """Gathers each window into a sequence. A mask entry that is True becomes 1 + its region ID."""
    token_indices, region_ids = window_indices
    gather_indices, token_count = token_indices.clamp(min=0), inputs.q.shape[1]
    inputs = map_tokens(inputs, lambda t: t[:, gather_indices])
    labels = ((token_indices >= 0) * (1 + region_ids))[None]
    query_mask, key_mask = (
        labels if mask is None else mask * labels for mask in (inputs.query_mask, inputs.key_mask)
    )
    inputs = inputs._replace(query_mask=query_mask, key_mask=key_mask, window_indices=None)
    out = _compute_packed_outputs(inputs, options._replace(axis=1))
    return out.flatten(1, 2)[:, token_indices.flatten().argsort()[-token_count:]]


def _to_sequences(inputs: Operands, options: Options, dtype: torch.dtype) -> Operands:
    """Reshapes each operand to (batch, sequence, head, position, channel), or size 1 there."""

    def convert(name: str, t: Tensor) -> Tensor:
        if name in MASKS:
            t = t[..., None, None]
        elif name in ("scale", "bias_table", "mean_shift"):
            t = t.reshape(1, 1, t.shape[0], math.prod(t.shape[1:]), 1)
        elif name in ("table_row_offsets", "coordinates"):
            t = t.T.long()
        elif name == "dropout_seeds":
            t = t.flatten(1, 2)[..., None, None]
        elif name == "decomposed_rel":
            t = t[None, None, None]
        if name in PER_TOKEN:
            t = t.movedim(1 + options.axis, -2)
            t = t.reshape(t.shape[0], math.prod(t.shape[1:-3]), *t.shape[-3:])
        elif name == "bias":
            t = t[(None,) * (4 - t.ndim)].unsqueeze(1)
        t = t[(None,) * (5 - t.ndim)]
        return t.to(dtype) if t.is_floating_point() else t

    return inputs._replace(
        **{name: convert(name, t) for name, t in inputs._asdict().items() if t is not None}
    )


def _create_differentiable_zeros(inputs: Operands, options: Options) -> Tensor:
    """Returns the packed outputs of an empty problem, connected to every operand for autograd."""
    zero = sum(t.flatten()[:0].sum() for t in inputs if t is not None and t.is_floating_point())
    head_dim_v = inputs.v.shape[-1]
    channel_counts = {
        "default": head_dim_v,
        "separate_rel_v": 2 * head_dim_v,
        "return_lse": head_dim_v + 1,
        "score_stats": 0 if inputs.mean_shift is None else 2 * inputs.mean_shift.shape[3],
    }
    return inputs.v.new_zeros((*inputs.q.shape[:-1], channel_counts[options.output_mode])) + zero


def _compute_in_blocks(inputs: Operands, options: Options, recompute: bool = False) -> Tensor:
    seqlen_q, seqlen_k = inputs.q.shape[3], inputs.k.shape[3]
    span = min(options.span_left, seqlen_q - 1) + min(options.span_right, seqlen_k - 1) + 1
    block_m = min(seqlen_q, _LOCAL_BLOCK_M if span < seqlen_k else seqlen_q)
    block_n = min(seqlen_k, block_m + span)
    tables = [t for name in TABLES if (t := getattr(inputs, name)) is not None]
    elements_per_score = max([1, *(t.shape[2] * t.shape[4] for t in tables)])
    block_m = max(1, min(block_m, MAX_BLOCK_ELEMENTS // (block_n * elements_per_score)))

    block_count = -(-math.prod(inputs.q.shape[:3]) * block_m * block_n // MAX_BLOCK_ELEMENTS)
    for dim in range(3):
        if block_count > 1 and inputs.q.shape[dim] > 1:
            chunks = _split_operands(inputs, min(block_count, inputs.q.shape[dim]), dim)
            return torch.cat([_compute_in_blocks(chunk, options, True) for chunk in chunks], dim)

    # torch.func's transforms forbid the hooks that checkpointing needs.
    recompute = (recompute or block_m < seqlen_q) and not _compat.is_functorch_transform_active()
    outputs = []
    for start in range(0, seqlen_q, block_m):
        stop = min(start + block_m, seqlen_q)
        key_range = _Range(
            max(0, start - options.span_left), min(seqlen_k, stop + options.span_right)
        )
        arguments = inputs, options, _Range(start, stop), key_range
        if recompute and torch.is_grad_enabled():
            outputs.append(
                checkpoint(
                    _compute_block, *arguments, use_reentrant=False, preserve_rng_state=False
                )
            )
        else:
            outputs.append(_compute_block(*arguments))
    return torch.cat(outputs, 3)


def _split_operands(inputs: Operands, count: int, dim: int) -> list[Operands]:
    chunks_by_operand: list[Any] = [
        [t] * count if t is None or t.shape[dim] == 1 else t.tensor_split(count, dim)
        for t in inputs
    ]
    return [Operands(*chunk) for chunk in zip(*chunks_by_operand, strict=True)]


def _compute_block(
    inputs: Operands, options: Options, query_range: _Range, key_range: _Range
) -> Tensor:
    """Returns the packed outputs of `query_range`, whose unmasked keys all lie in `key_range`."""
    q, k, v = (
        _narrow(inputs.q, query_range),
        _narrow(inputs.k, key_range),
        _narrow(inputs.v, key_range),
    )
    query_indices, key_indices = (
        torch.arange(r.start, r.stop, device=q.device) for r in (query_range, key_range)
    )
    offsets = key_indices - query_indices[:, None]
    is_attended = (-options.span_left <= offsets) & (offsets <= options.span_right)
    if inputs.query_mask is not None:
        query_labels = _narrow(inputs.query_mask, query_range)
        is_valid_query = query_labels.bool()
        q, is_attended = q.where(is_valid_query, 0), is_attended & is_valid_query
    if inputs.key_mask is not None:
        key_labels = _narrow(inputs.key_mask, key_range)
        is_valid_key = key_labels.bool()
        k, v, is_attended = (
            k.where(is_valid_key, 0),
            v.where(is_valid_key, 0),
            is_attended & is_valid_key.mT,
        )
    if inputs.query_mask is not None and inputs.key_mask is not None:
        is_attended = is_attended & (query_labels == key_labels.mT)

    def expand_table(table: Tensor) -> Tensor:
        return _expand_table_per_score(table, query_range, key_range)

    terms = [(q * (options.uniform_scale if inputs.scale is None else inputs.scale)) @ k.mT]
    if inputs.rel_q is not None:
        terms.append(torch.einsum("bnhic,hijc->bnhij", q, expand_table(inputs.rel_q)))
    if inputs.rel_k is not None:
        terms.append(torch.einsum("bnhjc,hijc->bnhij", k, expand_table(inputs.rel_k)))
    if inputs.mean_shift is not None:
        deviations = torch.stack(terms, -1) - inputs.mean_shift.mT[..., None, :]
        deviations = deviations.where(is_attended[..., None], 0)
        return torch.stack([deviations.sum(-2), deviations.square().sum(-2)], -1).flatten(-2)

    scores = _add_biases(sum(terms[1:], terms[0]), q, inputs, query_range, key_range)
    scores = scores.where(is_attended, -math.inf)
    has_no_key = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(has_no_key, 0)
    p = scores.softmax(-1).where(is_attended & ~has_no_key, 0)
    if inputs.dropout_seeds is not None:
        p = apply_dropout(
            p, inputs.dropout_seeds, query_indices, key_indices, options.dropout_threshold
        )

    out = p @ v
    if inputs.rel_v is not None:
        out_rel = torch.einsum("bnhij,hijc->bnhic", p, expand_table(inputs.rel_v))
        out = (
            torch.cat([out, out_rel], -1)
            if options.output_mode == "separate_rel_v"
            else out + out_rel
        )
    out = out if inputs.query_mask is None else out.where(is_valid_query, 0)
    if options.output_mode == "return_lse":
        return torch.cat(
            [out, scores.logsumexp(-1, keepdim=True).masked_fill(has_no_key, -math.inf)], -1
        )
    return out


def _add_biases(
    scores: Tensor, q: Tensor, inputs: Operands, query_range: _Range, key_range: _Range
) -> Tensor:
    if inputs.bias_table is not None and inputs.table_row_offsets is not None:
        key_offsets = _narrow(inputs.table_row_offsets, key_range)[0, 0, 0, :, 1]
        query_offsets = _narrow(inputs.table_row_offsets, query_range)[0, 0, 0, :, :1]
        table = inputs.bias_table[0, 0, :, :, 0]
        scores = scores + F.embedding(
            key_offsets - query_offsets + table.shape[1] // 2, table.T
        ).movedim(-1, 0)
    elif inputs.bias_table is not None:
        scores = scores + _expand_table_per_score(
            inputs.bias_table, query_range, key_range
        ).squeeze(-1)
    if inputs.bias is not None:
        scores = scores + _narrow(_narrow(inputs.bias, query_range), key_range, dim=4)
    if inputs.decomposed_rel is not None and inputs.coordinates is not None:
        coordinates = (_narrow(inputs.coordinates, r)[0, 0, 0].T for r in (query_range, key_range))
        scores = scores + _compute_decomposed_bias(q, inputs.decomposed_rel[0, 0, 0], *coordinates)
    return scores


def _compute_decomposed_bias(
    q: Tensor, tables: Tensor, query_coordinates: Tensor, key_coordinates: Tensor
) -> Tensor:
    """Returns Σ_a q[i]·tables[a, key_coordinates[a, j] - query_coordinates[a, i]].

    It computes one value per query and key coordinate, and selects from those by a one-hot matmul.
    """
    axis_length = tables.shape[1] // 2 + 1
    coordinates, total = torch.arange(axis_length, device=q.device), q.new_zeros(())
    for table, query_coordinate, key_coordinate in zip(
        tables, query_coordinates, key_coordinates, strict=True
    ):
        rows = F.embedding(
            axis_length - 1 + coordinates - query_coordinate.clamp(min=0)[:, None], table
        )
        axis_bias = torch.einsum("bnhic,ixc->bnhix", q, rows).where(
            query_coordinate[:, None] >= 0, 0
        )
        total = total + axis_bias @ (key_coordinate == coordinates[:, None]).to(q.dtype)
    return total


def _narrow(t: Tensor, positions: _Range, dim: int = 3) -> Tensor:
    if is_exporting() or t.shape[dim] == 1:
        return t
    return t.narrow(dim, positions.start, positions.stop - positions.start)


def _expand_table_per_score(table: Tensor, query_range: _Range, key_range: _Range) -> Tensor:
    """Returns table[clamp(j - i)] as (heads, queries, keys, channels).

    It uses slices and `unfold`, because the gradient of indexing is not deterministic.
    """
    table = table[0, 0]
    radius = table.shape[1] // 2
    if is_exporting():
        query_indices, key_indices = (
            torch.arange(*r, device=table.device) for r in (query_range, key_range)
        )
        return table[:, (key_indices - query_indices[:, None]).clamp(-radius, radius) + radius]
    min_offset, max_offset = (
        key_range.start - (query_range.stop - 1),
        key_range.stop - 1 - query_range.start,
    )
    padding = max(0, -min_offset - radius, max_offset - radius)
    first_rows, last_rows = (table[:, row, None].expand(-1, padding, -1) for row in (0, -1))
    padded_table = torch.cat([first_rows, table, last_rows], 1)
    rows = padded_table.narrow(1, radius + padding + min_offset, max_offset - min_offset + 1)
    return rows.unfold(1, key_range.stop - key_range.start, 1).flip(1).mT
