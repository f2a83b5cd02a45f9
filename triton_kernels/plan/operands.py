"""Converts the tables, masks and bias to the layouts and dtypes that the kernels require."""

import math

import torch
from torch import Tensor

from ..._core.launch_plan import PlanBuilder
from ..._core.problem import MASKS, TABLES, Operands, get_sequence_strides
from ..arguments import TensorRef
from ..occupancy import cdiv
from ..tile_table import MAX_BLOCK_N


def get_mask_dtype(dtype: torch.dtype) -> torch.dtype:
    """The compiler aborts if a loaded byte feeds a float64 matmul, so such calls widen masks."""
    return torch.int64 if dtype == torch.float64 else torch.bool


def prepare_operands(builder: PlanBuilder, inputs: Operands) -> Operands:
    """Returns `inputs` with contiguous tables, and with masks of `get_mask_dtype`."""
    converted, mask_dtype = {}, get_mask_dtype(inputs.q.dtype)
    for name, tensor in inputs._asdict().items():
        if tensor is None:
            continue
        if name in TABLES and not tensor.is_contiguous():
            converted[name] = builder.run(Tensor.contiguous, tensor)
        if name in MASKS and tensor.dtype != mask_dtype:
            converted[name] = builder.run(Tensor.to, tensor, mask_dtype)
    return inputs._replace(**converted)


def get_aligned_bias(builder: PlanBuilder, bias: Tensor, seqlen_k: int) -> TensorRef:
    """Returns the bias with rows that load 8 elements at a time, and copies it if necessary."""
    ref = _make_bias_ref(bias)
    if ref.stride_d == 1 and math.gcd(8, seqlen_k, *ref[1:-1]) == 8:
        return ref
    strides = ref.stride_batch, ref.stride_head, ref.stride_position, ref.stride_d
    distinct_elements = tuple(slice(None if stride else 1) for stride in strides)
    # If the bias broadcasts over the keys, all key blocks read the same columns.
    column_count = seqlen_k if ref.stride_d else MAX_BLOCK_N
    padded_bias = builder.run(_pad_rows, bias, distinct_elements, column_count)
    return _make_bias_ref(padded_bias)._replace(stride_d=min(ref.stride_d, 1))


def _make_bias_ref(bias: Tensor) -> TensorRef:
    return TensorRef(bias, *get_sequence_strides("bias", bias, axis=0))


def _pad_rows(bias: Tensor, distinct_elements: tuple[slice, ...], column_count: int) -> Tensor:
    bias = bias[(None,) * (4 - bias.ndim)][distinct_elements]
    # With strides that are multiples of 16, Triton compiles one kernel for all lengths.
    padded_bias = bias.new_empty(*bias.shape[:-1], cdiv(column_count, 16) * 16)
    padded_bias[..., :column_count] = bias  # The scores of the padding are masked.
    return padded_bias
