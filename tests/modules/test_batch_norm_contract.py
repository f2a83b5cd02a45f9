"""Folded BatchNorms behave as `nn.BatchNorm2d` does, and lose no precision to cancellation."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from axattn import AxialDeepLabAttention, models
from axattn.models.axial_resnet import AxialBlock
from axattn.modules import _pointwise
from benchmarks.models.research import Block, DeepLabAttention
from tests.support.layers import (
    TINY_SEGFORMER_SIZE,
    build_layer,
    differentiate_layer,
    each_layer,
    make_input,
)
from tests.support.parity import randomize_parameters

BUFFERS = {"running_mean": None, "running_var": None}
# Attribute overrides. Each combination of one entry per group is valid for `nn.BatchNorm2d`.
FLAG_GROUPS = (
    ({"training": True}, {"training": False}),
    ({}, {"track_running_stats": False}),
    ({}, BUFFERS, {"num_batches_tracked": None}, BUFFERS | {"num_batches_tracked": None}),
    ({}, {"momentum": None}),
    ({}, {"weight": None, "bias": None}, {"bias": None}),
)
ALL_FLAGS = [
    {name: value for flags in groups for name, value in flags.items()}
    for groups in itertools.product(*FLAG_GROUPS)
]
SINGLE_FLAGS = [
    mode | flags for mode in FLAG_GROUPS[0] for group in FLAG_GROUPS[1:] for flags in group[1:]
]


def set_flags(module, flags):
    for norm in module.modules():
        if isinstance(norm, (nn.BatchNorm1d, nn.BatchNorm2d)):
            for name, value in flags.items():
                setattr(norm, name, value)
    return module


def run_steps(module, x, function=None):
    """Returns the outputs and gradients of two steps, and the final state."""
    names = [name for name, tensor in module.named_parameters() if tensor.requires_grad]
    results = [differentiate_layer(module, batch, function) for batch in (x, 2 * x + 1)]
    steps = [(y, dict(zip(["x", *names], gradients, strict=True))) for y, gradients in results]
    return steps, {
        key: tensor for key, tensor in module.state_dict().items() if "flatten_index" not in key
    }


@pytest.mark.parametrize("shape", [(2, 2, 5, 7), (1, 2, 1, 3), (0, 2, 5, 7)], ids=str)
def test_folded_pair_matches_torch_for_all_flags(shape, monkeypatch):
    """The shapes select the covariance path, the direct path and an empty batch."""
    monkeypatch.setattr(_pointwise, "_MAX_CANCELLATION", math.inf)
    pair = randomize_parameters(nn.Sequential(nn.Conv2d(2, 4, 1, bias=False), nn.BatchNorm2d(4)))
    pair[1].running_mean.normal_(), pair[1].running_var.uniform_(1, 2)
    x = torch.randn(shape, dtype=torch.float64)
    for flags in ALL_FLAGS:
        folded, called = (set_flags(copy.deepcopy(pair), flags) for _ in range(2))

        def apply_folded(x, pair=folded):
            return _pointwise.convolve_and_normalize(x, pair[0].weight, pair[1])

        actual, expected = run_steps(folded, x, apply_folded), run_steps(called, x)
        torch.testing.assert_close(actual, expected, msg=lambda text, f=flags: f"{f}: {text}")


def make_deeplab_pair(length, dtype=torch.float64):
    """Returns axattn's layer and the upstream layer, with equal weights."""
    upstream = DeepLabAttention(16, 16, 2, length, 1, True).to(dtype)
    layer = AxialDeepLabAttention(16, 2, axis=1, max_distance=length - 1, dtype=dtype)
    layer.load_state_dict(upstream.state_dict())
    return layer, upstream


@pytest.mark.parametrize("flags", SINGLE_FLAGS, ids=str)
@pytest.mark.parametrize("path", ["", "bn_qkv", "bn_similarity", "bn_output"])
def test_deeplab_layer_matches_upstream(flags, path):
    layer, upstream = make_deeplab_pair(5)
    layer.load_state_dict(randomize_parameters(upstream).state_dict())
    x = make_input("", 3, 5)
    for module in (layer, upstream):
        set_flags(module.get_submodule(path), flags)
    torch.testing.assert_close(run_steps(layer, x), run_steps(upstream, x))


@pytest.mark.parametrize(
    "flags", [{"track_running_stats": False}, BUFFERS, {"bias": None}], ids=str
)
@pytest.mark.parametrize("is_training", [False, True])
def test_resnet_matches_called_children(flags, is_training):
    model = models.AxialResNet((1, 1, 1, 1), 1 / 8, None, span=3)
    model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    model = set_flags(randomize_parameters(model).train(is_training), flags)
    called, x = copy.deepcopy(model), torch.randn(2, 3, 20, 28, dtype=torch.float64)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        expected = run_steps(called, x, lambda x: called(x)[-1])
    torch.testing.assert_close(run_steps(model, x, lambda x: model(x)[-1]), expected)


@pytest.mark.parametrize("is_training", [False, True])
def test_frozen_batch_norm_matches_upstream(is_training):
    block = randomize_parameters(AxialBlock(16, 16, 2, 5, None))
    upstream = Block(copy.deepcopy(block)).double()
    upstream.load_state_dict(block.state_dict(), strict=False)
    for module in (block, upstream):
        for path, norm in list(module.named_modules()):
            if isinstance(norm, nn.BatchNorm2d):
                module.set_submodule(path, FrozenBatchNorm2d(norm.num_features).double())
                module.get_submodule(path).load_state_dict(norm.state_dict())
    x = make_input("", 6, 6)
    torch.testing.assert_close(
        *(run_steps(module.train(is_training), x) for module in (block, upstream))
    )


def assert_trains_on_empty_batch(module, x, output_shape):
    expected = {
        name: tensor + 1 if name.endswith("num_batches_tracked") else tensor.clone()
        for name, tensor in module.named_buffers()
    }
    y, gradients = differentiate_layer(module, x)
    assert y.shape == output_shape
    assert not any(gradient.any() for gradient in gradients)
    torch.testing.assert_close(dict(module.named_buffers()), expected, rtol=0, atol=0)


@each_layer
def test_layer_trains_on_empty_batch(name):
    x = make_input(name, 4, 6, batch=0)
    assert_trains_on_empty_batch(build_layer(name), x, x.shape)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_models_train_on_empty_batch(is_hooked):
    for model, output_shape in (
        (models.AxialResNet((1, 1, 1, 1), 1 / 8, 3), (0, 3)),
        (models.SegFormer(TINY_SEGFORMER_SIZE, 3), (0, 3, 5, 7)),
    ):
        for module in model.modules() if is_hooked else ():
            module.register_forward_hook(lambda *_: None)
        assert_trains_on_empty_batch(model, torch.randn(0, 3, 20, 28), output_shape)


def test_one_value_per_channel_raises_and_changes_nothing():
    block = AxialBlock(16, 16, 1, 3, None)
    layer = AxialDeepLabAttention(16, 2, axis=0).eval()
    layer.bn_qkv.running_mean = layer.bn_qkv.running_var = None
    for module in (block, layer):
        expected = copy.deepcopy(module.state_dict())
        with pytest.raises(ValueError, match=r"at least 2 values per channel.*\(1, 16, 1, 1\)"):
            module(torch.randn(1, 16, 1, 1))
        torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


def make_cancelling_input(weight, amplitude, is_constant):
    """Makes each row of `weight` sum to zero, and returns channels with a common component."""
    weight.data -= weight.data.mean(1, keepdim=True)
    common = torch.ones(()) if is_constant else torch.randn(4, 1, 16, 16)
    return (torch.randn(4, 16, 16, 16) + amplitude * common).to(weight.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("amplitude", [0, 1, 2, 3, 5, 30, 1000])
@pytest.mark.parametrize("is_constant", [False, True])
def test_folded_pair_error_is_within_twice_torch(dtype, amplitude, is_constant):
    """Both run channels-last, because the memory format changes the error of torch's BatchNorm."""
    pair = nn.Sequential(nn.Conv2d(16, 32, 1, bias=False), nn.BatchNorm2d(32)).to(dtype)
    x = make_cancelling_input(pair[0].weight, amplitude, is_constant)
    x, grad_y = x.contiguous(memory_format=torch.channels_last), torch.randn(4, 16, 16, 32)

    def compute_results(function, weight):
        leaves = x.to(weight.dtype).requires_grad_(), weight
        y = function(leaves[0])
        return y, *torch.autograd.grad(y, leaves, grad_y.movedim(-1, 1).to(dtype).to(y.dtype))

    float64_reference, weight = copy.deepcopy(pair).double(), pair[0].weight
    for expected, baseline, actual in zip(
        compute_results(float64_reference, float64_reference[0].weight),
        compute_results(pair, weight),
        compute_results(lambda x: _pointwise.convolve_and_normalize(x, weight, pair[1]), weight),
        strict=True,
    ):
        assert (actual - expected).norm() <= 2 * (baseline - expected).norm()


@pytest.mark.parametrize("amplitude, is_compiled", [(100, False), (1000, False), (1000, True)])
def test_deeplab_error_under_cancellation_is_within_twice_upstream(amplitude, is_compiled):
    layer, upstream = make_deeplab_pair(16, torch.float32)
    x = make_cancelling_input(upstream.qkv_transform.weight, amplitude, is_constant=False)
    layer.load_state_dict(upstream.state_dict())
    if is_compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, backend="eager")
    expected = copy.deepcopy(upstream).double()(x.double())
    assert (layer(x) - expected).norm() <= 2 * (upstream(x) - expected).norm()


@pytest.mark.parametrize("cause", ["table", "running_mean"])
def test_large_score_mean_keeps_variance_precision(cause):
    layer, x = make_deeplab_pair(16, torch.float32)[0], torch.randn(4, 16, 16, 16)
    if cause == "table":
        layer.relative.data.add_(100), layer.bn_qkv.bias.data.fill_(100)
    else:
        layer.bn_qkv.eval().running_mean.fill_(-100)
    float64_reference = copy.deepcopy(layer).double()
    layer(x), float64_reference(x.double())
    variances = (module.bn_similarity.running_var.double() for module in (layer, float64_reference))
    torch.testing.assert_close(*variances, rtol=1e-5, atol=0)


def test_well_conditioned_pair_saves_no_intermediate_tensor():
    weight, norm = nn.Parameter(torch.randn(16, 8)), nn.BatchNorm2d(16)
    x, saved_sizes = torch.randn(2, 8, 16, 16).relu().requires_grad_(), []

    def record_size(tensor):
        saved_sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        _pointwise.convolve_and_normalize(x, weight, norm)
    assert max(saved_sizes) == x.numel()
