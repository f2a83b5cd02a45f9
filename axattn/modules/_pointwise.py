"""Folds a BatchNorm into the preceding 1x1 convolution, wherever that saves work.

In training mode, the norm's statistics are derived from those of the input: the mean is W μ and the
variance is diag(W Σ Wᵀ). The intermediate tensor is then neither written nor saved. That is faster
only on a CPU: on a GPU, the float32 matmuls for Σ cost more than the memory passes that they save.
It also squares the condition number, so the result is used only after a check for cancellation.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional as F

from .. import _compat
from .._core import checks
from .._core.problem import get_accumulator_dtype
from . import _batch_norm as bn
from ._folding import can_fold

# Indexed by whether the norm uses batch statistics. With fewer positions per input channel, folding
# the weights costs more than normalizing the feature map.
_MIN_POSITIONS_PER_CHANNEL = {False: 4, True: 16}
# The largest accepted ratio of Σ_i W[o, i]² (Σ[i, i] + c μ[i]²) to the variance of output o.
# Up to it, the error is within twice that of a convolution followed by a BatchNorm.
_MAX_CANCELLATION = 6
# c, indexed by whether the convolution is 16-bit: rounding the folded weights shifts the mean.
_MEAN_COEFFICIENT = {False: 0.5, True: 4.0}


def can_fold_pointwise(convolution: Any, stock_type: type[nn.Module], stride: int = 1) -> bool:
    """Returns whether `convolution` is an unmodified, ungrouped convolution with kernel size 1."""
    if not can_fold(convolution, stock_type):
        return False
    axis_count = len(convolution.kernel_size)
    return (
        convolution.kernel_size == (1,) * axis_count
        and convolution.stride == (stride,) * axis_count
        and convolution.padding == (0,) * axis_count
        and convolution.groups == 1
    )


def can_fold_pair(convolution: Any, norm: bn.Norm, x: Tensor, stride: int = 1) -> bool:
    """Returns whether `convolve_and_normalize` can replace `norm(convolution(x))` on an image."""
    return (
        not isinstance(x, Proxy)
        and can_fold_pointwise(convolution, nn.Conv2d, stride)
        and convolution.bias is None
        and bn.can_fold_norm(norm, nn.BatchNorm2d)
    )


def convolve_and_normalize(
    x: Tensor,
    weight: Tensor,
    norm: bn.Norm,
    affine: bn.Affine | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns `norm(conv2d(x, weight))`, and updates the running statistics of `norm`.

    Args:
        x: `(batch, channels, H, W)`. It must be zero where `mask` is False.
        affine: Replaces the weight and bias of `norm`.
    """
    weight, affine = weight.flatten(1), affine or bn.get_affine(norm, x)
    out_channels, in_channels = weight.shape
    uses_batch_stats = bn.uses_batch_stats(norm)
    min_numel = _MIN_POSITIONS_PER_CHANNEL[uses_batch_stats] * in_channels**2
    should_fold = torch.compiler.is_compiling() or x.numel() >= min_numel
    if should_fold and not uses_batch_stats:
        affine = bn.fold_running_stats(norm, affine)
    elif (
        should_fold
        and in_channels < out_channels
        and (batch_stats := _predict_batch_stats(x, weight, mask))
    ):
        batch_stats = bn.all_reduce_stats(norm, batch_stats)
        bn.update_running_stats(norm, batch_stats)
        affine = affine.fold_stats(batch_stats.mean, batch_stats.variance, norm.eps)
    else:
        return bn.apply_norm(norm, _convolve(x, weight), affine, mask)
    scale, shift = (tensor.to(weight.dtype) for tensor in affine)
    return _convolve(x, weight * scale[:, None], shift)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None or x.is_cpu:
        return F.conv2d(x, weight[:, :, None, None], bias)
    return F.linear(x.movedim(1, -1), weight, bias).movedim(-1, 1)  # cuDNN adds it in a second pass


def _predict_batch_stats(x: Tensor, weight: Tensor, mask: Tensor | None) -> bn.BatchStats | None:
    """Returns the batch statistics of the convolution's output from those of `x`.

    Returns None if the variance loses precision to cancellation, or if that cannot be checked
    because the values are on a GPU or are being traced.
    """
    if torch.compiler.is_compiling() or checks.is_exporting() or type(x) is not Tensor:
        return None
    if not x.is_cpu or _compat.is_functorch_transform_active():
        return None
    mean_coefficient = _MEAN_COEFFICIENT[(checks.get_autocast_dtype(x) or x.dtype).itemsize == 2]
    with torch.autocast("cpu", enabled=False):
        mean, covariance = _Covariance.apply(x, mask)
        weight = weight.to(mean.dtype)
        variance = (weight @ covariance * weight).sum(1)
        with torch.no_grad():
            magnitudes = covariance.diagonal().addcmul(mean, mean, value=mean_coefficient)
            if not (weight.square() @ magnitudes <= _MAX_CANCELLATION * variance).all():
                return None
        return bn.BatchStats(weight @ mean, variance, bn.count_samples(x, mask))


class _Covariance(torch.autograd.Function):
    """Computes the channels' mean and covariance. It saves only `x`, as the convolution does."""

    @staticmethod
    def forward(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        divisor = bn.get_divisor(bn.count_samples(x, mask))
        mean = x.movedim(1, -1).flatten(0, 2).sum(0, dtype=get_accumulator_dtype(x.dtype)) / divisor
        deviations = bn.subtract_mean(x, mean, mask).movedim(1, -1).flatten(0, 2)
        return mean, deviations.T @ deviations / divisor

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Any], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs, output[0])

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_covariance: Tensor) -> tuple[Tensor, None]:
        x, mask, mean = ctx.saved_tensors
        divisor = bn.get_divisor(bn.count_samples(x, mask))
        weight = (grad_covariance + grad_covariance.T) / divisor
        shift = grad_mean / divisor - weight @ mean
        grad = _convolve(x.to(mean.dtype), weight, shift).to(x.dtype)
        return grad if mask is None else grad * mask[:, None], None
