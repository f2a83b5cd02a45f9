"""Runs the tests that are marked `sanitize` on sanitized builds of the C++ and CUDA source."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import cuda_on_host

REPOSITORY_ROOT = Path(__file__).parents[2]


def find_library(name):
    return subprocess.check_output(["g++", f"-print-file-name=lib{name}.so"], text=True).strip()


def run_sanitized_tests(runtime, *test_paths, **environment):
    environment = {
        "LD_PRELOAD": f"{find_library(runtime)} {find_library('stdc++')}",
        # The interceptor of __tls_get_addr misreads the TLS layout of newer glibc versions.
        "ASAN_OPTIONS": "detect_leaks=0 intercept_tls_get_addr=0",
        "TSAN_OPTIONS": "halt_on_error=1 intercept_tls_get_addr=0",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        **environment,
    }
    command = [sys.executable, "-m", "pytest", "-qxs", "-m", "sanitize", *test_paths]
    subprocess.run(command, env=os.environ | environment, cwd=REPOSITORY_ROOT, check=True)


@pytest.mark.parametrize("sanitizer, runtime", [("address", "asan"), ("thread", "tsan")])
def test_emulated_gpu_kernels_pass_sanitizer(sanitizer, runtime):
    extension_path = str(cuda_on_host.build_extension(sanitizer))
    run_sanitized_tests(
        runtime, "tests/kernels/test_cuda.py", AXATTN_TEST_HOST_BUILD=extension_path
    )


def test_cpu_kernels_pass_address_sanitizer():
    output_directory = REPOSITORY_ROOT / "build" / "sanitized"
    flags = f"-O0 -Wno-error {cuda_on_host.SANITIZER_FLAGS['address']}"
    build_options = "-b", output_directory, "-t", output_directory
    subprocess.run(
        [sys.executable, "setup.py", "-q", "build_ext", *build_options],
        env=os.environ | {"CXXFLAGS": flags, "NVCC": "none"},
        cwd=REPOSITORY_ROOT,
        check=True,
    )
    (extension_path,) = output_directory.glob("axattn/_cpu*.so")
    run_sanitized_tests(
        "asan", "tests/kernels/test_native.py", AXATTN_TEST_CPU_BUILD=str(extension_path)
    )
