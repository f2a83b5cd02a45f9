"""PositionBiasAttention2d, and its parity with timm's layers."""

import copy
import pickle

import pytest
import torch
from timm.layers.bottleneck_attn import BottleneckAttn
from timm.models import beit, swin_transformer, vision_transformer_sam
from torch.nn import functional as F

from axattn import PositionBiasAttention2d, bias_attention
from tests.support.backends import CPU
from tests.support.parity import randomize_parameters


def assert_parity(kernel, upstream, compute_expected, layer, weights, shape, **options):
    """Compares the output and the gradients of `layer` with those of `compute_expected`.

    `weights` are the parameters of `layer`, as differentiable functions of those of `upstream`.
    """
    x = torch.randn(shape, dtype=torch.float64, device=kernel.device, requires_grad=True)
    with kernel():
        y = torch.func.functional_call(layer, weights, x, options, strict=True)
        grad_y, leaves = torch.randn_like(y), [x, *upstream.parameters()]
        gradients = torch.autograd.grad(y, leaves, grad_y)
    expected = compute_expected(x)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, leaves, grad_y))


def get_projection_parameters(layer):
    return {
        name: parameter
        for name, parameter in layer.named_parameters()
        if name.startswith(("qkv", "proj"))
    }


@pytest.mark.parametrize("shift", [0, (1, 2)])
def test_matches_timm_swin(kernel, shift):
    block = swin_transformer.SwinTransformerBlock(
        8, (6, 8), 2, window_size=(3, 4), shift_size=shift
    )
    upstream = randomize_parameters(block, kernel.device).attn
    layer = PositionBiasAttention2d(8, 2, window=(3, 4), shift=shift, qkv_bias=True, channel_dim=-1)
    table = upstream.relative_position_bias_table.T.flip(1).view(2, 5, 7)
    weights = get_projection_parameters(upstream) | {"table": table}
    assert_parity(kernel, upstream, block._attn, layer, weights, (1, 6, 8, 8))


def test_matches_timm_beit(kernel):
    upstream = randomize_parameters(beit.Attention(8, 2, window_size=(3, 5)), kernel.device)
    layer = PositionBiasAttention2d(8, 2, size=(3, 5), prefix=1)
    flat_table = upstream.relative_position_bias_table.T
    tables = {"table": flat_table[:, :-3].flip(1).view(2, 5, 9), "prefix_bias": flat_table[:, -3:]}
    weights = get_projection_parameters(upstream) | tables
    assert_parity(kernel, upstream, upstream, layer, weights, (2, 16, 8), grid=(3, 5))


@pytest.mark.parametrize("size", [(4, 5), (6, 3)], ids=["table size", "interpolated"])
def test_matches_timm_sam(kernel, size):
    upstream = vision_transformer_sam.Attention(8, 2, use_rel_pos=True, input_size=(4, 5))
    upstream = randomize_parameters(upstream, kernel.device)
    layer = PositionBiasAttention2d(
        8, 2, size=(4, 5), position="relative", qkv_bias=True, channel_dim=-1
    )
    tables = {"rel_h": upstream.rel_pos_h.flip(0), "rel_w": upstream.rel_pos_w.flip(0)}
    assert_parity(
        kernel,
        upstream,
        upstream,
        layer,
        get_projection_parameters(upstream) | tables,
        (2, *size, 8),
    )


@pytest.mark.parametrize("is_scaled", [False, True])
def test_matches_timm_botnet(kernel, is_scaled):
    """BoTNet has no output projection, and a smaller head dimension for q and k than for v."""
    upstream = BottleneckAttn(6, 16, (3, 5), num_heads=2, dim_head=4, scale_pos_embed=is_scaled)
    upstream = randomize_parameters(upstream, kernel.device)

    class BiasAttentionLayer(torch.nn.Module):
        def forward(self, x):
            parts = upstream.qkv(x).split([8, 8, 16], 1)
            q, k, v = (tensor.unflatten(1, (2, -1)).permute(0, 3, 4, 1, 2) for tensor in parts)
            rel = [tensor * (0.5 if is_scaled else 1) for tensor in upstream.pos_embed.parameters()]
            return bias_attention(q, k, v, rel=rel).flatten(3).movedim(3, 1)

    assert_parity(kernel, upstream, upstream, BiasAttentionLayer(), {}, (2, 6, 3, 5))


def test_table_is_interpolated_bilinearly():
    small, large = (PositionBiasAttention2d(8, 2, size=size) for size in ((3, 4), (7, 5)))
    state = randomize_parameters(small, "cpu").state_dict()
    state["table"] = F.interpolate(state["table"][None], (13, 9), mode="bilinear")[0]
    large.double().load_state_dict(state)
    x = torch.randn(1, 8, 7, 5, dtype=torch.float64)
    torch.testing.assert_close(small(x), large(x))


@pytest.mark.parametrize("position", ["bias", "relative"])
@pytest.mark.parametrize("padding", [1e4, torch.nan])
def test_truncated_windows_equal_masked_padding(position, padding):
    layer = randomize_parameters(
        PositionBiasAttention2d(8, 2, window=4, shift=2, position=position), "cpu"
    )
    x = torch.randn(2, 8, 7, 10, dtype=torch.float64)
    mask = F.pad(torch.ones(2, 7, 10, dtype=torch.bool), (0, 6, 0, 5))
    with CPU():
        unpadded, padded = layer(x), layer(F.pad(x, (0, 6, 0, 5), value=padding), mask)
    torch.testing.assert_close(padded, F.pad(unpadded, (0, 6, 0, 5)))
    gradients = (
        torch.autograd.grad(y.square().sum(), layer.parameters()) for y in (unpadded, padded)
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_output_has_the_memory_format_of_the_input(memory_format):
    x = torch.randn(2, 8, 5, 6).contiguous(memory_format=memory_format)
    y = PositionBiasAttention2d(8, 2, window=3, dim_out=4)(x)
    assert y.shape == (2, 4, 5, 6) and y.is_contiguous(memory_format=memory_format)


def test_state_dict_keys_and_shapes():
    def get_table_shapes(**options):
        state = PositionBiasAttention2d(8, 2, **options).state_dict()
        assert list(state)[-3:] == ["qkv.weight", "proj.weight", "proj.bias"]
        return {name: tuple(tensor.shape) for name, tensor in list(state.items())[:-3]}

    assert get_table_shapes(size=(3, 5), prefix=1) == {"table": (2, 5, 9), "prefix_bias": (2, 3)}
    assert get_table_shapes(window=(2, 7), position="relative") == {
        "rel_h": (3, 4),
        "rel_w": (13, 4),
    }


def test_copies_equal_the_original():
    layer, x = PositionBiasAttention2d(8, 2, window=3, shift=1), torch.randn(1, 8, 5, 7)
    from_meta = PositionBiasAttention2d(8, 2, window=3, shift=1, device="meta")
    from_meta.to_empty(device="cpu").load_state_dict(layer.state_dict())
    for other in (from_meta, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), layer(x))


@pytest.mark.parametrize("position", ["bias", "relative"])
def test_autocast_keeps_float32_gradients(position):
    layer, x = PositionBiasAttention2d(8, 2, size=4, position=position), torch.randn(1, 8, 5, 6)
    with torch.autocast("cpu", torch.bfloat16), CPU():
        y = layer(x)
    y.float().square().sum().backward()
    assert y.dtype == torch.bfloat16
    assert all(
        parameter.grad.dtype == torch.float32 and parameter.grad.any()
        for parameter in layer.parameters()
    )


@pytest.mark.parametrize(
    "options, shape, grid, message",
    [
        ({}, (1, 8, 4, 4), None, "exactly one of size and window"),
        (dict(size=4, window=2), (1, 8, 4, 4), None, "exactly one of size and window"),
        (dict(size=4, shift=1), (1, 8, 4, 4), None, "shift must be 0 without a window"),
        (dict(window=2, prefix=1), (1, 17, 8), (4, 4), "requires prefix=0, got prefix=1"),
        (
            dict(size=4, prefix=1),
            (1, 8, 4, 4),
            None,
            r"requires flattened tokens and grid=\(H, W\)",
        ),
        (dict(size=4, prefix=1), (1, 16, 8), (4, 4), r"x must have shape \(batch, 1 \+ 4 \* 4"),
        (dict(size=4), (1, 8, 0, 4), None, "each spatial size of x must be at least 1"),
    ],
)
def test_invalid_arguments_raise(options, shape, grid, message):
    with pytest.raises(ValueError, match=message):
        PositionBiasAttention2d(8, 2, **options)(torch.zeros(shape), grid=grid)
