"""Searches, for each layer and each of its Triton kernels, for a faster tile than the table's.

Many processes compile at once, and a lock serializes their use of the GPU. Each measured tile
becomes a line of the report.
"""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from filelock import FileLock

from axattn._triton.arguments import KernelShape, decode_unspecialized
from axattn._triton.config import ConfigOverride, KernelTiles
from axattn._triton.launch import KernelLaunch
from axattn._triton.tile_table import TileConfig
from axattn.backends import use_backend_config
from axattn.testing import Results, run_forward_backward

from ..layers.tasks import get_layer_tasks
from ..timing import measure_device_seconds

KERNEL_KINDS = "fwd", "bwd_fused", "bwd_dq", "bwd_dkdv", "bwd_dbias"
_KEY_LOOP_KINDS = "fwd", "bwd_dq"
_TILE_SHAPES = (  # block_m, block_n, num_warps
    *((16, 16, 1), (16, 16, 2), (32, 32, 1), (32, 32, 2), (64, 32, 4), (32, 64, 4), (64, 64, 4)),
    *((64, 64, 8), (128, 64, 4), (128, 64, 8), (64, 128, 4), (64, 128, 8), (128, 128, 8)),
)
_TOLERANCE = 0.02  # the norm of the difference from the default tile's result, relative to it


def generate_tile_shapes(
    default_tile: TileConfig, kind: str, seqlen_k: int, needs_square_tile: bool
) -> Iterator[TileConfig]:
    """Yields `default_tile` with each plausible size and warp count."""
    for block_m, block_n, num_warps in _TILE_SHAPES:
        if needs_square_tile and block_m != block_n:
            continue
        # A program keeps one side of the tile in registers, and loops over the other.
        holds_keys = kind in ("bwd_fused", "bwd_dkdv")
        resident_size, streamed_size = (block_n, block_m) if holds_keys else (block_m, block_n)
        is_too_large = max(block_m, block_n) > max(16, 2 * seqlen_k - 1)
        is_too_small = block_m * block_n < min(seqlen_k, 512) * 4
        repeats_scores = num_warps * 16 > resident_size and kind in _KEY_LOOP_KINDS
        if is_too_large or is_too_small or repeats_scores or resident_size < streamed_size // 2:
            continue
        yield default_tile._replace(
            block_m=block_m,
            block_n=block_n,
            num_warps=num_warps,
            transpose_scores=kind == "bwd_dkdv" and block_n >= 64 and not default_tile.disable_licm,
        )


def generate_refinements(kind: str) -> Iterator[Callable[[TileConfig], Iterable[TileConfig]]]:
    """Yields functions that vary one option. The search applies each to its best tile so far."""
    if kind not in _KEY_LOOP_KINDS:
        yield lambda tile: [
            tile._replace(
                disable_licm=not tile.disable_licm, num_stages=2 if tile.disable_licm else 1
            )
        ]
        yield (
            lambda tile: (
                [tile._replace(transpose_scores=not tile.transpose_scores)]
                if tile.block_n >= 64
                else []
            )
        )
    yield lambda tile: [
        tile._replace(max_registers=limit)
        for limit in (128, 168, 255)
        if limit != (tile.max_registers or 255)
    ]
    yield lambda tile: [
        tile._replace(num_stages=num_stages)
        for num_stages in (tile.num_stages - 1, tile.num_stages + 1)
        if num_stages
    ]


class TileSearch:
    """Searches the tile of one kernel of one layer."""

    def __init__(self, layer: str, kind: str, device: torch.device, report_path: Path) -> None:
        self.title, self.kind, self.report_path = f"{layer}, {kind}", kind, report_path
        self.lock, self.device = FileLock(report_path.with_suffix(".lock")), device
        with self.lock:
            self.task = get_layer_tasks(include_all=True)[layer](device, torch.bfloat16)
        self.seconds_by_tile: dict[TileConfig, float] = {}
        # This override selects the backward schedule that has the kernel.
        self.override = ConfigOverride(
            use_fused_backward={"bwd_fused": True, "bwd_dq": False, "bwd_dkdv": False}.get(kind)
        )

    def run(self) -> str:
        """Returns a line with the best tile, or "" if the layer does not launch the kernel."""
        if self.kind == "bwd_fused" and "rel0" in self.task.arguments:
            return ""  # That kernel does not support decomposed_rel.
        launches = {launch.name: launch for launch in self._list_launches(self.override)}
        launch = launches.get(f"attention_{self.kind}_kernel")
        if launch is None or launch.tile is None:
            return ""
        default_tile, inputs = launch.tile, launch.arguments["inputs"]
        shape = KernelShape(*decode_unspecialized.fn(launch.arguments["encoded_shape"]))
        needs_square_tile = inputs.bias_table is not None or self.task.group == "relative"
        self._compile(self.override)
        with self.lock, use_backend_config("triton", self.override):
            expected = self._run_layer()

        shapes = generate_tile_shapes(default_tile, self.kind, shape.seqlen_k, needs_square_tile)
        for tile in dict.fromkeys([default_tile, *shapes]):
            self._measure_tile(tile, expected)
        for refine in generate_refinements(self.kind):
            for tile in refine(self._get_best_tile()):
                self._measure_tile(tile, expected)
        best_tile = self._get_best_tile()
        default_us, best_us = (1e6 * self.seconds_by_tile[t] for t in (default_tile, best_tile))
        return (
            f"{self.title}: {default_us:.0f} to {best_us:.0f} us with {_format_tile(best_tile)}\n"
        )

    def _get_best_tile(self) -> TileConfig:
        return min(self.seconds_by_tile, key=self.seconds_by_tile.__getitem__)

    def _run_layer(self) -> Results:
        function = self.task.wrap_attention(self.task.attention)
        return run_forward_backward(function, self.task.arguments, self.task.grad_out)

    def _list_launches(self, override: ConfigOverride) -> list[KernelLaunch]:
        launches: list[KernelLaunch] = []
        with use_backend_config("triton", replace(override, launch_function=launches.append)):
            self._run_layer()
        result = launches.copy()
        launches.clear()  # The override outlives this call, and must not keep the tensors alive.
        return result

    def _compile(self, override: ConfigOverride) -> list[str]:
        """Compiles without the lock. Returns the registers and spills of each attention kernel."""
        usages = []
        for launch in self._list_launches(override) if self.device.type == "cuda" else ():
            kernel = launch.compile()
            kernel[1, 1, 1]  # This loads the kernel, which sets n_regs and n_spills.
            if launch.name.startswith("attention_"):
                usages.append(f"{kernel.n_regs}+{kernel.n_spills}")
        return usages

    def _measure_tile(self, tile: TileConfig, expected: Results) -> None:
        override = replace(self.override, tiles=KernelTiles(**{self.kind: tile}))
        try:
            usages = self._compile(override)
            with self.lock, use_backend_config("triton", override):
                actual = self._run_layer()
                wrong = [name for name in actual if not _is_close(actual[name], expected[name])]
                seconds = measure_device_seconds(self._run_layer, self.device)
            outcome = f"{1e6 * seconds:.0f} us, {' '.join(usages)}"
            if wrong:
                outcome += f", WRONG {wrong}"
            else:
                self.seconds_by_tile[tile] = seconds
        except Exception as error:
            outcome = repr(error)[-100:]
        with self.report_path.open("a") as report:
            print(f"{self.title}: {_format_tile(tile)} {outcome}", file=report)


def _format_tile(tile: TileConfig) -> str:
    return str(tuple(map(int, tile)))


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((actual - expected).float().norm() <= _TOLERANCE * expected.float().norm())


def search_tile(device: torch.device, report_path: Path, job: tuple[str, str]) -> str:
    """`job` is the name of a layer and one of `KERNEL_KINDS`."""
    try:
        return TileSearch(*job, device, report_path).run()
    except Exception as error:
        return f"{', '.join(job)}: {error!r:.100}\n"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.sweep", description=__doc__)
    parser.add_argument("report", type=Path, help="the file that receives every measurement")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--match", default="", help='a pattern to find in "group name, kernel"')
    options = parser.parse_args(argv)
    jobs = [(layer, kind) for layer in get_layer_tasks(include_all=True) for kind in KERNEL_KINDS]
    jobs = [job for job in jobs if re.search(options.match, ", ".join(job))]
    print(f"The time of forward + backward, with each tile as {TileConfig._fields}")
    context = get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.layers.tasks", "axattn._triton.plan.backward"])
    # Each search has its own process, because after an illegal access every later call fails too.
    with context.Pool(len(os.sched_getaffinity(0)), maxtasksperchild=1) as pool:
        for line in pool.imap_unordered(partial(search_tile, options.device, options.report), jobs):
            print(line, end="", flush=True)
    options.report.with_suffix(".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
