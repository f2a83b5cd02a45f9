"""The calls that cover Triton's tile table and all kernels.

`make kernels` compiles each case, and the GPU tests run each. A new kernel or operand joins both
when a case of `generate_cases` reaches it.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from axattn._core.problem import (
    MAX_SEQLEN,
    POSITION_PARAMETERS,
    RNG_RANGE,
    Operands,
    Options,
    OutputMode,
)
from axattn._ops import run_attention
from axattn._triton.config import ConfigOverride, DeviceProperties
from axattn._triton.tile_table import TILE_TABLE, TileTableEntry
from axattn.functional._layout import Layout
from axattn.functional._position import add_position_parameters

H100_SM_COUNT = 132
RELATIVE = ("rel_q", "rel_k", "rel_v")
_MASKS = ("query_mask", "key_mask")
_OTHER_OPERANDS = ("scale", "bias_table", "bias", *_MASKS)
_GRID_OPERANDS = ("bias_table", "decomposed_rel", "scale", "bias", *_MASKS)
_DTYPES = {2: (torch.bfloat16, torch.float16), 4: (torch.float32,), 8: (torch.float64,)}


@dataclass(frozen=True)
class KernelCase:
    """One call, forward and backward."""

    dtype: torch.dtype
    seqlen_q: int
    head_dim_qk: int
    head_dim_v: int
    operands: tuple[str, ...]  # besides q, k and v
    tile_table_entry: TileTableEntry | None = None  # None leaves the choice to `select_config`
    axis: int = 1
    is_channels_first: bool = False
    fills_gpu: bool = True  # with its sequences alone; if not, programs divide each sequence
    layout: Layout | None = None  # makes it a call of `bias_attention`
    seqlen_k: int | None = None  # makes it a call of `sr_attention`
    output_mode: OutputMode = "default"
    span_radius: int = MAX_SEQLEN
    has_float32_parameters: bool = False  # as under autocast

    def __str__(self) -> str:
        features = "+".join(self.operands) or "plain"
        for names, abbreviation in ((RELATIVE, "relative"), (_OTHER_OPERANDS, "others")):
            features = features.replace("+".join(names), abbreviation)
        features += "" if self.output_mode == "default" else f", {self.output_mode}"
        features += "" if self.span_radius == MAX_SEQLEN else ", span"
        features += ", float32 parameters" if self.has_float32_parameters else ""
        layout = f" NCHW axis {self.axis}" if self.is_channels_first else ""
        if self.layout:
            layout = " windows" if self.layout.window != self.layout.grid else " global"
        if self.seqlen_k:
            layout = f" seqlen_k={self.seqlen_k}"
        sizes = f"L={self.seqlen_q} d={self.head_dim_qk}/{self.head_dim_v}"
        return f"{str(self.dtype).removeprefix('torch.')} {sizes}{layout} {features}"

    def get_emulated_override(self) -> ConfigOverride:
        """Returns the override under which the few sequences on a CPU take an H100's kernels."""
        sm_count = 1 if self.fills_gpu else H100_SM_COUNT
        return ConfigOverride(tile_table_entry=self.tile_table_entry, sm_count=sm_count)

    def run_attention(self, **operands: Tensor) -> Tensor:
        """Returns one tensor that depends on all outputs, so that one gradient reaches them."""
        is_score_stats = self.output_mode == "score_stats"
        options = Options(
            axis=self.axis,
            uniform_scale=1.0 if is_score_stats else self.head_dim_qk**-0.5,
            span_left=self.span_radius,
            span_right=self.span_radius,
            dropout_threshold=RNG_RANGE // 10 if "dropout_seeds" in self.operands else 0,
            output_mode=self.output_mode,
        )
        out, out_rel, lse = run_attention(Operands(**operands), options)
        if is_score_stats:
            return out / operands["q"][..., 0, 0].numel() / self.seqlen_q
        second_output = lse if out_rel is None else out_rel
        return out if second_output is None else out - (second_output / 2).to(out)


def generate_cases(architecture: str) -> Iterator[KernelCase]:
    """Yields the cases for a GPU architecture, such as "sm_90"."""
    yield from _generate_tile_table_cases(architecture)
    for dtypes in _DTYPES.values():  # These heads have several channel blocks.
        yield KernelCase(dtypes[-1], 40, 256, 512, RELATIVE + _OTHER_OPERANDS, fills_gpu=False)
    yield from _generate_grid_cases()
    yield from _generate_long_sequence_cases()
    yield from _generate_output_mode_cases()
    yield from _generate_random_cases()


def _generate_tile_table_cases(architecture: str) -> Iterator[KernelCase]:
    """Yields each entry with its fewest operands and with all, on one tile and on several."""
    properties = DeviceProperties(sm_count=H100_SM_COUNT, architecture=architecture)
    for index, entry in enumerate(TILE_TABLE):
        if entry.requires_sm90 and not properties.is_sm90_or_sm100:
            continue
        required = RELATIVE if entry.has_relative else ()
        unsupported = () if entry.has_square_tiles else ("bias_table", "bias")
        optional = tuple(name for name in _OTHER_OPERANDS if name not in unsupported)
        short, long = entry.forward.block_m, 3 * entry.forward.block_m
        first_seqlen, second_seqlen = (short, long) if index % 2 else (long, short)
        make_case = partial(
            KernelCase,
            dtype=_DTYPES[entry.itemsize][0],
            head_dim_qk=entry.block_d,
            head_dim_v=entry.block_d,
            tile_table_entry=entry,
        )
        yield make_case(seqlen_q=first_seqlen, operands=required)
        yield make_case(
            seqlen_q=second_seqlen - 3, operands=required + optional, span_radius=second_seqlen // 2
        )


def _generate_grid_cases() -> Iterator[KernelCase]:
    def make_case(
        dtype: torch.dtype, head_dim: int, operands: tuple[str, ...], layout: Layout, **fields: Any
    ) -> KernelCase:
        seqlen = layout.prefix + math.prod(layout.window)
        return KernelCase(
            dtype, seqlen, head_dim, head_dim, operands, axis=0, layout=layout, **fields
        )

    def make_global_layout(*grid: int, prefix: int = 0) -> Layout:
        return Layout(grid=grid, window=grid, shift=(0,) * len(grid), prefix=prefix)

    swin_layout = Layout(grid=(14, 14), window=(7, 7), shift=(3, 3), prefix=0)
    yield make_case(torch.bfloat16, 32, ("bias_table",), swin_layout)
    sam_layout = Layout(grid=(20, 28), window=(14, 14), shift=(0, 0), prefix=0)
    yield make_case(torch.float16, 64, ("decomposed_rel",), sam_layout)
    for dtype, head_dim, operands, layout in (
        (torch.bfloat16, 64, ("decomposed_rel",), make_global_layout(32, 32)),
        (torch.bfloat16, 64, ("bias_table",), make_global_layout(16, 64, prefix=1)),
        (torch.float32, 24, _GRID_OPERANDS, make_global_layout(4, 7, 40, prefix=2)),
        (torch.float64, 8, _GRID_OPERANDS, Layout((5, 9), window=(3, 4), shift=(1, 2), prefix=0)),
    ):
        yield make_case(dtype, head_dim, operands, layout, fills_gpu=False)
    for head_dim in (32, 80):
        for operand in ("bias", "key_mask"):
            yield make_case(
                torch.bfloat16,
                head_dim,
                ("decomposed_rel", operand),
                make_global_layout(32, 64),  # Its axis_bias has the largest tile.
                fills_gpu=False,
                has_float32_parameters=True,
            )


def _generate_long_sequence_cases() -> Iterator[KernelCase]:
    make_case = partial(KernelCase, torch.bfloat16, fills_gpu=False, has_float32_parameters=True)
    yield make_case(256, 16, 16, (*RELATIVE, "scale"))
    yield make_case(256, 32, 32, ("bias",))
    yield make_case(256, 128, 128, ("bias", "key_mask"))
    make_reduced_case = partial(KernelCase, axis=0, fills_gpu=False)
    yield make_reduced_case(torch.bfloat16, 4096, 32, 32, (), seqlen_k=256)
    yield make_reduced_case(torch.bfloat16, 1000, 64, 64, (), seqlen_k=1000)
    yield make_reduced_case(torch.float16, 1500, 64, 64, ("key_mask",), seqlen_k=1000)


def _generate_output_mode_cases() -> Iterator[KernelCase]:
    scaled, qk_tables = (*RELATIVE, "scale"), RELATIVE[:2]
    yield KernelCase(torch.bfloat16, 56, 8, 16, scaled, output_mode="separate_rel_v")
    yield KernelCase(torch.bfloat16, 56, 8, 8, qk_tables + _MASKS, output_mode="score_stats")
    yield KernelCase(torch.float16, 14, 32, 64, scaled, output_mode="separate_rel_v")
    yield KernelCase(torch.float32, 14, 80, 80, qk_tables, output_mode="score_stats")
    yield KernelCase(torch.bfloat16, 97, 64, 512, ("bias_table",), output_mode="return_lse")
    yield KernelCase(torch.bfloat16, 150, 32, 32, ("dropout_seeds",))
    yield KernelCase(torch.float32, 40, 8, 8, (*RELATIVE, "dropout_seeds"))


def _generate_random_cases() -> Iterator[KernelCase]:
    rng = random.Random(0)
    for _ in range(6):
        yield KernelCase(
            dtype=rng.choice([dtype for dtypes in _DTYPES.values() for dtype in dtypes]),
            seqlen_q=rng.choice([1, 7, 56, 129]),
            head_dim_qk=rng.choice([1, 4, 6, 24, 80]),
            head_dim_v=rng.choice([2, 8, 12, 48, 200]),
            operands=tuple(name for name in RELATIVE + _OTHER_OPERANDS if rng.random() < 0.4),
            axis=rng.randrange(2),
            is_channels_first=rng.random() < 0.5,
            fills_gpu=rng.random() < 0.5,
        )


def make_inputs(
    case: KernelCase, device: torch.device, head_count: int = 8
) -> tuple[dict[str, Any], Tensor]:
    """Returns random operands by name, in the case's layout, and the gradient of the output.

    On a GPU, `fills_gpu` gives each SM several programs at once, and each program several
    sequences. On a CPU the sequences are few, but their strides have the same alignment.
    """
    inner_size = 260 if case.fills_gpu and device.type == "cuda" else 4
    batch_size, seqlen, head_dim = 2, case.seqlen_q, case.head_dim_qk
    grid: tuple[int, ...] = (inner_size, seqlen) if case.axis else (seqlen, inner_size)
    if layout := case.layout:
        batch_size, grid = inner_size // 4, (layout.prefix + math.prod(layout.grid),)
    if case.seqlen_k:
        batch_size, grid = 1, (seqlen,)
    torch.manual_seed(0)

    def make_random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=case.dtype, device=device)

    def make_features(channel_count: int) -> Tensor:
        if case.is_channels_first:
            return make_random(2, head_count, channel_count, *grid).permute(0, 3, 4, 1, 2)
        return make_random(batch_size, *grid, head_count, channel_count)

    bias_length = seqlen if "bias" in case.operands else 0
    seed_shape = batch_size, 1, inner_size, head_count
    optional = {
        "scale": make_random(head_count) * head_dim**-0.5,
        "rel_q": make_random(65, head_dim) * head_dim**-0.5,
        "rel_k": make_random(65, head_dim) * head_dim**-0.5,
        "rel_v": make_random(65, case.head_dim_v),
        "bias_table": make_random(head_count, 65),
        "bias": make_random(1 if layout else 2, head_count, bias_length, bias_length),
        "query_mask": make_random(batch_size, *grid) > -1,
        "key_mask": make_random(batch_size, *grid) > -1,
        "dropout_seeds": torch.randint(2**31 - 1, seed_shape, device=device).int(),
    }
    tensors = {"q": make_features(head_dim), "k": make_features(head_dim)}
    tensors["v"] = make_features(case.head_dim_v)
    tensors |= {name: optional[name] for name in case.operands if name != "decomposed_rel"}
    if case.seqlen_k:
        for name in tensors.keys() & {"k", "v", "key_mask"}:
            tensors[name] = tensors[name][:, : case.seqlen_k]
    if layout:
        row_counts = [2 * length - 1 for length in layout.window]
        if "bias_table" in tensors:
            tensors["bias_table"] = make_random(head_count, *row_counts)
        tables = [make_random(row_count, head_dim) * head_dim**-0.5 for row_count in row_counts]
        rel = tables if "decomposed_rel" in case.operands else None
        inputs = add_position_parameters(Operands(**tensors), layout, rel, None)
        tensors = {name: t for name, t in inputs._asdict().items() if t is not None}
    if case.has_float32_parameters:
        tensors |= {name: tensors[name].float() for name in POSITION_PARAMETERS if name in tensors}
    leaves = {name: t.requires_grad_(t.is_floating_point()) for name, t in tensors.items()}
    if case.output_mode == "score_stats":
        leaves["v"] = leaves["k"].detach()
        leaves["mean_shift"] = torch.randn(head_count, 3, device=device)
        return leaves, make_random(1, 1, 1, head_count, 6)
    return leaves, make_features(case.head_dim_v)
