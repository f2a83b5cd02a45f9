"""`torch.fx` traces axattn's models, and models that contain its layers."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.nn.utils import prune
from torchvision.models.feature_extraction import create_feature_extractor

import axattn
from axattn import models
from tests.support.layers import (
    TINY_SEGFORMER_SIZE,
    build_layer,
    differentiate_layer,
    each_layer,
    make_input,
)
from tests.support.parity import randomize_parameters


class MaskedModel(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x, mask=x[:, 0] < 1)


class TokenModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.reduction = axattn.SpatialReductionAttention(16, 2, sr_ratio=2)
        self.bias = axattn.PositionBiasAttention2d(16, 2, size=3)

    def forward(self, x):
        height, width = x.shape[2], x.shape[3]
        tokens = self.reduction(x.flatten(2).transpose(1, 2), height, width)
        return self.bias(tokens, grid=(height, width))


@each_layer
def test_layer_traces_as_leaf(name):
    model = MaskedModel(build_layer(name))
    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(model)))
    assert [node.target for node in traced.graph.find_nodes(op="call_module")] == ["layer"]
    for is_training, size in ((True, (4, 6)), (False, (7, 5))):
        x = make_input(name, *size)
        torch.testing.assert_close(
            *(differentiate_layer(module.train(is_training), x) for module in (traced, model))
        )


def test_token_grid_stays_symbolic():
    model, x = TokenModel(), torch.randn(2, 16, 4, 6)
    torch.testing.assert_close(fx.symbolic_trace(model)(x), model(x))


def test_hook_and_pruning_on_a_leaf_apply_once():
    model, x = nn.Sequential(build_layer("AxialAttention")), make_input("", 4, 6)
    model[0].register_forward_hook(lambda _module, _inputs, output: output + 1)
    prune.random_unstructured(model[0], "table", 0.5)
    traced = fx.symbolic_trace(model)
    traced.delete_all_unused_submodules()
    model[0].table_orig.data.mul_(3)
    torch.testing.assert_close(traced(x), model(x))


def test_layer_as_root_raises():
    with pytest.raises(TypeError, match=r"cannot be the root of a trace.*nn\.Sequential\(layer\)"):
        fx.symbolic_trace(build_layer("AxialAttention2d"))


def make_resnet(num_classes):
    return models.AxialResNet((1, 1, 1, 1), 1 / 8, num_classes, span=3)


@pytest.mark.parametrize(
    "make_model, paths",
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 4, 4), axattn.AxialAttention2d(8, 2)), ["1"]),
        (lambda: make_resnet(3), ["bn1", "layer2.0.hight_block", "layer3", "fc"]),
        (lambda: models.AxialDeepLab(3, make_resnet(None), width=16), ["semantic_head"]),
        (
            lambda: models.SegFormer(TINY_SEGFORMER_SIZE, 3),
            ["backbone.stages.0.blocks.0.attn", "decoder"],
        ),
    ],
)
def test_feature_extractor_matches_hooks(make_model, paths):
    model, expected = randomize_parameters(make_model()).eval(), {}
    x = torch.randn(2, 3, 20, 28, dtype=torch.float64)
    torch.testing.assert_close(fx.symbolic_trace(model)(x), model(x))
    actual = create_feature_extractor(copy.deepcopy(model), paths)(x)
    for path in paths:
        model.get_submodule(path).register_forward_hook(
            lambda _module, _inputs, output, path=path: expected.update({path: output})
        )
    model(x)
    torch.testing.assert_close(actual, expected)
