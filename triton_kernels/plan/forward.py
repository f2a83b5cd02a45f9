"""The launches of a forward pass."""

from ..._core.launch_plan import PlanBuilder
from ..._core.problem import AttentionOutputs, Options
from ..config import LaunchConfig
from ..kernels.fwd import attention_fwd_kernel
from ..tile_table import TileConfig
from .axis_bias import launch_compute_axis_bias
from .context import LaunchContext
from .score_stats import launch_score_stats_fwd
from .staging import stage_tensors


def plan_forward(builder: PlanBuilder, options: Options, config: LaunchConfig) -> None:
    """Writes `out`, `softmax_stats` and, depending on the output mode, `out_rel` or `lse`."""
    assert config.tiles.fwd
    with stage_tensors(builder, config, options.axis, output_names=AttentionOutputs._fields):
        context = LaunchContext(builder, options, config)
        if config.tiles.axis_bias:
            launch_compute_axis_bias(context, config.tiles.axis_bias)
        if context.problem.is_score_stats:
            launch_score_stats_fwd(context, config.tiles.fwd)
        else:
            _launch_fwd(context, config.tiles.fwd)


def _launch_fwd(context: LaunchContext, tile: TileConfig) -> None:
    context.launch(
        attention_fwd_kernel,
        tile=tile,
        grid_size=context.get_total_q_block_count(tile) * context.d_block_count,
        out=context.get_ref("out"),
        out_rel=context.get_ref("out_rel"),
        lse=context.get_ref("lse"),
        softmax_stats_ptr=context.builder.tensors["softmax_stats"],
        uniform_scale=context.options.uniform_scale,
    )
