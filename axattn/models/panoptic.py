"""Panoptic-DeepLab's loss, and the grouping of pixels around predicted centers.

A panoptic map is two integer `(B, H, W)` tensors: each pixel's class, and its instance within the
image, counted from 1. Stuff has instance 0.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core import checks

_PIXEL_CHUNK_SIZE = 2**16


class PanopticOutput(NamedTuple):
    logits: Tensor  # (B, classes, H, W)
    centres: Tensor  # (B, H, W), near 1 at the center of an instance
    offsets: Tensor  # (B, 2, H, W): the (row, column) vector from a pixel to its instance's center


def panoptic_loss(
    output: PanopticOutput,
    classes: Tensor,
    instances: Tensor,
    *,
    sigma: float = 8.0,
    weights: tuple[float, float, float] = (1.0, 200.0, 0.01),
    ignore_index: int = 255,
) -> Tensor:
    """Returns Panoptic-DeepLab's loss: a weighted sum of three terms.

    Args:
        classes, instances: The target panoptic map.
        sigma: The standard deviation, in pixels, of the target Gaussian at each instance center.
        weights: The weights of the class cross-entropy, the squared error of the center heatmap,
            and the L1 error of the offsets on pixels that belong to an instance.
        ignore_index: Pixels of this class are excluded from all three terms.
    """
    for name, labels in (("classes", classes), ("instances", instances)):
        checks.check_tensor(name, labels, (torch.long,), output.centres.device)
        if labels.shape != output.centres.shape:
            raise checks.make_shape_error(
                name, labels, f"(B, H, W) = {tuple(output.centres.shape)}"
            )
    is_labeled = classes != ignore_index
    coordinates = _make_pixel_coordinates(classes)
    target_heatmap = coordinates.new_zeros(classes.shape)
    target_offsets = coordinates.new_zeros(*classes.shape, 2)
    for sample_index, instance_ids in enumerate(instances):
        for instance_id in instance_ids[instance_ids > 0].unique():
            in_instance = instance_ids == instance_id
            center_offsets = coordinates[in_instance].mean(0) - coordinates
            target_offsets[sample_index][in_instance] = center_offsets[in_instance]
            gaussian = torch.exp(-center_offsets.square().sum(-1) / (2 * sigma**2))
            target_heatmap[sample_index] = target_heatmap[sample_index].maximum(gaussian)

    def compute_masked_mean(errors: Tensor, mask: Tensor) -> Tensor:
        return errors[mask].sum() / mask.sum().clamp(min=1)

    cross_entropy = F.cross_entropy(
        output.logits, classes, ignore_index=ignore_index, reduction="none"
    )
    offset_error = (output.offsets.movedim(1, -1) - target_offsets).abs().sum(-1)
    return (
        weights[0] * compute_masked_mean(cross_entropy, is_labeled)
        + weights[1] * compute_masked_mean((output.centres - target_heatmap).square(), is_labeled)
        + weights[2] * compute_masked_mean(offset_error, is_labeled & (instances > 0))
    )


@torch.no_grad()
def panoptic_map(
    output: PanopticOutput,
    things: Collection[int],
    *,
    threshold: float = 0.1,
    window: int = 7,
    most: int = 200,
) -> tuple[Tensor, Tensor]:
    """Returns the panoptic map `(classes, instances)` that `output` predicts.

    Each pixel whose class is in `things` is assigned to the center that is nearest to the pixel
    plus its offset. Each instance then takes the most frequent class among its pixels.

    Args:
        things: The IDs of the classes that have instances.
        threshold: A center's heatmap value must exceed it.
        window: The odd size of the neighborhood in which a center must be the maximum.
        most: The maximum number of centers per image. The highest are kept.
    """
    checks.check_float("threshold", threshold, -math.inf, math.inf)
    if checks.check_int("window", window, 1) % 2 == 0:
        raise ValueError(f"window must be odd, but is {window}")
    top_k, class_count = checks.check_int("most", most, 1), output.logits.shape[1]
    things = [checks.check_int("each of things", thing, 0, class_count - 1) for thing in things]
    classes, heatmap = output.logits.argmax(1), output.centres.float()
    instances, coordinates = torch.zeros_like(classes), _make_pixel_coordinates(classes)
    thing_masks = torch.isin(classes, classes.new_tensor(things))
    local_maxima = F.max_pool2d(heatmap[:, None], window, 1, window // 2)[:, 0]
    peak_masks = (heatmap > threshold) & (heatmap == local_maxima)
    for sample_index, (is_peak, is_thing) in enumerate(zip(peak_masks, thing_masks, strict=True)):
        if not (is_peak.any() and is_thing.any()):
            continue
        peak_order = heatmap[sample_index][is_peak].argsort(descending=True, stable=True)
        centers = coordinates[is_peak][peak_order[:top_k]]
        targets = (coordinates + output.offsets[sample_index].movedim(0, -1))[is_thing]
        center_indices = torch.cat(
            [
                (chunk[:, None] - centers).square().sum(-1).argmin(1)
                for chunk in targets.split(_PIXEL_CHUNK_SIZE)
            ]
        )
        _, instance_indices = center_indices.unique(return_inverse=True)
        votes = torch.bincount(instance_indices * class_count + classes[sample_index][is_thing])
        votes = F.pad(votes, (0, -len(votes) % class_count)).view(-1, class_count)
        classes[sample_index][is_thing] = votes.argmax(1)[instance_indices]
        instances[sample_index][is_thing] = instance_indices + 1
    return classes, instances


def _make_pixel_coordinates(labels: Tensor) -> Tensor:
    """Returns each pixel's (row, column), as `(H, W, 2)`, for `labels` of shape `(B, H, W)`."""
    axis_coordinates = [
        torch.arange(length, device=labels.device, dtype=torch.float32)
        for length in labels.shape[1:]
    ]
    return torch.stack(torch.meshgrid(axis_coordinates, indexing="ij"), -1)
