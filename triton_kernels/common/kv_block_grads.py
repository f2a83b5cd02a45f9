"""The main loops of bwd_fused and bwd_dkdv: over key blocks, and within each over query blocks."""

import triton
import triton.language as tl

from ..arguments import BackwardRefs, KernelShape, OperandRefs
from .block_info import get_kv_block, get_q_block, get_q_block_range, intersect_ranges
from .dq_accum import accumulate_dq
from .indexing import SequenceCoords
from .load_store import load_tile, store_tile
from .matmul import init_accumulator, read_accumulator
from .relative import get_table_offset
from .score_grad import compute_p_and_ds, load_query_state
from .table_grads import flush_table_grads
from .tile_grads import ParameterGrads, accumulate_tile_grads
from .tile_schedule import Program, get_opaque_true


@triton.jit
def _process_kv_block(
    parameter_grads: ParameterGrads,
    inputs: OperandRefs,
    saved: BackwardRefs,
    grads: OperandRefs,
    shape: KernelShape,
    program: Program,
    sequence: SequenceCoords,
    kv_block_index: tl.tensor,
    scale: tl.tensor,
    dq_accum_ptr: tl.tensor,
    bias_tile: tl.tensor,
    CONFIG: tl.constexpr,
) -> ParameterGrads:
    """Holds k, v, dk and dv of one block in registers while it loops over the query blocks."""
    d_block_index = program.d_block_index
    kv_block = get_kv_block(inputs, shape, sequence, kv_block_index, CONFIG)
    k = load_tile(inputs.k, sequence, kv_block, d_block_index, CONFIG.qk_dim, CONFIG)
    v = load_tile(inputs.v, sequence, kv_block, d_block_index, CONFIG.v_dim, CONFIG)
    dk, dv = init_accumulator(CONFIG.qk_dim, CONFIG), init_accumulator(CONFIG.v_dim, CONFIG)

    start, stop = intersect_ranges(
        get_q_block_range(kv_block_index, shape, CONFIG), program.q_blocks
    )
    SINGLE_ITERATION: tl.constexpr = CONFIG.is_single_tile
    for q_block_index in tl.range(
        0 if SINGLE_ITERATION else start,
        1 if SINGLE_ITERATION else stop,
        disable_licm=CONFIG.disable_licm,
    ):
        if SINGLE_ITERATION or get_opaque_true(q_block_index, program, CONFIG):
            q_block = get_q_block(inputs, shape, sequence, q_block_index, CONFIG)
            state = load_query_state(inputs, saved, shape, sequence, q_block, d_block_index, CONFIG)
            p, ds = compute_p_and_ds(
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
            dq, dk, dv, parameter_grads = accumulate_tile_grads(
                dk,
                dv,
                parameter_grads,
                p,
                ds,
                state,
                k,
                inputs,
                grads,
                shape,
                program,
                sequence.head,
                get_table_offset(inputs, shape, q_block, kv_block),
                scale,
                CONFIG,
            )
            if grads.q is not None:
                accumulate_dq(
                    dq,
                    grads.q,
                    dq_accum_ptr,
                    shape,
                    program,
                    sequence,
                    q_block,
                    q_block_index,
                    kv_block_index,
                    CONFIG,
                )

    dbias, dscale, table_grads = parameter_grads
    if inputs.table_row_offsets is None and not CONFIG.is_single_tile:
        column = program.zero_offset_column + kv_block.start - stop * CONFIG.block_n
        table_grads = flush_table_grads(table_grads, grads, program, column, CONFIG)

    dk = read_accumulator(dk, CONFIG.qk_dim, CONFIG)  # [block_n, block_d]
    dv = read_accumulator(dv, CONFIG.v_dim, CONFIG)
    if inputs.rel_k is None:
        dk *= scale
    if inputs.key_mask is not None:
        dk = tl.where(kv_block.is_valid[:, None], dk, 0.0)
        dv = tl.where(kv_block.is_valid[:, None], dv, 0.0)
    batch = program.partial_batch_offset + sequence.batch
    destination = SequenceCoords(batch, sequence.outer, sequence.inner, sequence.head)
    store_tile(grads.k, dk, destination, kv_block, d_block_index, CONFIG.qk_dim, CONFIG)
    store_tile(grads.v, dv, destination, kv_block, d_block_index, CONFIG.v_dim, CONFIG)
    return ParameterGrads(dbias, dscale, table_grads)


@triton.jit
def process_kv_blocks(
    parameter_grads: ParameterGrads,
    inputs: OperandRefs,
    saved: BackwardRefs,
    grads: OperandRefs,
    shape: KernelShape,
    program: Program,
    sequence: SequenceCoords,
    scale: tl.tensor,
    CONFIG: tl.constexpr,
    dq_accum_ptr: tl.tensor = None,
    bias_tile: tl.tensor = None,
) -> ParameterGrads:
    """Stores dk and dv of the program's key blocks in one sequence, and dq if `grads` has it.

    Returns `parameter_grads` with the terms of this sequence added.
    """
    SINGLE_ITERATION: tl.constexpr = CONFIG.is_single_tile
    for kv_block_index in tl.range(
        0 if SINGLE_ITERATION else program.kv_blocks.start,
        1 if SINGLE_ITERATION else program.kv_blocks.stop,
        disable_licm=True,
    ):
        if not SINGLE_ITERATION:
            tl.debug_barrier()  # Threads read what other threads stored for the previous block.
        if SINGLE_ITERATION or get_opaque_true(kv_block_index, program, CONFIG):
            parameter_grads = _process_kv_block(
                parameter_grads,
                inputs,
                saved,
                grads,
                shape,
                program,
                sequence,
                kv_block_index,
                scale,
                dq_accum_ptr,
                bias_tile,
                CONFIG,
            )
    return parameter_grads
