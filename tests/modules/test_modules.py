"""The axial layers, compared with their documented computation."""

import copy
import math
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch.func import functional_call
from torch.nn import functional as F

from axattn import AxialAttention, AxialAttention2d, AxialAttention3d, axial_attention, use_backend
from axattn.modules import _features
from axattn.testing import ReferenceChecker, run_forward_backward
from tests.support.backends import CPU, CUDA


def compute_reference(x, weights, axes, combine="sequential", mask=None, **per_axis):
    """Computes the documented output of a layer with two heads from its state dict."""
    tokens, outputs = x.movedim(1, -1), []
    for axis, name in enumerate(axes):
        axis_weights = {
            key.split(".", 1)[1]: tensor for key, tensor in weights.items() if key.startswith(name)
        }
        qkv = F.linear(tokens, axis_weights.pop("qkv.weight"), axis_weights.pop("qkv.bias", None))
        q, k, v = (tensor.unflatten(-1, (2, -1)) for tensor in qkv.chunk(3, -1))
        proj = axis_weights.pop("proj.weight"), axis_weights.pop("proj.bias")
        options = {key: values[axis] for key, values in per_axis.items()}
        out = axial_attention(q, k, v, axis=axis, mask=mask, **axis_weights, **options)
        outputs.append(F.linear(out.flatten(-2), *proj))
        tokens = outputs[-1] if combine == "sequential" else tokens
    y = outputs[-1] if combine == "sequential" else sum(outputs)
    return (y if mask is None else y * mask[..., None]).movedim(-1, 1)


def check_layer(backend, layer, x, compute_expected, mask=None):
    def apply_layer(x, **weights):
        return functional_call(layer, weights, (x, mask))

    arguments = {"x": x.requires_grad_(), **dict(layer.named_parameters())}
    with backend():
        grad_out = torch.randn_like(layer(x, mask))
        results = run_forward_backward(apply_layer, arguments, grad_out)
    checker = ReferenceChecker(
        arguments, grad_out, lambda x, **weights: compute_expected(x, weights)
    )
    checker.check(results)


@pytest.mark.parametrize("position", ["relative", "bias", "none"])
@pytest.mark.parametrize("combine", ["sequential", "sum"])
def test_2d_matches_reference(kernel, position, combine):
    per_axis = dict(span=(None, 5), causal=(True, False))
    layer = AxialAttention2d(
        6,
        2,
        dim_head=4,
        dim_out=5,
        position=position,
        max_distance=(2, 7),
        combine=combine,
        **per_axis,
    ).to(kernel.device)
    x, mask = torch.randn(1, 6, 4, 7).to(kernel.device), torch.rand(1, 4, 7).to(kernel.device) < 0.8

    def compute_expected(x, weights):
        return compute_reference(x, weights, ("height", "width"), combine, mask, **per_axis)

    check_layer(kernel, layer, x, compute_expected, mask)


def test_2d_matches_reference_on_cuda_backend():
    layer, x = AxialAttention2d(8, 2).to(CUDA.device), torch.randn(1, 8, 3, 5).to(CUDA.device)
    check_layer(CUDA, layer, x, partial(compute_reference, axes=("height", "width")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_3d_matches_reference(dtype):
    layer = AxialAttention3d(8, 2, qkv_bias=True, dtype=dtype)
    x = torch.randn(2, 8, 3, 8, 12, dtype=dtype)
    check_layer(CPU, layer, x, partial(compute_reference, axes=("depth", "height", "width")))


@pytest.mark.parametrize("size", [(8, 8), (5, 13), (160, 16), (1, 1)])
def test_layer_supports_any_input_size(size):
    layer, x = AxialAttention2d(8, 2, max_distance=8), torch.randn(2, 8, *size)
    check_layer(CPU, layer, x, partial(compute_reference, axes=("height", "width")))


@pytest.mark.parametrize("shape, axis", [((2, 8, 9), -1), ((2, 8, 4, 9), 0), ((1, 8, 3, 4, 5), -2)])
def test_output_depends_only_on_the_attended_axis(shape, axis):
    x = torch.randn(shape, requires_grad=True)
    AxialAttention(8, 2, axis=axis)(x)[(0,) * x.ndim].backward()
    sequence_index = [
        slice(None) if grid_axis == axis % (x.ndim - 2) else 0 for grid_axis in range(x.ndim - 2)
    ]
    expected = torch.zeros(shape, dtype=torch.bool)
    expected[(0, slice(None), *sequence_index)] = True
    assert torch.equal(x.grad != 0, expected)


def test_state_dict_keys_and_shapes():
    layer = AxialAttention2d(12, 2, dim_head=5, dim_out=7, max_distance=(3, 4), qkv_bias=True)
    expected = {}
    for name, offset_count, out_channels in (("height", 7, 12), ("width", 9, 7)):
        expected |= {f"{name}.rel_{operand}": (offset_count, 5) for operand in "qkv"}
        expected |= {f"{name}.qkv.weight": (30, 12), f"{name}.qkv.bias": (30,)}
        expected |= {
            f"{name}.proj.weight": (out_channels, 10),
            f"{name}.proj.bias": (out_channels,),
        }
    assert {key: tensor.shape for key, tensor in layer.state_dict().items()} == expected
    shapes = {
        key: tensor.shape
        for key, tensor in AxialAttention(8, 2, position="bias").state_dict().items()
    }
    assert shapes == {
        "table": (2, 129),
        "qkv.weight": (24, 8),
        "proj.weight": (8, 8),
        "proj.bias": (8,),
    }


@pytest.mark.parametrize(
    "module, shape, memory_format",
    [
        (AxialAttention, (2, 8, 3, 5), torch.channels_last),
        (AxialAttention2d, (2, 8, 3, 5), torch.channels_last),
        (AxialAttention3d, (2, 8, 3, 5, 4), torch.channels_last_3d),
    ],
)
def test_output_has_the_memory_format_of_the_input(module, shape, memory_format):
    layer, token_layer = module(8, 2, dim_out=6), module(8, 2, dim_out=6, channel_dim=-1)
    token_layer.load_state_dict(layer.state_dict())
    x = torch.randn(shape)
    y, channels_last_y = layer(x), layer(x.contiguous(memory_format=memory_format))
    from_tokens = token_layer(x.movedim(1, -1).contiguous())
    assert y.is_contiguous() and from_tokens.is_contiguous()
    assert channels_last_y.is_contiguous(memory_format=memory_format)
    assert torch.equal(y, channels_last_y) and torch.equal(y, from_tokens.movedim(-1, 1))


@pytest.mark.parametrize("padding", [0, 1e4, math.nan])
@pytest.mark.parametrize("combine", ["sequential", "sum"])
def test_masked_padding_does_not_change_results(padding, combine):
    layer = AxialAttention2d(8, 2, combine=combine, dtype=torch.float64)
    x = torch.randn(1, 8, 5, 6, dtype=torch.float64)
    pad_widths = (1, 3, 0, 2)
    unpadded = F.pad(layer(x), pad_widths)
    padded = layer(
        F.pad(x, pad_widths, value=padding),
        F.pad(torch.ones(1, 5, 6, dtype=torch.bool), pad_widths),
    )
    torch.testing.assert_close(padded, unpadded)
    gradients = (torch.autograd.grad(y.sum(), list(layer.parameters())) for y in (padded, unpadded))
    torch.testing.assert_close(*gradients)


def test_empty_batch_gives_zero_gradients():
    layer = AxialAttention2d(8, 2)
    y = layer(torch.randn(0, 8, 3, 4))
    y.sum().backward()
    assert y.shape == (0, 8, 3, 4)
    assert not any(parameter.grad.any() for parameter in layer.parameters())


def test_copies_equal_the_original():
    layer, x = AxialAttention2d(8, 2, span=3), torch.randn(1, 8, 4, 6)
    from_meta = AxialAttention2d(8, 2, span=3, device="meta").to_empty(device="cpu")
    from_meta.load_state_dict(layer.state_dict())
    for other in (from_meta, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), layer(x))


def test_reset_parameters_initializes_a_meta_layer():
    layer = AxialAttention2d(64, 4, device="meta").to_empty(device="cpu")
    for module in layer.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert all(parameter.isfinite().all() for parameter in layer.parameters())
    assert layer.width.rel_k.std().item() == pytest.approx(16**-0.5, rel=0.1)


def test_autocast_keeps_float32_gradients():
    layer = AxialAttention2d(8, 2)
    with CPU(), torch.autocast("cpu"):
        y = layer(torch.randn(1, 8, 4, 6))
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert all(
        parameter.grad.dtype == torch.float32 and parameter.grad.any()
        for parameter in layer.parameters()
    )


def test_compiled_layer_matches_reference():
    layer, x = AxialAttention2d(8, 2), torch.randn(2, 8, 5, 6)
    layer.compile(fullgraph=True, backend="aot_eager")
    check_layer(CPU, layer, x, partial(compute_reference, axes=("height", "width")))


def test_training_losses_match_reference_backend():
    def record_losses(backend):
        torch.manual_seed(0)
        layer, x = AxialAttention2d(8, 2, max_distance=3).double(), torch.randn(4, 8, 6, 9).double()
        optimizer, history = torch.optim.Adam(layer.parameters(), 0.02), []
        for _ in range(60):
            with use_backend(backend):
                loss = F.mse_loss(layer(x), x.roll(1, -1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            history.append(loss.item())
        return history

    losses = record_losses("cpu")
    assert losses == pytest.approx(record_losses("reference"), rel=1e-6)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("length, uses_convolution", [(4, False), (48, True)])
def test_apply_linear_matches_linear_on_both_paths(monkeypatch, length, uses_convolution):
    monkeypatch.setattr(_features, "_USE_CONVOLUTION", True)
    layer, x = torch.nn.Linear(32, 96), torch.randn(2, length, length, 32)
    with mock.patch.object(_features.F, "conv2d", wraps=_features.F.conv2d) as convolution:
        torch.testing.assert_close(_features.apply_linear(layer, x), layer(x))
    assert convolution.called == uses_convolution
