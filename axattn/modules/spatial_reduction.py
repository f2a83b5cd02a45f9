"""The attention layer of PVT and SegFormer, built on `sr_attention`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional as F

from .._core import checks
from ..functional import sr_attention
from ._features import apply_linear, check_input, match_memory_format, resolve_head_dims
from ._reduction import adaptive_average_pool, align_patches, pad_to_min_shape
from ._tracing import trace_as_leaf

_CONVOLUTION_TYPES: Any = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


class SpatialReductionAttention(nn.Module):
    """Attention from every position to a downsampled copy of the feature map, with no residual.

    It takes `(B, dim, *grid)` for any grid, and returns `(B, dim_out, *grid)` in the same memory
    format. `layer(x, H, W)` takes and returns tokens, `(B, H * W, channels)`.

    Args:
        dim, heads, dim_head, dim_out, qkv_bias, dropout, channel_dim: As in `AxialAttention`.
        sr_ratio: The kernel size and stride of the convolution that, followed by a LayerNorm,
            produces the keys and values. With 1, they come from `x`. An int applies to images, and
            a tuple has a value for each of 1 to 3 axes. Remainder rows and columns produce no key.
        pool: Replaces `sr_ratio` with PVTv2's linear variant: average pooling to this size, a
            pointwise convolution, LayerNorm and GELU.
        eps: The epsilon of the LayerNorm.
    """

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        sr_ratio: int | Sequence[int] = 1,
        pool: int | Sequence[int] | None = None,
        dim_head: int | None = None,
        dim_out: int | None = None,
        qkv_bias: bool = True,
        eps: float = 1e-5,
        dropout: float = 0.0,
        channel_dim: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        dim, self.heads, self.dim_head, dim_out = resolve_head_dims(dim, heads, dim_head, dim_out)
        self.channel_dim = checks.check_choice("channel_dim", channel_dim, (1, -1))
        self.dropout = checks.check_float("dropout", dropout, 0, 1)
        name, sizes = ("sr_ratio", sr_ratio) if pool is None else ("pool", pool)
        axis_count = len(sizes) if isinstance(sizes, (tuple, list)) else 2
        checks.check_int(f"the number of axes in {name}", axis_count, 1, 3)
        self.sr_ratio = checks.check_per_axis("sr_ratio", sr_ratio, axis_count, minimum=1)
        self.pool = (
            None if pool is None else checks.check_per_axis("pool", pool, axis_count, minimum=1)
        )
        if self.pool and max(self.sr_ratio) > 1:
            raise ValueError(f"pool={pool} requires sr_ratio=1, got sr_ratio={sr_ratio}")

        inner_dim, qkv_bias = self.heads * self.dim_head, checks.check_bool("qkv_bias", qkv_bias)
        self.q = nn.Linear(dim, inner_dim, bias=qkv_bias, **factory_kwargs)
        self.kv = nn.Linear(dim, 2 * inner_dim, bias=qkv_bias, **factory_kwargs)
        self.proj = nn.Linear(inner_dim, dim_out, **factory_kwargs)
        self.sr: nn.Module | None = None
        self.norm: nn.LayerNorm | None = None
        if self.pool or max(self.sr_ratio) > 1:
            self.sr = _CONVOLUTION_TYPES[axis_count](
                dim, dim, self.sr_ratio, self.sr_ratio, **factory_kwargs
            )
            self.norm = nn.LayerNorm(
                dim, checks.check_float("eps", eps, 0, math.inf), **factory_kwargs
            )

    def forward(
        self,
        x: Tensor,
        H: int | None = None,
        W: int | None = None,
        *,
        grid: Sequence[int] | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Applies the layer to a feature map, or to flattened tokens if their grid is given.

        Args:
            H, W: The grid of an image's tokens.
            grid: The grid of the tokens, for any number of axes.
            mask: A bool tensor with the shape of `x` without its channels. Where it is False, `x`
                is ignored and the output is 0. The reduction covers the valid bounding box only.
        """
        if isinstance(x, Proxy):
            return trace_as_leaf(self, x, H, W, grid=grid, mask=mask)
        grid = self._resolve_grid(H, W, grid)
        channel_dim, axis_count = (
            (self.channel_dim, len(self.sr_ratio)) if grid is None else (-1, 1)
        )
        check_input(x, mask, self.q, channel_dim, range(axis_count, axis_count + 1))
        if grid is None:
            grid = checks.check_per_axis(
                "each spatial size of x", x.movedim(channel_dim, -1).shape[1:-1], axis_count, 1
            )
        elif x.shape[1] != math.prod(grid):
            raise checks.make_shape_error(
                "x", x, f"(batch, {math.prod(grid)}, dim) on a grid of {grid}"
            )

        features = x.movedim(channel_dim, -1).contiguous()
        if mask is not None:
            features = features.where(mask[..., None], 0)
        reduced, key_mask = self._downsample(
            features.view(x.shape[0], *grid, features.shape[-1]),
            None if mask is None else mask.reshape(x.shape[0], *grid),
        )
        q, kv = apply_linear(self.q, features), apply_linear(self.kv, reduced)
        q = q.flatten(1, -2).unflatten(-1, (self.heads, self.dim_head))
        kv = kv.flatten(1, -2).unflatten(-1, (2, self.heads, self.dim_head))
        key_mask = None if key_mask is None else key_mask.flatten(1)
        dropout_p = self.dropout if self.training else 0.0
        out = sr_attention(q, *kv.unbind(2), key_mask=key_mask, dropout_p=dropout_p)
        y = apply_linear(self.proj, out.flatten(2).unflatten(1, features.shape[1:-1]))
        if mask is not None:
            y = y.where(mask[..., None], 0)
        return match_memory_format(x, y.movedim(-1, channel_dim), channel_dim)

    def _resolve_grid(self, H: Any, W: Any, grid: Any) -> tuple[int, ...] | None:
        name = "grid"
        if H is not None or W is not None:
            if grid is not None:
                raise ValueError(f"pass either H and W, or grid, got H={H}, W={W} and grid={grid}")
            name, grid = "(H, W)", (checks.check_int("H", H, 1), checks.check_int("W", W, 1))
        if grid is None:
            return None
        return checks.check_per_axis(
            name, checks.check_sequence(name, grid), len(self.sr_ratio), minimum=1
        )

    def _downsample(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the input of the `kv` projection, and its key mask."""
        if self.sr is None or self.norm is None:
            return x, mask
        if self.pool:
            x, mask = adaptive_average_pool(x, mask, self.pool)
        elif mask is not None:
            x, mask = align_patches(x, mask, self.sr_ratio)
        x = self.norm(self.sr(pad_to_min_shape(x, self.sr_ratio).movedim(-1, 1)).movedim(1, -1))
        return F.gelu(x) if self.pool else x, mask

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        convert_transformers_keys(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        names = "heads", "sr_ratio", "pool", "dropout"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in (*names, "channel_dim"))


# Each entry is a child of this layer and its sources in transformers' SegFormer. The first five use
# the attribute names of transformers' classes, and the others the keys of its checkpoint files.
_TRANSFORMERS_MODULE_NAMES = (
    ("q", ["q_proj"]),
    ("kv", ["k_proj", "v_proj"]),
    ("proj", ["o_proj"]),
    ("sr", ["sequence_reduction.sequence_reduction"]),
    ("norm", ["sequence_reduction.layer_norm"]),
    ("q", ["self.query"]),
    ("kv", ["self.key", "self.value"]),
    ("proj", ["output.dense"]),
    ("sr", ["self.sr"]),
    ("norm", ["self.layer_norm"]),
)


def convert_transformers_keys(state_dict: dict[str, Any], prefix: str) -> None:
    """Renames and concatenates, in place, transformers' entries for the layer at `prefix`."""
    for target, sources in _TRANSFORMERS_MODULE_NAMES:
        for parameter_name in ("weight", "bias"):
            keys = [f"{prefix}{name}.{parameter_name}" for name in sources]
            if all(key in state_dict for key in keys):
                state_dict[f"{prefix}{target}.{parameter_name}"] = torch.cat(
                    [state_dict.pop(key) for key in keys]
                )
