"""The dropout mask, a hash of the sequence's seed, the query index and the key index.

The CPU and Triton kernels implement the same hash. So every backend, the backward pass and the
second derivative use one mask, and none of them stores it.
"""

import torch
from torch import Tensor

from . import checks
from .problem import RNG_RANGE, Operands, Options, get_problem_shape

WEYL_INCREMENT = 0x61C88647
MIX_MULTIPLIERS = 0x21F0AAAD, 0x735A2D97


def add_dropout(inputs: Operands, options: Options, dropout_p: float) -> tuple[Operands, Options]:
    """Draws the seeds from torch's generator for q's device."""
    if type(dropout_p) is float and dropout_p == 0:
        return inputs, options
    threshold = min(
        round(checks.check_float("dropout_p", dropout_p, 0, 1) * RNG_RANGE), RNG_RANGE - 1
    )
    if not threshold:
        return inputs, options
    seed_shape = get_problem_shape(inputs, options)[:4]
    seeds = torch.randint(2**31 - 1, seed_shape, dtype=torch.int32, device=inputs.q.device)
    return inputs._replace(dropout_seeds=seeds), options._replace(dropout_threshold=threshold)


def apply_dropout(
    p: Tensor, seeds: Tensor, query_indices: Tensor, key_indices: Tensor, threshold: int
) -> Tensor:
    """`p` is `(..., queries, keys)`, and `seeds` broadcasts to it."""
    random_values = _hash_index(_hash_index(seeds.long(), query_indices[:, None]), key_indices) >> 8
    return p.where(random_values >= threshold, 0) * (RNG_RANGE / (RNG_RANGE - threshold))


def _hash_index(seed: Tensor, index: Tensor) -> Tensor:
    bits = (seed + index * WEYL_INCREMENT) & 0xFFFFFFFF
    for shift, multiplier in zip((16, 15), MIX_MULTIPLIERS, strict=True):
        bits = ((bits ^ (bits >> shift)) * multiplier) & 0xFFFFFFFF
    return bits
