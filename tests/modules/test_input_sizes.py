"""How memory and the number of compiled kernels depend on the input size."""

import math
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map

from axattn import AxialAttention2d, axial_attention, use_backend
from benchmarks.timing import measure_peak_bytes
from tests.support.backends import CPU, TRITON
from tests.support.layers import build_layer, differentiate_layer, each_layer, make_input


@pytest.mark.parametrize("span", [None, 33])
def test_memory_is_linear_in_the_pixel_count(span):
    layer = AxialAttention2d(32, 4, span=span)
    small, large = (
        torch.randn(1, 32, *spatial_shape) for spatial_shape in ((100, 100), (250, 400))
    )
    with CPU():
        peaks = [
            measure_peak_bytes(lambda x=x: differentiate_layer(layer, x), x.device)
            for x in (small, large)
        ]
    assert 8 < peaks[1] / peaks[0] < 10.5


@pytest.mark.parametrize("position", ["relative", "none"])
def test_forty_sizes_need_few_triton_kernels(position):
    def specialize(argument):
        if type(argument) is int:
            return argument == 1, argument % 16 == 0
        return argument.dtype if torch.is_tensor(argument) else argument

    def record_kernel(launch):
        arguments = tree_map(specialize, launch.arguments)
        kernels.add(repr((launch.name, arguments, launch.compiler_options)))

    kernels, factory_kwargs = set(), dict(device=TRITON.device, dtype=torch.bfloat16)
    layer = AxialAttention2d(32, 2, position=position, **factory_kwargs)
    with TRITON.with_triton_override(launch_function=record_kernel)():
        for length in torch.linspace(33, 128, 40).int().tolist():
            differentiate_layer(layer, torch.zeros(2, 32, length, length, **factory_kwargs))
    assert 2 <= len(kernels) <= 16


@pytest.mark.parametrize(
    "shape, message",
    [((1, 2**29 + 1, 1, 1), "positions in a sequence"), ((1, 2, 1, 257), "1 to 256")],
)
def test_call_that_exceeds_a_limit_raises_before_it_allocates(shape, message):
    q = torch.zeros(()).expand(shape)
    with mock.patch("torch.empty_like") as allocate, pytest.raises(ValueError, match=message):
        axial_attention(q, q, q, axis=0)
    assert not allocate.called


@each_layer
@pytest.mark.parametrize("size", [(1, 1), (5, 13), (40, 2)])
def test_every_layer_supports_any_size_and_ignores_padding(name, size):
    layer, x = build_layer(name).eval(), make_input(name, *size, 1)
    padded = torch.nn.functional.pad(x, (0, 3, 0, 2), value=math.nan)
    with use_backend("reference"):
        expected = layer(x)
    with CPU():
        torch.testing.assert_close(layer(x), expected)
        y = layer(padded, mask=padded[:, 0].isfinite())
    if getattr(layer, "size", None) is None:  # or its tables are interpolated to the padded size
        torch.testing.assert_close(y[..., : size[0], : size[1]], expected)
    leaves = [t for t in layer.parameters() if t.requires_grad]
    assert all(t.isfinite().all() for t in torch.autograd.grad(y.sum(), leaves))
