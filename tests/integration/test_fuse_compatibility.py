"""Fused layers support the same PyTorch features as the original layers."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.nn.utils import parametrize

from axattn import fuse, unfuse
from axattn.fusing import swap
from tests.support.fuse_layers import LAYERS, Attention, build_pair
from tests.support.fuse_models import run_and_record, run_training_step

TABLE_NAME = "relative_position_bias_table"


@pytest.mark.parametrize("name", LAYERS)
def test_inplace_activation_and_vectorized_jacobian(name):
    original, fused, x = build_pair(name)
    models = [nn.Sequential(layer, nn.ReLU(inplace=True)) for layer in (fused, original)]

    actual, outcomes = run_and_record(run_training_step, models[0], x)
    torch.testing.assert_close(actual, run_training_step(models[1], x))
    assert set(outcomes) == {"cpu"}

    actual, outcomes = run_and_record(jacobian, fused, x, vectorize=True)
    torch.testing.assert_close(actual, jacobian(original, x, vectorize=True))
    assert outcomes == ["cpu"]


def test_forward_mode_runs_the_original():
    original, fused, x = build_pair("torchvision")
    actual, outcomes = run_and_record(torch.func.jvp, fused, (x,), (x.cos(),))
    torch.testing.assert_close(actual, torch.func.jvp(original, (x,), (x.cos(),)))
    assert outcomes == ["forward-mode automatic differentiation is active"]


@pytest.mark.parametrize("is_fused_first", [False, True])
@pytest.mark.parametrize("is_unfused_first", [False, True])
def test_parametrization_in_any_order(is_fused_first, is_unfused_first):
    original, layer, x = build_pair("timm")
    original_type = type(original)
    if not is_fused_first:
        unfuse(layer)
    for module in (original, layer):
        parametrize.register_parametrization(module, TABLE_NAME, nn.Tanh())
    expected = original(x)
    torch.testing.assert_close(layer(x), expected)

    assert fuse(layer).fused == [""]
    replica = copy.deepcopy(layer)
    unfuse(replica)
    assert not swap.is_fused(replica)
    actual, outcomes = run_and_record(layer, x)
    torch.testing.assert_close((actual, replica(x)), (expected, expected))
    assert outcomes == ["cpu"]

    undo_functions = [unfuse, lambda layer: parametrize.remove_parametrizations(layer, TABLE_NAME)]
    for undo in undo_functions if is_unfused_first else reversed(undo_functions):
        undo(layer)
        torch.testing.assert_close(layer(x), expected)
    assert type(layer) is original_type
    assert vars(layer).keys() == vars(original).keys()


def test_unfuse_after_a_parametrization_was_registered():
    original, layer, _ = build_pair("timm")
    parametrize.register_parametrization(layer, TABLE_NAME, nn.Tanh())
    unfuse(layer)
    assert parametrize.type_before_parametrizations(layer) is type(original)


def test_bound_forward_runs_the_original_after_unfuse():
    original, fused, x = build_pair("timm")
    forward = fused.forward
    unfuse(fused)
    actual, outcomes = run_and_record(forward, x)
    torch.testing.assert_close(actual, original(x))
    assert outcomes == ["the layer is not fused"]


def replicate(layer):
    """Replicates `layer` as `DataParallel` does, with the parameters as plain attributes."""
    replica = layer._replicate_for_data_parallel()
    for name, child in layer.named_children():
        setattr(replica, name, replicate(child))
    for name, parameter in layer._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.clone())
    return replica


def reassign_parameters(layer):
    layer.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    return layer


def round_trip_pickle(layer):
    return pickle.loads(pickle.dumps(layer))


COPY_FUNCTIONS = [copy.copy, copy.deepcopy, round_trip_pickle, replicate, reassign_parameters]


@pytest.mark.parametrize("make_copy", COPY_FUNCTIONS)
@pytest.mark.parametrize("name", ["copy", "DeepLab"])
def test_copy_runs_the_kernels(name, make_copy):
    original, fused, x = build_pair(name)
    actual, outcomes = run_and_record(make_copy(fused), x)
    torch.testing.assert_close(actual, original(x))
    assert outcomes == ["cpu"]


@pytest.mark.parametrize("make_copy", COPY_FUNCTIONS)
def test_copy_of_a_changed_layer_keeps_the_change(make_copy):
    original, fused, x = build_pair("copy")
    original.temperature = fused.temperature = 0.5
    torch.testing.assert_close(run_and_record(make_copy(fused), x)[0], original(x))


def test_stored_pickle_loads_and_runs_the_kernels():
    """Never rewrite the file: users have such pickles, from before the layers had snapshots."""
    path = Path(__file__).parents[1] / "checkpoints" / "fused_layers.pt"
    cases = torch.load(path, weights_only=False)
    assert len(cases) == 3
    for case in cases:
        actual, outcomes = run_and_record(case["layer"], case["x"])
        torch.testing.assert_close(actual, case["y"])
        assert outcomes == ["cpu"]


def test_adapter_names_in_stored_pickles_resolve():
    names = ["Axial-DeepLab", "CCNet", "axial-attention", "PVT", "ViT", "torchvision's Swin"]
    names += ["Twins' local attention", "ESMFold's triangle attention"]
    names += [f"transformers' {model}" for model in ("SegFormer", "PVTv2", "Swin", "SAM")]
    names += [f"timm's {model}" for model in ("Swin", "BEiT", "BoTNet", "SAM")]
    assert all(swap.is_fused(swap._new(Attention, name)) for name in names)
