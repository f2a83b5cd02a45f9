"""SegFormer's all-MLP decoder."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional as F

from ..modules._batch_norm import can_fold_norm, uses_batch_stats
from ..modules._features import to_channels_last
from ..modules._folding import can_fold
from ..modules._pointwise import can_fold_pointwise

_STRIP_BYTES = 2**21


class Decoder(nn.Module):
    """Projects and resizes the feature maps, concatenates them deepest first, and fuses them.

    Those steps are linear. With stock children, they reduce to one matmul per feature map at its
    own resolution, followed by the resize and a sum.
    """

    def __init__(
        self,
        stage_channels: Sequence[int],
        decoder_dim: int,
        class_count: int,
        dropout: float,
        **factory_kwargs: Any,
    ) -> None:
        super().__init__()
        self.projections: Any = nn.ModuleList(
            nn.Linear(dim, decoder_dim, **factory_kwargs) for dim in stage_channels
        )
        self.fuse = nn.Conv2d(
            len(stage_channels) * decoder_dim, decoder_dim, 1, bias=False, **factory_kwargs
        )
        self.norm = nn.BatchNorm2d(decoder_dim, **factory_kwargs)
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Conv2d(decoder_dim, class_count, 1, **factory_kwargs)

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        if (
            isinstance(feature_maps, Proxy)
            or isinstance(feature_maps[0], Proxy)
            or not self._can_fold_fusion()
        ):
            return self._classify(self._project_and_fuse(feature_maps), inplace=False)
        channel_counts = [layer.out_features for layer in self.projections]
        fuse_weights = self.fuse.weight.flatten(1).split(channel_counts[::-1], 1)[::-1]
        fine_projection, *coarse_projections = (
            ((fuse_weight @ layer.weight)[:, :, None, None], fuse_weight @ layer.bias)
            for fuse_weight, layer in zip(fuse_weights, self.projections, strict=True)
        )
        x = feature_maps[0]
        coarse_maps = [
            F.conv2d(y, *projection)
            for y, projection in zip(feature_maps[1:], coarse_projections, strict=True)
        ]
        is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling()
        is_cpu_inference = x.is_cpu and not (is_traced or torch.is_grad_enabled())
        if is_cpu_inference and coarse_maps and len(x) and self._is_head_pointwise():
            return self._classify_in_strips(x, fine_projection, coarse_maps)
        fused = F.conv2d(x, *fine_projection)
        for y in coarse_maps:
            fused += F.interpolate(y, x.shape[2:], mode="bilinear")
        return self._classify(fused, inplace=can_fold_norm(self.norm, nn.BatchNorm2d))

    def _can_fold_fusion(self) -> bool:
        """Returns whether `projections` and `fuse` are stock modules."""
        return (
            can_fold_pointwise(self.fuse, nn.Conv2d)
            and self.fuse.bias is None
            and all(can_fold(p, nn.Linear) and p.bias is not None for p in self.projections)
        )

    def _is_head_pointwise(self) -> bool:
        """Returns whether `_classify` gives the same result on strips as on the whole map."""
        return (
            can_fold_norm(self.norm, nn.BatchNorm2d)
            and not uses_batch_stats(self.norm)
            and can_fold(self.dropout, nn.Dropout, training=False)
            and can_fold_pointwise(self.classifier, nn.Conv2d)
        )

    def _project_and_fuse(self, feature_maps: Any) -> Tensor:
        """Calls each projection on `(batch, H * W, channels)`, then `fuse` on the concatenation."""
        resized = []
        for index, projection in enumerate(self.projections):
            y = projection(feature_maps[index].flatten(2).transpose(1, 2)).transpose(1, 2)
            y = y.unflatten(2, feature_maps[index].shape[2:])
            resized.append(
                F.interpolate(y, feature_maps[0].shape[2:], mode="bilinear") if index else y
            )
        return self.fuse(to_channels_last(torch.cat(resized[::-1], 1), 1))

    def _classify(self, fused: Tensor, inplace: bool) -> Tensor:
        return self.classifier(self.dropout(F.relu(self.norm(fused), inplace)))

    def _classify_in_strips(
        self, x: Tensor, fine_projection: tuple[Tensor, Tensor], coarse_maps: list[Tensor]
    ) -> Tensor:
        """Fuses and classifies a few rows at a time, so the fused features stay in the cache.

        Args:
            x: The feature map at the highest resolution.
            fine_projection: The folded weight and bias for `x`.
            coarse_maps: The other feature maps, already projected.
        """
        batch_size, _, height, width = x.shape
        tokens = torch.cat([y.movedim(1, -1).flatten(1, 2) for y in coarse_maps], 1)
        token_indices, weights = _compute_bilinear_taps(
            [y.shape[2:] for y in coarse_maps], height, width, tokens.dtype
        )
        class_count = self.classifier.out_channels
        logits = tokens.new_empty(batch_size, height, width, class_count).movedim(-1, 1)
        strip_height = max(1, _STRIP_BYTES // (width * tokens[0, 0].nbytes))
        for sample_index, row_start in itertools.product(
            range(batch_size), range(0, height, strip_height)
        ):
            rows = slice(row_start, row_start + strip_height)
            pixels = slice(row_start * width, (row_start + strip_height) * width)
            resized = F.embedding_bag(
                token_indices[pixels],
                tokens[sample_index],
                mode="sum",
                per_sample_weights=weights[pixels],
            )
            fused = F.conv2d(x[sample_index : sample_index + 1, :, rows], *fine_projection)
            fused += resized.view(1, -1, width, fused.shape[1]).movedim(-1, 1)
            logits[sample_index : sample_index + 1, :, rows] = self._classify(fused, inplace=True)
        return logits


def _compute_bilinear_taps(
    grids: Sequence[Sequence[int]], height: int, width: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the indices and weights that resize each of `grids` to `(height, width)` bilinearly.

    Both are `(height * width, 4 * len(grids))`. An index refers to the concatenation of the
    flattened grids.
    """
    row_offsets, row_weights, column_indices, column_weights = [], [], [], []
    grid_offset = 0
    for row_count, column_count in grids:
        indices, weights = _compute_linear_taps(row_count, height)
        row_offsets.append((grid_offset + indices * column_count).repeat_interleave(2, 1))
        row_weights.append(weights.repeat_interleave(2, 1))
        indices, weights = _compute_linear_taps(column_count, width)
        column_indices.append(indices.repeat(1, 2))
        column_weights.append(weights.repeat(1, 2))
        grid_offset += row_count * column_count
    indices = torch.cat(row_offsets, 1)[:, None] + torch.cat(column_indices, 1)
    weights = torch.cat(row_weights, 1).to(dtype)[:, None] * torch.cat(column_weights, 1).to(dtype)
    return indices.flatten(0, 1), weights.flatten(0, 1)


def _compute_linear_taps(source_length: int, target_length: int) -> tuple[Tensor, Tensor]:
    """Returns the source indices and weights of linear interpolation, each `(target_length, 2)`."""
    positions = torch.arange(source_length, dtype=torch.float64, device="cpu")
    positions = F.interpolate(positions[None, None], target_length, mode="linear")[0, 0]
    indices = torch.stack([positions.floor(), positions.ceil().clamp(max=source_length - 1)], 1)
    return indices.int(), torch.stack([1 - positions.frac(), positions.frac()], 1)
