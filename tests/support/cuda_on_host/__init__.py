"""Builds csrc/cuda for the host, so that its kernels and launch code run on CPU tensors."""

import importlib.util
import os
import subprocess
import sysconfig
from functools import cache
from pathlib import Path
from unittest import mock

import pybind11
from filelock import FileLock

from axattn.backends import cuda

SOURCE_DIRECTORY = Path(__file__).parent
SANITIZER_FLAGS = {
    "none": "",
    "address": "-Og -fsanitize=address,undefined -fno-sanitize-recover=all",
    "thread": "-fsanitize=thread",
}


def build_extension(sanitizer):
    """Returns the path of the extension, built with SANITIZER_FLAGS[sanitizer]."""
    output_directory = SOURCE_DIRECTORY.parents[2] / "build" / "cuda_on_host" / sanitizer
    output_directory.mkdir(parents=True, exist_ok=True)
    variables = (
        f"OUTPUT_DIRECTORY={os.path.relpath(output_directory, SOURCE_DIRECTORY)}",
        f"SANITIZER_FLAGS={SANITIZER_FLAGS[sanitizer]}",
        f"INCLUDE_FLAGS=-isystem {pybind11.get_include()} -isystem {sysconfig.get_path('include')}",
    )
    with FileLock(output_directory / "lock"):
        subprocess.run(["make", "-s", "-j4", *variables], cwd=SOURCE_DIRECTORY, check=True)
    return output_directory / "_cuda.so"


@cache
def load_extension():
    """Loads the sanitized build at AXATTN_TEST_HOST_BUILD if that is set, or else a plain build."""
    path = os.environ.get("AXATTN_TEST_HOST_BUILD") or build_extension("none")
    spec = importlib.util.spec_from_file_location("_cuda", path)
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension


def patch_backend(device_index=1, stream=1):
    """Makes the cuda backend run CPU tensors on a mock device, by default not the current one."""
    return mock.patch.multiple(
        cuda,
        _cuda=load_extension(),
        _load_error=None,
        _get_device_reason=lambda device: None,
        _get_gpu_and_stream=lambda device: (device_index, stream),
        create=True,
    )
