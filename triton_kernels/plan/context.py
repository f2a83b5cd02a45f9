"""The kernel arguments and compile-time constants that all launches of one call share."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.launch_plan import PlanBuilder
from ..._core.problem import (
    TABLES,
    Options,
    get_accumulator_dtype,
    get_sequence_strides,
    get_table_radius,
)
from ..arguments import (
    HeadDim,
    KernelConfig,
    KernelShape,
    OperandRefs,
    TensorRef,
    encode_unspecialized,
    wrap_constexpr,
)
from ..config import LaunchConfig
from ..launch import KernelLaunch, add_launch
from ..occupancy import cdiv, get_resident_program_count
from ..problem import Problem
from ..tile_table import TileConfig
from .operands import get_aligned_bias, prepare_operands

_TRITON_DTYPES = {
    torch.float16: tl.float16,
    # The interpreter has no bfloat16 arithmetic.
    torch.bfloat16: tl.float32 if triton.knobs.runtime.interpret else tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}
_MAX_GRID_SIZE = 2**30 - 1


class LaunchContext:
    """Builds the launches of one forward or backward call.

    Attributes:
        inputs: The operands as the kernels receive them.
        alignment: The `KernelConfig.alignment` of all tensors that are accessed as tiles.
    """

    def __init__(self, builder: PlanBuilder, options: Options, config: LaunchConfig) -> None:
        self.builder, self.options, self.config = builder, options, config
        self.problem = problem = Problem(builder.tensors, options)
        self.shape = shape = problem.shape
        self.dtype = problem.inputs.q.dtype
        self.d_block_count = cdiv(problem.max_head_dim, config.tile_table_entry.block_d)
        self.qk_dim = _get_head_dim(shape.head_dim_qk, self.d_block_count)
        self.v_dim = _get_head_dim(shape.head_dim_v, self.d_block_count)
        self.encoded_shape = encode_unspecialized(_get_kernel_shape(problem))

        # A tile of axis_bias has at most 256 bytes per row.
        column_count = cdiv(shape.axis_count * shape.max_axis_length, 16) * 16
        min_block_count = cdiv(column_count, 256 // self.dtype.itemsize) or 1
        self.axis_bias_dim = _get_head_dim(column_count, min_block_count)
        self.axis_bias_block_count = cdiv(column_count, self.axis_bias_dim.block_d) or 1

        operands = prepare_operands(builder, problem.inputs)
        refs = {name: self.make_ref(name, tensor) for name, tensor in operands._asdict().items()}
        if operands.bias is not None:
            refs["bias"] = get_aligned_bias(builder, operands.bias, shape.seqlen_k)
        self.inputs = OperandRefs(**refs)

        tiled_names = ["q", "k", "v"]
        if not problem.is_score_stats:
            tiled_names += ["out", "out_rel", "grad_out", "grad_out_rel"]
        self.alignment = get_alignment(filter(None, map(self.get_ref, tiled_names)))

    def make_ref(self, name: str, tensor: Tensor | None) -> Any:
        """Returns the `TensorRef` of a tensor that is laid out like `name`; None for None."""
        if tensor is None:
            return None
        return TensorRef(tensor, *get_sequence_strides(name, tensor, self.options.axis))

    def get_ref(self, name: str) -> Any:
        """Returns the `TensorRef` of one of the call's tensors, or None if it is absent."""
        return self.make_ref(name, self.builder.tensors.get(name))

    def allocate_workspace(self, *shape: int, zero_fill: bool = False) -> Tensor:
        """Returns a buffer in the accumulator dtype."""
        return self.builder.allocate(shape, get_accumulator_dtype(self.dtype), zero_fill=zero_fill)

    def get_q_block_count(self, tile: TileConfig) -> int:
        return cdiv(self.shape.seqlen_q, tile.block_m)

    def get_kv_block_count(self, tile: TileConfig) -> int:
        return cdiv(self.shape.seqlen_k, tile.block_n)

    def get_total_q_block_count(self, tile: TileConfig) -> int:
        """Returns the number of query blocks in all sequences."""
        return self.problem.sequence_count * self.get_q_block_count(tile)

    def get_resident_program_count(self, tile: TileConfig) -> int:
        sm_count = self.config.device_properties.sm_count
        return get_resident_program_count(tile, sm_count, self.d_block_count)

    def get_row_stat_count(self) -> int:
        """Only small scores in 16 bits allow row_max to absorb the logarithm of the row sum."""
        return 4 if self._has_position_terms() or self.dtype.itemsize > 2 else 2

    def launch(
        self,
        kernel: Any,
        *,
        tile: TileConfig,
        grid_size: int,
        alignment: int | None = None,
        **arguments: Any,
    ) -> None:
        """Launches a kernel that also takes `inputs`, `encoded_shape` and `CONFIG`."""
        programs_per_block = self.d_block_count * self.axis_bias_block_count
        if self.get_total_q_block_count(tile) * programs_per_block > _MAX_GRID_SIZE:
            raise ValueError(
                f"q has {self.problem.sequence_count} sequences, which need more than "
                f"{_MAX_GRID_SIZE} programs in one launch; split the batch"
            )
        kernel_config = self._build_kernel_config(tile, alignment or self.alignment)
        arguments |= {
            "inputs": self.inputs,
            "encoded_shape": self.encoded_shape,
            "CONFIG": wrap_constexpr(kernel_config),
        }
        compiler_options = {
            "num_warps": tile.num_warps,
            "num_stages": tile.num_stages,
            "sanitize_overflow": False,  # Its checks are dead code, but slow the compiler.
        }
        if tile.max_registers:
            compiler_options["maxnreg"] = tile.max_registers
        launch = KernelLaunch(kernel, grid_size, arguments, compiler_options, tile)
        add_launch(self.builder, launch, self.config.launch_function)

    def _build_kernel_config(self, tile: TileConfig, alignment: int) -> KernelConfig:
        shape = self.shape
        is_single_kv_block = self.get_kv_block_count(tile) == 1
        return KernelConfig(
            block_m=tile.block_m,
            block_n=tile.block_n,
            is_single_tile=is_single_kv_block and self.get_q_block_count(tile) == 1,
            is_single_kv_block=is_single_kv_block,
            is_even_mn=shape.seqlen_q % tile.block_m == shape.seqlen_k % tile.block_n == 0,
            is_local=shape.span_left < shape.seqlen_q - 1 or shape.span_right < shape.seqlen_k - 1,
            qk_dim=self.qk_dim,
            v_dim=self.v_dim,
            d_block_count=self.d_block_count,
            alignment=alignment,
            input_dtype=_TRITON_DTYPES[self.dtype],
            acc_dtype=_TRITON_DTYPES[get_accumulator_dtype(self.dtype)],
            dot_precision=self._get_dot_precision(),
            output_mode=self.options.output_mode,
            prescale_log2e=not self._has_position_terms(),
            row_stat_count=self.get_row_stat_count(),
            axis_count=shape.axis_count,
            axis_bias_dim=self.axis_bias_dim,
            axis_bias_block_count=self.axis_bias_block_count,
            disable_licm=tile.disable_licm,
            transpose_scores=tile.transpose_scores,
        )

    def _has_position_terms(self) -> bool:
        has_decomposed_rel = self.problem.inputs.decomposed_rel is not None
        return self.problem.has_relative or self.problem.has_bias_or_table or has_decomposed_rel

    def _get_dot_precision(self) -> str:
        if self.dtype != torch.float32 or self.config.device_properties.is_hip:
            return "ieee"
        return "tf32" if self.config.use_tf32 else "tf32x3"


def get_alignment(refs: Iterable[TensorRef], max_alignment: int = 8) -> int:
    """Returns the largest divisor of `max_alignment` that divides all strides but `stride_d`."""
    return math.gcd(max_alignment, *(stride for ref in refs for stride in ref[1:-1]))


def _get_head_dim(size: int, block_count: int) -> HeadDim:
    return HeadDim(size=size, block_d=max(16, 1 << (cdiv(size, block_count) - 1).bit_length()))


def _get_kernel_shape(problem: Problem) -> KernelShape:
    shape, options = problem.shape, problem.options
    return KernelShape(
        batch_size=shape.batch_size,
        outer_size=shape.outer_size,
        inner_size=shape.inner_size,
        head_count=shape.head_count,
        seqlen_q=shape.seqlen_q,
        seqlen_k=shape.seqlen_k,
        span_left=options.span_left,  # not clamped, so that it also covers a block's padding
        span_right=options.span_right,
        padded_row_length=shape.padded_row_length,
        max_axis_length=shape.max_axis_length,
        dropout_threshold=options.dropout_threshold,
        **{
            f"{name}_radius": get_table_radius(name, getattr(problem.inputs, name))
            for name in TABLES
        },
    )
