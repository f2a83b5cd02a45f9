"""The gradient of a dense bias, for programs that take the same tile of each of their sequences.

Such a program loads its tile of the bias once, sums ds over its sequences in registers, and stores
one partial sum. The host adds the partial sums.
"""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, TensorRef
from .block_info import get_kv_block, get_q_block
from .indexing import SequenceCoords, get_sequence_offset
from .load_store import load_bias_tile
from .tile_schedule import Program


@triton.jit
def load_program_bias_tile(
    inputs: OperandRefs, shape: KernelShape, program: Program, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns the tile of the bias that all sequences of the program share: [block_m, block_n]."""
    sequence = SequenceCoords(program.batch_group, 0, 0, program.head_group)
    q_block = get_q_block(inputs, shape, sequence, program.q_split_index, CONFIG)
    kv_block = get_kv_block(inputs, shape, sequence, program.kv_split_index, CONFIG)
    return load_bias_tile(inputs.bias, shape, sequence, q_block, kv_block, CONFIG)


@triton.jit
def store_partial_dbias(
    workspace: TensorRef,
    dbias: tl.tensor,
    shape: KernelShape,
    program: Program,
    BIAS_BROADCASTS: tl.constexpr,
) -> None:
    """Stores dbias: [block_m, block_n]. The workspace's outer index is the sequence split.

    `BIAS_BROADCASTS` is (over queries, over keys). Along such a dimension a tile stores one sum.
    """
    if program.d_block_index == 0:  # All channel blocks have the same dbias.
        partial = dbias
        if BIAS_BROADCASTS[0]:
            partial = tl.sum(partial, 0, keep_dims=True)
        if BIAS_BROADCASTS[1]:
            partial = tl.sum(partial, 1, keep_dims=True)
        rows = program.q_split_index * partial.shape[0] + tl.arange(0, partial.shape[0])
        rows = rows.to(tl.int64)[:, None]
        columns = program.kv_split_index * partial.shape[1] + tl.arange(0, partial.shape[1])
        columns = columns[None, :]
        coords = SequenceCoords(
            program.batch_group, program.sequence_split_index, 0, program.head_group
        )
        matrix_ptr = workspace.ptr + get_sequence_offset(workspace, coords)
        ptrs = matrix_ptr + rows * workspace.stride_position + columns * workspace.stride_d
        tl.store(ptrs, partial, mask=(rows < shape.seqlen_q) & (columns < shape.seqlen_k))
