"""The launches for `decomposed_rel`, before and after the attention kernels."""

from torch import Tensor

from ..arguments import OperandRefs, TensorRef
from ..common.axis_bias import CHUNK_ROW_COUNT
from ..kernels.axis_bias_bwd_dq import axis_bias_bwd_dq_kernel
from ..kernels.axis_bias_bwd_tables import axis_bias_bwd_tables_kernel
from ..kernels.compute_axis_bias import compute_axis_bias_kernel
from ..occupancy import cdiv
from ..tile_table import TileConfig
from .context import LaunchContext
from .reductions import sum_into


def launch_compute_axis_bias(context: LaunchContext, tile: TileConfig) -> None:
    """Adds `axis_bias` and `key_one_hot` to `context.inputs`; see common/axis_bias.py."""
    builder, dim = context.builder, context.axis_bias_dim
    token_shape = context.problem.inputs.q.shape[:-1]
    axis_bias = builder.allocate((*token_shape, dim.size), context.dtype, zero_fill=True)
    key_one_hot = builder.allocate(
        (context.shape.seqlen_k, context.axis_bias_block_count * dim.block_d), context.dtype
    )
    context.inputs = context.inputs._replace(
        axis_bias=context.make_ref("q", axis_bias), key_one_hot=TensorRef(key_one_hot)
    )
    context.launch(
        compute_axis_bias_kernel, tile=tile, grid_size=context.get_total_q_block_count(tile)
    )


def launch_axis_bias_backward(
    context: LaunchContext, tile: TileConfig, grads: OperandRefs, grad_tables: Tensor | None
) -> None:
    """Propagates `grads.axis_bias` to `grads.q` and, unless it is None, to `grad_tables`."""
    shape, block_count = context.shape, context.get_total_q_block_count(tile)
    grads = OperandRefs(q=grads.q, axis_bias=grads.axis_bias)
    context.launch(
        axis_bias_bwd_dq_kernel,
        tile=tile,
        grid_size=block_count * context.d_block_count,
        grads=grads,
    )
    if grad_tables is None:
        return
    chunk_count = shape.axis_count * cdiv(2 * shape.max_axis_length - 1, CHUNK_ROW_COUNT.value)
    split_count = min(block_count, cdiv(4 * context.get_resident_program_count(tile), chunk_count))
    partials = context.allocate_workspace(split_count, *grad_tables.shape)
    context.launch(
        axis_bias_bwd_tables_kernel,
        tile=tile,
        grid_size=split_count * chunk_count * context.d_block_count,
        grads=grads._replace(decomposed_rel=context.make_ref("decomposed_rel", partials)),
    )
    context.builder.run(sum_into, grad_tables, partials, (0,))
