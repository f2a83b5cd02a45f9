"""Cached launch plans and the dispatcher bypass do not change any result."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from axattn import axial_attention
from axattn._core import launch_plan
from axattn.testing import run_forward_backward
from axattn.testing.cases import Case
from tests.support.backends import CPU


def test_plan_is_reused_for_new_values_but_not_for_another_layout(any_kernel):
    case = Case(
        grid=(3, 5),
        axis=1,
        batch_size=1,
        head_count=2,
        head_dim_qk=4,
        head_dim_v=4,
        dtype=torch.bfloat16,
        optional_inputs=any_kernel.optional_inputs,
    )
    other = replace(case, layouts=("channels_first",) * 4)
    with mock.patch.object(launch_plan, "PlanBuilder", wraps=launch_plan.PlanBuilder) as plans:
        for call, planned in ((case, 2), (case, 2), (other, 4)):
            arguments, grad_out = call.build(any_kernel.device)
            for t in (arguments["q"], arguments["rel_v"], grad_out):
                t.detach().normal_()
            any_kernel.check(arguments, grad_out)
            assert plans.call_count == planned


def test_one_tensor_as_q_k_and_v_and_then_three():
    q, k, v = torch.randn(3, 1, 6, 2, 4)
    for inputs in (q, q, q), (q, k, v):
        with CPU():
            out = axial_attention(*inputs, axis=0)
        heads = (t.transpose(1, 2) for t in inputs)
        expected = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2)
        torch.testing.assert_close(out, expected)


def test_a_lazily_negated_input():
    arguments, grad_out = Case().build("cpu")
    negated = torch._neg_view(-arguments["v"].detach()).requires_grad_()
    expected = CPU.run(arguments, grad_out)
    torch.testing.assert_close(CPU.run(arguments | {"v": negated}, grad_out), expected)


def test_zero_gradient_without_storage():
    arguments, grad_out = Case().build("cpu")
    results = CPU.run(arguments, grad_out, lambda **given: axial_attention(**given).sgn())
    assert not any(results[name].any() for name in "qkv")


class OperatorNameRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.name())
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("observer", [OperatorNameRecorder, torch.autograd.profiler.profile])
def test_a_mode_or_the_profiler_sees_the_operators(observer):
    arguments, grad_out = Case().build("cpu")
    with CPU(), observer() as recorder:
        run_forward_backward(axial_attention, arguments, grad_out)
    names = (
        recorder.names
        if observer is OperatorNameRecorder
        else {event.name for event in recorder.function_events}
    )
    assert names >= {"axattn::attention", "axattn::attention_backward"}


def test_tensor_subclass_is_preserved():
    class Image(torch.Tensor):
        pass

    q = torch.randn(1, 6, 2, 4)
    with CPU():
        out = axial_attention(q.as_subclass(Image), q, q, axis=0)
        assert type(out) is Image and torch.equal(out, axial_attention(q, q, q, axis=0))
