"""Implements the operators: allocates their results, and builds and runs their launch plans."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core import call_log
from .._core.launch_plan import PlanBuilder, run_cached_plan
from .._core.problem import (
    DIFFERENTIABLE,
    Operands,
    Options,
    allocate_gradient,
    allocate_outputs,
    get_operands,
)
from ..backends import AUTO, BackendRequest, cpu, triton
from ..backends.selection import Selection, can_reuse_softmax_stats, select_kernels


class AttentionCall(NamedTuple):
    inputs: Operands
    options: Options
    request: BackendRequest


class ForwardResults(NamedTuple):
    out: Tensor
    out_rel: Tensor | None
    lse: Tensor | None
    softmax_stats: Tensor  # for the backward pass, in the backend's own format


class OutputGradients(NamedTuple):
    grad_out: Tensor
    grad_out_rel: Tensor | None = None
    grad_lse: Tensor | None = None


Gradients = tuple[Tensor | None, ...]  # one for each of DIFFERENTIABLE; None unless it is needed
_BACKWARD_TENSOR_NAMES = Operands._fields + ForwardResults._fields + OutputGradients._fields


def get_grad_names(needs_grad_mask: int) -> list[str]:
    """Bit n of `needs_grad_mask` is set if DIFFERENTIABLE[n] needs a gradient."""
    return [name for bit, name in enumerate(DIFFERENTIABLE) if needs_grad_mask >> bit & 1]


def allocate_forward_results(call: AttentionCall) -> ForwardResults:
    # The softmax statistics of both GPU backends have the same size.
    backend = cpu if call.request.backend == "cpu" else triton
    outputs = allocate_outputs(call.inputs, call.options.output_mode)
    return ForwardResults(*outputs, backend.allocate_softmax_stats(call.inputs))


def allocate_gradients(inputs: Operands, needs_grad_mask: int) -> Gradients:
    names = get_grad_names(needs_grad_mask)
    return tuple(
        allocate_gradient(inputs, name) if name in names else None for name in DIFFERENTIABLE
    )


def execute_forward(call: AttentionCall) -> ForwardResults:
    inputs, options, request = call
    results, plan = run_cached_plan(
        _plan_forward, Operands._fields, inputs, options, request, _get_matmul_precision(request)
    )
    call_log.record_forward(
        options.function, plan.backend, plan.kernel_names, plan.fallback_reason, results.out
    )
    return results


def execute_backward(
    call: AttentionCall,
    results: ForwardResults,
    output_grads: OutputGradients,
    needs_grad_mask: int,
) -> Gradients:
    inputs, options, request = call
    tensors, precision = inputs + results + output_grads, _get_matmul_precision(request)
    gradients, plan = run_cached_plan(
        _plan_backward,
        _BACKWARD_TENSOR_NAMES,
        tensors,
        options,
        request,
        needs_grad_mask,
        precision,
    )
    call_log.record_backward(plan.backend, plan.kernel_names, plan.fallback_reason, results.out)
    return gradients


def _get_matmul_precision(request: BackendRequest) -> str | None:
    """Returns the only global setting that a plan depends on, for the key of the plan cache."""
    return (
        torch.backends.cuda.matmul.fp32_precision if request.backend in ("triton", AUTO) else None
    )


def _plan_forward(
    builder: PlanBuilder, options: Options, request: BackendRequest, _precision: object
) -> ForwardResults:
    call = AttentionCall(get_operands(builder.tensors), options, request)
    results = _add_forward_results(builder, call)
    if _is_empty(call.inputs):
        _fill_with_zeros(builder, request, results)
    else:
        selection = _select_kernels(builder, call)
        selection.get_backend_module().plan_forward(builder, options, selection.config)
    return results


def _plan_backward(
    builder: PlanBuilder,
    options: Options,
    request: BackendRequest,
    needs_grad_mask: int,
    _precision: object,
) -> Gradients:
    call = AttentionCall(get_operands(builder.tensors), options, request)
    gradients = allocate_gradients(call.inputs, needs_grad_mask)
    _add_buffers(builder, [f"grad_{name}" for name in DIFFERENTIABLE], gradients)
    if _is_empty(call.inputs):
        _fill_with_zeros(builder, request, gradients)
        return gradients
    selection = _select_kernels(builder, call)
    backend_module = selection.get_backend_module()
    if not can_reuse_softmax_stats(request, selection.backend, call.inputs, options):
        grad_tensors = {name: t for name, t in builder.tensors.items() if name.startswith("grad_")}
        builder.tensors = {name: t for name, t in call.inputs._asdict().items() if t is not None}
        _add_forward_results(builder, call)
        forward_tensors = dict(builder.tensors)
        backend_module.plan_forward(builder, options, selection.config)
        builder.tensors = forward_tensors | grad_tensors
    backend_module.plan_backward(builder, options, selection.config)
    return gradients


def _add_forward_results(builder: PlanBuilder, call: AttentionCall) -> ForwardResults:
    results = allocate_forward_results(call)
    _add_buffers(builder, results._fields, results)
    return results


def _add_buffers(
    builder: PlanBuilder, names: Sequence[str], buffers: tuple[Tensor | None, ...]
) -> None:
    for name, buffer in zip(names, buffers, strict=True):
        if buffer is not None:
            builder.tensors[name] = builder.add_buffer(buffer)


def _select_kernels(builder: PlanBuilder, call: AttentionCall) -> Selection:
    selection = select_kernels(call.request, builder.tensors, call.options)
    builder.backend, builder.fallback_reason = selection.backend, selection.fallback_reason
    builder.is_cacheable = not selection.is_check_deferred
    return selection


def _is_empty(inputs: Operands) -> bool:
    return not (inputs.q.numel() and inputs.k.numel())


def _fill_with_zeros(
    builder: PlanBuilder, request: BackendRequest, buffers: tuple[Tensor | None, ...]
) -> None:
    builder.backend = "triton" if request.backend == AUTO else request.backend
    for buffer in buffers:
        if buffer is not None:
            builder.run(Tensor.zero_, buffer)
