"""bias_attention with a window that exceeds the grid."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from axattn import bias_attention
from axattn.testing import flat_bias_attention, run_forward_backward
from tests.support.backends import CPU
from tests.support.bias_cases import TERMS, BiasCase, compute_dense_reference


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("bias_dims", [(True,) * 4, (True, False), (True,), ()], ids=str)
@pytest.mark.parametrize(
    "grid, window, shift",
    [
        ((3, 4), (7, 6), (0, 0)),
        ((3, 4), (7, 6), (1, 3)),
        ((3, 4), (7, 6), (3, 5)),
        ((3, 7), (8, 3), (2, 1)),
        ((5,), (12,), (2,)),
        ((1, 3, 2), (3, 2, 5), (1, 1, 1)),
    ],
    ids=str,
)
def test_values_and_gradients_match_the_definition(grid, window, shift, bias_dims, compact):
    case = BiasCase(
        grid=grid,
        window=window,
        shift=shift,
        dtype=torch.float64,
        optional_inputs=TERMS,
        bias_dims=bias_dims,
        use_table_lookup=compact,
    )
    with case() as (arguments, grad_out):
        actual = CPU.run(arguments, grad_out, flat_bias_attention)
    torch.testing.assert_close(
        actual, run_forward_backward(compute_dense_reference, arguments, grad_out)
    )


@pytest.mark.parametrize("window, shift", [(24, 0), (24, 3), (192, 100), (2**20, 0)])
def test_flop_count_equals_that_of_a_window_of_the_grid_size(window, shift):
    q = torch.randn(1, 8, 6, 1, 4)
    with FlopCounterMode(display=False) as counter:
        bias_attention(q, q, q, window=window, shift=shift)
    assert counter.get_total_flops() == 2 * 48**2 * (4 + 4)


def test_compiles_with_dynamic_sizes():
    torch.compiler.reset()
    compiled = torch.compile(flat_bias_attention, fullgraph=True, dynamic=True, backend="eager")
    case = BiasCase(
        grid=(5,), window=(12,), shift=(2,), dtype=torch.float64, optional_inputs=("table", "bias")
    )
    arguments, _ = case.build()
    torch.testing.assert_close(compiled(**arguments), compute_dense_reference(**arguments))
