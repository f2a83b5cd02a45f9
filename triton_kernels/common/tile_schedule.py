"""The work of one program of the persistent backward kernels: bwd_fused, bwd_dkdv and bwd_dbias.

The grid is [sequence split, batch group, q split, kv split, head group, channel block], with the
sizes of `TileSchedule`. A program loops over every `sequence_split_count`-th sequence of its batch
and head group, and takes the same range of blocks in each. It sums the gradients that sequences
share into its own workspace, so no kernel needs atomics.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import KernelShape, TileSchedule, decode_unspecialized
from .block_info import BlockRange
from .indexing import SequenceCoords, multiply_int64, unravel_index


class Program(NamedTuple):
    """One program's coordinates in the grid, and the values that follow from them."""

    workspace_index: tl.tensor  # the program's index without the channel block
    d_block_index: tl.tensor
    batch_group: tl.tensor
    head_group: tl.tensor
    heads_per_group: tl.tensor
    sequence_count: tl.tensor  # of the group
    sequence_split_index: tl.tensor
    sequence_split_count: tl.tensor
    kv_split_index: tl.tensor
    q_split_index: tl.tensor
    kv_blocks: BlockRange
    q_blocks: BlockRange
    partial_batch_offset: tl.tensor  # dk and dv have one batch of partial sums for each q split
    dq_accum_offset: tl.tensor  # dq_accum is [program, query block, block_m * block_d]
    zero_offset_column: tl.tensor  # as in `TileSchedule`
    opaque_sentinel: tl.tensor  # negative; see `get_opaque_true`


@triton.jit
def _get_split_range(
    split_index: tl.tensor, split_count: tl.tensor, seqlen: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> BlockRange:
    block_count = tl.cdiv(seqlen, BLOCK_SIZE)
    blocks_per_split = tl.cdiv(block_count, split_count)
    start = split_index * blocks_per_split
    return BlockRange(start, tl.minimum(start + blocks_per_split, block_count))


@triton.jit
def get_program(shape: KernelShape, encoded_schedule: tl.tuple, CONFIG: tl.constexpr) -> Program:
    """Returns the work of the calling program."""
    schedule = TileSchedule(*decode_unspecialized(encoded_schedule))
    kv_split_count, q_split_count = schedule.kv_split_count, schedule.q_split_count
    d_block_index = tl.program_id(0) % CONFIG.d_block_count
    workspace_index = tl.program_id(0) // CONFIG.d_block_count
    sequence_split_index, batch_group, tile_split_index, head_group = unravel_index(
        workspace_index,
        schedule.batch_group_count,
        kv_split_count * q_split_count,
        schedule.head_group_count,
    )
    kv_split_index = tile_split_index % kv_split_count
    q_split_index = tile_split_index // kv_split_count
    q_blocks_per_split = tl.cdiv(tl.cdiv(shape.seqlen_q, CONFIG.block_m), q_split_count)
    workspace_index = workspace_index.to(tl.int64)
    kv_blocks = _get_split_range(kv_split_index, kv_split_count, shape.seqlen_k, CONFIG.block_n)
    q_blocks = _get_split_range(q_split_index, q_split_count, shape.seqlen_q, CONFIG.block_m)
    partial_batch_offset = q_split_index * shape.batch_size
    dq_accum_offset = multiply_int64(tl.program_id(0), q_blocks_per_split)
    dq_accum_offset *= CONFIG.block_m * CONFIG.qk_dim.block_d
    heads_per_group = shape.head_count // schedule.head_group_count
    batches_per_group = shape.batch_size // schedule.batch_group_count
    return Program(
        workspace_index=workspace_index,
        d_block_index=d_block_index,
        batch_group=batch_group,
        head_group=head_group,
        heads_per_group=heads_per_group,
        sequence_count=batches_per_group * shape.outer_size * shape.inner_size * heads_per_group,
        sequence_split_index=sequence_split_index,
        sequence_split_count=schedule.sequence_split_count,
        kv_split_index=kv_split_index,
        q_split_index=q_split_index,
        kv_blocks=kv_blocks,
        q_blocks=q_blocks,
        partial_batch_offset=partial_batch_offset,
        dq_accum_offset=dq_accum_offset,
        zero_offset_column=schedule.zero_offset_column,
        opaque_sentinel=encoded_schedule[0],
    )


@triton.jit
def get_group_sequence(
    program: Program, index_in_group: tl.tensor, shape: KernelShape
) -> SequenceCoords:
    """Returns one of the `program.sequence_count` sequences of the program's group."""
    batch, outer, inner, head = unravel_index(
        index_in_group, shape.outer_size, shape.inner_size, program.heads_per_group
    )
    return SequenceCoords(batch + program.batch_group, outer, inner, head + program.head_group)


@triton.jit
def get_opaque_true(loop_index: tl.tensor, program: Program, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns True. With `CONFIG.disable_licm`, the compiler cannot prove that.

    The compiler hoists about 150 addresses out of a plain loop body. They then occupy registers
    throughout the loop, and spill. It does not hoist code out of a branch.
    """
    if CONFIG.disable_licm:
        return loop_index != program.opaque_sentinel
    else:
        return tl.full((), 1, tl.int1)
