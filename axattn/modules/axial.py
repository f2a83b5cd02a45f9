"""Axial attention layers: projections and position tables around `axial_attention`."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._core import checks
from ..functional import axial_attention
from ..functional._sharded import is_sharded, redistribute_like, replicate, reshard
from ._features import (
    ProjectedAttention,
    adapt_table_radius,
    check_input,
    match_memory_format,
    to_channels_last,
)
from ._folding import can_fold
from ._tracing import trace_as_leaf

Position = Literal["relative", "bias", "none"]


class AxialAttention(ProjectedAttention):
    """Multi-head self-attention along one axis of a grid, with no residual and no norm.

    It takes `(batch, dim, *grid)` with 1 to 3 grid axes of any size, and returns
    `(batch, dim_out, *grid)` in the same memory format.

    Args:
        dim: The number of input channels.
        heads: The number of attention heads.
        axis: The grid axis to attend along. On an image, 0 is along columns and 1 along rows.
        dim_head: The head dimension of q, k and v, at most 256. The default is `dim // heads`.
        dim_out: The number of output channels. The default is `dim`.
        qkv_bias: Whether the projection to q, k and v has a bias.
        position: "relative" learns a vector per offset for each of q, k and v, which the heads
            share. "bias" learns a scalar per head and offset. "none" learns neither.
        max_distance: Larger offsets are clamped to this distance in the position tables.
        span: An odd sliding-window size. A query attends to the `span` keys centered on it.
        causal: Whether a query attends only to its own and earlier positions.
        dropout: The dropout probability of the attention weights, in training mode.
        channel_dim: 1, or -1 for `(batch, *grid, dim)`.
    """

    rel_q: Tensor | None
    rel_k: Tensor | None
    rel_v: Tensor | None
    table: Tensor | None

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        axis: int = -1,
        dim_head: int | None = None,
        dim_out: int | None = None,
        qkv_bias: bool = False,
        position: Position = "relative",
        max_distance: int = 64,
        span: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        channel_dim: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        super().__init__(
            dim, heads, dim_head, dim_out, qkv_bias, dropout, channel_dim, **factory_kwargs
        )
        self.axis = checks.check_int("axis", axis, -3, 2)
        self.position = checks.check_choice("position", position, ("relative", "bias", "none"))
        self.max_distance = checks.check_int("max_distance", max_distance, 0)
        self.span, self.causal = checks.check_span(span), checks.check_bool("causal", causal)
        offset_count = 2 * self.max_distance + 1

        def make_table(kind: Position, *shape: int) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(shape, **factory_kwargs)) if position == kind else None

        for name in ("rel_q", "rel_k", "rel_v"):
            self.register_parameter(name, make_table("relative", offset_count, self.dim_head))
        self.register_parameter("table", make_table("bias", self.heads, offset_count))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes the position tables. Each projection has its own `reset_parameters`."""
        for name, table in self.named_parameters(recurse=False):
            nn.init.normal_(table, std=0.02 if name == "table" else self.dim_head**-0.5)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Where the bool `(batch, *grid)` `mask` is False, `x` is ignored and the output is 0."""
        if isinstance(x, Proxy):
            return trace_as_leaf(self, x, mask)
        min_axis_count = max(self.axis + 1, -self.axis)
        check_input(x, mask, self.qkv, self.channel_dim, range(min_axis_count, 4))
        return self._forward_sharded(x, mask) if is_sharded(x) else self._compute_attention(x, mask)

    def _compute_attention(self, x: Tensor, mask: Tensor | None) -> Tensor:
        out = axial_attention(
            *self.project_qkv(x, mask, self.channel_dim),
            axis=self.axis,
            rel_q=self.rel_q,
            rel_k=self.rel_k,
            rel_v=self.rel_v,
            table=self.table,
            mask=mask,
            span=self.span,
            causal=self.causal,
            dropout_p=self.dropout if self.training else 0.0,
        )
        return self.project_output(out, x, mask, self.channel_dim)

    def _forward_sharded(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Reshards `x` before the projection, which moves a third of the data of q, k and v."""
        dims = [dim for dim in range(x.ndim) if dim != self.channel_dim % x.ndim]
        resharded = reshard(x, [dim for dim in dims if dim != dims[1:][self.axis]])
        mask = None if mask is None else replicate("mask", mask, x)
        return redistribute_like(self._compute_attention(resharded, mask), x)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, dim in (("rel_q", 0), ("rel_k", 0), ("rel_v", 0), ("table", 1)):
            if (table := state_dict.get(prefix + name)) is not None and table.ndim == 2:
                state_dict[prefix + name] = adapt_table_radius(
                    table, dim, self.max_distance, self.span
                )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        names = "heads", "axis", "position", "max_distance", "span", "causal", "dropout"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in (*names, "channel_dim"))


class _AxialAttentionNd(nn.Module):
    """Holds one `AxialAttention` per grid axis, under the attribute names in `AXES`."""

    AXES: tuple[str, ...]

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        dim_head: int | None = None,
        dim_out: int | None = None,
        qkv_bias: bool = False,
        position: Position = "relative",
        max_distance: int | Sequence[int] = 64,
        span: int | Sequence[int | None] | None = None,
        combine: Literal["sequential", "sum"] = "sequential",
        causal: bool | Sequence[bool] = False,
        dropout: float = 0.0,
        channel_dim: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.combine = checks.check_choice("combine", combine, ("sequential", "sum"))
        self.channel_dim = channel_dim
        for axis, name in enumerate(self.AXES):
            is_output_layer = combine == "sum" or name == self.AXES[-1]
            layer = AxialAttention(
                dim,
                heads,
                axis=axis,
                dim_head=dim_head,
                dim_out=dim_out if is_output_layer else None,
                qkv_bias=qkv_bias,
                position=position,
                max_distance=self._get_axis_value("max_distance", max_distance, axis),
                span=self._get_axis_value("span", span, axis),
                causal=self._get_axis_value("causal", causal, axis),
                dropout=dropout,
                channel_dim=channel_dim,
                device=device,
                dtype=dtype,
            )
            self.add_module(name, layer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "channel_dim" not in state:  # pickles of version 0.1.0 store it only in the children
            self.channel_dim = getattr(self, self.AXES[0]).channel_dim

    def _get_axis_value(self, name: str, value: Any, axis: int) -> Any:
        if not isinstance(value, Sequence):
            return value
        if len(value) != len(self.AXES):
            raise ValueError(
                f"{name} must be one value, or one for each of {self.AXES}, but is {value!r}"
            )
        return value[axis]

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Where the bool `(batch, *grid)` `mask` is False, `x` is ignored and the output is 0."""
        if isinstance(x, Proxy):
            return trace_as_leaf(self, x, mask)
        first_layer, *later_layers = (getattr(self, name) for name in self.AXES)
        axis_count, channel_dim = len(self.AXES), self.channel_dim
        projection = first_layer.qkv if can_fold(first_layer, AxialAttention) else None
        check_input(x, mask, projection, channel_dim, range(axis_count, axis_count + 1))
        features = x if is_sharded(x) else to_channels_last(x, channel_dim)
        y = first_layer(features, mask)
        for layer in later_layers:
            y = y + layer(features, mask) if self.combine == "sum" else layer(y, mask)
        return y if is_sharded(x) else match_memory_format(x, y, channel_dim)

    def extra_repr(self) -> str:
        return f"combine={self.combine!r}"


class AxialAttention2d(_AxialAttentionNd):
    """Attention along the height of an image, then along its width.

    It takes `(B, dim, H, W)` for any H and W, and returns `(B, dim_out, H, W)` in the same memory
    format. Each axis is an `AxialAttention`, which documents the other arguments.

    Args:
        combine: With "sequential", each axis reads the output of the previous axis, and the last
            projects to `dim_out`. With "sum", each axis reads the input, and the outputs are added.
        max_distance, span, causal: One value, or one per axis.
    """

    AXES = ("height", "width")
    height: AxialAttention
    width: AxialAttention


class AxialAttention3d(_AxialAttentionNd):
    """`AxialAttention2d` for volumes and video, `(B, dim, D, H, W)`: depth, height, then width."""

    AXES = ("depth", "height", "width")
    depth: AxialAttention
    height: AxialAttention
    width: AxialAttention
