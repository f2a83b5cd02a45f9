"""Global or windowed attention with a learned position bias, built on `bias_attention`."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._core import checks
from .._core.problem import get_accumulator_dtype
from ..functional import bias_attention
from ._features import ProjectedAttention, check_input
from ._tracing import trace_as_leaf

IntOrPair = int | Sequence[int]
# Each entry is a parameter, one of its offset dimensions, and the grid axis of that dimension.
_TABLE_DIMS = ("table", 1, 0), ("table", 2, 1), ("rel_h", 0, 0), ("rel_w", 0, 1)


class PositionBiasAttention2d(ProjectedAttention):
    """Multi-head self-attention over a whole image or its windows, with no residual and no norm.

    It takes `(B, dim, H, W)` for any H and W, and returns `(B, dim_out, H, W)` in the same memory
    format. Exactly one of `size` and `window` is required.

    Args:
        dim, heads, dim_head, dim_out, qkv_bias, dropout, channel_dim: As in `AxialAttention`.
        size: Selects global attention, with tables for this (H, W). For an input of another size,
            the tables are interpolated linearly.
        window: Selects attention within windows of this size, truncated at the image border.
        shift: Window borders lie at `shift + n * window` on each axis.
        position: "bias" learns a scalar per head and 2D offset (Swin, BEiT). "relative" learns a
            vector per offset on each axis, which q multiplies and the heads share (SAM, BoTNet).
        prefix: The number of class tokens. They precede the image tokens and have separate biases.
    """

    table: Tensor | None
    rel_h: Tensor | None
    rel_w: Tensor | None
    prefix_bias: Tensor | None

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        size: IntOrPair | None = None,
        window: IntOrPair | None = None,
        shift: IntOrPair = 0,
        position: Literal["bias", "relative"] = "bias",
        prefix: int = 0,
        dim_head: int | None = None,
        dim_out: int | None = None,
        qkv_bias: bool = False,
        dropout: float = 0.0,
        channel_dim: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        super().__init__(
            dim, heads, dim_head, dim_out, qkv_bias, dropout, channel_dim, **factory_kwargs
        )
        if (size is None) == (window is None):
            raise ValueError(
                f"exactly one of size and window is required, got size={size} and window={window}"
            )
        self.position = checks.check_choice("position", position, ("bias", "relative"))
        self.prefix = checks.check_int("prefix", prefix, 0)
        self.size = None if size is None else checks.check_per_axis("size", size, 2, minimum=1)
        self.window, self.shift = checks.check_windows(window, shift, 2, self.prefix)
        row_count, column_count = (2 * length - 1 for length in self.size or self.window or ())

        def make_table(is_used: bool, *shape: int) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(shape, **factory_kwargs)) if is_used else None

        self.register_parameter(
            "table", make_table(position == "bias", self.heads, row_count, column_count)
        )
        self.register_parameter(
            "rel_h", make_table(position == "relative", row_count, self.dim_head)
        )
        self.register_parameter(
            "rel_w", make_table(position == "relative", column_count, self.dim_head)
        )
        self.register_parameter("prefix_bias", make_table(self.prefix > 0, self.heads, 3))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes the position tables. Each projection has its own `reset_parameters`."""
        for table in self.parameters(recurse=False):
            nn.init.normal_(table, std=0.02)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, grid: Sequence[int] | None = None
    ) -> Tensor:
        """Applies the layer to a feature map, or to flattened tokens if `grid` is given.

        Args:
            mask: A bool tensor with the shape of `x` without its channels. Where it is False, `x`
                is ignored and the output is 0.
            grid: `(H, W)`. With it, `x` and the result are `(B, prefix + H * W, channels)`.
        """
        if isinstance(x, Proxy):
            return trace_as_leaf(self, x, mask, grid=grid)
        channel_dim, axis_count = (self.channel_dim, 2) if grid is None else (-1, 1)
        check_input(x, mask, self.qkv, channel_dim, range(axis_count, axis_count + 1))
        if grid is not None:
            grid = checks.check_per_axis("grid", grid, 2, minimum=1)
            if x.shape[1] != self.prefix + math.prod(grid):
                token_count = f"{self.prefix} + {grid[0]} * {grid[1]}"
                raise checks.make_shape_error(
                    "x", x, f"(batch, {token_count}, dim) for this prefix and grid"
                )
        elif self.prefix:
            raise ValueError(
                f"prefix={self.prefix} requires flattened tokens and grid=(H, W), got grid=None"
            )

        spatial_shape = grid or checks.check_per_axis(
            "each spatial size of x", x.movedim(channel_dim, -1).shape[1:3], 2, 1
        )
        table, rel = self._get_resized_tables(self.window or spatial_shape)
        out = bias_attention(
            *self.project_qkv(x, mask, channel_dim),
            table=table,
            rel=rel,
            window=self.window,
            shift=self.shift,
            grid=grid,
            prefix_bias=self.prefix_bias,
            mask=mask,
            dropout_p=self.dropout if self.training else 0.0,
        )
        return self.project_output(out, x, mask, channel_dim)

    def _get_resized_tables(
        self, spatial_shape: Sequence[int]
    ) -> tuple[Tensor | None, list[Tensor] | None]:
        if self.rel_h is not None and self.rel_w is not None:
            return None, [
                resize_table(self.rel_h, 0, spatial_shape[0]),
                resize_table(self.rel_w, 0, spatial_shape[1]),
            ]
        assert self.table is not None
        table = resize_table(self.table, 1, spatial_shape[0])
        return resize_table(table, 2, spatial_shape[1]), None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Interpolates the tables of a layer that was built for another size."""
        spatial_shape = self.size or self.window or ()
        for name, dim, axis in _TABLE_DIMS:
            parameter, table = getattr(self, name), state_dict.get(prefix + name)
            if parameter is not None and table is not None and table.ndim == parameter.ndim:
                state_dict[prefix + name] = resize_table(table, dim, spatial_shape[axis])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        names = "heads", "size", "window", "shift", "position", "prefix", "dropout"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in (*names, "channel_dim"))


def resize_table(table: Tensor, dim: int, length: int) -> Tensor:
    """Interpolates `table` linearly along `dim` to the `2 * length - 1` offsets of an axis.

    It uses a matmul, because the gradient of `F.interpolate` is nondeterministic on a GPU.
    """
    source_count, target_count = table.shape[dim], 2 * length - 1
    if not torch.compiler.is_compiling() and source_count == target_count:
        return table
    dtype = get_accumulator_dtype(table.dtype)
    source_indices = torch.arange(source_count, dtype=dtype, device=table.device)
    target_indices = torch.arange(target_count, dtype=dtype, device=table.device)
    coordinates = (target_indices + 0.5) * source_count / target_count - 0.5
    coordinates = coordinates.clamp(0, source_count - 1)
    weights = (1 - (coordinates - source_indices[:, None]).abs()).clamp(min=0)
    return (table.movedim(dim, -1) @ weights.to(table.dtype)).movedim(-1, dim)
