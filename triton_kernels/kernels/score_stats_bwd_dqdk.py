"""The kernel for dq and dk of the output mode "score_stats"; see common/score_stats.py."""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, TensorRef, decode_unspecialized
from ..common.block_info import locate_q_block
from ..common.load_store import store_tile
from ..common.matmul import dot
from ..common.score_stats import (
    compute_term_grad,
    get_column_block_range,
    get_side_block,
    load_column_operand,
)


@triton.jit
def score_stats_bwd_dqdk_kernel(
    inputs: OperandRefs,
    grad_out: TensorRef,
    grads: OperandRefs,
    encoded_shape: tl.tuple,
    CONFIG: tl.constexpr,
) -> None:
    """Computes dq and then dk of one block. The grid is [sequence, block, channel block]."""
    shape = KernelShape(*decode_unspecialized(encoded_shape))
    d_block_index = tl.program_id(0) % CONFIG.d_block_count
    flat_index = tl.program_id(0) // CONFIG.d_block_count
    sequence, row_block_index = locate_q_block(flat_index, shape, CONFIG)
    for SIDE in tl.static_range(2):
        row_block = get_side_block(inputs, shape, sequence, row_block_index, SIDE, CONFIG)
        acc = tl.zeros((CONFIG.block_m, CONFIG.qk_dim.block_d), CONFIG.acc_dtype)
        for USE_TABLE in tl.static_range(1 if inputs.rel_q is None else 2):
            start, stop = get_column_block_range(shape, row_block, SIDE, USE_TABLE, CONFIG)
            for block_index in range(start, stop):
                ds = compute_term_grad(
                    inputs,
                    grad_out,
                    shape,
                    sequence,
                    row_block,
                    block_index,
                    SIDE,
                    USE_TABLE,
                    CONFIG,
                )
                columns = load_column_operand(
                    inputs, shape, sequence, block_index, d_block_index, SIDE, USE_TABLE, CONFIG
                )
                acc = dot(ds, columns, acc, CONFIG)
        acc = tl.where(row_block.is_valid[:, None], acc, 0.0)
        grad = grads.k if SIDE else grads.q
        store_tile(grad, acc, sequence, row_block, d_block_index, CONFIG.qk_dim, CONFIG)
