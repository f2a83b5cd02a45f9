"""Tests the C++ kernels with threads, forked processes, allocation failure and no AVX."""

import importlib.util
import os
import platform
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from axattn import axial_attention, criss_cross_attention, sr_attention
from axattn._core.problem import ProblemShape
from axattn.backends import cpu
from axattn.testing import flat_bias_attention, run_forward_backward
from axattn.testing.cases import ALL_INPUTS, Case, draw_case
from tests.support.backends import CPU
from tests.support.bias_cases import draw_bias_case
from tests.support.example_counts import get_example_count
from tests.support.layers import build_layer, differentiate_layer, make_input


@pytest.fixture(autouse=True)
def _use_sanitized_build(monkeypatch):
    """Loads the extension at AXATTN_TEST_CPU_BUILD, which test_sanitizers.py sets."""
    if path := os.environ.get("AXATTN_TEST_CPU_BUILD"):
        spec = importlib.util.spec_from_file_location("sanitized._cpu", path)
        monkeypatch.setattr(cpu, "_cpu", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(cpu._cpu)
        assert cpu._cpu.__file__ == path
        torch.set_num_threads(3)


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", range(get_example_count(1)))
def test_all_functions_and_output_modes(cpu_build, seed):
    rng = random.Random(f"{cpu_build} {seed}")
    arguments, grad_out = draw_case(
        rng, [1, 7, 17, 33, 70], [1, 3, 17], max_sequence_count=20
    ).build()
    cpu_build.check(arguments, grad_out)
    assert cpu_build.run(arguments | {"dropout_p": 0.5}, grad_out)["out"].isfinite().all()
    with draw_bias_case(rng, 120, [1, 3, 17])("cpu") as call:
        cpu_build.check(*call, flat_bias_attention)
    for function, query_grid, key_grid in (
        (sr_attention, [rng.randint(1, 700)], [1 + 9 * seed]),
        (criss_cross_attention, [5 + seed, 3], [5 + seed, 3]),
    ):
        grids = query_grid, key_grid, key_grid
        q, k, v = (torch.randn(1, *grid, 2, 3, requires_grad=True) for grid in grids)
        cpu_build.check({"q": q, "k": k, "v": v}, torch.randn_like(q), function)
    with cpu_build():  # This layer uses the output modes "score_stats" and "separate_rel_v".
        layer = build_layer("AxialDeepLabAttention")
        out = differentiate_layer(layer, make_input("", 2, 3 + 9 * seed))[0]
    assert out.isfinite().all()


def test_concurrent_python_threads_match_serial_results():
    calls = [
        Case(grid=(9 + seed, 40), optional_inputs=ALL_INPUTS, seed=seed).build()
        for seed in range(4)
    ] * 5

    def run_call(call):
        return run_forward_backward(axial_attention, *call)

    with CPU() as recorded_calls, ThreadPoolExecutor(4) as pool:
        actual, expected = list(pool.map(run_call, calls)), list(map(run_call, calls))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert len(recorded_calls) == len(calls)  # Only this thread's calls are recorded.


def apply_row_attention(image):
    return axial_attention(image, image, image, axis=1)


def test_runs_in_forked_data_loader_workers():
    """The parent starts its OpenMP threads before the fork, and the workers do not inherit them."""
    images = list(torch.randn(4, 1, 30, 40, 4, 8))
    expected = [*map(apply_row_attention, images)]
    options = dict(num_workers=2, multiprocessing_context="fork", timeout=120)
    actual = list(DataLoader(images, None, collate_fn=apply_row_attention, **options))
    torch.testing.assert_close(actual, expected)


def test_workspace_allocation_failure_raises():
    """The inputs and the output use 1 KiB of memory, but the workspace exceeds RLIMIT_AS."""
    code = """if True:
        import resource, torch, axattn
        q = torch.ones(1, 1, 1, 256)
        kv = q.expand(1, 2**29, 1, 256)
        resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
        try:
            axattn.sr_attention(q, kv, kv)
        except RuntimeError as error:
            print("allocate" in str(error), axattn.sr_attention(q, q, q).mean().item())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True 1.0\n"


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_runs_on_cpu_without_avx():
    """Calls the extension directly, because importing torch under QEMU would take minutes."""
    shape = dict.fromkeys(ProblemShape._fields, 0)
    shape |= dict(batch_size=1, outer_size=1, inner_size=1, head_count=1, seqlen_q=4, seqlen_k=4)
    shape |= dict(head_dim_qk=2, head_dim_v=2, span_left=3, span_right=3)
    code = f"""if True:
        import array, importlib.util as util
        from types import SimpleNamespace
        spec = util.spec_from_file_location("_cpu", {cpu._cpu.__file__!r})
        spec.loader.exec_module(extension := util.module_from_spec(spec))
        class Buffer(array.array):
            def data_ptr(self): return self.buffer_info()[0] + 63 & -64  # torch's alignment
        zeros, out, grad_v = (Buffer("f", [0] * 8) for _ in range(3))
        v = Buffer("f", range(8))
        forward_tensors = dict(q=zeros, k=zeros, v=v, out=out)
        for tensors in forward_tensors, forward_tensors | dict(grad_out=v, grad_v=grad_v):
            descriptor = SimpleNamespace(
                dtype=2, shape=SimpleNamespace(**{shape!r}), table_radii=[0] * 4, scale=1.0,
                strides=dict.fromkeys(tensors, (0, 0, 0, 0, 2, 1)), output_mode=0,
                dropout_threshold=0,
            )
            layout = extension.ProblemLayout(descriptor)
            pointers = [tensor.buffer_info()[0] for tensor in tensors.values()]
            allocate = lambda byte_count: Buffer("B", bytes(byte_count + 64))
            extension.run_attention(layout, pointers, allocate, "baseline", None, 2)
        print(extension.instruction_sets, [*out] == [*grad_v] == [3, 4] * 4)
    """
    command = "qemu-x86_64", "-cpu", "Nehalem", os.path.realpath(sys.executable), "-Sc", code
    assert subprocess.check_output(command, text=True) == "('baseline',) True\n"
