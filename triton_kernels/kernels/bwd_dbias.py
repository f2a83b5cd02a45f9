"""The dBias kernel, which runs last if the fused kernel cannot sum the gradient of `bias`."""

import triton
import triton.language as tl

from ..arguments import BackwardRefs, KernelShape, OperandRefs, TensorRef, decode_unspecialized
from ..common.bias_grad import load_program_bias_tile, store_partial_dbias
from ..common.block_info import get_kv_block, get_kv_block_range, get_q_block
from ..common.load_store import load_tile
from ..common.score_grad import compute_p_and_ds, load_query_state
from ..common.scores import load_scale
from ..common.tile_schedule import get_group_sequence, get_opaque_true, get_program


@triton.jit
def attention_bwd_dbias_kernel(
    inputs: OperandRefs,
    saved: BackwardRefs,
    partial_dbias: TensorRef,
    encoded_shape: tl.tuple,
    encoded_schedule: tl.tuple,
    uniform_scale: tl.float64,
    BIAS_BROADCASTS: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Computes partial sums of dbias[i, j] = Σ ds[i, j], over the sequences that share the bias.

    See common/tile_schedule.py for the grid. Each q split and each kv split is one block, so a
    program takes the same tile of each of its sequences.
    """
    shape = KernelShape(*decode_unspecialized(encoded_shape))
    program = get_program(shape, encoded_schedule, CONFIG)
    d_block_index = program.d_block_index
    q_block_index = 0 if CONFIG.is_single_tile else program.q_blocks.start
    kv_block_index = 0 if CONFIG.is_single_tile else program.kv_blocks.start
    sequence_count = program.sequence_count
    if not CONFIG.is_single_tile:  # A tile outside the span stores zeros.
        start, stop = get_kv_block_range(program.q_split_index, shape, CONFIG)
        in_span = (program.kv_split_index >= start) & (program.kv_split_index < stop)
        sequence_count = tl.where(in_span, sequence_count, 0)
    bias_tile = load_program_bias_tile(inputs, shape, program, CONFIG)

    dbias = tl.zeros((CONFIG.block_m, CONFIG.block_n), CONFIG.acc_dtype)
    for index_in_group in tl.range(
        program.sequence_split_index,
        sequence_count,
        program.sequence_split_count,
        disable_licm=True,
    ):
        if get_opaque_true(index_in_group, program, CONFIG):
            sequence = get_group_sequence(program, index_in_group, shape)
            scale = load_scale(inputs, sequence.head, uniform_scale, CONFIG)
            kv_block = get_kv_block(inputs, shape, sequence, kv_block_index, CONFIG)
            k = load_tile(inputs.k, sequence, kv_block, d_block_index, CONFIG.qk_dim, CONFIG)
            v = load_tile(inputs.v, sequence, kv_block, d_block_index, CONFIG.v_dim, CONFIG)
            q_block = get_q_block(inputs, shape, sequence, q_block_index, CONFIG)
            state = load_query_state(inputs, saved, shape, sequence, q_block, d_block_index, CONFIG)
            _, ds = compute_p_and_ds(
                state,
                k,
                v,
                inputs,
                saved,
                shape,
                sequence,
                q_block,
                kv_block,
                scale,
                CONFIG,
                bias_tile,
            )
            dbias += ds

    store_partial_dbias(partial_dbias, dbias, shape, program, BIAS_BROADCASTS)
