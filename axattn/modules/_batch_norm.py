"""The steps of BatchNorm, for layers that fold it into weights or compute its statistics elsewhere.

Feature maps are `(batch, channels, H, W)`, and zero wherever their `(batch, H, W)` mask is False. A
`SyncBatchNorm` all-reduces its statistics over its process group.

The rules are those of `nn.BatchNorm2d`: `uses_batch_stats` selects the statistics,
`update_running_stats` updates the buffers, and `get_affine` supplies missing parameters. Except for
`call_norm`, the functions require a norm that `can_fold_norm` accepts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_tensor, nn
from torch import distributed as dist
from torch.nn import SyncBatchNorm

from .. import _compat
from .._core.problem import get_accumulator_dtype
from ._folding import can_fold

Norm = Any  # torch's BatchNorms have no public base class


class BatchStats(NamedTuple):
    mean: Tensor
    variance: Tensor  # biased
    sample_count: Tensor | int


class Affine(NamedTuple):
    """The per-channel transform `x * scale + shift`."""

    scale: Tensor
    shift: Tensor

    def fold_stats(self, mean: Tensor, variance: Tensor, eps: float) -> "Affine":
        """Returns the transform that normalizes by `mean` and `variance`, then applies `self`."""
        scale = self.scale * torch.rsqrt(variance + eps)
        return Affine(scale, torch.addcmul(self.shift, mean, scale, value=-1))

    def apply(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift[:, None, None], x, self.scale[:, None, None]).to(x.dtype)


def can_fold_norm(norm: Norm, stock_type: type[nn.Module]) -> bool:
    """Returns whether `norm` is an unmodified `stock_type` or `SyncBatchNorm`."""
    return can_fold(norm, stock_type, SyncBatchNorm)


def uses_batch_stats(norm: Norm) -> bool:
    """Returns True in training mode, and in eval mode if `norm` has no running statistics."""
    return norm.training or (norm.running_mean is None and norm.running_var is None)


def get_affine(norm: Norm, x: Tensor) -> Affine:
    """Returns the weight and bias of `norm`. Missing ones are ones and zeros on x's device."""
    weight, bias = norm.weight, norm.bias
    if weight is None:
        dtype = get_accumulator_dtype(x.dtype) if bias is None else bias.dtype
        weight = x.new_ones(norm.num_features, dtype=dtype)
    return Affine(weight, torch.zeros_like(weight) if bias is None else bias)


def fold_running_stats(norm: Norm, affine: Affine) -> Affine:
    """Returns the transform that normalizes by the running statistics, then applies `affine`."""
    return affine.fold_stats(norm.running_mean, norm.running_var, norm.eps)


def count_samples(x: Tensor, mask: Tensor | None) -> Tensor | int:
    """Returns the number of unmasked values in each channel of `x`."""
    return x.numel() // x.shape[1] if mask is None else mask.sum()


def get_divisor(sample_count: Tensor | int) -> Tensor | int:
    """Returns `sample_count`, or 1 if it is 0."""
    if isinstance(sample_count, Tensor):
        return sample_count.clamp(min=1)
    return sample_count if sample_count > 0 else 1


def check_sample_count(norm: Norm, x: Tensor) -> None:
    """Raises as torch does if `norm` would compute batch statistics from one value per channel."""
    if x.numel() == x.shape[1] and uses_batch_stats(norm) and _get_process_group(norm) is None:
        raise ValueError(
            "BatchNorm requires at least 2 values per channel to compute batch statistics, but its "
            f"input has shape {tuple(x.shape)}"
        )


def call_norm(norm: Norm, x: Tensor, mask: Tensor | None) -> Tensor:
    """Applies any module in a BatchNorm's role to `(batch, channels, *grid)` with 1 or 2 grid axes.

    Positions where `mask` is False are excluded from the batch statistics, and are zero in the
    result. A BatchNorm has no mask argument, so one that uses batch statistics receives only the
    valid positions, as `(1, channels, valid_count)` or `(1, channels, valid_count, 1)`.
    """
    x = x if mask is None else x.where(mask[:, None], 0)
    if x.ndim == 3 and can_fold_norm(norm, nn.BatchNorm1d):
        image_mask = None if mask is None else mask[..., None]
        y = apply_norm(norm, x[..., None], get_affine(norm, x), image_mask)[..., 0]
    elif mask is not None and any(map(_is_norm_with_batch_stats, norm.modules())):
        tokens = x.movedim(1, -1)
        values = tokens[mask].T[None].contiguous()
        values = norm(values if x.ndim == 3 else values[..., None]).flatten(2)[0].T
        return values.new_zeros(tokens.shape).index_put((mask,), values).movedim(-1, 1)
    else:
        y = norm(x)
    return y if mask is None else y.where(mask[:, None], 0)


def _is_norm_with_batch_stats(module: nn.Module) -> bool:
    return isinstance(module, _compat.BATCH_NORM_TYPES) and uses_batch_stats(module)


def apply_norm(norm: Norm, x: Tensor, affine: Affine, mask: Tensor | None) -> Tensor:
    """Computes `norm(x)` with `affine` as its parameters, and updates its running statistics."""
    if not uses_batch_stats(norm):
        return fold_running_stats(norm, affine).apply(x)
    y, batch_stats = normalize_with_batch_stats(norm, x, affine, mask)
    update_running_stats(norm, batch_stats)
    return y


def normalize_with_batch_stats(
    norm: Norm, x: Tensor, affine: Affine, mask: Tensor | None
) -> tuple[Tensor, BatchStats]:
    """Returns the output of a BatchNorm in training mode, and the batch statistics that it used."""
    check_sample_count(norm, x)
    sample_count = count_samples(x, mask)
    if mask is None and sample_count > 0 and _get_process_group(norm) is None:
        y, mean, inverse_std = torch.native_batch_norm(
            x, affine.scale.contiguous(), affine.shift.contiguous(), None, None, True, 0.0, norm.eps
        )
        variance = inverse_std.detach().pow(-2).sub_(norm.eps).clamp_(min=0)
        return y, BatchStats(mean.detach(), variance, sample_count)
    divisor = get_divisor(sample_count)
    mean = x.sum((0, 2, 3), dtype=get_accumulator_dtype(x.dtype)) / divisor
    variance = subtract_mean(x, mean, mask).square().sum((0, 2, 3)) / divisor
    batch_stats = all_reduce_stats(norm, BatchStats(mean, variance, sample_count))
    y = affine.fold_stats(batch_stats.mean, batch_stats.variance, norm.eps).apply(x)
    return y, batch_stats


def subtract_mean(x: Tensor, mean: Tensor, mask: Tensor | None) -> Tensor:
    """Returns `x` minus the per-channel `mean`, and zero where `mask` is False."""
    x = x - mean[:, None, None]
    return x if mask is None else x * mask[:, None]


def all_reduce_stats(norm: Norm, local_stats: BatchStats) -> BatchStats:
    """Returns the statistics over the process group of `norm`, or `local_stats` without one."""
    if (group := _get_process_group(norm)) is None:
        return local_stats
    mean, variance = local_stats.mean.double(), local_stats.variance.double()
    local_terms = torch.stack([torch.ones_like(mean) * local_stats.sample_count, mean, variance])
    # The all-reduce gathers one row per rank, so the variance is summed about the global mean.
    is_own_row = torch.arange(dist.get_world_size(group), device=mean.device) == group.rank()
    gathered = _AllReduceSum.apply(local_terms * is_own_row[:, None, None], group)
    counts, means, variances = gathered.unbind(1)
    total_count = counts.detach().sum(0)
    weights = counts.detach() / total_count.clamp(min=1)
    mean = (weights * means).sum(0)
    variance = (weights * (variances + (means - mean).square())).sum(0)
    return BatchStats(
        mean.to(local_stats.mean), variance.to(local_stats.mean), total_count[0].long()
    )


@torch.no_grad()
def update_running_stats(norm: Norm, batch_stats: BatchStats) -> None:
    """Updates the buffers that `norm` has, in training mode with `track_running_stats=True`.

    With fewer than two samples, only `num_batches_tracked` changes.
    """
    if not (norm.training and norm.track_running_stats):
        return
    momentum, batch_count = norm.momentum, norm.num_batches_tracked
    sample_count = batch_stats.sample_count
    if batch_count is not None:
        batch_count.add_(1)
    if momentum is None:
        momentum = 0.0 if batch_count is None else 1 / batch_count.to(batch_stats.mean)
    if isinstance(sample_count, Tensor):
        momentum = momentum * (sample_count > 1).to(batch_stats.mean)
        sample_count = sample_count.clamp(min=2).to(batch_stats.mean)
    elif sample_count < 2:
        return
    unbiased_variance = batch_stats.variance * (sample_count / (sample_count - 1))
    updates = (norm.running_mean, batch_stats.mean), (norm.running_var, unbiased_variance)
    for buffer, value in updates:
        if buffer is not None:
            buffer.lerp_(value.to(buffer), momentum.to(buffer) if is_tensor(momentum) else momentum)


def _get_process_group(norm: Norm) -> Any:
    """Returns the process group that `norm` synchronizes over, which is None in eval mode."""
    is_synchronized = isinstance(norm, SyncBatchNorm) and norm.training
    if not (is_synchronized and dist.is_available() and dist.is_initialized()):
        return None
    group = norm.process_group or dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None


class _AllReduceSum(torch.autograd.Function):
    """A differentiable sum over the processes of a group."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllReduceSum.apply(grad, ctx.group), None
