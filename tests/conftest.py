import os
import re

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before axattn and Triton are imported

from axattn._core import launch_plan
from tests.support import interpreter
from tests.support.backends import CPU_BUILDS, CUDA, KERNELS, REFERENCE, TRITON

if TRITON.is_emulated:
    interpreter.round_bfloat16_to_nearest()
    interpreter.skip_redundant_work()
    interpreter.check_bounds()
    interpreter.check_alignment_hints()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests of the GPU backends, and on a GPU puts those that need one first."""
    for item in items:
        in_gpu_file = item.path.name in ("test_gpu.py", "test_cuda.py", "test_first_use_check.py")
        if in_gpu_file or re.search("triton|cuda", item.name):
            item.add_marker(pytest.mark.gpu)
    if not TRITON.is_emulated:
        items.sort(
            key=lambda item: (
                item.path.name not in ("test_gpu.py", "test_first_use_check.py"),
                "full_occupancy" in item.name,
            )
        )


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish():
    """Exits after an illegal access, which would fail every later test. xdist restarts it."""
    if torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(autouse=True)
def _seed_and_fill_new_memory():
    """In deterministic mode, torch fills new memory with NaN."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.fixture(autouse=True)
def _clear_plan_cache():
    """Some tests replace a backend's planning functions."""
    launch_plan.clear_plan_cache()


@pytest.fixture(autouse=True, scope="session")
def _use_temporary_cache_directory(tmp_path_factory):
    os.environ["AXATTN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=KERNELS, ids=str)
def kernel(request):
    return request.param


@pytest.fixture(params=[*KERNELS, CUDA], ids=str)
def any_kernel(request):
    """Adds the CUDA kernels, for calls with small heads and without `table` or `bias`."""
    return request.param


@pytest.fixture(params=[REFERENCE, *KERNELS, CUDA], ids=str)
def any_backend(request):
    return request.param


@pytest.fixture(params=[REFERENCE, *KERNELS], ids=str)
def backend(request):
    return request.param


@pytest.fixture(params=CPU_BUILDS, ids=str)
def cpu_build(request):
    return request.param
