"""Computes the Axial-DeepLab layer on any module that has the upstream layer's attributes.

    q, k, v = bn_qkv(W x)
    s = bn(q·k) + bn(q·rel_q) + bn(k·rel_k)
    y = bn(P v) + bn(P rel_v)

The softmax cancels the score norm's mean and bias, which leaves one scale per term and head. A norm
in eval mode is folded into the projection or the tables. A norm in training mode uses batch
statistics, which for the scores come from the kernels' "score_stats" mode. A layer with a child
that cannot be folded runs `_deeplab_unfolded.py` instead.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.problem import MAX_SEQLEN, Operands, Options
from .._ops import run_attention
from . import _batch_norm as bn
from ._batch_norm import Affine, BatchStats
from ._deeplab_terms import fold_score_norm, get_tables, split_qkv
from ._deeplab_unfolded import compute_unfolded_attention
from ._pointwise import can_fold_pointwise, convolve_and_normalize


def compute_deeplab_attention(
    layer: Any, x: Tensor, head_count: int, axis: int, span: int | None, mask: Tensor | None
) -> Tensor:
    """Returns the layer's output before pooling, as `(batch, channels, H, W)`.

    `x` has the same layout, and must be zero where `mask` is False.
    """
    span_radius = MAX_SEQLEN if span is None else min(span // 2, MAX_SEQLEN)
    options = Options(axis, 1.0, span_radius, span_radius, function="AxialDeepLabAttention")
    projection, qkv_norm = layer.qkv_transform, layer.bn_qkv
    score_norm, output_norm = layer.bn_similarity, layer.bn_output
    if not (
        can_fold_pointwise(projection, nn.Conv1d)
        and projection.bias is None
        and bn.can_fold_norm(qkv_norm, nn.BatchNorm1d)
        and bn.can_fold_norm(score_norm, nn.BatchNorm2d)
        and bn.can_fold_norm(output_norm, nn.BatchNorm1d)
    ):
        return compute_unfolded_attention(layer, x, head_count, options, mask)

    head_dim_v = projection.out_channels // (2 * head_count)
    rel_q, rel_k, rel_v = get_tables(layer, head_dim_v)
    v_scale, v_shift = getattr(layer, "f_sv", None), None
    is_output_norm_folded = not bn.uses_batch_stats(output_norm)
    if is_output_norm_folded:
        output_affine = bn.fold_running_stats(output_norm, bn.get_affine(output_norm, x))
        # The last dimension is the term: P·v, then P·rel_v.
        scale, shift = (tensor.view(head_count, head_dim_v, -1) for tensor in output_affine)
        v_scale = scale[..., 0] if v_scale is None else v_scale * scale[..., 0]
        v_shift = shift.sum(2)
        rel_v = None if rel_v is None else rel_v * scale[:, None, :, 1]

    qkv_affine = _scale_values(bn.get_affine(qkv_norm, x), head_count, v_scale, v_shift)
    qkv = convolve_and_normalize(x, projection.weight, qkv_norm, qkv_affine, mask)
    q, k, v = split_qkv(qkv.movedim(1, -1), head_count)
    inputs = Operands(q, k, v, None, rel_q, rel_k, query_mask=mask, key_mask=mask)
    qkv_mean = qkv_affine.shift if bn.uses_batch_stats(qkv_norm) else None
    inputs = fold_score_norm(score_norm, inputs, options, qkv_mean)._replace(rel_v=rel_v)
    if is_output_norm_folded:
        return run_attention(inputs, options).out.flatten(-2).movedim(-1, 1)
    outputs = run_attention(
        inputs, options._replace(output_mode="default" if rel_v is None else "separate_rel_v")
    )
    terms = [output.flatten(-2).movedim(-1, 1) for output in outputs if output is not None]
    y = _normalize_and_sum(output_norm, terms, mask)
    return y if mask is None else y.where(mask[:, None], 0)


def _scale_values(
    affine: Affine, head_count: int, scale: Tensor | None, shift: Tensor | None
) -> Affine:
    """Returns `affine`, followed on v's channels by `scale` and `shift`."""
    if scale is None:
        return affine
    qk_weight, v_weight = affine.scale.view(head_count, 2, -1).unbind(1)
    qk_bias, v_bias = affine.shift.view(head_count, 2, -1).unbind(1)
    v_bias = v_bias * scale if shift is None else torch.addcmul(shift, v_bias, scale)
    return Affine(
        torch.cat([qk_weight, v_weight * scale], 1).flatten(),
        torch.cat([qk_bias, v_bias], 1).flatten(),
    )


def _normalize_and_sum(norm: bn.Norm, terms: list[Tensor], mask: Tensor | None) -> Tensor:
    """Returns the sum of one or two normalized `terms`, whose channels `norm` interleaves."""
    affine = bn.get_affine(norm, terms[0])
    weights, biases = (tensor.view(-1, len(terms)).unbind(1) for tensor in affine)
    (y, batch_stats), *remaining = (
        bn.normalize_with_batch_stats(norm, term, Affine(weight, bias), mask)
        for term, weight, bias in zip(terms, weights, biases, strict=True)
    )
    for rel_term, rel_stats in remaining:
        y += rel_term
        mean = torch.stack((batch_stats.mean, rel_stats.mean), 1).flatten()
        variance = torch.stack((batch_stats.variance, rel_stats.variance), 1).flatten()
        batch_stats = BatchStats(mean, variance, batch_stats.sample_count)
    bn.update_running_stats(norm, batch_stats)
    return y
