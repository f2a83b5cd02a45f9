"""Seeded calls of `axial_attention`, written explicitly or drawn at random."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

RELATIVE = ("rel_q", "rel_k", "rel_v")
POSITION_INPUTS = ("scale", *RELATIVE, "table", "bias")
ALL_INPUTS = (*POSITION_INPUTS, "mask", "key_mask")
CUDA_INPUTS = ("scale", *RELATIVE, "mask", "key_mask")  # those that the CUDA kernels support
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
LAYOUTS = ("channels_last", "channels_first", "packed", "offset", "shuffled", "expanded")


@dataclass(kw_only=True)
class Case:
    grid: tuple[int, ...] = (3, 7)
    axis: int = -1
    batch_size: int = 2
    head_count: int = 2
    head_dim_qk: int = 4
    head_dim_v: int = 6
    dtype: torch.dtype = torch.float32
    optional_inputs: tuple[str, ...] = ()
    frozen_inputs: tuple[str, ...] = ()
    table_radii: tuple[int, ...] = (3, 2, 9, 4)  # of rel_q, rel_k, rel_v and table
    is_per_head: tuple[bool, ...] = (False, True, False)  # rel_q, rel_k and rel_v
    bias_dims: tuple[bool, ...] = (True,) * 4  # False broadcasts; counted from the end
    layouts: tuple[str, ...] = ("channels_last",) * 4  # of q, k, v and the output's gradient
    has_strided_parameters: bool = False
    has_float32_parameters: bool = False
    scale: float | None = None
    span: int | None = None
    causal: bool = False
    seed: int = 0

    def build(self, device: torch.device | str = "cpu") -> tuple[dict[str, Any], Tensor]:
        """Returns the arguments by name, and the output's gradient."""
        torch.manual_seed(self.seed)
        head_dims = self.head_dim_qk, self.head_dim_qk, self.head_dim_v, self.head_dim_v
        *qkv, grad_out = (
            make_strided_tensor(
                layout, (self.batch_size, *self.grid, self.head_count, head_dim), self.dtype, device
            )
            for layout, head_dim in zip(self.layouts, head_dims, strict=True)
        )
        tensors = dict(zip("qkv", qkv, strict=True))
        tensors |= {name: self._build_input(name).to(device) for name in self.optional_inputs}
        for name, tensor in tensors.items():
            tensor.requires_grad_(tensor.is_floating_point() and name not in self.frozen_inputs)
        options: dict[str, Any] = dict(
            axis=self.axis, scale=self.scale, span=self.span, causal=self.causal
        )
        return options | tensors, grad_out

    def _build_input(self, name: str) -> Tensor:
        if name.endswith("mask"):
            tensor = torch.rand(self.batch_size, *self.grid) < 0.75
        else:
            size = self.head_dim_qk**-0.5 if name in ("scale", "rel_q", "rel_k") else 1
            tensor = size * torch.randn(self._get_shape(name))
            tensor = tensor if self.has_float32_parameters else tensor.to(self.dtype)
        if self.has_strided_parameters and tensor.ndim:
            tensor = tensor.transpose(0, -1).repeat_interleave(2, -1)[..., ::2].transpose(0, -1)
        return tensor

    def _get_shape(self, name: str) -> Sequence[int]:
        if name in RELATIVE:
            index = RELATIVE.index(name)
            table_shape = (
                2 * self.table_radii[index] + 1,
                self.head_dim_v if name == "rel_v" else self.head_dim_qk,
            )
            return (self.head_count, *table_shape) if self.is_per_head[index] else table_shape
        if name == "bias":
            full_shape = (
                self.batch_size,
                self.head_count,
                self.grid[self.axis],
                self.grid[self.axis],
            )
            bias_shape = full_shape[4 - len(self.bias_dims) :]
            return [
                size if is_full_size else 1
                for size, is_full_size in zip(bias_shape, self.bias_dims, strict=True)
            ]
        return (
            (self.head_count, 2 * self.table_radii[3] + 1)
            if name == "table"
            else (self.head_count,)
        )


def make_strided_tensor(
    layout: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    def draw_normal(*shape: int) -> Tensor:
        return torch.randn(shape).to(device, dtype)

    batch_size, *grid, head_count, head_dim = shape
    if layout == "channels_first":
        return draw_normal(batch_size, head_count, head_dim, *grid).movedim((1, 2), (-2, -1))
    if layout == "packed":
        return draw_normal(batch_size, *grid, 3, head_count, head_dim).select(-3, 1)
    if layout == "offset":
        return draw_normal(torch.Size(shape).numel() + 1)[1:].view(shape)
    if layout == "shuffled":
        order = torch.randperm(len(shape)).tolist()
        strided = draw_normal(*(shape[dim] for dim in order), 2)[..., 1]
        return strided.movedim(list(range(len(shape))), order)
    if layout == "expanded":
        return draw_normal(1, *grid, 1, head_dim).expand(shape)
    return draw_normal(*shape)


def draw_case(
    rng: random.Random,
    seqlens: Sequence[int],
    head_dims: Sequence[int],
    max_sequence_count: int,
    optional_inputs: Sequence[str] = ALL_INPUTS,
    dtypes: Sequence[torch.dtype] = DTYPES,
) -> Case:
    """`max_sequence_count` bounds batch x heads x the other grid axes."""

    def draw_bool() -> bool:
        return rng.choice([False, True])

    def draw_choices[Choice](choices: Sequence[Choice], count: int) -> tuple[Choice, ...]:
        return tuple(rng.choice(choices) for _ in range(count))

    def draw_subset(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in names if draw_bool())

    sizes = []
    for _ in range(rng.randint(2, 4)):
        sizes.append(rng.randint(1, min(19, max_sequence_count)))
        max_sequence_count //= sizes[-1]
    rng.shuffle(sizes)
    batch_size, head_count, *grid = sizes
    axis = rng.randint(0, len(grid))
    grid.insert(axis, rng.choice(seqlens))
    return Case(
        grid=tuple(grid),
        axis=axis - len(grid) * draw_bool(),
        batch_size=batch_size,
        head_count=head_count,
        head_dim_qk=rng.choice(head_dims),
        head_dim_v=rng.choice(head_dims),
        dtype=rng.choice(dtypes),
        optional_inputs=draw_subset(optional_inputs),
        frozen_inputs=draw_subset(("q", "k", "v", *POSITION_INPUTS))
        if draw_bool() and draw_bool()
        else (),
        table_radii=draw_choices([3, 0, 1, 20, 80], 4),
        is_per_head=draw_choices([False, True], 3),
        bias_dims=draw_choices([True, False], rng.randint(0, 4)) if draw_bool() else (True,) * 4,
        layouts=draw_choices(LAYOUTS, 4) if draw_bool() else draw_choices(LAYOUTS, 1) * 4,
        has_strided_parameters=draw_bool(),
        has_float32_parameters=draw_bool(),
        scale=rng.choice([None, 0.1, -0.2]),
        span=rng.choice([None, None, None, 1, 3, 9, 35, 301]),
        causal=draw_bool(),
        seed=rng.randint(0, 2**16),
    )
