"""Describes a call to the C++ and CUDA extensions as sizes and strides; see csrc/binding.h."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from .._core.launch_plan import PlanBuilder
from .._core.problem import (
    POSITION_PARAMETERS,
    TABLES,
    Options,
    OutputMode,
    ProblemShape,
    get_accumulator_dtype,
    get_operands,
    get_problem_shape,
    get_sequence_strides,
    get_table_radius,
)

DTYPE_CODES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}


class ProblemDescriptor(NamedTuple):
    dtype: int
    shape: ProblemShape
    table_radii: Sequence[int]
    scale: float
    strides: dict[str, Sequence[int]]  # by tensor name, in the order in which a launch takes them
    output_mode: int
    dropout_threshold: int


def build_descriptor(
    builder: PlanBuilder, options: Options
) -> tuple[ProblemDescriptor, list[Tensor]]:
    """Also returns the launch's tensors, with the position parameters in the accumulator dtype."""
    inputs, tensors = get_operands(builder.tensors), dict(builder.tensors)
    acc_dtype = get_accumulator_dtype(inputs.q.dtype)
    for name in POSITION_PARAMETERS:
        if name in tensors and tensors[name].dtype != acc_dtype:
            tensors[name] = builder.run(Tensor.to, tensors[name], acc_dtype)
    descriptor = ProblemDescriptor(
        dtype=DTYPE_CODES[inputs.q.dtype],
        shape=get_problem_shape(inputs, options),
        table_radii=[get_table_radius(name, tensors.get(name)) for name in TABLES],
        scale=options.uniform_scale,
        strides={name: get_sequence_strides(name, t, options.axis) for name, t in tensors.items()},
        output_mode=get_args(OutputMode).index(options.output_mode),
        dropout_threshold=options.dropout_threshold,
    )
    return descriptor, list(tensors.values())


def get_workspace_allocator(device: torch.device) -> Callable[[int], Tensor]:
    """Returns a function that allocates a number of bytes on `device`."""
    return torch.empty(0, dtype=torch.uint8, device=device).new_empty
