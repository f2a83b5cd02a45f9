"""The dropout mask that axattn/_core/dropout.py defines."""

import triton
import triton.language as tl

from ..._core import dropout, problem
from ..arguments import KernelShape, TensorRef
from .block_info import Block
from .indexing import SequenceCoords, get_sequence_offset

_WEYL_INCREMENT = tl.constexpr(dropout.WEYL_INCREMENT)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, dropout.MIX_MULTIPLIERS)
_RNG_RANGE = tl.constexpr(problem.RNG_RANGE)


@triton.jit
def _hash_position(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    bits = seed + position.to(tl.uint32) * _WEYL_INCREMENT
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    return (bits ^ (bits >> 15)) * _SECOND_MULTIPLIER


@triton.jit
def compute_dropout_scales(
    seeds: TensorRef,
    shape: KernelShape,
    sequence: SequenceCoords,
    q_block: Block,
    kv_block: Block,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Returns 0 for a dropped probability and 1 / (1 - dropout_p) otherwise: [block_m, block_n]."""
    seed = tl.load(seeds.ptr + get_sequence_offset(seeds, sequence)).to(tl.uint32)
    row_seeds = _hash_position(seed, q_block.positions)
    bits = _hash_position(row_seeds[:, None], kv_block.positions[None, :])
    threshold: tl.tensor = shape.dropout_threshold
    keep_scale = 1 / (1 - threshold.to(CONFIG.acc_dtype) / _RNG_RANGE)
    return tl.where(bits >= threshold.to(tl.uint32) << 8, keep_scale, 0.0)
