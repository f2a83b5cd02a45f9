"""Describes the per-token tensors that the kernels receive, for the first-use check's sample."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..._core.problem import MASKS, Options
from ..config import LaunchConfig
from .backward import get_token_grad_names
from .operands import get_mask_dtype


def describe_kernel_tensors(
    tensors: Mapping[str, Tensor], options: Options, config: LaunchConfig
) -> dict[str, Tensor]:
    """Returns `tensors` with a meta tensor for each per-token buffer that the plan allocates."""
    described, mask_dtype = dict(tensors), get_mask_dtype(tensors["q"].dtype)
    for name in config.staged_tensors:
        described[name] = tensors[name].new_empty(tensors[name].shape, device="meta")
    for name in MASKS:
        if name in tensors and tensors[name].dtype != mask_dtype:
            described[name] = torch.empty_like(tensors[name], dtype=mask_dtype, device="meta")
    if "grad_out" in tensors:
        for name in get_token_grad_names(options):
            described.setdefault(f"grad_{name}", torch.empty_like(described[name], device="meta"))
    return described
