"""The description of a call that config.py and the plans share."""

import math
from collections.abc import Mapping

from torch import Tensor

from .._core.problem import DIFFERENTIABLE, Options, get_operands, get_problem_shape


class Problem:
    """A forward or backward call. Only the shapes, strides and dtypes of `tensors` are read."""

    def __init__(self, tensors: Mapping[str, Tensor], options: Options) -> None:
        self.tensors, self.options = tensors, options
        self.inputs = inputs = get_operands(tensors)
        self.shape = shape = get_problem_shape(inputs, options)
        self.sequence_count = math.prod(
            (shape.batch_size, shape.outer_size, shape.inner_size, shape.head_count)
        )
        self.max_head_dim = max(shape.head_dim_qk, shape.head_dim_v)
        self.is_backward = "grad_out" in tensors
        self.is_score_stats = options.output_mode == "score_stats"
        self.has_relative = any(t is not None for t in (inputs.rel_q, inputs.rel_k, inputs.rel_v))
        self.has_bias_or_table = inputs.bias is not None or inputs.bias_table is not None
        # The gradients that the caller needs, by the name of their operand:
        self.gradients = {
            name: tensors[f"grad_{name}"] for name in DIFFERENTIABLE if f"grad_{name}" in tensors
        }

    def get_bias_grad_shape(self) -> tuple[int, ...]:
        """Returns (batch, heads, queries, keys), with 1 where the bias broadcasts."""
        return (1, 1, 1, 1, *self.gradients["bias"].shape)[-4:]


def is_uncoalesced(tensor: Tensor, axis: int) -> bool:
    """Returns whether `tensor` is channels-first, and `axis` is not its innermost grid axis.

    Neither the next position nor the next channel is then adjacent, so each 16-bit element costs a
    memory sector of 32 bytes.
    """
    grid = tensor.shape[1:-2]
    dense_strides = tuple(math.prod(grid[start:]) for start in range(1, len(grid) + 1))
    return tensor.stride()[1:-2] == dense_strides and dense_strides[axis] > 1
