"""The first-use check's sample launches the same compiled Triton kernels as the real call."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from triton._C.libtriton import native_specialize_impl
from triton.backends.nvidia.compiler import CUDABackend

from axattn import axial_attention
from axattn._triton.config import ConfigOverride
from axattn.backends import triton, use_backend_config, verification
from axattn.backends.verification import comparison, sample, verdicts
from axattn.testing import run_forward_backward
from axattn.testing.cases import draw_case
from benchmarks.compile_report.cases import H100_SM_COUNT, generate_cases, make_inputs
from benchmarks.layers import tasks
from tests.support.backends import TRITON
from tests.support.example_counts import get_example_count

CPU = torch.device("cpu")
H100 = ConfigOverride(sm_count=H100_SM_COUNT)
pytestmark = pytest.mark.skipif(not TRITON.is_emulated, reason="plans launches on CPU tensors")


def get_specialization(launch):
    """Returns what Triton's cache of compiled kernels is keyed by."""

    def specialize(argument):
        if isinstance(argument, tuple):
            return tuple(map(specialize, argument))
        if torch.is_tensor(argument) or type(argument) is int:
            return native_specialize_impl(CUDABackend, argument, False, True, True)
        return float if type(argument) is float else argument

    arguments = tuple(
        (name, argument if name.isupper() else specialize(argument))  # Constexprs are uppercase.
        for name, argument in launch.arguments.items()
    )
    return launch.name, arguments, tuple(launch.compiler_options.items())


def record_specialization(specializations, launch):
    if launch.name != "copy_tokens_kernel":  # The sample already has the staged layouts.
        specializations.add(get_specialization(launch))


def launch_without_comparing(backend, config, problem, device):
    storages = sample.generate_storages(problem)
    tensors = {name: problem.layouts[name].view_storage(t) for name, t in storages.items()}
    comparison.launch_sample(backend, config, problem, tensors)


def assert_sample_launches_same_kernels(function, arguments, grad_out, override=H100):
    call_kernels, sample_kernels, select_configs = set(), set(), triton.select_configs

    def select_and_verify_config(tensors, options, override):
        """A call with an override skips the first-use check, so this runs it."""
        config = next(select_configs(tensors, options, override))
        record_sample = partial(record_specialization, sample_kernels)
        sample_config = replace(config, launch_function=record_sample)
        assert verification.verify_config(triton, sample_config, tensors, options) is None
        return [config]

    record_call = partial(record_specialization, call_kernels)
    with (
        mock.patch.object(triton, "select_configs", select_and_verify_config),
        mock.patch.object(verification, "get_gpu_name", lambda device: "Emulated GPU"),
        mock.patch.object(verification, "find_mismatch", launch_without_comparing),
        mock.patch.object(verdicts, "load_verdict", lambda key: None),
        mock.patch.object(
            verdicts, "store_verdict", lambda key, failure, is_persistent: verdicts.Verdict(failure)
        ),
        use_backend_config("triton", replace(override, launch_function=record_call)),
    ):
        run_forward_backward(function, arguments, grad_out)
    assert call_kernels and sample_kernels == call_kernels


def test_every_case_of_the_compile_report():
    for case in generate_cases("sm_90"):
        assert_sample_launches_same_kernels(
            case.run_attention, *make_inputs(case, CPU), case.get_emulated_override()
        )


@pytest.mark.parametrize("name", tasks.get_layer_tasks(include_all=True))
def test_benchmark_layer(name):
    task = tasks.get_layer_tasks(include_all=True)[name](CPU, torch.bfloat16)
    assert_sample_launches_same_kernels(
        task.wrap_attention(task.attention),
        task.arguments,
        task.grad_out,
        replace(H100, staging_threshold=2**20),
    )


@pytest.mark.parametrize("seed", range(get_example_count(100)))
def test_random_call(seed):
    seqlens, head_dims = [1, 2, 7, 16, 24, 32, 49, 64, 96, 129, 200, 256], [1, 2, 3, 8, 12, 32, 80]
    arguments, grad_out = draw_case(random.Random(seed), seqlens, head_dims, 100).build()
    assert_sample_launches_same_kernels(axial_attention, arguments, grad_out)
