"""The predicate that decides whether a child module may be folded."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrizations, prune

from axattn import _compat
from axattn.modules._folding import can_fold

HOOK_KINDS = "forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"


class AliasConv(nn.Conv1d):
    """Overrides nothing."""


class StandardizedConv(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


class TensorSubclass(torch.Tensor):
    pass


def test_only_stock_types_and_aliases_fold():
    assert can_fold(nn.Conv1d(2, 3, 1), nn.Linear, nn.Conv1d)
    assert can_fold(AliasConv(2, 3, 1), nn.Conv1d)
    assert not can_fold(StandardizedConv(2, 3, 1), nn.Conv1d)
    assert not can_fold(nn.Sequential(nn.Conv1d(2, 3, 1)), nn.Conv1d)
    assert not can_fold(None, nn.Conv1d)


def test_settings_must_match():
    assert can_fold(nn.Conv1d(2, 3, 1, bias=False), nn.Conv1d, stride=(1,), bias=None)
    assert not can_fold(nn.Conv1d(2, 3, 1, 2, bias=False), nn.Conv1d, stride=(1,), bias=None)
    assert not can_fold(nn.Conv1d(2, 3, 1), nn.Conv1d, stride=(1,), bias=None)


@pytest.mark.parametrize("kind", HOOK_KINDS)
@pytest.mark.parametrize("is_global", [False, True])
def test_hook_prevents_folding_until_removed(kind, is_global, monkeypatch):
    monkeypatch.setattr(module_globals, "_global_is_full_backward_hook", None)
    child = nn.Linear(2, 3)
    owner, prefix = (module_globals, "register_module_") if is_global else (child, "register_")
    with getattr(owner, prefix + kind)(lambda *_: None):
        assert not can_fold(child, nn.Linear)
    assert can_fold(child, nn.Linear)


@pytest.mark.parametrize(
    "modify",
    [
        parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        lambda child: prune.l1_unstructured(child, "weight", 0.5),
        lambda child: setattr(child, "forward", torch.relu),
        lambda child: setattr(
            child, "bias", nn.Parameter(torch.ones(3).as_subclass(TensorSubclass))
        ),
    ],
)
def test_modified_child_does_not_fold(modify):
    child = nn.Linear(2, 3)
    modify(child)
    assert not can_fold(child, nn.Linear)


@pytest.mark.parametrize("child_type", [nn.Conv1d, AliasConv, StandardizedConv])
def test_predicate_compiles_without_graph_break(child_type):
    child = child_type(2, 3, 1, bias=False)

    def add_result(x):
        return x + can_fold(child, nn.Conv1d, stride=(1,), bias=None)

    actual = torch.compile(add_result, fullgraph=True, backend="eager")(torch.zeros(()))
    assert actual == (child_type is not StandardizedConv)


def test_nothing_folds_without_the_private_hook_dictionaries(monkeypatch):
    monkeypatch.delattr(module_globals, "_global_backward_pre_hooks")
    assert not can_fold(nn.Linear(2, 3), nn.Linear)


@pytest.mark.parametrize(
    "tensor_type, attributes, expected",
    [
        (torch.Tensor, {}, True),
        (TensorSubclass, {}, False),
        (torch.Tensor, {"parametrizations": None}, False),
    ],
)
def test_parameter_check_falls_back_to_public_names(tensor_type, attributes, expected):
    weight = torch.ones(3).as_subclass(tensor_type)
    module = SimpleNamespace(parameters=lambda recurse: [weight], **attributes)
    assert _compat.has_plain_parameters(module) == expected
