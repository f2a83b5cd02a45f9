"""Compiles the Triton kernels of a call for a GPU that is not present, through the real plans."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from axattn._triton.config import ConfigOverride
from axattn._triton.launch import KernelLaunch
from axattn._triton.tile_table import TileConfig
from axattn.backends import use_backend_config

# This is source text, because a function of this module would import the kernels before it ran.
_DISABLE_INTERPRETER = "import os; os.environ['TRITON_INTERPRET'] = '0'"
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class CompiledLaunch(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    grid_size: int
    tile: TileConfig | None


def create_compiler_pool() -> ProcessPoolExecutor:
    """Returns processes that compile kernels, even if this one uses Triton's interpreter."""
    return ProcessPoolExecutor(
        mp_context=get_context("spawn"), initializer=exec, initargs=(_DISABLE_INTERPRETER,)
    )


def compile_launches(
    target: str, override: ConfigOverride, run_call: Callable[[], object]
) -> list[CompiledLaunch]:
    """Calls `run_call` on CPU tensors, and compiles each kernel instead of launching it.

    It replaces Triton's active driver, so it must run in a process of `create_compiler_pool`.
    """

    def compile_launch(launch: KernelLaunch) -> None:
        compiled_launches.append(CompiledLaunch(launch.compile(), launch.grid_size, launch.tile))

    compiled_launches: list[CompiledLaunch] = []
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[target],
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    override = replace(override, architecture=target, launch_function=compile_launch)
    with use_backend_config("triton", override):
        run_call()
    return compiled_launches
