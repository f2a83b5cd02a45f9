"""The dK/dV kernel, which runs after the dQ kernel has written `row_stats`."""

import triton
import triton.language as tl

from ..arguments import BackwardRefs, KernelShape, OperandRefs, decode_unspecialized
from ..common.kv_block_grads import process_kv_blocks
from ..common.scores import load_scale
from ..common.table_grads import flush_single_tile_table_grads
from ..common.tile_grads import init_parameter_grads
from ..common.tile_schedule import get_group_sequence, get_opaque_true, get_program


@triton.jit
def attention_bwd_dkdv_kernel(
    inputs: OperandRefs,
    saved: BackwardRefs,
    grads: OperandRefs,
    encoded_shape: tl.tuple,
    encoded_schedule: tl.tuple,
    uniform_scale: tl.float64,
    CONFIG: tl.constexpr,
) -> None:
    """Computes dk and dv, and partial sums of the gradients of the tables.

    See common/tile_schedule.py for the grid. Without a table gradient, a program takes one key
    block of one sequence.
    """
    shape = KernelShape(*decode_unspecialized(encoded_shape))
    program = get_program(shape, encoded_schedule, CONFIG)
    parameter_grads = init_parameter_grads(CONFIG)

    for index_in_group in tl.range(
        program.sequence_split_index,
        program.sequence_count,
        program.sequence_split_count,
        disable_licm=True,
    ):
        if get_opaque_true(index_in_group, program, CONFIG):
            sequence = get_group_sequence(program, index_in_group, shape)
            scale = load_scale(inputs, sequence.head, uniform_scale, CONFIG)
            parameter_grads = process_kv_blocks(
                parameter_grads, inputs, saved, grads, shape, program, sequence, scale, CONFIG
            )

    flush_single_tile_table_grads(parameter_grads.tables, inputs, grads, program, CONFIG)
