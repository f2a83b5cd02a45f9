"""Matmuls, and the accumulators of wᵀx that hold dk, dv and the table gradients.

Such an accumulator is [block_d, block_n], so that no matmul result is transposed into another
matmul: Triton 3.4 to 3.7 miscompile that with Hopper's wgmma. It is [block_n, block_d] in two
cases. With block_n = 32 and block_d <= 32, wgmma is never used, and that layout takes far fewer
registers. With `transpose_scores`, wᵀ is what the score matmul produced.
"""

import triton
import triton.language as tl


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns acc + a b. `acc` may be None."""
    return tl.dot(a, b, acc, input_precision=CONFIG.dot_precision, out_dtype=CONFIG.acc_dtype)


@triton.jit
def dot_nt(a: tl.tensor, b: tl.tensor, acc: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns acc + a bᵀ: [block_m, block_n] from [block_m, block_d] and [block_n, block_d]."""
    if CONFIG.transpose_scores:
        return tl.trans(dot(b, tl.trans(a), None if acc is None else tl.trans(acc), CONFIG))
    else:
        return dot(a, tl.trans(b), acc, CONFIG)


@triton.constexpr_function
def _is_position_major(block_n: int, block_d: int, transpose_scores: bool) -> bool:
    return transpose_scores or (block_n == 32 and block_d <= 32)


@triton.jit
def init_accumulator(DIM: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns a zero accumulator for `accumulate_transposed`."""
    if _is_position_major(CONFIG.block_n, DIM.block_d, CONFIG.transpose_scores):
        return tl.zeros((CONFIG.block_n, DIM.block_d), CONFIG.acc_dtype)
    else:
        return tl.zeros((DIM.block_d, CONFIG.block_n), CONFIG.acc_dtype)


@triton.jit
def accumulate_transposed(
    acc: tl.tensor, w: tl.tensor, x: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Returns acc + wᵀx for w: [block_m, block_n] and x: [block_m, block_d]. `acc` may be None."""
    if _is_position_major(CONFIG.block_n, x.shape[1], CONFIG.transpose_scores):
        return dot(tl.trans(w), x, acc, CONFIG)
    else:
        return dot(tl.trans(x), w, acc, CONFIG)


@triton.jit
def read_accumulator(acc: tl.tensor, DIM: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Returns the accumulator as [block_n, block_d]."""
    if _is_position_major(CONFIG.block_n, DIM.block_d, CONFIG.transpose_scores):
        return acc
    else:
        return tl.trans(acc)
