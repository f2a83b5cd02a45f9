"""Downsamples a `(batch, *grid, channels)` feature map and its mask for spatial reduction.

A masked feature map is reduced as if it were cropped to the bounding box of its valid positions, so
padding on any side does not change the result. Masked positions must be zero.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def pad_to_min_shape(x: Tensor, min_shape: Sequence[int]) -> Tensor:
    """Appends zeros to each grid axis that is shorter than its entry in `min_shape`."""
    pad_counts = [
        max(0, min_length - length)
        for min_length, length in zip(min_shape, x.shape[1:-1], strict=True)
    ]
    if not any(pad_counts):
        return x
    return F.pad(x, (0, 0, *(pad for count in reversed(pad_counts) for pad in (0, count))))


def align_patches(x: Tensor, mask: Tensor, ratios: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns `x` with each sample's bounding box rolled to the origin, and the key mask.

    The key mask has one entry per patch of shape `ratios`.
    """
    valid_ranges = [_find_valid_range(mask, axis) for axis in range(len(ratios))]
    source_indices = torch.zeros_like(mask, dtype=torch.long)
    for axis, ((start, _), length) in enumerate(zip(valid_ranges, mask.shape[1:], strict=True)):
        rolled = (start + torch.arange(length, device=x.device)) % length
        source_indices = source_indices * length + _view_along_axis(rolled, axis, mask)

    def roll_to_origin(tensor: Tensor) -> Tensor:
        index = source_indices.flatten(1)[..., None].expand(-1, -1, tensor.shape[-1])
        return tensor.flatten(1, -2).gather(1, index).view(tensor.shape)

    key_mask = pad_to_min_shape(roll_to_origin(mask[..., None]), ratios)[..., 0]
    for axis, ((_, valid_length), ratio) in enumerate(zip(valid_ranges, ratios, strict=True)):
        key_mask = key_mask.unfold(1 + axis, ratio, ratio).any(-1)
        patch_indices = torch.arange(key_mask.shape[1 + axis], device=x.device)
        in_range = patch_indices < (valid_length // ratio).clamp(min=1)
        key_mask = key_mask & _view_along_axis(in_range, axis, mask)
    return roll_to_origin(x), key_mask


def adaptive_average_pool(
    x: Tensor, mask: Tensor | None, output_shape: Sequence[int]
) -> tuple[Tensor, Tensor | None]:
    """Returns each bin's average over its valid positions, and a mask of the nonempty bins.

    It uses matmuls, because the gradient of torch's pooling is nondeterministic on a GPU.
    """
    valid_fraction = None if mask is None else mask[..., None].to(x.dtype)
    for axis, bin_count in enumerate(output_shape):
        positions = torch.arange(x.shape[1 + axis], device=x.device)[None]
        start, length = (
            (0, positions[:, -1:] + 1) if mask is None else _find_valid_range(mask, axis)
        )
        edges = (torch.arange(bin_count + 1, device=x.device) * length)[..., None]
        positions = (positions - start)[:, None]
        bin_starts, bin_stops = edges[:, :-1] // bin_count, -(-edges[:, 1:] // bin_count)
        in_bin = (bin_starts <= positions) & (positions < bin_stops)
        weights = in_bin.to(x.dtype) / in_bin.sum(-1, keepdim=True).clamp(min=1)
        x = _matmul_along_axis(weights, x, axis)
        if valid_fraction is not None:
            valid_fraction = _matmul_along_axis(weights, valid_fraction, axis)
    if valid_fraction is None:
        return x, None
    return x / valid_fraction.where(valid_fraction > 0, 1), valid_fraction[..., 0] > 0


def average_per_key(
    x: Tensor, mask: Tensor | None, ratios: Sequence[int], pool_shape: Sequence[int] | None
) -> Tensor:
    """Returns, for each reduced key, the average of `x` over that key's valid source positions."""
    mask = x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask
    # The appended channel counts the valid positions.
    x = torch.cat([x, torch.ones_like(x[..., :1])], -1) * mask[..., None]
    if pool_shape:
        return adaptive_average_pool(x, mask, pool_shape)[0][..., :-1]
    x = pad_to_min_shape(align_patches(x, mask, ratios)[0], ratios) if max(ratios) > 1 else x
    for axis, ratio in enumerate(ratios):
        x = x.unfold(1 + axis, ratio, ratio).sum(-1)
    return x[..., :-1] / x[..., -1:].clamp(min=1)


def _matmul_along_axis(weights: Tensor, x: Tensor, axis: int) -> Tensor:
    """Multiplies grid axis `axis` of `x` by `weights`, `(batch or 1, new_length, length)`."""
    product = weights[:, None] @ x.flatten(2 + axis).unsqueeze(1).flatten(1, 1 + axis)
    return product.view(*x.shape[: 1 + axis], weights.shape[1], *x.shape[2 + axis :])


def _find_valid_range(mask: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Returns the start and length of each sample's bounding box on `axis`, each `(batch, 1)`."""
    has_valid = mask.movedim(1 + axis, 1)[..., None].flatten(2).any(2).int()
    start = has_valid.argmax(1, keepdim=True)
    trailing_count = has_valid.flip(1).argmax(1, keepdim=True)
    return start, has_valid.shape[1] - start - trailing_count


def _view_along_axis(tensor: Tensor, axis: int, mask: Tensor) -> Tensor:
    """Views `(batch, length)` so that it broadcasts over the other grid axes of `mask`."""
    return tensor.view(tensor.shape[0], *[1] * axis, tensor.shape[1], *[1] * (mask.ndim - 2 - axis))
