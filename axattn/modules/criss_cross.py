"""CCNet's attention layer, built on `criss_cross_attention`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._core import checks
from ..functional import criss_cross_attention
from ._features import check_input, match_memory_format, to_channels_last
from ._tracing import trace_as_leaf


class CrissCrossAttention(nn.Module):
    """Computes `x + gamma * attention(x)`, where each pixel attends to its row and its column.

    It matches CCNet's layer numerically, and uses the same state-dict keys. It takes and returns
    `(B, dim, H, W)` for any H and W, in the same memory format. `gamma` is initialized to 0. CCNet
    applies the layer twice, so that each output depends on every pixel.

    Args:
        dim: The number of channels of the input and of v, at most 512 per head.
        heads: The number of attention heads. CCNet has one.
        dim_head: The head dimension of q and k. The default is `max(1, dim // (8 * heads))`.
        channel_dim: 1, or -1 for `(B, H, W, dim)`.
    """

    def __init__(
        self,
        dim: int,
        heads: int = 1,
        *,
        dim_head: int | None = None,
        channel_dim: int = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory_kwargs: dict[str, Any] = {"device": device, "dtype": dtype}
        self.heads = checks.check_int("heads", heads, 1)
        dim = checks.check_int("dim", dim, 1, self.heads * checks.MAX_HEAD_DIM_V)
        if dim % self.heads:
            raise ValueError(f"dim must be a multiple of heads, {heads}, but is {dim}")
        dim_head = max(1, dim // (8 * self.heads)) if dim_head is None else dim_head
        qk_dim = self.heads * checks.check_int("dim_head", dim_head, 1, checks.MAX_HEAD_DIM_QK)
        self.channel_dim = checks.check_choice("channel_dim", channel_dim, (1, -1))
        self.gamma = nn.Parameter(torch.zeros(1, **factory_kwargs))
        self.query_conv = nn.Conv2d(dim, qk_dim, 1, **factory_kwargs)
        self.key_conv = nn.Conv2d(dim, qk_dim, 1, **factory_kwargs)
        self.value_conv = nn.Conv2d(dim, dim, 1, **factory_kwargs)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gamma)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Where the bool `(B, H, W)` `mask` is False, `x` is ignored and the output is 0."""
        if isinstance(x, Proxy):
            return trace_as_leaf(self, x, mask)
        check_input(x, mask, self.value_conv, self.channel_dim, range(2, 3))
        features = x.movedim(self.channel_dim, 1)
        checks.check_per_axis("each spatial size of x", features.shape[2:], 2, minimum=1)
        if mask is not None:
            features = features.where(mask[:, None], 0)
        y = apply_criss_cross_layer(self, to_channels_last(features, 1), self.heads, mask)
        return match_memory_format(x, y.movedim(1, self.channel_dim), self.channel_dim)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, channel_dim={self.channel_dim}"


def apply_criss_cross_layer(layer: Any, x: Tensor, head_count: int, mask: Tensor | None) -> Tensor:
    """Computes the layer on `(B, dim, H, W)`, for any module that has CCNet's attributes."""
    q, k, v = (
        projection(x).movedim(1, -1).unflatten(-1, (head_count, -1))
        for projection in (layer.query_conv, layer.key_conv, layer.value_conv)
    )
    out = criss_cross_attention(q, k, v, scale=1.0, mask=mask)
    return torch.addcmul(x, out.flatten(-2).movedim(-1, 1), layer.gamma)
