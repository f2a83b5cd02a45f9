"""Bad input raises an error that names the argument, before any launch."""

from unittest import mock

import pytest
import torch

from axattn import AxialAttention, AxialAttention2d, AxialAttention3d, axial_attention, functional
from axattn.testing.cases import Case

zeros = torch.zeros


def make_qkv(head_dim_qk, head_dim_v):
    return dict(
        q=zeros(1, 3, 1, head_dim_qk), k=zeros(1, 3, 1, head_dim_qk), v=zeros(1, 3, 1, head_dim_v)
    )


# The rest of the call has q and k of shape (2, 3, 7, 2, 4), and d_v = 6.
@pytest.mark.parametrize(
    "change, error, message",
    [
        (dict(q=[1.0]), TypeError, "q must be a tensor"),
        (dict(q=zeros(2, 3, 7, 2, 4).int()), TypeError, "q must have dtype"),
        (dict(q=zeros(2, 3, 7, 2, 4).to_sparse()), TypeError, "q must be a dense tensor"),
        (dict(q=zeros(7, 2, 4)), ValueError, "q must have shape .* 1 to 3 grid axes"),
        (dict(q=zeros(1, 2, 2, 2, 2, 2, 4)), ValueError, "q must have shape .* 1 to 3 grid axes"),
        (dict(k=zeros(2, 7, 3, 2, 4)), ValueError, r"k must have shape \(2, 3, 7, 2, 4\)"),
        (dict(k=zeros(2, 3, 7, 2, 4).half()), TypeError, "k must have dtype torch.float32"),
        (dict(v=zeros(2, 3, 7, 1, 6)), ValueError, "v must have shape"),
        (
            dict(v=zeros(2, 3, 7, 2, 6, device="meta")),
            ValueError,
            "v must be on the input's device",
        ),
        (make_qkv(257, 1), ValueError, "q and k must be from 1 to 256, but is 257"),
        (make_qkv(1, 513), ValueError, "v must be from 1 to 512, but is 513"),
        (make_qkv(0, 1), ValueError, "q and k must be from 1 to 256, but is 0"),
        (dict(axis=2), ValueError, "axis must be from -2 to 1"),
        (dict(axis=1.0), TypeError, "axis must be an int"),
        (dict(scale="big"), TypeError, "scale must be a number"),
        (dict(scale=zeros(3)), ValueError, r"scale must have shape \(heads,\)"),
        (dict(rel_q=zeros(6, 4)), ValueError, "rel_q must have an odd length"),
        (dict(rel_k=zeros(3, 5, 4)), ValueError, "rel_k must have shape"),
        (dict(rel_v=zeros(5, 4)), ValueError, r"rel_v must have shape \(2R\+1, 6\)"),
        (dict(rel_v=zeros(5, 6).double()), TypeError, "rel_v must have dtype"),
        (dict(table=zeros(2, 4)), ValueError, "table must have an odd length"),
        (dict(table=zeros(5)), ValueError, "table must have shape"),
        (dict(bias=zeros(3, 3)), ValueError, r"bias must have shape .* \(2, 2, 7, 7\)"),
        (dict(bias=zeros(1, 1, 1, 7, 7)), ValueError, "bias must have shape"),
        (dict(bias=zeros(7, 7).bool()), TypeError, "bias must have dtype"),
        (dict(mask=zeros(2, 3, 7)), TypeError, "mask must have dtype torch.bool"),
        (dict(key_mask=zeros(2, 7, 3).bool()), ValueError, "key_mask must have shape"),
        (dict(span=4), ValueError, "span must be odd"),
        (dict(span=-1), ValueError, "span must be at least 1"),
        (dict(causal="yes"), TypeError, "causal must be True or False"),
    ],
)
def test_function(change, error, message):
    arguments, _ = Case().build()
    with (
        mock.patch.object(functional, "run_attention") as run_attention,
        pytest.raises(error, match=message),
    ):
        axial_attention(**arguments | change)
    run_attention.assert_not_called()


@pytest.mark.parametrize(
    "change, error, message",
    [
        (dict(dim=0), ValueError, "dim must be at least 1"),
        (dict(heads=2.0), TypeError, "heads must be an int"),
        (dict(heads=16), ValueError, "dim // heads, the default dim_head, must be at least 1"),
        (dict(dim_head=257), ValueError, "dim_head must be at most 256"),
        (dict(dim_out=0), ValueError, "dim_out must be at least 1"),
        (dict(position="rotary"), ValueError, "position must be one of"),
        (dict(max_distance=(4, -1)), ValueError, "max_distance must be at least 0"),
        (dict(span=(3, 4)), ValueError, "span must be odd"),
        (dict(span=(3, 3, 3)), ValueError, "span must be one value, or one for each"),
        (dict(combine="mean"), ValueError, "combine must be one of"),
        (dict(channel_dim=2), ValueError, "channel_dim must be one of"),
    ],
)
def test_constructor(change, error, message):
    with pytest.raises(error, match=message):
        AxialAttention2d(**dict(dim=8, heads=2) | change)


@pytest.mark.parametrize(
    "layer, inputs, error, message",
    [
        (
            AxialAttention2d(8),
            [zeros(1, 4, 5, 8)],
            ValueError,
            r"x must have shape \(batch, 8, \*grid",
        ),
        (AxialAttention2d(8), [zeros(1, 8, 5)], ValueError, "x must have shape .* 2 grid axes"),
        (AxialAttention3d(8), [zeros(1, 8, 5, 4)], ValueError, "x must have shape .* 3 grid axes"),
        (AxialAttention(8, axis=1), [zeros(1, 8, 5)], ValueError, "x must .* 2 or 3 grid axes"),
        (
            AxialAttention2d(8),
            [zeros(1, 8, 5, 4).half()],
            TypeError,
            "x must have dtype torch.float32",
        ),
        (
            AxialAttention2d(8),
            [zeros(1, 8, 5, 4, device="meta")],
            ValueError,
            "x must be on the layer",
        ),
        (
            AxialAttention2d(8),
            [zeros(1, 8, 5, 4), zeros(1, 4, 5).bool()],
            ValueError,
            "mask must have shape",
        ),
    ],
)
def test_layer_input(layer, inputs, error, message):
    with pytest.raises(error, match=message):
        layer(*inputs)
