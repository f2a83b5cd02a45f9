"""The checks that interpreter.py adds to every test of the Triton kernels detect errors."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from tests.support.backends import TRITON

pytestmark = pytest.mark.skipif(not TRITON.is_emulated, reason="a GPU has compute-sanitizer")


@triton.jit
def copy_even_elements_kernel(src_ptr, dst_ptr, SRC_OFFSET: tl.constexpr, ALIGNMENT: tl.constexpr):
    offsets = tl.multiple_of(2 * tl.arange(0, 4), ALIGNMENT)
    tl.store(dst_ptr + offsets, tl.load(src_ptr + offsets + SRC_OFFSET))


@pytest.mark.parametrize(
    "dst_size, src_offset, alignment, message",
    [(7, 1, 2, "bounds"), (7, -1, 2, "bounds"), (6, 0, 2, "bounds"), (7, 0, 4, "multiple of 4")],
)
def test_invalid_access_is_detected(dst_size, src_offset, alignment, message):
    src = torch.arange(7.0)
    copy_even_elements_kernel[(1,)](src, torch.empty(7), 0, 2)
    with pytest.raises(InterpreterError, match=message):
        copy_even_elements_kernel[(1,)](src, torch.empty(dst_size), src_offset, alignment)


def test_unwritten_outputs_are_nan():
    dst = torch.empty(7)
    copy_even_elements_kernel[(1,)](torch.arange(7.0), dst, 0, 2)
    assert dst.isnan().tolist() == [False, True] * 3 + [False]
