"""How the operator sits in PyTorch: autograd, autocast, tracing and memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from axattn import axial_attention, use_backend
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing.cases import ALL_INPUTS, RELATIVE, Case
from tests.support.backends import CPU


def test_second_derivatives(kernel):
    def compute_penalty_gradient(**arguments):
        out = axial_attention(**arguments)
        return torch.autograd.grad(out.square().sum(), arguments["q"], create_graph=True)[0]

    case = Case(grid=(2, 5), head_dim_v=4, optional_inputs=ALL_INPUTS, dtype=torch.float64)
    arguments, grad_out = case.build(kernel.device)
    with kernel(allow_reference=True):
        results = run_forward_backward(compute_penalty_gradient, arguments, grad_out)
    ReferenceChecker(arguments, grad_out, compute_penalty_gradient).check(results)


def test_forward_mode_raises(kernel):
    q = torch.randn(1, 5, 1, 4, device=kernel.device)
    with kernel(), pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda v: axial_attention(q, q, v, axis=0), (q,), (q,))


def test_one_tensor_as_q_k_and_v(any_kernel):
    def self_attention(x):
        return axial_attention(x, x, x, axis=0)

    x, grad_out = torch.randn(2, 1, 6, 3, 2, 4, device=any_kernel.device)
    arguments = {"x": x.requires_grad_()}
    with any_kernel():
        results = run_forward_backward(self_attention, arguments, grad_out)
    ReferenceChecker(arguments, grad_out, self_attention).check(results)


def test_changing_an_input_before_the_backward_raises(kernel):
    arguments, _ = Case(frozen_inputs=("k",)).build(kernel.device)
    with kernel():
        out = axial_attention(**arguments)
    arguments["k"].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(any_backend, dtype):
    arguments, grad_out = Case(
        optional_inputs=any_backend.optional_inputs, dtype=dtype, has_float32_parameters=True
    ).build(any_backend.device)
    checker = ReferenceChecker(arguments, grad_out)
    arguments |= {name: arguments[name].detach().float().requires_grad_() for name in "qk"}
    with any_backend():
        results = run_forward_backward(
            torch.autocast(any_backend.device, dtype)(axial_attention), arguments, grad_out
        )
    assert results["out"].dtype == dtype
    assert results["q"].dtype == results["rel_v"].dtype == torch.float32
    checker.check(results)


def test_compiles_to_one_graph_for_all_sizes():
    compiled = torch.compile(axial_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for grid, stance in ((3, 7), "default"), ((5, 12), "fail_on_recompile"):
        arguments, grad_out = Case(
            grid=grid, batch_size=4, head_dim_qk=8, optional_inputs=ALL_INPUTS, table_radii=(8,) * 4
        ).build()
        with CPU(), torch.compiler.set_stance(stance):
            results = run_forward_backward(compiled, arguments, grad_out)
        ReferenceChecker(arguments, grad_out).check(results)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_saved_memory_is_linear_in_the_pixel_count(any_kernel):
    def saved_bytes(side):
        case = Case(
            grid=(side, side),
            batch_size=1,
            head_count=1,
            optional_inputs=RELATIVE,
            table_radii=(1,) * 4,
        )
        arguments, _ = case.build(any_kernel.device)
        saved = []
        with any_kernel(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda t: t):
            axial_attention(**arguments)
        return sum(t.nbytes for t in saved)

    assert saved_bytes(32) / saved_bytes(16) == pytest.approx(4, rel=0.02)


def test_the_reference_never_holds_all_scores():
    arguments, grad_out = Case(
        grid=(64, 512), batch_size=1, head_count=2, optional_inputs=RELATIVE
    ).build()
    with use_backend("reference"), LargestTensor() as largest:
        run_forward_backward(axial_attention, arguments, grad_out)
    assert 0 < largest.elements <= 64 * 2 * 512 * 512 // 8


def test_meta_tensors_give_the_shape():
    arguments, _ = Case(optional_inputs=ALL_INPUTS).build("meta")
    assert axial_attention(**arguments).shape == arguments["v"].shape
