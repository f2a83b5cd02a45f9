"""SegFormer's backbone. Within a stage, feature maps are `(batch, H, W, channels)`."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional as F

from .._core import checks
from ..modules._features import apply_linear, check_input, to_channels_last
from ..modules._folding import can_fold
from ..modules.spatial_reduction import SpatialReductionAttention
from .segformer_sizes import SegFormerSize, Stage, resolve_size


class MixTransformer(nn.Module):
    """An encoder that takes `(B, in_channels, H, W)`, and returns each stage's feature map.

    The feature maps are `(B, channels, H, W)`, channels-last in memory.

    Args:
        size: "b0" to "b5", whose stages have strides 4, 8, 16 and 32, or a `SegFormerSize`.
        drop_path: The stochastic depth rate of the last block. It rises linearly from 0.
    """

    def __init__(
        self,
        size: str | SegFormerSize = "b0",
        *,
        in_channels: int = 3,
        drop_path: float = 0.1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        stages = resolve_size(size).stages
        self.widths = tuple(stage.width for stage in stages)
        input_channels = checks.check_int("in_channels", in_channels, 1), *self.widths[:-1]
        block_count = sum(stage.depth for stage in stages)
        drop_path = checks.check_float("drop_path", drop_path, 0, 1)
        drop_path_rates = (
            drop_path * index / max(1, block_count - 1) for index in range(block_count)
        )
        self.stages = nn.ModuleList(
            _Stage(channels, stage, drop_path_rates, device=device, dtype=dtype)
            for channels, stage in zip(input_channels, stages, strict=True)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        if not isinstance(x, Proxy):
            first_stage: Any = self.stages[0]
            embedding = first_stage.embed if can_fold(first_stage, _Stage) else None
            check_input(x, None, embedding, 1, range(2, 3))
            checks.check_per_axis("each spatial size of x", x.shape[2:], 2, minimum=1)
        feature_maps = [to_channels_last(x, 1)]
        for stage in self.stages:
            feature_maps.append(stage(feature_maps[-1]))
        return feature_maps[1:]


class _Stage(nn.Module):
    def __init__(
        self,
        in_channels: int,
        stage: Stage,
        drop_path_rates: Iterator[float],
        **factory_kwargs: Any,
    ) -> None:
        super().__init__()
        patch_size, embed_dim = stage.patch, stage.width
        self.embed = nn.Conv2d(
            in_channels, embed_dim, patch_size, stage.stride, patch_size // 2, **factory_kwargs
        )
        self.embed_norm = nn.LayerNorm(embed_dim, **factory_kwargs)
        blocks = [
            _Block(stage, next(drop_path_rates), **factory_kwargs) for _ in range(stage.depth)
        ]
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(embed_dim, **factory_kwargs)
        for module in self.modules():
            initialize_parameters(module)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed_norm(self.embed(x).movedim(1, -1))
        return self.norm(self.blocks(x)).movedim(-1, 1)

    # The original release and transformers differ in this eps, so the state dict stores it.
    def get_extra_state(self) -> Tensor:
        norms = self._get_eps_norms()
        return torch.tensor(norms[-1].eps if norms else 1e-5, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        eps = state.item() if isinstance(state, Tensor) and state.numel() == 1 else state
        eps = checks.check_float("_extra_state, the LayerNorm eps,", eps, 0, math.inf)
        for norm in self._get_eps_norms():
            norm.eps = eps

    def _get_eps_norms(self) -> list[nn.LayerNorm]:
        """Returns the LayerNorms in the blocks' `norm1` and `norm2`, then in `norm`.

        They are found by path, because any of these modules can be wrapped or replaced.
        """
        return [
            module
            for path, module in self.named_modules()
            if isinstance(module, nn.LayerNorm)
            and (path.split(".")[0] == "norm" or {"norm1", "norm2"} & {*path.split(".")})
        ]


class _Block(nn.Module):
    def __init__(self, stage: Stage, drop_path: float, **factory_kwargs: Any) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1 = nn.LayerNorm(stage.width, **factory_kwargs)
        self.attn = SpatialReductionAttention(
            stage.width, stage.heads, sr_ratio=stage.sr_ratio, channel_dim=-1, **factory_kwargs
        )
        self.norm2 = nn.LayerNorm(stage.width, **factory_kwargs)
        self.mlp = _MixFFN(stage.width, int(stage.width * stage.mlp_ratio), **factory_kwargs)

    def forward(self, x: Tensor) -> Tensor:
        x = self._add_residual(x, self.attn(self.norm1(x)))
        return self._add_residual(x, self.mlp(self.norm2(x)))

    def _add_residual(self, x: Tensor, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_path):
            return x + branch
        return x.addcmul(branch, F.dropout(x.new_ones(x.shape[0], 1, 1, 1), self.drop_path))


class _MixFFN(nn.Module):
    def __init__(self, embed_dim: int, hidden_dim: int, **factory_kwargs: Any) -> None:
        super().__init__()
        self.fc1 = nn.Linear(embed_dim, hidden_dim, **factory_kwargs)
        self.dwconv = nn.Conv2d(
            hidden_dim, hidden_dim, 3, padding=1, groups=hidden_dim, **factory_kwargs
        )
        self.fc2 = nn.Linear(hidden_dim, embed_dim, **factory_kwargs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.dwconv(apply_linear(self.fc1, x).movedim(-1, 1)).movedim(1, -1)
        return apply_linear(self.fc2, F.gelu(x))


def initialize_parameters(module: nn.Module) -> None:
    """Applies the initialization of the original SegFormer release to `module`."""
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.02)
    elif isinstance(module, nn.Conv2d):
        fan_out = module.weight[:, 0].numel() // module.groups
        nn.init.normal_(module.weight, std=(2 / fan_out) ** 0.5)
    if isinstance(module, (nn.Linear, nn.Conv2d)) and module.bias is not None:
        nn.init.zeros_(module.bias)
