"""The launches of a backward pass: bwd_fused, or bwd_dq and bwd_dkdv; then bwd_dbias if needed."""

from torch import Tensor

from ..._core.launch_plan import PlanBuilder
from ..._core.problem import TABLES, Options
from ..arguments import BackwardRefs, OperandRefs, TensorRef, encode_unspecialized
from ..config import LaunchConfig
from ..kernels.bwd_dbias import attention_bwd_dbias_kernel
from ..kernels.bwd_dkdv import attention_bwd_dkdv_kernel
from ..kernels.bwd_dq import attention_bwd_dq_kernel
from ..kernels.bwd_fused import attention_bwd_fused_kernel
from ..occupancy import cdiv, get_split_count
from ..tile_table import TileConfig
from .axis_bias import launch_axis_bias_backward, launch_compute_axis_bias
from .context import LaunchContext, get_alignment
from .partial_grads import PartialGrads
from .reductions import sum_into
from .schedule import build_schedule, get_workspace_count
from .score_stats import launch_score_stats_backward
from .staging import stage_tensors


def get_token_grad_names(options: Options) -> tuple[str, ...]:
    """Returns the operands whose gradients the kernels write even if the caller needs none."""
    return ("q", "k") if options.output_mode == "score_stats" else ("q", "k", "v")


def plan_backward(builder: PlanBuilder, options: Options, config: LaunchConfig) -> None:
    """Writes each `grad_<operand>` in `builder.tensors`."""
    with stage_tensors(builder, config, options.axis, output_names=("grad_q", "grad_k", "grad_v")):
        context, tiles = LaunchContext(builder, options, config), config.tiles
        if tiles.axis_bias:
            launch_compute_axis_bias(context, tiles.axis_bias)
        gradients = dict(context.problem.gradients)
        for name in get_token_grad_names(options):
            if name not in gradients:
                gradients[name] = builder.allocate_like(builder.tensors[name])
            grad_ref = context.make_ref(name, gradients[name])
            context.alignment = get_alignment([grad_ref], context.alignment)
        if context.problem.is_score_stats:
            launch_score_stats_backward(context, gradients)
            return

        saved = _get_backward_refs(context)
        if tiles.bwd_fused:
            _launch_bwd_fused(context, tiles.bwd_fused, saved, gradients)
        if tiles.bwd_dq:
            _launch_bwd_dq(context, tiles.bwd_dq, saved, gradients)
        if tiles.bwd_dkdv:
            _launch_bwd_dkdv(context, tiles.bwd_dkdv, saved, gradients)
        if tiles.bwd_dbias:
            _launch_bwd_dbias(context, tiles.bwd_dbias, saved, gradients["bias"])


def _get_backward_refs(context: LaunchContext) -> BackwardRefs:
    """Also allocates `row_stats`, if the first kernel has several key blocks."""
    first_tile, row_stats = context.config.tiles.bwd_fused or context.config.tiles.bwd_dq, None
    if first_tile and context.get_kv_block_count(first_tile) > 1:
        row_count = context.problem.sequence_count * context.shape.seqlen_q
        row_stats = context.allocate_workspace(row_count, context.get_row_stat_count())
    return BackwardRefs(
        out=context.get_ref("out"),
        grad_out=context.get_ref("grad_out"),
        out_rel=context.get_ref("out_rel"),
        grad_out_rel=context.get_ref("grad_out_rel"),
        grad_lse=context.get_ref("grad_lse"),
        softmax_stats_ptr=context.builder.tensors["softmax_stats"],
        row_stats_ptr=row_stats,
    )


def _get_q_split_count(context: LaunchContext, tile: TileConfig, kv_split_count: int) -> int:
    if not context.config.split_queries:
        return 1
    program_count = context.problem.sequence_count * kv_split_count
    max_split_count = max(2, context.get_resident_program_count(tile) // program_count)
    return get_split_count(context.get_q_block_count(tile), max_split_count)


def _launch_bwd_fused(
    context: LaunchContext, tile: TileConfig, saved: BackwardRefs, gradients: dict[str, Tensor]
) -> None:
    if context.config.tiles.bwd_dbias:
        gradients = {name: grad for name, grad in gradients.items() if name != "bias"}
    schedule = build_schedule(
        context,
        tile,
        batch_group_count=context.problem.get_bias_grad_shape()[0] if "bias" in gradients else 1,
        head_group_count=context.shape.head_count,
        q_split_count=_get_q_split_count(context, tile, kv_split_count=1),
    )
    grid_size = get_workspace_count(schedule) * context.d_block_count
    partial_grads = PartialGrads(context, tile, schedule, gradients)
    dq_accum = None
    if context.get_kv_block_count(tile) > 1:
        row_count = cdiv(context.get_q_block_count(tile), schedule.q_split_count) * tile.block_m
        dq_accum = context.allocate_workspace(grid_size, row_count, context.qk_dim.block_d)
    context.launch(
        attention_bwd_fused_kernel,
        tile=tile,
        grid_size=grid_size,
        alignment=partial_grads.alignment,
        saved=saved,
        grads=partial_grads.refs,
        dq_accum_ptr=dq_accum,
        encoded_schedule=encode_unspecialized(schedule),
        uniform_scale=context.options.uniform_scale,
        BIAS_BROADCASTS=partial_grads.bias_broadcasts,
    )
    partial_grads.reduce()


def _launch_bwd_dq(
    context: LaunchContext, tile: TileConfig, saved: BackwardRefs, gradients: dict[str, Tensor]
) -> None:
    sequence_count, head_count = context.problem.sequence_count, context.shape.head_count
    programs_per_sequence = (
        context.get_q_block_count(tile) * context.axis_bias_block_count * context.d_block_count
    )
    grads = OperandRefs(q=context.make_ref("q", gradients["q"]))
    if "scale" in gradients:
        partial_dscale = context.allocate_workspace(
            sequence_count // head_count, head_count, programs_per_sequence
        )
        grads = grads._replace(scale=TensorRef(partial_dscale))
    if axis_bias_tile := context.config.tiles.axis_bias:
        grad_axis_bias = context.builder.allocate_like(context.inputs.axis_bias.ptr)
        grads = grads._replace(axis_bias=context.make_ref("q", grad_axis_bias))
    context.launch(
        attention_bwd_dq_kernel,
        tile=tile,
        grid_size=sequence_count * programs_per_sequence,
        saved=saved,
        grads=grads,
        uniform_scale=context.options.uniform_scale,
    )
    if "scale" in gradients:
        context.builder.run(sum_into, gradients["scale"], partial_dscale, (0, 2))
    if axis_bias_tile:
        launch_axis_bias_backward(context, axis_bias_tile, grads, gradients.get("decomposed_rel"))


def _launch_bwd_dkdv(
    context: LaunchContext, tile: TileConfig, saved: BackwardRefs, gradients: dict[str, Tensor]
) -> None:
    gradients = {name: grad for name, grad in gradients.items() if name in ("k", "v", *TABLES)}
    has_table_grads = bool(gradients.keys() & TABLES)
    kv_split_count = context.get_kv_block_count(tile)
    if has_table_grads:  # Each program needs a workspace, so there are only enough to fill the GPU.
        max_split_count = context.get_resident_program_count(tile) // context.problem.sequence_count
        kv_split_count = get_split_count(kv_split_count, max_split_count)
    schedule = build_schedule(
        context,
        tile,
        head_group_count=context.shape.head_count,
        kv_split_count=kv_split_count,
        q_split_count=_get_q_split_count(context, tile, kv_split_count),
        is_persistent=has_table_grads,
    )
    partial_grads = PartialGrads(context, tile, schedule, gradients)
    context.launch(
        attention_bwd_dkdv_kernel,
        tile=tile,
        grid_size=get_workspace_count(schedule) * context.d_block_count,
        alignment=partial_grads.alignment,
        saved=saved,
        grads=partial_grads.refs,
        encoded_schedule=encode_unspecialized(schedule),
        uniform_scale=context.options.uniform_scale,
    )
    partial_grads.reduce()


def _launch_bwd_dbias(
    context: LaunchContext, tile: TileConfig, saved: BackwardRefs, grad_bias: Tensor
) -> None:
    bias_batch_size, bias_head_count, _, _ = context.problem.get_bias_grad_shape()
    schedule = build_schedule(
        context,
        tile,
        batch_group_count=bias_batch_size,
        head_group_count=bias_head_count,
        kv_split_count=context.get_kv_block_count(tile),
        q_split_count=context.get_q_block_count(tile),
    )
    partial_grads = PartialGrads(context, tile, schedule, {"bias": grad_bias})
    context.launch(
        attention_bwd_dbias_kernel,
        tile=tile,
        grid_size=get_workspace_count(schedule) * context.d_block_count,
        saved=saved,
        partial_dbias=partial_grads.refs.bias,
        encoded_schedule=encode_unspecialized(schedule),
        uniform_scale=context.options.uniform_scale,
        BIAS_BROADCASTS=partial_grads.bias_broadcasts,
    )
    partial_grads.reduce()
