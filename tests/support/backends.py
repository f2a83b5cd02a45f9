"""The backends under test, each with a check that its own kernels ran."""

from collections.abc import Hashable
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from axattn import axial_attention, record_calls
from axattn.backends import cpu, use_backend_config
from axattn.testing import ReferenceChecker, run_forward_backward
from axattn.testing.cases import ALL_INPUTS, CUDA_INPUTS
from tests.support import cuda_on_host

GPU = "cuda" if torch.cuda.is_available() else "cpu"  # without one, the GPU kernels are emulated


def count_passes(calls):
    """Returns how many forward and backward passes of the recorded calls launched kernels."""
    return sum(bool(call.kernels) + bool(call.backward_kernels) for call in calls)


class Backend(NamedTuple):
    name: str
    device: str = "cpu"
    instruction_set: str = cpu.DEFAULT_INSTRUCTION_SET
    vectorization: str | None = None
    override: Hashable = None  # see `use_backend_config`

    def __str__(self):
        return f"{self.instruction_set}-{self.vectorization}" if self.vectorization else self.name

    @property
    def is_emulated(self):
        """Whether it runs GPU kernels on the host."""
        return self.name not in ("reference", "cpu") and self.device == "cpu"

    @property
    def optional_inputs(self):
        return CUDA_INPUTS if self.name == "cuda" else ALL_INPUTS

    @contextmanager
    def __call__(self, allow_reference=False):
        """Yields the recorded calls. Asserts that this backend ran, and not the reference."""
        with ExitStack() as stack:
            if self.name == "cuda" and self.is_emulated:
                stack.enter_context(cuda_on_host.patch_backend())
            override = (
                cpu.CpuConfig(self.instruction_set, self.vectorization)
                if self.vectorization
                else self.override
            )
            stack.enter_context(use_backend_config(self.name, override))
            calls = stack.enter_context(record_calls())
            yield calls
        attention_calls = [call for call in calls if call.layer is None]
        own_calls = [call for call in attention_calls if call.backend == self.name]
        assert any(call.kernels or self.name == "reference" for call in own_calls), (
            f"no {self.name} kernel ran"
        )
        assert not any(call.reason for call in own_calls), "a kernel config failed its check"
        if self.name != "reference" and not allow_reference:
            assert all(call.backend != "reference" for call in attention_calls), "the reference ran"

    def with_triton_override(self, **fields):
        from axattn._triton.config import ConfigOverride

        return self._replace(override=ConfigOverride(**fields))

    def run(self, arguments, grad_out, function=axial_attention):
        with self():
            return run_forward_backward(function, arguments, grad_out)

    def check(self, arguments, grad_out, function=axial_attention):
        results = self.run(arguments, grad_out, function)
        ReferenceChecker(arguments, grad_out, function).check(results)
        return results


REFERENCE, CPU, TRITON = Backend("reference"), Backend("cpu"), Backend("triton", GPU)
CUDA = Backend("cuda", GPU)
KERNELS = [CPU, TRITON]
CPU_BUILDS = [
    Backend("cpu", instruction_set=instruction_set, vectorization=vectorization)
    for instruction_set in cpu.INSTRUCTION_SETS
    for vectorization in cpu.VECTORIZATIONS
]
