"""The forward kernel of the output mode "score_stats"; see common/score_stats.py."""

import triton
import triton.language as tl

from ..arguments import KernelShape, OperandRefs, decode_unspecialized
from ..common.block_info import locate_q_block
from ..common.indexing import multiply_int64
from ..common.score_stats import compute_deviations, get_column_block_range, get_side_block


@triton.jit
def score_stats_fwd_kernel(
    inputs: OperandRefs, partials_ptr: tl.tensor, encoded_shape: tl.tuple, CONFIG: tl.constexpr
) -> None:
    """Writes `partials`, [program, term, 2]: the sums of the deviations and of their squares.

    The grid is [sequence, block]. The terms are q·k, and with tables also q·rel_q and k·rel_k.
    """
    shape = KernelShape(*decode_unspecialized(encoded_shape))
    sequence, row_block_index = locate_q_block(tl.program_id(0), shape, CONFIG)
    TERM_COUNT: tl.constexpr = 1 if inputs.rel_q is None else 3
    for TERM in tl.static_range(TERM_COUNT):  # SIDE is TERM // 2, and USE_TABLE is TERM > 0.
        row_block = get_side_block(inputs, shape, sequence, row_block_index, TERM // 2, CONFIG)
        score_sum = tl.zeros((CONFIG.block_m,), CONFIG.acc_dtype)
        score_square_sum = tl.zeros((CONFIG.block_m,), CONFIG.acc_dtype)
        start, stop = get_column_block_range(shape, row_block, TERM // 2, TERM > 0, CONFIG)
        for column_block_index in range(start, stop):
            deviations, is_unmasked = compute_deviations(
                inputs, shape, sequence, row_block, column_block_index, TERM // 2, TERM > 0, CONFIG
            )
            deviations = tl.where(is_unmasked, deviations, 0.0)  # [block_m, block_n]
            score_sum += tl.sum(deviations, 1)
            score_square_sum += tl.sum(deviations * deviations, 1)
        term_ptr = partials_ptr + multiply_int64(tl.program_id(0), 2 * TERM_COUNT) + 2 * TERM
        tl.store(term_ptr + tl.arange(0, 2), tl.sum(tl.join(score_sum, score_square_sum), 0))
