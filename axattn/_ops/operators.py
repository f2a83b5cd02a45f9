"""Registers the operators `axattn::attention` and `axattn::score_stats`, and their backward passes.

The dispatcher takes flat arguments. This module converts them from and to `AttentionCall`.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._core.problem import DIFFERENTIABLE, Operands, Options
from ..backends import BackendRequest
from . import execution
from .execution import AttentionCall, ForwardResults, Gradients, OutputGradients
from .transforms import count_flops, run_vmapped

_ATTENTION_ARGUMENTS = """
    Tensor q, Tensor k, Tensor v, Tensor? scale, Tensor? rel_q, Tensor? rel_k, Tensor? rel_v,
    Tensor? bias_table, Tensor? bias, Tensor? decomposed_rel, Tensor? query_mask, Tensor? key_mask,
    Tensor? window_indices, Tensor? table_row_offsets, Tensor? coordinates, Tensor? dropout_seeds,
    int axis, float uniform_scale, int span_left, int span_right, int dropout_threshold,
    str output_mode, str function, str backend, int override_id"""
_SCORE_STATS_ARGUMENTS = """
    Tensor q, Tensor k, Tensor? rel_q, Tensor? rel_k, Tensor? query_mask, Tensor? key_mask,
    Tensor mean_shift, int axis, int span_left, int span_right,
    str function, str backend, int override_id"""
_SCHEMAS = {
    "attention": f"""({_ATTENTION_ARGUMENTS})
        -> (Tensor out, Tensor? out_rel, Tensor? lse, Tensor softmax_stats)""",
    "attention_backward": f"""(
        int needs_grad_mask, Tensor grad_out, Tensor? grad_out_rel, Tensor? grad_lse,
        Tensor out, Tensor? out_rel, Tensor? lse, Tensor softmax_stats, {_ATTENTION_ARGUMENTS})
        -> (Tensor? grad_q, Tensor? grad_k, Tensor? grad_v, Tensor? grad_scale,
            Tensor? grad_rel_q, Tensor? grad_rel_k, Tensor? grad_rel_v, Tensor? grad_bias_table,
            Tensor? grad_bias, Tensor? grad_decomposed_rel)""",
    "score_stats": f"({_SCORE_STATS_ARGUMENTS}) -> Tensor score_sums",
    "score_stats_backward": f"""(
        int needs_grad_mask, Tensor grad_score_sums, Tensor score_sums, {_SCORE_STATS_ARGUMENTS})
        -> (Tensor? grad_q, Tensor? grad_k, Tensor? grad_rel_q, Tensor? grad_rel_k)""",
}
_SCORE_STATS_DIFFERENTIABLE = "q", "k", "rel_q", "rel_k"
_ATTENTION_TENSOR_COUNT = Operands._fields.index("mean_shift")
_BackwardArguments = tuple[AttentionCall, ForwardResults, OutputGradients, int]


def call_forward_operator(call: AttentionCall) -> ForwardResults:
    if call.options.output_mode == "score_stats":
        score_sums = torch.ops.axattn.score_stats.default(*_flatten_score_stats_call(call))
        return _wrap_score_sums(score_sums)
    return ForwardResults(*torch.ops.axattn.attention.default(*_flatten_attention_call(call)))


def call_backward_operator(
    call: AttentionCall,
    results: ForwardResults,
    output_grads: OutputGradients,
    needs_grad_mask: int,
) -> Gradients:
    if call.options.output_mode == "score_stats":
        grad_q, grad_k, grad_rel_q, grad_rel_k = torch.ops.axattn.score_stats_backward.default(
            needs_grad_mask, output_grads.grad_out, results.out, *_flatten_score_stats_call(call)
        )
        gradients = {"q": grad_q, "k": grad_k, "rel_q": grad_rel_q, "rel_k": grad_rel_k}
        return tuple(gradients.get(name) for name in DIFFERENTIABLE)
    return torch.ops.axattn.attention_backward.default(
        needs_grad_mask, *output_grads, *results, *_flatten_attention_call(call)
    )


def _flatten_attention_call(call: AttentionCall) -> tuple[Any, ...]:
    return *call.inputs[:_ATTENTION_TENSOR_COUNT], *call.options, *call.request


def _flatten_score_stats_call(call: AttentionCall) -> tuple[Any, ...]:
    inputs, options, request = call
    return (
        *(inputs.q, inputs.k, inputs.rel_q, inputs.rel_k),
        *(inputs.query_mask, inputs.key_mask, inputs.mean_shift),
        *(options.axis, options.span_left, options.span_right, options.function, *request),
    )


def _parse_attention(*arguments: Any) -> AttentionCall:
    inputs = Operands(*arguments[:_ATTENTION_TENSOR_COUNT])
    options = Options(*arguments[_ATTENTION_TENSOR_COUNT:-2])
    return AttentionCall(inputs, options, BackendRequest(*arguments[-2:]))


def _parse_attention_backward(needs_grad_mask: int, *arguments: Any) -> _BackwardArguments:
    output_grads, results = OutputGradients(*arguments[:3]), ForwardResults(*arguments[3:7])
    return _parse_attention(*arguments[7:]), results, output_grads, needs_grad_mask


def _parse_score_stats(*arguments: Any) -> AttentionCall:
    q, k, rel_q, rel_k, query_mask, key_mask, mean_shift, *settings = arguments
    axis, span_left, span_right, function, backend, override_id = settings
    inputs = Operands(
        q,
        k,
        k,
        rel_q=rel_q,
        rel_k=rel_k,
        query_mask=query_mask,
        key_mask=key_mask,
        mean_shift=mean_shift,
    )
    options = Options(
        axis, 1.0, span_left, span_right, output_mode="score_stats", function=function
    )
    return AttentionCall(inputs, options, BackendRequest(backend, override_id))


def _parse_score_stats_backward(
    needs_grad_mask: int, grad_score_sums: Tensor, score_sums: Tensor, *arguments: Any
) -> _BackwardArguments:
    call, results = _parse_score_stats(*arguments), _wrap_score_sums(score_sums)
    return call, results, OutputGradients(grad_score_sums), needs_grad_mask


def _wrap_score_sums(score_sums: Tensor) -> ForwardResults:
    return ForwardResults(score_sums, None, None, softmax_stats=score_sums.new_empty(0))


def _select_score_stats_gradients(gradients: Gradients) -> Gradients:
    return tuple(gradients[DIFFERENTIABLE.index(name)] for name in _SCORE_STATS_DIFFERENTIABLE)


def _allocate_gradients(
    call: AttentionCall,
    results: ForwardResults,
    output_grads: OutputGradients,
    needs_grad_mask: int,
) -> Gradients:
    return execution.allocate_gradients(call.inputs, needs_grad_mask)


def _register_operator(
    name: str, parse_arguments: Callable[..., Any], select_outputs: Callable[[Any], Any]
) -> None:
    """Defines the operator, with its kernel, fake kernel, vmap rule and FLOP count."""
    is_backward = name.endswith("_backward")
    execute: Any = execution.execute_backward if is_backward else execution.execute_forward
    allocate: Any = _allocate_gradients if is_backward else execution.allocate_forward_results

    def run_with(function: Callable[..., Any], *arguments: Any) -> Any:
        parsed = parse_arguments(*arguments)
        return select_outputs(function(*parsed) if is_backward else function(parsed))

    def count_operator_flops(*arguments: Any, **_: Any) -> int:
        parsed = parse_arguments(*arguments)
        return count_flops(parsed[0] if is_backward else parsed, is_backward)

    _library.define(name + " ".join(_SCHEMAS[name].split()))
    operator = getattr(torch.ops.axattn, name)
    for dispatch_key in ("CPU", "CUDA"):
        _library.impl(name, partial(run_with, execute), dispatch_key)
    torch.library.register_fake(
        operator.default, lambda *arguments: run_with(allocate, *arguments), lib=_library
    )
    argument_names = re.findall(r"(\w+)[,)]", _SCHEMAS[name].partition("->")[0])
    torch.library.register_vmap(
        operator.default, partial(run_vmapped, operator, argument_names), lib=_library
    )
    register_flop_formula(operator, get_raw=True)(count_operator_flops)


_library = torch.library.Library("axattn", "DEF")
_register_operator("attention", _parse_attention, tuple)
_register_operator("attention_backward", _parse_attention_backward, tuple)
_register_operator("score_stats", _parse_score_stats, lambda results: results.out)
_register_operator(
    "score_stats_backward", _parse_score_stats_backward, _select_score_stats_gradients
)
