"""`select_config` and its override. These tests launch no kernel."""

import pytest
import torch

from axattn._core.problem import Options
from axattn._triton.config import ConfigOverride, KernelTiles, select_config
from axattn._triton.problem import Problem
from axattn._triton.tile_table import TileConfig

CPU = torch.device("cpu")


def make_backward_problem(seqlen, **operands):
    q = torch.empty(64, 64, seqlen, 4, 32, dtype=torch.bfloat16, device="meta")
    tensors = dict.fromkeys(("q", "k", "v", "out", "grad_out"), q) | operands
    return Problem(tensors, Options(axis=1, uniform_scale=1.0))


def get_kernel_kinds(config):
    return [kind for kind, tile in config.tiles._asdict().items() if tile]


@pytest.mark.parametrize(
    "seqlen, has_bias, expected_kinds",
    [
        (64, False, ["fwd", "bwd_fused"]),
        (64, True, ["fwd", "bwd_fused"]),
        (128, True, ["fwd", "bwd_fused", "bwd_dbias"]),
        (1024, False, ["fwd", "bwd_dq", "bwd_dkdv"]),
    ],
)
def test_triton_backward_kernels_depend_on_the_problem(seqlen, has_bias, expected_kinds):
    bias = torch.empty(4, seqlen, seqlen, device="meta")
    problem = make_backward_problem(seqlen, **dict.fromkeys(("bias", "grad_bias") * has_bias, bias))
    config = select_config(problem, CPU, ConfigOverride(sm_count=132))
    assert get_kernel_kinds(config) == expected_kinds


def test_triton_tile_override_changes_only_its_kernel():
    problem = make_backward_problem(1024)
    tile = TileConfig(block_m=32, block_n=64, num_warps=4, num_stages=1)
    config = select_config(problem, CPU, ConfigOverride(tiles=KernelTiles(bwd_dkdv=tile)))
    assert config.tiles == select_config(problem, CPU).tiles._replace(bwd_dkdv=tile)


def test_triton_check_key_ignores_length_and_sm_count():
    first, second = (
        select_config(make_backward_problem(seqlen), CPU, ConfigOverride(sm_count=sm_count))
        for seqlen, sm_count in ((1024, 132), (2048, 114))
    )
    assert len({first, second}) == 2
    assert repr(first.adapt_to_sample()) == repr(second.adapt_to_sample())


def test_triton_fused_override_rejects_decomposed_rel():
    problem = make_backward_problem(64, decomposed_rel=torch.empty(2, 15, 32, device="meta"))
    with pytest.raises(ValueError, match="does not support decomposed_rel"):
        select_config(problem, CPU, ConfigOverride(use_fused_backward=True))
