"""Launches one Triton kernel, as a step of a `LaunchPlan`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._core.launch_plan import PlanBuilder
from .tile_table import TileConfig


class KernelLaunch(NamedTuple):
    """A kernel with its grid, its arguments by name, and Triton's compiler options."""

    kernel: Any
    grid_size: int
    arguments: dict[str, Any]
    compiler_options: dict[str, int]
    tile: TileConfig | None = None  # None for the copy and reduction kernels

    @property
    def name(self) -> str:
        return self.kernel.__name__

    def get_positional_arguments(self) -> list[Any]:
        return [self.arguments[name] for name in self.kernel.arg_names]

    def run(self) -> Any:
        """Launches on the current stream. Returns the compiled kernel; None in the interpreter."""
        launcher = self.kernel[self.grid_size, 1, 1]
        return launcher(*self.get_positional_arguments(), **self.compiler_options)

    def compile(self) -> Any:
        """Returns the compiled kernel without launching it."""
        arguments = self.get_positional_arguments()
        return self.kernel.warmup(*arguments, grid=(1,), **self.compiler_options)


type LaunchFunction = Callable[[KernelLaunch], object]


def add_launch(
    builder: PlanBuilder, launch: KernelLaunch, launch_function: LaunchFunction | None
) -> None:
    """Runs `launch`, and records a step that calls the compiled kernel directly.

    If `launch_function` is given, it receives the launch instead, now and in each run of the plan.
    """
    launch = launch._replace(compiler_options=launch.compiler_options | {"enable_fp_fusion": True})
    builder.add_kernel_names(launch.name)
    arguments = launch.get_positional_arguments()
    if launch_function is None:
        kernel = launch.run() or launch.kernel
        builder.append(kernel[launch.grid_size, 1, 1], *arguments)
    else:  # A cached plan must not keep this call's tensors alive.
        unbound_launch = launch._replace(arguments={})
        builder.run(partial(_bind_and_call, launch_function, unbound_launch), *arguments)


def _bind_and_call(launch_function: LaunchFunction, launch: KernelLaunch, *arguments: Any) -> None:
    named_arguments = dict(zip(launch.kernel.arg_names, arguments, strict=True))
    launch_function(launch._replace(arguments=named_arguments))
