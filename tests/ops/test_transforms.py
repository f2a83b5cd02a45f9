"""Every layer under torch.compile, torch.func and the FLOP counter; the operators under opcheck."""

import copy
import itertools

import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from axattn import axial_attention, use_backend
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing.cases import ALL_INPUTS, RELATIVE, Case
from tests.support.backends import CPU
from tests.support.layers import (
    build_layer,
    differentiate_layer,
    each_distinct_layer,
    each_layer,
    make_input,
)


@each_distinct_layer
def test_one_graph_serves_all_sizes(name):
    torch.compiler.reset()
    layer = build_layer(name)
    twin = copy.deepcopy(layer)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in ((9, 13, 7), "default"), ((10, 14, 5), "fail_on_recompile"):
        x = make_input(name, *size)
        with CPU(), torch.compiler.set_stance(stance):
            torch.testing.assert_close(
                differentiate_layer(layer, x, compiled), differentiate_layer(twin, x)
            )


def test_inductor(kernel):
    torch.compiler.reset()
    layer = build_layer("AxialAttention2d", device=kernel.device)
    x = make_input("", 3, 4, 1, device=kernel.device)
    with kernel():
        compiled = torch.compile(layer, fullgraph=True)
        torch.testing.assert_close(
            differentiate_layer(layer, x, compiled), differentiate_layer(layer, x)
        )


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_compiles_without_inputs_that_require_grad(grad_mode):
    q = torch.randn(1, 5, 2, 4)
    compiled_attention = torch.compile(axial_attention, fullgraph=True, backend="aot_eager")
    with grad_mode(), CPU() as calls:
        actual = compiled_attention(q, q, q, axis=0)
    assert len(calls) == 1 and torch.equal(actual, axial_attention(q, q, q, axis=0))


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "axattn":
            self.arguments[operator] = args
        return operator(*args, **(kwargs or {}))


def test_opcheck(kernel):
    arguments, grad_out = Case(grid=(5,), batch_size=1, optional_inputs=ALL_INPUTS).build(
        kernel.device
    )
    layer = build_layer("AxialDeepLabAttention", device=kernel.device)
    with kernel(), OperatorCalls() as calls:
        layer(make_input("", 2, 3, 1, device=kernel.device)).sum().backward()
        run_forward_backward(axial_attention, arguments | {"dropout_p": 0.2}, grad_out)
    assert len(calls.arguments) == 4
    for operator, call in calls.arguments.items():
        call = tuple(t.detach() if torch.is_tensor(t) else t for t in call)
        assert set(torch.library.opcheck(operator, call).values()) == {"SUCCESS"}


@each_layer
def test_gradients_per_sample(name):
    layer, x = build_layer(name).eval(), make_input(name, 5, 7)
    weights = {key: t.detach() for key, t in layer.named_parameters() if t.requires_grad}

    def loss(weights, x):
        return functional_call(layer, weights, x[None]).sin().sum()

    with CPU():
        actual = vmap(grad(loss), (None, 0))(weights, x)
    for n in range(len(x)):
        leaves = {key: layer.get_parameter(key) for key in weights}
        expected = torch.autograd.grad(layer(x[n, None]).sin().sum(), [*leaves.values()])
        torch.testing.assert_close(tuple(actual[key][n] for key in weights), expected)


@pytest.mark.parametrize("mapped, calls", [("q", 1), ("rel_k", 2)])
def test_vmap_folds_into_the_batch_if_possible(any_kernel, mapped, calls):
    case = Case(grid=(5,), batch_size=1, optional_inputs=(*RELATIVE, "mask"))
    arguments, grad_out = case.build(any_kernel.device)
    arguments = {n: t.detach() if torch.is_tensor(t) else t for n, t in arguments.items()}
    stacked = torch.stack([arguments[mapped], arguments[mapped].cos()], 1)

    def loss(v, t):
        return (axial_attention(**arguments | {"v": v, mapped: t}) * grad_out).sum()

    with any_kernel() as recorded_calls:
        actual = vmap(grad(loss), (None, 1))(arguments["v"], stacked)
    assert len(recorded_calls) == calls
    with use_backend("reference"):
        expected = torch.stack([grad(loss)(arguments["v"], t) for t in stacked.unbind(1)])
    torch.testing.assert_close(actual, expected)


@each_layer
def test_second_derivatives(name):
    layer, x = build_layer(name), make_input(name, 3, 4, 1).requires_grad_()
    with CPU(allow_reference=True):
        assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)


def test_forward_mode_raises_without_reverse_mode_too():
    q = torch.randn(1, 5, 1, 4)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(q, q)
        with pytest.raises(NotImplementedError, match="jvp"):
            axial_attention(q, q, dual, axis=0)


@each_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(name, dtype):
    layer, x = build_layer(name, torch.float32).eval(), make_input(name, 5, 7, dtype=torch.float32)
    expected, _ = differentiate_layer(layer, x)
    with CPU():
        y, gradients = differentiate_layer(layer, x, torch.autocast("cpu", dtype)(layer))
    assert (y - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()
    assert all(t.dtype == torch.float32 and t.isfinite().all() for t in gradients)


def test_every_subset_of_frozen_inputs():
    names = "q", "k", "v", *RELATIVE, "table"
    for count in range(len(names)):
        for frozen in itertools.combinations(names, count):
            arguments, grad_out = Case(
                grid=(9,), optional_inputs=names[3:], frozen_inputs=frozen
            ).build()
            ReferenceChecker(arguments, grad_out).check(CPU.run(arguments, grad_out))


@pytest.mark.parametrize(
    "options, forward, backward",
    [({}, 8192, 20480), ({"optional_inputs": RELATIVE}, 20480, 53248), ({"span": 3}, 2816, 7040)],
)
def test_flops(options, forward, backward):
    arguments, grad_out = Case(
        grid=(8,), batch_size=1, head_dim_qk=16, head_dim_v=16, **options
    ).build()
    with CPU(), FlopCounterMode(display=False) as counter:
        out = axial_attention(**arguments)
        assert counter.get_total_flops() == forward
        out.backward(grad_out)
    assert counter.get_total_flops() == forward + backward
