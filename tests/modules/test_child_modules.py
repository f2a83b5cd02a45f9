"""Hooks, wrappers, parametrizations and pruning take effect on every child of every module."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils._pytree import tree_leaves, tree_map

import axattn
from axattn import AxialDeepLabAttention, attention_maps, models
from axattn.models.axial_resnet import AxialBlock
from axattn.modules import _features
from benchmarks.models.research import DeepLabAttention
from benchmarks.timing import measure_peak_bytes
from tests.support.backends import CPU
from tests.support.layers import (
    LAYERS,
    TINY_SEGFORMER_SIZE,
    build_layer,
    differentiate_layer,
    make_input,
)
from tests.support.parity import randomize_parameters

DEEPLAB_CHILDREN = "qkv_transform", "bn_qkv", "bn_similarity", "bn_output"
MODES = {"train": (True, True), "eval": (False, True), "no_grad": (False, False)}


@pytest.fixture(autouse=True)
def _fold_linear_layers(monkeypatch):
    """Otherwise, only CPUs with AVX-512 fold them."""
    monkeypatch.setattr(_features, "_USE_CONVOLUTION", True)


def make_resnet(num_classes=3):
    """Keeps one strided block, and replaces the other stages with plain convolutions."""
    model = models.AxialResNet((1, 1, 1, 1), 1 / 8, num_classes, span=3)
    model.layer1, model.layer3 = nn.Conv2d(8, 32, 1), nn.Identity()
    model.layer4 = nn.Conv2d(64, 256, 1)
    return model


def make_panoptic_model():
    backbone = make_resnet(None)
    backbone.layer2 = nn.Conv2d(32, 64, 1, 2)
    return models.AxialDeepLab(3, backbone, width=16)


MODELS = {
    "AxialResNet": make_resnet,
    "AxialDeepLab": make_panoptic_model,
    "MixTransformer": partial(models.MixTransformer, TINY_SEGFORMER_SIZE, drop_path=0.0),
    "SegFormer": partial(models.SegFormer, TINY_SEGFORMER_SIZE, 3, drop_path=0.0),
}


def make_case(name):
    """Returns a float64 module and an input."""
    if name in LAYERS:
        return build_layer(name), make_input(name, 4, 6, batch=2)
    model = randomize_parameters(MODELS[name]())
    for module in model.modules():
        if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm)):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.uniform_(module.bias, 0.5, 1)
    return model, torch.randn(2, 3, 12, 20, dtype=torch.float64)


def compute_outputs(model, x, mode):
    """Returns all outputs as one vector. Dropout is seeded, and buffers keep their values."""
    is_training, is_grad_enabled = MODES[mode]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if is_training else []
    torch.default_generator.manual_seed(1)
    with torch.set_grad_enabled(is_grad_enabled):
        outputs = tree_leaves(model.train(is_training)(x))
    for buffer, value in buffers:
        buffer.copy_(value)
    return torch.cat([y.detach().flatten() for y in outputs])


def perturb(output):
    """A nonlinear map that mixes samples, so neither a norm nor a call per strip hides it."""
    return tree_map(lambda y: y + 0.5 * y.flip(0).sin(), output)


class Wrapper(nn.Module):
    """Has no `weight`, and none of the child's other attributes."""

    def __init__(self, child, transform=perturb):
        super().__init__()
        self.child, self.transform = child, transform

    def forward(self, *args, **kwargs):
        return self.transform(self.child(*args, **kwargs))


class Adapter(nn.Module):
    """Exposes the base layer's weight, as LoRA layers do, and computes with twice that weight."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    weight = property(lambda self: self.base_layer.weight)
    bias = property(lambda self: self.base_layer.bias)

    def forward(self, x):
        return torch.func.functional_call(self.base_layer, {"weight": 2 * self.weight}, x)


class Sine(nn.Module):
    def forward(self, weight):
        return weight + 0.5 * (7 * weight).sin()


class ChildTester:
    """Compares a modified module with one that computes the same result by another mechanism."""

    def __init__(self, name):
        self.model, self.x = make_case(name)
        self.stock_outputs = self.compute_all_modes()
        # A ModuleList is never called. The children of a backbone have their own case.
        self.children = {
            path: child
            for path, child in self.model.named_modules()
            if path and not isinstance(child, nn.ModuleList) and not path.startswith("backbone.")
        }

    def compute_all_modes(self):
        return {mode: compute_outputs(self.model, self.x, mode) for mode in MODES}

    def assert_effect(self, actual, expected, path):
        for mode in MODES:
            assert not torch.allclose(actual[mode], self.stock_outputs[mode]), (path, mode)
        torch.testing.assert_close(actual, expected, msg=lambda text: f"{path}: {text}")
        torch.testing.assert_close(actual["no_grad"], actual["eval"])


each_module = pytest.mark.parametrize("name", [*LAYERS, *MODELS])


def test_every_public_module_is_covered():
    public = [getattr(owner, name) for owner in (axattn, models) for name in owner.__all__]
    names = {
        member.__name__
        for member in public
        if isinstance(member, type) and issubclass(member, nn.Module)
    }
    assert names <= {*LAYERS, *MODELS}


@each_module
def test_hook_and_wrapper_take_effect(name):
    tester = ChildTester(name)
    for path, child in tester.children.items():
        with child.register_forward_hook(lambda _module, _inputs, output: perturb(output)):
            hooked = tester.compute_all_modes()
        tester.model.set_submodule(path, Wrapper(child))
        tester.assert_effect(tester.compute_all_modes(), hooked, path)
        tester.model.load_state_dict(tester.model.state_dict())
        tester.model.set_submodule(path, child)


@each_module
def test_parametrization_and_pruning_take_effect(name):
    """Both must equal the stock module with the resulting weight."""
    tester = ChildTester(name)
    for path, child in tester.children.items():
        if getattr(child, "weight", None) is None:
            continue
        original = child.weight.detach().clone()
        parametrize.register_parametrization(child, "weight", Sine())
        parametrized = tester.compute_all_modes()
        parametrize.remove_parametrizations(child, "weight")
        expected = tester.compute_all_modes()
        tester.assert_effect(parametrized, expected, path)

        # The update after pruning reaches `weight` only through the pre-hook.
        updated = child.weight.detach().clone()
        child.weight.data.copy_(original)
        prune.custom_from_mask(child, "weight", torch.full_like(original, 0.5))
        child.weight_orig.data.copy_(2 * updated)
        tester.assert_effect(tester.compute_all_modes(), expected, path)
        prune.remove(child, "weight")
        child.weight.data.copy_(original)


@each_module
@pytest.mark.parametrize("is_training", [False, True])
def test_global_hook_runs_once_per_child_and_changes_no_result(name, is_training):
    model, x = make_case(name)
    hooked, calls = copy.deepcopy(model.train(is_training)), []

    def compute_results(module):
        torch.manual_seed(1)
        y, gradients = differentiate_layer(module, x, lambda x: tree_leaves(module(x))[-1])
        return y, gradients, module.state_dict()

    if name == "AxialDeepLab":  # only the offsets are differentiated
        for module in (model, hooked):
            for child in (module.semantic_decoder, module.semantic_head, module.centre_head):
                child.requires_grad_(False)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        actual = compute_results(hooked)
    torch.testing.assert_close(actual, compute_results(model))
    expected_calls = [
        module for module in hooked.modules() if not isinstance(module, nn.ModuleList)
    ]
    assert sorted(map(id, calls)) == sorted(map(id, expected_calls))


@pytest.mark.parametrize("name", ["AxialResNet", "SegFormer"])
def test_adapter_equals_merged_weight(name):
    tester = ChildTester(name)
    merged = copy.deepcopy(tester.model)
    for path, child in list(tester.model.named_modules()):
        if isinstance(child, (nn.Linear, nn.Conv1d, nn.Conv2d)):
            tester.model.set_submodule(path, Adapter(child))
            merged.get_submodule(path).weight.data.mul_(2)
    expected = {mode: compute_outputs(merged, tester.x, mode) for mode in MODES}
    tester.assert_effect(tester.compute_all_modes(), expected, name)


@pytest.mark.parametrize(
    "name, path, make_child",
    [
        ("AxialResNet", "conv1", partial(nn.Conv2d, 3, 8, 3, 1, 2, 2, bias=False)),
        ("AxialResNet", "conv1", partial(nn.Conv2d, 3, 8, 3, 2, 1)),
        ("AxialResNet", "layer2.0.conv_down", partial(nn.Conv2d, 32, 32, 1)),
        ("AxialResNet", "layer2.0.conv_down", partial(nn.Conv2d, 32, 32, 3, 1, 1, bias=False)),
        ("AxialResNet", "layer2.0.conv_up", partial(nn.Conv2d, 32, 64, 1, groups=2, bias=False)),
        ("AxialResNet", "layer2.0.downsample", partial(nn.Conv2d, 32, 64, 1, 2)),
        ("AxialDeepLabAttention", "qkv_transform", partial(nn.Conv1d, 16, 32, 1)),
        ("AxialDeepLabAttention", "qkv_transform", partial(nn.Conv1d, 16, 32, 3, padding=1)),
        ("SegFormer", "decoder.projections.0", partial(nn.Linear, 4, 8, bias=False)),
        ("SegFormer", "decoder.fuse", partial(nn.Conv2d, 16, 8, 1)),
        ("SegFormer", "decoder.norm", partial(nn.GroupNorm, 2, 8)),
        ("SegFormer", "decoder.norm", partial(nn.BatchNorm2d, 8, track_running_stats=False)),
        ("SegFormer", "decoder.classifier", partial(nn.Conv2d, 8, 3, 3, padding=1)),
    ],
)
def test_stock_type_with_other_settings_takes_effect(name, path, make_child, monkeypatch):
    monkeypatch.setattr(models.segformer_decoder, "_STRIP_BYTES", 1)
    tester, child = ChildTester(name), make_child(dtype=torch.float64)
    tester.model.set_submodule(path, child)
    actual = tester.compute_all_modes()
    tester.model.set_submodule(path, Wrapper(child, nn.Identity()))
    torch.testing.assert_close(actual, tester.compute_all_modes())
    torch.testing.assert_close(actual["no_grad"], actual["eval"])


@pytest.mark.parametrize("name", ["AxialResNet", "SegFormer"])
def test_stock_model_compiles_to_one_graph(name):
    torch.compiler.reset()
    model, x = make_case(name)
    compiled = torch.compile(model.eval(), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), model(x))


def record_tensors(module, paths, x):
    """Returns the input and output of each child in `paths`."""
    records = {}
    for path in paths:
        module.get_submodule(path).register_forward_hook(
            lambda _module, inputs, output, path=path: records.update({path: (inputs[0], output)})
        )
    return module(x), records


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("variant", ["", "gated", "no position"])
def test_deeplab_children_receive_upstream_tensors(axis, variant):
    x = make_input("", 4, 6)
    length, options = x.shape[2 + axis], {"gated": variant == "gated"}
    options["position"] = "none" if variant == "no position" else "relative"
    upstream = randomize_parameters(DeepLabAttention(16, 16, 2, length, 1, bool(axis), variant))
    layer = AxialDeepLabAttention(16, 2, axis=axis, max_distance=length - 1, **options).double()
    layer.load_state_dict(upstream.state_dict())
    actual, expected = (record_tensors(module, DEEPLAB_CHILDREN, x) for module in (layer, upstream))
    torch.testing.assert_close(actual, expected)


def test_block_hooks_keep_unmodified_tensors():
    block, x = AxialBlock(16, 16, 2, 3, None).eval(), torch.randn(2, 16, 5, 7)
    with torch.no_grad():
        _, records = record_tensors(block, ["bn1", "width_block", "bn2", "downsample.0"], x)
        assert torch.equal(records["downsample.0"][0], x)
        for path, (child_input, child_output) in dict(records).items():
            torch.testing.assert_close(child_output, block.get_submodule(path)(child_input))


@pytest.mark.parametrize("path", DEEPLAB_CHILDREN)
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("axis, span, is_masked", [(0, 3, False), (0, None, True), (1, 5, True)])
def test_called_deeplab_child_follows_mask_and_span(path, is_training, axis, span, is_masked):
    stock = randomize_parameters(AxialDeepLabAttention(16, 2, axis=axis, max_distance=2, span=span))
    hooked, x = copy.deepcopy(stock.train(is_training)), make_input("", 5, 7)
    hooked.get_submodule(path).register_forward_hook(lambda *_: None)
    mask = torch.rand(3, 5, 7) < 0.7 if is_masked else None
    x = x if mask is None else x.where(mask[:, None], math.nan)
    with CPU():
        actual, expected = (
            (differentiate_layer(module, x, partial(module, mask=mask)), module.state_dict())
            for module in (hooked, stock)
        )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("path", ["qkv_transform", "bn_similarity"])
def test_called_deeplab_child_on_each_backend_under_autocast(backend, path):
    layer = AxialDeepLabAttention(4, 1, axis=1, max_distance=2, device=backend.device).eval()
    x = torch.randn(1, 4, 2, 3, device=backend.device)
    expected = layer(x)
    layer.get_submodule(path).register_forward_hook(lambda *_: None)
    with backend(), torch.autocast(backend.device, torch.float16):
        actual = layer(x)
    assert actual.dtype == torch.float16
    assert (actual - expected).norm() < 8 * torch.finfo(torch.float16).eps * expected.norm()


def test_scores_are_materialized_only_for_bn_similarity():
    layer, x = AxialDeepLabAttention(4, 1, axis=1), torch.randn(1, 4, 2, 512)
    for path in ("qkv_transform", "bn_qkv", "bn_output"):
        layer.get_submodule(path).register_forward_hook(lambda *_: None)
    assert measure_peak_bytes(lambda: layer(x), x.device) < 4 * 2 * 512**2


def test_child_with_wrong_output_shape_raises():
    layer = AxialDeepLabAttention(8, 2, axis=1)
    layer.qkv_transform = nn.Conv1d(8, 16, 1, stride=2)
    with pytest.raises(ValueError, match=r"must have shape \(6, a multiple of 8, 6\)"):
        layer(torch.randn(2, 8, 3, 6))


@pytest.mark.parametrize("axis", [0, 1])
def test_attention_maps_with_materialized_scores(axis):
    layer, x = randomize_parameters(AxialDeepLabAttention(16, 2, axis=axis)), make_input("", 4, 6)
    layer.bn_similarity.running_mean = layer.bn_similarity.running_var = None
    expected = attention_maps(layer, x, (1, 4))
    layer.bn_similarity.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(attention_maps(layer, x, (1, 4)), expected)


@pytest.mark.parametrize("name", ["AxialAttention2d", "SpatialReductionAttention", "SegFormer"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_dynamic_quantization_replaces_every_linear(name):
    model, x = (tensor.float() for tensor in make_case(name))
    quantized = torch.ao.quantization.quantize_dynamic(model.eval(), {nn.Linear})
    assert not any(isinstance(module, nn.Linear) for module in quantized.modules())
    assert 0 < (quantized(x) - model(x)).norm() / model(x).norm() < 0.2


def test_input_check_leaves_casting_to_a_hooked_child():
    layer, x = build_layer("AxialAttention2d"), make_input("", 4, 6, dtype=torch.float32)
    with pytest.raises(TypeError, match=r"x must have dtype torch\.float64"):
        layer(x)
    expected = layer(x.double())
    layer.height.qkv.register_forward_pre_hook(lambda _module, inputs: inputs[0].double())
    torch.testing.assert_close(layer(x), expected)
