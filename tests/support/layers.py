"""Small instances of each public layer, for the tests that apply to all of them."""

from functools import partial

import pytest
import torch

import axattn
from axattn import models
from tests.support.example_counts import IS_THOROUGH
from tests.support.parity import randomize_parameters

LAYERS = {
    "AxialAttention": partial(axattn.AxialAttention, axis=0, position="bias", span=5),
    "AxialAttention2d": partial(axattn.AxialAttention2d, max_distance=6),
    "AxialAttention3d": partial(axattn.AxialAttention3d, max_distance=3, combine="sum"),
    "AxialDeepLabAttention": partial(
        axattn.AxialDeepLabAttention, axis=1, max_distance=6, gated=True
    ),
    "CrissCrossAttention": axattn.CrissCrossAttention,
    "PositionBiasAttention2d": partial(axattn.PositionBiasAttention2d, size=(3, 4)),
    "PositionBiasAttention2d-relative": partial(
        axattn.PositionBiasAttention2d, size=(3, 4), position="relative"
    ),
    "PositionBiasAttention2d-windows": partial(
        axattn.PositionBiasAttention2d, window=(3, 4), shift=(1, 2)
    ),
    "SpatialReductionAttention": partial(axattn.SpatialReductionAttention, sr_ratio=(2, 3)),
    "SpatialReductionAttention-pool": partial(axattn.SpatialReductionAttention, pool=3),
}
DIM = 16
TINY_SEGFORMER_SIZE = models.SegFormerSize(
    (models.Stage(4, 1, 1, 2, 7, 4, 2), models.Stage(8, 1, 2, 1, 3, 2, 2)), 8
)
each_layer = pytest.mark.parametrize("name", LAYERS)
# Slow tests skip these layers, which share most of their code with another layer.
_REDUNDANT_LAYERS = (
    () if IS_THOROUGH else ("AxialAttention", "AxialAttention3d", "PositionBiasAttention2d")
)
each_distinct_layer = pytest.mark.parametrize(
    "name", [name for name in LAYERS if name not in _REDUNDANT_LAYERS]
)


def build_layer(name, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return randomize_parameters(LAYERS[name](DIM, 2), device).to(dtype)


def make_input(name, height, width, batch=3, dtype=torch.float64, device="cpu"):
    depth = [5] if name.endswith("3d") else []
    return torch.randn(batch, DIM, *depth, height, width, dtype=dtype).to(device)


def differentiate_layer(layer, x, function=None):
    """Returns the output, and the gradients of `x` and of the trainable parameters of `layer`.

    If `function` is given, it is called instead of `layer`.
    """
    leaves = [
        x := x.detach().requires_grad_(),
        *(parameter for parameter in layer.parameters() if parameter.requires_grad),
    ]
    y = (layer if function is None else function)(x)
    return y, torch.autograd.grad(y, leaves, y.detach().cos())
