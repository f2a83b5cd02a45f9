"""The reference behind the kernels' interface, for a call whose kernels all fail their check."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._core.launch_plan import PlanBuilder
from .._core.problem import DIFFERENTIABLE, Options, get_operands
from . import reference
from .isolation import run_isolated


def compute_reference(tensors: Mapping[str, Tensor], options: Options) -> dict[str, Tensor]:
    """Returns the outputs, and the gradient of each operand that has one in `tensors`, by name."""
    leaves = {
        # Only a copy of an inference tensor can require a gradient.
        name: tensors[name].clone().requires_grad_()
        for name in DIFFERENTIABLE
        if f"grad_{name}" in tensors
    }
    all_outputs = reference.compute_attention(get_operands({**tensors, **leaves}), options)
    outputs = {name: t for name, t in all_outputs._asdict().items() if t is not None}
    results = {name: t.detach() for name, t in outputs.items()}
    if leaves:
        output_grads = [tensors[f"grad_{name}"] for name in outputs]
        gradients = torch.autograd.grad(
            list(outputs.values()), list(leaves.values()), output_grads, materialize_grads=True
        )
        results |= {f"grad_{name}": t for name, t in zip(leaves, gradients, strict=True)}
    return results


def plan_forward(builder: PlanBuilder, options: Options, config: None) -> None:
    names = tuple(builder.tensors)

    def write_results(*values: Tensor) -> None:
        tensors = dict(zip(names, values, strict=True))
        for name, result in run_isolated(
            values[0].device, compute_reference, tensors, options
        ).items():
            if "grad_out" not in tensors or name.startswith("grad_"):
                tensors[name].copy_(result)

    builder.run(write_results, *builder.tensors.values())


plan_backward = plan_forward
