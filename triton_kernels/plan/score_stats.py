"""The launches of the output mode "score_stats"."""

from collections.abc import Mapping

from torch import Tensor

from ..arguments import OperandRefs
from ..kernels.score_stats_bwd_dqdk import score_stats_bwd_dqdk_kernel
from ..kernels.score_stats_bwd_tables import score_stats_bwd_tables_kernel
from ..kernels.score_stats_fwd import score_stats_fwd_kernel
from ..occupancy import cdiv
from ..tile_table import TileConfig
from .context import LaunchContext
from .reductions import reduce_table_grads, sum_into

_TABLES = "rel_q", "rel_k"


def launch_score_stats_fwd(context: LaunchContext, tile: TileConfig) -> None:
    out, head_count = context.builder.tensors["out"], context.shape.head_count
    partials = context.allocate_workspace(
        context.problem.sequence_count // head_count,
        head_count,
        context.get_q_block_count(tile),
        out.shape[-1],
    )
    context.launch(
        score_stats_fwd_kernel,
        tile=tile,
        grid_size=context.get_total_q_block_count(tile),
        partials_ptr=partials,
    )
    context.builder.run(sum_into, out, partials, (0, 2))


def launch_score_stats_backward(context: LaunchContext, gradients: Mapping[str, Tensor]) -> None:
    shape, tiles, grad_out = context.shape, context.config.tiles, context.get_ref("grad_out")
    assert tiles.bwd_dq and tiles.bwd_dkdv
    block_count = context.get_total_q_block_count(tiles.bwd_dq)
    context.launch(
        score_stats_bwd_dqdk_kernel,
        tile=tiles.bwd_dq,
        grid_size=block_count * context.d_block_count,
        grad_out=grad_out,
        grads=OperandRefs(**{name: context.make_ref(name, gradients[name]) for name in "qk"}),
    )
    if not gradients.keys() & _TABLES:
        return

    # The kernel computes both gradients, even if the caller needs only one.
    table_grads = {
        name: gradients[name]
        if name in gradients
        else context.allocate_workspace(*context.builder.tensors[name].shape)
        for name in _TABLES
    }
    tile, offset_count = tiles.bwd_dkdv, shape.span_left + shape.span_right + 1
    programs_per_split = shape.head_count * cdiv(offset_count, tile.block_n)
    split_count = min(
        block_count // shape.head_count,
        cdiv(2 * context.get_resident_program_count(tile), programs_per_split),
    )
    workspace = context.allocate_workspace(
        split_count * shape.head_count, 2 * shape.head_dim_qk, offset_count
    )
    context.launch(
        score_stats_bwd_tables_kernel,
        tile=tile,
        grid_size=split_count * programs_per_split * context.d_block_count,
        grad_out=grad_out,
        workspace_ptr=workspace,
    )
    channel_counts = dict.fromkeys(_TABLES, shape.head_dim_qk)
    reduce_table_grads(
        context, workspace, table_grads, channel_counts, zero_offset_column=shape.span_left
    )
