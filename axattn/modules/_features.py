"""Validation, memory formats and pointwise projections of the modules' feature maps."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional as F

from .._core import checks
from ..functional._sharded import is_sharded
from ._folding import can_fold
from ._sharded_linear import apply_linear_sharded

# On Zen 5, oneDNN's 1x1 convolution takes half the time of torch's float32 matmul. It is slower
# without AVX-512, and for small inputs, because each call repacks the weights.
_USE_CONVOLUTION = torch.backends.cpu.get_cpu_capability() == "AVX512"
_MIN_POSITION_COUNT = 128
_MIN_MULTIPLY_ADD_COUNT = 2**23


Projection = nn.Linear  # pickles of version 0.1.0 name the projections' class by this path


def apply_linear(linear: nn.Module, x: Tensor) -> Tensor:
    """Returns `linear(x)` for `x` as `(batch, *grid, channels)`. `linear` may be any module."""
    if is_sharded(x):
        return apply_linear_sharded(linear, x, compute_linear)
    if _USE_CONVOLUTION and not isinstance(x, Proxy) and x.is_cpu and can_fold(linear, nn.Linear):
        return compute_linear(x, linear.weight, linear.bias)
    return linear(x)


def compute_linear(x: Tensor, weight: Any, bias: Any = None) -> Tensor:
    """Returns `F.linear(x, weight, bias)`, as a 1x1 convolution where that is faster."""
    is_float32_cpu_map = x.is_cpu and x.dtype == torch.float32 and x.ndim > 2
    if not (_USE_CONVOLUTION and is_float32_cpu_map) or checks.is_exporting() or x.numel() == 0:
        return F.linear(x, weight, bias)
    out_features, in_features = weight.shape
    min_numel = max(_MIN_POSITION_COUNT * in_features, _MIN_MULTIPLY_ADD_COUNT // out_features)
    if not torch.compiler.is_compiling() and x.numel() < min_numel:
        return F.linear(x, weight, bias)
    image = x.reshape(x.shape[0], -1, *x.shape[-2:]).movedim(-1, 1)
    y = F.conv2d(image, weight[:, :, None, None], bias)
    return y.movedim(1, -1).reshape(*x.shape[:-1], out_features)


class ProjectedAttention(nn.Module):
    """The base class that holds the input and output projections of multi-head attention."""

    def __init__(
        self,
        dim: int,
        heads: int,
        dim_head: int | None,
        dim_out: int | None,
        qkv_bias: bool,
        dropout: float,
        channel_dim: int,
        **factory_kwargs: Any,
    ) -> None:
        super().__init__()
        dim, self.heads, self.dim_head, dim_out = resolve_head_dims(dim, heads, dim_head, dim_out)
        self.channel_dim = checks.check_choice("channel_dim", channel_dim, (1, -1))
        self.dropout = checks.check_float("dropout", dropout, 0, 1)
        inner_dim = self.heads * self.dim_head
        self.qkv = nn.Linear(
            dim, 3 * inner_dim, bias=checks.check_bool("qkv_bias", qkv_bias), **factory_kwargs
        )
        self.proj = nn.Linear(inner_dim, dim_out, **factory_kwargs)

    def project_qkv(self, x: Tensor, mask: Tensor | None, channel_dim: int) -> tuple[Tensor, ...]:
        """Returns q, k and v, each `(batch, *grid, heads, dim_head)`."""
        tokens = x.movedim(channel_dim, -1).contiguous()
        if mask is not None:
            tokens = tokens.where(mask[..., None], 0)
        qkv = apply_linear(self.qkv, tokens)
        # With a negative dim, the backward of unbind shards a DTensor wrongly in torch 2.11.
        return qkv.unflatten(-1, (3, self.heads, self.dim_head)).unbind(qkv.ndim - 1)

    def project_output(
        self, out: Tensor, x: Tensor, mask: Tensor | None, channel_dim: int
    ) -> Tensor:
        """Projects the heads' outputs, and returns them in the layout and memory format of `x`."""
        y = apply_linear(self.proj, out.flatten(-2))
        if mask is not None:
            y = y.where(mask[..., None], 0)
        return match_memory_format(x, y.movedim(-1, channel_dim), channel_dim)


def resolve_head_dims(
    dim: int, heads: int, dim_head: int | None, dim_out: int | None
) -> tuple[int, int, int, int]:
    """Validates the arguments and applies their defaults. Returns them in the same order."""
    dim, heads = checks.check_int("dim", dim, 1), checks.check_int("heads", heads, 1)
    name = "dim // heads, the default dim_head," if dim_head is None else "dim_head"
    dim_head = checks.check_int(
        name, dim // heads if dim_head is None else dim_head, 1, checks.MAX_HEAD_DIM_QK
    )
    return dim, heads, dim_head, dim if dim_out is None else checks.check_int("dim_out", dim_out, 1)


def check_input(
    x: Tensor, mask: Tensor | None, child: Any, channel_dim: int, axis_counts: range
) -> None:
    """Checks a feature map and its mask.

    Args:
        child: The first module that reads `x`. A stock module determines the device, dtype and
            channel count of `x`. Any other can cast or move tensors, and does its own checks.
        axis_counts: The allowed numbers of grid axes.
    """
    checks.check_tensor("x", x, checks.FLOAT_DTYPES)
    dim = None
    if can_fold(child, nn.Linear, nn.Conv2d, nn.Conv1d):
        weight = child.weight
        if x.device != weight.device:
            raise ValueError(
                f"x must be on the layer's device, {weight.device}, but is on {x.device}"
            )
        if checks.get_autocast_dtype(x) is None or torch.float64 in (x.dtype, weight.dtype):
            checks.check_tensor("x", x, (weight.dtype,))
        dim = weight.shape[1] if weight.ndim == 2 else child.in_channels
    if x.ndim - 2 not in axis_counts or (dim is not None and x.shape[channel_dim] != dim):
        name = "channels" if dim is None else dim
        layout = f"(batch, {name}, *grid)" if channel_dim == 1 else f"(batch, *grid, {name})"
        allowed_counts = " or ".join(map(str, axis_counts))
        raise checks.make_shape_error("x", x, f"{layout} with {allowed_counts} grid axes")
    if mask is not None:
        checks.check_mask("mask", mask, x.movedim(channel_dim, -1).shape[:-1], x.device)


def to_channels_last(x: Tensor, channel_dim: int) -> Tensor:
    """Returns `x` with the same shape, and with its channels contiguous in memory."""
    return x.movedim(channel_dim, -1).contiguous().movedim(-1, channel_dim)


def match_memory_format(x: Tensor, y: Tensor, channel_dim: int) -> Tensor:
    """Returns the channels-last tensor `y` in the memory format of `x`."""
    is_channels_last = channel_dim == -1 if x.is_contiguous() else x.stride(channel_dim) == 1
    return y if is_channels_last else y.movedim(channel_dim, 1).contiguous().movedim(1, channel_dim)


def adapt_table_radius(table: Tensor, dim: int, radius: int, span: int | None) -> Tensor:
    """Resizes a stored position table to `2 * radius + 1` entries along `dim`, if that is lossless.

    A smaller table repeats its end entries, because offsets are clamped. A larger table is cropped
    only if `span` masks the removed offsets. Any other table is returned unchanged.
    """
    stored_radius = table.shape[dim] // 2
    can_crop = span is not None and span // 2 <= radius < stored_radius
    if table.shape[dim] % 2 == 0 or not (stored_radius < radius or can_crop):
        return table
    offsets = torch.arange(-radius, radius + 1, device=table.device)
    return table.index_select(dim, stored_radius + offsets.clamp(-stored_radius, stored_radius))
