"""The position-sensitive axial attention of Axial-DeepLab and Medical Transformer."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional as F

from .._core import checks
from ._batch_norm import can_fold_norm, check_sample_count
from ._deeplab import compute_deeplab_attention
from ._features import adapt_table_radius, check_input, match_memory_format, to_channels_last
from ._tracing import trace_as_leaf

_INITIAL_GATE_VALUES = {"f_qr": 0.1, "f_kr": 0.1, "f_sve": 0.1, "f_sv": 1.0}


class AxialDeepLabAttention(nn.Module):
    """Attention along one axis of an image, with BatchNorms on qkv, the scores and the output.

    It matches the upstream Axial-DeepLab layer numerically in training and eval mode, and uses the
    same state-dict keys. It takes `(B, dim, H, W)` for any H and W, and returns
    `(B, dim_out, ceil(H / stride), ceil(W / stride))` in the same memory format.

    Args:
        dim, heads, dim_out, span, channel_dim: As in `AxialAttention`. The head dimension of v is
            `dim_out // heads`, and that of q and k is half of it.
        axis: 0 attends along the height, and 1 along the width.
        max_distance: Larger offsets are clamped to this distance. It is the upstream `kernel_size`
            minus 1. The default is `span // 2`, or 64 without a span.
        stride: The stride of the final average pooling.
        position: "none" omits the position tables, as Medical Transformer's local branch does.
        gated: Whether to add Medical Transformer's four scalar gates. As upstream, they are created
            with `requires_grad=False`.
    """

    relative: Tensor | None

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        *,
        axis: int,
        dim_out: int | None = None,
        max_distance: int | None = None,
        span: int | None = None,
        stride: int = 1,
        position: Literal["relative", "none"] = "relative",
        gated: bool = False,
        channel_dim: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        dim, self.heads = checks.check_int("dim", dim, 1), checks.check_int("heads", heads, 1)
        name, out_channels = ("dim", dim) if dim_out is None else ("dim_out", dim_out)
        out_channels = checks.check_int(name, out_channels, 1, self.heads * checks.MAX_HEAD_DIM_V)
        if out_channels % (2 * self.heads):
            raise ValueError(
                f"{name} must be a multiple of 2 * heads, {2 * heads}, but is {out_channels}"
            )
        self.axis, self.span = checks.check_axis(axis, 2), checks.check_span(span)
        if max_distance is None:
            max_distance = 64 if self.span is None else self.span // 2
        self.max_distance = checks.check_int("max_distance", max_distance, 0)
        self.stride = checks.check_int("stride", stride, 1)
        self.channel_dim = checks.check_choice("channel_dim", channel_dim, (1, -1))
        self.position = checks.check_choice("position", position, ("relative", "none"))
        self.gated, has_tables = checks.check_bool("gated", gated), position == "relative"
        if gated and not has_tables:
            raise ValueError(
                f"gated=True requires position='relative', got position={position!r}: "
                "the gates scale the position terms"
            )

        for gate in _INITIAL_GATE_VALUES if gated else ():
            self.register_parameter(gate, nn.Parameter(torch.empty((), **factory_kwargs), False))
        table = torch.empty(
            2 * out_channels // self.heads, 2 * self.max_distance + 1, **factory_kwargs
        )
        self.register_parameter("relative", nn.Parameter(table) if has_tables else None)
        self.qkv_transform = nn.Conv1d(dim, 2 * out_channels, 1, bias=False, **factory_kwargs)
        self.bn_qkv = nn.BatchNorm1d(2 * out_channels, **factory_kwargs)
        self.bn_similarity = nn.BatchNorm2d((3 if has_tables else 1) * self.heads, **factory_kwargs)
        self.bn_output = nn.BatchNorm1d((2 if has_tables else 1) * out_channels, **factory_kwargs)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Applies the upstream initialization. Each norm has its own `reset_parameters`."""
        nn.init.normal_(self.qkv_transform.weight, std=self.qkv_transform.in_channels**-0.5)
        if self.relative is not None:
            nn.init.normal_(self.relative, std=(len(self.relative) / 2) ** -0.5)
        for gate, value in _INITIAL_GATE_VALUES.items() if self.gated else ():
            nn.init.constant_(getattr(self, gate), value)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Where the bool `(B, H, W)` `mask` is False, `x` is ignored, also by batch statistics."""
        if isinstance(x, Proxy):
            return trace_as_leaf(self, x, mask)
        check_input(x, mask, self.qkv_transform, self.channel_dim, range(2, 3))
        features = x.movedim(self.channel_dim, 1)
        checks.check_per_axis("each spatial size of x", features.shape[2:], 2, minimum=1)
        if features.numel() == features.shape[1]:  # raise before any norm updates its buffers
            for norm in (self.bn_qkv, self.bn_similarity, self.bn_output):
                if can_fold_norm(norm, nn.BatchNorm1d) or can_fold_norm(norm, nn.BatchNorm2d):
                    check_sample_count(norm, features)

        features = to_channels_last(features, 1)
        if mask is not None:
            features = features.where(mask[:, None], 0)
        y = compute_deeplab_attention(self, features, self.heads, self.axis, self.span, mask)
        if self.stride > 1:
            y = F.avg_pool2d(y, self.stride, ceil_mode=True)
        if self.stride > 1 and mask is not None:
            valid_fraction = F.avg_pool2d(mask[:, None].to(y.dtype), self.stride, ceil_mode=True)
            y = y / valid_fraction.where(valid_fraction > 0, 1)
        return match_memory_format(x, y.movedim(1, self.channel_dim), self.channel_dim)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Discards the upstream index buffer, and adapts the table to `max_distance`."""
        state_dict.pop(f"{prefix}flatten_index", None)
        if (table := state_dict.get(f"{prefix}relative")) is not None and table.ndim == 2:
            state_dict[f"{prefix}relative"] = adapt_table_radius(
                table, 1, self.max_distance, self.span
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        names = "heads", "axis", "max_distance", "span", "stride", "position", "gated"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in (*names, "channel_dim"))
