"""Builds the `TileSchedule` of a persistent backward kernel; see common/tile_schedule.py."""

from ..._core.problem import TABLES, get_table_radius
from ..arguments import TileSchedule
from ..occupancy import cdiv, get_sequence_split_count
from ..tile_table import TileConfig
from .context import LaunchContext


def build_schedule(
    context: LaunchContext,
    tile: TileConfig,
    *,
    head_group_count: int,
    batch_group_count: int = 1,
    kv_split_count: int = 1,
    q_split_count: int = 1,
    is_persistent: bool = True,
) -> TileSchedule:
    """Divides the sequences among programs. Without `is_persistent`, each takes one sequence."""
    problem, shape, block_n = context.problem, context.shape, tile.block_n
    sequence_split_count = problem.sequence_count // (batch_group_count * head_group_count)
    if is_persistent:
        # Each program has its own workspace for these gradients, so there are fewer programs.
        wave_count = 1 if problem.gradients.keys() & {"bias", *TABLES} else 2
        sequence_split_count = get_sequence_split_count(
            sequence_count=sequence_split_count,
            group_count=batch_group_count * head_group_count * kv_split_count * q_split_count,
            wave_size=wave_count * context.get_resident_program_count(tile),
        )

    # The table-gradient workspace has so many blocks of negative and of non-negative offsets.
    if problem.inputs.table_row_offsets is None:
        left_count = min(cdiv(shape.span_left, block_n) + 1, context.get_q_block_count(tile))
        right_count = min(cdiv(shape.span_right, block_n) + 1, context.get_kv_block_count(tile))
    else:
        radius = get_table_radius("bias_table", problem.inputs.bias_table)
        left_count = right_count = cdiv(radius, block_n) + 1
    return TileSchedule(
        batch_group_count=batch_group_count,
        head_group_count=head_group_count,
        sequence_split_count=sequence_split_count,
        kv_split_count=kv_split_count,
        q_split_count=q_split_count,
        zero_offset_column=left_count * block_n,
        offset_count=(left_count + right_count) * block_n,
    )


def get_workspace_count(schedule: TileSchedule) -> int:
    """Returns the number of programs for each channel block."""
    group_count = schedule.batch_group_count * schedule.head_group_count
    split_count = schedule.sequence_split_count * schedule.kv_split_count * schedule.q_split_count
    return group_count * split_count
