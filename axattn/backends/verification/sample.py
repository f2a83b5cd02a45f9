"""Shrinks a call to a small problem that launches the same compiled kernels.

A compiled kernel depends on the dtypes, the head dimensions and the optional operands; on whether
a sequence fills one tile or a whole number of tiles; and on whether each stride is 1 or a multiple
of 16, and each address a multiple of 16 bytes. The sample preserves all of these, except that a
stride of 2**31 or more becomes a 32-bit one. It normalises the rest, so that calls of many sizes
share one sample and one verdict.
"""

import math
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.problem import (
    DIFFERENTIABLE,
    MAX_SEQLEN,
    RNG_RANGE,
    TABLES,
    AttentionOutputs,
    Options,
    ProblemShape,
    get_operands,
    get_problem_shape,
)

_ALIGNMENT = 16
_MIN_BLOCK_SIZE = 32
_RESULT_NAMES = *AttentionOutputs._fields, *(f"grad_{name}" for name in DIFFERENTIABLE)
_KEY_TENSORS = "k", "v", "key_mask"


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage_offset: int
    dtype: torch.dtype

    def get_storage_size(self) -> int:
        extents = (
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return self.storage_offset + sum(extents) + 1

    def view_storage(self, storage: Tensor) -> Tensor:
        return storage.as_strided(self.shape, self.strides, self.storage_offset)


class SampleProblem(NamedTuple):
    layouts: dict[str, TensorLayout]  # of all tensors of the call except `softmax_stats`
    options: Options


def describe_sample(
    tensors: Mapping[str, Tensor], options: Options, max_block_size: int
) -> SampleProblem:
    """`max_block_size` is the largest block_m or block_n of the kernel config."""
    call_shape = get_problem_shape(get_operands(tensors), options)
    sample_shape = _shrink_problem_shape(call_shape, max(max_block_size, _MIN_BLOCK_SIZE))
    layouts = {}
    for name in sorted(tensors.keys() - {"softmax_stats"}):
        tensor = tensors[name]
        shape = _get_tensor_shape(name.removeprefix("grad_"), tensors, options.axis, sample_shape)
        storage_offset = int(tensor.data_ptr() % _ALIGNMENT != 0)
        layouts[name] = TensorLayout(
            shape, _shrink_strides(tensor, shape), storage_offset, tensor.dtype
        )

    def shrink_span(span: int, seqlen: int) -> int:
        return MAX_SEQLEN if span >= seqlen - 1 else span and sample_shape.seqlen_k // 3

    sample_options = Options(
        options.axis,
        uniform_scale=1.0 if options.output_mode == "score_stats" else call_shape.head_dim_qk**-0.5,
        span_left=shrink_span(options.span_left, call_shape.seqlen_q),
        span_right=shrink_span(options.span_right, call_shape.seqlen_k),
        dropout_threshold=options.dropout_threshold and RNG_RANGE // 4,
        output_mode=options.output_mode,
    )
    return SampleProblem(layouts, sample_options)


def _shrink_problem_shape(call_shape: ProblemShape, block_size: int) -> ProblemShape:
    def has_same_alignment(head_count: int) -> bool:
        """Applies to the strides of the workspaces, which are contiguous."""
        return all(
            math.gcd(head_count * head_dim, _ALIGNMENT)
            == math.gcd(call_shape.head_count * head_dim, _ALIGNMENT)
            for head_dim in (call_shape.head_dim_qk, call_shape.head_dim_v)
        )

    return call_shape._replace(
        batch_size=min(call_shape.batch_size, 2),
        outer_size=min(call_shape.outer_size, 2),
        inner_size=min(call_shape.inner_size, 2),
        head_count=min(
            call_shape.head_count, next(filter(has_same_alignment, range(2, _ALIGNMENT + 1)))
        ),
        seqlen_q=_shrink_seqlen(call_shape.seqlen_q, block_size),
        seqlen_k=_shrink_seqlen(call_shape.seqlen_k, block_size),
        padded_row_length=call_shape.padded_row_length
        and math.gcd(call_shape.padded_row_length, block_size),
    )


def _shrink_seqlen(seqlen: int, block_size: int) -> int:
    """Preserves `seqlen <= b` and `seqlen % b == 0` for each power of two b up to `block_size`."""
    if seqlen > block_size:  # Three iterations reach the steady state of a pipelined loop.
        return min(2 * block_size, max(block_size, 128)) + math.gcd(seqlen, block_size)
    padded_seqlen = max(_ALIGNMENT, 1 << (seqlen - 1).bit_length())
    return (
        seqlen if seqlen in (1, padded_seqlen) else padded_seqlen - math.gcd(seqlen, padded_seqlen)
    )


def _get_tensor_shape(
    name: str, tensors: Mapping[str, Tensor], axis: int, sample_shape: ProblemShape
) -> tuple[int, ...]:
    """A dimension of size 1, which broadcasts, keeps that size."""
    tensor, (batch, outer, inner, head_count, seqlen_q, seqlen_k) = tensors[name], sample_shape[:6]
    padded_row_count = sample_shape.padded_row_length and seqlen_k // sample_shape.padded_row_length
    if name == "decomposed_rel":
        return tuple(tensor.shape)
    if name in ("window_indices", "table_row_offsets", "coordinates"):
        trailing_shapes = {
            "window_indices": (inner, seqlen_k),
            "table_row_offsets": (padded_row_count,),
            "coordinates": (seqlen_k,),
        }
        return len(tensor), *trailing_shapes[name]
    if name == "bias_table" and "table_row_offsets" in tensors:
        return head_count, 4 * seqlen_k + 1

    if name in TABLES:
        row_count = 2 * max(1, 3 * seqlen_k // 4) + 1  # The most distant offsets are clamped.
        shape = [head_count, row_count, *([] if name == "bias_table" else tensor.shape[-1:])]
    elif name in ("scale", "mean_shift"):
        shape = [head_count, *tensor.shape[1:]]
    elif name == "bias":
        shape = [batch, head_count, seqlen_q, seqlen_k]
    elif name == "dropout_seeds":
        shape = [batch, outer, inner, head_count]
    else:
        grid = [outer, inner][6 - tensors["q"].ndim :]
        seqlen = seqlen_k if name in _KEY_TENSORS else seqlen_q
        grid.insert(
            axis, _get_token_count(inner, seqlen) if "window_indices" in tensors else seqlen
        )
        shape = [batch, *grid, *([] if name.endswith("mask") else [head_count, tensor.shape[-1]])]
    aligned_shape = shape[len(shape) - tensor.ndim :]
    return tuple(
        1 if size == 1 else new for size, new in zip(tensor.shape, aligned_shape, strict=True)
    )


def _get_token_count(window_count: int, seqlen: int) -> int:
    """An eighth of the positions are padding."""
    return window_count * seqlen - window_count * seqlen // 8


def _shrink_strides(tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Preserves the order of the strides, those of 0 and 1, and the others' alignment."""
    strides, extent = [0] * tensor.ndim, 1
    for dim in sorted(range(tensor.ndim), key=tensor.stride):
        stride = tensor.stride(dim) * (tensor.shape[dim] > 1)
        if stride > 1:
            alignment = math.gcd(stride, _ALIGNMENT)
            stride = max(2, extent)
            while math.gcd(stride, _ALIGNMENT) != alignment:
                stride += 1
        strides[dim] = stride
        extent += stride * (shape[dim] - 1)
    return tuple(strides)


def generate_storages(sample: SampleProblem) -> dict[str, Tensor]:
    """Returns a flat CPU tensor for each layout: seeded values for inputs, NaN for outputs."""
    return {name: _generate_storage(name, sample) for name in sample.layouts}


def _generate_storage(name: str, sample: SampleProblem) -> Tensor:
    layout = sample.layouts[name]
    size, dtype = layout.get_storage_size(), layout.dtype
    # The score statistics require equal query and key masks.
    seed = zlib.crc32(b"mask" if name.endswith("mask") else name.encode())
    generator = torch.Generator().manual_seed(seed)
    if name in _RESULT_NAMES:
        return torch.full((size,), math.nan, dtype=dtype)
    if name.endswith("mask"):
        return (torch.rand(size, generator=generator) < 0.8).to(dtype)
    if name == "dropout_seeds":
        return torch.randint(2**31 - 1, (size,), generator=generator, dtype=dtype)
    if not dtype.is_floating_point:
        storage = torch.zeros(size, dtype=dtype)
        layout.view_storage(storage).copy_(_generate_indices(name, sample, generator))
        return storage
    values = torch.randn(size, generator=generator, dtype=torch.float64)
    if name in ("scale", "rel_q", "rel_k", "decomposed_rel"):  # Each score term has unit variance.
        values *= sample.layouts["q"].shape[-1] ** -0.5
    return values.to(dtype)


def _generate_indices(name: str, sample: SampleProblem, generator: torch.Generator) -> Tensor:
    shape = sample.layouts[name].shape
    if name == "coordinates":
        axis_length = sample.layouts["decomposed_rel"].shape[1] // 2 + 1
        return torch.randint(axis_length, shape, generator=generator)
    if name == "table_row_offsets":
        table_radius = sample.layouts["bias_table"].shape[1] // 2
        return torch.arange(shape[1]) * (table_radius // shape[1])
    _, window_count, seqlen = shape
    token_indices = torch.randperm(window_count * seqlen, generator=generator).view(shape[1:])
    token_indices[token_indices >= sample.layouts["q"].shape[1]] = -1
    region_ids = torch.zeros_like(token_indices)
    region_ids[-1, seqlen // 2 :] = (
        1  # The kernels require a nonzero region to include the last position.
    )
    return torch.stack([token_indices, region_ids])
