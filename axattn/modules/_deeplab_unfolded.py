"""Computes an Axial-DeepLab layer that has a child that cannot be folded.

Each child is called with the shape that the upstream layer gives it: `(N, channels, L)`, or
`(N, terms * heads, L, L)` for `bn_similarity`, with N sequences of length L. The scores are
materialized only if `bn_similarity` itself cannot be folded.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._core import checks
from .._core.problem import Operands, Options
from .._ops import run_attention
from . import _batch_norm as bn
from ._deeplab_terms import fold_score_norm, get_tables, split_qkv


def compute_unfolded_attention(
    layer: Any, x: Tensor, head_count: int, options: Options, mask: Tensor | None
) -> Tensor:
    """Computes `compute_deeplab_attention` by calling the children of `layer`."""
    other_dim = 2 - options.axis  # the grid axis that is not attended, in channels-last order
    sequence_grid = x.shape[0], x.shape[1 + other_dim]

    def to_sequences(tokens: Tensor) -> Tensor:
        return tokens.movedim(other_dim, 1).flatten(0, 1)

    def to_tokens(sequences: Tensor) -> Tensor:
        return sequences.unflatten(0, sequence_grid).movedim(1, other_dim)

    sequence_mask = None if mask is None else to_sequences(mask)
    sequences = to_sequences(x.movedim(1, -1)).mT.contiguous()
    qkv = bn.call_norm(layer.bn_qkv, layer.qkv_transform(sequences), sequence_mask)
    if qkv.ndim != 3 or qkv.shape[::2] != sequences.shape[::2] or qkv.shape[1] % (4 * head_count):
        expected = f"({sequences.shape[0]}, a multiple of {4 * head_count}, {sequences.shape[2]})"
        raise checks.make_shape_error("the output of qkv_transform and bn_qkv", qkv, expected)
    q, k, v = split_qkv(to_tokens(qkv.mT).contiguous(), head_count)
    checks.check_qkv(q, k, v)
    rel_q, rel_k, rel_v = get_tables(layer, v.shape[-1])
    if rel_v is not None:
        checks.check_position_parameter("relative", rel_v, q)

    attention_options = options._replace(
        output_mode="default" if rel_v is None else "separate_rel_v"
    )
    if bn.can_fold_norm(layer.bn_similarity, nn.BatchNorm2d):
        inputs = Operands(q, k, v, None, rel_q, rel_k, query_mask=mask, key_mask=mask)
        inputs = fold_score_norm(layer.bn_similarity, inputs, options, None)
        results = run_attention(inputs._replace(rel_v=rel_v), attention_options)
        outputs = [to_sequences(output) for output in results if output is not None]
    else:
        q, k, v = map(to_sequences, (q, k, v))
        inputs = Operands(
            q, k, v, None, rel_q, rel_k, query_mask=sequence_mask, key_mask=sequence_mask
        )
        scores = _compute_scores(layer.bn_similarity, inputs, options.span_right)
        # With zero queries and keys, the kernels compute the softmax of `bias` only.
        zeros = v.new_zeros((*v.shape[:-1], 1))
        inputs = Operands(
            zeros,
            zeros,
            v,
            rel_v=rel_v,
            bias=scores,
            query_mask=sequence_mask,
            key_mask=sequence_mask,
        )
        results = run_attention(inputs, attention_options._replace(axis=0))
        outputs = [output for output in results if output is not None]

    if getattr(layer, "f_sv", None) is not None:
        outputs[0] = outputs[0] * layer.f_sv
    y = bn.call_norm(
        layer.bn_output, torch.stack(outputs, -1).flatten(2).mT.contiguous(), sequence_mask
    )
    y = y.unflatten(1, (y.shape[1] // len(outputs), len(outputs))).sum(2, dtype=y.dtype)
    return to_tokens(y.mT).contiguous().movedim(-1, 1)


def _compute_scores(norm: nn.Module, inputs: Operands, span_radius: int) -> Tensor:
    """Returns the sum of the normalized terms, `(N, heads, L, L)`, for q as `(N, L, heads, d)`."""
    sequence_count, seqlen, head_count, _ = inputs.q.shape
    positions = torch.arange(seqlen, device=inputs.q.device)
    offsets = positions - positions[:, None]
    terms = [torch.einsum("nihc,njhc->nhij", inputs.q, inputs.k)]
    if inputs.rel_q is not None and inputs.rel_k is not None:
        radius = len(inputs.rel_q) // 2
        row_indices = offsets.clamp(-radius, radius) + radius
        rel_q, rel_k = (
            F.embedding(row_indices, table).to(inputs.q.dtype)
            for table in (inputs.rel_q, inputs.rel_k)
        )
        terms.append(torch.einsum("nihc,ijc->nhij", inputs.q, rel_q))
        terms.append(torch.einsum("njhc,ijc->nhij", inputs.k, rel_k))

    score_mask = (
        None if inputs.key_mask is None else inputs.key_mask[:, None] & inputs.key_mask[:, :, None]
    )
    if span_radius < seqlen - 1:
        in_span = (offsets.abs() <= span_radius).expand(sequence_count, seqlen, seqlen)
        score_mask = in_span if score_mask is None else score_mask & in_span
    scores = bn.call_norm(norm, torch.cat(terms, 1).contiguous(), score_mask)
    scores = scores.unflatten(1, (len(terms), head_count)).sum(1)
    checks.check_bias(scores, inputs.q, seqlen)
    return scores
