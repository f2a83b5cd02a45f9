"""attention_maps, compared with each layer's own output."""

import pytest
import torch

import axattn
from axattn import attention_maps, plot_attention
from benchmarks.timing import measure_peak_bytes
from tests.support.backends import CPU
from tests.support.parity import randomize_parameters

PIXEL = 3, 5


def make_image(channels=4):
    return torch.randn(2, channels, 7, 9, dtype=torch.float64)


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: axattn.AxialAttention(4, 2, axis=0, position="bias", span=5),
        lambda: axattn.PositionBiasAttention2d(4, 2, window=(3, 4), shift=1),
        lambda: axattn.PositionBiasAttention2d(4, 2, size=5, position="relative"),
    ],
)
def test_weights_reproduce_the_output(make_layer):
    layer, x, mask = randomize_parameters(make_layer()), make_image(), torch.rand(2, 7, 9) < 0.8
    mask[(..., *PIXEL)] = True
    with CPU():
        (weights,) = attention_maps(layer, x, PIXEL, mask=mask).values()
    v = layer.project_qkv(x, mask, 1)[2]
    y = layer.proj(torch.einsum("bhxy,bxyhc->bhc", weights, v).flatten(1))
    torch.testing.assert_close(y, layer(x, mask)[(..., *PIXEL)])


def test_criss_cross_weights_reproduce_the_output():
    layer, x = randomize_parameters(axattn.CrissCrossAttention(4)), make_image()
    weighted_sum = (attention_maps(layer, x, PIXEL)[""] * layer.value_conv(x)).sum((2, 3))
    torch.testing.assert_close(layer.gamma * weighted_sum, (layer(x) - x)[(..., *PIXEL)])


def test_reduced_key_weight_is_divided_over_its_patch():
    layer = randomize_parameters(axattn.SpatialReductionAttention(4, 2, sr_ratio=(2, 4)))
    x = make_image()
    weights = attention_maps(layer, x.flatten(2).mT, PIXEL, H=7, W=9)[""]
    k = layer.kv(layer.norm(layer.sr(x).movedim(1, -1)))[..., :4].unflatten(-1, (2, 2))
    scores = torch.einsum("bhc,bxyhc->bhxy", layer.q(x[(..., *PIXEL)]).view(2, 2, 2), k) * 2**-0.5
    expected = torch.kron(scores.flatten(2).softmax(-1).view(scores.shape), torch.ones(2, 4) / 8)
    torch.testing.assert_close(weights, torch.nn.functional.pad(expected, (0, 1, 0, 1)))


def test_weight_sums_with_class_tokens_and_pooling():
    layer = axattn.PositionBiasAttention2d(4, 2, size=3, prefix=2)
    torch.nn.init.zeros_(layer.qkv.weight), torch.nn.init.zeros_(layer.prefix_bias)
    torch.nn.init.zeros_(layer.table)
    weights = attention_maps(layer, torch.randn(1, 14, 4), (1, 2), grid=(3, 4))[""]
    torch.testing.assert_close(weights, torch.full((1, 2, 3, 4), 1 / 14))
    pooling_layer = axattn.SpatialReductionAttention(4, 2, pool=3).double()
    weight_sums = attention_maps(pooling_layer, make_image(), PIXEL)[""].sum((2, 3))
    assert (weight_sums - 1).abs().max() < 1e-12


def test_maps_have_input_size_and_model_is_unchanged():
    model, x = axattn.models.AxialResNet((1,) * 4, 1 / 8), torch.randn(1, 3, 50, 70)
    model.bn1.eval()
    initial_state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    maps = attention_maps(model, x, (30, 21))
    assert len(maps) == 8 and model.training and not model.bn1.training
    torch.testing.assert_close(model.state_dict(), initial_state)
    for weights in maps.values():
        torch.testing.assert_close(weights.sum((2, 3)), torch.ones(1, 8))
    columns = maps["layer1.0.hight_block"].sum((0, 1, 2)).nonzero().flatten()
    assert columns.tolist() == [20, 21, 22, 23]
    figure = plot_attention(x[0], dict([*maps.items()][:2]), (30, 21))
    assert [len(axes.images) for axes in figure.axes] == [2] * 16


def test_scores_are_not_materialized():
    layer, x = axattn.PositionBiasAttention2d(4, 1, size=64), torch.randn(1, 4, 64, 64)
    assert measure_peak_bytes(lambda: attention_maps(layer, x, PIXEL), x.device) < 4 * 4096**2 / 3


@pytest.mark.parametrize(
    "model, pixel, message",
    [
        (torch.nn.ReLU(), PIXEL, "has none"),
        (axattn.AxialAttention2d(4, 2), (7, 0), r"pixel must lie within x's grid, \(7, 9\)"),
        (axattn.AxialAttention2d(4, 2), (1, 2, 3), "one for each of 2 axes"),
    ],
)
def test_invalid_arguments_raise(model, pixel, message):
    with pytest.raises(ValueError, match=message):
        attention_maps(model, make_image().float(), pixel)
