"""The fused backward kernel, which computes each tile of scores once for all gradients."""

import triton
import triton.language as tl

from ..arguments import BackwardRefs, KernelShape, OperandRefs, decode_unspecialized
from ..common.bias_grad import load_program_bias_tile, store_partial_dbias
from ..common.block_info import get_q_block
from ..common.kv_block_grads import process_kv_blocks
from ..common.scores import load_scale
from ..common.softmax import store_row_stats
from ..common.table_grads import flush_single_tile_table_grads
from ..common.tile_grads import init_parameter_grads
from ..common.tile_schedule import get_group_sequence, get_opaque_true, get_program


@triton.jit
def attention_bwd_fused_kernel(
    inputs: OperandRefs,
    saved: BackwardRefs,
    grads: OperandRefs,
    dq_accum_ptr: tl.tensor,
    encoded_shape: tl.tuple,
    encoded_schedule: tl.tuple,
    uniform_scale: tl.float64,
    BIAS_BROADCASTS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes dq, dk and dv, and partial sums of the gradients of `scale` and the tables.

    A persistent program (see common/tile_schedule.py) visits all key blocks of its sequences, so
    it completes dq without atomics. `grads.bias` requires sequences of a single tile.
    """
    shape = KernelShape(*decode_unspecialized(encoded_shape))
    program = get_program(shape, encoded_schedule, CONFIG)
    if dq_accum_ptr is not None:
        dq_accum_ptr += program.dq_accum_offset
    parameter_grads = init_parameter_grads(CONFIG)
    bias_tile = None
    if grads.bias is not None:
        bias_tile = load_program_bias_tile(inputs, shape, program, CONFIG)

    for index_in_group in tl.range(
        program.sequence_split_index,
        program.sequence_count,
        program.sequence_split_count,
        disable_licm=True,
    ):
        if get_opaque_true(index_in_group, program, CONFIG):
            sequence = get_group_sequence(program, index_in_group, shape)
            scale = load_scale(inputs, sequence.head, uniform_scale, CONFIG)
            if not CONFIG.is_single_kv_block:
                for q_block_index in tl.range(
                    program.q_blocks.start, program.q_blocks.stop, num_stages=1, disable_licm=True
                ):
                    q_block = get_q_block(inputs, shape, sequence, q_block_index, CONFIG)
                    store_row_stats(saved, shape, sequence, q_block, CONFIG)
            parameter_grads = process_kv_blocks(
                parameter_grads,
                inputs,
                saved,
                grads,
                shape,
                program,
                sequence,
                scale,
                CONFIG,
                dq_accum_ptr=dq_accum_ptr,
                bias_tile=bias_tile,
            )

    flush_single_tile_table_grads(parameter_grads.tables, inputs, grads, program, CONFIG)
    if grads.scale is not None:
        workspace_ptr = grads.scale.ptr + program.workspace_index * grads.scale.stride_batch
        tl.store(workspace_ptr + program.d_block_index, tl.sum(parameter_grads.dscale))
    if grads.bias is not None:
        store_partial_dbias(grads.bias, parameter_grads.dbias, shape, program, BIAS_BROADCASTS)
