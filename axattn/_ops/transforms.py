"""The operators' vmap rule and FLOP count."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.problem import PER_TOKEN, POSITION_PARAMETERS, get_problem_shape
from .execution import AttentionCall, ForwardResults, OutputGradients, get_grad_names

_PER_SAMPLE = *PER_TOKEN, "dropout_seeds", *ForwardResults._fields, *OutputGradients._fields


def run_vmapped(
    operator: Callable[..., Any],
    names: Sequence[str],
    info: Any,
    in_dims: Sequence[int | None],
    *values: Any,
) -> tuple[Any, Any]:
    """Folds the mapped dimension into the batch if it can, and otherwise loops over it."""
    arguments, count = list(zip(names, values, in_dims, strict=True)), info.batch_size
    if _can_fold_into_batch(arguments):
        outputs = operator(*(_fold_into_batch(*argument, count) for argument in arguments))
        outputs = [None if t is None else t.unflatten(0, (count, len(t) // count)) for t in outputs]
    else:
        instances = [
            operator(
                *(value if dim is None else value.select(dim, index) for _, value, dim in arguments)
            )
            for index in range(count)
        ]
        if isinstance(instances[0], Tensor):
            return torch.stack(instances), 0
        outputs = [
            None if ts[0] is None else torch.stack(ts) for ts in zip(*instances, strict=True)
        ]
    return tuple(outputs), tuple(None if t is None else 0 for t in outputs)


def _can_fold_into_batch(arguments: Sequence[tuple[str, Any, int | None]]) -> bool:
    """The instances must share their position parameters, and no result may sum over the batch."""
    values = {name: value for name, value, _ in arguments}
    grad_names = get_grad_names(values.get("needs_grad_mask", 0))
    if "mean_shift" in values or any(name in POSITION_PARAMETERS for name in grad_names):
        return False
    if (bias := values["bias"]) is not None and bias.ndim == 4 and len(bias) > 1:
        return False
    return all(dim is None or name in _PER_SAMPLE for name, _, dim in arguments)


def _fold_into_batch(name: str, value: Any, dim: int | None, count: int) -> Any:
    if value is None or name not in _PER_SAMPLE:
        return value
    folded = (value.expand(count, *value.shape) if dim is None else value.movedim(dim, 0)).flatten(
        0, 1
    )
    return folded.contiguous() if name == "softmax_stats" else folded


def count_flops(call: AttentionCall, is_backward: bool) -> int:
    """Counts the matmuls. As for SDPA, the backward recomputes scores, and masks save nothing."""
    inputs, options, _ = call
    shape = get_problem_shape(inputs, options)
    triangle_sides = shape.seqlen_q - 1 - shape.span_left, shape.seqlen_k - 1 - shape.span_right
    pair_count = shape.seqlen_q * shape.seqlen_k - sum(
        side * (side + 1) // 2 for side in triangle_sides
    )
    score_term_count = 1 + (inputs.rel_q is not None) + (inputs.rel_k is not None)
    value_term_count = 0 if options.output_mode == "score_stats" else 1 + (inputs.rel_v is not None)
    axis_bias_count = shape.seqlen_q * shape.axis_count * shape.max_axis_length
    score_macs = (pair_count * score_term_count + axis_bias_count) * shape.head_dim_qk
    value_macs = pair_count * value_term_count * shape.head_dim_v
    macs = 3 * score_macs + 2 * value_macs if is_backward else score_macs + value_macs
    return 2 * math.prod(shape[:4]) * macs
