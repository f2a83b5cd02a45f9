"""SpatialReductionAttention, and its parity with timm's and transformers' layers."""

import copy
import math
import pickle

import pytest
import torch
from timm.models import pvt_v2
from torch.nn import functional as F
from transformers.models.segformer import SegformerConfig, modeling_segformer

from axattn import SpatialReductionAttention
from tests.support.backends import CPU
from tests.support.parity import compute_gradients, randomize_parameters

REDUCTIONS = [dict(sr_ratio=1), dict(sr_ratio=(2, 3)), dict(pool=(3, 4))]
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS, ids=str)


@pytest.mark.parametrize(
    "upstream_options, options",
    [
        (dict(), dict()),
        (dict(sr_ratio=2), dict(sr_ratio=2)),
        (dict(linear_attn=True), dict(pool=7)),
    ],
    ids=["none", "convolution", "linear"],
)
def test_matches_timm_pvt_v2(kernel, upstream_options, options):
    upstream = randomize_parameters(pvt_v2.Attention(8, 2, **upstream_options), kernel.device)
    layer = randomize_parameters(SpatialReductionAttention(8, 2, **options), kernel.device)
    layer.load_state_dict(upstream.state_dict())
    H, W = (3, 9) if kernel.is_emulated else (9, 23)
    x = torch.randn(1, H * W, 8, dtype=torch.float64, device=kernel.device, requires_grad=True)
    expected, grad_y = upstream(x, (H, W)), torch.randn_like(x)
    with kernel():
        y = layer(x, H, W)
        actual = compute_gradients(layer, y, grad_y, x)
    torch.testing.assert_close(
        (y, actual), (expected, compute_gradients(upstream, expected, grad_y, x))
    )


def test_loads_transformers_state_dict():
    config = SegformerConfig(attn_implementation="sdpa")
    upstream = randomize_parameters(modeling_segformer.SegformerAttention(config, 8, 2, 4))
    layer = torch.nn.Sequential(SpatialReductionAttention(8, 2, sr_ratio=4)).double()
    layer.load_state_dict(upstream.state_dict(prefix="0."))
    x = torch.randn(2, 9 * 14, 8, dtype=torch.float64)
    with CPU():
        torch.testing.assert_close(layer[0](x, H=9, W=14), upstream(x, 9, 14)[0])


@pytest.mark.parametrize("grid, ratios", [((11,), (3,)), ((3, 8, 13), (1, 2, 4))])
def test_1d_and_3d_grids_match_sdpa(grid, ratios):
    layer = randomize_parameters(
        SpatialReductionAttention(6, 2, sr_ratio=ratios, dim_head=5, dim_out=7)
    )
    x = torch.randn(2, 6, *grid, dtype=torch.float64)
    tokens = x.flatten(2).mT
    k, v = layer.kv(layer.norm(layer.sr(x).flatten(2).mT)).chunk(2, -1)
    qkv = (tensor.unflatten(-1, (2, 5)).transpose(1, 2) for tensor in (layer.q(tokens), k, v))
    expected = layer.proj(F.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
    with CPU():
        torch.testing.assert_close(layer(tokens, grid=grid), expected)
        torch.testing.assert_close(layer(x), expected.mT.unflatten(2, grid))


@each_reduction
@pytest.mark.parametrize("size", [(7, 8), (1, 2), (5, 2)])
@pytest.mark.parametrize("corner", [(0, 0), (3, 1)])
def test_masked_padding_does_not_change_results(reduction, size, corner):
    layer = randomize_parameters(SpatialReductionAttention(4, 2, **reduction))
    x = torch.randn(3, 4, 11, 12, dtype=torch.float64)
    box = ..., *(slice(start, start + length) for start, length in zip(corner, size, strict=True))
    mask = torch.zeros(3, 11, 12, dtype=torch.bool)
    mask[0][box] = mask[1] = True
    expected = torch.zeros_like(x)
    expected[0][box], expected[1] = layer(x[:1][box])[0], layer(x[1:2])[0]
    x = x.where(mask[:, None], math.nan).requires_grad_()
    y = layer(x, mask=mask)
    torch.testing.assert_close(y, expected)
    assert all(tensor.isfinite().all() for tensor in compute_gradients(layer, y, y, x).values())


def test_masked_positions_in_a_patch_count_as_zeros():
    layer = randomize_parameters(SpatialReductionAttention(4, 2, sr_ratio=2))
    x, mask = torch.randn(1, 4, 6, 6, dtype=torch.float64), torch.ones(1, 6, 6, dtype=torch.bool)
    mask[0, 2, 1:4:2] = False
    torch.testing.assert_close(layer(x, mask=mask), layer(x * mask) * mask)


@each_reduction
def test_memory_formats_copies_and_empty_batch(reduction):
    layer, x = SpatialReductionAttention(8, 2, **reduction), torch.randn(2, 8, 5, 9)
    y = layer(x)
    channels_last_y = layer(x.contiguous(memory_format=torch.channels_last))
    assert y.is_contiguous()
    assert channels_last_y.is_contiguous(memory_format=torch.channels_last)
    rebuilt = SpatialReductionAttention(8, 2, **reduction, device="meta").to_empty(device="cpu")
    rebuilt.load_state_dict(layer.state_dict())
    for other in (rebuilt, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(other(x), channels_last_y)
    assert layer(x[:0], mask=x[:0, 0] > 0).shape == (0, 8, 5, 9)


@each_reduction
def test_compiles_to_one_graph_under_autocast(reduction):
    torch.compiler.reset()
    layer, x = SpatialReductionAttention(8, 2, **reduction), torch.randn(2, 8, 5, 9)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    with torch.autocast("cpu", torch.bfloat16):
        y = compiled(x, mask=x[:, 0] > -1)
        torch.testing.assert_close(y, layer(x, mask=x[:, 0] > -1))
    assert y.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "options, call_options, message",
    [
        (dict(sr_ratio=0), {}, "sr_ratio must be at least 1"),
        (dict(sr_ratio=(2,) * 4), {}, "the number of axes in sr_ratio must be at most 3"),
        (dict(sr_ratio=2, pool=7), {}, "pool=7 requires sr_ratio=1, got sr_ratio=2"),
        (dict(), dict(H=5, W=5), r"x must have shape \(batch, 25, dim\)"),
        (dict(), dict(H=4, W=6, grid=(4, 6)), "either H and W, or grid"),
        (dict(), dict(grid=(2, 3, 4)), "grid must be one value, or one for each of 2 axes"),
        (dict(), dict(), r"x must have shape \(batch, 8, \*grid\) with 2 grid axes"),
    ],
)
def test_invalid_arguments_raise(options, call_options, message):
    with pytest.raises(ValueError, match=message):
        SpatialReductionAttention(8, 2, **options)(torch.zeros(1, 24, 8), **call_options)


def test_height_without_width_raises():
    with pytest.raises(TypeError, match="W must be an int"):
        SpatialReductionAttention(8, 2)(torch.zeros(1, 24, 8), H=24)
