"""Seeded calls of bias_attention, and a dense implementation of its definition."""

import itertools
import math
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from axattn.functional import _position
from axattn.testing.cases import DTYPES, LAYOUTS, make_strided_tensor

TERMS = ("scale", "table", "rel", "bias", "prefix_bias", "mask", "key_mask")


@dataclass(kw_only=True)
class BiasCase:
    grid: tuple[int, ...] = (5, 4)
    window: tuple[int, ...] | None = None
    shift: tuple[int, ...] | int = 0
    prefix: int | None = None  # None passes the grid as dimensions
    batch_size: int = 2
    head_count: int = 2
    head_dim_qk: int = 4
    head_dim_v: int = 6
    dtype: torch.dtype = torch.float32
    optional_inputs: tuple[str, ...] = ("table",)
    bias_dims: tuple[bool, ...] = (True,) * 4
    layout: str = "channels_last"
    use_table_lookup: bool = False  # the kernels index the table, as on a large grid
    seed: int = 0

    def build(self, device="cpu"):
        """Returns the arguments of `flat_bias_attention`, and the output's gradient."""
        torch.manual_seed(self.seed)
        tokens = self.grid if self.prefix is None else (self.prefix + math.prod(self.grid),)
        q, k, v, grad_out = (
            make_strided_tensor(
                self.layout, (self.batch_size, *tokens, self.head_count, d), self.dtype, device
            )
            for d in (self.head_dim_qk, self.head_dim_qk, self.head_dim_v, self.head_dim_v)
        )
        window_shape = self.window or self.grid
        seqlen = (self.prefix or 0) + math.prod(window_shape)
        full_shape = (self.batch_size, self.head_count, seqlen, seqlen)[4 - len(self.bias_dims) :]
        shapes = {
            "scale": (self.head_count,),
            "table": (self.head_count, *(2 * size - 1 for size in window_shape)),
            "bias": [
                size if is_full_size else 1
                for size, is_full_size in zip(full_shape, self.bias_dims, strict=True)
            ],
            "prefix_bias": (self.head_count, 3),
            **{
                f"rel{axis}": (2 * size - 1, self.head_dim_qk)
                for axis, size in enumerate(window_shape)
            },
        }
        tensors = dict(q=q, k=k, v=v)
        for name, shape in shapes.items():
            if name.rstrip("012") in self.optional_inputs:
                size = self.head_dim_qk**-0.5 if name.startswith(("scale", "rel")) else 1
                tensors[name] = (size * torch.randn(shape)).to(device, self.dtype)
        arguments = {name: t.requires_grad_() for name, t in tensors.items()}
        for name in ("mask", "key_mask"):
            if name in self.optional_inputs:
                arguments[name] = (torch.rand(self.batch_size, *tokens) < 0.75).to(device)
        grid = None if self.prefix is None else self.grid
        return arguments | dict(window=self.window, shift=self.shift, grid=grid), grad_out

    @contextmanager
    def __call__(self, device="cpu"):
        with mock.patch.object(
            _position, "MIN_TABLE_LOOKUP_SEQLEN", 0 if self.use_table_lookup else 10**9
        ):
            yield self.build(device)


def draw_bias_case(rng, max_token_count, head_dims, dtypes=DTYPES):
    grid, remaining_token_count = [], max_token_count
    for _ in range(rng.choice([2, 2, 1, 3])):
        grid.append(rng.randint(1, min(remaining_token_count, 21)))
        remaining_token_count //= grid[-1]
    rng.shuffle(grid)
    window = tuple(rng.randint(1, size + 1) for size in grid) if rng.random() < 0.6 else None
    is_shifted = window and rng.random() < 0.7
    return BiasCase(
        grid=tuple(grid),
        window=window,
        shift=tuple(rng.randrange(size) for size in window) if is_shifted else 0,
        prefix=rng.choice([None, None, 0] if window else [None, 0, 1, 3, 18]),
        batch_size=rng.randint(1, 2),
        head_count=rng.randint(1, 3),
        head_dim_qk=rng.choice(head_dims),
        head_dim_v=rng.choice(head_dims),
        dtype=rng.choice(dtypes),
        optional_inputs=tuple(name for name in TERMS if rng.random() < 0.55),
        bias_dims=tuple(rng.random() < 0.7 for _ in range(rng.choice([4, 4, 3, 2, 1, 0]))),
        layout=rng.choice(LAYOUTS),
        use_table_lookup=rng.random() < 0.4,
        seed=rng.randint(0, 2**16),
    )


def compute_dense_reference(
    q, k, v, window=None, shift=0, grid=None, mask=None, key_mask=None, **terms
):
    """Computes one score for each pair of tokens in the image, as the documentation defines it."""
    shape, grid = v.shape, grid or q.shape[1:-2]
    q, k, v = (t.flatten(1, -3).transpose(1, 2) for t in (q, k, v))
    coords = torch.tensor(list(itertools.product(*map(range, grid))))
    prefix, window_shape = q.shape[2] - len(coords), torch.tensor(window or tuple(grid))
    window_coords, local_coords = (
        (coords - torch.tensor(shift)) // window_shape,
        (coords - torch.tensor(shift)) % window_shape,
    )
    rows = (local_coords - local_coords[:, None] + window_shape - 1).unbind(-1)

    def pad(t, value=0):
        return torch.nn.functional.pad(t, (prefix, 0, prefix, 0), value=value)

    scale = terms["scale"][:, None, None] if "scale" in terms else q.shape[-1] ** -0.5
    scores = scale * (q @ k.mT)
    if "table" in terms:
        scores = scores + pad(terms["table"][(slice(None), *rows)])
    for axis, row in enumerate(rows):
        if f"rel{axis}" in terms:
            scores = scores + pad((q[:, :, prefix:, None] * terms[f"rel{axis}"][row]).sum(-1))
    if "prefix_bias" in terms:
        is_prefix = (torch.arange(q.shape[2]) < prefix).long()
        prefix_entries = torch.nn.functional.pad(terms["prefix_bias"], (1, 0))
        scores = scores + prefix_entries[:, is_prefix[:, None] + 2 * is_prefix]
    if "bias" in terms:
        local_indices = torch.arange(window_shape.prod()).view(*window_shape)[
            local_coords.unbind(-1)
        ]
        index, seqlen = (
            torch.cat([torch.arange(prefix), prefix + local_indices]),
            prefix + window_shape.prod(),
        )
        scores = (
            scores
            + terms["bias"].expand(*scores.shape[:2], seqlen, seqlen)[..., index[:, None], index]
        )

    is_attended = pad((window_coords == window_coords[:, None]).all(-1), True)
    for valid, masks_queries in ((mask, True), (mask, False), (key_mask, False)):
        if valid is not None:
            is_attended = is_attended & valid.flatten(1)[:, None].unsqueeze(
                -1 if masks_queries else -2
            )
    p = scores.masked_fill(~is_attended, -1e300).softmax(-1) * is_attended
    return (p @ v).transpose(1, 2).reshape(shape)
