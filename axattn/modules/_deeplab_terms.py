"""Converts the Axial-DeepLab layer's position tables and score norm to kernel operands."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.problem import Operands, Options, get_accumulator_dtype
from .._ops import run_score_stats
from . import _batch_norm as bn

Tables = tuple[Tensor | None, Tensor | None, Tensor | None]


def get_tables(layer: Any, head_dim_v: int) -> Tables:
    """Returns `rel_q`, `rel_k` and `rel_v`, multiplied by their gates if the layer has any.

    The upstream layer indexes `rel_q` and `rel_v` by query minus key, so they are flipped.
    """
    relative = getattr(layer, "relative", None)
    if relative is None:
        return None, None, None
    rel_q, rel_k, rel_v = relative.T.split([head_dim_v // 2, head_dim_v // 2, head_dim_v], 1)
    if getattr(layer, "f_sv", None) is not None:
        rel_q, rel_k, rel_v = rel_q * layer.f_qr, rel_k * layer.f_kr, rel_v * layer.f_sve
    return rel_q.flip(0), rel_k, rel_v.flip(0)


def split_qkv(qkv: Tensor, head_count: int) -> tuple[Tensor, ...]:
    """Splits `(batch, H, W, channels)` into q, k and v, each `(batch, H, W, heads, head_dim)`."""
    head_dim_qk = qkv.shape[-1] // (4 * head_count)
    return qkv.unflatten(-1, (head_count, 4 * head_dim_qk)).split(
        [head_dim_qk, head_dim_qk, 2 * head_dim_qk], -1
    )


def fold_score_norm(
    norm: bn.Norm, inputs: Operands, options: Options, qkv_mean: Tensor | None
) -> Operands:
    """Returns `inputs` with a stock `bn_similarity` folded into `scale`, `rel_q` and `rel_k`.

    The softmax cancels the norm's mean and bias, which leaves one scale per term and head.

    Args:
        inputs: `inputs.rel_v` must be None.
        qkv_mean: The mean of each channel of the packed q, k and v, if it is known.
    """
    if bn.uses_batch_stats(norm):
        batch_stats = bn.all_reduce_stats(norm, _compute_score_stats(inputs, options, qkv_mean))
        bn.update_running_stats(norm, batch_stats)
        variance = batch_stats.variance
    else:
        variance = norm.running_var
    scales, weight, bias = torch.rsqrt(variance + norm.eps), norm.weight, norm.bias
    if weight is not None:
        scales = weight * scales
    if bias is not None and torch.is_grad_enabled():
        scales = scales.add(bias, alpha=0)  # DDP requires a gradient for every parameter
    scale, *table_scales = scales.view(-1, inputs.q.shape[-2])
    if inputs.rel_q is None or inputs.rel_k is None:
        return inputs._replace(scale=scale)
    rel_q_scale, rel_k_scale = (tensor.view(-1, 1, 1) for tensor in table_scales)
    return inputs._replace(
        scale=scale, rel_q=rel_q_scale * inputs.rel_q, rel_k=rel_k_scale * inputs.rel_k
    )


def _compute_score_stats(
    inputs: Operands, options: Options, qkv_mean: Tensor | None
) -> bn.BatchStats:
    """Returns the mean and variance of each score term and head, as `(terms * heads,)`."""
    mean_shift = _estimate_score_means(inputs, qkv_mean)
    sums = run_score_stats(inputs, options, mean_shift)
    pair_count = _count_pairs(inputs, options)
    moments = sums / bn.get_divisor(pair_count)
    deviation, mean_square = moments.permute(2, 1, 0).flatten(1)
    variance = (mean_square - deviation.square()).clamp(min=0)
    return bn.BatchStats(mean_shift.T.flatten() + deviation, variance, pair_count)


@torch.no_grad()
def _estimate_score_means(inputs: Operands, qkv_mean: Tensor | None) -> Tensor:
    """Returns `(heads, terms)` values near each term's mean.

    The kernels sum deviations from these values, so a large mean does not cancel in the variance.
    """
    dtype = get_accumulator_dtype(inputs.q.dtype)
    if qkv_mean is None:
        q_mean, k_mean = (
            _compute_token_mean(tensor, inputs.key_mask, dtype) for tensor in (inputs.q, inputs.k)
        )
    else:
        q_mean, k_mean, _, _ = qkv_mean.view(inputs.q.shape[-2], 4, -1).to(dtype).unbind(1)
    if inputs.rel_q is None or inputs.rel_k is None:
        return (q_mean * k_mean).sum(1, keepdim=True)
    radius = len(inputs.rel_q) // 2
    products = q_mean * k_mean, q_mean * inputs.rel_q[radius], k_mean * inputs.rel_k[radius]
    return torch.stack(products, 1).sum(2)


def _compute_token_mean(tokens: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Averages `(batch, H, W, heads, head_dim)` over the valid positions."""
    if mask is None:
        return tokens.sum((0, 1, 2), dtype=dtype) / bn.get_divisor(tokens[..., 0, 0].numel())
    total = tokens.where(mask[..., None, None], 0).sum((0, 1, 2), dtype=dtype)
    return total / bn.get_divisor(mask.sum())


def _count_pairs(inputs: Operands, options: Options) -> Tensor | int:
    """Returns the number of unmasked scores of one head."""
    seqlen = inputs.q.shape[1 + options.axis]
    span_radius = min(options.span_right, seqlen - 1)
    if inputs.key_mask is None:
        sequence_count = inputs.q.shape[0] * inputs.q.shape[2 - options.axis]
        return sequence_count * (seqlen * (2 * span_radius + 1) - span_radius * (span_radius + 1))
    sequence_mask = inputs.key_mask.movedim(1 + options.axis, -1)
    prefix_sums = F.pad(sequence_mask, (span_radius + 1, span_radius)).cumsum(-1)
    return ((prefix_sums[..., -seqlen:] - prefix_sums[..., :seqlen]) * sequence_mask).sum()
