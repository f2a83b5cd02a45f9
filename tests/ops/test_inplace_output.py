"""Outputs can be modified in place, as by `ReLU(inplace=True)`."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import axattn
from tests.support.layers import build_layer, differentiate_layer, each_layer, make_input

FUNCTIONS = {
    "axial": partial(axattn.axial_attention, axis=1, dropout_p=0.25),
    "criss_cross": axattn.criss_cross_attention,
    "bias": partial(axattn.bias_attention, window=2, shift=1),
    "sr": lambda *qkv: axattn.sr_attention(*(t.flatten(1, 2) for t in qkv)),
}


def compute_gradient(function, activation, wrap=lambda f: f, device="cpu"):
    torch.manual_seed(0)
    qkv = torch.randn(3, 1, 2, 3, 1, 4, device=device, requires_grad=True)
    out = wrap(lambda qkv: activation(function(*qkv.unbind())))(qkv)
    return torch.autograd.grad(out.sum(), qkv)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_gradients_equal_those_of_an_out_of_place_operation(backend, name):
    with backend():
        actual, expected = (
            compute_gradient(FUNCTIONS[name], activation, device=backend.device)
            for activation in (torch.relu_, torch.relu)
        )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: partial(checkpoint, f, use_reentrant=False),
        lambda f: lambda qkv: torch.func.vmap(f)(qkv[None]),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    ],
    ids=["checkpoint", "vmap", "compile"],
)
def test_under_transforms(wrap):
    function = partial(axattn.axial_attention, axis=1)
    actual = compute_gradient(function, torch.relu_, wrap)
    torch.testing.assert_close(actual, compute_gradient(function, torch.relu))


@each_layer
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_module_gradients_equal_those_of_an_out_of_place_operation(
    name, is_training, is_channels_last
):
    layer, x = build_layer(name).train(is_training), make_input(name, 4, 6)
    if is_channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    actual = differentiate_layer(layer, x, lambda x: layer(x).relu_())
    torch.testing.assert_close(actual, differentiate_layer(layer, x, lambda x: layer(x).relu()))


def test_unmodified_output_is_not_recomputed():
    with axattn.record_calls() as calls:
        compute_gradient(FUNCTIONS["axial"], torch.relu)
    assert [call.backward_backend for call in calls] == ["cpu"]


def test_modified_input_still_raises():
    q = torch.randn(1, 5, 1, 4, requires_grad=True).clone()
    out = axattn.axial_attention(q, q, q, axis=0)
    q.relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_checkpointing_frees_the_output():
    storages = []

    def attend(q):
        out = axattn.axial_attention(q, q, q, axis=0)
        storages.append(weakref.ref(out.untyped_storage()))
        return out.sum()

    loss = checkpoint(attend, torch.randn(1, 5, 1, 4, requires_grad=True), use_reentrant=False)
    assert loss.grad_fn is not None and storages[0]() is None
