"""The inputs on which each adapter is verified.

Each function takes the layer and a `size_increment`, and returns the positional arguments of one or
more calls. The inputs are small with size_increment=0. A larger value enlarges them, and preserves
their lengths modulo the window.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from .forwards import get_segformer_reduction

Inputs = tuple[Any, ...]


def _make_tokens(linear: Any, *token_shape: int) -> Tensor:
    """Returns a batch of 2 with the input channels of `linear`."""
    return torch.randn(2, *token_shape, linear.in_features)


def _make_reduction_inputs(linear: Any, convolution: Any, size_increment: int) -> Inputs:
    kernel_height, kernel_width = (1, 1) if convolution is None else convolution.kernel_size
    height, width = (2 + size_increment) * kernel_height + 7, 3 * kernel_width + 8
    return _make_tokens(linear, height * width), height, width


def _make_window_inputs(linear: Any, window_area: int, size_increment: int) -> list[Inputs]:
    x = torch.randn(4 + 2 * size_increment, window_area, linear.in_features)
    mask = -100 * torch.eye(window_area).roll(1, 0) + torch.randn(2, window_area, window_area)
    return [(x, None), (x, mask)]


def make_deeplab_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    seqlen, other_length = layer.kernel_size, (2 + size_increment) * layer.stride + 1
    grid = (other_length, seqlen) if layer.width else (seqlen, other_length)
    return [(torch.randn(2, layer.qkv_transform.in_channels, *grid),)]


def make_criss_cross_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    return [(torch.randn(2, layer.value_conv.in_channels, 3 + size_increment, 5 + size_increment),)]


def make_axial_attention_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    shape = list(range(2, 2 + len(layer.permutation)))
    shape[layer.permutation[-1]] = layer.fn.to_q.in_features
    shape[layer.permutation[-2]] += size_increment
    return [(torch.randn(shape),)]


def make_pvt_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    x, height, width = _make_reduction_inputs(layer.q, getattr(layer, "sr", None), size_increment)
    has_separate_lengths = len(inspect.signature(layer.forward).parameters) > 2
    return [(x, height, width) if has_separate_lengths else (x, (height, width))]


def make_segformer_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    convolution, _ = get_segformer_reduction(layer)
    return [_make_reduction_inputs(layer.q_proj, convolution, size_increment)]


def make_pvt_v2_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    convolution = getattr(layer, "spatial_reduction", None)
    return [_make_reduction_inputs(layer.query, convolution, size_increment)]


def make_transformers_swin_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    window_area = layer.relative_position_bias.window_area
    return _make_window_inputs(layer.q_proj, window_area, size_increment)


def make_timm_swin_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    return _make_window_inputs(layer.qkv, layer.window_area, size_increment)


def make_torchvision_swin_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    window_height, window_width = layer.window_size
    width = (2 + size_increment) * window_width + 1
    heights = window_height, window_height + 2
    return [(_make_tokens(layer.qkv, height, width),) for height in heights]


def make_beit_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    height, width = layer.window_size or (2 + size_increment, 3)
    seqlen = 1 + height * width
    x = _make_tokens(layer.qkv, seqlen)[:1]
    return [(x, None), (x, torch.randn(layer.num_heads, seqlen, seqlen))]


def make_botnet_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    grid = layer.pos_embed.height, layer.pos_embed.width
    return [(torch.randn(1, layer.qkv.in_channels, *grid),)]


def make_sam_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    return [(_make_tokens(layer.qkv, 3 + size_increment, 5 + size_increment),)]


def make_twins_local_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    height, width = layer.ws + 1, (2 + size_increment) * layer.ws
    return [(_make_tokens(layer.qkv, height * width), (height, width))]


def make_triangle_attention_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    seqlen = 5 + size_increment
    is_valid = (torch.rand(2, seqlen, seqlen) < 0.7) | torch.eye(seqlen, dtype=torch.bool)
    return [(_make_tokens(layer.linear, seqlen, seqlen), mask) for mask in (None, is_valid.float())]


def make_vit_inputs(layer: Any, size_increment: int) -> list[Inputs]:
    return [(_make_tokens(layer.qkv, 11 + size_increment),)]
