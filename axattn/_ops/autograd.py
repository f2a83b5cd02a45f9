"""`run_attention`, and the autograd functions around the operators.

Autograd stays outside the operators: with `register_autograd`, forward-mode differentiation would
silently return zeros, whereas these functions raise.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._core import call_log
from .._core.problem import DIFFERENTIABLE, AttentionOutputs, Operands, Options
from ..backends import BackendRequest, reference, select_backend
from . import execution, operators
from .execution import AttentionCall, ForwardResults, Gradients, OutputGradients, get_grad_names
from .inplace import VersionTracker, can_track_version

_OPERAND_COUNT, _RESULT_COUNT = len(Operands._fields), len(ForwardResults._fields)
_OUTPUT_GRAD_COUNT = len(OutputGradients._fields)


class _CaptureState(threading.local):
    def __init__(self) -> None:
        self.problems: list[tuple[Operands, Options]] | None = None


_capture_state = _CaptureState()


@contextmanager
def capture_problems(problems: list[tuple[Operands, Options]] | None) -> Iterator[None]:
    """Appends the arguments of this thread's `run_attention` calls to `problems`, if given."""
    outer_problems, _capture_state.problems = _capture_state.problems, problems
    try:
        yield
    finally:
        _capture_state.problems = outer_problems


def run_attention(inputs: Operands, options: Options) -> AttentionOutputs:
    """Solves a validated problem, differentiably, on the selected backend."""
    if _capture_state.problems is not None:
        _capture_state.problems.append((inputs, options))
    request, fallback_reason = select_backend(inputs, options)
    if request.backend == "reference":
        call_log.record_forward(options.function, "reference", reason=fallback_reason)
        return reference.compute_attention(inputs, options)
    if torch.compiler.is_compiling():
        needs_grad = torch.is_grad_enabled() and any(
            [t is not None and t.requires_grad for t in inputs]
        )
        if not needs_grad and not _compat.is_functorch_transform_active():
            # torch 2.11 fails to trace the autograd function in this case.
            results = operators.call_forward_operator(AttentionCall(inputs, options, request))
            return AttentionOutputs(results.out, results.out_rel, results.lse)
        # Dynamo cannot trace an autograd function that receives one tensor twice.
        return _apply_traceable_function(
            [None if t is None else t.view_as(t) for t in inputs], options, request
        )
    if _compat.is_functorch_transform_active():
        return _apply_traceable_function(inputs, options, request)
    if torch.is_grad_enabled() or _compat.is_forward_ad_active():
        return AttentionOutputs._make(EagerAttentionFunction.apply(*inputs, options, request))
    return AttentionOutputs._make(_run_forward(AttentionCall(inputs, options, request))[:-1])


def run_score_stats(inputs: Operands, options: Options, mean_shift: Tensor) -> Tensor:
    """Returns `(heads, terms, 2)`: the sum and sum of squares of each shifted score term."""
    inputs = inputs._replace(v=inputs.k.detach(), mean_shift=mean_shift)
    score_sums = run_attention(inputs, options._replace(output_mode="score_stats")).out
    return score_sums.view(*mean_shift.shape, 2)


def _run_forward(call: AttentionCall) -> ForwardResults:
    """The dispatcher costs as much as a small kernel, so it is bypassed where it has no effect."""
    if _compat.can_bypass_dispatcher(call.inputs):
        return execution.execute_forward(call)
    return operators.call_forward_operator(call)


def _run_backward(
    call: AttentionCall,
    results: ForwardResults,
    output_grads: OutputGradients,
    needs_grad_mask: int,
) -> Gradients:
    if not torch.is_grad_enabled() and _compat.can_bypass_dispatcher(
        (*call.inputs, *results, *output_grads)
    ):
        return execution.execute_backward(call, results, output_grads, needs_grad_mask)
    grads = [grad for grad in output_grads if grad is not None]
    if not torch.compiler.is_compiling() and any(map(_compat.is_legacy_batched, grads)):
        # `is_grads_batched=True` and `jacobian(vectorize=True)` ignore the vmap rules.
        leaves = {name: getattr(call.inputs, name) for name in get_grad_names(needs_grad_mask)}
        gradients = _compute_reference_gradients(call, list(leaves), grads, leaves)
        return _expand_gradients(gradients, needs_grad_mask)
    if not torch.is_grad_enabled():
        return operators.call_backward_operator(call, results, output_grads, needs_grad_mask)
    arguments = *output_grads, *results, *call.inputs, *call.options, *call.request
    return _expand_gradients(
        AttentionBackwardFunction.apply(needs_grad_mask, *arguments), needs_grad_mask
    )


def _apply_traceable_function(
    inputs: Sequence[Tensor | None], options: Options, request: BackendRequest
) -> AttentionOutputs:
    _, out, *second_output = TraceableAttentionFunction.apply(*inputs, *options, *request)
    if torch.is_grad_enabled():
        # A traced tensor has no `VersionTracker`. Inductor removes the copy if it is not needed.
        out = out.clone()
    return AttentionOutputs(out, *_name_second_output(second_output, options))


def _name_second_output(
    tensors: Sequence[Any], options: Options
) -> tuple[Tensor | None, Tensor | None]:
    """Converts zero or one tensors to (out_rel, lse), or to their gradients."""
    tensor = tensors[0] if tensors else None
    return (None, tensor) if options.output_mode == "return_lse" else (tensor, None)


def _unflatten_call(arguments: Sequence[Any]) -> AttentionCall:
    options, request = Options(*arguments[_OPERAND_COUNT:-2]), BackendRequest(*arguments[-2:])
    return AttentionCall(Operands(*arguments[:_OPERAND_COUNT]), options, request)


def _expand_gradients(gradients: Sequence[Tensor], needs_grad_mask: int) -> Gradients:
    """Inserts None for each operand that needs no gradient."""
    gradients_by_name = dict(zip(get_grad_names(needs_grad_mask), gradients, strict=True))
    return tuple(gradients_by_name.get(name) for name in DIFFERENTIABLE)


def _save_context(
    ctx: Any,
    call: AttentionCall,
    results: Sequence[Tensor | None],
    out_tracker: VersionTracker | None = None,
) -> None:
    ctx.save_for_backward(*results, *call.inputs)
    ctx.settings, ctx.out_tracker = (call.options, call.request), out_tracker
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, grad_out: Any, grad_out_rel: Any, grad_lse: Any) -> Gradients:
    """Returns a gradient or None for each argument of the autograd function."""
    needs_input_grad, saved = ctx.needs_input_grad, ctx.saved_tensors
    if grad_out is None and grad_out_rel is None and grad_lse is None:
        return (None,) * len(needs_input_grad)
    call = AttentionCall(Operands._make(saved[_RESULT_COUNT:]), *ctx.settings)
    results = ForwardResults._make(saved[:_RESULT_COUNT])
    if ctx.out_tracker is not None and ctx.out_tracker.is_modified():
        with torch.no_grad():
            results = _run_forward(call)
    if results.out_rel is not None or results.lse is not None:  # One of two can be unused.
        grad_out = _materialize_grad(grad_out, results.out)
        grad_out_rel = _materialize_grad(grad_out_rel, results.out_rel)
        grad_lse = _materialize_grad(grad_lse, results.lse)
    output_grads = OutputGradients(grad_out, grad_out_rel, grad_lse)
    needs_grad_mask = sum([1 << bit for bit in range(len(DIFFERENTIABLE)) if needs_input_grad[bit]])
    gradients = _run_backward(call, results, output_grads, needs_grad_mask)
    return tuple(gradients) + (None,) * (len(needs_input_grad) - len(gradients))


def _materialize_grad(grad: Tensor | None, output: Tensor | None) -> Any:
    return torch.zeros_like(output) if grad is None and output is not None else grad


def _compute_reference_gradients(
    call: AttentionCall, names: list[str], output_grads: list[Tensor], leaves: dict[str, Any]
) -> list[Tensor]:
    """Returns the gradients of the operands in `names`, with `leaves` substituted into the call."""

    def compute_outputs(leaves: dict[str, Any]) -> list[Tensor]:
        outputs = reference.compute_attention(call.inputs._replace(**leaves), call.options)
        return [output for output in outputs if output is not None]

    (gradients,) = torch.func.vjp(compute_outputs, leaves)[1](output_grads)
    return [gradients[name] for name in names]


class EagerAttentionFunction(torch.autograd.Function):
    """Takes (*inputs, options, request), and returns (out, out_rel, lse).

    It has no `setup_context`, so `torch.func` rejects it, but its `apply` costs far less.
    """

    backward = staticmethod(_compute_gradients)

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        call = AttentionCall(Operands._make(arguments[:-2]), *arguments[-2:])
        out, out_rel, lse, softmax_stats = results = _run_forward(call)
        if any(ctx.needs_input_grad) and can_track_version(out):
            # `out.data` has a version counter of its own, so autograd does not raise.
            _save_context(ctx, call, (out.data, out_rel, lse, softmax_stats), VersionTracker(out))
        else:
            _save_context(ctx, call, results)
        return out, out_rel, lse


class TraceableAttentionFunction(torch.autograd.Function):
    """The form for `torch.compile` and `torch.func`, with flat arguments and only tensor outputs.

    Takes (*inputs, *options, *request), and returns softmax_stats, out, and out_rel or lse if any.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        *outputs, softmax_stats = operators.call_forward_operator(_unflatten_call(arguments))
        return softmax_stats, *[output for output in outputs if output is not None]

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, ...]) -> None:
        call, (softmax_stats, out, *second_output) = _unflatten_call(inputs), output
        _save_context(
            ctx, call, (out, *_name_second_output(second_output, call.options), softmax_stats)
        )
        ctx.mark_non_differentiable(softmax_stats)

    @staticmethod
    def backward(
        ctx: Any, _: None, grad_out: Tensor | None, *second_grad: Tensor | None
    ) -> Gradients:
        return _compute_gradients(ctx, grad_out, *_name_second_output(second_grad, ctx.settings[0]))


class AttentionBackwardFunction(torch.autograd.Function):
    """The backward kernels, whose own derivative comes from the reference.

    Takes (needs_grad_mask, *output_grads, *results, *inputs, *options, *request), and returns the
    gradients that are needed.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(needs_grad_mask: int, *arguments: Any) -> tuple[Tensor, ...]:
        output_grads = OutputGradients(*arguments[:_OUTPUT_GRAD_COUNT])
        results = ForwardResults(*arguments[_OUTPUT_GRAD_COUNT:][:_RESULT_COUNT])
        call = _unflatten_call(arguments[_OUTPUT_GRAD_COUNT + _RESULT_COUNT :])
        gradients = operators.call_backward_operator(call, results, output_grads, needs_grad_mask)
        return tuple(gradient for gradient in gradients if gradient is not None)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        needs_grad_mask, *arguments = inputs
        call = _unflatten_call(arguments[_OUTPUT_GRAD_COUNT + _RESULT_COUNT :])
        ctx.save_for_backward(*arguments[:_OUTPUT_GRAD_COUNT], *call.inputs)
        ctx.grad_names, ctx.options, ctx.request = (
            get_grad_names(needs_grad_mask),
            call.options,
            call.request,
        )

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Gradients:
        saved = ctx.saved_tensors
        output_grads, inputs = saved[:_OUTPUT_GRAD_COUNT], Operands(*saved[_OUTPUT_GRAD_COUNT:])
        call = AttentionCall(inputs, ctx.options, ctx.request)
        leaves = {name: t for name in DIFFERENTIABLE if (t := getattr(inputs, name)) is not None}
        compute_gradients = partial(_compute_reference_gradients, call, ctx.grad_names)
        present_grads = [grad for grad in output_grads if grad is not None]
        gradients, compute_vjp = torch.func.vjp(compute_gradients, present_grads, leaves)[:2]
        grads_of_output_grads, grads_of_leaves = compute_vjp(
            [
                cotangent.to(gradient)
                for cotangent, gradient in zip(cotangents, gradients, strict=True)
            ]
        )
        remaining_grads = iter(grads_of_output_grads)
        return (
            None,
            *[None if grad is None else next(remaining_grads) for grad in output_grads],
            *[None] * _RESULT_COUNT,
            *[grads_of_leaves.get(name) for name in inputs._fields],
            *[None] * (len(ctx.options) + len(ctx.request)),
        )
